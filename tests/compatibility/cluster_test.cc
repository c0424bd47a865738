// The simulator, as release 0.1.0 had it.
#include <metastore/testing/cluster.h>

#include "support.h"

namespace metastore::release_0_1 {
namespace {

using testing::Fault;
using testing::Match;
using testing::Outage;
using Kind = testing::Operation::Kind;

static_assert(CountUp(Kind::kConnect, Kind::kHeartbeat, Kind::kGet, Kind::kChildren, Kind::kScan,
                      Kind::kWatch, Kind::kFlushWatches, Kind::kPut, Kind::kDelete, Kind::kDraw,
                      Kind::kNextSequence, Kind::kAdvanceSequence, Kind::kRaiseVersions,
                      Kind::kClose));
static_assert(CountUp(Fault::kNone, Fault::kFail, Fault::kLoseRequest, Fault::kLoseReply,
                      Fault::kHoldRequest, Fault::kHoldReply, Fault::kLandLate));

class Release01Cluster : public ::testing::Test {
 protected:
  // For the hooks, which the cluster may call until it is destroyed.
  std::vector<testing::AppliedWrite> writes_;
  int lines_ = 0;

  testing::Cluster cluster_{
      {.seed = 2, .scope = Scope::kSession, .min_latency = 1ms, .max_latency = 2ms}};
  testing::Server& server_ = cluster_.server();
  testing::Client& client_ = cluster_.AddClient("a", server_.url(), Options());
  const Store& store_ = client_.store();
};

TEST_F(Release01Cluster, Observing) {
  cluster_.OnWrite([&](const testing::AppliedWrite& write) { writes_.push_back(write); });
  cluster_.Trace([&](std::string_view) { ++lines_; });
  Must(store_.Put("/a/b", "1", {.ephemeral = true}));
  const testing::AppliedWrite last = writes_.back();
  EXPECT_TRUE(last.server == server_.name() && last.client == client_.name() && lines_ > 0);
  EXPECT_TRUE(last.type == EventType::kCreated && last.path == "/a/b" && last.record);
  EXPECT_TRUE(cluster_.Read("/a/b") && cluster_.OwnerOf("/a/b") == server_.OwnerOf("/a/b"));
  EXPECT_EQ(cluster_.WriteCount(client_, "/a"), 1);
  Must(server_.Put("/a/c", "", {}));
  EXPECT_EQ(server_.Children("/a"), (Names{"b", "c"}));
  Must(server_.Delete("/a/c"));
  EXPECT_EQ(server_.Paths("/a"), (Names{"/a", "/a/b"}));
  EXPECT_TRUE(server_.traits().guarded_writes);
}

TEST_F(Release01Cluster, Running) {
  const Time start = cluster_.Now();
  bool due = false;
  cluster_.After(1s + Duration(cluster_.Random() % 1000), [&] { due = true; });
  EXPECT_TRUE(cluster_.Step());
  EXPECT_TRUE(cluster_.RunUntil([&] { return due; }, 2s));
  EXPECT_GE(client_.loop()->Now(), start + 1s);
}

TEST_F(Release01Cluster, Interceptions) {
  const Match puts = Match().From(client_).To(server_).Puts().At("/a");
  testing::Interception refusal = cluster_.Intercept(
      puts, Fault::kFail,
      {.times = testing::InterceptOptions::kAlways, .skip = 0, .error = Error::kPermissionDenied});
  EXPECT_EQ(Outcome(store_.Put("/a", "")), Error::kPermissionDenied);
  refusal.Release();
  const testing::Interception dropped = cluster_.DropNextReply(client_);
  store_.Put("/a", "").Get().IgnoreError();
  EXPECT_TRUE(dropped.count() == 1 && server_.Read("/a"));

  testing::Operation get;
  get.kind = Kind::kGet;
  get.client = "a";
  get.server = "main";
  get.path = "/a/b";
  auto reads = [](const testing::Operation& operation) { return operation.write == nullptr; };
  EXPECT_TRUE(Match().Gets().Of(Kind::kGet).Within("/a").Where(reads)(get));
  EXPECT_FALSE(Match().Writes()(get) || Match().Deletes()(get));
}

TEST_F(Release01Cluster, Outages) {
  Must(store_.Put("/up", "", {.ephemeral = true}));
  cluster_.Partition(client_, Outage::kSilent);
  cluster_.Partition(client_, server_, Outage::kReported);
  server_.Stop(Outage::kReported);
  cluster_.Pause(client_);
  Future<Written> put = store_.Put("/a", "");
  cluster_.Advance(1s);
  EXPECT_FALSE(put.ready());
  cluster_.Resume(client_);
  server_.Start();
  cluster_.Heal(client_);
  Must(std::move(put));

  cluster_.ExpireSession(client_, server_, {.linger = true, .silent = true});
  cluster_.Kill(client_);
  EXPECT_TRUE(cluster_.Read("/up"));
  cluster_.Sweep();
  EXPECT_FALSE(cluster_.Read("/up"));
}

TEST_F(Release01Cluster, Staleness) {
  int events = 0;
  const Subscription watch = Must(store_.Watch("/a", [&](const Event&) { ++events; }));
  cluster_.HoldNotifications(client_);
  cluster_.DropNotifications(client_);
  cluster_.LagReads(client_, true);
  Must(server_.Put("/a", ""));
  EXPECT_FALSE(Must(store_.Get("/a")));
  EXPECT_EQ(events, 0);
  cluster_.LagReads(client_, false);
  cluster_.RestoreNotifications(client_, true);
  cluster_.RunUntilIdle();
  EXPECT_GT(events, 0);
}

}  // namespace
}  // namespace metastore::release_0_1
