#include <algorithm>
#include <list>

#include "tests/locks/fixture.h"

namespace metastore::testing {
namespace {

constexpr char kQueue[] = "/locks/job";

bool IsSequential(const Operation& operation) { return operation.write->sequential; }

class QueuedLockTest : public SimulatedTest {
 protected:
  // Returns once the contender is in the queue.
  Future<LockHandle> Queue(Future<LockHandle> lock) {
    cluster.RunUntilIdle();
    return lock;
  }
  Future<LockHandle> Lock(Client& client, WaitOptions options = {}, std::stop_token cancel = {}) {
    return Queue(Mutex(client.store(), kQueue).Lock(options, std::move(cancel)));
  }
  Future<LockHandle> Share(Client& client) {
    return Queue(ReadWriteLock(client.store(), kQueue).LockShared());
  }
  Future<LockHandle> Permit(Client& client, int permits) {
    return Queue(Semaphore(client.store(), kQueue, permits).Acquire());
  }
  void Release(const LockHandle& lock) {
    Take(lock.Release());
    cluster.RunUntilIdle();
  }
  Interception CountListings(Client& client) {
    return cluster.Intercept(Match().From(client).Of(Operation::Kind::kChildren).At(kQueue),
                             Fault::kNone, {.times = kAlways});
  }

