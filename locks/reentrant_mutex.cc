// Each call that finds no grant to share is a contender of its own, with its own deadline and stop
// token. The first to be granted gives every other waiting call of its owner a hold, and cancels
// their contenders.
#include <fmt/core.h>
#include <metastore/reentrant_mutex.h>

#include <map>
#include <mutex>
#include <vector>

#include "core/fork.h"
#include "core/store_core.h"
#include "core/text.h"

namespace metastore {
namespace internal {

using OwnedLockKey = std::pair<std::shared_ptr<StoreCore>, std::string>;

// One grant.
struct OwnedLock {
  std::shared_ptr<OwnedLocks> owner;
  OwnedLockKey key;
  LockHandle handle;
  int holds = 0;  // under the owner's mutex
};

// The grants and the waiting calls of one owner. Thread-safe.
class OwnedLocks : public std::enable_shared_from_this<OwnedLocks> {
 public:
  Future<ReentrantHold> Lock(const Store& store, const std::string& path, WaitOptions options,
                             std::stop_token cancel);
  // Whether that was the last hold.
  bool GiveUp(OwnedLock& lock);
  int CountHolds(const OwnedLock& lock) {
    const std::lock_guard guard(mutex_);
    return lock.holds;
  }

 private:
  struct Waiter {
    std::stop_source stop;
    // Once set, it counts a hold for this call.
    std::shared_ptr<OwnedLock> granted;
  };
  struct Contention {
    OwnedLockKey key;
    std::shared_ptr<Waiter> waiter;
    Future<LockHandle> locking;
    std::stop_token cancel;
  };

  Future<ReentrantHold> Await(std::shared_ptr<Contention> call);
  std::vector<std::stop_source> Conclude(const Contention& call, Result<LockHandle>& outcome);

  ForkSafeMutex mutex_;
  // Each has a hold, which keeps it alive.
  std::map<OwnedLockKey, std::weak_ptr<OwnedLock>> held_;
  std::multimap<OwnedLockKey, std::shared_ptr<Waiter>> waiting_;
};

Future<ReentrantHold> OwnedLocks::Lock(const Store& store, const std::string& path,
                                       WaitOptions options, std::stop_token cancel) {
  const auto& core = StoreAccess::CoreOf(store);
  if (cancel.stop_requested()) {
    return core->Refuse<ReentrantHold>(
        MakeError(Error::kCancelled, "stopped waiting for the lock " + Quote(path)));
  }
  const OwnedLockKey key(core, path);
  const auto waiter = std::make_shared<Waiter>();
  std::unique_lock guard(mutex_);
  const auto found = held_.find(key);
  const std::shared_ptr<OwnedLock> lock = found == held_.end() ? nullptr : found->second.lock();
  const LockState state = lock ? lock->handle.state() : LockState::kReleased;
  if (state == LockState::kLost) {
    guard.unlock();
    return core->Refuse<ReentrantHold>(MakeError(
        Error::kLockLost,
        fmt::format("cannot lock {} again: its owner has lost it; release its holds first",
                    Quote(path))));
  }
  if (state != LockState::kReleased) {
    ++lock->holds;
    guard.unlock();
    Promise<ReentrantHold> promise(core->callbacks());
    Future<ReentrantHold> future = promise.future();
    promise.Set(ReentrantHold(lock));
    return future;
  }
  waiting_.emplace(key, waiter);
  guard.unlock();

  Future<LockHandle> locking = Mutex(store, path).Lock(options, waiter->stop.get_token());
  auto call =
      std::make_shared<Contention>(Contention{key, waiter, std::move(locking), std::move(cancel)});
  return core->RunAlways([self = shared_from_this(), call] { return self->Await(call); });
}

Future<ReentrantHold> OwnedLocks::Await(std::shared_ptr<Contention> call) {
  const auto self = shared_from_this();
  const std::function<void()> on_cancel = [stop = call->waiter->stop] { stop.request_stop(); };
  const std::stop_callback<std::function<void()>> cancellation(call->cancel, on_cancel);
  Future<LockHandle>& locking = call->locking;
  auto outcome = co_await locking;
  for (const std::stop_source& other : Conclude(*call, outcome)) other.request_stop();
  if (!call->waiter->granted) co_return outcome.status();
  co_return ReentrantHold(std::move(call->waiter->granted));
}

// Takes the call off the waiting list. If it has won, so have the others, whose contenders it
// gives.
std::vector<std::stop_source> OwnedLocks::Conclude(const Contention& call,
                                                   Result<LockHandle>& outcome) {
  const std::lock_guard guard(mutex_);
  if (call.waiter->granted) return {};
  const auto [first, last] = waiting_.equal_range(call.key);
  if (!outcome.ok()) {
    waiting_.erase(
        std::find_if(first, last, [&](const auto& each) { return each.second == call.waiter; }));
    return {};
  }
  const auto lock = std::make_shared<OwnedLock>();
  lock->owner = shared_from_this();
  lock->key = call.key;
  lock->handle = *std::move(outcome);
  held_[call.key] = lock;
  std::vector<std::stop_source> others;
  for (auto each = first; each != last; ++each) {
    ++lock->holds;
    each->second->granted = lock;
    if (each->second != call.waiter) others.push_back(each->second->stop);
  }
  waiting_.erase(first, last);
  return others;
}

bool OwnedLocks::GiveUp(OwnedLock& lock) {
  const std::lock_guard guard(mutex_);
  METASTORE_CHECK(lock.holds > 0);
  if (--lock.holds > 0) return false;
  // A later grant has taken its place if this one was released through its handle.
  const auto found = held_.find(lock.key);
  if (found != held_.end() && found->second.lock().get() == &lock) held_.erase(found);
  return true;
}

}  // namespace internal

LockOwner::LockOwner() : locks_(std::make_shared<internal::OwnedLocks>()) {}

ReentrantHold& ReentrantHold::operator=(ReentrantHold&& other) noexcept {
  ReentrantHold replaced(std::move(other));
  lock_.swap(replaced.lock_);
  return *this;
}

// The handle's own destructor releases the lock, when the last pointer to the grant goes.
ReentrantHold::~ReentrantHold() {
  if (lock_) lock_->owner->GiveUp(*lock_);
}

const LockHandle& ReentrantHold::lock() const {
  static const auto* const kEmpty = new LockHandle;
  return lock_ ? lock_->handle : *kEmpty;
}

int ReentrantHold::holds() const { return lock_ ? lock_->owner->CountHolds(*lock_) : 0; }

Future<void> ReentrantHold::Release() {
  auto lock = std::move(lock_);
  if (!lock || !lock->owner->GiveUp(*lock)) return internal::Succeeded();
  Future<void> released = lock->handle.Release();
  // The handle's destructor would block this thread until then. On the loop it does not.
  const std::shared_ptr<EventLoop> loop = lock->key.first->loop();
  loop->Post([handle = std::move(lock->handle)] {});
  return released;
}

Future<ReentrantHold> ReentrantMutex::Lock(const LockOwner& owner, WaitOptions options,
                                           std::stop_token cancel) const {
  return owner.locks_->Lock(store_, path_, options, std::move(cancel));
}

}  // namespace metastore
