#include "tests/locks/fixture.h"

namespace metastore::testing {
namespace {

using enum Role;

constexpr char kOffice[] = "/controller";

class ElectionTest : public SimulatedTest {
 protected:
  Candidate Stand(Client& client) {
    Candidate candidate = Take(Election(client.store(), kOffice).Stand(client.name()));
    cluster.RunUntilIdle();
    return candidate;
  }

  Subscription Record(const Candidate& candidate) {
    return candidate.OnChange([this](const Leadership& now) { roles.push_back(now.role); });
  }

  std::vector<Role> roles;
};

TEST_P(ElectionTest, TheSecondFollowsUntilTheFirstResigns) {
  const Candidate first = Stand(alice);
  const Candidate second = Stand(bob);
  const Token term = Take(first.Elected());
  EXPECT_EQ(first.leadership(), (Leadership{kLeading, "alice", term}));
  EXPECT_EQ(second.leadership(), (Leadership{kFollowing, "alice", 0}));
  EXPECT_EQ(Take(Election(carol.store(), kOffice).Leader()), "alice");

  Future<Token> elected = second.Elected();
  Take(first.Resign());
  EXPECT_GT(Take(std::move(elected)), term);
  EXPECT_EQ(first.leadership().role, kNoLeader);
  EXPECT_EQ(Fate(first.Elected()), Error::kClosed);
  Take(second.Resign());
  cluster.Advance(5min);
  EXPECT_EQ(cluster.Read(kOffice), std::nullopt);
}

TEST_P(ElectionTest, AReadOnlyObserverSeesEachLeaderUntilItStops) {
  Options options;
  options.read_only = true;
  const Election election(cluster.AddClient("observer", options).store(), kOffice);
  EXPECT_EQ(Fate(election.Stand("observer")), Error::kReadOnly);
  std::vector<std::string> leaders;
  Subscription view =
      Take(election.Observe([&](const Leadership& now) { leaders.push_back(now.leader); }));
  Stand(alice);
  cluster.RunUntilIdle();
  std::optional<Candidate> second = Stand(bob);
  view.Cancel();
  second.reset();
  cluster.RunUntilIdle();
  EXPECT_THAT(leaders, ElementsAre("", "alice", "", "bob"));
}

TEST_P(ElectionTest, CandidatesOfOneStoreWithOneValueAreRivals) {
  std::optional<Candidate> first = Stand(alice);
  const Candidate second = Stand(alice);
  EXPECT_EQ(second.leadership().role, kFollowing);
  cluster.ExpireSession(alice);
  Settle();
  EXPECT_EQ(first->leadership().role, kLeading);
  EXPECT_EQ(second.leadership().role, kFollowing);
  first.reset();
  cluster.RunUntilIdle();
  EXPECT_EQ(second.leadership().role, kLeading);
}

TEST_P(ElectionTest, ALeaderThatReturnsBeforeTheSweepDoesNotFollowItself) {
  const Candidate leader = Stand(alice);
  const Candidate follower = Stand(bob);
  const Token term = *leader.ValidToken();
  const Subscription record = Record(leader);
  cluster.ExpireSession(alice, {.linger = true});
  cluster.After(3s, [&] { cluster.Sweep(); });
  EXPECT_FALSE(cluster.RunUntil([&] { return follower.ValidToken().has_value(); }, 1min));
  EXPECT_THAT(roles, ElementsAre(kLeading, kNoLeader, kLeading));
  EXPECT_THAT(leader.ValidToken(), Optional(Gt(term)));
}

TEST_P(ElectionTest, ACutOffLeaderStopsFirstCannotWriteAndStandsAgain) {
  const Candidate first = Stand(alice);
  const Candidate second = Stand(bob);
  const Subscription record = Record(first);
  cluster.Partition(alice, Outage::kReported);
  cluster.RunUntilIdle();
  Future<Written> stale = first.Put("/plan", "stale", {.timeout = 10min});
  ASSERT_TRUE(cluster.RunUntil([&] { return second.ValidToken().has_value(); }));
  EXPECT_THAT(roles, ElementsAre(kLeading, kNoLeader));
  cluster.Heal(alice);
  cluster.Advance(15s);

  EXPECT_EQ(Fate(std::move(stale)), Error::kFenced);
  EXPECT_EQ(Fate(first.Put("/plan", "stale")), Error::kFenced);
  EXPECT_EQ(cluster.Read("/plan"), std::nullopt);
  EXPECT_EQ(first.leadership(), (Leadership{kFollowing, "bob", 0}));
  Take(second.Resign());
  Take(first.Elected());
  Take(first.Put("/plan", "fresh"));
}

TEST_P(ElectionTest, ADeposedLeaderThatHasNotHeardNeitherWritesNorUnseats) {
  const Candidate first = Stand(alice);
  const Candidate second = Stand(bob);
  cluster.HoldNotifications(alice);
  ASSERT_TRUE(server.Delete(kOffice).ok());
  Take(second.Elected());
  EXPECT_EQ(Fate(first.Put("/plan", "stale")), Error::kFenced);
  Take(first.Resign());
  EXPECT_EQ(cluster.Read("/plan"), std::nullopt);
  EXPECT_EQ(cluster.OwnerOf(kOffice), "bob");
}

TEST_P(ElectionTest, KeepsStandingWhenItsAttemptsFail) {
  const Candidate first = Stand(alice);
  const Candidate second = Stand(bob);
  const Subscription record = Record(second);
  Interception slow = cluster.Intercept(Match().From(bob).Puts().At(kOffice), Fault::kHoldReply);
  Take(first.Resign());
  cluster.Advance(2min);
  slow.Release();
  Take(second.Elected());
  Settle();
  EXPECT_THAT(roles, ElementsAre(kFollowing, kNoLeader, kLeading));
}

TEST_P(ElectionTest, RefusesAPersistentPathAndAnUnreachableStore) {
  ASSERT_TRUE(server.Put(kOffice, "data").ok());
  EXPECT_EQ(Fate(Election(alice.store(), kOffice).Stand("alice")), Error::kLockBusy);
  ASSERT_TRUE(server.Delete(kOffice).ok());
  cluster.Partition(bob, Outage::kReported);
  cluster.RunUntilIdle();
  EXPECT_EQ(Fate(Election(bob.store(), kOffice).Stand("bob")), Error::kUnavailable);
  cluster.Heal(bob);
  cluster.Advance(1min);
  EXPECT_EQ(cluster.Read(kOffice), std::nullopt);
}

TEST_P(ElectionTest, AMigrationChangesNothing) {
  const Candidate leader = Stand(alice);
  const Candidate follower = Stand(bob);
  const Token term = *leader.ValidToken();
  const Subscription of_leader = Record(leader);
  cluster.RunUntilIdle();
  const Subscription of_follower = Record(follower);
  Take(Migrate(server, cluster.AddServer("new", Scope::kIdentity)));
  cluster.Advance(1min);
  EXPECT_THAT(roles, ElementsAre(kLeading, kFollowing));
  EXPECT_EQ(leader.ValidToken(), term);
  Take(leader.Resign());
  EXPECT_GT(Take(follower.Elected()), term);
}

METASTORE_UNDER_BOTH_SCOPES(ElectionTest);

}  // namespace
}  // namespace metastore::testing
