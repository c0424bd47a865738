#include <stop_token>
#include <vector>

#include "tests/recipes/fixture.h"

namespace metastore::testing {
namespace {

class WorkQueueTest : public RecipeTest {
 protected:
  static WorkItem Take(const WorkQueue& queue) { return Must(queue.Take()).value(); }
  static bool HasFreeItem(const WorkQueue& queue) {
    return Must(queue.Take({.wait = 0s})).has_value();
  }

  const WorkQueue mine{alice.store(), "/jobs"};
  const WorkQueue theirs{bob.store(), "/jobs"};
};

TEST_P(WorkQueueTest, GivesOutTheOldestFreeItemAndForgetsThoseThatAreDone) {
  const std::string id = Must(mine.Add("a"));
  Must(theirs.Add(""));

  const WorkItem first = Take(theirs);
  const WorkItem second = Take(theirs);
  EXPECT_EQ(first.id(), id);
  EXPECT_EQ(first.value(), "a");
  EXPECT_EQ(second.value(), "");
  EXPECT_FALSE(HasFreeItem(mine));

  Must(first.Done());
  Must(second.Done());
  cluster.RunUntilIdle();
  EXPECT_THAT(cluster.server().Children("/jobs/items"), IsEmpty());
  EXPECT_THAT(cluster.server().Children("/jobs/claims"), IsEmpty());
  EXPECT_EQ(Outcome(first.Done()), Error::kLockLost);
}

TEST_P(WorkQueueTest, AReleasedItemReturnsToItsPlace) {
  Must(mine.Add("a"));
  Must(mine.Add("b"));

  Must(Take(mine).Release());

  EXPECT_EQ(Take(theirs).value(), "a");
}

TEST_P(WorkQueueTest, TheItemOfADeadWorkerReturnsWithALargerToken) {
  Must(mine.Add("a"));
  const WorkItem orphan = Take(mine);
  const Token token = orphan.ValidToken().value();

  cluster.Kill(alice);

  const WorkItem again = Take(theirs);
  EXPECT_EQ(again.id(), orphan.id());
  EXPECT_EQ(orphan.ValidToken(), std::nullopt);
  EXPECT_GT(again.ValidToken(), token);
}

TEST_P(WorkQueueTest, ATakeWhoseClaimIsLostAtItsDeadlineGivesAnErrorThatAStoreCould) {
  Must(mine.Add("a"));
  const Interception read =
      cluster.Intercept(Match().From(alice).Gets().Within("/jobs/items"), Fault::kHoldReply);
  auto taking = mine.Take({.timeout = 1s});
  cluster.Advance(1s);
  ASSERT_EQ(read.count(), 1);

  cluster.ExpireSession(alice);

  EXPECT_EQ(Outcome(std::move(taking)), Error::kUnavailable);
}

TEST_P(WorkQueueTest, ALostClaimDoesNotComeBackAfterAnotherWorkerHasFinished) {
  Must(mine.Add("a"));
  const WorkItem lost = Take(mine);
  cluster.Partition(alice);
  Must(Take(theirs).Done());

  cluster.Heal(alice);
  Settle();

  EXPECT_EQ(lost.state(), LockState::kLost);
  EXPECT_EQ(Outcome(lost.Done()), Error::kLockLost);
  EXPECT_THAT(cluster.server().Children("/jobs/claims"), IsEmpty());
}

TEST_P(WorkQueueTest, AnItemThatIsDoneBetweenTheListingAndTheClaimIsNotGivenOut) {
  Must(mine.Add("a"));
  std::optional<Future<std::optional<WorkItem>>> slow;
  Interception held = Await(Match().From(alice).Puts().Within("/jobs/claims"), Fault::kHoldRequest,
                            [&] { slow = mine.Take({.wait = 0s}); });
  Must(Take(theirs).Done());
  cluster.RunUntilIdle();

  held.Release();

  EXPECT_FALSE(Must(*std::move(slow)).has_value());
}

TEST_P(WorkQueueTest, DoneOutlastsALostRequestOrReply) {
  for (const Fault fault : {Fault::kLoseRequest, Fault::kLoseReply}) {
    Must(mine.Add("a"));
    const Interception lost = cluster.Intercept(Match().Deletes().Within("/jobs/items"), fault);

    Must(Take(mine).Done());

    EXPECT_EQ(lost.count(), 1);
    EXPECT_THAT(cluster.server().Children("/jobs/items"), IsEmpty());
  }
}

TEST_P(WorkQueueTest, OnlyOneOfManyIdleWorkersTriesForANewItem) {
  std::vector<Future<std::optional<WorkItem>>> takes;
  for (int i = 0; i < 10; ++i) {
    takes.push_back(WorkQueue(cluster.AddClient(std::to_string(i)).store(), "/jobs").Take());
  }
  cluster.Advance(1s);
  const Interception claims =
      cluster.Intercept(Match().Puts().Within("/jobs/claims"), Fault::kNone, {.times = 100});

  Must(mine.Add("a"));
  cluster.Advance(1s);

  EXPECT_EQ(claims.count(), 1);
  EXPECT_EQ(std::ranges::count_if(takes, [](const auto& take) { return take.ready(); }), 1);

  for (int i = 0; i < 9; ++i) Must(mine.Add("b"));
  cluster.Advance(1s);
  EXPECT_TRUE(std::ranges::all_of(takes, [](const auto& take) { return take.ready(); }));
}

TEST_P(WorkQueueTest, ATakeThatIsCancelledWhileItClaimsHoldsNothing) {
  Must(mine.Add("a"));
  std::stop_source stop;
  std::optional<Future<std::optional<WorkItem>>> taking;
  Interception held = Await(Match().From(alice).Puts().Within("/jobs/claims"), Fault::kHoldReply,
                            [&] { taking = mine.Take({}, stop.get_token()); });

  stop.request_stop();
  EXPECT_EQ(Outcome(*std::move(taking)), Error::kCancelled);
  held.Release();
  cluster.RunUntilIdle();

  EXPECT_TRUE(HasFreeItem(theirs));
}

TEST_P(WorkQueueTest, AWaitEndsWithItsLimitOrItsStoreButNotWithAnOutage) {
  EXPECT_FALSE(Must(mine.Take({.wait = 1s})).has_value());
  auto patient = mine.Take();
  cluster.RunUntilIdle();
  cluster.Partition(alice);
  Must(theirs.Add("a"));
  Settle();

  cluster.Heal(alice);

  const std::optional<WorkItem> item = Must(std::move(patient));
  EXPECT_EQ(item->value(), "a");
  auto last = mine.Take();
  cluster.RunUntilIdle();
  Must(alice.store().Close());
  EXPECT_EQ(Outcome(std::move(last)), Error::kClosed);
}

TEST_P(WorkQueueTest, ClaimsAndWaitersAreKeptThroughAMigration) {
  Must(mine.Add("a"));
  const WorkItem item = Take(mine);
  auto waiting = theirs.Take();

  Migrate();

  EXPECT_FALSE(waiting.ready());
  Must(item.Done());
  Must(mine.Add("b"));
  EXPECT_EQ(Must(std::move(waiting))->value(), "b");
}

TEST_P(WorkQueueTest, TakesItemsOfFormat1AndThenNamesOneOfAnother) {
  OutsiderPuts("/jobs/items/v1-00000000000000ff-0000000007", "known");
  OutsiderPuts("/jobs/items/v2-something", "unknown");

  const WorkItem item = Take(mine);
  EXPECT_EQ(item.value(), "known");
  const auto next = mine.Take().Get();
  EXPECT_EQ(ErrorOf(next), Error::kCorrupt);
  EXPECT_THAT(MessageOf(next.status()), HasSubstr("v2-something"));
}

TEST_P(WorkQueueTest, RefusesBadInput) {
  EXPECT_EQ(Outcome(WorkQueue(alice.store(), "jobs").Add("a")), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(WorkQueue(alice.store(), "/.metastore").Take()), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(mine.Add(std::string(kMaxValueBytes + 1, 'x'))), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(WorkItem().Done()), Error::kLockLost);

  Options options;
  options.read_only = true;
  const WorkQueue read_only(cluster.AddClient("reader", options).store(), "/jobs");
  EXPECT_EQ(Outcome(read_only.Take()), Error::kReadOnly);
}

UNDER_BOTH_SCOPES(WorkQueueTest);

}  // namespace
}  // namespace metastore::testing
