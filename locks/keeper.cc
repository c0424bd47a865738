#include "locks/keeper.h"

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
constexpr std::size_t kSitesWorthAParentWatch = 8;
// Watches that stay until the next patrol, for locks that are taken again and again.
constexpr std::size_t kMaxIdleWatches = 64;
// Every keeper looks this often, in case an event was lost.
constexpr Duration kPatrolInterval = seconds(30);
constexpr Duration kPausedCheckInterval = milliseconds(100);

// The monitors of the open stores. Never destroyed, as a store may close while the process exits.
struct Monitors {
  static Monitors& Get() {
    static auto* const monitors = new Monitors;
    return *monitors;
  }

  ForkSafeMutex mutex;
  std::map<const Engine*, std::shared_ptr<Monitor>> by_engine;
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

Time DeadlineFor(const Engine& engine, std::optional<Duration> timeout) {
  constexpr Duration kLongest = std::chrono::hours(24 * 365 * 100);
  return engine.loop()->Now() +
         std::clamp(timeout.value_or(engine.options().timeout), Duration::zero(), kLongest);
}

absl::Status StoreClosed() { return MakeError(Error::kClosed, "the store is closed"); }

Keeper::Keeper(std::shared_ptr<Engine> engine, std::string path)
    : engine_(std::move(engine)),
      path_(std::move(path)),
      backoff_(milliseconds(100), seconds(10)),
      retry_(*engine_->loop()) {}

void Keeper::Start() {
  monitor_ = Monitor::Of(*engine_);
  monitor_->Attach(shared_from_this());
  active_ = true;
  Wake();
}

void Keeper::Finish() {
  if (!active_.exchange(false)) return;
  retry_.Cancel();
  SetFailing(absl::OkStatus());
  monitor_->Detach(*this);
}

const std::vector<std::shared_ptr<Keeper>>& Keeper::Neighbours() const {
  if (active_) return *site_;
  static const auto* const kNone = new std::vector<std::shared_ptr<Keeper>>;
  const auto site = monitor_->sites_.find(path_);
  return site == monitor_->sites_.end() ? *kNone : site->second.keepers;
}

std::optional<Duration> Keeper::timeout() const {
  if (deadline_ == Time::max()) return std::nullopt;
  return deadline_ - engine_->loop()->Now();
}

absl::Status Keeper::Overtaken() {
  return MakeError(Error::kBadVersion, "it changed while it was being checked");
}

absl::Status Keeper::Unchanged(const Vantage& vantage) const {
  if (!active_) return StoreClosed();
  if (vantage.tenure->ended()) return MakeError(Error::kSessionLost, "the session ended");
  if (engine_->paused() || vantage.migrations != monitor_->migrations()) return Overtaken();
  return absl::OkStatus();
}

void Keeper::Wake() {
  if (!active_) return;
  const auto self = shared_from_this();
  stale_ = true;
  Notice();
  if (active_ && !driving_) Drive().Detach();
}

void Keeper::RetryLater() {
  retry_.After(backoff_.Next(*engine_->loop()), [this] { Wake(); });
}

Future<void> Keeper::Drive() {
  const auto self = shared_from_this();
  driving_ = true;
  while (active_ && Prepare() && stale_ && !engine_->paused() && (engine_->tenure() || timeout())) {
    retry_.Cancel();
    const absl::Status turn = co_await monitor_->TakeTurn();
    if (!turn.ok()) break;
    // The wait for a turn may have been long.
    if (active_ && !engine_->paused() && Prepare()) {
      stale_ = false;
      in_round_ = true;
      const absl::Status outcome = co_await RunRound();
      in_round_ = false;
      if (active_) Judge(outcome);
    }
    monitor_->EndTurn();
  }
  driving_ = false;
  co_return absl::OkStatus();
}

Future<void> Keeper::RunRound() {
  Vantage vantage;
  vantage.tenure = engine_->tenure();
  vantage.migrations = monitor_->migrations();
  if (vantage.tenure) co_return co_await Round(vantage);
  if (!timeout()) co_return MakeError(Error::kSessionLost, "there is no session");
  // A read waits for a session, and its error tells the caller why none came.
  const auto read = co_await engine_->Get(path_, {.timeout = timeout()});
  co_return read.ok() ? Overtaken() : read.status();
}

void Keeper::Judge(const absl::Status& outcome) {
  if (outcome.ok()) {
    setbacks_ = 0;
    backoff_.Reset();
    return SetFailing(outcome);
  }
  const Error kind = ErrorOf(outcome);
  if (engine_->paused() || kind == Error::kSessionLost) {
    // The store reports these itself, and they say nothing about the next try.
    setbacks_ = 0;
    backoff_.Reset();
    return RetryLater();
  }
  const bool overdue = deadline_ <= engine_->loop()->Now();
  if (IsSetback(kind) && !overdue && ++setbacks_ <= kImmediateRetries) {
    stale_ = true;
    return;
  }
  // A caller that waits gets the error instead.
  if (!timeout() && kind != Error::kBadVersion && kind != Error::kClosed) SetFailing(outcome);
  if (!IsSetback(kind)) {
    OnRefused(outcome);
  } else if (overdue) {
    OnRefused(kind == Error::kUnavailable ? outcome : monitor_->Overdue(path_));
  }
  if (active_) RetryLater();
}

// One line for a streak of failures, however many locks take part in it.
void Keeper::SetFailing(const absl::Status& error) {
  if (std::exchange(failing_, !error.ok()) == !error.ok()) return;
  if (error.ok()) {
    --monitor_->failing_;
  } else if (monitor_->failing_++ == 0) {
    engine_->log().Warn(
        fmt::format("cannot check the lock {}; trying again: {}", Quote(path_), MessageOf(error)));
  }
}

std::shared_ptr<Monitor> Monitor::Of(Engine& engine) {
  Monitors& monitors = Monitors::Get();
  const std::lock_guard lock(monitors.mutex);
  std::shared_ptr<Monitor>& monitor = monitors.by_engine[&engine];
  if (!monitor) {
    monitor = std::make_shared<Monitor>(engine.shared_from_this());
    monitor->Subscribe();
  }
  return monitor;
}

Monitor::Monitor(std::shared_ptr<Engine> engine)
    : engine_(std::move(engine)), patrol_(*engine_->loop()), pause_(*engine_->loop()) {}

void Monitor::Subscribe() {
  subscriptions_.push_back(
      engine_->OnSessionEvent([this](const SessionEvent& event) { OnSessionEvent(event); }));
  subscriptions_.push_back(engine_->OnStats([this](StoreStats& stats) {
    for (const auto& keeper : Within("/")) keeper->Count(stats);
  }));
  subscriptions_.push_back(engine_->OnClose([this] { OnClose(); }));
}

absl::Status Monitor::Overdue(std::string_view path) const {
  if (engine_->paused() || connected()) {
    return MakeError(Error::kTimeout,
                     fmt::format("timed out on the lock {}{}", Quote(path),
                                 engine_->paused() ? ": a migration has paused writes" : ""));
  }
  return MakeError(Error::kUnavailable,
                   fmt::format("cannot reach the store for the lock {}: {}", Quote(path),
                               obstacle_.empty() ? "there is no session" : obstacle_));
}

// All that an earlier tenure saw came before any write of this one. Within one, readers and permits
// can be granted out of order.
Token Monitor::NoteGrant(const Keeper& keeper, Token token,
                         const std::shared_ptr<const Tenure>& tenure) {
  // A queue and a record at one path take their tokens from different records.
  const std::size_t lock = std::hash<std::string>()(keeper.path()) + keeper.WatchesChildren();
  LatestGrant& latest = latest_grants_.at(lock % latest_grants_.size());
  const Token highest = latest.lock == lock ? latest.token : 0;
  if (token <= highest && latest.tenure != tenure) return highest;
  latest = {lock, std::max(token, highest), tenure};
  return 0;
}

Future<void> Monitor::AwaitBriefly(Future<void> cleanup, Duration limit) {
  const auto self = shared_from_this();
  if (!connected() || cleanup.ready()) co_return absl::OkStatus();
  const auto over = std::make_shared<Signal>(*engine_->loop());
  cleanup.OnReady([over](const absl::Status&) { over->Notify(); });
  const Subscription outage = outages_.Add([over] { over->Notify(); });
  co_return co_await over->Wait(engine_->loop()->Now() + limit);
}

void Monitor::Attach(const std::shared_ptr<Keeper>& keeper) {
  const auto [site, added] = sites_.try_emplace(keeper->path());
  if (added) site->second.watch_root = Cover(keeper->path());
  site->second.keepers.push_back(keeper);
  keeper->site_ = &site->second.keepers;
  if (!patrol_.armed()) patrol_.After(kPatrolInterval, [this] { Patrol(); });
}

void Monitor::Detach(const Keeper& keeper) {
  const auto site = sites_.find(keeper.path());
  std::erase_if(site->second.keepers, [&](const auto& other) { return other.get() == &keeper; });
  if (!site->second.keepers.empty()) return;
  Uncover(site->first, site->second.watch_root);
  sites_.erase(site);
}

// Makes sure that some watch covers `path`, and gives its root.
std::string Monitor::Cover(const std::string& path) {
  const std::string parent(ParentOf(path));
  std::string root = ++sites_per_parent_[parent] > kSitesWorthAParentWatch ? parent : path;
  const auto [watch, added] = watches_.try_emplace(root);
  if (watch->second.sites++ == 0 && !added) --idle_watches_;
  if (!added) return root;

  // No one waits for the watch. Instead, all look again once it works.
  Promise<void> armed;
  armed.future().OnReady([self = shared_from_this(), root](const absl::Status& status) {
    if (status.ok()) return self->WakeWithin(root);
    if (ErrorOf(status) == Error::kClosed) return;
    // The engine keeps asking, and sends a resync after each try.
    self->engine_->log().Warn(
        fmt::format("cannot watch the lock {}, so it is read every second: {}", Quote(root),
                    MessageOf(status)));
  });
  watch->second.subscription =
      engine_->Watch(root, [this](const Event& event) { OnEvent(event); }, std::move(armed));
  return root;
}

void Monitor::Uncover(const std::string& path, const std::string& root) {
  const auto siblings = sites_per_parent_.find(ParentOf(path));
  if (--siblings->second == 0) sites_per_parent_.erase(siblings);
  const auto watch = watches_.find(root);
  if (--watch->second.sites > 0) return;
  if (idle_watches_ < kMaxIdleWatches) {
    ++idle_watches_;
  } else {
    watches_.erase(watch);
  }
}

// A copy, since keepers may finish while they are told.
std::vector<std::shared_ptr<Keeper>> Monitor::Within(std::string_view root) const {
  std::vector<std::shared_ptr<Keeper>> keepers;
  for (auto site = sites_.lower_bound(root); site != sites_.end(); ++site) {
    if (!site->first.starts_with(root)) break;
    if (!IsWithin(site->first, root)) continue;
    keepers.insert(keepers.end(), site->second.keepers.begin(), site->second.keepers.end());
  }
  return keepers;
}

void Monitor::WakeWithin(std::string_view root) {
  for (const auto& keeper : Within(root)) keeper->Wake();
}

Future<void> Monitor::TakeTurn() {
  if (rounds_ == kMaxRounds) return awaiting_turn_.emplace_back().future();
  ++rounds_;
  return Future<void>::Ready(absl::OkStatus());
}

void Monitor::EndTurn() {
  if (awaiting_turn_.empty()) {
    --rounds_;
  } else {
    awaiting_turn_.front().Set(absl::OkStatus());
    awaiting_turn_.pop_front();
  }
}

void Monitor::OnEvent(const Event& event) {
  if (event.type == EventType::kResync) {
    ++gaps_;
    return WakeWithin(event.path);
  }
  if (event.type == EventType::kChildrenChanged) return;
  for (const bool of_child : {false, true}) {
    const auto site = sites_.find(of_child ? ParentOf(event.path) : event.path);
    if (site == sites_.end()) continue;
    for (const auto& keeper : std::vector(site->second.keepers)) {
      if (keeper->active() && keeper->WatchesChildren() == of_child) keeper->OnEvent(event);
    }
  }
}

void Monitor::OnSessionEvent(const SessionEvent& event) {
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
void Monitor::FollowTenure(bool was_valid) {
  if (!engine_->paused()) return;
  const auto tenure = engine_->tenure();
  const bool valid = tenure && tenure->ValidAt(engine_->loop()->Now());
  if (valid != was_valid) WakeWithin("/");
  pause_.After(kPausedCheckInterval, [this, valid] { FollowTenure(valid); });
}

void Monitor::Patrol() {
  std::erase_if(watches_, [](const auto& watch) { return watch.second.sites == 0; });
  idle_watches_ = 0;
  if (sites_.empty()) return;
  patrol_.After(kPatrolInterval, [this] { Patrol(); });
  if (connected()) WakeWithin("/");
}

void Monitor::OnClose() {
  const auto self = shared_from_this();
  const auto keepers = Within("/");
  // First, so that none starts a round when its neighbour ends.
  for (const auto& keeper : keepers) keeper->Finish();
  for (const auto& keeper : keepers) keeper->OnStoreClosed();
  awaiting_turn_.clear();
  watches_.clear();
  patrol_.Cancel();
  pause_.Cancel();
  subscriptions_.clear();
  Monitors& monitors = Monitors::Get();
  const std::lock_guard lock(monitors.mutex);
  monitors.by_engine.erase(engine_.get());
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
