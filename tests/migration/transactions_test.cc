// Transactions on the simulator: their limit, their order among other calls, faults, and moves.
#include <metastore/metastore.h>

#include "tests/migration/fixture.h"

namespace metastore::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class TransactionsTest : public ::testing::Test, public Scene {
 protected:
  TransactionsTest() : Scene({Scope::kSession, Scope::kSession}) {}

  static Transaction Both(const std::string& value) {
    return Transaction().Put("/a", value).Put("/b", value);
  }
  std::string ValuesIn(const Server& server) const {
    return ValueIn(server, "/a") + ValueIn(server, "/b");
  }
  Interception Catch(Fault fault) { return cluster.Intercept(Match().Commits(), fault); }

  Client& app = AddReadyClient("app");
  Store& store = app.store();
};

TEST_F(TransactionsTest, OneThatBreaksTheLimitOrARuleIsNotSent) {
  const Interception sent = cluster.Intercept(Match().From(app).Writes(), Fault::kNone);
  Transaction many;
  for (std::size_t i = 0; i <= kMaxTransactionOperations; ++i) many.Check("/a");
  EXPECT_THAT(store.Commit(many).Get(), FailsWith(Error::kInvalidArgument, "40 operations"));
  EXPECT_THAT(store.Commit(Both(std::string(kMaxTransactionBytes / 2 - 1, 'x'))).Get(),
              FailsWith(Error::kInvalidArgument, "1,000,002"));

  const auto first = [] { return Transaction().Delete("/d").Put("/e", "", {.ephemeral = true}); };
  for (const Transaction& transaction : {
           first().Put("/d", ""),
           first().Delete("/e"),
           first().Put("/d/below/it", ""),
           first().Put("/e/", "", {.sequential = true}),
           first().Put("no-slash", ""),
           first().Delete("/"),
           first().Check("/.metastore/members"),
           first().Check("/a", {.if_absent = true, .if_version = Version(1)}),
       }) {
    const absl::Status status = store.Commit(transaction).Get().status();
    EXPECT_EQ(ErrorOf(status), Error::kInvalidArgument) << status;
    EXPECT_EQ(FailedOperation(status), 2) << status;
  }
  for (const char* path : {"/q/n-0000000000", "/q/n-0000000007/below"}) {
    const auto both = Transaction().Put(path, "").Put("/q/n-", "", {.sequential = true});
    EXPECT_THAT(store.Commit(both).Get(), FailsWith(Error::kInvalidArgument, "sequential put"));
  }
  EXPECT_EQ(sent.count(), 0);
}

TEST_F(TransactionsTest, ItKeepsItsPlaceOnEachOfItsPaths) {
  Interception first = cluster.Intercept(Match().Puts().At("/a"), Fault::kHoldRequest);
  auto before = store.Put("/a", "1");
  cluster.RunUntilIdle();
  auto commit = store.Commit(Both("2"));
  auto read = store.Get("/b", {.fresh = true});
  auto after = store.Put("/b", "3");
  auto crossed = store.Commit(Transaction().Check("/b").Put("/a", "4"));
  ASSERT_OK(store.Put("/unrelated", "").Get());
  cluster.RunUntilIdle();
  EXPECT_EQ(ValuesIn(source), "(absent)(absent)");

  first.Release();
  ASSERT_OK(crossed.Get());
  EXPECT_THAT(read.Get()->value().value, ::testing::AnyOf("2", "3"));
  EXPECT_EQ(ValuesIn(source), "43");
}

TEST_F(TransactionsTest, OneThatTimesOutWhileItWaitsFreesItsOtherPaths) {
  Interception first = cluster.Intercept(Match().Puts().At("/a"), Fault::kHoldRequest);
  auto before = store.Put("/a", "1");
  auto commit = store.Commit(Both("2"), {.timeout = std::chrono::seconds(1)});
  auto after = store.Put("/b", "3");
  EXPECT_EQ(ErrorOf(commit.Get()), Error::kTimeout);
  ASSERT_OK(after.Get());
  first.Release();
  ASSERT_OK(before.Get());
  EXPECT_EQ(ValuesIn(source), "13");
}

TEST_F(TransactionsTest, OneThatTimesOutInFlightIsNotOvertaken) {
  Interception held = Catch(Fault::kHoldRequest);
  EXPECT_EQ(ErrorOf(store.Commit(Both("1"), {.timeout = std::chrono::seconds(1)}).Get()),
            Error::kOutcomeUnknown);
  auto after = store.Put("/b", "2");
  EXPECT_FALSE(after.WaitFor(std::chrono::seconds(1)));
  held.Release();
  ASSERT_OK(after.Get());
  EXPECT_EQ(ValuesIn(source), "12");
}

