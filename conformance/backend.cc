// The parts of Backend's contract that only locks and migration use.

#include <algorithm>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "conformance/bare_session.h"
#include "core/path.h"

namespace metastore::testing {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Key;
using ::testing::UnorderedElementsAreArray;

Write Guarded(Write write, std::string path, std::optional<Version> version = std::nullopt) {
  write.guard = Guard{std::move(path), version};
  return write;
}

Write With(bool Write::* flag, Write write) {
  write.*flag = true;
  return write;
}

Write At(Version version, Write write) {
  write.if_version = version;
  return write;
}

std::int64_t Draw(BareSession& session, std::string prefix) {
  const Written written =
      Must(session.Apply(With(&Write::sequential, Write::Put(std::move(prefix), ""))));
  return std::stoll(written.path.substr(written.path.size() - 10));
}

// Leaves out implied parents, which a backend may or may not have.
std::map<std::string, std::string> Values(const std::map<std::string, Entry>& entries) {
  std::map<std::string, std::string> values;
  for (const auto& [path, entry] : entries) {
    if (!entry.record.value.empty()) values[path] = entry.record.value;
  }
  return values;
}

class BackendSuite : public SuiteTest {
 protected:
  BareSession OpenSession() const { return {url(), LongSession()}; }
};

TEST_P(BackendSuite, EachSessionHasItsOwnIdAndMemberRecord) {
  BareSession first = OpenSession();
  BareSession second = OpenSession();
  EXPECT_NE(first.info().id, 0U);
  EXPECT_NE(first.info().id, second.info().id);
  EXPECT_GT(first.info().timeout, Duration::zero());
  EXPECT_EQ(Outcome(first.Call(&Backend::Heartbeat)), Error::kNone);

  const std::string member = MemberPath(first.info().id);
  EXPECT_EQ(first.Get(member).value().stat.session, first.info().id);
  EXPECT_THAT(second.Scan("/"), Contains(Key(member)));
  first.Close();
  EXPECT_FALSE(second.Get(member));
}

TEST_P(BackendSuite, AFailingWriteDoesNotFailItsNeighbours) {
  BareSession session = OpenSession();
  for (const char* path : {"/taken", "/full", "/full/child", "/doomed", "/updated", "/moved"}) {
    session.Put(path, "old");
  }
  const Version stale = session.Put("/moved", "old").stat.version;
  session.Put("/moved", "old");
  Must(session.Apply(With(&Write::ephemeral, Write::Put("/leaf", "old"))));

  EXPECT_THAT(
      session.Apply({Write::Put("/first", "new"),
                     With(&Write::if_absent, Write::Put("/taken", "new")), Write::Delete("/doomed"),
                     Write::Delete("/missing"), Write::Put("/updated", "new"),
                     Write::Delete("/full"), With(&Write::sequential, Write::Put("/queue/", "")),
                     At(stale, Write::Put("/moved", "new")), Write::Put("/leaf/child", "new"),
                     Write::Put("/needs/parents/last", "new")}),
      ElementsAre(Error::kNone, Error::kBadVersion, Error::kNone, Error::kNotFound, Error::kNone,
                  Error::kNotEmpty, Error::kNone, Error::kBadVersion, Error::kInvalidArgument,
                  Error::kNone));

  std::map<std::string, std::string> values = Values(session.Scan("/"));
  std::erase_if(values, [](const auto& value) { return internal::IsPrivate(value.first); });
  const std::map<std::string, std::string> expected = {
      {"/first", "new"}, {"/full", "old"},  {"/full/child", "old"}, {"/leaf", "old"},
      {"/moved", "old"}, {"/taken", "old"}, {"/updated", "new"},    {"/needs/parents/last", "new"}};
  EXPECT_EQ(values, expected);
}

TEST_P(BackendSuite, ARunOfPutsBelowAnEphemeralRecordFailsWithoutTheRunsAroundIt) {
  BareSession session = OpenSession();
  Must(session.Apply(With(&Write::ephemeral, Write::Put("/leaf", ""))));
  std::vector<Write> writes;
  std::vector<Error> expected;
  const std::size_t count = std::min<std::size_t>(session.info().traits.max_batch_operations, 250);
  for (std::size_t i = 0; i < count; ++i) {
    const bool doomed = i >= 130 && i < 150;
    writes.push_back(Write::Put((doomed ? "/leaf/" : "/tree/") + std::to_string(i), "new"));
    expected.push_back(doomed ? Error::kInvalidArgument : Error::kNone);
  }
  EXPECT_EQ(session.Apply(writes), expected);
  EXPECT_EQ(std::ssize(Values(session.Scan("/tree"))), std::ranges::count(expected, Error::kNone));
  EXPECT_THAT(Values(session.Scan("/leaf")), IsEmpty());
}

TEST_P(BackendSuite, AListingThatComesWithAPutHasItAndAllEarlierChildren) {
  BareSession session = OpenSession();
  std::map<std::string, std::vector<std::string>> children;
  for (const int batch : {1, 3, 1}) {
    std::vector<Write> writes;
    for (int i = 0; i < batch; ++i) {
      Write& write = writes.emplace_back(Write::Put("/queue" + std::to_string(i) + "/n", ""));
      write.sequential = true;
      write.siblings_may_overtake_events = children.empty();
      write.siblings = std::make_shared<std::optional<Future<std::vector<std::string>>>>();
    }
    const auto written = Must(session.Call(&Backend::Apply, writes));
    for (int i = 0; i < batch; ++i) {
      ASSERT_EQ(ErrorOf(written[i]), Error::kNone);
      const std::string parent(internal::ParentOf(written[i]->path));
      children[parent].emplace_back(internal::NameOf(written[i]->path));
      auto& offered = *writes[i].siblings;
      auto listing =
          offered ? *std::move(offered) : session.Call(&Backend::Children, parent, false);
      EXPECT_THAT(Must(std::move(listing)), UnorderedElementsAreArray(children[parent]));
    }
  }
}

TEST_P(BackendSuite, BatchesAsLargeAsTheTraitsAllowAreAnsweredInOrder) {
  BareSession session = OpenSession();
  const std::size_t count = std::min<std::size_t>(session.info().traits.max_batch_operations, 1000);
  std::vector<std::string> paths;
  std::vector<Write> writes;
  for (std::size_t i = 0; i < count; ++i) {
    paths.push_back("/a/b/c/" + std::to_string(i));
    writes.push_back(With(&Write::if_absent, Write::Put(paths.back(), paths.back())));
  }

  const auto written = Must(session.Call(&Backend::Apply, writes));
  paths.front() = "/missing";
  const auto read = Must(session.Call(&Backend::Get, paths, false));

  ASSERT_EQ(written.size(), count);
  ASSERT_EQ(read.size(), count);
  EXPECT_FALSE(Must(read.front()));
  for (std::size_t i = 1; i < count; ++i) {
    EXPECT_EQ(Must(written[i]).path, paths[i]);
    EXPECT_EQ(Must(read[i]).value().value, paths[i]);
  }
}

TEST_P(BackendSuite, AGuardedWriteAppliesOnlyWhileItsGuardHolds) {
  BareSession session = OpenSession();
  if (!session.info().traits.guarded_writes) GTEST_SKIP() << "the backend has no guards";
  const Version stale = session.Put("/guard").stat.version;
  const Version current = session.Put("/guard").stat.version;
  const Version target = session.Put("/target", "old").stat.version;

  for (const Guard& broken : {Guard{"/guard", stale}, Guard{"/missing", std::nullopt}}) {
    // The last three would fail anyway, and the guard's error comes first.
    for (const Write& write :
         {Write::Put("/target", "new"), Write::Put("/new/below", "new"), Write::Delete("/target"),
          With(&Write::ephemeral, Write::Put("/target", "new")),
          With(&Write::sequential, Write::Put("/target/", "new")), Write::Delete("/absent"),
          With(&Write::if_absent, Write::Put("/target", "new")),
          At(target, Write::Put("/absent", "new"))}) {
      EXPECT_EQ(ErrorOf(session.Apply(Guarded(write, broken.path, broken.version))), Error::kFenced)
          << write.path << " guarded on " << broken.path;
    }
  }
  EXPECT_THAT(session.Scan("/target"), ElementsAre(Key("/target")));
  EXPECT_FALSE(session.Get("/new/below"));

  EXPECT_THAT(session.Apply({Guarded(At(target, Write::Put("/target", "new")), "/guard", current),
                             Guarded(Write::Put("/fenced", ""), "/missing"),
                             Guarded(Write::Put("/new/below", ""), "/guard"),
                             Guarded(Write::Delete("/absent"), "/guard", current)}),
              ElementsAre(Error::kNone, Error::kFenced, Error::kNone, Error::kNotFound));
  EXPECT_EQ(session.Get("/guard").value().stat.version, current);
}

TEST_P(BackendSuite, AGuardOnAnEndedSessionsMemberRecordFails) {
  BareSession ended = OpenSession();
  BareSession session = OpenSession();
  if (!session.info().traits.guarded_writes) GTEST_SKIP() << "the backend has no guards";
  Must(ended.Apply(With(&Write::ephemeral, Write::Put("/lock", "ended"))));
  const Write takeover =
      Guarded(With(&Write::ephemeral, Write::Put("/lock", "new")), MemberPath(ended.info().id));

  EXPECT_TRUE(Must(session.Apply(takeover)).stat.in_this_session);
  ended.Close();
  EXPECT_EQ(ErrorOf(session.Apply(takeover)), Error::kFenced);
  EXPECT_EQ(session.Get("/lock").value().value, "new");
}

TEST_P(BackendSuite, AScanGivesEachRecordOfItsSubtreeOnce) {
  BareSession session = OpenSession();
  std::map<std::string, std::string> expected = {
      {"/s", "root"}, {"/s/a-b", "sibling"}, {"/s/a/implied/deep", "deep"}};
  for (const auto& [path, value] : expected) session.Put(path, value);
  for (const char* path : {"/r", "/s-x", "/s0", "/sx/a"}) session.Put(path, "outside");
  const std::size_t batch = std::min<std::size_t>(session.info().traits.max_batch_operations, 500);
  for (int next = 0; next < 2000;) {
    std::vector<Write> writes;
    for (; writes.size() < batch; ++next) {
      writes.push_back(
          Write::Put("/s/" + std::to_string(next % 7) + "/" + std::to_string(next), "v"));
      expected[writes.back().path] = "v";
    }
    ASSERT_THAT(session.Apply(std::move(writes)), Each(Error::kNone));
  }
  const Stat mine = Must(session.Apply(With(&Write::ephemeral, Write::Put("/s/mine", "e")))).stat;
  expected["/s/mine"] = "e";

  const std::map<std::string, Entry> found = session.Scan("/s");

  EXPECT_EQ(Values(found), expected);
  const Stat& scanned = found.at("/s/mine").record.stat;
  EXPECT_TRUE(scanned.ephemeral);
  EXPECT_EQ(scanned.session, mine.session);
  EXPECT_EQ(scanned.version, mine.version);
  EXPECT_EQ(scanned.revision, mine.revision);
  EXPECT_THAT(session.Scan("/absent"), IsEmpty());
}

TEST_P(BackendSuite, AScanOfLargeValuesComesInBoundedPagesAndEndsWithItsHandlersError) {
  BareSession session = OpenSession();
  constexpr std::size_t kRecords = 20;
  for (std::size_t i = 0; i < kRecords; ++i) {
    session.Put("/big/" + std::to_string(i), std::string(kMaxValueBytes, 'v'));
  }
  std::vector<std::size_t> pages;
  absl::Status answer;
  const PageHandler measure = [&](const std::vector<Entry>& page) {
    pages.push_back(0);
    for (const Entry& entry : page) pages.back() += entry.record.value.size();
    return Future<void>::Ready(answer);
  };

  Must(session.Call(&Backend::Scan, "/big", ScanOptions(), measure));
  EXPECT_EQ(std::accumulate(pages.begin(), pages.end(), std::size_t{0}), kRecords * kMaxValueBytes);
  EXPECT_THAT(pages, Each(::testing::Le(std::size_t{16} << 20)));

  pages.clear();
  answer = MakeError(Error::kCancelled, "enough");
  EXPECT_EQ(Outcome(session.Call(&Backend::Scan, "/big", ScanOptions(), measure)),
            Error::kCancelled);
  EXPECT_EQ(pages.size(), 1U);
}

TEST_P(BackendSuite, TheNextSequenceLiesBetweenTheLastNumberAndTheNext) {
  BareSession session = OpenSession();
  EXPECT_EQ(Must(session.Call(&Backend::NextSequence, "/absent")), 0);
  session.Put("/q", "parent");

  for (const std::string parent : {"/q", "/implied/q", "/"}) {
    const std::string prefix = internal::JoinPath(parent, "n");
    Draw(session, prefix);
    const std::int64_t last = Draw(session, prefix);
    Must(session.Apply(Write::Delete(internal::SequentialPath(prefix, last))));

    const std::int64_t next = Must(session.Call(&Backend::NextSequence, parent));
    EXPECT_GT(next, last) << parent;
    EXPECT_EQ(session.Scan("/").at(parent).next_sequence, next) << parent;
    EXPECT_GE(Draw(session, prefix), next) << parent;
  }
}

TEST_P(BackendSuite, AdvancingASequenceKeepsTheParentAndNeverGoesBack) {
  BareSession session = OpenSession();
  session.Put("/q", "precious");

  for (const std::string parent : {"/q", "/absent/q", "/"}) {
    for (const std::int64_t next : {300, 300, 5}) {
      Must(session.Call(&Backend::AdvanceSequence, parent, next));
    }
    const std::int64_t next = Must(session.Call(&Backend::NextSequence, parent));
    EXPECT_GE(next, 300) << parent;
    EXPECT_LT(next, 600) << parent;
    EXPECT_EQ(session.Scan("/").at(parent).next_sequence, next) << parent;
    EXPECT_GE(Draw(session, internal::JoinPath(parent, "n")), 300) << parent;
  }
  EXPECT_EQ(session.Get("/q").value().value, "precious");
  EXPECT_EQ(Must(session.Call(&Backend::Children, "/q", true)).size(), 1U);
}

TEST_P(BackendSuite, AFlushWaitsForEveryCommittedChange) {
  BareSession watcher = OpenSession();
  BareSession writer = OpenSession();
  Must(watcher.Call(&Backend::FlushWatches));
  Must(watcher.Call(&Backend::Watch, "/a"));
  Must(watcher.Call(&Backend::Watch, "/b"));

  for (int round = 0; round < 3; ++round) {
    std::vector<Write> writes;
    for (int i = 0; i < 20; ++i) {
      writes.push_back(
          Write::Put((i % 2 == 0 ? "/a/" : "/b/") + std::to_string(round * 20 + i), ""));
    }
    ASSERT_THAT(writer.Apply(writes), Each(Error::kNone));
    Must(watcher.Call(&Backend::FlushWatches));
    for (const Write& write : writes) {
      EXPECT_TRUE(watcher.events().Saw({EventType::kCreated, write.path})) << write.path;
    }
  }
}

TEST_P(BackendSuite, AChangeBelowNestedWatchesIsReportedOnce) {
  BareSession session = OpenSession();
  std::vector<Event> expected;
  const auto change = [&] {
    expected.push_back({EventType::kCreated, "/a/b/c/" + std::to_string(expected.size())});
    session.Put(expected.back().path);
  };

  for (const char* path : {"/a/b/c", "/a", "/a/b", "/"}) {
    Must(session.Call(&Backend::Watch, path));
    change();
  }
  for (const char* path : {"/", "/a", "/a/b"}) {
    session.Unwatch(path);
    change();
  }
  Must(session.Call(&Backend::FlushWatches));

  std::vector<Event> heard = session.events().items();
  std::erase_if(heard, [](const Event& event) { return !event.path.starts_with("/a/b/c/"); });
  EXPECT_THAT(heard, ::testing::UnorderedElementsAreArray(expected));
}

TEST_P(BackendSuite, AnImportedVersionIsKeptAndLaterOnesPassIt) {
  BareSession session = OpenSession();
  if (!session.info().traits.imports_versions) GTEST_SKIP() << "the backend imports no versions";
  const std::int64_t imported = session.Put("/probe").stat.version.number() + 200;
  Write write = Write::Put("/imported", "v");
  write.import_version = imported;

  EXPECT_EQ(Must(session.Apply(write)).stat.version.number(), imported);
  EXPECT_EQ(session.Get("/imported").value().stat.version.number(), imported);

  Must(session.Call(&Backend::RaiseVersions, imported));
  EXPECT_GT(Must(session.Apply(At(Version(imported), Write::Put("/imported", "w"))))
                .stat.version.number(),
            imported);
  // Enough paths to reach every shard.
  for (int i = 0; i < 20; ++i) {
    EXPECT_GT(session.Put("/" + std::to_string(i)).stat.version.number(), imported);
  }
}

METASTORE_RUN_ON_EVERY_SUBJECT(BackendSuite);

}  // namespace
}  // namespace metastore::testing
