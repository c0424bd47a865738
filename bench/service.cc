// A service under load, for the tests and the benchmark of migration.
//
//   service fill URL RECORDS       writes that many records of 500 bytes
//   service run URL RATE LOCKS     prints "ready", and until its input ends writes RATE records a
//                                  second, holds LOCKS locks, and has two waiters queued on a
//                                  mutex; then checks all of that, and prints what it found as JSON
#include <metastore/metastore.h>
#include <metastore/queued_lock.h>
#include <metastore/resource_lock.h>
#include <metastore/stats.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <iostream>
#include <mutex>
#include <thread>

namespace {

using namespace metastore;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::size_t kValueBytes = 500;
constexpr auto kLongestRun = 20min;

template <typename T>
T Must(Future<T> call) {
  auto result = call.Get();
  if (result.ok()) return *std::move(result);
  std::cerr << "service: " << result.status().message() << std::endl;
  std::_Exit(1);
}

Store Join(const std::string& url, const char* name) {
  Options options;
  options.name = name;
  // Enough to wait out a move that copies everything during its pause.
  options.timeout = 10min;
  options.max_pending_calls = 1'000'000;
  options.max_pending_bytes = 1 << 30;
  return Must(Connect(url, options));
}

std::string PathOf(const char* root, long number) {
  return root + ("/d" + std::to_string(number / 1000)) + "/r" + std::to_string(number);
}

std::string ValueOf(long number) {
  std::string value = std::to_string(number);
  value.resize(kValueBytes, 'v');
  return value;
}

void Fill(const Store& store, long records) {
  std::deque<Future<Written>> puts;
  for (long number = 0; number < records || !puts.empty(); ++number) {
    if (number < records) {
      puts.push_back(store.Put(PathOf("/data", number), ValueOf(number), {.if_absent = true}));
    }
    if (number < records && puts.size() < 4000) continue;
    Must(std::move(puts.front()));
    puts.pop_front();
  }
}

// Keeps to its rate whether or not earlier writes have been answered, as many users would.
class Writer {
 public:
  Writer(Store store, long rate) : store_(std::move(store)), thread_([this, rate] { Run(rate); }) {}

  void Finish() {
    stop_ = true;
    thread_.join();
    while (answered_ < sent_) std::this_thread::sleep_for(10ms);
  }

  long CountLost() const {
    long lost = 0;
    for (std::size_t first = 0; first < acknowledged.size(); first += 1000) {
      std::vector<std::pair<long, Future<std::optional<Record>>>> reads;
      for (std::size_t i = first; i < std::min(first + 1000, acknowledged.size()); ++i) {
        const long number = acknowledged[i];
        reads.emplace_back(number, store_.Get(PathOf("/load", number), {.fresh = true}));
      }
      for (auto& [number, read] : reads) {
        const auto record = Must(std::move(read));
        lost += record && record->value == ValueOf(number) ? 0 : 1;
      }
    }
    return lost;
  }

  long failed() const { return sent_ - std::ssize(acknowledged); }

  // Whole once Finish has returned.
  std::vector<long> acknowledged;
  Clock::duration longest_wait{};

 private:
  void Run(long rate) {
    const Clock::time_point start = Clock::now();
    for (; !stop_ && Clock::now() - start < kLongestRun; ++sent_) {
      std::this_thread::sleep_until(start + std::chrono::microseconds(sent_ * 1'000'000 / rate));
      store_.Put(PathOf("/load", sent_), ValueOf(sent_))
          .OnReady([this, number = sent_, asked = Clock::now()](const auto& written) {
            longest_wait = std::max(longest_wait, Clock::now() - asked);
            if (written.ok()) acknowledged.push_back(number);
            ++answered_;
          });
    }
  }

  const Store store_;
  long sent_ = 0;
  std::atomic<long> answered_ = 0;
  std::atomic<bool> stop_ = false;
  std::thread thread_;
};

// Whether the queue is granted one at a time, in its order, with rising tokens.
bool DrainsInOrder(LockHandle grant, Token token, std::deque<Future<LockHandle>> waiters) {
  bool orderly = grant.ValidToken() == token;
  for (; orderly && !waiters.empty(); waiters.pop_front()) {
    orderly = std::none_of(waiters.begin(), waiters.end(), [](auto& w) { return w.ready(); });
    grant.Release().Detach();
    grant = Must(std::move(waiters.front()));
    const Token next = grant.ValidToken().value_or(0);
    orderly = orderly && next > std::exchange(token, next);
  }
  return orderly;
}

void Serve(const std::string& url, long rate, long lock_count) {
  const Store store = Join(url, "holder");
  const Store queuer = Join(url, "waiter");
  const LockManager manager(store);
  std::vector<Future<ResourceLock>> acquiring;
  for (long i = 0; i < lock_count; ++i) {
    acquiring.push_back(manager.Acquire("/locks/l" + std::to_string(i), "holder"));
  }
  std::vector<std::pair<ResourceLock, std::optional<Token>>> locks;
  for (auto& acquired : acquiring) {
    auto& [lock, token] = locks.emplace_back(Must(std::move(acquired)), std::nullopt);
    token = lock.ValidToken();
  }

  LockHandle grant = Must(Mutex(store, "/mutex").Lock());
  const Token token = grant.ValidToken().value_or(0);
  std::deque<Future<LockHandle>> waiters;
  for (const Store* contender : {&queuer, &store}) {
    waiters.push_back(Mutex(*contender, "/mutex").Lock());
    // The next one must queue behind this one.
    while (Must(ListContenders(store, "/mutex")).size() <= waiters.size()) {
      std::this_thread::sleep_for(10ms);
    }
  }

  std::string drawn;
  for (int i = 0; i < 5; ++i) {
    drawn = Must(store.Put("/ids/n-", "", {.sequential = true})).path;
    store.Delete(drawn).Get().IgnoreError();
  }
  const Version version = Must(store.Put("/versioned", "old")).stat.version;

  Writer writer(store, rate);
  std::cout << "ready" << std::endl;
  std::cin.ignore(std::numeric_limits<std::streamsize>::max());
  writer.Finish();

  const auto kept = std::count_if(locks.begin(), locks.end(), [](const auto& held) {
    return held.second && held.first.ValidToken() == held.second;
  });
  const auto swap = [&] {
    return store.Put("/versioned", "new", {.if_version = version}).Get().ok();
  };
  const bool version_matched_once = swap() && !swap();
  const bool rises = Must(store.Put("/ids/n-", "", {.sequential = true})).path > drawn;
  std::cout << std::boolalpha << R"({"migrations":)" << Must(store.Stats()).migrations
            << R"(,"acknowledged":)" << writer.acknowledged.size() << R"(,"failed":)"
            << writer.failed() << R"(,"lost":)" << writer.CountLost() << R"(,"longest_wait_ms":)"
            << writer.longest_wait / 1ms << R"(,"locks_kept":)" << kept << R"(,"locks_stored":)"
            << Must(manager.List("/locks", {.fresh = true})).size() << R"(,"queue_in_order":)"
            << DrainsInOrder(std::move(grant), token, std::move(waiters)) << R"(,"sequence_rises":)"
            << rises << R"(,"version_matched_once":)" << version_matched_once << '}' << std::endl;
  store.Close().Get().IgnoreError();
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 3 && words[0] == "fill") {
    Fill(Join(words[1], "filler"), std::stol(words[2]));
  } else if (words.size() == 4 && words[0] == "run") {
    Serve(words[1], std::stol(words[2]), std::stol(words[3]));
  } else {
    std::cerr << "usage: service fill URL RECORDS | service run URL RATE LOCKS\n";
    return 2;
  }
}
