// Records with a partition key or index entries, on Oxia itself and on `metastore serve`.
#include <map>
#include <string>
#include <vector>

#include "backends/schemes.h"
#include "conformance/bare_session.h"
#include "server/server.h"
#include "tests/backends/oxia/other_client.h"
#include "tests/harness/launched_server.h"

namespace metastore::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Key;
using ::testing::UnorderedElementsAre;

Write Placed(std::string path, std::string value, const Placement& placement) {
  Write write = Write::Put(std::move(path), std::move(value));
  write.placement = std::make_shared<Placement>(placement);
  return write;
}

Placement Indexed(Placement placement, const std::string& key) {
  placement.indexes.push_back({"by-owner", key});
  return placement;
}

// The parameter says whether the server is Oxia itself, of which the tests share one.
class PlacementTest : public ::testing::TestWithParam<bool> {
 protected:
  static void TearDownTestSuite() { real.reset(); }

  void SetUp() override {
    std::string address;
    if (GetParam()) {
      if (!real) {
        auto started = LaunchedServer::Start("oxia");
        if (ErrorOf(started) == Error::kUnsupported) GTEST_SKIP() << MessageOf(started.status());
        real = Must(std::move(started));
      }
      real->NewUrl();
      address = real->Address();
    } else {
      internal::server::ServerOptions options;
      options.listen = "127.0.0.1:0";
      served = Must(internal::server::Server::Start(options));
      address = served->address();
    }
    url = "oxia://" + address;
    other.emplace(address);
    Options options;
    options.session_timeout = std::chrono::minutes(5);
    ours.emplace(url, options);
  }

  // As OtherClient::Copies gives it.
  std::string At(const Placement& placement, const std::string& value) const {
    return std::to_string(other->ShardOf(*placement.partition_key)) + "=" + value;
  }

  // By path, what is unusual about each record that is not the library's.
  std::map<std::string, std::string> Census() {
    std::map<std::string, std::string> seen;
    const PageHandler note = [&](const std::vector<Entry>& page) {
      for (const Entry& entry : page) {
        if (entry.path.starts_with("/.metastore")) continue;
        const std::string words = entry.record.value + (entry.placed ? " placed" : "") +
                                  (entry.indexed ? " indexed" : "") +
                                  (entry.duplicated ? " duplicated" : "");
        EXPECT_TRUE(seen.emplace(entry.path, words).second) << entry.path;
      }
      return Future<void>::Ready(absl::OkStatus());
    };
    Must(ours->Call(&Backend::Scan, "/", ScanOptions{.census = true}, note));
    return seen;
  }

  static inline std::unique_ptr<LaunchedServer> real;
  std::unique_ptr<internal::server::Server> served;
  std::string url;
  std::optional<OtherClient> other;
  std::optional<BareSession> ours;
};

INSTANTIATE_TEST_SUITE_P(, PlacementTest, ::testing::Bool(),
                         [](const auto& real) { return real.param ? "Oxia" : "Serve"; });

TEST_P(PlacementTest, APlacedRecordIsReadListedScannedWatchedAndDeleted) {
  Must(ours->Call(&Backend::Watch, "/t"));
  other->Put("/t/k", "v", other->Away("/t/k"));
  EXPECT_TRUE(ours->events().Awaits({EventType::kCreated, "/t/k"}));
  EXPECT_EQ(ours->Get("/t/k").value().value, "v");
  EXPECT_THAT(Must(ours->Call(&Backend::Children, "/t", false)), ElementsAre("k"));
  EXPECT_THAT(ours->Scan("/t"), ElementsAre(Key("/t/k")));
  Must(ours->Apply(Write::Delete("/t/k")));
  EXPECT_THAT(other->Copies("/t/k"), IsEmpty());
}

TEST_P(PlacementTest, PutsKeepARecordsShardAndIndexEntriesAndObeyTheirConditions) {
  for (const int steps : {0, 1}) {
    const std::string path = "/t/100% é" + std::to_string(steps);
    const std::string owner = steps == 0 ? "ann" : "/deep/bob";
    const Placement placement = Indexed(other->Away(path, steps), owner);
    other->Put(path, "theirs", placement);

    Write write = Write::Put(path, "created");
    write.if_absent = true;
    EXPECT_EQ(ErrorOf(ours->Apply(write)), Error::kBadVersion);
    ours->Put(path, "first");
    write = Write::Put(path, "swapped");
    write.if_version = ours->Put(path, "second").stat.version;
    Must(ours->Apply(write));
    EXPECT_EQ(ErrorOf(ours->Apply(write)), Error::kBadVersion);

    EXPECT_THAT(other->Copies(path), ElementsAre(At(placement, "swapped")));
    EXPECT_THAT(other->Listed("by-owner", owner), ElementsAre(path));
  }
}

TEST_P(PlacementTest, ARecordThatWasPlacedBehindOurBackIsNotDoubled) {
  const Placement placement = other->Away("/k");
  ours->Put("/k", "plain");
  other->Delete("/k");
  other->Put("/k", "theirs", placement);
  ours->Put("/k", "ours");
  EXPECT_THAT(other->Copies("/k"), ElementsAre(At(placement, "ours")));
}

