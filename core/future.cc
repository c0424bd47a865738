#include <metastore/future.h>

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <mutex>

#include "core/async.h"
#include "core/fork.h"
#include "core/simulation.h"

namespace metastore {
namespace {

thread_local Executor* current_executor = nullptr;
thread_local internal::BlockingDriver* current_driver = nullptr;

// Keeps a deadline from overflowing.
constexpr Duration kLongestTimedWait = std::chrono::hours(24 * 365 * 100);

// The waker shares it, and so need not hold the mutex while the sleeper wakes.
class Sleeper {
 public:
  void Wake() {
    {
      const std::lock_guard lock(mutex_);
      done_ = true;
    }
    woken_.notify_one();
  }
  void Sleep() {
    std::unique_lock lock(mutex_);
    woken_.wait(lock, [this] { return done_; });
  }
  bool SleepFor(Duration timeout) {
    std::unique_lock lock(mutex_);
    return woken_.wait_for(lock, timeout, [this] { return done_; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable woken_;
  bool done_ = false;
};

void AbortUnlessMayBlock() {
  if (internal::MayBlock()) return;
  std::fputs("metastore: a task of an event loop blocked on a future\n", stderr);
  std::abort();
}

}  // namespace

Executor* Executor::Current() { return current_executor; }

Executor::Scope::Scope(Executor* executor) : previous_(std::exchange(current_executor, executor)) {}

Executor::Scope::~Scope() { current_executor = previous_; }

namespace internal {

// What a coroutine on a loop leaves half done, nothing else will finish: a lock would stay held and
// unwatched, or a store would never reconnect. The end of the process frees both for others.
FutureCore::~FutureCore() {
  if (exception_.ok() || claimed_) return;
  std::fprintf(stderr, "metastore: a coroutine that nobody waits for ended with an %s\n",
               MessageOf(exception_).c_str());
  if (threw_on_loop_) std::abort();
}

absl::Status FutureCore::NoteException() {
  threw_on_loop_ = !MayBlock();
  exception_ = CurrentExceptionAsStatus();
  return exception_;
}

bool FutureCore::Stranded() const { return IsInherited(home.get()) && !ready(); }

void FutureCore::MarkReady() {
  if (stage_.exchange(Stage::kReady, std::memory_order_acq_rel) == Stage::kAttached) Fire();
}

void FutureCore::Attach(Task continuation) {
  Executor* current = Executor::Current();
  std::shared_ptr<Executor> executor = current ? current->weak_from_this().lock() : nullptr;
  if (!executor || IsInherited(executor.get())) executor = IsInherited(home.get()) ? nullptr : home;
  Arm(std::move(executor), std::move(continuation));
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
  AbortUnlessMayBlock();
  if (current_driver) {
    while (!ready()) current_driver->Step();
    return;
  }
  const auto sleeper = std::make_shared<Sleeper>();
  AttachInline([sleeper] { sleeper->Wake(); });
  sleeper->Sleep();
}

bool FutureCore::WaitFor(Duration timeout) {
  if (ready() || timeout <= Duration::zero()) return ready();
  AbortUnlessMayBlock();
  timeout = std::min(timeout, kLongestTimedWait);
  if (current_driver) return current_driver->RunFor(timeout, [this] { return ready(); });
  const auto sleeper = std::make_shared<Sleeper>();
  AttachInline([sleeper] { sleeper->Wake(); });
  if (sleeper->SleepFor(timeout)) return true;
  Stage expected = Stage::kAttached;
  if (stage_.compare_exchange_strong(expected, Stage::kEmpty, std::memory_order_acq_rel)) {
    continuation_ = nullptr;
    return false;
  }
  // It has just completed, and that thread must be done with the continuation before the caller
  // attaches another.
  sleeper->Sleep();
  return true;
}

absl::Status BrokenPromise() {
  return MakeError(Error::kClosed, "the call was dropped before it completed");
}

absl::Status InheritedByFork() {
  return MakeError(Error::kClosed,
                   "the store was opened before fork(), and stays with the parent; open one in "
                   "this process");
}

void AbortOnUsedFuture() {
  std::fputs("metastore: a future was used after Get, OnReady, Detach or a move\n", stderr);
  std::abort();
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

bool MayBlock() { return dynamic_cast<EventLoop*>(Executor::Current()) == nullptr; }

bool IsSimulating() { return current_driver != nullptr; }

BlockingDriver::BlockingDriver() : previous_(std::exchange(current_driver, this)) {}

BlockingDriver::~BlockingDriver() { current_driver = previous_; }

}  // namespace internal
}  // namespace metastore
