// The contract of Store's ephemeral records, watches and sessions.

#include <string>
#include <vector>

#include "conformance/fixture.h"

namespace metastore::testing {
namespace {

using ::testing::AnyOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::StartsWith;

using enum EventType;
using enum SessionEventType;

constexpr std::chrono::milliseconds kBrief{300};

class EphemeralSuite : public SuiteTest {};

TEST_P(EphemeralSuite, AnEphemeralRecordIsItsOwnersAndEndsWithIt) {
  const Store owner = OpenStore();
  const Store other = OpenStore();
  const Stat written = Must(owner.Put("/a/b", "v", {.ephemeral = true})).stat;

  for (const Stat& stat : {written, Must(owner.Get("/a/b")).value().stat}) {
    EXPECT_TRUE(stat.ephemeral && stat.created_by_self && stat.in_this_session);
    EXPECT_NE(stat.session, 0U);
  }
  const Stat foreign = Must(other.Get("/a/b", {.fresh = true})).value().stat;
  EXPECT_TRUE(foreign.ephemeral);
  EXPECT_FALSE(foreign.created_by_self || foreign.in_this_session);
  EXPECT_NE(foreign.session, 0U);

  Must(owner.Put("/a/persistent", ""));
  Must(owner.Close());
  EXPECT_THAT(Must(other.Children("/a", {.fresh = true})), ElementsAre("persistent"));
}

TEST_P(EphemeralSuite, AnEphemeralPutTakesOverWhateverWasThere) {
  const Store earlier = OpenStore();
  const Store later = OpenStore();
  const std::vector<std::string> paths = {"/persistent", "/foreign", "/compared"};
  Must(earlier.Put("/persistent", "old"));
  Must(earlier.Put("/foreign", "old", {.ephemeral = true}));
  const Version version = Must(earlier.Put("/compared", "old", {.ephemeral = true})).stat.version;

  for (const std::string& path : paths) {
    PutOptions options = {.ephemeral = true};
    if (path == "/compared") options.if_version = version;
    EXPECT_TRUE(Must(later.Put(path, "new", options)).stat.in_this_session) << path;
  }
  Must(earlier.Close());
  for (const std::string& path : paths) EXPECT_EQ(ValueAt(later, path), "new") << path;

  Must(later.Close());
  EXPECT_THAT(Must(OpenStore().Children("/", {.fresh = true})), IsEmpty());
}

TEST_P(EphemeralSuite, APlainPutOverAnEphemeralRecordTellsWhatItLeft) {
  const Store owner = OpenStore();
  const Store other = OpenStore();
  Must(owner.Put("/a", "old", {.ephemeral = true}));
  const bool still_ephemeral = Must(other.Put("/a", "new")).stat.ephemeral;

  Must(owner.Close());
  EXPECT_EQ(ValueAt(other, "/a").has_value(), !still_ephemeral);
}

TEST_P(EphemeralSuite, AnEphemeralRecordHasNoChildren) {
  const Store store = OpenStore();
  const Store other = OpenStore();
  Must(store.Put("/leaf", "v", {.ephemeral = true}));
  for (const Store& writer : {store, other}) {
    EXPECT_EQ(Outcome(writer.Put("/leaf/a", "")), Error::kInvalidArgument);
    EXPECT_EQ(Outcome(writer.Put("/leaf/a/b", "")), Error::kInvalidArgument);
    EXPECT_EQ(Outcome(writer.Put("/leaf/", "", {.sequential = true})), Error::kInvalidArgument);
  }
  EXPECT_THAT(Must(store.Children("/leaf", {.fresh = true})), IsEmpty());
  EXPECT_TRUE(Must(store.Get("/leaf")).value().stat.in_this_session);

  Must(store.Put("/parent", "old"));
  Must(store.Put("/parent/a", ""));
  EXPECT_EQ(Outcome(store.Put("/parent", "new", {.ephemeral = true})), Error::kNotEmpty);
  EXPECT_EQ(ValueAt(store, "/parent"), "old");
}

METASTORE_RUN_ON_EVERY_SUBJECT(EphemeralSuite);

class WatchSuite : public SuiteTest {};

TEST_P(WatchSuite, AWriterHearsEachOfItsChangesAndThenTheParents) {
  const Store store = OpenStore();
  Must(store.Put("/w", ""));
  const Recorder<Event> events;
  const Subscription watch = Must(store.Watch("/w", events));

  Must(store.Put("/w/a", "1"));
  ASSERT_TRUE(events.Awaits({kCreated, "/w/a"}));
  Must(store.Put("/w/a", "2"));
  ASSERT_TRUE(events.Awaits({kModified, "/w/a"}));
  Must(store.Delete("/w/a"));

  const std::vector<Event> expected = {{kCreated, "/w/a"},
                                       {kChildrenChanged, "/w"},
                                       {kModified, "/w/a"},
                                       {kDeleted, "/w/a"},
                                       {kChildrenChanged, "/w"}};
  const auto heard = [&] {
    std::vector<Event> items = events.items();
    // The parent's own creation may be reported late.
    std::erase(items, Event{kCreated, "/w"});
    return items;
  };
  Eventually([&] { return heard().size() >= expected.size(); });
  EXPECT_EQ(heard(), expected);
}

TEST_P(WatchSuite, AWatchCoversASubtreeThatDoesNotExistYetAndNothingBesideIt) {
  const Store watcher = OpenStore();
  const Store writer = OpenStore();
  const Recorder<Event> events;
  const Subscription watch = Must(watcher.Watch("/w", events));

  for (const char* path : {"/w-x", "/w0", "/wx/a", "/w", "/w/a/b/c"}) Must(writer.Put(path, ""));

  EXPECT_TRUE(events.Awaits({kCreated, "/w"}));
  EXPECT_TRUE(events.Awaits({kCreated, "/w/a/b/c"}));
  EXPECT_THAT(events.items(), Each(Field(&Event::path, AnyOf("/w", StartsWith("/w/")))));
}

TEST_P(WatchSuite, AListenerReadsTheChangeThatItWasToldOf) {
  const Store watcher = OpenStore();
  const Store writer = OpenStore();
  const Recorder<std::string> values;
  const Subscription watch = Must(watcher.Watch("/a", [&](const Event& event) {
    const auto record = watcher.Get(event.path).Get();
    values(record.ok() && *record ? (*record)->value : "nothing");
  }));

  for (const char* value : {"1", "2", "3"}) {
    Must(writer.Put("/a", value));
    ASSERT_TRUE(values.Awaits(value));
  }
  EXPECT_FALSE(values.Saw("nothing"));
}

TEST_P(WatchSuite, TheEndOfASessionIsHeardButNotItsPrivateRecords) {
  const Store watcher = OpenStore();
  const Recorder<Event> events;
  const Subscription watch = Must(watcher.Watch("/", events));

  const Store owner = OpenStore();
  Must(owner.Put("/a", "", {.ephemeral = true}));
  ASSERT_TRUE(events.Awaits({kCreated, "/a"}));
  Must(owner.Close());

  EXPECT_TRUE(events.Awaits({kDeleted, "/a"}));
  EXPECT_THAT(events.items(), Each(Field(&Event::path, Not(StartsWith("/.metastore")))));
}

TEST_P(WatchSuite, NestedWatchesEndIndependently) {
  const Store store = OpenStore();
  const Recorder<Event> inner;
  const Recorder<Event> middle;
  const Recorder<Event> outer;
  Subscription middle_watch = Must(store.Watch("/a/b", middle));
  Subscription outer_watch = Must(store.Watch("/a", outer));
  const Subscription inner_watch = Must(store.Watch("/a/b/c", inner));

  middle_watch.Cancel();
  Must(store.Put("/a/b/c/1", ""));
  EXPECT_TRUE(outer.Awaits({kCreated, "/a/b/c/1"}));
  outer_watch.Cancel();
  Must(store.Put("/a/b/c/2", ""));

  EXPECT_TRUE(inner.Awaits({kCreated, "/a/b/c/1"}));
  EXPECT_TRUE(inner.Awaits({kCreated, "/a/b/c/2"}));
  EXPECT_FALSE(outer.Saw({kCreated, "/a/b/c/2"}));
  EXPECT_THAT(middle.items(), IsEmpty());
}

METASTORE_RUN_ON_EVERY_SUBJECT(WatchSuite);

class SessionSuite : public SuiteTest {};

TEST_P(SessionSuite, AnIdleSessionOutlivesItsTimeout) {
  const Options options = ShortSession();
  const Store store = OpenStore(options);
  const Recorder<SessionEventType> session;
  const Subscription listening = RecordSessionEvents(store, session);
  Must(store.Put("/a", "v", {.ephemeral = true}));

  EXPECT_FALSE(
      Eventually([&] { return session.Saw(kSessionLost); }, options.session_timeout * 5 / 4));
  EXPECT_TRUE(Must(store.Get("/a", {.fresh = true})).value().stat.in_this_session);
}

TEST_P(SessionSuite, AFrozenServerCostsTheSessionOnTimeAndTheStoreRecovers) {
  const Options options = ShortSession();
  const Store store = OpenStore(options);
  const Recorder<SessionEventType> session;
  const Subscription listening = RecordSessionEvents(store, session);
  const Recorder<Event> events;
  const Subscription watch = Must(store.Watch("/w", events));
  Must(store.Put("/mine", "", {.ephemeral = true}));

  if (!Freeze()) GTEST_SKIP() << "the server cannot freeze";
  Future<Written> unanswered = store.Put("/unanswered", "", {.timeout = kBrief});
  // It is due within one timeout. The second is for a busy machine.
  EXPECT_TRUE(Eventually([&] { return session.Saw(kSessionLost); }, options.session_timeout * 2));
  EXPECT_THAT(session.items(), ElementsAre(kConnectionLost, kSessionLost));
  const Error outcome = Outcome(std::move(unanswered));
  EXPECT_THAT(outcome, AnyOf(Error::kOutcomeUnknown, Error::kUnavailable, Error::kTimeout));

  Revive();
  ASSERT_TRUE(session.Awaits(kSessionReestablished));
  EXPECT_THAT(session.items(),
              ElementsAre(kConnectionLost, kSessionLost, kReconnected, kSessionReestablished));
  EXPECT_TRUE(events.Awaits({kResync, "/w"}));
  Must(store.Put("/w", ""));
  EXPECT_TRUE(events.Awaits({kCreated, "/w"}));
  EXPECT_TRUE(Eventually([&] { return !ValueAt(store, "/mine"); }));
  if (outcome != Error::kOutcomeUnknown) {
    EXPECT_EQ(ValueAt(store, "/unanswered"), std::nullopt);
  }
}

TEST_P(SessionSuite, ClosingDoesNotWaitForAFrozenServer) {
  const Store store = OpenStore();
  if (!Freeze()) GTEST_SKIP() << "the server cannot freeze";
  Future<std::optional<Record>> get = store.Get("/a");
  Future<Written> put = store.Put("/a", "");

  const Future<void> closed = store.Close();
  ASSERT_TRUE(Eventually([&] { return closed.ready(); }, kPatience / 4));
  EXPECT_EQ(Outcome(std::move(get)), Error::kClosed);
  EXPECT_THAT(Outcome(std::move(put)), AnyOf(Error::kClosed, Error::kOutcomeUnknown));
}

TEST_P(SessionSuite, AStoreOpenedWhileTheServerIsDownWorksOnceItIsBack) {
  if (!Kill()) GTEST_SKIP() << "the server cannot be killed";
  const Store store = Must(Open(url(), LongSession()));
  EXPECT_EQ(Outcome(store.Put("/refused", "", {.timeout = kBrief})), Error::kUnavailable);

  Revive();
  Must(store.Put("/accepted", ""));
  EXPECT_THAT(Must(store.Children("/")), ElementsAre("accepted"));
}

TEST_P(SessionSuite, ARestartOfTheServerLosesNoWriteAndLeavesNoWatcherStale) {
  const Store store = OpenStore();
  const Recorder<SessionEventType> session;
  const Subscription listening = RecordSessionEvents(store, session);
  const Recorder<Event> events;
  const Subscription watch = Must(store.Watch("/w", events));
  Must(store.Put("/kept", "v"));
  Must(store.Put("/mine", "", {.ephemeral = true}));

  if (!Kill()) GTEST_SKIP() << "the server cannot be killed";
  Future<std::optional<Record>> waiting = store.Get("/kept", {.fresh = true});
  ASSERT_TRUE(session.Awaits(kConnectionLost));
  Revive();
  Must(OpenStore().Put("/w", ""));

  EXPECT_EQ(Must(std::move(waiting)).value().value, "v");
  EXPECT_TRUE(session.Awaits(kReconnected));
  EXPECT_TRUE(
      Eventually([&] { return events.Saw({kCreated, "/w"}) || events.Saw({kResync, "/w"}); }));
  // A server may forget its sessions, but never without the store saying so.
  EXPECT_TRUE(Eventually([&] { return session.Saw(kSessionLost) || ValueAt(store, "/mine"); }));
}

METASTORE_RUN_ON_EVERY_SUBJECT(SessionSuite);

}  // namespace
}  // namespace metastore::testing
