// Moves back into a store that the data has come from.
#include <metastore/resource_lock.h>

#include "tests/migration/round_trip.h"

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

TEST_P(WayBackTest, AServiceGoesThereAndBackSeveralTimesWithItsLocks) {
  Client& app = AddReadyClient("app");
  Store& store = app.store();
  auto lock = LockManager(store).Acquire("/lock", "app").Get();
  const auto token = lock->ValidToken();
  Writer writer(cluster, AddReadyClient("writer"));
  Token last_token = 0;
  std::string last_item;
  for (int move = 0; move < 4; ++move) {
    Server& from = move % 2 == 0 ? source : target;
    Server& to = move % 2 == 0 ? target : source;
    const std::string doomed = "/doomed" + std::to_string(move);
    ASSERT_OK(store.Put(doomed, "x").Get());
    MigrationOptions options;
    options.replace = move != 0;
    options.drop_capabilities = {Capability::kOrderedSequences};
    ASSERT_OK(Move(from, to, options));

    EXPECT_EQ(to.Read("/doomed" + std::to_string(move - 1)), std::nullopt);
    ASSERT_OK(store.Delete(doomed).Get());
    EXPECT_EQ(lock->ValidToken(), token);
    EXPECT_EQ(to.OwnerOf("/lock"), "app");
    auto other = LockManager(store).Acquire("/other" + std::to_string(move), "app").Get();
    EXPECT_GT(*other->ValidToken(), std::exchange(last_token, *other->ValidToken()));
    const std::string item = store.Put("/items/i", "", {.sequential = true}).Get()->path;
    EXPECT_GT(item, last_item);
    last_item = item;
    ASSERT_OK(store.Delete(item).Get());
    ASSERT_TRUE(writer.MakesProgress());
    EXPECT_THAT(writer.MissingIn(to), IsEmpty());
    ExpectLeads(source, to);
    ExpectLeads(target, to);
  }
  EXPECT_EQ(writer.failures(), 0);
  // They were opened by the first URL, which is the live store's again.
  EXPECT_THAT(back.CheckRetirement().Get()->clients, IsEmpty());
  EXPECT_THAT(store.Info().Get()->forwarded_from, IsEmpty());
}

TEST_P(WayBackTest, AVersionFromTheFirstStayNeverMatches) {
  Store& store = AddReadyClient("app").store();
  const Version first = store.Put("/a", "1").Get()->stat.version;
  ASSERT_OK(MoveAway());
  const Version second = store.Put("/a", "2").Get()->stat.version;
  ASSERT_OK(MoveBack());
  EXPECT_THAT(store.Put("/a", "3", {.if_version = first}).Get(), FailsWith(Error::kBadVersion, ""));
  ASSERT_OK(store.Put("/a", "3", {.if_version = second}).Get());
}

