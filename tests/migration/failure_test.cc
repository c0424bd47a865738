// Migrations that are refused, fail, or lose their coordinator.
#include <metastore/resource_lock.h>

#include "tests/migration/fixture.h"

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Phases = MigrationPhase;

constexpr Error kFailed = Error::kMigrationFailed;

TEST_P(MigrationTest, APlanNamesWhatIsInTheWayAndChangesNothing) {
  AddReadyClient("app");
  ASSERT_OK(source.Put("/a", "1"));
  const auto blockers = [&](const std::string& url) { return migrator.Plan(url).Get()->blockers; };
  const auto plan = migrator.Plan(target.url()).Get();
  ASSERT_OK(plan);
  EXPECT_EQ(plan->records, 1);
  EXPECT_THAT(plan->participants, ElementsAre(HasSubstr("app")));
  EXPECT_THAT(plan->blockers, IsEmpty());

  EXPECT_THAT(blockers(source.url()), ElementsAre(HasSubstr("the source itself")));
  target.Stop();
  EXPECT_THAT(blockers(target.url()), ElementsAre(HasSubstr("cannot reach memory:target")));
  target.Start();
  ASSERT_OK(target.Put("/theirs", "1"));
  EXPECT_THAT(blockers(target.url()), ElementsAre(HasSubstr("already holds 1 record;")));
  EXPECT_THAT(Migrate(), FailsWith(kFailed, "already holds"));
  EXPECT_EQ(ValueIn(target, "/theirs"), "1");
  EXPECT_EQ(Phase(), Phases::kNotStarted);
  EXPECT_THAT(migrator.Plan("nope://x").Get(), FailsWith(Error::kInvalidArgument, "scheme"));
  EXPECT_THAT(migrator.CheckRetirement().Get(), FailsWith(kFailed, "still in service"));
}

TEST_P(MigrationTest, AClientBacksOffFromATargetThatOpensAndThenFailsIt) {
  Client& app = AddReadyClient("app");
  const Match reads = Match().From(app).To(target).Gets();
  cluster.Intercept(reads, Fault::kFail,
                    {.times = InterceptOptions::kAlways, .error = Error::kPermissionDenied});
  const Interception connects =
      cluster.Intercept(Match().From(app).To(target).Of(Operation::Kind::kConnect), Fault::kNone,
                        {.times = InterceptOptions::kAlways});
  migrator.Plan(target.url()).Detach();
  ASSERT_TRUE(cluster.RunUntil([&] { return connects.count() > 0; }));
  cluster.Pause(admin);

  cluster.Advance(2s);

  EXPECT_LT(connects.count(), 15);
  cluster.Resume(admin);
}

TEST_P(MigrationTest, AClientThatCannotReachTheTargetIsFoundBeforeAnyonePauses) {
  Client& app = AddReadyClient("app");
  cluster.Partition(app, target, Outage::kReported);
  const Interception pausing = cluster.Intercept(Entering(Phases::kPreparation), Fault::kNone);
  EXPECT_THAT(Migrate(), FailsWith(kFailed, "cannot use the target"));
  EXPECT_EQ(pausing.count(), 0);
}

TEST_P(MigrationTest, AnEphemeralRecordOfAnOutsiderStopsTheMove) {
  ASSERT_OK(source.Put("/theirs", "", {.ephemeral = true}));
  EXPECT_THAT(Migrate(), FailsWith(kFailed, "\"/theirs\""));
  ASSERT_OK(source.Delete("/theirs"));

  auto halted = StartAndHaltBefore(Phases::kPreparation);
  ASSERT_OK(source.Put("/newer", "", {.ephemeral = true}));
  EXPECT_THAT(halted.Finish(), FailsWith(kFailed, "\"/newer\""));
  EXPECT_EQ(Phase(), Phases::kFailed);
}

