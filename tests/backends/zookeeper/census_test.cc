// What a migration asks of ZooKeeper: all that it holds, its room, and whom new znodes admit.
#include <fmt/core.h>

#include "conformance/bare_session.h"
#include "core/path.h"
#include "tests/backends/zookeeper/administered.h"

namespace metastore::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;
using Paths = std::vector<std::string>;

class CensusTest : public AdministeredTest {
 protected:
  static void TearDownTestSuite() { shared_ = nullptr; }
  void SetUp() override {
    if (!shared_) shared_ = Launch({{"enforceQuota", "true"}});
    Use(shared_);
  }

  // Each entry's value, or "unreadable".
  static std::map<std::string, std::string> Census(BareSession& session, const Paths& skip = {}) {
    std::map<std::string, std::string> found;
    const PageHandler collect = [&](const std::vector<Entry>& page) {
      for (const Entry& entry : page) {
        if (internal::IsPrivate(entry.path)) continue;
        found[entry.path] = entry.unreadable ? "unreadable" : entry.record.value;
      }
      return Future<void>::Ready(absl::OkStatus());
    };
    const ScanOptions options = {.acls = true, .census = true, .skip = skip};
    Must(session.Call(&Backend::Scan, "/", options, collect));
    return found;
  }
  static std::int64_t Count(BareSession& session, const Paths& skip = {}) {
    return Must(session.Call(&Backend::Count, skip));
  }

  static inline std::shared_ptr<LaunchedServer> shared_;
};

TEST_F(CensusTest, ACensusGivesTheRootsValueAndWhatAServiceNeverSees) {
  BareSession session(url_, options_);
  const std::string too_long = "/" + std::string(kMaxPathBytes, 'n');
  session.Put("/", "top");
  session.Put("/skipped/a");
  Admin("create", {root_ + too_long});
  Admin("create", {root_ + "/.metastore-filler"});
  Admin("set_acl", {root_ + "/private", "other:cdrwa"});

  EXPECT_EQ(session.Get("/")->value, "top");
  EXPECT_THAT(Census(session, {"/skipped"}),
              ElementsAre(Pair("/", "top"), Pair("/.metastore-filler", ""), Pair(too_long, ""),
                          Pair("/private", "unreadable")));
  EXPECT_EQ(Count(session, {"/skipped"}), 3);
}

TEST_F(CensusTest, ACountTakesInUnreadableRecordsAndLeavesOutAnySubtree) {
  BareSession session(url_, options_);
  Paths many;
  for (int i = 0; i < 20; ++i) {
    many.push_back(fmt::format("/a/{}", i));
    session.Put(many.back() + "/b");
  }
  Admin("create", {root_ + "/private/inner"});
  Admin("set_acl", {root_ + "/private", "other:cdrwa"});

  EXPECT_EQ(Count(session), 43);
  EXPECT_EQ(Count(session, {"/a", "/absent", "no path", "/.metastore/members"}), 2);
  EXPECT_EQ(Count(session, {"/private"}), 41);
  many.emplace_back("/private");
  EXPECT_EQ(Count(session, many), 1);

  Admin("set_acl", {root_, "other:cdrwa"});
  EXPECT_EQ(Outcome(session.Call(&Backend::Count, Paths())), Error::kPermissionDenied);
}

TEST_F(CensusTest, TheRealRootHasAValueAndACountWithoutTheServersOwnRecords) {
  Use(Launch());
  BareSession session("zk://" + server_->Address(), options_);
  session.Put("/a/b");
  session.Put("/", "top");
  EXPECT_THAT(Census(session), ElementsAre(Pair("/", "top"), Pair("/a", ""), Pair("/a/b", "")));
  EXPECT_EQ(Count(session), 2);
}

TEST_F(CensusTest, NullDataIsToldFromEmptyDataBothWays) {
  BareSession session(url_, options_);
  Admin("create", {root_ + "/theirs"});
  session.Put("/empty");
  session.Put("/replaced", "v");
  std::vector<Write> nulls = {Write::Put("/new", ""), Write::Put("/replaced", "")};
  for (Write& write : nulls) write.null_value = true;
  EXPECT_THAT(session.Apply(nulls), ElementsAre(Error::kNone, Error::kNone));
  nulls[0].path = "/alone";
  EXPECT_TRUE(Must(session.Apply(nulls[0])).stat.null_value);

  for (const std::string path : {"/theirs", "/new", "/replaced", "/alone", "/empty"}) {
    EXPECT_EQ(session.Get(path)->stat.null_value, path != "/empty") << path;
    EXPECT_EQ(Admin("is_null", {root_ + path}), path != "/empty" ? "True" : "False") << path;
  }
}

TEST_F(CensusTest, RecordsOutsideTheChrootAndAccessListsCanBeAskedFor) {
  Must(OpenStore().Put("/outer", "v"));
  BareSession session(url_ + "/inner", options_);
  const auto read = Must(session.Call(&Backend::GetFromTop, Paths{root_ + "/outer", "/outer"}));
  EXPECT_EQ(Must(read[0]).value().value, "v");
  EXPECT_FALSE(Must(read[1]));

  session.Put("/open");
  Admin("set_acl", {root_ + "/inner/hidden", "other:cdrwa"});
  Admin("set_acl", {root_ + "/inner/readable", "anyone:r"});
  EXPECT_THAT(
      Must(session.Call(&Backend::Restricted, Paths{"/open", "/hidden", "/absent", "/readable"})),
      ElementsAre("/hidden", "/readable"));
}

