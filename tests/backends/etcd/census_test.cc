// What a migration asks of etcd: every key, their number, and the room for more.

#include <map>
#include <string>
#include <vector>

#include "conformance/bare_session.h"
#include "tests/harness/launched_server.h"

namespace metastore::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Key;

class EtcdCensusTest : public ::testing::Test {
 protected:
  void PutKeys(const std::vector<std::string>& keys) {
    for (const std::string& key : keys) Must(server->Call("etcdctl", {"put", key, "v"}));
  }

  // Leaves out the library's own records, and checks that Count agrees.
  static std::map<std::string, Entry> Census(BareSession& session,
                                             const std::vector<std::string>& skip = {}) {
    std::map<std::string, Entry> found;
    const PageHandler collect = [&](const std::vector<Entry>& page) {
      for (const Entry& entry : page) {
        if (entry.path.starts_with("/.metastore/")) continue;
        EXPECT_TRUE(found.emplace(entry.path, entry).second) << entry.path << " was given twice";
      }
      return Future<void>::Ready(absl::OkStatus());
    };
    Must(session.Call(&Backend::Scan, "/", ScanOptions{.census = true, .skip = skip}, collect));
    EXPECT_EQ(Must(session.Call(&Backend::Count, skip)), found.size() - found.count("/"));
    return found;
  }

  const std::unique_ptr<LaunchedServer> server =
      Must(LaunchedServer::Start("etcd", 1, {{"quota_backend_bytes", "8000000"}}));
  const std::string top = "etcd://" + server->Address();
};

TEST_F(EtcdCensusTest, EveryKeyUnderAPrefixHasAName) {
  PutKeys({"/app", "/app/", "/app//", "/app/a/", "/app/a//b", "/app/b", "/app-other", "/app0"});
  Must(server->Call("put_hex", {"0x2f6170702fffff"}));
  BareSession session(top + "/app", Options());

  const auto all = Census(session);
  EXPECT_THAT(all, ElementsAre(Key("/"), Key("//"), Key("///"), Key("/a/"), Key("/a//b"), Key("/b"),
                               Key("/\xff\xff")));
  EXPECT_EQ(all.at("/").record.value, "v");
  EXPECT_THAT(Census(session, {"//", "/a", "/\xff\xff"}), ElementsAre(Key("/"), Key("/b")));
}

TEST_F(EtcdCensusTest, WithoutAPrefixKeysNeedNotStartWithASlash) {
  PutKeys({"!first", "/", "//", "config/a", "config/b", "last"});
  Must(server->Call("put_hex", {"0xffff"}));
  BareSession session(top, Options());
  std::vector<Write> writes;
  for (int i = 0; i < 200; ++i) writes.push_back(Write::Put("/many/" + std::to_string(i), ""));
  ASSERT_THAT(session.Apply(writes), Each(Error::kNone));

  EXPECT_EQ(Census(session).size(), 207);
  EXPECT_THAT(Census(session, {"/many", "config"}),
              ElementsAre(Key("!first"), Key("/"), Key("//"), Key("last"), Key("\xff\xff")));
}

TEST_F(EtcdCensusTest, TheRootsValueIsTheKeyThatOuterRootsSee) {
  BareSession inner(top + "/app", Options());
  BareSession outer(top, Options());
  inner.Put("/", "mine");
  outer.Put("/beside", "theirs");

  EXPECT_EQ(inner.Get("/").value().value, "mine");
  EXPECT_EQ(outer.Get("/app").value().value, "mine");
  const auto found = Must(inner.Call(&Backend::GetFromTop, std::vector<std::string>{"/beside"}));
  EXPECT_EQ(Must(found.at(0)).value().value, "theirs");
}

