#include "admin/evict.h"

#include "locks/evictions.h"
#include "tests/locks/fixture.h"

namespace metastore::testing {
namespace {

using enum LockState;
using internal::HoldingKind;
using internal::Holdings;
using internal::kEvictionGrace;

constexpr char kLock[] = "/locks/a";
constexpr AcquireOptions kPatiently = {.wait = 1h};

class EvictTest : public SimulatedTest {
 protected:
  Future<Holdings> Evict(std::string path = kLock, Duration wait = 5min) {
    return internal::Evict(carol.store(), std::move(path), wait);
  }

  // Runs `meanwhile` after the operator has read the holder's record, and before its request lands.
  Future<Holdings> EvictAfter(const std::function<void()>& meanwhile) {
    cluster.Advance(1s);
    const auto is_request = [](const Operation& put) {
      return put.path.find("/evict-") != put.path.npos;
    };
    Interception held =
        cluster.Intercept(Match().From(carol).Puts().Where(is_request), Fault::kHoldRequest);
    Future<Holdings> evicting = Evict();
    EXPECT_TRUE(cluster.RunUntil([&] { return held.count() == 1; }));
    meanwhile();
    held.Release();
    return evicting;
  }

  // Runs until `next` is granted, and gives that handle. `old` must be invalid at that very step.
  template <typename Handle>
  Handle AwaitSuccessor(const LockHandle& old, Future<Handle> next) {
    EXPECT_TRUE(cluster.RunUntil([&] { return next.ready(); }));
    EXPECT_EQ(old.ValidToken(), std::nullopt);
    return Take(std::move(next));
  }

  std::vector<std::string> Requests(const Server& at) const {
    std::vector<std::string> names = at.Children("/.metastore");
    std::erase_if(names, [](const std::string& name) { return !name.starts_with("evict-"); });
    return names;
  }

