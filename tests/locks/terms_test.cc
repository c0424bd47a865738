// Servers that change their terms under a running client, or withhold something from it.
#include "tests/locks/fixture.h"

namespace metastore::testing {
namespace {

class TermsTest : public SimulatedTest {
 protected:
  void Reconnect(Client& client) {
    cluster.Partition(client, Outage::kReported);
    cluster.Advance(10ms);
    cluster.Heal(client);
  }
};
METASTORE_UNDER_BOTH_SCOPES(TermsTest);

TEST_P(TermsTest, AHolderStopsBeforeAShorterTimeoutSweepsItsRecord) {
  const ResourceLock lock = Take(LockManager(alice.store()).Acquire("/l", "alice"));
  server.LimitSessionTimeout(2s);
  // Only the new grant gets through, so no heartbeat corrects the deadline.
  cluster.Intercept(Match().From(alice).Of(Operation::Kind::kHeartbeat), Fault::kHoldRequest,
                    {.times = kAlways});
  Reconnect(alice);
  ASSERT_TRUE(cluster.RunUntil([&] { return !lock.ValidToken() || !server.Read("/l"); }));
  EXPECT_EQ(lock.ValidToken(), std::nullopt);
  EXPECT_EQ(server.OwnerOf("/l"), "alice");
}

TEST_P(TermsTest, HeartbeatsKeepUpWithAShorterTimeout) {
  const LockHandle lock = Take(Mutex(alice.store(), "/m").Lock());
  server.LimitSessionTimeout(1s);
  Reconnect(alice);
  cluster.Advance(1min);
  EXPECT_EQ(lock.state(), LockState::kHeld);
}

TEST_P(TermsTest, ALongerTimeoutAloneDoesNotMoveTheDeadline) {
  server.LimitSessionTimeout(2s);
  Client& dave = cluster.AddClient("dave");
  const LockHandle lock = Take(Mutex(dave.store(), "/m").Lock());
  server.LimitSessionTimeout(1min);
  cluster.Intercept(Match().From(dave).Of(Operation::Kind::kHeartbeat), Fault::kHoldRequest,
                    {.times = kAlways});
  Reconnect(dave);
  cluster.Advance(2s);
  EXPECT_EQ(lock.ValidToken(), std::nullopt);
}

TEST_P(TermsTest, AHolderNeverCountsOnMoreThanItsFirstTimeout) {
  server.LimitSessionTimeout(2s);
  Client& dave = cluster.AddClient("dave");
  const LockHandle lock = Take(Mutex(dave.store(), "/m").Lock());
  server.LimitSessionTimeout(1min);
  Reconnect(dave);
  cluster.Advance(10s);
  ASSERT_TRUE(lock.ValidToken());
  cluster.Partition(dave);
  cluster.Advance(2s);
  EXPECT_EQ(lock.ValidToken(), std::nullopt);
}

TEST_P(TermsTest, AWaiterWhoseWatchIsRefusedStillGetsItsTurn) {
  const LockHandle first = Take(Mutex(alice.store(), "/m").Lock());
  cluster.Intercept(Match().From(bob).Of(Operation::Kind::kWatch), Fault::kFail,
                    {.times = kAlways, .error = Error::kPermissionDenied});
  Future<LockHandle> second = Mutex(bob.store(), "/m").Lock();
  Settle();
  Take(first.Release());
  Settle();
  EXPECT_TRUE(second.ready());
}

TEST_P(TermsTest, AHolderWhoseWatchWasRefusedOnceIsWatchedAfterwards) {
  cluster.Intercept(Match().From(alice).Of(Operation::Kind::kWatch), Fault::kFail,
                    {.error = Error::kPermissionDenied});
  const ResourceLock lock = Take(LockManager(alice.store()).Acquire("/l", "alice"));
  Settle();
  ASSERT_TRUE(server.Put("/l", "outsider", {.ephemeral = true}).ok());
  cluster.RunUntilIdle();
  EXPECT_EQ(lock.state(), LockState::kLost);
}

TEST_P(TermsTest, AWaiterBehindAnEntryThatItMayNotReadStillGetsItsTurn) {
  const LockHandle first = Take(Mutex(alice.store(), "/m").Lock());
  cluster.RunUntilIdle();
  server.traits().hides_changes = true;
  Client& dave = cluster.AddClient("dave");
  cluster.Intercept(Match().From(dave).Gets().At("/m/" + server.Children("/m").front()),
                    Fault::kFail, {.times = kAlways, .error = Error::kPermissionDenied});
  Future<LockHandle> second = Mutex(dave.store(), "/m").Lock();
  Settle();
  EXPECT_THAT(Take(ListContenders(dave.store(), "/m")), SizeIs(2));
  cluster.DropNotifications(dave);
  Take(first.Release());
  Settle();
  EXPECT_TRUE(second.ready());
}

TEST_P(TermsTest, AWaiterBehindAnEntryThatItMayReadDoesNotPoll) {
  const LockHandle first = Take(Mutex(alice.store(), "/m").Lock());
  server.traits().hides_changes = true;
  Client& dave = cluster.AddClient("dave");
  Future<LockHandle> second = Mutex(dave.store(), "/m").Lock();
  Settle();
  const Interception requests =
      cluster.Intercept(Match().From(dave).Within("/m"), Fault::kNone, {.times = kAlways});
  Settle();
  EXPECT_EQ(requests.count(), 0);
}

TEST_P(TermsTest, AClientThatMayNotRegisterIsToldAtOnceWhatItNeeds) {
  Client& dave = cluster.AddClient("dave");
  cluster.Intercept(Match().From(dave).Puts().Within("/.metastore"), Fault::kFail,
                    {.times = kAlways, .error = Error::kPermissionDenied});
  const Time began = cluster.Now();
  const absl::Status ready = dave.store().Ready().Get();
  EXPECT_EQ(ErrorOf(ready), Error::kPermissionDenied);
  EXPECT_THAT(MessageOf(ready), ::testing::HasSubstr("/.metastore"));
  EXPECT_LT(cluster.Now() - began, 1s);
}

TEST_P(TermsTest, AStepThatKeepsFailingOnALiveSessionBacksOff) {
  ASSERT_TRUE(server.Put("/pulsar/migration-coordinator", "").ok());
  Client& dave = cluster.AddClient("dave");
  const Interception tries =
      cluster.Intercept(Match().From(dave).Puts().Within("/pulsar"), Fault::kFail,
                        {.times = kAlways, .error = Error::kPermissionDenied});
  cluster.Advance(10s);
  EXPECT_GT(tries.count(), 2);
  EXPECT_LT(tries.count(), 30);
}

TEST_P(TermsTest, ALockHearsOfAChangeWhileItsStoreAnswersAProposal) {
  const ResourceLock lock = Take(LockManager(alice.store()).Acquire("/l", "alice"));
  cluster.RunUntilIdle();
  Interception answer =
      cluster.Intercept(Match().From(alice).Puts().Within("/.metastore"), Fault::kHoldReply);
  const std::string proposal = R"({"format":1,"state":"proposed","attempt":"a","source":"?"})";
  ASSERT_TRUE(server.Put("/.metastore/marker", proposal).ok());
  ASSERT_TRUE(cluster.RunUntil([&] { return answer.count() == 1; }));
  ASSERT_TRUE(server.Put("/l", "outsider", {.ephemeral = true}).ok());
  cluster.RunUntilIdle();
  EXPECT_EQ(lock.state(), LockState::kLost);
  answer.Release();
}

}  // namespace
}  // namespace metastore::testing
