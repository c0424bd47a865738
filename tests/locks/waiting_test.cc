// An Acquire that waits, and the re-entrant mutex.
#include "tests/locks/fixture.h"

namespace metastore::testing {
namespace {

constexpr char kLock[] = "/locks/shard";

class WaitingAcquireTest : public SimulatedTest {
 protected:
  Future<ResourceLock> Wait(Client& client, Duration wait = Duration::max(),
                            std::stop_token cancel = {}) {
    Future<ResourceLock> lock =
        LockManager(client.store()).Acquire(kLock, client.name(), {.wait = wait}, nullptr, cancel);
    cluster.RunUntilIdle();
    return lock;
  }

  ResourceLock holder = Take(LockManager(alice.store()).Acquire(kLock, "holder"));
};

TEST_P(WaitingAcquireTest, ItAsksNothingWhileItWaitsAndIsWokenByTheRelease) {
  Future<ResourceLock> waiter = Wait(bob);
  const Interception calls =
      cluster.Intercept(Match().From(bob).At(kLock), Fault::kNone, {.times = kAlways});
  cluster.Advance(20s);
  EXPECT_EQ(calls.count(), 0);
  EXPECT_EQ(Take(bob.store().Stats()).locks_waiting, 1U);

  const Token before = holder.ValidToken().value();
  Take(holder.Release());
  cluster.RunUntilIdle();
  ASSERT_TRUE(waiter.ready());
  EXPECT_THAT(Take(std::move(waiter)).ValidToken(), Optional(Gt(before)));
}

TEST_P(WaitingAcquireTest, WaitersInOneStoreAndInSeveralTakeTurns) {
  std::vector<Future<ResourceLock>> waiters;
  for (Client* client : {&alice, &bob, &bob, &carol}) waiters.push_back(Wait(*client));
  while (!waiters.empty()) {
    Take(holder.Release());
    cluster.RunUntilIdle();
    ASSERT_EQ(std::ranges::count_if(waiters, &Future<ResourceLock>::ready), 1);
    const auto next = std::ranges::find_if(waiters, &Future<ResourceLock>::ready);
    holder = Take(std::move(*next));
    waiters.erase(next);
  }
}

TEST_P(WaitingAcquireTest, ItEndsWithItsWaitItsTokenItsManagerOrItsStore) {
  const Time began = cluster.Now();
  EXPECT_EQ(Fate(Wait(bob, 2min)), Error::kLockBusy);
  EXPECT_GE(cluster.Now() - began, 2min);

  const std::stop_source stop;
  Future<ResourceLock> cancelled = Wait(bob, 1h, stop.get_token());
  stop.request_stop();
  EXPECT_EQ(Fate(std::move(cancelled)), Error::kCancelled);

  const LockManager manager(bob.store());
  Future<ResourceLock> managed = manager.Acquire(kLock, "bob", {.wait = 1h});
  Future<ResourceLock> stored = Wait(carol);
  Take(manager.Close());
  Take(carol.store().Close());
  EXPECT_EQ(Fate(std::move(managed)), Error::kClosed);
  EXPECT_EQ(Fate(std::move(stored)), Error::kClosed);

  Take(holder.Release());
  Settle();
  EXPECT_EQ(server.Read(kLock), std::nullopt);
}

TEST_P(WaitingAcquireTest, ARecordThatLandsAfterTheCancellationIsRemoved) {
  const std::stop_source stop;
  Future<ResourceLock> waiter = Wait(bob, 1h, stop.get_token());
  Interception put = cluster.Intercept(Match().From(bob).Puts().At(kLock), Fault::kHoldReply);
  Take(holder.Release());
  ASSERT_TRUE(cluster.RunUntil([&] { return put.count() == 1; }));
  stop.request_stop();
  EXPECT_EQ(Fate(std::move(waiter)), Error::kCancelled);
  put.Release();
  Settle();
  EXPECT_EQ(server.Read(kLock), std::nullopt);
}

TEST_P(WaitingAcquireTest, ItOutlastsAnOutageInWhichTheLockWasReleased) {
  Future<ResourceLock> waiter = Wait(bob);
  cluster.Partition(bob);
  Take(holder.Release());
  cluster.Advance(5min);
  ASSERT_FALSE(waiter.ready());
  cluster.Heal(bob);
  EXPECT_TRUE(Take(std::move(waiter)).ValidToken());
}

TEST_P(WaitingAcquireTest, ItFollowsAMigration) {
  Future<ResourceLock> waiter = Wait(bob);
  Server& target = cluster.AddServer("target", CanGuard() ? Scope::kIdentity : Scope::kSession);
  Take(Migrate(server, target));
  Settle();
  ASSERT_FALSE(waiter.ready());
  const Token before = holder.ValidToken().value();
  Take(holder.Release());
  cluster.RunUntilIdle();
  ASSERT_TRUE(waiter.ready());
  const ResourceLock lock = Take(std::move(waiter));
  EXPECT_THAT(lock.ValidToken(), Optional(Gt(before)));
  EXPECT_EQ(target.OwnerOf(kLock), "bob");
}

METASTORE_UNDER_BOTH_SCOPES(WaitingAcquireTest);

class ReentrantMutexTest : public SimulatedTest {
 protected:
  bool IsFree() { return Mutex(bob.store(), kLock).Lock({.wait = 0s}).Get().ok(); }

