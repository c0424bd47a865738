// Transactions: all or nothing, with the same rules and errors wherever a backend has them.
#include <metastore/metastore.h>

#include <span>
#include <thread>

#include "conformance/fixture.h"

namespace metastore::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

class TransactionSuite : public SuiteTest {
 protected:
  using Failure = std::pair<Error, std::optional<std::size_t>>;

  void SetUp() override {
    SuiteTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    const Store store = OpenStore();
    if (Must(store.Supports(Capability::kTransactions))) return;
    ASSERT_EQ(Outcome(store.Commit(Transaction().Put("/a", "1"))), Error::kUnsupported);
    ASSERT_EQ(ValueAt(store, "/a"), std::nullopt);
    GTEST_SKIP() << "this backend has no transactions";
  }

  static Failure FailureOf(Future<std::vector<Written>> commit) {
    const absl::Status status = commit.Get().status();
    return {ErrorOf(status), FailedOperation(status)};
  }
};

TEST_P(TransactionSuite, EveryOperationAppliesAndHasAResult) {
  const Store store = OpenStore();
  const Written kept = Must(store.Put("/kept", "k"));
  const Written changed = Must(store.Put("/changed", "old"));
  Must(store.Put("/gone", "g"));
  Transaction transaction;
  transaction.Check("/kept", {.if_version = kept.stat.version})
      .Put("/changed", "new", {.if_version = changed.stat.version})
      .Put("/new/deep/record", "n")
      .Delete("/gone")
      .Check("/never/there", {.if_absent = true})
      .Put("/new/deep/other", "o", {.if_absent = true});
  const std::vector<Written> results = Must(store.Commit(transaction));

  ASSERT_EQ(results.size(), 6);
  for (std::size_t i = 0; i < results.size(); ++i) {
    EXPECT_EQ(results[i].path, transaction.operations()[i].path);
  }
  for (const std::size_t put : {1, 2, 5}) {
    const Record record = Must(store.Get(results[put].path)).value();
    EXPECT_EQ(record.value, transaction.operations()[put].value);
    EXPECT_EQ(record.stat.version, results[put].stat.version);
    EXPECT_EQ(record.stat.revision, results[put].stat.revision);
  }
  EXPECT_THAT(Must(store.Children("/")), ElementsAre("changed", "kept", "new"));
  EXPECT_EQ(Must(store.Get("/kept")).value().stat.revision, kept.stat.revision);
  EXPECT_THAT(Must(store.Commit(Transaction())), IsEmpty());
}

TEST_P(TransactionSuite, CreatesAloneHaveTheirRevisions) {
  const Store store = OpenStore();
  for (const Transaction& transaction : {
           Transaction().Put("/one", "", {.if_absent = true}),
           Transaction().Put("/a/b", "", {.if_absent = true}),
           Transaction().Put("/c", "", {.if_absent = true}).Put("/d", "", {.if_absent = true}),
       }) {
    for (const Written& written : Must(store.Commit(transaction))) {
      EXPECT_EQ(written.stat.revision, Must(store.Get(written.path)).value().stat.revision);
    }
  }
}

