// Many locks, watches or stores in one process. It prints figures as `metastore bench` does.
//
//   scale URL watches COUNT SECONDS   puts, each of which one of COUNT watches reports
//   scale URL locks COUNT SECONDS     releases and acquires, in turn among COUNT held locks
//   scale URL mutexes COUNT SECONDS   takes and releases COUNT mutexes, all at once
//   scale URL idle COUNT SECONDS      COUNT stores that do nothing. An operation is one second
//   scale URL recovery COUNT SECONDS  stops itself with COUNT locks and a session of SECONDS. Once
//                                     continued, it times how soon it holds them all again
#include <metastore/metastore.h>
#include <metastore/queued_lock.h>
#include <metastore/resource_lock.h>

#include <cmath>
#include <csignal>
#include <ctime>
#include <deque>
#include <iostream>
#include <latch>
#include <thread>

namespace {

using namespace metastore;
using Clock = std::chrono::steady_clock;

constexpr std::size_t kInFlight = 1000;
const std::string kValue(128, 'v');

template <typename T>
T Must(Future<T> call) {
  auto result = call.Get();
  if (result.ok()) return *std::move(result);
  std::cerr << "scale: " << result.status().message() << std::endl;
  std::_Exit(1);
}

std::string PathOf(const char* root, std::size_t number) { return root + std::to_string(number); }

class Stopwatch {
 public:
  Clock::duration elapsed() const { return Clock::now() - began_; }

  void Report(std::size_t operations) const {
    std::cout << R"({"per_second":)"
              << operations / std::chrono::duration<double>(elapsed()).count() << R"(,"cpu_us":)"
              << 1e6 * (std::clock() - cpu_) / CLOCKS_PER_SEC / operations << '}' << std::endl;
  }

 private:
  const Clock::time_point began_ = Clock::now();
  const std::clock_t cpu_ = std::clock();
};

std::deque<ResourceLock> AcquireAll(const LockManager& manager, std::size_t count) {
  std::vector<Future<ResourceLock>> acquiring;
  acquiring.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    acquiring.push_back(manager.Acquire(PathOf("/scale-locks/", i), kValue));
  }
  std::deque<ResourceLock> locks;
  for (auto& lock : acquiring) locks.push_back(Must(std::move(lock)));
  return locks;
}

void Watches(const Store& store, std::size_t count, Duration length) {
  std::vector<Future<Written>> filling;
  std::vector<Future<Subscription>> starting;
  std::vector<Subscription> watches;
  const auto path = [&](std::size_t n) { return PathOf("/scale-watches/", n % count); };
  for (std::size_t i = 0; i < count; ++i) filling.push_back(store.Put(path(i), kValue));
  for (auto& put : filling) Must(std::move(put));
  for (std::size_t i = 0; i < count; ++i) starting.push_back(store.Watch(path(i), [](auto) {}));
  for (auto& watch : starting) watches.push_back(Must(std::move(watch)));

  std::deque<Future<Written>> puts;
  const Stopwatch stopwatch;
  std::size_t made = 0;
  while (stopwatch.elapsed() < length) {
    while (puts.size() < kInFlight) puts.push_back(store.Put(path(made++), kValue));
    Must(std::move(puts.front()));
    puts.pop_front();
  }
  for (auto& put : puts) Must(std::move(put));
  stopwatch.Report(made);
  store.Close().Get().IgnoreError();
}

void Locks(const Store& store, std::size_t count, Duration length) {
  const LockManager manager(store);
  std::deque<ResourceLock> locks = AcquireAll(manager, count);
  const Stopwatch stopwatch;
  std::size_t made = 0;
  for (; stopwatch.elapsed() < length; made += kInFlight) {
    std::vector<Future<void>> releasing;
    std::vector<Future<ResourceLock>> acquiring;
    for (std::size_t i = 0; i < kInFlight; ++i) releasing.push_back(locks[i].Release());
    for (auto& release : releasing) {
      if (!release.Get().ok()) std::_Exit(1);
      acquiring.push_back(manager.Acquire(locks.front().path(), kValue));
      locks.pop_front();
    }
    for (auto& lock : acquiring) locks.push_back(Must(std::move(lock)));
  }
  stopwatch.Report(made);
  store.Close().Get().IgnoreError();
}

// Gives the number of cycles.
Future<std::size_t> Cycle(Mutex mutex, Clock::time_point end) {
  std::size_t made = 0;
  for (; Clock::now() < end; ++made) {
    const auto grant = co_await mutex.Lock();
    if (!grant.ok()) co_return grant.status();
    const absl::Status released = co_await grant->Release();
    if (!released.ok()) co_return released;
  }
  co_return made;
}

void Mutexes(const Store& store, std::size_t count, Duration length) {
  std::vector<Future<std::size_t>> cycles;
  cycles.reserve(count);
  const Stopwatch stopwatch;
  const Clock::time_point end = Clock::now() + length;
  for (std::size_t i = 0; i < count; ++i) {
    cycles.push_back(Cycle(Mutex(store, PathOf("/scale-mutexes/", i)), end));
  }
  std::size_t made = 0;
  for (auto& cycle : cycles) made += Must(std::move(cycle));
  stopwatch.Report(made);
  store.Close().Get().IgnoreError();
}

void Idle(const std::string& url, std::size_t count, std::chrono::seconds length) {
  std::vector<Store> stores;
  while (stores.size() < count) stores.push_back(Must(Connect(url)));
  // Each store is still being told that the others have come.
  std::this_thread::sleep_for(length / 2);
  const Stopwatch stopwatch;
  std::this_thread::sleep_for(length);
  stopwatch.Report(length.count());
}

void Recovery(const Store& store, std::size_t count) {
  const std::deque<ResourceLock> locks = AcquireAll(LockManager(store), count);
  std::latch recovered(static_cast<std::ptrdiff_t>(count));
  std::vector<Subscription> listeners;
  for (const ResourceLock& lock : locks) {
    listeners.push_back(lock.OnChange(
        [&, old = lock.ValidToken().value_or(0), counted = false](auto event) mutable {
          if (event.token > old && !std::exchange(counted, true)) recovered.count_down();
        }));
  }
  Must(store.Get("/"));
  std::raise(SIGSTOP);
  const Stopwatch stopwatch;
  recovered.wait();
  stopwatch.Report(count);
  store.Close().Get().IgnoreError();
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() != 4) return 2;
  const std::size_t count = std::stoul(words[2]);
  if (words[1] == "idle") {
    Idle(words[0], count, std::chrono::seconds(std::stoul(words[3])));
    return 0;
  }
  if (count < kInFlight) return 2;
  const Duration length = std::chrono::milliseconds(std::lround(1000 * std::stod(words[3])));
  Options options;
  if (words[1] == "recovery") options.session_timeout = length;
  const Store store = Must(Connect(words[0], options));
  if (words[1] == "watches") {
    Watches(store, count, length);
  } else if (words[1] == "locks") {
    Locks(store, count, length);
  } else if (words[1] == "mutexes") {
    Mutexes(store, count, length);
  } else {
    Recovery(store, count);
  }
}
