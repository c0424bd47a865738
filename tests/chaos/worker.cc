// A client that writes, reads, transfers and locks until its input ends, and then reads every
// register.
//
//   worker URL NAME SESSION_SECONDS
//
// It prints its history as check/history.go describes, on a clock that all processes share.
#include <metastore/metastore.h>
#include <metastore/queued_lock.h>
#include <metastore/registry.h>
#include <metastore/resource_lock.h>
#include <metastore/transaction.h>

#include <array>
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
// Transactions move amounts between these, so they always add up to 0.
constexpr std::array kAccounts = {"/bank/a", "/bank/b", "/bank/c"};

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

  void UseAccounts(const std::stop_token& stop) {
    for (; Running(stop); std::this_thread::sleep_for(1ms * Random(400))) {
      Random(3) == 0 ? Audit().IgnoreError() : Transfer();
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
    return Persist([&] { return Audit(); }).ok();
  }

 private:
  using Accounts = std::array<std::optional<Record>, kAccounts.size()>;

  static int BalanceOf(const std::optional<Record>& record) {
    return record ? std::stoi(record->value) : 0;
  }

  static PutOptions IfUnchanged(const std::optional<Record>& record) {
    return record ? PutOptions{.if_version = record->stat.version} : PutOptions{.if_absent = true};
  }

  absl::StatusOr<Accounts> ReadAccounts() {
    Accounts accounts;
    for (std::size_t i = 0; i < kAccounts.size(); ++i) {
      auto found = store_.Get(kAccounts[i], {.fresh = true}).Get();
      if (!found.ok()) return found.status();
      accounts[i] = *std::move(found);
    }
    return accounts;
  }

  // It swaps a register in the same transaction, so the register's history shows whether it
  // applied.
  void Transfer() {
    const std::string key =
        "/registers/" + std::to_string(Clock::now().time_since_epoch() / kRegisterLife);
    const auto accounts = ReadAccounts();
    const auto found = Read(key);
    if (!accounts.ok() || !found.ok()) return;
    const std::string id = Begin("transfer", key, found->value_or(Record()).value);
    Transaction transaction;
    transaction.Put(key, id, IfUnchanged(*found));
    const std::size_t from = Random(kAccounts.size());
    const int amount = 1 + Random(9);
    for (const std::size_t i : {from, (from + 1) % kAccounts.size()}) {
      const int balance = BalanceOf((*accounts)[i]) + (i == from ? -amount : amount);
      transaction.Put(kAccounts[i], std::to_string(balance), IfUnchanged((*accounts)[i]));
    }
    const absl::Status status = store_.Commit(transaction).Get().status();
    // A conflict on an account says nothing about the register.
    End(id, FailedOperation(status) > 0 ? Error::kCancelled : ErrorOf(status));
  }

  // Two readings with the same revisions are of one instant.
  absl::Status Audit() {
    const std::string id = Begin("audit", "/bank");
    const auto first = ReadAccounts();
    const auto second = ReadAccounts();
    absl::Status status = first.ok() ? second.status() : first.status();
    int sum = 0;
    for (std::size_t i = 0; status.ok() && i < kAccounts.size(); ++i) {
      const auto revision = [i](const Accounts& all) { return all[i] ? all[i]->stat.revision : 0; };
      if (revision(*first) != revision(*second)) status = MakeError(Error::kCancelled, "changed");
      sum += BalanceOf((*first)[i]);
    }
    End(id, ErrorOf(status), std::to_string(sum));
    return status;
  }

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
    for (const auto work : {&Worker::UseRegisters, &Worker::UseRegisters, &Worker::UseAccounts,
                            &Worker::UseMutex, &Worker::UseResourceLock}) {
      threads.emplace_back([&worker, work](const std::stop_token& stop) { (worker.*work)(stop); });
    }
    std::cin.ignore(std::numeric_limits<std::streamsize>::max());
  }
  return worker.ReadAll() ? 0 : 1;
}
