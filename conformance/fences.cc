// Traits::fences: writes under a permit that any session can revoke.

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "conformance/bare_session.h"
#include "core/path.h"

namespace metastore::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Enough paths to reach every shard of a store that has several.
constexpr int kSpread = 24;

using FenceName = std::shared_ptr<const std::string>;

FenceName OpenFence(BareSession& session) {
  return std::make_shared<const std::string>(Must(session.Call(&Backend::OpenFence)));
}

Write Under(FenceName fence, Write write) {
  write.fence = std::move(fence);
  return write;
}

Write Flagged(bool Write::* flag, Write write) {
  write.*flag = true;
  return write;
}

Write Expecting(Version version, Write write) {
  write.if_version = version;
  return write;
}

std::vector<Write> Spread(const FenceName& fence, const std::string& parent) {
  std::vector<Write> writes;
  writes.reserve(kSpread);
  for (int i = 0; i < kSpread; ++i) {
    writes.push_back(Under(fence, Write::Put(parent + "/" + std::to_string(i), "v")));
  }
  return writes;
}

// All that a reader can tell of the user's records.
std::map<std::string, std::string> Snapshot(BareSession& session) {
  std::map<std::string, std::string> records;
  for (const auto& [path, entry] : session.Scan("/")) {
    if (internal::IsPrivate(path)) continue;
    const Stat& stat = entry.record.stat;
    records[path] = ::testing::PrintToString(
        std::tuple(entry.record.value, stat.version.number(), stat.ephemeral, entry.next_sequence));
  }
  return records;
}

// The events at and below `root`, for each path relative to it.
std::map<std::string, std::vector<EventType>> EventsBelow(const BareSession& session,
                                                          const std::string& root) {
  std::map<std::string, std::vector<EventType>> events;
  for (const Event& event : session.events().items()) {
    if (event.path.starts_with(root)) events[event.path.substr(root.size())].push_back(event.type);
  }
  return events;
}

// Makes a write of every form below `root`, and describes what came of each.
std::vector<std::string> WriteEveryForm(BareSession& session, const std::string& root,
                                        const FenceName& fence) {
  std::vector<std::string> story;
  std::map<std::string, std::int64_t> revisions;
  const auto apply = [&](Write write) {
    const bool remove = write.remove;
    const auto written = session.Apply(Under(fence, std::move(write)));
    story.emplace_back(Name(ErrorOf(written)));
    if (!written.ok()) return Version();
    const std::optional<Record> read = session.Get(written->path);
    EXPECT_EQ(read.has_value(), !remove) << written->path;
    if (!read) return Version();
    EXPECT_EQ(read->stat.version, written->stat.version) << written->path;
    EXPECT_GT(read->stat.revision, std::exchange(revisions[written->path], read->stat.revision));
    story.push_back(
        ::testing::PrintToString(std::tuple(written->path.substr(root.size()), read->value,
                                            read->stat.ephemeral, read->stat.in_this_session)));
    return written->stat.version;
  };

  const Version first = apply(Write::Put(root + "/implied/blind", "1"));
  const Version second = apply(Write::Put(root + "/implied/blind", "2"));
  apply(Expecting(first, Write::Put(root + "/implied/blind", "stale")));
  const Version third = apply(Expecting(second, Write::Put(root + "/implied/blind", "3")));
  apply(Expecting(third, Write::Put(root + "/missing", "")));
  apply(Flagged(&Write::if_absent, Write::Put(root + "/once", "1")));
  apply(Flagged(&Write::if_absent, Write::Put(root + "/once", "2")));
  for (int i = 0; i < 2; ++i) {
    apply(Flagged(&Write::sequential, Write::Put(root + "/queue/n", "item")));
    apply(Flagged(&Write::ephemeral, Write::Put(root + "/leaf", std::to_string(i))));
  }
  apply(Flagged(&Write::ephemeral, Flagged(&Write::sequential, Write::Put(root + "/queue/n", ""))));
  apply(Write::Put(root + "/leaf/child", ""));
  apply(Flagged(&Write::ephemeral, Write::Put(root + "/once", "3")));
  apply(Write::Delete(root + "/queue"));
  apply(Write::Delete(root + "/missing"));
  apply(Write::Delete(root + "/leaf"));
  apply(Expecting(second, Write::Delete(root + "/implied/blind")));
  apply(Expecting(third, Write::Delete(root + "/implied/blind")));
  apply(Write::Put(root + "/implied/blind", "again"));
  return story;
}

