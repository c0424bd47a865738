// The inside of a ResourceLock.
#pragma once

#include <metastore/resource_lock.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>

#include "locks/lock_base.h"

namespace metastore::internal {

// What a claim wants, and what it knows besides the record that it found.
struct Intent {
  std::string_view value;
  bool released = false;
  // The latest token that an earlier handle of this store had for the path.
  Token spent_token = 0;
  // The record belongs to a session that this store has lost.
  bool from_earlier_session = false;
  // This is the first acquisition, and its takeover rule accepts the record.
  bool may_take_over = false;
};

enum class Step {
  kCreate,
  kKeep,
  kRewrite,   // our record in this session needs another value or token
  kAdopt,     // bind our record to this session
  kReplace,   // delete and create, provided that the record's session still exists
  kTakeOver,  // as kReplace, of another owner's record
  kYield,
  kDelete,
  kNothing,  // there is nothing of ours to delete
};

Step NextStep(const Intent& intent, const std::optional<Record>& found);

class ResourceLockImpl;

// The claims of one LockManager. Belongs to the loop.
struct ResourceLockGroup {
  bool closed = false;
  std::unordered_set<ResourceLockImpl*> claims;
};

// A store's claims on one path form a line, of which only the first reads or writes. The others
// wait until it has ended, and are refused, or displace it, if it holds the lock.
class ResourceLockImpl final : public LockBase {
 public:
  ResourceLockImpl(std::shared_ptr<StoreCore> core, std::string path, std::string value,
                   std::shared_ptr<ResourceLockGroup> group = nullptr);

  // Call this once.
  Future<void> Acquire(AcquireOptions options, TakeoverRule rule);
  Future<void> UpdateValue(std::string value);

 private:
  bool Prepare() override;
  Future<void> Round(RoundStart start) override;
  void OnRefused(const absl::Status& error) override;
  void OnEvent(const Event& event) override;
  void OnStoreClosed() override;
  void OnTenureEnded() override;
  void OnEnded() override;
  Future<Guard> Fence(Time deadline) override;

  void Challenge(ResourceLockImpl& first);
  bool WindDown(ResourceLockImpl* next);
  void Leave();
  void WakeThoseBehind();
  bool Accepts(std::string_view value) const;

  Future<void> Reconcile(RoundStart start);
  Future<void> Bind(RoundStart start, std::optional<Stat> found, std::optional<Guard> guard);
  Future<void> Remove(RoundStart start, Stat found);
  std::uint64_t ChangeCount() const;
  absl::Status CheckReadIsRecent();
  void Track(const Stat& stat);
  void Own(const RoundStart& start, const Stat& stat);
  void Yield(const Record& found);
  void SuspendAndRefuseWrites(std::string detail);
  std::optional<Guard> GuardFor(Step step, const Stat& found) const;

  std::string value_;
  const std::shared_ptr<ResourceLockGroup> group_;
  // Empty without takeover.
  TakeoverRule takeover_;
  // A newer handle has taken over, record and all.
  bool displaced_ = false;
  Token spent_token_ = 0;
  // The record as it was last seen to be ours.
  Stat stat_;
  // A record of ours may exist, so ending takes a look.
  bool may_own_ = false;
  // The tenure of the latest round, and how many of its puts may yet land unseen.
  std::shared_ptr<const Tenure> tenure_;
  int doubts_ = 0;
  // Whether any of those would create a record, and whether any would replace one.
  bool doubts_create_ = false;
  bool doubts_replace_ = false;
  // How often the record was heard to come or go.
  std::uint64_t turnovers_ = 0;
  // ChangeCount before the latest read, when it was answered, and how often in a row a write that
  // rested on one waited too long.
  std::uint64_t upsets_at_read_ = 0;
  Time read_at_;
  int late_writes_ = 0;
  // A foreign session that has no member record to guard on.
  SessionId unregistered_ = 0;
  Waiters updates_;
  Waiters confirmations_;
};

}  // namespace metastore::internal
