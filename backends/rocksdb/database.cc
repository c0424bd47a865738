#include "backends/rocksdb/database.h"

#include <rocksdb/env.h>
#include <rocksdb/listener.h>
#include <rocksdb/write_batch.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <set>

#include "core/fork.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kWriteBufferBytes = std::size_t{16} << 20;
// So large that it is never flushed.
constexpr std::size_t kCrampedWriteBufferBytes = std::size_t{4} << 30;

// RocksDB 7.8 aborts on the next line after one that it could not write to its own log file. What
// matters in that file reaches us as a status anyway.
class NoInfoLog final : public rocksdb::Logger {
 public:
  using Logger::Logv;
  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
};

// We recover by opening the database again, which RocksDB's own attempts would race with.
class NoAutoRecovery final : public rocksdb::EventListener {
 public:
  void OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason /*reason*/, rocksdb::Status /*error*/,
                            bool* auto_recovery) override {
    *auto_recovery = false;
  }
};

rocksdb::Options UsualOptions() {
  rocksdb::Options options;
  // A torn last write was never acknowledged. The default would also drop, in silence, all that
  // follows damage in the middle of the log.
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kTolerateCorruptedTailRecords;
  options.compression = rocksdb::kNoCompression;  // so that any build of RocksDB reads it
  options.write_buffer_size = kWriteBufferBytes;
  options.max_file_opening_threads = 1;
  options.allow_fallocate = false;  // it would take the room that the reserve has given up
  options.info_log = std::make_shared<NoInfoLog>();
  options.listeners.push_back(std::make_shared<NoAutoRecovery>());
  options.max_bgerror_resume_count = 0;
  return options;
}

struct OpenDatabases {
  static OpenDatabases& Instance() {
    static auto* const instance = new OpenDatabases;
    return *instance;
  }

  const ProcessBound process;
  std::atomic<bool> exiting = false;
  std::mutex mutex;
  std::set<Database*> all;
};

rocksdb::Status Exiting() { return rocksdb::Status::IOError("the process is exiting"); }

}  // namespace

bool IsDiskFull(const rocksdb::Status& status) {
  return status.IsNoSpace() ||
         (status.IsIOError() && status.ToString().find("quota exceeded") != std::string::npos);
}

Database::Database(const std::string& folder) : path_(folder + "/db"), reserve_(folder) {
  OpenDatabases& open = OpenDatabases::Instance();
  const std::lock_guard lock(open.mutex);
  open.all.insert(this);
}

Database::~Database() {
  OpenDatabases& open = OpenDatabases::Instance();
  const std::lock_guard lock(open.mutex);
  db_.reset();
  open.all.erase(this);
}

// Runs before RocksDB's static objects are destroyed. A database that is used or closed after that
// crashes. In a child of fork(), those destructors wait for ever for the parent's threads, and the
// only way past them is to end the process here.
void Database::OnExit(int code, void* /*unused*/) {
  OpenDatabases& open = OpenDatabases::Instance();
  if (open.process.inherited()) {
    std::cout.flush();
    std::fflush(nullptr);
    _exit(code);
  }
  open.exiting = true;
  const std::lock_guard lock(open.mutex);
  for (Database* database : open.all) {
    const std::lock_guard idle(database->mutex_);
    database->db_.reset();
  }
}

rocksdb::Status Database::Open(bool create) {
  const std::lock_guard lock(mutex_);
  // Exit handlers run in reverse order, so ours must be registered after RocksDB's statics are
  // made. Some are made with its Env, and the rest by its first database.
  rocksdb::Env::Default();
  [[maybe_unused]] static const int after_env = on_exit(OnExit, nullptr);
  rocksdb::Status status = Reopen(create);
  [[maybe_unused]] static const int after_database = on_exit(OnExit, nullptr);
  return status;
}

rocksdb::Status Database::Reopen(bool create) {
  db_.reset();
  if (OpenDatabases::Instance().exiting) return Exiting();
  rocksdb::Options options = UsualOptions();
  options.create_if_missing = create;
  room_for_flushes_.reset();
  const auto stop_flushes = [&] {
    options.write_buffer_size = kCrampedWriteBufferBytes;
    room_for_flushes_ = reserve_.Room() + kWriteBufferBytes;
    reserve_.Release();
  };

  // On a disk that is nearly full, try to get the room of deleted records back. The log is flushed
  // in one piece, so that a record which it both writes and deletes takes none.
  const bool full = !reserve_.CheckRoom(kWriteBufferBytes).ok();
  if (full) stop_flushes();
  rocksdb::Status status = OpenWith(options);
  if (status.ok() && full) status = db_->CompactRange({}, nullptr, nullptr);
  if (IsDiskFull(status)) {
    // Try again so that RocksDB writes nothing large but its log.
    db_.reset();
    stop_flushes();
    options.avoid_flush_during_recovery = true;
    options.disable_auto_compactions = true;
    status = OpenWith(options);
  }
  reserve_.LeaveFree(0);
  return status;
}

rocksdb::Status Database::OpenWith(const rocksdb::Options& options) {
  rocksdb::DB* opened = nullptr;
  rocksdb::Status status = rocksdb::DB::Open(options, path_, &opened);
  db_.reset(opened);
  return status;
}

rocksdb::Status Database::Scan(const std::function<rocksdb::Status(rocksdb::Iterator&)>& read) {
  const std::lock_guard lock(mutex_);
  if (!db_) return Exiting();
  rocksdb::ReadOptions options;
  options.fill_cache = false;
  const std::unique_ptr<rocksdb::Iterator> entry(db_->NewIterator(options));
  return read(*entry);
}

rocksdb::Status Database::Write(rocksdb::WriteBatch& batch, bool sync, bool essential) {
  const std::lock_guard lock(mutex_);
  if (!db_) return Exiting();
  if (room_for_flushes_ && reserve_.Room() >= *room_for_flushes_) {
    if (rocksdb::Status reopened = Reopen(false); !reopened.ok()) return reopened;
  }
  const auto write = [&] {
    reserve_.LeaveFree(essential ? batch.GetDataSize() : 0);
    rocksdb::WriteOptions options;
    options.sync = sync;
    return db_->Write(options, &batch);
  };
  rocksdb::Status status = write();
  if (!IsDiskFull(status)) return status;
  // The error may be that of an earlier flush, after which RocksDB refuses all writes. To write
  // the batch twice does no harm, as it holds only whole values and deletes.
  status = Reopen(false);
  return status.ok() ? write() : status;
}

}  // namespace metastore::internal
