// Carries results and events to a C caller, and keeps exceptions from it.
#pragma once

#include <metastore/c.h>
#include <metastore/future.h>

#include <memory>
#include <type_traits>
#include <utility>

#include "capi/arguments.h"
#include "capi/handles.h"
#include "capi/outcome.h"

namespace metastore::capi {

// A copy of a metastore_receiver_t. Thread-safe.
class Receiver {
 public:
  explicit Receiver(const metastore_receiver_t& given);

  bool queued() const { return queue_ != nullptr; }
  bool calls_back() const { return !queue_ && callback_; }
  // Queues it, runs the callback on this thread, or drops it.
  void Deliver(OutcomePtr outcome) const;

 private:
  metastore_callback_t callback_;
  void* context_;
  std::shared_ptr<Queue> queue_;
};

// The receiver of one call's result, from whichever thread completes the call.
class Reply {
 public:
  // `origin` may be null.
  Reply(const metastore_receiver_t& then, const Origin* origin);

  void Send(OutcomePtr outcome) &&;

 private:
  Receiver receiver_;
  // Both are null unless the receiver is a callback, and the store has a thread for it.
  std::shared_ptr<Executor> callbacks_;
  std::shared_ptr<Unfinished> unfinished_;
};

// The receiver of a subscription's events, from the store's callback thread. Copies are one.
class Listener {
 public:
  // Refuses one that leads nowhere.
  explicit Listener(const metastore_receiver_t* given);

  void Send(OutcomePtr event) const;
  // How many events wait in a queue.
  std::size_t backlog() const { return backlog_->size; }
  metastore_subscription* Adopt(Subscription subscription) const {
    return new metastore_subscription{backlog_, std::move(subscription)};
  }

 private:
  Receiver receiver_;
  std::shared_ptr<Backlog> backlog_ = std::make_shared<Backlog>();
};

// While this is the current executor, OnReady attaches callbacks that run on the thread that
// completes their future. A result for a queue so passes by the store's callback thread.
Executor* CompletingThread();

template <typename Handle>
Handle& Opened(Handle* handle) {
  if (handle == nullptr) {
    Refuse(std::string("the ") + Handle::kNoun + " is closed, or its handle is NULL",
           Error::kClosed);
  }
  return *handle;
}

// For a function that answers at once. `fill` is given the outcome, and may throw.
template <typename Fill>
OutcomePtr Answer(Fill fill) noexcept {
  try {
    auto outcome = std::make_unique<Outcome>();
    fill(*outcome);
    return outcome;
  } catch (...) {
    return Failure(CaughtError());
  }
}

// For a function that takes `then`. `start` checks the arguments and gives the call's future. If
// that succeeds, `fill` is given the outcome and the value, perhaps on the store's loop.
template <typename Handle, typename Start, typename Fill>
metastore_result_t* Call(Handle* handle, const metastore_receiver_t* then, Start start,
                         Fill fill) noexcept {
  using T = typename decltype(start(*handle))::value_type;
  auto convert = [fill = std::move(fill)](Result<T>& result) {
    return Answer([&](Outcome& outcome) {
      if constexpr (std::is_void_v<T>) {
        (void)fill;
        if (!result.ok()) outcome.SetError(result);
      } else if (result.ok()) {
        fill(outcome, *std::move(result));
      } else {
        outcome.SetError(result.status());
      }
    });
  };
  Future<T> future = [&] {
    try {
      if (!then && !internal::MayBlock()) Refuse("a task of an event loop cannot block on a call");
      return start(Opened(handle));
    } catch (...) {
      return Future<T>::Ready(CaughtError());
    }
  }();
  if (then == nullptr) {
    Result<T> result = future.Get();
    return convert(result).release();
  }
  Reply reply(*then, handle ? &handle->origin : nullptr);
  if (future.ready()) {
    Result<T> result = future.Get();
    std::move(reply).Send(convert(result));
    return nullptr;
  }
  const Executor::Scope scope(CompletingThread());
  future.OnReady([reply = std::move(reply), convert = std::move(convert)](
                     Result<T> result) mutable { std::move(reply).Send(convert(result)); });
  return nullptr;
}

// For a call that gives no value.
template <typename Handle, typename Start>
metastore_result_t* Call(Handle* handle, const metastore_receiver_t* then, Start start) noexcept {
  return Call(handle, then, std::move(start), nullptr);
}

// For a function that subscribes at once. `subscribe` is given the handle and the Listener.
template <typename Handle, typename Subscribe>
metastore_result_t* Listen(Handle* handle, const metastore_receiver_t* given,
                           Subscribe subscribe) noexcept {
  return Answer([&](Outcome& outcome) {
           const Listener listener(given);
           if (Opened(handle).origin.core->callbacks()->inherited()) {
             throw Refusal{internal::InheritedByFork()};
           }
           outcome.subscription = listener.Adopt(subscribe(*handle, listener));
         })
      .release();
}

// Likewise, where `subscribe` gives a future of the subscription.
template <typename Subscribe>
metastore_result_t* ListenThen(metastore_store* store, const metastore_receiver_t* given,
                               const metastore_receiver_t* then, Subscribe subscribe) noexcept {
  const auto listener = std::make_shared<std::optional<Listener>>();
  return Call(
      store, then, [&](metastore_store& open) { return subscribe(open, listener->emplace(given)); },
      [listener](Outcome& outcome, Subscription subscription) {
        outcome.subscription = (*listener)->Adopt(std::move(subscription));
      });
}

// For a `fill` that makes a handle. If the store is NULL, that is never called.
inline Origin OriginOf(const metastore_store* store) { return store ? store->origin : Origin(); }

}  // namespace metastore::capi
