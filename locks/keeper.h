// The machinery that every lock runs on. A Keeper brings one path to the state that its owner
// wants, in rounds. The store's Monitor tells each keeper when to look again.
#pragma once

#include <metastore/stats.h>

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/engine.h"
#include "core/fanout.h"

namespace metastore::internal {

class Monitor;

// Where a round began. What it read counts only if the store has not moved on since.
struct Vantage {
  Vantage() = default;

  std::shared_ptr<const Tenure> tenure;
  std::uint64_t migrations = 0;
};

// Rounds never overlap, and none starts during a migration's pause. One that fails is tried again,
// at once and then with backoff. All but the accessors belongs to the loop.
class Keeper : public std::enable_shared_from_this<Keeper> {
 public:
  Keeper(std::shared_ptr<Engine> engine, std::string path);
  virtual ~Keeper() = default;

  Engine& engine() const { return *engine_; }
  const std::string& path() const { return path_; }
  // For one that has started: whether it has nothing more to do.
  bool finished() const { return !active_; }

  // Something may have changed: runs a round, after the one in flight if there is one.
  void Wake();

 protected:
  // From Start until Finish the monitor keeps this alive. The store must be open.
  void Start();
  void Finish();
  bool active() const { return active_; }
  bool in_round() const { return in_round_; }
  // Whether it has been woken since its latest round began.
  bool due() const { return stale_; }
  Monitor& monitor() const { return *monitor_; }

  // The keepers of one kind at this path, this one included, oldest first.
  template <typename Kind>
  std::vector<std::shared_ptr<Kind>> Peers() const {
    std::vector<std::shared_ptr<Kind>> peers;
    for (const auto& keeper : Neighbours()) {
      if (auto peer = std::dynamic_pointer_cast<Kind>(keeper)) peers.push_back(std::move(peer));
    }
    return peers;
  }

  // While a caller waits for a first answer, its deadline bounds the calls of each round.
  void SetDeadline(Time deadline) { deadline_ = deadline; }
  std::optional<Duration> timeout() const;

  // Asks for a round later.
  void RetryLater();
  // The error of a round that has to start over.
  static absl::Status Overtaken();
  // kSessionLost or Overtaken, unless the store is as it was at `vantage` and is not paused.
  absl::Status Unchanged(const Vantage& vantage) const;

  // Reacts to the state of the session, even during a round.
  virtual void Notice() {}
  // Does what needs no call, between rounds, and says whether a round may run.
  virtual bool Prepare() = 0;
  virtual Future<void> Round(Vantage vantage) = 0;
  // A round failed in a way that time will not mend, or the caller's deadline has passed.
  virtual void OnRefused(const absl::Status& error) = 0;
  // A change at the path, or to a child if WatchesChildren.
  virtual void OnEvent(const Event& event) = 0;
  virtual bool WatchesChildren() const { return false; }
  // Called after Finish.
  virtual void OnStoreClosed() = 0;
  virtual void Count(StoreStats& /*stats*/) const {}

 private:
  friend class Monitor;

  const std::vector<std::shared_ptr<Keeper>>& Neighbours() const;
  Future<void> Drive();
  Future<void> RunRound();
  void Judge(const absl::Status& outcome);
  void SetFailing(const absl::Status& error);

  const std::shared_ptr<Engine> engine_;
  const std::string path_;
  std::shared_ptr<Monitor> monitor_;
  // The list that this is in, while it is active.
  const std::vector<std::shared_ptr<Keeper>>* site_ = nullptr;
  Time deadline_ = Time::max();
  std::atomic<bool> active_ = false;
  bool stale_ = false;
  bool driving_ = false;
  bool in_round_ = false;
  bool failing_ = false;
  int setbacks_ = 0;
  Backoff backoff_;
  Timer retry_;
};

// One for each store that has used a lock, until the store closes. Belongs to the loop.
class Monitor : public std::enable_shared_from_this<Monitor> {
 public:
  // The store must be open.
  static std::shared_ptr<Monitor> Of(Engine& engine);
  explicit Monitor(std::shared_ptr<Engine> engine);

  // Rises when a migration's pause begins, and when it ends.
  std::uint64_t migrations() const { return migrations_; }
  // Rises whenever events may be missed: with each change of the connection, and each resync.
  std::uint64_t gaps() const { return gaps_; }
  bool connected() const { return obstacle_.empty() && engine_->tenure() != nullptr; }

