// The oxia:// backend against scripted servers and our own, so these run without Oxia.
#include "backends/oxia/protocol.h"

#include <atomic>
#include <cstdlib>
#include <string>
#include <vector>

#include "backends/grpc/client.h"
#include "conformance/bare_session.h"
#include "server/server.h"
#include "tests/backends/oxia/scripted_server.h"

namespace metastore::testing {
namespace {

namespace pb = wire::oxia;
namespace oxia = internal::oxia;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Key;

constexpr int kUnavailable = 14;
const Event kResync = {EventType::kResync, "/"};

template <typename Message>
Message Parse(const std::string& bytes) {
  Message message;
  EXPECT_TRUE(message.ParseFromString(bytes));
  return message;
}

Write With(bool Write::* flag, Write write) {
  write.*flag = true;
  return write;
}

pb::NotificationBatch Created(std::int64_t offset, const std::string& key) {
  pb::NotificationBatch batch;
  batch.set_offset(offset);
  batch.add_entries()->set_key(key);
  return batch;
}

pb::ReadReply Page(const std::vector<std::string>& keys) {
  pb::ReadReply page;
  for (const std::string& key : keys) page.add_results()->set_key(key);
  return page;
}

TEST(OxiaProtocolTest, KeysHashAsInOxiasOwnClients) {
  EXPECT_EQ(oxia::HashOf("foo"), 125730186U);
  EXPECT_EQ(oxia::HashOf("bar"), 2687685474U);
}

TEST(OxiaProtocolTest, ATableWithAHoleOrAnOverlapIsNotUsed) {
  pb::Assignments table = ShardTable("tls://h:1", 5, 2);
  EXPECT_EQ(Must(oxia::ParseAssignments(table.SerializeAsString(), "default"))[1].leader, "h:1");
  EXPECT_EQ(ErrorOf(oxia::ParseAssignments(table.SerializeAsString(), "other")),
            Error::kUnavailable);
  for (const std::uint32_t last : {0x7ffffffeU, 0x80000000U}) {
    table.mutable_namespaces(0)->mutable_table()->mutable_shards(0)->mutable_hashes()->set_last(
        last);
    EXPECT_EQ(ErrorOf(oxia::ParseAssignments(table.SerializeAsString(), "default")),
              Error::kUnavailable);
  }
}

TEST(OxiaProtocolTest, AUrlNamesOneNamespace) {
  EXPECT_EQ(Must(Url::Parse("OXIA://Host/?tls=False")).ToString(), "oxia://host:6648/default");
  for (const char* url : {"oxia://h/a/b", "oxia://h/é", "oxia://h/a?tls=maybe"}) {
    EXPECT_EQ(ErrorOf(Url::Parse(url)), Error::kInvalidArgument) << url;
  }
}

// The parameter says whether errors are encoded as up to Oxia 0.16.
class OxiaErrorTest : public ::testing::TestWithParam<bool> {
 protected:
  ScriptedServer::Handler Fail(int old_code, int code, const std::string& reason,
                               const std::string& leader = "") const {
    pb::ErrorDetails details;
    auto& detail = *details.add_details();
    if (GetParam()) {
      pb::LeaderHint hint;
      hint.set_leader(leader);
      detail.set_type_url("type.googleapis.com/io.oxia.proto.v1.LeaderHint");
      detail.set_value(hint.SerializeAsString());
    } else {
      pb::ErrorInfo info;
      info.set_domain("oxia.io");
      info.set_reason(reason);
      auto& entry = *info.add_metadata();
      entry.set_key("leader");
      entry.set_value(leader);
      detail.set_type_url("type.googleapis.com/google.rpc.ErrorInfo");
      detail.set_value(info.SerializeAsString());
    }
    return [number = GetParam() ? old_code : code, bytes = details.SerializeAsString()](
               const CallPtr& call, const std::string&) { call->Finish(number, "no", bytes); };
  }
  ScriptedServer::Handler NotLeader(const std::string& hint = "") const {
    return Fail(106, 10, "NODE_IS_NOT_LEADER", hint);
  }
  ScriptedServer::Handler NoSession() const { return Fail(108, 5, "SESSION_NOT_FOUND"); }

