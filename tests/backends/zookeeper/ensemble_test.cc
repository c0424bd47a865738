// Real ensembles: servers that fail, join and leave.
#include <metastore/ensemble.h>
#include <metastore/resource_lock.h>

#include "conformance/fixture.h"
#include "tests/harness/failover.h"
#include "tests/harness/launched_server.h"

namespace metastore::testing {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Not;
using namespace std::chrono_literals;

std::vector<std::int64_t> IdsOf(const Ensemble& ensemble) {
  std::vector<std::int64_t> ids;
  for (const EnsembleServer& server : ensemble.servers) ids.push_back(server.id);
  return ids;
}

class EnsembleTest : public ::testing::Test {
 protected:
  void Start(int nodes, std::map<std::string, std::string> settings = {}) {
    settings["forceSync"] = "no";  // only processes die here, not their machine
    servers_ = Must(LaunchedServer::Start("zookeeper", nodes, settings));
    options_.timeout = kPatience;
    options_.session_timeout = kPatience;
  }
  std::string UrlOf(int node) { return "zk://" + servers_->Address(node); }
  Options AsSuperUser(const std::string& url) const {
    Options options = options_;
    options.credentials[url].username = "super";
    options.credentials[url].password = "secret";
    return options;
  }
  int NodeOf(SessionId session) {
    return std::stoi(Must(servers_->Call("node_of", {std::to_string(session)})));
  }
  static SessionId SessionOf(const Store& store) {
    return Must(store.Put("/probe", "", {.ephemeral = true})).stat.session;
  }
  // Returns once the store's server has every change, and the store has heard of them.
  static void CatchUp(const Store& store) {
    const Recorder<Event> events;
    const Subscription watch = Must(store.Watch("/sentinel", events));
    EXPECT_TRUE(Eventually([&] {
      store.Put("/sentinel", "").Get().IgnoreError();
      return events.Saw({EventType::kModified, "/sentinel"});
    }));
  }

