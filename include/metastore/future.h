// The result of a call that completes later. Use it once, in one of three ways:
//
//   auto record = store.Get("/a").Get();                      // block
//   store.Get("/a").OnReady([](auto record) { ... });         // call back
//   auto record = co_await store.Get("/a");                   // in a coroutine that returns Future
//
// Then and WhenAll use it too, and give another. A second use aborts with a message. Dropping a
// future does not cancel its call.
//
// An exception that leaves a coroutine becomes its result, as kInternal. If nobody takes that
// result, it is written to standard error. If the coroutine ran on an event loop, the process then
// aborts, as it does when any other task of a loop throws.
//
// g++ 12 frees temporaries twice when they share a statement with co_await. Write one co_await per
// statement, with no lambda, `?:` or braces that own memory in it. The option structs that take
// designated initialisers are trivially copyable, so their braces are safe. At -O3, g++ 12.2 can
// also miscompile a loop in a coroutine: build yours with -fno-tree-slp-vectorize.
#pragma once

#include <metastore/error.h>
#include <metastore/executor.h>

#include <atomic>
#include <coroutine>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace metastore {

// What a Future<T> yields: absl::StatusOr<T>, or absl::Status for void.
template <typename T>
using Result = std::conditional_t<std::is_void_v<T>, absl::Status, absl::StatusOr<T>>;

template <typename T>
class Future;
template <typename T>
class Promise;

namespace internal {

class FutureCore {
 public:
  ~FutureCore();

  bool ready() const { return stage_.load(std::memory_order_acquire) == Stage::kReady; }
  void MarkReady();
  void Attach(Task continuation);
  // For the library's own code, which then runs on the thread that completes the future.
  void AttachInline(Task continuation) { Arm(nullptr, std::move(continuation)); }
  void Wait();
  bool WaitFor(Duration timeout);
  // Whether it waits for a thread that was left behind by fork().
  bool Stranded() const;
  // Gives the exception that is being handled. The destructor reports it, unless it was claimed.
  absl::Status NoteException();
  void Claim() { claimed_ = true; }

  // Runs continuations that are attached from outside any executor.
  std::shared_ptr<Executor> home;

 private:
  enum class Stage { kEmpty, kAttached, kReady };
  void Arm(std::shared_ptr<Executor> executor, Task continuation);
  void Fire();

  std::atomic<Stage> stage_ = Stage::kEmpty;
  bool claimed_ = false;
  bool threw_on_loop_ = false;
  absl::Status exception_;
  std::shared_ptr<Executor> executor_;
  Task continuation_;
};

template <typename T>
struct FutureState : FutureCore {
  Result<T> result;
};

absl::Status BrokenPromise();
absl::Status InheritedByFork();
absl::Status CurrentExceptionAsStatus();
[[noreturn]] void AbortOnUsedFuture();

struct FutureAccess;
class Combinators;

}  // namespace internal

template <typename T>
class [[nodiscard]] Future {
 public:
  using value_type = T;

  // A future that is already complete.
  static Future Ready(Result<T> result) {
    Promise<T> promise;
    Future future = promise.future();
    promise.Set(std::move(result));
    return future;
  }

  Future(Future&&) noexcept = default;
  Future& operator=(Future&&) noexcept = default;

  // Whether Get would return at once.
  bool ready() const { return State().ready(); }

  // Blocks until the call completes. It is safe inside a callback, but aborts if it would block a
  // store's own thread, as in a serialiser. Under testing::Cluster it runs the simulation
  // meanwhile.
  Result<T> Get() {
    auto state = Take();
    state->Wait();
    return std::move(state->result);
  }

  // Blocks as Get does, but for `timeout` at most, and tells whether the future is ready. This does
  // not use the future or cancel its call. Under testing::Cluster the time is virtual.
  [[nodiscard]] bool WaitFor(Duration timeout) { return State().WaitFor(timeout); }

  // Calls `callback` with the result: on the current executor if there is one, and otherwise on
  // the store's callback executor.
  void OnReady(absl::AnyInvocable<void(Result<T>)> callback) {
    auto state = Take();
    state->Attach(
        [state, callback = std::move(callback)]() mutable { callback(std::move(state->result)); });
  }

  // If the call succeeds, calls `next` with its value, or with nothing for a Future<void>. Gives a
  // Future<U> for what that returns, which may be a U, a Result<U> or a Future<U>. An error passes
  // `next` by, and an exception from it becomes kInternal.
  //
  // `next` runs where OnReady would call back. A callback must therefore not block on the new
  // future, since it would hold up the executor that `next` needs.
  template <typename Next>
  auto Then(Next next);

  // Lets the call run on, with no one waiting for it.
  void Detach() { state_.reset(); }

  // A coroutine resumes where OnReady would call back.
  bool await_ready() const { return ready(); }
  void await_suspend(std::coroutine_handle<> coroutine) {
    // The coroutine may resume on another thread, and free this future, before Attach returns.
    auto state = state_;
    state->Attach(coroutine);
  }
  Result<T> await_resume() {
    state_->Claim();
    return std::move(state_->result);
  }

  // A coroutine that returns Future<T> starts at once, and ends with `co_return` of a Result<T>.
  struct promise_type {
    Future get_return_object() { return promise.future(); }
    std::suspend_never initial_suspend() noexcept { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_value(Result<T> result) { promise.Set(std::move(result)); }
    void unhandled_exception() { promise.Set(promise.state_->NoteException()); }

    // Declared, so that a coroutine's arguments are never used to initialise `promise`.
    promise_type() = default;
    Promise<T> promise;
  };

