// What a client must know of a raise of fencing tokens. tokens.cc has the argument.
#pragma once

#include <memory>
#include <optional>

#include "migration/control.h"

namespace metastore::internal {

// How long a client stays paused for one proposal before it takes the raiser for dead.
inline constexpr Duration kLongestRaisePause = std::chrono::seconds(6);

// If the store's marker proposes a raise, the marker that it had before.
std::optional<Marker> MarkerBeforeRaise(const Control& control);

// Puts `before` back in place of `proposal`, unless someone has settled that already.
Future<void> WithdrawRaise(std::shared_ptr<Session> session, Record proposal, Marker before);

}  // namespace metastore::internal
