// A move must not take away, unnoticed, what a running program depends on.
#include <metastore/metastore.h>

#include "core/json.h"
#include "core/path.h"
#include "tests/migration/fixture.h"

namespace metastore::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// The source has ordered sequences, and the target has not.
class CapabilitiesTest : public ::testing::Test, public Scene {
 protected:
  static constexpr Capability kOrder = Capability::kOrderedSequences;

  CapabilitiesTest() : Scene({Scope::kSession, Scope::kIdentity}) {}

  static Future<Written> Append(Client& client) {
    return client.store().Put("/log/e-", "", {.sequential = true});
  }
  static Options Requiring(Capability capability) {
    Options options;
    options.required_capabilities = {capability};
    return options;
  }
  static MigrationOptions DroppingOrder() {
    MigrationOptions options;
    options.drop_capabilities = {kOrder};
    return options;
  }
  static Match MemberWrites(const Client& client) {
    return Match().From(client).Puts().Within(std::string(internal::kMembersPath));
  }
  // The field of the one member record in `server`.
  static std::string NotedIn(const Server& server) {
    const std::vector<std::string> names = server.Children(internal::kMembersPath);
    EXPECT_EQ(names.size(), 1);
    const auto record = server.Read(internal::JoinPath(internal::kMembersPath, names.at(0)));
    return (*internal::Json::Parse(record->value))["capabilities"].Dump();
  }
  MigrationPlan Plan(const MigrationOptions& options = {}) {
    return migrator.Plan(target.url(), options).Get().value();
  }
};

TEST_F(CapabilitiesTest, InfoFollowsTheMove) {
  Store& store = AddReadyClient("app").store();
  EXPECT_TRUE(*store.Supports(kOrder).Get());
  EXPECT_TRUE(*store.Supports(Capability::kTransactions).Get());
  EXPECT_THAT(store.Info().Get()->forwarded_from, IsEmpty());
  ASSERT_OK(Migrate());
  cluster.RunUntilIdle();

  const StoreInfo info = *store.Info().Get();
  EXPECT_EQ(info.url, target.url());
  EXPECT_EQ(info.backend, "memory");
  EXPECT_THAT(info.forwarded_from, ElementsAre(source.url()));
  EXPECT_FALSE(info.capabilities.contains(kOrder));
}

TEST_F(CapabilitiesTest, AStoreThatLacksWhatIsRequiredDoesNotOpen) {
  const Options options = cluster.AddProcess("app").options(Requiring(kOrder));
  EXPECT_THAT(Connect(target.url(), options).Get(),
              FailsWith(Error::kUnsupported, "ordered_sequences, which memory:target lacks"));
  EXPECT_THAT(Open(target.url(), options)->Put("/a", "").Get(),
              FailsWith(Error::kUnsupported, "ordered_sequences"));
  EXPECT_EQ(target.Read("/a"), std::nullopt);
  ASSERT_OK(Connect(source.url(), options).Get());
}

TEST_F(CapabilitiesTest, ARequirementIsMetByTheStoreThatAUrlForwardsTo) {
  Client& app = cluster.AddClient("app", target.url(), Requiring(kOrder));
  EXPECT_EQ(ErrorOf(app.store().Ready().Get()), Error::kUnsupported);
  ASSERT_OK(MigratorOn(admin, target.url()).Start(source.url()).Get());
  EXPECT_TRUE(
      cluster.RunUntil([&] { return source.Children(internal::kMembersPath).size() == 1; }));
  ASSERT_OK(Append(app).Get());
}

TEST_F(CapabilitiesTest, AUseIsNotedOnceAndBeforeItsWriteWhichKeepsItsPlace) {
  Client& app = AddReadyClient("app");
  EXPECT_EQ(NotedIn(source), "[]");
  Interception note = cluster.Intercept(MemberWrites(app), Fault::kHoldRequest, {.times = 9});
  auto earlier = Append(app);
  auto both = WhenAll(std::move(earlier), Append(app));
  EXPECT_FALSE(both.WaitFor(std::chrono::seconds(1)));
  EXPECT_EQ(cluster.WriteCount(app), 0);
  note.Release();
  const auto [first, second] = *both.Get();
  EXPECT_LT(first->path, second->path);
  EXPECT_EQ(NotedIn(source), R"(["ordered_sequences"])");

  const Interception more = cluster.Intercept(MemberWrites(app), Fault::kNone);
  ASSERT_OK(Append(app).Get());
  EXPECT_EQ(more.count(), 0);
}

TEST_F(CapabilitiesTest, AUseOutlivesASessionThatEndsWhileItIsNoted) {
  Client& app = AddReadyClient("app");
  cluster.Intercept(MemberWrites(app), Fault::kHoldRequest);
  auto appended = Append(app);
  cluster.RunUntilIdle();
  cluster.ExpireSession(app);
  ASSERT_OK(appended.Get());
  EXPECT_EQ(NotedIn(source), R"(["ordered_sequences"])");
}

