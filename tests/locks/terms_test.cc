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

}  // namespace
}  // namespace metastore::testing
