#include <metastore/testing/cluster.h>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Not;
using Kind = Operation::Kind;

class ClusterTest : public ::testing::TestWithParam<Scope> {
 protected:
  ClusterTest() { cluster.RunUntilIdle(); }

  bool like_oxia() const { return GetParam() == Scope::kIdentity; }

  std::string Stored(std::string_view path) const {
    const std::optional<Record> record = cluster.Read(path);
    return record ? record->value : "absent";
  }

  std::string SeenByAnn(std::string_view path, bool fresh = false) {
    const std::optional<Record> record = ann.store().Get(path, {.fresh = fresh}).Get().value();
    return record ? record->value : "absent";
  }

  Subscription WatchForAnn(std::string_view path) {
    const auto record = [this](const Event& event) { events.push_back(event); };
    return ann.store().Watch(path, record).Get().value();
  }

  Subscription FollowAnnsSession() {
    return ann.store().OnSessionEvent([this](const auto& event) { session.push_back(event.type); });
  }

  static void Hold(Client& client, std::string_view path) {
    ASSERT_TRUE(client.store().Put(path, client.name(), {.ephemeral = true}).Get().ok());
  }

  void PutFromOutside(std::string_view path, std::string value) {
    ASSERT_TRUE(cluster.server().Put(path, std::move(value)).ok());
  }

  std::vector<Event> events;
  std::vector<SessionEventType> session;
  Cluster cluster{{.scope = GetParam()}};
  Client& ann = cluster.AddClient("ann");
  Client& bob = cluster.AddClient("bob");
};

INSTANTIATE_TEST_SUITE_P(, ClusterTest, ::testing::Values(Scope::kSession, Scope::kIdentity),
                         [](const auto& scope) {
                           return scope.param == Scope::kSession ? "Session" : "Identity";
                         });

std::vector<std::string> TraceOfARace(std::uint64_t seed, Scope scope) {
  std::vector<std::string> trace;
  Cluster cluster({.seed = seed, .scope = scope, .min_latency = 0ms, .max_latency = 20ms});
  cluster.Trace([&](std::string_view line) { trace.emplace_back(line); });
  const std::vector<Client*> clients = {&cluster.AddClient("a"), &cluster.AddClient("b")};
  for (int round = 0; round < 30; ++round) {
    for (Client* client : clients) {
      client->store().Put("/q/n-", "", {.ephemeral = true, .sequential = true}).Detach();
    }
    Client& victim = *clients[cluster.Random() % clients.size()];
    if (round % 3 == 0) cluster.ExpireSession(victim);
    if (round % 3 == 1) cluster.Partition(victim, Outage::kReported);
    cluster.Advance(1s);
    cluster.Heal(victim);
  }
  return trace;
}

TEST(ClusterSeedTest, ASeedAlwaysGivesTheSameRunAndAnotherSeedAnother) {
  for (const Scope scope : {Scope::kSession, Scope::kIdentity}) {
    const std::vector<std::string> trace = TraceOfARace(7, scope);
    EXPECT_GT(trace.size(), 200);
    EXPECT_EQ(TraceOfARace(7, scope), trace);
    EXPECT_NE(TraceOfARace(8, scope), trace);
  }
}

TEST_P(ClusterTest, HeartbeatsKeepASessionButNotTheClusterBusy) {
  Hold(ann, "/up");
  const Time start = cluster.Now();
  cluster.Advance(2h);
  EXPECT_EQ(cluster.Now() - start, 2h);
  cluster.RunUntilIdle();
  EXPECT_LT(cluster.Now() - start, 2h + 1s);
  EXPECT_EQ(cluster.OwnerOf("/up"), "ann");
}

TEST_P(ClusterTest, RunUntilStopsAtItsConditionOrItsLimit) {
  const Time start = cluster.Now();
  cluster.After(5s, [&] { PutFromOutside("/a", "1"); });
  const auto written = [&] { return Stored("/a") == "1"; };

  EXPECT_FALSE(cluster.RunUntil(written, 2s));
  EXPECT_EQ(cluster.Now() - start, 2s);
  EXPECT_TRUE(cluster.RunUntil(written));
  EXPECT_EQ(cluster.Now() - start, 5s);
}

