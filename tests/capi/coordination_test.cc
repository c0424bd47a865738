#include "tests/capi/fixture.h"

namespace capi_test {
namespace {

using Coordination = EachWay;
INSTANTIATE_TEST_SUITE_P(, Coordination, kAllWays, NameOfWay);

TEST_P(Coordination, AMutexExcludesGuardsWritesAndHandsOverWithALargerToken) {
  metastore_lock_t* lock = Must(Do(metastore_lock_exclusive, store, "/m", 0, nullptr)).lock;
  const int64_t token = metastore_lock_token(lock);
  auto* changes = Must(metastore_lock_on_change(lock, events)).subscription;
  EXPECT_EQ(events.Next().token, token);
  EXPECT_EQ(Do(metastore_lock_exclusive, other, "/m", 0, nullptr).error, METASTORE_LOCK_BUSY);
  EXPECT_EQ(Do(metastore_lock_shared, other, "/m", 20, nullptr).error, METASTORE_LOCK_BUSY);
  EXPECT_THAT(Do(metastore_contenders, other, "/m").flags, ElementsAre(METASTORE_ITEM_HOLDS));
  auto guarded = With();
  guarded.lock = lock;
  Must(Do(metastore_put, store, "/a", "1", 1, &guarded));
  EXPECT_EQ(Do(metastore_put, other, "/a", "1", 1, &guarded).error, METASTORE_INVALID_ARGUMENT);
  EXPECT_EQ(Do(metastore_lock_update, lock, "v", 1).error, METASTORE_INVALID_ARGUMENT);

  Must(Do(metastore_lock_release, lock));
  EXPECT_EQ(events.Next().state, METASTORE_RELEASED);
  EXPECT_EQ(metastore_lock_token(lock), 0);
  EXPECT_EQ(Do(metastore_put, store, "/a", "2", 1, &guarded).error, METASTORE_FENCED);
  EXPECT_EQ(Do(metastore_delete, store, "/a", &guarded).error, METASTORE_FENCED);
  EXPECT_EQ(Do(metastore_delete_tree, store, "/a", &guarded).error, METASTORE_FENCED);
  metastore_lock_t* next = Lock(other, 0);
  EXPECT_GT(metastore_lock_token(next), token);
  metastore_lock_close(next);
  metastore_lock_close(lock);
  metastore_subscription_close(changes);
}

TEST_P(Coordination, ReadersShareAndASemaphoreCounts) {
  std::vector<metastore_lock_t*> held;
  for (int i = 0; i < 2; ++i) {
    held.push_back(Must(Do(metastore_lock_shared, store, "/rw", 0, nullptr)).lock);
    held.push_back(Must(Do(metastore_lock_permit, store, "/s", 2, 0, nullptr)).lock);
  }
  EXPECT_EQ(Do(metastore_lock_exclusive, other, "/rw", 0, nullptr).error, METASTORE_LOCK_BUSY);
  EXPECT_EQ(Do(metastore_lock_permit, other, "/s", 2, 0, nullptr).error, METASTORE_LOCK_BUSY);
  for (metastore_lock_t* lock : held) metastore_lock_close(lock);
}

TEST_P(Coordination, AResourceLockHasAValueAndCanBeTakenOver) {
  metastore_lock_t* lock = Must(Do(metastore_lock_resource, store, "/r", "a", 1, 0, nullptr)).lock;
  Must(Do(metastore_lock_update, lock, "b", 1));
  EXPECT_EQ(Do(metastore_leader, other, "/r", nullptr).value, "b");
  EXPECT_EQ(Do(metastore_lock_resource, other, "/r", "b", 1, 0, nullptr).error,
            METASTORE_LOCK_BUSY);
  auto* changes = Must(metastore_lock_on_change(lock, events)).subscription;
  const auto takeover = With(METASTORE_TAKEOVER);
  auto* heir = Must(Do(metastore_lock_resource, other, "/r", "b", 1, 0, &takeover)).lock;
  while (events.Next().state != METASTORE_LOST) continue;
  EXPECT_EQ(metastore_lock_state(lock), METASTORE_LOST);
  EXPECT_EQ(metastore_lock_state(heir), METASTORE_HELD);
  metastore_subscription_close(changes);
  metastore_lock_close(lock);
  metastore_lock_close(heir);
}

TEST_P(Coordination, AFollowerLeadsWhenTheLeaderResigns) {
  EXPECT_EQ(Do(metastore_leader, store, "/e", nullptr).error, METASTORE_NOT_FOUND);
  auto* first = Must(Do(metastore_stand, store, "/e", "a", 1)).candidate;
  auto* second = Must(Do(metastore_stand, other, "/e", "b", 1)).candidate;
  const int64_t token = Must(Do(metastore_candidate_elected, first, 0, nullptr)).token;
  EXPECT_EQ(metastore_candidate_token(first), token);
  EXPECT_EQ(Do(metastore_candidate_elected, second, 10, nullptr).error, METASTORE_LOCK_BUSY);
  EXPECT_EQ(Got(metastore_candidate_leadership(second)).state, METASTORE_FOLLOWING);
  auto guarded = With();
  guarded.candidate = second;
  EXPECT_EQ(Do(metastore_put, other, "/a", "1", 1, &guarded).error, METASTORE_FENCED);
  Inbox own;
  auto* changes = Must(metastore_candidate_on_change(second, own)).subscription;
  auto* observer = Must(Do(metastore_observe, store, "/e", events.receiver())).subscription;
  while (events.Next().value != "a") continue;

  Must(Do(metastore_candidate_resign, first));
  EXPECT_GT(Must(Do(metastore_candidate_elected, second, METASTORE_FOREVER, nullptr)).token, token);
  Must(Do(metastore_put, other, "/a", "1", 1, &guarded));
  while (events.Next().value != "b") continue;
  while (own.Next().state != METASTORE_LEADING) continue;
  EXPECT_EQ(Do(metastore_candidate_elected, first, METASTORE_FOREVER, nullptr).error,
            METASTORE_CLOSED);
  metastore_candidate_close(first);
  metastore_candidate_close(second);
  metastore_subscription_close(observer);
  metastore_subscription_close(changes);
}

TEST_P(Coordination, ConfigurationOverridesItsBaseAndReportsWhatChanged) {
  const metastore_setting_t base[] = {{"a", "1"}};
  auto* config = Must(Do(metastore_config_open, store, "/c", base, 1)).config;
  auto* remote = Must(Do(metastore_config_open, other, "/c", nullptr, 0)).config;
  auto* changes = Must(metastore_config_on_change(config, events)).subscription;
  EXPECT_THAT(events.Next().values, ElementsAre("1"));
  Must(Do(metastore_config_set, remote, "b", "2"));
  EXPECT_THAT(events.Next().flags,
              ElementsAre(0, METASTORE_ITEM_OVERRIDDEN | METASTORE_ITEM_CHANGED));
  Must(Do(metastore_config_refresh, config));
  EXPECT_EQ(Got(metastore_config_get(config, "b")).value, "2");
  EXPECT_EQ(Got(metastore_config_snapshot(config)).generation, 1);
  Must(Do(metastore_config_unset, config, "b"));
  EXPECT_THAT(events.Next().flags, ElementsAre(0, METASTORE_ITEM_REMOVED | METASTORE_ITEM_CHANGED));
  EXPECT_EQ(Got(metastore_config_get(config, "b")).error, METASTORE_NOT_FOUND);
  metastore_config_close(config);
  metastore_config_close(remote);
  metastore_subscription_close(changes);
}

TEST_F(CApi, OneCancelEndsEveryKindOfWait) {
  metastore_lock_t* mutex = Lock(store);
  auto* leader = Must(metastore_stand(store, "/e", "a", 1, nullptr)).candidate;
  auto* follower = Must(metastore_stand(other, "/e", "b", 1, nullptr)).candidate;
  metastore_cancel_t* cancel = metastore_cancel_new();
  auto options = With();
  options.cancel = cancel;
  Inbox results;
  metastore_lock_exclusive(other, "/m", METASTORE_FOREVER, &options, results);
  metastore_lock_resource(other, "/e", "c", 1, METASTORE_FOREVER, &options, results);
  metastore_candidate_elected(follower, METASTORE_FOREVER, &options, results);
  metastore_cancel_request(cancel);
  metastore_cancel_close(cancel);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(results.Next().error, METASTORE_CANCELLED);
  metastore_lock_close(mutex);
  metastore_lock_close(Lock(store));
  metastore_candidate_close(follower);
  metastore_candidate_close(leader);
}

TEST_F(CApi, AFollowerThatKeepsAskingDoesNotOverloadItsStore) {
  auto options = StoreOptions();
  options.max_pending_calls = 5;
  metastore_store_t* small = Open(&options);
  auto* leader = Must(metastore_stand(store, "/e", "a", 1, nullptr)).candidate;
  auto* follower = Must(metastore_stand(small, "/e", "b", 1, nullptr)).candidate;
  for (int i = 0; i < 20; ++i) {
    EXPECT_EQ(Got(metastore_candidate_elected(follower, 0, nullptr, nullptr)).error,
              METASTORE_LOCK_BUSY);
  }
  metastore_candidate_close(leader);
  Must(metastore_candidate_elected(follower, kPatienceMs, nullptr, nullptr));
  metastore_candidate_close(follower);
  metastore_close(small);
}

}  // namespace
}  // namespace capi_test
