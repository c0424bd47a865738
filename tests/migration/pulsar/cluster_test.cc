// Moves of a store with Pulsar's records. The outsider of each server plays the broker.
#include "migration/pulsar/layout.h"
#include "tests/migration/fixture.h"

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;

constexpr const char* kBrokerRecord = "/loadbalance/brokers/p1:8080";
constexpr const char* kParticipant = "/pulsar/migration-coordinator/participants/id-0000000001";
constexpr const char* kReport = R"({"brokerVersionString":"5.0.1"})";
constexpr const char* kOpenHeader = R"({"state":"OPEN","timeout":60.0,"createdAt":1.0})";
constexpr const char* kRedTopic = R"({"epoch":0,"properties":{"team":"red"}})";
constexpr const char* kSend = R"({"kind":"WRITE","segment":"segment://t/n/x/0"})";
constexpr const char* kEnd = R"({"txnId":"0_1","decision":"COMMITTED"})";
const std::string kSendStream = "/txn/segment-events/segment%3A%2F%2Ft%2Fn%2Fx%2F0";
const std::string kAckStream = "/txn/subscription-events/segment%3A%2F%2Ft%2Fn%2Fx%2F0:s";
const std::string kOne = "-00000000000000000001";

class PulsarMove : public ::testing::Test, public Scene {
 protected:
  PulsarMove() : Scene(ScopePair(Scope::kSession, Scope::kIdentity)) {
    target.traits().places_records = true;
    Give(source, kParticipant, "", {.ephemeral = true});
    Give(source, kBrokerRecord, kReport, {.ephemeral = true});
    Give(source, "/counters/producer-name/-", "", {.ephemeral = true, .sequential = true});
    Give(source, "/topics/t/n/x", kRedTopic);
  }

  static void Give(Server& server, const std::string& path, const std::string& value,
                   PutOptions options = {}) {
    ASSERT_OK(server.Put(path, value, options));
  }

  std::vector<std::string> Blockers() { return migrator.Plan(target.url()).Get()->blockers; }

  // `meanwhile` runs just before the broker answers the pause.
  absl::StatusOr<MigrationReport> Move(const std::function<void()>& meanwhile = [] {}) {
    auto report = migrator.Start(target.url());
    if (!cluster.RunUntil([&] { return Flag().pauses() || report.ready(); }) || report.ready()) {
      return report.Get();
    }
    meanwhile();
    Give(target, kBrokerRecord, kReport, {.ephemeral = true});
    EXPECT_EQ(source.Delete(kParticipant), absl::OkStatus());
    return report.Get();
  }

  void StartBridge() {
    bridge = MigratorOn(bridge_process);
    bridged = bridge->Bridge();
    ASSERT_TRUE(
        cluster.RunUntil([&] { return source.Read(internal::pulsar::kBridgePath).has_value(); }));
  }

  Interception CountWakeUps(const std::string& stream) {
    return Count(Match().To(source).Puts().At(stream + "-~"));
  }

  Interception CountIndexings(const std::string& topic) {
    return Count(Match().From(bridge_process).Puts().At(topic).Where([](const Operation& put) {
      return put.write->placement != nullptr;
    }));
  }

  Interception Count(const Match& match) {
    return cluster.Intercept(match, Fault::kNone, {.times = InterceptOptions::kAlways});
  }

  Client& bridge_process = cluster.AddProcess("bridge");
  std::optional<Migrator> bridge;
  std::optional<Future<void>> bridged;
};

TEST_F(PulsarMove, PlacesRecordsAndLeavesOutCounters) {
  Give(source, kSendStream + kOne, kEnd);
  Give(source, kSendStream + "__seq_counter__", "12345678");
  const Interception placed =
      Count(Match().To(target).Puts().At(kSendStream + kOne).Where([](const Operation& put) {
        return put.write->placement && put.write->placement->partition_key;
      }));
  const auto report = Move();
  ASSERT_OK(report);
  EXPECT_EQ(placed.count(), 1);
  EXPECT_EQ(target.Read(kSendStream + "__seq_counter__"), std::nullopt);
  EXPECT_THAT(report->left_behind, IsEmpty());
  EXPECT_THAT(report->notes, Contains(HasSubstr("migrate bridge")));
}

