// The machinery that every lock runs on. A Reconciler brings one path to the state that its owner
// wants, in rounds. The store's LockScheduler tells each reconciler when to look again.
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

#include "core/fanout.h"
#include "core/store_core.h"

namespace metastore::internal {

class LockScheduler;

// Where a round began. What it read counts only if the store has not moved on since.
struct RoundStart {
  RoundStart() = default;

  std::shared_ptr<const Tenure> tenure;
  std::uint64_t migrations = 0;
};

// Rounds never overlap, and none starts during a migration's pause. One that fails is tried again,
// at once and then with backoff. All but the accessors belongs to the loop.
class Reconciler : public std::enable_shared_from_this<Reconciler> {
 public:
  Reconciler(std::shared_ptr<StoreCore> core, std::string path);
  virtual ~Reconciler() = default;

  StoreCore& core() const { return *core_; }
  const std::string& path() const { return path_; }
  // For one that has started: whether it has nothing more to do.
  bool finished() const { return !active_; }

  // Something may have changed: runs a round, after the one in flight if there is one.
  void Wake();

 protected:
  // From Start until Finish the scheduler keeps this alive. The store must be open.
  void Start();
  void Finish();
  bool active() const { return active_; }
  bool in_round() const { return in_round_; }
  // Whether it has been woken since its latest round began.
  bool due() const { return stale_; }
  LockScheduler& scheduler() const { return *scheduler_; }

  // The reconcilers of one kind at this path, this one included, oldest first.
  template <typename Kind>
  std::vector<std::shared_ptr<Kind>> Peers() const {
    std::vector<std::shared_ptr<Kind>> peers;
    for (const auto& reconciler : Neighbours()) {
      if (auto peer = std::dynamic_pointer_cast<Kind>(reconciler)) peers.push_back(std::move(peer));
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
  // kSessionLost or Overtaken, unless the store is as it was at `start` and is not paused.
  absl::Status Unchanged(const RoundStart& start) const;

  // Reacts to the state of the session, even during a round.
  virtual void CheckSession() {}
  // Does what needs no call, between rounds, and says whether a round may run.
  virtual bool Prepare() = 0;
  virtual Future<void> Round(RoundStart start) = 0;
  // A round failed in a way that time will not mend, or the caller's deadline has passed.
  virtual void OnRefused(const absl::Status& error) = 0;
  // A change at the path, or to a child if WatchesChildren.
  virtual void OnEvent(const Event& event) = 0;
  virtual bool WatchesChildren() const { return false; }
  // Called after Finish.
  virtual void OnStoreClosed() = 0;
  virtual void Count(StoreStats& /*stats*/) const {}

 private:
  friend class LockScheduler;

  const std::vector<std::shared_ptr<Reconciler>>& Neighbours() const;
  Future<void> Drive();
  Future<void> RunRound();
  void ScheduleRetry(const absl::Status& outcome);
  void SetFailing(const absl::Status& error);

  const std::shared_ptr<StoreCore> core_;
  const std::string path_;
  std::shared_ptr<LockScheduler> scheduler_;
  // The list that this is in, while it is active.
  const std::vector<std::shared_ptr<Reconciler>>* peers_ = nullptr;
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
class LockScheduler : public std::enable_shared_from_this<LockScheduler> {
 public:
  // The store must be open.
  static std::shared_ptr<LockScheduler> Of(StoreCore& core);
  explicit LockScheduler(std::shared_ptr<StoreCore> core);

  // Rises when a migration's pause begins, and when it ends.
  std::uint64_t migrations() const { return migrations_; }
  // Rises whenever events may be missed: with each change of the connection, and each resync.
  std::uint64_t gaps() const { return gaps_; }
  bool connected() const { return obstacle_.empty() && core_->tenure() != nullptr; }

  // The error for a call about `path` whose deadline has passed.
  absl::Status Overdue(std::string_view path) const;

  // Notes a grant by `reconciler`. Gives the token that its lock had in an earlier tenure if
  // `token` is not above it, and otherwise 0. It remembers only so many locks.
  Token NoteGrant(const Reconciler& reconciler, Token token,
                  const std::shared_ptr<const Tenure>& tenure);

  // Completes with `cleanup`, after `limit`, or as soon as the store is out of reach.
  Future<void> AwaitBriefly(Future<void> cleanup, Duration limit);

 private:
  friend class Reconciler;

  // The reconcilers at one path.
  struct PathEntry {
    std::vector<std::shared_ptr<Reconciler>> reconcilers;
    std::string watch_root;
  };
  struct Watch {
    Subscription subscription;
    std::size_t paths = 0;
  };

  struct LatestGrant {
    std::size_t lock = 0;  // a hash
    Token token = 0;
    std::shared_ptr<const Tenure> tenure;
  };

  void Subscribe();
  void Attach(const std::shared_ptr<Reconciler>& reconciler);
  void Detach(const Reconciler& reconciler);
  std::string Cover(const std::string& path);
  void Uncover(const std::string& path, const std::string& root);
  std::vector<std::shared_ptr<Reconciler>> Within(std::string_view root) const;
  void WakeWithin(std::string_view root);

  // Bounds the rounds in flight.
  Future<void> TakeTurn();
  void EndTurn();

  void OnEvent(const Event& event);
  void OnSessionEvent(const SessionEvent& event);
  void PeriodicRecheck();
  void FollowTenure(bool was_valid);
  void OnClose();

  const std::shared_ptr<StoreCore> core_;
  std::vector<Subscription> subscriptions_;
  std::map<std::string, PathEntry, std::less<>> paths_;
  std::map<std::string, std::size_t, std::less<>> paths_per_parent_;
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
  Timer recheck_timer_;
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
Time DeadlineFor(const StoreCore& core, std::optional<Duration> timeout = std::nullopt);

absl::Status StoreClosed();

// As StoreCore::Run, but never refused: giving a lock up must work under overload too. Thread-safe.
template <typename Work>
auto RunAlways(StoreCore& core, Work work) -> decltype(work()) {
  Promise<typename decltype(work())::value_type> promise(core.callbacks());
  auto future = promise.future();
  core.loop()->Post([work = std::move(work), promise = std::move(promise)]() mutable {
    Forward(work(), std::move(promise));
  });
  return future;
}

}  // namespace metastore::internal
