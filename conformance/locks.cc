// Locks and elections, on real threads and real sessions.
#include <metastore/backend.h>
#include <metastore/metastore.h>

#include <atomic>
#include <thread>

#include "conformance/fixture.h"
#include "core/registry.h"

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using ::testing::ElementsAre;
using ::testing::Gt;
using ::testing::IsEmpty;
using ::testing::Optional;

// A real session that a test can take away from its store, without the server being told.
class StrandableSession final : public Backend {
 public:
  StrandableSession(BackendContext context, std::shared_ptr<std::atomic<bool>> barred)
      : loop_(context.loop), listener_(context.listener), barred_(std::move(barred)) {
    const Scheme scheme = internal::FindScheme(context.url.scheme).value();
    remote_ = scheme.default_port != 0;
    real_ = scheme.make(context);
  }

  bool remote() const { return remote_; }

  void Strand() {
    OnLoop([this] {
      stranded_ = true;
      listener_.lock()->OnExpired("the test took the session away");
      return Future<void>::Ready(absl::OkStatus());
    });
  }

  void End() {
    OnLoop([this] { return real_->Close(); });
  }

  Future<SessionInfo> Connect() override {
    if (!*barred_) return real_->Connect();
    return Future<SessionInfo>::Ready(MakeError(Error::kUnavailable, "the test bars the way"));
  }
  Future<void> Close() override {
    return stranded_ ? Future<void>::Ready(absl::OkStatus()) : real_->Close();
  }

  Future<void> Heartbeat() override { return real_->Heartbeat(); }
  Future<std::vector<Result<std::optional<Record>>>> Get(std::vector<std::string> paths,
                                                         bool fresh) override {
    return real_->Get(std::move(paths), fresh);
  }
  Future<std::vector<std::string>> Children(std::string path, bool fresh) override {
    return real_->Children(std::move(path), fresh);
  }
  Future<std::vector<Result<Written>>> Apply(std::vector<Write> writes) override {
    return real_->Apply(std::move(writes));
  }
  Future<void> Scan(std::string path, ScanOptions options, PageHandler handler) override {
    return real_->Scan(std::move(path), options, std::move(handler));
  }
  Future<void> Watch(std::string path) override { return real_->Watch(std::move(path)); }
  void Unwatch(std::string path) override { real_->Unwatch(std::move(path)); }
  Future<void> FlushWatches() override { return real_->FlushWatches(); }
  Future<std::int64_t> NextSequence(std::string parent) override {
    return real_->NextSequence(std::move(parent));
  }
  Future<void> AdvanceSequence(std::string parent, std::int64_t next) override {
    return real_->AdvanceSequence(std::move(parent), next);
  }

 private:
  void OnLoop(const std::function<Future<void>()>& work) {
    Promise<void> done;
    Future<void> finished = done.future();
    loop_->Post([&work, done = std::move(done)]() mutable {
      work().OnReady(
          [done = std::move(done)](const absl::Status& status) mutable { done.Set(status); });
    });
    finished.Get().IgnoreError();
  }

  const std::shared_ptr<EventLoop> loop_;
  const std::weak_ptr<BackendListener> listener_;
  const std::shared_ptr<std::atomic<bool>> barred_;
  std::shared_ptr<Backend> real_;
  bool remote_ = false;
  bool stranded_ = false;
};

class LockSuite : public SuiteTest {
 protected:
  void TearDown() override {
    if (stranded_) std::exchange(stranded_, nullptr)->End();
    SuiteTest::TearDown();
  }

  Store OpenStrandable() {
    Options options = ShortSession();
    options.backend_factory = [sessions = sessions_, barred = barred_](BackendContext context) {
      auto session = std::make_shared<StrandableSession>(std::move(context), barred);
      sessions(session);
      return session;
    };
    return OpenStore(options);
  }

  // The store gives its session up, and opens no other until Admit.
  void Strand() {
    *barred_ = true;
    stranded_ = sessions_.items().back().lock();
    stranded_->Strand();
  }
  void Admit() { *barred_ = false; }

  // Waits for the server to expire the stranded session, of which `witness` is a record. Some
  // sessions need no heartbeats from the store, and those are closed instead.
  void AwaitSweep(const Store& store, std::string_view witness) {
    const auto swept = [&] { return !Must(store.Get(witness, {.fresh = true})); };
    if (stranded_->remote()) Eventually(swept, ShortSession().session_timeout * 3 / 2);
    std::exchange(stranded_, nullptr)->End();
    ASSERT_TRUE(Eventually(swept));
  }

