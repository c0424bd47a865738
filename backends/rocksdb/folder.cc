#include "backends/rocksdb/folder.h"

#include <metastore/error.h>

#include <fcntl.h>
#include <fmt/core.h>
#include <pthread.h>
#include <rocksdb/write_batch.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <condition_variable>
#include <filesystem>
#include <map>
#include <mutex>
#include <set>
#include <system_error>
#include <thread>
#include <utility>

#include "backends/rocksdb/database.h"
#include "backends/rocksdb/format.h"
#include "core/fork.h"
#include "core/path.h"
#include "core/resources.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMarkerFile = "METASTORE";
constexpr std::string_view kMarkerPrefix = "metastore format ";
constexpr std::string_view kFormat = "1";
constexpr int kSpareDescriptors = 12;
constexpr int kSpareThreads = 4;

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
  const bool full = error == ENOSPC || error == EDQUOT;
  return Problem(full ? Error::kOverloaded : Error::kInvalidArgument, path,
                 fmt::format("cannot be {}: {}", verb, std::generic_category().message(error)));
}

absl::Status DiskFull(const std::string& path, const rocksdb::Status& status) {
  return MakeError(Error::kOverloaded,
                   fmt::format("the disk of the folder \"{}\" is full; make room on it: {}",
                               Printable(path), status.ToString()));
}

// A child of fork() shares the lock of each descriptor that it inherits, and would keep the folder
// from everyone for as long as it lives. So it closes them at once.
class FolderLock {
 public:
  explicit FolderLock(Descriptor folder) : folder_(std::move(folder)) {
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
      for (const int fd : std::exchange(Held(), {})) close(fd);
    });
    const std::lock_guard lock(mutex);
    Held().insert(folder_.get());
  }
  ~FolderLock() {
    flock(folder_.get(), LOCK_UN);  // for a child that has yet to close it
    const std::lock_guard lock(mutex);
    Held().erase(folder_.get());
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

  const Descriptor& folder() const { return folder_; }

 private:
  static std::set<int>& Held() {
    static auto* const held = new std::set<int>;
    return *held;
  }
  static inline ForkSafeMutex mutex;

  const Descriptor folder_;
};

// Whether a client needs `edit` in order to delete: it is a delete, or bookkeeping such as the
// client's member record, or a probe of our Oxia client.
bool IsEssential(const Edit& edit) {
  return !edit.row || IsPrivate(edit.key) || edit.key.starts_with(Key::kInternalPrefix) ||
         edit.key.starts_with(".metastore-");
}

// One thread writes all that has queued up as one batch, so that many commits share a sync.
class RocksDbJournal final : public Journal {
 public:
  RocksDbJournal(std::string path, std::unique_ptr<FolderLock> lock, std::unique_ptr<Database> db,
                 bool sync)
      : path_(std::move(path)), lock_(std::move(lock)), db_(std::move(db)), sync_(sync) {}

  absl::Status Start() {
    absl::StatusOr<std::thread> writer = StartThread([this] { WriteUntilClosed(); });
    if (!writer.ok()) return writer.status();
    writer_ = *std::move(writer);
    return absl::OkStatus();
  }

  ~RocksDbJournal() override {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    wake_.notify_one();
    if (writer_.joinable()) writer_.join();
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
    bool essential = true;
    for (const Commit& commit : commits) {
      for (const Edit& edit : commit.edits) {
        essential = essential && IsEssential(edit);
        const std::string key = EncodeRowKey(commit.space, edit.shard, edit.key);
        if (status.ok())
          status = edit.row ? batch.Put(key, EncodeRow(*edit.row)) : batch.Delete(key);
      }
      if (!status.ok()) break;
      status = batch.Put(EncodeCounterKey(commit.space, commit.shard),
                         EncodeCounter(commit.next_version));
    }
    if (status.ok()) status = db_->Write(batch, sync_, essential);
    if (status.ok()) return absl::OkStatus();
    if (IsDiskFull(status)) return DiskFull(path_, status);
    return Problem(Error::kUnavailable, path_, "cannot be written: " + status.ToString());
  }

  const std::string path_;
  const std::unique_ptr<FolderLock> lock_;
  const std::unique_ptr<Database> db_;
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
absl::StatusOr<std::unique_ptr<FolderLock>> LockFolder(const std::string& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) return SystemProblem(path, "made", error.value());
  Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder.valid()) return SystemProblem(path, "opened");
  if (flock(folder.get(), LOCK_EX | LOCK_NB) == 0)
    return std::make_unique<FolderLock>(std::move(folder));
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
  if (IsDiskFull(status)) return DiskFull(path, status);
  // A file that RocksDB misses is an invalid argument to it.
  const bool damaged = !status.IsIOError() || status.IsPathNotFound();
  return Problem(
      damaged ? Error::kCorrupt : Error::kInternal, path,
      fmt::format("{}: {}", damaged ? "is damaged; restore it from a backup" : "cannot be read",
                  status.ToString()));
}

absl::StatusOr<std::vector<Commit>> ReadAll(const std::string& path, Database& db) {
  std::map<std::pair<std::string, int>, Commit> tables;
  const rocksdb::Status status = db.Scan([&](rocksdb::Iterator& entry) {
    for (entry.SeekToFirst(); entry.Valid(); entry.Next()) {
      const std::string_view bytes = entry.key().ToStringView();
      const std::optional<StoredKey> key = DecodeKey(bytes);
      if (!key || !DecodeInto(*key, entry.value().ToStringView(),
                              tables[{std::string(key->space), key->shard}])) {
        return rocksdb::Status::Corruption("malformed entry", Quote(bytes));
      }
    }
    return entry.status();
  });
  if (!status.ok()) return Unreadable(path, status);
  std::vector<Commit> contents;
  contents.reserve(tables.size());
  for (auto& [place, table] : tables) contents.push_back(std::move(table));
  return contents;
}

std::string WithoutTrailingSlash(const fs::path& path) {
  return (path.has_filename() ? path : path.parent_path()).string();
}

}  // namespace

absl::Status CheckRocksDbUsable() {
  static const ProcessBound first_use;
  if (!first_use.inherited()) return absl::OkStatus();
  return MakeError(Error::kUnsupported,
                   "RocksDB was in use before fork(), and cannot run in the child; fork before "
                   "opening a store, or exec");
}

absl::StatusOr<Folder> OpenFolder(const std::string& path, bool sync) {
  // RocksDB throws, with its own mutexes held, where it cannot start a thread.
  if (absl::Status spare = CheckSpare(kSpareDescriptors, kSpareThreads); !spare.ok()) return spare;
  absl::StatusOr<std::unique_ptr<FolderLock>> lock = LockFolder(path);
  if (!lock.ok()) return lock.status();
  const absl::StatusOr<bool> exists = CheckMarker(path, (*lock)->folder());
  if (!exists.ok()) return exists.status();

  auto db = std::make_unique<Database>(path);
  if (const rocksdb::Status status = db->Open(!*exists); !status.ok())
    return Unreadable(path, status);
  if (!*exists) {
    if (absl::Status filled = FillMarker(path, (*lock)->folder()); !filled.ok()) return filled;
  }

  absl::StatusOr<std::vector<Commit>> contents = ReadAll(path, *db);
  if (!contents.ok()) return contents.status();
  auto journal = std::make_unique<RocksDbJournal>(path, *std::move(lock), std::move(db), sync);
  if (absl::Status started = journal->Start(); !started.ok()) return started;
  return Folder{std::move(journal), *std::move(contents)};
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
