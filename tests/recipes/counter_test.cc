#include <set>
#include <vector>

#include "tests/recipes/fixture.h"

namespace metastore::testing {
namespace {

class CounterTest : public RecipeTest {
 protected:
  static Counter Open(Client& client, std::int64_t block_size) {
    return Must(Counter::Open(client.store(), "/ids", {.block_size = block_size}));
  }
};

TEST_P(CounterTest, RacingClientsGetDistinctRisingIds) {
  const std::vector<Counter> counters = {Open(alice, 7), Open(bob, 3)};
  std::vector<std::int64_t> last(2);
  std::set<std::int64_t> ids;
  for (int round = 0; round < 20; ++round) {
    std::vector<Future<std::int64_t>> calls;
    for (int i = 0; i < 10; ++i) calls.push_back(counters[i % 2].Next());
    for (int i = 0; i < 10; ++i) {
      const std::int64_t id = Must(std::move(calls[i]));
      EXPECT_GT(id, std::exchange(last[i % 2], id));
      ids.insert(id);
    }
  }

  EXPECT_EQ(ids.size(), 200U);
}

TEST_P(CounterTest, WritesOnceABlock) {
  const Counter counter = Open(alice, 10);
  for (int id = 1; id <= 25; ++id) EXPECT_EQ(Must(counter.Next()), id);

  EXPECT_EQ(cluster.WriteCount(alice, "/ids"), 3);
  EXPECT_EQ(cluster.Read("/ids")->value, R"({"format":1,"generation":3,"reserved":30})");
}

TEST_P(CounterTest, BlocksOfOneRiseAcrossClients) {
  const std::vector<Counter> counters = {Open(alice, 1), Open(bob, 1)};
  for (int id = 1; id <= 6; ++id) EXPECT_EQ(Must(counters[id % 2].Next()), id);
}

TEST_P(CounterTest, NeverUsesABlockThatARivalMayHaveWon) {
  const Counter mine = Open(alice, 10);
  const Counter rival = Open(bob, 10);
  cluster.Intercept(Match().From(alice).Puts().At("/ids"), Fault::kLoseRequest);

  // Both write the very same document, and only the rival's lands.
  auto doubted = mine.Next();
  EXPECT_EQ(Must(rival.Next()), 1);

  EXPECT_EQ(Must(std::move(doubted)), 11);
}

TEST_P(CounterTest, UsesUpItsBlockInAnOutageAndGoesOnAfterIt) {
  const Counter counter = Open(alice, 2);
  EXPECT_EQ(Must(counter.Next()), 1);
  cluster.server().Stop();
  EXPECT_EQ(Must(counter.Next()), 2);
  EXPECT_EQ(Outcome(counter.Next()), Error::kUnavailable);

  cluster.server().Start();
  EXPECT_EQ(Must(counter.Next()), 3);
}

TEST_P(CounterTest, RefusesToRepeatIdsAfterItsRecordIsDeleted) {
  const Counter counter = Open(alice, 1);
  Must(counter.Next());
  OutsiderDeletes("/ids");
  EXPECT_EQ(Outcome(counter.Next()), Error::kCorrupt);

  OutsiderPuts("/ids", R"({"format":1,"generation":0,"reserved":500})");
  EXPECT_EQ(Must(counter.Next()), 501);
}

TEST_P(CounterTest, StopsAtTheLastIdAndRefusesBadInput) {
  OutsiderPuts("/ids", R"({"format":1,"generation":0,"reserved":9223372036854775805})");
  const Counter counter = Open(alice, 10);
  EXPECT_EQ(Must(counter.Next()), 9223372036854775806);
  EXPECT_EQ(Outcome(counter.Next()), Error::kOverloaded);

  OutsiderPuts("/ids", "12");
  EXPECT_EQ(Outcome(Counter::Open(bob.store(), "/ids")), Error::kCorrupt);
  EXPECT_EQ(Outcome(Counter::Open(bob.store(), "/new", {.block_size = 0})),
            Error::kInvalidArgument);
}

TEST_P(CounterTest, RepeatsNoIdThroughAMigration) {
  const std::vector<Counter> counters = {Open(alice, 1), Open(bob, 1)};
  auto migration = StartMigration();
  std::int64_t id = 0;
  for (; !migration.ready(); ++id) ASSERT_EQ(Must(counters[id % 2].Next()), id + 1);
  Must(std::move(migration));

  for (const Counter& counter : counters) EXPECT_EQ(Must(counter.Next()), ++id);
}

UNDER_BOTH_SCOPES(CounterTest);

}  // namespace
}  // namespace metastore::testing