TEST_F(CapabilitiesTest, APlanNamesTheClientAndTheCapability) {
  Client& app = AddReadyClient("journal");
  auto lock = Mutex(AddReadyClient("locker").store(), "/lock").Lock().Get();
  ASSERT_OK(lock);
  EXPECT_THAT(Plan().blockers, IsEmpty());
  ASSERT_OK(Append(app).Get());

  EXPECT_THAT(Plan().blockers, ElementsAre(AllOf(HasSubstr("ordered_sequences"),
                                                 HasSubstr("journal"), Not(HasSubstr("locker")))));
  EXPECT_THAT(Migrate(), FailsWith(Error::kMigrationFailed, "--drop-capability ordered_sequences"));
  EXPECT_EQ(Phase(), MigrationPhase::kNotStarted);
  ASSERT_OK(app.store().Close().Get());
  ASSERT_OK(Migrate());
}

TEST_F(CapabilitiesTest, ARefusalWithANoteIsOneLine) {
  ASSERT_OK(Append(AddReadyClient("journal")).Get());
  ASSERT_OK(source.Put(MemberPath(0xabc), R"({"format":1,"name":"elder","host":"h","pid":1})",
                       {.ephemeral = true}));
  EXPECT_THAT(MessageOf(Migrate()),
              AllOf(HasSubstr("journal"), HasSubstr("elder"), Not(HasSubstr("\n"))));
}

TEST_F(CapabilitiesTest, WritesThroughALockCountAsUses) {
  target.traits().fences = false;
  auto lock = LockManager(AddReadyClient("app").store()).Acquire("/lock", "app").Get();
  EXPECT_THAT(Plan().blockers, IsEmpty());
  ASSERT_OK(lock->Put("/a", "").Get());
  EXPECT_THAT(Plan().blockers, ElementsAre(HasSubstr("guarded_writes, which is used by app")));
  ASSERT_OK(lock->Put("/log/e-", "", {.sequential = true}).Get());
  EXPECT_EQ(NotedIn(source), R"(["guarded_writes","ordered_sequences"])");
}

TEST_F(CapabilitiesTest, AnOperatorCanGiveACapabilityUp) {
  Client& app = AddReadyClient("user");
  ASSERT_OK(Append(app).Get());
  Client& strict = cluster.AddClient("strict", Requiring(kOrder));
  ASSERT_OK(strict.store().Put("/up", "", {.ephemeral = true}).Get());
  EXPECT_THAT(Plan().blockers, ElementsAre(AllOf(HasSubstr("user"), HasSubstr("strict"))));
  EXPECT_THAT(Plan(DroppingOrder()).notes, ElementsAre(HasSubstr("ordered_sequences")));

  ASSERT_OK(Migrate(DroppingOrder()));

  ASSERT_OK(Append(app).Get());
  EXPECT_THAT(Append(strict).Get(), FailsWith(Error::kUnsupported, "requires ordered_sequences"));
  EXPECT_EQ(target.Read("/up"), std::nullopt);
}

TEST_F(CapabilitiesTest, WhatTheSourceLacksTooBlocksNothing) {
  Client& app = AddReadyClient("app", target.url());
  ASSERT_OK(Append(app).Get());
  Server& third = cluster.AddServer("third", Scope::kIdentity);
  ASSERT_OK(MigratorOn(admin, target.url()).Start(third.url()).Get());
  ASSERT_OK(Append(app).Get());
}

TEST_F(CapabilitiesTest, AFirstUseAtAnyStepBeforeTheCommitFailsTheMove) {
  for (const MigrationPhase next :
       {MigrationPhase::kPreparation, MigrationPhase::kCopying, MigrationPhase::kCompleted}) {
    SCOPED_TRACE(Name(next));
    Client& app = AddReadyClient("before " + std::string(Name(next)));
    Halted halted = StartAndHaltBefore(next);
    auto appended = Append(app);
    cluster.RunUntilIdle();

    EXPECT_THAT(halted.Finish(), FailsWith(Error::kMigrationFailed, "use ordered_sequences"));
    EXPECT_THAT(Flag().reason, HasSubstr(app.name()));
    EXPECT_TRUE(source.Read(appended.Get().value().path));
    ASSERT_OK(app.store().Close().Get());
  }
}

TEST_F(CapabilitiesTest, AClientThatOpensInThePauseWithARequirementFailsTheMove) {
  Halted halted = StartAndHaltBefore(MigrationPhase::kCompleted);
  Client& app = cluster.AddClient("app", Requiring(kOrder));
  ASSERT_OK(Append(app).Get());
  EXPECT_THAT(halted.Finish(), FailsWith(Error::kMigrationFailed, "ordered_sequences"));
}

TEST_F(CapabilitiesTest, AFirstUseThroughALockInThePauseFailsTheMove) {
  auto lock = LockManager(AddReadyClient("app").store()).Acquire("/lock", "app").Get();
  Halted halted = StartAndHaltBefore(MigrationPhase::kCompleted);
  auto appended = lock->Put("/log/e-", "", {.sequential = true});
  cluster.RunUntilIdle();
  EXPECT_THAT(halted.Finish(), FailsWith(Error::kMigrationFailed, "ordered_sequences"));
  ASSERT_OK(appended.Get());
}

