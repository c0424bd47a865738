// Whatever the source holds is copied, excluded or a blocker, and no move runs for ever.
#include <metastore/dump.h>
#include <metastore/resource_lock.h>

#include <sstream>

#include "migration/roots.h"
#include "migration/selection.h"
#include "tests/migration/fixture.h"

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr InterceptOptions kEveryTime = {.times = InterceptOptions::kAlways};

MigrationOptions Excluding(std::vector<std::string> names) {
  MigrationOptions options;
  options.exclude = std::move(names);
  return options;
}

TEST(ExclusionsTest, ANameCoversItsSubtreeAndNoSibling) {
  const internal::Exclusions names({"/", "/a", "/dir/", "raw", "/bytes\xff"});
  for (const char* path : {"/", "/a", "/a/b", "/a/", "/dir/", "raw", "raw/x", "/bytes\xff/x"}) {
    EXPECT_NE(names.Find(path), nullptr) << path;
  }
  for (const char* path : {"/ab", "/b/a", "/dir", "/dir/x", "//", "/raw", "/bytes", ""}) {
    EXPECT_EQ(names.Find(path), nullptr) << path;
  }
}

TEST(InnerRootTest, ItIsWhatLiesAboveAPrivateFolder) {
  EXPECT_EQ(internal::InnerRootOf("/a/b/.metastore"), "/a/b");
  EXPECT_EQ(internal::InnerRootOf("/a/.metastores/.metastore/members/1"), "/a/.metastores");
  EXPECT_EQ(internal::InnerRootOf("/.metastore/members"), std::nullopt);
}

TEST_P(MigrationTest, AnExcludedSubtreeStaysBehindAndIsNoDifference) {
  for (const char* path : {"/app/a", "/kafka/a", "/kafka2"}) ASSERT_OK(source.Put(path, "0"));
  ASSERT_OK(source.Put("/kafka/broker", "", {.ephemeral = true}));
  EXPECT_THAT(migrator.Plan(target.url()).Get()->obstacles,
              ElementsAre(HasSubstr("/kafka/broker: it is ephemeral")));
  const MigrationOptions options = Excluding({" /kafka/ ", "/typo"});
  EXPECT_THAT(migrator.Plan(target.url(), options).Get()->notes, ElementsAre(HasSubstr("/typo")));

  auto halted = StartAndHaltBefore(MigrationPhase::kCopying, options);
  ASSERT_OK(source.Put("/kafka/a", "1"));
  const auto report = halted.Finish();
  ASSERT_OK(report);
  ASSERT_OK(source.Put("/kafka/b", "1"));

  EXPECT_THAT(report->excluded, ElementsAre("/kafka", "/typo"));
  EXPECT_THAT(target.Children("/"), ElementsAre(".metastore", "app", "kafka2"));
  EXPECT_THAT(migrator.Verify(target.url()).Get()->differences, IsEmpty());
  const auto retirement = migrator.CheckRetirement().Get();
  EXPECT_THAT(retirement->changed, IsEmpty());
  EXPECT_EQ(retirement->excluded, report->excluded);
}

TEST_P(MigrationTest, ALockInAnExcludedSubtreeIsNotTakenAlong) {
  Client& app = AddReadyClient("app");
  auto halted = StartAndHaltBefore(MigrationPhase::kPreparation, Excluding({"/shared"}));
  const auto lock = LockManager(app.store()).Acquire("/shared/lock", "app").Get();
  EXPECT_THAT(halted.Finish(), FailsWith(Error::kMigrationFailed, "/shared/lock"));
  EXPECT_TRUE(lock->ValidToken());
  EXPECT_THAT(migrator.Plan(target.url(), Excluding({"/shared"})).Get()->obstacles,
              ElementsAre(HasSubstr("/shared/lock: it is excluded")));
}

TEST_P(MigrationTest, TheLibrarysOwnRecordsCannotBeExcluded) {
  for (const char* name : {"", "/.metastore", "/inner/.metastore/members"}) {
    EXPECT_EQ(ErrorOf(Migrate(Excluding({name}))), Error::kInvalidArgument) << name;
  }
}

