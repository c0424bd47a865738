// Fences where a shard's session ends by itself or a write is held up on its way, on Oxia itself
// and on `metastore serve`.
#include <metastore/metastore.h>
#include <metastore/migration.h>

#include <chrono>
#include <map>
#include <string>
#include <vector>

#include "conformance/bare_session.h"
#include "migration/control.h"
#include "server/server.h"
#include "tests/backends/oxia/other_client.h"
#include "tests/backends/oxia/scripted_server.h"
#include "tests/harness/launched_server.h"

namespace metastore::testing {
namespace {

using ::testing::IsEmpty;

// The parameter is the kind of server. Each test has one of its own.
class OxiaFenceTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    auto started = LaunchedServer::Start(GetParam(), 1, {{"links", "relayed"}, {"shards", "4"}});
    if (ErrorOf(started) == Error::kUnsupported) GTEST_SKIP() << MessageOf(started.status());
    server = Must(std::move(started));
    direct = "oxia://" + server->Address();
    relayed = "oxia://" + Must(server->Call("front"));
    other.emplace(server->Address());
    patient.session_timeout = std::chrono::minutes(5);
    patient.timeout = kPatience;
  }

  // A path on another shard than the member record of `session`.
  std::string AwayFromMember(const BareSession& session, std::string path = "/record") const {
    const int home = other->ShardOf(MemberPath(session.info().id));
    while (other->ShardOf(path) == home) path += '+';
    return path;
  }

  // An empty store, for the other end of a move.
  std::string OtherStore() {
    internal::server::ServerOptions options;
    options.listen = "127.0.0.1:0";
    second = Must(internal::server::Server::Start(options));
    return "oxia://" + second->address();
  }

  void Move(const std::string& from, const std::string& to) const {
    Options options;
    options.timeout = kPatience;
    MigrationOptions migration;
    migration.max_pause = kPatience;
    Must(Must(Migrator::Open(from, options)).Start(to, migration));
  }

  std::unique_ptr<LaunchedServer> server;
  std::unique_ptr<internal::server::Server> second;
  std::string direct;
  std::string relayed;
  std::optional<OtherClient> other;
  Options patient;
};

INSTANTIATE_TEST_SUITE_P(, OxiaFenceTest, ::testing::Values("serve", "oxia"),
                         [](const auto& kind) { return kind.param == "oxia" ? "Oxia" : "Serve"; });

TEST_P(OxiaFenceTest, AClientWritesToOtherShardsAfterItsMemberRecordUntilItIsShutOut) {
  BareSession coordinator(direct, patient);
  const std::vector<std::string> sessions_before = other->Sessions();
  BareSession client(direct + "?splits=never", patient);
  const std::string path = AwayFromMember(client);
  Write fenced = Write::Put(path, "late");
  fenced.fence = std::make_shared<const std::string>(Must(client.Call(&Backend::OpenFence)));
  other->EndSessionOf(MemberPath(client.info().id));
  client.Put(path, "in time");

  Must(coordinator.Call(&Backend::ShutOutFormerMembers));

  EXPECT_EQ(other->Sessions(), sessions_before);
  EXPECT_EQ(ErrorOf(client.Apply(fenced)), Error::kFenced);
  EXPECT_EQ(ErrorOf(client.Apply(Write::Put(path, "late"))), Error::kSessionLost);
  EXPECT_EQ(ErrorOf(client.Apply(Write::Delete(path))), Error::kSessionLost);
  EXPECT_EQ(Outcome(client.Call(&Backend::OpenFence)), Error::kSessionLost);
  EXPECT_EQ(coordinator.Get(path).value().value, "in time");
}

TEST_P(OxiaFenceTest, AClientThatHasYetToRegisterIsNotShutOut) {
  BareSession coordinator(direct, patient);
  BareSession client(direct, patient);
  Must(client.Apply(Write::Delete(MemberPath(client.info().id))));

  Must(coordinator.Call(&Backend::ShutOutFormerMembers));

  EXPECT_EQ(Outcome(client.Call(&Backend::Heartbeat)), Error::kNone);
}

