#include <poll.h>

#include "tests/capi/fixture.h"

namespace capi_test {
namespace {

using Records = EachWay;
INSTANTIATE_TEST_SUITE_P(, Records, kAllWays, NameOfWay);

TEST_P(Records, AValueOfAnyBytesComesBackWithItsStat) {
  Must(Do(metastore_ready, store));
  const std::string bytes("a\0\xff", 3);
  const Copy written = Must(Do(metastore_put, store, "/a/b", bytes.data(), bytes.size(), nullptr));
  EXPECT_EQ(written.path, "/a/b");
  const auto fresh = With(METASTORE_FRESH);
  const Copy got = Must(Do(metastore_get, other, "/a/b", &fresh));
  EXPECT_EQ(got.value, bytes);
  EXPECT_GT(got.stat.revision, 0);
  EXPECT_EQ(got.stat.revision, written.stat.revision);
  const Copy found = Must(Do(metastore_exists, store, "/a/b", nullptr));
  EXPECT_EQ(found.value, "");
  EXPECT_EQ(found.stat.revision, written.stat.revision);
  EXPECT_THAT(Do(metastore_children, store, "/a", nullptr).names, ElementsAre("b"));

  const Copy absent = Do(metastore_get, store, "/none", nullptr);
  EXPECT_EQ(absent.error, METASTORE_NOT_FOUND);
  EXPECT_THAT(absent.message, HasSubstr("/none"));
  EXPECT_EQ(Do(metastore_info, store).path, url);
  EXPECT_NE(Do(metastore_info, store).capabilities & METASTORE_CAN_COMMIT, 0);
}

TEST_P(Records, ConditionsHoldForPutsAndDeletes) {
  const auto create = With(METASTORE_IF_ABSENT);
  const metastore_version_t first =
      Must(Do(metastore_put, store, "/a", "1", 1, &create)).stat.version;
  EXPECT_EQ(Do(metastore_put, store, "/a", "2", 1, &create).error, METASTORE_BAD_VERSION);
  auto expect = With();
  expect.if_version = &first;
  Must(Do(metastore_put, store, "/a", "2", 1, &expect));
  EXPECT_EQ(Do(metastore_put, store, "/a", "3", 1, &expect).error, METASTORE_BAD_VERSION);
  EXPECT_EQ(Do(metastore_delete, store, "/a", &expect).error, METASTORE_BAD_VERSION);
  Put(store, "/a/b");
  EXPECT_EQ(Do(metastore_delete, store, "/a", nullptr).error, METASTORE_NOT_EMPTY);
  Must(Do(metastore_delete_tree, store, "/a", nullptr));
  EXPECT_EQ(Do(metastore_delete, store, "/a", nullptr).error, METASTORE_NOT_FOUND);
}

TEST_P(Records, AnEphemeralSequentialRecordEndsWithItsStore) {
  const auto options = With(METASTORE_EPHEMERAL | METASTORE_SEQUENTIAL);
  const Copy written = Must(Do(metastore_put, store, "/q/n-", nullptr, 0, &options));
  EXPECT_THAT(written.path, ::testing::MatchesRegex("/q/n-[0-9]{10}"));
  EXPECT_NE(written.stat.flags & METASTORE_STAT_EPHEMERAL, 0);
  EXPECT_NE(written.stat.session, 0);
  Must(Do(metastore_shutdown, store));
  EXPECT_EQ(Do(metastore_get, store, "/q", nullptr).error, METASTORE_CLOSED);
  EXPECT_EQ(Do(metastore_exists, other, written.path.c_str(), nullptr).error, METASTORE_NOT_FOUND);
}

TEST_P(Records, AWatchReportsChangesUntilItIsClosed) {
  Put(store, "/w");
  metastore_subscription_t* watch =
      Must(Do(metastore_watch, store, "/w", events.receiver())).subscription;
  Put(other, "/w");
  const Copy event = events.Next();
  EXPECT_EQ(event.state, METASTORE_EVENT_MODIFIED);
  EXPECT_EQ(event.path, "/w");
  metastore_subscription_close(watch);
  Put(other, "/w");
  metastore_close(std::exchange(store, nullptr));
  EXPECT_TRUE(events.Empty());
}

TEST_P(Records, ATransactionAppliesWholeOrNamesItsFailedOperation) {
  Put(store, "/from");
  metastore_transaction_t* move = metastore_transaction_new();
  const auto absent = With(METASTORE_IF_ABSENT);
  metastore_transaction_check(move, "/stop", &absent);
  metastore_transaction_delete(move, "/from", nullptr);
  metastore_transaction_put(move, "/to", "x", 1, nullptr);
  EXPECT_THAT(Must(Do(metastore_commit, store, move, nullptr)).names,
              ElementsAre("/stop", "/from", "/to"));
  Must(Do(metastore_delete, store, "/to", nullptr));
  const Copy again = Do(metastore_commit, store, move, nullptr);
  EXPECT_EQ(again.error, METASTORE_NOT_FOUND);
  EXPECT_EQ(again.failed_operation, 1);
  EXPECT_EQ(Do(metastore_exists, store, "/to", nullptr).error, METASTORE_NOT_FOUND);
  metastore_transaction_close(move);
}

TEST_F(CApi, AQueueIsReadableExactlyWhileItHasResults) {
  Inbox inbox(Way::kQueue);
  pollfd readable = {metastore_queue_descriptor(inbox.queue()), POLLIN, 0};
  EXPECT_EQ(poll(&readable, 1, 0), 0);
  constexpr size_t kCalls = 500;
  for (size_t i = 0; i < kCalls; ++i) metastore_put(store, "/a", "v", 1, nullptr, inbox);
  // As a program of a later release would take them.
  struct Grown {
    metastore_result_t known;
    int64_t added = -1;
  } results[7];
  int64_t revision = 0;
  for (size_t taken = 0; taken < kCalls;) {
    ASSERT_EQ(poll(&readable, 1, kPatienceMs), 1);
    const size_t count = metastore_queue_take(inbox.queue(), &results->known, sizeof(Grown), 7, 0);
    ASSERT_GT(count, 0);
    for (size_t i = 0; i < count; ++i, ++taken) {
      EXPECT_GT(results[i].known.stat.revision, std::exchange(revision, 0));
      EXPECT_STREQ(results[i].known.path, "/a");
      EXPECT_EQ(results[i].added, 0);
      revision = results[i].known.stat.revision;
    }
  }
  EXPECT_EQ(poll(&readable, 1, 0), 0);
}

TEST_F(CApi, AWatchWhoseQueueIsNotDrainedEndsInOneResync) {
  auto options = StoreOptions();
  options.max_pending_events = 50;
  metastore_store_t* slow = Open(&options);
  Put(store, "/w");
  Inbox queue(Way::kQueue), witness;
  auto* watch = Must(metastore_watch(slow, "/w", queue, nullptr)).subscription;
  auto* seen = Must(metastore_watch(slow, "/w", witness, nullptr)).subscription;
  for (int i = 0; i < 60; ++i) {
    Put(store, "/w");
    witness.Next();
  }
  metastore_close(slow);
  for (int i = 0; i < 50; ++i) EXPECT_EQ(queue.Next().state, METASTORE_EVENT_MODIFIED);
  EXPECT_EQ(queue.Next().state, METASTORE_EVENT_RESYNC);
  EXPECT_TRUE(queue.Empty());
  metastore_subscription_close(watch);
  metastore_subscription_close(seen);
}

TEST_F(CApi, TheLogsCallbackMayBlockOnTheStore) {
  Inbox lines;
  const Callback log([&](const metastore_result_t& line) {
    Put(other, "/logged");
    Inbox::Add(&lines, &line);
  });
  auto options = StoreOptions();
  options.log = *static_cast<const metastore_receiver_t*>(log);
  options.log_level = METASTORE_LOG_DEBUG;
  metastore_store_t* logging = Open(&options);
  Must(metastore_ready(logging, nullptr));
  const Callback throwing([](auto&) { throw std::runtime_error("from a callback"); });
  metastore_ready(logging, throwing);
  while (lines.Next().state != METASTORE_LOG_WARNING) continue;
  metastore_close(logging);
  Must(metastore_exists(store, "/logged", nullptr, nullptr));
}

}  // namespace
}  // namespace capi_test
