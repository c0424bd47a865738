// Writes that arrive after a move, from clients and coordinators that have long given them up.
#include <metastore/metastore.h>

#include "tests/migration/fixture.h"

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;

// Both stores are like Oxia.
class LateWriteTest : public ::testing::Test, public Scene {
 protected:
  LateWriteTest() : Scene({Scope::kIdentity, Scope::kIdentity}) {}
  // Its migrator waits for its process as it is destroyed.
  ~LateWriteTest() override { cluster.Resume(admin); }

  // Sends so many puts below "/late" in one batch, which stays on its way until it is released.
  Interception SendAndHold(Client& client, int count) {
    const auto is_late = [](const Operation& put) { return put.path.starts_with("/late/"); };
    Interception held = cluster.Intercept(Match().From(client).To(source).Puts().Where(is_late),
                                          Fault::kHoldRequest, {.times = count});
    for (int i = 0; i < count; ++i) client.store().Put("/late/" + std::to_string(i), "").Detach();
    EXPECT_TRUE(cluster.RunUntil([&] { return held.count() == count; }));
    return held;
  }

  // Leaves the coordinator frozen and without its claim, with its copy of "/a" on its way and its
  // session in the target alive.
  Interception FreezeCoordinatorWhileCopying() {
    EXPECT_TRUE(source.Put("/a", "old").ok());
    Interception copy =
        cluster.Intercept(Match().From(admin).To(target).Puts().At("/a"), Fault::kHoldRequest);
    migrator.Start(target.url()).Detach();
    EXPECT_TRUE(cluster.RunUntil([&] { return copy.count() == 1; }));
    cluster.Pause(admin);
    cluster.ExpireSession(admin, source, {.silent = true});
    EXPECT_TRUE(source.Delete("/a").ok());
    return copy;
  }

  Migrator Successor() { return MigratorOn(cluster.AddProcess("successor")); }
};

TEST_F(LateWriteTest, AClientWhoseMemberRecordHasGoneCannotWriteAfterTheMove) {
  Client& app = AddReadyClient("app");
  Interception held = SendAndHold(app, 1);
  cluster.Pause(app);
  cluster.ExpireSession(app, source, {.silent = true});
  ASSERT_OK(Migrate());

  held.Release();

  EXPECT_EQ(source.Read("/late"), std::nullopt);
}

TEST_F(LateWriteTest, NorCanItsLargeBatchIfItHadHeardOfTheMove) {
  Client& app = AddReadyClient("app");
  auto halted = StartAndHaltBefore(MigrationPhase::kPreparation);
  Interception held = SendAndHold(app, 100);
  cluster.Pause(app);
  cluster.ExpireSession(app, source, {.silent = true});
  ASSERT_OK(halted.Finish());

  held.Release();

  EXPECT_EQ(source.Read("/late"), std::nullopt);
}

TEST_F(LateWriteTest, ALargeBatchFromBeforeTheMoveReachesOnlyTheOldStoreAndIsListed) {
  Client& app = AddReadyClient("app");
  Interception held = SendAndHold(app, 100);
  cluster.Pause(app);
  cluster.ExpireSession(app, source, {.silent = true});
  ASSERT_OK(Migrate());

  held.Release();

  EXPECT_EQ(target.Read("/late"), std::nullopt);
  EXPECT_THAT(migrator.CheckRetirement().Get()->changed, ::testing::Contains("/late/0"));
}

TEST_F(LateWriteTest, AWriteThatALiveClientGaveUpDuringTheMoveNeverLands) {
  Client& app = AddReadyClient("app");
  Interception commit =
      cluster.Intercept(Entering(MigrationPhase::kCompleted), Fault::kHoldRequest);
  auto halted = StartAndHaltBefore(MigrationPhase::kPreparation);
  Interception late = cluster.Intercept(Match().From(app).Puts().At("/late"), Fault::kLandLate);
  EXPECT_EQ(ErrorOf(app.store().Put("/late", "").Get()), Error::kOutcomeUnknown);
  halted.hold.Release();
  ASSERT_TRUE(cluster.RunUntil([&] { return commit.count() == 1; }));

  late.Release();
  commit.Release();

  ASSERT_OK(halted.report.Get());
  EXPECT_EQ(source.Read("/late"), std::nullopt);
}

TEST_F(LateWriteTest, AnUnansweredCopyOfADeletedRecordNeitherLandsNorFailsTheMove) {
  ASSERT_OK(source.Put("/a", "1"));
  Interception late = cluster.Intercept(Match().To(target).Puts().At("/a"), Fault::kLandLate);
  auto halted = StartAndHaltBefore(MigrationPhase::kPreparation);
  ASSERT_OK(source.Delete("/a"));
  ASSERT_OK(halted.Finish());

  late.Release();

  EXPECT_EQ(late.count(), 1);
  EXPECT_EQ(target.Read("/a"), std::nullopt);
}

