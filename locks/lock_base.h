// The inside of a LockHandle.
#pragma once

#include <metastore/resource_lock.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "core/fork.h"
#include "locks/reconciler.h"
#include "locks/state_publisher.h"

namespace metastore::internal {

// A reconciler that can hold a lock. It counts as suspended until it is first granted. Methods
// belong to the loop unless they say otherwise.
class LockBase : public Reconciler {
 public:
  LockBase(std::shared_ptr<StoreCore> core, std::string path);

  LockState state() const;                  // any thread
  std::optional<Token> ValidToken() const;  // any thread
  StatePublisher<LockEvent>& publisher() const { return *publisher_; }

  // Any thread. Makes the lock read as released at once. Release must follow.
  void Disown();
  // As on LockHandle. It also ends an acquisition that is under way.
  Future<void> Release();
  Future<void> Ended();
  // A guarded write. `token` is the one under which the caller decided on it.
  Future<Written> Write(WriteCall call, std::optional<Token> token);

 protected:
  // Whether the lock is released or lost, and whether it has ever been granted.
  bool ended() const { return ended_; }
  bool granted() const { return granted_; }
  // 0 unless the lock is held, or would be if a migration were not in doubt.
  Token token() const { return token_; }

  // False for a token from before the store's tokens were raised, or had to be.
  bool IsCurrent(Token token) const { return EpochOf(token) >= core().continuity().least_epoch; }
  // It does not grant a token that shows the store to have gone back, but ends the session.
  void Grant(Token token, std::shared_ptr<const Tenure> tenure);
  void Suspend(std::string detail);
  void Lose(std::string detail);
  // Ends the lock as released, and its acquisition with `error`.
  void Abandon(const absl::Status& error);

  // Starts the reconciler. The future completes with the first Grant, or with Abandon.
  Future<void> AwaitGrant(Time deadline);
  // Abandons the acquisition at `when` with the error that `why` then gives.
  void GiveUpAt(Time when, std::function<absl::Status()> why);
  // Abandons it if the store has not answered by `deadline`.
  void ExpectAnswerBy(Time deadline);

  // Those who wait for the record to be gone.
  Waiters& releases() { return releases_; }
  // Whether a guarded write is in flight, even one whose caller has timed out.
  bool writing() const { return writes_ > 0; }
  // Completes when none is.
  Future<void> WritesLanded();

  void CheckSession() override;
  void OnRefused(const absl::Status& error) override;
  void OnStoreClosed() override;
  void Count(StoreStats& stats) const override;

  // The tenure in which the lock was granted has ended.
  virtual void OnTenureEnded() = 0;
  // Called once, when the lock is released or lost.
  virtual void OnEnded() = 0;
  // The condition under which a write may apply.
  virtual Future<Guard> Fence(Time deadline) = 0;

 private:
  void LoseIfStoreChanged();
  void Publish(LockState state, std::string detail);
  void End(LockState state, const absl::Status& error);
  absl::Status CheckStillHeld(std::optional<Token> token) const;
  Future<void> OutwaitWrite(std::string path, std::shared_ptr<const Tenure> tenure);
  void CountLanded();

  // What other threads read.
  struct Snapshot {
    LockState state = LockState::kSuspended;
    Token token = 0;
    std::shared_ptr<const Tenure> tenure;
  };
  mutable ForkSafeMutex mutex_;
  Snapshot snapshot_;

  bool granted_ = false;
  bool ended_ = false;
  bool lapsed_ = false;
  Token token_ = 0;
  std::shared_ptr<const Tenure> tenure_;
  // The latest token that was granted, and Continuity::breaks at that time.
  Token last_token_ = 0;
  std::uint64_t breaks_ = 0;
  absl::Status ending_;
  int writes_ = 0;
  std::optional<Promise<void>> acquisition_;
  Timer patience_;
  Waiters releases_;
  std::vector<Promise<void>> awaiting_end_;
  std::vector<Promise<void>> awaiting_writes_;
  const std::shared_ptr<StatePublisher<LockEvent>> publisher_ =
      std::make_shared<StatePublisher<LockEvent>>();
};

struct LockAccess {
  template <typename Handle>
  static Handle Wrap(std::shared_ptr<LockBase> hold) {
    return Handle(std::move(hold));
  }
};

// Any thread. A guarded write under `hold`, which may be null.
Future<Written> GuardedPut(const std::shared_ptr<LockBase>& hold, std::string_view path,
                           std::string value, const PutOptions& options);
Future<void> GuardedDelete(const std::shared_ptr<LockBase>& hold, std::string_view path,
                           const DeleteOptions& options);

// Any thread. Runs `release` on the loop for a destructor, and waits as ~LockHandle says.
void ReleaseAtEndOfScope(StoreCore& core, absl::AnyInvocable<Future<void>()> release);

// Refuses a lock's path or value that no put could write. Thread-safe.
absl::Status CheckLockRecord(const StoreCore& core, std::string_view path,
                             const std::string& value);

}  // namespace metastore::internal