  // The error for a call about `path` whose deadline has passed.
  absl::Status Overdue(std::string_view path) const;

  // Notes a grant by `keeper`. Gives the token that its lock had in an earlier tenure if `token` is
  // not above it, and otherwise 0. It remembers only so many locks.
  Token NoteGrant(const Keeper& keeper, Token token, const std::shared_ptr<const Tenure>& tenure);

  // Completes with `cleanup`, after `limit`, or as soon as the store is out of reach.
  Future<void> AwaitBriefly(Future<void> cleanup, Duration limit);

 private:
  friend class Keeper;

  // The keepers at one path.
  struct Site {
    std::vector<std::shared_ptr<Keeper>> keepers;
    std::string watch_root;
  };
  struct Watch {
    Subscription subscription;
    std::size_t sites = 0;
  };

  struct LatestGrant {
    std::size_t lock = 0;  // a hash
    Token token = 0;
    std::shared_ptr<const Tenure> tenure;
  };

  void Subscribe();
  void Attach(const std::shared_ptr<Keeper>& keeper);
  void Detach(const Keeper& keeper);
  std::string Cover(const std::string& path);
  void Uncover(const std::string& path, const std::string& root);
  std::vector<std::shared_ptr<Keeper>> Within(std::string_view root) const;
  void WakeWithin(std::string_view root);

  // Bounds the rounds in flight.
  Future<void> TakeTurn();
  void EndTurn();

  void OnEvent(const Event& event);
  void OnSessionEvent(const SessionEvent& event);
  void Patrol();
  void FollowTenure(bool was_valid);
  void OnClose();

  const std::shared_ptr<Engine> engine_;
  std::vector<Subscription> subscriptions_;
  std::map<std::string, Site, std::less<>> sites_;
  std::map<std::string, std::size_t, std::less<>> sites_per_parent_;
  std::map<std::string, Watch, std::less<>> watches_;
  std::size_t idle_watches_ = 0;
  std::array<LatestGrant, 256> latest_grants_;
  std::size_t rounds_ = 0;
  std::deque<Promise<void>> awaiting_turn_;
  std::size_t failing_ = 0;
  std::uint64_t migrations_ = 0;
  std::uint64_t gaps_ = 0;
  // Why the store is out of reach; empty while it is not known to be.
  std::string obstacle_;
  Fanout<> outages_;
  Timer patrol_;
  Timer pause_;
};

// Callers that wait for a round, each until its own deadline. Belongs to the loop.
class Waiters {
 public:
  using Mark = std::uint64_t;

  // `overdue` makes the error for one whose deadline passes.
  Waiters(EventLoop& loop, std::function<absl::Status()> overdue)
      : loop_(loop), overdue_(std::move(overdue)) {}

  Future<void> Add(Time deadline = Time::max());
  // Stands for those who wait now. A round answers only those who came before it began.
  Mark mark() const { return last_; }
  bool empty() const { return waiting_.empty(); }
  void Complete(const absl::Status& status) { Complete(status, last_); }
  void Complete(const absl::Status& status, Mark mark);

 private:
  struct Waiter {
    explicit Waiter(EventLoop& loop) : timer(loop) {}
    Promise<void> promise;
    Timer timer;
  };

  EventLoop& loop_;
  std::function<absl::Status()> overdue_;
  std::map<Mark, Waiter> waiting_;
  Mark last_ = 0;
};

// Lets a call with the same deadline fail first, as its error says more.
inline constexpr Duration kGrace = std::chrono::milliseconds(20);

// The deadline of a call that starts now. Thread-safe.
Time DeadlineFor(const Engine& engine, std::optional<Duration> timeout = std::nullopt);

absl::Status StoreClosed();

// As Engine::Run, but never refused: giving a lock up must work under overload too. Thread-safe.
template <typename Work>
auto RunAlways(Engine& engine, Work work) -> decltype(work()) {
  Promise<typename decltype(work())::value_type> promise(engine.callbacks());
  auto future = promise.future();
  engine.loop()->Post([work = std::move(work), promise = std::move(promise)]() mutable {
    Forward(work(), std::move(promise));
  });
  return future;
}

}  // namespace metastore::internal