 private:
  friend class Promise<T>;
  friend struct internal::FutureAccess;
  friend class internal::Combinators;
  explicit Future(std::shared_ptr<internal::FutureState<T>> state) : state_(std::move(state)) {}

  internal::FutureState<T>& State() const {
    if (!state_) internal::AbortOnUsedFuture();
    if (state_->Stranded()) {
      // Not assigned, since the fork may have cut a write to the old result short.
      std::construct_at(&state_->result, internal::InheritedByFork());
      state_->MarkReady();
    }
    return *state_;
  }
  std::shared_ptr<internal::FutureState<T>> Take() {
    State().Claim();
    return std::move(state_);
  }

  std::shared_ptr<internal::FutureState<T>> state_;
};

// The producing side of a Future. One that is destroyed unset completes it with kClosed.
template <typename T>
class Promise {
 public:
  Promise() : state_(std::make_shared<internal::FutureState<T>>()) {}
  // `home` runs a callback that is attached from outside any executor. Without one, such a
  // callback runs on the thread that calls Set.
  explicit Promise(std::shared_ptr<Executor> home) : Promise() { state_->home = std::move(home); }
  Promise(Promise&&) noexcept = default;
  Promise& operator=(Promise&& other) noexcept {
    Promise replaced(std::move(other));
    state_.swap(replaced.state_);
    return *this;
  }
  ~Promise() {
    if (state_) Set(internal::BrokenPromise());
  }

  // Call this once, before Set.
  Future<T> future() { return Future<T>(state_); }

  // Whether Set is still to be called.
  bool pending() const { return state_ != nullptr; }

  // Completes the future, from any thread. Later calls do nothing.
  void Set(Result<T> result) {
    auto state = std::move(state_);
    if (!state) return;
    state->result = std::move(result);
    state->MarkReady();
  }

 private:
  friend class Future<T>;
  friend class internal::Combinators;

  std::shared_ptr<internal::FutureState<T>> state_;
};

namespace internal {

// The U of the Future<U> that Then gives for a function that returns R.
template <typename R>
struct Yield : std::type_identity<R> {};
template <>
struct Yield<absl::Status> : std::type_identity<void> {};
template <typename U>
struct Yield<absl::StatusOr<U>> : std::type_identity<U> {};
template <typename U>
struct Yield<Future<U>> : std::type_identity<U> {};

class Combinators {
 public:
  template <typename T, typename Next>
  static auto Then(Future<T> first, Next next) {
    auto call = [next = std::move(next)]([[maybe_unused]] Result<T>& result) mutable {
      if constexpr (std::is_void_v<T>) {
        return next();
      } else {
        return next(*std::move(result));
      }
    };
    using Returned = std::invoke_result_t<decltype(call)&, Result<T>&>;
    using U = typename Yield<Returned>::type;
    Promise<U> promise(first.State().home);
    Future<U> future = promise.future();
    first.OnReady([call = std::move(call), promise = std::move(promise)](Result<T> result) mutable {
      if (!result.ok()) return promise.Set(ErrorIn(result));
      try {
        if constexpr (std::is_void_v<Returned>) {
          call(result);
          promise.Set(absl::OkStatus());
        } else if constexpr (std::is_same_v<Returned, Future<U>>) {
          const auto second = call(result).Take();
          second->AttachInline([second, promise = std::move(promise)]() mutable {
            promise.Set(std::move(second->result));
          });
        } else {
          promise.Set(call(result));
        }
      } catch (...) {
        if (promise.pending()) promise.Set(promise.state_->NoteException());
      }
    });
    return future;
  }

  // Collects results in place. The last reference goes when the last of them has come, on whichever
  // thread that is, and completes the promise.
  template <typename Results>
  struct Gathering {
    Gathering() = default;
    Gathering(const Gathering&) = delete;
    Gathering& operator=(const Gathering&) = delete;
    ~Gathering() { promise.Set(std::move(results)); }

    Results results;
    Promise<Results> promise;
  };

  // `slot` is one of `all`'s results.
  template <typename Results, typename T>
  static void Gather(const std::shared_ptr<Gathering<Results>>& all, Future<T>& future,
                     Result<T>& slot) {
    const auto state = future.Take();
    std::shared_ptr<Executor>& home = all->promise.state_->home;
    if (!home) home = state->home;
    state->AttachInline([all, state, &slot] { slot = std::move(state->result); });
  }

 private:
  static absl::Status ErrorIn(const absl::Status& status) { return status; }
  template <typename T>
  static absl::Status ErrorIn(const absl::StatusOr<T>& result) {
    return result.status();
  }
};

}  // namespace internal

template <typename T>
template <typename Next>
auto Future<T>::Then(Next next) {
  return internal::Combinators::Then(std::move(*this), std::move(next));
}

// Completes when all of `futures` have, with the result of each in their order. It does not fail
// when one of them does. It needs no executor to complete, so a callback may block on it. Its own
// callback runs where that of the first of them that came from a store would.
template <typename T>
Future<std::vector<Result<T>>> WhenAll(std::vector<Future<T>> futures) {
  const auto all = std::make_shared<internal::Combinators::Gathering<std::vector<Result<T>>>>();
  all->results.resize(futures.size());
  for (std::size_t i = 0; i < futures.size(); ++i) {
    internal::Combinators::Gather(all, futures[i], all->results[i]);
  }
  return all->promise.future();
}

// Likewise, for futures of different types.
template <typename... T>
Future<std::tuple<Result<T>...>> WhenAll(Future<T>... futures) {
  const auto all = std::make_shared<internal::Combinators::Gathering<std::tuple<Result<T>...>>>();
  std::apply([&](auto&... slots) { (internal::Combinators::Gather(all, futures, slots), ...); },
             all->results);
  return all->promise.future();
}

}  // namespace metastore
