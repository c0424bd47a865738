// The time of day, for people. No protocol may rest on it: use EventLoop::Now for that.
#pragma once

#include <metastore/executor.h>

#include <chrono>

namespace metastore::internal {

// Marks an event loop that runs on virtual time, whose day begins with its clock.
class VirtualClock {
 public:
  virtual ~VirtualClock() = default;
};

inline std::chrono::system_clock::time_point TimeOfDay(const EventLoop& loop) {
  using std::chrono::system_clock;
  if (dynamic_cast<const VirtualClock*>(&loop) == nullptr) return system_clock::now();
  return system_clock::time_point(loop.Now().time_since_epoch());
}

}  // namespace metastore::internal
