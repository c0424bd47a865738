// Takes the log of ZooKeeper's C client, which has one level and one buffer for the whole process.
// It stays off until some store logs at the debug level.
#pragma once

#include <metastore/log.h>

#include <mutex>

#include "core/fork.h"

namespace metastore::internal::zk {

// While one exists, what the C client says on this thread goes to `log`. Once the client's log is
// on, threads take turns, or their lines would mix. So it should span one call that does not block.
class ClientLogScope {
 public:
  explicit ClientLogScope(const Log& log);
  ~ClientLogScope();
  ClientLogScope(const ClientLogScope&) = delete;
  ClientLogScope& operator=(const ClientLogScope&) = delete;

  // Sets the level. Call it before making a handle that will log to `log`.
  static void Prepare(const Log& log);
  // For zookeeper_init2.
  static void OnLine(const char* line);

 private:
  std::unique_lock<ForkSafeMutex> turn_;
};

}  // namespace metastore::internal::zk
