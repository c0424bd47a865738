// Stores that are wiped, restored or replaced under running clients, and the raise that mends it.
#include <metastore/tokens.h>

#include <limits>

#include "migration/control.h"
#include "tests/locks/fixture.h"

namespace metastore::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr Token kFirstOfEpochOne = Token{1} << 53;

class RewindTest : public SimulatedTest {
 protected:
  // So that revisions do not catch up by themselves.
  void WriteMuch() { server.SkipToRevision(next_gap_ += 1'000'000); }

  void Restore() {
    server.Restore();
    Settle();
  }

 private:
  std::int64_t next_gap_ = 0;
};
METASTORE_UNDER_BOTH_SCOPES(RewindTest);

TEST_P(RewindTest, ALockIsLostWithTheCauseAndTheRemedy) {
  for (const bool backed_up : {false, true}) {
    if (backed_up) server.Backup();
    WriteMuch();
    const ResourceLock lock = Take(LockManager(alice.store()).Acquire("/l", "alice"));
    const Token before = lock.ValidToken().value();
    const History history(lock);
    Restore();
    EXPECT_THAT(history.states,
                ElementsAre(LockState::kHeld, LockState::kSuspended, LockState::kLost));
    EXPECT_THAT(MessageOf(lock.Ended().Get()),
                AllOf(HasSubstr("wiped, restored"), HasSubstr("tokens raise")));
    EXPECT_EQ(Fate(LockManager(alice.store()).Acquire("/l", "alice")), Error::kCorrupt);
    EXPECT_EQ(Fate(Mutex(alice.store(), "/m").Lock()), Error::kCorrupt);
    Take(alice.store().Put("/plain", "works"));

    Take(RaiseTokens(bob.store(), before));
    EXPECT_THAT(Take(LockManager(alice.store()).Acquire("/l", "alice")).ValidToken(),
                Optional(Gt(before)));
  }
}

TEST_P(RewindTest, ARaiseIsNotTakenForTheLandingOfAnUnansweredCreate) {
  Interception late = cluster.Intercept(Match().Puts().At("/l"), Fault::kLandLate);
  const ResourceLock lock = Take(LockManager(alice.store()).Acquire("/l", "alice"));
  Take(RaiseTokens(bob.store(), lock.ValidToken().value()));
  Settle();
  Take(lock.Release());

  late.Release();
  Settle();

  EXPECT_EQ(cluster.Read("/l"), std::nullopt);
}

TEST_P(RewindTest, OneRaiseIsEnoughForAClientThatCouldNotRegisterUntilAfterIt) {
  server.Backup();
  WriteMuch();
  const Token before = Take(Mutex(alice.store(), "/m").Lock()).ValidToken().value();
  Interception full =
      cluster.Intercept(Match().From(alice).Puts().Within("/.metastore/members"), Fault::kFail,
                        {.times = kAlways, .error = Error::kOverloaded});
  Restore();
  Take(RaiseTokens(bob.store(), before));
  Settle();

  full.Release();
  Settle();

  EXPECT_THAT(Take(Mutex(alice.store(), "/m").Lock()).ValidToken(), Optional(Gt(before)));
}

TEST_P(RewindTest, AMutexGivesNoSmallerTokenToALaterHandle) {
  server.Backup();
  WriteMuch();
  Take(Mutex(alice.store(), "/m").Lock());
  Restore();
  EXPECT_EQ(Fate(Mutex(alice.store(), "/m").Lock()), Error::kCorrupt);
}

TEST_P(RewindTest, AWipeIsNoticedEvenIfRevisionsHaveCaughtUp) {
  server.Restore();
  WriteMuch();
  Settle();
  EXPECT_EQ(Fate(Mutex(alice.store(), "/m").Lock()), Error::kCorrupt);
}

TEST_P(RewindTest, ARestoreFromBeforeARaiseNeedsAHigherOne) {
  server.Backup();
  EXPECT_EQ(Take(RaiseTokens(alice.store(), 1)), 1);
  Settle();
  server.Restore();
  WriteMuch();
  Settle();
  EXPECT_EQ(Fate(Mutex(bob.store(), "/m").Lock()), Error::kCorrupt);
  EXPECT_EQ(Take(RaiseTokens(alice.store(), 1)), 2);
  Take(Mutex(bob.store(), "/m").Lock());
}

