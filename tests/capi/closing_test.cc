#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <thread>

#include "tests/capi/fixture.h"

namespace capi_test {
namespace {

TEST_F(CApi, HandlesCloseInAnyOrder) {
  std::vector<int> order = {0, 1, 2, 3, 4};
  do {
    metastore_store_t* own = Open();
    Inbox events;
    auto* lock = Lock(own);
    auto* candidate = Must(metastore_stand(own, "/e", "", 0, nullptr)).candidate;
    auto* config = Must(metastore_config_open(own, "/c", nullptr, 0, nullptr)).config;
    auto* changes = Must(metastore_lock_on_change(lock, events)).subscription;
    const std::function<void()> closers[] = {
        [&] { metastore_close(own); },
        [&] { metastore_lock_close(lock); },
        [&] { metastore_candidate_close(candidate); },
        [&] { metastore_config_close(config); },
        [&] { metastore_subscription_close(changes); },
    };
    for (const int each : order) closers[each]();
    ASSERT_EQ(Got(metastore_leader(store, "/e", nullptr, nullptr)).error, METASTORE_NOT_FOUND);
    ASSERT_EQ(Must(metastore_contenders(store, "/m", nullptr)).count, 0);
  } while (std::next_permutation(order.begin(), order.end()));
}

TEST_F(CApi, CloseReleasesLocksAndWaitsForCallbacksEvenWithAConfigurationOpen) {
  auto* config = Must(metastore_config_open(store, "/c", nullptr, 0, nullptr)).config;
  metastore_lock_t* lock = Lock(store);
  int closed_waits = 0, follow_ups = 0;
  const Callback follow_up([&](auto&) { ++follow_ups; });
  const Callback waited([&](const metastore_result_t& result) {
    closed_waits += result.error == METASTORE_CLOSED;
    metastore_get(store, "/a", nullptr, follow_up);
  });
  for (int i = 0; i < 20; ++i) {
    metastore_lock_exclusive(store, "/m", METASTORE_FOREVER, nullptr, waited);
  }
  metastore_close(store);
  store = nullptr;
  EXPECT_EQ(closed_waits, 20);
  EXPECT_EQ(follow_ups, 20);
  EXPECT_EQ(metastore_lock_state(lock), METASTORE_RELEASED);
  EXPECT_EQ(Got(metastore_config_set(config, "a", "b", nullptr)).error, METASTORE_CLOSED);
  metastore_lock_close(Lock(other, 0));
  metastore_lock_close(lock);
  metastore_config_close(config);
}

TEST_F(CApi, ACallbackMayBlockAndCloseEverything) {
  metastore_store_t* own = Open();
  metastore_lock_t* lock = Lock(own);
  Inbox done;
  std::promise<metastore_subscription_t*> subscribed;
  const Callback later([&](auto&) { metastore_get(own, "/a", nullptr, done); });
  const Callback listener([&](auto&) {
    Put(own, "/a");
    metastore_subscription_close(subscribed.get_future().get());
    metastore_lock_close(lock);
    metastore_get(own, "/a", nullptr, later);
    metastore_close(own);
  });
  subscribed.set_value(Must(metastore_lock_on_change(lock, listener)).subscription);
  EXPECT_EQ(done.Next().error, METASTORE_CLOSED);
  metastore_lock_close(Lock(other, 0));
}

TEST_F(CApi, ShutdownWakesAThreadThatWaits) {
  metastore_lock_t* lock = Lock(other);
  auto waiter = std::async(std::launch::async, [&] {
    return Got(metastore_lock_exclusive(store, "/m", METASTORE_FOREVER, nullptr, nullptr)).error;
  });
  Must(metastore_shutdown(store, nullptr));
  EXPECT_EQ(waiter.get(), METASTORE_CLOSED);
  metastore_lock_close(lock);
}

TEST_F(CApi, ALockThatNoOneReceivesIsReleased) {
  const metastore_receiver_t nowhere = {};
  metastore_lock_t* first = Lock(store);
  metastore_lock_exclusive(store, "/m", METASTORE_FOREVER, nullptr, &nowhere);
  {
    Inbox closed_early(Way::kQueue);
    metastore_lock_exclusive(store, "/m", METASTORE_FOREVER, nullptr, closed_early);
  }
  auto never_taken = std::make_unique<Inbox>(Way::kQueue);
  metastore_lock_exclusive(store, "/m", METASTORE_FOREVER, nullptr, *never_taken);
  metastore_lock_close(first);
  pollfd granted = {metastore_queue_descriptor(never_taken->queue()), POLLIN, 0};
  ASSERT_EQ(poll(&granted, 1, kPatienceMs), 1);
  never_taken.reset();
  metastore_lock_close(Lock(other));
}

TEST_F(CApi, AQueueDropsTheWaitingEventsOfAClosedSubscription) {
  Inbox queue(Way::kQueue);
  auto* watch = Must(metastore_watch(store, "/w", queue, nullptr)).subscription;
  Put(other, "/w");
  pollfd readable = {metastore_queue_descriptor(queue.queue()), POLLIN, 0};
  ASSERT_EQ(poll(&readable, 1, kPatienceMs), 1);
  metastore_subscription_close(watch);
  EXPECT_TRUE(queue.Empty());
}

TEST_F(CApi, AChildOfForkCannotUseOrHarmWhatItInherits) {
  metastore_lock_t* lock = Lock(store);
  Inbox queue(Way::kQueue);
  metastore_ready(store, queue);
  const pid_t child = fork();
  if (child == 0) {
    int error = METASTORE_OK;
    const Callback note([&](const metastore_result_t& result) { error = result.error; });
    metastore_get(store, "/a", nullptr, note);
    const bool frozen =
        error == METASTORE_CLOSED && metastore_lock_token(lock) == 0 && queue.Empty() &&
        Got(metastore_put(store, "/a", "", 0, nullptr, nullptr)).error == METASTORE_CLOSED &&
        Got(metastore_on_session_event(store, note)).error == METASTORE_CLOSED;
    metastore_lock_close(lock);
    metastore_queue_close(queue.queue());
    metastore_close(store);
    _exit(frozen ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(queue.Next().error, METASTORE_OK);
  EXPECT_GT(metastore_lock_token(lock), 0);
  metastore_lock_close(lock);
}

}  // namespace
}  // namespace capi_test
