// Transactions where ZooKeeper differs: access lists, full sequences and a lowered request limit.
#include <metastore/transaction.h>

#include "tests/backends/zookeeper/administered.h"

namespace metastore::testing {
namespace {

using ZooKeeperTransactionsTest = AdministeredTest;

TEST_F(ZooKeeperTransactionsTest, AnAccessListRefusesOnlyWhatItForbids) {
  Use(Launch());
  const Store store = OpenStore();
  Must(store.Commit(Transaction().Put("/fixed/a", "").Put("/blind", "").Put("/closed", "")));
  Admin("set_acl", {root_ + "/fixed", "anyone:r"});
  Admin("set_acl", {root_ + "/blind", "anyone:w"});
  Admin("set_acl", {root_ + "/closed", "other:cdrwa"});

  // The last puts made records, so the store first guesses that these do too.
  Must(store.Commit(Transaction().Put("/fixed/a", "1").Put("/blind", "1").Put("/new/x", "1")));
  for (const char* path : {"/fixed/b", "/closed", "/closed/below"}) {
    const absl::Status status =
        store.Commit(Transaction().Put("/fixed/a", "2").Put(path, "2")).Get().status();
    EXPECT_THAT(status, FailsWith(Error::kPermissionDenied, path));
    EXPECT_EQ(FailedOperation(status), 1);
  }
  EXPECT_EQ(ValueAt(store, "/fixed/a"), "1");

  const auto absence = [&](const char* path) {
    return store.Commit(Transaction().Check(path, {.if_absent = true})).Get().status();
  };
  EXPECT_THAT(absence("/fixed/a"), FailsWith(Error::kBadVersion, "already exists"));
  EXPECT_THAT(absence("/fixed/b"), FailsWith(Error::kPermissionDenied, "absence"));
}

TEST_F(ZooKeeperTransactionsTest, OneWhoseMissingParentsOutgrowARequestIsNotSent) {
  Use(Launch());
  const Store store = OpenStore();
  Transaction transaction;
  for (int i = 0; i < 40; ++i) {
    std::string path = "/" + std::to_string(i);
    for (int depth = 0; depth < 50; ++depth) path += "/" + std::string(20, 'p');
    transaction.Put(path, "");
  }
  EXPECT_THAT(store.Commit(transaction).Get().status(),
              FailsWith(Error::kInvalidArgument, "missing parents"));
  EXPECT_THAT(Must(store.Children("/")), ::testing::IsEmpty());
}

TEST_F(ZooKeeperTransactionsTest, NumbersAtTheirEndRefuseItWhole) {
  Use(Launch());
  Admin("age", {"/q", "4294967295", "2147483646"});
  url_ = "zk://" + server_->Address();
  const Store store = OpenStore();
  const auto refusal = [&](Transaction& transaction) {
    return store.Commit(transaction.Put("/a", "")).Get().status();
  };
  EXPECT_THAT(refusal(Transaction().Put("/q/", "", {.sequential = true})),
              FailsWith(Error::kUnsupported, "used up"));
  EXPECT_THAT(refusal(Transaction().Check("/q", {.if_version = Version(4294967295)})),
              FailsWith(Error::kUnsupported, "the last"));
  EXPECT_THAT(refusal(Transaction().Put("/zookeeper/x", "")),
              FailsWith(Error::kInvalidArgument, "belongs to ZooKeeper"));
  EXPECT_EQ(ValueAt(store, "/a"), std::nullopt);
}

TEST_F(ZooKeeperTransactionsTest, ALowRequestLimitRefusesOnlyOneThatIsOverIt) {
  Use(Launch({{"java", "-XX:TieredStopAtLevel=1 -Djute.maxbuffer=65536"}}));
  const Store store = OpenStore();
  const std::string value(20'000, 'x');
  std::vector<Future<std::vector<Written>>> commits;
  for (const std::string name : {"/a", "/b", "/c", "/d"}) {
    Transaction transaction;
    for (int i = 0; i < (name == "/c" ? 4 : 2); ++i)
      transaction.Put(name + std::to_string(i), value);
    commits.push_back(store.Commit(transaction));
  }
  EXPECT_THAT(
      Outcomes(std::move(commits)),
      ::testing::ElementsAre(Error::kNone, Error::kNone, Error::kInvalidArgument, Error::kNone));
  EXPECT_EQ(Must(store.Children("/")).size(), 6);
}

}  // namespace
}  // namespace metastore::testing
