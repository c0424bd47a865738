// Virtual time, and the executors that run on it.
#pragma once

#include <metastore/executor.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/async.h"
#include "core/wall_clock.h"

namespace metastore::internal::sim {

// Ends the process, for a test that cannot go on.
[[noreturn]] void Die(std::string_view why);

// Whether the executors of one process may run.
struct RunState {
  bool paused = false;
  // Until something outside the process posts to it, as the destructor of one of its objects does.
  bool dormant = false;
};

class Scheduler;

class VirtualLoop final : public internal::OwnLoop, public internal::VirtualClock {
 public:
  // `state` is null for the simulator's own loops, whose tasks have no Executor::Current.
  VirtualLoop(Scheduler& scheduler, RunState* state) : scheduler_(&scheduler), state_(state) {}

  void Post(Task task) override;
  Time Now() const override;
  TimerId PostAt(Time when, Task task) override;
  void Cancel(TimerId timer) override;
  std::uint64_t Random() override;

  // Destroys its tasks unrun.
  void Clear();

  // What its tasks see as Executor::Current, if not the loop itself.
  Executor* face = this;

 private:
  friend class Scheduler;

  // When it can next run a task; Time::max() for never.
  Time Due(Time now) const;
  Task Take(Time now);

  Scheduler* scheduler_;  // null once the cluster is gone
  RunState* state_;
  bool running_ = false;
  std::deque<Task> tasks_;
  std::map<std::pair<Time, TimerId>, Task> timers_;
  std::unordered_map<TimerId, Time> timer_times_;
  TimerId last_timer_ = 0;
};

class Scheduler final : private BlockingDriver {
 public:
  explicit Scheduler(std::uint64_t seed) : random_(seed) {}
  ~Scheduler() override { Shutdown(); }

  std::shared_ptr<VirtualLoop> NewLoop(RunState* state);
  // Not an EventLoop, so its tasks may block.
  std::shared_ptr<Executor> NewExecutor(RunState* state);

  Time now() const { return now_; }
  Duration elapsed() const { return now_ - kStart; }
  std::uint64_t Random() { return random_(); }

  // Runs one of the tasks that are due first, unless that is after `limit`.
  bool RunOne(Time limit = Time::max());
  // Runs tasks until `done`. If `limit` comes first, it leaves the clock there and is false.
  bool RunUntil(const std::function<bool()>& done, Time limit);
  bool HasReadyTask() const;
  // Says that the time so far was not spent in a Future::Get.
  void RestartWait() { waiting_since_ = now_; }

  // Drops all tasks, and those that are posted later.
  void Shutdown();

 private:
  friend class VirtualLoop;
  // Not zero, which code may take for "never".
  static constexpr Time kStart{std::chrono::hours(24)};

  void Step() override;
  bool RunFor(Duration limit, const std::function<bool()>& done) override {
    return RunUntil(done, now_ + limit);
  }
  void Run(VirtualLoop& loop);

  // Its sequence is fixed by the standard, unlike that of any distribution.
  std::mt19937_64 random_;
  Time now_ = kStart;
  std::vector<std::shared_ptr<VirtualLoop>> loops_;
  std::vector<VirtualLoop*> candidates_;
  VirtualLoop* current_ = nullptr;
  // When the code that now has control last did anything but wait.
  Time waiting_since_ = kStart;
  std::uint64_t steps_at_this_time_ = 0;
};

}  // namespace metastore::internal::sim
