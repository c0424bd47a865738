// What a move back does with the records that outsiders have in the old store.
#include "tests/migration/round_trip.h"

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

TEST_P(WayBackTest, WhatOutsidersHaveWrittenBlocksByNameUntilItIsSettled) {
  for (const char* path : {"/changed", "/deleted", "/kept"}) ASSERT_OK(source.Put(path, "old"));
  ASSERT_OK(MoveAway());
  for (const char* path : {"/changed", "/new/a", "/junk"}) ASSERT_OK(source.Put(path, "theirs"));
  ASSERT_OK(source.Put("/empty", ""));
  ASSERT_OK(source.Put("/up", "", {.ephemeral = true}));
  ASSERT_OK(source.Delete("/deleted"));

  const MigrationPlan plan = PlanBack();
  for (const std::string path : {"/changed", "/new/a", "/junk", "/empty"}) {
    EXPECT_THAT(plan.obstacles, Contains(HasSubstr(path + ": an outsider has written")));
  }
  EXPECT_THAT(plan.obstacles, Contains(HasSubstr("/up: it is ephemeral")));
  EXPECT_THAT(plan.notes, Contains(HasSubstr("has deleted \"/deleted\"")));
  EXPECT_THAT(MoveBack(), FailsWith(kRefused, "\"/changed\""));
  EXPECT_EQ(ValueIn(source, "/changed"), "theirs");
  EXPECT_EQ(ValueIn(source, "/kept"), "old");

  ASSERT_OK(target.Put("/changed", "theirs"));
  for (const char* path : {"/junk", "/empty"}) ASSERT_OK(source.Delete(path));
  EXPECT_THAT(MoveBack(Replacing({"/new/a", "/up", "/kept"})),
              FailsWith(kRefused, "\"/kept\": it is excluded, so its outdated value"));
  ASSERT_OK(MoveBack(Replacing({"/new/a", "/up"})));
  EXPECT_EQ(ValueIn(source, "/changed"), "theirs");
  EXPECT_EQ(ValueIn(source, "/new/a"), "theirs");
  EXPECT_EQ(ValueIn(source, "/deleted"), "old");
  EXPECT_EQ(source.OwnerOf("/up"), "outsider");
}

TEST_P(WayBackTest, AWriteBetweenThePlanAndTheClearingIsKept) {
  ASSERT_OK(source.Put("/a", "old"));
  ASSERT_OK(MoveAway());
  Interception hold =
      cluster.Intercept(Match().From(admin).Deletes().At("/a"), Fault::kHoldRequest);
  auto report = back.Start(source.url(), Replacing());
  ASSERT_TRUE(cluster.RunUntil([&] { return hold.count() == 1; }));
  ASSERT_OK(source.Put("/a", "theirs"));
  hold.Release();
  EXPECT_THAT(report.Get(), FailsWith(kRefused, "has just written \"/a\""));
  EXPECT_THAT(MoveBack(), FailsWith(kRefused, "\"/a\": an outsider"));
  EXPECT_EQ(ValueIn(source, "/a"), "theirs");
}

TEST_P(WayBackTest, ARecordThatAnOutsiderAddsDuringTheCopyIsKept) {
  ASSERT_OK(source.Put("/a", "1"));
  ASSERT_OK(MoveAway());
  auto halted = HaltBackBefore(target, "PREPARATION");
  ASSERT_OK(source.Put("/a/theirs", "1"));
  EXPECT_THAT(halted.Finish(), FailsWith(kRefused, "\"/a/theirs\""));
  EXPECT_THAT(PlanBack().obstacles, ElementsAre(HasSubstr("/a/theirs: an outsider")));
  EXPECT_EQ(ValueIn(source, "/a/theirs"), "1");
}

