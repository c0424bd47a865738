#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "core/fanout.h"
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
  Subscription Subscribe(const StoreCore& core, Listener listener) {
    const auto relay = core.NewRelay(std::move(listener));
    core.loop()->Post([self = this->shared_from_this(), relay] {
      relay->Send(self->latest_);
      relay->source = self->Observe([relay = relay.get()](const T& value) { relay->Send(value); });
    });
    return relay->Subscribe();
  }

 private:
  T latest_;
  int undelivered_ = 0;
  Fanout<const T&> listeners_;
};

}  // namespace metastore::internal
