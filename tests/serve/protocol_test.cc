// The server on the wire. ProtocolTest also runs against Oxia itself, which keeps it honest.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <metastore/store.h>
#include <oxia.pb.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "backends/grpc/client.h"
#include "core/async.h"
#include "server/server.h"
#include "server/shard.h"
#include "tests/harness/launched_server.h"
#include "tests/harness/scratch_folder.h"

namespace metastore::internal::server {
namespace {

using namespace std::chrono_literals;
using google::protobuf::MessageLite;
using rpc::Code;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr const char* kService = "/io.oxia.proto.v1.OxiaClient/";

template <typename Message>
Message Parsed(const std::optional<std::string>& bytes) {
  Message message;
  if (!bytes || !message.ParseFromString(*bytes)) throw std::runtime_error("no such message came");
  return message;
}

pb::Put& AddPut(pb::WriteRequest& request, const std::string& key, const std::string& value = "") {
  pb::Put& put = *request.add_puts();
  put.set_key(key);
  put.set_value(value);
  return put;
}

// As "created /a".
std::vector<std::string> Describe(const pb::NotificationBatch& batch) {
  const std::vector<std::string> kinds = {"created ", "modified ", "deleted ", "range "};
  std::vector<std::string> lines;
  for (const auto& entry : batch.entries()) {
    lines.push_back(kinds.at(entry.change().kind()) + entry.key() + entry.change().range_end());
  }
  std::sort(lines.begin(), lines.end());
  return lines;
}

// A blocking client of one shard. The server lets it put any key there.
class WireTest : public ::testing::Test {
 protected:
  ~WireTest() override {
    OnLoop([&] {
      streams_.clear();
      client_.reset();
      return Future<void>::Ready(absl::OkStatus());
    }).IgnoreError();
  }

  void StartOurs(ServerOptions options = ServerOptions()) {
    options.listen = "127.0.0.1:0";
    ours_.reset();
    ours_ = Server::Start(options).value();
    Dial(ours_->address());
  }

  void Dial(const std::string& server) {
    address = server;
    pb::AssignmentsRequest request;
    request.set_namespace_name("default");
    table = Next<pb::Assignments>(Listen("GetShardAssignments", request)).namespaces(0).table();
    shard = table.shards(0).id();
  }

  template <typename Work>
  Result<typename std::invoke_result_t<Work>::value_type> OnLoop(Work work) {
    Promise<typename std::invoke_result_t<Work>::value_type> promise;
    auto future = promise.future();
    loop_->Post([&] { work().OnReady(Completing(std::move(promise))); });
    return future.Get();
  }

  rpc::Reply Call(const std::string& method, const std::string& request) {
    const std::string path = method.starts_with('/') ? method : kService + method;
    return OnLoop([&] { return client_->Call(address, path, request, Patient()); }).value();
  }

  template <typename Request>
  rpc::Reply CallShard(const std::string& method, Request request) {
    request.set_shard(shard);
    return Call(method, request.SerializeAsString());
  }

  template <typename Reply, typename Request>
  Reply Ask(const std::string& method, Request request) {
    const rpc::Reply reply = CallShard(method, std::move(request));
    if (!reply.status.ok()) throw std::runtime_error(method + ": " + reply.status.message);
    return Parsed<Reply>(reply.message);
  }

  rpc::Stream* Listen(const std::string& method, const MessageLite& request) {
    return Keep([&] {
      return client_->Listen(address, kService + method, request.SerializeAsString(), Patient());
    });
  }

  rpc::Stream* StreamWrites(const std::vector<pb::WriteRequest>& requests, bool headers) {
    rpc::CallOptions options = Patient();
    if (headers) options.metadata = {{"shard-id", std::to_string(shard)}, {"namespace", "default"}};
    return Keep([&] {
      rpc::Stream stream = client_->Open(address, kService + std::string("WriteStream"), options);
      for (const auto& request : requests) stream.Write(request.SerializeAsString());
      return stream;
    });
  }

  std::optional<std::string> Read(rpc::Stream* stream) {
    return OnLoop([&] { return stream->Read(); }).value();
  }

  template <typename Message>
  Message Next(rpc::Stream* stream) {
    return Parsed<Message>(Read(stream));
  }