class FenceSuite : public SuiteTest {
 protected:
  BareSession OpenSession() const { return {url(), LongSession()}; }
};

TEST_P(FenceSuite, AnOpenFenceChangesNoResultAndNoEvent) {
  BareSession session = OpenSession();
  if (!session.info().traits.fences) GTEST_SKIP() << "the backend has no fences";
  BareSession watcher = OpenSession();
  Must(watcher.Call(&Backend::Watch, "/"));

  const std::vector<std::string> plain = WriteEveryForm(session, "/plain", nullptr);
  EXPECT_EQ(WriteEveryForm(session, "/fenced", OpenFence(session)), plain);

  Must(watcher.Call(&Backend::FlushWatches));
  auto events = EventsBelow(watcher, "/fenced");
  EXPECT_EQ(events, EventsBelow(watcher, "/plain"));
  EXPECT_THAT(events["/implied/blind"],
              ElementsAre(EventType::kCreated, EventType::kModified, EventType::kModified,
                          EventType::kDeleted, EventType::kCreated));
}

TEST_P(FenceSuite, AWriteUnderAClosedFenceChangesNothing) {
  BareSession session = OpenSession();
  if (!session.info().traits.fences) GTEST_SKIP() << "the backend has no fences";
  BareSession other = OpenSession();
  const Version stale = session.Put("/target", "older").stat.version;
  const Version current = session.Put("/target", "old").stat.version;
  Must(session.Apply(Flagged(&Write::sequential, Write::Put("/queue/n", ""))));
  Must(session.Apply(Flagged(&Write::ephemeral, Write::Put("/leaf", "old"))));
  const auto before = Snapshot(other);
  Must(other.Call(&Backend::Watch, "/"));

  // Those from the first delete of "/absent" on would fail anyway, and the fence's error comes
  // first.
  for (const Write& write :
       {Write::Put("/target", "new"), Write::Put("/new", ""), Write::Put("/new/below", ""),
        Expecting(current, Write::Put("/target", "new")), Write::Delete("/target"),
        Flagged(&Write::if_absent, Write::Put("/new", "")),
        Flagged(&Write::ephemeral, Write::Put("/target", "new")),
        Flagged(&Write::ephemeral, Write::Put("/leaf", "new")), Write::Delete("/leaf"),
        Flagged(&Write::sequential, Write::Put("/queue/n", "")),
        Flagged(&Write::sequential, Write::Put("/target/n", "")),
        Flagged(&Write::sequential, Write::Put("/new/n", "")), Write::Delete("/absent"),
        Write::Delete("/queue"), Write::Put("/leaf/child", ""),
        Expecting(stale, Write::Put("/target", "new")),
        Flagged(&Write::if_absent, Write::Put("/target", "new"))}) {
    // A new fence each time, so that its session cannot know yet that it is closed.
    const FenceName fence = OpenFence(session);
    Must(other.Call(&Backend::CloseFence, *fence));
    EXPECT_EQ(ErrorOf(session.Apply(Under(fence, write))), Error::kFenced) << write.path;
  }

  EXPECT_EQ(Snapshot(other), before);
  Must(other.Call(&Backend::FlushWatches));
  std::vector<Event> heard = other.events().items();
  std::erase_if(heard, [](const Event& event) { return internal::IsPrivate(event.path); });
  EXPECT_THAT(heard, IsEmpty());
}