TEST_P(WayBackTest, AfterARehearsalOrAnAbortTheStoreStillForwardsAndIsStillWatched) {
  ASSERT_OK(source.Put("/shared", "ours"));
  ASSERT_OK(source.Put("/shared/kafka/a", "theirs"));
  ASSERT_OK(MoveAway({"/shared/kafka"}));
  ASSERT_OK(MoveBack(Rehearsing()));
  ExpectLeads(source, target);
  auto halted = HaltBackBefore(target, "COMPLETED");
  ASSERT_OK(MigratorOn(cluster.AddProcess("second"), target.url()).Abort().Get());
  EXPECT_THAT(halted.Finish(), FailsWith(kRefused, "aborted"));
  ExpectLeads(source, target);
  EXPECT_THAT(migrator.CheckRetirement().Get()->changed, IsEmpty());

  ASSERT_OK(source.Put("/later", ""));
  EXPECT_THAT(migrator.CheckRetirement().Get()->changed, ElementsAre("/later"));
  EXPECT_THAT(MoveBack(), FailsWith(kRefused, "\"/later\": an outsider"));
  ASSERT_OK(source.Delete("/later"));
  MigrationOptions offline = Replacing();
  offline.offline = true;
  ASSERT_OK(MoveBack(offline));
  EXPECT_EQ(ValueIn(source, "/shared"), "ours");
  EXPECT_EQ(ValueIn(source, "/shared/kafka/a"), "theirs");
  EXPECT_EQ(back.Verify(source.url()).Get()->difference_count, 0);
}

TEST_P(WayBackTest, RecordsWhereTheOldStoreHasItsOwnBlockEvenIfTheyComeLate) {
  ASSERT_OK(source.Put("/kafka/a", "theirs"));
  ASSERT_OK(MoveAway({"/kafka", "/unused"}));
  ASSERT_OK(target.Put("/unused/a", "ours"));
  auto halted = HaltBackBefore(target, "PREPARATION");
  ASSERT_OK(target.Put("/kafka/b", "ours"));
  EXPECT_THAT(halted.Finish(), FailsWith(kRefused, "\"/kafka\": the source has records there"));
  EXPECT_THAT(PlanBack().blockers, ElementsAre(HasSubstr("\"/kafka\"")));

  ASSERT_OK(MoveBack(Replacing({"/kafka"})));
  EXPECT_THAT(source.Children("/kafka"), ElementsAre("a"));
  EXPECT_EQ(ValueIn(source, "/unused/a"), "ours");
}

TEST_P(WayBackTest, WhatAnOutsiderWritesDuringTheCopySurvivesAnyEndOfTheAttempt) {
  struct Change {
    std::string path;
    std::string value;
    bool ephemeral = false;
  };
  const std::vector<Change> changes = {
      {"/copied", "theirs"}, {"/new", "theirs"}, {"/empty", ""}, {"/up", "", true}};
  for (const Change& change : changes) {
    for (const std::string end : {"goes on", "abort", "start"}) {
      SCOPED_TRACE(change.path + ", " + end);
      RoundTrip trip(GetParam());
      for (const char* path : {"/copied", "/busy/a"}) ASSERT_OK(trip.source.Put(path, "1"));
      ASSERT_OK(trip.MoveAway());
      auto halted = trip.HaltBackBefore(trip.target, "PREPARATION");
      ASSERT_OK(trip.source.Put(change.path, change.value, {.ephemeral = change.ephemeral}));
      const Migrator second = trip.MigratorOn(trip.cluster.AddProcess("second"), trip.target.url());
      if (end == "goes on") {
        EXPECT_THAT(halted.Finish(), FailsWith(kRefused, change.path));
      } else {
        trip.cluster.Kill(trip.admin);
        trip.cluster.Advance(11s);
      }
      // Its copy now differs from the original too, but is no outsider's.
      ASSERT_OK(trip.target.Put("/busy/a", "2"));
      if (end == "abort") {
        ASSERT_OK(second.Abort().Get());
      }
      EXPECT_THAT(second.Plan(trip.source.url(), Replacing()).Get()->obstacles,
                  ElementsAre(HasSubstr(change.path)));
      EXPECT_FALSE(second.Start(trip.source.url(), Replacing()).Get().ok());
      EXPECT_EQ(trip.ValueIn(trip.source, change.path), change.value);
      if (HasFailure()) continue;
      ASSERT_OK(trip.source.Delete(change.path));
      ASSERT_OK(second.Start(trip.source.url(), Replacing()).Get());
      EXPECT_EQ(trip.ValueIn(trip.source, "/busy/a"), "2");
      EXPECT_THAT(trip.source.Children("/.metastore/way-back"), IsEmpty());
    }
  }
}

TEST_P(WayBackTest, AnOutsidersLockIsKeptWhereAClientHasHadOne) {
  ASSERT_OK(MoveAway());
  Store& store = AddReadyClient("app").store();
  ASSERT_OK(store.Put("/lock", "app", {.ephemeral = true}).Get());
  auto halted = HaltBackBefore(target, "PREPARATION");
  ASSERT_OK(store.Delete("/lock").Get());
  ASSERT_OK(source.Put("/lock", "theirs", {.ephemeral = true}));
  EXPECT_THAT(halted.Finish(), FailsWith(kRefused, "\"/lock\""));
  EXPECT_EQ(source.OwnerOf("/lock"), "outsider");
}

