// A client that writes, reads and locks until its input ends, and then reads every register.
//
//   worker URL NAME SESSION_SECONDS
//
// It prints its history as check/history.go describes, on a clock that all processes share.
#include <metastore/metastore.h>
#include <metastore/queued_lock.h>
#include <metastore/registry.h>
#include <metastore/resource_lock.h>

#include <atomic>
#include <iostream>
#include <mutex>
#include <random>
#include <sstream>
#include <thread>
#include <utility>

namespace {

using namespace metastore;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Writers move on to a new register this often, which keeps each one's history quick to check.
constexpr auto kRegisterLife = 5s;
constexpr auto kLongestRun = 24h;
constexpr const char* kMutex = "/locks/mutex";
constexpr const char* kResourceLock = "/locks/resource";

// The record that a lock's holders write. Its calls are in the history of the lock's own key.
std::string GuardedPath(std::string_view lock) { return "/guarded" + std::string(lock); }

std::int64_t Now() { return Clock::now().time_since_epoch() / 1ns; }

int Random(int below) {
  thread_local std::mt19937 generator(std::random_device{}());
  return std::uniform_int_distribution(0, below - 1)(generator);
}

// Each line is written at once, so that a killed worker leaves a whole history.
template <typename... Parts>
void Print(const Parts&... parts) {
  static std::mutex mutex;
  std::ostringstream line;
  (line << ... << parts) << '\n';
  const std::lock_guard lock(mutex);
  std::cout << line.str() << std::flush;
}

class Worker {
 public:
  Worker(Store store, std::string name) : store_(std::move(store)), name_(std::move(name)) {}

  void UseRegisters(const std::stop_token& stop) {
    for (; Running(stop); std::this_thread::sleep_for(1ms * Random(100))) {
      const std::int64_t newest = Clock::now().time_since_epoch() / kRegisterLife;
      const std::string key = "/registers/" + std::to_string(newest);
      if (const int choice = Random(5); choice == 0) {
        Write(key, std::nullopt, {});
      } else if (choice == 1) {
        Read("/registers/" + std::to_string(newest - Random(60))).IgnoreError();
      } else if (const auto found = Read(key); found.ok() && choice > 2) {
        if (const std::optional<Record>& record = *found) {
          Write(key, record->value, {.if_version = record->stat.version});
        } else {
          Write(key, "", {.if_absent = true});
        }
      }
    }
  }

  void UseMutex(const std::stop_token& stop) {
    for (; Running(stop); std::this_thread::sleep_for(20ms)) {
      const auto grant = Mutex(store_, kMutex).Lock({.wait = 10s}, stop).Get();
      if (grant.ok()) Hold(*grant);
    }
  }

  void UseResourceLock(const std::stop_token& stop) {
    const LockManager manager(store_);
    for (; Running(stop); std::this_thread::sleep_for(1ms * Random(400))) {
      // Waiters race, and if there always were some, the slowest worker would never hold the lock.
      const AcquireOptions options{.wait = Random(5) == 0 ? 400ms : 0ms};
      const auto lock = manager.Acquire(kResourceLock, name_, options, nullptr, stop).Get();
      if (!lock.ok()) continue;
      Hold(*lock);
      lock->Release().Detach();
      // Those who have won before are quicker to win again, so now and then they stand aside.
      const auto rested = Clock::now() + (Random(3) == 0 ? 6s : 0s);
      while (Running(stop) && Clock::now() < rested) std::this_thread::sleep_for(50ms);
    }
  }

  // A register that is missing from the listing is read too, since it may have been lost.
  bool ReadAll() {
    const auto names =
        Persist([&] { return store_.Children("/registers", {.fresh = true}).Get(); });
    if (!names.ok() || names->empty()) return false;
    std::int64_t oldest = Clock::now().time_since_epoch() / kRegisterLife;
    const std::int64_t newest = oldest;
    for (const std::string& name : *names)
      oldest = std::min<std::int64_t>(oldest, std::stoll(name));
    for (std::int64_t number = oldest - 10; number <= newest; ++number) {
      if (!Persist([&] { return Read("/registers/" + std::to_string(number)); }).ok()) return false;
    }
    for (const char* lock : {kMutex, kResourceLock}) {
      if (!Persist([&] { return Read(lock, GuardedPath(lock)); }).ok()) return false;
    }
    return true;
  }

 private:
  template <typename Call>
  static std::invoke_result_t<Call> Persist(Call call) {
    auto result = call();
    for (int tries = 0; !result.ok() && tries < 20; ++tries) result = call();
    return result;
  }

  bool Running(const std::stop_token& stop) const {
    return !stop.stop_requested() && Clock::now() - started_ < kLongestRun;
  }

