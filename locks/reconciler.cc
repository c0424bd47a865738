#include "locks/reconciler.h"

#include <fmt/core.h>

#include <algorithm>
#include <mutex>

#include "core/fork.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// A conflict or a lost reply is nearly always settled by reading again.
constexpr int kImmediateRetries = 2;
// Enough to keep every batch full, and few enough that other calls do not queue for long.
constexpr std::size_t kMaxRounds = 2048;
// Watching a parent brings the events of all that is below it, so a few locks each watch their own.
constexpr std::size_t kPathsWorthAParentWatch = 8;
// Watches that stay until the next patrol, for locks that are taken again and again.
constexpr std::size_t kMaxIdleWatches = 64;
// Every reconciler looks this often, in case an event was lost.
constexpr Duration kRecheckInterval = seconds(30);
constexpr Duration kPausedCheckInterval = milliseconds(100);

// The schedulers of the open stores. Never destroyed, as a store may close while the process exits.
struct Schedulers {
  static Schedulers& Get() {
    static auto* const schedulers = new Schedulers;
    return *schedulers;
  }

  ForkSafeMutex mutex;
  std::map<const StoreCore*, std::shared_ptr<LockScheduler>> by_core;
};

// Whether a later try may succeed unaided.
bool IsSetback(Error kind) {
  switch (kind) {
    case Error::kBadVersion:
    case Error::kNotFound:
    case Error::kFenced:
    case Error::kUnavailable:
    case Error::kTimeout:
    case Error::kOutcomeUnknown:
    case Error::kSessionLost:
      return true;
    default:
      return false;
  }
}

}  // namespace

Time DeadlineFor(const StoreCore& core, std::optional<Duration> timeout) {
  constexpr Duration kLongest = std::chrono::hours(24 * 365 * 100);
  return core.loop()->Now() +
         std::clamp(timeout.value_or(core.options().timeout), Duration::zero(), kLongest);
}

absl::Status StoreClosed() { return MakeError(Error::kClosed, "the store is closed"); }

Reconciler::Reconciler(std::shared_ptr<StoreCore> core, std::string path)
    : core_(std::move(core)),
      path_(std::move(path)),
      backoff_(milliseconds(100), seconds(10)),
      retry_(*core_->loop()) {}

void Reconciler::Start() {
  scheduler_ = LockScheduler::Of(*core_);
  scheduler_->Attach(shared_from_this());
  active_ = true;
  Wake();
}

void Reconciler::Finish() {
  if (!active_.exchange(false)) return;
  retry_.Cancel();
  SetFailing(absl::OkStatus());
  scheduler_->Detach(*this);
}

const std::vector<std::shared_ptr<Reconciler>>& Reconciler::Neighbours() const {
  if (active_) return *peers_;
  static const auto* const kNone = new std::vector<std::shared_ptr<Reconciler>>;
  const auto entry = scheduler_->paths_.find(path_);
  return entry == scheduler_->paths_.end() ? *kNone : entry->second.reconcilers;
}

std::optional<Duration> Reconciler::timeout() const {
  if (deadline_ == Time::max()) return std::nullopt;
  return deadline_ - core_->loop()->Now();
}

absl::Status Reconciler::Overtaken() {
  return MakeError(Error::kBadVersion, "it changed while it was being checked");
}

absl::Status Reconciler::Unchanged(const RoundStart& start) const {
  if (!active_) return StoreClosed();
  if (start.tenure->ended()) return MakeError(Error::kSessionLost, "the session ended");
  if (core_->paused() || start.migrations != scheduler_->migrations()) return Overtaken();
  return absl::OkStatus();
}

void Reconciler::Wake() {
  if (!active_) return;
  const auto self = shared_from_this();
  stale_ = true;
  CheckSession();
  if (active_ && !driving_) Drive().Detach();
}

void Reconciler::RetryLater() {
  retry_.After(backoff_.Next(*core_->loop()), [this] { Wake(); });
}

Future<void> Reconciler::Drive() {
  const auto self = shared_from_this();
  driving_ = true;
  while (active_ && Prepare() && stale_ && !core_->paused() && (core_->tenure() || timeout())) {
    retry_.Cancel();
    const absl::Status turn = co_await scheduler_->TakeTurn();
    if (!turn.ok()) break;
    // The wait for a turn may have been long.
    if (active_ && !core_->paused() && Prepare()) {
      stale_ = false;
      in_round_ = true;
      const absl::Status outcome = co_await RunRound();
      in_round_ = false;
      if (active_) ScheduleRetry(outcome);
    }
    scheduler_->EndTurn();
  }
  driving_ = false;
  co_return absl::OkStatus();
}

Future<void> Reconciler::RunRound() {
  RoundStart start;
  start.tenure = core_->tenure();
  start.migrations = scheduler_->migrations();
  if (start.tenure) co_return co_await Round(start);
  if (!timeout()) co_return MakeError(Error::kSessionLost, "there is no session");
  // A read waits for a session, and its error tells the caller why none came.
  const auto read = co_await core_->Get(path_, {.timeout = timeout()});
  co_return read.ok() ? Overtaken() : read.status();
}

