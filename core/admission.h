#pragma once

#include <metastore/options.h>

#include <atomic>

#include "core/callbacks.h"
#include "metastore/error.h"

namespace metastore::internal {

// Counts users' pending calls against the limits in Options. Thread-safe.
class Admission {
 public:
  Admission(const Options& options, const CallbackExecutor& callbacks)
      : options_(options), callbacks_(callbacks) {}

  // Counts a call that is to write `bytes`, until it is discharged; or gives kOverloaded.
  absl::Status Admit(std::size_t bytes);
  void Discharge(std::size_t bytes);
  // Refuses every later call with kClosed.
  void Close() { closed_ = true; }

 private:
  const Options& options_;
  const CallbackExecutor& callbacks_;
  std::atomic<std::size_t> calls_ = 0;
  std::atomic<std::size_t> bytes_ = 0;
  std::atomic<bool> closed_ = false;
};

}  // namespace metastore::internal
