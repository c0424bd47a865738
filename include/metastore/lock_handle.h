// What every kind of lock gives its holder: a state, a fencing token and guarded writes.
#pragma once

#include <metastore/store.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace metastore {

namespace internal {
class LockBase;
struct LockAccess;
}  // namespace internal

enum class LockState {
  kHeld,
  kSuspended,  // someone else may hold it by now: stop work until it is held again
  kLost,       // for good
  kReleased,   // for good, by Release, by scope or by closing the store
};

// A stable name in lower case, such as "suspended".
std::string_view Name(LockState state);

struct LockEvent {
  LockState state = LockState::kHeld;
  Token token = 0;     // 0 unless the lock is held
  std::string detail;  // for people: why it is suspended or lost
};

// Holds a lock until it is released, lost or destroyed. Move-only, and otherwise thread-safe.
// It does not keep its store open. An empty handle, such as a moved-from one, acts as released.
//
// A short outage and a migration leave a lock held. Events follow the facts with a delay, so rest
// safety on ValidToken and on guarded writes.
class LockHandle {
 public:
  LockHandle() = default;
  LockHandle(LockHandle&&) noexcept = default;
  LockHandle& operator=(LockHandle&& other) noexcept;
  // Releases the lock, and is safe on any thread and in any callback. It waits for the record to be
  // deleted, but not while the store is disconnected, and for five seconds at most. What is left to
  // do is done in the background.
  ~LockHandle();

  std::string_view path() const;
  LockState state() const;

  // The fencing token, if the lock is held at this instant. It reads the clock and does not block,
  // so it is right even just after the process was paused. Only a takeover or an outside delete can
  // end a lock before this knows; against those, have the protected resource compare tokens.
  std::optional<Token> ValidToken() const;

  // Reports the present state, and then each change of state or token, on the callback executor.
  Subscription OnChange(std::function<void(const LockEvent&)> listener) const;

  // Completes when the lock ends: OK if it was released, and with kLockLost if it was lost.
  Future<void> Ended() const;

  // As on Store, but guarded: the server applies no such write once the lock has a new holder.
  //   kFenced:      the lock is suspended or has ended; nothing changed.
  //   kUnsupported: the store is an Oxia before 0.15.3, or is an Oxia that a client of release
  //                 0.1.0 is writing to.
  Future<Written> Put(std::string_view path, std::string value, PutOptions options = {}) const;
  Future<void> Delete(std::string_view path, DeleteOptions options = {}) const;
  Future<std::vector<Written>> Commit(const Transaction& transaction,
                                      CommitOptions options = {}) const;
  // Each record's delete is guarded. After an error, part of the tree may be gone.
  Future<void> DeleteTree(std::string_view path) const;

  // Gives the lock up at once, and completes when its record is gone. It is idempotent, succeeds
  // for a lost lock, and never deletes another holder's record. After an error the store keeps
  // trying, and another call waits again.
  Future<void> Release() const;

 protected:
  explicit LockHandle(std::shared_ptr<internal::LockBase> impl) : impl_(std::move(impl)) {}
  const std::shared_ptr<internal::LockBase>& impl() const { return impl_; }

 private:
  friend struct internal::LockAccess;

  std::shared_ptr<internal::LockBase> impl_;
};

}  // namespace metastore
