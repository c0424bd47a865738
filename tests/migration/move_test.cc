// What a migration carries over, and what running clients see of it.
#include <metastore/metastore.h>
#include <metastore/queued_lock.h>
#include <metastore/resource_lock.h>
#include <metastore/stats.h>

#include "tests/migration/fixture.h"

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Optional;
using Phases = MigrationPhase;

TEST_P(MigrationTest, MovesRunningWritersAndLosesNothing) {
  Client& a = AddReadyClient("a");
  Client& b = AddReadyClient("b");
  Writer first(cluster, a);
  Writer second(cluster, b);
  ASSERT_OK(a.store().Put("/parent/child", std::string("\0\xff", 2)).Get());
  ASSERT_OK(a.store().Put("/parent", "kept").Get());

  ASSERT_OK(Migrate());

  ASSERT_TRUE(first.MakesProgress() && second.MakesProgress());
  EXPECT_THAT(first.MissingIn(target), IsEmpty());
  EXPECT_THAT(second.MissingIn(target), IsEmpty());
  EXPECT_EQ(first.failures() + second.failures(), 0);
  EXPECT_EQ(ValueIn(target, "/parent"), "kept");
  EXPECT_EQ(ValueIn(target, "/parent/child"), std::string("\0\xff", 2));
  EXPECT_EQ(source.Read(first.acknowledged().back()), std::nullopt);
  EXPECT_EQ(a.store().Stats().Get()->migrations, 1);
}

TEST_P(MigrationTest, AWriteInFlightLandsBeforeTheCopyAndALaterOneWaits) {
  Client& app = AddReadyClient("app");
  Interception slow = cluster.Intercept(Match().Puts().At("/slow"), Fault::kHoldRequest);
  auto in_flight = app.store().Put("/slow", "1");
  auto report = migrator.Start(target.url());
  ASSERT_TRUE(cluster.RunUntil([&] { return Phase() == Phases::kPreparation; }));
  cluster.Advance(1s);
  auto later = app.store().Put("/later", "2");
  cluster.Advance(1s);

  EXPECT_EQ(Phase(), Phases::kPreparation);
  EXPECT_FALSE(later.ready());
  EXPECT_THAT(migrator.Status().Get()->waiting_for, ElementsAre(::testing::HasSubstr("app")));
  slow.Release();
  ASSERT_OK(report.Get());
  ASSERT_OK(in_flight.Get());
  ASSERT_OK(later.Get());
  EXPECT_EQ(ValueIn(target, "/slow"), "1");
  EXPECT_EQ(ValueIn(target, "/later"), "2");
  EXPECT_EQ(source.Read("/later"), std::nullopt);
}

TEST_P(MigrationTest, LocksStayHeldAndQuietThroughThePause) {
  Client& app = AddReadyClient("app");
  auto lock = LockManager(app.store()).Acquire("/locks/a", "app").Get();
  ASSERT_OK(lock);
  const Token token = *lock->ValidToken();
  std::vector<LockState> states;
  const Subscription listening =
      lock->OnChange([&](const LockEvent& event) { states.push_back(event.state); });
  std::vector<std::pair<SessionEventType, SessionCause>> events;
  const Subscription session = app.store().OnSessionEvent(
      [&](const SessionEvent& event) { events.emplace_back(event.type, event.cause); });
  const int writes = cluster.WriteCount(app);

  auto halted = StartAndHaltBefore(Phases::kCompleted);
  cluster.Advance(5s);
  EXPECT_THAT(lock->ValidToken(), Optional(token));
  EXPECT_EQ((*app.store().Get("/locks/a", {.fresh = true}).Get())->value, "app");
  ASSERT_OK(halted.Finish());
  cluster.Advance(2min);

  EXPECT_EQ(cluster.WriteCount(app), writes + 1) << "only the copy";
  EXPECT_THAT(states, ElementsAre(LockState::kHeld));
  EXPECT_THAT(
      events,
      ElementsAre(std::pair(SessionEventType::kSessionLost, SessionCause::kMigration),
                  std::pair(SessionEventType::kSessionReestablished, SessionCause::kMigration)));
  EXPECT_EQ(target.OwnerOf("/locks/a"), "app");
  LockManager rival(AddReadyClient("rival", target.url()).store());
  EXPECT_EQ(ErrorOf(rival.Acquire("/locks/a", "rival").Get()), Error::kLockBusy);
  ASSERT_OK(lock->Release().Get());
  EXPECT_GT(*rival.Acquire("/locks/a", "rival").Get()->ValidToken(), token);
}