  // Prints the call, and gives its id.
  std::string Begin(const char* kind, std::string_view key, const std::string& expected = "") {
    std::string id = name_ + "-" + std::to_string(++calls_);
    Print(R"({"id":")", id, R"(","kind":")", kind, R"(","key":")", key, R"(","expected":")",
          expected, R"(","call":)", Now(), '}');
    return id;
  }

  static void End(const std::string& id, Error error, const std::string& value = "") {
    Print(R"({"id":")", id, R"(","outcome":")", error == Error::kNone ? "ok" : Name(error),
          R"(","value":")", value, R"(","return":)", Now(), '}');
  }

  absl::StatusOr<std::optional<Record>> Read(const std::string& key) { return Read(key, key); }

  absl::StatusOr<std::optional<Record>> Read(std::string_view key, const std::string& path) {
    const std::string id = Begin("read", key);
    auto found = store_.Get(path, {.fresh = true}).Get();
    End(id, ErrorOf(found), found.value_or(std::nullopt).value_or(Record()).value);
    return found;
  }

  void Write(const std::string& key, const std::optional<std::string>& expected,
             PutOptions options) {
    const std::string id = Begin(expected ? "swap" : "write", key, expected.value_or(""));
    End(id, ErrorOf(store_.Put(key, id, options).Get()));
  }

  // `token` is the latest that the handle was seen to have.
  void WriteUnder(const LockHandle& lock, const std::string& holder, Token token) {
    const std::string id = name_ + "-" + std::to_string(++calls_);
    Print(R"({"id":")", id, R"(","kind":"guarded","key":")", lock.path(), R"(","holder":")", holder,
          R"(","token":)", token, R"(,"call":)", Now(), '}');
    Future<Written> write = lock.Put(GuardedPath(lock.path()), id);
    if (const std::optional<Token> healed = lock.ValidToken(); healed > token) {
      Print(R"({"id":")", id, R"(","healed":)", *healed, '}');
    }
    End(id, ErrorOf(write.Get()));
  }

  // It looks right after each sleep, which is where a stopped process mostly wakes.
  void Hold(const LockHandle& lock) {
    const std::string holder = name_ + "-" + std::to_string(++calls_);
    Token latest = 0;
    for (int looks = 1 + Random(30); looks > 0; --looks) {
      std::this_thread::sleep_for(50ms);
      const std::int64_t before = Now();
      const std::optional<Token> token = lock.ValidToken();
      const std::int64_t after = Now();
      if (token) {
        Print(R"({"id":")", name_, '-', ++calls_, R"(","kind":"hold","key":")", lock.path(),
              R"(","outcome":"ok","holder":")", holder, R"(","token":)", *token, R"(,"call":)",
              before, R"(,"return":)", after, '}');
      }
      // A new holder reads first, so that an earlier one's write cannot land unseen after its
      // grant.
      const bool granted = token && std::exchange(latest, *token) != *token;
      if (granted || Random(4) == 0) Read(lock.path(), GuardedPath(lock.path())).IgnoreError();
      // It writes even if it has seen the lock go, as a careless program would.
      if (latest != 0 && Random(3) == 0) WriteUnder(lock, holder, latest);
    }
  }

  const Store store_;
  const std::string name_;
  const Clock::time_point started_ = Clock::now();
  std::atomic<std::int64_t> calls_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  Options options;
  options.name = argv[2];
  options.timeout = 3s;
  options.session_timeout = 1s * std::stoi(argv[3]);
  const absl::StatusOr<Store> store = Open(argv[1], options);
  if (!store.ok()) {
    std::cerr << store.status() << '\n';
    return 2;
  }
  const Subscription events = store->OnSessionEvent([](const SessionEvent& event) {
    Print(R"({"event":")", Name(event.type), R"(","cause":")", Name(event.cause), R"(","call":)",
          Now(), '}');
  });

  Worker worker(*store, options.name);
  {
    // These leave no history. They give each new session a watch, a view and a record to restore.
    const ServiceRegistry registry(*store, "/workers");
    const auto watch = store->Watch("/registers", [](const Event&) {});
    const auto view = registry.Watch();
    const auto registration = registry.Register(options.name, "");

    std::vector<std::jthread> threads;
    for (const auto work : {&Worker::UseRegisters, &Worker::UseRegisters, &Worker::UseMutex,
                            &Worker::UseResourceLock}) {
      threads.emplace_back([&worker, work](const std::stop_token& stop) { (worker.*work)(stop); });
    }
    std::cin.ignore(std::numeric_limits<std::streamsize>::max());
  }
  return worker.ReadAll() ? 0 : 1;
}