  LockManager alices{alice.store()};
  LockManager bobs{bob.store()};
};

TEST_P(EvictTest, TheHolderIsLostBeforeItsRecordGoesAndDoesNotHeal) {
  const ResourceLock lock = Take(alices.Acquire(kLock, "alice"));
  const Token token = *lock.ValidToken();
  History history(lock);
  Future<Holdings> evicting = Evict();
  ASSERT_TRUE(cluster.RunUntil([&] { return lock.state() == kLost; }));
  EXPECT_EQ(Fate(lock.Ended()), Error::kLockLost);
  EXPECT_EQ(Fate(lock.Put("/data", "late")), Error::kFenced);
  EXPECT_EQ(Fate(lock.UpdateValue("other")), Error::kLockLost);
  cluster.Advance(kEvictionGrace / 2);
  EXPECT_EQ(cluster.OwnerOf(kLock), "alice");

  const Holdings evicted = Take(std::move(evicting));
  ASSERT_THAT(evicted.records, SizeIs(1));
  EXPECT_EQ(evicted.records[0].record.value, "alice");
  EXPECT_EQ(evicted.records[0].token, token);
  cluster.ExpireSession(alice);
  cluster.Advance(5min);
  EXPECT_EQ(cluster.Read(kLock), std::nullopt);
  EXPECT_THAT(history.states, ElementsAre(kHeld, kLost));
  EXPECT_THAT(Requests(server), IsEmpty());
}

TEST_P(EvictTest, AReleaseCutsTheGraceShortAndTheClientsNextHandleIsSpared) {
  const ResourceLock first = Take(alices.Acquire(kLock, "alice"));
  Future<Holdings> evicting = Evict();
  EXPECT_EQ(Fate(first.Ended()), Error::kLockLost);
  const Time lost = cluster.Now();
  Take(first.Release());
  const ResourceLock second = Take(alices.Acquire(kLock, "alice"));
  Take(std::move(evicting));
  EXPECT_LT(cluster.Now() - lost, kEvictionGrace);
  cluster.Advance(5min);
  EXPECT_EQ(first.state(), kLost);
  EXPECT_EQ(second.state(), kHeld);
}

TEST_P(EvictTest, AHolderThatIsCutOffKeepsItsRecordUntilItExpiresAndThenDoesNotHeal) {
  const ResourceLock lock = Take(alices.Acquire(kLock, "alice"));
  Settle();
  cluster.Partition(alice);
  EXPECT_EQ(Fate(Evict(kLock, 5s)), Error::kOutcomeUnknown);
  EXPECT_TRUE(lock.ValidToken());
  EXPECT_EQ(cluster.OwnerOf(kLock), "alice");

  Take(Evict());
  EXPECT_EQ(lock.ValidToken(), std::nullopt);
  const int writes = cluster.WriteCount(alice);
  cluster.Heal(alice);
  cluster.Advance(5min);
  EXPECT_EQ(lock.state(), kLost);
  EXPECT_EQ(cluster.WriteCount(alice), writes);
  EXPECT_THAT(Requests(server), IsEmpty());
}

TEST_P(EvictTest, AHolderThatMissesTheEventKeepsTheLockUntilItsPeriodicCheck) {
  const ResourceLock lock = Take(alices.Acquire(kLock, "alice"));
  Settle();
  cluster.DropNotifications(alice);
  Future<Holdings> evicting = Evict();
  const ResourceLock next = AwaitSuccessor(lock, bobs.Acquire(kLock, "bob", kPatiently));
  Take(std::move(evicting));
  EXPECT_EQ(lock.state(), kLost);
  EXPECT_EQ(next.state(), kHeld);
}

TEST_P(EvictTest, ALateRequestDoesNotHitTheNextHolder) {
  ResourceLock lock = Take(alices.Acquire(kLock, "alice"));
  Future<Holdings> evicting = EvictAfter([&] {
    Take(lock.Release());
    lock = Take(alices.Acquire(kLock, "alice"));
  });
  Take(std::move(evicting));
  cluster.Advance(5min);
  EXPECT_EQ(lock.state(), kHeld);
}

TEST_P(EvictTest, ANewValueIsNotTakenForTheNextHolder) {
  const ResourceLock lock = Take(alices.Acquire(kLock, "alice"));
  Future<Holdings> evicting = EvictAfter([&] { Take(lock.UpdateValue("other")); });
  Take(std::move(evicting));
  EXPECT_EQ(lock.state(), kLost);
  EXPECT_EQ(cluster.Read(kLock), std::nullopt);
}

TEST_P(EvictTest, AValueThatWasChangedAndChangedBackIsNotTakenForTheNextHolder) {
  const ResourceLock lock = Take(alices.Acquire(kLock, "alice"));
  Future<Holdings> evicting = EvictAfter([&] {
    Take(lock.UpdateValue("other"));
    Take(lock.UpdateValue("alice"));
  });
  Take(std::move(evicting));
  EXPECT_EQ(cluster.Read(kLock), std::nullopt);
}

TEST_P(EvictTest, AHolderThatHasHealedAndIsCutOffInItsGraceIsAwaited) {
  const ResourceLock lock = Take(alices.Acquire(kLock, "alice"));
  Future<Holdings> evicting = EvictAfter([&] {
    cluster.ExpireSession(alice);
    cluster.Advance(15s);
    ASSERT_EQ(lock.state(), kHeld);
  });
  ASSERT_TRUE(cluster.RunUntil([&] { return lock.state() == kLost; }));
  cluster.Advance(kEvictionGrace / 2);
  cluster.Partition(alice);
  Take(std::move(evicting));
  EXPECT_EQ(cluster.Read(kLock), std::nullopt);
}

TEST_P(EvictTest, AHolderThatReleasesAndClosesLeavesNoRequest) {
  const ResourceLock lock = Take(alices.Acquire(kLock, "alice"));
  Future<Holdings> evicting = Evict();
  EXPECT_EQ(Fate(lock.Ended()), Error::kLockLost);
  Take(lock.Release());
  Take(alice.store().Close());
  Take(std::move(evicting));
  EXPECT_THAT(Requests(server), IsEmpty());
}

TEST_P(EvictTest, OnlyRequestsThatHaveGoneUnheardForLongAreSwept) {
  const std::string recent = internal::SerializeEvictions({});
  ASSERT_TRUE(server.Put("/.metastore/evict-old", R"({"format":1,"at":1,"requests":[]})").ok());
  ASSERT_TRUE(server.Put("/.metastore/evict-later", R"({"format":2,"at":1})").ok());
  ASSERT_TRUE(server.Put("/.metastore/evict-recent", recent).ok());
  const ResourceLock lock = Take(alices.Acquire(kLock, "alice"));
  Take(Evict());
  Settle();
  EXPECT_THAT(Requests(server), ElementsAre("evict-later", "evict-recent"));
}

TEST_P(EvictTest, ANextHandleWithAnotherValueIsNotAwaited) {
  const ResourceLock first = Take(alices.Acquire(kLock, "alice"));
  Future<Holdings> evicting = Evict();
  EXPECT_EQ(Fate(first.Ended()), Error::kLockLost);
  Take(first.Release());
  const ResourceLock second = Take(alices.Acquire(kLock, "other"));
  Take(std::move(evicting));
  EXPECT_EQ(second.state(), kHeld);
}

TEST_P(EvictTest, ALockWhoseParentCouldNotBeListedAtFirstIsEvictedLater) {
  Settle();
  const Interception refused =
      cluster.Intercept(Match().From(alice).Puts().Within("/.metastore/members"), Fault::kFail,
                        {.error = Error::kPermissionDenied});
  const ResourceLock lock = Take(alices.Acquire(kLock, "alice"));
  cluster.Advance(1min);
  ASSERT_EQ(refused.count(), 1);
  Take(Evict());
  EXPECT_EQ(lock.state(), kLost);
}

TEST_P(EvictTest, AnObserverListsNoParent) {
  Settle();
  const Interception writes =
      cluster.Intercept(Match().From(alice).Puts().Within("/.metastore/members"), Fault::kNone);
  const Subscription observer =
      Take(Election(alice.store(), kLock).Observe([](const Leadership& /*view*/) {}));
  cluster.Advance(1min);
  EXPECT_EQ(writes.count(), 0);
}

TEST_P(EvictTest, AnEvictedLeaderFollowsItsSuccessorAtOnce) {
  const Candidate first = Take(Election(alice.store(), kLock).Stand("alice"));
  const Candidate second = Take(Election(bob.store(), kLock).Stand("bob"));
  Future<Holdings> evicting = Evict();
  ASSERT_TRUE(cluster.RunUntil([&] { return !first.ValidToken(); }));
  cluster.Advance(kEvictionGrace / 2);
  EXPECT_EQ(first.leadership().role, Role::kNoLeader);
  Take(second.Elected());
  cluster.Advance(kEvictionGrace / 4);
  EXPECT_EQ(first.leadership(), (Leadership{Role::kFollowing, "bob", 0}));
  Take(std::move(evicting));
}

TEST_P(EvictTest, AllReadersGoAndTheWaiterStays) {
  const LockHandle one = Take(ReadWriteLock(alice.store(), kLock).LockShared());
  const LockHandle two = Take(ReadWriteLock(alice.store(), kLock).LockShared());
  Future<LockHandle> writing = Mutex(bob.store(), kLock).Lock();
  Settle();
  Future<Holdings> evicting = Evict();
  const LockHandle writer = AwaitSuccessor(one, std::move(writing));
  EXPECT_EQ(two.state(), kLost);
  EXPECT_THAT(Take(std::move(evicting)).records, SizeIs(2));
  cluster.Advance(5min);
  EXPECT_EQ(writer.state(), kHeld);
}

TEST_P(EvictTest, OnePermitIsNamedByItsEntry) {
  const LockHandle one = Take(Semaphore(alice.store(), kLock, 2).Acquire());
  const LockHandle two = Take(Semaphore(bob.store(), kLock, 2).Acquire());
  const std::vector<Contender> queue = Take(ListContenders(carol.store(), kLock));
  Take(Evict(std::string(kLock) + "/" + queue.at(1).name));
  EXPECT_EQ(one.state(), kHeld);
  EXPECT_EQ(two.state(), kLost);
}

TEST_P(EvictTest, AnEvictedLeaderLetsAnotherWinAndStandsAgain) {
  const Candidate first = Take(Election(alice.store(), kLock).Stand("alice"));
  const Candidate second = Take(Election(bob.store(), kLock).Stand("bob"));
  Take(Evict());
  Take(second.Elected());
  EXPECT_EQ(first.ValidToken(), std::nullopt);
  Take(second.Resign());
  Take(first.Elected());
  cluster.Advance(5min);
  EXPECT_EQ(first.leadership().role, Role::kLeading);
}

TEST_P(EvictTest, WhatIsNoLockOfOursIsRefusedAndLeftAlone) {
  const ResourceLock lock = Take(alices.Acquire(kLock, "alice"));
  Take(alice.store().Put("/up/alice", "", {.ephemeral = true}));
  ASSERT_TRUE(server.Put("/brokers/1", "", {.ephemeral = true}).ok());
  EXPECT_EQ(Fate(Evict("/up/alice")), Error::kNotFound);
  EXPECT_EQ(Fate(Evict("/brokers/1")), Error::kUnsupported);
  EXPECT_EQ(Fate(Evict("/locks")), Error::kNotFound);
  EXPECT_EQ(Fate(Evict("/absent")), Error::kNotFound);
  EXPECT_THAT(Requests(server), IsEmpty());

  std::vector<HoldingKind> kinds;
  for (const auto& each : Take(internal::ReadHoldings(carol.store(), "/")).records) {
    kinds.push_back(each.kind);
  }
  EXPECT_THAT(
      kinds, ElementsAre(HoldingKind::kEphemeral, HoldingKind::kResource, HoldingKind::kEphemeral));
}

TEST_P(EvictTest, ARequestThatAMoveLeavesBehindIsMadeAgain) {
  const ResourceLock lock = Take(alices.Acquire(kLock, "alice"));
  Settle();
  const auto is_request = [](const Operation& get) {
    return get.path.find("/evict-") != get.path.npos;
  };
  cluster.Intercept(Match().From(alice).To(server).Gets().Where(is_request), Fault::kFail,
                    {.times = kAlways, .error = Error::kPermissionDenied});
  Future<Holdings> evicting = Evict();
  ASSERT_TRUE(cluster.RunUntil([&] { return !Requests(server).empty(); }));
  Server& target = cluster.AddServer("target", CanGuard() ? Scope::kIdentity : Scope::kSession);
  Take(Migrate(server, target));
  Take(std::move(evicting));
  cluster.Advance(5min);
  EXPECT_EQ(lock.state(), kLost);
  EXPECT_EQ(target.Read(kLock), std::nullopt);
}

// Each seed takes one fault on the holder and one on the operator, at random moments.
TEST_P(EvictTest, NoTwoHoldAtOnceWhateverBefallsTheHolderAndTheOperator) {
  for (std::uint64_t seed = 1; seed <= 30; ++seed) {
    SCOPED_TRACE(seed);
    Cluster world({.seed = seed, .scope = GetParam(), .max_latency = 20ms});
    Client& holder = world.AddClient("holder");
    Client& rival = world.AddClient("rival");
    Client& admin = world.AddClient("admin");
    const LockManager holders(holder.store());
    const LockManager rivals(rival.store());
    const bool queued = seed % 2 == 0;
    const auto widen = [](ResourceLock lock) -> LockHandle { return lock; };
    const LockHandle old = Take(queued ? Mutex(holder.store(), kLock).Lock()
                                       : holders.Acquire(kLock, "holder").Then(widen));
    Future<LockHandle> waiting = queued ? Mutex(rival.store(), kLock).Lock()
                                        : rivals.Acquire(kLock, "rival", kPatiently).Then(widen);
    world.Advance(1s);
    std::string record = kLock;
    if (queued) record += "/" + Take(ListContenders(rival.store(), kLock)).at(0).name;

    Future<Holdings> evicting = internal::Evict(admin.store(), kLock, 5min);
    world.After(1ms * (world.Random() % 500), [&] {
      switch (seed / 2 % 5) {
        case 0:
          return world.Partition(holder);
        case 1:
          return world.Partition(holder, Outage::kReported);
        case 2:
          return world.Pause(holder);
        case 3:
          return world.DropNotifications(holder);
        default:
          return world.LagReads(holder);
      }
    });
    const bool killed = seed % 3 == 0;
    if (killed) world.After(1ms * (world.Random() % 500), [&] { world.Kill(admin); });
    // The rival has no grant until the holder's record is gone, so this is the stronger claim.
    const bool overlapped =
        world.RunUntil([&] { return old.ValidToken() && world.OwnerOf(record) != "holder"; }, 45s);
    EXPECT_FALSE(overlapped);
    world.Heal(holder);
    world.Resume(holder);
    world.RestoreNotifications(holder);
    if (killed) continue;
    Take(std::move(evicting));
    EXPECT_TRUE(Take(std::move(waiting)).ValidToken());
    world.Advance(10s);
    EXPECT_EQ(old.state(), kLost);
  }
}

METASTORE_UNDER_BOTH_SCOPES(EvictTest);

}  // namespace
}  // namespace metastore::testing