void Reconciler::ScheduleRetry(const absl::Status& outcome) {
  if (outcome.ok()) {
    setbacks_ = 0;
    backoff_.Reset();
    return SetFailing(outcome);
  }
  const Error kind = ErrorOf(outcome);
  if (core_->paused() || kind == Error::kSessionLost) {
    // The store reports these itself, and they say nothing about the next try.
    setbacks_ = 0;
    backoff_.Reset();
    return RetryLater();
  }
  const bool overdue = deadline_ <= core_->loop()->Now();
  if (IsSetback(kind) && !overdue && ++setbacks_ <= kImmediateRetries) {
    stale_ = true;
    return;
  }
  // A caller that waits gets the error instead.
  if (!timeout() && kind != Error::kBadVersion && kind != Error::kClosed) SetFailing(outcome);
  if (!IsSetback(kind)) {
    OnRefused(outcome);
  } else if (overdue) {
    OnRefused(kind == Error::kUnavailable ? outcome : scheduler_->Overdue(path_));
  }
  if (active_) RetryLater();
}

// One line for a streak of failures, however many locks take part in it.
void Reconciler::SetFailing(const absl::Status& error) {
  if (std::exchange(failing_, !error.ok()) == !error.ok()) return;
  if (error.ok()) {
    --scheduler_->failing_;
  } else if (scheduler_->failing_++ == 0) {
    core_->log().Warn(
        fmt::format("cannot check the lock {}; trying again: {}", Quote(path_), MessageOf(error)));
  }
}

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
    : core_(std::move(core)), recheck_timer_(*core_->loop()), pause_(*core_->loop()) {}

void LockScheduler::Subscribe() {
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

// All that an earlier tenure saw came before any write of this one. Within one, readers and permits
// can be granted out of order.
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
  reconciler->peers_ = &entry->second.reconcilers;
  if (!recheck_timer_.armed())
    recheck_timer_.After(kRecheckInterval, [this] { PeriodicRecheck(); });
}

void LockScheduler::Detach(const Reconciler& reconciler) {
  const auto entry = paths_.find(reconciler.path());
  std::erase_if(entry->second.reconcilers,
                [&](const auto& other) { return other.get() == &reconciler; });
  if (!entry->second.reconcilers.empty()) return;
  Uncover(entry->first, entry->second.watch_root);
  paths_.erase(entry);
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
std::vector<std::shared_ptr<Reconciler>> LockScheduler::Within(std::string_view root) const {
  std::vector<std::shared_ptr<Reconciler>> reconcilers;
  for (auto entry = paths_.lower_bound(root); entry != paths_.end(); ++entry) {
    if (!entry->first.starts_with(root)) break;
    if (!IsWithin(entry->first, root)) continue;
    reconcilers.insert(reconcilers.end(), entry->second.reconcilers.begin(),
                       entry->second.reconcilers.end());
  }
  return reconcilers;
}

void LockScheduler::WakeWithin(std::string_view root) {
  for (const auto& reconciler : Within(root)) reconciler->Wake();
}

Future<void> LockScheduler::TakeTurn() {
  if (rounds_ == kMaxRounds) return awaiting_turn_.emplace_back().future();
  ++rounds_;
  return Future<void>::Ready(absl::OkStatus());
}

void LockScheduler::EndTurn() {
  if (awaiting_turn_.empty()) {
    --rounds_;
  } else {
    awaiting_turn_.front().Set(absl::OkStatus());
    awaiting_turn_.pop_front();
  }
}

void LockScheduler::OnEvent(const Event& event) {
  if (event.type == EventType::kResync) {
    ++gaps_;
    return WakeWithin(event.path);
  }
  if (event.type == EventType::kChildrenChanged) return;
  for (const bool of_child : {false, true}) {
    const auto entry = paths_.find(of_child ? ParentOf(event.path) : event.path);
    if (entry == paths_.end()) continue;
    for (const auto& reconciler : std::vector(entry->second.reconcilers)) {
      if (reconciler->active() && reconciler->WatchesChildren() == of_child)
        reconciler->OnEvent(event);
    }
  }
}

void LockScheduler::OnSessionEvent(const SessionEvent& event) {
  ++gaps_;
  const bool bad = event.type == SessionEventType::kConnectionLost ||
                   event.type == SessionEventType::kSessionLost;
  if (event.cause == SessionCause::kMigration) {
    ++migrations_;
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
  pause_.After(kPausedCheckInterval, [this, valid] { FollowTenure(valid); });
}

void LockScheduler::PeriodicRecheck() {
  std::erase_if(watches_, [](const auto& watch) { return watch.second.paths == 0; });
  idle_watches_ = 0;
  if (paths_.empty()) return;
  recheck_timer_.After(kRecheckInterval, [this] { PeriodicRecheck(); });
  if (connected()) WakeWithin("/");
}

void LockScheduler::OnClose() {
  const auto self = shared_from_this();
  const auto reconcilers = Within("/");
  // First, so that none starts a round when its neighbour ends.
  for (const auto& reconciler : reconcilers) reconciler->Finish();
  for (const auto& reconciler : reconcilers) reconciler->OnStoreClosed();
  awaiting_turn_.clear();
  watches_.clear();
  recheck_timer_.Cancel();
  pause_.Cancel();
  subscriptions_.clear();
  Schedulers& schedulers = Schedulers::Get();
  const std::lock_guard lock(schedulers.mutex);
  schedulers.by_core.erase(core_.get());
}

Future<void> Waiters::Add(Time deadline) {
  const Mark mark = ++last_;
  Waiter& waiter = waiting_.try_emplace(mark, loop_).first->second;
  if (deadline != Time::max()) {
    waiter.timer.At(deadline,
                    [this, mark] { waiting_.extract(mark).mapped().promise.Set(overdue_()); });
  }
  return waiter.promise.future();
}

void Waiters::Complete(const absl::Status& status, Mark mark) {
  while (!waiting_.empty() && waiting_.begin()->first <= mark) {
    waiting_.extract(waiting_.begin()).mapped().promise.Set(status);
  }
}

}  // namespace metastore::internal