TEST_F(EtcdCensusTest, ACounterWithoutItsParentIsFoundAndCanBeDeleted) {
  BareSession session(top + "/app", Options());
  for (const char* parent : {"/a", "/m", "/z"}) {
    Must(session.Call(&Backend::AdvanceSequence, parent, 7));
  }
  for (const char* key : {"/app/a", "/app/z"}) Must(server->Call("etcdctl", {"del", key}));

  const auto all = Census(session);
  EXPECT_THAT(all, ElementsAre(Key("/a"), Key("/m"), Key("/z")));
  for (const auto& [path, entry] : all) EXPECT_EQ(entry.next_sequence, 7) << path;
  EXPECT_EQ(session.Scan("/z").at("/z").next_sequence, 7);

  Write as_scanned = Write::Delete("/a");
  as_scanned.if_version = all.at("/a").record.stat.version;
  EXPECT_THAT(session.Apply({as_scanned, Write::Delete("/z")}), Each(Error::kNone));
  EXPECT_THAT(Census(session), ElementsAre(Key("/m")));
}

TEST_F(EtcdCensusTest, TheCountersOfRootsAroundAndInsideAreFound) {
  BareSession outer(top, Options());
  BareSession session(top + "/app", Options());
  BareSession inner(top + "/app/x", Options());
  const auto advance = [](BareSession& by, const char* parent, std::int64_t next) {
    Must(by.Call(&Backend::AdvanceSequence, parent, next));
  };
  advance(outer, "/app", 11);
  advance(outer, "/app/q", 12);
  advance(session, "/q", 5);
  advance(outer, "/app/keyless", 13);
  advance(outer, "/app-other", 99);
  advance(inner, "/", 14);
  advance(inner, "/-early", 15);
  advance(inner, "/q", 16);
  advance(inner, "/keyless", 17);
  // These put the inner root's counters on a later page than the root itself.
  session.Put("/x");
  for (int i = 0; i < 50; ++i) session.Put("/x/-filler" + std::to_string(i));
  for (const char* key : {"/app/keyless", "/app/x/keyless"}) {
    Must(server->Call("etcdctl", {"del", key}));
  }

  std::map<std::string, std::int64_t> found;
  const PageHandler collect = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      if (entry.next_sequence <= 1) continue;
      EXPECT_TRUE(found.emplace(entry.path, entry.next_sequence).second) << entry.path;
    }
    return Future<void>::Ready(absl::OkStatus());
  };
  Must(session.Call(&Backend::Scan, "/", ScanOptions{.census = true}, collect));
  const std::map<std::string, std::int64_t> expected = {
      {"/", 11},         {"/q", 12},   {"/keyless", 13},  {"/x", 14},
      {"/x/-early", 15}, {"/x/q", 16}, {"/x/keyless", 17}};
  EXPECT_EQ(found, expected);
  for (const auto& [parent, next] : expected) {
    EXPECT_EQ(Must(session.Call(&Backend::NextSequence, parent)), next) << parent;
  }
}

TEST_F(EtcdCensusTest, ARoleThatEndsAtThePrefixTakesACensusOfItsOwnKeys) {
  PutKeys({"/app", "/app/a"});
  Must(server->Call("add_user", {"app", "secret", "readwrite", "/app/"}));
  Must(server->Call("require_passwords"));
  Options options;
  options.credentials[top].username = "app";
  options.credentials[top].password = "secret";
  BareSession session(top + "/app", options);

  EXPECT_THAT(Census(session), ElementsAre(Key("/a")));
  EXPECT_EQ(Must(session.Call(&Backend::NextSequence, "/a")), 0);
  EXPECT_EQ(Outcome(session.Call(&Backend::CheckRoom, 1, 9'000'000)), Error::kOverloaded);
}

TEST_F(EtcdCensusTest, RoomIsMeasuredAgainstTheQuotaWithEachKeysOverhead) {
  BareSession session(top, Options());
  EXPECT_EQ(Outcome(session.Call(&Backend::CheckRoom, 1000, 4'000'000)), Error::kNone);

  const absl::Status refusal = session.Call(&Backend::CheckRoom, 100'000, 4'000'000).Get();
  EXPECT_EQ(ErrorOf(refusal), Error::kOverloaded);
  EXPECT_THAT(MessageOf(refusal), HasSubstr("quota of 8,000,000 bytes"));
}

}  // namespace
}  // namespace metastore::testing