TEST_P(MigrationTest, AClientThatStartsInAnyPhaseEndsOnTheTarget) {
  std::vector<Future<Written>> puts;
  const auto start = [&](const std::string& name) {
    puts.push_back(cluster.AddClient(name).store().Put("/" + name, name));
    cluster.Advance(100ms);
  };
  Interception copying = cluster.Intercept(Entering(Phases::kCopying), Fault::kHoldRequest);
  Interception commit = cluster.Intercept(Entering(Phases::kCompleted), Fault::kHoldRequest);
  auto halted = StartAndHaltBefore(Phases::kPreparation);
  start("precopy");
  halted.hold.Release();
  ASSERT_TRUE(cluster.RunUntil([&] { return copying.count() == 1; }));
  start("preparation");
  copying.Release();
  ASSERT_TRUE(cluster.RunUntil([&] { return commit.count() == 1; }));
  start("copying");
  commit.Release();
  ASSERT_OK(halted.Finish());
  start("completed");

  for (auto& put : puts) ASSERT_OK(put.Get());
  for (const std::string name : {"precopy", "preparation", "copying", "completed"}) {
    EXPECT_EQ(ValueIn(target, "/" + name), name);
    EXPECT_EQ(source.Read("/" + name).has_value(), name == "precopy");
  }
}

TEST_P(MigrationTest, SequencesGoOnRisingEvenBelowAnEmptiedParent) {
  Store& store = AddReadyClient("app").store();
  const auto draw = [&](const char* prefix) {
    return store.Put(prefix, "", {.sequential = true}).Get()->path;
  };
  ASSERT_OK(store.Put("/ids", "parent").Get());
  for (int i = 0; i < 5; ++i) ASSERT_OK(store.Delete(draw("/ids/n-")).Get());
  MigrationOptions options;
  options.drop_capabilities = {Capability::kOrderedSequences};
  auto halted = StartAndHaltBefore(Phases::kPreparation, options);
  draw("/ids/n-");
  const std::string last = draw("/ids/n-");
  const std::string top = draw("/top-");
  ASSERT_OK(store.Delete(last).Get());
  ASSERT_OK(store.Delete(top).Get());
  ASSERT_OK(halted.Finish());

  EXPECT_GT(draw("/ids/n-"), last);
  EXPECT_GT(draw("/top-"), top);
  EXPECT_EQ(ValueIn(target, "/ids"), "parent");
}

TEST_P(MigrationTest, WaitersKeepTheirOrderAndTokensRise) {
  std::vector<Future<LockHandle>> queue;
  // Named against the order of their arrival.
  for (const char* name : {"c", "b", "a"}) {
    queue.push_back(Mutex(AddReadyClient(name).store(), "/mutex").Lock());
    cluster.Advance(100ms);
  }
  ASSERT_OK(Migrate());

  Token previous = 0;
  for (size_t i = 0; i < queue.size(); ++i) {
    cluster.Advance(5s);
    ASSERT_TRUE(queue[i].ready());
    for (size_t j = i + 1; j < queue.size(); ++j) EXPECT_FALSE(queue[j].ready());
    const auto grant = queue[i].Get();
    ASSERT_OK(grant);
    ASSERT_TRUE(grant->ValidToken());
    EXPECT_GT(*grant->ValidToken(), std::exchange(previous, *grant->ValidToken()));
  }
}

TEST_P(MigrationTest, AWaiterThatIsSlowToSwitchIsNotGrantedOnTheEmptiedSource) {
  Client& holder = AddReadyClient("holder");
  Client& waiter = AddReadyClient("waiter");
  auto held = Mutex(holder.store(), "/mutex").Lock().Get();
  auto waiting = Mutex(waiter.store(), "/mutex").Lock();
  auto halted = StartAndHaltBefore(Phases::kCompleted);
  cluster.HoldNotifications(waiter);
  ASSERT_OK(halted.Finish());
  cluster.Advance(1s);

  auto seen = waiter.store().Children("/mutex", {.fresh = true});
  cluster.Advance(1s);
  cluster.RestoreNotifications(waiter);
  EXPECT_EQ(seen.Get()->size(), 2);
  cluster.Advance(1min);
  EXPECT_FALSE(waiting.ready());
  ASSERT_OK(held->Release().Get());
  ASSERT_OK(waiting.Get());
}

