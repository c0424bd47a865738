// The oxia:// backend against Oxia's own server. Without one, each test is skipped by name.
#include <chrono>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "conformance/bare_session.h"
#include "tests/backends/oxia/other_client.h"
#include "tests/harness/failover.h"
#include "tests/harness/launched_server.h"

namespace metastore::testing {

std::vector<Subject> Subjects() {
  return {{"Oxia", [] {
             return absl::StatusOr<std::unique_ptr<TestServer>>(LaunchedServer::Start("oxia"));
           }}};
}

namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Key;
using ::testing::Not;

class RealOxiaTest : public ::testing::Test {
 protected:
  // False if Oxia is not installed.
  bool Start(int nodes = 1, const std::map<std::string, std::string>& settings = {}) {
    auto started = LaunchedServer::Start("oxia", nodes, settings);
    if (ErrorOf(started) == Error::kUnsupported) {
      [&] { GTEST_SKIP() << MessageOf(started.status()); }();
      return false;
    }
    server_ = Must(std::move(started));
    url_ = server_->NewUrl();
    return true;
  }

  std::string Ask(const std::string& method, const std::vector<std::string>& arguments = {}) {
    return Must(server_->Call(method, arguments));
  }

  Options With(const Credentials& credentials) const {
    Options options;
    options.timeout = kPatience;
    options.credentials["oxia://" + server_->Address()] = credentials;
    return options;
  }

  // A refusal that took until the deadline would be of another kind.
  std::string Refusal(const Credentials& credentials, Error kind) const {
    const absl::Status status = Connect(url_, With(credentials)).Get().status();
    EXPECT_EQ(ErrorOf(status), kind) << status;
    return MessageOf(status);
  }

  void ExpectToWork(const Credentials& credentials) const {
    const Store store = Must(Connect(url_, With(credentials)));
    Must(store.Put("/a/b", "v"));
    EXPECT_EQ(ValueAt(store, "/a/b"), "v");
  }

