// The store's own duties, on the simulator: sessions, deadlines, batches, watches and bounds.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <metastore/stats.h>
#include <metastore/testing/cluster.h>

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Type = SessionEventType;

constexpr InterceptOptions kAlways = {.times = InterceptOptions::kAlways};

class StoreTest : public ::testing::TestWithParam<Scope> {
 protected:
  StoreTest() {
    listening = store.OnSessionEvent([this](const SessionEvent& event) {
      events.push_back(event.type);
      times.push_back(cluster.Now());
    });
    EXPECT_TRUE(store.Ready().Get().ok());
  }

  Cluster cluster{{.scope = GetParam()}};
  Client& app = cluster.AddClient("app");
  Store& store = app.store();
  std::vector<Type> events;
  std::vector<Time> times;
  Subscription listening;
};

TEST_P(StoreTest, AShortOutageKeepsTheSessionAndCallsWaitItOut) {
  ASSERT_TRUE(store.Put("/up", "", {.ephemeral = true}).Get().ok());
  cluster.Partition(app, Outage::kReported);
  cluster.Advance(1s);
  auto put = store.Put("/a", "1");
  cluster.Advance(10s);
  cluster.Heal(app);
  EXPECT_TRUE(put.Get().ok());
  cluster.Advance(1min);
  EXPECT_THAT(events, ElementsAre(Type::kConnectionLost, Type::kReconnected));
  EXPECT_EQ(cluster.OwnerOf("/up"), "app");
}

TEST_P(StoreTest, AFrozenServerIsGivenUpBeforeItCanExpireTheSession) {
  ASSERT_TRUE(store.Put("/up", "", {.ephemeral = true}).Get().ok());
  cluster.Advance(7s);
  const Time frozen = cluster.Now();
  cluster.Partition(app);
  ASSERT_TRUE(cluster.RunUntil([&] { return !cluster.Read("/up"); }));
  ASSERT_THAT(events, ElementsAre(Type::kConnectionLost, Type::kSessionLost));
  EXPECT_LE(times[0] - frozen, 15s);
  EXPECT_GE(times[1] - frozen, 23s);
  EXPECT_LE(times[1] + 1s, cluster.Now());

  cluster.Heal(app);
  EXPECT_TRUE(store.Put("/a", "1").Get().ok());
  cluster.RunUntilIdle();
  EXPECT_THAT(events, ElementsAre(Type::kConnectionLost, Type::kSessionLost, Type::kReconnected,
                                  Type::kSessionReestablished));
}

TEST_P(StoreTest, AProcessThatWakesPastItsDeadlineWritesOnlyOnANewSession) {
  const SessionId before = store.Put("/a", "", {.ephemeral = true}).Get()->stat.session;
  cluster.Pause(app);
  auto put = store.Put("/b", "", {.ephemeral = true});
  cluster.Advance(28s);
  cluster.Resume(app);
  EXPECT_NE(put.Get()->stat.session, before);
}

TEST_P(StoreTest, CallsSucceedOnceAServerThatWasDownAtFirstIsBack) {
  cluster.server().Stop();
  Store& late = cluster.AddClient("late").store();
  const Time start = cluster.Now();
  const auto refused = late.Put("/a", "1", {.timeout = 2s}).Get();
  EXPECT_EQ(ErrorOf(refused), Error::kUnavailable);
  EXPECT_THAT(MessageOf(refused.status()), HasSubstr("memory:main"));
  EXPECT_EQ(cluster.Now() - start, 2s);
  cluster.server().Start();
  EXPECT_TRUE(late.Put("/b", "1").Get().ok());
  EXPECT_FALSE(cluster.Read("/a"));
}

TEST_P(StoreTest, CallsWithTheDefaultTimeoutAndWithOthersEachEndAtTheirOwnDeadline) {
  cluster.Partition(app, Outage::kReported);
  const Time start = cluster.Now();
  const Duration usual = Options().timeout;
  const std::vector<std::optional<Duration>> timeouts = {2 * usual,    std::nullopt, 1s,
                                                         std::nullopt, usual,        usual - 5s};
  std::vector<Duration> expected;
  std::vector<Duration> ended(timeouts.size());
  for (std::size_t i = 0; i < timeouts.size(); ++i) {
    expected.push_back(cluster.Now() - start + timeouts[i].value_or(usual));
    store.Put("/a", "", {.timeout = timeouts[i]}).OnReady([&, i](const auto& /*failed*/) {
      ended[i] = cluster.Now() - start;
    });
    cluster.Advance(100ms);
  }
  cluster.Advance(3 * usual);
  EXPECT_EQ(ended, expected);
  EXPECT_EQ(store.Stats().Get()->pending_calls, 0U);
}

