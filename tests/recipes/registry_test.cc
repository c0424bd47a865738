#include <vector>

#include "tests/recipes/fixture.h"

namespace metastore::testing {
namespace {

constexpr const char* kWritable = "/available/b1";
constexpr const char* kReadOnly = "/available/readonly/b1";

// Alice is instance "b1", and Bob watches.
class RegistryTest : public RecipeTest {
 protected:
  static Future<Registration> Register(Client& client, std::string value = "host:3181",
                                       RegisterOptions options = {}) {
    return ServiceRegistry(client.store(), "/available").Register("b1", std::move(value), options);
  }

  // The owners of the writable and of the read-only record.
  std::pair<std::string, std::string> Owners() const {
    return {cluster.OwnerOf(kWritable), cluster.OwnerOf(kReadOnly)};
  }

  int expiries = 0;
  std::vector<std::string> heard;
  Registration presence = Must(Register(alice));
  Subscription expiry = presence.OnExpired([this](const absl::Status&) { ++expiries; });
  ServiceView view = Must(ServiceRegistry(bob.store(), "/available").Watch());
  Subscription hearing = view.OnChange([this](const std::string& id, const auto& now) {
    heard.push_back(id + (!now ? " gone" : now->read_only ? " read-only" : " writable"));
  });
};

TEST_P(RegistryTest, AViewFollowsAnInstanceThroughItsLife) {
  OutsiderPuts("/available/leftover", "a persistent record is no instance");
  cluster.RunUntilIdle();
  EXPECT_TRUE(presence.listed());
  EXPECT_THAT(view.Services(), ElementsAre(Pair("b1", Service{"host:3181", false})));

  Must(presence.SetReadOnly(true));
  Must(view.Refresh());
  EXPECT_THAT(view.Services(), ElementsAre(Pair("b1", Service{"host:3181", true})));
  Must(presence.SetReadOnly(false));
  cluster.RunUntilIdle();
  Must(presence.Unregister());
  cluster.RunUntilIdle();

  EXPECT_FALSE(presence.listed());
  EXPECT_THAT(heard, ElementsAre("b1 writable", "b1 read-only", "b1 writable", "b1 gone"));
}

TEST_P(RegistryTest, ComesBackByOneWriteAfterAnOutsideDelete) {
  for (const bool event_lost : {false, true}) {
    const int writes = cluster.WriteCount(alice, "/available");
    if (event_lost) cluster.DropNotifications(alice);
    OutsiderDeletes(kWritable);
    cluster.Advance(10min);

    EXPECT_THAT(Owners(), Pair("alice", ""));
    EXPECT_EQ(cluster.WriteCount(alice, "/available"), writes + 1);
  }
  EXPECT_EQ(expiries, 0);
}

TEST_P(RegistryTest, ComesBackInItsRoleAfterALostSession) {
  Must(presence.SetReadOnly(true));
  cluster.Partition(alice);
  Settle();
  EXPECT_FALSE(presence.listed());
  EXPECT_THAT(view.Services(), IsEmpty());

  cluster.Heal(alice);
  Settle();

  EXPECT_THAT(Owners(), Pair("", "alice"));
  EXPECT_TRUE(presence.listed());
  EXPECT_EQ(expiries, 0);
}

TEST_P(RegistryTest, NothingRegistersItAgainOnceUnregisterHasBegun) {
  auto slow = Await(Match().From(alice).Deletes().At(kWritable), Fault::kHoldRequest,
                    [&] { presence.Unregister().Detach(); });
  OutsiderDeletes(kWritable);
  cluster.Advance(1s);
  slow.Release();
  cluster.ExpireSession(alice);
  Settle();

  EXPECT_EQ(Outcome(presence.SetReadOnly(true)), Error::kLockLost);
  EXPECT_THAT(Owners(), Pair("", ""));
  EXPECT_EQ(expiries, 0);
}

TEST_P(RegistryTest, UnregisterAlsoRemovesTheRecordOfAFlipInFlight) {
  auto slow = Await(Match().From(alice).Puts().At(kReadOnly), Fault::kHoldRequest,
                    [&] { presence.SetReadOnly(true).Detach(); });
  auto unregistered = presence.Unregister();
  cluster.Advance(1s);
  slow.Release();

  Must(std::move(unregistered));

  EXPECT_THAT(Owners(), Pair("", ""));
}

TEST_P(RegistryTest, UnregisterStopsAFlipWhoseCreateIsUnsent) {
  cluster.Partition(alice, Outage::kReported);
  cluster.Advance(10ms);
  auto flip = presence.SetReadOnly(true);
  cluster.Advance(10ms);
  auto unregistered = presence.Unregister();
  cluster.Advance(10ms);
  cluster.Heal(alice);

  Must(std::move(unregistered));

  EXPECT_EQ(Outcome(std::move(flip)), Error::kLockLost);
  EXPECT_EQ(cluster.WriteCount(alice, kReadOnly), 0);
  EXPECT_THAT(Owners(), Pair("", ""));
}

TEST_P(RegistryTest, UnregisterWaitsForTheCleanupOfAFlipThatTimedOut) {
  auto slow = cluster.Intercept(Match().From(alice).Puts().At(kReadOnly), Fault::kHoldReply);
  ASSERT_EQ(Outcome(presence.SetReadOnly(true)), Error::kTimeout);
  cluster.After(1s, [slow]() mutable { slow.Release(); });

  Must(presence.Unregister());

  EXPECT_THAT(Owners(), Pair("", ""));
}

TEST_P(RegistryTest, UnregisterRemovesItsRecordAlthoughTheVersionMoved) {
  cluster.HoldNotifications(alice);
  Must(alice.store().Put(kWritable, "host:3181", {.ephemeral = true}));
  cluster.Intercept(Match().From(alice).Deletes().At(kWritable), Fault::kFail,
                    {.error = Error::kBadVersion});

  Must(presence.Unregister());

  EXPECT_THAT(Owners(), Pair("", ""));
}

TEST_P(RegistryTest, EndsInExactlyOneRoleHoweverFastItFlaps) {
  std::vector<Future<void>> flips;
  for (int i = 0; i <= 50; ++i) flips.push_back(presence.SetReadOnly(i % 2 == 0));
  EXPECT_FALSE(
      cluster.RunUntil([&] { return Owners() == std::pair<std::string, std::string>(); }, 10s));
  for (auto& flip : flips) Must(std::move(flip));

  EXPECT_THAT(Owners(), Pair("", "alice"));
  EXPECT_TRUE(presence.read_only());
  EXPECT_EQ(expiries, 0);
  EXPECT_THAT(heard, ::testing::Not(::testing::Contains("b1 gone")));
}

TEST_P(RegistryTest, EndsInExactlyOneRoleWhenItsSessionIsLostAmidFlips) {
  for (int delay = 0; delay < 12; ++delay) {
    for (int i = 0; i < 3; ++i) presence.SetReadOnly((delay + i) % 2 == 0).Detach();
    cluster.Advance(delay * 700us);
    cluster.ExpireSession(alice, {.linger = delay % 3 == 0});
    Settle();
    cluster.Sweep();
    Settle();

    EXPECT_EQ(presence.read_only(), delay % 2 == 0);
    EXPECT_EQ(cluster.OwnerOf(presence.read_only() ? kReadOnly : kWritable), "alice");
    EXPECT_EQ(cluster.Read(presence.read_only() ? kWritable : kReadOnly), std::nullopt);
  }
  EXPECT_EQ(expiries, 0);
}

TEST_P(RegistryTest, AFlipOntoSomeoneElsesRecordChangesNothing) {
  OutsiderPuts(kReadOnly, "other:3181", {.ephemeral = true});

  EXPECT_EQ(Outcome(presence.SetReadOnly(true)), Error::kLockBusy);
  EXPECT_THAT(Owners(), Pair("alice", "outsider"));
  EXPECT_FALSE(presence.read_only());
  EXPECT_TRUE(presence.listed());
}

TEST_P(RegistryTest, ExpiresOnceWhenSomeoneElseHasItsRecord) {
  OutsiderDeletes(kWritable);
  OutsiderPuts(kWritable, "other:3181", {.ephemeral = true});
  Settle();
  EXPECT_EQ(expiries, 1);
  EXPECT_EQ(Outcome(presence.SetReadOnly(true)), Error::kLockLost);

  absl::Status cause;
  const auto late = presence.OnExpired([&](const absl::Status& why) { cause = why; });
  cluster.RunUntilIdle();
  EXPECT_EQ(ErrorOf(cause), Error::kLockLost);

  Must(presence.Unregister());
  EXPECT_THAT(Owners(), Pair("outsider", ""));
  EXPECT_EQ(expiries, 1);
}

TEST_P(RegistryTest, ARestartedProcessTakesItsOldRecordOverInEitherRole) {
  cluster.Kill(alice);
  const Time crash = cluster.Now();
  Client& second = cluster.AddClient("second");
  const Registration restarted = Must(Register(second));
  EXPECT_THAT(Owners(), Pair("second", ""));

  cluster.Kill(second);
  const Registration again =
      Must(Register(cluster.AddClient("third"), "host:3181", {.read_only = true}));
  EXPECT_THAT(Owners(), Pair("", "third"));
  EXPECT_LT(cluster.Now() - crash, 1s);

  Settle();
  EXPECT_THAT(Owners(), Pair("", "third"));
}

TEST_P(RegistryTest, AnIdBelongsToOneInstanceWhateverItsRole) {
  EXPECT_EQ(Outcome(Register(bob, "other:3181")), Error::kLockBusy);
  EXPECT_EQ(Outcome(Register(bob, "other:3181", {.read_only = true})), Error::kLockBusy);
  EXPECT_EQ(Outcome(Register(bob, "host:3181", {.takeover = false})), Error::kLockBusy);
  Settle();

  EXPECT_THAT(Owners(), Pair("alice", ""));
}

TEST_P(RegistryTest, TheWritableOneWinsARaceForAnIdInBothRoles) {
  Must(presence.Unregister());
  auto writable = Register(alice);
  auto read_only = Register(bob, "other:3181", {.read_only = true});

  EXPECT_EQ(Outcome(std::move(read_only)), Error::kLockBusy);
  const Registration winner = Must(std::move(writable));
  Settle();

  EXPECT_THAT(Owners(), Pair("alice", ""));
}

TEST_P(RegistryTest, ExpiresWhenItHealsAndFindsItsIdInTheOtherRole) {
  for (const bool read_only : {false, true}) {
    presence = Must(Register(alice, "host:3181", {.read_only = read_only}));
    expiry = presence.OnExpired([this](const absl::Status&) { ++expiries; });
    expiries = 0;
    cluster.Partition(alice);
    Settle();
    const Registration rival = Must(Register(bob, "other:3181", {.read_only = !read_only}));
    cluster.Heal(alice);
    Settle();

    EXPECT_EQ(cluster.Read(read_only ? kReadOnly : kWritable), std::nullopt);
    EXPECT_TRUE(rival.listed());
    EXPECT_FALSE(presence.listed());
    EXPECT_EQ(expiries, 1);
    Must(rival.Unregister());
  }
}

TEST_P(RegistryTest, ExpiresWhenSomeoneTakesItsOldRoleDuringAFlip) {
  cluster.HoldNotifications(alice);
  OutsiderDeletes(kWritable);
  const Registration rival = Must(Register(bob, "other:3181"));
  presence.SetReadOnly(true).Detach();
  Settle();

  EXPECT_THAT(Owners(), Pair("bob", ""));
  EXPECT_EQ(expiries, 1);
}

TEST_P(RegistryTest, RefusesIdsThatAreNotOneName) {
  const ServiceRegistry registry(bob.store(), "/available");
  for (const char* id : {"", "readonly", "a/b", "..", "a\n"}) {
    EXPECT_EQ(Outcome(registry.Register(id, "x")), Error::kInvalidArgument) << id;
  }
  EXPECT_EQ(Outcome(ServiceRegistry(bob.store(), "available").Watch()), Error::kInvalidArgument);
}

TEST_P(RegistryTest, DroppingTheHandleUnregisters) {
  presence = Registration();
  cluster.RunUntilIdle();

  EXPECT_THAT(Owners(), Pair("", ""));
  Must(presence.Unregister());
}

TEST_P(RegistryTest, ClosingTheStoreIsNoExpiry) {
  Must(alice.store().Close());
  Must(presence.Unregister());
  cluster.RunUntilIdle();

  EXPECT_THAT(Owners(), Pair("", ""));
  EXPECT_EQ(expiries, 0);
}

TEST_P(RegistryTest, StaysListedThroughAMigrationWithoutWritingToTheSource) {
  auto writes = cluster.Intercept(
      Match().From(alice).To(cluster.server()).Writes().Within("/available"), Fault::kNone);
  auto migration = StartMigration();
  ASSERT_TRUE(cluster.RunUntil([&] { return migration.ready() || !presence.listed(); }));
  EXPECT_TRUE(presence.listed());
  Must(std::move(migration));
  Settle();

  EXPECT_EQ(writes.count(), 0);
  EXPECT_EQ(target.OwnerOf(kWritable), "alice");
  EXPECT_EQ(expiries, 0);
  Must(presence.SetReadOnly(true));
  cluster.RunUntilIdle();
  EXPECT_THAT(heard, ElementsAre("b1 writable", "b1 read-only"));
}

TEST_P(RegistryTest, FlipsThroughAMigration) {
  auto migration = StartMigration();
  while (!migration.ready()) Must(presence.SetReadOnly(!presence.read_only()));
  Must(std::move(migration));
  Settle();

  EXPECT_EQ(target.OwnerOf(presence.read_only() ? kReadOnly : kWritable), "alice");
  EXPECT_EQ(target.Read(presence.read_only() ? kWritable : kReadOnly), std::nullopt);
  EXPECT_EQ(expiries, 0);
}

TEST_P(RegistryTest, AnEarlierRegistrationsLatePutIsNoRival) {
  Must(presence.Unregister());
  Interception late = cluster.Intercept(Match().Puts().At(kWritable), Fault::kLandLate);
  Interception lost = cluster.Intercept(Match().Puts().At(kWritable), Fault::kLoseRequest,
                                        {.times = InterceptOptions::kAlways});
  ASSERT_FALSE(Register(alice).Get().ok());
  Interception slow = cluster.Intercept(Match().Puts().At(kReadOnly), Fault::kHoldReply);
  Interception sweep = cluster.Intercept(Match().Deletes().At(kWritable), Fault::kHoldRequest);

  auto again = Register(alice, "host:3181", {.read_only = true});
  ASSERT_TRUE(cluster.RunUntil([&] { return slow.count() == 1; }));
  cluster.HoldNotifications(alice);
  late.Release();
  slow.Release();
  cluster.Advance(200ms);
  cluster.RestoreNotifications(alice);
  sweep.Release();

  const Registration registration = Must(std::move(again));
  EXPECT_THAT(Owners(), Pair("", "alice"));
}

UNDER_BOTH_SCOPES(RegistryTest);

}  // namespace
}  // namespace metastore::testing
