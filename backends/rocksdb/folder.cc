#include "backends/rocksdb/folder.h"

#include <metastore/error.h>

#include <fcntl.h>
#include <fmt/core.h>
#include <rocksdb/db.h>
#include <rocksdb/write_batch.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <condition_variable>
#include <filesystem>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "backends/rocksdb/format.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMarkerFile = "METASTORE";
constexpr std::string_view kMarkerPrefix = "metastore format ";
constexpr std::string_view kFormat = "1";

class Descriptor {
 public:
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  ~Descriptor() {
    if (valid()) close(fd_);
  }

  bool valid() const { return fd_ >= 0; }
  int get() const { return fd_; }

 private:
  int fd_;
};

absl::Status Problem(Error kind, const std::string& path, std::string_view what) {
  return MakeError(kind, fmt::format("the folder \"{}\" {}", Printable(path), what));
}

absl::Status SystemProblem(const std::string& path, std::string_view verb, int error = errno) {
  return Problem(Error::kInvalidArgument, path,
                 fmt::format("cannot be {}: {}", verb, std::generic_category().message(error)));
}

// One thread writes all that has queued up as one batch, so that many commits share a sync.
class RocksDbJournal final : public Journal {
 public:
  RocksDbJournal(std::string path, Descriptor lock, std::unique_ptr<rocksdb::DB> db, bool sync)
      : path_(std::move(path)),
        lock_(std::move(lock)),
        db_(std::move(db)),
        sync_(sync),
        writer_([this] { WriteUntilClosed(); }) {}

  ~RocksDbJournal() override {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    wake_.notify_one();
    writer_.join();
  }

  void Append(Commit commit, Done done) override {
    {
      const std::lock_guard lock(mutex_);
      commits_.push_back(std::move(commit));
      waiters_.push_back(std::move(done));
    }
    wake_.notify_one();
  }

  void Await(Done done) override {
    const std::lock_guard lock(mutex_);
    if (writing_ || !waiters_.empty()) {
      waiters_.push_back(std::move(done));
    } else {
      done(health_);
    }
  }

 private:
  void WriteUntilClosed() {
    absl::Status health;
    std::unique_lock lock(mutex_);
    while (true) {
      wake_.wait(lock, [this] { return closing_ || !waiters_.empty(); });
      if (waiters_.empty()) return;
      std::vector<Commit> commits = std::exchange(commits_, {});
      std::vector<Done> waiters = std::exchange(waiters_, {});
      writing_ = true;
      lock.unlock();

      if (health.ok() && !commits.empty()) health = Store(commits);
      for (Done& done : waiters) done(health);
      commits.clear();
      waiters.clear();

      lock.lock();
      writing_ = false;
      health_ = health;
    }
  }

  absl::Status Store(const std::vector<Commit>& commits) {
    rocksdb::WriteBatch batch;
    rocksdb::Status status;
    for (const Commit& commit : commits) {
      for (const Edit& edit : commit.edits) {
        const std::string key = EncodeRowKey(commit.space, edit.shard, edit.key);
        if (status.ok())
          status = edit.row ? batch.Put(key, EncodeRow(*edit.row)) : batch.Delete(key);
      }
      if (!status.ok()) break;
      status = batch.Put(EncodeCounterKey(commit.space, commit.shard),
                         EncodeCounter(commit.next_version));
    }
    rocksdb::WriteOptions options;
    options.sync = sync_;
    if (status.ok()) status = db_->Write(options, &batch);
    if (status.ok()) return absl::OkStatus();
    return Problem(Error::kUnavailable, path_, "cannot be written: " + status.ToString());
  }

  const std::string path_;
  const Descriptor lock_;
  const std::unique_ptr<rocksdb::DB> db_;
  const bool sync_;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Commit> commits_;
  std::vector<Done> waiters_;
  bool writing_ = false;
  bool closing_ = false;
  absl::Status health_;
  std::thread writer_;
};

// The kernel lets go of the lock when its holder dies, however it dies.
absl::StatusOr<Descriptor> LockFolder(const std::string& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) return SystemProblem(path, "made", error.value());
  Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder.valid()) return SystemProblem(path, "opened");
  if (flock(folder.get(), LOCK_EX | LOCK_NB) == 0) return folder;
  if (errno != EWOULDBLOCK) return SystemProblem(path, "locked");
  return Problem(Error::kInvalidArgument, path,
                 "is in use by another process; stop that one, or share the folder through "
                 "`metastore serve --data`");
}

// Checks that the folder is ours before RocksDB touches it, and says whether it has a database.
// The marker is made first and filled last, so that a creation which was cut short is done again.
absl::StatusOr<bool> CheckMarker(const std::string& path, const Descriptor& folder) {
  const int flags = O_RDONLY | O_CLOEXEC | (IsVacant(path) ? O_CREAT : 0);
  const Descriptor marker(openat(folder.get(), kMarkerFile, flags, 0644));
  if (!marker.valid() && errno == ENOENT) {
    return Problem(Error::kInvalidArgument, path,
                   "holds files that are not a metastore's; name a new or empty folder");
  }
  if (!marker.valid()) return SystemProblem(path, "opened");
  std::array<char, 64> buffer{};
  const ssize_t size = read(marker.get(), buffer.data(), buffer.size());
  if (size < 0 || fsync(folder.get()) != 0) return SystemProblem(path, "read");
  if (size == 0) return false;

  const std::string_view text = Trim({buffer.data(), static_cast<std::size_t>(size)});
  if (!text.starts_with(kMarkerPrefix)) {
    return Problem(Error::kCorrupt, path, "has a damaged METASTORE file; restore it from a backup");
  }
  const std::string_view format = text.substr(kMarkerPrefix.size());
  if (format == kFormat) return true;
  return Problem(
      Error::kUnsupported, path,
      fmt::format("has format {}, and this release reads only format {}; use a newer one",
                  Printable(format), kFormat));
}

