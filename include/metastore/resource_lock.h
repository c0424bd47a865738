// A lock that is one ephemeral record with the holder's value, and that heals itself:
//
//   LockManager locks(store);
//   auto lock = locks.Acquire("/shards/7", "node-1").Get();
//   if (lock.ok() && lock->ValidToken()) ...
#pragma once

#include <metastore/lock_handle.h>

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace metastore {

namespace internal {
struct ResourceLockGroup;
}

struct AcquireOptions {
  // Replace a holder that is an earlier run of this same owner, without waiting for its session to
  // expire. If that holder is alive after all, its lock is lost, and it learns so only afterwards.
  bool takeover = false;
  // How long the store may take to grant the lock or to say that it is busy.
  std::optional<Duration> timeout = std::nullopt;
  // How long to wait while it is busy, through outages, lost sessions and migrations. Zero only
  // tries, and Duration::max() has no limit. Those who wait are not served in order.
  Duration wait = Duration::zero();
};
static_assert(std::is_trivially_copyable_v<AcquireOptions>);

// Says whether the holder that wrote `value` may be taken over. It runs on the store's own thread,
// so it must be quick and must not call the store. Throwing means no.
using TakeoverRule = std::function<bool(std::string_view value)>;

// When its session ends or its record is deleted, the lock is suspended, writes the record again
// and is held with a larger token. It is lost only if it finds someone else's record there.
class ResourceLock : public LockHandle {
 public:
  ResourceLock() = default;

  // Changes the record's value, and keeps the token.
  //   kLockLost: the lock is lost or released.
  // After any other error the lock keeps trying.
  Future<void> UpdateValue(std::string value) const;

 private:
  friend struct internal::LockAccess;
  explicit ResourceLock(std::shared_ptr<internal::LockBase> impl) : LockHandle(std::move(impl)) {}
};

// Acquires and inspects ResourceLocks. Thread-safe. Copies are one manager, and keep the store
// open. Locks may outlive it. Callers exclude each other even if they share a manager or a store.
class LockManager {
 public:
  explicit LockManager(Store store);

  // Takes the lock if it is free. With `options.takeover`, it also replaces a holder that `rule`
  // accepts, or without a rule one whose value equals `value`.
  //   kLockBusy:  someone else holds it, or the record is persistent, and `options.wait` ran out.
  //   kCancelled: `cancel` was requested first.
  //   kClosed:    the manager or the store is closed.
  // After any error the caller holds nothing, and a record that lands late is removed.
  Future<ResourceLock> Acquire(std::string_view path, std::string value,
                               AcquireOptions options = {}, TakeoverRule rule = nullptr,
                               std::stop_token cancel = {}) const;

  // The holder's value, or nullopt if no one holds the lock.
  Future<std::optional<std::string>> Read(std::string_view path, ReadOptions options = {}) const;

  // The sorted names of the locks that are held directly below `parent`.
  Future<std::vector<std::string>> List(std::string_view parent, ReadOptions options = {}) const;

  // Fails this manager's pending and later acquisitions with kClosed, and releases its locks.
  // It is idempotent.
  Future<void> Close() const;

 private:
  Store store_;
  std::shared_ptr<internal::ResourceLockGroup> group_;
};

}  // namespace metastore
