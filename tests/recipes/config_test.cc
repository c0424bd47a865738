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

}  // namespace
}  // namespace metastore::testing
