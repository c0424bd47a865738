// etcd:// on a cluster of three members.

#include <string>

#include "conformance/fixture.h"
#include "tests/harness/failover.h"

namespace metastore::testing {
namespace {

using ::testing::ElementsAre;

class EtcdClusterTest : public ::testing::Test {
 protected:
  Store OpenOn(int node) { return Must(Connect("etcd://" + cluster->Address(node), options)); }

  static Options Patient() {
    Options options;
    options.timeout = kPatience;
    options.session_timeout = kPatience;
    return options;
  }

  const Options options = Patient();
  const std::unique_ptr<LaunchedServer> cluster = Must(LaunchedServer::Start("etcd", 3));
};

TEST_F(EtcdClusterTest, KillingEachMemberInTurnLosesNothing) { CheckFailover(*cluster); }

TEST_F(EtcdClusterTest, FreezingEachMemberInTurnLosesNothing) {
  CheckFailover(*cluster, Fault::kFreeze);
}

TEST_F(EtcdClusterTest, ChangesMadeDuringAnOutageAreReplayedOnce) {
  const int follower = (cluster->Leader() + 1) % 3;
  const Store watcher = OpenOn(follower);
  const Store writer = OpenOn((follower + 1) % 3);
  const Recorder<Event> events;
  const Subscription watch = Must(watcher.Watch("/a", events));
  Must(writer.Put("/a", "1"));
  ASSERT_TRUE(events.Awaits({EventType::kCreated, "/a"}));

  Must(cluster->Kill(follower));
  // Enough for etcd to send them in fragments.
  for (int i = 0; i < 3; ++i) Must(writer.Put("/a", std::string(kMaxValueBytes, 'v')));
  Must(writer.Delete("/a"));
  Must(cluster->Restart(follower));

  ASSERT_TRUE(events.Awaits({EventType::kDeleted, "/a"}));
  const Event modified = {EventType::kModified, "/a"};
  EXPECT_THAT(events.items(), ElementsAre(Event{EventType::kCreated, "/a"}, modified, modified,
                                          modified, Event{EventType::kDeleted, "/a"}));
}

TEST_F(EtcdClusterTest, AMemberWithoutALeaderCountsAsNoConnection) {
  const Store store = OpenOn(0);
  const Recorder<SessionEventType> session;
  const Subscription listening = RecordSessionEvents(store, session);
  Must(store.Put("/mine", "", {.ephemeral = true}));

  Must(cluster->Kill(1));
  Must(cluster->Kill(2));
  ASSERT_TRUE(session.Awaits(SessionEventType::kConnectionLost));
  EXPECT_EQ(Outcome(store.Put("/refused", "", {.timeout = std::chrono::milliseconds(200)})),
            Error::kUnavailable);

  Must(cluster->Restart());
  EXPECT_THAT(Must(store.Children("/")), ElementsAre("mine"));
  EXPECT_FALSE(session.Saw(SessionEventType::kSessionLost));
}

}  // namespace
}  // namespace metastore::testing
