// A Mutex that its owner can lock again:
//
//   LockOwner job;
//   ReentrantMutex mutex(store, "/locks/compaction");
//   auto outer = mutex.Lock(job).Get();
//   auto inner = mutex.Lock(job).Get();  // at once, on any thread, and with the same token
//
// Holds are counted for each owner, not for each thread, so they can pass through callbacks and
// coroutines. The lock is released with the owner's last hold. To everyone else it is a Mutex.
#pragma once

#include <metastore/queued_lock.h>

#include <memory>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

namespace metastore {

namespace internal {
class OwnedLocks;
struct OwnedLock;
}  // namespace internal

// Who holds re-entrant mutexes. Thread-safe. Copies are one owner, and holds may outlive it. An
// owner that locks one path through two stores is two contenders.
class LockOwner {
 public:
  LockOwner();
  // Moving copies, so that no owner is ever empty.
  LockOwner(const LockOwner&) = default;
  LockOwner& operator=(const LockOwner&) = default;

 private:
  friend class ReentrantMutex;
  std::shared_ptr<internal::OwnedLocks> locks_;
};

// One of an owner's holds. Move-only. Its const methods are thread-safe.
class ReentrantHold {
 public:
  ReentrantHold() = default;
  ReentrantHold(ReentrantHold&&) noexcept = default;
  ReentrantHold& operator=(ReentrantHold&& other) noexcept;
  // Gives this hold up. For the last one, it waits as ~LockHandle does.
  ~ReentrantHold();

  // The grant that the owner's holds share, for its state, its token and guarded writes. Releasing
  // that ends them all. It is an empty handle once this hold has been given up.
  const LockHandle& lock() const;
  // How many holds share the grant; 0 once this one has been given up.
  int holds() const;

  // Gives this hold up. For the last one, it completes as LockHandle::Release does. It is
  // idempotent.
  Future<void> Release();

 private:
  friend class internal::OwnedLocks;
  explicit ReentrantHold(std::shared_ptr<internal::OwnedLock> lock) : lock_(std::move(lock)) {}

  std::shared_ptr<internal::OwnedLock> lock_;
};

// Like Mutex, it only names a lock: it is cheap, copyable and thread-safe, and keeps the store
// open.
class ReentrantMutex {
 public:
  ReentrantMutex(Store store, std::string_view path) : store_(std::move(store)), path_(path) {}

  // As Mutex::Lock, unless `owner` holds the lock: then it adds a hold, and asks no server. Calls
  // of one owner that wait together are all granted with the first of them.
  //   kLockLost: the owner still has holds on a grant that is lost. Give those up first.
  Future<ReentrantHold> Lock(const LockOwner& owner, WaitOptions options = {},
                             std::stop_token cancel = {}) const;

 private:
  Store store_;
  std::string path_;
};

}  // namespace metastore
