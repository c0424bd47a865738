// A client's part in a migration, as a function of what it has read. DualStore carries it out.
#pragma once

#include "migration/control.h"

namespace metastore::internal {

struct ClientState {
  // Its session has a member record, so coordinators wait for it. A read-only store has none, and
  // nor has one that joined a full store.
  bool member = false;
  // It has an entry among Pulsar's participants.
  bool joined_pulsar = false;
  // It has a Participant for the attempt of the flag.
  bool takes_part = false;
  // That Participant has failed, or the client uses a capability that the target lacks.
  bool cannot_prepare = false;
  // The store's marker. For a client that has seen a commit, it is the one that the commit implies.
  Marker::State marker = Marker::State::kActive;
  // When the pause of the flag has lasted too long.
  Time pause_ends = Time::max();
};

enum class Action {
  kServe,
  kServeAndProbeTarget,  // a coordinator is planning or copying
  kPauseAndAcknowledge,
  kPause,        // for a client that no coordinator waits for
  kFailAttempt,  // set the flag to FAILED, which ends the pause for all
  kEndSession,   // Pulsar's move cannot be failed, so it goes on without this client's records
  kMoveToTarget,
  kAwaitCommit,  // this store is the target of a migration
  kPauseForRaise,
  kJoinPulsar,
};

Action NextAction(const Control& seen, const ClientState& self, Time now);

}  // namespace metastore::internal
