// Futures and the event loop on real threads, where the thread sanitizer can judge them.
#include <gtest/gtest.h>
#include <metastore/store.h>

#include <atomic>
#include <thread>

namespace metastore {
namespace {

TEST(FutureTest, CompletesExactlyOnceWhicheverSideComesFirst) {
  constexpr int kRaces = 2000;
  std::vector<Promise<std::unique_ptr<int>>> promises(kRaces);
  std::vector<Future<std::unique_ptr<int>>> futures;
  for (auto& promise : promises) futures.push_back(promise.future());
  std::atomic<int> sum = 0;
  std::thread setter([&] {
    for (auto& promise : promises) promise.Set(std::make_unique<int>(1));
  });
  for (int i = 0; i < kRaces; i += 2) {
    futures[i].OnReady([&](auto result) { sum += **result; });
    sum += **futures[i + 1].Get();
  }
  setter.join();
  EXPECT_EQ(sum, kRaces);
}

TEST(FutureTest, ADroppedPromiseAndAThrowingCoroutineBecomeErrors) {
  Future<int> abandoned = Promise<int>().future();
  EXPECT_EQ(ErrorOf(abandoned.Get()), Error::kClosed);
  const auto throwing = []() -> Future<void> {
    throw std::runtime_error("careless");
    co_return absl::OkStatus();
  };
  EXPECT_EQ(MessageOf(throwing().Get()), "exception: careless");
}

Future<void> ThrowAfter(Future<void> first) {
  const absl::Status status = co_await first;
  if (status.ok()) throw std::runtime_error("careless");
  co_return status;
}

class FutureDeathTest : public ::testing::Test {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

TEST_F(FutureDeathTest, ASecondUseSaysSo) {
  Future<int> future = Future<int>::Ready(1);
  EXPECT_EQ(*future.Get(), 1);
  EXPECT_DEATH((void)future.ready(), "used after Get");
  EXPECT_DEATH((void)future.Get(), "used after Get");
  EXPECT_DEATH(future.OnReady([](const auto&) {}), "used after Get");
}

TEST_F(FutureDeathTest, AnExceptionThatNobodyTakesIsReportedAndOnALoopIsFatal) {
  const auto throw_detached = [] {
    Promise<void> later;
    ThrowAfter(later.future()).Detach();
    later.Set(absl::OkStatus());
  };
  EXPECT_EXIT((throw_detached(), _exit(0)), ::testing::ExitedWithCode(0), "exception: careless");
  EXPECT_DEATH(
      {
        const auto loop = NewEventLoop();
        Promise<void> reached;
        Future<void> ran = reached.future();
        loop->Post([&] {
          throw_detached();
          loop->Post([&] { reached.Set(absl::OkStatus()); });
        });
        ran.Get().IgnoreError();
      },
      "exception: careless");
}

TEST(EventLoopTest, RunsTimersInOrderAndCanEndFromItsOwnThread) {
  Promise<std::string> promise;
  Future<std::string> order = promise.future();
  auto loop = NewEventLoop();
  std::atomic<bool> go = false;
  loop->Post([loop, &go, promise = std::move(promise)]() mutable {
    while (!go) std::this_thread::yield();
    const auto seen = std::make_shared<std::string>();
    const Time now = loop->Now();
    loop->PostAt(
        now + std::chrono::milliseconds(2),
        [loop, seen, promise = std::move(promise)]() mutable { promise.Set(*seen + "b"); });
    loop->Cancel(loop->PostAt(now, [seen] { *seen += "cancelled"; }));
    loop->PostAt(now + std::chrono::milliseconds(1), [seen] { *seen += "a"; });
  });
  loop = nullptr;
  go = true;
  EXPECT_EQ(*order.Get(), "ab");
}

TEST(StoreThreadsTest, ABlockedCallbackStallsNoBlockingCall) {
  const Store store = *Open("memory:blocked");
  Promise<void> release;
  store.Put("/a", "1").OnReady(
      [held = release.future()](const auto&) mutable { EXPECT_TRUE(held.Get().ok()); });
  EXPECT_TRUE(store.Put("/a", "2").Get().ok());
  EXPECT_TRUE(store.Watch("/", [](const Event&) {}).Get().ok());
  EXPECT_TRUE(store.Close().Get().ok());
  release.Set(absl::OkStatus());
}

TEST(StoreThreadsTest, EveryCallCompletesWhenCloseRacesWithCallers) {
  for (int round = 0; round < 20; ++round) {
    std::atomic<int> completed = 0;
    {
      const Store store = *Open("memory:closing");
      std::vector<std::jthread> callers;
      for (int t = 0; t < 3; ++t) {
        callers.emplace_back([&] {
          for (int i = 0; i < 50; ++i)
            store.Put("/a", "1").OnReady([&](const auto&) { ++completed; });
        });
      }
      if (round % 2 == 0) store.Close().Detach();
    }
    ASSERT_EQ(completed, 150);
  }
}

TEST(StoreThreadsTest, TheLastHandleMayGoInsideItsOwnCallback) {
  Promise<void> promise;
  Future<void> gone = promise.future();
  auto store = std::make_unique<Store>(*Open("memory:last"));
  Future<Written> put = store->Put("/up", "", {.ephemeral = true});
  put.OnReady(
      [store = std::move(store), promise = std::move(promise)](const auto& written) mutable {
        store = nullptr;
        promise.Set(written.status());
      });
  EXPECT_TRUE(gone.Get().ok());
  EXPECT_FALSE(Connect("memory:last").Get()->Get("/up").Get()->has_value());
}

}  // namespace
}  // namespace metastore