TEST_F(LateWriteTest, AFrozenCoordinatorIsShutOutByTheNext) {
  Interception copy = FreezeCoordinatorWhileCopying();
  ASSERT_OK(Successor().Start(target.url()).Get());

  copy.Release();
  cluster.Resume(admin);
  cluster.Advance(1s);

  EXPECT_EQ(target.Read("/a"), std::nullopt);
}

TEST_F(LateWriteTest, AnAbortShutsAFrozenCoordinatorOutAndFreesItsTarget) {
  Interception copy = FreezeCoordinatorWhileCopying();
  ASSERT_OK(Successor().Abort().Get());

  copy.Release();

  EXPECT_EQ(target.Read("/a"), std::nullopt);
  EXPECT_EQ(internal::Marker::Parse(ValueIn(target, internal::kMarkerPath))->state,
            internal::Marker::State::kVacant);
}

TEST_F(LateWriteTest, ADeposedCoordinatorsFlagDoesNotGetInTheWayOfTheNext) {
  const auto flag_write = [](Client& client) {
    return Match().From(client).Puts().At(internal::kFlagPath);
  };
  Interception stale = cluster.Intercept(flag_write(admin), Fault::kHoldRequest);
  migrator.Start(target.url()).Detach();
  ASSERT_TRUE(cluster.RunUntil([&] { return stale.count() == 1; }));
  cluster.Pause(admin);
  cluster.ExpireSession(admin, source, {.silent = true});
  Client& successor = cluster.AddProcess("successor");
  Interception fresh = cluster.Intercept(flag_write(successor), Fault::kHoldRequest);
  const Migrator next = MigratorOn(successor);
  auto report = next.Start(target.url());
  ASSERT_TRUE(cluster.RunUntil([&] { return fresh.count() == 1; }));

  stale.Release();
  fresh.Release();

  ASSERT_OK(report.Get());
}

TEST_F(LateWriteTest, ATargetWithoutFencesIsReusedOnlyOnTheOperatorsWord) {
  target.traits().fences = false;
  FreezeCoordinatorWhileCopying();
  const Migrator successor = Successor();

  EXPECT_THAT(successor.Start(target.url()).Get(),
              FailsWith(Error::kMigrationFailed, "--reuse-target"));
  ASSERT_OK(successor.Start(target.url(), Reusing()).Get());
}

TEST_F(LateWriteTest, SoIsOneThatACoordinatorOfTheFirstReleaseLeft) {
  ASSERT_OK(target.Put(internal::kMarkerPath,
                       R"({"format":1,"state":"proposed","epoch":0,"source":")" + source.url() +
                           R"(","sourceEpoch":0,"attempt":"0123456789abcdef"})"));

  EXPECT_THAT(Migrate(), FailsWith(Error::kMigrationFailed, "--reuse-target"));
  ASSERT_OK(Migrate(Reusing()));
}

// The coordinator's write that follows a change of "/a" goes unanswered.
class UnansweredWriteTest : public ::testing::TestWithParam<Scope>, public Scene {
 protected:
  UnansweredWriteTest() : Scene({Scope::kSession, GetParam()}) { target.traits().fences = false; }

  // Copies "/a" as "old", then makes `change`, and puts `value` once the write has been sent.
  absl::Status MigrateAcross(const std::function<void()>& change, const std::string& value) {
    EXPECT_TRUE(source.Put("/a", "old").ok());
    Halted halted = StartAndHaltBefore(MigrationPhase::kPreparation);
    Interception late = cluster.Intercept(Match().To(target).Writes().At("/a"), Fault::kLandLate);
    change();
    halted.hold.Release();
    EXPECT_TRUE(cluster.RunUntil([&] { return late.count() == 1; }));
    EXPECT_TRUE(source.Put("/a", value).ok());
    return FinishWithLateWrite(halted.report, late);
  }
};

TEST_P(UnansweredWriteTest, ADeleteDoesNotTakeARecordThatCameBack) {
  EXPECT_THAT(MigrateAcross([&] { ASSERT_OK(source.Delete("/a")); }, "old"),
              FailsWith(Error::kMigrationFailed, "may still arrive; start again"));
}

TEST_P(UnansweredWriteTest, APutDoesNotReplaceAValueThatCameBack) {
  EXPECT_THAT(MigrateAcross([&] { ASSERT_OK(source.Put("/a", "new")); }, "old"),
              FailsWith(Error::kMigrationFailed, "may still arrive; start again"));
}

TEST_P(UnansweredWriteTest, OneThatALaterWriteHasOvertakenDoesNotFailTheMove) {
  ASSERT_OK(MigrateAcross([&] { ASSERT_OK(source.Delete("/a")); }, "newer"));
  EXPECT_EQ(ValueIn(target, "/a"), "newer");
}

INSTANTIATE_TEST_SUITE_P(Targets, UnansweredWriteTest,
                         ::testing::Values(Scope::kSession, Scope::kIdentity));

}  // namespace
}  // namespace metastore::testing