TEST_P(MigrationTest, AnOldVersionMatchesExactlyIfItsRecordIsUnchanged) {
  Store& store = AddReadyClient("app").store();
  const auto put = [&](const char* path) { return store.Put(path, "v").Get()->stat.version; };
  const Version unchanged = put("/unchanged");
  const Version doomed = put("/doomed");
  const Version before_precopy = put("/rewritten-early");
  put("/rewritten-early");
  const Version during_precopy = put("/rewritten-late");
  const Version after_switch = put("/rewritten-after");
  const Version gone = put("/gone");
  const Version ephemeral = store.Put("/mine", "v", {.ephemeral = true}).Get()->stat.version;
  auto halted = StartAndHaltBefore(Phases::kPreparation);
  const Version newest = put("/rewritten-late");
  ASSERT_OK(store.Delete("/gone").Get());
  ASSERT_OK(halted.Finish());
  put("/rewritten-after");

  // Another process, with the version as text.
  Store& other = AddReadyClient("other", target.url()).store();
  const auto swap = [&](const char* path, Version version) {
    return ErrorOf(other.Put(path, "w", {.if_version = *Version::Parse(version.ToString())}).Get());
  };
  EXPECT_EQ(swap("/rewritten-early", before_precopy), Error::kBadVersion);
  EXPECT_EQ(swap("/rewritten-late", during_precopy), Error::kBadVersion);
  EXPECT_EQ(swap("/rewritten-after", after_switch), Error::kBadVersion);
  EXPECT_EQ(swap("/gone", gone), Error::kBadVersion);
  EXPECT_EQ(ErrorOf(store.Delete("/gone", {.if_version = gone}).Get()), Error::kNotFound);
  EXPECT_EQ(swap("/rewritten-late", newest), Error::kNone);
  EXPECT_EQ(swap("/unchanged", unchanged), Error::kNone);
  EXPECT_EQ(swap("/unchanged", unchanged), Error::kBadVersion);
  ASSERT_OK(store.Delete("/doomed", {.if_version = doomed}).Get());
  ASSERT_OK(store.Put("/mine", "w", {.if_version = ephemeral, .ephemeral = true}).Get());
}

TEST_P(MigrationTest, WatchesFollowAndAReaderNeedsNoRegistration) {
  Options reading;
  reading.read_only = true;
  Client& reader = cluster.AddClient("reader", reading);
  std::vector<Event> events;
  const auto watch =
      reader.store().Watch("/a", [&](const Event& event) { events.push_back(event); }).Get();
  EXPECT_THAT(migrator.Plan(target.url()).Get()->participants, IsEmpty());
  ASSERT_OK(Migrate());
  cluster.Advance(1s);
  ASSERT_OK(target.Put("/a", "new"));
  cluster.Advance(1s);

  EXPECT_THAT(events, Contains(Event{EventType::kResync, "/a"}));
  EXPECT_EQ(events.back(), (Event{EventType::kCreated, "/a"}));
  EXPECT_EQ((*reader.store().Get("/a").Get())->value, "new");
  EXPECT_EQ(ErrorOf(reader.store().Put("/a", "").Get()), Error::kReadOnly);
}

TEST_P(MigrationTest, RunningClientsDoNotNoticeTheSourceShuttingDown) {
  Client& app = AddReadyClient("app");
  Client& slow = AddReadyClient("slow");
  auto lock = LockManager(slow.store()).Acquire("/lock", "slow").Get();
  const auto token = lock->ValidToken();
  auto halted = StartAndHaltBefore(Phases::kCompleted);
  cluster.Partition(slow, source);
  ASSERT_OK(halted.Finish());
  source.Stop();
  cluster.Advance(5min);

  EXPECT_EQ(lock->ValidToken(), token);
  cluster.ExpireSession(app);
  cluster.Advance(1s);
  ASSERT_OK(app.store().Put("/a", "1").Get());
  ASSERT_OK(slow.store().Put("/b", "1").Get());
}