 private:
  Recorder<std::weak_ptr<StrandableSession>> sessions_;
  std::shared_ptr<std::atomic<bool>> barred_ = std::make_shared<std::atomic<bool>>(false);
  std::shared_ptr<StrandableSession> stranded_;
};

bool RisesAbove(const LockHandle& lock, Token before) {
  return Eventually([&] { return lock.ValidToken() > before; });
}

TEST_P(LockSuite, AHeldLockIsListedAndReadableAndReleaseIsIdempotent) {
  const LockManager locks(OpenStore());
  const LockManager others(OpenStore());
  const ResourceLock lock = Must(locks.Acquire("/locks/a", "one"));
  EXPECT_EQ(Must(others.Read("/locks/a", {.fresh = true})), "one");
  EXPECT_THAT(Must(others.List("/locks", {.fresh = true})), ElementsAre("a"));
  EXPECT_EQ(Outcome(others.Acquire("/locks/a", "two")), Error::kLockBusy);
  EXPECT_EQ(Outcome(others.Acquire("/locks/a", "one")), Error::kLockBusy);
  EXPECT_EQ(Outcome(locks.Acquire("/locks/a", "one")), Error::kLockBusy);
  EXPECT_EQ(Outcome(locks.Acquire("/locks", "one")), Error::kLockBusy);

  const Token before = lock.ValidToken().value();
  Must(lock.Release());
  Must(lock.Ended());
  const ResourceLock next = Must(others.Acquire("/locks/a", "two"));
  Must(lock.Release());
  EXPECT_THAT(next.ValidToken(), Optional(Gt(before)));
  EXPECT_EQ(Must(locks.Read("/locks/a", {.fresh = true})), "two");
  Must(others.Close());
  EXPECT_THAT(Must(locks.List("/locks", {.fresh = true})), IsEmpty());
}

TEST_P(LockSuite, UpdateValueWorksAfterTheRecordChangedOrVanished) {
  const Store store = OpenStore();
  const ResourceLock lock = Must(LockManager(store).Acquire("/lock", "one"));
  const Token before = lock.ValidToken().value();
  Must(store.Put("/lock", "moved", {.ephemeral = true}));
  Must(lock.UpdateValue("two"));
  EXPECT_EQ(Must(store.Get("/lock")).value().value, "two");
  EXPECT_EQ(lock.ValidToken(), before);

  Must(store.Delete("/lock"));
  Must(lock.UpdateValue("three"));
  const Record record = Must(store.Get("/lock")).value();
  EXPECT_EQ(record.value, "three");
  EXPECT_TRUE(record.stat.in_this_session);
  EXPECT_THAT(lock.ValidToken(), Optional(Gt(before)));
}

TEST_P(LockSuite, ATakeoverEndsTheOlderHandle) {
  const LockManager old_run(OpenStore());
  const LockManager new_run(OpenStore());
  const ResourceLock older = Must(old_run.Acquire("/lock", "node"));
  const Token before = older.ValidToken().value();
  const ResourceLock newer = Must(new_run.Acquire("/lock", "node", {.takeover = true}));
  EXPECT_THAT(newer.ValidToken(), Optional(Gt(before)));
  EXPECT_EQ(Outcome(older.Ended()), Error::kLockLost);
  Must(older.Release());
  EXPECT_EQ(Must(old_run.Read("/lock", {.fresh = true})), "node");
}

TEST_P(LockSuite, ALockComesBackAfterItsSessionWasSwept) {
  const Store witness = OpenStore();
  const Store store = OpenStrandable();
  const ResourceLock lock = Must(LockManager(store).Acquire("/lock", "node"));
  const LockHandle grant = Must(Mutex(store, "/mutex").Lock());
  Future<LockHandle> waiter = Mutex(witness, "/mutex").Lock();
  const Token before = lock.ValidToken().value();
  const Token granted = grant.ValidToken().value();

  Strand();
  EXPECT_EQ(lock.ValidToken(), std::nullopt);
  EXPECT_EQ(Outcome(grant.Ended()), Error::kLockLost);
  AwaitSweep(witness, "/lock");
  Admit();
  EXPECT_TRUE(RisesAbove(lock, before));
  EXPECT_EQ(Must(witness.Get("/lock", {.fresh = true})).value().value, "node");
  EXPECT_THAT(Must(std::move(waiter)).ValidToken(), Optional(Gt(granted)));
}