TEST_P(OxiaFenceTest, AClientsWriteThatIsDeliveredAfterTheCommitIsRefused) {
  // One is fenced by its session, and the other contains its writes as a participant does.
  BareSession plain(relayed + "?splits=never", patient);
  BareSession participant(relayed, patient);
  Must(participant.Call(&Backend::ContainWrites, true));
  std::map<std::string, BareSession*> writers;
  writers[AwayFromMember(plain, "/plain")] = &plain;
  writers[AwayFromMember(participant, "/contained")] = &participant;
  for (const auto& [path, client] : writers) client->Put(path, "moved");
  Must(server->Call("hold"));
  std::vector<Future<std::vector<Result<Written>>>> late;
  for (const auto& [path, client] : writers) {
    late.push_back(client->Call(&Backend::Apply, std::vector{Write::Put(path, "late")}));
    other->EndSessionOf(MemberPath(client->info().id));
  }
  const std::string target = OtherStore();
  Move(direct, target);

  Must(server->Call("release"));

  // The first finds its fence closed. Both are the server's answers, so both were delivered.
  EXPECT_EQ(ErrorOf(Must(std::move(late[0])).at(0)), Error::kUnavailable);
  EXPECT_EQ(ErrorOf(Must(std::move(late[1])).at(0)), Error::kSessionLost);
  for (const std::string& url : {direct, target}) {
    BareSession reader(url, patient);
    for (const auto& [path, client] : writers) EXPECT_EQ(reader.Get(path).value().value, "moved");
  }
}

// Its session may have been opened during a split, whose halves would drop a write under it.
TEST_P(OxiaFenceTest, ANewSessionDoesNotFenceOrdinaryWritesIfShardsMayBeSplit) {
  BareSession client(direct, patient);
  const std::string path = AwayFromMember(client);
  client.Put(path);
  client.Put(path);
  EXPECT_EQ(other->VersionOf(path).modifications(), 1);
  EXPECT_EQ(Outcome(Connect(direct + "?splits=often")), Error::kInvalidArgument);
}

TEST_P(OxiaFenceTest, AFrozenCoordinatorsCopiesThatAreDeliveredAfterTheNextOnesCommitAreRefused) {
  const std::string source = OtherStore();
  BareSession frozen(relayed, patient);
  Must(frozen.Call(&Backend::ContainWrites, true));
  internal::Marker proposal;
  proposal.state = internal::Marker::State::kProposed;
  proposal.source = Must(Url::Parse(source)).ToString();
  proposal.attempt = "earlier";
  proposal.writer = frozen.info().id;
  frozen.Put(internal::kMarkerPath, proposal.Serialize());
  // These need no read before their puts, so it is the puts that the relay holds.
  std::vector<Write> copies;
  for (int i = 0; i < 50; ++i) {
    copies.push_back(Write::Put("/.metastore/late-" + std::to_string(i), "late"));
  }
  Must(server->Call("hold"));
  auto late = frozen.Call(&Backend::Apply, copies);
  Move(source, direct);
  ASSERT_FALSE(late.ready());

  Must(server->Call("release"));

  for (const auto& result : Must(std::move(late))) EXPECT_EQ(ErrorOf(result), Error::kUnavailable);
  for (const Write& copy : copies) EXPECT_THAT(other->Copies(copy.path), IsEmpty());
}

TEST_P(OxiaFenceTest, AContainedWriteIsReportedUnansweredOnlyOnceItsFenceIsClosed) {
  BareSession client(relayed, patient);
  const std::vector<std::string> own_sessions = other->Sessions();
  Must(client.Call(&Backend::ContainWrites, true));
  // If the connection is reset before the write has left, the write is simply sent again.
  Error outcome = Error::kNone;
  for (int tries = 0; tries < 50 && outcome != Error::kOutcomeUnknown; ++tries) {
    if (!client.Apply(Write::Put("/record", "answered")).ok()) continue;
    ASSERT_GT(other->Sessions().size(), own_sessions.size());
    Must(server->Call("hold"));
    auto lost = client.Call(&Backend::Apply, std::vector{Write::Put("/record", "lost")});
    other->Sessions();
    Must(server->Call("release", {"1"}));
    outcome = ErrorOf(Must(std::move(lost)).at(0));
  }

  ASSERT_EQ(outcome, Error::kOutcomeUnknown);
  EXPECT_EQ(other->Sessions(), own_sessions);
  EXPECT_EQ(Outcome(client.Call(&Backend::Heartbeat)), Error::kNone);
  client.Put("/record", "under the next fence");
}