TEST_P(MigrationTest, ASilentParticipantFailsTheMoveAndWritersResume) {
  Client& app = AddReadyClient("app");
  Client& silent = AddReadyClient("silent");
  Writer writer(cluster, app);
  const Interception copying = cluster.Intercept(Entering(Phases::kCopying), Fault::kNone);
  auto halted = StartAndHaltBefore(Phases::kPreparation);
  cluster.HoldNotifications(silent);

  EXPECT_THAT(halted.Finish(), FailsWith(kFailed, "silent"));
  EXPECT_EQ(Phase(), Phases::kFailed);
  EXPECT_EQ(copying.count(), 0);
  ASSERT_TRUE(writer.MakesProgress());
  EXPECT_THAT(writer.MissingIn(source), IsEmpty());
  EXPECT_EQ(writer.failures(), 0);
  EXPECT_THAT(target.Paths("/log"), IsEmpty());
}

TEST_P(MigrationTest, ARetryWaitsAgainAndKeepsDeletedRecordsDeleted) {
  Client& app = AddReadyClient("app");
  auto lock = LockManager(app.store()).Acquire("/lock", "app").Get();
  ASSERT_OK(source.Put("/doomed", "1"));
  auto halted = StartAndHaltBefore(Phases::kCompleted);
  cluster.Kill(admin);
  ASSERT_OK(app.store().Delete("/doomed").Get());
  cluster.Advance(20s);

  const Migrator successor = MigratorOn(cluster.AddProcess("successor"));
  ASSERT_OK(successor.Start(target.url()).Get());
  EXPECT_EQ(target.Read("/doomed"), std::nullopt);
  EXPECT_EQ(target.OwnerOf("/lock"), "app");
}

TEST_P(MigrationTest, AnAbortedMoveCanGoToAnotherTarget) {
  Server& other = cluster.AddServer("other", Scope::kSession);
  Client& app = AddReadyClient("app");
  auto lock = LockManager(app.store()).Acquire("/lock", "app").Get();
  auto halted = StartAndHaltBefore(Phases::kCompleted);
  EXPECT_EQ(MigratorOn(cluster.AddProcess("second")).Abort().Get()->phase, Phases::kFailed);
  EXPECT_THAT(halted.Finish(), FailsWith(kFailed, "aborted"));

  ASSERT_OK(migrator.Start(other.url()).Get());
  ASSERT_OK(app.store().Put("/a", "1").Get());
  EXPECT_EQ(ValueIn(other, "/a"), "1");
  EXPECT_EQ(other.OwnerOf("/lock"), "app");
  EXPECT_THAT(target.Children("/"), ::testing::Each(".metastore"));
  EXPECT_THAT(migrator.Abort().Get(), FailsWith(kFailed, "too late"));
}

TEST_P(MigrationTest, ASlowAbortSparesTheTargetOfALaterAttemptThatCanStillCommit) {
  ASSERT_OK(source.Put("/a", "1"));
  Client& second = cluster.AddProcess("second");
  const Migrator aborter = MigratorOn(second);
  Interception slow = cluster.Intercept(Match().From(second).Gets().At(internal::kFlagPath),
                                        Fault::kHoldRequest, {.skip = 1});
  auto aborted = aborter.Abort();
  ASSERT_TRUE(cluster.RunUntil([&] { return slow.count() == 1; }));
  auto halted = StartAndHaltBefore(Phases::kCompleted);
  cluster.Pause(admin);
  ASSERT_OK(source.Delete(internal::kClaimPath));

  slow.Release();
  (void)aborted.Get();
  halted.hold.Release();

  EXPECT_EQ(Phase(), Phases::kCompleted);
  EXPECT_EQ(ValueIn(target, "/a"), "1");
  cluster.Resume(admin);
}

