// Built twice: for standalone Asio, and with METASTORE_BOOST_ASIO for Boost's.
#include <gtest/gtest.h>
#include <metastore/asio.h>
#include <metastore/queued_lock.h>
#include <metastore/store.h>

#include <atomic>
#include <future>
#include <numeric>
#include <thread>
#include <vector>

#ifdef METASTORE_BOOST_ASIO
#include <boost/asio/bind_executor.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/use_future.hpp>
namespace asio = boost::asio;
#else
#include <asio/bind_cancellation_slot.hpp>
#include <asio/bind_executor.hpp>
#include <asio/co_spawn.hpp>
#include <asio/detached.hpp>
#include <asio/experimental/awaitable_operators.hpp>
#include <asio/io_context.hpp>
#include <asio/use_future.hpp>
#endif

namespace metastore {
namespace {

using Strand = asio::strand<asio::io_context::executor_type>;

Store NewStore(const Options& options = Options()) {
  const std::string name = ::testing::UnitTest::GetInstance()->current_test_info()->name();
  return Connect("memory:" + name, options).Get().value();
}

// `alive` shows whether the coroutine's frame still exists.
asio::awaitable<void> Keep(Future<int> future, Result<int>& result,
                           [[maybe_unused]] std::shared_ptr<void> alive = nullptr) {
  result = co_await Await(std::move(future));
}

asio::awaitable<void> WriteAndRead(Store store, Strand strand, std::string& value) {
  const Result<Written> written = co_await Await(store.Put("/a", "longer than a small string"));
  EXPECT_TRUE(written.ok());
  EXPECT_TRUE(strand.running_in_this_thread());
  const absl::Status deleted = co_await Await(store.Delete("/absent"));
  EXPECT_EQ(ErrorOf(deleted), Error::kNotFound);
  const auto record = co_await Await(store.Get("/a"));
  EXPECT_TRUE(strand.running_in_this_thread());
  value = record.value().value().value;
}

TEST(AsioTest, ACoroutineResumesOnItsOwnStrand) {
  asio::io_context io;
  const Strand strand(io.get_executor());
  std::string value;
  asio::co_spawn(strand, WriteAndRead(NewStore(), strand, value), asio::detached);
  std::jthread second([&] { io.run(); });
  io.run();
  second.join();
  EXPECT_EQ(value, "longer than a small string");
}

TEST(AsioTest, APendingCallCountsAsWork) {
  asio::io_context io;
  Promise<int> promise;
  Result<int> result;
  asio::co_spawn(io, Keep(promise.future(), result), asio::detached);
  io.poll();
  EXPECT_FALSE(io.stopped());
  const std::jthread setter([&] { promise.Set(7); });
  io.run();
  EXPECT_EQ(result.value(), 7);
}

TEST(AsioTest, AHandlerDoesNotRunInsideAwait) {
  asio::io_context io;
  int got = 0;
  Await(Future<int>::Ready(7), asio::bind_executor(io, [&](Result<int> n) { got = n.value(); }));
  EXPECT_EQ(got, 0);
  io.run();
  EXPECT_EQ(got, 7);
}

TEST(AsioTest, AResultDoesNotNeedTheStoresCallbackExecutor) {
  asio::io_context never_run;
  Options options;
  options.callbacks = NewAsioExecutor(never_run);
  const Store store = NewStore(options);
  std::future<Result<LockHandle>> held = Await(Mutex(store, "/m").Lock(), asio::use_future);
  EXPECT_TRUE(held.get().value().ValidToken());
}

TEST(AsioTest, AStoppedContextGetsTheResultWhenItRunsAgain) {
  asio::io_context io;
  Promise<int> promise;
  Result<int> result;
  asio::co_spawn(io, Keep(promise.future(), result), asio::detached);
  io.poll();
  io.stop();
  promise.Set(7);
  EXPECT_FALSE(result.ok());
  io.restart();
  io.run();
  EXPECT_EQ(result.value(), 7);
}

TEST(AsioTest, ADestroyedContextTakesItsCoroutineWithIt) {
  for (const bool set_first : {false, true}) {
    Promise<int> promise;
    Result<int> result;
    const auto alive = std::make_shared<int>();
    {
      asio::io_context io;
      asio::co_spawn(Strand(io.get_executor()), Keep(promise.future(), result, alive),
                     asio::detached);
      io.poll();
      if (set_first) promise.Set(7);
      EXPECT_EQ(alive.use_count(), 2);
    }
    EXPECT_EQ(alive.use_count(), 1);
    promise.Set(7);
    EXPECT_FALSE(result.ok());
  }
}

TEST(AsioTest, AResultMayArriveWhileTheContextIsDestroyed) {
  for (int round = 0; round < 300; ++round) {
    Promise<int> promise;
    Result<int> result;
    const auto alive = std::make_shared<int>();
    auto io = std::make_unique<asio::io_context>();
    asio::co_spawn(Strand(io->get_executor()), Keep(promise.future(), result, alive),
                   asio::detached);
    io->poll();
    std::jthread other([&promise, executor = NewAsioExecutor(*io)] {
      promise.Set(7);
      executor->Post([] {});
    });
    io.reset();
    other.join();
    ASSERT_EQ(alive.use_count(), 1);
  }
}

TEST(AsioTest, TheExecutorRunsTasksInOrderOnSeveralThreads) {
  asio::io_context io;
  const std::shared_ptr<Executor> executor = NewAsioExecutor(io);
  std::vector<int> expected(2000), order;
  std::iota(expected.begin(), expected.end(), 0);
  for (const int i : expected) {
    executor->Post([&, i] { order.push_back(Executor::Current() == executor.get() ? i : -1); });
  }
  std::jthread second([&] { io.run(); });
  io.run();
  second.join();
  EXPECT_EQ(order, expected);
}

TEST(AsioTest, ListenersRunOnTheStrandAndTheStoreOutlivesIt) {
  auto io = std::make_unique<asio::io_context>();
  auto strand = std::make_unique<Strand>(io->get_executor());
  Options options;
  options.callbacks = NewAsioExecutor(*strand);
  const Store store = NewStore(options);
  int heard = 0;
  const Result<Subscription> watch = store
                                         .Watch("/a",
                                                [&](const Event&) {
                                                  EXPECT_TRUE(strand->running_in_this_thread());
                                                  ++heard;
                                                  io->stop();
                                                })
                                         .Get();
  ASSERT_TRUE(store.Put("/a", "1").Get().ok());
  {
    const auto work = asio::make_work_guard(*io);
    io->run();
  }
  strand.reset();
  io.reset();
  EXPECT_TRUE(store.Put("/a", "2").Get().ok());
  EXPECT_TRUE(store.Close().Get().ok());
  EXPECT_EQ(heard, 1);
}

// Debian's Boost is older than Asio's cancellation.
#ifndef METASTORE_BOOST_ASIO

class AsioCancellationTest : public ::testing::Test {
 protected:
  auto Token() {
    auto handler = [this](const auto& result) { outcomes_.push_back(ErrorOf(result)); };
    return asio::bind_cancellation_slot(signal_.slot(), asio::bind_executor(io_, handler));
  }