TEST_F(TransactionsTest, ALostReplyIsUnknownAndOnlyARefusalIsTriedAgain) {
  const Interception sent = cluster.Intercept(Match().Commits(), Fault::kNone, {.times = 9});
  Catch(Fault::kLoseReply);
  const absl::Status lost = store.Commit(Both("1")).Get().status();
  EXPECT_EQ(ErrorOf(lost), Error::kOutcomeUnknown);
  EXPECT_EQ(FailedOperation(lost), std::nullopt);
  EXPECT_EQ(sent.count(), 1);
  EXPECT_EQ(ValuesIn(source), "11");

  Catch(Fault::kFail);
  ASSERT_OK(store.Commit(Both("2")).Get());
  EXPECT_EQ(sent.count(), 3);
}

TEST_F(TransactionsTest, ADelayedGuardedOneDoesNotApplyUnderTheNextHolder) {
  const auto lock = Mutex(store, "/mutex").Lock().Get();
  Interception held = Catch(Fault::kHoldRequest);
  auto commit = lock->Commit(Both("late"));
  ASSERT_TRUE(cluster.RunUntil([&] { return held.count() == 1; }));
  ASSERT_OK(source.Delete("/mutex/" + source.Children("/mutex").at(0)));
  const auto taken = Mutex(AddReadyClient("rival").store(), "/mutex").Lock().Get();
  ASSERT_OK(taken);
  held.Release();
  EXPECT_EQ(ErrorOf(commit.Get()), Error::kFenced);
  EXPECT_EQ(ValuesIn(source), "(absent)(absent)");
}

TEST_F(TransactionsTest, AMoveWaitsForOneInFlight) {
  ASSERT_OK(store.Commit(Both("1")).Get());
  Interception held = Catch(Fault::kHoldRequest);
  auto commit = store.Commit(Both("2"));
  auto move = migrator.Start(target.url());
  ASSERT_TRUE(cluster.RunUntil([&] { return Phase() == MigrationPhase::kPreparation; }));
  cluster.Advance(std::chrono::seconds(1));
  EXPECT_EQ(Phase(), MigrationPhase::kPreparation);
  held.Release();
  ASSERT_OK(commit.Get());
  ASSERT_OK(move.Get());
  EXPECT_EQ(ValuesIn(target), "22");
}

TEST_F(TransactionsTest, VersionsLocksAndEphemeralRecordsFromBeforeAMoveCarryOver) {
  const auto lock = Mutex(store, "/mutex").Lock().Get();
  ASSERT_OK(store.Commit(Both("0")).Get());
  const auto made = *store.Commit(Both("1").Put("/e", "e", {.ephemeral = true})).Get();
  const Version changed = store.Put("/c", "1").Get()->stat.version;
  ASSERT_OK(store.Put("/c", "2").Get());
  Transaction next;
  next.Put("/a", "2", {.if_version = made[0].stat.version})
      .Check("/b", {.if_version = made[1].stat.version});

  Halted move = StartAndHaltBefore(MigrationPhase::kCompleted);
  auto stale = store.Commit(Transaction(next).Delete("/c", {.if_version = changed}));
  auto guarded = lock->Commit(next);
  ASSERT_OK(move.Finish());
  const absl::Status refused = stale.Get().status();
  EXPECT_EQ(ErrorOf(refused), Error::kBadVersion);
  EXPECT_EQ(FailedOperation(refused), 2);
  const auto results = guarded.Get();
  ASSERT_OK(results);
  EXPECT_EQ(results->front().stat.version, store.Get("/a").Get()->value().stat.version);
  EXPECT_EQ(ValuesIn(source), "11");
  EXPECT_EQ(ValuesIn(target), "21");
  EXPECT_EQ(target.OwnerOf("/e"), "app");
}

TEST_F(TransactionsTest, UsingThemBlocksAMoveToAStoreWithoutThem) {
  const Server& oxia = cluster.AddServer("oxia", Scope::kIdentity);
  const auto lock = Mutex(store, "/mutex").Lock().Get();
  EXPECT_THAT(migrator.Plan(oxia.url()).Get()->blockers, ::testing::IsEmpty());
  ASSERT_OK(lock->Commit(Both("1")).Get());
  EXPECT_THAT(migrator.Plan(oxia.url()).Get()->blockers, ElementsAre(HasSubstr("transactions")));

  MigrationOptions options;
  options.drop_capabilities = {Capability::kTransactions};
  ASSERT_OK(migrator.Start(oxia.url(), options).Get());
  EXPECT_EQ(ErrorOf(store.Commit(Both("2")).Get()), Error::kUnsupported);
  EXPECT_EQ(ErrorOf(lock->Commit(Both("2")).Get()), Error::kUnsupported);
  EXPECT_EQ(ValuesIn(oxia), "11");
}

TEST_F(TransactionsTest, ASessionWithoutAMemberRecordSendsNone) {
  ASSERT_OK(store.Commit(Both("1")).Get());
  source.SetRoom(Room::kNoSessions);
  const Store& late = AddReadyClient("late").store();
  EXPECT_EQ(ErrorOf(late.Commit(Transaction().Delete("/a")).Get()), Error::kOverloaded);
  ASSERT_OK(store.Commit(Transaction().Delete("/a").Check("/b")).Get());
}

}  // namespace
}  // namespace metastore::testing
