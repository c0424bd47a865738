// Many ephemeral records are copied before the pause, and the pause mends what has changed since.
#include <metastore/metastore.h>
#include <metastore/resource_lock.h>

#include "tests/migration/fixture.h"

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;

class EarlyCopyTest : public MigrationTest {
 protected:
  static constexpr int kRecords = 100;

  EarlyCopyTest() : app(AddReadyClient("app")) {
    for (int i = 0; i < kRecords; ++i) Hold(app, "/many/r" + std::to_string(i));
    Hold(app, "/a");
  }

  static void Hold(Client& client, const std::string& path, const std::string& value = "v") {
    ASSERT_OK(client.store().Put(path, value, {.ephemeral = true}).Get());
  }

  Halted CopyEarly() {
    MigrationOptions options;
    options.drop_capabilities = {Capability::kOrderedSequences};
    Halted halted = StartAndHaltBefore(MigrationPhase::kPreparation, options);
    EXPECT_EQ(target.OwnerOf("/a"), "app");
    return halted;
  }

  Match CopiesOf(std::string path) { return Match().From(app).To(target).Puts().At(path); }

  Client& app;
};

TEST_P(EarlyCopyTest, InThePauseNoOneWritesThemAndOnlyTheirOwnerReadsThem) {
  const auto lock = LockManager(app.store()).Acquire("/many/lock", "app").Get();
  const auto token = lock->ValidToken();
  const auto is_extra = [&](const Operation& operation) {
    return Flag().pauses() && (operation.client != "app" || operation.server == "target");
  };
  const Interception extra = cluster.Intercept(Match().Within("/many").Where(is_extra),
                                               Fault::kNone, {.times = InterceptOptions::kAlways});

  ASSERT_OK(Migrate());

  EXPECT_EQ(extra.count(), 0);
  EXPECT_EQ(target.Children("/many").size(), kRecords + 1);
  cluster.Advance(5s);
  EXPECT_EQ(lock->ValidToken(), token);
}

TEST_P(EarlyCopyTest, WhatChangesAfterItsCopyArrivesAsItIsAtThePause) {
  Client& other = AddReadyClient("other");
  Hold(app, "/lonely/child");
  const Version unchanged = (*app.store().Get("/a").Get())->stat.version;
  Halted halted = CopyEarly();
  Hold(app, "/many/r0", "new");
  for (const char* path : {"/many/r1", "/many/r2", "/many/r3", "/many/r4", "/many/r5", "/many/r6",
                           "/lonely/child", "/lonely"}) {
    ASSERT_OK(other.store().Delete(path).Get());
  }
  Hold(app, "/many/r2");
  Hold(other, "/many/r3");
  ASSERT_OK(other.store().Put("/many/r4", "v").Get());
  ASSERT_OK(other.store().Put("/many/r5/child", "v").Get());
  const auto drawn = other.store().Put("/many/r6/n-", "", {.sequential = true}).Get();
  ASSERT_OK(other.store().Delete(drawn->path).Get());
  Hold(app, "/many/later");
  const std::vector<std::string> paths = source.Paths("/many");

  ASSERT_OK(halted.Finish());

  EXPECT_EQ(target.Paths("/many"), paths);
  EXPECT_EQ(ValueIn(target, "/many/r0"), "new");
  EXPECT_EQ(ValueIn(target, "/lonely"), "(absent)");
  EXPECT_EQ(target.OwnerOf("/many/r2"), "app");
  EXPECT_EQ(target.OwnerOf("/many/r3"), "other");
  EXPECT_EQ(target.OwnerOf("/many/r4"), "");
  EXPECT_GT(other.store().Put("/many/r6/n-", "", {.sequential = true}).Get()->path, drawn->path);
  EXPECT_EQ(app.store().Delete("/a", {.if_version = unchanged}).Get(), absl::OkStatus());
}

TEST_P(EarlyCopyTest, AnOutdatedCopyDoesNotPassForThatOfAnOutsidersRecord) {
  Halted halted = CopyEarly();
  ASSERT_OK(app.store().Delete("/a").Get());
  ASSERT_OK(source.Put("/a", "v", {.ephemeral = true}));

  EXPECT_THAT(halted.Finish(), FailsWith(Error::kMigrationFailed, "ephemeral record \"/a\""));
}

TEST_P(EarlyCopyTest, ACopyThatLandsLateDoesNotBringADeletedRecordBack) {
  Interception late = cluster.Intercept(CopiesOf("/a"), Fault::kLandLate);
  EXPECT_THAT(Migrate(), FailsWith(Error::kMigrationFailed, "no answer to the write of \"/a\""));
  ASSERT_OK(Migrate());
  ASSERT_OK(app.store().Delete("/a").Get());

  late.Release();
  cluster.Advance(1s);

  EXPECT_EQ(ValueIn(target, "/a"), "(absent)");
}

TEST_P(EarlyCopyTest, ACopyThatFailsEndsTheMoveBeforeAnyonePauses) {
  cluster.Intercept(CopiesOf("/a"), Fault::kLoseRequest);
  const Interception pauses =
      cluster.Intercept(Entering(MigrationPhase::kPreparation), Fault::kNone);

  EXPECT_THAT(Migrate(), FailsWith(Error::kMigrationFailed, "no answer to the write of \"/a\""));

  EXPECT_EQ(pauses.count(), 0);
}

