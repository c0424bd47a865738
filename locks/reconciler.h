// What every lock and election runs on. A reconciler brings one path to the state that its owner
// wants, in rounds: a round reads the store, compares, and writes what is missing. Events carry no
// state of their own. They only ask for another round, so one that is lost or late does no harm.
#pragma once

#include <absl/container/inlined_vector.h>

#include <atomic>
#include <memory>
#include <string>

#include "locks/lock_scheduler.h"
#include "locks/round_waiters.h"

namespace metastore::internal {

// How things stood when a round began. What the round reads counts only if they still do.
struct RoundStart {
  RoundStart() = default;

  std::shared_ptr<const Tenure> tenure;
  // As LockScheduler::pause_changes.
  std::uint64_t pause_changes = 0;
};

// Rounds never overlap, and none starts during a migration's pause. One that fails is tried again,
// at once and then with backoff. All but the accessors belongs to the loop.
class Reconciler : public std::enable_shared_from_this<Reconciler> {
 public:
  Reconciler(std::shared_ptr<StoreCore> core, std::string path)
      : core_(std::move(core)), path_(std::move(path)), retry_(loop()) {}
  virtual ~Reconciler() = default;

  StoreCore& core() const { return *core_; }
  EventLoop& loop() const { return *core_->loop(); }
  const std::string& path() const { return path_; }
  // For one that has started: whether it has nothing more to do.
  bool finished() const { return !active(); }

  // Something may have changed: runs a round, after the one in flight if there is one.
  void Wake();

 protected:
  // From Start until Finish the scheduler keeps this alive. The store must be open.
  void Start();
  void Finish();
  bool active() const { return state_ != State::kStopped; }
  bool in_round() const { return state_ == State::kRunning; }
  // Whether it has been woken since its latest round began.
  bool dirty() const { return dirty_; }
  LockScheduler& scheduler() const { return *scheduler_; }

  // The store's reconcilers of one kind at this path, this one included, oldest first.
  template <typename Kind>
  auto Peers() const {
    absl::InlinedVector<std::shared_ptr<Kind>, 2> peers;
    for (const auto& reconciler : active() ? *at_path_ : scheduler_->At(path_)) {
      if (auto peer = std::dynamic_pointer_cast<Kind>(reconciler)) peers.push_back(std::move(peer));
    }
    return peers;
  }

  // While a caller waits for a first answer, its deadline bounds the calls of each round.
  void SetDeadline(Time deadline) { deadline_ = deadline; }
  std::optional<Duration> timeout() const;
  // A list whose callers get a timeout that names this lock.
  RoundWaiters NewWaiters() {
    return {loop(), [this] { return scheduler_->Overdue(path_); }};
  }

  // Asks for a round later.
  void RetryLater();
  // The error of a round that has to start over.
  static absl::Status Overtaken();
  // kSessionLost or Overtaken, unless the store is as it was at `start` and is not paused.
  absl::Status Unchanged(const RoundStart& start) const;

  // Reacts to the state of the session at each Wake, even during a round.
  virtual void CheckSession() {}
  // Does what needs no call, between rounds, and says whether a round may run.
  virtual bool Prepare() = 0;
  virtual Future<void> Round(RoundStart start) = 0;
  // A round failed in a way that time will not mend, or the caller's deadline has passed.
  virtual void OnRefused(const absl::Status& error) = 0;
  // A change at the path, or to a child if WatchesChildren.
  virtual void OnEvent(const Event& event) = 0;
  virtual bool WatchesChildren() const { return false; }
  // Whether it may itself create a lock's record at the path.
  virtual bool MayOwnPath() const { return !WatchesChildren(); }
  // Called after Finish.
  virtual void OnStoreClosed() = 0;
  virtual void Count(StoreStats& /*stats*/) const {}

 private:
  friend class LockScheduler;
  enum class State {
    kStopped,       // before Start, or after Finish
    kIdle,          // waiting for a Wake
    kAwaitingSlot,  // between rounds, until the scheduler lets the next one run
    kRunning,       // a round is in flight
  };

  void Become(State next);
  Background RunRounds();
  Future<void> RunRound();
  Future<void> AwaitSession();
  void ScheduleRetry(const absl::Status& outcome);
  void SetFailing(const absl::Status& error);

  const std::shared_ptr<StoreCore> core_;
  const std::string path_;
  std::shared_ptr<LockScheduler> scheduler_;
  // The scheduler's list for this path, while this is active.
  const LockScheduler::Reconcilers* at_path_ = nullptr;
  Time deadline_ = Time::max();
  std::atomic<State> state_ = State::kStopped;
  bool dirty_ = false;
  // Whether it is among the scheduler's count of failing locks.
  bool failing_ = false;
  int setbacks_ = 0;
  Backoff backoff_{kRepairRetry};
  Timer retry_;
};

// Lets a call with the same deadline fail first, as its error says more.
inline constexpr Duration kGrace = milliseconds(20);

}  // namespace metastore::internal