TEST_P(TransactionSuite, AFailureNamesItsOperationAndChangesNothing) {
  const Store store = OpenStore();
  const Version old = Must(store.Put("/a", "1")).stat.version;
  Must(store.Put("/a", "2"));
  Must(store.Put("/parent", ""));
  Must(store.Put("/parent/child", ""));
  Must(store.Put("/ephemeral", "", {.ephemeral = true}));
  Must(store.Put("/victim", "v"));
  const auto base = [] { return Transaction().Put("/made/deep", "x").Delete("/victim"); };
  const std::vector<std::pair<Transaction, Error>> cases = {
      {base().Check("/absent"), Error::kBadVersion},
      {base().Check("/a", {.if_absent = true}), Error::kBadVersion},
      {base().Check("/a", {.if_version = old}), Error::kBadVersion},
      {base().Check("/absent", {.if_version = old}), Error::kBadVersion},
      {base().Check("/a", {.if_version = Version(-1)}), Error::kBadVersion},
      {base().Check("/made/deep"), Error::kBadVersion},
      {base().Check("/victim", {.if_absent = true}), Error::kBadVersion},
      {base().Put("/a", "3", {.if_absent = true}), Error::kBadVersion},
      {base().Put("/a", "3", {.if_version = old}), Error::kBadVersion},
      {base().Put("/absent", "3", {.if_version = old}), Error::kBadVersion},
      {base().Put("/parent", "", {.ephemeral = true}), Error::kNotEmpty},
      {base().Put("/parent", "", {.if_absent = true, .ephemeral = true}), Error::kBadVersion},
      {base().Put("/ephemeral/below/that", ""), Error::kInvalidArgument},
      {base().Delete("/absent"), Error::kNotFound},
      {base().Delete("/absent", {.if_version = old}), Error::kNotFound},
      {base().Delete("/a", {.if_version = old}), Error::kBadVersion},
      {base().Delete("/parent"), Error::kNotEmpty},
  };
  for (const auto& [transaction, kind] : cases) {
    const std::string& path = transaction.operations().back().path;
    const absl::Status status = store.Commit(transaction).Get().status();
    EXPECT_EQ(ErrorOf(status), kind) << path << ": " << status;
    EXPECT_EQ(FailedOperation(status), 2) << path << ": " << status;
  }
  EXPECT_THAT(Must(store.Children("/", {.fresh = true})),
              ElementsAre("a", "ephemeral", "parent", "victim"));
  EXPECT_EQ(ValueAt(store, "/a"), "2");
}

TEST_P(TransactionSuite, ConditionsSeeTheRecordsAsTheyWereInAnyOrder) {
  const Store store = OpenStore();
  Must(store.Commit(Transaction()
                        .Put("/t/a/b", "b", {.if_absent = true})
                        .Put("/t/a", "a", {.if_absent = true})
                        .Put("/t/a-b", "")
                        .Put("/t", "t")
                        .Check("/t/a", {.if_absent = true})));
  EXPECT_EQ(ValueAt(store, "/t"), "t");
  const Version version = Must(store.Get("/t/a")).value().stat.version;
  Must(store.Commit(Transaction().Put("/t/a", "2").Check("/t/a", {.if_version = version})));

  Transaction removal;
  removal.Delete("/t").Delete("/t/a").Delete("/t/a/b");
  EXPECT_EQ(FailureOf(store.Commit(removal)), Failure(Error::kNotEmpty, 0));
  Must(store.Commit(removal.Delete("/t/a-b").Check("/t/a/b")));
  EXPECT_THAT(Must(store.Children("/")), IsEmpty());
}

TEST_P(TransactionSuite, EphemeralPutsBindTheirRecordsToTheSession) {
  const Store store = OpenStore();
  const Store other = OpenStore();
  Must(other.Put("/theirs", "", {.ephemeral = true}));
  const Version version = Must(other.Put("/persistent", "")).stat.version;
  Must(other.Put("/persistent/child", ""));
  Must(store.Put("/ours", "", {.ephemeral = true}));
  Transaction transaction;
  transaction.Put("/theirs", "1", {.ephemeral = true})
      .Put("/ours", "1", {.ephemeral = true})
      .Put("/new", "1", {.ephemeral = true})
      .Put("/persistent", "1", {.if_version = version, .ephemeral = true});
  EXPECT_EQ(FailureOf(store.Commit(transaction)), Failure(Error::kNotEmpty, 3));
  const std::vector<Written> results = Must(store.Commit(transaction.Delete("/persistent/child")));
  for (const Written& written : std::span(results).first(4)) {
    EXPECT_TRUE(written.stat.in_this_session) << written.path;
    EXPECT_EQ(ValueAt(other, written.path), "1");
  }
  Must(store.Close());
  EXPECT_TRUE(Eventually([&] { return Must(other.Children("/", {.fresh = true})).empty(); }));
}

