#pragma once

#include <metastore/executor.h>
#include <metastore/log.h>

#include <atomic>
#include <cstddef>
#include <memory>

#include "core/fork.h"

namespace metastore::internal {

// Runs user code on `inner`, or on a thread of its own if that is null, and logs what it throws.
// Thread-safe.
class CallbackExecutor final : public Executor, public ProcessBound {
 public:
  CallbackExecutor(std::shared_ptr<Executor> inner, Log log);

  void Post(Task task) override;
  // For a listener. It stays out of the backlog, since refusing calls would not slow its events.
  void PostUncounted(Task task) { Enqueue(std::move(task), 0); }

  // How many tasks have yet to start.
  std::size_t backlog() const { return backlog_.load(std::memory_order_relaxed); }

 private:
  void Enqueue(Task task, std::size_t weight);

  const std::shared_ptr<Executor> inner_;
  const Log log_;
  std::atomic<std::size_t> backlog_ = 0;
};

}  // namespace metastore::internal