  rpc::Stream* Follow(std::optional<std::int64_t> after = std::nullopt) {
    pb::NotificationsRequest request;
    request.set_shard(shard);
    if (after) request.set_after_offset(*after);
    return Listen("GetNotifications", request);
  }

  pb::WriteReply Write(const pb::WriteRequest& request) {
    return Ask<pb::WriteReply>("Write", request);
  }

  // `adjust` sets the put's other fields.
  pb::PutResult Put(const std::string& key, const std::function<void(pb::Put&)>& adjust = {}) {
    pb::WriteRequest request;
    pb::Put& put = AddPut(request, key, "value");
    if (adjust) adjust(put);
    return Write(request).puts(0);
  }

  void PutIndexed(const std::string& key, const std::string& index, const std::string& under) {
    Put(key, [&](pb::Put& put) {
      put.add_indexes()->set_index(index);
      put.mutable_indexes(0)->set_key(under);
    });
  }

  pb::GetResult Get(const std::string& key, pb::Get::Match match = pb::Get::MATCH_EQUAL) {
    pb::ReadRequest request;
    pb::Get& get = *request.add_gets();
    get.set_key(key);
    get.set_with_value(true);
    get.set_match(match);
    return Ask<pb::ReadReply>("Read", request).results(0);
  }

  std::vector<std::string> List(const std::string& start, const std::string& end) {
    pb::RangeRequest request;
    request.set_start(start);
    request.set_end(end);
    const auto reply = Ask<pb::ListReply>("List", request);
    return {reply.keys().begin(), reply.keys().end()};
  }

  static pb::CreateSessionRequest Lasting(std::uint32_t timeout_ms) {
    pb::CreateSessionRequest request;
    request.set_timeout_ms(timeout_ms);
    return request;
  }

  pb::SessionRef NewSession(std::uint32_t timeout_ms = 300'000) {
    pb::SessionRef ref;
    ref.set_session(Ask<pb::CreateSessionReply>("CreateSession", Lasting(timeout_ms)).session());
    return ref;
  }

  pb::PutResult PutIn(const pb::SessionRef& ref, const std::string& key) {
    return Put(key, [&](pb::Put& put) { put.set_session(ref.session()); });
  }

  std::string address;
  pb::ShardTable table;
  std::int64_t shard = 0;

 private:
  static rpc::CallOptions Patient() {
    rpc::CallOptions options;
    options.timeout = 60s;
    return options;
  }

  rpc::Stream* Keep(const std::function<rpc::Stream()>& open) {
    return OnLoop([&] {
             streams_.push_back(std::make_unique<rpc::Stream>(open()));
             return Future<rpc::Stream*>::Ready(streams_.back().get());
           })
        .value();
  }

  std::unique_ptr<Server> ours_;
  std::shared_ptr<EventLoop> loop_ = NewEventLoop();
  std::unique_ptr<rpc::Client> client_ = rpc::Client::Make(Credentials()).value();
  std::vector<std::unique_ptr<rpc::Stream>> streams_;
};

// The parameter says whether the server is Oxia itself. Its tests share one, so each has its keys.
class ProtocolTest : public WireTest, public ::testing::WithParamInterface<bool> {
 protected:
  static void TearDownTestSuite() { oxia.reset(); }

  void SetUp() override {
    if (!GetParam()) return StartOurs();
    if (!oxia) {
      auto started = testing::LaunchedServer::Start("oxia");
      if (ErrorOf(started) == Error::kUnsupported) GTEST_SKIP() << MessageOf(started.status());
      ASSERT_TRUE(started.ok()) << started.status();
      oxia = *std::move(started);
    }
    Dial(oxia->Address());
  }

