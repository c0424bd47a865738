#include "core/async.h"

#include <algorithm>
#include <mutex>

#include "core/listener.h"

namespace metastore::internal {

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

void ListenerGate::Shut() {
  open_.store(false);
  // A call that was running at a fork never returns in the child.
  if (MayBlock() && !process_.inherited()) const std::lock_guard wait_for_call(running_);
}

Subscription ListenerGate::Subscribe(std::shared_ptr<EventLoop> loop, Task cleanup) {
  return Subscription(
      [gate = shared_from_this(), loop = std::move(loop), cleanup = std::move(cleanup)]() mutable {
        gate->Shut();
        if (cleanup) loop->Post(std::move(cleanup));
      });
}

}  // namespace metastore::internal
