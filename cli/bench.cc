// `metastore bench`: a closed loop of one kind of work, through the public API.
#include <fmt/format.h>
#include <metastore/cache.h>
#include <metastore/queued_lock.h>
#include <metastore/transaction.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <fstream>
#include <functional>
#include <future>

#include "cli/context.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

using BenchClock = std::chrono::steady_clock;
using Microseconds = std::chrono::duration<float, std::micro>;

constexpr std::array<std::string_view, 6> kWorks = {"put", "get",   "conflict",
                                                    "txn", "mutex", "cached"};
constexpr std::size_t kWritesInTransaction = 4;
constexpr int kMostInFlight = 50'000;
constexpr int kMostSessions = 64;
constexpr int kMostThreads = 64;
constexpr std::size_t kMostSamples = 1'000'000;

struct Load {
  std::string root;
  std::vector<std::string> paths;
  std::string value;
  std::size_t in_flight = 1;
  std::size_t threads = 1;
  Duration length{};
};

struct Tally {
  void Add(BenchClock::duration latency) {
    if (latencies.size() < kMostSamples) latencies.push_back(Microseconds(latency).count());
    ++operations;
  }
  void Add(const Tally& other) {
    operations += other.operations;
    latencies.insert(latencies.end(), other.latencies.begin(), other.latencies.end());
  }
  double Percentile(double share) {
    if (latencies.empty()) return 0;
    const auto nth = latencies.begin() + static_cast<std::ptrdiff_t>(share * latencies.size());
    std::nth_element(latencies.begin(), nth, latencies.end());
    return *nth;
  }

  std::uint64_t operations = 0;
  // Small, and never copied to grow, since they count towards the peak memory that is reported.
  std::deque<float> latencies;
};

// Keeps `in_flight` calls open, until `length` has passed or `most` have been made.
template <typename Start>
Tally KeepBusy(const Load& load, Start start, std::uint64_t most = UINT64_MAX) {
  std::deque<std::pair<decltype(start(0)), BenchClock::time_point>> open;
  Tally tally;
  BenchClock::time_point now = BenchClock::now();
  const BenchClock::time_point end = now + load.length;
  for (std::uint64_t made = 0;;) {
    const bool more = made < most && (most != UINT64_MAX || now < end) && PendingSignal() == 0;
    if (more) open.emplace_back(start(made++), now);
    if (more && open.size() < load.in_flight) continue;
    if (open.empty()) return tally;
    const auto result = open.front().first.Get();
    if (ErrorOf(result) != Error::kBadVersion) Must(result.status());
    now = BenchClock::now();
    tally.Add(now - open.front().second);
    open.pop_front();
  }
}

// Each session takes the mutex and gives it up, over and over.
Future<void> Cycle(Mutex mutex, BenchClock::time_point end, std::shared_ptr<Tally> tally) {
  for (auto began = BenchClock::now(); began < end && PendingSignal() == 0;) {
    const auto grant = co_await mutex.Lock();
    if (!grant.ok()) co_return grant.status();
    const absl::Status released = co_await grant->Release();
    if (!released.ok()) co_return released;
    const auto now = BenchClock::now();
    tally->Add(now - std::exchange(began, now));
  }
  co_return absl::OkStatus();
}

Tally Contend(const Load& load, const std::vector<Store>& stores) {
  std::vector<std::pair<Future<void>, std::shared_ptr<Tally>>> cycles;
  const auto end = BenchClock::now() + load.length;
  for (const Store& store : stores) {
    const auto tally = std::make_shared<Tally>();
    cycles.emplace_back(Cycle(Mutex(store, load.root + "/mutex"), end, tally), tally);
  }
  Tally all;
  for (auto& [cycle, tally] : cycles) {
    Must(cycle.Get());
    all.Add(*tally);
  }
  return all;
}

// One record, and the clock only now and then: reading it would cost as much as the get.
Tally ReadCached(const Load& load, const Cache<std::string>& cache) {
  constexpr int kBetweenLooks = 1000;
  Tally tally;
  auto now = BenchClock::now();
  for (const auto end = now + load.length; now < end && PendingSignal() == 0;) {
    for (int i = 0; i < kBetweenLooks; ++i) Must(cache.Get(load.paths[0]).Get());
    const auto began = std::exchange(now, BenchClock::now());
    tally.Add((now - began) / kBetweenLooks);
    tally.operations += kBetweenLooks - 1;
  }
  return tally;
}

Tally ReadCachedOnThreads(const Load& load, const Cache<std::string>& cache) {
  std::vector<std::future<Tally>> threads(load.threads);
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, [&] { return ReadCached(load, cache); });
  }
  Tally all;
  for (auto& thread : threads) all.Add(thread.get());
  return all;
}

