#pragma once

#include <metastore/executor.h>

#include <utility>

namespace metastore {

// Keeps a listener attached until it is cancelled or destroyed.
class [[nodiscard]] Subscription {
 public:
  Subscription() = default;
  explicit Subscription(Task cancel) : cancel_(std::move(cancel)) {}
  Subscription(Subscription&& other) noexcept : cancel_(std::exchange(other.cancel_, nullptr)) {}
  Subscription& operator=(Subscription&& other) noexcept {
    Subscription replaced(std::move(other));
    cancel_.swap(replaced.cancel_);
    return *this;
  }
  ~Subscription() { Cancel(); }

  // Once this returns, the listener is not running and is never called again. A listener may
  // cancel itself.
  void Cancel() {
    if (Task cancel = std::exchange(cancel_, nullptr)) cancel();
  }

 private:
  Task cancel_;
};

}  // namespace metastore
