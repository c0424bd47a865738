#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/store_core.h"
#include "locks/evictions.h"
#include "locks/lock_parents.h"
#include "locks/store_fence.h"

namespace metastore::internal {

class QueueSweeper;
class Reconciler;

// Tells a store's reconcilers when to run a round: after an event at their path, after any change
// of the session, and now and then in case an event was lost. A store has one from its first lock
// until it closes. Belongs to the loop.
class LockScheduler : public std::enable_shared_from_this<LockScheduler> {
 public:
  using Reconcilers = std::vector<std::shared_ptr<Reconciler>>;

  // The store must be open.
  static std::shared_ptr<LockScheduler> Of(StoreCore& core);
  explicit LockScheduler(std::shared_ptr<StoreCore> core);

  // Rises when a migration's pause begins, and when it ends.
  std::uint64_t pause_changes() const { return pause_changes_; }
  // Rises whenever events may be missed: with each change of the connection, and each resync.
  std::uint64_t gaps() const { return gaps_; }
  bool connected() const { return obstacle_.empty() && core_->tenure() != nullptr; }
  // Whether the store has watches besides those for its locks, such as a cache's.
  bool has_other_watchers() const {
    return core_->watch_count() > watches_.size() + (evictions_->listening() ? 1 : 0);
  }

  QueueSweeper& sweeper() { return *sweeper_; }
  StoreFence& fence() { return *fence_; }
  Evictions& evictions() { return *evictions_; }

  // The error for a call about `path` whose deadline has passed.
  absl::Status Overdue(std::string_view path) const;

  // Notes a grant by `reconciler`. Gives the token that its lock had in an earlier tenure if
  // `token` is not above it, and otherwise 0. It remembers only so many locks.
  Token NoteGrant(const Reconciler& reconciler, Token token,
                  const std::shared_ptr<const Tenure>& tenure);

  // Completes with `cleanup`, after `limit`, or as soon as the store is out of reach.
  Future<void> AwaitBriefly(Future<void> cleanup, Duration limit);

 private:
  friend class Reconciler;

  struct PathEntry {
    Reconcilers reconcilers;
    std::string watch_root;
  };
  struct Watch {
    Subscription subscription;
    std::size_t paths = 0;
  };

  struct LatestGrant {
    std::size_t lock = 0;  // a hash
    Token token = 0;
    std::shared_ptr<const Tenure> tenure;
  };

  void Subscribe();
  const Reconcilers& At(std::string_view path) const;
  void Attach(const std::shared_ptr<Reconciler>& reconciler);
  void Detach(const Reconciler& reconciler);
  std::string Cover(const std::string& path);
  void Uncover(const std::string& path, const std::string& root);
  Reconcilers Within(std::string_view root) const;
  void WakeWithin(std::string_view root);

  void OnEvent(const Event& event);
  void OnSessionEvent(const SessionEvent& event);
  void PeriodicRecheck();
  void FollowTenure(bool was_valid);
  void OnClose();

  const std::shared_ptr<StoreCore> core_;
  std::vector<Subscription> subscriptions_;
  const std::shared_ptr<StoreFence> fence_ = std::make_shared<StoreFence>(*core_);
  std::map<std::string, PathEntry, std::less<>> paths_;
  std::map<std::string, std::size_t, std::less<>> paths_per_parent_;
  std::map<std::string, Watch, std::less<>> watches_;
  std::size_t idle_watches_ = 0;
  std::array<LatestGrant, 256> latest_grants_;
  Slots round_slots_;
  std::size_t failing_ = 0;
  std::uint64_t pause_changes_ = 0;
  std::uint64_t gaps_ = 0;
  // Why the store is out of reach; empty while it is not known to be.
  std::string obstacle_;
  Fanout<> outages_;
  std::shared_ptr<QueueSweeper> sweeper_;
  std::shared_ptr<Evictions> evictions_;
  LockParents lock_parents_{*core_};
  Timer recheck_timer_;
  Timer tenure_timer_;
};

}  // namespace metastore::internal
