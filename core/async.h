// Tools for code that runs on an event loop. None of them is thread-safe unless it says so.
#pragma once

#include <metastore/future.h>

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/on_loop.h"
#include "core/retry.h"
#include "core/wait_list.h"

// In a coroutine: ends it with the error of `result`, a Status or StatusOr that is already awaited.
#define METASTORE_CO_CHECK(result) \
  if (!(result).ok()) co_return ::metastore::internal::StatusOf(result)

namespace metastore::internal {

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// One task to run later, cancelled when the timer is set again or destroyed.
class Timer {
 public:
  explicit Timer(EventLoop& loop) : loop_(loop) {}
  ~Timer() { Cancel(); }
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;

  void At(Time when, Task task);
  void After(Duration delay, Task task) { At(loop_.Now() + delay, std::move(task)); }
  void Cancel();
  bool armed() const { return id_ != 0; }

 private:
  EventLoop& loop_;
  EventLoop::TimerId id_ = 0;
};

// The return type of a coroutine that no one waits for. It starts at once, and must keep its owner
// alive itself. If it throws, the process aborts: nothing else would finish its work.
struct Background {
  struct promise_type {
    Background get_return_object() { return {}; }
    std::suspend_never initial_suspend() noexcept { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { CheckFailed(MessageOf(CurrentExceptionAsStatus()).c_str()); }
  };
};

// Wakes a coroutine when there may be something to do. A Notify that finds no waiter is kept for
// the next Wait. One coroutine waits at a time.
class Signal {
 public:
  explicit Signal(EventLoop& loop) : timer_(loop) {}

  void Notify();
  // OK when notified; kTimeout if `deadline` comes first.
  Future<void> Wait(Time deadline = Time::max());

 private:
  bool notified_ = false;
  std::optional<Promise<void>> waiter_;
  Timer timer_;
};

// A future that has already succeeded.
inline Future<void> Succeeded() { return Future<void>::Ready(absl::OkStatus()); }

Future<void> Sleep(EventLoop& loop, Duration delay);

// `future`, or `late` if it is not complete by `deadline`. The call behind it runs on.
template <typename T>
Future<T> WithDeadline(EventLoop& loop, Future<T> future, Time deadline, absl::Status late) {
  if (future.ready()) return future;
  auto promise = std::make_shared<Promise<T>>();
  Future<T> bounded = promise->future();
  auto timer = loop.PostAt(deadline, [promise, late = std::move(late)] { promise->Set(late); });
  future.OnReady([promise, timer, &loop](Result<T> result) {
    loop.Cancel(timer);
    promise->Set(std::move(result));
  });
  return bounded;
}

// Gives `value` once `first` has succeeded.
template <typename T>
Future<T> After(Future<void> first, T value) {
  const absl::Status status = co_await std::move(first);
  METASTORE_CO_CHECK(status);
  co_return std::move(value);
}

// Waits for all, and gives the first error.
Future<void> AllOf(std::vector<Future<void>> futures);

// Whether this thread may block on a future: it is not running an event loop's task. Thread-safe.
bool MayBlock();

// Lets a simulator stand in for blocking: while one exists, Future::Get on its thread calls Step
// until the future is complete.
class BlockingDriver {
 public:
  BlockingDriver();
  virtual ~BlockingDriver();
  BlockingDriver(const BlockingDriver&) = delete;
  BlockingDriver& operator=(const BlockingDriver&) = delete;

  // Runs some of the simulation. It must not run the tasks of an executor that is blocked in one.
  virtual void Step() = 0;
  // Likewise, until `done` or for `limit` of virtual time. Gives `done`.
  virtual bool RunFor(Duration limit, const std::function<bool()>& done) = 0;

 private:
  BlockingDriver* previous_;
};

}  // namespace metastore::internal