TEST_P(FenceSuite, ClosingAFenceLeavesItsRecordsAndOtherWritesAlone) {
  BareSession session = OpenSession();
  if (!session.info().traits.fences) GTEST_SKIP() << "the backend has no fences";
  BareSession other = OpenSession();
  const FenceName closed = OpenFence(session);
  const FenceName open = OpenFence(session);
  EXPECT_NE(*closed, *open);
  ASSERT_THAT(session.Apply(Spread(closed, "/kept")), Each(Error::kNone));
  Must(session.Apply(Under(closed, Flagged(&Write::ephemeral, Write::Put("/leaf", "")))));
  const auto before = Snapshot(other);

  Must(other.Call(&Backend::CloseFence, *closed));
  Must(other.Call(&Backend::CloseFence, *closed));

  EXPECT_THAT(session.Apply(Spread(closed, "/kept")), Each(Error::kFenced));
  EXPECT_EQ(Snapshot(other), before);
  EXPECT_EQ(Outcome(session.Call(&Backend::Heartbeat)), Error::kNone);
  EXPECT_THAT(
      session.Apply({Under(closed, Write::Put("/shared/a", "")),
                     Under(open, Write::Put("/shared/b", "")), Write::Put("/shared/c", "")}),
      ElementsAre(Error::kFenced, Error::kNone, Error::kNone));

  session.Close();
  EXPECT_FALSE(other.Get("/leaf"));
  EXPECT_EQ(other.Get("/shared/b").value().stat.session, 0U);
  EXPECT_EQ(Outcome(other.Call(&Backend::CloseFence, *open)), Error::kNone);
}

TEST_P(FenceSuite, ShuttingOutFormerMembersSparesThePresentOnes) {
  BareSession coordinator = OpenSession();
  if (!coordinator.info().traits.fences) GTEST_SKIP() << "the backend has no fences";
  BareSession present = OpenSession();
  const FenceName fence = OpenFence(present);
  OpenSession().Close();

  Must(coordinator.Call(&Backend::ShutOutFormerMembers));

  EXPECT_THAT(present.Apply(Spread(fence, "/fenced")), Each(Error::kNone));
  for (const Write& write : Spread(nullptr, "/plain")) Must(present.Apply(write));
  EXPECT_EQ(Outcome(present.Call(&Backend::Heartbeat)), Error::kNone);
}

TEST_P(FenceSuite, ContainingWritesChangesNoResult) {
  BareSession session = OpenSession();
  if (!session.info().traits.fences) GTEST_SKIP() << "the backend has no fences";
  const std::vector<std::string> plain = WriteEveryForm(session, "/plain", nullptr);

  for (const std::string root : {"/first", "/second"}) {
    Must(session.Call(&Backend::ContainWrites, true));
    EXPECT_EQ(WriteEveryForm(session, root, nullptr), plain);
    Must(session.Call(&Backend::ContainWrites, false));
    EXPECT_THAT(session.Apply(Spread(nullptr, root)), Each(Error::kNone));
  }
}

TEST_P(FenceSuite, ASessionThatIsShutOutWritesNothingMore) {
  BareSession successor = OpenSession();
  if (!successor.info().traits.fences) GTEST_SKIP() << "the backend has no fences";
  BareSession deposed = OpenSession();
  const FenceName fence = OpenFence(deposed);
  Must(deposed.Call(&Backend::ContainWrites, true));
  deposed.Put("/late");

  Must(successor.Call(&Backend::ShutOutSession, deposed.info().id));

  for (const FenceName& under : {fence, FenceName(), FenceName()}) {
    deposed.Call(&Backend::Apply, Spread(under, "/late")).Get().IgnoreError();
  }
  EXPECT_THAT(Must(successor.Call(&Backend::Children, "/late", true)), IsEmpty());
  EXPECT_EQ(Outcome(deposed.Call(&Backend::OpenFence)), Error::kSessionLost);
  EXPECT_FALSE(successor.Get(MemberPath(deposed.info().id)));
  EXPECT_EQ(Outcome(successor.Call(&Backend::ShutOutSession, deposed.info().id)), Error::kNone);
}

METASTORE_RUN_ON_EVERY_SUBJECT(FenceSuite);

}  // namespace
}  // namespace metastore::testing