TEST_P(MigrationTest, ASecondMigrationIsRefusedHarmlessly) {
  Server& other = cluster.AddServer("other", Scope::kSession);
  Writer writer(cluster, AddReadyClient("app"));
  auto halted = StartAndHaltBefore(Phases::kCopying);
  const Migrator second = MigratorOn(cluster.AddProcess("second"));
  EXPECT_THAT(second.Start(other.url()).Get(), FailsWith(kFailed, "under way"));
  EXPECT_THAT(second.Start(target.url()).Get(), FailsWith(kFailed, "under way"));
  ASSERT_OK(halted.Finish());
  EXPECT_THAT(second.Start(other.url()).Get(), FailsWith(kFailed, "already moved"));
  EXPECT_THAT(writer.MissingIn(target), IsEmpty());
  EXPECT_THAT(other.Children("/"), IsEmpty());
}

TEST_P(MigrationTest, WritersResumeOnOneStoreWheneverTheCoordinatorIsKilled) {
  int committed = 0;
  for (int steps = 1;; ++steps) {
    SCOPED_TRACE("killed after operation " + std::to_string(steps));
    Scene scene(GetParam());
    Client& a = scene.AddReadyClient("a");
    Client& b = scene.AddReadyClient("b");
    auto lock = LockManager(a.store()).Acquire("/lock", "a").Get();
    const auto token = lock->ValidToken();
    Writer writer(scene.cluster, b);
    // A batch counts once.
    Time last;
    const auto next_step = [&](const Operation& operation) {
      return operation.kind != Operation::Kind::kHeartbeat &&
             std::exchange(last, scene.cluster.Now()) != scene.cluster.Now();
    };
    const Interception operations = scene.cluster.Intercept(
        Match().From(scene.admin).Where(next_step), Fault::kNone, {.times = steps});
    auto report = scene.migrator.Start(scene.target.url());
    ASSERT_TRUE(
        scene.cluster.RunUntil([&] { return operations.count() == steps || report.ready(); }));
    if (report.ready()) break;
    scene.cluster.Kill(scene.admin);
    scene.cluster.Advance(11s);

    const bool moved = scene.Phase() == Phases::kCompleted;
    committed += moved ? 1 : 0;
    Server& home = moved ? scene.target : scene.source;
    ASSERT_TRUE(writer.MakesProgress());
    ASSERT_OK(a.store().Put("/a", "1").Get());
    ASSERT_EQ(ValueIn(home, "/a"), "1");
    ASSERT_THAT(writer.MissingIn(home), IsEmpty());
    ASSERT_EQ(writer.failures(), 0);
    ASSERT_EQ(lock->ValidToken(), token);

    const Migrator successor = scene.MigratorOn(scene.cluster.AddProcess("successor"));
    const auto retried = successor.Start(scene.target.url(), Reusing()).Get();
    ASSERT_EQ(scene.Phase(), Phases::kCompleted) << retried.status();
    ASSERT_TRUE(writer.MakesProgress());
    ASSERT_THAT(writer.MissingIn(scene.target), IsEmpty());
    ASSERT_EQ(scene.target.OwnerOf("/lock"), "a");
    ASSERT_EQ(lock->ValidToken(), token);
  }
  EXPECT_GT(committed, 0);
}

TEST_P(MigrationTest, ALostReplyToTheCommitStillCommits) {
  Writer writer(cluster, AddReadyClient("app"));
  const Interception lost = cluster.Intercept(Entering(Phases::kCompleted), Fault::kLoseReply);
  ASSERT_OK(Migrate());
  EXPECT_EQ(lost.count(), 1);
  ASSERT_TRUE(writer.MakesProgress());
  EXPECT_THAT(writer.MissingIn(target), IsEmpty());
}

TEST_P(MigrationTest, ACommitThatArrivesAfterTheFailureDoesNothing) {
  Writer writer(cluster, AddReadyClient("app"));
  auto halted = StartAndHaltBefore(Phases::kCompleted);
  cluster.Pause(admin);
  ASSERT_TRUE(cluster.RunUntil([&] { return Phase() == Phases::kFailed; }, 11s));
  ASSERT_TRUE(writer.MakesProgress());
  cluster.Resume(admin);
  EXPECT_EQ(ErrorOf(halted.Finish()), kFailed);
  EXPECT_EQ(Phase(), Phases::kFailed);
  EXPECT_THAT(writer.MissingIn(source), IsEmpty());
}