TEST_P(LockSuite, ALockOutlivesTheSweepOfTheSessionThatItCameFrom) {
  const Store store = OpenStrandable();
  const ResourceLock lock = Must(LockManager(store).Acquire("/lock", "node"));
  const Token before = lock.ValidToken().value();
  Must(store.Put("/witness", "", {.ephemeral = true}));

  Strand();
  Admit();
  ASSERT_TRUE(RisesAbove(lock, before));
  const Stat bound = Must(store.Get("/lock", {.fresh = true})).value().stat;
  EXPECT_TRUE(bound.in_this_session);
  AwaitSweep(store, "/witness");
  EXPECT_EQ(Must(store.Get("/lock", {.fresh = true})).value().stat.revision, bound.revision);
  EXPECT_EQ(lock.ValidToken(), bound.revision);
}

TEST_P(LockSuite, ReleaseAndAcquireRaceOnTwoThreads) {
  const LockManager locks(OpenStore());
  ResourceLock lock = Must(locks.Acquire("/lock", "node"));
  for (int round = 0; round < 20; ++round) {
    std::jthread releaser([older = std::move(lock)] { older.Release().Get().IgnoreError(); });
    auto raced = locks.Acquire("/lock", "node").Get();
    releaser.join();
    lock = ErrorOf(raced) == Error::kLockBusy ? Must(locks.Acquire("/lock", "node"))
                                              : Must(std::move(raced));
    ASSERT_EQ(Must(locks.Read("/lock", {.fresh = true})), "node");
  }
}

TEST_P(LockSuite, AMutexAdmitsOneAtATimeWithRisingTokens) {
  const std::vector<Store> stores = {OpenStore(), OpenStore()};
  std::atomic<int> inside = 0;
  std::atomic<Token> latest = 0;
  const auto work = [&](const Store& store) {
    for (int round = 0; round < 10; ++round) {
      const auto grant = Mutex(store, "/mutex").Lock({.wait = kPatience}).Get();
      ASSERT_TRUE(grant.ok()) << grant.status();
      EXPECT_EQ(++inside, 1);
      const Token token = grant->ValidToken().value_or(0);
      EXPECT_GT(token, latest.exchange(token));
      EXPECT_TRUE(store.Put("/work", "").Get().ok());
      --inside;
    }
  };
  std::vector<std::jthread> threads;
  for (std::size_t i = 0; i < 4; ++i) threads.emplace_back(work, stores[i % 2]);
  threads.clear();
  EXPECT_THAT(Must(ListContenders(stores[0], "/mutex")), IsEmpty());
}

TEST_P(LockSuite, AnAcquireWaitsThroughALostSessionOrIsCancelled) {
  const Store store = OpenStore();
  const Store waiting = OpenStrandable();
  const ResourceLock holder = Must(LockManager(store).Acquire("/lock", "holder"));
  const Token before = holder.ValidToken().value();
  const LockManager locks(waiting);
  EXPECT_EQ(Outcome(locks.Acquire("/lock", "hasty", {.wait = 50ms})), Error::kLockBusy);

  const std::stop_source stop;
  Future<ResourceLock> waiter = locks.Acquire("/lock", "waiter", {.wait = kPatience});
  Future<ResourceLock> quitter =
      locks.Acquire("/lock", "quitter", {.wait = kPatience}, nullptr, stop.get_token());
  stop.request_stop();
  EXPECT_EQ(Outcome(std::move(quitter)), Error::kCancelled);
  // A store's attempts at one path take turns, so by this refusal the waiter has had its own.
  EXPECT_EQ(Outcome(locks.Acquire("/lock", "hasty")), Error::kLockBusy);
  Strand();
  Admit();
  Must(waiting.Ready());
  EXPECT_FALSE(waiter.ready());

  Must(holder.Release());
  const ResourceLock lock = Must(std::move(waiter));
  EXPECT_THAT(lock.ValidToken(), Optional(Gt(before)));
  EXPECT_EQ(ValueAt(store, "/lock"), "waiter");
}

