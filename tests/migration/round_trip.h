// A simulated service that moves away and back. `source` is the first store throughout, and
// `target` the second.
#pragma once

#include "tests/migration/fixture.h"

namespace metastore::testing {

using Phases = MigrationPhase;

inline constexpr Error kRefused = Error::kMigrationFailed;

inline MigrationOptions Replacing(std::vector<std::string> exclude = {}) {
  MigrationOptions options;
  options.replace = true;
  options.exclude = std::move(exclude);
  return options;
}

inline MigrationOptions Rehearsing() {
  MigrationOptions options = Replacing();
  options.rehearse = true;
  options.reuse_target = true;
  return options;
}

struct RoundTrip : Scene {
  explicit RoundTrip(ScopePair scopes) : Scene(scopes), back(MigratorOn(admin, target.url())) {}

  absl::Status Move(const Server& from, const Server& to, const MigrationOptions& options = {}) {
    const Migrator mover = MigratorOn(admin, from.url());
    absl::Status status = mover.Start(to.url(), options).Get().status();
    cluster.Advance(std::chrono::milliseconds(100));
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

}  // namespace metastore::testing
