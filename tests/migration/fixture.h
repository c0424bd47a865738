// A simulated service on a source, an empty target, and an operator.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <metastore/migration.h>
#include <metastore/testing/cluster.h>

#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "migration/control.h"

namespace metastore::testing {

// Puts one new record after another, and remembers those that were acknowledged.
class Writer {
 public:
  Writer(Cluster& cluster, Client& client) : state_(std::make_shared<State>(cluster, client)) {
    Next(state_);
  }
  ~Writer() { Stop(); }

  void Stop() { state_->stopped = true; }
  const std::vector<std::string>& acknowledged() const { return state_->acknowledged; }
  int failures() const { return state_->failures; }

  bool MakesProgress() {
    const size_t before = acknowledged().size();
    return state_->cluster.RunUntil([&] { return acknowledged().size() > before + 2; },
                                    std::chrono::minutes(2));
  }

  std::vector<std::string> MissingIn(const Server& server) const {
    std::vector<std::string> missing;
    for (const std::string& path : acknowledged()) {
      if (!server.Read(path)) missing.push_back(path);
    }
    return missing;
  }

 private:
  struct State {
    State(Cluster& in, Client& on) : cluster(in), client(on) {}
    Cluster& cluster;
    Client& client;
    std::vector<std::string> acknowledged;
    int sent = 0;
    int failures = 0;
    bool stopped = false;
  };

  // It slows down as it goes, so that a long story stays cheap.
  static void Next(const std::shared_ptr<State>& state) {
    if (state->stopped) return;
    const std::string path = "/log/" + state->client.name() + "/r" + std::to_string(++state->sent);
    state->client.store().Put(path, "x").OnReady([state](absl::StatusOr<Written> written) {
      if (written.ok()) state->acknowledged.push_back(written->path);
      state->failures += written.ok() ? 0 : 1;
      const std::chrono::milliseconds rest(state->sent < 40 ? 3 : 1000);
      if (!state->stopped) state->cluster.After(rest, [state] { Next(state); });
    });
  }

  std::shared_ptr<State> state_;
};

using ScopePair = std::tuple<Scope, Scope>;

struct Scene {
  explicit Scene(ScopePair scopes)
      : cluster(ClusterOptions{.scope = std::get<0>(scopes)}),
        source(cluster.server()),
        target(cluster.AddServer("target", std::get<1>(scopes))),
        admin(cluster.AddProcess("admin")),
        migrator(MigratorOn(admin)) {}

  Migrator MigratorOn(Client& process, const std::string& url = "") {
    return *Migrator::Open(url.empty() ? source.url() : url, process.options());
  }

  Client& AddReadyClient(const std::string& name, const std::string& url = "") {
    Client& client = cluster.AddClient(name, url.empty() ? source.url() : url);
    EXPECT_EQ(client.store().Ready().Get(), absl::OkStatus());
    return client;
  }

  internal::Flag Flag() const {
    auto record = source.Read(internal::kPulsarFlagPath);
    if (!record) record = source.Read(internal::kFlagPath);
    return record ? *internal::Flag::Parse(record->value) : internal::Flag();
  }
  MigrationPhase Phase() const { return Flag().phase; }

  // The coordinator's write that would enter `phase`.
  Match Entering(MigrationPhase phase) {
    return Match().From(admin).To(source).Puts().Where([phase](const Operation& operation) {
      return operation.path.ends_with("/migration") &&
             operation.write->value.find(Name(phase)) != std::string::npos;
    });
  }

  // Starts a migration, and runs it until it is about to enter `phase`.
  struct Halted {
    Future<MigrationReport> report;
    Interception hold;
    absl::StatusOr<MigrationReport> Finish() {
      hold.Release();
      return report.Get();
    }
  };
  Halted StartAndHaltBefore(MigrationPhase phase, const MigrationOptions& options = {}) {
    Interception hold = cluster.Intercept(Entering(phase), Fault::kHoldRequest);
    Halted halted{migrator.Start(target.url(), options), hold};
    EXPECT_TRUE(cluster.RunUntil([&] { return hold.count() == 1 || halted.report.ready(); }));
    EXPECT_EQ(hold.count(), 1);
    return halted;
  }

  // Lets `late` land at the worst time: after the final check, if the migration comes so far.
  absl::Status FinishWithLateWrite(Future<MigrationReport>& report, Interception late) {
    Interception commit =
        cluster.Intercept(Entering(MigrationPhase::kCompleted), Fault::kHoldRequest);
    EXPECT_TRUE(cluster.RunUntil([&] { return commit.count() == 1 || report.ready(); }));
    late.Release();
    cluster.Advance(std::chrono::milliseconds(10));
    commit.Release();
    return report.Get().status();
  }

  absl::Status Migrate(const MigrationOptions& options = {}) {
    return migrator.Start(target.url(), options).Get().status();
  }

  std::string ValueIn(const Server& server, const std::string& path) const {
    const auto record = server.Read(path);
    return record ? record->value : "(absent)";
  }

  static MigrationOptions Reusing() {
    MigrationOptions options;
    options.reuse_target = true;
    return options;
  }

  Cluster cluster;
  Server& source;
  Server& target;
  Client& admin;
  Migrator migrator;
};

class MigrationTest : public ::testing::TestWithParam<ScopePair>, public Scene {
 protected:
  MigrationTest() : Scene(GetParam()) {}
};

MATCHER_P2(FailsWith, kind, text, "") {
  const absl::Status& status = internal::StatusOf(arg);
  *result_listener << "is " << Name(ErrorOf(status)) << ": " << MessageOf(status);
  return ErrorOf(status) == kind && MessageOf(status).find(text) != std::string::npos;
}

}  // namespace metastore::testing

#define ASSERT_OK(result) \
  ASSERT_EQ(::absl::Status(::metastore::internal::StatusOf(result)), ::absl::OkStatus())