  std::unique_ptr<LaunchedServer> servers_;
  Options options_;
};

TEST_F(EnsembleTest, KillingEachServerInTurnUnderLoadLosesNothing) {
  Start(3);
  CheckFailover(*servers_);
}

TEST_F(EnsembleTest, ClientsKeepTheirLocksUntilNoServerOfTheUrlIsLeft) {
  Start(3);
  const std::string url = servers_->NewUrl();
  const Store store = Must(Connect(url, options_));
  const Store pinned = Must(Connect(url + "?follow_ensemble=false", options_));
  const Recorder<SessionEventType> events;
  const Subscription subscription = RecordSessionEvents(store, events);
  const LockManager locks(store);
  const ResourceLock lock = Must(locks.Acquire("/lock", "me"));
  const Token token = lock.ValidToken().value();

  std::int64_t version = Must(ReadEnsemble(url, options_)).version;
  for (int old_node = 0; old_node < 3; ++old_node) {
    const std::string node = Must(servers_->Call("add_node"));
    const std::string via = UrlOf(old_node);
    Must(AddToEnsemble(via, {Must(servers_->Call("member", {node}))}, AsSuperUser(via)));
    const Ensemble after = Must(RemoveFromEnsemble(via, {old_node + 1}, AsSuperUser(via)));
    EXPECT_THAT(IdsOf(after), ElementsAre(old_node + 2, old_node + 3, old_node + 4));
    EXPECT_EQ(after.servers.back().client_address, servers_->Address(std::stoi(node)));
    EXPECT_GT(after.version, std::exchange(version, after.version));
    CatchUp(store);
    Must(servers_->Kill(old_node));
  }

  CatchUp(store);
  Must(lock.Put("/guarded", ""));
  EXPECT_EQ(lock.ValidToken(), token);
  EXPECT_THAT(events.items(), Not(Contains(SessionEventType::kSessionLost)));
  EXPECT_EQ(Outcome(pinned.Get("/lock", {.timeout = 1s})), Error::kUnavailable);
}

TEST_F(EnsembleTest, ALaterSessionGoesToMembersThatTheUrlDoesNotName) {
  Start(3);
  options_.session_timeout = 4s;
  const Store store = Must(Connect(UrlOf(0) + "/store", options_));
  const Recorder<SessionEventType> events;
  const Subscription subscription = RecordSessionEvents(store, events);
  const SessionId first = SessionOf(store);

  Must(servers_->Kill());
  ASSERT_TRUE(events.Awaits(SessionEventType::kSessionLost));
  Must(servers_->Restart(1));
  Must(servers_->Restart(2));
  EXPECT_TRUE(events.Awaits(SessionEventType::kSessionReestablished));
  EXPECT_NE(SessionOf(store), first);
}

TEST_F(EnsembleTest, ASessionLeavesAFrozenServerInTime) {
  Start(3, {{"syncLimit", "8"}});
  options_.session_timeout = 24s;
  const Store store = Must(Connect(servers_->NewUrl(), options_));
  const SessionId session = SessionOf(store);
  const int frozen = NodeOf(session);
  ASSERT_GE(frozen, 0);

  Must(servers_->Freeze(frozen));
  Must(store.Get("/probe", {.fresh = true}));
  CatchUp(store);
  EXPECT_EQ(SessionOf(store), session);
}

TEST_F(EnsembleTest, AServerWithoutItsQuorumAnswersNoHeartbeatOrFreshRead) {
  // The follower goes on serving reads for a minute.
  Start(3, {{"syncLimit", "120"}});
  const int leader = servers_->Leader();
  const int follower = (leader + 1) % 3;
  const std::string url = UrlOf(follower) + "/store?follow_ensemble=false";
  const Store reader = Must(Connect(url, options_));
  options_.session_timeout = 4s;
  const Store store = Must(Connect(url, options_));
  const LockManager locks(store);
  const ResourceLock lock = Must(locks.Acquire("/lock", "me"));

  Must(servers_->Freeze(leader));
  EXPECT_TRUE(Must(reader.Get("/lock")));
  EXPECT_FALSE(reader.Get("/lock", {.fresh = true, .timeout = 1s}).Get().ok());
  EXPECT_TRUE(Eventually([&] { return !lock.ValidToken(); }, 4s));
  Must(servers_->Thaw(leader));
}

TEST_F(EnsembleTest, AStoreReadsItsOwnWritesBehindALoadBalancer) {
  Start(3);
  // The relay gives each of the store's two connections another server.
  const std::string url = Must(servers_->Call("relayed_url")) + "?follow_ensemble=false";
  const Store store = Must(Connect(url, options_));
  for (int i = 0; i < 200; ++i) {
    Must(store.Put("/counter", std::to_string(i)));
    ASSERT_EQ(Must(store.Get("/counter")).value_or(Record()).value, std::to_string(i));
  }
}

TEST_F(EnsembleTest, AChangeThatCannotWorkIsRefusedAndChangesNothing) {
  Start(3);
  const std::string url = UrlOf(0);
  const Options super_user = AsSuperUser(url);
  const Ensemble before = Must(ReadEnsemble(url, options_));
  const auto absent = [&](int node) {
    return Must(servers_->Call("member", {std::to_string(node)}));
  };

  EXPECT_EQ(ErrorOf(RemoveFromEnsemble(url, {3}, options_)), Error::kPermissionDenied);
  EXPECT_EQ(ErrorOf(RemoveFromEnsemble(url, {3, 9}, super_user)), Error::kNotFound);
  EXPECT_EQ(ErrorOf(RemoveFromEnsemble(url, {1, 2, 3}, super_user)), Error::kInvalidArgument);
  EXPECT_EQ(ErrorOf(AddToEnsemble(url, {"4=127.0.0.1:1:2"}, super_user)), Error::kInvalidArgument);
  EXPECT_EQ(ErrorOf(AddToEnsemble(url, {absent(3), absent(4), absent(5)}, super_user)),
            Error::kUnavailable);
  EXPECT_EQ(ErrorOf(ReadEnsemble("memory:", options_)), Error::kInvalidArgument);

  const Ensemble after = Must(ReadEnsemble(url, options_));
  EXPECT_THAT(IdsOf(after), ElementsAre(1, 2, 3));
  EXPECT_EQ(after.version, before.version);
}

TEST_F(EnsembleTest, AStandaloneServerHasNoEnsemble) {
  Start(1);
  EXPECT_EQ(ErrorOf(ReadEnsemble(UrlOf(0), options_)), Error::kUnsupported);
}

}  // namespace
}  // namespace metastore::testing