TEST_P(WayBackTest, EveryUrlLeadsToOneStoreWheneverTheCoordinatorIsKilled) {
  int committed = 0;
  int failed = 0;
  for (int steps = 1;; ++steps) {
    SCOPED_TRACE("killed after operation " + std::to_string(steps));
    RoundTrip trip(GetParam());
    Client& a = trip.AddReadyClient("a");
    Client& b = trip.AddReadyClient("b");
    for (const char* path : {"/kafka/topic", "/changed", "/deleted"}) {
      ASSERT_OK(trip.source.Put(path, "old"));
    }
    const std::int64_t kafka = trip.source.Read("/kafka/topic")->stat.revision;
    auto lock = LockManager(a.store()).Acquire("/lock", "a").Get();
    const auto token = lock->ValidToken();
    ASSERT_OK(trip.MoveAway({"/kafka"}));
    ASSERT_OK(a.store().Put("/changed", "new").Get());
    ASSERT_OK(a.store().Delete("/deleted").Get());
    Writer writer(trip.cluster, b);
    // A batch counts once.
    Time last;
    const auto next_step = [&](const Operation& operation) {
      return operation.kind != Operation::Kind::kHeartbeat &&
             std::exchange(last, trip.cluster.Now()) != trip.cluster.Now();
    };
    const Interception operations = trip.cluster.Intercept(
        Match().From(trip.admin).Where(next_step), Fault::kNone, {.times = steps});
    auto report = trip.back.Start(trip.source.url(), Replacing());
    ASSERT_TRUE(
        trip.cluster.RunUntil([&] { return operations.count() == steps || report.ready(); }));
    if (report.ready()) break;
    trip.cluster.Kill(trip.admin);
    trip.cluster.Advance(11s);

    const bool moved = FlagOf(trip.target).phase == Phases::kCompleted;
    ++(moved ? committed : failed);
    Server& home = moved ? trip.source : trip.target;
    trip.ExpectLeads(trip.source, home);
    trip.ExpectLeads(trip.target, home);
    ASSERT_TRUE(writer.MakesProgress());
    ASSERT_THAT(writer.MissingIn(home), IsEmpty());
    ASSERT_EQ(lock->ValidToken(), token);

    const Migrator successor =
        trip.MigratorOn(trip.cluster.AddProcess("successor"), trip.target.url());
    // Both ways of clearing up after a dead coordinator.
    if (steps % 2 == 0) (void)successor.Abort().Get();
    const auto retried = successor.Start(trip.source.url(), Replacing()).Get();
    ASSERT_EQ(FlagOf(trip.target).phase, Phases::kCompleted) << retried.status();
    ASSERT_TRUE(writer.MakesProgress());
    ASSERT_THAT(writer.MissingIn(trip.source), IsEmpty());
    ASSERT_EQ(writer.failures(), 0);
    ASSERT_EQ(trip.source.OwnerOf("/lock"), "a");
    ASSERT_EQ(lock->ValidToken(), token);
    ASSERT_EQ(ValueIn(trip.source, "/changed"), "new");
    ASSERT_EQ(trip.source.Read("/deleted"), std::nullopt);
    ASSERT_EQ(trip.source.Read("/kafka/topic")->stat.revision, kafka);
    ASSERT_EQ(FlagOf(trip.source).history.runs.back().phase, Phases::kCompleted);
    ASSERT_FALSE(HasFailure());
  }
  EXPECT_GT(committed, 0);
  EXPECT_GT(failed, 20);
}

TEST_P(WayBackTest, AnyoneFinishesACommitAfterWhichBothStoresForward) {
  for (const std::string finisher : {"by the first URL", "by the second URL", "an operator"}) {
    SCOPED_TRACE(finisher);
    RoundTrip trip(GetParam());
    ASSERT_OK(trip.MoveAway());
    auto halted = trip.HaltBackBefore(trip.source, "NOT_STARTED");
    trip.cluster.Kill(trip.admin);
    trip.cluster.Advance(11s);
    ASSERT_EQ(FlagOf(trip.source).phase, Phases::kCompleted);
    ASSERT_EQ(FlagOf(trip.target).phase, Phases::kCompleted);
    Client& successor = trip.cluster.AddProcess("successor");
    const Migrator second = trip.MigratorOn(successor, trip.target.url());
    EXPECT_THAT(second.CheckRetirement().Get(), FailsWith(kRefused, "still forwards to it"));
    EXPECT_THAT(trip.MigratorOn(successor).Status().Get()->reason, HasSubstr("has not ended"));

    if (finisher == "an operator") {
      ASSERT_OK(second.Start(trip.source.url(), Replacing()).Get());
    } else {
      trip.ExpectLeads(finisher == "by the first URL" ? trip.source : trip.target, trip.source);
    }
    EXPECT_EQ(FlagOf(trip.source).phase, Phases::kNotStarted);
    EXPECT_EQ(FlagOf(trip.source).history.runs.size(), 2);
    ASSERT_OK(second.CheckRetirement().Get());
  }
}

