// The history of moves, which the flag carries from store to store.
#include "tests/migration/round_trip.h"

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

std::vector<Phases> PhasesIn(const MigrationStatus& status) {
  std::vector<Phases> phases;
  phases.reserve(status.history.size());
  for (const MigrationRun& run : status.history) phases.push_back(run.phase);
  return phases;
}

TEST_P(WayBackTest, TheHistoryFollowsTheDataAndHasEveryRun) {
  Options options;
  options.name = "night\n\x1b[2J\"shift\xff";
  Client& odd = cluster.AddProcess("odd");
  ASSERT_OK(migrator.Plan(target.url()).Get());
  ASSERT_OK(Migrator::Open(source.url(), odd.options(options))->Start(target.url()).Get());
  ASSERT_OK(MoveBack(Rehearsing()));
  auto aborted = HaltBackBefore(target, "COMPLETED");
  const Migrator second = MigratorOn(cluster.AddProcess("second"), target.url());
  EXPECT_EQ(second.Status().Get()->history.back().phase, Phases::kCopying);
  ASSERT_OK(second.Abort().Get());
  EXPECT_FALSE(aborted.Finish().ok());
  auto killed = HaltBackBefore(target, "COMPLETED");
  cluster.Kill(admin);
  cluster.Advance(11s);
  ASSERT_OK(second.Start(source.url(), Replacing()).Get());

  const MigrationStatus status = *MigratorOn(odd).Status().Get();
  ASSERT_THAT(PhasesIn(status), ElementsAre(Phases::kCompleted, Phases::kNotStarted,
                                            Phases::kFailed, Phases::kFailed, Phases::kCompleted));
  EXPECT_EQ(status.history[0].source, source.url());
  EXPECT_EQ(status.history[0].target, target.url());
  EXPECT_THAT(status.history[0].by,
              AllOf(HasSubstr(internal::UserName()), HasSubstr(R"(night\x0a\x1b[2J"shift)")));
  for (std::size_t i = 0; i < status.history.size(); ++i) {
    const MigrationRun& run = status.history[i];
    EXPECT_EQ(run.ended.has_value(), i != 3);
    EXPECT_GE(run.ended.value_or(run.started), run.started);
    EXPECT_LE(run.started.time_since_epoch(), cluster.Now().time_since_epoch());
  }
}

TEST_P(WayBackTest, RehearsalsDoNotCrowdTheMovesOutOfTheHistory) {
  ASSERT_OK(MoveAway());
  for (int i = 0; i < 25; ++i) ASSERT_OK(MoveBack(Rehearsing()));
  const MigrationStatus status = *back.Status().Get();
  EXPECT_EQ(status.history.size(), internal::History::kMostRuns);
  EXPECT_EQ(status.history.front().phase, Phases::kCompleted);
}

TEST_P(WayBackTest, ADamagedHistoryStopsNoOne) {
  ASSERT_OK(source.Put(internal::kFlagPath,
                       R"({"phase":"NOT_STARTED","history":[7,{"by":[]},{"startedMs":1e99}],)"
                       R"("moves":{"a":1},"reachedEpoch":900})"));
  ExpectLeads(source, source);
  EXPECT_THAT(migrator.Status().Get()->history, IsEmpty());
  ASSERT_OK(MoveAway());
  ASSERT_OK(MoveBack());
  EXPECT_EQ(migrator.Status().Get()->history.size(), 2);
}

}  // namespace
}  // namespace metastore::testing
