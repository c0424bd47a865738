// What a queued lock leaves behind, and what it must not remove.
#include "locks/queue_shares.h"
#include "tests/locks/fixture.h"

namespace metastore::testing {
namespace {

constexpr char kPath[] = "/locks/user-7/job";

class SweepTest : public SimulatedTest {
 protected:
  static Token Cycle(Client& client, std::string_view path = kPath) {
    const LockHandle lock = Take(Mutex(client.store(), path).Lock());
    const Token token = lock.ValidToken().value();
    Take(lock.Release());
    return token;
  }
  // A user's sequential record, which is consumed at once.
  std::string Draw() {
    const std::string path = server.Put(kPath + std::string("/n"), "", {.sequential = true})->path;
    EXPECT_EQ(server.Delete(path), absl::OkStatus());
    return path;
  }
  void Idle() { cluster.Advance(10s); }
  // Returns when the client's delete of the path is on its way.
  Interception CatchSweep(Client& client, Fault fault = Fault::kHoldRequest) {
    Interception sweep = cluster.Intercept(Match().From(client).Deletes().At(kPath), fault);
    EXPECT_TRUE(cluster.RunUntil([&] { return sweep.count() == 1; }));
    return sweep;
  }
};

TEST_P(SweepTest, AnIdleLockLeavesNothingAndItsTokensStillRise) {
  const Token before = Cycle(alice);
  for (int user = 0; user < 100; ++user) Cycle(alice, "/locks/other-" + std::to_string(user));
  Idle();
  EXPECT_THAT(server.Paths("/locks"), IsEmpty());
  EXPECT_GT(Cycle(bob), before);
}

TEST_P(SweepTest, AStoreSweepsAsItClosesAndTakesNoMoreCalls) {
  Cycle(alice);
  Future<void> closing = alice.store().Close();
  EXPECT_EQ(Fate(alice.store().Put("/late", "")), Error::kClosed);
  Take(std::move(closing));
  EXPECT_THAT(server.Paths("/locks"), IsEmpty());
}

TEST_P(SweepTest, ADelayedSweepSparesARecordThatAUserMadeInItsPlace) {
  Cycle(alice);
  Interception sweep =
      cluster.Intercept(Match().From(alice).Deletes().At("/locks"), Fault::kHoldRequest);
  ASSERT_TRUE(cluster.RunUntil([&] { return sweep.count() == 1; }));
  Take(bob.store().DeleteTree("/locks"));
  Take(bob.store().Put("/locks", "mine"));

  sweep.Release();
  Idle();

  EXPECT_EQ(server.Read("/locks").value_or(Record()).value, "mine");
}

TEST_P(SweepTest, StoresThatSharedALockPoolTheirCounts) {
  for (Client* client : {&alice, &bob, &carol, &bob, &alice}) Cycle(*client);
  Take(bob.store().Close());
  ASSERT_TRUE(server.Read(kPath));
  Future<void> first = alice.store().Close();
  Take(carol.store().Close());
  Take(std::move(first));
  EXPECT_THAT(server.Paths("/locks"), IsEmpty());
}

TEST_P(SweepTest, ABusyLockMakesTwoWritesACycleAndNoOthers) {
  const int before = cluster.WriteCount(alice, "/.metastore/queues");
  for (int cycle = 0; cycle < 30; ++cycle) {
    Cycle(alice, "/job");
    cluster.Advance(1s);
  }
  EXPECT_EQ(cluster.WriteCount(alice), 60);
  EXPECT_EQ(cluster.WriteCount(alice, "/.metastore/queues"), before);
}

TEST_P(SweepTest, APathThatSomeoneMadeOrGaveAValueStays) {
  Take(bob.store().Put("/made", ""));
  for (const char* path : {"/made", "/given", "/above/job"}) Cycle(alice, path);
  Take(bob.store().Put("/given", "precious"));
  Take(bob.store().Put("/above", "precious"));
  Idle();
  for (const char* path : {"/made", "/given", "/above"}) {
    EXPECT_THAT(server.Paths(path), ElementsAre(path));
  }
}

TEST_P(SweepTest, AValueThatOvertakesTheDeleteStays) {
  Cycle(alice);
  Interception sweep = CatchSweep(alice);
  Take(bob.store().Put(kPath, "precious"));
  sweep.Release();
  Idle();
  EXPECT_EQ(server.Read(kPath).value().value, "precious");
}

TEST_P(SweepTest, AUsersNumbersDoNotRepeatEvenIfTheyOvertakeTheDelete) {
  Cycle(alice);
  Interception sweep = CatchSweep(alice);
  const std::string first = Draw();
  sweep.Release();
  Idle();
  Cycle(bob);
  Idle();
  EXPECT_GT(Draw(), first);
}

TEST_P(SweepTest, AnEntryThatOvertakesTheDeleteKeepsTheLock) {
  Cycle(alice);
  Interception sweep = CatchSweep(alice);
  const LockHandle lock = Take(Mutex(bob.store(), kPath).Lock());
  sweep.Release();
  Idle();
  EXPECT_EQ(Fate(Mutex(carol.store(), kPath).Lock({.wait = 0s})), Error::kLockBusy);
  Take(lock.Release());
  Idle();
  EXPECT_THAT(server.Paths("/locks"), IsEmpty());
}

TEST_P(SweepTest, AnEntryThatTheDeleteOvertakesMakesThePathAgain) {
  const Token before = Cycle(alice);
  Interception entry =
      cluster.Intercept(Match().From(bob).Puts().Within(kPath), Fault::kHoldRequest);
  Future<LockHandle> locking = Mutex(bob.store(), kPath).Lock();
  ASSERT_TRUE(cluster.RunUntil([&] { return entry.count() == 1 && !server.Read(kPath); }));
  entry.Release();
  const LockHandle lock = Take(std::move(locking));
  EXPECT_THAT(lock.ValidToken(), Optional(Gt(before)));
  EXPECT_EQ(Fate(Mutex(alice.store(), kPath).Lock({.wait = 0s})), Error::kLockBusy);
}

// Versions and numbers start again, so a later record can look just like the one that was counted.
TEST_P(SweepTest, ADeleteThatLandsLateMeetsNoLaterRecord) {
  Cycle(alice);
  Interception sweep = CatchSweep(alice, Fault::kLandLate);
  Cycle(bob);
  Idle();
  Take(carol.store().Put(kPath, "precious"));
  Cycle(carol);
  sweep.Release();
  Idle();
  EXPECT_EQ(server.Read(kPath).value().value, "precious");
}

TEST_P(SweepTest, AShareIsNotCountedTwiceAfterALostReply) {
  cluster.Intercept(Match().From(bob).Puts().At(internal::LedgerPath(kPath)), Fault::kLoseReply);
  Cycle(bob);
  const std::string first = Draw();
  Idle();
  Idle();
  Cycle(alice);
  Idle();
  EXPECT_GT(Draw(), first);
}

TEST_P(SweepTest, ASweepWaitsOutAnOutage) {
  Cycle(alice);
  cluster.Partition(alice);
  cluster.Advance(2min);
  cluster.Heal(alice);
  cluster.Advance(1min);
  EXPECT_THAT(server.Paths("/locks"), IsEmpty());
}

TEST_P(SweepTest, AMoveKeepsUsersNumbersAndSweepingGoesOnInItsTarget) {
  const Token before = Cycle(alice);
  const std::string first = Draw();
  Server& target = cluster.AddServer("target", Scope::kSession);
  Take(Migrate(server, target));
  EXPECT_GT(Cycle(alice), before);
  Cycle(alice, "/later/job");
  Idle();
  EXPECT_THAT(target.Paths("/later"), IsEmpty());
  EXPECT_GT(target.Put(kPath + std::string("/n"), "", {.sequential = true})->path, first);
}

TEST_P(SweepTest, ALedgerOfALaterFormatIsLeftAlone) {
  ASSERT_TRUE(server.Put(internal::LedgerPath(kPath), "2\nunknown").ok());
  Cycle(alice);
  Cycle(bob);
  Idle();
  EXPECT_EQ(server.Read(internal::LedgerPath(kPath)).value().value, "2\nunknown");
}

INSTANTIATE_TEST_SUITE_P(, SweepTest, ::testing::Values(Scope::kSession),
                         [](const auto&) { return "Session"; });

}  // namespace
}  // namespace metastore::testing