TEST_P(TransactionSuite, SequentialPutsDrawRisingNumbersBesideOtherWriters) {
  const Store store = OpenStore();
  const Store other = OpenStore();
  const PutOptions sequential = {.sequential = true};
  Transaction pair;
  pair.Put("/log/e-", "first", sequential).Put("/log/e-", "second", sequential);
  std::vector<Future<std::vector<Written>>> commits;
  std::vector<Future<Written>> puts;
  for (int i = 0; i < 10; ++i) {
    commits.push_back((i % 2 == 0 ? store : other).Commit(pair));
    puts.push_back(other.Put("/log/e-", "alone", sequential));
  }
  for (auto& commit : commits) {
    const std::vector<Written> results = Must(std::move(commit));
    EXPECT_LT(results[0].path, results[1].path);
    EXPECT_EQ(ValueAt(store, results[0].path), "first");
    EXPECT_EQ(ValueAt(store, results[1].path), "second");
  }
  EXPECT_THAT(Outcomes(std::move(puts)), ::testing::Each(Error::kNone));
  const std::vector<std::string> names = Must(store.Children("/log", {.fresh = true}));
  ASSERT_EQ(names.size(), 30);
  EXPECT_GT(Must(store.Put("/log/e-", "", sequential)).path, "/log/" + names.back());

  Must(store.Put("/taken/e-0000000001", "plain"));
  Must(store.Commit(
      Transaction().Put("/taken/e-", "", sequential).Put("/taken/e-", "", sequential)));
  EXPECT_EQ(Must(store.Children("/taken")).size(), 3);
  EXPECT_EQ(ValueAt(store, "/taken/e-0000000001"), "plain");

  // The number that comes next may be that of a record which the transaction deletes.
  const std::string numbered = Must(store.Put("/again/e-0000000001", "old")).path;
  Transaction again;
  again.Delete(numbered).Put("/again/e-", "new", sequential).Put("/again/e-", "new", sequential);
  Must(store.Commit(again));
  EXPECT_EQ(Must(store.Children("/again")).size(), 2);
}

TEST_P(TransactionSuite, TheLargestTransactionsFit) {
  const Store store = OpenStore();
  const std::size_t value_bytes = kMaxTransactionBytes / kMaxTransactionOperations - 30;
  Transaction puts;
  for (std::size_t i = 0; i < kMaxTransactionOperations; ++i) {
    puts.Put("/" + std::to_string(i) + "/a/b/c/d/e/f", std::string(value_bytes, 'x'));
  }
  const LockHandle lock = Must(Mutex(store, "/lock").Lock());
  Transaction deletes;
  Transaction draws;
  for (const Written& written : Must(lock.Commit(puts))) {
    deletes.Delete(written.path, {.if_version = written.stat.version});
    draws.Put(written.path + "/n-", "", {.ephemeral = true, .sequential = true});
  }
  Must(lock.Commit(deletes));
  EXPECT_EQ(ValueAt(store, "/39/a/b/c/d/e/f"), std::nullopt);

  Must(store.Put("/39/a/b/c/d/e/f", "", {.ephemeral = true}));
  EXPECT_EQ(FailureOf(lock.Commit(draws)), Failure(Error::kInvalidArgument, 39));
  Must(store.Delete("/39/a/b/c/d/e/f"));
  EXPECT_EQ(Must(lock.Commit(draws)).size(), kMaxTransactionOperations);
}

TEST_P(TransactionSuite, OneThatFailsAmongManyInFlightFailsAlone) {
  const Store store = OpenStore();
  Must(store.Put("/t/warm", ""));
  std::vector<Future<std::vector<Written>>> commits;
  for (int i = 0; i < 300; ++i) {
    const std::string path = "/t/" + std::to_string(i);
    Transaction transaction;
    transaction.Put(path + "a", "x").Put(path + "b", "x", {.if_absent = true});
    if (i % 100 == 99) transaction.Check(path + "c");
    commits.push_back(store.Commit(transaction));
  }
  for (int i = 0; i < 300; ++i) {
    const Failure expected = i % 100 == 99 ? Failure(Error::kBadVersion, 2) : Failure();
    EXPECT_EQ(FailureOf(std::move(commits[i])), expected) << i;
  }
  EXPECT_EQ(Must(store.Children("/t")).size(), 1 + 2 * 297);
}

