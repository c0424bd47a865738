// RocksDB, kept working on a full disk, and from harming a process that exits or forks.
#pragma once

#include <absl/status/status.h>
#include <rocksdb/db.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "backends/rocksdb/reserve.h"

namespace metastore::internal {

// Whether `status` tells of a full disk or quota.
bool IsDiskFull(const rocksdb::Status& status);

// The database in `folder`, which the caller must hold. Every method blocks. Thread-safe.
class Database {
 public:
  explicit Database(const std::string& folder);
  ~Database();
  Database(const Database&) = delete;
  Database& operator=(const Database&) = delete;

  rocksdb::Status Open(bool create);
  // Gives `read` an iterator over all entries.
  rocksdb::Status Scan(const std::function<rocksdb::Status(rocksdb::Iterator&)>& read);
  // Only a batch that is `essential` may draw on the reserve.
  rocksdb::Status Write(rocksdb::WriteBatch& batch, bool sync, bool essential);

 private:
  static void OnExit(int code, void* /*unused*/);
  // These need the mutex.
  rocksdb::Status Reopen(bool create);
  rocksdb::Status OpenWith(const rocksdb::Options& options);

  const std::string path_;
  const DiskReserve reserve_;
  std::mutex mutex_;
  std::unique_ptr<rocksdb::DB> db_;
  // Set while RocksDB runs without flushes: the room at which to try them again.
  std::optional<std::uint64_t> room_for_flushes_;
};

}  // namespace metastore::internal
