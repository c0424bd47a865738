#include "migration/client/next_action.h"

#include "migration/raise.h"

namespace metastore::internal {

Action NextAction(const Control& seen, const ClientState& self, Time now) {
  const Flag& flag = seen.flag;
  if (flag.phase == MigrationPhase::kCompleted) return Action::kMoveToTarget;
  if (!self.member) return flag.pauses() ? Action::kPause : Action::kServe;
  if (MarkerBeforeRaise(seen)) return Action::kPauseForRaise;
  if (self.marker == Marker::State::kProposed) return Action::kAwaitCommit;
  // On a store that Pulsar uses, a client keeps an entry among Pulsar's participants. It deletes
  // that entry to acknowledge, so it makes no new one during a pause that it takes part in.
  if (seen.pulsar && !self.joined_pulsar && !(flag.pauses() && self.takes_part)) {
    return Action::kJoinPulsar;
  }
  if (!flag.pauses()) {
    return flag.probes() && !seen.orphaned() ? Action::kServeAndProbeTarget : Action::kServe;
  }
  if (self.cannot_prepare || seen.orphaned() || now >= self.pause_ends) {
    return flag.ours() ? Action::kFailAttempt : Action::kEndSession;
  }
  return Action::kPauseAndAcknowledge;
}

}  // namespace metastore::internal
