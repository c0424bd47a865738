// Results and events that wait for a thread of the caller's. Thread-safe, but one takes at a time.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "capi/outcome.h"
#include "core/fork.h"

namespace metastore::capi {

// In a child of fork() it does nothing, since its descriptor is the parent's too.
class Queue : public std::enable_shared_from_this<Queue>, public internal::ProcessBound {
 public:
  // Owns `descriptor`, an eventfd.
  explicit Queue(int descriptor) : descriptor_(descriptor) {}

  int descriptor() const { return inherited() ? -1 : descriptor_; }

  void Push(OutcomePtr outcome);
  // Frees what it gave the last time. It does not wait.
  const std::vector<OutcomePtr>& Take(std::size_t most);
  void Close();

 private:
  void Wake();

  const int descriptor_;
  std::vector<OutcomePtr> taken_;

  std::mutex mutex_;
  std::deque<OutcomePtr> waiting_;
  bool closed_ = false;
};

}  // namespace metastore::capi
