#pragma once

#include <metastore/subscription.h>

#include <atomic>
#include <memory>
#include <mutex>

#include "core/fork.h"

namespace metastore::internal {

// Stands between a user's listener and its Subscription, and keeps the promise in subscription.h.
// Thread-safe.
class ListenerGate : public std::enable_shared_from_this<ListenerGate> {
 public:
  // Runs `call` unless the gate is shut. Call it on the callback executor.
  template <typename Call>
  void Run(Call&& call) {
    const std::lock_guard lock(running_);
    if (open()) call();
  }

  bool open() const { return open_.load(); }

  // Waits for a running call on another thread, unless this thread is an event loop's.
  void Shut();

  // A subscription that shuts the gate and then runs `cleanup`, if given, on `loop`.
  Subscription Subscribe(std::shared_ptr<EventLoop> loop = nullptr, Task cleanup = nullptr);

 private:
  const ProcessBound process_;
  std::recursive_mutex running_;
  std::atomic<bool> open_ = true;
};

}  // namespace metastore::internal
