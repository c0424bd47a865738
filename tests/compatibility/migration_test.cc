// Moves and backups, as release 0.1.0 had them.
#include <metastore/dump.h>
#include <metastore/migration.h>
#include <metastore/testing/cluster.h>

#include <sstream>

#include "support.h"

namespace metastore::release_0_1 {
namespace {

static_assert(CountUp(MigrationPhase::kNotStarted, MigrationPhase::kPreparation,
                      MigrationPhase::kCopying, MigrationPhase::kCompleted,
                      MigrationPhase::kFailed));

TEST(Release01, Migration) {
  testing::Cluster cluster;
  const std::string target = cluster.AddServer("new", Scope::kIdentity).url();
  const Store& store = cluster.AddClient("a").store();
  Must(store.Put("/a", "1"));
  std::set<std::string> steps;
  const Migrator migrator =
      Must(Migrator::Open(cluster.server().url(), cluster.AddProcess("operator").options()));
  EXPECT_FALSE(Must(migrator.Abort()).running);
  MigrationOptions options;
  options.max_pause = 10s;
  options.rehearse = options.offline = options.reuse_target = options.drop_acls = false;
  options.on_progress = [&](const MigrationProgress& progress) {
    if (progress.total == 0 || progress.done <= progress.total) steps.emplace(progress.step);
  };

  const MigrationPlan plan = Must(migrator.Plan(target, options));
  EXPECT_TRUE(plan.records == 1 && plan.bytes > 0 && plan.participants.size() == 1);
  EXPECT_EQ(plan.blockers, Names());
  const MigrationReport report = Must(migrator.Start(target, options));
  EXPECT_EQ(Name(report.phase), "COMPLETED");
  EXPECT_TRUE(report.target == target && report.records == 1 && report.pause > 0s);
  EXPECT_TRUE(steps.contains("copying") && steps.contains("switching"));
  const MigrationStatus status = Must(migrator.Status());
  EXPECT_TRUE(status.phase == report.phase && status.target == target);
  EXPECT_TRUE(status.waiting_for.empty() && status.reason.empty());
  const Comparison comparison = Must(migrator.Verify(target));
  EXPECT_TRUE(comparison.records == 1 && comparison.difference_count == 0);
  EXPECT_EQ(comparison.differences, Names());
  cluster.Advance(5s);
  const Retirement retirement = Must(migrator.CheckRetirement());
  EXPECT_TRUE(retirement.clients.size() == 1 && retirement.changed.empty());
  EXPECT_EQ(Must(store.Get("/a")).value().value, "1");
}

TEST(Release01, Backups) {
  const Store store = Must(Connect("memory:dumped"));
  Must(store.Put("/a", "1"));
  std::stringstream file;
  DumpOptions dump;
  dump.path = "/a";
  dump.on_progress = [](std::uint64_t records) { EXPECT_LE(records, 1); };
  EXPECT_EQ(Must(Dump("memory:dumped", file, dump, Options())), 1);

  RestoreOptions restore;
  restore.overwrite = true;
  restore.above_token = 1;
  restore.on_progress = [](std::uint64_t records, std::uint64_t) { EXPECT_LE(records, 1); };
  EXPECT_EQ(Must(Restore("memory:restored", file, restore, Options())), 1);
  EXPECT_EQ(Must(Must(Connect("memory:restored")).Get("/a")).value().value, "1");
}

}  // namespace
}  // namespace metastore::release_0_1