  // Each must be granted when the one before releases, and no sooner, with a larger token.
  void ExpectHandOffs(LockHandle holder, std::vector<Future<LockHandle>> waiters) {
    for (std::size_t i = 0; i < waiters.size(); ++i) {
      for (std::size_t j = i; j < waiters.size(); ++j) ASSERT_FALSE(waiters[j].ready()) << j;
      const Token before = holder.ValidToken().value();
      Release(holder);
      ASSERT_TRUE(waiters[i].ready()) << i;
      holder = Take(std::move(waiters[i]));
      EXPECT_THAT(holder.ValidToken(), Optional(Gt(before))) << i;
    }
  }
};

TEST_P(QueuedLockTest, GrantsInTheOrderOfArrivalWithRisingTokens) {
  LockHandle holder = Take(Lock(alice));
  std::vector<Future<LockHandle>> waiters;
  for (Client* client : {&bob, &alice, &carol}) waiters.push_back(Lock(*client));
  // Calls that could share a batch.
  for (int i = 0; i < 3; ++i) waiters.push_back(Mutex(bob.store(), kQueue).Lock());
  cluster.RunUntilIdle();

  const auto contenders = Take(ListContenders(carol.store(), kQueue));
  ASSERT_THAT(contenders, SizeIs(7));
  EXPECT_TRUE(contenders[0].holds && contenders[0].owner == "alice");
  EXPECT_TRUE(!contenders[1].holds && contenders[1].owner == "bob");
  ExpectHandOffs(std::move(holder), std::move(waiters));
  EXPECT_THAT(server.Children(kQueue), IsEmpty());
}

TEST_P(QueuedLockTest, AReleaseWakesOnlyWhoIsNext) {
  const LockHandle holder = Take(Lock(alice));
  const auto next = Lock(bob);
  const auto last = Lock(carol);
  const Interception listings = CountListings(carol);
  Release(holder);
  EXPECT_TRUE(next.ready());
  EXPECT_EQ(listings.count(), 0);
}

TEST_P(QueuedLockTest, AWaiterWhoseEntryWentWithThoseAheadIsNotGrantedOnTheFirstEvent) {
  const LockHandle holder = Take(Lock(alice));
  const auto waiter = Lock(bob);
  cluster.HoldNotifications(bob);
  for (const Contender& contender : Take(ListContenders(carol.store(), kQueue))) {
    ASSERT_TRUE(server.Delete(std::string(kQueue) + "/" + contender.name).ok());
  }
  const LockHandle newcomer = Take(Lock(carol));
  cluster.RestoreNotifications(bob);
  Settle();
  EXPECT_FALSE(waiter.ready());
  Release(newcomer);
  EXPECT_TRUE(waiter.ready());
}

// Whether the listing comes with the put or after it, its reply can be overtaken by the event.
TEST_P(QueuedLockTest, ANewcomerSeesAReleaseThatFollowsItsFirstListing) {
  LockHandle holder = Take(Lock(alice));
  for (Client* client : {&bob, &carol, &bob, &carol, &bob, &carol, &bob, &carol}) {
    Interception listing = cluster.Intercept(
        Match().From(*client).Of(Operation::Kind::kChildren).At(kQueue), Fault::kHoldReply);
    auto waiter = Lock(*client);
    Release(holder);
    listing.Release();
    cluster.RunUntilIdle();
    ASSERT_TRUE(waiter.ready());
    holder = Take(std::move(waiter));
  }
}

TEST_P(QueuedLockTest, AnUncontendedCycleMakesNoNeedlessCall) {
  Release(Take(Lock(alice)));
  const int writes = cluster.WriteCount(alice);
  const Interception listings = CountListings(alice);
  Release(Take(Lock(alice)));
  EXPECT_EQ(cluster.WriteCount(alice) - writes, GetParam() == Scope::kSession ? 2 : 4);
  EXPECT_EQ(listings.count(), GetParam() == Scope::kSession ? 1 : 2);
}

TEST_P(QueuedLockTest, WhoTriesTimesOutOrCancelsLeavesNothingBehind) {
  const LockHandle holder = Take(Lock(alice));
  EXPECT_EQ(Fate(Lock(bob, {.wait = 0s})), Error::kLockBusy);
  const Time start = cluster.Now();
  EXPECT_EQ(Fate(Lock(bob, {.wait = 2min})), Error::kLockBusy);
  EXPECT_GE(cluster.Now() - start, 2min);
  EXPECT_LT(cluster.Now() - start, 2min + 1s);

  std::stop_source stop;
  auto cancelled = Lock(bob, {}, stop.get_token());
  const auto behind = Lock(carol);
  stop.request_stop();
  EXPECT_EQ(Fate(std::move(cancelled)), Error::kCancelled);
  EXPECT_EQ(Fate(Lock(bob, {}, stop.get_token())), Error::kCancelled);
  Settle();
  EXPECT_THAT(server.Children(kQueue), SizeIs(2));
  EXPECT_FALSE(behind.ready());
  Release(holder);
  EXPECT_TRUE(behind.ready());
}

TEST_P(QueuedLockTest, OneOfTwoWhoTryAtOnceGetsIt) {
  auto first = Mutex(alice.store(), kQueue).Lock({.wait = 0s});
  auto second = Mutex(bob.store(), kQueue).Lock({.wait = 0s});
  const auto one = first.Get();
  const auto other = second.Get();
  EXPECT_NE(one.ok(), other.ok());
}

TEST_P(QueuedLockTest, ReadersShareButDoNotOvertakeAWriter) {
  const LockHandle first = Take(Share(alice));
  const LockHandle second = Take(Share(bob));
  const Token read_token = std::max(*first.ValidToken(), *second.ValidToken());
  auto writer = Queue(ReadWriteLock(carol.store(), kQueue).Lock());
  const auto third = Share(alice);
  const auto fourth = Share(bob);
  Release(second);
  EXPECT_FALSE(writer.ready());
  Release(first);
  const LockHandle written = Take(std::move(writer));
  EXPECT_THAT(written.ValidToken(), Optional(Gt(read_token)));
  EXPECT_FALSE(third.ready() || fourth.ready());
  Release(written);
  EXPECT_TRUE(third.ready() && fourth.ready());
}

TEST_P(QueuedLockTest, ASemaphoreAdmitsTheNextWhicheverHolderLeaves) {
  const LockHandle first = Take(Permit(alice, 2));
  const LockHandle second = Take(Permit(bob, 2));
  auto third = Permit(carol, 2);
  const auto fourth = Permit(alice, 2);
  EXPECT_EQ(Fate(Permit(carol, 3)), Error::kInvalidArgument);
  EXPECT_EQ(Fate(Permit(carol, 0)), Error::kInvalidArgument);
  EXPECT_FALSE(third.ready());
  Release(second);
  EXPECT_TRUE(third.ready());
  EXPECT_FALSE(fourth.ready());
  Release(first);
  EXPECT_TRUE(fourth.ready());
}

TEST_P(QueuedLockTest, WaitsForOtherLibrariesAndIgnoresOtherChildren) {
  const std::string path = kQueue;
  ASSERT_TRUE(server.Put(path + "/notes-0000000000", "").ok());
  const PutOptions entry{.ephemeral = true, .sequential = true};
  const auto curator = server.Put(path + "/_c_0f0f-lock-", "", entry);
  const auto kazoo = server.Put(path + "/0f0f__lock__", "", entry);
  const auto waiter = Share(alice);
  ASSERT_TRUE(server.Delete(curator->path).ok());
  Settle();
  EXPECT_FALSE(waiter.ready());
  ASSERT_TRUE(server.Delete(kazoo->path).ok());
  Settle();
  EXPECT_TRUE(waiter.ready());
}

TEST_P(QueuedLockTest, AWaiterIsNotGrantedOnTheEntryOfADeadSession) {
  const LockHandle holder = Take(Lock(alice));
  auto expired = Lock(bob);
  auto behind = Lock(carol);
  cluster.ExpireSession(bob, {.silent = true});
  Release(holder);
  const LockHandle next = Take(std::move(behind));
  cluster.Advance(1min);
  EXPECT_FALSE(expired.ready());
  Release(next);
  EXPECT_EQ(Take(std::move(expired)).state(), LockState::kHeld);
}

TEST_P(QueuedLockTest, AWaiterDoesNotWaitBehindItsOwnLingeringEntry) {
  const LockHandle holder = Take(Lock(alice));
  const auto waiter = Lock(bob);
  cluster.ExpireSession(bob, {.linger = true});
  Settle();
  EXPECT_THAT(server.Children(kQueue), SizeIs(2));
  Release(holder);
  EXPECT_TRUE(waiter.ready());
}

TEST_P(QueuedLockTest, AHolderLosesItWithItsSessionOrItsEntry) {
  const LockHandle first = Take(Lock(alice));
  auto waiter = Lock(bob);
  cluster.ExpireSession(alice);
  EXPECT_EQ(Fate(first.Ended()), Error::kLockLost);

  const LockHandle second = Take(std::move(waiter));
  const History history(second);
  ASSERT_TRUE(server.Delete(std::string(kQueue) + "/" + server.Children(kQueue).at(0)).ok());
  Settle();
  EXPECT_THAT(history.states, ElementsAre(LockState::kHeld, LockState::kLost));
  EXPECT_THAT(server.Children(kQueue), IsEmpty());
}

TEST_P(QueuedLockTest, CleansUpAfterADisconnectSoThatOthersProceed) {
  const LockHandle holder = Take(Lock(alice));
  auto quitter = Lock(bob, {.wait = 1s});
  const auto behind = Lock(carol);
  cluster.Intercept(Match().From(bob).Deletes().Within(kQueue), Fault::kLoseRequest, {.times = 3});
  cluster.Partition(bob, Outage::kReported);
  EXPECT_EQ(Fate(std::move(quitter)), Error::kUnavailable);
  Release(holder);
  EXPECT_FALSE(behind.ready());
  cluster.Heal(bob);
  Settle();
  EXPECT_TRUE(behind.ready());
  EXPECT_EQ(Take(bob.store().Stats()).sessions_lost, 0U);
}

TEST_P(QueuedLockTest, LeavesOneEntryWhateverBecomesOfAPut) {
  for (const Fault fault : {Fault::kLoseRequest, Fault::kLoseReply, Fault::kLandLate}) {
    for (int skip = 0; skip < (GetParam() == Scope::kSession ? 1 : 2); ++skip) {
      Interception caught = cluster.Intercept(Match().Puts().Within(kQueue), fault, {.skip = skip});
      const LockHandle lock = Take(Lock(alice, {.wait = 0s}));
      EXPECT_EQ(caught.count(), 1);
      Settle();
      EXPECT_THAT(server.Children(kQueue), SizeIs(1));
      Release(lock);
      caught.Release();
      Settle();
      EXPECT_THAT(server.Children(kQueue), IsEmpty());
    }
  }
}

TEST_P(QueuedLockTest, HasOneHolderWhenTheLaterContendersEntryIsCreatedFirst) {
  Interception slow =
      cluster.Intercept(Match().From(alice).Puts().Where(IsSequential), Fault::kHoldRequest);
  const auto earlier = Lock(alice);
  const auto later = Lock(bob);
  Settle();
  ASSERT_EQ(slow.count(), 1);
  slow.Release();
  Settle();
  EXPECT_NE(earlier.ready(), later.ready());
  // Where numbers are drawn first, the lower one has the right of way.
  EXPECT_EQ(earlier.ready(), GetParam() == Scope::kIdentity);
}

TEST_P(QueuedLockTest, ClosingTheStoreEndsTheWait) {
  const LockHandle holder = Take(Lock(alice));
  auto waiter = Lock(bob);
  Take(bob.store().Close());
  EXPECT_EQ(Fate(std::move(waiter)), Error::kClosed);
  EXPECT_THAT(server.Children(kQueue), SizeIs(1));
}

TEST_P(QueuedLockTest, TheServerRefusesAWriteWhoseLockWentWhileItWasOnItsWay) {
  const LockHandle lock = Take(Lock(alice));
  Take(lock.Put("/data", "1"));
  Interception slow = cluster.Intercept(Match().Puts().At("/data"), Fault::kHoldRequest);
  Future<Written> write = lock.Put("/data", "2");
  cluster.RunUntilIdle();
  ASSERT_TRUE(server.Delete(std::string(kQueue) + "/" + server.Children(kQueue).at(0)).ok());
  // A guard refuses the write from now on, and a fence from the next grant on.
  if (!CanGuard()) {
    cluster.HoldNotifications(alice);
    Take(Lock(bob));
  }
  slow.Release();
  EXPECT_EQ(Fate(std::move(write)), Error::kFenced);
  EXPECT_EQ(cluster.Read("/data").value().value, "1");
}

TEST_P(QueuedLockTest, KeepsOrderAndRisingTokensThroughAChainOfMigrations) {
  LockHandle holder = Take(Lock(alice));
  std::vector<Future<LockHandle>> waiters;
  Server* from = &server;
  const Scope other = CanGuard() ? Scope::kIdentity : Scope::kSession;
  for (const Scope scope : {other, GetParam(), GetParam()}) {
    for (Client* client : {&carol, &bob, &alice}) waiters.push_back(Lock(*client));
    Server& to = cluster.AddServer("store" + std::to_string(waiters.size()), scope);
    Take(Migrate(*from, to));
    Settle();
    from = &to;
  }
  for (Client* client : {&carol, &bob}) waiters.push_back(Lock(*client));
  ExpectHandOffs(std::move(holder), std::move(waiters));
  EXPECT_THAT(from->Children(kQueue), IsEmpty());
}

METASTORE_UNDER_BOTH_SCOPES(QueuedLockTest);

// Takes the mutex again and again, and keeps it for a moment.
Future<void> Work(Client& client, Cluster& cluster, std::list<LockHandle>& grants, int rounds) {
  for (int round = 0; round < rounds; ++round) {
    Future<LockHandle> lock = Mutex(client.store(), kQueue).Lock();
    auto grant = co_await lock;
    if (!grant.ok()) continue;
    const LockHandle& held = grants.emplace_back(*std::move(grant));
    cluster.After(20ms, [&held] { held.Release().Detach(); });
  }
  co_return absl::OkStatus();
}

TEST(QueuedLockUnderFaults, NeverHasTwoHoldersOrAFallingToken) {
  for (std::uint64_t seed = 1; seed <= 24; ++seed) {
    SCOPED_TRACE(seed);
    const auto scope = [](std::uint64_t bit) { return bit ? Scope::kIdentity : Scope::kSession; };
    Cluster cluster({.seed = seed, .scope = scope(seed & 1), .max_latency = 10ms});
    Server& target = cluster.AddServer("new", scope(seed & 2));
    const Migrator migrator =
        *Migrator::Open(cluster.server().url(), cluster.AddProcess("operator").options());
    for (const Fault fault : {Fault::kLoseReply, Fault::kLoseRequest}) {
      const auto sometimes = [&](const Operation& operation) {
        return operation.server == "main" && cluster.Random() % 16 == 0;
      };
      cluster.Intercept(Match().Writes().Within(kQueue).Where(sometimes), fault,
                        {.times = kAlways});
    }
    std::list<LockHandle> grants;
    std::vector<Future<void>> workers;
    for (const char* name : {"a", "b", "c"}) {
      Client& client = cluster.AddClient(name);
      for (int i = 0; i < 2; ++i) workers.push_back(Work(client, cluster, grants, 6));
      cluster.After(cluster.Random() % 3000 * 1ms,
                    [&] { cluster.Partition(client, Outage::kReported); });
      cluster.After(3s, [&] { cluster.Heal(client); });
    }
    cluster.After(cluster.Random() % 1000 * 1ms, [&] { migrator.Start(target.url()).Detach(); });

    Token latest = 0;
    ASSERT_TRUE(cluster.RunUntil([&] {
      int holders = 0;
      for (const LockHandle& grant : grants) {
        const auto token = grant.ValidToken();
        if (!token) continue;
        ++holders;
        EXPECT_GE(*token, latest);
        latest = *token;
      }
      EXPECT_LE(holders, 1);
      return ::testing::Test::HasFailure() || std::ranges::all_of(workers, &Future<void>::ready);
    }));
    cluster.Advance(15s);
    ASSERT_THAT(grants, SizeIs(36));
    EXPECT_THAT(cluster.server().Children(kQueue), IsEmpty());
    EXPECT_THAT(target.Children(kQueue), IsEmpty());
  }
}

}  // namespace
}  // namespace metastore::testing