TEST_P(ClusterTest, ACallbackMayBlockAndTheNextOneWaitsForIt) {
  std::vector<std::string> order;
  ann.store().Put("/a", "1").OnReady([&](auto) {
    ann.store().Get("/a").OnReady([&](auto) { order.emplace_back("second"); });
    order.push_back("first saw " + SeenByAnn("/a") + SeenByAnn("/a"));
  });
  cluster.RunUntilIdle();
  EXPECT_THAT(order, ElementsAre("first saw 11", "second"));
}

TEST_P(ClusterTest, AGetThatCanNeverCompleteAborts) {
  cluster.Pause(ann);
  EXPECT_DEATH(SeenByAnn("/a"), "still waiting");
}

TEST_P(ClusterTest, ServersHaveTheirOwnData) {
  Server& other = cluster.AddServer("other", Scope::kIdentity);
  Hold(cluster.AddClient("cat", other.url()), "/a/b");

  EXPECT_EQ(other.OwnerOf("/a/b"), "cat");
  EXPECT_THAT(other.Paths("/a"), ElementsAre("/a", "/a/b"));
  EXPECT_EQ(Stored("/a/b"), "absent");
}

TEST_P(ClusterTest, TheScopeDecidesHowVersionsAndOwnersBehave) {
  std::vector<EventType> changes;
  Hold(ann, "/a");
  const Version first = cluster.Read("/a")->stat.version;
  cluster.OnWrite([&](const AppliedWrite& write) { changes.push_back(write.type); });

  Hold(bob, "/a");
  EXPECT_EQ(cluster.OwnerOf("/a"), "bob");
  EXPECT_EQ(cluster.Read("/a")->stat.version == first, !like_oxia());
  const std::vector<EventType> expected =
      like_oxia() ? std::vector{EventType::kModified}
                  : std::vector{EventType::kDeleted, EventType::kCreated};
  EXPECT_EQ(changes, expected);

  PutFromOutside("/a", "plain");
  EXPECT_EQ(cluster.OwnerOf("/a"), like_oxia() ? "" : "bob");
}

TEST_P(ClusterTest, OnlyWithTwoStepsCanALowerNumberAppearAfterAHigher) {
  auto held = cluster.Intercept(Match().From(ann).Puts().Within("/q"), Fault::kHoldRequest);
  auto anns = ann.store().Put("/q/n-", "", {.sequential = true});
  cluster.RunUntilIdle();
  const std::string bobs = bob.store().Put("/q/n-", "", {.sequential = true}).Get()->path;
  held.Release();
  EXPECT_EQ(anns.Get()->path < bobs, like_oxia());
}

TEST_P(ClusterTest, AnExpiredSessionsRecordsMayLingerIntoTheNext) {
  const Subscription following = FollowAnnsSession();
  Hold(ann, "/up");
  cluster.ExpireSession(ann, {.linger = true});
  cluster.Advance(5s);

  EXPECT_THAT(session, Contains(SessionEventType::kSessionReestablished));
  const Stat stat = ann.store().Get("/up").Get()->value().stat;
  EXPECT_FALSE(stat.in_this_session);
  EXPECT_EQ(stat.created_by_self, like_oxia());
  cluster.Sweep();
  EXPECT_EQ(Stored("/up"), "absent");
}

TEST_P(ClusterTest, OnlyOxiaAppliesTheLateWriteOfADeadSession) {
  auto late = cluster.Intercept(Match().Puts().At("/a"), Fault::kLandLate);
  EXPECT_EQ(ErrorOf(ann.store().Put("/a", "1").Get()), Error::kOutcomeUnknown);
  cluster.ExpireSession(ann);
  late.Release();
  EXPECT_EQ(Stored("/a"), like_oxia() ? "1" : "absent");
}

TEST_P(ClusterTest, ASilentPartitionDelaysMessages) {
  cluster.Partition(ann);
  auto put = ann.store().Put("/a", "1");
  cluster.Advance(2s);
  EXPECT_EQ(Stored("/a"), "absent");
  cluster.Heal(ann);
  EXPECT_TRUE(put.Get().ok());
}