TEST_P(MigrationTest, AClientThatWasCutOffThroughoutCannotWriteToTheSource) {
  Client& sleeper = AddReadyClient("sleeper");
  auto lock = LockManager(sleeper.store()).Acquire("/lock", "sleeper").Get();
  cluster.Partition(sleeper, Outage::kReported);
  cluster.Advance(40s);
  ASSERT_OK(Migrate());
  auto taken = LockManager(AddReadyClient("rival").store()).Acquire("/lock", "rival").Get();
  ASSERT_OK(taken);

  auto put = sleeper.store().Put("/a", "1");
  cluster.Heal(sleeper);
  ASSERT_OK(put.Get());
  EXPECT_EQ(source.Read("/a"), std::nullopt);
  EXPECT_EQ(ValueIn(target, "/a"), "1");
  EXPECT_EQ(ErrorOf(lock->Ended().Get()), Error::kLockLost);
  EXPECT_EQ(source.Read("/lock"), std::nullopt);
}

TEST_P(MigrationTest, AnAcknowledgementOfOneAttemptDoesNotCountForTheNext) {
  Client& app = AddReadyClient("app");
  auto lock = LockManager(app.store()).Acquire("/lock", "app").Get();
  auto halted = StartAndHaltBefore(Phases::kCopying);
  cluster.HoldNotifications(app);
  ASSERT_OK(migrator.Abort().Get());
  EXPECT_EQ(ErrorOf(halted.Finish()), kFailed);

  auto report = migrator.Start(target.url());
  cluster.Advance(1s);
  EXPECT_FALSE(report.ready());
  EXPECT_THAT(migrator.Status().Get()->waiting_for, ElementsAre(HasSubstr("app")));
  cluster.RestoreNotifications(app);
  ASSERT_OK(report.Get());
  EXPECT_EQ(target.OwnerOf("/lock"), "app");
}

TEST_P(MigrationTest, ACoordinatorThatWakesLeavesTheLiveTargetAlone) {
  Client& app = AddReadyClient("app");
  for (const char* path : {"/changed", "/deleted"}) ASSERT_OK(source.Put(path, "old"));
  // Where the target can guard, even a write that was already on its way does nothing.
  const bool guards = std::get<1>(GetParam()) == Scope::kSession;
  Interception copies = cluster.Intercept(Match().From(admin).To(target).Puts().At("/deleted"),
                                          guards ? Fault::kHoldRequest : Fault::kHoldReply);
  auto report = migrator.Start(target.url());
  ASSERT_TRUE(cluster.RunUntil([&] { return copies.count() == 1; }));
  cluster.Pause(admin);
  cluster.Advance(20s);
  ASSERT_OK(MigratorOn(cluster.AddProcess("successor")).Start(target.url(), Reusing()).Get());
  ASSERT_OK(app.store().Put("/changed", "new").Get());
  ASSERT_OK(app.store().Delete("/deleted").Get());

  const auto writes = std::make_shared<int>(0);
  cluster.OnWrite([writes](const AppliedWrite& write) {
    *writes += write.client == "admin" && write.server == "target" ? 1 : 0;
  });
  copies.Release();
  cluster.Resume(admin);
  EXPECT_EQ(ErrorOf(report.Get()), kFailed);
  cluster.Advance(1min);
  EXPECT_EQ(*writes, 0);
  EXPECT_EQ(ValueIn(target, "/changed"), "new");
  EXPECT_EQ(target.Read("/deleted"), std::nullopt);
  EXPECT_EQ(Phase(), Phases::kCompleted);
}