TEST_P(LockSuite, AReentrantMutexCountsTheHoldsOfItsOwnerOnAnyThread) {
  const Store other = OpenStore();
  const ReentrantMutex mutex(OpenStore(), "/mutex");
  const LockOwner owner;
  std::vector<ReentrantHold> holds(4);
  std::vector<std::jthread> threads;
  threads.reserve(holds.size());
  for (ReentrantHold& hold : holds) {
    threads.emplace_back([&] { hold = Must(mutex.Lock(owner, {.wait = kPatience})); });
  }
  threads.clear();
  EXPECT_EQ(holds.back().holds(), 4);
  EXPECT_EQ(Outcome(mutex.Lock(LockOwner(), {.wait = 0s})), Error::kLockBusy);

  const Token token = holds.back().lock().ValidToken().value();
  for (ReentrantHold& hold : holds) {
    EXPECT_EQ(hold.lock().ValidToken(), token);
    EXPECT_EQ(Outcome(Mutex(other, "/mutex").Lock({.wait = 0s})), Error::kLockBusy);
    Must(hold.Release());
  }
  const LockHandle next = Must(Mutex(other, "/mutex").Lock({.wait = kPatience}));
  EXPECT_THAT(next.ValidToken(), Optional(Gt(token)));
}

TEST_P(LockSuite, ReadersShareAndPermitsRunOut) {
  const Store one = OpenStore();
  const Store other = OpenStore();
  const LockHandle first = Must(ReadWriteLock(one, "/rw").LockShared());
  const LockHandle second = Must(ReadWriteLock(other, "/rw").LockShared());
  EXPECT_EQ(Outcome(ReadWriteLock(other, "/rw").Lock({.wait = 100ms})), Error::kLockBusy);

  const LockHandle permit = Must(Semaphore(one, "/pool", 2).Acquire());
  const LockHandle last = Must(Semaphore(other, "/pool", 2).Acquire());
  EXPECT_EQ(Outcome(Semaphore(other, "/pool", 2).Acquire({.wait = 0s})), Error::kLockBusy);
  std::stop_source stop;
  Future<LockHandle> quitter = Semaphore(one, "/pool", 2).Acquire({}, stop.get_token());
  Future<LockHandle> waiter = Semaphore(one, "/pool", 2).Acquire({.wait = kPatience});
  ASSERT_TRUE(Eventually([&] { return Must(ListContenders(one, "/pool")).size() == 4; }));
  stop.request_stop();
  EXPECT_EQ(Outcome(std::move(quitter)), Error::kCancelled);
  Must(last.Release());
  EXPECT_EQ(Outcome(std::move(waiter)), Error::kNone);
}

TEST_P(LockSuite, AGuardedWriteIsAppliedOnlyUnderItsLock) {
  const Store store = OpenStore();
  const Store other = OpenStore();
  const ResourceLock lock = Must(LockManager(store).Acquire("/lock", "node"));
  const LockHandle grant = Must(Mutex(store, "/mutex").Lock());
  Must(lock.Put("/data", "0"));
  Must(lock.Delete("/data"));
  Must(grant.Put("/data", "1", {.if_absent = true}));

  const ResourceLock newer = Must(LockManager(other).Acquire("/lock", "node", {.takeover = true}));
  Must(other.Delete("/mutex/" + Must(ListContenders(other, "/mutex")).at(0).name));
  EXPECT_EQ(Outcome(grant.Put("/data", "2")), Error::kFenced);
  EXPECT_EQ(Outcome(lock.Delete("/data")), Error::kFenced);
  EXPECT_EQ(Must(store.Get("/data")).value().value, "1");
}

TEST_P(LockSuite, TheFollowerLeadsWhenTheLeaderResignsOrItsStoreCloses) {
  const Store one = OpenStore();
  const Store other = OpenStore();
  const Candidate first = Must(Election(one, "/leader").Stand("first"));
  const Candidate second = Must(Election(other, "/leader").Stand("second"));
  const Token term = first.ValidToken().value();
  EXPECT_EQ(second.leadership(), (Leadership{Role::kFollowing, "first", 0}));

  Must(first.Resign());
  EXPECT_GT(Must(second.Elected()), term);
  const Candidate third = Must(Election(one, "/leader").Stand("third"));
  Must(first.Resign());
  EXPECT_EQ(Must(Election(one, "/leader").Leader({.fresh = true})), "second");
  Must(other.Close());
  EXPECT_EQ(second.ValidToken(), std::nullopt);
  Must(third.Elected());
}

METASTORE_RUN_ON_EVERY_SUBJECT(LockSuite);

}  // namespace
}  // namespace metastore::testing