TEST_P(MigrationTest, TheRootsValueMovesButNotInARehearsal) {
  ASSERT_OK(source.Put("/", "important"));
  EXPECT_THAT(migrator.Verify(target.url()).Get()->differences,
              ElementsAre("/: the values differ"));
  MigrationOptions rehearsal;
  rehearsal.rehearse = true;
  ASSERT_OK(Migrate(rehearsal));
  EXPECT_EQ(ValueIn(target, "/"), "");

  ASSERT_OK(Migrate());
  EXPECT_EQ(ValueIn(target, "/"), "important");
  ASSERT_OK(source.Put("/", "later"));
  EXPECT_THAT(migrator.CheckRetirement().Get()->changed, ElementsAre("/"));
}

TEST_P(MigrationTest, TheValueOfTheTargetsRootIsNotReplaced) {
  ASSERT_OK(source.Put("/", "ours"));
  ASSERT_OK(target.Put("/", "theirs"));
  EXPECT_THAT(Migrate(), FailsWith(Error::kMigrationFailed, "--exclude /"));
  ASSERT_OK(Migrate(Excluding({"/"})));
  EXPECT_EQ(ValueIn(target, "/"), "theirs");
}

TEST_P(MigrationTest, AChangeThatTheServerWithholdsIsFoundInThePause) {
  source.traits().hides_changes = true;
  auto halted = StartAndHaltBefore(MigrationPhase::kPreparation);
  cluster.DropNotifications(admin);
  ASSERT_OK(source.Put("/hidden", "1"));
  cluster.Advance(1s);
  cluster.RestoreNotifications(admin, /*resync=*/false);
  ASSERT_OK(halted.Finish());
  EXPECT_EQ(ValueIn(target, "/hidden"), "1");
}

TEST_P(MigrationTest, AWriteThatCameTooLateIsInTheReport) {
  ASSERT_OK(source.Put("/changed", "0"));
  auto halted = StartAndHaltBefore(MigrationPhase::kCompleted);
  for (const char* path : {"/changed", "/new"}) ASSERT_OK(source.Put(path, "1"));
  const auto report = halted.Finish();
  ASSERT_OK(report);
  ASSERT_OK(report->audit);
  EXPECT_THAT(report->left_behind, ElementsAre("/changed", "/new"));
}

TEST_P(MigrationTest, AnOversizedValueThatComesAfterThePlanEndsTheMove) {
  auto halted = StartAndHaltBefore(MigrationPhase::kPreparation);
  ASSERT_OK(source.Put("/large", std::string(kMaxValueBytes + 1, 'x')));
  EXPECT_THAT(halted.Finish(), FailsWith(Error::kMigrationFailed, "\"/large\": its value exceeds"));
}

TEST_P(MigrationTest, ATargetThatNeverAnswersAWriteEndsTheMoveBeforeThePause) {
  for (const char* path : {"/a", "/.metastore/versions/index"}) {
    ASSERT_OK(source.Put("/a", "1"));
    Interception lost =
        cluster.Intercept(Match().To(target).Puts().At(path), Fault::kLoseRequest, kEveryTime);
    const Interception pauses =
        cluster.Intercept(Entering(MigrationPhase::kPreparation), Fault::kNone);
    EXPECT_THAT(Migrate(Reusing()), FailsWith(Error::kMigrationFailed, path));
    EXPECT_EQ(pauses.count(), 0);
    lost.Release();
  }
}

TEST_P(MigrationTest, ACopyThatLandsLateDoesNotBringADeletedRecordBack) {
  ASSERT_OK(source.Put("/a", "1"));
  target.traits().fences = false;
  cluster.Intercept(Match().To(target).Puts().At("/a"), Fault::kLandLate);
  auto halted = StartAndHaltBefore(MigrationPhase::kPreparation);
  ASSERT_OK(source.Delete("/a"));
  EXPECT_THAT(halted.Finish(), FailsWith(Error::kMigrationFailed, "may still arrive"));
}