absl::Status FillMarker(const std::string& path, const Descriptor& folder) {
  const std::string text = fmt::format("{}{}\n", kMarkerPrefix, kFormat);
  const Descriptor marker(openat(folder.get(), kMarkerFile, O_WRONLY | O_CLOEXEC));
  const Descriptor parent(openat(folder.get(), "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const bool written = marker.valid() && fsync(folder.get()) == 0 &&
                       write(marker.get(), text.data(), text.size()) == std::ssize(text) &&
                       fsync(marker.get()) == 0 && (!parent.valid() || fsync(parent.get()) == 0);
  return written ? absl::OkStatus() : SystemProblem(path, "written");
}

absl::Status Unreadable(const std::string& path, const rocksdb::Status& status) {
  // A file that RocksDB misses is an invalid argument to it.
  const bool damaged = !status.IsIOError() || status.IsPathNotFound();
  return Problem(
      damaged ? Error::kCorrupt : Error::kInternal, path,
      fmt::format("{}: {}", damaged ? "is damaged; restore it from a backup" : "cannot be read",
                  status.ToString()));
}

absl::StatusOr<std::vector<Commit>> ReadAll(const std::string& path, rocksdb::DB& db) {
  std::map<std::pair<std::string, int>, Commit> tables;
  rocksdb::ReadOptions options;
  options.fill_cache = false;
  const std::unique_ptr<rocksdb::Iterator> entry(db.NewIterator(options));
  for (entry->SeekToFirst(); entry->Valid(); entry->Next()) {
    const std::string_view bytes = entry->key().ToStringView();
    const std::optional<StoredKey> key = DecodeKey(bytes);
    if (!key || !DecodeInto(*key, entry->value().ToStringView(),
                            tables[{std::string(key->space), key->shard}])) {
      return Unreadable(path, rocksdb::Status::Corruption("malformed entry", Quote(bytes)));
    }
  }
  if (!entry->status().ok()) return Unreadable(path, entry->status());
  std::vector<Commit> contents;
  contents.reserve(tables.size());
  for (auto& [place, table] : tables) contents.push_back(std::move(table));
  return contents;
}

std::string WithoutTrailingSlash(const fs::path& path) {
  return (path.has_filename() ? path : path.parent_path()).string();
}

}  // namespace

absl::StatusOr<Folder> OpenFolder(const std::string& path, bool sync) {
  absl::StatusOr<Descriptor> lock = LockFolder(path);
  if (!lock.ok()) return lock.status();
  const absl::StatusOr<bool> exists = CheckMarker(path, *lock);
  if (!exists.ok()) return exists.status();

  rocksdb::Options options;
  options.create_if_missing = !*exists;
  // A torn last write was never acknowledged. The default would also drop, in silence, all that
  // follows damage in the middle of the log.
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kTolerateCorruptedTailRecords;
  options.compression = rocksdb::kNoCompression;  // so that any build of RocksDB reads it
  options.write_buffer_size = std::size_t{16} << 20;
  options.max_file_opening_threads = 1;
  options.info_log_level = rocksdb::WARN_LEVEL;
  options.keep_log_file_num = 2;
  rocksdb::DB* opened = nullptr;
  const rocksdb::Status status = rocksdb::DB::Open(options, path + "/db", &opened);
  std::unique_ptr<rocksdb::DB> db(opened);
  if (!status.ok()) return Unreadable(path, status);
  if (!*exists) {
    if (absl::Status filled = FillMarker(path, *lock); !filled.ok()) return filled;
  }

  absl::StatusOr<std::vector<Commit>> contents = ReadAll(path, *db);
  if (!contents.ok()) return contents.status();
  return Folder{std::make_unique<RocksDbJournal>(path, *std::move(lock), std::move(db), sync),
                *std::move(contents)};
}

bool IsVacant(const std::string& path) {
  std::error_code error;
  for (fs::directory_iterator file(path, error); !error && file != fs::directory_iterator();
       file.increment(error)) {
    // The root of a new file system has this.
    if (file->path().filename() != "lost+found") return false;
  }
  return !error || error == std::errc::no_such_file_or_directory;
}

std::string AbsolutePath(const std::string& path) {
  std::error_code error;
  const fs::path absolute = fs::absolute(path, error);
  return error ? path : WithoutTrailingSlash(absolute.lexically_normal());
}

std::string RealPath(const std::string& path) {
  std::error_code error;
  const fs::path real = fs::weakly_canonical(AbsolutePath(path), error);
  return error ? AbsolutePath(path) : WithoutTrailingSlash(real);
}

}  // namespace metastore::internal