TEST_P(MigrationTest, ClientsOfTheTargetWriteOnceItIsCommittedThoughTheCoordinatorDies) {
  auto halted = StartAndHaltBefore(Phases::kCompleted);
  Client& early = cluster.AddClient("early", target.url());
  EXPECT_THAT(early.store().Put("/a", "1").Get(),
              FailsWith(Error::kReadOnly, "until the migration"));
  cluster.Pause(early);
  cluster.Pause(admin);
  halted.hold.Release();
  ASSERT_TRUE(cluster.RunUntil([&] { return Phase() == Phases::kCompleted; }));
  cluster.Kill(admin);

  ASSERT_OK(cluster.AddClient("new", target.url()).store().Put("/new", "1").Get());
  ASSERT_OK(cluster.AddClient("old").store().Put("/old", "1").Get());
  cluster.Resume(early);
  cluster.Advance(1s);
  ASSERT_OK(early.store().Put("/early", "1").Get());
  EXPECT_THAT(target.Children("/"), ::testing::IsSupersetOf({"early", "new", "old"}));
}

TEST_P(MigrationTest, AHolderThatLosesItsEphemeralCopyFailsTheMoveAndKeepsItsLock) {
  Client& app = AddReadyClient("app");
  auto lock = LockManager(app.store()).Acquire("/lock", "app").Get();
  const auto token = lock->ValidToken();
  auto halted = StartAndHaltBefore(Phases::kCompleted);
  cluster.ExpireSession(app, target);
  cluster.Advance(5s);
  EXPECT_THAT(halted.Finish(), FailsWith(kFailed, "app"));
  EXPECT_EQ(lock->ValidToken(), token);
  EXPECT_EQ(source.OwnerOf("/lock"), "app");
}

TEST_P(MigrationTest, AHolderThatLosesItsEphemeralCopyAsTheMoveCommitsIsNeverASecondHolder) {
  Client& app = AddReadyClient("app");
  auto lock = LockManager(app.store()).Acquire("/lock", "app").Get();
  auto halted = StartAndHaltBefore(Phases::kCompleted);
  // Its session in the source lives on, and it hears nothing.
  cluster.HoldNotifications(app);
  cluster.Partition(app, target);
  cluster.Intercept(Match().From(app).Gets(), Fault::kHoldRequest,
                    {.times = InterceptOptions::kAlways});
  ASSERT_OK(halted.Finish());
  ASSERT_TRUE(cluster.RunUntil([&] { return !target.Read("/lock"); }));
  EXPECT_EQ(lock->ValidToken(), std::nullopt);
}

TEST_P(MigrationTest, WhatAClientOfTheTargetWritesDuringThePlanIsKept) {
  Client& tenant = AddReadyClient("tenant", target.url());
  ASSERT_OK(source.Put("/a", "ours"));
  Interception slow = cluster.Intercept(Match().From(tenant).Puts().At("/a"), Fault::kHoldRequest);
  auto put = tenant.store().Put("/a", "theirs");
  auto report = migrator.Start(target.url());
  cluster.Advance(3s);
  slow.Release();
  ASSERT_OK(put.Get());

  EXPECT_THAT(report.Get(), FailsWith(kFailed, "already holds"));
  EXPECT_EQ(ValueIn(target, "/a"), "theirs");
  cluster.Advance(1s);
  ASSERT_OK(tenant.store().Delete("/a").Get());
  ASSERT_OK(Migrate());
}

TEST_P(MigrationTest, ATargetThatWasRehearsedOnAndNowHoldsALockIsNotEmpty) {
  MigrationOptions rehearsal;
  rehearsal.rehearse = true;
  ASSERT_OK(Migrate(rehearsal));
  auto lock = LockManager(AddReadyClient("tenant", target.url()).store()).Acquire("/l", "").Get();
  EXPECT_THAT(Migrate(), FailsWith(kFailed, "already holds"));
  EXPECT_EQ(target.OwnerOf("/l"), "tenant");
}

