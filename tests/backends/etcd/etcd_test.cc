// What is particular to etcd.

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "backends/etcd/connection.h"
#include "backends/etcd/layout.h"
#include "conformance/bare_session.h"
#include "tests/harness/launched_server.h"

namespace metastore::testing {

namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

Write Ephemeral(std::string path) {
  Write write = Write::Put(std::move(path), "");
  write.ephemeral = true;
  return write;
}

class EtcdTest : public ::testing::Test {
 protected:
  static void SetUpTestSuite() { server = Must(LaunchedServer::Start("etcd")); }
  static void TearDownTestSuite() { server.reset(); }

  static void Etcdctl(const std::vector<std::string>& words) {
    Must(server->Call("etcdctl", words));
  }
  std::string Key(const std::string& path) const { return Must(Url::Parse(url)).path + path; }

  inline static std::unique_ptr<LaunchedServer> server;
  const std::string url = server->NewUrl();
};

TEST_F(EtcdTest, ASessionWhoseLeaseIsGoneCannotWrite) {
  BareSession witness(url, Options());
  witness.Put("/kept");
  Write sequential = Write::Put("/queue/", "");
  sequential.sequential = true;

  for (const Write& write :
       {Write::Put("/a", ""), Ephemeral("/a"), Write::Delete("/kept"), sequential}) {
    BareSession dead(url, Options());
    Etcdctl({"lease", "revoke", fmt::format("+{:x}", dead.info().id)});
    EXPECT_EQ(ErrorOf(dead.Apply(write)), Error::kSessionLost) << write.path;
  }
  EXPECT_THAT(Must(witness.Call(&Backend::Children, "/", true)), ElementsAre(".metastore", "kept"));
}

TEST_F(EtcdTest, AHeartbeatLearnsThatTheLeaseIsGone) {
  BareSession session(url, Options());
  Etcdctl({"lease", "revoke", fmt::format("+{:x}", session.info().id)});
  EXPECT_EQ(Outcome(session.Call(&Backend::Heartbeat)), Error::kSessionLost);
}

TEST_F(EtcdTest, AVersionNeverMatchesARecordThatWasCreatedAgain) {
  BareSession session(url, Options());
  Write stale = Write::Put("/a", "stale");
  stale.if_version = session.Put("/a").stat.version;
  Must(session.Apply(Write::Delete("/a")));
  session.Put("/a");

  EXPECT_EQ(ErrorOf(session.Apply(stale)), Error::kBadVersion);
}

TEST_F(EtcdTest, OneBatchCannotGiveAnEphemeralRecordAChild) {
  BareSession session(url, Options());
  const std::vector<Error> outcomes = session.Apply({Ephemeral("/a"), Write::Put("/a/b", "")});
  EXPECT_EQ(std::ranges::count(outcomes, Error::kNone), 1);
}

TEST_F(EtcdTest, AWatchThatMissedCompactedHistoryResyncsAndGoesOn) {
  BareSession session(url, Options());
  Must(session.Call(&Backend::Watch, "/quiet"));
  Must(session.Call(&Backend::Watch, "/busy"));
  session.Put("/elsewhere");
  const std::int64_t revision = session.Put("/busy").stat.revision;
  ASSERT_TRUE(session.events().Awaits({EventType::kCreated, "/busy"}));
  Etcdctl({"compaction", "--physical", std::to_string(revision)});

  Must(server->Kill());
  Must(server->Restart());
  ASSERT_TRUE(session.events().Awaits({EventType::kResync, "/quiet"}));
  session.Put("/quiet");
  Must(session.Call(&Backend::FlushWatches));

  EXPECT_THAT(session.events().items(),
              ElementsAre(Event{EventType::kCreated, "/busy"}, Event{EventType::kResync, "/quiet"},
                          Event{EventType::kCreated, "/quiet"}));
}

TEST_F(EtcdTest, ListingChildrenDoesNotReadTheirSubtrees) {
  BareSession session(url, Options());
  constexpr int kKeys = 9000;
  const std::vector<std::string> names = {"a", "a-b", "b"};
  for (int next = 0; next < kKeys;) {
    std::vector<Write> writes;
    for (; writes.size() < 1000; ++next) {
      writes.push_back(Write::Put(fmt::format("/p/{}/{:0100}", names[next % 3], next), ""));
    }
    ASSERT_THAT(session.Apply(std::move(writes)), Each(Error::kNone));
  }
  const auto bytes_sent = [] {
    return std::stoll(Must(server->Call("metric", {"etcd_network_client_grpc_sent_bytes_total"})));
  };

  const std::int64_t before = bytes_sent();
  EXPECT_EQ(Must(session.Call(&Backend::Children, "/p", true)), names);
  EXPECT_LT(bytes_sent() - before, kKeys * 100 / 10);
}

TEST_F(EtcdTest, ADeleteRefusesChildrenWhetherOrNotItLooksFirst) {
  BareSession session(url, Options());
  Write compared = Write::Delete("/a");
  compared.if_version = session.Put("/a").stat.version;
  session.Put("/a/b");
  EXPECT_EQ(ErrorOf(session.Apply(compared)), Error::kNotEmpty);

  std::vector<Write> deletes = {Write::Delete("/a")};
  for (int i = 0; i < 300; ++i) deletes.push_back(Write::Delete("/" + std::to_string(i)));
  const std::vector<Error> outcomes = session.Apply(deletes);
  EXPECT_EQ(outcomes.front(), Error::kNotEmpty);
  EXPECT_EQ(std::ranges::count(outcomes, Error::kNotFound), 300);
}

TEST_F(EtcdTest, SequencesGoOnPastPulsarsNumbersAndPastTakenNames) {
  // Pulsar draws 0, 1 and 2 by three puts on the parent.
  for (int i = 0; i < 3; ++i) Etcdctl({"put", Key("/ids"), ""});
  BareSession session(url, Options());
  Write draw = Write::Put("/ids/", "drawn");
  draw.sequential = true;

  EXPECT_EQ(session.Scan("/ids").at("/ids").next_sequence, 3);
  EXPECT_EQ(Must(session.Apply(draw)).path, "/ids/0000000003");

  session.Put("/ids/0000000004", "taken");
  EXPECT_GT(Must(session.Apply(draw)).path, "/ids/0000000004");
  EXPECT_EQ(session.Get("/ids/0000000004").value().value, "taken");
}

TEST_F(EtcdTest, AdvancingASequenceTakesOneWriteHoweverFar) {
  BareSession session(url, Options());
  const std::int64_t before = session.Put("/ids").stat.revision;
  Must(session.Call(&Backend::AdvanceSequence, "/ids", 9'000'000'000));

  EXPECT_EQ(Must(session.Call(&Backend::NextSequence, "/ids")), 9'000'000'000);
  // Other tests' leases may run out meanwhile, each with a revision of its own.
  EXPECT_LT(session.Put("/ids").stat.revision, before + 10);
}

TEST_F(EtcdTest, ADamagedCounterIsReportedAndGoesWithItsParent) {
  BareSession session(url, Options());
  session.Put("/ids");
  Etcdctl({"put", Key("/.metastore/etcd/sequences-v1/ids"), "many"});
  EXPECT_EQ(Outcome(session.Call(&Backend::NextSequence, "/ids")), Error::kCorrupt);

  Must(session.Apply(Write::Delete("/ids")));
  EXPECT_EQ(Must(session.Call(&Backend::NextSequence, "/ids")), 0);
}

TEST_F(EtcdTest, APrefixDoesNotSeeOneThatStartsWithIt) {
  Must(Must(Connect(url + "-other")).Put("/a", ""));
  EXPECT_THAT(Must(Must(Connect(url)).Children("/")), IsEmpty());
}

TEST_F(EtcdTest, AConnectionThatIsGivenUpBeforeTheServerGreetsLeavesNoSocket) {
  const auto descriptors = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  };
  const Store witness = Must(Connect(url));
  const auto before = descriptors();

  Must(server->Freeze());
  for (int i = 0; i < 5; ++i) {
    const ReadOptions briefly = {.timeout = std::chrono::milliseconds(200)};
    EXPECT_EQ(Outcome(Must(Open(url)).Get("/a", briefly)), Error::kUnavailable);
  }
  Must(server->Thaw());

  EXPECT_TRUE(Eventually([&] { return descriptors() <= before; }, kPatience / 4));
}

TEST(EtcdLimitsTest, BatchesShrinkToFitAStricterServer) {
  const auto server = Must(LaunchedServer::Start("etcd", 1, {{"max_txn_ops", "16"}}));
  BareSession session(server->NewUrl(), Options());
  std::vector<std::string> paths;
  std::vector<Write> writes;
  for (int i = 0; i < 60; ++i) {
    paths.push_back("/" + std::to_string(i));
    writes.push_back(Write::Put(paths.back(), ""));
    writes.push_back(Write::Put("/queue/", ""));
    writes.back().sequential = true;
  }

  EXPECT_THAT(session.Apply(writes), Each(Error::kNone));
  for (const auto& found : Must(session.Call(&Backend::Get, paths, true))) EXPECT_TRUE(Must(found));
}

// Walks sorted `keys` as etcd would serve them. `counted` adds up the keys of the ranges asked for.
std::vector<std::string> Walk(const std::vector<std::string>& keys, std::int64_t page,
                              std::int64_t& counted) {
  std::vector<std::string> visited;
  for (internal::etcd::KeyWalk walk("/p/"); !walk.done();) {
    const auto first = std::ranges::lower_bound(keys, walk.from());
    const std::int64_t count = std::ranges::lower_bound(keys, walk.end()) - first;
    counted += count;
    visited.insert(visited.end(), first, first + std::min(count, page));
    count > page ? walk.ResumeAt(visited.back() + '\0', count) : walk.FinishRange();
  }
  return visited;
}

TEST(EtcdErrorsTest, AMemberThatDiesInAHandshakeHasRefusedNoCredentials) {
  using internal::etcd::Effect;
  using internal::etcd::Explain;
  for (const std::string cause : {"Endpoint read failed", "Ssl handshake failed"}) {
    internal::rpc::Status status(internal::rpc::Code::kUnavailable,
                                 "failed to connect to all addresses; last error: " + cause);
    EXPECT_EQ(ErrorOf(Explain(status, "m", Effect::kReads, false)), Error::kUnavailable);
    status.tls = true;
    EXPECT_EQ(ErrorOf(Explain(status, "m", Effect::kReads, false)), Error::kUnauthenticated);
    EXPECT_EQ(ErrorOf(Explain(status, "m", Effect::kReads, true)), Error::kUnavailable);
    EXPECT_EQ(ErrorOf(Explain(status, "m", Effect::kWrites, true)), Error::kUnavailable);
    status.sent = 1;
    EXPECT_EQ(ErrorOf(Explain(status, "m", Effect::kWrites, true)), Error::kOutcomeUnknown);
  }
}

TEST(KeyWalkTest, VisitsEachKeyOnceWithoutCountingAllTheRestForEachPage) {
  constexpr std::int64_t kKeys = 300'000;
  constexpr std::int64_t kPage = 500;
  std::vector<std::string> inside = {"/p/"};
  for (int i = 0; i < kKeys; ++i) inside.push_back("/p/ledgers/L" + std::to_string(1'000'000 + i));
  inside.insert(inside.end(), {"/p/ledger\xff\xff", "/p/\xff", "/p/\xff\xff"});
  std::vector<std::string> keys = inside;
  keys.insert(keys.begin(), {"/p", "/p-q"});
  keys.emplace_back("/p0");

  std::int64_t counted = 0;
  EXPECT_TRUE(Walk(keys, kPage, counted) == inside);
  const std::int64_t without_windows = kKeys / kPage * kKeys / 2;
  EXPECT_LT(counted, without_windows / 10);
}

}  // namespace
}  // namespace metastore::testing