TEST_P(MigrationTest, TheFirstUrlForwardsThroughAChain) {
  Client& app = AddReadyClient("app");
  auto lock = LockManager(app.store()).Acquire("/lock", "app").Get();
  Writer writer(cluster, app);
  Server& third = cluster.AddServer("third", std::get<0>(GetParam()));
  ASSERT_OK(Migrate());
  const Migrator onward = MigratorOn(admin, target.url());
  EXPECT_THAT(onward.Start(source.url()).Get(),
              FailsWith(Error::kMigrationFailed, "only forwards"));
  ASSERT_OK(onward.Start(third.url()).Get());

  ASSERT_OK(cluster.AddClient("late").store().Put("/late", "1").Get());
  ASSERT_TRUE(writer.MakesProgress());
  EXPECT_EQ(ValueIn(third, "/late"), "1");
  EXPECT_THAT(writer.MissingIn(third), IsEmpty());
  EXPECT_EQ(third.OwnerOf("/lock"), "app");
  EXPECT_TRUE(lock->ValidToken());
  EXPECT_EQ(onward.CheckRetirement().Get()->clients.size(), 2);
}

TEST_P(MigrationTest, AnOutsidersWriteIsCopiedOrNamedAfterwards) {
  Client& app = AddReadyClient("app");
  for (const char* path : {"/changed", "/deleted", "/calm"}) ASSERT_OK(source.Put(path, "0"));
  Interception commit = cluster.Intercept(Entering(Phases::kCompleted), Fault::kHoldRequest);
  auto halted = StartAndHaltBefore(Phases::kCopying);
  ASSERT_OK(source.Put("/in-time", "1"));
  halted.hold.Release();
  ASSERT_TRUE(cluster.RunUntil([&] { return commit.count() == 1; }));
  ASSERT_OK(source.Put("/just-too-late", "1"));
  commit.Release();
  ASSERT_OK(halted.Finish());
  ASSERT_OK(source.Put("/changed", "1"));
  ASSERT_OK(source.Delete("/deleted"));
  ASSERT_OK(app.store().Put("/calm", "in the target").Get());

  EXPECT_EQ(ValueIn(target, "/in-time"), "1");
  const auto retirement = migrator.CheckRetirement().Get();
  ASSERT_OK(retirement);
  EXPECT_THAT(retirement->changed, ElementsAre("/changed", "/deleted", "/just-too-late"));
  EXPECT_THAT(retirement->clients, ElementsAre(::testing::HasSubstr("app")));
  EXPECT_THAT(migrator.Verify(target.url()).Get()->differences,
              ElementsAre("/calm: the values differ", "/changed: the values differ",
                          "/deleted: only in the target", "/just-too-late: missing in the target"));
}

TEST_P(MigrationTest, ChangesAreCopiedAlthoughTheWatchBreaks) {
  for (const char* path : {"/changed", "/dir/sub/deleted"}) ASSERT_OK(source.Put(path, "0"));
  auto halted = StartAndHaltBefore(Phases::kPreparation);
  cluster.DropNotifications(admin);
  ASSERT_OK(source.Put("/changed", "1"));
  ASSERT_OK(source.Put("/created", "1"));
  for (const char* path : {"/dir/sub/deleted", "/dir/sub", "/dir"})
    source.Delete(path).IgnoreError();
  cluster.Advance(1s);
  cluster.RestoreNotifications(admin);
  ASSERT_OK(halted.Finish());

  EXPECT_EQ(ValueIn(target, "/changed"), "1");
  EXPECT_EQ(ValueIn(target, "/created"), "1");
  EXPECT_THAT(target.Paths("/dir"), IsEmpty());
  EXPECT_THAT(migrator.Verify(target.url()).Get()->differences, IsEmpty());
}

TEST_P(MigrationTest, ThePauseDoesNotGrowWithTheData) {
  AddReadyClient("app");
  for (int i = 0; i < 1500; ++i) ASSERT_OK(source.Put("/many/r" + std::to_string(i), "v"));
  const Interception in_pause = cluster.Intercept(
      Match().From(admin).Within("/many").Where([&](auto&) { return Flag().pauses(); }),
      Fault::kNone, {.times = InterceptOptions::kAlways});

  const auto report = migrator.Start(target.url()).Get();
  ASSERT_OK(report);
  EXPECT_GE(report->records, 1500);
  EXPECT_EQ(in_pause.count(), 0);
  EXPECT_EQ(target.Children("/many").size(), 1500);
}

TEST_P(MigrationTest, AnOfflineMoveCopiesNothingBeforeThePause) {
  Writer writer(cluster, AddReadyClient("app"));
  ASSERT_TRUE(writer.MakesProgress());
  MigrationOptions options;
  options.offline = true;
  auto halted = StartAndHaltBefore(Phases::kPreparation, options);
  EXPECT_THAT(target.Paths("/log"), IsEmpty());
  ASSERT_OK(halted.Finish());
  EXPECT_THAT(writer.MissingIn(target), IsEmpty());
}