TEST_P(MigrationTest, EphemeralsPastTheTargetsCapNeverReachIt) {
  target.traits().max_ephemeral_bytes = 100;
  Store& store = AddReadyClient("app").store();
  const std::string path = "/" + std::string(100, 'x');
  auto halted = StartAndHaltBefore(Phases::kPreparation);
  ASSERT_OK(store.Put(path, "", {.ephemeral = true}).Get());
  const Interception copies = cluster.Intercept(Match().To(target).Puts().At(path), Fault::kNone);
  EXPECT_THAT(halted.Finish(), FailsWith(kFailed, "may add up to 100 bytes"));
  EXPECT_EQ(copies.count(), 0);
  EXPECT_THAT(migrator.Plan(target.url()).Get()->blockers, ElementsAre(HasSubstr("100 bytes")));
}

TEST_P(MigrationTest, ClientsFollowBackToAUrlThatWasClearedForThem) {
  Client& app = AddReadyClient("app");
  auto lock = LockManager(app.store()).Acquire("/lock", "app").Get();
  const auto token = lock->ValidToken();
  ASSERT_OK(Migrate());
  cluster.Advance(1s);
  ASSERT_OK(source.Delete(internal::kFlagPath));
  ASSERT_OK(MigratorOn(admin, target.url()).Start(source.url()).Get());
  ASSERT_OK(app.store().Put("/a", "1").Get());
  EXPECT_EQ(ValueIn(source, "/a"), "1");
  EXPECT_EQ(lock->ValidToken(), token);
}

TEST_P(MigrationTest, AForwardThatLeadsNowhereIsReportedAndTriedAgainSlowly) {
  for (const std::string& url : {source.url(), std::string("nope://x")}) {
    ASSERT_OK(
        source.Put(internal::kFlagPath, R"({"phase":"COMPLETED","targetUrl":")" + url + "\"}"));
    Client& app = cluster.AddClient("to " + url);
    const Interception connects =
        cluster.Intercept(Match().From(app).Of(Operation::Kind::kConnect), Fault::kNone,
                          {.times = InterceptOptions::kAlways});
    EXPECT_THAT(MessageOf(app.store().Get("/a").Get().status()), HasSubstr("has moved to " + url));
    cluster.Advance(5s);
    EXPECT_LT(connects.count(), 20);
  }
}

TEST_P(MigrationTest, AnAbortFromElsewhereStopsACoordinatorThatHasOnlyItsClaim) {
  Interception slow =
      cluster.Intercept(Match().From(admin).Of(Operation::Kind::kScan), Fault::kHoldReply);
  auto report = migrator.Start(target.url());
  ASSERT_TRUE(cluster.RunUntil([&] { return slow.count() == 1; }));
  ASSERT_OK(MigratorOn(cluster.AddProcess("second")).Abort().Get());
  slow.Release();
  EXPECT_THAT(report.Get(), FailsWith(kFailed, "aborted"));
}

TEST_P(MigrationTest, AnUnreadableFlagRefusesWritesUntilItIsMended) {
  Client& app = AddReadyClient("app");
  for (const char* junk : {"{\"phase\":", "[]", R"({"phase":"SIDEWAYS"})",
                           R"({"phase":"COMPLETED"})", R"({"phase":"FAILED","format":2})"}) {
    ASSERT_OK(source.Put(internal::kFlagPath, junk));
    cluster.Advance(1s);
    EXPECT_THAT(app.store().Put("/a", "1").Get(), FailsWith(Error::kCorrupt, internal::kFlagPath));
    ASSERT_OK(app.store().Get("/a").Get());
    EXPECT_EQ(ErrorOf(Migrate()), Error::kCorrupt);
  }
  ASSERT_OK(source.Delete(internal::kFlagPath));
  cluster.Advance(1s);
  ASSERT_OK(app.store().Put("/a", "1").Get());
}

}  // namespace
}  // namespace metastore::testing