TEST_P(PlacementTest, BulkPutsSeeARecordThatWasPlacedOrIndexedJustBefore) {
  int number = 0;
  const auto bulk = [&](int count) {
    std::vector<Write> writes;
    while (count-- > 0) writes.push_back(Write::Put("/bulk/" + std::to_string(number++), "ours"));
    return writes;
  };
  for (const int steps : {0, 1}) {
    BareSession writer(url, Options());
    Must(writer.Call(&Backend::Apply, bulk(500)));
    for (int i = 0; i < 10; ++i) Must(writer.Call(&Backend::Apply, bulk(20)));
    if (served) {
      // It has stopped searching: only a parent and each shard's offset are read.
      EXPECT_TRUE(Eventually([&] {
        const auto before = served->Stats().read_batch_sizes.sum;
        Must(writer.Call(&Backend::Apply, bulk(20)));
        return served->Stats().read_batch_sizes.sum - before < 20;
      }));
    }

    const std::string path = "/bulk/" + std::to_string(number);
    const Placement placement =
        steps == 0 ? Indexed(other->Away(path, 0), "ann") : other->Away(path);
    other->Put(path, "theirs", placement);
    Must(writer.Call(&Backend::Apply, bulk(20)));
    EXPECT_THAT(other->Copies(path), ElementsAre(At(placement, "ours")));
    EXPECT_EQ(other->Listed("by-owner", "ann").size(), placement.indexes.size());
    other->Delete(path, placement);
  }
}

TEST_P(PlacementTest, APlacedParentIsUsedAndItsSequenceKeepsItsPlacement) {
  const Placement placement = Indexed(other->Away("/q"), "ann");
  other->Put("/q", "parent", placement);
  other->Put("/q/0000000001", "taken", other->Away("/q/0000000001"));
  ours->Put("/q/child");
  Write next = Write::Put("/q/", "");
  next.sequential = true;
  EXPECT_EQ(Must(ours->Apply(next)).path, "/q/0000000002");
  Must(ours->Call(&Backend::AdvanceSequence, "/q", 50));
  EXPECT_EQ(Must(ours->Apply(next)).path, "/q/0000000050");

  EXPECT_THAT(other->Copies("/q"), ElementsAre(At(placement, "parent")));
  EXPECT_THAT(other->Listed("by-owner", "ann"), ElementsAre("/q"));
  EXPECT_EQ(ErrorOf(ours->Apply(Write::Delete("/q"))), Error::kNotEmpty);
}

TEST_P(PlacementTest, APlacementMovesARecordWithItsSequenceAndReplacesItsIndexEntries) {
  Must(ours->Call(&Backend::AdvanceSequence, "/p", 40));
  for (const int steps : {1, 2, 2, 0}) {
    const std::string owner = "owner" + std::to_string(ours->Get("/p")->stat.revision);
    const Placement placement = Indexed(other->Away("/p", steps), owner);
    Write write = Placed("/p", owner, placement);
    write.if_absent = true;
    EXPECT_EQ(ErrorOf(ours->Apply(write)), Error::kBadVersion);
    write.if_absent = false;
    write.if_version = Version(1'000'000);
    EXPECT_EQ(ErrorOf(ours->Apply(write)), Error::kBadVersion);
    write.if_version = ours->Get("/p")->stat.version;
    Must(ours->Apply(write));

    EXPECT_THAT(other->Copies("/p"), ElementsAre(At(placement, owner)));
    EXPECT_THAT(other->Listed("by-owner", owner), ElementsAre("/p"));
    EXPECT_GE(Must(ours->Call(&Backend::NextSequence, "/p")), 40);
  }
  Must(ours->Apply(Placed("/p", "bare", Placement())));
  EXPECT_EQ(Census().at("/p"), "bare");
}

TEST_P(PlacementTest, ARecordPlacedTogetherWithItsChildHasOneCopy) {
  const Placement placement = other->Away("/p");
  EXPECT_THAT(ours->Apply({Write::Put("/p/child", ""), Placed("/p", "v", placement)}),
              ElementsAre(Error::kNone, Error::kNone));
  EXPECT_THAT(other->Copies("/p"), ElementsAre(At(placement, "v")));
}

TEST_P(PlacementTest, APlacedImportKeepsItsVersionAndShardWhenItsSequenceIsAdvanced) {
  const Placement placement = other->Away("/p");
  Write write = Placed("/p", "placed", placement);
  write.if_absent = true;
  write.import_version = 7;
  EXPECT_EQ(Must(ours->Apply(write)).stat.version, Version(7));
  write.placement = nullptr;
  EXPECT_EQ(ErrorOf(ours->Apply(write)), Error::kBadVersion);
  Must(ours->Call(&Backend::AdvanceSequence, "/p", 9));
  EXPECT_EQ(ours->Get("/p")->stat.version, Version(7));
  EXPECT_THAT(other->Copies("/p"), ElementsAre(At(placement, "placed")));
}