TEST_P(ClusterTest, AReportedPartitionKeepsTheSessionAndEndsInAResync) {
  const Subscription following = FollowAnnsSession();
  const Subscription watching = WatchForAnn("/a");
  cluster.Partition(ann, Outage::kReported);
  PutFromOutside("/a", "1");
  cluster.Advance(1s);
  cluster.Heal(ann);
  cluster.Advance(1s);

  EXPECT_THAT(session,
              ElementsAre(SessionEventType::kConnectionLost, SessionEventType::kReconnected));
  EXPECT_THAT(events, ElementsAre(Event{EventType::kResync, "/a"}));
}

TEST_P(ClusterTest, APartitionFromOneServerSparesTheOthers) {
  cluster.Partition(ann, cluster.AddServer("other", GetParam()));
  EXPECT_TRUE(ann.store().Put("/a", "1").Get().ok());
}

TEST_P(ClusterTest, APausedClientLosesItsSessionAndLearnsOfItWhenItResumes) {
  const Subscription following = FollowAnnsSession();
  Hold(ann, "/up");
  cluster.Pause(ann);
  cluster.Advance(31s);
  EXPECT_EQ(Stored("/up"), "absent");
  EXPECT_THAT(session, IsEmpty());

  cluster.Resume(ann);
  cluster.Advance(5s);
  EXPECT_THAT(session, Contains(SessionEventType::kSessionLost));
}

TEST_P(ClusterTest, AKilledClientsDestructorsNeitherHangNorReachTheServer) {
  Client& process = cluster.AddProcess("cat");
  std::optional<Store> store = Connect("memory:main", process.options()).Get().value();
  ASSERT_TRUE(store->Put("/up", "", {.ephemeral = true}).Get().ok());
  auto unsent = store->Put("/unsent", "");

  cluster.Kill(process);
  cluster.Advance(1s);
  EXPECT_FALSE(unsent.ready());
  store.reset();
  EXPECT_EQ(cluster.OwnerOf("/up"), "cat");
  cluster.Advance(30s);
  EXPECT_EQ(Stored("/up"), "absent");
  EXPECT_EQ(Stored("/unsent"), "absent");
}

TEST_P(ClusterTest, AStoppedServerExpiresNothingAndGivesAWholeTimeoutAfterwards) {
  Hold(ann, "/up");
  cluster.Kill(ann);
  cluster.server().Stop();
  cluster.Advance(5min);
  cluster.server().Start();
  cluster.Advance(29s);
  EXPECT_EQ(cluster.OwnerOf("/up"), "ann");
  cluster.Advance(2s);
  EXPECT_EQ(Stored("/up"), "absent");
  EXPECT_TRUE(bob.store().Put("/a", "1").Get().ok());
}

TEST_P(ClusterTest, EachFaultDoesWhatItsNameSays) {
  struct Case {
    Fault fault;
    bool applied, answered, applied_after_release;
    Error error;
  };
  int number = 0;
  for (const Case& each : {Case{Fault::kNone, true, true, true, Error::kNone},
                           Case{Fault::kFail, false, true, false, Error::kPermissionDenied},
                           Case{Fault::kLoseRequest, false, true, false, Error::kOutcomeUnknown},
                           Case{Fault::kLoseReply, true, true, true, Error::kOutcomeUnknown},
                           Case{Fault::kHoldRequest, false, false, true, Error::kNone},
                           Case{Fault::kHoldReply, true, false, true, Error::kNone},
                           Case{Fault::kLandLate, false, true, true, Error::kOutcomeUnknown}}) {
    const std::string path = "/" + std::to_string(number++);
    SCOPED_TRACE(path);
    auto fault =
        cluster.Intercept(Match().Puts().At(path), each.fault, {.error = Error::kPermissionDenied});
    auto put = ann.store().Put(path, "1");
    cluster.RunUntilIdle();
    EXPECT_EQ(Stored(path) == "1", each.applied);
    EXPECT_EQ(put.ready(), each.answered);

    fault.Release();
    EXPECT_EQ(ErrorOf(put.Get()), each.error);
    EXPECT_EQ(Stored(path) == "1", each.applied_after_release);
    EXPECT_EQ(cluster.WriteCount(ann, path), 1);
  }
}

