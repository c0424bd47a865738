// Servers that lack or withhold something, and numbers at the end of their range.
#include <fmt/core.h>
#include <metastore/queued_lock.h>

#include "conformance/bare_session.h"
#include "tests/backends/zookeeper/administered.h"

namespace metastore::testing {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Not;
using namespace std::chrono_literals;

using LimitsTest = AdministeredTest;

std::vector<Error> PutMany(const Store& store, int count, const std::string& value,
                           PutOptions options) {
  std::vector<Future<Written>> puts;
  for (int i = 0; i < count; ++i) {
    puts.push_back(store.Put(fmt::format("/many/{:0100}", i), value, options));
  }
  return Outcomes(std::move(puts));
}

TEST_F(LimitsTest, AFullSequenceGivesItsLastNumberOnceAndThenAnError) {
  Use(Launch());
  Admin("age", {"/q", "0", "2147483646"});
  url_ = "zk://" + server_->Address();
  BareSession session(url_, options_);
  std::vector<Write> writes = {Write::Put("/q/a", ""), Write::Put("/q/b", ""),
                               Write::Put("/q/c", "")};
  for (Write& write : writes) write.sequential = true;
  EXPECT_THAT(session.Apply(writes),
              ElementsAre(Error::kNone, Error::kUnsupported, Error::kUnsupported));

  const auto used_up = FailsWith(Error::kUnsupported, "sequence of \"/q\" is used up");
  EXPECT_THAT(session.Apply(writes[0]).status(), used_up);
  EXPECT_THAT(Mutex(OpenStore(), "/q").Lock().Get().status(), used_up);
  EXPECT_EQ(Must(session.Call(&Backend::NextSequence, "/q")), session.info().traits.max_sequence);

  // A name that the full counter would give again.
  session.Put("/q/a2147483647");
  EXPECT_THAT(BareSession(url_, options_).Apply(writes[0]).status(), used_up);
  EXPECT_EQ(Must(session.Call(&Backend::Children, "/q", true)).size(), 2);
}

TEST_F(LimitsTest, VersionsCompareUpToTheLastOneAndZxidsUpToTheRoomInAToken) {
  Use(Launch());
  url_ = "zk://" + server_->Address();
  Admin("age", {"/a", "2147483647", "0"});
  {
    const Store store = OpenStore();
    const Version past =
        Must(store.Put("/a", "", {.if_version = Version(2147483647)})).stat.version;
    EXPECT_EQ(past, Version(2147483648));
    EXPECT_EQ(Outcome(store.Put("/a", "", {.if_version = past})), Error::kNone);
    EXPECT_EQ(Outcome(store.Put("/a", "", {.if_version = past})), Error::kBadVersion);
  }
  Admin("age", {"/a", "4294967295", "0"});
  EXPECT_THAT(OpenStore().Put("/a", "", {.if_version = Version(4294967295)}).Get().status(),
              FailsWith(Error::kUnsupported, "without a condition"));

  Admin("age", {"/a", "0", "0", std::to_string(std::int64_t{1} << 52)});
  EXPECT_THAT(Connect(url_, options_).Get().status(), FailsWith(Error::kUnsupported, "zxid"));
}

TEST_F(LimitsTest, OneConnectionIsEnoughAndTheLackOfAnyIsNamed) {
  Use(Launch({{"maxClientCnxns", "1"}}));
  const Store store = OpenStore();
  const Recorder<Event> events;
  const Subscription watch = Must(store.Watch("/a", events));
  Must(store.Put("/a", std::string(100'000, 'v')));
  EXPECT_TRUE(events.Awaits({EventType::kResync, "/a"}));
  EXPECT_EQ(Must(store.Get("/a"))->value.size(), 100'000);
  EXPECT_THAT(Refusal(options_), FailsWith(Error::kUnavailable, "maxClientCnxns"));

  const SessionId session = SessionOf(store);
  Must(server_->Kill());
  Must(server_->Restart());
  EXPECT_EQ(Must(store.Get("/probe")).value().stat.session, session);
}

TEST_F(LimitsTest, WithoutRecursiveWatchesLocksPassAndAMigrationIsToldWhy) {
  Use(Launch({{"watchManagerName", "org.apache.zookeeper.server.watch.WatchManagerOptimized"}}));
  BareSession session(url_, options_);
  auto flushing = session.Call(&Backend::FlushWatches);

  const Store first = OpenStore();
  const Store second = OpenStore();
  auto held = Must(Mutex(first, "/lock").Lock());
  auto waiting = Mutex(second, "/lock").Lock({.wait = 20s});
  ASSERT_TRUE(Eventually([&] { return Must(first.Children("/lock")).size() == 2; }));
  EXPECT_EQ(Must(session.Call(&Backend::Count, std::vector<std::string>())), 3);
  Must(held.Release().Get());
  EXPECT_EQ(Outcome(std::move(waiting)), Error::kNone);
  EXPECT_THAT(flushing.Get(), FailsWith(Error::kUnsupported, "WatchManagerOptimized"));
}

TEST_F(LimitsTest, RequestsShrinkToASmallerBufferAndWhatCannotIsRefused) {
  Use(Launch({{"java", "-XX:TieredStopAtLevel=1 -Djute.maxbuffer=20000"}}));
  {
    const Store store = OpenStore();
    const Recorder<SessionEventType> events;
    const Subscription subscription = RecordSessionEvents(store, events);
    EXPECT_THAT(store.Put("/large", std::string(20'000, 'v')).Get().status(),
                FailsWith(Error::kInvalidArgument, "jute.maxbuffer"));
    Must(store.Put("/large", std::string(19'000, 'v')));
    EXPECT_THAT(PutMany(store, 1000, "v", {}), Each(Error::kNone));
    EXPECT_THAT(events.items(), Not(Contains(SessionEventType::kConnectionLost)));

    BareSession session(url_, options_);
    EXPECT_EQ(session.Scan("/many").size(), 1001);
    Must(session.Call(&Backend::AdvanceSequence, "/q", 2000).Get());
    EXPECT_EQ(Must(session.Call(&Backend::NextSequence, "/q")), 2000);

    const std::vector<Error> ephemeral = PutMany(store, 1000, "", {.ephemeral = true});
    EXPECT_THAT(ephemeral, Contains(Error::kNone));
    EXPECT_THAT(ephemeral, Contains(Error::kOverloaded));
    Must(store.Close());
  }
  Must(server_->Kill());
  Must(server_->Restart());
}

TEST_F(LimitsTest, ThrottledRequestsAreSentAgainOnTheSameConnections) {
  Use(Launch({{"request_throttle_max_requests", "1"}, {"throttled_op_wait_time", "1"}}));
  const Store store = OpenStore();
  const Store other = OpenStore();
  std::vector<Future<Written>> puts;
  std::vector<Future<std::optional<Record>>> gets;
  for (int i = 0; i < 2000; ++i) {
    puts.push_back((i % 2 == 0 ? store : other).Put("/q/n", "", {.sequential = true}));
    gets.push_back(store.Get(fmt::format("/absent/{}", i)));
  }
  EXPECT_THAT(Outcomes(std::move(puts)), Each(Error::kNone));
  EXPECT_THAT(Outcomes(std::move(gets)), Each(Error::kNone));
  EXPECT_EQ(Must(store.Children("/q")).size(), 2000);
  EXPECT_NE(Admin("figure", {"throttled_ops"}), "0");
}

TEST_F(LimitsTest, LocalSessionsAndAReadOnlyServerAreNamed) {
  Use(Launch({{"localSessionsEnabled", "true"},
              {"java", "-XX:TieredStopAtLevel=1 -Dreadonlymode.enabled=true"}},
             2));
  EXPECT_THAT(Connect(url_, options_).Get().status(),
              FailsWith(Error::kUnsupported, "localSessionsUpgradingEnabled"));
  options_.read_only = true;
  EXPECT_THAT(Must(OpenStore().Children("/")), IsEmpty());

  Must(server_->Kill(1));
  ASSERT_TRUE(Eventually([&] { return Admin("is_read_only") == "True"; }));
  EXPECT_THAT(Refusal(options_), FailsWith(Error::kUnavailable, "read-only"));
}

}  // namespace
}  // namespace metastore::testing