TEST_P(WayBackTest, AStoreThatNoLongerForwardsIsFinishedWithoutItsSource) {
  ASSERT_OK(MoveAway());
  const auto activates = [](const Operation& operation) {
    return operation.write->value.find("\"active\"") != std::string::npos;
  };
  const Interception hold = cluster.Intercept(
      Match().From(admin).Puts().At(internal::kMarkerPath).Where(activates), Fault::kHoldRequest);
  back.Start(source.url(), Replacing()).Detach();
  ASSERT_TRUE(cluster.RunUntil([&] { return hold.count() == 1; }));
  cluster.Kill(admin);
  target.Stop();
  ExpectLeads(source, source);
}

TEST_P(WayBackTest, AClientThatTheMoveBackOvertakesArrives) {
  ASSERT_OK(MoveAway());
  Client& slow = cluster.AddClient("slow", source.url());
  Interception hold = cluster.Intercept(Match().From(slow).To(target).Of(Operation::Kind::kConnect),
                                        Fault::kHoldRequest);
  ASSERT_TRUE(cluster.RunUntil([&] { return hold.count() == 1; }));
  ASSERT_OK(MoveBack());
  hold.Release();
  ASSERT_OK(slow.store().Put("/a", "1").Get());
  EXPECT_EQ(ValueIn(source, "/a"), "1");
}

TEST_P(WayBackTest, AClientThatWasFrozenThroughBothMovesSharesNoLock) {
  Client& frozen = AddReadyClient("frozen");
  auto lock = LockManager(frozen.store()).Acquire("/lock", "frozen").Get();
  const Token token = *lock->ValidToken();
  Interception late = cluster.Intercept(Match().From(frozen).Puts().At("/a"), Fault::kHoldRequest);
  auto put = frozen.store().Put("/a", "late");
  ASSERT_TRUE(cluster.RunUntil([&] { return late.count() == 1; }));
  cluster.Pause(frozen);
  cluster.Advance(40s);
  ASSERT_OK(MoveAway());
  Store& heir = AddReadyClient("heir").store();
  auto taken = LockManager(heir).Acquire("/lock", "heir").Get();
  ASSERT_OK(heir.Put("/a", "heir").Get());
  ASSERT_OK(MoveBack());

  late.Release();
  cluster.Resume(frozen);
  EXPECT_EQ(lock->ValidToken(), std::nullopt);
  cluster.Advance(10s);
  EXPECT_EQ(lock->ValidToken(), std::nullopt);
  EXPECT_GT(*taken->ValidToken(), token);
  EXPECT_EQ(source.OwnerOf("/lock"), "heir");
  EXPECT_EQ(ValueIn(source, "/a"), "heir");
  ASSERT_OK(frozen.store().Put("/b", "back").Get());
  EXPECT_EQ(ValueIn(source, "/b"), "back");
}

TEST_P(WayBackTest, ASessionThatHasOutlivedTheFirstMoveBlocks) {
  Client& app = AddReadyClient("app");
  auto halted = StartAndHaltBefore(Phases::kCompleted);
  cluster.Partition(app, source);
  ASSERT_OK(halted.Finish());
  EXPECT_THAT(PlanBack().blockers, Contains(AllOf(HasSubstr("app"), HasSubstr("its session"))));
  cluster.Advance(40s);
  cluster.Heal(app);
  ASSERT_OK(MoveBack());
}

TEST_P(WayBackTest, AStalledCoordinatorCannotClearTheStoreThatItsSuccessorHasFilled) {
  ASSERT_OK(source.Put("/a", "1"));
  ASSERT_OK(MoveAway());
  Interception late =
      cluster.Intercept(Match().From(admin).Deletes().At("/a"), Fault::kHoldRequest);
  auto report = back.Start(source.url(), Replacing());
  ASSERT_TRUE(cluster.RunUntil([&] { return late.count() == 1; }));
  cluster.Pause(admin);
  ASSERT_OK(target.Delete(internal::kClaimPath));
  const Migrator successor = MigratorOn(cluster.AddProcess("successor"), target.url());
  ASSERT_OK(successor.Start(source.url(), Replacing()).Get());

  late.Release();
  cluster.Resume(admin);
  EXPECT_FALSE(report.Get().ok());
  EXPECT_EQ(ValueIn(source, "/a"), "1");
  ExpectLeads(target, source);
}