  const ReentrantMutex mutex{alice.store(), kLock};
  const LockOwner owner;
};

TEST_P(ReentrantMutexTest, TheLastHoldReleasesWhicheverItIs) {
  ReentrantHold outer = Take(mutex.Lock(owner));
  const int writes = cluster.WriteCount(alice);
  ReentrantHold inner = Take(ReentrantMutex(alice.store(), kLock).Lock(owner, {.wait = 0s}));
  EXPECT_EQ(cluster.WriteCount(alice), writes);
  EXPECT_EQ(inner.holds(), 2);
  EXPECT_EQ(inner.lock().ValidToken(), outer.lock().ValidToken().value());
  EXPECT_EQ(Fate(mutex.Lock(LockOwner(), {.wait = 0s})), Error::kLockBusy);

  Take(outer.Release());
  Take(outer.Release());
  EXPECT_EQ(outer.lock().ValidToken(), std::nullopt);
  EXPECT_EQ(inner.holds(), 1);
  EXPECT_FALSE(IsFree());
  inner = ReentrantHold();
  EXPECT_TRUE(IsFree());
}

TEST_P(ReentrantMutexTest, CallsThatWaitTogetherAreGrantedTogetherAndGiveUpApart) {
  const LockHandle rival = Take(Mutex(bob.store(), kLock).Lock());
  const std::stop_source stop;
  Future<ReentrantHold> quitter = mutex.Lock(owner, {}, stop.get_token());
  Future<ReentrantHold> first = mutex.Lock(owner);
  Future<ReentrantHold> second = mutex.Lock(owner);
  EXPECT_EQ(Fate(mutex.Lock(owner, {.wait = 1s})), Error::kLockBusy);
  stop.request_stop();
  EXPECT_EQ(Fate(std::move(quitter)), Error::kCancelled);

  Take(rival.Release());
  ReentrantHold one = Take(std::move(first));
  ReentrantHold other = Take(std::move(second));
  EXPECT_EQ(one.holds(), 2);
  EXPECT_THAT(Take(ListContenders(bob.store(), kLock)), SizeIs(1));
  Take(one.Release());
  EXPECT_FALSE(IsFree());
  Take(other.Release());
  EXPECT_TRUE(IsFree());
}

TEST_P(ReentrantMutexTest, ALostLockIsNotEnteredAgainUntilItsHoldsAreGone) {
  ReentrantHold hold = Take(mutex.Lock(owner));
  const Token before = hold.lock().ValidToken().value();
  cluster.ExpireSession(alice);
  Settle();
  EXPECT_EQ(Fate(mutex.Lock(owner)), Error::kLockLost);
  Take(hold.Release());
  EXPECT_THAT(Take(mutex.Lock(owner)).lock().ValidToken(), Optional(Gt(before)));
}

TEST_P(ReentrantMutexTest, HoldsOnAGrantThatWasReleasedDoNotCountForTheNext) {
  ReentrantHold stale = Take(mutex.Lock(owner));
  Take(stale.lock().Release());
  const ReentrantHold fresh = Take(mutex.Lock(owner));
  Take(stale.Release());
  EXPECT_EQ(Take(mutex.Lock(owner, {.wait = 0s})).holds(), 2);
  EXPECT_EQ(Fate(ReentrantMutex(alice.store(), "no path").Lock(owner)), Error::kInvalidArgument);
}

METASTORE_UNDER_BOTH_SCOPES(ReentrantMutexTest);

}  // namespace
}  // namespace metastore::testing