TEST_P(ClusterTest, AnInterceptionSkipsAndCountsOnlyWhatItMatches) {
  const Interception fault = cluster.Intercept(Match().From(ann).Of(Kind::kChildren), Fault::kFail,
                                               {.times = 2, .skip = 1, .error = Error::kInternal});
  std::vector<bool> listed;
  for (int i = 0; i < 4; ++i) {
    EXPECT_TRUE(bob.store().Children("/").Get().ok());
    listed.push_back(ann.store().Children("/").Get().ok());
  }
  EXPECT_THAT(listed, ElementsAre(true, false, false, true));
  EXPECT_EQ(fault.count(), 2);
}

TEST_P(ClusterTest, DropNextReplySparesTheWritesThatOpenASession) {
  Client& cat = cluster.AddClient("cat");
  cluster.DropNextReply(cat);
  EXPECT_EQ(ErrorOf(cat.store().Put("/a", "1").Get()), Error::kOutcomeUnknown);
  EXPECT_EQ(Stored("/a"), "1");
  EXPECT_EQ(cluster.WriteCount(cat), 1);
}

TEST_P(ClusterTest, NotificationsCanBeHeldOrLost) {
  PutFromOutside("/a", "0");
  const Subscription watching = WatchForAnn("/a");
  const auto heard_after = [&](void (Cluster::*fault)(Client&), bool resync) {
    events.clear();
    (cluster.*fault)(ann);
    PutFromOutside("/a", "1");
    cluster.RunUntilIdle();
    EXPECT_THAT(events, IsEmpty());
    cluster.RestoreNotifications(ann, resync);
    cluster.RunUntilIdle();
    return events;
  };

  EXPECT_THAT(heard_after(&Cluster::HoldNotifications, true),
              ElementsAre(Event{EventType::kModified, "/a"}));
  EXPECT_THAT(heard_after(&Cluster::DropNotifications, true),
              ElementsAre(Event{EventType::kResync, "/a"}));
  EXPECT_THAT(heard_after(&Cluster::DropNotifications, false), IsEmpty());
}

TEST_P(ClusterTest, ALaggingReplicaCatchesUpForFreshReadsAndOwnWrites) {
  PutFromOutside("/d/old", "0");
  const Subscription watching = WatchForAnn("/d");
  cluster.LagReads(ann);
  PutFromOutside("/d/new", "1");
  ASSERT_TRUE(cluster.server().Delete("/d/old").ok());

  EXPECT_EQ(SeenByAnn("/d/new"), "absent");
  EXPECT_THAT(ann.store().Children("/d").Get().value(), ElementsAre("old"));
  EXPECT_THAT(events, IsEmpty());
  EXPECT_EQ(SeenByAnn("/d/new", /*fresh=*/true), "1");
  cluster.RunUntilIdle();
  EXPECT_THAT(events, Not(IsEmpty()));

  PutFromOutside("/d/new", "2");
  EXPECT_EQ(SeenByAnn("/d/new"), "1");
  Hold(ann, "/mine");
  EXPECT_EQ(SeenByAnn("/d/new"), "2");
}

TEST_P(ClusterTest, AHookMayKillTheWriterBeforeItsReply) {
  cluster.OnWrite([&](const AppliedWrite& write) {
    if (write.client == "ann" && write.path == "/a") cluster.Kill(ann);
  });
  auto put = ann.store().Put("/a", "1");
  cluster.Advance(1min);
  EXPECT_EQ(Stored("/a"), "1");
  EXPECT_FALSE(put.ready());
}

TEST(ClusterEndTest, EveryCallCompletesWhateverFaultsAreLeft) {
  std::vector<Future<Written>> puts;
  {
    Cluster cluster;
    std::vector<Client*> clients;
    for (const char* name : {"held", "cut", "paused", "killed"}) {
      clients.push_back(&cluster.AddClient(name));
    }
    cluster.RunUntilIdle();
    cluster.Intercept(Match().Puts(), Fault::kHoldReply, {.times = InterceptOptions::kAlways});
    for (Client* client : clients) puts.push_back(client->store().Put("/a", ""));
    cluster.RunUntilIdle();
    cluster.Partition(*clients[1]);
    cluster.Pause(*clients[2]);
    cluster.Kill(*clients[3]);
    cluster.server().Stop(Outage::kSilent);
  }
  for (const Future<Written>& put : puts) EXPECT_TRUE(put.ready());
}

}  // namespace
}  // namespace metastore::testing