TEST_P(WayBackTest, ACoordinatorThatSleptFromItsCommitThroughTheWayBackKnowsThatItCommitted) {
  ASSERT_OK(source.Put("/a", "1"));
  Interception reply = cluster.Intercept(Entering(Phases::kCompleted), Fault::kHoldReply);
  auto report = migrator.Start(target.url());
  ASSERT_TRUE(cluster.RunUntil([&] { return Phase() == Phases::kCompleted; }));
  cluster.Pause(admin);
  cluster.Advance(40s);
  ExpectLeads(source, target);
  const Migrator second = MigratorOn(cluster.AddProcess("second"), target.url());
  EXPECT_EQ(second.Start(source.url(), Replacing()).Get().status(), absl::OkStatus());
  cluster.Resume(admin);
  cluster.Advance(1s);
  reply.Release();
  EXPECT_EQ(report.Get().status(), absl::OkStatus());
  EXPECT_EQ(ValueIn(source, "/a"), "1");
  ExpectLeads(target, source);
}

TEST_P(WayBackTest, ARehearsalDeletesTheOldRecordsOnlyWithConsent) {
  ASSERT_OK(source.Put("/a", "old"));
  ASSERT_OK(MoveAway());
  EXPECT_THAT(PlanBack().notes, Contains(HasSubstr("deletes 1 outdated record")));
  MigrationOptions rehearsal = Replacing();
  rehearsal.rehearse = true;
  EXPECT_THAT(MoveBack(rehearsal), FailsWith(kRefused, "--reuse-target"));
  EXPECT_EQ(ValueIn(source, "/a"), "old");
  ASSERT_OK(MoveBack(Rehearsing()));
  // Nothing is left to lose.
  ASSERT_OK(MoveBack(rehearsal));
}

TEST_P(WayBackTest, AnyStoreOfAChainCanBeReturnedTo) {
  Server& third = cluster.AddServer("third", Scope::kIdentity);
  Server& fourth = cluster.AddServer("fourth", Scope::kSession);
  ASSERT_OK(source.Put("/a", "1"));
  ASSERT_OK(MoveAway());
  ASSERT_OK(Move(target, third));
  Server* home = &third;
  for (Server* next : {&target, &source, &fourth, &third, &source}) {
    ASSERT_OK(Move(*home, *next, next == &fourth ? MigrationOptions() : Replacing()));
    home = next;
    EXPECT_EQ(ValueIn(*home, "/a"), "1");
    for (const Server* entry : {&source, &target, &third}) ExpectLeads(*entry, *home);
  }
}

TEST_P(WayBackTest, AStoreOnTheWayMayHaveBeenShutDown) {
  Server& third = cluster.AddServer("third", Scope::kSession);
  ASSERT_OK(source.Put("/a", "1"));
  ASSERT_OK(MoveAway());
  ASSERT_OK(Move(target, third));
  target.Stop();
  ASSERT_OK(source.Put("/theirs", "1"));
  EXPECT_THAT(Move(third, source, Replacing()), FailsWith(kRefused, "\"/theirs\": an outsider"));
  ASSERT_OK(source.Delete("/theirs"));
  ASSERT_OK(Move(third, source, Replacing()));
  EXPECT_EQ(ValueIn(source, "/a"), "1");
}

TEST_P(WayBackTest, OnlyAnAncestorIsReplaced) {
  Server& other = cluster.AddServer("other", Scope::kSession);
  Server& its_heir = cluster.AddServer("its-heir", Scope::kSession);
  ASSERT_OK(source.Put("/a", "1"));
  ASSERT_OK(MoveAway());
  ASSERT_OK(other.Put("/theirs", "1"));
  EXPECT_THAT(Move(target, other, Replacing()), FailsWith(kRefused, "does not forward"));
  ASSERT_OK(Move(other, its_heir));
  EXPECT_THAT(Move(target, other, Replacing()), FailsWith(kRefused, "has not come from"));
  EXPECT_EQ(ValueIn(other, "/theirs"), "1");

  EXPECT_THAT(MoveBack(MigrationOptions()), FailsWith(kRefused, "pass --replace"));
  EXPECT_THAT(Move(source, source, Replacing()), FailsWith(kRefused, "store in service"));
  EXPECT_THAT(Move(source, target, Replacing()), FailsWith(kRefused, "store in service"));

  // Another store now answers at the URL to which the first one forwards.
  target.Restore();
  EXPECT_THAT(MoveBack(), FailsWith(kRefused, "has been wiped or replaced"));
  EXPECT_EQ(ValueIn(source, "/a"), "1");
}