  asio::io_context io_;
  asio::cancellation_signal signal_;
  std::vector<Error> outcomes_;
};

TEST_F(AsioCancellationTest, OnlyATerminalOneAbandonsACall) {
  Promise<int> promise;
  Await(promise.future(), Token());
  signal_.emit(asio::cancellation_type::partial | asio::cancellation_type::total);
  io_.poll();
  EXPECT_TRUE(outcomes_.empty());
  signal_.emit(asio::cancellation_type::terminal);
  io_.run();
  promise.Set(7);
  io_.restart();
  io_.run();
  EXPECT_EQ(outcomes_, std::vector{Error::kOutcomeUnknown});
}

TEST_F(AsioCancellationTest, AResultThatHasArrivedIsNotLost) {
  Await(Future<int>::Ready(7), Token());
  signal_.emit(asio::cancellation_type::terminal);
  io_.run();
  EXPECT_EQ(outcomes_, std::vector{Error::kNone});
}

TEST_F(AsioCancellationTest, ACallWithAStopTokenEndsWithItsOwnResult) {
  const Store store = NewStore();
  const Mutex mutex(store, "/m");
  const Result<LockHandle> held = mutex.Lock().Get();
  Await([&](std::stop_token stop) { return mutex.Lock({}, std::move(stop)); }, Token());
  signal_.emit(asio::cancellation_type::total);
  io_.run();
  EXPECT_EQ(outcomes_, std::vector{Error::kCancelled});
}

TEST_F(AsioCancellationTest, ALockThatIsGrantedAfterwardsIsReleased) {
  const Store store = NewStore();
  const Mutex mutex(store, "/m");
  const Result<LockHandle> held = mutex.Lock().Get();
  Await(mutex.Lock(), Token());
  signal_.emit(asio::cancellation_type::terminal);
  io_.run();
  ASSERT_TRUE(held->Release().Get().ok());
  EXPECT_TRUE(mutex.Lock({.wait = std::chrono::seconds(60)}).Get().ok());
}

asio::awaitable<void> Race(Future<int> first, Future<int> second, std::size_t& winner) {
  using asio::experimental::awaitable_operators::operator||;
  auto either = Await(std::move(first)) || Await(std::move(second));
  const auto result = co_await std::move(either);
  winner = result.index();
}

TEST_F(AsioCancellationTest, TheLoserOfARaceDoesNotHoldUpTheWinner) {
  Promise<int> never;
  std::size_t winner = 0;
  asio::co_spawn(io_, Race(never.future(), Future<int>::Ready(7), winner), asio::detached);
  io_.run();
  EXPECT_EQ(winner, 1);
}

#endif

}  // namespace
}  // namespace metastore
