// Moves back into a store that the data has come from. `source` is the first store throughout, and
// `target` the second.
#include <metastore/resource_lock.h>

#include "tests/migration/fixture.h"

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Phases = MigrationPhase;

constexpr Error kRefused = Error::kMigrationFailed;

MigrationOptions Replacing(std::vector<std::string> exclude = {}) {
  MigrationOptions options;
  options.replace = true;
  options.exclude = std::move(exclude);
  return options;
}

struct RoundTrip : Scene {
  explicit RoundTrip(ScopePair scopes) : Scene(scopes), back(MigratorOn(admin, target.url())) {}

  absl::Status Move(const Server& from, const Server& to, const MigrationOptions& options = {}) {
    const Migrator mover = MigratorOn(admin, from.url());
    absl::Status status = mover.Start(to.url(), options).Get().status();
    cluster.Advance(100ms);
    return status;
  }
  absl::Status MoveAway(std::vector<std::string> exclude = {}) {
    MigrationOptions options;
    options.exclude = std::move(exclude);
    return Move(source, target, options);
  }
  absl::Status MoveBack(const MigrationOptions& options = Replacing()) {
    return Move(target, source, options);
  }
  MigrationPlan PlanBack(const MigrationOptions& options = Replacing()) {
    return *back.Plan(source.url(), options).Get();
  }

  static internal::Flag FlagOf(const Server& server) {
    return *internal::Flag::Parse(server.Read(internal::kFlagPath)->value);
  }

  // Runs a move back until its coordinator is about to write a flag in `server` that has `text`.
  Halted HaltBackBefore(const Server& server, std::string text) {
    const auto has_text = [text = std::move(text)](const Operation& operation) {
      return operation.write->value.find(text) != std::string::npos;
    };
    Interception hold = cluster.Intercept(
        Match().From(admin).To(server).Puts().At(internal::kFlagPath).Where(has_text),
        Fault::kHoldRequest);
    Halted halted{back.Start(source.url(), Replacing()), hold};
    EXPECT_TRUE(cluster.RunUntil([&] { return hold.count() == 1 || halted.report.ready(); }));
    EXPECT_EQ(hold.count(), 1);
    return halted;
  }

  // A reader and a writer that start on the URL of `entry` must both be served by `home`.
  void ExpectLeads(const Server& entry, Server& home) {
    const std::string name = "newcomer" + std::to_string(++newcomers);
    const std::string path = "/" + name;
    ASSERT_OK(home.Put(path, "live"));
    Options options;
    options.read_only = true;
    Store& reader = cluster.AddClient(name + "-reader", entry.url(), options).store();
    const auto read = reader.Get(path).Get();
    ASSERT_OK(read);
    EXPECT_TRUE(read->has_value()) << "by " << entry.name();
    Store& writer = cluster.AddClient(name, entry.url()).store();
    ASSERT_OK(writer.Put(path, "written").Get());
    EXPECT_EQ(ValueIn(home, path), "written") << "by " << entry.name();
    ASSERT_OK(reader.Close().Get());
    ASSERT_OK(writer.Close().Get());
  }

  Migrator back;
  int newcomers = 0;
};

class WayBackTest : public ::testing::TestWithParam<ScopePair>, public RoundTrip {
 protected:
  WayBackTest() : RoundTrip(GetParam()) {}
};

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
  EXPECT_THAT(MoveBack(), FailsWith(kRefused, "has not come from"));
  EXPECT_EQ(ValueIn(source, "/a"), "1");
}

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
  MigrationOptions rehearsal = Replacing();
  rehearsal.rehearse = true;
  ASSERT_OK(MoveBack(rehearsal));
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

// The history.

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
  MigrationOptions rehearsal = Replacing();
  rehearsal.rehearse = true;
  ASSERT_OK(MoveBack(rehearsal));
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
  MigrationOptions rehearsal = Replacing();
  rehearsal.rehearse = true;
  for (int i = 0; i < 25; ++i) ASSERT_OK(MoveBack(rehearsal));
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

INSTANTIATE_TEST_SUITE_P(, WayBackTest,
                         ::testing::Combine(::testing::Values(Scope::kSession, Scope::kIdentity),
                                            ::testing::Values(Scope::kSession, Scope::kIdentity)));

}  // namespace
}  // namespace metastore::testing