  static inline std::unique_ptr<testing::LaunchedServer> oxia;
};

INSTANTIATE_TEST_SUITE_P(, ProtocolTest, ::testing::Bool(),
                         [](const auto& real) { return real.param ? "Oxia" : "Serve"; });

// The reason in the details of an error.
std::string ReasonOf(const rpc::Status& status) {
  const auto details = Parsed<pb::ErrorDetails>(status.details);
  if (details.details().empty()) return "";
  const auto info = Parsed<pb::ErrorInfo>(details.details(0).value());
  return info.domain() + " " + info.reason();
}

TEST_P(ProtocolTest, ShardsDivideTheHashesAndTheLeaderIsTheAddressDialled) {
  std::vector<std::pair<std::uint32_t, std::uint32_t>> ranges;
  for (const pb::Shard& each : table.shards()) {
    EXPECT_EQ(each.leader(), address);
    ranges.emplace_back(each.hashes().first(), each.hashes().last());
  }
  using Range = std::pair<std::uint32_t, std::uint32_t>;
  EXPECT_THAT(ranges, ::testing::UnorderedElementsAre(
                          Range(0, 0x3FFFFFFF), Range(0x40000000, 0x7FFFFFFF),
                          Range(0x80000000, 0xBFFFFFFF), Range(0xC0000000, 0xFFFFFFFF)));
  EXPECT_EQ(table.router(), pb::ShardTable::ROUTER_XXH3);
}

TEST_P(ProtocolTest, KeysAreOrderedByDepthFirstAndTheServersOwnAreHidden) {
  NewSession();
  for (const char* key : {"/o/b/c", "/o/b", "/o/", "/o/a-1", "/o0", "/o", "/o/a/x"}) Put(key);

  EXPECT_THAT(List("/o/", "/o//"), ElementsAre("/o/", "/o/a-1", "/o/b"));
  EXPECT_THAT(List("/o", "/p"), ElementsAre("/o", "/o0"));
  EXPECT_THAT(List("/o/a/", "/o/c/"), ElementsAre("/o/a/x", "/o/b/c"));
  EXPECT_THAT(List("////////", ""), IsEmpty());
}

TEST_P(ProtocolTest, NearestGetsFindNeighbours) {
  for (const char* key : {"/n/1", "/n/3", "/n/5"}) Put(key);
  EXPECT_EQ(Get("/n/3", pb::Get::MATCH_FLOOR).key(), "/n/3");
  EXPECT_EQ(Get("/n/4", pb::Get::MATCH_FLOOR).key(), "/n/3");
  EXPECT_EQ(Get("/n/3", pb::Get::MATCH_CEILING).key(), "/n/3");
  EXPECT_EQ(Get("/n/2", pb::Get::MATCH_CEILING).key(), "/n/3");
  EXPECT_EQ(Get("/n/3", pb::Get::MATCH_LOWER).key(), "/n/1");
  EXPECT_EQ(Get("/n/3", pb::Get::MATCH_HIGHER).key(), "/n/5");
  EXPECT_EQ(Get("////////", pb::Get::MATCH_HIGHER).outcome(), pb::OUTCOME_NO_KEY);
  EXPECT_FALSE(Get("/n/3").has_key());
}

TEST_P(ProtocolTest, PutsAndSessionsDrawVersionsButFailuresAndOverridesDoNot) {
  const std::int64_t first = Put("/v/a").version().id();
  NewSession();
  EXPECT_EQ(Put("/v/a", [](pb::Put& put) { put.set_expected_version(-1); }).outcome(),
            pb::OUTCOME_WRONG_VERSION);
  const pb::PutResult imported = Put("/v/b", [&](pb::Put& put) {
    put.set_override_version(first + 1000);
    put.set_override_modifications(7);
  });
  EXPECT_EQ(imported.version().id(), first + 1000);

  const pb::Version later = Put("/v/b").version();
  EXPECT_EQ(later.id(), first + 2);
  EXPECT_EQ(later.modifications(), 8);
}

TEST_P(ProtocolTest, ABatchAppliesPutsBeforeDeletesAndIsNoTransaction) {
  pb::WriteRequest request;
  request.add_deletes()->set_key("/b/put-and-deleted");
  request.add_deletes()->set_key("/b/missing");
  request.add_deletes()->set_key("/b/missing");
  request.mutable_deletes(2)->set_expected_version(3);
  AddPut(request, "/b/put-and-deleted");
  AddPut(request, "/b/refused").set_expected_version(3);
  AddPut(request, "/b/kept");

  const pb::WriteReply reply = Write(request);
  EXPECT_EQ(reply.puts(1).outcome(), pb::OUTCOME_WRONG_VERSION);
  EXPECT_EQ(reply.deletes(0).outcome(), pb::OUTCOME_OK);
  EXPECT_EQ(reply.deletes(1).outcome(), pb::OUTCOME_NO_KEY);
  EXPECT_EQ(reply.deletes(2).outcome(), pb::OUTCOME_WRONG_VERSION);
  EXPECT_THAT(List("/b/", "/b//"), ElementsAre("/b/kept"));
}

TEST_P(ProtocolTest, AWriteStreamAnswersInOrderAndNeedsItsHeaders) {
  std::vector<pb::WriteRequest> requests(1500);
  for (auto& request : requests) {
    request.set_shard(shard);
    AddPut(request, "/stream");
  }
  rpc::Stream* stream = StreamWrites(requests, /*headers=*/true);
  for (int i = 0; i < 1500; ++i) {
    ASSERT_EQ(Next<pb::WriteReply>(stream).puts(0).version().modifications(), i);
  }
  EXPECT_EQ(Read(StreamWrites({requests[0]}, /*headers=*/false)), std::nullopt);
}

TEST_P(ProtocolTest, LargeRepliesComeInChunks) {
  pb::RangeRequest range;
  range.set_shard(shard);
  range.set_start("/large/");
  range.set_end("/large//");
  for (int i = 0; i < 6; ++i) {
    Put("/large/" + std::to_string(i), [](pb::Put& put) { put.mutable_value()->resize(900'000); });
  }

  rpc::Stream* stream = Listen("RangeScan", range);
  std::string names;
  while (const std::optional<std::string> chunk = Read(stream)) {
    EXPECT_LT(chunk->size(), 3'000'000);
    const auto reply = Parsed<pb::ReadReply>(chunk);
    for (const pb::GetResult& result : reply.results()) names += result.key().back();
  }
  EXPECT_EQ(names, "012345");
}

TEST_P(ProtocolTest, ASequenceAddsToItsHighestKeyEvenIfThatRepeatsANumber) {
  const auto next = [](pb::Put& put) {
    put.set_partition_key("any");
    put.add_sequence_deltas(2);
    put.add_sequence_deltas(5);
  };
  EXPECT_EQ(Put("/s/q", next).key(), "/s/q-00000000000000000002-00000000000000000005");
  const std::string second = Put("/s/q", next).key();
  EXPECT_EQ(second, "/s/q-00000000000000000004-00000000000000000010");

  pb::SequenceRequest request;
  request.set_shard(shard);
  request.set_key("/s/q");
  EXPECT_EQ(Next<pb::SequenceUpdate>(Listen("GetSequenceUpdates", request)).highest_key(), second);
  pb::WriteRequest removal;
  removal.add_deletes()->set_key(second);
  Write(removal);
  EXPECT_EQ(Put("/s/q", next).key(), second);
}

TEST_P(ProtocolTest, ANumberThatASequenceRepeatsIsAnnouncedAgain) {
  const auto next = [](pb::Put& put) {
    put.set_partition_key("any");
    put.add_sequence_deltas(1);
  };
  Put("/u/q", next);
  pb::WriteRequest removal;
  const std::string key = Put("/u/q", next).key();
  removal.add_deletes()->set_key(key);
  pb::SequenceRequest request;
  request.set_shard(shard);
  request.set_key("/u/q");
  rpc::Stream* updates = Listen("GetSequenceUpdates", request);
  EXPECT_EQ(Next<pb::SequenceUpdate>(updates).highest_key(), key);
  Write(removal);
  Put("/u/q", next);
  EXPECT_EQ(Next<pb::SequenceUpdate>(updates).highest_key(), key);
}

TEST_P(ProtocolTest, AGetInAnIndexFindsNeighboursOfThatIndexAlone) {
  PutIndexed("/g/before", "f", "9");
  PutIndexed("/g/after", "h", "0");
  for (const char* name : {"/g/b", "/g/c"}) PutIndexed(name, "g", "3");
  PutIndexed("/g/a", "g", "1");
  PutIndexed("/g/d", "g", "5");
  const auto find = [&](const std::string& key, pb::Get::Match match) {
    pb::ReadRequest request;
    pb::Get& get = *request.add_gets();
    get.set_index("g");
    get.set_key(key);
    get.set_match(match);
    const pb::GetResult result = Ask<pb::ReadReply>("Read", request).results(0);
    return result.outcome() == pb::OUTCOME_OK ? result.index_key() + result.key() : "none";
  };
  const auto around = [&](const std::string& key) {
    return std::vector{find(key, pb::Get::MATCH_LOWER), find(key, pb::Get::MATCH_FLOOR),
                       find(key, pb::Get::MATCH_EQUAL), find(key, pb::Get::MATCH_CEILING),
                       find(key, pb::Get::MATCH_HIGHER)};
  };
  EXPECT_THAT(around("0"), ElementsAre("none", "none", "none", "1/g/a", "1/g/a"));
  EXPECT_THAT(around("3"), ElementsAre("1/g/a", "3/g/b", "3/g/b", "3/g/b", "5/g/d"));
  EXPECT_THAT(around("4"), ElementsAre("3/g/c", "3/g/c", "none", "5/g/d", "5/g/d"));
  EXPECT_THAT(around("6"), ElementsAre("5/g/d", "5/g/d", "none", "none", "none"));
}

TEST_P(ProtocolTest, IndexEntriesFollowTheLastPutAndGoWithTheirRecords) {
  for (const char* name : {"/i/deleted", "/i/moved", "/i/plain", "/i/range", "/i/z é%"}) {
    PutIndexed(name, "a.io/i", "/i/m");
  }
  PutIndexed("/i/moved", "a.io/i", "/i/z");
  Put("/i/plain");
  pb::WriteRequest request;
  request.add_deletes()->set_key("/i/deleted");
  request.add_delete_ranges()->set_start("/i/r");
  request.mutable_delete_ranges(0)->set_end("/i/s");
  Write(request);

  pb::RangeRequest range;
  range.set_index("a.io/i");
  range.set_start("/i/");
  range.set_end("/i/~");
  EXPECT_THAT(Ask<pb::ListReply>("List", range).keys(), ElementsAre("/i/z é%", "/i/moved"));
  const auto scanned = Ask<pb::ReadReply>("RangeScan", range);
  ASSERT_EQ(scanned.results_size(), 2);
  EXPECT_EQ(scanned.results(1).key() + " " + scanned.results(1).value(), "/i/moved value");
}

TEST_P(ProtocolTest, TheLastPutDecidesWhichSessionAKeyEndsWith) {
  const pb::SessionRef first = NewSession();
  const pb::SessionRef second = NewSession();
  for (const char* key : {"/e/own", "/e/taken", "/e/plain"}) PutIn(first, key);
  PutIn(second, "/e/taken");
  Put("/e/plain");

  EXPECT_TRUE(CallShard("CloseSession", first).status.ok());
  EXPECT_THAT(List("/e/", "/e//"), ElementsAre("/e/plain", "/e/taken"));
  EXPECT_EQ(PutIn(first, "/e/late").outcome(), pb::OUTCOME_NO_SESSION);
  for (const char* method : {"KeepAlive", "CloseSession"}) {
    const rpc::Status status = CallShard(method, first).status;
    EXPECT_EQ(status.code, Code::kNotFound);
    EXPECT_EQ(ReasonOf(status), "oxia.io SESSION_NOT_FOUND");
  }
}

TEST_P(ProtocolTest, ASessionBelongsToOneShard) {
  const pb::SessionRef session = NewSession();
  shard = table.shards(1).id();
  EXPECT_EQ(PutIn(session, "/elsewhere").outcome(), pb::OUTCOME_NO_SESSION);
}

TEST_P(ProtocolTest, ASessionLastsFromTwoSecondsToFiveMinutes) {
  for (const std::uint32_t timeout_ms : {1'999, 300'001}) {
    const rpc::Status status = CallShard("CreateSession", Lasting(timeout_ms)).status;
    EXPECT_EQ(ReasonOf(status), "oxia.io INVALID_SESSION_TIMEOUT");
  }
}

TEST_P(ProtocolTest, ASilentSessionExpiresAndItsKeysAreReportedDeleted) {
  rpc::Stream* stream = Follow();
  Next<pb::NotificationBatch>(stream);
  ASSERT_EQ(PutIn(NewSession(4'000), "/silent").outcome(), pb::OUTCOME_OK);

  EXPECT_THAT(Describe(Next<pb::NotificationBatch>(stream)), IsEmpty());
  EXPECT_THAT(Describe(Next<pb::NotificationBatch>(stream)), ElementsAre("created /silent"));
  EXPECT_THAT(Describe(Next<pb::NotificationBatch>(stream)), ElementsAre("deleted /silent"));
}

TEST_P(ProtocolTest, ABatchReportsOnlyTheLastChangeToEachKeyAndCanBeReadAgain) {
  rpc::Stream* stream = Follow();
  const auto start = Next<pb::NotificationBatch>(stream);
  EXPECT_THAT(Describe(start), IsEmpty());

  pb::WriteRequest request;
  for (const char* key : {"/w/twice", "/w/twice", "/w/gone", "/w/x1"}) AddPut(request, key);
  AddPut(request, "/w/imported").set_override_modifications(3);
  request.add_deletes()->set_key("/w/gone");
  pb::DeleteRange& range = *request.add_delete_ranges();
  range.set_start("/w/x");
  range.set_end("/w/y");
  Write(request);

  for (rpc::Stream* each : {stream, Follow(start.offset())}) {
    const auto batch = Next<pb::NotificationBatch>(each);
    EXPECT_EQ(batch.offset(), start.offset() + 1);
    EXPECT_THAT(Describe(batch),
                ElementsAre("created /w/x1", "deleted /w/gone", "modified /w/imported",
                            "modified /w/twice", "range /w/x/w/y"));
  }
  EXPECT_THAT(List("/w/", "/w//"), ElementsAre("/w/imported", "/w/twice"));
}

TEST_P(ProtocolTest, TheOlderServiceNameWorksAndUnknownMethodsDoNot) {
  EXPECT_TRUE(
      CallShard("/io.streamnative.oxia.proto.OxiaClient/KeepAlive", NewSession()).status.ok());
  EXPECT_EQ(Call("Compact", "").status.code, Code::kUnimplemented);
  EXPECT_EQ(Call("/grpc.health.v1.Health/Check", "").message, "\x08\x01");
}

TEST_F(WireTest, HashesAreOxias) {
  EXPECT_EQ(HomeOf("foo", 256), 125730186 >> 24);
  EXPECT_EQ(HomeOf("bar", 256), 2687685474 >> 24);
  EXPECT_EQ(RangeOf(1, 3).first, 1431655766);
  EXPECT_EQ(RangeOf(2, 3).last, 0xFFFFFFFF);
}

TEST_F(WireTest, OldErrorsAreNumbersWithoutDetails) {
  ServerOptions options;
  options.old_errors = true;
  StartOurs(options);
  const rpc::Status status = CallShard("KeepAlive", pb::SessionRef()).status;
  EXPECT_EQ(static_cast<int>(status.code), 108);
  EXPECT_THAT(status.details, IsEmpty());
}

TEST_F(WireTest, AMalformedRequestChangesNothing) {
  StartOurs();
  const std::vector<std::function<void(pb::Put&)>> flaws = {
      [](pb::Put& put) { put.add_sequence_deltas(1); },
      [](pb::Put& put) { put.set_key("__oxia/commit-offset"); },
      [](pb::Put& put) { put.add_indexes(); }};
  for (const auto& flaw : flaws) {
    pb::WriteRequest request;
    AddPut(request, "/innocent");
    flaw(AddPut(request, "/flawed"));
    EXPECT_FALSE(CallShard("Write", request).status.ok());
  }
  EXPECT_EQ(Call("Write", "\xff\xff").status.code, Code::kInvalidArgument);
  EXPECT_EQ(Call("Write", "").status.code, Code::kInvalidArgument);
  EXPECT_THAT(List("", ""), IsEmpty());

  shard = -5;
  EXPECT_EQ(ReasonOf(CallShard("Write", pb::WriteRequest()).status), "oxia.io SHARD_NOT_FOUND");
}

TEST_F(WireTest, ResumingAmongTrimmedNotificationsSkipsAheadInSilence) {
  ServerOptions options;
  options.notification_bytes = 0;
  StartOurs(options);
  for (const char* key : {"/a", "/b", "/c"}) Put(key);

  const auto batch = Next<pb::NotificationBatch>(Follow(-1));
  EXPECT_EQ(batch.offset(), 2);
  EXPECT_THAT(Describe(batch), ElementsAre("created /c"));
}

TEST_F(WireTest, AFollowerThatDoesNotReadHoldsUpNobodyAndIsEndedRatherThanSkipped) {
  ServerOptions options;
  options.notification_bytes = 1 << 20;
  StartOurs(options);
  rpc::Stream* stream = Follow();
  std::int64_t offset = Next<pb::NotificationBatch>(stream).offset();
  constexpr int kWrites = 200;
  for (int i = 0; i < kWrites; ++i) Put(std::string(250'000, 'k'));

  while (const std::optional<std::string> batch = Read(stream)) {
    ASSERT_EQ(Parsed<pb::NotificationBatch>(batch).offset(), ++offset);
    ASSERT_LT(offset, kWrites - 1);
  }
  EXPECT_EQ(stream->status().code, Code::kUnavailable);
}

TEST_F(WireTest, ReadersThatNeverReadAreRefusedPastABoundAndSessionsGoOn) {
  StartOurs();
  const pb::SessionRef session = NewSession();
  Put("/large", [](pb::Put& put) { put.mutable_value()->resize(16 << 20); });
  pb::ReadRequest request;
  request.set_shard(shard);
  for (int i = 0; i < 100; ++i) {
    request.add_gets()->set_key("/large");
    request.mutable_gets(i)->set_with_value(true);
  }
  pb::ReadRequest probe = request;
  probe.mutable_gets()->DeleteSubrange(1, 99);

  std::vector<rpc::Stream*> stalled;
  while (CallShard("Read", probe).status.code != Code::kResourceExhausted) {
    ASSERT_LT(stalled.size(), 30);
    stalled.push_back(Listen("Read", request));
  }
  EXPECT_TRUE(CallShard("KeepAlive", session).status.ok());
}

TEST_F(WireTest, NumbersAtTheirEndAreRefusedAndNotRepeated) {
  StartOurs();
  Put("/count", [](pb::Put& put) { put.set_override_modifications(INT64_MAX); });
  pb::WriteRequest again;
  AddPut(again, "/count");
  EXPECT_EQ(CallShard("Write", again).status.code, Code::kInvalidArgument);

  pb::WriteRequest far;
  AddPut(far, "/q").set_partition_key("any");
  far.mutable_puts(0)->add_sequence_deltas(UINT64_MAX / 2 + 1);
  Write(far);
  EXPECT_EQ(CallShard("Write", far).status.code, Code::kInvalidArgument);
}

TEST_F(WireTest, AFolderKeepsIndexesAndRocksDbRefusesWhatItWouldMiss) {
  const testing::ScratchFolder scratch;
  ServerOptions options;
  options.listen = "127.0.0.1:0";
  options.data = scratch / "data";
  if (ErrorOf(Server::Start(options)) == Error::kUnsupported) GTEST_SKIP() << "no RocksDB";
  const auto open_directly = [&] {
    StartOurs();
    return ErrorOf(Connect("rocksdb:" + options.data).Get());
  };
  StartOurs(options);
  PutIndexed("foo", "i", "k");  // its home is the first shard
  EXPECT_EQ(open_directly(), Error::kUnsupported);

  StartOurs(options);
  pb::RangeRequest range;
  range.set_index("i");
  range.set_end("z");
  EXPECT_THAT(Ask<pb::ListReply>("List", range).keys(), ElementsAre("foo"));
  Put("foo");
  EXPECT_THAT(Ask<pb::ListReply>("List", range).keys(), IsEmpty());
  EXPECT_EQ(open_directly(), Error::kNone);

  StartOurs(options);
  Put("bar");
  EXPECT_EQ(open_directly(), Error::kUnsupported);
}

TEST_F(WireTest, AFolderKeepsSessionsNotificationsAndMisplacedKeys) {
  const testing::ScratchFolder scratch;
  ServerOptions options;
  options.listen = "127.0.0.1:0";
  options.data = scratch / "data";
  if (ErrorOf(Server::Start(options)) == Error::kUnsupported) GTEST_SKIP() << "no RocksDB";
  StartOurs(options);
  const pb::SessionRef session = NewSession();
  for (const char* key : {"foo", "bar"}) PutIn(session, key);  // they hash to different shards
  const pb::Version before = Get("bar").version();

  StartOurs(options);
  EXPECT_TRUE(CallShard("KeepAlive", session).status.ok());
  EXPECT_THAT(List("", ""), ElementsAre("bar", "foo"));
  EXPECT_EQ(Get("bar").version().SerializeAsString(), before.SerializeAsString());
  EXPECT_THAT(Describe(Next<pb::NotificationBatch>(Follow(1))), ElementsAre("created bar"));
  EXPECT_GT(NewSession().session(), session.session());
  EXPECT_GT(Put("foo").version().id(), before.id());
  StartOurs();  // lets go of the folder before it is deleted
}

}  // namespace
}  // namespace metastore::internal::server
