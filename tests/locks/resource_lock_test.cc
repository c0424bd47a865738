#include <spdlog/logger.h>
#include <spdlog/sinks/ringbuffer_sink.h>

#include "tests/locks/fixture.h"
#include "tests/locks/scale.h"

namespace metastore::testing {
namespace {

using enum LockState;

constexpr char kPath[] = "/available/b1";

class ResourceLockTest : public SimulatedTest {
 protected:
  ResourceLock Acquire(Client& client, std::string value = "addr", AcquireOptions options = {}) {
    ResourceLock lock = Take(LockManager(client.store()).Acquire(kPath, std::move(value), options));
    cluster.RunUntilIdle();
    return lock;
  }

  Error TryAcquire(Client& client, std::string value, AcquireOptions options = {}) {
    return Fate(LockManager(client.store()).Acquire(kPath, std::move(value), options));
  }

  std::vector<ResourceLock> AcquireMany(const LockManager& locks, int count) {
    std::vector<Future<ResourceLock>> pending;
    for (int i = 0; i < count; ++i) {
      pending.push_back(locks.Acquire("/shards/" + std::to_string(i), "addr"));
    }
    std::vector<ResourceLock> held;
    for (auto& lock : pending) held.push_back(Take(std::move(lock)));
    cluster.RunUntilIdle();
    return held;
  }

  Interception Catch(Match match, Fault fault, InterceptOptions options = {}) {
    return cluster.Intercept(match.From(alice).At(kPath), fault, options);
  }

  void AwaitCatch(const Interception& caught) {
    ASSERT_TRUE(cluster.RunUntil([&] { return caught.count() > 0; }, 10s));
  }

  // In one step, as far as any client can tell.
  void ReplaceFromOutside() {
    ASSERT_TRUE(server.Delete(kPath).ok());
    ASSERT_TRUE(server.Put(kPath, "rival", {.ephemeral = true}).ok());
  }