TEST_P(MigrationTest, ATargetThatKeepsTurningAWriteAwayEndsTheMove) {
  ASSERT_OK(source.Put("/a", "1"));
  cluster.Intercept(Match().To(target).Puts().At("/a"), Fault::kFail, kEveryTime);
  EXPECT_THAT(Migrate(), FailsWith(Error::kMigrationFailed, "turning requests away"));
  EXPECT_EQ(Phase(), MigrationPhase::kFailed);
}

TEST_P(MigrationTest, AnAbortEndsAMoveThatIsStuckOnItsTarget) {
  ASSERT_OK(source.Put("/a", "1"));
  const Interception refused =
      cluster.Intercept(Match().To(target).Puts().At("/a"), Fault::kFail, kEveryTime);
  auto report = migrator.Start(target.url());
  ASSERT_TRUE(cluster.RunUntil([&] { return refused.count() > 3; }));
  migrator.Abort().Detach();
  ASSERT_TRUE(cluster.RunUntil([&] { return report.ready(); }, 10s));
  EXPECT_THAT(report.Get(), FailsWith(Error::kMigrationFailed, "aborted"));
}

TEST_P(MigrationTest, AClientThatJoinedAFullSourceEndsThePauseOfADeadCoordinator) {
  auto halted = StartAndHaltBefore(MigrationPhase::kCompleted);
  cluster.Kill(admin);
  source.SetRoom(Room::kNoPuts);
  Client& late = AddReadyClient("late");
  source.SetRoom(Room::kPlenty);
  ASSERT_OK(late.store().Put("/a", "1").Get());
  EXPECT_EQ(Phase(), MigrationPhase::kFailed);
}

// A store whose counter below /q has come to `next`.
void RestoreCounter(Scene& scene, std::int64_t next) {
  std::istringstream dump(R"({"format":"metastore-dump","version":1,"epoch":0,"root":"/"})"
                          "\n"
                          R"({"path":"/q","value":"","next_sequence":)" +
                          std::to_string(next) + "}\n" + R"({"end":true,"records":1})" + "\n");
  ASSERT_OK(Restore(scene.source.url(), dump, RestoreOptions(), scene.admin.options()));
}

TEST_P(MigrationTest, ACounterPastTheTargetsEndBlocksThePlan) {
  target.traits().max_sequence = 1000;
  RestoreCounter(*this, 1001);
  EXPECT_THAT(migrator.Plan(target.url()).Get()->obstacles,
              ElementsAre(HasSubstr("/q: its sequence is past 1,000")));
}

TEST_P(MigrationTest, ALargeCounterIsCarriedOnRequestAndCanBeStopped) {
  target.traits().steps_sequences = true;
  RestoreCounter(*this, 10'000'001);
  const auto plan = migrator.Plan(target.url()).Get();
  EXPECT_THAT(plan->blockers, ElementsAre(HasSubstr("--large-counters")));
  EXPECT_THAT(plan->notes, ElementsAre(HasSubstr("10,000,001 sequence numbers, in about")));

  MigrationOptions options = Reusing();
  options.large_counters = true;
  std::uint64_t counted = 0;
  options.on_progress = [&](const MigrationProgress& now) {
    if (now.step == "counting") counted = now.done;
  };
  auto aborted = migrator.Start(target.url(), options);
  ASSERT_TRUE(cluster.RunUntil([&] { return counted > 0; }));
  migrator.Abort().Detach();
  EXPECT_THAT(aborted.Get(), FailsWith(Error::kMigrationFailed, "aborted"));
  EXPECT_LT(counted, 5'000'000);

  ASSERT_OK(Migrate(options));
  EXPECT_EQ(target.Put("/q/n-", "", {.sequential = true})->path, "/q/n-0010000001");
}

}  // namespace
}  // namespace metastore::testing