TEST_P(WayBackTest, AClientsOutdatedEarlyCopyIsNotTakenForAnOutsiders) {
  ASSERT_OK(MoveAway());
  Store& store = AddReadyClient("app").store();
  for (int i = 0; i < 70; ++i) {
    ASSERT_OK(store.Put("/up/" + std::to_string(i), "", {.ephemeral = true}).Get());
  }
  auto halted = HaltBackBefore(target, "PREPARATION");
  ASSERT_EQ(source.OwnerOf("/up/0"), "app");
  ASSERT_OK(store.Delete("/up/0").Get());
  ASSERT_OK(halted.Finish());
  EXPECT_EQ(source.Read("/up/0"), std::nullopt);
}

TEST_P(WayBackTest, ACopyThatAnOutsiderEmptiesIsNamed) {
  ASSERT_OK(source.Put("/a", "1"));
  ASSERT_OK(MoveAway());
  auto halted = HaltBackBefore(target, "PREPARATION");
  ASSERT_OK(source.Put("/a", ""));
  EXPECT_THAT(halted.Finish(), FailsWith(kRefused, "\"/a\""));
}

TEST_P(WayBackTest, AnEmptyRecordThatComesDuringTheClearingIsKept) {
  ASSERT_OK(source.Put("/a", "old"));
  ASSERT_OK(MoveAway());
  Interception hold =
      cluster.Intercept(Match().From(admin).Deletes().At("/a"), Fault::kHoldRequest);
  auto report = back.Start(source.url(), Replacing());
  ASSERT_TRUE(cluster.RunUntil([&] { return hold.count() == 1; }));
  ASSERT_OK(source.Put("/empty", ""));
  hold.Release();
  EXPECT_THAT(report.Get(), FailsWith(kRefused, "\"/empty\""));
  EXPECT_THAT(MoveBack(), FailsWith(kRefused, "\"/empty\""));
  EXPECT_EQ(ValueIn(source, "/empty"), "");
}

TEST_P(WayBackTest, AWriteJustBeforeTheMoveOutIsFoundWithoutTheNextStore) {
  Server& third = cluster.AddServer("third", Scope::kSession);
  for (const char* path : {"/a", "/b"}) ASSERT_OK(source.Put(path, "1"));
  auto halted = StartAndHaltBefore(Phases::kCompleted);
  ASSERT_OK(source.Put("/a", "late"));
  cluster.Advance(10ms);
  ASSERT_OK(halted.Finish());
  ASSERT_OK(target.Put("/b", "2"));
  ASSERT_OK(Move(target, third));
  target.Stop();
  const Migrator last = MigratorOn(admin, third.url());
  EXPECT_THAT(last.Plan(source.url(), Replacing()).Get()->obstacles,
              ElementsAre(HasSubstr("/a: an outsider")));
}

TEST_P(WayBackTest, WithNoAccountOfTheMoveOutOnlyRecordsThatAreEqualAreDeleted) {
  Server& third = cluster.AddServer("third", Scope::kSession);
  for (const char* path : {"/a", "/b"}) ASSERT_OK(source.Put(path, "1"));
  ASSERT_OK(MoveAway());
  for (const std::string& page : source.Children("/.metastore/way-back")) {
    ASSERT_OK(source.Delete("/.metastore/way-back/" + page));
  }
  ASSERT_OK(target.Put("/b", "2"));
  ASSERT_OK(Move(target, third));
  target.Stop();
  EXPECT_THAT(Move(third, source, Replacing()), FailsWith(kRefused, "\"/b\": it differs"));
  ASSERT_OK(source.Delete("/b"));
  ASSERT_OK(Move(third, source, Replacing()));
  EXPECT_EQ(ValueIn(source, "/b"), "2");
}

TEST_P(WayBackTest, TheSecondStoreIsNotSaidToHoldWhatStayedInTheFirst) {
  ASSERT_OK(source.Put("/kafka/a", "theirs"));
  ASSERT_OK(MoveAway({"/kafka"}));
  EXPECT_THAT(migrator.CheckRetirement().Get()->excluded, ElementsAre("/kafka"));
  ASSERT_OK(MoveBack());
  EXPECT_THAT(back.CheckRetirement().Get()->excluded, IsEmpty());
}

}  // namespace
}  // namespace metastore::testing