TEST_F(CapabilitiesTest, AFirstUseThatLosesTheRaceWithTheCommitIsRefused) {
  Client& app = AddReadyClient("app");
  Halted halted = StartAndHaltBefore(MigrationPhase::kCompleted);
  Interception veto =
      cluster.Intercept(Match().From(app).Puts().At(internal::kFlagPath), Fault::kHoldRequest);
  auto appended = Append(app);
  ASSERT_TRUE(cluster.RunUntil([&] { return veto.count() == 1; }));
  ASSERT_OK(halted.Finish());
  veto.Release();

  EXPECT_THAT(appended.Get(), FailsWith(Error::kUnsupported, "ordered_sequences"));
  EXPECT_THAT(target.Children("/log"), IsEmpty());
  ASSERT_OK(app.store().Put("/other", "").Get());
}

TEST_F(CapabilitiesTest, AUserThatWasAwayDuringTheMoveIsRefusedButANewClientIsNot) {
  Client& app = AddReadyClient("app");
  ASSERT_OK(Append(app).Get());
  cluster.Partition(app);
  cluster.ExpireSession(app);
  ASSERT_OK(Migrate());
  cluster.Heal(app);
  ASSERT_TRUE(
      cluster.RunUntil([&] { return target.Children(internal::kMembersPath).size() == 1; }));

  EXPECT_THAT(Append(app).Get(), FailsWith(Error::kUnsupported, "open the store again"));
  ASSERT_OK(Append(cluster.AddClient("restarted")).Get());
}

TEST_F(CapabilitiesTest, AFirstUseDuringAMoveThatKeepsItIsNotedInTheTarget) {
  Client& app = AddReadyClient("app");
  Server& alike = cluster.AddServer("alike", Scope::kSession);
  Interception hold = cluster.Intercept(Entering(MigrationPhase::kCompleted), Fault::kHoldRequest);
  auto report = migrator.Start(alike.url());
  ASSERT_TRUE(cluster.RunUntil([&] { return hold.count() == 1; }));
  auto appended = Append(app);
  cluster.RunUntilIdle();
  hold.Release();

  ASSERT_OK(report.Get());
  EXPECT_TRUE(alike.Read(appended.Get().value().path));
  EXPECT_EQ(NotedIn(alike), R"(["ordered_sequences"])");
}

TEST_F(CapabilitiesTest, APlanWarnsOfAClientThatCannotTell) {
  ASSERT_OK(AddReadyClient("current").store().Put("/a", "").Get());
  EXPECT_THAT(Plan().notes, IsEmpty());
  ASSERT_OK(source.Put(MemberPath(0xabc), R"({"format":1,"name":"elder","host":"h","pid":1})",
                       {.ephemeral = true}));
  EXPECT_THAT(Plan().notes, Contains(AllOf(HasSubstr("0.1.0"), HasSubstr("ordered_sequences"),
                                           HasSubstr("elder"), Not(HasSubstr("current")))));
}

TEST_F(CapabilitiesTest, AnOldClientBlocksAMoveThatWouldStopTheGuardedWritesOfOthers) {
  ASSERT_OK(source.Put(MemberPath(0xabc), R"({"format":1,"name":"elder","host":"h","pid":1})",
                       {.ephemeral = true}));
  auto lock = LockManager(AddReadyClient("app").store()).Acquire("/lock", "app").Get();
  ASSERT_OK(lock->Put("/a", "").Get());
  EXPECT_THAT(Plan().blockers, Contains(AllOf(HasSubstr("guarded_writes, which is used by app"),
                                              HasSubstr("upgrade elder"))));
}

TEST(CapabilityNameTest, IsReadAsPeopleTypeIt) {
  for (const char* name : {"ordered_sequences", "ordered-sequences", " ORDERED_Sequences\r"}) {
    EXPECT_EQ(ParseCapability(name).value_or(Capability::kGuardedWrites),
              Capability::kOrderedSequences)
        << name;
  }
}

TEST_P(MigrationTest, AListingGoesOnInTheTarget) {
  Store& store = AddReadyClient("app").store();
  for (const char* name : {"a", "b", "c", "d"})
    ASSERT_OK(source.Put(std::string("/p/") + name, ""));
  const ListCursor rest = *store.List("/p", {.limit = 1}).Get()->next;
  ASSERT_OK(Migrate());
  ASSERT_OK(store.Delete("/p/b").Get());
  ASSERT_OK(store.Put("/p/c", "new").Get());

  const ListPage page = *store.List(rest).Get();

  ASSERT_EQ(page.children.size(), 2);
  EXPECT_EQ(page.children[0].record->value, "new");
  EXPECT_EQ(page.children[1].name, "d");
  ASSERT_OK(store.Delete("/p/d", {.if_version = page.children[1].record->stat.version}).Get());
}

}  // namespace
}  // namespace metastore::testing
