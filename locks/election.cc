// An election is a ResourceLock that each candidate tries for whenever it sees the path empty.
#include <fmt/core.h>
#include <metastore/election.h>

#include <mutex>

#include "core/fork.h"
#include "core/text.h"
#include "locks/resource_lock_impl.h"

namespace metastore {
namespace internal {

// One candidate or observer. Methods belong to the loop unless they say otherwise.
class Campaign final : public Reconciler {
 public:
  // Without a value it only observes.
  Campaign(std::shared_ptr<StoreCore> core, std::string path, std::optional<std::string> value)
      : Reconciler(std::move(core), std::move(path)),
        value_(std::move(value)),
        vacant_(value_.has_value()),
        first_view_(NewWaiters()) {}

  // Completes with the first view.
  Future<void> Begin();
  Future<Token> Elected();
  Future<void> Resign();
  StatePublisher<Leadership>& publisher() const { return *publisher_; }

  // Any thread.
  Leadership leadership() const;
  // Any thread. The latest lock, which may have ended.
  std::shared_ptr<ResourceLockImpl> lock() const;
  // Any thread. Stops leading at once. Resign must follow.
  void Disown();

 private:
  bool Prepare() override;
  Future<void> Round(RoundStart start) override;
  void CheckSession() override;
  void OnRefused(const absl::Status& error) override { first_view_.Complete(error); }
  void OnEvent(const Event& /*event*/) override { Wake(); }
  void OnStoreClosed() override { End(); }
  // A candidate's record is made by its lock.
  bool MayOwnPath() const override { return false; }

  Background Contend();
  Background Abstain();
  void OnLockEvent(const LockEvent& event);
  void Show(Leadership view);
  void End();

  const std::optional<std::string> value_;
  bool vacant_;
  bool contending_ = false;
  // After an eviction it only observes for a while.
  bool abstaining_ = false;
  RoundWaiters first_view_;
  WaitList<Token> awaiting_election_;
  const std::shared_ptr<StatePublisher<Leadership>> publisher_ =
      std::make_shared<StatePublisher<Leadership>>();

