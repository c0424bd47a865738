// Locks that contenders queue for, and are granted in the order of their arrival:
//
//   Mutex mutex(store, "/locks/compaction");
//   auto grant = mutex.Lock({.wait = std::chrono::seconds(10)}).Get();
//   if (grant.ok()) Compact(*grant);  // the end of its scope lets the next one in
//
// The objects only name a lock: they are cheap, copyable and thread-safe, and keep the store open.
// Each call is a contender of its own, so no lock is re-entrant. A waiter whose session ends joins
// the queue again at the back. A holder whose session ends, or whose entry is deleted, has lost the
// lock. Holders and waiters keep their places through a migration.
//
// A grant's token exceeds that of every earlier holder that it had to exclude.
//
// Each call can fail with the errors of Store, and with:
//   kLockBusy:  others were still ahead when `wait` ran out.
//   kCancelled: `cancel` was requested first.
// After an error the caller holds nothing, and its entry is removed as soon as that can be done.
#pragma once

#include <metastore/lock_handle.h>

#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace metastore {

struct WaitOptions {
  // How long to wait for others. Zero only tries. By default there is no limit.
  std::optional<Duration> wait = std::nullopt;
  // How long the store may take to put the caller in the queue and say who is ahead. By default
  // the store's timeout, or five seconds more than `wait` if that is sooner.
  std::optional<Duration> timeout = std::nullopt;
};
static_assert(std::is_trivially_copyable_v<WaitOptions>);

// One holder at a time. On ZooKeeper it also excludes Curator's InterProcessMutex and kazoo's Lock.
class Mutex {
 public:
  Mutex(Store store, std::string_view path) : store_(std::move(store)), path_(path) {}

  Future<LockHandle> Lock(WaitOptions options = {}, std::stop_token cancel = {}) const;

 private:
  Store store_;
  std::string path_;
};

// One writer, or any number of readers. A reader waits for the writers that came before it, so
// neither kind starves. A Mutex on the same path counts as a writer.
class ReadWriteLock {
 public:
  ReadWriteLock(Store store, std::string_view path) : store_(std::move(store)), path_(path) {}

  Future<LockHandle> Lock(WaitOptions options = {}, std::stop_token cancel = {}) const;
  Future<LockHandle> LockShared(WaitOptions options = {}, std::stop_token cancel = {}) const;

 private:
  Store store_;
  std::string path_;
};

// Up to `permits` holders at a time.
class Semaphore {
 public:
  Semaphore(Store store, std::string_view path, int permits)
      : store_(std::move(store)), path_(path), permits_(permits) {}

  // Takes one permit.
  //   kInvalidArgument: `permits` is below 1, or a contender ahead has another number of them.
  Future<LockHandle> Acquire(WaitOptions options = {}, std::stop_token cancel = {}) const;

 private:
  Store store_;
  std::string path_;
  int permits_;
};

enum class ContenderKind {
  kExclusive,  // of a Mutex, a writer, or another library's lock
  kShared,     // a reader
  kPermit,     // of a Semaphore
};

// A stable name in lower case, such as "exclusive".
std::string_view Name(ContenderKind kind);

struct Contender {
  std::string name;  // of its entry, below the lock's path
  ContenderKind kind = ContenderKind::kExclusive;
  bool holds = false;  // no one ahead keeps it waiting
  std::string owner;   // its entry's value, which for this library is Options::name
};

// The holders and waiters of the queued lock at `path`, in order; none if it is no such lock.
// It only reads, and is no snapshot.
Future<std::vector<Contender>> ListContenders(const Store& store, std::string_view path);

}  // namespace metastore