TEST_P(MigrationTest, ARehearsalPausesButLeavesBothStoresAsTheyWere) {
  Client& app = AddReadyClient("app");
  auto lock = LockManager(app.store()).Acquire("/locks/a", "app").Get();
  const auto token = lock->ValidToken();
  Writer writer(cluster, app);
  MigrationOptions options;
  options.rehearse = true;
  const auto report = migrator.Start(target.url(), options).Get();
  ASSERT_OK(report);

  EXPECT_EQ(report->phase, Phases::kNotStarted);
  EXPECT_GT(report->pause, 0ms);
  ASSERT_TRUE(writer.MakesProgress());
  EXPECT_THAT(writer.MissingIn(source), IsEmpty());
  EXPECT_THAT(target.Children("/"), ::testing::Each(".metastore"));
  EXPECT_EQ(lock->ValidToken(), token);
  ASSERT_OK(Migrate());
}

// Pulsar's side is played by hand here, as facts of its protocol.

TEST_P(MigrationTest, ClientsTakePartWhenPulsarCoordinates) {
  ASSERT_OK(source.Put(internal::kPulsarRoot, ""));
  Client& app = AddReadyClient("app");
  auto lock = LockManager(app.store()).Acquire("/lock", "app").Get();
  const auto set_phase = [&](const std::string& phase) {
    ASSERT_OK(source.Put(internal::kPulsarFlagPath,
                         R"({"phase":")" + phase + R"(","targetUrl":"memory:target"})"));
    cluster.Advance(15s);
  };
  EXPECT_EQ(source.Children(internal::kPulsarParticipants).size(), 1);
  set_phase("PREPARATION");
  EXPECT_THAT(source.Children(internal::kPulsarParticipants), IsEmpty());
  EXPECT_EQ(Phase(), Phases::kPreparation) << "its flag is not ours to fail";
  set_phase("FAILED");
  EXPECT_EQ(source.Children(internal::kPulsarParticipants).size(), 1);
  EXPECT_EQ(target.Read("/lock"), std::nullopt);

  set_phase("PREPARATION");
  auto waiting = app.store().Put("/a", "1");
  set_phase("COMPLETED");
  ASSERT_OK(waiting.Get());
  EXPECT_EQ(ValueIn(target, "/a"), "1");
  EXPECT_EQ(target.OwnerOf("/lock"), "app");
  EXPECT_TRUE(lock->ValidToken());
}

TEST_P(MigrationTest, TheCoordinatorWaitsForPulsarsBrokersAndKeepsTheirVersions) {
  const std::string broker = std::string(internal::kPulsarParticipants) + "/id-0000000001";
  ASSERT_OK(source.Put(broker, "", {.ephemeral = true}));
  for (int i = 0; i < 50; ++i) ASSERT_OK(source.Put("/ledger", "v"));
  auto report = migrator.Start(target.url());
  if (std::get<1>(GetParam()) == Scope::kSession) {
    EXPECT_THAT(report.Get(), FailsWith(Error::kMigrationFailed, "only to Oxia"));
    return;
  }
  cluster.Advance(5s);
  EXPECT_EQ(Phase(), Phases::kPreparation);
  ASSERT_OK(source.Delete(broker));
  ASSERT_OK(report.Get());

  const Version version = source.Read("/ledger")->stat.version;
  EXPECT_EQ(target.Read("/ledger")->stat.version, version);
  EXPECT_GT(target.Put("/ledger", "w")->stat.version.number(), version.number());
  EXPECT_THAT(target.Paths(internal::kPulsarRoot), IsEmpty());
}

INSTANTIATE_TEST_SUITE_P(Scopes, MigrationTest,
                         ::testing::Combine(::testing::Values(Scope::kSession, Scope::kIdentity),
                                            ::testing::Values(Scope::kSession, Scope::kIdentity)),
                         [](const auto& info) {
                           const auto name = [](Scope scope) {
                             return scope == Scope::kSession ? "Session" : "Identity";
                           };
                           return std::string(name(std::get<0>(info.param))) + "To" +
                                  name(std::get<1>(info.param));
                         });

}  // namespace
}  // namespace metastore::testing
