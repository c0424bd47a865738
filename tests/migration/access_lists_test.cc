// A record with an access list must not reach a target that would leave it open.
#include <metastore/metastore.h>

#include <algorithm>
#include <functional>

#include "tests/migration/fixture.h"

namespace metastore::testing {
namespace {

// A simulated session whose answer to Restricted is the test's.
class SessionWithLists final : public Backend {
 public:
  using Paths = std::vector<std::string>;
  using Judge = std::function<bool(const std::string& path)>;

  SessionWithLists(std::shared_ptr<Backend> real, Judge is_restricted)
      : real_(std::move(real)), is_restricted_(std::move(is_restricted)) {}

  Future<Paths> Restricted(Paths paths) override {
    std::erase_if(paths, std::not_fn(is_restricted_));
    return Future<Paths>::Ready(std::move(paths));
  }

  Future<SessionInfo> Connect() override { return real_->Connect(); }
  Future<void> Heartbeat() override { return real_->Heartbeat(); }
  Future<void> Ping() override { return real_->Ping(); }
  Future<std::vector<Result<std::optional<Record>>>> Get(Paths paths, bool fresh) override {
    return real_->Get(std::move(paths), fresh);
  }
  Future<Paths> Children(std::string path, bool fresh) override {
    return real_->Children(std::move(path), fresh);
  }
  Future<std::vector<Result<Written>>> Apply(std::vector<Write> writes) override {
    return real_->Apply(std::move(writes));
  }
  Future<void> Scan(std::string path, ScanOptions options, PageHandler handler) override {
    return real_->Scan(std::move(path), options, std::move(handler));
  }
  Future<void> Watch(std::string path) override { return real_->Watch(std::move(path)); }
  void Unwatch(std::string path) override { real_->Unwatch(std::move(path)); }
  Future<void> FlushWatches() override { return real_->FlushWatches(); }
  Future<std::int64_t> NextSequence(std::string parent) override {
    return real_->NextSequence(std::move(parent));
  }
  Future<void> AdvanceSequence(std::string parent, std::int64_t next) override {
    return real_->AdvanceSequence(std::move(parent), next);
  }
  Future<void> Close() override { return real_->Close(); }

 private:
  const std::shared_ptr<Backend> real_;
  const Judge is_restricted_;
};

// Only "/secret" is restricted.
class ProtectedRecordTest : public ::testing::Test, public Scene {
 protected:
  ProtectedRecordTest()
      : Scene({Scope::kSession, Scope::kSession}),
        copies(cluster.Intercept(Match().To(target).Puts().At("/secret"), Fault::kNone)) {
    source.traits().access_lists = true;
    coordinator.emplace(*Migrator::Open(source.url(), WithLists(admin)));
    app.emplace(*Open(source.url(), WithLists(cluster.AddProcess("app"))));
  }

  Options WithLists(Client& process) {
    Options options = process.options();
    options.backend_factory = [this, make = options.backend_factory](BackendContext context) {
      return std::make_shared<SessionWithLists>(make(std::move(context)),
                                                [this](const std::string& path) {
                                                  if (path != "/secret") return false;
                                                  if (vanishes) source.Delete(path).IgnoreError();
                                                  return !vanishes;
                                                });
    };
    return options;
  }

  // The app makes the record between the last round and the request for early copies.
  absl::Status MigrateWithLateEphemeral(const MigrationOptions& options = {}) {
    for (int i = 0; i < 100; ++i) {
      EXPECT_TRUE(app->Put("/many/r" + std::to_string(i), "", {.ephemeral = true}).Get().ok());
    }
    Interception asking = cluster.Intercept(Match().From(admin).Puts().At(internal::kFlagPath),
                                            Fault::kHoldRequest, {.skip = 1});
    auto report = coordinator->Start(target.url(), options);
    EXPECT_TRUE(cluster.RunUntil([&] { return asking.count() == 1; }));
    EXPECT_TRUE(app->Put("/secret", "key", {.ephemeral = true}).Get().ok());
    asking.Release();
    return report.Get().status();
  }

  // The record is deleted just before its list is read, and so does not count as restricted.
  bool vanishes = false;
  const Interception copies;
  std::optional<Migrator> coordinator;
  std::optional<Store> app;
};

TEST_F(ProtectedRecordTest, OneThatVanishesBeforeItsListIsReadIsNotCopied) {
  vanishes = true;
  Interception pause =
      cluster.Intercept(Entering(MigrationPhase::kPreparation), Fault::kHoldRequest);
  auto report = coordinator->Start(target.url());
  ASSERT_TRUE(cluster.RunUntil([&] { return pause.count() == 1; }));
  ASSERT_OK(source.Put("/secret", "key"));
  pause.Release();

  ASSERT_OK(report.Get());

  EXPECT_EQ(copies.count(), 0);
}

TEST_F(ProtectedRecordTest, AnEphemeralOneIsNotCopiedEarly) {
  EXPECT_THAT(MigrateWithLateEphemeral(), FailsWith(Error::kMigrationFailed, "--drop-acls"));
  EXPECT_EQ(copies.count(), 0);
}

TEST_F(ProtectedRecordTest, NorIsOneThatVanishesBeforeItsListIsRead) {
  vanishes = true;
  ASSERT_OK(MigrateWithLateEphemeral());
  EXPECT_EQ(copies.count(), 0);
}

TEST_F(ProtectedRecordTest, ItMovesIfTheOperatorDropsTheLists) {
  MigrationOptions options;
  options.drop_acls = true;
  ASSERT_OK(MigrateWithLateEphemeral(options));
  EXPECT_EQ(target.OwnerOf("/secret"), "app");
}

}  // namespace
}  // namespace metastore::testing