TEST_F(CensusTest, ManyAccessListsAreCheckedWhetherOrNotTheServerSparesConnections) {
  for (const char* connections : {"0", "6"}) {
    Use(Launch({{"maxClientCnxns", connections}}));
    BareSession session(url_, options_);
    Paths paths = {"/absent"};
    for (int batch = 0; batch < 10; ++batch) {
      std::vector<Write> writes;
      for (int i = 0; i < 250; ++i) {
        writes.push_back(Write::Put(paths.emplace_back(fmt::format("/{}/{}", batch, i)), ""));
      }
      ASSERT_THAT(session.Apply(writes), ::testing::Each(Error::kNone));
    }
    const Paths closed = {"/0/0", "/0/30", "/0/31", "/9/249"};
    for (const std::string& path : closed) {
      Admin("set_acl", {root_ + path, path == "/0/30" ? "other:cdrwa" : "anyone:r"});
    }
    EXPECT_EQ(Must(session.Call(&Backend::Restricted, paths)), closed) << connections;

    Paths scanned;
    const PageHandler collect = [&](const std::vector<Entry>& page) {
      for (const Entry& entry : page) {
        if (entry.restricted) scanned.push_back(entry.path);
      }
      return Future<void>::Ready(absl::OkStatus());
    };
    Must(session.Call(&Backend::Scan, "/", ScanOptions{.acls = true, .census = true}, collect));
    EXPECT_THAT(scanned, ::testing::UnorderedElementsAreArray(closed)) << connections;
  }
}

TEST_F(CensusTest, OnlyAHardQuotaLeavesNoRoomAndItIsNamed) {
  Admin("set_quota", {root_ + "/soft", "count=1,bytes=1"});
  Must(BareSession(url_ + "/soft", options_).Call(&Backend::CheckRoom, 100, 100).Get());

  Admin("set_quota", {root_ + "/hard", "count=-1,bytes=-1=;byteHardLimit=500;countHardLimit=20"});
  BareSession session(url_ + "/hard/below", options_);
  const auto names_it = FailsWith(Error::kOverloaded, "quota on \"" + root_ + "/hard\"");
  Must(session.Call(&Backend::CheckRoom, 10, 400).Get());
  EXPECT_THAT(session.Call(&Backend::CheckRoom, 20, 0).Get(), names_it);
  EXPECT_THAT(session.Call(&Backend::CheckRoom, 1, 501).Get(), names_it);
  EXPECT_THAT(session.Apply(Write::Put("/large", std::string(501, 'v'))).status(), names_it);
}

TEST_F(CensusTest, ADeleteWorksOverAQuotaBesideCreatesThatDoNot) {
  BareSession session(url_, options_);
  session.Put("/old");
  Admin("set_quota", {root_, "count=-1,bytes=-1=;byteHardLimit=-1;countHardLimit=1"});
  EXPECT_THAT(session.Apply({Write::Put("/a", ""), Write::Delete("/old"), Write::Put("/b", "")}),
              ElementsAre(Error::kOverloaded, Error::kNone, Error::kOverloaded));
}

class InheritanceTest : public CensusTest {
 protected:
  // Enough at once to need a stamp.
  static void PutSeveral(const Store& store, std::string_view parent) {
    std::vector<Future<Written>> puts;
    for (int i = 0; i < 50; ++i) puts.push_back(store.Put(fmt::format("{}/{}", parent, i), "v"));
    for (auto& put : puts) Must(std::move(put));
  }
};

TEST_F(InheritanceTest, WhatAnOperatorWritesStaysOpenToAnAnonymousService) {
  PutSeveral(OpenStore(As("ops", InheritAcls::kAlways)), "/a/b");
  const Store service = OpenStore();
  PutSeveral(service, "/a/b");
  PutSeveral(service, "/c");
}

TEST_F(InheritanceTest, WhatAnOperatorWritesAdmitsTheServicesLoginAndNoStranger) {
  Admin("set_acl", {root_, "app:cdrwa", "ops:cra"});
  const Store ops = OpenStore(As("ops", InheritAcls::kAlways));
  PutSeveral(ops, "/a/b");
  Must(ops.Delete("/a/b/0").Get());
  PutSeveral(OpenStore(As("app")), "/a/b");
  BareSession stranger("zk://" + server_->Address(), options_);
  const auto read = Must(stranger.Call(&Backend::Get, Paths{root_ + "/a/b/1"}, true));
  EXPECT_EQ(ErrorOf(read[0]), Error::kPermissionDenied);
}

TEST_F(InheritanceTest, TheLibrarysRecordsAloneCanInherit) {
  Admin("set_acl", {root_, "anyone:cr"});
  PutSeveral(OpenStore(As("ops", InheritAcls::kOwnRecords)), "/ops");
  const Store service = OpenStore();
  PutSeveral(service, "/service");
  EXPECT_EQ(Outcome(service.Get("/ops/0")), Error::kPermissionDenied);
}

TEST_F(InheritanceTest, AnOperatorWhoCannotSeeTheListWritesNothing) {
  Admin("set_acl", {root_, "app:cdrwa", "ops:cdrw"});
  EXPECT_THAT(Connect(url_, As("ops", InheritAcls::kAlways)).Get().status(),
              FailsWith(Error::kPermissionDenied, "admin right"));
  PutSeveral(OpenStore(As("app")), "/a");
}

TEST_F(InheritanceTest, ClientsWithDifferentLoginsReadEachOthersMemberRecords) {
  Admin("set_acl", {root_ + "/.metastore", "first:cdrwa", "second:cdrwa"});
  BareSession first(url_, As("first"));
  BareSession second(url_, As("second"));
  EXPECT_TRUE(second.Get(MemberPath(first.info().id)));
  EXPECT_TRUE(first.Get(MemberPath(second.info().id)));
}

}  // namespace
}  // namespace metastore::testing
