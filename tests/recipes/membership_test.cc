#include <set>
#include <vector>

#include "tests/recipes/fixture.h"

namespace metastore::testing {
namespace {

class MembershipTest : public RecipeTest {
 protected:
  void SetUp() override {
    first = Must(group.Propose(0, {"a", "b", "c"}));
    Acknowledge(group, first, {"a", "b"});
    ASSERT_EQ(group.State().current.id, first);
  }

  static void Acknowledge(const Membership& handle, std::uint64_t id,
                          const std::vector<std::string>& members) {
    for (const std::string& member : members) Must(handle.Acknowledge(id, member));
  }

  Membership group = Must(Membership::Open(alice.store(), "/group"));
  Membership peer = Must(Membership::Open(bob.store(), "/group"));
  std::uint64_t first = 0;
};

TEST_P(MembershipTest, AMajorityOfTheOldMembersIsNotEnough) {
  const auto id = Must(group.Propose(first, {"c", "d", "e", "f"}));
  Acknowledge(group, id, {"a", "b", "c", "d", "d"});
  EXPECT_THAT(group.State().current.members, ElementsAre("a", "b", "c"));

  Acknowledge(group, id, {"e", "f"});
  EXPECT_THAT(group.State().current.members, ElementsAre("c", "d", "e", "f"));
  EXPECT_EQ(group.State().proposed, std::nullopt);
  EXPECT_THAT(group.State().acknowledged, IsEmpty());
}

TEST_P(MembershipTest, AMajorityOfTheNewMembersIsNotEnough) {
  const auto id = Must(group.Propose(first, {"c", "d", "e"}));
  Acknowledge(group, id, {"c", "d", "e"});
  EXPECT_EQ(cluster.Read("/group")->value,
            R"({"format":1,"generation":7,"current":{"id":1,"members":["a","b","c"]},)"
            R"("proposed":{"id":4,"members":["c","d","e"],"acknowledged":["c","d","e"]}})");

  Acknowledge(group, id, {"a"});
  EXPECT_EQ(group.State().current.id, id);
}

TEST_P(MembershipTest, OneOfTwoRacingProposalsWins) {
  auto one = group.Propose(first, {"a", "b"});
  auto other = peer.Propose(first, {"b", "c"});

  EXPECT_THAT((std::set{Outcome(std::move(one)), Outcome(std::move(other))}),
              ElementsAre(Error::kNone, Error::kBadVersion));
}

TEST_P(MembershipTest, RefusesAProposalMadeFromAnOldStateAndVotesFromStrangers) {
  EXPECT_EQ(Outcome(group.Propose(0, {"x"})), Error::kBadVersion);
  EXPECT_EQ(Outcome(group.Propose(first, {})), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(group.Propose(first, {"\xff"})), Error::kInvalidArgument);

  const auto id = Must(group.Propose(first, {"a", "b"}));
  EXPECT_EQ(Outcome(group.Acknowledge(id, "stranger")), Error::kInvalidArgument);
}

TEST_P(MembershipTest, ASuccessorFinishesTheChangeOfADeadProposer) {
  const auto id = Must(group.Propose(first, {"b", "c", "d"}));
  Acknowledge(group, id, {"b"});
  cluster.Kill(alice);

  Must(peer.Refresh());
  EXPECT_THAT(peer.State().acknowledged, ElementsAre("b"));
  EXPECT_EQ(Must(peer.Propose(first, {"b", "c", "d"})), id);
  Acknowledge(peer, id, {"c"});

  const auto joiner = Must(Membership::Open(cluster.AddClient("joiner").store(), "/group"));
  EXPECT_THAT(joiner.State().current.members, ElementsAre("b", "c", "d"));
}

TEST_P(MembershipTest, AMemberThatMissedTheActivationCatchesUp) {
  MembershipState heard;
  const auto listening = peer.OnChange([&](const MembershipState& now) { heard = now; });
  cluster.Partition(bob);
  const auto id = Must(group.Propose(first, {"a", "b"}));
  Acknowledge(group, id, {"a", "b"});
  Settle();
  cluster.Heal(bob);
  Settle();

  EXPECT_EQ(heard.current.id, id);
  EXPECT_EQ(Outcome(peer.Withdraw(id)), Error::kBadVersion);
}

TEST_P(MembershipTest, VotesForAWithdrawnProposalDoNotCountForTheNext) {
  const auto withdrawn = Must(group.Propose(first, {"a", "b"}));
  Acknowledge(group, withdrawn, {"a"});
  Must(peer.Withdraw(withdrawn));
  Must(peer.Withdraw(withdrawn));

  const auto next = Must(peer.Propose(first, {"a", "b"}));
  EXPECT_EQ(Outcome(group.Acknowledge(withdrawn, "a")), Error::kBadVersion);
  Acknowledge(peer, next, {"b"});

  EXPECT_EQ(peer.State().current.id, first);
  EXPECT_EQ(Outcome(peer.Withdraw(next + 10)), Error::kNotFound);
}

TEST_P(MembershipTest, LostRepliesAreSettledByReading) {
  cluster.DropNextReply(alice);
  const auto id = Must(group.Propose(first, {"a", "b"}));
  for (const char* member : {"a", "b"}) {
    cluster.DropNextReply(alice);
    Must(group.Acknowledge(id, member));
  }

  EXPECT_EQ(group.State().current.id, id);
}

TEST_P(MembershipTest, ACorruptDocumentKeepsTheLastGoodState) {
  for (const char* document :
       {"{}", R"({"format":1,"generation":9,"current":{"id":1,"members":[7]}})",
        R"({"format":1,"generation":9,"current":{"id":1,"members":[]},"proposed":3})",
        R"({"format":1,"generation":1,"current":{"id":5,"members":["a"]}})"}) {
    OutsiderPuts("/group", document);

    EXPECT_EQ(Outcome(group.Refresh()), Error::kCorrupt);
    EXPECT_EQ(Outcome(group.Propose(first, {"x"})), Error::kCorrupt);
    EXPECT_EQ(ErrorOf(group.State().problem), Error::kCorrupt);
    EXPECT_THAT(group.State().current.members, ElementsAre("a", "b", "c"));
  }
}

TEST_P(MembershipTest, AnOlderDocumentDoesNotBringBackTheOldMembers) {
  const std::string older = cluster.Read("/group")->value;
  const auto id = Must(group.Propose(first, {"a", "b"}));
  Acknowledge(group, id, {"a", "b"});
  OutsiderPuts("/group", older);

  EXPECT_EQ(Outcome(group.Refresh()), Error::kCorrupt);
  EXPECT_EQ(Outcome(group.Propose(first, {"x"})), Error::kCorrupt);
  EXPECT_EQ(group.State().current.id, id);
}

TEST_P(MembershipTest, AChangeBegunBeforeAMigrationEndsAfterIt) {
  const auto id = Must(group.Propose(first, {"b", "c", "d"}));
  Acknowledge(group, id, {"b"});

  Migrate();
  Acknowledge(peer, id, {"c"});
  cluster.RunUntilIdle();

  EXPECT_EQ(group.State().current.id, id);
}

UNDER_BOTH_SCOPES(MembershipTest);

}  // namespace
}  // namespace metastore::testing
