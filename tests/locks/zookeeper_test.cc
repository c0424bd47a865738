// Locks under faults that the suite cannot arrange: a session that ZooKeeper itself ends, and a
// side connection that falls silent.
#include <metastore/metastore.h>
#include <metastore/stats.h>

#include "conformance/fixture.h"
#include "tests/harness/launched_server.h"
#include "tests/locks/scale.h"

namespace metastore::testing {
namespace {

TEST(LocksOnZooKeeper, ThousandsOutliveAnExpiredAndALingeringSession) {
  constexpr std::size_t kCount = kManyLocks;
  const auto server = Must(LaunchedServer::Start("zookeeper"));
  Options options;
  options.session_timeout = std::chrono::seconds(12);
  const Store store = Must(Connect(Must(server->Call("relayed_url")), options));
  const LockManager locks(store);
  std::vector<Future<ResourceLock>> pending;
  for (std::size_t i = 0; i < kCount; ++i) {
    pending.push_back(
        locks.Acquire("/shards/" + std::to_string(i), "node", {.timeout = kPatience}));
  }
  std::vector<ResourceLock> held;
  for (auto& lock : pending) held.push_back(Must(std::move(lock)));

  // Gives the session that it was.
  const auto lose_session = [&](const std::string& fault) {
    Token newest = 0;
    for (const auto& lock : held) newest = std::max(newest, lock.ValidToken().value());
    const std::string session = std::to_string(Must(store.Get("/shards/0")).value().stat.session);
    Must(server->Call(fault, {session}));
    const auto healed = [&](const ResourceLock& lock) { return lock.ValidToken() > newest; };
    EXPECT_TRUE(Eventually([&] { return std::ranges::all_of(held, healed); })) << fault;
    return session;
  };
  lose_session("expire");
  const std::string lingering = lose_session("strand");
  const auto token = held.back().ValidToken();
  Must(server->Call("expire", {lingering}));

  EXPECT_EQ(Must(locks.List("/shards", {.fresh = true})).size(), kCount);
  EXPECT_EQ(held.back().ValidToken(), token);
  StoreStats stats = Must(store.Stats());
  EXPECT_EQ(stats.locks_held, kCount);
  EXPECT_EQ(stats.sessions_lost, 2U);
  EXPECT_EQ(stats.errors[Error::kOverloaded], 0U);
  Must(locks.Close());
  EXPECT_THAT(Must(store.Children("/shards")), ::testing::IsEmpty());
}

TEST(LocksOnZooKeeper, AGrantOvertakesEventsOnlyInAStoreWithoutWatches) {
  const auto server = Must(LaunchedServer::Start("zookeeper"));
  for (const bool watches : {false, true}) {
    const Store store = Must(Connect(Must(server->Call("relayed_url")), Options()));
    Subscription watch = Must(store.Watch("/data", [](const Event& /*event*/) {}));
    if (!watches) watch.Cancel();
    const SessionId session = Must(store.Put("/up", "", {.ephemeral = true})).stat.session;
    const Mutex mutex(store, "/lock");
    Must(Must(mutex.Lock()).Release());
    // The side connection has the server's next session.
    Must(server->Call("disturb", {"mute", std::to_string(session + 1)}));
    auto grant = mutex.Lock({.timeout = std::chrono::seconds(watches ? 1 : 10)});
    EXPECT_EQ(Outcome(std::move(grant)), watches ? Error::kTimeout : Error::kNone);
  }
}

}  // namespace
}  // namespace metastore::testing
