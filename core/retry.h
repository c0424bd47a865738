// How long the library waits before it tries something again.
#pragma once

#include <metastore/executor.h>

namespace metastore::internal {

// Delays double from `first` to `longest`. Each is shortened at random by up to half, so that
// clients which failed together do not return together.
struct RetryPolicy {
  Duration first;
  Duration longest;
};

using std::chrono::milliseconds;

// A compare-and-set lost its race. The winner has finished, so the next try can come at once.
inline constexpr RetryPolicy kConflictRetry{milliseconds(2), milliseconds(100)};
// A server turned a request away, as it does while it elects a leader. A caller is waiting.
inline constexpr RetryPolicy kRequestRetry{milliseconds(10), milliseconds(400)};
// A server could not be reached, for work that has a deadline.
inline constexpr RetryPolicy kConnectRetry{milliseconds(50), milliseconds(1000)};
// A session or a watch broke. Every client retries for as long as the outage lasts.
inline constexpr RetryPolicy kReconnectRetry{milliseconds(20), milliseconds(2000)};
// A repair failed that no caller waits for. One client may have thousands of these.
inline constexpr RetryPolicy kRepairRetry{milliseconds(100), milliseconds(10'000)};

class Backoff {
 public:
  explicit Backoff(RetryPolicy policy) : policy_(policy), next_(policy.first) {}

  Duration Next(EventLoop& loop);
  void Reset() { next_ = policy_.first; }

 private:
  RetryPolicy policy_;
  Duration next_;
};

}  // namespace metastore::internal
