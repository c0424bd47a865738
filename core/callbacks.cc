#include "core/callbacks.h"

#include <metastore/future.h>

#include <utility>

namespace metastore::internal {

CallbackExecutor::CallbackExecutor(std::shared_ptr<Executor> inner, Log log)
    : inner_(inner ? std::move(inner) : NewEventLoop()), log_(std::move(log)) {}

void CallbackExecutor::Post(Task task) { Enqueue(std::move(task), 1); }

void CallbackExecutor::Enqueue(Task task, std::size_t weight) {
  backlog_.fetch_add(weight, std::memory_order_relaxed);
  inner_->Post([this, self = shared_from_this(), task = std::move(task), weight]() mutable {
    backlog_.fetch_sub(weight, std::memory_order_relaxed);
    const Scope scope(this);
    try {
      // What the task holds is destroyed inside the scope too, where it may block.
      std::exchange(task, nullptr)();
    } catch (...) {
      log_.Warn("a callback threw an " + MessageOf(CurrentExceptionAsStatus()));
    }
  });
}

}  // namespace metastore::internal
