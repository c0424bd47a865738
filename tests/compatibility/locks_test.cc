// Locks and elections, as release 0.1.0 had them.
#include <metastore/testing/cluster.h>

#include "support.h"

namespace metastore::release_0_1 {
namespace {

static_assert(CountUp(LockState::kHeld, LockState::kSuspended, LockState::kLost,
                      LockState::kReleased));
static_assert(CountUp(ContenderKind::kExclusive, ContenderKind::kShared, ContenderKind::kPermit));
static_assert(CountUp(Role::kNoLeader, Role::kLeading, Role::kFollowing));

TEST(Release01, ResourceLocks) {
  testing::Cluster cluster;
  const LockManager locks(cluster.AddClient("a").store());
  const LockManager rival(cluster.AddClient("b").store());
  ResourceLock lock;
  lock = Must(locks.Acquire("/locks/x", "a", {.takeover = false, .timeout = 20s}));
  std::vector<LockEvent> events;
  const Subscription changes = lock.OnChange([&](const LockEvent& now) { events.push_back(now); });
  EXPECT_EQ(lock.path(), "/locks/x");
  EXPECT_EQ(Name(lock.state()), "held");
  const Token token = lock.ValidToken().value();
  Must(lock.UpdateValue("new"));
  EXPECT_EQ(Must(rival.Read("/locks/x", {.fresh = true})), "new");
  EXPECT_EQ(Must(rival.List("/locks", {.fresh = true})), Names{"x"});
  const TakeoverRule never = [](std::string_view) { return false; };
  EXPECT_EQ(Outcome(rival.Acquire("/locks/x", "b", {}, never)), Error::kLockBusy);
  Must(lock.Put("/data", "", {.if_absent = true}));
  Must(lock.Delete("/data", {}));

  Future<void> ended = lock.Ended();
  Must(lock.Release());
  cluster.RunUntilIdle();
  EXPECT_TRUE(ended.ready());
  ASSERT_FALSE(events.empty());
  const LockEvent released{.state = LockState::kReleased, .token = 0, .detail = ""};
  EXPECT_EQ(events.back().state, released.state);
  EXPECT_GT(Must(rival.Acquire("/locks/x", "b")).ValidToken(), token);
  Must(rival.Close());
}

TEST(Release01, QueuedLocks) {
  testing::Cluster cluster;
  const Store& store = cluster.AddClient("a").store();
  const Mutex mutex(store, "/mutex");
  LockHandle held;
  held = Must(mutex.Lock());
  EXPECT_EQ(Outcome(mutex.Lock({.wait = 0s, .timeout = 20s})), Error::kLockBusy);
  const Contender holder = Must(ListContenders(store, "/mutex")).at(0);
  EXPECT_TRUE(holder.holds && !holder.name.empty() && !holder.owner.empty());
  EXPECT_EQ(Name(holder.kind), "exclusive");
  std::stop_source stop;
  Future<LockHandle> waiting = mutex.Lock({}, stop.get_token());
  stop.request_stop();
  EXPECT_EQ(Outcome(std::move(waiting)), Error::kCancelled);

  const ReadWriteLock table(store, "/table");
  const LockHandle readers[] = {Must(table.LockShared()), Must(table.LockShared({}, {}))};
  EXPECT_EQ(Outcome(table.Lock({.wait = 0s}, {})), Error::kLockBusy);
  const Semaphore semaphore(store, "/permits", 1);
  const LockHandle permit = Must(semaphore.Acquire());
  EXPECT_EQ(Outcome(semaphore.Acquire({.wait = 0s}, {})), Error::kLockBusy);
}

TEST(Release01, Elections) {
  testing::Cluster cluster;
  const Election election(cluster.AddClient("a").store(), "/leader");
  Leadership observed, told;
  const Subscription observer = Must(election.Observe([&](const auto& now) { observed = now; }));
  Candidate candidate;
  candidate = Must(election.Stand("a"));
  const Subscription changes = candidate.OnChange([&](const Leadership& now) { told = now; });
  const Token token = Must(candidate.Elected());
  cluster.RunUntilIdle();
  EXPECT_TRUE((told == Leadership{.role = Role::kLeading, .leader = "a", .token = token}));
  EXPECT_EQ(Name(candidate.leadership().role), "leading");
  EXPECT_EQ(candidate.ValidToken(), token);
  EXPECT_EQ(observed.leader, "a");
  Must(candidate.Put("/data", "", {}));
  Must(candidate.Delete("/data", {}));
  Must(candidate.Resign());
  EXPECT_EQ(Must(election.Leader({.fresh = true})), std::nullopt);
}

}  // namespace
}  // namespace metastore::release_0_1