  // Written under the mutex, and but for `resigned_` only on the loop.
  mutable ForkSafeMutex mutex_;
  Leadership view_;
  std::shared_ptr<ResourceLockImpl> lock_;
  bool resigned_ = false;
};

namespace {

absl::Status NotStanding() { return MakeError(Error::kClosed, "the candidate no longer stands"); }

Future<Subscription> Follow(std::shared_ptr<Campaign> campaign,
                            std::function<void(const Leadership&)> listener) {
  Subscription stop(
      [campaign] { campaign->loop().Post([campaign] { campaign->Resign().Detach(); }); });
  const absl::Status begun = co_await campaign->Begin();
  METASTORE_CO_CHECK(begun);
  Subscription relay = campaign->publisher().Subscribe(campaign->core(), std::move(listener));
  co_return Subscription([relay = std::move(relay), stop = std::move(stop)]() mutable {
    relay.Cancel();
    stop.Cancel();
  });
}

}  // namespace

Future<void> Campaign::Begin() {
  const auto self = shared_from_this();
  if (core().closed()) co_return StoreClosed();
  const Time deadline = core().DeadlineFor();
  SetDeadline(deadline);
  Future<void> first_view = first_view_.Add(deadline + kGrace);
  Start();
  const absl::Status status = co_await first_view;
  SetDeadline(Time::max());
  co_return status;
}

bool Campaign::Prepare() {
  if (dirty() && !contending_ && std::exchange(vacant_, false)) Contend();
  return !contending_;
}

// Lasts from the attempt to the end of the term. Meanwhile the lock does all the healing.
Background Campaign::Contend() {
  const auto self = shared_from_this();
  const auto lock = std::make_shared<ResourceLockImpl>(core().shared_from_this(), path(), *value_);
  {
    const std::lock_guard guard(mutex_);
    lock_ = lock;
    if (resigned_) lock->Disown();
  }
  contending_ = true;
  const Subscription events =
      lock->publisher().Observe([this](const LockEvent& event) { OnLockEvent(event); });
  const absl::Status won = co_await lock->Acquire({.timeout = timeout()}, nullptr);
  if (won.ok()) {
    const absl::Status term = co_await lock->Ended();
    if (!term.ok()) Show(Leadership());
    if (lock->evicted()) Abstain();
  }
  contending_ = false;
  if (won.ok() || ErrorOf(won) == Error::kLockBusy) {
    Wake();
  } else if (active()) {
    // Only a new lock can tell a record that this one may have left from a leader's.
    first_view_.Complete(won);
    vacant_ = true;
    RetryLater();
  }
}

// An evicted leader lets the others try first, or it would often win its own place back.
Background Campaign::Abstain() {
  const auto self = shared_from_this();
  abstaining_ = true;
  (void)co_await core().Sleep(2 * kEvictionGrace);
  abstaining_ = false;
  Wake();
}

void Campaign::OnLockEvent(const LockEvent& event) {
  if (event.state == LockState::kHeld) {
    Show({Role::kLeading, *value_, event.token});
    first_view_.Complete(absl::OkStatus());
  } else if (view_.role == Role::kLeading) {
    Show({});
  }
}

Future<void> Campaign::Round(RoundStart start) {
  const auto read = co_await core().Get(path(), {.fresh = true, .timeout = timeout()});
  METASTORE_CO_CHECK(read);
  const absl::Status current = Unchanged(start);
  METASTORE_CO_CHECK(current);

  const std::optional<Record>& found = *read;
  const bool led = found && found->stat.ephemeral;
  // An evicted lock's record stays for the grace period, but no longer stands for a leader.
  const bool own = led && abstaining_ && found->stat.created_by_self && !lock_->finished();
  Show(led && !own ? Leadership{Role::kFollowing, found->value, 0} : Leadership());
  if (value_ && !found && !abstaining_) {
    // As a setback, so that locks which are refused with no record in sight back off.
    vacant_ = true;
    co_return Overtaken();
  }
  if (value_ && found && !led) {
    first_view_.Complete(MakeError(
        Error::kLockBusy,
        fmt::format("no one can be elected at {}: it is a persistent record", Quote(path()))));
  }
  first_view_.Complete(absl::OkStatus());
  co_return absl::OkStatus();
}

void Campaign::CheckSession() {
  if (view_.role == Role::kFollowing && !core().tenure()) Show({});
}

void Campaign::Show(Leadership view) {
  if (view == view_ || (!active() && view.role != Role::kNoLeader)) return;
  {
    const std::lock_guard guard(mutex_);
    view_ = view;
  }
  if (view.role == Role::kLeading) {
    awaiting_election_.Complete(view.token);
  }
  publisher_->Publish(core(), std::move(view));
}

Future<Token> Campaign::Elected() {
  if (!active()) return Future<Token>::Ready(NotStanding());
  if (const Leadership now = leadership(); now.role == Role::kLeading) {
    return Future<Token>::Ready(now.token);
  }
  return awaiting_election_.Add();
}

Future<void> Campaign::Resign() {
  Finish();
  End();
  return lock_ ? lock_->Release() : Future<void>::Ready(absl::OkStatus());
}

void Campaign::End() {
  Show({});
  first_view_.Complete(StoreClosed());
  awaiting_election_.Complete(NotStanding());
}

Leadership Campaign::leadership() const {
  const std::lock_guard guard(mutex_);
  if (const auto token = lock_ ? lock_->ValidToken() : std::nullopt) {
    return {Role::kLeading, *value_, *token};
  }
  return view_.role == Role::kFollowing && !resigned_ ? view_ : Leadership();
}

std::shared_ptr<ResourceLockImpl> Campaign::lock() const {
  const std::lock_guard guard(mutex_);
  return lock_;
}

void Campaign::Disown() {
  const std::lock_guard guard(mutex_);
  resigned_ = true;
  if (lock_) lock_->Disown();
}

}  // namespace internal

using internal::Campaign;
using internal::StoreAccess;

std::string_view Name(Role role) {
  switch (role) {
    case Role::kNoLeader:
      return "no_leader";
    case Role::kLeading:
      return "leading";
    case Role::kFollowing:
      return "following";
  }
  return "unknown";
}

std::shared_ptr<internal::LockBase> internal::LockAccess::ImplOf(const Candidate& candidate) {
  return candidate.campaign_ ? candidate.campaign_->lock() : nullptr;
}

Candidate& Candidate::operator=(Candidate&& other) noexcept {
  Candidate replaced(std::move(other));
  campaign_.swap(replaced.campaign_);
  return *this;
}

Candidate::~Candidate() {
  if (!campaign_) return;
  campaign_->Disown();
  internal::ReleaseAtEndOfScope(campaign_->core(),
                                [campaign = campaign_] { return campaign->Resign(); });
}

Leadership Candidate::leadership() const {
  return campaign_ ? campaign_->leadership() : Leadership();
}

std::optional<Token> Candidate::ValidToken() const {
  const auto lock = campaign_ ? campaign_->lock() : nullptr;
  return lock ? lock->ValidToken() : std::nullopt;
}

Subscription Candidate::OnChange(std::function<void(const Leadership&)> listener) const {
  if (campaign_) return campaign_->publisher().Subscribe(campaign_->core(), std::move(listener));
  listener({});
  return {};
}

Future<Token> Candidate::Elected() const {
  if (!campaign_) return Future<Token>::Ready(internal::NotStanding());
  return campaign_->core().Run([campaign = campaign_] { return campaign->Elected(); });
}

Future<Written> Candidate::Put(std::string_view path, std::string value, PutOptions options) const {
  return internal::GuardedPut(campaign_ ? campaign_->lock() : nullptr, path, std::move(value),
                              options);
}

Future<void> Candidate::Delete(std::string_view path, DeleteOptions options) const {
  return internal::GuardedDelete(campaign_ ? campaign_->lock() : nullptr, path, options);
}

Future<std::vector<Written>> Candidate::Commit(const Transaction& transaction,
                                               CommitOptions options) const {
  return internal::GuardedCommit(campaign_ ? campaign_->lock() : nullptr, transaction, options);
}

Future<void> Candidate::DeleteTree(std::string_view path) const {
  return internal::GuardedDeleteTree(campaign_ ? campaign_->lock() : nullptr, path);
}

Future<void> Candidate::Resign() const {
  if (!campaign_) return Future<void>::Ready(absl::OkStatus());
  campaign_->Disown();
  return campaign_->core().RunAlways([campaign = campaign_] { return campaign->Resign(); });
}

Future<Candidate> Election::Stand(std::string value) const {
  const auto& core = StoreAccess::CoreOf(store_);
  if (absl::Status valid = internal::CheckLockRecord(*core, path_, value); !valid.ok()) {
    return core->Refuse<Candidate>(std::move(valid));
  }
  const std::size_t bytes = path_.size() + value.size();
  auto stand = [campaign = std::make_shared<Campaign>(core, path_, std::move(value))] {
    return internal::After(campaign->Begin(), Candidate(campaign));
  };
  return core->Run(std::move(stand), bytes);
}

Future<std::optional<std::string>> Election::Leader(ReadOptions options) const {
  return LockManager(store_).Read(path_, options);
}

Future<Subscription> Election::Observe(std::function<void(const Leadership&)> listener) const {
  const auto& core = StoreAccess::CoreOf(store_);
  if (absl::Status valid = ValidatePath(path_); !valid.ok()) {
    return core->Refuse<Subscription>(std::move(valid));
  }
  return core->Run([campaign = std::make_shared<Campaign>(core, path_, std::nullopt),
                    listener = std::move(listener)]() mutable {
    return internal::Follow(campaign, std::move(listener));
  });
}

}  // namespace metastore