TEST_P(TransactionSuite, RacingTransfersKeepTheirSum) {
  const std::vector<std::string> accounts = {"/bank/a", "/bank/b", "/bank/c"};
  const Store auditor = OpenStore();
  for (const std::string& account : accounts) Must(auditor.Put(account, "100"));
  const auto transfer = [&](const Store& store, std::size_t from) {
    for (int done = 0; done < 20;) {
      Transaction transaction;
      for (const std::size_t side : {0, 1}) {
        const std::string& account = accounts[(from + side) % accounts.size()];
        const Record record = store.Get(account, {.fresh = true}).Get().value().value();
        const int amount = static_cast<int>(from + 1) * (side == 0 ? -1 : 1);
        transaction.Put(account, std::to_string(std::stoi(record.value) + amount),
                        {.if_version = record.stat.version});
      }
      const Error kind = Outcome(store.Commit(transaction));
      ASSERT_THAT(kind, ::testing::AnyOf(Error::kNone, Error::kBadVersion));
      done += kind == Error::kNone ? 1 : 0;
    }
  };
  {
    std::vector<std::jthread> threads;
    for (std::size_t from = 0; from < 3; ++from) threads.emplace_back(transfer, OpenStore(), from);
  }
  EXPECT_EQ(ValueAt(auditor, "/bank/a"), "140");
  EXPECT_EQ(ValueAt(auditor, "/bank/b"), "80");
  EXPECT_EQ(ValueAt(auditor, "/bank/c"), "80");
}

TEST_P(TransactionSuite, WatchersAndCachesSeeEachChange) {
  const Store store = OpenStore();
  Must(store.Commit(Transaction().Put("/w/old", "1").Put("/w/changed", "1")));
  const auto cache = Must(Cache<std::string>::Open(store, "/w"));
  EXPECT_EQ(Must(cache.Get("/w/changed"))->value, "1");
  const Recorder<Event> events;
  const Store other = OpenStore();
  const Subscription watch = Must(other.Watch("/w", events));
  Must(store.Commit(Transaction().Delete("/w/old").Put("/w/changed", "2").Put("/w/new", "2")));
  EXPECT_EQ(Must(cache.Get("/w/changed"))->value, "2");
  EXPECT_TRUE(events.Awaits({EventType::kDeleted, "/w/old"}));
  EXPECT_TRUE(events.Awaits({EventType::kModified, "/w/changed"}));
  EXPECT_TRUE(events.Awaits({EventType::kCreated, "/w/new"}));
}

TEST_P(TransactionSuite, ALockOrALeaderGuardsIt) {
  const Store store = OpenStore();
  const Store other = OpenStore();
  const ResourceLock lock = Must(LockManager(store).Acquire("/lock", "node"));
  const LockHandle grant = Must(Mutex(store, "/mutex").Lock());
  const Candidate leader = Must(Election(store, "/leader").Stand("first"));
  const Candidate follower = Must(Election(other, "/leader").Stand("second"));
  const auto both = [](const char* value) {
    return Transaction().Put("/a", value).Put("/b", value);
  };
  Must(lock.Commit(both("1")));
  Must(grant.Commit(both("2")));
  Must(leader.Commit(both("3")));

  const ResourceLock newer = Must(LockManager(other).Acquire("/lock", "node", {.takeover = true}));
  Must(other.Delete("/mutex/" + Must(ListContenders(other, "/mutex")).at(0).name));
  const Failure fenced(Error::kFenced, std::nullopt);
  EXPECT_EQ(FailureOf(lock.Commit(both("4"))), fenced);
  EXPECT_EQ(FailureOf(grant.Commit(both("4").Check("/absent"))), fenced);
  EXPECT_EQ(FailureOf(follower.Commit(both("4"))), fenced);
  EXPECT_EQ(ValueAt(store, "/a"), "3");
  EXPECT_EQ(ValueAt(store, "/b"), "3");
}

METASTORE_RUN_ON_EVERY_SUBJECT(TransactionSuite);

}  // namespace
}  // namespace metastore::testing
