// A client's part in a migration, as a table.
#include "migration/client/next_action.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "core/json.h"

namespace metastore::internal {
namespace {

using enum Action;
using enum MigrationPhase;

// How a row differs from a member that finds our own, live coordinator's flag.
enum Fact {
  kNoAttempt,  // no flag at all, or one of Pulsar's coordinator
  kCoordinatorDied,
  kNoMember,
  kPulsarStore,
  kJoinedPulsar,
  kTakesPart,
  kCannotPrepare,
  kPauseOverdue,
  kMarkerProposed,
  kRaiseProposed,
};

struct Row {
  MigrationPhase phase;
  std::vector<Fact> facts;
  Action action;
};

Action Decide(const Row& row) {
  const auto has = [&](Fact fact) { return std::ranges::count(row.facts, fact) != 0; };
  const Time now = Time() + std::chrono::hours(1);
  Control seen;
  seen.flag.phase = row.phase;
  seen.flag.attempt = has(kNoAttempt) ? "" : "attempt";
  if (!has(kCoordinatorDied)) seen.claim = Record();
  seen.pulsar = has(kPulsarStore);
  if (has(kMarkerProposed) || has(kRaiseProposed)) seen.marker.state = Marker::State::kProposed;
  if (has(kRaiseProposed)) {
    seen.marker.source = "a raise of fencing tokens";
    seen.marker_record = Record{Json::Object().Set("before", Marker().Serialize()).Dump(), Stat()};
  }
  ClientState self;
  self.member = !has(kNoMember);
  self.joined_pulsar = has(kJoinedPulsar);
  self.takes_part = has(kTakesPart);
  self.cannot_prepare = has(kCannotPrepare);
  self.marker = seen.marker.state;
  self.pause_ends = has(kPauseOverdue) ? now : now + Duration(1);
  return NextAction(seen, self, now);
}

TEST(NextActionTest, FollowsTheTable) {
  const std::vector<Row> table = {
      {kNotStarted, {kNoAttempt}, kServe},
      {kNotStarted, {}, kServeAndProbeTarget},
      {kNotStarted, {kCoordinatorDied}, kServe},
      {kNotStarted, {kTakesPart, kCannotPrepare}, kServeAndProbeTarget},
      {kFailed, {}, kServe},

      {kPreparation, {}, kPauseAndAcknowledge},
      {kCopying, {kTakesPart}, kPauseAndAcknowledge},
      {kPreparation, {kCoordinatorDied}, kFailAttempt},
      {kPreparation, {kTakesPart, kCannotPrepare}, kFailAttempt},
      {kCopying, {kPauseOverdue}, kFailAttempt},

      {kCompleted, {}, kMoveToTarget},
      {kCompleted, {kCoordinatorDied, kPauseOverdue, kCannotPrepare}, kMoveToTarget},
      {kCompleted, {kNoMember}, kMoveToTarget},
      {kCompleted, {kRaiseProposed}, kMoveToTarget},

      {kNotStarted, {kNoMember}, kServe},
      {kCopying, {kNoMember, kCoordinatorDied}, kPause},
      {kNotStarted, {kNoMember, kNoAttempt, kMarkerProposed}, kServe},

      {kNotStarted, {kNoAttempt, kMarkerProposed}, kAwaitCommit},
      {kNotStarted, {kNoAttempt, kRaiseProposed}, kPauseForRaise},

      {kNotStarted, {kNoAttempt, kPulsarStore}, kJoinPulsar},
      {kNotStarted, {kNoAttempt, kPulsarStore, kJoinedPulsar}, kServe},
      {kPreparation, {kNoAttempt, kPulsarStore}, kJoinPulsar},
      {kPreparation, {kNoAttempt, kPulsarStore, kTakesPart}, kPauseAndAcknowledge},
      {kCopying, {kNoAttempt, kPulsarStore, kTakesPart, kCoordinatorDied}, kPauseAndAcknowledge},
      {kCopying, {kNoAttempt, kPulsarStore, kTakesPart, kCannotPrepare}, kEndSession},
      {kFailed, {kNoAttempt, kPulsarStore, kTakesPart}, kJoinPulsar},
  };
  for (std::size_t i = 0; i < table.size(); ++i) {
    EXPECT_EQ(Decide(table[i]), table[i].action) << "row " << i;
  }
}

}  // namespace
}  // namespace metastore::internal
