// The check that a backend rides out the loss of any one server of a cluster.
#pragma once

#include <chrono>
#include <optional>

#include "tests/harness/launched_server.h"

namespace metastore::testing {

enum class Fault {
  kKill,    // the sockets close
  kFreeze,  // the sockets stay open
};

// Hits each of the cluster's three nodes in turn, the leader first, while clients write, hold locks
// and watch. Fails the running test if an acknowledged write, a session or a lock is lost, if a
// refused write was applied, or if a watcher misses a change.
// Sessions last `session_timeout`, if the system needs longer than most to notice the fault.
void CheckFailover(LaunchedServer& cluster, Fault fault = Fault::kKill,
                   std::optional<std::chrono::seconds> session_timeout = std::nullopt);

}  // namespace metastore::testing
