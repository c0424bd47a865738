// The journal, the work queue and the barriers, on real threads and a real backend. Their races are
// told on the simulator.
#include <metastore/metastore.h>

#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "conformance/fixture.h"

namespace metastore::testing {
namespace {

class CoordinationSuite : public SuiteTest {};

TEST_P(CoordinationSuite, AJournalsReaderSeesEachAppendOfRacingWritersInOrderAsItTrims) {
  constexpr int kWriters = 3;
  constexpr int kBursts = 40;
  constexpr int kBurst = 20;
  constexpr std::size_t kTotal = std::size_t{kWriters} * kBursts * kBurst;
  // Each writer's positions, in the order of its calls.
  std::vector<std::vector<Result<std::uint64_t>>> positions(kWriters);
  std::vector<std::string> seen;
  const Journal reader = Must(Journal::Open(OpenStore(), "/log"));
  {
    std::vector<std::jthread> writers;
    writers.reserve(kWriters);
    for (int writer = 0; writer < kWriters; ++writer) {
      writers.emplace_back([&, writer, journal = Must(Journal::Open(OpenStore(), "/log"))] {
        for (int burst = 0; burst < kBursts; ++burst) {
          std::vector<Future<std::uint64_t>> appends;
          appends.reserve(kBurst);
          for (int i = burst * kBurst; i < (burst + 1) * kBurst; ++i) {
            appends.push_back(journal.Append(std::to_string(writer) + ":" + std::to_string(i)));
          }
          for (auto& append : appends) positions[writer].push_back(append.Get());
        }
      });
    }
    while (seen.size() < kTotal) {
      const auto records = Must(reader.Read(seen.size(), {.wait = kPatience}));
      ASSERT_FALSE(records.empty());
      for (const JournalRecord& record : records) {
        ASSERT_EQ(record.position, seen.size());
        seen.push_back(record.value);
      }
      Must(reader.Trim(seen.size()));
    }
  }

  for (int writer = 0; writer < kWriters; ++writer) {
    for (std::size_t i = 0, least = 0; i < positions[writer].size(); ++i) {
      const std::uint64_t position = Must(positions[writer][i]);
      ASSERT_GE(position, std::exchange(least, position + 1));
      ASSERT_EQ(seen.at(position), std::to_string(writer) + ":" + std::to_string(i));
    }
  }
  EXPECT_EQ(Must(reader.Bounds()), (JournalBounds{kTotal, kTotal}));
  EXPECT_EQ(Outcome(reader.Read(kTotal - 1)), Error::kNotFound);
  Must(reader.Trim(kTotal));
  EXPECT_EQ(Must(OpenStore().Children("/log/entries", {.fresh = true})).size(), 1U);
}

TEST_P(CoordinationSuite, AJournalKeepsEmptyBinaryAndTheLargestValues) {
  std::vector<std::string> values = {"", std::string("\0\n\xff ", 4)};
  values.resize(12, std::string(kMaxJournalValueBytes, 'x'));
  const Journal writer = Must(Journal::Open(OpenStore(), "/log"));
  for (const std::string& value : values) Must(writer.Append(value));

  const Journal reader = Must(Journal::Open(OpenStore(), "/log"));
  std::vector<std::string> seen;
  while (seen.size() < values.size()) {
    for (JournalRecord& record : Must(reader.Read(seen.size()))) {
      seen.push_back(std::move(record.value));
    }
  }
  EXPECT_TRUE(seen == values);
}

TEST_P(CoordinationSuite, OnlyTheHolderOfALockAppendsUnderIt) {
  const Store store = OpenStore();
  const Journal journal = Must(Journal::Open(store, "/log"));
  const LockHandle lock = Must(Mutex(store, "/lock").Lock());
  EXPECT_EQ(Must(journal.Append("held", lock)), 0U);

  Must(lock.Release());

  EXPECT_EQ(Outcome(journal.Append("released", lock)), Error::kFenced);
  EXPECT_EQ(Must(journal.Bounds()).end, 1U);
}

TEST_P(CoordinationSuite, RacingWorkersTakeEachItemOnce) {
  constexpr std::size_t kItems = 60;
  const Recorder<std::string> done;
  std::vector<std::string> added;
  {
    std::vector<std::jthread> workers;
    workers.reserve(3);
    for (int i = 0; i < 3; ++i) {
      workers.emplace_back([&, queue = WorkQueue(OpenStore(), "/q")](const std::stop_token& stop) {
        while (true) {
          const auto item = queue.Take({}, stop).Get();
          if (!item.ok()) break;
          done((*item)->value());
          EXPECT_EQ(Outcome((*item)->Done()), Error::kNone);
        }
      });
    }
    const Store store = OpenStore();
    while (added.size() < kItems) {
      Must(WorkQueue(store, "/q").Add(added.emplace_back(std::to_string(added.size()))));
    }
    EXPECT_TRUE(
        Eventually([&] { return Must(store.Children("/q/items", {.fresh = true})).empty(); }));
  }

  EXPECT_THAT(done.items(), ::testing::UnorderedElementsAreArray(added));
}

TEST_P(CoordinationSuite, AnItemReturnsWhenItsWorkersSessionEnds) {
  const Store dying = OpenStore();
  const WorkQueue queue(OpenStore(), "/q");
  const std::string id = Must(queue.Add("job"));
  const std::optional<WorkItem> first = Must(WorkQueue(dying, "/q").Take());
  const Token token = first->ValidToken().value();
  EXPECT_FALSE(Must(queue.Take({.wait = Duration::zero()})).has_value());
  auto taking = queue.Take({.wait = kPatience});

  Must(dying.Close());

  const WorkItem second = Must(std::move(taking)).value();
  EXPECT_EQ(second.id(), id);
  EXPECT_GT(second.ValidToken(), token);
  EXPECT_EQ(Outcome(first->Done()), Error::kClosed);
  Must(second.Done());
}

TEST_P(CoordinationSuite, ABarrierHoldsWaitersUntilItOpens) {
  const Barrier keeper(OpenStore(), "/gate");
  const Barrier waiter(OpenStore(), "/gate");
  Must(waiter.Wait());
  Must(keeper.Close());
  auto waiting = waiter.Wait({.wait = kPatience});
  EXPECT_EQ(Outcome(waiter.Wait({.wait = std::chrono::milliseconds(50)})), Error::kTimeout);
  EXPECT_FALSE(waiting.ready());

  Must(keeper.Open());
  Must(keeper.Close());

  Must(std::move(waiting));
}

TEST_P(CoordinationSuite, ADoubleBarrierKeepsItsMembersInStep) {
  constexpr int kMembers = 3;
  constexpr int kRounds = 10;
  const Recorder<int> steps;
  {
    std::vector<std::jthread> members;
    members.reserve(kMembers);
    for (int member = 0; member < kMembers; ++member) {
      members.emplace_back([&, member, barrier = DoubleBarrier(OpenStore(), "/step", kMembers)] {
        for (int round = 0; round < kRounds; ++round) {
          steps(2 * round);
          const auto pass = barrier.Enter(std::to_string(member), {.wait = kPatience}).Get();
          ASSERT_TRUE(pass.ok()) << MessageOf(pass.status());
          steps(2 * round + 1);
          ASSERT_EQ(Outcome(pass->Leave({.wait = kPatience})), Error::kNone);
        }
      });
    }
  }

  EXPECT_EQ(steps.items().size(), std::size_t{2} * kMembers * kRounds);
  EXPECT_TRUE(std::ranges::is_sorted(steps.items()));
}

METASTORE_RUN_ON_EVERY_SUBJECT(CoordinationSuite);

}  // namespace
}  // namespace metastore::testing
