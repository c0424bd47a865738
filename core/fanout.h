#pragma once

#include <metastore/subscription.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>

namespace metastore::internal {

// Listeners on one loop, called in the order that they were added. They may add and remove
// listeners meanwhile, and their subscriptions may outlive the fanout.
template <typename... Args>
class Fanout {
 public:
  using Listener = std::function<void(Args...)>;

  Subscription Add(Listener listener) {
    const std::uint64_t id = ++last_id_;
    listeners_->emplace(id, std::make_shared<Listener>(std::move(listener)));
    return Subscription([weak = std::weak_ptr(listeners_), id] {
      if (const auto listeners = weak.lock()) listeners->extract(id);
    });
  }

  void Notify(Args... args) const {
    if (listeners_->empty()) return;
    const auto listeners = listeners_;
    const std::uint64_t newest = last_id_;
    for (auto next = listeners->begin(); next != listeners->end() && next->first <= newest;) {
      const auto [id, listener] = *next;
      (*listener)(args...);
      next = listeners->upper_bound(id);
    }
  }

  bool empty() const { return listeners_->empty(); }

  void Clear() {
    while (!listeners_->empty()) listeners_->extract(listeners_->begin());
  }

 private:
  using Listeners = std::map<std::uint64_t, std::shared_ptr<Listener>>;

  std::shared_ptr<Listeners> listeners_ = std::make_shared<Listeners>();
  std::uint64_t last_id_ = 0;
};

}  // namespace metastore::internal
