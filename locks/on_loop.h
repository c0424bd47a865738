// ResourceLock for code that runs on the store's loop, such as the service registry.
#pragma once

#include <metastore/resource_lock.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "core/store_core.h"

namespace metastore::internal {

// As ResourceLock, but every method belongs to the loop, and dropping it does not release it: it
// goes on healing until it is released or lost, or the store closes.
class LoopLock {
 public:
  virtual ~LoopLock() = default;

  virtual LockState state() const = 0;                  // any thread
  virtual std::optional<Token> ValidToken() const = 0;  // any thread
  // After Acquire: whether it has ended, and has nothing left to clean up.
  virtual bool finished() const = 0;

  // As LockManager::Acquire. Call it once, and first. Release ends it early, with kClosed.
  virtual Future<void> Acquire(AcquireOptions options) = 0;

  // Reports later changes, each from a task of its own. The listener must not run user code.
  virtual Subscription Observe(std::function<void(const LockEvent&)> listener) = 0;

  virtual Future<void> Release() = 0;
};

// A lock that is yet to be acquired. `path` and `value` must be valid.
std::shared_ptr<LoopLock> MakeLoopLock(StoreCore& core, std::string path, std::string value);

}  // namespace metastore::internal
