#pragma once

#include <metastore/executor.h>

#include <atomic>

#include "core/fork.h"

namespace metastore::internal {

// A span of time in which the store's ephemeral records stay its own. It begins with a session and
// ends when one is lost. A migration does not end it, since the records move along. Thread-safe.
class Tenure {
 public:
  // Whether no server can have swept the records by `now`. It can be false for a while and true
  // again while a migration is in doubt. After fork(), the records are the parent's alone.
  bool ValidAt(Time now) const { return now < deadline_.load() && !process_.inherited(); }
  bool ended() const { return deadline_.load() == Time::min(); }

  void SetDeadline(Time deadline) { deadline_.store(deadline); }
  void End() { deadline_.store(Time::min()); }

 private:
  const ProcessBound process_;
  std::atomic<Time> deadline_ = Time();
};

}  // namespace metastore::internal
