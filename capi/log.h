// Carries a store's log to a C receiver. Thread-safe.
#pragma once

#include <metastore/c.h>
#include <metastore/options.h>

#include <memory>
#include <string>

#include "capi/receiver.h"
#include "core/relay.h"

namespace metastore::capi {

// The library logs on its loop and inside its critical sections, where no caller's code may run.
// So a callback gets a thread of its own.
class LogDelivery : public std::enable_shared_from_this<LogDelivery> {
 public:
  // Throws std::system_error if the process is out of threads or descriptors.
  explicit LogDelivery(const metastore_receiver_t& receiver);

  // It writes here for as long as this exists.
  std::shared_ptr<spdlog::logger> NewLogger(int lowest_level);
  void Write(int level, std::string line);
  // Lets the callback have the lines so far. After that the receiver gets no more.
  void Finish();

 private:
  const Listener listener_;
  // Both are null for a queue.
  std::shared_ptr<internal::CallbackExecutor> thread_;
  std::shared_ptr<internal::Relay<int, std::string>> relay_;
  std::unique_ptr<metastore_subscription> subscription_;
};

// Blocks until `executor` has run what was posted to it before.
void AwaitPosted(Executor& executor);

}  // namespace metastore::capi