  ScriptedServer server_;
  ScriptedServer other_;
  BareSession session_{server_.url(), Options()};
};

TEST_P(OxiaErrorTest, ARefusedWriteFollowsTheLeaderHint) {
  server_.On("WriteStream", NotLeader(other_.address()));
  session_.Put("/a");
  EXPECT_EQ(other_.Count("WriteStream"), 1);
  const int reads = other_.Count("Read");
  EXPECT_FALSE(session_.Get("/a"));
  EXPECT_EQ(other_.Count("Read"), reads + 1);
}

TEST_P(OxiaErrorTest, AWriteRefusedWithoutAHintChangedNothing) {
  server_.On("WriteStream", NotLeader());
  EXPECT_EQ(ErrorOf(session_.Apply(Write::Put("/a", ""))), Error::kUnavailable);
}

TEST_P(OxiaErrorTest, ServersThatPointAtEachOtherDoNotTrapTheClient) {
  const auto acknowledge = server_.On("WriteStream", NotLeader(other_.address()));
  other_.On("WriteStream", NotLeader(server_.address()));
  EXPECT_EQ(ErrorOf(session_.Apply(Write::Put("/a", ""))), Error::kUnavailable);
  server_.On("WriteStream", acknowledge);
  session_.Put("/a");
}

TEST_P(OxiaErrorTest, AHintThatLeadsNowhereGivesWayToTheTable) {
  const auto acknowledge = server_.On("WriteStream", NotLeader(other_.address()));
  other_.On("WriteStream",
            [&, refuse = NotLeader()](const CallPtr& call, const std::string& bytes) {
              server_.On("WriteStream", acknowledge);
              refuse(call, bytes);
            });
  session_.Put("/a");
}

TEST_P(OxiaErrorTest, AWriteThatTheServerMayHaveLoggedIsNeverSentAgain) {
  const ScriptedServer::Handler breaks = [](const CallPtr& call, const std::string&) {
    call->Finish(kUnavailable);
  };
  const ScriptedServer::Handler ends = [](const CallPtr& call, const std::string&) {
    call->Finish();
  };
  for (const auto& fault : {breaks, ends, Fail(104, kUnavailable, "RESOURCE_UNAVAILABLE")}) {
    const int before = server_.Count("WriteStream");
    server_.On("WriteStream", fault);
    EXPECT_EQ(ErrorOf(session_.Apply(Write::Put("/a", ""))), Error::kOutcomeUnknown);
    EXPECT_EQ(server_.Count("WriteStream"), before + 1);
  }
}

TEST_P(OxiaErrorTest, ASessionThatAnElectionHidesIsNotGivenUp) {
  const auto answer = server_.On("KeepAlive", NoSession());
  Future<void> beat = session_.Call(&Backend::Heartbeat);
  ASSERT_TRUE(Eventually([&] { return server_.Count("KeepAlive") >= 3 || beat.ready(); }));
  server_.On("KeepAlive", answer);
  EXPECT_EQ(Outcome(std::move(beat)), Error::kNone);
}

TEST_P(OxiaErrorTest, ASessionThatTheLogLacksIsLost) {
  server_.On("KeepAlive", NoSession());
  server_.On("Write", [](const CallPtr& call, const std::string&) {
    pb::WriteReply reply;
    reply.add_puts()->set_outcome(pb::OUTCOME_NO_SESSION);
    reply.add_deletes()->set_outcome(pb::OUTCOME_NO_KEY);
    call->Send(reply);
    call->Finish();
  });
  EXPECT_EQ(Outcome(session_.Call(&Backend::Heartbeat)), Error::kSessionLost);
}

TEST_P(OxiaErrorTest, ALeaderThatCannotCommitGivesNoHeartbeatAndNoFreshRead) {
  server_.On("Write", NotLeader());
  const std::vector<std::string> paths = {"/a"};
  EXPECT_TRUE(Must(session_.Call(&Backend::Get, paths, false))[0].ok());
  EXPECT_EQ(ErrorOf(Must(session_.Call(&Backend::Get, paths, true))[0]), Error::kUnavailable);

  const int writes = server_.Count("Write");
  Future<void> beat = session_.Call(&Backend::Heartbeat);
  ASSERT_TRUE(Eventually([&] { return server_.Count("Write") >= writes + 3 || beat.ready(); }));
  EXPECT_FALSE(beat.ready());
  server_.LastCall("GetShardAssignments")->Send(ShardTable(other_.address()));
  EXPECT_EQ(Outcome(std::move(beat)), Error::kNone);
}

TEST_P(OxiaErrorTest, AnOldTableDoesNotHideOurOwnWriteBehindADeposedLeader) {
  server_.On("WriteStream", NotLeader(other_.address()));
  server_.On("Write", NotLeader());
  session_.Put("/a");
  server_.LastCall("GetShardAssignments")->Send(ShardTable(server_.address()));

  const std::vector<std::string> paths = {"/a"};
  const int before = server_.Count("Write");
  Error outcome = Error::kNone;
  ASSERT_TRUE(Eventually([&] {
    outcome = ErrorOf(Must(session_.Call(&Backend::Get, paths, false))[0]);
    return server_.Count("Write") > before;
  }));
  EXPECT_EQ(outcome, Error::kUnavailable);
  EXPECT_EQ(Outcome(session_.Call(&Backend::Children, "/", false)), Error::kUnavailable);
}

TEST_P(OxiaErrorTest, ADeposedLeadersReadsRefuseNoWrite) {
  server_.On("Write", NotLeader());
  EXPECT_EQ(ErrorOf(session_.Apply(Write::Delete("/a"))), Error::kUnavailable);

  // Now every key is there, as an ephemeral record at version 0.
  server_.On("Read", [](const CallPtr& call, const std::string& bytes) {
    pb::ReadReply reply;
    for (int i = Parse<pb::ReadRequest>(bytes).gets_size(); i > 0; --i) {
      reply.add_results()->mutable_version()->set_session(1);
    }
    call->Send(reply);
    call->Finish();
  });
  Write newer = Write::Delete("/a");
  newer.if_version = Version(1);
  EXPECT_EQ(ErrorOf(session_.Apply(newer)), Error::kUnavailable);
  EXPECT_EQ(ErrorOf(session_.Apply(Write::Put("/a/b", ""))), Error::kUnavailable);
}

INSTANTIATE_TEST_SUITE_P(, OxiaErrorTest, ::testing::Bool(),
                         [](const auto& old) { return old.param ? "Numbers" : "Details"; });

class OxiaScriptTest : public ::testing::Test {
 protected:
  // Ends the notifications, and gives the call that resumes them.
  CallPtr BreakNotifications() {
    const int before = server_.Count("GetNotifications");
    server_.LastCall("GetNotifications")->Finish(kUnavailable);
    EXPECT_TRUE(Eventually([&] { return server_.Count("GetNotifications") > before; }));
    return server_.LastCall("GetNotifications");
  }

