// Guarded writes against rivals, delays and migrations, for each kind of lock.
#include "tests/locks/fixture.h"

namespace metastore::testing {
namespace {

constexpr const char* kData = "/data";

class GuardedWritesTest : public SimulatedTest {
 protected:
  static ResourceLock Acquire(Client& client, std::string_view path = "/lock") {
    return Take(LockManager(client.store()).Acquire(path, "node", {.takeover = true}));
  }

  // The write reaches the server, which applies it only on Release.
  Interception Hold(Fault fault = Fault::kHoldRequest) {
    return cluster.Intercept(Match().Puts().At(kData), fault);
  }

  void AwaitCatch(const Interception& caught) {
    ASSERT_TRUE(cluster.RunUntil([&] { return caught.count() > 0; }));
  }

  std::string Data() const { return cluster.Read(kData).value_or(Record()).value; }

  std::vector<std::string> Notes() const {
    std::vector<std::string> names = server.Children("/.metastore");
    std::erase_if(names, [](const std::string& name) { return !name.starts_with("holders-"); });
    return names;
  }
};

TEST_P(GuardedWritesTest, ADelayedWriteIsRefusedOnceAMutexHasANewHolder) {
  const LockHandle old = Take(Mutex(alice.store(), "/mutex").Lock());
  Interception slow = Hold();
  old.Put(kData, "late").Detach();
  AwaitCatch(slow);
  cluster.Pause(alice);
  cluster.ExpireSession(alice);

  const LockHandle successor = Take(Mutex(bob.store(), "/mutex").Lock());
  slow.Release();
  cluster.Resume(alice);
  Settle();

  EXPECT_EQ(Data(), "");
}

TEST_P(GuardedWritesTest, AnUnansweredWriteCannotLandAfterTheRelease) {
  const LockHandle lock = Take(Mutex(alice.store(), "/mutex").Lock());
  Interception late = Hold(Fault::kLandLate);
  EXPECT_EQ(Fate(lock.Put(kData, "late")), Error::kOutcomeUnknown);
  Take(lock.Release());

  late.Release();

  EXPECT_EQ(Data(), "");
  EXPECT_THAT(Notes(), IsEmpty());
}

TEST_P(GuardedWritesTest, TheLossOfOneLockLeavesTheWritesOfAnotherWholeAndInOrder) {
  const ResourceLock lost = Acquire(alice, "/lost");
  const ResourceLock kept = Acquire(alice, "/kept");
  Take(lost.Put("/other", ""));
  Take(kept.Put(kData, "0"));
  std::vector<std::string> applied;
  cluster.OnWrite([&](const AppliedWrite& write) {
    if (write.path == kData) applied.push_back(write.record.value().value);
  });
  Interception slow = Hold();
  std::vector<Future<Written>> writes;
  for (const char* value : {"1", "2"}) writes.push_back(kept.Put(kData, value));
  AwaitCatch(slow);

  const ResourceLock successor = Acquire(bob, "/lost");
  slow.Release();
  for (const char* value : {"3", "4", "5"}) {
    writes.push_back(kept.Put(kData, value));
    cluster.Advance(400us);
  }

  for (Future<Written>& write : writes) Take(std::move(write));
  EXPECT_THAT(applied, ElementsAre("1", "2", "3", "4", "5"));
}

TEST_P(GuardedWritesTest, AWriterShutsOutEveryReaderThatHasGone) {
  const ReadWriteLock alices(alice.store(), "/shared");
  const LockHandle gone = Take(alices.LockShared());
  const LockHandle leaving = Take(ReadWriteLock(bob.store(), "/shared").LockShared());
  Take(leaving.Put("/other", ""));
  Interception slow = Hold();
  gone.Put(kData, "late").Detach();
  AwaitCatch(slow);
  cluster.Pause(alice);
  cluster.ExpireSession(alice);
  Take(leaving.Release());

  const LockHandle writer = Take(ReadWriteLock(carol.store(), "/shared").Lock());
  slow.Release();
  cluster.Resume(alice);

  EXPECT_EQ(Data(), "");
}

TEST_P(GuardedWritesTest, ACleanHandOverClosesNoFenceAndLeavesNoNote) {
  const Interception closes =
      cluster.Intercept(Match().Of(Operation::Kind::kCloseFence), Fault::kNone, {.times = kAlways});
  const LockHandle first = Take(Semaphore(alice.store(), "/permits", 2).Acquire());
  Take(first.Put(kData, "1"));
  const LockHandle second = Take(Semaphore(bob.store(), "/permits", 2).Acquire());
  Take(second.Put(kData, "2"));
  Future<LockHandle> waiting = Semaphore(carol.store(), "/permits", 2).Acquire();
  Take(first.Release());
  Take(Take(std::move(waiting)).Put(kData, "3"));
  Take(second.Release());
  Take(Acquire(alice).Put(kData, "4"));
  Take(Acquire(bob).Put(kData, "5"));

  EXPECT_EQ(closes.count(), 0);
  EXPECT_THAT(Notes(), IsEmpty());
}

TEST_P(GuardedWritesTest, WritesGoOnInOrderThroughMovesToEitherKindOfStore) {
  const ResourceLock lock = Acquire(alice);
  const LockHandle grant = Take(Mutex(alice.store(), "/mutex").Lock());
  Server* from = &server;
  int count = 0;
  for (const Scope scope : {Scope::kIdentity, Scope::kIdentity, Scope::kSession}) {
    Server& to = cluster.AddServer("store" + std::to_string(count), scope);
    Future<MigrationReport> move = Migrate(*from, to);
    std::vector<Future<Written>> writes;
    while (!move.ready()) {
      writes.push_back(lock.Put(kData, std::to_string(++count)));
      writes.push_back(grant.Put("/other", std::to_string(count)));
      cluster.Advance(3ms);
    }
    Take(std::move(move));
    for (Future<Written>& write : writes) Take(std::move(write));
    EXPECT_EQ(to.Read(kData).value().value, std::to_string(count));
    EXPECT_EQ(to.Read("/other").value().value, std::to_string(count));
    from = &to;
  }
}

TEST_P(GuardedWritesTest, DeleteTreeStopsWhenTheLockGoes) {
  const LockHandle lock = Take(Mutex(alice.store(), "/mutex").Lock());
  for (const char* path : {"/a/b/c", "/a/d", "/kept/b/c"}) Take(lock.Put(path, ""));
  Take(lock.DeleteTree("/a"));
  EXPECT_EQ(cluster.Read("/a"), std::nullopt);
  EXPECT_EQ(Fate(lock.DeleteTree("/a")), Error::kNotFound);
  for (const char* path : {"/.metastore", "/mutex", "/", "", "a/"}) {
    EXPECT_EQ(Fate(lock.DeleteTree(path)), Error::kInvalidArgument) << path;
  }

  cluster.HoldNotifications(alice);
  ASSERT_TRUE(server.Delete("/mutex/" + server.Children("/mutex").at(0)).ok());
  EXPECT_EQ(Fate(lock.DeleteTree("/kept")), Error::kFenced);
  EXPECT_THAT(server.Paths("/kept"), SizeIs(3));
}

METASTORE_UNDER_BOTH_SCOPES(GuardedWritesTest);

// What concerns only a store that has fences in place of guards.
class FenceTest : public GuardedWritesTest {};

TEST_P(FenceTest, ADelayedWriteIsRefusedAfterATakeover) {
  const ResourceLock old = Acquire(alice);
  cluster.HoldNotifications(alice);
  Interception slow = Hold();
  Future<Written> write = old.Put(kData, "late");
  AwaitCatch(slow);

  const ResourceLock successor = Acquire(bob);
  slow.Release();

  EXPECT_EQ(Fate(std::move(write)), Error::kFenced);
  EXPECT_EQ(Data(), "");
}

TEST_P(FenceTest, AHolderWhoseNoteComesAfterTheTakeoverWritesNothing) {
  const ResourceLock old = Acquire(alice);
  cluster.HoldNotifications(alice);
  Interception note =
      cluster.Intercept(Match().From(alice).Puts().Where([](const Operation& operation) {
        return operation.path.starts_with("/.metastore/holders-");
      }),
                        Fault::kHoldRequest);
  Future<Written> write = old.Put(kData, "late");
  AwaitCatch(note);

  const ResourceLock successor = Acquire(bob);
  note.Release();

  EXPECT_EQ(Fate(std::move(write)), Error::kFenced);
  Settle();
  EXPECT_EQ(Data(), "");
  EXPECT_THAT(Notes(), IsEmpty());
}

TEST_P(FenceTest, NoGrantIsReportedUntilTheEarlierFenceIsClosed) {
  const ResourceLock old = Acquire(alice);
  Take(old.Put(kData, "1"));
  cluster.HoldNotifications(alice);
  Interception closing =
      cluster.Intercept(Match().Of(Operation::Kind::kCloseFence), Fault::kHoldRequest);

  auto successor = LockManager(bob.store()).Acquire("/lock", "node", {.takeover = true});
  Settle();
  EXPECT_FALSE(successor.ready());
  closing.Release();
  Take(Take(std::move(successor)).Put(kData, "2"));
}

TEST_P(FenceTest, WritesAreRefusedWhileAClientOfTheFirstReleaseIsAMember) {
  const ResourceLock lock = Acquire(alice);
  Take(lock.Put(kData, "1"));
  const std::string member = MemberPath(0xdead);
  ASSERT_TRUE(server.Put(member, R"({"format":1,"host":"old","pid":7})", {.ephemeral = true}).ok());
  cluster.RunUntilIdle();

  const auto refused = lock.Put(kData, "2").Get();
  EXPECT_EQ(ErrorOf(refused), Error::kUnsupported);
  EXPECT_THAT(MessageOf(refused.status()), ::testing::HasSubstr("pid 7"));

  ASSERT_TRUE(server.Delete(member).ok());
  Take(lock.Put(kData, "3"));
}

TEST_P(FenceTest, ANoteOfALaterFormatStopsTheGrant) {
  const ResourceLock old = Acquire(alice);
  Take(old.Put(kData, "1"));
  ASSERT_TRUE(server.Put("/.metastore/" + Notes().at(0), R"({"format":2})").ok());
  EXPECT_EQ(Fate(LockManager(bob.store()).Acquire("/lock", "node", {.takeover = true})),
            Error::kCorrupt);
}

TEST_P(FenceTest, AContenderThatConnectedBeforeTheServerHadFencesStillClosesThem) {
  server.traits().fences = false;
  Client& dave = cluster.AddClient("dave");
  Take(dave.store().Ready());
  server.traits().fences = true;
  const ResourceLock old = Acquire(alice);
  cluster.HoldNotifications(alice);
  Interception slow = Hold();
  old.Put(kData, "late").Detach();
  AwaitCatch(slow);

  const ResourceLock successor = Acquire(dave);
  slow.Release();

  EXPECT_EQ(Data(), "");
}

TEST_P(FenceTest, AFenceThatOpensAfterItsWriteTimedOutServesTheNext) {
  const ResourceLock lock = Acquire(alice);
  const Match opens = Match().Of(Operation::Kind::kOpenFence);
  const Interception all = cluster.Intercept(opens, Fault::kNone, {.times = kAlways});
  Interception slow = cluster.Intercept(opens, Fault::kHoldReply);
  EXPECT_EQ(Fate(lock.Put(kData, "1", {.timeout = 50ms})), Error::kTimeout);
  slow.Release();

  Take(lock.Put(kData, "2"));

  EXPECT_EQ(all.count(), 1);
}

TEST_P(FenceTest, AWriteThatIsSentAgainKeepsItsOwnDeadline) {
  const ResourceLock lost = Acquire(alice, "/lost");
  const LockHandle kept = Take(Mutex(alice.store(), "/kept").Lock());
  Take(lost.Put("/other", ""));
  Interception slow = Hold();
  Future<Written> patient = kept.Put(kData, "1");
  AwaitCatch(slow);
  const ResourceLock successor = Acquire(bob, "/lost");
  const Interception confirming =
      cluster.Intercept(Match().From(alice).Gets().Within("/kept"), Fault::kHoldReply);
  Future<Written> hasty = kept.Put("/other", "", {.timeout = 50ms});
  AwaitCatch(confirming);

  slow.Release();

  EXPECT_EQ(Fate(std::move(hasty)), Error::kTimeout);
  Interception(confirming).Release();
  EXPECT_EQ(Fate(std::move(patient)), Error::kNone);
}

TEST_P(FenceTest, AServerWithoutFencesRefusesEveryGuardedWrite) {
  server.traits().fences = false;
  const ResourceLock lock = Acquire(cluster.AddClient("dave"));
  EXPECT_EQ(Fate(lock.Put(kData, "1")), Error::kUnsupported);
  EXPECT_EQ(Data(), "");
}

INSTANTIATE_TEST_SUITE_P(, FenceTest, ::testing::Values(Scope::kIdentity),
                         [](const auto& /*scope*/) { return "Identity"; });

}  // namespace
}  // namespace metastore::testing
