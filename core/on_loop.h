// The way from a caller's thread onto the loop, and back. Thread-safe.
#pragma once

#include <metastore/future.h>

#include <memory>
#include <utility>

namespace metastore::internal {

// Calls `work`, which returns a Future, on `loop`, and then `done` with its result, there too.
// `work` is destroyed once it has returned, so it must not be a coroutine itself.
template <typename Work, typename Done>
void CallOnLoop(EventLoop& loop, Work work, Done done) {
  loop.Post([work = std::move(work), done = std::move(done)]() mutable {
    work().OnReady(std::move(done));
  });
}

// A callback that completes `promise`.
template <typename T>
auto Completing(Promise<T> promise) {
  return
      [promise = std::move(promise)](Result<T> result) mutable { promise.Set(std::move(result)); };
}

// As CallOnLoop, but gives a future, whose callback runs on `callbacks`.
template <typename Work>
auto RunOnLoop(EventLoop& loop, std::shared_ptr<Executor> callbacks, Work work) {
  Promise<typename decltype(work())::value_type> promise(std::move(callbacks));
  auto future = promise.future();
  CallOnLoop(loop, std::move(work), Completing(std::move(promise)));
  return future;
}

}  // namespace metastore::internal