  ScriptedServer server_;
  BareSession session_{server_.url(), Options()};
};

TEST_F(OxiaScriptTest, AServerWithOnlyTheOldServiceNameWorks) {
  ScriptedServer old("io.streamnative.oxia.proto.OxiaClient");
  BareSession session(old.url(), Options());
  session.Put("/a");
  EXPECT_FALSE(session.info().traits.imports_versions);
}

TEST_F(OxiaScriptTest, NotificationsResumeWhereTheyBrokeOffAndTrimmedOnesGiveAResync) {
  Must(session_.Call(&Backend::Watch, "/"));
  server_.LastCall("GetNotifications")->Send(Created(1, "/a"));
  BreakNotifications()->Send(Created(2, "/b"));
  EXPECT_EQ(Parse<pb::NotificationsRequest>(server_.LastRequest("GetNotifications")).after_offset(),
            1);
  // A checksum takes an offset, and other clients' keys need not be paths.
  server_.LastCall("GetNotifications")->Send(Created(4, "/no//path"));
  server_.LastCall("GetNotifications")->Send(Created(5, ".pulsar-oxia-session-canary-1"));
  BreakNotifications()->Send(Created(7, "/c"));

  ASSERT_TRUE(session_.events().Awaits({EventType::kCreated, "/c"}));
  EXPECT_THAT(session_.events().items(),
              ElementsAre(Event{EventType::kCreated, "/a"}, Event{EventType::kCreated, "/b"},
                          kResync, Event{EventType::kCreated, "/c"}));
}

TEST_F(OxiaScriptTest, APingWritesOnlyToALeaderThatHasNotBeenHeardToCommit) {
  Must(session_.Call(&Backend::Watch, "/"));
  const int before = server_.Count("Write");
  Must(session_.Call(&Backend::Ping));
  EXPECT_EQ(server_.Count("Write"), before + 1);

  server_.LastCall("GetNotifications")->Send(Created(1, "/a"));
  ASSERT_TRUE(session_.events().Awaits({EventType::kCreated, "/a"}));
  Must(session_.Call(&Backend::Ping));
  EXPECT_EQ(server_.Count("Write"), before + 1);
  EXPECT_EQ(server_.Count("KeepAlive"), 2);
}

TEST_F(OxiaScriptTest, NotificationsLeaveADeposedLeaderThatFallsSilent) {
  ScriptedServer next;
  Must(session_.Call(&Backend::Watch, "/"));
  server_.LastCall("GetShardAssignments")->Send(ShardTable(next.address()));
  ASSERT_TRUE(Eventually([&] { return next.Count("GetNotifications") > 0; }));
  next.LastCall("GetNotifications")->Send(Created(1, "/a"));
  EXPECT_TRUE(session_.events().Awaits({EventType::kCreated, "/a"}));
}

TEST_F(OxiaScriptTest, TheHalvesOfASplitInheritTheSessionAndWatchersResync) {
  Must(session_.Call(&Backend::Watch, "/"));
  server_.LastCall("GetShardAssignments")->Send(ShardTable(server_.address(), 8, 2));
  ASSERT_TRUE(session_.events().Awaits(kResync));

  Must(session_.Call(&Backend::Heartbeat));
  EXPECT_EQ(server_.Count("KeepAlive"), 2);
  Must(session_.Apply(With(&Write::ephemeral, Write::Put("/e", ""))));
  const auto write = Parse<pb::WriteRequest>(server_.LastRequest("WriteStream"));
  EXPECT_EQ(write.shard(), 8 + (oxia::HashOf("/e") >> 31));
  EXPECT_EQ(write.puts(0).session(), 7);
  EXPECT_EQ(server_.Count("CreateSession"), 1);
}

TEST_F(OxiaScriptTest, AScanGoesOnInBothHalvesOfASplitAndRepeatsNothing) {
  server_.On("RangeScan", [&](const CallPtr& call, const std::string& bytes) {
    const auto request = Parse<pb::RangeRequest>(bytes);
    if (request.shard() == 0) {
      if (request.start().empty()) call->Send(Page({"/a", "/b"}));
      server_.LastCall("GetShardAssignments")->Send(ShardTable(server_.address(), 8, 2));
      return call->Finish(kUnavailable);
    }
    EXPECT_EQ(request.start(), "/b");
    call->Send(request.shard() == 8 ? Page({"/b", "/c"}) : Page({"/d"}));
    call->Finish();
  });
  EXPECT_THAT(session_.Scan("/"), ElementsAre(Key("/a"), Key("/b"), Key("/c"), Key("/d")));
}

TEST_F(OxiaScriptTest, ARefusedTokenIsNotQuotedEvenIfTheServerQuotesIt) {
  server_.On("GetShardAssignments", [](const CallPtr& call, const std::string&) {
    call->Finish(16, "bad token: Bearer sesame");
  });
  Options options;
  options.credentials["oxia://" + server_.address()].token = "sesame\n";
  const absl::Status status = Connect(server_.url(), options).Get().status();
  EXPECT_EQ(ErrorOf(status), Error::kUnauthenticated);
  EXPECT_THAT(MessageOf(status), Not(HasSubstr("sesame")));
}

TEST_F(OxiaScriptTest, TheEnvironmentsProxyIsNotUsed) {
  const ScriptedServer no_proxy_at_all;
  setenv("grpc_proxy", ("http://" + no_proxy_at_all.address()).c_str(), 1);
  const auto client = Must(internal::rpc::Client::Make(Credentials()));
  // The same server, spelled so that no exception for loopback applies.
  const std::string port = server_.address().substr(server_.address().find(':'));
  const auto reply =
      Must(client->Call("[::ffff:7f00:1]" + port, "/io.oxia.proto.v1.OxiaClient/List", "",
                        internal::rpc::CallOptions()));
  unsetenv("grpc_proxy");
  EXPECT_TRUE(reply.status.ok()) << reply.status.message;
}

TEST_F(OxiaScriptTest, AnOverwriteIsOneRequest) {
  server_.On("WriteStream", [](const CallPtr& call, const std::string&) {
    pb::WriteReply reply;
    reply.add_puts()->mutable_version()->set_modifications(1);
    call->Send(reply);
  });
  session_.Put("/known");
  const int reads = server_.Count("Read");
  const int writes = server_.Count("WriteStream");
  session_.Put("/known");
  EXPECT_EQ(server_.Count("Read"), reads);
  EXPECT_EQ(server_.Count("WriteStream"), writes + 1);
}

TEST_F(OxiaScriptTest, ALogThatHasGrownAgainWithOtherEntriesEndsTheSession) {
  Must(session_.Call(&Backend::Watch, "/"));
  pb::NotificationBatch batch = Created(1, "/a");
  batch.set_timestamp_ms(1000);
  server_.LastCall("GetNotifications")->Send(batch);
  ASSERT_TRUE(session_.events().Awaits({EventType::kCreated, "/a"}));

  batch.set_timestamp_ms(2000);
  server_.On("RangeScan", [batch](const CallPtr& call, const std::string&) {
    pb::ReadReply reply;
    reply.add_results()->set_value(batch.SerializeAsString());
    call->Send(reply);
    call->Finish();
  });
  BreakNotifications();
  EXPECT_EQ(Outcome(session_.Call(&Backend::Heartbeat)), Error::kSessionLost);
}

TEST_F(OxiaScriptTest, ATableOfAnotherClusterGetsNoWriteAndLosesNoSession) {
  ScriptedServer stranger;
  stranger.On("Read", [](const CallPtr& call, const std::string&) {
    pb::ReadReply reply;
    reply.add_results()->set_value("the label of another client");
    call->Send(reply);
    call->Finish();
  });
  server_.LastCall("GetShardAssignments")->Send(ShardTable(stranger.address()));
  EXPECT_TRUE(Eventually(
      [&] { return ErrorOf(session_.Apply(Write::Put("/a", ""))) == Error::kSessionLost; }));
  session_.Close();
  for (const char* method : {"WriteStream", "KeepAlive", "CloseSession"}) {
    EXPECT_EQ(stranger.Count(method), 0) << method;
  }
}

TEST_F(OxiaScriptTest, NotificationsThatAreTurnedOffEndTheSessionAndAreNamed) {
  Must(session_.Call(&Backend::Watch, "/"));
  server_.On("GetNotifications",
             [](const CallPtr& call, const std::string&) { call->Finish(111); });
  BreakNotifications();
  absl::Status beat;
  ASSERT_TRUE(Eventually([&] { return !(beat = session_.Call(&Backend::Heartbeat).Get()).ok(); }));
  EXPECT_EQ(ErrorOf(beat), Error::kSessionLost);
  EXPECT_THAT(MessageOf(beat), HasSubstr("notificationsEnabled"));
}

TEST_F(OxiaScriptTest, AWriteWhoseTokenHasExpiredIsLeftToTheNextSession) {
  server_.On("WriteStream", [](const CallPtr& call, const std::string&) { call->Finish(16); });
  const absl::Status status = session_.Apply(Write::Put("/a", "")).status();
  EXPECT_EQ(ErrorOf(status), Error::kSessionLost);
  EXPECT_THAT(MessageOf(status), HasSubstr("credentials"));
}

// A bare session watches nothing, so what it remembers of parents goes stale.
class OxiaTreeTest : public ::testing::Test {
 protected:
  static std::unique_ptr<internal::server::Server> Serve() {
    internal::server::ServerOptions options;
    options.listen = "127.0.0.1:0";
    return Must(internal::server::Server::Start(options));
  }

