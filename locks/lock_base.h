// The inside of a LockHandle.
#pragma once

#include <metastore/resource_lock.h>

#include <memory>
#include <optional>
#include <string>

#include "core/fork.h"
#include "locks/guarded_writes.h"
#include "locks/reconciler.h"
#include "locks/state_publisher.h"

namespace metastore {
class Candidate;
}

namespace metastore::internal {

// Where a lock is in its life. Users see the first three all as LockState::kSuspended.
enum class LockPhase {
  kAcquiring,  // it has never been granted
  kInDoubt,    // it is held or not, depending on the outcome of a migration
  kSuspended,  // its record may be gone, and a round is to make it again
  kHeld,
  kReleased,  // this and the next are final
  kLost,
};

// What the two kinds of lock share: the phase, the token and guarded writes. Methods belong to the
// loop unless they say otherwise.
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
  GuardedWrites& writes() { return writes_; }
  // An operator has evicted it. Its holder sees it as lost, though its phase may not be final yet.
  bool evicted() const { return evicted_; }
  // For one that has not finished: whether it is a resource lock that `request` means, or may yet
  // turn out to be at its grant.
  bool OwesRecordTo(const EvictionRequest& request) const {
    return MayOwnPath() && request.record == path() && first_token_ <= request.revision;
  }

 protected:
  bool acquiring() const { return phase_ == LockPhase::kAcquiring; }
  bool ended() const { return phase_ == LockPhase::kReleased || phase_ == LockPhase::kLost; }
  // 0 unless the lock is held or in doubt.
  Token token() const {
    return phase_ == LockPhase::kHeld || phase_ == LockPhase::kInDoubt ? token_ : 0;
  }

  // False for a token from before the store's tokens were raised, or had to be.
  bool IsCurrent(Token token) const { return EpochOf(token) >= core().continuity().least_epoch(); }
  // Call this once the lock's record is there, and Grant only if it succeeds. See fence_note.h.
  Future<void> ShutOutEarlierHolders();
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
  RoundWaiters& releases() { return releases_; }
  void CheckSession() override;
  void OnRefused(const absl::Status& error) override;
  void OnStoreClosed() override;
  void Count(StoreStats& stats) const override;

  // The tenure in which the lock was granted has ended.
  virtual void OnTenureEnded() = 0;
  // Called once, when the lock is released or lost.
  virtual void OnEnded() = 0;
  // The ephemeral record by which the lock is held.
  virtual std::string RecordPath() const = 0;
  // The guard under which a write may apply. On a backend that cannot check one, this must read
  // that the lock still has its record.
  virtual Future<Guard> GuardForWrite(Time deadline);

 private:
  friend class GuardedWrites;

  void LoseIfStoreChanged();
  void ObeyEviction();
  void Become(LockPhase next, std::string detail);
  void End(LockPhase last, const absl::Status& error);

  // What other threads read. They compare the tenure's deadline with the clock themselves, so a
  // process that wakes from a long pause knows of it before the loop has run.
  struct Snapshot {
    LockState state = LockState::kSuspended;
    Token token = 0;
    std::shared_ptr<const Tenure> tenure;
  };
  mutable ForkSafeMutex mutex_;
  Snapshot snapshot_;

  LockPhase phase_ = LockPhase::kAcquiring;
  // Of the latest grant: its token, its tenure, and Continuity::breaks at that time.
  Token token_ = 0;
  std::shared_ptr<const Tenure> tenure_;
  std::uint64_t breaks_ = 0;
  Token first_token_ = 0;
  bool evicted_ = false;
  // Why the lock was lost or evicted; otherwise OK.
  absl::Status loss_;
  GuardedWrites writes_{*this};
  std::optional<Promise<void>> acquisition_;
  Timer patience_;
  RoundWaiters releases_;
  WaitList<> awaiting_end_;
  const std::shared_ptr<StatePublisher<LockEvent>> publisher_ =
      std::make_shared<StatePublisher<LockEvent>>();
};

struct LockAccess {
  template <typename Handle>
  static Handle Wrap(std::shared_ptr<LockBase> impl) {
    return Handle(std::move(impl));
  }
  // Any thread. Null for an empty handle, and for a candidate without a lock.
  static std::shared_ptr<LockBase> ImplOf(const LockHandle& handle) { return handle.impl_; }
  static std::shared_ptr<LockBase> ImplOf(const Candidate& candidate);
};

// Any thread. A guarded write under `impl`, which may be null.
Future<Written> GuardedPut(const std::shared_ptr<LockBase>& impl, std::string_view path,
                           std::string value, const PutOptions& options);
Future<void> GuardedDelete(const std::shared_ptr<LockBase>& impl, std::string_view path,
                           const DeleteOptions& options);
Future<std::vector<Written>> GuardedCommit(const std::shared_ptr<LockBase>& impl,
                                           const Transaction& transaction,
                                           const CommitOptions& options);
Future<void> GuardedDeleteTree(const std::shared_ptr<LockBase>& impl, std::string_view path);

// Any thread. Runs `release` on the loop for a destructor, and waits as ~LockHandle says.
void ReleaseAtEndOfScope(StoreCore& core, absl::AnyInvocable<Future<void>()> release);

// Refuses a lock's path or value that no put could write. Thread-safe.
absl::Status CheckLockRecord(const StoreCore& core, std::string_view path,
                             const std::string& value);

}  // namespace metastore::internal
