// Futures, and the tools that are built on them.
#include "core/async.h"

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <mutex>

#include "core/listener.h"

namespace metastore {
namespace {

thread_local Executor* current_executor = nullptr;
thread_local internal::BlockingDriver* current_driver = nullptr;

}  // namespace

Executor* Executor::Current() { return current_executor; }

Executor::Scope::Scope(Executor* executor) : previous_(std::exchange(current_executor, executor)) {}

Executor::Scope::~Scope() { current_executor = previous_; }

namespace internal {

void FutureCore::MarkReady() {
  if (stage_.exchange(Stage::kReady, std::memory_order_acq_rel) == Stage::kAttached) Fire();
}

void FutureCore::Attach(Task continuation) {
  Executor* current = Executor::Current();
  std::shared_ptr<Executor> executor = current ? current->weak_from_this().lock() : nullptr;
  Arm(executor ? std::move(executor) : home, std::move(continuation));
}

void FutureCore::Arm(std::shared_ptr<Executor> executor, Task continuation) {
  executor_ = std::move(executor);
  continuation_ = std::move(continuation);
  Stage expected = Stage::kEmpty;
  if (!stage_.compare_exchange_strong(expected, Stage::kAttached, std::memory_order_acq_rel)) {
    Fire();
  }
}

// Posting even to the current executor keeps protocol code from being re-entered by a Set.
void FutureCore::Fire() {
  Task continuation = std::exchange(continuation_, nullptr);
  if (const auto executor = std::move(executor_)) {
    executor->Post(std::move(continuation));
  } else {
    continuation();
  }
}

void FutureCore::Wait() {
  if (ready()) return;
  if (!MayBlock()) {
    std::fputs("metastore: a task of an event loop blocked on a future\n", stderr);
    std::abort();
  }
  if (current_driver) {
    while (!ready()) current_driver->Step();
    return;
  }
  struct Sleeper {
    std::mutex mutex;
    std::condition_variable woken;
    bool done = false;
  };
  // Shared, so that the waker need not hold the mutex while the sleeper wakes.
  auto sleeper = std::make_shared<Sleeper>();
  Arm(nullptr, [sleeper] {
    {
      const std::lock_guard lock(sleeper->mutex);
      sleeper->done = true;
    }
    sleeper->woken.notify_one();
  });
  std::unique_lock lock(sleeper->mutex);
  sleeper->woken.wait(lock, [&] { return sleeper->done; });
}

absl::Status BrokenPromise() {
  return MakeError(Error::kClosed, "the call was dropped before it completed");
}

absl::Status CurrentExceptionAsStatus() {
  try {
    throw;
  } catch (const std::exception& exception) {
    return MakeError(Error::kInternal, std::string("exception: ") + exception.what());
  } catch (...) {
    return MakeError(Error::kInternal, "exception of an unknown type");
  }
}

void Timer::At(Time when, Task task) {
  Cancel();
  id_ = loop_.PostAt(when, [this, task = std::move(task)]() mutable {
    id_ = 0;
    task();
  });
}

void Timer::Cancel() {
  if (id_ != 0) loop_.Cancel(std::exchange(id_, 0));
}

Duration Backoff::Next(EventLoop& loop) {
  const Duration full = std::exchange(next_, std::min(next_ * 2, longest_));
  return full - Duration(loop.Random() % (full.count() / 2 + 1));
}

void Signal::Notify() {
  timer_.Cancel();
  notified_ = !waiter_;
  if (waiter_) std::exchange(waiter_, std::nullopt)->Set(absl::OkStatus());
}

Future<void> Signal::Wait(Time deadline) {
  if (std::exchange(notified_, false)) return Future<void>::Ready(absl::OkStatus());
  timer_.Cancel();
  if (deadline != Time::max()) {
    timer_.At(deadline, [this] {
      std::exchange(waiter_, std::nullopt)->Set(MakeError(Error::kTimeout, "timed out"));
    });
  }
  return waiter_.emplace().future();
}

Future<void> Sleep(EventLoop& loop, Duration delay) {
  Promise<void> promise;
  Future<void> future = promise.future();
  loop.PostAt(loop.Now() + delay,
              [promise = std::move(promise)]() mutable { promise.Set(absl::OkStatus()); });
  return future;
}

Future<void> AllOf(std::vector<Future<void>> futures) {
  absl::Status first;
  for (Future<void>& future : futures) {
    const absl::Status status = co_await future;
    first.Update(status);
  }
  co_return first;
}

bool MayBlock() { return dynamic_cast<EventLoop*>(Executor::Current()) == nullptr; }

BlockingDriver::BlockingDriver() : previous_(std::exchange(current_driver, this)) {}

BlockingDriver::~BlockingDriver() { current_driver = previous_; }

void ListenerGate::Shut() {
  open_.store(false);
  if (MayBlock()) const std::lock_guard wait_for_call(running_);
}

Subscription ListenerGate::Subscribe(std::shared_ptr<EventLoop> loop, Task cleanup) {
  return Subscription(
      [gate = shared_from_this(), loop = std::move(loop), cleanup = std::move(cleanup)]() mutable {
        gate->Shut();
        if (cleanup) loop->Post(std::move(cleanup));
      });
}

}  // namespace internal
}  // namespace metastore