TEST_P(StoreTest, AFutureOutlivesItsStoreAndKeepsItsResult) {
  std::optional<Store> other = *Open(cluster.server().url(), app.options());
  auto written = other->Put("/a", std::string(100'000, 'v'));
  ASSERT_TRUE(written.WaitFor(1s));
  cluster.Intercept(Match().Gets().At("/a"), Fault::kHoldRequest);
  auto unanswered = other->Get("/a");
  other.reset();
  EXPECT_EQ(written.Get()->path, "/a");
  EXPECT_EQ(ErrorOf(unanswered.Get()), Error::kClosed);
}

TEST_P(StoreTest, RefusedCredentialsFailCallsAtOnce) {
  Client& stranger = cluster.AddClient("stranger");
  cluster.Intercept(Match().From(stranger).Of(Operation::Kind::kConnect), Fault::kFail,
                    {.times = InterceptOptions::kAlways, .error = Error::kUnauthenticated});
  const Time start = cluster.Now();
  EXPECT_EQ(ErrorOf(stranger.store().Get("/a").Get()), Error::kUnauthenticated);
  EXPECT_LT(cluster.Now() - start, 100ms);
}

TEST_P(StoreTest, AWriteWhoseReplyIsLostIsNotSentAgainButAReadIs) {
  cluster.DropNextReply(app);
  EXPECT_EQ(ErrorOf(store.Put("/a", "1", {.if_absent = true}).Get()), Error::kOutcomeUnknown);
  EXPECT_EQ(cluster.WriteCount(app), 1);
  cluster.Intercept(Match().Gets().At("/a"), Fault::kLoseReply, {.times = 3});
  EXPECT_EQ((*store.Get("/a").Get())->value, "1");
  cluster.Intercept(Match().Puts().At("/b"), Fault::kFail, {.times = 3});
  EXPECT_TRUE(store.Put("/b", "1").Get().ok()) << "one that surely did nothing is";
}

TEST_P(StoreTest, LaterCallsOnAPathWaitForAWriteThatTimedOut) {
  Interception slow = cluster.Intercept(Match().Puts().At("/a"), Fault::kHoldRequest);
  EXPECT_EQ(ErrorOf(store.Put("/a", "1", {.timeout = 1s}).Get()), Error::kOutcomeUnknown);
  EXPECT_EQ(ErrorOf(store.Put("/a", "never", {.timeout = 1s}).Get()), Error::kTimeout);
  auto read = store.Get("/a", {.fresh = true});
  auto second = store.Put("/a", "2");
  auto third = store.Put("/a", "3");
  EXPECT_TRUE(store.Put("/other", "").Get().ok());
  slow.Release();
  EXPECT_TRUE(read.Get()->has_value());
  EXPECT_TRUE(second.Get().ok() && third.Get().ok());
  EXPECT_EQ(cluster.Read("/a")->value, "3");
  EXPECT_EQ(cluster.WriteCount(app, "/a"), 3);
}

TEST_P(StoreTest, WhatQueuesBehindARequestGoesInOneBatchAndFailsAlone) {
  cluster.server().traits().max_batches_in_flight = 1;
  Store& packer = cluster.AddClient("packer").store();
  ASSERT_TRUE(packer.Put("/r7", "").Get().ok());
  Interception slow = cluster.Intercept(Match().Puts().At("/first"), Fault::kHoldReply);
  packer.Put("/first", "").Detach();
  cluster.RunUntilIdle();
  ASSERT_EQ(slow.count(), 1) << "an idle store sends at once";
  std::vector<Future<Written>> puts;
  for (int i = 0; i < 100; ++i)
    puts.push_back(packer.Put("/r" + std::to_string(i), "", {.if_absent = true}));
  cluster.RunUntilIdle();
  slow.Release();
  for (int i = 0; i < 100; ++i) {
    EXPECT_EQ(ErrorOf(puts[i].Get()), i == 7 ? Error::kBadVersion : Error::kNone);
  }
  const StoreStats stats = *packer.Stats().Get();
  EXPECT_EQ(stats.write_batch_sizes.count, 3);
  EXPECT_EQ(stats.write_microseconds.count, 102);
  EXPECT_EQ(stats.errors.at(Error::kBadVersion), 1);
  EXPECT_EQ(stats.session_state, "connected");
  EXPECT_EQ(stats.migration_phase, "NOT_STARTED");
}

TEST_P(StoreTest, CloseCompletesEveryPendingCallAtOnce) {
  cluster.Intercept(Match().At("/a"), Fault::kHoldRequest, kAlways);
  auto sent = store.Put("/a", "1");
  auto queued = store.Put("/a", "2");
  auto read = store.Get("/a");
  cluster.RunUntilIdle();
  const Time start = cluster.Now();
  store.Close().Detach();
  EXPECT_EQ(ErrorOf(sent.Get()), Error::kOutcomeUnknown);
  EXPECT_EQ(ErrorOf(queued.Get()), Error::kClosed);
  EXPECT_EQ(ErrorOf(read.Get()), Error::kClosed);
  EXPECT_EQ(ErrorOf(store.Watch("/", [](auto&) {}).Get()), Error::kClosed);
  EXPECT_EQ(cluster.Now(), start);
  EXPECT_TRUE(store.Close().Get().ok());
  EXPECT_THAT(cluster.server().Children("/.metastore/members"), IsEmpty());
}

TEST_P(StoreTest, AFloodOfCallersIsRefusedUntilTheQueueDrains) {
  Options options;
  options.max_pending_calls = 10;
  options.max_pending_bytes = 5000;
  Store& small = cluster.AddClient("small", options).store();
  auto large = small.Put("/a", std::string(6000, 'x'));
  EXPECT_THAT(MessageOf(small.Put("/b", "").Get().status()), HasSubstr("max_pending_bytes"));
  EXPECT_TRUE(large.Get().ok());
  for (int i = 0; i < 10; ++i) small.Get("/b").Detach();
  EXPECT_EQ(ErrorOf(small.Get("/b").Get()), Error::kOverloaded);
  cluster.RunUntilIdle();
  EXPECT_TRUE(small.Get("/b").Get().ok());
}

TEST_P(StoreTest, CallsAreRefusedWhileTooManyResultsWaitForAStuckCallback) {
  Options options;
  options.max_pending_calls = 10;
  Store& stuck = cluster.AddClient("stuck", options).store();
  int answered = 0;
  stuck.Get("/a").OnReady([&](const auto&) {
    for (int i = 0; i < 10; ++i) {
      EXPECT_TRUE(stuck.Get("/a").Get().ok());
      stuck.Get("/a").OnReady([&](const auto& record) { answered += record.ok(); });
    }
    EXPECT_TRUE(store.Put("/time-passes", "").Get().ok());
    EXPECT_TRUE(store.Put("/time-passes", "").Get().ok());
    EXPECT_EQ(ErrorOf(stuck.Get("/a").Get()), Error::kOverloaded);
  });
  cluster.Advance(5s);
  EXPECT_EQ(answered, 10);
  EXPECT_TRUE(stuck.Get("/a").Get().ok());
}

TEST_P(StoreTest, ASlowListenerGetsAResyncInPlaceOfABacklog) {
  Options options;
  options.max_pending_events = 3;
  Store& slow = cluster.AddClient("slow", options).store();
  ASSERT_TRUE(cluster.server().Put("/a", "").ok());
  std::vector<EventType> seen;
  const auto watch = slow.Watch("/a",
                                [&](const Event& event) {
                                  seen.push_back(event.type);
                                  for (int i = 0; seen.size() == 1 && i < 50; ++i) {
                                    EXPECT_TRUE(slow.Put("/a", "").Get().ok());
                                  }
                                })
                         .Get();
  ASSERT_TRUE(store.Put("/a", "").Get().ok());
  cluster.Advance(5s);
  EXPECT_LE(seen.size(), 7);
  EXPECT_THAT(seen, ::testing::Contains(EventType::kResync));
  ASSERT_TRUE(store.Delete("/a").Get().ok());
  cluster.RunUntilIdle();
  EXPECT_EQ(seen.back(), EventType::kDeleted);
}

TEST_P(StoreTest, AWatchOutlivesItsSessionAndAThrowingListener) {
  std::vector<Event> seen;
  auto watch = store
                   .Watch("/",
                          [&](const Event& event) {
                            seen.push_back(event);
                            throw std::runtime_error("careless");
                          })
                   .Get();
  cluster.ExpireSession(app);
  cluster.Advance(5s);
  ASSERT_TRUE(cluster.server().Put("/a", "").ok());
  cluster.RunUntilIdle();
  watch->Cancel();
  ASSERT_TRUE(store.Put("/b", "").Get().ok());
  cluster.RunUntilIdle();
  EXPECT_THAT(seen, ElementsAre(Event{EventType::kResync, "/"}, Event{EventType::kCreated, "/a"},
                                Event{EventType::kChildrenChanged, "/"}));
}

TEST_P(StoreTest, AWatchThatANewSessionRefusesIsAskedForAgain) {
  std::vector<EventType> seen;
  const auto watch =
      store.Watch("/a", [&](const Event& event) { seen.push_back(event.type); }).Get();
  cluster.Intercept(Match().Of(Operation::Kind::kWatch).At("/a"), Fault::kFail,
                    {.times = 2, .error = Error::kPermissionDenied});
  cluster.ExpireSession(app);
  cluster.Advance(10s);
  ASSERT_TRUE(cluster.server().Put("/a", "").ok());
  cluster.RunUntilIdle();
  EXPECT_THAT(seen, ElementsAre(EventType::kResync, EventType::kResync, EventType::kResync,
                                EventType::kCreated));
}

TEST_P(StoreTest, ASessionWhoseMemberRecordIsDeletedIsReplaced) {
  const std::string members = "/.metastore/members";
  ASSERT_TRUE(cluster.server().Delete(members + "/" + cluster.server().Children(members)[0]).ok());
  cluster.Advance(5s);
  EXPECT_THAT(events, ElementsAre(Type::kSessionLost, Type::kSessionReestablished));
  EXPECT_EQ(cluster.server().Children(members).size(), 1);
}

TEST_P(StoreTest, TheCapOnEphemeralsCountsOnlyThoseThatStillExist) {
  cluster.server().traits().max_ephemeral_bytes = 100;
  Store& capped = cluster.AddClient("capped").store();
  const auto put = [&](int i) {
    return ErrorOf(capped.Put("/node" + std::to_string(i), "", {.ephemeral = true}).Get());
  };
  for (int i = 0; i < 10; ++i) ASSERT_EQ(put(i), Error::kNone);
  EXPECT_EQ(put(10), Error::kOverloaded);
  EXPECT_EQ(put(3), Error::kNone);
  for (const char* path : {"/node0", "/node1"}) ASSERT_TRUE(cluster.server().Delete(path).ok());
  cluster.Advance(2s);
  put(10);
  cluster.RunUntilIdle();
  EXPECT_EQ(put(10), Error::kNone);
}

Future<std::string> Append(Store store, std::string path) {
  const auto record = co_await store.Get(path, {.fresh = true});
  if (!record.ok()) co_return record.status();
  const std::string value = (*record)->value + "!";
  const auto written = co_await store.Put(path, value, {.if_version = (*record)->stat.version});
  if (!written.ok()) co_return written.status();
  co_return value;
}

TEST_P(StoreTest, CallsCanBeAwaited) {
  ASSERT_TRUE(store.Put("/a", "a value that is too long to be stored inline").Get().ok());
  EXPECT_EQ(*Append(store, "/a").Get(), "a value that is too long to be stored inline!");
  EXPECT_EQ(ErrorOf(Append(store, "a").Get()), Error::kInvalidArgument);
}

INSTANTIATE_TEST_SUITE_P(Scopes, StoreTest, ::testing::Values(Scope::kSession, Scope::kIdentity),
                         [](const auto& info) {
                           return info.param == Scope::kSession ? "Session" : "Identity";
                         });

}  // namespace
}  // namespace metastore::testing
