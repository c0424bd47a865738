// The cache and the table view.
#include <map>
#include <vector>

#include "tests/recipes/fixture.h"

namespace metastore::testing {
namespace {

struct NumberSerializer {
  static absl::StatusOr<std::string> Encode(int value) { return std::to_string(value); }
  static absl::StatusOr<int> Decode(const std::string& bytes) { return std::stoi(bytes); }
};

using Numbers = Cache<int, NumberSerializer>;

absl::StatusOr<int> Increment(const int* current) { return current ? *current + 1 : 1; }

class CacheTest : public RecipeTest {
 protected:
  int Read(const std::string& path) {
    const Numbers::Entry entry = Must(cache.Get(path));
    return entry ? entry->value : kAbsent;
  }
  std::vector<std::string> List(const std::string& path) { return *Must(cache.Children(path)); }

  static constexpr int kAbsent = -1;
  Numbers cache = Must(Numbers::Open(alice.store(), "/n"));
};

TEST_P(CacheTest, AsksOnceForARecordAnAbsenceAndAListing) {
  OutsiderPuts("/n/a", "1");
  cluster.RunUntilIdle();
  auto reads =
      cluster.Intercept(Match().Within("/n"), Fault::kNone, {.times = InterceptOptions::kAlways});

  auto first = cache.Get("/n/a");
  for (int round = 0; round < 3; ++round) {
    EXPECT_EQ(Read("/n/a"), 1);
    EXPECT_EQ(Read("/n/b"), kAbsent);
    EXPECT_THAT(List("/n"), ElementsAre("a"));
  }

  EXPECT_EQ(reads.count(), 3);
  EXPECT_TRUE(cache.Get("/n/a").ready());
  EXPECT_EQ(cache.GetIfCached("/n/b"), std::optional<Numbers::Entry>(nullptr));
  EXPECT_EQ(cache.GetIfCached("/n/c"), std::nullopt);
}

TEST_P(CacheTest, FollowsAnotherClientsCreateUpdateAndDelete) {
  EXPECT_EQ(Read("/n/a"), kAbsent);
  for (const int value : {1, 2}) {
    OutsiderPuts("/n/a", std::to_string(value));
    cluster.RunUntilIdle();
    EXPECT_EQ(Read("/n/a"), value);
  }
  OutsiderDeletes("/n/a");
  cluster.RunUntilIdle();
  EXPECT_EQ(Read("/n/a"), kAbsent);
}

TEST_P(CacheTest, ShowsItsStoresWritesBeforeTheirEventsArrive) {
  cluster.HoldNotifications(alice);
  EXPECT_EQ(Read("/n/a/b"), kAbsent);
  EXPECT_THAT(List("/n"), IsEmpty());

  Must(alice.store().Put("/n/a/b", "1"));
  EXPECT_EQ(Read("/n/a/b"), 1);
  EXPECT_THAT(List("/n"), ElementsAre("a"));
  Must(cache.Put("/n/a/b", 2));
  EXPECT_EQ(Read("/n/a/b"), 2);
  Must(cache.Delete("/n/a/b"));
  EXPECT_EQ(Read("/n/a/b"), kAbsent);
}

TEST_P(CacheTest, ListsAChildOfAPathThatItDeletedAndAnotherClientMadeAgain) {
  Must(cache.Put("/n/a", 1));
  EXPECT_THAT(List("/n/a"), IsEmpty());
  Must(cache.Delete("/n/a"));
  EXPECT_THAT(List("/n/a"), IsEmpty());

  Must(bob.store().Put("/n/a/child", "2"));
  cluster.RunUntilIdle();

  EXPECT_THAT(List("/n/a"), ElementsAre("child"));
  EXPECT_EQ(Read("/n/a"), kAbsent) << "an implied parent is not a corrupt record";
}

TEST_P(CacheTest, DiscardsALoadThatAChangeOvertook) {
  OutsiderPuts("/n/a", "1");
  cluster.RunUntilIdle();
  auto slow =
      Await(Match().Gets().At("/n/a"), Fault::kHoldReply, [&] { cache.Get("/n/a").Detach(); });
  OutsiderPuts("/n/a", "2");
  cluster.Advance(10ms);

  slow.Release();
  cluster.RunUntilIdle();

  EXPECT_EQ(Read("/n/a"), 2);
}

TEST_P(CacheTest, DoesNotJoinALoadThatAChangeOvertook) {
  OutsiderPuts("/n/a", "1");
  cluster.RunUntilIdle();
  auto slow =
      Await(Match().Gets().At("/n/a"), Fault::kHoldReply, [&] { cache.Get("/n/a").Detach(); });
  Must(cache.Put("/n/a", 2));

  auto later = cache.Get("/n/a");
  cluster.Advance(10ms);
  slow.Release();

  EXPECT_EQ(Must(std::move(later))->value, 2);
}

TEST_P(CacheTest, AReadDoesNotInheritAnotherCallersTimeout) {
  OutsiderPuts("/n/a", "1");
  cluster.RunUntilIdle();
  auto slow = Await(Match().Gets().At("/n/a"), Fault::kHoldReply,
                    [&] { cache.Get("/n/a", {.timeout = 100ms}).Detach(); });

  auto patient = cache.Get("/n/a");
  cluster.Advance(1s);
  slow.Release();

  EXPECT_EQ(Must(std::move(patient))->value, 1);
}

TEST_P(CacheTest, AListenerReadsAValueAtLeastAsNewAsItsEvent) {
  OutsiderPuts("/m/a", "0");
  std::optional<Numbers> younger;
  std::vector<int> seen;
  cluster.RunUntilIdle();
  const auto watch = Must(alice.store().Watch("/m", [&](const Event& event) {
    if (event.path == "/m/a") seen.push_back(Must(younger->Get("/m/a"))->value);
  }));
  younger = Must(Numbers::Open(alice.store(), "/m"));
  Must(younger->Get("/m/a"));

  for (const char* value : {"1", "2", "3"}) {
    OutsiderPuts("/m/a", value);
    cluster.RunUntilIdle();
  }

  EXPECT_THAT(seen, ElementsAre(1, 2, 3));
}

TEST_P(CacheTest, ReadsAgainAfterEventsWereLost) {
  EXPECT_EQ(Read("/n/a"), kAbsent);
  cluster.DropNotifications(alice);
  OutsiderPuts("/n/a", "1");
  cluster.RestoreNotifications(alice);
  cluster.RunUntilIdle();

  EXPECT_EQ(Read("/n/a"), 1);
}

TEST_P(CacheTest, AFreshListingIncludesWhatALaggingReplicaLacks) {
  cluster.LagReads(alice);
  EXPECT_THAT(List("/n"), IsEmpty());
  Must(bob.store().Put("/n/a", "1"));
  EXPECT_THAT(List("/n"), IsEmpty());

  EXPECT_THAT(*Must(cache.Children("/n", {.fresh = true})), ElementsAre("a"));
  EXPECT_THAT(List("/n"), ElementsAre("a"));
}

TEST_P(CacheTest, AnswersDuringAShortOutageButNotOnceTheSessionMayBeGone) {
  Must(cache.Put("/n/a", 1));
  cluster.RunUntilIdle();
  EXPECT_EQ(Read("/n/a"), 1);
  cluster.Partition(alice);
  cluster.Advance(1s);
  EXPECT_NE(cache.GetIfCached("/n/a"), std::nullopt);

  // Paused, the store cannot even notice: the reader's own look at the clock must do.
  cluster.Pause(alice);
  cluster.Advance(1min);
  EXPECT_EQ(cache.GetIfCached("/n/a"), std::nullopt);

  OutsiderPuts("/n/a", "2");
  cluster.Resume(alice);
  cluster.Heal(alice);
  EXPECT_EQ(Read("/n/a"), 2);
}

TEST_P(CacheTest, AnswersNothingOnceTheStoreIsClosed) {
  EXPECT_EQ(Read("/n/a"), kAbsent);
  Must(alice.store().Close());

  EXPECT_EQ(Outcome(cache.Get("/n/a")), Error::kClosed);
  EXPECT_EQ(Outcome(cache.Update("/n/a", Increment)), Error::kClosed);
}

TEST_P(CacheTest, StaysWithinItsBytesAndKeepsWhatIsInUse) {
  for (int i = 0; i < 50; ++i) OutsiderPuts("/big/" + std::to_string(i), std::string(1000, 'x'));
  OutsiderPuts("/big/huge", std::string(20'000, 'x'));
  const auto small = Must(Cache<std::string>::Open(alice.store(), "/big", {.max_bytes = 10'000}));
  Must(small.Get("/big/0"));

  for (int i = 1; i < 50; ++i) {
    ASSERT_NE(small.GetIfCached("/big/0"), std::nullopt);
    Must(small.Get("/big/" + std::to_string(i)));
    ASSERT_LE(small.bytes(), 10'000U);
  }

  EXPECT_EQ(small.GetIfCached("/big/1"), std::nullopt);
  EXPECT_EQ(Must(small.Get("/big/huge"))->value.size(), 20'000U);
  EXPECT_NE(small.GetIfCached("/big/49"), std::nullopt);
}

TEST_P(CacheTest, NamesACorruptRecordAndLeavesItAlone) {
  OutsiderPuts("/n/a", "seven");

  const auto read = cache.Get("/n/a").Get();
  EXPECT_EQ(ErrorOf(read), Error::kCorrupt);
  EXPECT_THAT(MessageOf(read.status()), HasSubstr("/n/a"));
  EXPECT_EQ(Outcome(cache.Update("/n/a", Increment)), Error::kCorrupt);
  EXPECT_EQ(cluster.Read("/n/a")->value, "seven");
}

TEST_P(CacheTest, RefusesPathsThatItCouldNotKeepUpToDate) {
  EXPECT_EQ(Outcome(cache.Get("/neighbour")), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(cache.Get("/n//a")), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(cache.Put("/neighbour", 1)), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(Numbers::Open(alice.store(), "/.metastore")), Error::kInvalidArgument);

  const auto all = Must(Numbers::Open(alice.store(), "/"));
  EXPECT_THAT(*Must(all.Children("/")), IsEmpty());
}

TEST_P(CacheTest, RacingIncrementsAllCount) {
  std::vector<Future<Numbers::Entry>> updates;
  std::vector<Numbers> caches;
  for (int i = 0; i < 5; ++i) {
    caches.push_back(Must(Numbers::Open(cluster.AddClient("c" + std::to_string(i)).store(), "/n")));
  }
  for (int round = 0; round < 20; ++round) {
    for (const Numbers& each : caches) updates.push_back(each.Update("/n/sum", Increment));
  }

  std::set<int> results;
  for (auto& update : updates) results.insert(Must(std::move(update))->value);
  EXPECT_EQ(results.size(), 100U);
  EXPECT_EQ(cluster.Read("/n/sum")->value, "100");
}

TEST_P(CacheTest, AnUpdateWhoseReplyIsLostIsNotAppliedAgain) {
  for (const char* expected : {"1", "2"}) {
    cluster.DropNextReply(alice);
    EXPECT_EQ(Outcome(cache.Update("/n/sum", Increment)), Error::kOutcomeUnknown);
    EXPECT_EQ(cluster.Read("/n/sum")->value, expected);
  }
}

TEST_P(CacheTest, AnUpdateWhoseRequestIsDelayedAppliesOnce) {
  Must(cache.Put("/n/sum", 1));
  auto late = cluster.Intercept(Match().Puts().At("/n/sum"), Fault::kLandLate);

  EXPECT_EQ(Must(cache.Update("/n/sum", Increment))->value, 2);
  late.Release();
  cluster.RunUntilIdle();

  EXPECT_EQ(cluster.Read("/n/sum")->value, "2");
}

TEST_P(CacheTest, AnUpdateThatFailsOrThrowsWritesNothingAndHoldsUpNoOther) {
  auto refused =
      cache.Update("/n/a", [](const int*) { return MakeError(Error::kCancelled, "no"); });
  auto thrown = cache.Update("/n/a", [](const int*) -> int { throw std::runtime_error("no"); });

  EXPECT_EQ(Must(cache.Update("/n/a", Increment))->value, 1);
  EXPECT_EQ(Outcome(std::move(refused)), Error::kCancelled);
  EXPECT_EQ(Outcome(std::move(thrown)), Error::kInternal);
}

TEST_P(CacheTest, AnUpdateThatAlwaysLosesGivesUpAtItsDeadline) {
  cluster.Intercept(Match().Puts().At("/n/a"), Fault::kFail,
                    {.times = InterceptOptions::kAlways, .error = Error::kBadVersion});
  const Time start = cluster.Now();

  EXPECT_EQ(Outcome(cache.Update("/n/a", Increment)), Error::kTimeout);
  EXPECT_LT(cluster.Now() - start, 31s);
}

TEST_P(CacheTest, LosesNoUpdateToAMigration) {
  Must(cache.Put("/n/other", 1));
  EXPECT_EQ(Read("/n/other"), 1);
  auto migration = StartMigration();
  int updates = 0;
  while (!migration.ready()) ASSERT_EQ(Must(cache.Update("/n/sum", Increment))->value, ++updates);
  Must(std::move(migration));

  EXPECT_EQ(Must(cache.Update("/n/sum", Increment))->value, ++updates);
  EXPECT_EQ(target.Read("/n/sum")->value, std::to_string(updates));
  EXPECT_EQ(Read("/n/other"), 1);
  Must(bob.store().Put("/n/other", "2"));
  cluster.RunUntilIdle();
  EXPECT_EQ(Read("/n/other"), 2);
}

UNDER_BOTH_SCOPES(CacheTest);

using Table = TableView<int, NumberSerializer>;

class TableViewTest : public RecipeTest {
 protected:
  void Open() {
    view = Must(Table::Open(alice.store(), "/t"));
    subscription = view->OnChange([this](const std::string& path, const Table::Entry& now) {
      changes.push_back(path + "=" + (now ? std::to_string(now->value) : "gone"));
    });
    cluster.RunUntilIdle();
  }

  std::vector<std::string> TakeChanges() {
    std::ranges::sort(changes);
    return std::exchange(changes, {});
  }

  std::vector<std::string> changes;
  std::optional<Table> view;
  Subscription subscription;
};

TEST_P(TableViewTest, StartsFullAndFollowsChangesAtAnyDepth) {
  OutsiderPuts("/t", "0");
  OutsiderPuts("/t/a", "1");
  OutsiderPuts("/t/x/y/b", "2");
  OutsiderPuts("/table", "3");
  Open();
  EXPECT_THAT(TakeChanges(), ElementsAre("/t/a=1", "/t/x/y/b=2"));

  OutsiderDeletes("/t/a");
  OutsiderPuts("/t/x/y/b", "4");
  OutsiderPuts("/t/z/c", "5");
  cluster.RunUntilIdle();

  EXPECT_THAT(TakeChanges(), ElementsAre("/t/a=gone", "/t/x/y/b=4", "/t/z/c=5"));
  EXPECT_EQ(view->Entries().size(), 2U);
  EXPECT_EQ(view->Get("/t/z/c")->value, 5);
  EXPECT_THAT(view->Problems(), IsEmpty());
}

TEST_P(TableViewTest, ReportsJustTheDifferencesAfterAnOutage) {
  for (const char* path : {"/t/kept", "/t/changed", "/t/deep/deleted"}) OutsiderPuts(path, "1");
  Open();
  TakeChanges();

  cluster.Partition(alice, Outage::kReported);
  OutsiderPuts("/t/changed", "2");
  OutsiderPuts("/t/created", "3");
  OutsiderDeletes("/t/deep/deleted");
  Settle();
  EXPECT_EQ(view->Get("/t/changed")->value, 1);
  cluster.Heal(alice);
  Settle();

  EXPECT_THAT(TakeChanges(), ElementsAre("/t/changed=2", "/t/created=3", "/t/deep/deleted=gone"));
}

TEST_P(TableViewTest, RetriesAReadThatFailsWithNoEventToFollow) {
  Open();
  cluster.Intercept(Match().Gets().At("/t/a"), Fault::kFail,
                    {.times = 3, .error = Error::kInternal});
  OutsiderPuts("/t/a", "1");
  Settle();

  EXPECT_THAT(TakeChanges(), ElementsAre("/t/a=1"));
}

TEST_P(TableViewTest, OneForbiddenRecordDoesNotHoldUpTheOthers) {
  Open();
  cluster.Intercept(Match().Gets().At("/t/a"), Fault::kFail,
                    {.times = InterceptOptions::kAlways, .error = Error::kPermissionDenied});
  OutsiderPuts("/t/a", "1");
  OutsiderPuts("/t/b", "2");
  cluster.Advance(10s);

  EXPECT_THAT(TakeChanges(), ElementsAre("/t/b=2"));
  EXPECT_EQ(Outcome(view->Refresh()), Error::kPermissionDenied);
}

TEST_P(TableViewTest, RefreshSeesPastALaggingReplica) {
  Open();
  cluster.LagReads(alice);
  Must(bob.store().Put("/t/a", "1"));

  Must(view->Refresh());

  EXPECT_EQ(view->Get("/t/a")->value, 1);
}

TEST_P(TableViewTest, LoadsMoreThanOneBatchCanCarry) {
  cluster.server().traits().max_batch_operations = 7;
  for (int i = 0; i < 1200; ++i) OutsiderPuts("/t/" + std::to_string(i), std::to_string(i));
  Open();

  EXPECT_EQ(view->Entries().size(), 1200U);
  EXPECT_EQ(changes.size(), 1200U);
}

TEST_P(TableViewTest, ACorruptRecordKeepsItsLastValueUntilItIsRepaired) {
  OutsiderPuts("/t/a", "1");
  Open();
  TakeChanges();

  OutsiderPuts("/t/a", "one");
  OutsiderPuts("/t/b", "two");
  cluster.RunUntilIdle();
  EXPECT_EQ(view->Get("/t/a")->value, 1);
  EXPECT_EQ(view->Get("/t/b"), nullptr);
  EXPECT_EQ(ErrorOf(view->Problems().at("/t/a")), Error::kCorrupt);
  EXPECT_THAT(TakeChanges(), IsEmpty());

  OutsiderPuts("/t/a", "3");
  OutsiderDeletes("/t/b");
  cluster.RunUntilIdle();
  EXPECT_THAT(TakeChanges(), ElementsAre("/t/a=3"));
  EXPECT_THAT(view->Problems(), IsEmpty());
}

TEST_P(TableViewTest, AListenerThatThrowsMissesNothingAndACancelledOneHearsNothing) {
  for (const char* path : {"/t/a", "/t/b", "/t/c"}) OutsiderPuts(path, "1");
  Open();
  int calls = 0;
  Subscription throwing;
  throwing = view->OnChange([&](const auto&, const auto&) {
    if (++calls == 2) throwing.Cancel();
    throw std::runtime_error("oops");
  });
  cluster.RunUntilIdle();

  EXPECT_EQ(calls, 2);
}

TEST_P(TableViewTest, StopsReadingOnceItIsDropped) {
  Open();
  view.reset();
  cluster.RunUntilIdle();
  auto reads = cluster.Intercept(Match().From(alice).Within("/t"), Fault::kNone);
  OutsiderPuts("/t/a", "1");
  Settle();

  EXPECT_EQ(reads.count(), 0);
}

TEST_P(TableViewTest, FailsToOpenWithinTheTimeoutWhileTheServerIsDown) {
  cluster.server().Stop();
  const Time start = cluster.Now();

  EXPECT_EQ(Outcome(Table::Open(alice.store(), "/t")), Error::kUnavailable);
  EXPECT_LT(cluster.Now() - start, 31s);
}

TEST_P(TableViewTest, AMigrationIsNoChangeAndItsVersionsStillWork) {
  OutsiderPuts("/t/a", "1");
  Open();
  TakeChanges();

  Migrate();
  EXPECT_THAT(TakeChanges(), IsEmpty());

  Must(bob.store().Put("/t/a", "2", {.if_version = view->Get("/t/a")->stat.version}));
  cluster.RunUntilIdle();
  EXPECT_THAT(TakeChanges(), ElementsAre("/t/a=2"));
}

UNDER_BOTH_SCOPES(TableViewTest);

}  // namespace
}  // namespace metastore::testing