TEST_P(WayBackTest, AWipedStoreReplacesNothingEvenAfterAClientWasForwardedToIt) {
  Server& third = cluster.AddServer("third", Scope::kSession);
  ASSERT_OK(source.Put("/a", "the last copy"));
  ASSERT_OK(MoveAway());
  target.Restore();
  AddReadyClient("app");
  ASSERT_TRUE(target.Read(internal::kMarkerPath));
  EXPECT_THAT(MoveBack(), FailsWith(kRefused, "has been wiped or replaced"));
  ASSERT_EQ(ValueIn(source, "/a"), "the last copy");

  // A rehearsal writes the marker's attempt into the history.
  MigrationOptions rehearsal;
  rehearsal.rehearse = true;
  ASSERT_OK(Move(target, third, rehearsal));
  EXPECT_THAT(MoveBack(), FailsWith(kRefused, "has been wiped or replaced"));
  EXPECT_EQ(ValueIn(source, "/a"), "the last copy");
}

TEST_P(WayBackTest, AWipedStorePassesNoAncestorsOn) {
  Server& third = cluster.AddServer("third", Scope::kSession);
  ASSERT_OK(source.Put("/a", "the last copy"));
  ASSERT_OK(MoveAway());
  target.Restore();
  AddReadyClient("app");
  ASSERT_OK(Move(target, third));
  EXPECT_THAT(Move(third, source, Replacing()), FailsWith(kRefused, "wiped"));
  EXPECT_EQ(ValueIn(source, "/a"), "the last copy");
}

TEST_P(WayBackTest, AWipedStoreReplacesNoEarlierAncestorEither) {
  Server& third = cluster.AddServer("third", Scope::kSession);
  ASSERT_OK(source.Put("/a", "a copy"));
  ASSERT_OK(MoveAway());
  ASSERT_OK(Move(target, third));
  third.Restore();
  AddReadyClient("app");
  // A plan leaves a flag, and the next client that is forwarded writes the history into it.
  Server& fourth = cluster.AddServer("fourth", Scope::kSession);
  const Migrator planner = MigratorOn(admin, third.url());
  ASSERT_OK(planner.Plan(fourth.url()).Get());
  AddReadyClient("another");
  EXPECT_THAT(Move(third, source, Replacing()), FailsWith(kRefused, "has been wiped or replaced"));
  EXPECT_EQ(ValueIn(source, "/a"), "a copy");
}

TEST_P(WayBackTest, AMoveOutThatCannotSaveItsRevisionsSaysSoAndLeavesNoPart) {
  for (int i = 0; i < 2500; ++i) ASSERT_OK(source.Put("/r" + std::to_string(i), "1"));
  const Interception full =
      cluster.Intercept(Match().To(source).Puts().Within("/.metastore/way-back"), Fault::kFail,
                        {.skip = 1, .error = Error::kOverloaded});
  const auto report = migrator.Start(target.url()).Get();
  ASSERT_OK(report);
  ASSERT_EQ(full.count(), 1);
  EXPECT_EQ(report->audit, absl::OkStatus());
  EXPECT_THAT(report->notes, Contains(HasSubstr("a move back")));
  EXPECT_THAT(source.Children("/.metastore/way-back"), IsEmpty());
  ASSERT_OK(MoveBack());
}

INSTANTIATE_TEST_SUITE_P(, WayBackTest,
                         ::testing::Combine(::testing::Values(Scope::kSession, Scope::kIdentity),
                                            ::testing::Values(Scope::kSession, Scope::kIdentity)));

}  // namespace
}  // namespace metastore::testing
