#include "simulator/scheduler.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace metastore::internal::sim {
namespace {

constexpr Duration kLongestWait = std::chrono::hours(1);
constexpr std::uint64_t kMaxStepsAtOneTime = 20'000'000;

class PlainExecutor final : public Executor {
 public:
  explicit PlainExecutor(std::shared_ptr<VirtualLoop> loop) : loop_(std::move(loop)) {
    loop_->face = this;
  }
  ~PlainExecutor() override { loop_->face = nullptr; }

  void Post(Task task) override { loop_->Post(std::move(task)); }

 private:
  std::shared_ptr<VirtualLoop> loop_;
};

}  // namespace

void Die(std::string_view why) {
  fmt::print(stderr, "metastore::testing::Cluster: {}\n", why);
  std::abort();
}

void VirtualLoop::Post(Task task) {
  if (scheduler_ == nullptr) return;
  scheduler_->RestartWait();
  const VirtualLoop* poster = scheduler_->current_;
  if (state_ != nullptr && (poster == nullptr || poster->state_ != state_)) state_->dormant = false;
  tasks_.push_back(std::move(task));
}

Time VirtualLoop::Now() const { return scheduler_ != nullptr ? scheduler_->now_ : Time::max(); }

EventLoop::TimerId VirtualLoop::PostAt(Time when, Task task) {
  const TimerId timer = ++last_timer_;
  if (scheduler_ == nullptr) return timer;
  timers_.emplace(std::pair(when, timer), std::move(task));
  timer_times_.emplace(timer, when);
  return timer;
}

void VirtualLoop::Cancel(TimerId timer) {
  const auto time = timer_times_.extract(timer);
  // The task's destructor may set timers, so it must outlive its removal.
  if (time) timers_.extract({time.mapped(), timer});
}

std::uint64_t VirtualLoop::Random() { return scheduler_ != nullptr ? scheduler_->Random() : 0; }

void VirtualLoop::Clear() {
  timer_times_.clear();
  const auto timers = std::exchange(timers_, {});
  const auto tasks = std::exchange(tasks_, {});
}

Time VirtualLoop::Due(Time now) const {
  if (running_ || (state_ != nullptr && (state_->paused || state_->dormant))) return Time::max();
  if (!tasks_.empty()) return now;
  return timers_.empty() ? Time::max() : std::max(now, timers_.begin()->first.first);
}

Task VirtualLoop::Take(Time now) {
  const bool timer_due = !timers_.empty() && timers_.begin()->first.first <= now;
  if (timer_due && (tasks_.empty() || Random() % 2 == 0)) {
    auto timer = timers_.extract(timers_.begin());
    timer_times_.erase(timer.key().second);
    return std::move(timer.mapped());
  }
  Task task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

std::shared_ptr<VirtualLoop> Scheduler::NewLoop(RunState* state) {
  auto loop = std::make_shared<VirtualLoop>(*this, state);
  if (state == nullptr) loop->face = nullptr;
  loops_.push_back(loop);
  return loop;
}

std::shared_ptr<Executor> Scheduler::NewExecutor(RunState* state) {
  return std::make_shared<PlainExecutor>(NewLoop(state));
}

bool Scheduler::RunOne(Time limit) {
  Time first = Time::max();
  candidates_.clear();
  for (const auto& loop : loops_) {
    const Time due = loop->Due(now_);
    if (due > first || due == Time::max()) continue;
    if (due < first) candidates_.clear();
    first = due;
    candidates_.push_back(loop.get());
  }
  if (candidates_.empty() || first > limit) return false;

  steps_at_this_time_ = first == now_ ? steps_at_this_time_ + 1 : 0;
  if (steps_at_this_time_ > kMaxStepsAtOneTime) {
    Die("tasks keep posting tasks without waiting for anything, so time cannot pass");
  }
  now_ = first;
  Run(*candidates_[candidates_.size() == 1 ? 0 : Random() % candidates_.size()]);
  return true;
}

void Scheduler::Run(VirtualLoop& loop) {
  VirtualLoop* const outer = std::exchange(current_, &loop);
  const Time outer_since = std::exchange(waiting_since_, now_);
  loop.running_ = true;
  {
    const Executor::Scope scope(loop.face);
    Task task = loop.Take(now_);
    task();
  }
  loop.running_ = false;
  waiting_since_ = outer_since;
  current_ = outer;
}

bool Scheduler::RunUntil(const std::function<bool()>& done, Time limit) {
  bool reached = done();
  while (!reached && RunOne(limit)) reached = done();
  if (!reached) {
    now_ = std::max(now_, limit);
    reached = done();
  }
  RestartWait();
  return reached;
}

bool Scheduler::HasReadyTask() const {
  return std::any_of(loops_.begin(), loops_.end(),
                     [this](const auto& loop) { return loop->Due(now_) == now_; });
}

void Scheduler::Step() {
  if (RunOne(waiting_since_ + kLongestWait)) return;
  Die("a Future::Get, or a destructor, is still waiting after an hour of virtual time. Is its "
      "client paused or killed, or does it wait for something that the test has yet to do?");
}

void Scheduler::Shutdown() {
  for (const auto& loop : loops_) loop->scheduler_ = nullptr;
  for (const auto& loop : loops_) loop->Clear();
  loops_.clear();
}

}  // namespace metastore::internal::sim
