// The node's failover, on the simulator: no server, no threads, and minutes pass in milliseconds.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <metastore/testing/cluster.h>

#include <chrono>
#include <memory>
#include <string>

#include "storage_node.h"

namespace storage {
namespace {

using metastore::Error;
using metastore::ErrorOf;
using metastore::Scope;
using metastore::testing::Client;
using metastore::testing::Cluster;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Two nodes that have shared four shards out, with "a" as their controller.
class FailoverTest : public ::testing::TestWithParam<Scope> {
 protected:
  void SetUp() override {
    a_ = Node::Start(process_a_.store(), "a").value();
    b_ = Node::Start(process_b_.store(), "b").value();
    cluster_.RunUntilIdle();
    ASSERT_TRUE(a_->IsController());
    ASSERT_THAT(a_->Shards(), ElementsAre("0", "2"));
    ASSERT_THAT(b_->Shards(), ElementsAre("1", "3"));
  }

  bool ComesToOwn(const Node& node, std::size_t shards) {
    return cluster_.RunUntil([&] { return node.Shards().size() == shards; });
  }

  Cluster cluster_{{.scope = GetParam()}};
  Client& process_a_ = cluster_.AddClient("a");
  Client& process_b_ = cluster_.AddClient("b");
  std::unique_ptr<Node> a_;
  std::unique_ptr<Node> b_;
};

TEST_P(FailoverTest, TheSurvivorTakesOverFromAControllerThatCrashed) {
  cluster_.Kill(process_a_);

  ASSERT_TRUE(ComesToOwn(*b_, 4));
  EXPECT_TRUE(b_->IsController());
  EXPECT_EQ(ErrorOf(b_->Write("0", "from b")), Error::kNone);
}

TEST_P(FailoverTest, ANodeThatSleptThroughItsFailoverCannotWriteAndThenRejoins) {
  cluster_.Pause(process_a_);
  ASSERT_TRUE(ComesToOwn(*b_, 4));
  ASSERT_EQ(ErrorOf(b_->Write("0", "from b")), Error::kNone);

  cluster_.Resume(process_a_);
  EXPECT_FALSE(a_->IsController());
  EXPECT_EQ(ErrorOf(a_->Write("0", "from a")), Error::kFenced);
  EXPECT_EQ(cluster_.Read("/storage/data/0")->value, "from b");

  ASSERT_TRUE(ComesToOwn(*a_, 2));
  EXPECT_THAT(b_->Shards(), ElementsAre("1", "3"));
}

TEST_P(FailoverTest, NoShardHasTwoOwnersWhileANodeIsCutOff) {
  cluster_.Partition(process_a_);

  ASSERT_TRUE(cluster_.RunUntil([&] { return b_->Shards().size() > 2; }));
  EXPECT_THAT(a_->Shards(), IsEmpty());
  cluster_.Heal(process_a_);
}

TEST_P(FailoverTest, NewSettingsApplyWithoutARestart) {
  auto config =
      metastore::DynamicConfig::Open(cluster_.AddClient("operator").store(), "/storage/config")
          .Get();
  ASSERT_EQ(ErrorOf(config->Set("shards", "6").Get()), Error::kNone);
  ASSERT_EQ(ErrorOf(config->Set("read_only_node", "a").Get()), Error::kNone);

  ASSERT_TRUE(ComesToOwn(*b_, 6));
  EXPECT_THAT(a_->Shards(), IsEmpty());
}

INSTANTIATE_TEST_SUITE_P(, FailoverTest, ::testing::Values(Scope::kSession, Scope::kIdentity),
                         [](const auto& scope) {
                           return scope.param == Scope::kSession ? "LikeZooKeeper" : "LikeOxia";
                         });

}  // namespace
}  // namespace storage
