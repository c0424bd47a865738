// The inside of a ResourceLock.
#pragma once

#include <metastore/resource_lock.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>

#include "locks/lock_base.h"
#include "locks/resource_lock_rules.h"

namespace metastore::internal {

class ResourceLockImpl;

// The locks of one LockManager. Belongs to the loop.
struct ResourceLockGroup {
  bool closed = false;
  std::unordered_set<ResourceLockImpl*> locks;
  Fanout<> closing;
};

// A lock that is one ephemeral record at its path. Each round reads that record, and NextStep says
// what to write.
//
// A store's locks at one path form a line, and only the first in it reads or writes. A later one
// waits if the first has ended and is cleaning up. If the first holds the lock, the later one is
// refused, or with takeover displaces it.
class ResourceLockImpl final : public LockBase {
 public:
  ResourceLockImpl(std::shared_ptr<StoreCore> core, std::string path, std::string value,
                   std::shared_ptr<ResourceLockGroup> group = nullptr);

  // Call this once.
  Future<void> Acquire(AcquireOptions options, TakeoverRule rule);
  Future<void> UpdateValue(std::string value);
  // Makes the lock lost where it would be suspended and write its record again.
  void DisableHealing() { heals_ = false; }

 private:
  bool Prepare() override;
  Future<void> Round(RoundStart start) override;
  void OnRefused(const absl::Status& error) override;
  void OnEvent(const Event& event) override;
  void OnStoreClosed() override;
  void OnTenureEnded() override;
  void OnEnded() override;
  std::string RecordPath() const override { return path(); }
  Future<Guard> GuardForWrite(Time deadline) override;

  void ContestWith(ResourceLockImpl& first);
  bool CleanUp(ResourceLockImpl* next);
  void Leave();
  void WakeThoseBehind();
  bool Accepts(std::string_view value) const;

  Future<void> Reconcile(RoundStart start);
  Future<void> PutRecord(RoundStart start, std::optional<Stat> found, std::optional<Guard> guard);
  Future<void> AwaitPut(RoundStart start, Future<Written> put, bool creates, bool owned);
  Future<void> DeleteRecord(RoundStart start, Stat found);
  Future<void> AwaitDelete(Future<Written> deletion);
  absl::Status CheckReadIsRecent();
  void Track(const Stat& stat);
  Future<void> GrantIfNeeded(RoundStart start, Stat stat);
  void GiveWayTo(const Record& found);
  void SuspendAndRefuseWrites(std::string detail);
  std::optional<Guard> GuardFor(Step step, const Stat& found) const;

  // What is known of the record. A lock that has ended hands this to the next in line.
  struct Knowledge {
    // The record as it was last seen to be ours.
    Stat stat;
    // A record of ours may exist, so a release must read the path.
    bool may_own = false;
    // The tenure of the latest round.
    std::shared_ptr<const Tenure> tenure;
    UnansweredPuts unanswered;
    // The latest token that an earlier lock in the line had.
    Token spent_token = 0;
  };

  std::string value_;
  const std::shared_ptr<ResourceLockGroup> group_;
  // Empty without takeover.
  TakeoverRule takeover_;
  // A newer handle has taken over, record and all.
  bool displaced_ = false;
  bool heals_ = true;
  Knowledge known_;
  ReadFreshness freshness_;
  // A foreign session that has no member record to guard on.
  SessionId unregistered_ = 0;
  RoundWaiters updates_;
  RoundWaiters confirmations_;
};

}  // namespace metastore::internal
