// `rocksdb:FOLDER`: the in-process engine, with a folder as its journal.
#include <fmt/core.h>

#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "backends/memory/local_backend.h"
#include "backends/oxia/index_key.h"
#include "backends/rocksdb/folder.h"
#include "backends/rocksdb/reserve.h"
#include "backends/schemes.h"
#include "core/async.h"
#include "core/path.h"
#include "core/resources.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

// Refuses what only `metastore serve` can show and keep right: a record that its client put on
// another shard than the key's own, or in an index. Ephemeral ones go when the folder is loaded.
absl::Status CheckPlain(const std::string& path, const Folder& folder) {
  constexpr std::int64_t kEndOfVersions = (std::int64_t{1} << 52) - 1;  // as Stat::revision needs
  for (const Commit& commit : folder.contents) {
    if (commit.space != kDefaultNamespace) continue;
    for (const Edit& edit : commit.edits) {
      std::string what;
      if (edit.key.starts_with(oxia::kIndexPrefix)) {
        what = "secondary indexes";
      } else if (edit.row->session || Key(edit.key).internal()) {
        continue;
      } else if (edit.shard != kAnyShard) {
        what =
            fmt::format("the record {}, which a client placed on another shard", Quote(edit.key));
      } else if (edit.row->version >= kEndOfVersions) {
        what = fmt::format("the record {} at version {}", Quote(edit.key), edit.row->version);
      } else {
        continue;
      }
      return MakeError(Error::kUnsupported,
                       fmt::format("the folder \"{}\" has {}, so rocksdb: cannot open it; run "
                                   "`metastore serve --data` on it, and use its oxia:// URL",
                                   Printable(path), what));
    }
  }
  return absl::OkStatus();
}

std::shared_ptr<LocalStore> Load(Folder folder) {
  Tree tree;
  Commit sweep;
  sweep.space = kDefaultNamespace;
  for (Commit& commit : folder.contents) {
    if (commit.space != kDefaultNamespace) continue;
    tree.table().RaiseNextVersion(commit.next_version);
    for (Edit& edit : commit.edits) {
      // We hold the folder, so whoever had a session in it is gone.
      if (edit.row->session) {
        sweep.edits.push_back({edit.shard, std::move(edit.key), nullptr});
      } else if (edit.shard == kAnyShard && !Key(edit.key).internal()) {
        tree.table().Restore(edit.key, edit.row);
        tree.table().RaiseNextVersion(edit.row->version + 1);  // it may have been imported
      }
    }
  }
  sweep.next_version = tree.table().next_version();
  // Every later call hears of a failure.
  if (!sweep.edits.empty()) folder.journal->Append(std::move(sweep), [](const absl::Status&) {});
  return std::make_shared<LocalStore>(std::move(tree), std::move(folder.journal));
}

// Lets a reader see a missing folder as empty without making it. Once somebody has made it, this
// fails, and so the reader's next session opens it.
class VacantJournal final : public Journal {
 public:
  explicit VacantJournal(std::string path) : path_(std::move(path)) {}

  void Append(Commit /*commit*/, Done done) override {
    done(MakeError(Error::kReadOnly, "the store is read-only"));
  }
  void Await(Done done) override {
    done(IsVacant(path_) ? absl::OkStatus()
                         : MakeError(Error::kSessionLost, "the folder has been made"));
  }

 private:
  const std::string path_;
};

// The folders that this process has open. Opening and closing exclude each other, so that a folder
// which is still closing is never taken for another process's. It blocks.
class OpenFolders {
 public:
  static OpenFolders& Instance() {
    static auto* const instance = new OpenFolders();
    return *instance;
  }

  absl::StatusOr<std::shared_ptr<LocalStore>> Acquire(const std::string& path, bool sync) {
    const std::lock_guard lock(mutex_);
    auto entry = entries_.find(path);
    if (entry == entries_.end()) {
      absl::StatusOr<Folder> folder = OpenFolder(path, sync);
      if (!folder.ok()) return folder.status();
      if (absl::Status plain = CheckPlain(path, *folder); !plain.ok()) return plain;
      entry = entries_.emplace(path, Entry{Load(*std::move(folder)), sync}).first;
    }
    if (sync && !entry->second.sync) {
      return MakeError(Error::kInvalidArgument,
                       fmt::format("this process has {} open with sync=false; give every store "
                                   "on one folder the same setting",
                                   Quote(path)));
    }
    ++entry->second.users;
    return entry->second.store;
  }

  void Release(const std::string& path) {
    const std::lock_guard lock(mutex_);
    if (--entries_.at(path).users == 0) entries_.erase(path);
  }

 private:
  struct Entry {
    std::shared_ptr<LocalStore> store;
    bool sync = true;
    int users = 0;
  };

  std::mutex mutex_;
  std::map<std::string, Entry> entries_;
};

