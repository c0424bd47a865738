#include "locks/lock_scheduler.h"

#include <fmt/core.h>

#include <algorithm>
#include <mutex>

#include "core/path.h"
#include "core/text.h"
#include "locks/lock_base.h"
#include "locks/queue_sweeper.h"
#include "locks/reconciler.h"

namespace metastore::internal {
namespace {

// Enough to keep every batch full, and few enough that other calls do not queue for long.
constexpr std::size_t kMaxRounds = 2048;
// Watching a parent brings the events of all that is below it, so a few locks each watch their own.
constexpr std::size_t kPathsWorthAParentWatch = 8;
// Watches that stay until the next recheck, for locks that are taken again and again.
constexpr std::size_t kMaxIdleWatches = 64;
// Every reconciler looks this often, in case an event was lost.
constexpr Duration kRecheckInterval = std::chrono::seconds(30);
constexpr Duration kPausedCheckInterval = milliseconds(100);
constexpr Duration kLongestLastAcknowledgement = milliseconds(500);

// The schedulers of the open stores. Never destroyed, as a store may close while the process exits.
struct Schedulers {
  static Schedulers& Get() {
    static auto* const schedulers = new Schedulers;
    return *schedulers;
  }

  ForkSafeMutex mutex;
  std::map<const StoreCore*, std::shared_ptr<LockScheduler>> by_core;
};

}  // namespace

std::shared_ptr<LockScheduler> LockScheduler::Of(StoreCore& core) {
  Schedulers& schedulers = Schedulers::Get();
  const std::lock_guard lock(schedulers.mutex);
  std::shared_ptr<LockScheduler>& scheduler = schedulers.by_core[&core];
  if (!scheduler) {
    scheduler = std::make_shared<LockScheduler>(core.shared_from_this());
    scheduler->Subscribe();
  }
  return scheduler;
}

LockScheduler::LockScheduler(std::shared_ptr<StoreCore> core)
    : core_(std::move(core)),
      round_slots_(kMaxRounds),
      recheck_timer_(*core_->loop()),
      tenure_timer_(*core_->loop()) {}

void LockScheduler::Subscribe() {
  sweeper_ = std::make_shared<QueueSweeper>(core_, [this](auto path) { return !At(path).empty(); });
  const auto wake = [this](std::string_view path) {
    for (const auto& reconciler : Reconcilers(At(path))) reconciler->Wake();
    return !At(path).empty();
  };
  const auto outstanding = [this](const EvictionRequest& request) {
    return std::ranges::any_of(At(request.lock), [&](const auto& reconciler) {
      const auto* lock = dynamic_cast<const LockBase*>(reconciler.get());
      return lock != nullptr && lock->OwesRecordTo(request);
    });
  };
  evictions_ = std::make_shared<Evictions>(*core_, wake, outstanding);
  core_->BeforeClose([this] {
    std::vector<Future<void>> work;
    work.push_back(sweeper_->SweepAll());
    work.push_back(AwaitBriefly(evictions_->Flush(), kLongestLastAcknowledgement));
    return AllOf(std::move(work));
  });
  subscriptions_.push_back(
      core_->OnSessionEvent([this](const SessionEvent& event) { OnSessionEvent(event); }));
  subscriptions_.push_back(core_->OnStats([this](StoreStats& stats) {
    for (const auto& reconciler : Within("/")) reconciler->Count(stats);
  }));
  subscriptions_.push_back(core_->OnClose([this] { OnClose(); }));
}

absl::Status LockScheduler::Overdue(std::string_view path) const {
  if (core_->paused() || connected()) {
    return MakeError(Error::kTimeout,
                     fmt::format("timed out on the lock {}{}", Quote(path),
                                 core_->paused() ? ": a migration has paused writes" : ""));
  }
  return MakeError(Error::kUnavailable,
                   fmt::format("cannot reach the store for the lock {}: {}", Quote(path),
                               obstacle_.empty() ? "there is no session" : obstacle_));
}

// A grant of an earlier tenure came before every write of this one, so its token must be lower.
// Within one tenure that does not hold: readers and permits can be granted out of order.
Token LockScheduler::NoteGrant(const Reconciler& reconciler, Token token,
                               const std::shared_ptr<const Tenure>& tenure) {
  // A queue and a record at one path take their tokens from different records.
  const std::size_t lock =
      std::hash<std::string>()(reconciler.path()) + reconciler.WatchesChildren();
  LatestGrant& latest = latest_grants_.at(lock % latest_grants_.size());
  const Token highest = latest.lock == lock ? latest.token : 0;
  if (token <= highest && latest.tenure != tenure) return highest;
  latest = {lock, std::max(token, highest), tenure};
  return 0;
}

Future<void> LockScheduler::AwaitBriefly(Future<void> cleanup, Duration limit) {
  const auto self = shared_from_this();
  if (!connected() || cleanup.ready()) co_return absl::OkStatus();
  const auto over = std::make_shared<Signal>(*core_->loop());
  cleanup.OnReady([over](const absl::Status&) { over->Notify(); });
  const Subscription outage = outages_.Add([over] { over->Notify(); });
  co_return co_await over->Wait(core_->loop()->Now() + limit);
}

void LockScheduler::Attach(const std::shared_ptr<Reconciler>& reconciler) {
  const auto [entry, added] = paths_.try_emplace(reconciler->path());
  if (added) entry->second.watch_root = Cover(reconciler->path());
  entry->second.reconcilers.push_back(reconciler);
  reconciler->at_path_ = &entry->second.reconcilers;
  if (reconciler->MayOwnPath()) lock_parents_.NoteLock(reconciler->path());
  if (!recheck_timer_.armed())
    recheck_timer_.After(kRecheckInterval, [this] { PeriodicRecheck(); });
}

void LockScheduler::Detach(const Reconciler& reconciler) {
  const auto entry = paths_.find(reconciler.path());
  std::erase_if(entry->second.reconcilers,
                [&](const auto& other) { return other.get() == &reconciler; });
  if (entry->second.reconcilers.empty()) {
    Uncover(entry->first, entry->second.watch_root);
    paths_.erase(entry);
  }
  if (!core_->closed()) evictions_->AcknowledgeIfDone();
}

// Makes sure that some watch covers `path`, and gives its root.
std::string LockScheduler::Cover(const std::string& path) {
  const std::string parent(ParentOf(path));
  std::string root = ++paths_per_parent_[parent] > kPathsWorthAParentWatch ? parent : path;
  const auto [watch, added] = watches_.try_emplace(root);
  if (watch->second.paths++ == 0 && !added) --idle_watches_;
  if (!added) return root;

  // No one waits for the watch. Instead, all look again once it works.
  Promise<void> armed;
  armed.future().OnReady([self = shared_from_this(), root](const absl::Status& status) {
    if (status.ok()) return self->WakeWithin(root);
    if (ErrorOf(status) == Error::kClosed) return;
    // The core keeps asking, and sends a resync after each try.
    self->core_->log().Warn(fmt::format("cannot watch the lock {}, so it is read every second: {}",
                                        Quote(root), MessageOf(status)));
  });
  watch->second.subscription =
      core_->Watch(root, [this](const Event& event) { OnEvent(event); }, std::move(armed));
  return root;
}

void LockScheduler::Uncover(const std::string& path, const std::string& root) {
  const auto siblings = paths_per_parent_.find(ParentOf(path));
  if (--siblings->second == 0) paths_per_parent_.erase(siblings);
  const auto watch = watches_.find(root);
  if (--watch->second.paths > 0) return;
  if (idle_watches_ < kMaxIdleWatches) {
    ++idle_watches_;
  } else {
    watches_.erase(watch);
  }
}

// A copy, since reconcilers may finish while they are told.
LockScheduler::Reconcilers LockScheduler::Within(std::string_view root) const {
  Reconcilers found;
  for (const auto entry : FindWithin(paths_, root)) {
    std::ranges::copy(entry->second.reconcilers, std::back_inserter(found));
  }
  return found;
}

const LockScheduler::Reconcilers& LockScheduler::At(std::string_view path) const {
  static const auto* const kNone = new Reconcilers;
  const auto entry = paths_.find(path);
  return entry == paths_.end() ? *kNone : entry->second.reconcilers;
}

void LockScheduler::WakeWithin(std::string_view root) {
  for (const auto& reconciler : Within(root)) reconciler->Wake();
}

void LockScheduler::OnEvent(const Event& event) {
  if (event.type == EventType::kResync) {
    ++gaps_;
    return WakeWithin(event.path);
  }
  if (event.type == EventType::kChildrenChanged) return;
  for (const bool of_child : {false, true}) {
    for (const auto& reconciler : Reconcilers(At(of_child ? ParentOf(event.path) : event.path))) {
      if (reconciler->active() && reconciler->WatchesChildren() == of_child)
        reconciler->OnEvent(event);
    }
  }
}

void LockScheduler::OnSessionEvent(const SessionEvent& event) {
  ++gaps_;
  if (event.type == SessionEventType::kSessionReestablished) lock_parents_.Publish();
  const bool bad = event.type == SessionEventType::kConnectionLost ||
                   event.type == SessionEventType::kSessionLost;
  if (event.cause == SessionCause::kMigration) {
    ++pause_changes_;
    if (bad) return FollowTenure(/*was_valid=*/true);
  }
  obstacle_.clear();
  if (bad) {
    obstacle_ = event.detail.empty() ? std::string(Name(event.type)) : event.detail;
    outages_.Notify();
  }
  if (event.type != SessionEventType::kConnectionLost) WakeWithin("/");
}

// While a migration is in doubt the tenure can lapse and return, and no event says so.
void LockScheduler::FollowTenure(bool was_valid) {
  if (!core_->paused()) return;
  const auto tenure = core_->tenure();
  const bool valid = tenure && tenure->ValidAt(core_->loop()->Now());
  if (valid != was_valid) WakeWithin("/");
  tenure_timer_.After(kPausedCheckInterval, [this, valid] { FollowTenure(valid); });
}

void LockScheduler::PeriodicRecheck() {
  std::erase_if(watches_, [](const auto& watch) { return watch.second.paths == 0; });
  idle_watches_ = 0;
  if (paths_.empty()) return evictions_->StopListening();
  if (connected()) {
    evictions_->Recheck();
    lock_parents_.Recheck();
  }
  recheck_timer_.After(kRecheckInterval, [this] { PeriodicRecheck(); });
  if (connected()) WakeWithin("/");
}

void LockScheduler::OnClose() {
  const auto self = shared_from_this();
  const auto reconcilers = Within("/");
  // All are stopped first, or the end of one lock would start a round of the next at its path.
  for (const auto& reconciler : reconcilers) reconciler->Finish();
  for (const auto& reconciler : reconcilers) reconciler->OnStoreClosed();
  sweeper_->Stop();
  evictions_->StopListening();
  watches_.clear();
  fence_->OnStoreClosed();
  recheck_timer_.Cancel();
  tenure_timer_.Cancel();
  subscriptions_.clear();
  Schedulers& schedulers = Schedulers::Get();
  const std::lock_guard lock(schedulers.mutex);
  schedulers.by_core.erase(core_.get());
}

}  // namespace metastore::internal