  std::unique_ptr<LaunchedServer> server_;
  std::string url_;
};

TEST_F(RealOxiaTest, OxiasOwnClientAndOursReadEachOthersRecords) {
  if (!Start()) return;
  const Store store = Must(Connect(url_));
  // Enough paths to reach every shard.
  for (const std::string name : {"a", "b", "c", "d", "e", "f", "g", "h"}) {
    Must(store.Put("/ours/" + name, "from-us"));
    EXPECT_THAT(Ask("client", {"get", "/ours/" + name}), HasSubstr("from-us"));
    Ask("client", {"put", "/theirs/" + name, "from-them"});
    EXPECT_EQ(ValueAt(store, "/theirs/" + name), "from-them");
  }
  EXPECT_THAT(Ask("client", {"list", "--key-min=/", "--key-max=//"}), HasSubstr("/ours"));
}

TEST_F(RealOxiaTest, ASequenceIsSharedWithClientsThatDrawAsPulsarDoes) {
  if (!Start()) return;
  BareSession session(url_, Options());
  for (int i = 0; i < 3; ++i) Ask("client", {"put", "/ids", ""});
  EXPECT_EQ(Must(session.Call(&Backend::NextSequence, "/ids")), 3);

  const Store store = Must(Connect(url_));
  EXPECT_EQ(Must(store.Put("/ids/", "", {.sequential = true})).path, "/ids/0000000003");
  EXPECT_THAT(Ask("client", {"put", "/ids", ""}), HasSubstr(R"("modifications_count":4)"));
}

TEST_F(RealOxiaTest, KeysThatAreNoPathsShowOnlyInAScan) {
  if (!Start()) return;
  BareSession session(url_, Options());
  session.Put("/a/fine");
  for (const char* key :
       {"plain", "/a/", "/a/..", "/a/no/parents/here", ".pulsar-oxia-session-canary-1"}) {
    Ask("client", {"put", key, "v"});
  }
  EXPECT_THAT(Must(session.Call(&Backend::Children, "/a", true)), ElementsAre("fine"));
  EXPECT_THAT(session.Scan("/a"), ElementsAre(Key("/a"), Key("/a/"), Key("/a/.."), Key("/a/fine"),
                                              Key("/a/no/parents/here")));
  EXPECT_THAT(session.Scan("/"),
              AllOf(Contains(Key("plain")), Not(Contains(Key(HasSubstr("canary"))))));
}

TEST_F(RealOxiaTest, ADeletedRangeMakesWatchersResync) {
  if (!Start()) return;
  const Store store = Must(Connect(url_));
  Must(store.Put("/a/b", ""));
  const Recorder<Event> events;
  const Subscription watch = Must(store.Watch("/a", events));
  Ask("client", {"delete-range", "--key-min=/a/", "--key-max=/a//"});
  EXPECT_TRUE(events.Awaits({EventType::kResync, "/a"}));
}

TEST_F(RealOxiaTest, AMissingNamespaceOrAPasswordIsRefused) {
  if (!Start()) return;
  Credentials password;
  password.password = "sesame";
  EXPECT_THAT(Refusal(password, Error::kInvalidArgument), Not(HasSubstr("sesame")));
  url_ = "oxia://" + server_->Address() + "/absent";
  EXPECT_THAT(Refusal(Credentials(), Error::kInvalidArgument), HasSubstr("namespace"));
}

TEST_F(RealOxiaTest, ANamespaceInNaturalOrderIsRefused) {
  if (!Start(1, {{"key_sorting", "natural"}})) return;
  EXPECT_THAT(Refusal(Credentials(), Error::kUnsupported), HasSubstr("hierarchical"));
}

TEST_F(RealOxiaTest, ANamespaceWithoutNotificationsIsRefused) {
  if (!Start(1, {{"notifications_enabled", "false"}})) return;
  EXPECT_THAT(Refusal(Credentials(), Error::kUnsupported), HasSubstr("notificationsEnabled"));
}

TEST_F(RealOxiaTest, TlsChecksTheServersCertificate) {
  if (!Start(1, {{"tls", "server"}, {"shards", "1"}})) return;
  Credentials credentials;
  credentials.ca_file = Ask("pem", {"trusted"});
  ExpectToWork(credentials);
  credentials.ca_file = Ask("pem", {"stranger"});
  EXPECT_THAT(Refusal(credentials, Error::kUnauthenticated), HasSubstr("TLS"));
  credentials.ca_file += ".missing";
  EXPECT_THAT(Refusal(credentials, Error::kInvalidArgument), HasSubstr(credentials.ca_file));
}

TEST_F(RealOxiaTest, MutualTlsChecksTheClientsCertificate) {
  if (!Start(1, {{"tls", "mutual"}, {"shards", "1"}})) return;
  Credentials credentials;
  credentials.ca_file = Ask("pem", {"trusted"});
  EXPECT_THAT(Refusal(credentials, Error::kUnauthenticated), HasSubstr("TLS"));
  credentials.cert_file = Ask("pem", {"stranger"});
  credentials.key_file = Ask("key", {"stranger"});
  EXPECT_THAT(Refusal(credentials, Error::kUnauthenticated), HasSubstr("TLS"));
  credentials.cert_file = Ask("pem", {"trusted"});
  EXPECT_THAT(Refusal(credentials, Error::kInvalidArgument), HasSubstr("key_file"));
  credentials.key_file = Ask("key", {"trusted"});
  ExpectToWork(credentials);
}

TEST_F(RealOxiaTest, OnlyTheIssuersTokenIsAcceptedAndAnExpiredOneIsReadAgain) {
  if (!Start(1, {{"tokens", "true"}, {"shards", "1"}})) return;
  Credentials credentials;
  EXPECT_THAT(Refusal(credentials, Error::kUnauthenticated), HasSubstr("credentials"));
  credentials.token = Ask("token", {"stranger", "600"});
  EXPECT_THAT(Refusal(credentials, Error::kUnauthenticated), Not(HasSubstr(credentials.token)));
  credentials.token = Ask("token", {"issuer", "600"});
  ExpectToWork(credentials);

  Options options;
  options.credentials_file = Ask("node_folder") + "/credentials";
  const auto save = [&](const std::string& token) {
    std::ofstream(options.credentials_file)
        << "[oxia://" << server_->Address() << "]\ntoken = " << token << '\n';
  };
  save(Ask("token", {"issuer", "5"}));
  const Store store = Must(Connect(url_, options));
  const Recorder<SessionEventType> events;
  const Subscription listening = RecordSessionEvents(store, events);
  save(credentials.token);
  ASSERT_TRUE(events.Awaits(SessionEventType::kSessionReestablished));
  EXPECT_EQ(Outcome(store.Put("/a/b", "later")), Error::kNone);
}

TEST_F(RealOxiaTest, ASplitUnderLoadLosesNoWriteSessionOrChange) {
  if (!Start(3, {{"shards", "1"}})) return;
  if (Ask("is_recent") != "True") GTEST_SKIP() << "before 0.17, Oxia stalls a split under load";
  const Store store = Must(Connect(url_));
  const Recorder<SessionEventType> session_events;
  const Subscription listening = RecordSessionEvents(store, session_events);
  const Recorder<Event> events;
  const Subscription watch = Must(store.Watch("/data", events));
  for (int i = 0; i < 8; ++i)
    Must(store.Put("/mine/" + std::to_string(i), "", {.ephemeral = true}));

  Ask("split");
  std::vector<std::string> acknowledged;
  int puts = 0;
  const auto put = [&] {
    const auto written = store.Put("/data/" + std::to_string(puts++), "v").Get();
    if (ErrorOf(written) != Error::kOutcomeUnknown) acknowledged.push_back(Must(written).path);
  };
  ASSERT_TRUE(Eventually([&] {
    put();
    return events.Saw({EventType::kResync, "/data"}) && Ask("shard_count") == "2";
  }));
  for (int i = 0; i < 8; ++i) {
    const Written late = Must(store.Put("/data/late" + std::to_string(i), ""));
    EXPECT_TRUE(events.Awaits({EventType::kCreated, late.path}));
    const std::string mine = "/mine/" + std::to_string(i);
    EXPECT_TRUE(Must(store.Get(mine)).value().stat.in_this_session);
    Must(store.Put(mine, "again", {.ephemeral = true}));
  }

  for (const std::string& path : acknowledged) EXPECT_EQ(ValueAt(store, path), "v") << path;
  EXPECT_FALSE(session_events.Saw(SessionEventType::kSessionLost));
  Must(store.Close());
  EXPECT_THAT(Must(Must(Connect(url_)).Children("/mine")), ElementsAre());
}

// A split keeps each record in the half that its stored partition key leads to, and else in none.
TEST_F(RealOxiaTest, PlacedRecordsThatWeHaveRewrittenOutlastASplit) {
  if (!Start(1, {{"cluster", "true"}, {"shards", "2"}})) return;
  const Store store = Must(Connect(url_));
  std::vector<std::string> paths;
  {
    OtherClient other(server_->Address());
    for (int i = 0; paths.size() < 4; ++i) {
      const std::string path = "/" + std::to_string(i);
      if (other.ShardOf(path) == 0) continue;
      other.Put(path, "theirs", other.Away(path));
      paths.push_back(Must(store.Put(path, "ours")).path);
    }
  }
  Must(store.Put(paths[0] + "/", "", {.sequential = true}));
  const Recorder<Event> events;
  const Subscription watch = Must(store.Watch("/", events));
  Ask("split");
  ASSERT_TRUE(events.Awaits({EventType::kResync, "/"}));
  for (const std::string& path : paths) EXPECT_EQ(ValueAt(store, path), "ours") << path;
}

TEST_F(RealOxiaTest, KillingEachServerInTurnLosesNothing) {
  if (Start(3)) CheckFailover(*server_);
}

TEST_F(RealOxiaTest, FreezingEachServerInTurnLosesNothing) {
  // Oxia 0.17 waits for several probes of five seconds before it elects another leader.
  if (Start(3)) CheckFailover(*server_, Fault::kFreeze, std::chrono::seconds(40));
}

}  // namespace
}  // namespace metastore::testing
