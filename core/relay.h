#pragma once

#include <metastore/subscription.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "core/async.h"
#include "core/callbacks.h"

namespace metastore::internal {

// Carries events from the loop to a user's listener, and keeps the promise in subscription.h: once
// the subscription is cancelled, the listener is not running and never runs again. Thread-safe.
template <typename... Args>
class Relay : public std::enable_shared_from_this<Relay<Args...>> {
 public:
  using Listener = std::function<void(const Args&...)>;

  Relay(std::shared_ptr<EventLoop> loop, std::shared_ptr<CallbackExecutor> callbacks,
        Listener listener)
      : loop_(std::move(loop)), callbacks_(std::move(callbacks)), listener_(std::move(listener)) {}

  // Has the callback executor call the listener.
  void Send(Args... event) { Delivery(std::move(event)...)(); }
  // As Send, after the tasks that are posted to the loop now. Those include the updates of caches,
  // so the listener cannot read a cached value that is older than its event.
  void SendAfterCaches(Args... event) { loop_->Post(Delivery(std::move(event)...)); }
  // For code that is on the callback executor already.
  void Call(const Args&... event) {
    const std::lock_guard lock(running_);
    if (open()) listener_(event...);
  }

  // How many events have been sent, and have yet to reach the listener.
  std::size_t backlog() const { return backlog_.load(); }
  bool open() const { return open_.load(); }

  // Waits for a call that is running on another thread, unless this thread is an event loop's.
  void Shut() {
    open_.store(false);
    // A call that was running at a fork never returns in the child.
    if (MayBlock() && !callbacks_->inherited()) const std::lock_guard wait_for_call(running_);
  }

  // The user's subscription. It shuts the relay, and then cancels `source` on the loop.
  Subscription Subscribe() {
    return Subscription([self = this->shared_from_this()] {
      self->Shut();
      self->loop_->Post([self] { self->source.Cancel(); });
    });
  }

  // Whatever sends the events. It belongs to the loop.
  Subscription source;

 private:
  auto Delivery(Args... event) {
    ++backlog_;
    return [self = this->shared_from_this(), ... event = std::move(event)]() mutable {
      self->callbacks_->PostUncounted([self, ... event = std::move(event)] {
        --self->backlog_;
        self->Call(event...);
      });
    };
  }

  const std::shared_ptr<EventLoop> loop_;
  const std::shared_ptr<CallbackExecutor> callbacks_;
  const Listener listener_;
  std::recursive_mutex running_;
  std::atomic<bool> open_ = true;
  std::atomic<std::size_t> backlog_ = 0;
};

}  // namespace metastore::internal