TEST_P(RewindTest, AClientThatComesBackAfterTheRaiseLosesItsLockAndCanTakeItAgain) {
  const ResourceLock lock = Take(LockManager(alice.store()).Acquire("/l", "alice"));
  cluster.Partition(alice, Outage::kReported);
  Restore();
  Take(RaiseTokens(bob.store(), 1000));
  cluster.Heal(alice);
  cluster.Advance(10s);
  EXPECT_THAT(MessageOf(lock.Ended().Get()), AllOf(HasSubstr("wiped"), Not(HasSubstr("raise"))));
  Take(LockManager(alice.store()).Acquire("/l", "alice"));
}

TEST_P(RewindTest, ALeaderStepsDownAndLeadsAgainAfterTheRaise) {
  WriteMuch();
  const Candidate candidate = Take(Election(alice.store(), "/leader").Stand("alice"));
  const Token before = Take(candidate.Elected());
  Restore();
  cluster.Advance(1min);
  EXPECT_EQ(candidate.ValidToken(), std::nullopt);
  Take(RaiseTokens(bob.store(), before));
  Settle();
  EXPECT_THAT(candidate.ValidToken(), Optional(Gt(before)));
}

TEST_P(RewindTest, WatchesCachesAndViewsShowTheRestoredRecords) {
  const DynamicConfig writer = Take(DynamicConfig::Open(alice.store(), "/config"));
  Take(writer.Set("key", "old"));
  Take(alice.store().Put("/t/a", "old"));
  server.Backup();
  WriteMuch();
  Take(writer.Set("key", "new"));
  Take(alice.store().Put("/t/a", "new"));

  Options reading;
  reading.read_only = true;
  const Store& reader = cluster.AddClient("reader", reading).store();
  const DynamicConfig config = Take(DynamicConfig::Open(reader, "/config"));
  const auto view = Take(TableView<std::string>::Open(reader, "/t"));
  const auto cache = Take(Cache<std::string>::Open(reader, "/t"));
  EXPECT_EQ(Take(cache.Get("/t/a"))->value, "new");
  std::vector<EventType> events;
  const Subscription watch =
      Take(reader.Watch("/t", [&](const Event& event) { events.push_back(event.type); }));

  Restore();
  EXPECT_THAT(events, ElementsAre(EventType::kResync));
  EXPECT_EQ(Take(cache.Get("/t/a"))->value, "old");
  EXPECT_EQ(view.Get("/t/a")->value, "old");
  EXPECT_EQ(config.Get("key"), "old");
  Take(writer.Set("other", "works"));
}

TEST_P(RewindTest, AViewTellsARepeatedRevisionFromTheWriteThatItSaw) {
  server.Backup();
  server.SkipToRevision(5000);
  ASSERT_TRUE(server.Put("/t/a", "lost").ok());
  const auto view = Take(TableView<std::string>::Open(alice.store(), "/t"));
  server.Restore();
  server.SkipToRevision(5000);
  ASSERT_TRUE(server.Put("/t/a", "kept").ok());
  Settle();
  EXPECT_EQ(view.Get("/t/a")->value, "kept");
}

TEST_P(RewindTest, ACounterGivesNothingMoreOfABlockThatTheStoreForgot) {
  const Counter counter = Take(Counter::Open(alice.store(), "/ids"));
  Take(counter.Next());
  Restore();
  EXPECT_EQ(Fate(counter.Next()), Error::kCorrupt);
  EXPECT_EQ(Fate(Take(Counter::Open(alice.store(), "/ids")).Next()), Error::kCorrupt);

  ASSERT_TRUE(server.Put("/ids", R"({"format":1,"generation":1,"reserved":5000})").ok());
  Take(RaiseTokens(alice.store(), 1));
  Settle();
  EXPECT_EQ(Take(Take(Counter::Open(alice.store(), "/ids")).Next()), 5001);
}