TEST_P(OxiaFenceTest, AFenceLivesAsLongAsItsSessionBeatsAndGoesWithIt) {
  Options brief;
  brief.session_timeout = std::chrono::seconds(6);
  BareSession client(direct, brief);
  Write write = Write::Put("/record", "");
  write.fence = std::make_shared<const std::string>(Must(client.Call(&Backend::OpenFence)));
  // It is opened later and sends no heartbeats, so the fence would have expired before it does.
  const BareSession silent(direct, brief);
  while (client.Get(MemberPath(silent.info().id))) Must(client.Call(&Backend::Heartbeat));

  Must(client.Apply(write));
  Must(client.Call(&Backend::ShutOutFormerMembers));
  client.Close();
  EXPECT_THAT(other->Sessions(), IsEmpty());
}

TEST_P(OxiaFenceTest, AnEphemeralPutUnderAFenceThatOutlivedItsSessionLeavesNoRecord) {
  BareSession client(direct, patient);
  Write write = Write::Put("/leaf", "v");
  write.ephemeral = true;
  write.fence = std::make_shared<const std::string>(Must(client.Call(&Backend::OpenFence)));
  Must(client.Apply(write));
  other->EndSessionOf("/leaf");

  write.if_absent = true;
  EXPECT_EQ(ErrorOf(client.Apply(write)), Error::kSessionLost);
  EXPECT_THAT(other->Copies("/leaf"), IsEmpty());
}

TEST_P(OxiaFenceTest, TheNameOfAnotherStoresFenceClosesNothingAndABadOneIsRefused) {
  BareSession client(direct, patient);
  std::string name = Must(client.Call(&Backend::OpenFence));
  const std::vector<std::string> sessions = other->Sessions();
  // The same session ids, with another token.
  name[2] = name[2] == '0' ? '1' : '0';

  Must(client.Call(&Backend::CloseFence, name));

  EXPECT_EQ(other->Sessions(), sessions);
  for (const std::string& bad : {std::string(), "2" + name.substr(1), name + ",", name + ",0=1"}) {
    EXPECT_EQ(Outcome(client.Call(&Backend::CloseFence, bad)), Error::kInvalidArgument) << bad;
  }
}

TEST_P(OxiaFenceTest, AFencedWriteDrawsOneVersionAndKeepsTheServersTimes) {
  BareSession client(direct, patient);
  Write write = Write::Put("/record", "");
  write.fence = std::make_shared<const std::string>(Must(client.Call(&Backend::OpenFence)));
  const Stat created = Must(client.Apply(write)).stat;
  EXPECT_EQ(other->VersionOf("/record").modifications(), 0);
  const Stat changed = Must(client.Apply(write)).stat;

  EXPECT_EQ(changed.version.number(), created.version.number() + 1);
  const wire::oxia::Version stored = other->VersionOf("/record");
  EXPECT_FALSE(stored.has_session());
  using std::chrono::milliseconds;
  EXPECT_EQ(changed.created.value().time_since_epoch(), milliseconds(stored.created_ms()));
  EXPECT_EQ(changed.modified.value().time_since_epoch(), milliseconds(stored.modified_ms()));
  EXPECT_EQ(changed.created, created.created);
}

TEST(OxiaWithoutFencesTest, AServerThatIgnoresOverridesGetsPlainWrites) {
  ScriptedServer old;
  BareSession client(old.url(), Options());
  EXPECT_FALSE(client.info().traits.fences);
  EXPECT_EQ(Outcome(client.Call(&Backend::OpenFence)), Error::kUnsupported);

  client.Put("/record");

  wire::oxia::WriteRequest request;
  ASSERT_TRUE(request.ParseFromString(old.LastRequest("WriteStream")));
  ASSERT_EQ(request.puts_size(), 1);
  EXPECT_FALSE(request.puts(0).has_session());
}

}  // namespace
}  // namespace metastore::testing