  std::unique_ptr<internal::server::Server> server_ = Serve();
  BareSession session_{"oxia://" + server_->address(), Options()};
  BareSession rival_{"oxia://" + server_->address(), Options()};
};

TEST_F(OxiaTreeTest, AParentDeletedBehindAWritersBackIsPutBack) {
  session_.Put("/a/b/first");
  for (const char* path : {"/a/b/first", "/a/b", "/a"}) Must(rival_.Apply(Write::Delete(path)));
  session_.Put("/a/b/second");
  EXPECT_THAT(rival_.Scan("/a"), ElementsAre(Key("/a"), Key("/a/b"), Key("/a/b/second")));
}

TEST_F(OxiaTreeTest, AChildOfAParentThatTurnedEphemeralIsTakenBack) {
  session_.Put("/a/first");
  Must(rival_.Apply(Write::Delete("/a/first")));
  Must(rival_.Apply(With(&Write::ephemeral, Write::Put("/a", ""))));
  EXPECT_EQ(ErrorOf(session_.Apply(Write::Put("/a/second", ""))), Error::kInvalidArgument);
  EXPECT_FALSE(rival_.Get("/a/second"));
}

TEST_F(OxiaTreeTest, OurEphemeralThatARivalMadeAParentIsNotDeleted) {
  Must(session_.Apply(With(&Write::ephemeral, Write::Put("/a", ""))));
  rival_.Put("/a");
  rival_.Put("/a/child");
  EXPECT_EQ(ErrorOf(session_.Apply(Write::Delete("/a"))), Error::kNotEmpty);
}

TEST_F(OxiaTreeTest, ACreateRacingItsParentsDeleteLeavesNoOrphan) {
  for (int i = 0; i < 100; ++i) {
    const std::string parent = "/p" + std::to_string(i);
    session_.Put(parent);
    auto remove = rival_.Call(&Backend::Apply, std::vector{Write::Delete(parent)});
    session_.Put(parent + "/child");
    Must(std::move(remove));
    ASSERT_TRUE(session_.Get(parent)) << parent;
  }
}

TEST_F(OxiaTreeTest, SiblingsDeletedTogetherAreEachCheckedForChildren) {
  for (const char* path : {"/a-b/x", "/ab", "/a/x", "/a0", "/b/x", "/kept/x", "/z"}) {
    session_.Put(path);
  }
  std::vector<Write> deletes;
  for (const char* path : {"/a", "/a-b", "/a0", "/ab", "/b", "/z"}) {
    deletes.push_back(Write::Delete(path));
  }
  EXPECT_THAT(session_.Apply(deletes), ElementsAre(Error::kNotEmpty, Error::kNotEmpty, Error::kNone,
                                                   Error::kNone, Error::kNotEmpty, Error::kNone));
}

TEST_F(OxiaTreeTest, OnlyARecordThatWasDrawnFromHasASequence) {
  for (const char* value : {"", "", "v", ""}) {
    session_.Put("/plain", value);
    EXPECT_EQ(Must(session_.Call(&Backend::NextSequence, "/plain")), 0);
  }
  const Written drawn = Must(session_.Apply(With(&Write::sequential, Write::Put("/q/", ""))));
  Must(session_.Apply(Write::Delete(drawn.path)));
  session_.Put("/q", "value");
  EXPECT_GT(Must(rival_.Call(&Backend::NextSequence, "/q")), 1);

  Must(session_.Apply(Write::Delete("/q")));
  session_.Put("/q", "again");
  session_.Put("/q", "and again");
  EXPECT_EQ(session_.Scan("/q").at("/q").next_sequence, 0);
}

TEST_F(OxiaTreeTest, ASequentialPutSkipsANameThatIsTaken) {
  session_.Put("/q/0000000001", "kept");
  EXPECT_EQ(Must(session_.Apply(With(&Write::sequential, Write::Put("/q/", "")))).path,
            "/q/0000000002");
  EXPECT_EQ(session_.Get("/q/0000000001").value().value, "kept");
}

TEST_F(OxiaTreeTest, AnImportedSequenceParentKeepsItsVersionAndItsCounter) {
  Write import = Write::Put("/q", "v");
  import.import_version = 3;
  Must(session_.Apply(import));
  Must(session_.Call(&Backend::AdvanceSequence, "/q", 500));
  EXPECT_EQ(session_.Get("/q").value().stat.version, Version(3));
  Must(session_.Apply(import));
  EXPECT_GE(Must(session_.Call(&Backend::NextSequence, "/q")), 500);
}

TEST_F(OxiaTreeTest, VersionsTooHighToReachAreRefusedAtOnce) {
  EXPECT_EQ(Outcome(session_.Call(&Backend::RaiseVersions, std::int64_t{1} << 40)),
            Error::kUnsupported);
  EXPECT_THAT(Must(session_.Call(&Backend::Children, "/", true)), ElementsAre(".metastore"));
}

TEST(OxiaFullDiskTest, PutsAreRefusedByNameWhileANewClientReadsAndDeletes) {
  std::atomic<bool> full = false;
  internal::server::ServerOptions options;
  options.listen = "127.0.0.1:0";
  options.shards = 1;
  options.check_room = [&](std::uint64_t /*bytes*/) {
    return full ? MakeError(Error::kOverloaded, "no room") : absl::OkStatus();
  };
  const auto server = Must(internal::server::Server::Start(options));
  BareSession("oxia://" + server->address(), Options()).Put("/old", "v");

  full = true;
  BareSession session("oxia://" + server->address(), Options());
  EXPECT_THAT(MessageOf(session.Apply(Write::Put("/new", "")).status()), HasSubstr("full disk"));
  EXPECT_EQ(session.Get("/old").value().value, "v");
  Must(session.Call(&Backend::FlushWatches));
  EXPECT_THAT(session.Apply({Write::Put("/new", ""), Write::Delete("/old")}),
              ElementsAre(Error::kOverloaded, Error::kNone));
  EXPECT_FALSE(session.Get("/new"));
  full = false;
  session.Put("/new");
}

TEST_F(OxiaTreeTest, AnotherClientsEphemeralsNameItsSessionOnEveryShard) {
  for (int i = 0; i < 12; ++i) {
    const std::string path = "/" + std::to_string(i);
    Must(rival_.Apply(With(&Write::ephemeral, Write::Put(path, ""))));
    const Stat stat = session_.Get(path).value().stat;
    EXPECT_EQ(stat.session, rival_.info().id);
    EXPECT_FALSE(stat.in_this_session);
  }
}

}  // namespace
}  // namespace metastore::testing