  // Alice hears nothing until her late write has landed. Gives the rival's token.
  Token LandAfterARivalCameAndWent(Interception& late) {
    cluster.HoldNotifications(alice);
    EXPECT_TRUE(server.Delete(kPath).ok());
    const ResourceLock between = Acquire(bob);
    const Token rival = *between.ValidToken();
    Take(between.Release());

    late.Release();
    cluster.RestoreNotifications(alice);
    Settle();
    return rival;
  }
};

TEST_P(ResourceLockTest, IsListedAndReadableUntilItsScopeEnds) {
  const LockManager locks(bob.store());
  {
    const ResourceLock lock = Acquire(alice);
    Take(bob.store().Put("/available/readonly/b2", ""));
    EXPECT_THAT(lock.ValidToken(), Optional(Gt(0)));
    EXPECT_EQ(cluster.WriteCount(alice), 1);
    EXPECT_EQ(Take(locks.Read(kPath)), "addr");
    EXPECT_THAT(Take(locks.List("/available")), ElementsAre("b1"));
    EXPECT_EQ(Take(alice.store().Stats()).locks_held, 1U);
  }
  EXPECT_EQ(cluster.Read(kPath), std::nullopt);
  EXPECT_EQ(Take(locks.Read(kPath)), std::nullopt);
}

TEST_P(ResourceLockTest, ComesBackWithALargerTokenAfterASweep) {
  const ResourceLock lock = Acquire(alice);
  const Token before = *lock.ValidToken();
  const History history(lock);
  const Future<void> ended = lock.Ended();

  cluster.ExpireSession(alice);
  Settle();

  EXPECT_THAT(lock.ValidToken(), Optional(Gt(before)));
  EXPECT_EQ(cluster.OwnerOf(kPath), "alice");
  EXPECT_THAT(history.states, ElementsAre(kHeld, kSuspended, kHeld));
  EXPECT_FALSE(ended.ready());
}

TEST_P(ResourceLockTest, BindsALingeringRecordToTheNewSessionAndThenWritesNoMore) {
  const ResourceLock lock = Acquire(alice);
  const Token before = *lock.ValidToken();
  cluster.ExpireSession(alice, {.linger = true});
  Settle();
  const auto token = lock.ValidToken();
  EXPECT_THAT(token, Optional(Gt(before)));
  const int writes = cluster.WriteCount(alice);

  cluster.Sweep();
  EXPECT_EQ(cluster.OwnerOf(kPath), "alice");
  cluster.Advance(5min);
  EXPECT_EQ(cluster.WriteCount(alice), writes);
  EXPECT_EQ(lock.ValidToken(), token);
}

TEST_P(ResourceLockTest, ComesBackWhenARecordThatItAdoptedIsDeleted) {
  const ResourceLock lock = Acquire(alice);
  cluster.ExpireSession(alice, {.linger = true});
  Settle();
  const Token before = lock.ValidToken().value();

  ASSERT_TRUE(server.Delete(kPath).ok());
  cluster.RunUntilIdle();
  EXPECT_EQ(cluster.OwnerOf(kPath), "alice");
  EXPECT_THAT(lock.ValidToken(), Optional(Gt(before)));
}

TEST_P(ResourceLockTest, ComesBackWhenTheNewsOfADeleteIsLost) {
  const ResourceLock lock = Acquire(alice);
  cluster.DropNotifications(alice);
  ASSERT_TRUE(server.Delete(kPath).ok());
  cluster.Advance(31s);
  EXPECT_EQ(cluster.OwnerOf(kPath), "alice");
}

TEST_P(ResourceLockTest, NoticesADeleteFromBeforeItsWatchWorked) {
  Interception watch = Catch(Match().Of(Operation::Kind::kWatch), Fault::kHoldRequest);
  const ResourceLock lock = Acquire(alice);
  ASSERT_TRUE(server.Delete(kPath).ok());
  ASSERT_EQ(watch.count(), 1);
  watch.Release();
  cluster.RunUntilIdle();
  EXPECT_EQ(cluster.OwnerOf(kPath), "alice");
}

bool ComparesVersion(const Operation& operation) { return operation.write->if_version.has_value(); }

TEST_P(ResourceLockTest, ReadsAgainWhenItsAdoptingWriteMeetsAConflict) {
  const ResourceLock lock = Acquire(alice);
  const History history(lock);
  const Interception conflict =
      Catch(Match().Puts().Where(ComparesVersion), Fault::kFail, {.error = Error::kBadVersion});
  cluster.ExpireSession(alice, {.linger = true});
  Settle();
  cluster.Sweep();
  EXPECT_EQ(conflict.count(), 1);
  EXPECT_EQ(cluster.OwnerOf(kPath), "alice");
  EXPECT_THAT(history.states, ElementsAre(kHeld, kSuspended, kHeld));
}

TEST_P(ResourceLockTest, EndsOnTheNewestSessionWhenOneIsLostWhileItHeals) {
  const ResourceLock lock = Acquire(alice);
  Interception create = Catch(Match().Puts(), Fault::kHoldReply);
  cluster.ExpireSession(alice);
  AwaitCatch(create);
  cluster.ExpireSession(alice, {.linger = true});
  create.Release();
  Settle();
  cluster.Sweep();
  EXPECT_EQ(lock.state(), kHeld);
  EXPECT_TRUE(Take(alice.store().Get(kPath)).value().stat.in_this_session);
}

TEST_P(ResourceLockTest, SparesARivalThatReusesTheVersionOfItsSweptRecord) {
  const ResourceLock lock = Acquire(alice);
  Interception adoption = Catch(Match().Puts().Where(ComparesVersion), Fault::kHoldRequest);
  cluster.ExpireSession(alice, {.linger = true});
  AwaitCatch(adoption);
  cluster.Sweep();
  const ResourceLock rival = Acquire(bob, "rival");
  adoption.Release();
  Settle();
  EXPECT_EQ(cluster.OwnerOf(kPath), "bob");
  EXPECT_EQ(rival.state(), kHeld);
  EXPECT_EQ(lock.state(), kLost);
}

TEST_P(ResourceLockTest, StaysAbsentWhenAReadLandsAfterTheRelease) {
  const ResourceLock lock = Acquire(alice);
  Interception read = Catch(Match().Gets(), Fault::kHoldReply);
  ASSERT_TRUE(server.Delete(kPath).ok());
  AwaitCatch(read);
  Future<void> released = lock.Release();
  EXPECT_EQ(lock.ValidToken(), std::nullopt);
  cluster.RunUntilIdle();
  read.Release();
  Take(std::move(released));
  cluster.Advance(5min);
  EXPECT_EQ(cluster.Read(kPath), std::nullopt);
  EXPECT_EQ(cluster.WriteCount(alice), 1);
}

TEST_P(ResourceLockTest, AReplacedHandleWithARetryPendingNeverWritesAgain) {
  const ResourceLock older = Acquire(alice);
  Interception refusals =
      Catch(Match().Puts(), Fault::kFail, {.times = kAlways, .error = Error::kInternal});
  ASSERT_TRUE(server.Delete(kPath).ok());
  Settle();
  ASSERT_EQ(older.state(), kSuspended);
  refusals.Release();

  const ResourceLock newer = Acquire(alice, "addr", {.takeover = true});
  EXPECT_EQ(older.state(), kLost);
  Take(newer.Release());
  cluster.Advance(5min);
  EXPECT_EQ(cluster.Read(kPath), std::nullopt);
}

TEST_P(ResourceLockTest, IsLostOnceToAnotherHolderWhoseRecordItLeavesAlone) {
  const ResourceLock lock = Acquire(alice);
  const History history(lock);
  ReplaceFromOutside();
  EXPECT_EQ(Fate(lock.Ended()), Error::kLockLost);
  cluster.ExpireSession(alice);
  cluster.Advance(5min);

  EXPECT_EQ(Fate(lock.UpdateValue("other")), Error::kLockLost);
  Take(lock.Release());
  EXPECT_THAT(history.states, ElementsAre(kHeld, kLost));
  EXPECT_EQ(cluster.OwnerOf(kPath), "outsider");
}

TEST_P(ResourceLockTest, ReleaseSparesASuccessorThatItHasNotHeardOf) {
  const ResourceLock lock = Acquire(alice);
  cluster.HoldNotifications(alice);
  ReplaceFromOutside();
  Take(lock.Release());
  EXPECT_EQ(cluster.OwnerOf(kPath), "outsider");
}

TEST_P(ResourceLockTest, ASecondReleaseDeletesWhatTheFirstCouldNot) {
  const ResourceLock lock = Acquire(alice);
  Interception refusals = Catch(Match().Deletes(), Fault::kFail, {.times = kAlways});
  EXPECT_NE(Fate(lock.Release()), Error::kNone);
  EXPECT_EQ(cluster.OwnerOf(kPath), "alice");
  refusals.Release();
  Take(lock.Release());
  EXPECT_EQ(cluster.Read(kPath), std::nullopt);
}

TEST_P(ResourceLockTest, ReleaseDeletesTheRecordOfAnEarlierSession) {
  const ResourceLock lock = Acquire(alice);
  cluster.ExpireSession(alice, {.linger = true});
  ASSERT_TRUE(cluster.RunUntil([&] { return lock.state() == kSuspended; }));
  Take(lock.Release());
  EXPECT_EQ(cluster.Read(kPath), std::nullopt);
}

TEST_P(ResourceLockTest, AnAcquireRightAfterAReleaseOutlivesTheCleanup) {
  const ResourceLock first = Acquire(alice);
  const Token before = *first.ValidToken();
  Interception slow = Catch(Match().Deletes(), Fault::kHoldRequest);
  first.Release().Detach();
  Future<ResourceLock> pending = LockManager(alice.store()).Acquire(kPath, "addr");
  Settle();
  slow.Release();
  const ResourceLock second = Take(std::move(pending));
  const auto token = second.ValidToken();
  Settle();
  EXPECT_THAT(token, Optional(Gt(before)));
  EXPECT_EQ(second.ValidToken(), token);
  EXPECT_EQ(cluster.OwnerOf(kPath), "alice");
}

TEST_P(ResourceLockTest, CloseFailsWhatIsQueuedAndReleasesWhatIsHeld) {
  const LockManager locks(alice.store());
  const ResourceLock held = Take(locks.Acquire("/held", "addr"));
  Interception slow = Catch(Match().Puts(), Fault::kHoldRequest);
  Future<ResourceLock> first = locks.Acquire(kPath, "addr");
  Future<ResourceLock> queued = locks.Acquire(kPath, "addr");
  AwaitCatch(slow);

  Future<void> closed = locks.Close();
  cluster.RunUntilIdle();
  ASSERT_TRUE(first.ready() && queued.ready());
  EXPECT_EQ(Fate(std::move(first)), Error::kClosed);
  EXPECT_EQ(Fate(std::move(queued)), Error::kClosed);
  EXPECT_EQ(Fate(locks.Acquire("/later", "addr")), Error::kClosed);
  EXPECT_EQ(held.state(), kReleased);
  EXPECT_EQ(cluster.Read("/held"), std::nullopt);
  slow.Release();
  Take(std::move(closed));
  EXPECT_EQ(cluster.Read(kPath), std::nullopt);
}

TEST_P(ResourceLockTest, ClosingTheStoreReleasesIt) {
  const ResourceLock lock = Acquire(alice);
  Future<void> ended = lock.Ended();
  Take(alice.store().Close());
  Take(std::move(ended));
  Take(lock.Release());
  EXPECT_EQ(lock.state(), kReleased);
  EXPECT_EQ(cluster.Read(kPath), std::nullopt);
  EXPECT_EQ(TryAcquire(alice, "addr"), Error::kClosed);
}

TEST_P(ResourceLockTest, ATimerRetriesWhenNoEventFollowsAFailure) {
  const ResourceLock lock = Acquire(alice);
  const Interception lost = Catch(Match().Puts(), Fault::kLoseRequest, {.times = 5});
  ASSERT_TRUE(server.Delete(kPath).ok());
  Settle();
  EXPECT_EQ(lost.count(), 5);
  EXPECT_EQ(lock.state(), kHeld);
  EXPECT_EQ(cluster.OwnerOf(kPath), "alice");
}

TEST_P(ResourceLockTest, RefusesAnEqualValueAndACallerOfTheSameStore) {
  const ResourceLock lock = Acquire(alice);
  EXPECT_EQ(TryAcquire(bob, "addr"), Error::kLockBusy);
  EXPECT_EQ(TryAcquire(alice, "addr"), Error::kLockBusy);
  EXPECT_EQ(TryAcquire(bob, "other", {.takeover = true}), Error::kLockBusy);
  EXPECT_EQ(TryAcquire(alice, "other", {.takeover = true}), Error::kLockBusy);
  EXPECT_EQ(lock.state(), kHeld);
  EXPECT_EQ(cluster.OwnerOf(kPath), "alice");
}

TEST_P(ResourceLockTest, OneOfTwoRacingManagersOfAStoreWins) {
  Future<ResourceLock> first = LockManager(alice.store()).Acquire(kPath, "addr");
  Future<ResourceLock> second = LockManager(alice.store()).Acquire(kPath, "addr");
  EXPECT_EQ(Fate(std::move(second)), Error::kLockBusy);
  EXPECT_EQ(Take(std::move(first)).state(), kHeld);
}

TEST_P(ResourceLockTest, RefusesPersistentRecordsAndBadInput) {
  ASSERT_TRUE(server.Put(kPath, "addr").ok());
  EXPECT_EQ(TryAcquire(alice, "addr", {.takeover = true}), Error::kLockBusy);
  EXPECT_FALSE(cluster.Read(kPath).value().stat.ephemeral);
  const LockManager locks(alice.store());
  EXPECT_EQ(Fate(locks.Acquire("/available", "")), Error::kLockBusy);
  for (const char* path : {"", "/", "relative", "/a/", "/.metastore/x"}) {
    EXPECT_EQ(Fate(locks.Acquire(path, "")), Error::kInvalidArgument) << path;
  }
  EXPECT_EQ(Fate(locks.Acquire("/a", std::string(kMaxValueBytes + 1, 'x'))),
            Error::kInvalidArgument);
}

TEST_P(ResourceLockTest, ADisplacedHolderNeverFightsBack) {
  const ResourceLock first = Acquire(alice, "addr", {.takeover = true});
  const Token first_token = *first.ValidToken();
  const ResourceLock second = Acquire(bob, "addr", {.takeover = true});
  const Token second_token = *second.ValidToken();
  const ResourceLock third = Acquire(bob, "addr", {.takeover = true});
  cluster.Advance(5min);
  EXPECT_EQ(first.state(), kLost);
  EXPECT_EQ(second.state(), kLost);
  EXPECT_GT(second_token, first_token);
  EXPECT_THAT(third.ValidToken(), Optional(Gt(second_token)));
  Take(second.Release());
  EXPECT_EQ(cluster.OwnerOf(kPath), "bob");
}

TEST_P(ResourceLockTest, TakesOverWhatItsRuleAcceptsEvenFromAnotherLibrary) {
  ASSERT_TRUE(server.Put(kPath, "node-1 run 7", {.ephemeral = true}).ok());
  const LockManager locks(alice.store());
  const auto throws = [](std::string_view) -> bool { throw std::runtime_error("unreadable"); };
  EXPECT_EQ(Fate(locks.Acquire(kPath, "", {.takeover = true}, throws)), Error::kLockBusy);
  const auto same_node = [](std::string_view value) { return value.starts_with("node-1 "); };
  const auto lock = Take(locks.Acquire(kPath, "node-1 run 8", {.takeover = true}, same_node));
  EXPECT_EQ(cluster.Read(kPath).value().value, "node-1 run 8");
}

TEST_P(ResourceLockTest, KeepsItsTokenThroughUpdatesAndItsValueThroughSessions) {
  const ResourceLock lock = Acquire(alice);
  const auto token = lock.ValidToken();
  const History history(lock);
  Take(lock.UpdateValue("second"));
  cluster.DropNextReply(alice);
  Take(lock.UpdateValue("third"));
  Settle();
  EXPECT_EQ(lock.ValidToken(), token);
  EXPECT_THAT(history.states, ElementsAre(kHeld));
  cluster.ExpireSession(alice);
  Settle();
  EXPECT_EQ(cluster.Read(kPath).value().value, "third");
}

TEST_P(ResourceLockTest, HealsWhateverItsListenersDo) {
  const ResourceLock lock = Acquire(alice);
  std::optional<ResourceLock> other = Take(LockManager(alice.store()).Acquire("/other", ""));
  Promise<void> gate;
  int calls = 0;
  const Subscription listener = lock.OnChange([&](const LockEvent& event) {
    ++calls;
    if (event.state != kSuspended) throw std::runtime_error("listener");
    Take(alice.store().Put("/note", ""));
    other.reset();
    Take(gate.future());
  });
  cluster.ExpireSession(alice);
  bool healed_meanwhile = false;
  cluster.After(10s, [&] {
    healed_meanwhile = lock.state() == kHeld && calls == 2;
    gate.Set(absl::OkStatus());
  });
  cluster.Advance(20s);
  EXPECT_TRUE(healed_meanwhile);
  EXPECT_EQ(calls, 3);
  EXPECT_EQ(cluster.Read("/other"), std::nullopt);
}

TEST_P(ResourceLockTest, SettlesALostReplyByReading) {
  cluster.DropNextReply(alice);
  const ResourceLock lock = Acquire(alice);
  EXPECT_EQ(lock.ValidToken(), cluster.Read(kPath).value().stat.revision);
  EXPECT_EQ(cluster.WriteCount(alice), 1);
}

TEST_P(ResourceLockTest, APausedHolderKnowsAtOnceAndTheNewcomersTokenIsLarger) {
  const ResourceLock lock = Acquire(alice);
  const Token before = *lock.ValidToken();
  cluster.Pause(alice);
  ASSERT_TRUE(cluster.RunUntil([&] { return !lock.ValidToken(); }));
  EXPECT_EQ(cluster.OwnerOf(kPath), "alice");
  cluster.Advance(1min);
  const ResourceLock newcomer = Acquire(bob, "other");
  EXPECT_THAT(newcomer.ValidToken(), Optional(Gt(before)));
  cluster.Resume(alice);
  Settle();
  EXPECT_EQ(lock.state(), kLost);
}

TEST_P(ResourceLockTest, RemovesACreateThatLandsAfterTheAcquireTimedOut) {
  Interception slow = Catch(Match().Puts(), Fault::kHoldRequest);
  EXPECT_EQ(TryAcquire(alice, "addr", {.timeout = 1s}), Error::kTimeout);
  cluster.Advance(2min);
  slow.Release();
  cluster.Advance(11s);
  EXPECT_EQ(cluster.Read(kPath), std::nullopt);
}

TEST_P(ResourceLockTest, RemovesACreateThatLandsAfterTheRelease) {
  Interception late = Catch(Match().Puts(), Fault::kLandLate);
  Take(Acquire(alice).Release());
  Take(Acquire(alice).Release());
  cluster.Advance(2min);
  late.Release();
  Settle();
  EXPECT_EQ(cluster.Read(kPath), std::nullopt);
}

TEST_P(ResourceLockTest, IsReleasedWhenNoOneTakesTheResult) {
  LockManager(alice.store()).Acquire(kPath, "addr").Detach();
  Settle();
  EXPECT_EQ(cluster.WriteCount(alice), 2);
  EXPECT_EQ(cluster.Read(kPath), std::nullopt);
}

TEST_P(ResourceLockTest, AnOutageHoldsUpNeitherTheEndOfAScopeNorAnAcquire) {
  std::optional<ResourceLock> lock = Acquire(alice);
  cluster.Partition(alice, Outage::kReported);
  const Time start = cluster.Now();
  lock.reset();
  EXPECT_EQ(Fate(LockManager(alice.store()).Acquire("/other", "", {.timeout = 1s})),
            Error::kUnavailable);
  EXPECT_LT(cluster.Now() - start, 2s);
  cluster.Heal(alice);
  Settle();
  EXPECT_EQ(cluster.Read(kPath), std::nullopt);
}

TEST_P(ResourceLockTest, ATakeoverThatWaitsOutAMoveToAStoreWithoutGuardsSucceeds) {
  const ResourceLock old = Acquire(alice);
  const Match replacing = Match().From(bob).To(server).Puts().At(kPath).Where(
      [](const Operation& operation) { return operation.write->if_version.has_value(); });
  Interception refused = cluster.Intercept(replacing, Fault::kFail, {.times = kAlways});
  auto taking = LockManager(bob.store()).Acquire(kPath, "addr", {.takeover = true});
  AwaitCatch(refused);

  Take(Migrate(server, cluster.AddServer("target", Scope::kIdentity)));

  EXPECT_EQ(Take(std::move(taking)).state(), kHeld);
}

TEST_P(ResourceLockTest, GuardsWrites) {
  const ResourceLock lock = Acquire(alice);
  Future<Written> first = lock.Put("/data", "1");
  Future<void> update = lock.UpdateValue("new");
  Future<Written> second = lock.Put("/data", "2");
  Take(std::move(first));
  Take(std::move(update));
  Take(std::move(second));
  EXPECT_EQ(Fate(lock.Put("/data", "3", {.if_absent = true})), Error::kBadVersion);

  cluster.HoldNotifications(alice);
  ReplaceFromOutside();
  EXPECT_EQ(Fate(lock.Put("/data", "4")), Error::kFenced);
  EXPECT_EQ(Fate(lock.Delete("/data")), Error::kFenced);
  EXPECT_EQ(cluster.Read("/data").value().value, "2");
}

TEST_P(ResourceLockTest, ReleaseWaitsForAGuardedWriteEvenIfItsCallerTimedOut) {
  for (const Duration timeout : {Duration(1min), Duration(1s)}) {
    const ResourceLock lock = Acquire(alice);
    Interception slow = cluster.Intercept(Match().Puts().At("/data"), Fault::kHoldRequest);
    lock.Put("/data", "late", {.timeout = timeout}).Detach();
    AwaitCatch(slow);
    Future<void> released = lock.Release();
    Settle();
    EXPECT_EQ(TryAcquire(bob, "next"), Error::kLockBusy);
    slow.Release();
    Take(std::move(released));
    EXPECT_EQ(cluster.Read(kPath), std::nullopt);
  }
}

TEST_P(ResourceLockTest, ANewerHandleWaitsForAGuardedWriteOfTheOneThatItDisplaces) {
  const ResourceLock older = Acquire(alice);
  Interception slow = cluster.Intercept(Match().Puts().At("/data"), Fault::kHoldRequest);
  older.Put("/data", "late").Detach();
  AwaitCatch(slow);
  auto newer = LockManager(alice.store()).Acquire(kPath, "addr", {.takeover = true});
  Settle();
  EXPECT_FALSE(newer.ready());
  slow.Release();
  EXPECT_EQ(Take(std::move(newer)).state(), kHeld);
}

TEST_P(ResourceLockTest, HealingDoesNotLetInAGuardedWriteOfTheEarlierToken) {
  const ResourceLock lock = Acquire(alice);
  Interception slow = cluster.Intercept(Match().Puts().At("/data"), Fault::kHoldRequest);
  Future<Written> written = lock.Put("/data", "late");
  AwaitCatch(slow);
  ASSERT_TRUE(server.Delete(kPath).ok());
  Settle();
  slow.Release();
  EXPECT_EQ(Fate(std::move(written)), Error::kFenced);
  Settle();
  EXPECT_EQ(lock.state(), kHeld);
}

TEST_P(ResourceLockTest, ALateCreateAfterAnOutsideDeleteIsANewGrant) {
  Interception late = cluster.Intercept(Match().Puts().At(kPath), Fault::kLandLate);
  const ResourceLock lock = Acquire(alice);
  Settle();

  const Token rival = LandAfterARivalCameAndWent(late);

  EXPECT_THAT(lock.ValidToken(), Optional(Gt(rival)));
}

TEST_P(ResourceLockTest, AnUpdateInDoubtDoesNotHideALateCreate) {
  Interception late = cluster.Intercept(Match().Puts().At(kPath), Fault::kLandLate);
  const ResourceLock lock = Acquire(alice);
  Settle();
  cluster.DropNextReply(alice);
  Take(lock.UpdateValue("new"));
  Settle();

  const Token rival = LandAfterARivalCameAndWent(late);

  // Where versions restart, the record looks like one that the update took from a newcomer.
  if (server.traits().scope == Scope::kSession && lock.state() == LockState::kLost) return;
  EXPECT_THAT(lock.ValidToken(), Optional(Gt(rival)));
}

TEST_P(ResourceLockTest, AQueuedUpdateOrReleaseSparesATakeoverThatCameAfterItsRead) {
  server.traits().max_batches_in_flight = 1;
  for (const std::string call : {"update", "release"}) {
    for (const std::string clue : {"event", "outage", "delay"}) {
      SCOPED_TRACE(call + " " + clue);
      Client& node = cluster.AddClient(call + "-" + clue);
      const ResourceLock lock = Acquire(node);
      Interception jam = cluster.Intercept(Match().Puts().At("/jam"), Fault::kHoldRequest);
      node.store().Put("/jam", "").Detach();
      AwaitCatch(jam);
      (call == "update" ? lock.UpdateValue("new") : lock.Release()).Detach();
      cluster.Advance(10ms);

      if (clue != "event") cluster.DropNotifications(node);
      if (clue == "outage") cluster.Partition(node, Outage::kReported);
      const ResourceLock newcomer = Acquire(bob, "addr", {.takeover = true});
      const auto token = newcomer.ValidToken();
      cluster.Advance(clue == "delay" ? 3s : 10ms);
      cluster.Heal(node);
      jam.Release();
      Settle();

      EXPECT_EQ(newcomer.ValidToken(), token);
      EXPECT_EQ(lock.ValidToken(), std::nullopt);
    }
  }
}

TEST_P(ResourceLockTest, IsLostWhenItsUpdateTurnsOutToHaveReplacedANewcomer) {
  // The longer delay outlasts the write's timeout, so that only a read can tell what it did.
  for (const Duration delay : {Duration(10ms), Duration(2min)}) {
    const ResourceLock lock = Acquire(alice);
    Interception slow = Catch(Match().Puts(), Fault::kHoldRequest);
    Future<void> updated = lock.UpdateValue("new");
    AwaitCatch(slow);
    const ResourceLock newcomer = Acquire(bob, "addr", {.takeover = true});
    cluster.Advance(delay);
    slow.Release();
    cluster.Advance(15s);

    EXPECT_NE(Fate(std::move(updated)), Error::kNone);
    EXPECT_EQ(lock.state(), kLost);
    EXPECT_NE(cluster.OwnerOf(kPath), "alice");
  }
}

TEST_P(ResourceLockTest, StaysHeldAndQuietThroughAMigration) {
  const ResourceLock lock = Acquire(alice);
  const auto token = lock.ValidToken();
  const History history(lock);
  Server& target = cluster.AddServer("new", CanGuard() ? Scope::kIdentity : Scope::kSession);
  Future<MigrationReport> migration = Migrate(server, target);
  ASSERT_TRUE(cluster.RunUntil([&] { return migration.ready() || lock.ValidToken() != token; }));
  ASSERT_EQ(lock.ValidToken(), token);
  Take(std::move(migration));
  cluster.Advance(1min);
  EXPECT_EQ(lock.ValidToken(), token);
  EXPECT_THAT(history.states, ElementsAre(kHeld));
  EXPECT_EQ(cluster.WriteCount(alice, kPath), 2);  // the record and its copy
  EXPECT_EQ(target.OwnerOf(kPath), "alice");

  if (!CanGuard()) Take(lock.Put("/data", "guarded by the new store"));
  Take(lock.Release());
  EXPECT_THAT(Acquire(bob).ValidToken(), Optional(Gt(*token)));
}

TEST_P(ResourceLockTest, ReportsASuspensionWhenItIsCutOffInTheMiddleOfAMigration) {
  const ResourceLock lock = Acquire(alice);
  const History history(lock);
  Server& target = cluster.AddServer("new", GetParam());
  Future<MigrationReport> migration = Migrate(server, target);
  ASSERT_TRUE(cluster.RunUntil([&] { return target.Read(kPath).has_value(); }));
  cluster.Partition(alice);
  ASSERT_TRUE(cluster.RunUntil([&] { return !lock.ValidToken(); }));
  cluster.Advance(200ms);
  EXPECT_THAT(history.states, ElementsAre(kHeld, kSuspended));
  cluster.Heal(alice);
  cluster.Advance(1min);
  EXPECT_THAT(history.states, ElementsAre(kHeld, kSuspended, kHeld));
  EXPECT_TRUE(Take(alice.store().Get(kPath)).value().stat.in_this_session);
}

TEST_P(ResourceLockTest, AnAcquireWaitsForTheFirstSessionOrSaysThatNoneCame) {
  server.Stop();
  const LockManager locks(cluster.AddClient("early").store());
  EXPECT_EQ(Fate(locks.Acquire(kPath, "addr", {.timeout = 2s})), Error::kUnavailable);
  cluster.After(2s, [&] { server.Start(); });
  EXPECT_EQ(Take(locks.Acquire(kPath, "addr")).state(), kHeld);
}

TEST_P(ResourceLockTest, LogsOneLineForAStreakOfFailures) {
  const auto lines = std::make_shared<spdlog::sinks::ringbuffer_sink_st>(1000);
  lines->set_level(spdlog::level::warn);
  Options options;
  options.logger = std::make_shared<spdlog::logger>("", lines);
  Client& node = cluster.AddClient("node", options);
  const LockManager locks(node.store());
  const auto held = AcquireMany(locks, 50);
  Interception lost =
      cluster.Intercept(Match().Puts().Within("/shards"), Fault::kLoseRequest, {.times = kAlways});
  for (const auto& lock : held) ASSERT_TRUE(server.Delete(lock.path()).ok());
  cluster.Advance(2min);
  EXPECT_THAT(lines->last_raw(), SizeIs(1));
  EXPECT_LT(lost.count(), 50 * 40);
  lost.Release();
  cluster.Advance(11s);
  EXPECT_THAT(server.Children("/shards"), SizeIs(50));
}

TEST_P(ResourceLockTest, RecoversThousandsOfLocksAfterALongOutageWithAWriteEach) {
  const int count = GetParam() == Scope::kSession ? kManyLocks : std::min(kManyLocks, 10'000);
  const LockManager locks(alice.store());
  const Interception watches = cluster.Intercept(
      Match().Of(Operation::Kind::kWatch).Within("/shards"), Fault::kNone, {.times = kAlways});
  const auto held = AcquireMany(locks, count);
  EXPECT_LT(watches.count(), 10);

  cluster.Partition(alice, Outage::kReported);
  cluster.Advance(10min);
  StoreStats stats = Take(alice.store().Stats());
  EXPECT_EQ(stats.locks_suspended, count);
  EXPECT_LT(stats.pending_calls, 10U);
  cluster.Heal(alice);
  cluster.Advance(15s);

  stats = Take(alice.store().Stats());
  EXPECT_EQ(stats.locks_held, count);
  EXPECT_EQ(stats.sessions_lost, 1U);
  EXPECT_EQ(cluster.WriteCount(alice), 2 * count);
  Take(locks.Close());
  EXPECT_THAT(server.Children("/shards"), IsEmpty());
}

METASTORE_UNDER_BOTH_SCOPES(ResourceLockTest);

}  // namespace
}  // namespace metastore::testing
