#include <stop_token>
#include <vector>

#include "tests/recipes/fixture.h"

namespace metastore::testing {
namespace {

class JournalTest : public RecipeTest {
 protected:
  static Journal Open(Client& client) { return Must(Journal::Open(client.store(), "/log")); }
  static std::string EntryPath(int number) {
    const std::string digits = std::to_string(number);
    return "/log/entries/" + std::string(19 - digits.size(), '0') + digits;
  }
  Match AlicesEntries() { return Match().From(alice).Puts().Within("/log/entries"); }

  static std::vector<std::string> ValuesFrom(const Journal& journal, std::uint64_t from) {
    std::vector<std::string> values;
    while (true) {
      const auto records = Must(journal.Read(from, {.wait = 0s}));
      if (records.empty()) return values;
      for (const JournalRecord& record : records) {
        EXPECT_EQ(record.position, from++);
        values.push_back(record.value);
      }
    }
  }

  const Journal mine = Open(alice);
  const Journal theirs = Open(bob);
};

TEST_P(JournalTest, AppendsThatWaitTogetherShareAnEntry) {
  std::vector<Future<std::uint64_t>> appends;
  for (int i = 0; i < 100; ++i) appends.push_back(mine.Append(std::to_string(i)));
  for (std::uint64_t i = 0; i < 100; ++i) EXPECT_EQ(Must(std::move(appends[i])), i);

  EXPECT_EQ(cluster.WriteCount(alice, "/log/entries"), 2);
  EXPECT_THAT(ValuesFrom(theirs, 97), ElementsAre("97", "98", "99"));
  EXPECT_EQ(Must(theirs.Bounds()), (JournalBounds{0, 100}));
}

TEST_P(JournalTest, FindsEveryPositionOfALongJournal) {
  for (int i = 0; i < 150; ++i) Must(mine.Append(std::to_string(i)));

  for (int i = 149; i >= 0; --i) EXPECT_EQ(Must(theirs.Read(i)).front().value, std::to_string(i));
  EXPECT_EQ(Must(theirs.Append("next")), 150U);
}

TEST_P(JournalTest, OpensRecordsOfFormat1) {
  OutsiderPuts("/log/start", R"({"format":1,"generation":2,"journal":7,"first":11,"entry":3})");
  OutsiderPuts(EntryPath(3), R"({"format":1,"journal":7,"first":10,"sizes":[1,0,3],)"
                             R"("writers":[{"id":9,"entry":3}]})"
                             "\nab\nc");

  EXPECT_EQ(Must(mine.Append("d")), 13U);
  EXPECT_THAT(ValuesFrom(theirs, 11), ElementsAre("", "b\nc", "d"));
}

TEST_P(JournalTest, AReaderWaitsForAnAppendThroughALongOutage) {
  auto reading = mine.Read(0);
  cluster.RunUntilIdle();
  cluster.Partition(alice);
  Must(theirs.Append("a"));
  Settle();
  EXPECT_FALSE(reading.ready());

  cluster.Heal(alice);
  EXPECT_THAT(Must(std::move(reading)), ElementsAre(JournalRecord{0, "a"}));
}

TEST_P(JournalTest, AWaitEndsWithItsLimitACancelOrTheStore) {
  EXPECT_THAT(Must(mine.Read(0, {.wait = 1s})), IsEmpty());

  std::stop_source stop;
  auto cancelled = mine.Read(0, {}, stop.get_token());
  auto closed = mine.Read(0);
  cluster.RunUntilIdle();
  stop.request_stop();
  EXPECT_EQ(Outcome(std::move(cancelled)), Error::kCancelled);
  Must(alice.store().Close());
  EXPECT_EQ(Outcome(std::move(closed)), Error::kClosed);
}

TEST_P(JournalTest, AnAppendWithoutAnAnswerIsStoredOnce) {
  std::uint64_t position = 0;
  for (const Fault fault : {Fault::kLoseRequest, Fault::kLoseReply, Fault::kLandLate}) {
    Interception lost = cluster.Intercept(AlicesEntries(), fault);
    EXPECT_EQ(Must(mine.Append("a")), position++);
    EXPECT_EQ(lost.count(), 1);
    lost.Release();
    cluster.RunUntilIdle();
  }

  EXPECT_THAT(ValuesFrom(theirs, 0), ElementsAre("a", "a", "a"));
}

TEST_P(JournalTest, APausedWriterThatCreatesATrimmedNumberAppendsAtTheEnd) {
  Must(mine.Append("a"));
  std::optional<Future<std::uint64_t>> paused;
  Interception held =
      Await(AlicesEntries(), Fault::kHoldRequest, [&] { paused = mine.Append("late"); });
  Must(theirs.Append("b"));
  Must(theirs.Append("c"));
  Must(theirs.Trim(3));
  ASSERT_EQ(cluster.Read(EntryPath(2)), std::nullopt);

  held.Release();

  EXPECT_EQ(Must(*std::move(paused)), 3U);
  EXPECT_THAT(ValuesFrom(theirs, 3), ElementsAre("late"));
  EXPECT_EQ(cluster.Read(EntryPath(2)), std::nullopt);
}

TEST_P(JournalTest, AReaderIsNeverShownAStrayAndATrimRemovesIt) {
  const Journal reader = Open(cluster.AddClient("reader"));
  Must(mine.Append("a"));
  Must(reader.Read(0));
  Interception held =
      Await(AlicesEntries(), Fault::kHoldRequest, [&] { mine.Append("late").Detach(); });
  cluster.Pause(alice);
  Must(theirs.Append("b"));
  Must(theirs.Append("c"));
  Must(theirs.Trim(2));
  held.Release();
  cluster.RunUntilIdle();
  ASSERT_THAT(cluster.Read(EntryPath(2))->value, HasSubstr("late"));

  const auto behind = reader.Read(1).Get();
  EXPECT_EQ(ErrorOf(behind), Error::kNotFound);
  EXPECT_THAT(MessageOf(behind.status()), HasSubstr("it now starts at 2"));
  Must(theirs.Trim(2));
  EXPECT_EQ(cluster.Read(EntryPath(2)), std::nullopt);
  cluster.Resume(alice);
}

TEST_P(JournalTest, AnAppendThatIsTrimmedBeforeItsAnswerIsNotRepeated) {
  std::optional<Future<std::uint64_t>> slow;
  Interception held = Await(AlicesEntries(), Fault::kHoldReply, [&] { slow = mine.Append("a"); });
  Must(theirs.Append("b"));
  Must(theirs.Trim(2));

  held.Release();

  EXPECT_EQ(Must(*std::move(slow)), 0U);
  EXPECT_EQ(Must(theirs.Bounds()), (JournalBounds{2, 2}));
}

TEST_P(JournalTest, AnAppendIsInDoubtOnceTooManyOtherWritersHaveFollowedAndTrimmedIt) {
  std::optional<Future<std::uint64_t>> slow;
  Interception held = Await(AlicesEntries(), Fault::kHoldReply, [&] { slow = mine.Append("a"); });
  for (int i = 0; i < 16; ++i) Must(Open(bob).Append("b"));
  Must(theirs.Trim(17));

  held.Release();

  EXPECT_EQ(Outcome(*std::move(slow)), Error::kOutcomeUnknown);
  EXPECT_EQ(Must(mine.Append("c")), 17U);
}

TEST_P(JournalTest, AnAbandonedAppendThatLandsIsNotTakenForTheNext) {
  Must(mine.Append("a"));
  Interception late = cluster.Intercept(AlicesEntries(), Fault::kLandLate);
  Interception failing =
      cluster.Intercept(AlicesEntries(), Fault::kFail, {.error = Error::kPermissionDenied});
  EXPECT_EQ(Outcome(mine.Append("abandoned")), Error::kOutcomeUnknown);
  std::optional<Future<std::uint64_t>> next;
  Await(AlicesEntries(), Fault::kLoseRequest, [&] { next = mine.Append("b"); });

  late.Release();

  EXPECT_EQ(Must(*std::move(next)), 2U);
  EXPECT_THAT(ValuesFrom(theirs, 0), ElementsAre("a", "abandoned", "b"));
}

TEST_P(JournalTest, TrimsInsideAnEntryAndKeepsOnlyWhatIsNeeded) {
  std::vector<Future<std::uint64_t>> appends;
  for (const char* value : {"a", "b", "c", "d"}) appends.push_back(mine.Append(value));
  Must(std::move(appends.back()));

  Must(theirs.Trim(2));
  Must(theirs.Trim(1));

  EXPECT_EQ(Outcome(mine.Read(1)), Error::kNotFound);
  EXPECT_THAT(ValuesFrom(mine, 2), ElementsAre("c", "d"));
  EXPECT_EQ(cluster.server().Children("/log/entries").size(), 1U);
}

TEST_P(JournalTest, AWriterGetsItsTurnBesideOneThatNeverRests) {
  auto other = theirs.Append("busy");
  for (int i = 0; i < 10; ++i) {
    auto appending = mine.Append("mine");
    ASSERT_TRUE(cluster.RunUntil([&] {
      if (other.ready()) other = theirs.Append("busy");
      return appending.ready();
    }));
    EXPECT_EQ(Outcome(std::move(appending)), Error::kNone);
  }
}

TEST_P(JournalTest, GoesOnThroughAMigration) {
  Must(mine.Append("a"));
  Must(mine.Append("b"));
  Must(mine.Trim(1));
  auto reading = theirs.Read(2);

  Migrate();

  EXPECT_EQ(Must(mine.Append("c")), 2U);
  EXPECT_THAT(Must(std::move(reading)), ElementsAre(JournalRecord{2, "c"}));
  Must(theirs.Trim(2));
  EXPECT_EQ(target.Children("/log/entries").size(), 1U);
}

TEST_P(JournalTest, ADeposedLeaderCannotAppend) {
  const Candidate old = Must(Election(alice.store(), "/leader").Stand("alice"));
  const Candidate next = Must(Election(bob.store(), "/leader").Stand("bob"));
  EXPECT_EQ(Outcome(theirs.Append("follower", next)), Error::kFenced);
  EXPECT_EQ(Must(mine.Append("first term", old)), 0U);
  std::optional<Future<std::uint64_t>> late;
  Interception held =
      Await(AlicesEntries(), Fault::kHoldRequest, [&] { late = mine.Append("late", old); });
  cluster.ExpireSession(alice, {.silent = true});
  Must(next.Elected());

  held.Release();

  EXPECT_NE(Outcome(*std::move(late)), Error::kNone);
  EXPECT_EQ(Must(theirs.Append("second term", next)), 1U);
}

TEST_P(JournalTest, RefusesBadInputWithItsCause) {
  EXPECT_EQ(Outcome(Journal::Open(alice.store(), "log")), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(Journal::Open(alice.store(), "/.metastore/log")), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(Journal::Open(alice.store(), "/" + std::string(kMaxPathBytes - 10, 'x'))),
            Error::kInvalidArgument);
  const auto large = mine.Append(std::string(kMaxJournalValueBytes + 1, 'x')).Get();
  EXPECT_THAT(MessageOf(large.status()), HasSubstr("the most is 990,000"));
  EXPECT_EQ(Must(mine.Append(std::string(kMaxJournalValueBytes, 'x'))), 0U);
  EXPECT_THAT(MessageOf(mine.Read(2).Get().status()), HasSubstr("past the end"));
  EXPECT_EQ(Outcome(mine.Trim(2)), Error::kInvalidArgument);

  const ResourceLock lock = Must(LockManager(bob.store()).Acquire("/lock", ""));
  EXPECT_EQ(Outcome(mine.Append("a", lock)), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(mine.Append("a", LockHandle())), Error::kFenced);
}

TEST_P(JournalTest, ReportsEntriesThatAreMissingOrUnreadable) {
  for (const char* value : {"a", "b", "c"}) Must(mine.Append(value));
  OutsiderDeletes(EntryPath(2));
  EXPECT_THAT(Must(theirs.Read(0)), ElementsAre(JournalRecord{0, "a"}));
  EXPECT_EQ(Outcome(theirs.Read(1)), Error::kCorrupt);

  OutsiderPuts(EntryPath(2), "{\"format\":2}\n");
  EXPECT_THAT(MessageOf(theirs.Read(1).Get().status()), HasSubstr("it has format 2"));
}

TEST_P(JournalTest, StopsOnceItIsDeletedOrItsStoreIsRestored) {
  Must(mine.Append("a"));
  Must(bob.store().DeleteTree("/log"));
  EXPECT_NE(Outcome(mine.Append("b")), Error::kNone);
  EXPECT_EQ(Outcome(mine.Read(0)), Error::kCorrupt);

  const Journal other = Must(Journal::Open(alice.store(), "/other"));
  Must(other.Append("a"));
  cluster.server().Backup();
  Must(other.Append("b"));
  cluster.server().SetCluster("a copy");
  cluster.server().Restore();
  cluster.RunUntilIdle();
  // Such a server takes the writes of a session that it has forgotten, until a heartbeat fails.
  if (GetParam() == Scope::kIdentity) Settle();
  EXPECT_EQ(Outcome(other.Append("c")), Error::kCorrupt);
  EXPECT_EQ(cluster.server().Children("/other/entries").size(), 1U);
}

TEST_P(JournalTest, ABusyWriterAcknowledgesNothingAfterATailThatHasGone) {
  Must(mine.Append("a"));
  Must(mine.Append("b"));
  const std::vector<std::string> entries = cluster.server().Children("/log/entries");
  ASSERT_TRUE(cluster.server().Delete("/log/entries/" + entries.at(1)).ok());

  EXPECT_EQ(Outcome(mine.Append("c")), Error::kCorrupt);
  EXPECT_EQ(cluster.server().Children("/log/entries").size(), 1U);
}

UNDER_BOTH_SCOPES(JournalTest);

}  // namespace
}  // namespace metastore::testing
