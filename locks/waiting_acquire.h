// LockManager::Acquire for a caller that can wait or cancel.
#pragma once

#include <memory>
#include <stop_token>
#include <string>

#include "locks/resource_lock_impl.h"

namespace metastore::internal {

absl::Status ManagerClosed();

// It makes ordinary attempts, one after another, and writes nothing in between. As a reconciler it
// runs no rounds: it only uses the scheduler to hear when the record may have gone, which covers
// events, new sessions and migrations alike. Belongs to the loop.
class WaitingAcquire final : public Reconciler {
 public:
  WaitingAcquire(std::shared_ptr<StoreCore> core, std::string path, std::string value,
                 std::shared_ptr<ResourceLockGroup> group);

  // Call this once.
  Future<ResourceLock> Acquire(AcquireOptions options, TakeoverRule rule, std::stop_token cancel);

 private:
  bool Prepare() override;
  Future<void> Round(RoundStart /*start*/) override { return Succeeded(); }
  void OnRefused(const absl::Status& error) override { Stop(error); }
  void OnEvent(const Event& event) override;
  void OnStoreClosed() override { Stop(StoreClosed()); }
  void Count(StoreStats& stats) const override { stats.locks_waiting += attempt_ ? 0 : 1; }

  Future<ResourceLock> Persist(AcquireOptions options, TakeoverRule rule);
  void FollowLocalHolder();
  void Stop(const absl::Status& error);

  const std::string value_;
  const std::shared_ptr<ResourceLockGroup> group_;
  // Set while an attempt is under way.
  std::shared_ptr<ResourceLockImpl> attempt_;
  std::weak_ptr<ResourceLockImpl> local_holder_;
  // The record may have gone since the latest attempt began.
  bool worth_trying_ = false;
  // Why the caller no longer waits; OK while it does.
  absl::Status stopped_;
  Signal signal_;
  Timer patience_;
};

}  // namespace metastore::internal