// Opening and closing RocksDB block, so a thread does both, and holds the folder in between.
class RocksDbBackend final : public LocalBackend,
                             public std::enable_shared_from_this<RocksDbBackend> {
 public:
  explicit RocksDbBackend(BackendContext context)
      : LocalBackend(std::move(context), Scope::kSession) {}

  ~RocksDbBackend() override {
    Close().Detach();
    if (holder_.joinable()) holder_.join();
  }

  Future<SessionInfo> Connect() override {
    const auto self = shared_from_this();
    const absl::Status usable = CheckRocksDbUsable();
    METASTORE_CO_CHECK(usable);
    Future<std::weak_ptr<LocalStore>> opening = opened_.future();
    auto holder = StartThread([this, closing = closing_.get_future()] { Hold(closing); });
    METASTORE_CO_CHECK(holder);
    holder_ = *std::move(holder);
    const Result<std::weak_ptr<LocalStore>> store = co_await opening;
    METASTORE_CO_CHECK(store);
    if (closed_) co_return MakeError(Error::kSessionLost, "the session is closed");
    Future<SessionInfo> joining = Join(store->lock());
    co_return co_await joining;
  }

  // A put that the disk refuses has an unknown outcome and ends every session, with its locks. So
  // one that would not fit is refused here, before the tree has seen it.
  Future<std::vector<Result<Written>>> Apply(std::vector<Write> writes) override {
    return SendIfRoom<Written>(std::move(writes), [this](std::vector<Write> allowed) {
      return LocalBackend::Apply(std::move(allowed));
    });
  }

  Future<std::vector<Result<std::vector<Written>>>> Commit(std::vector<WriteSet> sets) override {
    return SendIfRoom<std::vector<Written>>(std::move(sets), [this](std::vector<WriteSet> allowed) {
      return LocalBackend::Commit(std::move(allowed));
    });
  }

  Future<void> CheckRoom(std::uint64_t records, std::uint64_t bytes) override {
    return Future<void>::Ready(reserve_.CheckRoom(records * kRowOverheadBytes + bytes));
  }

  // It completes once another process can open the folder, if this was its last store.
  Future<void> Close() override {
    if (std::exchange(closed_, true) || !holder_.joinable()) {
      return Future<void>::Ready(absl::OkStatus());
    }
    Leave().Detach();
    Future<void> releasing = released_.future();
    closing_.set_value();
    return releasing;
  }

 private:
  static constexpr std::uint64_t kRowOverheadBytes = 100;

  static std::uint64_t RoomFor(const Write& write) {
    if (write.remove || write.check || IsPrivate(write.path)) return 0;
    return kRowOverheadBytes + write.path.size() + write.value.size();
  }

  static std::uint64_t RoomFor(const WriteSet& set) {
    std::uint64_t bytes = 0;
    for (const Write& write : set.operations) bytes += RoomFor(write);
    return bytes;
  }

  // Gives `send` all of the requests, or on a full disk those that need no room.
  template <typename T, typename Request, typename Send>
  Future<std::vector<Result<T>>> SendIfRoom(std::vector<Request> requests, Send send) {
    std::uint64_t bytes = 0;
    for (const Request& request : requests) bytes += RoomFor(request);
    const absl::Status room = bytes == 0 ? absl::OkStatus() : reserve_.CheckRoom(bytes);
    if (room.ok()) return send(std::move(requests));
    return SendToFullDisk<T>(std::move(requests), send, room);
  }

  template <typename T, typename Request, typename Send>
  static Future<std::vector<Result<T>>> SendToFullDisk(std::vector<Request> requests, Send send,
                                                       absl::Status full) {
    std::vector<Result<T>> results(requests.size(), full);
    std::vector<std::size_t> places;
    std::vector<Request> allowed;
    for (std::size_t i = 0; i < requests.size(); ++i) {
      if (RoomFor(requests[i]) != 0) continue;
      places.push_back(i);
      allowed.push_back(std::move(requests[i]));
    }
    auto applying = send(std::move(allowed));
    auto applied = co_await applying;
    METASTORE_CO_CHECK(applied);
    for (std::size_t i = 0; i < places.size(); ++i) results[places[i]] = std::move((*applied)[i]);
    co_return results;
  }

  void Hold(const std::future<void>& closing) {
    const Url& url = context().url;
    const std::string path = RealPath(url.path);
    const bool vacant = context().read_only && IsVacant(path);
    absl::StatusOr<std::shared_ptr<LocalStore>> store =
        vacant ? std::make_shared<LocalStore>(Tree(), std::make_unique<VacantJournal>(path))
               : OpenFolders::Instance().Acquire(path, !url.parameters.contains("sync"));
    if (store.ok()) {
      opened_.Set(std::weak_ptr(*store));
    } else {
      opened_.Set(store.status());
    }

    closing.wait();
    if (store.ok() && !vacant) {
      store->reset();
      OpenFolders::Instance().Release(path);
    }
    released_.Set(absl::OkStatus());
  }

  const DiskReserve reserve_{context().url.path};
  // Weak, so that the folder closes on the holder's thread.
  Promise<std::weak_ptr<LocalStore>> opened_;
  std::promise<void> closing_;
  Promise<void> released_;
  bool closed_ = false;
  std::thread holder_;
};

// Leaves "sync" only if it is "false".
absl::Status Normalize(Url& url) {
  if (url.path.empty()) {
    return MakeError(Error::kInvalidArgument, "rocksdb: needs a folder, as in rocksdb:data");
  }
  // A migration hands the URL to processes with other working directories.
  url.path = AbsolutePath(url.path);

  const auto given = url.parameters.find("sync");
  if (given == url.parameters.end()) return absl::OkStatus();
  const std::string sync = ToLower(Trim(given->second));
  if (sync == "true") {
    url.parameters.erase(given);
  } else if (sync == "false") {
    given->second = sync;
  } else {
    return MakeError(Error::kInvalidArgument,
                     fmt::format("sync is {}; use true or false", Quote(given->second)));
  }
  return absl::OkStatus();
}

}  // namespace

Scheme RocksDbScheme() {
  Scheme scheme;
  scheme.name = "rocksdb";
  scheme.parameters = {"sync"};
  scheme.normalize = Normalize;
  scheme.make = [](BackendContext context) -> std::shared_ptr<Backend> {
    return std::make_shared<RocksDbBackend>(std::move(context));
  };
  return scheme;
}

}  // namespace metastore::internal