// Does the setting up, and gives the part to be measured.
std::function<Tally()> PrepareWork(const std::string& work, const Load& load, Context& context,
                                   int sessions) {
  const Store& store = context.Writer();
  if (work == "mutex") {
    std::vector<Store> stores = {store};
    while (std::ssize(stores) < sessions)
      stores.push_back(Await(Connect(context.url(), context.options())));
    return [&load, stores] { return Contend(load, stores); };
  }
  const auto path = [&load](std::uint64_t n) -> const std::string& {
    return load.paths[n % load.paths.size()];
  };
  const auto put = [&store, &load, path](std::uint64_t n) {
    return store.Put(path(n), load.value);
  };
  Load filling = load;
  filling.in_flight = kReadsInFlight;
  KeepBusy(filling, put, load.paths.size());
  if (work == "put") return [&load, put] { return KeepBusy(load, put); };
  if (work == "cached") {
    return [&load, cache = Await(Cache<std::string>::Open(store, load.root))] {
      return ReadCachedOnThreads(load, cache);
    };
  }
  if (work == "txn") {
    const auto commit = [&store, &load, path](std::uint64_t n) {
      Transaction transaction;
      for (std::size_t i = 0; i < std::min(kWritesInTransaction, load.paths.size()); ++i) {
        transaction.Put(path(kWritesInTransaction * n + i), load.value);
      }
      return store.Commit(transaction);
    };
    return [&load, commit] { return KeepBusy(load, commit); };
  }
  if (work == "get") {
    return
        [&, path] { return KeepBusy(load, [&](std::uint64_t n) { return store.Get(path(n)); }); };
  }
  return [&, path, put] {
    const PutOptions stale = {.if_version = Version(1'000'000'000)};
    return KeepBusy(load, [&](std::uint64_t n) {
      return n % 10 == 0 ? store.Put(path(n), load.value, stale) : put(n);
    });
  };
}

double CpuMicroseconds(const rusage& usage) {
  const auto of = [](timeval time) { return 1e6 * time.tv_sec + time.tv_usec; };
  return of(usage.ru_utime) + of(usage.ru_stime);
}

// getrusage would count the memory of the program that started this one.
double PeakMegabytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) continue;
  double kilobytes = 0;
  status >> kilobytes;
  return kilobytes / 1024;
}

}  // namespace

void Bench(Context& context, const Arguments& arguments) {
  const std::string work = internal::ToLower(arguments.operands[0]);
  if (std::ranges::count(kWorks, work) == 0) {
    Refuse(fmt::format("{} is none of {}", internal::Quote(work), fmt::join(kWorks, ", ")));
  }
  const auto count = [&](std::string_view option, int usual, int most) {
    const int given = arguments.Count(option).value_or(usual);
    if (given > most) Refuse(fmt::format("--{} may be {} at most", option, most));
    return given;
  };
  Load load;
  load.root = arguments.Text("path").value_or("/metastore-bench");
  Must(ValidatePath(load.root));
  load.value.assign(count("value-bytes", 128, kMaxValueBytes), 'v');
  load.in_flight = count("in-flight", 1000, kMostInFlight);
  load.threads = count("threads", 1, kMostThreads);
  load.length = arguments.Time("duration").value_or(std::chrono::seconds(5));
  const int sessions = count("sessions", 1, kMostSessions);
  for (int i = count("records", 10'000, 10'000'000); i > 0; --i) {
    load.paths.push_back(internal::JoinPath(load.root, std::to_string(i)));
  }

  const Store& store = context.Writer();
  // Where there are none, this fails before any record is made.
  if (work == "txn") Await(store.Commit(Transaction()));
  if (Await(store.Get(load.root)) || !Await(store.Children(load.root)).empty()) {
    Fail(Error::kNotEmpty,
         fmt::format("{} exists, and would be deleted afterwards; choose another --path",
                     load.root));
  }
  Tally tally;
  rusage before{};
  rusage after{};
  double peak = 0;
  std::chrono::duration<double> took{};
  try {
    const std::function<Tally()> measured = PrepareWork(work, load, context, sessions);
    getrusage(RUSAGE_SELF, &before);
    const auto began = BenchClock::now();
    tally = measured();
    took = BenchClock::now() - began;
    getrusage(RUSAGE_SELF, &after);
    peak = PeakMegabytes();
  } catch (const Failure& failure) {
    throw Failure{Annotate(failure.status, "records may be left below " + load.root)};
  }
  const absl::Status cleaned = store.DeleteTree(load.root).Get();
  if (ErrorOf(cleaned) != Error::kNotFound) Must(cleaned);
  if (PendingSignal() != 0) FailInterrupted();

  const double rate = tally.operations / took.count();
  const double cpu = (CpuMicroseconds(after) - CpuMicroseconds(before)) /
                     std::max<std::uint64_t>(tally.operations, 1);
  const double median = tally.Percentile(0.5);
  const double tail = tally.Percentile(0.99);
  Json figures = Json::Object().Set("operations", tally.operations).Set("per_second", rate);
  figures.Set("p50_us", median).Set("p99_us", tail).Set("cpu_us", cpu);
  context.Print(figures.Set("peak_mb", peak),
                fmt::format("{} a second; p50 {:.1f} µs, p99 {:.1f} µs; {:.1f} µs of CPU each\n",
                            internal::FormatCount(std::llround(rate)), median, tail, cpu));
}

}  // namespace metastore::cli