TEST_P(RewindTest, AClientWritesToAnUnrelatedClusterOnlyOnceAnOperatorHasRaisedItsTokens) {
  server.SetCluster("staging");
  Client& dave = cluster.AddClient("dave");
  Take(dave.store().Ready());
  server.SetCluster("production");
  Restore();
  const auto refused = dave.store().Put("/who", "staging").Get();
  EXPECT_EQ(ErrorOf(refused), Error::kCorrupt);
  EXPECT_THAT(MessageOf(refused.status()), AllOf(HasSubstr("staging"), HasSubstr("production")));
  EXPECT_EQ(Take(dave.store().Get("/who")), std::nullopt);
  Take(RaiseTokens(alice.store(), 1));
  Settle();
  Take(dave.store().Put("/who", "staging"));
}

// Raising.

TEST_P(RewindTest, ARaiseGivesAHolderAndAWaiterLargerTokens) {
  const ResourceLock lock = Take(LockManager(alice.store()).Acquire("/l", "alice"));
  const History history(lock);
  const LockHandle first = Take(Mutex(alice.store(), "/m").Lock());
  Future<LockHandle> second = Mutex(bob.store(), "/m").Lock();
  cluster.RunUntilIdle();
  EXPECT_EQ(Take(RaiseTokens(carol.store(), 1000)), 1);
  Settle();
  EXPECT_THAT(history.states, ElementsAre(LockState::kHeld, LockState::kHeld));
  EXPECT_THAT(lock.ValidToken(), Optional(Gt(kFirstOfEpochOne)));
  EXPECT_EQ(first.state(), LockState::kHeld);
  Take(first.Release());
  EXPECT_THAT(Take(std::move(second)).ValidToken(), Optional(Gt(kFirstOfEpochOne)));
  EXPECT_EQ(Take(RaiseTokens(carol.store(), 1000)), 1);
}

TEST_P(RewindTest, NoClientHasTheNewEpochWhileAnotherCanStillGrantUnderTheOld) {
  cluster.HoldNotifications(bob);
  Future<std::uint32_t> raising = RaiseTokens(carol.store(), 1000);
  Settle();
  const Token first = Take(Mutex(alice.store(), "/m").Lock()).ValidToken().value();
  EXPECT_THAT(Take(Mutex(bob.store(), "/m").Lock()).ValidToken(), Optional(Gt(first)));
  EXPECT_FALSE(raising.ready());
  cluster.RestoreNotifications(bob);
  EXPECT_EQ(Take(std::move(raising)), 1);
}

TEST_P(RewindTest, ARaiseNamesAClientThatNeverAnswersAndChangesNothing) {
  cluster.HoldNotifications(bob);
  const auto epoch = RaiseTokens(carol.store(), 1000).Get();
  EXPECT_EQ(ErrorOf(epoch), Error::kTimeout);
  EXPECT_THAT(MessageOf(epoch.status()), HasSubstr("bob"));
  EXPECT_LT(Take(alice.store().Put("/a", "x")).stat.revision, kFirstOfEpochOne);
}

TEST_P(RewindTest, ARaiseOutwaitsTheSessionOfADeadClient) {
  cluster.Kill(bob);
  EXPECT_EQ(Take(RaiseTokens(carol.store(), 1000)), 1);
}

TEST_P(RewindTest, ClientsWithdrawTheProposalOfARaiserThatDied) {
  Server& target = cluster.AddServer("target", GetParam());
  Take(Migrate(server, target));
  Settle();
  const std::string before = target.Read(internal::kMarkerPath).value().value;
  RaiseTokens(carol.store(), kFirstOfEpochOne).Detach();
  ASSERT_TRUE(
      cluster.RunUntil([&] { return target.Read(internal::kMarkerPath)->value != before; }));
  cluster.Kill(carol);
  cluster.Advance(100ms);
  Take(alice.store().Put("/a", "x"));
  EXPECT_EQ(target.Read(internal::kMarkerPath).value().value, before);
}

TEST_P(RewindTest, ARaiseKeepsOutOfAMigrationAndRefusesATokenWithNoRoomAboveIt) {
  EXPECT_EQ(Fate(RaiseTokens(alice.store(), std::numeric_limits<Token>::max())),
            Error::kInvalidArgument);
  EXPECT_EQ(Fate(RaiseTokens(alice.store(), -1)), Error::kInvalidArgument);
  ASSERT_TRUE(server.Put(internal::kClaimPath, "{}", {.ephemeral = true}).ok());
  EXPECT_EQ(Fate(RaiseTokens(alice.store(), 1)), Error::kMigrationFailed);
}

}  // namespace
}  // namespace metastore::testing
