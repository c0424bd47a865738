#include "core/async.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace metastore::internal {

void CheckFailed(const char* condition, std::source_location where) {
  std::fprintf(stderr, "metastore: %s:%u: check failed: %s\n", where.file_name(), where.line(),
               condition);
  std::abort();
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
  const Duration full = std::exchange(next_, std::min(next_ * 2, policy_.longest));
  return full - Duration(loop.Random() % (full.count() / 2 + 1));
}

void Signal::Notify() {
  timer_.Cancel();
  notified_ = !waiter_;
  if (waiter_) std::exchange(waiter_, std::nullopt)->Set(absl::OkStatus());
}

Future<void> Signal::Wait(Time deadline) {
  if (std::exchange(notified_, false)) return Succeeded();
  METASTORE_CHECK(!waiter_);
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

}  // namespace metastore::internal
