// The inside of a Store, as locks, caches and recipes use it.
#pragma once

#include <metastore/backend.h>
#include <metastore/store.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/async.h"
#include "core/callbacks.h"

namespace metastore::internal {

// A span of time in which the store's ephemeral records stay its own. It begins with a session and
// ends when one is lost. A migration does not end it, since the records move along. Thread-safe.
class Tenure {
 public:
  // Whether no server can have swept the records by `now`. It can be false for a while and true
  // again while a migration is in doubt. After fork(), the records are the parent's alone.
  bool ValidAt(Time now) const { return now < deadline_.load() && !process_.inherited(); }
  bool ended() const { return deadline_.load() == Time::min(); }

  void Extend(Time deadline) { deadline_.store(deadline); }
  void End() { deadline_.store(Time::min()); }

 private:
  const ProcessBound process_;
  std::atomic<Time> deadline_ = Time();
};

// A token is `epoch << kRevisionBits | revision`, where the epoch counts migrations, restores and
// raises.
inline constexpr int kRevisionBits = 53;
inline constexpr std::uint32_t kMaxEpoch = (1U << (63 - kRevisionBits)) - 1;
// The top of each epoch is kept for the tokens of queued locks that a migration has moved.
inline constexpr std::int64_t kTokensBetweenStores = std::int64_t{1} << 44;
inline constexpr std::int64_t kRevisionLimit =
    (std::int64_t{1} << kRevisionBits) - 1 - kTokensBetweenStores;

inline std::uint32_t EpochOf(Token token) { return token >> kRevisionBits; }
inline Token LastTokenOf(std::uint32_t epoch) {
  return Token{epoch} << kRevisionBits | ((Token{1} << kRevisionBits) - 1);
}

// Whether the store still has the history that this client has seen of it.
struct Continuity {
  // How often it turned out to be wiped, restored or replaced. What was learned under a lower count
  // may never have happened in the store as it is now.
  std::uint64_t breaks = 0;
  // What showed the latest break.
  std::string cause;
  // A token of a lower epoch could be below one that was handed out, so none may be granted.
  std::uint32_t least_epoch = 0;
};

}  // namespace metastore::internal
