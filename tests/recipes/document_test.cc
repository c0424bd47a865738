// The recipes that keep one document: configuration, membership and the counter.
#include <set>
#include <vector>

#include "tests/recipes/fixture.h"

namespace metastore::testing {
namespace {

ConfigOptions ServiceSettings() {
  ConfigOptions options;
  options.base = {{"threads", "4"}};
  options.validators["threads"] = [](std::string_view value) {
    return std::stoi(std::string(value)) > 0 ? absl::OkStatus()
                                             : absl::InvalidArgumentError("it must be positive");
  };
  return options;
}

class ConfigTest : public RecipeTest {
 protected:
  // Records each value of "threads" that `config` announces.
  static Subscription Follow(const DynamicConfig& config, std::vector<std::string>& values) {
    return config.OnChange([&values](const ConfigSnapshot& now, const auto& changed) {
      if (std::ranges::count(changed, "threads")) values.push_back(now.values.at("threads"));
    });
  }

  DynamicConfig leader = Must(DynamicConfig::Open(alice.store(), "/config", ServiceSettings()));
  DynamicConfig standby = Must(DynamicConfig::Open(bob.store(), "/config", ServiceSettings()));
};

TEST_P(ConfigTest, AStandbyAppliesOverridesAndTheBaseValueReturnsAfterThem) {
  std::vector<std::string> seen;
  const auto following = Follow(standby, seen);
  Must(leader.Set("threads", "8"));
  Must(leader.Set("user.ann", "secret"));
  cluster.RunUntilIdle();
  EXPECT_EQ(standby.Get("user.ann"), "secret");

  Must(leader.Unset("threads"));
  Must(leader.Unset("user.ann"));
  Must(leader.Unset("never set"));
  cluster.RunUntilIdle();

  EXPECT_THAT(seen, ElementsAre("4", "8", "4"));
  EXPECT_EQ(standby.Get("user.ann"), std::nullopt);
  EXPECT_EQ(leader.Get("threads"), "4");
  EXPECT_EQ(standby.Snapshot()->generation, 4U);
}

TEST_P(ConfigTest, StoresTheDocumentedFormat) {
  Must(leader.Set("threads", "8"));

  EXPECT_EQ(cluster.Read("/config")->value,
            R"({"format":1,"generation":1,"overrides":{"threads":"8"}})");
}

TEST_P(ConfigTest, AStandbyThatIsPromotedAheadOfItsNotificationCatchesUpInsideTheCallback) {
  const Candidate first = Must(Election(alice.store(), "/leader").Stand("alice"));
  const Candidate second = Must(Election(bob.store(), "/leader").Stand("bob"));
  std::optional<std::string> acted_on;
  const auto promotion = second.OnChange([&](const Leadership& now) {
    if (now.role != Role::kLeading) return;
    Must(standby.Refresh());
    acted_on = standby.Get("threads");
  });
  cluster.DropNotifications(bob);
  Must(leader.Set("threads", "8"));
  cluster.RunUntilIdle();
  cluster.RestoreNotifications(bob, /*resync=*/false);
  ASSERT_EQ(standby.Get("threads"), "4");

  Must(first.Resign());
  cluster.RunUntilIdle();

  EXPECT_EQ(acted_on, "8");
}

TEST_P(ConfigTest, AWriterNeverGoesBackWhenItsOwnNotificationsComeLate) {
  std::vector<std::string> seen;
  const auto following = Follow(leader, seen);
  cluster.HoldNotifications(alice);
  Must(leader.Set("threads", "1"));
  EXPECT_EQ(leader.Get("threads"), "1");
  Must(leader.Set("threads", "2"));
  EXPECT_EQ(leader.Get("threads"), "2");

  cluster.RestoreNotifications(alice);
  cluster.RunUntilIdle();

  EXPECT_THAT(seen, ElementsAre("4", "1", "2"));
}

TEST_P(ConfigTest, ASlowReadOfAnOldValueCannotUndoALaterWrite) {
  auto slow = Await(Match().From(alice).Gets().At("/config"), Fault::kHoldReply,
                    [&] { standby.Set("threads", "1").Detach(); });
  auto set = leader.Set("threads", "2");
  cluster.Advance(1s);
  slow.Release();
  Must(std::move(set));

  EXPECT_EQ(leader.Get("threads"), "2");
  EXPECT_FALSE(cluster.RunUntil([&] { return leader.Get("threads") != "2"; }, 1min));
}

TEST_P(ConfigTest, ALeaderThatWasCutOffCatchesUpWithItsSuccessor) {
  Must(leader.Set("threads", "8"));
  cluster.Partition(alice);
  Settle();
  Must(standby.Set("threads", "16"));
  EXPECT_EQ(leader.Get("threads"), "8");

  cluster.Heal(alice);
  Settle();

  EXPECT_EQ(leader.Get("threads"), "16");
}

TEST_P(ConfigTest, RacingWritersKeepEachOthersKeysAndTheirOwnOrder) {
  std::vector<Future<void>> sets;
  for (int i = 1; i <= 10; ++i) {
    sets.push_back(leader.Set("a", std::to_string(i)));
    sets.push_back(standby.Set("b", std::to_string(i)));
  }
  for (auto& set : sets) Must(std::move(set));
  cluster.RunUntilIdle();

  EXPECT_THAT(leader.Snapshot()->overrides, ElementsAre(Pair("a", "10"), Pair("b", "10")));
}

TEST_P(ConfigTest, ALostReplyIsSettledByReading) {
  cluster.DropNextReply(alice);

  Must(leader.Set("threads", "8"));

  EXPECT_EQ(leader.Snapshot()->generation, 1U);
}

TEST_P(ConfigTest, ALostReplyDoesNotBringBackAValueThatWasReplaced) {
  cluster.OnWrite([&, done = false](const AppliedWrite& write) mutable {
    if (write.path != "/config" || std::exchange(done, true)) return;
    cluster.After(0s, [&] {
      OutsiderPuts("/config", R"({"format":1,"generation":2,"overrides":{"threads":"9"}})");
    });
  });
  cluster.DropNextReply(alice);

  EXPECT_EQ(Outcome(leader.Set("threads", "8")), Error::kOutcomeUnknown);
  cluster.RunUntilIdle();
  EXPECT_EQ(leader.Get("threads"), "9");
}

TEST_P(ConfigTest, AnUnreadableDocumentKeepsTheLastGoodValuesUntilItIsRepaired) {
  Must(leader.Set("threads", "8"));
  cluster.RunUntilIdle();
  absl::Status reported;
  const auto listening = standby.OnChange([&](const auto& now, auto&) { reported = now.problem; });

  const std::vector<std::string> unreadable = {
      "{",
      "[]",
      "null",
      std::string(100'000, '['),
      "\xff\xfe",
      R"({"format":1})",
      R"({"format":2,"generation":1,"overrides":{}})",
      R"({"format":1,"generation":-1,"overrides":{}})",
      R"({"format":1,"generation":1,"overrides":{"threads":[]}})"};
  for (const std::string& document : unreadable) {
    OutsiderPuts("/config", document);
    cluster.RunUntilIdle();
    EXPECT_EQ(standby.Get("threads"), "8");
    EXPECT_EQ(ErrorOf(reported), Error::kCorrupt);
    EXPECT_THAT(MessageOf(reported), HasSubstr("/config"));
    EXPECT_EQ(Outcome(leader.Set("threads", "1")), Error::kCorrupt);
    EXPECT_EQ(Outcome(leader.Refresh()), Error::kCorrupt);
    EXPECT_EQ(Outcome(DynamicConfig::Open(bob.store(), "/config")), Error::kCorrupt);
    EXPECT_EQ(cluster.Read("/config")->value, document);
  }

  // As an editor might save it.
  OutsiderPuts(
      "/config",
      "\xEF\xBB\xBF{\"format\": 1,\r\n\"generation\": 0, \"overrides\": {\"threads\": 6}}\r\n");
  cluster.RunUntilIdle();
  EXPECT_EQ(standby.Get("threads"), "6");
  EXPECT_TRUE(reported.ok());
}

TEST_P(ConfigTest, ARefusedValueLeavesTheLastGoodOneAndTheOtherKeysApply) {
  const auto lax = Must(DynamicConfig::Open(cluster.AddClient("tool").store(), "/config"));
  Must(lax.Set("threads", "8"));
  cluster.RunUntilIdle();

  for (const char* refused : {"-1", "makes the validator throw"}) {
    EXPECT_EQ(Outcome(leader.Set("threads", refused)), Error::kInvalidArgument);
    Must(lax.Set("threads", refused));
    Must(lax.Set("other", refused));
    cluster.RunUntilIdle();
    EXPECT_EQ(standby.Get("threads"), "8");
    EXPECT_EQ(standby.Get("other"), refused);
    EXPECT_THAT(MessageOf(standby.Snapshot()->problem), HasSubstr("threads"));
  }

  Must(lax.Set("threads", "2"));
  cluster.RunUntilIdle();
  EXPECT_EQ(standby.Get("threads"), "2");
  EXPECT_TRUE(standby.Snapshot()->problem.ok());
}

TEST_P(ConfigTest, DeletingTheDocumentRemovesEveryOverride) {
  Must(leader.Set("threads", "8"));
  Must(leader.Set("threads", "9"));
  OutsiderDeletes("/config");
  cluster.RunUntilIdle();
  EXPECT_EQ(standby.Get("threads"), "4");

  Must(leader.Set("threads", "2"));
  cluster.RunUntilIdle();
  EXPECT_EQ(standby.Get("threads"), "2");
}

TEST_P(ConfigTest, IgnoresALowerGenerationUntilItIsRaised) {
  for (const char* threads : {"7", "8", "9"}) Must(leader.Set("threads", threads));
  cluster.RunUntilIdle();
  cluster.HoldNotifications(alice);
  for (const char* older : {R"({"format":1,"generation":1,"overrides":{"threads":"7"}})",
                            R"({"format":1,"generation":2,"overrides":{"threads":"8"}})"}) {
    OutsiderPuts("/config", older);
    cluster.RunUntilIdle();
    EXPECT_EQ(standby.Get("threads"), "9");
    EXPECT_THAT(MessageOf(standby.Snapshot()->problem), HasSubstr("generation"));
    EXPECT_EQ(Outcome(leader.Set("threads", "1")), Error::kCorrupt);
    EXPECT_EQ(cluster.Read("/config")->value, older);
  }

  OutsiderPuts("/config", R"({"format":1,"generation":4,"overrides":{"threads":"7"}})");
  Must(standby.Refresh());
  EXPECT_EQ(standby.Get("threads"), "7");
}

TEST_P(ConfigTest, ADocumentThatIsDeletedAndMadeAgainAtOnceCountsAnew) {
  for (const char* threads : {"8", "9"}) Must(leader.Set("threads", threads));
  cluster.RunUntilIdle();
  OutsiderDeletes("/config");
  OutsiderPuts("/config", R"({"format":1,"generation":1,"overrides":{"threads":"2"}})");
  cluster.RunUntilIdle();

  EXPECT_EQ(standby.Get("threads"), "2");
  EXPECT_TRUE(standby.Snapshot()->problem.ok());
}

TEST_P(ConfigTest, RefusesWhatItCouldNotStore) {
  EXPECT_EQ(Outcome(leader.Set("", "x")), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(leader.Set("key", "\xff")), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(leader.Set("key", std::string(kMaxValueBytes, 'x'))), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(DynamicConfig::Open(bob.store(), "config")), Error::kInvalidArgument);
  EXPECT_EQ(cluster.Read("/config"), std::nullopt);

  std::string full = R"({"format":1,"generation":1,"overrides":{"0":"")";
  for (int i = 1; i < 5000; ++i) full += ",\"" + std::to_string(i) + "\":\"\"";
  OutsiderPuts("/config", full + "}}");
  EXPECT_EQ(Outcome(leader.Set("one more", "x")), Error::kInvalidArgument);
}

TEST_P(ConfigTest, KeepsWorkingThroughAMigration) {
  auto migration = StartMigration();
  int threads = 0;
  while (!migration.ready()) Must(leader.Set("threads", std::to_string(++threads)));
  Must(std::move(migration));
  Must(leader.Set("after", "yes"));
  cluster.RunUntilIdle();

  EXPECT_EQ(standby.Get("threads"), std::to_string(threads));
  EXPECT_EQ(standby.Get("after"), "yes");
  EXPECT_THAT(target.Read("/config")->value, HasSubstr("after"));
}

UNDER_BOTH_SCOPES(ConfigTest);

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