TEST_P(PlacementTest, AnIndexEntryThatOxiaCouldNotListIsRefused) {
  for (const char* key : {"", "a\x01", "\xff"}) {
    EXPECT_EQ(ErrorOf(ours->Apply(Placed("/p", "", Indexed({}, key)))), Error::kInvalidArgument);
  }
  EXPECT_THAT(other->Copies("/p"), IsEmpty());
}

TEST_P(PlacementTest, AKeyOnSeveralShardsIsOneRecordAndADeleteTakesAllCopies) {
  for (const int steps : {0, 1, 3})
    other->Put("/d", std::to_string(steps), other->Away("/d", steps));
  EXPECT_THAT(Must(ours->Call(&Backend::Children, "/", false)), ElementsAre(".metastore", "d"));
  EXPECT_EQ(ours->Scan("/d").at("/d").record.value, "0");
  Must(ours->Apply(Write::Delete("/d")));
  EXPECT_THAT(other->Copies("/d"), IsEmpty());
}

TEST_P(PlacementTest, ACensusAccountsForAllButBookkeeping) {
  ours->Put("/plain", "a");
  other->Put("/placed", "b", other->Away("/placed"));
  other->Put("/indexed", "c", Indexed({}, "ann"));
  other->Put("/twice", "d");
  other->Put("/twice", "hidden", other->Away("/twice"));
  other->Put("no path", "e", other->Away("no path"));
  other->Put("/odd//", "f");
  for (const char* key : {".metastore-raise", ".pulsar-oxia-session-canary-1"}) other->Put(key, "");
  Must(ours->Call(&Backend::AdvanceSequence, "/", 5));
  ours->Put("/", "root");

  const std::map<std::string, std::string> expected = {{"/", "root"},
                                                       {"/plain", "a"},
                                                       {"/placed", "b placed"},
                                                       {"/indexed", "c indexed"},
                                                       {"/twice", "d duplicated"},
                                                       {"no path", "e placed"},
                                                       {"/odd//", "f"}};
  EXPECT_EQ(Census(), expected);
}

TEST_P(PlacementTest, TheRootsValueAndItsSequenceLeaveEachOtherAlone) {
  ours->Put("/", "root");
  EXPECT_EQ(Census().at("/"), "root");
  EXPECT_FALSE(ours->Scan("/").contains("/"));
  Must(ours->Call(&Backend::AdvanceSequence, "/", 5));
  EXPECT_EQ(ours->Get("/").value().value, "root");
  ours->Put("/", "");
  EXPECT_GE(ours->Scan("/").at("/").next_sequence, 5);
}

TEST_P(PlacementTest, ASubtreeScanReachesRecordsFarBelowMissingParents) {
  std::string deep = "/top";
  for (int i = 0; i < 20; ++i) deep += "/x";
  other->Put(deep, "v");
  EXPECT_THAT(ours->Scan("/top"), ElementsAre(Key(deep)));
}

TEST_P(PlacementTest, AWatchOfTheRootReportsStrayKeys) {
  struct Listener : BackendListener {
    void OnDisconnected(std::string_view /*cause*/) override {}
    void OnReconnected() override {}
    void OnExpired(std::string_view /*cause*/) override {}
    void OnEvent(Event /*event*/) override {}
    void OnStrayKey(std::string key) override { keys(key); }

    Recorder<std::string> keys;
  };
  const auto listener = std::make_shared<Listener>();
  Options options;
  options.backend_factory = [&](BackendContext context) {
    context.listener = listener;
    return internal::OxiaScheme().make(std::move(context));
  };
  BareSession watcher(url, options);
  Must(watcher.Call(&Backend::Watch, "/"));
  for (const char* key : {"/fine", "bare", "/a//b", ".pulsar-oxia-session-canary-1"}) {
    other->Put(key, "");
  }
  other->Put("/placed", "", other->Away("/placed"));
  Must(ours->Call(&Backend::AdvanceSequence, "/", 5));
  Must(watcher.Call(&Backend::FlushWatches));
  EXPECT_THAT(listener->keys.items(), UnorderedElementsAre("bare", "/a//b", "/placed"));
}

TEST_P(PlacementTest, NumbersThatAnotherClientHasTakenToTheirEndNeitherRepeatNorOverflow) {
  constexpr std::int64_t kHighest = std::numeric_limits<std::int64_t>::max();
  Write next = Write::Put("/q/", "");
  next.sequential = true;
  for (const std::int64_t count : {kHighest, -kHighest}) {
    wire::oxia::Put put;
    put.set_key("/q");
    put.set_override_version(kHighest);
    put.set_override_modifications(count);
    other->Put(put);
    EXPECT_EQ(ErrorOf(ours->Apply(next)), Error::kUnsupported);
    EXPECT_GE(Must(ours->Call(&Backend::NextSequence, "/q")), ours->info().traits.max_sequence);
    EXPECT_EQ(ours->Get("/q")->stat.revision, (std::int64_t{1} << 52) - 1);
  }
  EXPECT_EQ(Outcome(ours->Call(&Backend::AdvanceSequence, "/r", kHighest)), Error::kUnsupported);
}

}  // namespace
}  // namespace metastore::testing
