// Narrow races in a migration, of the kind that the simulation in tests/sim looks for.
#include <metastore/metastore.h>
#include <metastore/resource_lock.h>

#include "tests/migration/fixture.h"

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;

MigrationOptions Offline() {
  MigrationOptions options;
  options.offline = true;
  return options;
}

TEST_P(MigrationTest, AClientReadsItsOwnWritesThoughItsReplicaOfTheTargetLags) {
  Client& app = AddReadyClient("app");
  ASSERT_OK(app.store().Put("/parent/a", "mine").Get());
  Halted halted = StartAndHaltBefore(MigrationPhase::kCopying, Offline());
  cluster.RunUntilIdle();
  cluster.LagReads(app);
  ASSERT_OK(halted.Finish());

  const auto record = app.store().Get("/parent/a").Get();

  ASSERT_OK(record);
  ASSERT_TRUE(record->has_value());
  EXPECT_EQ((*record)->value, "mine");
}

TEST_P(MigrationTest, AnEphemeralCopyThatLandsLateDoesNotBringAReleasedLockBack) {
  Client& app = AddReadyClient("app");
  auto lock = LockManager(app.store()).Acquire("/lock", "app").Get();
  Interception late =
      cluster.Intercept(Match().From(app).To(target).Puts().At("/lock"), Fault::kLandLate);
  if (!Migrate().ok()) {
    ASSERT_OK(Migrate());
  }
  ASSERT_EQ(late.count(), 1);
  ASSERT_OK(lock->Release().Get());

  late.Release();
  cluster.Advance(1s);

  EXPECT_EQ(ValueIn(target, "/lock"), "(absent)");
}

TEST_P(MigrationTest, ATakeoverThatLandsAsThePauseBeginsDoesNotFailTheMove) {
  Client& old = AddReadyClient("old");
  Client& heir = AddReadyClient("heir");
  auto displaced = LockManager(old.store()).Acquire("/lock", "node").Get();
  const auto replaces = [](const Operation& put) { return put.write->if_version.has_value(); };
  Interception slow =
      cluster.Intercept(Match().From(heir).Puts().At("/lock").Where(replaces), Fault::kHoldRequest);
  auto taking = LockManager(heir.store()).Acquire("/lock", "node", {.takeover = true});
  auto report = migrator.Start(target.url());
  ASSERT_TRUE(cluster.RunUntil([&] { return target.OwnerOf("/lock") == "old"; }));

  slow.Release();

  ASSERT_OK(report.Get());
  const auto lock = taking.Get();
  cluster.Advance(1s);
  EXPECT_EQ(target.OwnerOf("/lock"), "heir");
  EXPECT_TRUE(lock->ValidToken());
  EXPECT_EQ(displaced->state(), LockState::kLost);
}

TEST_P(MigrationTest, OfTwoTakeoversAsThePauseBeginsTheLaterKeepsTheLock) {
  Client& old = AddReadyClient("old");
  Client& first = AddReadyClient("first");
  Client& second = AddReadyClient("second");
  auto displaced = LockManager(old.store()).Acquire("/lock", "node").Get();
  const auto hold_replace = [&](Client& client, Server& server) {
    const auto replaces = [](const Operation& put) { return put.write->if_version.has_value(); };
    return cluster.Intercept(Match().From(client).To(server).Puts().At("/lock").Where(replaces),
                             Fault::kHoldRequest);
  };
  Interception first_takeover = hold_replace(first, source);
  Interception second_takeover = hold_replace(second, source);
  Interception first_copy = hold_replace(first, target);
  auto earlier = LockManager(first.store()).Acquire("/lock", "node", {.takeover = true});
  auto later = LockManager(second.store()).Acquire("/lock", "node", {.takeover = true});
  auto report = migrator.Start(target.url());
  ASSERT_TRUE(cluster.RunUntil([&] { return target.OwnerOf("/lock") == "old"; }));
  first_takeover.Release();
  ASSERT_TRUE(cluster.RunUntil([&] { return first_copy.count() == 1; }));
  second_takeover.Release();
  cluster.Advance(100ms);

  first_copy.Release();

  const Server& home = report.Get().ok() ? target : source;
  const auto lock = later.Get();
  ASSERT_OK(lock);
  cluster.Advance(5s);
  EXPECT_EQ(home.OwnerOf("/lock"), "second");
  EXPECT_TRUE(lock->ValidToken());
}

TEST_P(MigrationTest, AnEphemeralCopyWhoseReplyIsLostDoesNotFailTheMove) {
  Client& app = AddReadyClient("app");
  auto lock = LockManager(app.store()).Acquire("/lock", "app").Get();
  cluster.Intercept(Match().From(app).To(target).Puts().At("/lock"), Fault::kLoseReply);

  ASSERT_OK(Migrate());

  EXPECT_EQ(target.OwnerOf("/lock"), "app");
}

TEST_P(MigrationTest, ARehearsalsDeleteThatLandsLateLeavesTheLiveTargetAlone) {
  ASSERT_OK(source.Put("/a", "precious"));
  Interception late = cluster.Intercept(Match().To(target).Deletes().At("/a"), Fault::kLandLate);
  MigrationOptions rehearsal;
  rehearsal.rehearse = true;
  ASSERT_OK(Migrate(rehearsal));
  ASSERT_EQ(late.count(), 1);
  ASSERT_OK(Migrate());

  late.Release();

  EXPECT_EQ(ValueIn(target, "/a"), "precious");
}

}  // namespace
}  // namespace metastore::testing
