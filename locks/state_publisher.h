#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "core/fanout.h"
#include "core/listener.h"
#include "core/store_core.h"

namespace metastore::internal {

// Tells listeners of each change to a value, from a task of its own, so that they may call back
// into its owner. Belongs to the loop.
template <typename T>
class StatePublisher : public std::enable_shared_from_this<StatePublisher<T>> {
 public:
  using Listener = std::function<void(const T&)>;

  void Publish(const StoreCore& core, T value) {
    if (listeners_.empty() && undelivered_ == 0) {
      latest_ = std::move(value);
      return;
    }
    ++undelivered_;
    core.loop()->Post([self = this->shared_from_this(), value = std::move(value)]() mutable {
      --self->undelivered_;
      self->latest_ = std::move(value);
      self->listeners_.Notify(self->latest_);
    });
  }

  // For a listener that runs on the loop.
  Subscription Observe(Listener listener) { return listeners_.Add(std::move(listener)); }

  // Any thread. For a user's listener, which hears the present value first.
  Subscription Relay(const StoreCore& core, Listener listener) {
    auto gate = std::make_shared<ListenerGate>();
    auto link = std::make_shared<Subscription>();
    auto deliver = [callbacks = core.callbacks(), gate,
                    listener = std::make_shared<Listener>(std::move(listener))](const T& value) {
      callbacks->PostUncounted([gate, listener, value] { gate->Run([&] { (*listener)(value); }); });
    };
    core.loop()->Post([self = this->shared_from_this(), link, deliver] {
      deliver(self->latest_);
      *link = self->Observe(deliver);
    });
    return gate->Subscribe(core.loop(), [link] { link->Cancel(); });
  }

 private:
  T latest_;
  int undelivered_ = 0;
  Fanout<const T&> listeners_;
};

}  // namespace metastore::internal