TEST_F(PulsarMove, AStoppedClusterIsStillPlacedAndForwarded) {
  for (const std::string root : {"/pulsar", "/loadbalance"}) {
    const std::vector<std::string> paths = source.Paths(root);
    for (auto path = paths.rbegin(); path != paths.rend(); ++path)
      source.Delete(*path).IgnoreError();
  }
  ASSERT_EQ(source.Read(internal::kPulsarRoot), std::nullopt);
  const Interception placed =
      Count(Match().To(target).Puts().At("/topics/t/n/x").Where([](const Operation& put) {
        return put.write->placement != nullptr;
      }));
  ASSERT_OK(Migrate());
  EXPECT_EQ(placed.count(), 1);
  EXPECT_THAT(ValueIn(source, internal::kPulsarFlagPath), HasSubstr("COMPLETED"));
}

TEST_F(PulsarMove, AnUnknownRecordBlocks) {
  Give(source, "/txn/leases/1", "{}");
  EXPECT_THAT(Blockers(), ElementsAre(HasSubstr("/txn/leases/1")));
}

TEST_F(PulsarMove, ABrokerOfAnotherReleaseBlocksOnlyWithScalableTopics) {
  Give(source, kBrokerRecord, R"({"brokerVersion":"5.1.0"})", {.ephemeral = true});
  EXPECT_THAT(Blockers(), ElementsAre(HasSubstr("p1:8080 (5.1.0)")));
  ASSERT_OK(source.Delete("/topics/t/n/x"));
  for (const char* parent : {"/topics/t/n", "/topics/t"}) source.Delete(parent).IgnoreError();
  EXPECT_THAT(Blockers(), IsEmpty());
}

TEST_F(PulsarMove, AnOpenTransactionBlocksUnlessABridgeRuns) {
  Give(source, "/txn/id/0_1", kOpenHeader);
  EXPECT_THAT(Blockers(), ElementsAre(HasSubstr("transactions: 0_1;")));
  StartBridge();
  EXPECT_THAT(Blockers(), IsEmpty());
}

TEST_F(PulsarMove, AcknowledgementsInTransactionsBlockUnlessABridgeRuns) {
  Give(source, kAckStream + kOne, kEnd);
  EXPECT_THAT(Blockers(), ElementsAre(HasSubstr("acknowledge in transactions")));
  StartBridge();
  EXPECT_THAT(Blockers(), IsEmpty());
}

TEST_F(PulsarMove, ATransactionThatOpensAfterThePlanFailsTheMove) {
  EXPECT_THAT(Move([&] { Give(source, "/txn/id/0_1", kOpenHeader); }),
              FailsWith(Error::kMigrationFailed, "transactions: 0_1;"));
}

TEST_F(PulsarMove, TheBridgeWakesTheStreamOfEachNewEvent) {
  StartBridge();
  ASSERT_OK(Move());
  const Interception wake_ups = CountWakeUps(kAckStream);
  cluster.Advance(10s);
  EXPECT_EQ(wake_ups.count(), 0);
  Give(target, kAckStream + kOne, kEnd);
  cluster.Advance(100ms);
  EXPECT_EQ(wake_ups.count(), 1);
  EXPECT_THAT(source.Children(internal::pulsar::kSubscriptionEvents), IsEmpty());

  bridge.reset();
  EXPECT_EQ(bridged->Get(), absl::OkStatus());
  EXPECT_EQ(source.Read(internal::pulsar::kBridgePath), std::nullopt);
}

TEST_F(PulsarMove, ALateBridgeWakesAStreamUntilItsOperationsAreApplied) {
  ASSERT_OK(Move());
  Give(target, "/txn/op/0_1" + kOne, kSend);
  const Interception wake_ups = CountWakeUps(kSendStream);
  StartBridge();
  ASSERT_TRUE(cluster.RunUntil([&] { return wake_ups.count() == 3; }));
  ASSERT_OK(target.Delete("/txn/op/0_1" + kOne));
  cluster.Advance(1min);
  EXPECT_EQ(wake_ups.count(), 3);
}

