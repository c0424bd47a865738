// Stores that are full, numbers at the end of their range, and the client's own limits.
#include <limits>

#include "core/store_core.h"
#include "migration/control.h"
#include "tests/locks/fixture.h"

namespace metastore::testing {
namespace {

using ::testing::HasSubstr;

class LimitsTest : public SimulatedTest {};
METASTORE_UNDER_BOTH_SCOPES(LimitsTest);

// A full store.

TEST_P(LimitsTest, ANewClientOfAFullStoreReadsAndDeletesAndJoinsWhenThereIsRoom) {
  for (const Room room : {Room::kNoPuts, Room::kNoSessions}) {
    Take(alice.store().Put("/junk/deep/a", "x"));
    server.SetRoom(room);
    Client& late = cluster.AddClient(room == Room::kNoPuts ? "late" : "later");
    const Time began = cluster.Now();
    EXPECT_EQ(Take(late.store().Get("/junk/deep/a")).value().value, "x");
    const auto refused = late.store().Put("/more", "x").Get();
    EXPECT_EQ(ErrorOf(refused), Error::kOverloaded);
    EXPECT_THAT(MessageOf(refused.status()), HasSubstr("is full"));
    EXPECT_EQ(Fate(Mutex(late.store(), "/m").Lock()), Error::kOverloaded);
    Take(late.store().DeleteTree("/junk"));
    EXPECT_EQ(server.Read("/junk"), std::nullopt);
    EXPECT_LT(cluster.Now() - began, 1s);

    const std::size_t members = server.Children("/.metastore/members").size();
    server.SetRoom(Room::kPlenty);
    Settle();
    Take(late.store().Put("/more", "x", {.ephemeral = true}));
    EXPECT_EQ(server.OwnerOf("/more"), late.name());
    EXPECT_THAT(server.Children("/.metastore/members"), SizeIs(members + 1));
  }
}

TEST_P(LimitsTest, ADeleteWithoutAMemberRecordIsNotLostToAMigration) {
  Take(alice.store().Put("/a", "x"));
  server.SetRoom(Room::kNoSessions);
  Client& late = cluster.AddClient("late");
  Take(late.store().Ready());
  Interception held = cluster.Intercept(Match().From(late).Deletes(), Fault::kHoldRequest);
  Future<void> deleting = late.store().Delete("/a");
  ASSERT_TRUE(cluster.RunUntil([&] { return held.count() == 1; }));

  cluster.Pause(late);
  server.SetRoom(Room::kPlenty);
  Server& target = cluster.AddServer("target", Scope::kSession);
  Take(Migrate(server, target));
  cluster.HoldNotifications(late);
  held.Release();
  cluster.Resume(late);
  cluster.Advance(100ms);
  cluster.RestoreNotifications(late);
  const Error fate = Fate(std::move(deleting));
  if (CanGuard()) {
    EXPECT_EQ(fate, Error::kNone);
    EXPECT_NE(server.Read("/a"), std::nullopt);
    EXPECT_EQ(target.Read("/a"), std::nullopt);
  } else {
    EXPECT_EQ(fate, Error::kOutcomeUnknown);
  }
}

TEST_P(LimitsTest, NoMigrationStartsIntoAFullStore) {
  Server& target = cluster.AddServer("target", Scope::kSession);
  target.SetRoom(Room::kNoSessions);
  const auto report = Migrate(server, target).Get();
  EXPECT_THAT(MessageOf(report.status()), HasSubstr("is full"));
}

// Numbers.

TEST_P(LimitsTest, PutsStopBeforeRevisionsReachTheEpochsBits) {
  Take(alice.store().Put("/old", "x"));
  server.SkipToRevision(internal::kRevisionLimit - 1000);
  Take(alice.store().Put("/last", "x"));
  const auto refused = alice.store().Put("/next", "x").Get();
  EXPECT_EQ(ErrorOf(refused), Error::kOverloaded);
  EXPECT_THAT(MessageOf(refused.status()), HasSubstr("revisions"));
  EXPECT_EQ(server.Read("/next"), std::nullopt);
  EXPECT_EQ(Fate(LockManager(alice.store()).Acquire("/l", "alice")), Error::kOverloaded);
  EXPECT_NE(Take(alice.store().Get("/last")), std::nullopt);
  Take(alice.store().Delete("/old"));

  Server& target = cluster.AddServer("target", Scope::kSession);
  Take(Migrate(server, target));
  Take(alice.store().Put("/next", "x"));
}

TEST_P(LimitsTest, ARevisionThatDoesNotFitIsNeverAToken) {
  server.SkipToRevision(std::int64_t{1} << internal::kRevisionBits);
  const Time began = cluster.Now();
  EXPECT_EQ(Fate(LockManager(alice.store()).Acquire("/l", "alice")), Error::kOverloaded);
  EXPECT_EQ(Fate(Mutex(bob.store(), "/m").Lock()), Error::kOverloaded);
  EXPECT_LT(cluster.Now() - began, 1s);
}

TEST_P(LimitsTest, ContendersThatDrewOneNumberDoNotShareAMutex) {
  ASSERT_TRUE(server.Put("/m/other-lock-0000000000", "", {.ephemeral = true}).ok());
  EXPECT_EQ(Fate(Mutex(alice.store(), "/m").Lock()), Error::kOverloaded);
  Settle();
  EXPECT_THAT(server.Children("/m"), ElementsAre("other-lock-0000000000"));
}

TEST_P(LimitsTest, AnEntryWhoseNumberOverflowedIsNotOverlooked) {
  ASSERT_TRUE(server.Put("/m/other-lock--2147483648", "", {.ephemeral = true}).ok());
  EXPECT_EQ(Fate(Mutex(alice.store(), "/m").Lock()), Error::kOverloaded);
}

TEST_P(LimitsTest, ASequenceThatIsUsedUpRefusesAContenderAtOnce) {
  server.traits().max_sequence = 1;
  const LockHandle last = Take(Mutex(alice.store(), "/m").Lock());
  const Time began = cluster.Now();
  EXPECT_EQ(Fate(Mutex(bob.store(), "/m").Lock()), Error::kOverloaded);
  EXPECT_LT(cluster.Now() - began, 1s);
}

TEST_P(LimitsTest, ADocumentWhoseGenerationsAreUsedUpStaysReadable) {
  const std::string last = std::to_string(std::numeric_limits<std::int64_t>::max() - 1);
  const std::string document = R"({"format":1,"generation":)" + last + R"(,"reserved":5})";
  ASSERT_TRUE(server.Put("/ids", document).ok());
  EXPECT_EQ(Fate(Take(Counter::Open(alice.store(), "/ids")).Next()), Error::kOverloaded);
  EXPECT_EQ(server.Read("/ids").value().value, document);
}

TEST_P(LimitsTest, NoLockIsGrantedAfterAMoveThatFoundNoEpochLeft) {
  internal::Marker marker;
  marker.source = "memory:earlier";
  marker.epoch = marker.source_epoch = internal::kMaxEpoch;
  ASSERT_TRUE(server.Put(internal::kMarkerPath, marker.Serialize()).ok());
  Settle();
  EXPECT_EQ(Fate(Mutex(alice.store(), "/m").Lock()), Error::kOverloaded);
}

// The client's own limits.

TEST_P(LimitsTest, AWriteThatIsPastItsDeadlineIsNotSent) {
  // Whether the timer or the sender runs first is the seed's choice, so try often.
  for (int i = 0; i < 20; ++i) {
    EXPECT_EQ(Fate(alice.store().Put("/late", "x", {.timeout = 0s})), Error::kTimeout);
  }
  cluster.RunUntilIdle();
  EXPECT_EQ(cluster.WriteCount(alice, "/late"), 0);
}

TEST_P(LimitsTest, WritesThroughLocksAndRecipesCountAsPendingBytes) {
  Options options;
  options.max_pending_bytes = 1500;
  const Store& store = cluster.AddClient("frugal", options).store();
  const std::string large(1000, 'x');
  const ResourceLock lock = Take(LockManager(store).Acquire("/l", "frugal"));
  const DynamicConfig config = Take(DynamicConfig::Open(store, "/config"));

  Future<void> first = lock.UpdateValue(large);
  Future<Written> plain = store.Put("/a", large);
  Future<Written> guarded = lock.Put("/a", large);
  Future<void> update = lock.UpdateValue(large);
  Future<ResourceLock> acquire = LockManager(store).Acquire("/other", large);
  Future<Candidate> stand = Election(store, "/leader").Stand(large);
  Future<Registration> enrol = ServiceRegistry(store, "/up").Register("id", large);
  Future<void> set = config.Set("key", large);
  EXPECT_EQ(Fate(std::move(plain)), Error::kOverloaded);
  EXPECT_EQ(Fate(std::move(guarded)), Error::kOverloaded);
  EXPECT_EQ(Fate(std::move(update)), Error::kOverloaded);
  EXPECT_EQ(Fate(std::move(acquire)), Error::kOverloaded);
  EXPECT_EQ(Fate(std::move(stand)), Error::kOverloaded);
  EXPECT_EQ(Fate(std::move(enrol)), Error::kOverloaded);
  EXPECT_EQ(Fate(std::move(set)), Error::kOverloaded);
  Take(std::move(first));
  Take(store.Put("/a", large));
}

}  // namespace
}  // namespace metastore::testing
