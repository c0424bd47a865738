// Then, WhenAll and WaitFor, on the simulator and on real threads.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <metastore/testing/cluster.h>

#include <stdexcept>
#include <thread>

namespace metastore::testing {
namespace {

using namespace std::chrono_literals;

class CombinatorsTest : public ::testing::Test {
 protected:
  Cluster cluster;
  Client& app = cluster.AddClient("app");
  Store& store = app.store();
};

TEST_F(CombinatorsTest, ThenTakesAValueAResultAFutureOrNothing) {
  std::string seen;
  Future<int> chain = store.Put("/a", "four")
                          .Then([&](const Written& written) { return store.Get(written.path); })
                          .Then([](std::optional<Record> record) { return record->value; })
                          .Then([&](std::string value) { seen = std::move(value); })
                          .Then([] { return absl::OkStatus(); })
                          .Then([&]() -> Result<int> { return static_cast<int>(seen.size()); });
  EXPECT_EQ(*chain.Get(), 4);
  EXPECT_EQ(seen, "four");
}

TEST_F(CombinatorsTest, AnErrorPassesThenByAndAnExceptionBecomesOne) {
  bool called = false;
  EXPECT_EQ(ErrorOf(store.Delete("/absent").Then([&] { called = true; }).Get()), Error::kNotFound);
  EXPECT_FALSE(called);
  EXPECT_EQ(ErrorOf(store.Ready().Then([&] { return store.Delete("/absent"); }).Get()),
            Error::kNotFound);
  const auto thrown = store.Ready().Then([]() -> int { throw std::runtime_error("no"); }).Get();
  EXPECT_EQ(ErrorOf(thrown), Error::kInternal);
  EXPECT_EQ(MessageOf(thrown.status()), "exception: no");
}

TEST_F(CombinatorsTest, UserCodeAfterThenAndWhenAllRunsOnTheCallbackExecutor) {
  std::vector<Executor*> ran_on;
  const auto note = [&](auto&&...) { ran_on.push_back(Executor::Current()); };
  store.Ready().OnReady(note);
  store.Ready().Then(note).OnReady(note);
  WhenAll(Future<int>::Ready(1), store.Get("/a")).OnReady(note);
  cluster.RunUntilIdle();
  ASSERT_EQ(ran_on.size(), 4);
  EXPECT_NE(ran_on[0], nullptr);
  EXPECT_NE(ran_on[0], app.loop().get());
  EXPECT_THAT(ran_on, ::testing::Each(ran_on[0]));
}

TEST_F(CombinatorsTest, WhenAllWaitsForTheSlowestAndKeepsEachResult) {
  Interception slow = cluster.Intercept(Match().Gets().At("/slow"), Fault::kHoldReply);
  auto all = WhenAll(store.Get("/slow"), store.Delete("/absent"), store.Put("/a", "1"));
  EXPECT_FALSE(all.WaitFor(5s));
  slow.Release();
  const auto [read, deleted, written] = *all.Get();
  EXPECT_EQ(*read, std::nullopt);
  EXPECT_EQ(ErrorOf(deleted), Error::kNotFound);
  EXPECT_EQ(written->path, "/a");

  EXPECT_TRUE(WhenAll(std::vector<Future<void>>()).Get()->empty());
  EXPECT_EQ(ErrorOf(std::get<0>(*WhenAll(store.Delete("/absent")).Get())), Error::kNotFound);
}

TEST_F(CombinatorsTest, ACallbackMayBlockOnWhenAll) {
  auto last = store.Ready().Then([&] {
    std::vector<Future<Written>> puts;
    for (const char* path : {"/a", "/b", "/c"}) puts.push_back(store.Put(path, ""));
    auto all = WhenAll(std::move(puts));
    EXPECT_TRUE(all.WaitFor(1min));
    return all.Get()->back();
  });
  EXPECT_EQ(last.Get()->path, "/c");
}

TEST_F(CombinatorsTest, WaitForTakesVirtualTimeAndLeavesTheFutureUsable) {
  Promise<int> promise;
  Future<int> future = promise.future();
  const Time start = cluster.Now();
  cluster.After(3s, [&] { promise.Set(7); });
  EXPECT_FALSE(future.WaitFor(0s));
  EXPECT_FALSE(future.WaitFor(2s));
  EXPECT_EQ(cluster.Now() - start, 2s);
  EXPECT_TRUE(future.WaitFor(Duration::max()));
  EXPECT_EQ(cluster.Now() - start, 3s);
  EXPECT_EQ(*future.Get(), 7);
}

TEST(CombinatorsOnThreadsTest, ATimedWaitThatRacesWithTheResultLosesNothing) {
  for (int i = 0; i < 300; ++i) {
    Promise<int> promise;
    Future<int> future = promise.future();
    EXPECT_FALSE(future.WaitFor(1us));
    std::thread setter([&] { promise.Set(i); });
    (void)future.WaitFor(std::chrono::microseconds(i));
    EXPECT_EQ(*future.Then([](int value) { return value + 1; }).Get(), i + 1);
    setter.join();
  }
}

TEST(CombinatorsOnThreadsTest, WhenAllGathersMoveOnlyResultsFromManyThreads) {
  constexpr int kEach = 500;
  std::vector<Promise<std::unique_ptr<int>>> promises(2 * kEach);
  std::vector<Future<std::unique_ptr<int>>> futures;
  for (auto& promise : promises) futures.push_back(promise.future());
  const auto set_from = [&](int first) {
    for (int i = first; i < first + kEach; ++i) promises[i].Set(std::make_unique<int>(i));
  };
  const std::jthread one(set_from, 0);
  const std::jthread other(set_from, kEach);
  const auto results = WhenAll(std::move(futures)).Get();
  ASSERT_EQ(results->size(), 2 * kEach);
  for (int i = 0; i < 2 * kEach; ++i) EXPECT_EQ(**(*results)[i], i);
}

}  // namespace
}  // namespace metastore::testing