TEST_F(PulsarMove, TheBridgeIndexesEachVersionOfATopicOnce) {
  StartBridge();
  ASSERT_OK(Move());
  const Interception indexings = CountIndexings("/topics/t/n/y");
  for (const int writes : {1, 2}) {
    Give(target, "/topics/t/n/y", kRedTopic);
    cluster.Advance(1min);
    EXPECT_EQ(indexings.count(), writes);
  }
}

TEST_F(PulsarMove, TheBridgeNeverUndoesABrokersWrite) {
  StartBridge();
  ASSERT_OK(Move());
  Interception held = cluster.Intercept(Match().From(bridge_process).Puts().At("/topics/t/n/y"),
                                        Fault::kHoldRequest);
  Give(target, "/topics/t/n/y", kRedTopic);
  ASSERT_TRUE(cluster.RunUntil([&] { return held.count() == 1; }));
  const std::string split = R"({"epoch":1,"properties":{"team":"red"}})";
  Give(target, "/topics/t/n/y", split);
  const Interception indexings = CountIndexings("/topics/t/n/y");
  held.Release();
  cluster.Advance(1min);
  EXPECT_EQ(ValueIn(target, "/topics/t/n/y"), split);
  EXPECT_GE(indexings.count(), 1);
}

TEST_F(PulsarMove, TheBridgeOutlivesItsSessions) {
  StartBridge();
  ASSERT_OK(Move());
  cluster.Advance(1s);
  cluster.ExpireSession(bridge_process);
  const Interception wake_ups = CountWakeUps(kSendStream);
  Give(target, "/txn/op/0_1" + kOne, kSend);
  cluster.Advance(1min);
  EXPECT_GT(wake_ups.count(), 10);
  EXPECT_FALSE(bridged->ready());
}

TEST_F(PulsarMove, ABridgeIsRefusedBesideAnotherAndWithoutPulsar) {
  StartBridge();
  EXPECT_THAT(migrator.Bridge().Get(), FailsWith(Error::kMigrationFailed, "another bridge"));
  EXPECT_THAT(MigratorOn(admin, target.url()).Bridge().Get(),
              FailsWith(Error::kMigrationFailed, "Pulsar does not use"));
}

TEST_F(PulsarMove, RetireCountsABrokerUntilItHasTheNewUrl) {
  ASSERT_OK(source.Delete("/topics/t/n/x"));
  Give(source, "/ledgers/cookies/b1:3181", "cookie");
  ASSERT_OK(Move());
  const auto retirement = [&] { return *migrator.CheckRetirement().Get(); };
  EXPECT_THAT(retirement().clients, ElementsAre(StartsWith("Pulsar broker p1:8080")));

  ASSERT_OK(source.Delete(kBrokerRecord));
  Give(source, kParticipant, "", {.ephemeral = true});
  EXPECT_THAT(retirement().clients, ElementsAre(HasSubstr("started with the old URL")));

  ASSERT_OK(source.Delete(kParticipant));
  EXPECT_THAT(retirement().clients, IsEmpty());
  EXPECT_THAT(retirement().unknown, Contains(HasSubstr("1 broker and 0 bookies")));
  EXPECT_THAT(retirement().unknown, Contains(HasSubstr("not running (b1:3181)")));
}

TEST_F(PulsarMove, RetireNamesAWritePastThePauseUnlessItIsAStatistic) {
  Give(source, "/loadbalance/bundle-data/t/n/0", "{}");
  ASSERT_OK(Move());
  ASSERT_OK(source.Delete("/loadbalance/bundle-data/t/n/0"));
  Give(source, "/topics/t/n/x/segments/0/load", R"({"msgRateIn":1.0})");
  Give(source, "/topics/t/n/x", R"({"epoch":1})");
  EXPECT_THAT(migrator.CheckRetirement().Get()->changed, ElementsAre("/topics/t/n/x"));
}

}  // namespace
}  // namespace metastore::testing