TEST_P(EarlyCopyTest, ADeleteThatLandsLateDoesNotTakeTheCopyOfARecordThatCameBack) {
  target.traits().fences = false;
  Interception saving = cluster.Intercept(
      Match().From(admin).To(target).Puts().Within("/.metastore/versions"), Fault::kHoldRequest);
  Interception late =
      cluster.Intercept(Match().From(admin).To(target).Deletes().At("/a"), Fault::kLandLate);
  auto report = migrator.Start(target.url());
  ASSERT_TRUE(cluster.RunUntil([&] { return saving.count() == 1; }));
  ASSERT_OK(app.store().Delete("/a").Get());
  saving.Release();
  ASSERT_TRUE(cluster.RunUntil([&] { return late.count() == 1; }));
  cluster.Pause(admin);
  Hold(app, "/a");
  cluster.Resume(admin);

  EXPECT_THAT(FinishWithLateWrite(report, late),
              FailsWith(Error::kMigrationFailed, "may still arrive; start again"));

  ASSERT_OK(Migrate());
  EXPECT_EQ(target.OwnerOf("/a"), "app");
}

TEST_P(EarlyCopyTest, AnOutdatedCopyAboveANewRecordFailsOnlyThisAttempt) {
  Halted halted = CopyEarly();
  ASSERT_OK(app.store().Delete("/a").Get());
  Hold(app, "/a/child");

  EXPECT_THAT(halted.Finish(), FailsWith(Error::kMigrationFailed, "in its way, so start again"));

  ASSERT_OK(Migrate());
  EXPECT_EQ(target.OwnerOf("/a/child"), "app");
}

TEST_P(EarlyCopyTest, SoDoesOneBelowANewRecord) {
  Hold(app, "/p/child");
  Halted halted = CopyEarly();
  ASSERT_OK(app.store().Delete("/p/child").Get());
  ASSERT_OK(app.store().Delete("/p").Get());
  Hold(app, "/p");

  EXPECT_THAT(halted.Finish(), FailsWith(Error::kMigrationFailed, "in its way, so start again"));

  ASSERT_OK(Migrate());
  EXPECT_EQ(target.OwnerOf("/p"), "app");
}

TEST_P(EarlyCopyTest, ACopyWhoseReplyIsLostDoesNotFailTheMove) {
  cluster.Intercept(CopiesOf("/a"), Fault::kLoseReply);
  ASSERT_OK(Migrate());
  EXPECT_EQ(target.OwnerOf("/a"), "app");
}

TEST_P(EarlyCopyTest, AnUnansweredRewriteIsNotTakenForDone) {
  Halted halted = CopyEarly();
  Hold(app, "/a", "new");
  cluster.Intercept(CopiesOf("/a"), Fault::kLoseRequest);

  EXPECT_THAT(halted.Finish(), FailsWith(Error::kMigrationFailed, "no answer to the write"));
}

TEST_P(EarlyCopyTest, CopiesThatEndWithTheirSessionAreMadeAgain) {
  Halted halted = CopyEarly();
  cluster.ExpireSession(app, target);
  cluster.Advance(1s);

  ASSERT_OK(halted.Finish());

  EXPECT_EQ(target.OwnerOf("/a"), "app");
  EXPECT_EQ(target.Children("/many").size(), kRecords);
}

TEST_P(EarlyCopyTest, ARecordThatComesBackWhileTheCoordinatorReadsKeepsItsCopy) {
  Interception asking =
      cluster.Intercept(Match().From(admin).To(source).Puts().At(internal::kFlagPath),
                        Fault::kHoldRequest, {.skip = 1});
  auto report = migrator.Start(target.url());
  ASSERT_TRUE(cluster.RunUntil([&] { return asking.count() == 1; }));
  // The coordinator stops waiting for a slow client, and finds the record absent in the source.
  Interception slow = cluster.Intercept(
      Match().From(app).To(target).Puts().Within("/.metastore/members"), Fault::kHoldRequest);
  Interception reading =
      cluster.Intercept(Match().From(admin).To(target).Gets().At("/a"), Fault::kHoldRequest);
  ASSERT_OK(app.store().Delete("/a").Get());
  asking.Release();
  ASSERT_TRUE(cluster.RunUntil([&] { return reading.count() == 1; }));
  cluster.Advance(10ms);
  Hold(app, "/a");
  slow.Release();
  ASSERT_TRUE(cluster.RunUntil([&] { return target.OwnerOf("/a") == "app"; }));

  reading.Release();

  ASSERT_OK(report.Get());
  EXPECT_EQ(target.OwnerOf("/a"), "app");
}

TEST_P(EarlyCopyTest, OutdatedCopiesCountTowardsTheTargetsCap) {
  target.traits().max_ephemeral_bytes = 1400;
  Halted halted = CopyEarly();
  for (int i = 0; i < 20; ++i) {
    ASSERT_OK(app.store().Delete("/many/r" + std::to_string(i)).Get());
    Hold(app, "/many/s" + std::to_string(i));
  }

  EXPECT_THAT(halted.Finish(),
              FailsWith(Error::kMigrationFailed,
                        "may add up to 1,400 bytes; outdated copies count too, so start again"));
  ASSERT_OK(Migrate());
}

TEST_P(EarlyCopyTest, ARehearsalLeavesNoCopyBehind) {
  MigrationOptions rehearsal;
  rehearsal.rehearse = true;
  ASSERT_OK(Migrate(rehearsal));
  cluster.Advance(1s);

  EXPECT_THAT(target.Children("/"), ::testing::Each(".metastore"));
  EXPECT_EQ(source.Children("/many").size(), kRecords);
}

INSTANTIATE_TEST_SUITE_P(Scopes, EarlyCopyTest,
                         ::testing::Combine(::testing::Values(Scope::kSession, Scope::kIdentity),
                                            ::testing::Values(Scope::kSession, Scope::kIdentity)));

}  // namespace
}  // namespace metastore::testing
