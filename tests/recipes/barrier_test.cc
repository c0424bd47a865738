#include <stop_token>

#include "tests/recipes/fixture.h"

namespace metastore::testing {
namespace {

class BarrierTest : public RecipeTest {
 protected:
  const Barrier mine{alice.store(), "/gate"};
  const Barrier theirs{bob.store(), "/gate"};
};

TEST_P(BarrierTest, HoldsWaitersOnlyWhileItIsClosed) {
  Must(mine.Wait());
  Must(theirs.Close());
  Must(theirs.Close());
  EXPECT_EQ(cluster.Read("/gate/gate")->value, R"({"format":1,"generation":1})");
  auto waiting = mine.Wait();
  cluster.RunUntilIdle();
  EXPECT_FALSE(waiting.ready());

  Must(theirs.Open());
  cluster.RunUntilIdle();

  ASSERT_TRUE(waiting.ready());
  Must(std::move(waiting));
}

TEST_P(BarrierTest, AWaiterWithoutASessionDoesNotMissABriefOpening) {
  Must(theirs.Close());
  auto waiting = mine.Wait();
  cluster.RunUntilIdle();
  cluster.Partition(alice);
  Settle();
  Must(theirs.Open());
  Must(theirs.Close());

  cluster.Heal(alice);

  Must(std::move(waiting));
  EXPECT_EQ(Outcome(mine.Wait({.wait = 1s})), Error::kTimeout);
}

TEST_P(BarrierTest, AnOpeningBeforeTheWatchStartsIsNotMissed) {
  Must(theirs.Close());
  std::optional<Future<void>> waiting;
  Interception held = Await(Match().From(alice).Of(Operation::Kind::kWatch), Fault::kHoldRequest,
                            [&] { waiting = mine.Wait(); });
  Must(theirs.Open());

  held.Release();
  cluster.RunUntilIdle();

  EXPECT_TRUE(waiting->ready());
}

TEST_P(BarrierTest, AnOpenWhoseReplyIsLostDoesNotUndoALaterClose) {
  Must(mine.Close());
  std::optional<Future<void>> opening;
  Await(Match().From(alice).Puts().Within("/gate"), Fault::kLoseReply,
        [&] { opening = mine.Open(); });
  cluster.Pause(alice);
  Must(theirs.Close());

  cluster.Resume(alice);

  EXPECT_EQ(Outcome(*std::move(opening)), Error::kOutcomeUnknown);
  EXPECT_EQ(Outcome(theirs.Wait({.wait = 0s})), Error::kTimeout);
}

TEST_P(BarrierTest, StaysClosedThroughAMigrationAndItsClosersDeath) {
  Must(theirs.Close());
  auto waiting = mine.Wait();
  Migrate();
  cluster.Kill(bob);
  Settle();
  EXPECT_FALSE(waiting.ready());

  Must(mine.Open());
  Must(std::move(waiting));
}

TEST_P(BarrierTest, AWaiterDoesNotTakeADeletedBarrierForAnOpenOne) {
  Must(theirs.Close());
  auto waiting = mine.Wait();
  cluster.RunUntilIdle();

  OutsiderDeletes("/gate/gate");

  EXPECT_EQ(Outcome(std::move(waiting)), Error::kCorrupt);
}

TEST_P(BarrierTest, ACancelEndsAWaitDuringAnOutage) {
  Must(theirs.Close());
  cluster.Partition(alice);
  std::stop_source stop;
  auto waiting = mine.Wait({}, stop.get_token());
  cluster.Advance(1s);

  stop.request_stop();
  cluster.RunUntilIdle();

  ASSERT_TRUE(waiting.ready());
  EXPECT_EQ(Outcome(std::move(waiting)), Error::kCancelled);
}

UNDER_BOTH_SCOPES(BarrierTest);

class DoubleBarrierTest : public RecipeTest {
 protected:
  static Future<BarrierPass> Enter(Client& client, WaitOptions options = {}) {
    return DoubleBarrier(client.store(), "/step", 2).Enter(client.name(), options);
  }
  template <typename T>
  bool Waits(const Future<T>& call) {
    cluster.Advance(1s);
    return !call.ready();
  }
};

TEST_P(DoubleBarrierTest, MembersStartAndFinishTogetherRoundAfterRound) {
  for (int round = 0; round < 3; ++round) {
    auto entering = Enter(alice);
    EXPECT_TRUE(Waits(entering));
    const BarrierPass second = Must(Enter(bob));
    const BarrierPass first = Must(std::move(entering));

    auto leaving = first.Leave();
    EXPECT_TRUE(Waits(leaving));
    Must(second.Leave());
    Must(std::move(leaving));
    if (round == 0) Migrate();
  }
  EXPECT_EQ(target.Read("/step/phase")->value, R"({"format":1,"generation":6})");
}

TEST_P(DoubleBarrierTest, AMemberThatWasAwayForAWholeRoundPassesBothWays) {
  auto away = Enter(alice);
  cluster.RunUntilIdle();
  cluster.Partition(alice);
  Must(Must(Enter(bob)).Leave());
  auto next_round = Enter(bob);
  Settle();

  cluster.Heal(alice);

  Must(Must(std::move(away)).Leave());
  EXPECT_TRUE(Waits(next_round));
  const BarrierPass pass = Must(Enter(alice));
  Must(std::move(next_round));
}

TEST_P(DoubleBarrierTest, AWaiterCountsAgainAfterALostSession) {
  auto entering = Enter(alice);
  cluster.RunUntilIdle();
  cluster.Partition(alice);
  Settle();
  auto other = Enter(bob);
  EXPECT_TRUE(Waits(other));

  cluster.Heal(alice);

  const BarrierPass pass = Must(std::move(entering));
  Must(std::move(other));
}

TEST_P(DoubleBarrierTest, OneWhoGaveUpDoesNotCount) {
  EXPECT_EQ(Outcome(Enter(alice, {.wait = 1s})), Error::kTimeout);
  cluster.RunUntilIdle();

  EXPECT_EQ(Outcome(Enter(bob, {.wait = 1s})), Error::kTimeout);
}

TEST_P(DoubleBarrierTest, OneWhoGaveUpBeforeItHadJoinedStartsNoRound) {
  auto waiting = Enter(bob);
  cluster.RunUntilIdle();
  Interception slow =
      cluster.Intercept(Match().From(alice).Of(Operation::Kind::kChildren), Fault::kHoldReply);
  std::stop_source cancel;
  auto entering = DoubleBarrier(alice.store(), "/step", 2).Enter("alice", {}, cancel.get_token());
  ASSERT_TRUE(cluster.RunUntil([&] { return slow.count() == 1; }));
  cancel.request_stop();
  EXPECT_EQ(Outcome(std::move(entering)), Error::kCancelled);

  slow.Release();

  EXPECT_TRUE(Waits(waiting));
}

TEST_P(DoubleBarrierTest, OneWhosePlaceComesAfterTheRoundHasEndedWaitsForTheNext) {
  auto entering = Enter(alice);
  const BarrierPass second = Must(Enter(bob));
  const BarrierPass first = Must(std::move(entering));
  Client& carol = cluster.AddClient("carol");
  Interception slow =
      cluster.Intercept(Match().From(carol).Puts().Within("/step/members"), Fault::kHoldRequest);
  auto late = Enter(carol);
  ASSERT_TRUE(cluster.RunUntil([&] { return slow.count() == 1; }));
  auto leaving = first.Leave();
  Must(second.Leave());
  Must(std::move(leaving));

  slow.Release();

  EXPECT_TRUE(Waits(late));
  const BarrierPass again = Must(Enter(alice));
  Must(std::move(late));
}

TEST_P(DoubleBarrierTest, MembersThatJoinTogetherMustAgreeOnTheNumberOfParties) {
  auto two = Enter(alice, {.wait = 1s});
  auto three = DoubleBarrier(bob.store(), "/step", 3).Enter("bob", {.wait = 1s});

  // Whoever notices first withdraws, and then the other waits alone.
  const std::vector outcomes = {Outcome(std::move(two)), Outcome(std::move(three))};
  EXPECT_THAT(outcomes, ::testing::Contains(Error::kInvalidArgument));
  EXPECT_EQ(cluster.Read("/step/phase"), std::nullopt);
}

TEST_P(DoubleBarrierTest, ALatecomerJoinsTheRoundAndIsWaitedForUntilItDies) {
  auto entering = Enter(alice);
  const BarrierPass second = Must(Enter(bob));
  const BarrierPass first = Must(std::move(entering));
  Client& carol = cluster.AddClient("carol");
  const BarrierPass late = Must(Enter(carol));
  auto leaving = first.Leave();
  EXPECT_EQ(Outcome(second.Leave({.wait = 1s})), Error::kTimeout);

  cluster.Kill(carol);

  Must(second.Leave());
  Must(std::move(leaving));
}

TEST_P(DoubleBarrierTest, ARoundThatAllAbandonedLetsNoOneThrough) {
  {
    auto entering = Enter(alice);
    const BarrierPass second = Must(Enter(bob));
    Must(std::move(entering));
  }

  EXPECT_EQ(Outcome(Enter(alice, {.wait = 1s})), Error::kTimeout);
}

TEST_P(DoubleBarrierTest, RefusesBadInputWithItsCause) {
  const auto refusal = [&](std::string_view path, int parties, std::string_view name) {
    return MessageOf(DoubleBarrier(bob.store(), path, parties).Enter(name).Get().status());
  };
  auto entering = Enter(alice);
  cluster.RunUntilIdle();

  EXPECT_THAT(refusal("/step", 3, "bob"), HasSubstr("counts on 2 parties, not 3"));
  EXPECT_THAT(refusal("/step", 2, "alice"), HasSubstr("it is held by"));
  EXPECT_THAT(refusal("/step", 0, "bob"), HasSubstr("at least one party"));
  EXPECT_THAT(refusal("/step", 2, "a/b"), HasSubstr("has a slash"));
  EXPECT_THAT(refusal("/.metastore/step", 2, "bob"), HasSubstr("belongs to the library"));
  EXPECT_EQ(Outcome(Barrier(bob.store(), "gate").Close()), Error::kInvalidArgument);
}

UNDER_BOTH_SCOPES(DoubleBarrierTest);

}  // namespace
}  // namespace metastore::testing
