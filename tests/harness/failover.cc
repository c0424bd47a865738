#include "tests/harness/failover.h"

#include <metastore/resource_lock.h>

#include <algorithm>
#include <functional>
#include <list>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "conformance/fixture.h"
#include "core/path.h"

namespace metastore::testing {
namespace {

using ::testing::IsEmpty;
using Names = std::set<std::string>;

constexpr int kNodes = 3;
constexpr int kClients = 4;
constexpr std::size_t kWritesPerStep = 20;
// Together they bound the load, and let it last for minutes.
constexpr int kMostWrites = 30'000;
constexpr std::chrono::milliseconds kPause{10};

Names Without(const Names& all, const Names& some) {
  Names rest;
  std::ranges::set_difference(all, some, std::inserter(rest, rest.end()));
  return rest;
}

// Holds a lock, creates records below "/load" one after another, and follows everyone's by events.
class Client {
 public:
  Client(const std::string& url, const Options& options, std::string name)
      : name_(std::move(name)),
        store_(Must(Connect(url, options))),
        listening_(RecordSessionEvents(store_, session_)),
        lock_(Must(LockManager(store_).Acquire("/locks/" + name_, name_))),
        token_(lock_.ValidToken()),
        watch_(Must(store_.Watch("/load", [this](const Event& event) { Follow(event); }))) {}

  void StartWriting() {
    writer_ = std::jthread([this](const std::stop_token& stop) { Write(stop); });
  }

  std::size_t writes() const {
    const std::lock_guard lock(mutex_);
    return acknowledged_.size();
  }

  void StopWriting() { writer_ = {}; }

  void ExpectNothingLost(const Store& judge, const Names& stored) const {
    SCOPED_TRACE(name_);
    EXPECT_THAT(Without(Copy(acknowledged_), stored), IsEmpty()) << "acknowledged writes are lost";
    EXPECT_EQ(Without(Copy(refused_), stored), Copy(refused_)) << "refused writes were applied";
    Eventually([&] { return Without(stored, Copy(heard_)).empty(); });
    EXPECT_THAT(Without(stored, Copy(heard_)), IsEmpty()) << "the watcher is stale";

    EXPECT_FALSE(session_.Saw(SessionEventType::kSessionLost));
    EXPECT_TRUE(token_.has_value());
    EXPECT_EQ(lock_.ValidToken(), token_);
    EXPECT_EQ(Outcome(LockManager(judge).Acquire(lock_.path(), "rival")), Error::kLockBusy);
  }

 private:
  Names Copy(const Names& names) const {
    const std::lock_guard lock(mutex_);
    return names;
  }

  void Write(const std::stop_token& stop) {
    for (int i = 0; i < kMostWrites && !stop.stop_requested(); ++i) {
      const std::string name = name_ + "-" + std::to_string(i);
      const absl::Status status =
          store_.Put("/load/" + name, name, {.if_absent = true}).Get().status();
      // The name is new, so a conflict means that the write was sent twice.
      EXPECT_NE(ErrorOf(status), Error::kBadVersion) << name;
      if (ErrorOf(status) != Error::kOutcomeUnknown) {
        const std::lock_guard lock(mutex_);
        (status.ok() ? acknowledged_ : refused_).insert(name);
      }
      std::this_thread::sleep_for(kPause);
    }
  }

  void Follow(const Event& event) {
    std::vector<std::string> names;
    if (event.type == EventType::kResync) {
      names = Must(store_.Children("/load"));
    } else if (event.path != "/load") {
      names.emplace_back(internal::NameOf(event.path));
    }
    const std::lock_guard lock(mutex_);
    heard_.insert(names.begin(), names.end());
  }

  mutable std::mutex mutex_;
  Names acknowledged_;
  Names refused_;
  Names heard_;

  std::string name_;
  Store store_;
  Recorder<SessionEventType> session_;
  Subscription listening_;
  ResourceLock lock_;
  std::optional<Token> token_;
  Subscription watch_;
  std::jthread writer_;
};

// Whether every client gets some more writes acknowledged.
bool AllProgress(const std::list<Client>& clients) {
  std::vector<std::size_t> goals;
  for (const Client& client : clients) goals.push_back(client.writes() + kWritesPerStep);
  return Eventually(
      [&] { return std::ranges::equal(clients, goals, std::greater_equal(), &Client::writes); });
}

}  // namespace

void CheckFailover(LaunchedServer& cluster, Fault fault,
                   std::optional<std::chrono::seconds> session_timeout) {
  const std::string url = cluster.NewUrl();
  Options options;
  options.timeout = kPatience;
  // A frozen server is noticed only after a share of the session.
  options.session_timeout =
      session_timeout.value_or(std::chrono::seconds(fault == Fault::kFreeze ? 12 : 30));
  cluster.Configure(options);

  std::list<Client> clients;
  for (int i = 0; i < kClients; ++i) clients.emplace_back(url, options, "c" + std::to_string(i));
  for (Client& client : clients) client.StartWriting();
  ASSERT_TRUE(AllProgress(clients));

  const int leader = cluster.Leader();
  for (int turn = 0; turn < kNodes; ++turn) {
    const int node = (leader + turn) % kNodes;
    Must(fault == Fault::kKill ? cluster.Kill(node) : cluster.Freeze(node));
    ASSERT_TRUE(AllProgress(clients)) << "writes stopped without node " << node;
    Must(fault == Fault::kKill ? cluster.Restart(node) : cluster.Thaw(node));
    ASSERT_TRUE(AllProgress(clients)) << "writes stopped when node " << node << " came back";
  }

  for (Client& client : clients) client.StopWriting();
  const Store judge = Must(Connect(url, options));
  const std::vector<std::string> listed = Must(judge.Children("/load", {.fresh = true}));
  const Names stored(listed.begin(), listed.end());
  for (const Client& client : clients) client.ExpectNothingLost(judge, stored);
}

}  // namespace metastore::testing
