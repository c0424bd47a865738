#include "locks/lock_base.h"

#include <fmt/core.h>

#include "core/text.h"

namespace metastore::internal {
namespace {

constexpr Duration kEndOfScopeWait = std::chrono::seconds(5);
constexpr Duration kOutwaitPause = std::chrono::milliseconds(100);

LockState StateOf(LockPhase phase) {
  if (phase == LockPhase::kHeld) return LockState::kHeld;
  if (phase == LockPhase::kReleased) return LockState::kReleased;
  return phase == LockPhase::kLost ? LockState::kLost : LockState::kSuspended;
}

absl::Status NoLock() {
  return MakeError(Error::kFenced, "the write was refused: no lock is held");
}

Future<void> StatusOnly(Future<Written> write) {
  const auto written = co_await write;
  co_return written.status();
}

}  // namespace

LockBase::LockBase(std::shared_ptr<StoreCore> core, std::string path)
    : Reconciler(std::move(core), std::move(path)), patience_(loop()), releases_(NewWaiters()) {}

LockState LockBase::state() const {
  const std::lock_guard lock(mutex_);
  if (snapshot_.state != LockState::kHeld) return snapshot_.state;
  return snapshot_.tenure->ValidAt(loop().Now()) ? LockState::kHeld : LockState::kSuspended;
}

std::optional<Token> LockBase::ValidToken() const {
  const std::lock_guard lock(mutex_);
  if (snapshot_.state != LockState::kHeld) return std::nullopt;
  if (!snapshot_.tenure->ValidAt(loop().Now())) return std::nullopt;
  return snapshot_.token;
}

void LockBase::Disown() {
  const std::lock_guard lock(mutex_);
  if (snapshot_.state != LockState::kLost) snapshot_.state = LockState::kReleased;
}

void LockBase::Become(LockPhase next, std::string detail) {
  AssertOnLoop(loop());
  METASTORE_CHECK(!ended() && next != LockPhase::kAcquiring);
  METASTORE_CHECK(next != LockPhase::kInDoubt || phase_ == LockPhase::kHeld);
  const LockState before = StateOf(std::exchange(phase_, next));
  const LockState state = StateOf(next);
  if (state == LockState::kSuspended && before == state) return;
  {
    const std::lock_guard lock(mutex_);
    // Once disowned, it has nothing to report but its release.
    if (snapshot_.state == LockState::kReleased && state != LockState::kReleased) return;
    snapshot_ = {state, token_, tenure_};
  }
  publisher_->Publish(core(), {state, state == LockState::kHeld ? token_ : 0, std::move(detail)});
}

Future<void> LockBase::AwaitGrant(Time deadline) {
  Future<void> grant = acquisition_.emplace().future();
  if (core().closed()) {
    Abandon(StoreClosed());
  } else {
    ExpectAnswerBy(deadline);
    Start();
  }
  return grant;
}

void LockBase::GiveUpAt(Time when, std::function<absl::Status()> why) {
  SetDeadline(Time::max());
  if (when == Time::max()) return patience_.Cancel();
  patience_.At(when, [this, why = std::move(why)] { Abandon(why()); });
}

void LockBase::ExpectAnswerBy(Time deadline) {
  GiveUpAt(deadline + kGrace, [this] { return scheduler().Overdue(path()); });
  SetDeadline(deadline);
}

void LockBase::Grant(Token granted, std::shared_ptr<const Tenure> tenure) {
  LoseIfStoreChanged();
  if (ended() || granted == token()) return;
  METASTORE_CHECK(granted != 0 && IsCurrent(granted) && !tenure->ended());
  const Token earlier = granted < token_ ? token_ : scheduler().NoteGrant(*this, granted, tenure);
  if (earlier != 0) {
    return core().ReportRewind(fmt::format("the lock {} had the token {}, and then got {}",
                                           Quote(path()), earlier, granted));
  }
  token_ = granted;
  tenure_ = std::move(tenure);
  breaks_ = core().continuity().breaks();
  const bool first = acquiring();
  Become(LockPhase::kHeld, "");
  if (!first) return;
  GiveUpAt(Time::max(), nullptr);
  acquisition_->Set(absl::OkStatus());
}

void LockBase::Suspend(std::string detail) {
  if (token() != 0) Become(LockPhase::kSuspended, std::move(detail));
}

void LockBase::Lose(std::string detail) {
  if (ended()) return;
  if (state() == LockState::kReleased) return End(LockPhase::kReleased, absl::OkStatus());
  loss_ = MakeError(Error::kLockLost, fmt::format("lost the lock {}: {}", Quote(path()), detail));
  core().log().Warn(MessageOf(loss_));
  End(LockPhase::kLost, MakeError(Error::kLockLost, detail));
}

void LockBase::Abandon(const absl::Status& error) {
  if (!ended()) End(LockPhase::kReleased, error);
}

void LockBase::End(LockPhase last, const absl::Status& error) {
  const auto self = shared_from_this();
  GiveUpAt(Time::max(), nullptr);
  Become(last, MessageOf(error));
  if (acquisition_) acquisition_->Set(error);
  awaiting_end_.Complete(loss_);
  OnEnded();
  Wake();
}

Future<void> LockBase::Release() {
  if (acquiring()) {
    Abandon(MakeError(
        Error::kClosed,
        fmt::format("gave up acquiring the lock {}, as its owner has closed", Quote(path()))));
  }
  Abandon(absl::OkStatus());
  if (!active() || phase_ == LockPhase::kLost) return Succeeded();
  Future<void> gone = releases_.Add(core().DeadlineFor());
  // A round in flight is followed by Prepare, which answers, unless it fails.
  if (!in_round()) Wake();
  return gone;
}

Future<void> LockBase::Ended() {
  return ended() ? Future<void>::Ready(loss_) : awaiting_end_.Add();
}

// After a restore, others may have held the lock in the history that is gone. This holder cannot
// know what they did, so the lock does not heal.
void LockBase::LoseIfStoreChanged() {
  if (!acquiring() && breaks_ != core().continuity().breaks()) Lose(core().continuity().Explain());
}

void LockBase::CheckSession() {
  LoseIfStoreChanged();
  if (token() == 0) return;
  if (tenure_->ended()) return OnTenureEnded();
  // In a pause the tenure also depends on the target's session, so it can lapse and come back.
  const bool valid = tenure_->ValidAt(loop().Now());
  if (phase_ == LockPhase::kInDoubt && valid) Become(LockPhase::kHeld, "");
  if (phase_ == LockPhase::kHeld && !valid && core().paused()) {
    Become(LockPhase::kInDoubt, "the outcome of a migration is in doubt");
  }
}

void LockBase::OnRefused(const absl::Status& error) {
  if (ended()) {
    releases_.Complete(error);
  } else if (acquiring()) {
    Abandon(error);
  }
}

void LockBase::OnStoreClosed() {
  Abandon(StoreClosed());
  // The end of the session removes the record.
  releases_.Complete(absl::OkStatus());
}

void LockBase::Count(StoreStats& stats) const {
  if (ended()) return;
  ++(acquiring() ? stats.locks_waiting : ValidToken() ? stats.locks_held : stats.locks_suspended);
}

absl::Status LockBase::CheckStillHeld(std::optional<Token> token) const {
  if (token && ValidToken() == token) return absl::OkStatus();
  return MakeError(Error::kFenced,
                   fmt::format("the write was refused: the lock {} is not held", Quote(path())));
}

Future<Written> LockBase::Write(WriteCall call, std::optional<Token> token) {
  const auto self = shared_from_this();
  if (!core().traits().guarded_writes) {
    co_return MakeError(Error::kUnsupported,
                        "this store cannot check a lock and write in one step; have the protected "
                        "resource compare fencing tokens instead");
  }
  absl::Status held = CheckStillHeld(token);
  METASTORE_CO_CHECK(held);
  const Time deadline = core().DeadlineFor(call.timeout);
  auto guard = co_await GuardForWrite(deadline);
  held = CheckStillHeld(token);
  METASTORE_CO_CHECK(held);
  METASTORE_CO_CHECK(guard);

  call.write.guard = *std::move(guard);
  call.timeout = deadline - loop().Now();
  call.tenure = tenure_;
  call.precondition = [this, self, token] { return CheckStillHeld(token); };
  // A sequential put has no path yet, so a round trip is all that can be waited for.
  const std::string target = call.write.sequential ? path() : call.write.path;
  const std::shared_ptr<const Tenure> tenure = tenure_;
  ++writes_;
  auto written = co_await core().Submit(std::move(call));
  if (ErrorOf(written) == Error::kOutcomeUnknown) {
    OutwaitWrite(target, tenure);
  } else {
    CountLanded();
  }
  if (ErrorOf(written) == Error::kSessionLost) co_return CheckStillHeld(std::nullopt);
  co_return written;
}

// The backend may still hold a write whose caller has timed out. A fresh read queues behind it.
Background LockBase::OutwaitWrite(std::string path, std::shared_ptr<const Tenure> tenure) {
  const auto self = shared_from_this();
  while (!tenure->ended()) {
    const auto read = co_await core().Get(path, {.fresh = true});
    if (ErrorOf(read) != Error::kTimeout && ErrorOf(read) != Error::kUnavailable) break;
    const absl::Status slept = co_await core().Sleep(kOutwaitPause);
    if (!slept.ok()) break;
  }
  CountLanded();
}

void LockBase::CountLanded() {
  METASTORE_CHECK(writes_ > 0);
  if (--writes_ == 0) awaiting_writes_.Complete();
}

Future<void> LockBase::WritesLanded() {
  if (writes_ == 0) return Succeeded();
  return awaiting_writes_.Add();
}

Future<Written> GuardedPut(const std::shared_ptr<LockBase>& impl, std::string_view path,
                           std::string value, const PutOptions& options) {
  if (!impl) return Future<Written>::Ready(NoLock());
  auto call = MakePut(path, std::move(value), options);
  if (!call.ok()) return impl->core().Refuse<Written>(call.status());
  const std::size_t bytes = path.size() + call->write.value.size();
  auto write = [impl, call = *std::move(call), token = impl->ValidToken()]() mutable {
    return impl->Write(std::move(call), token);
  };
  return impl->core().Run(std::move(write), bytes);
}

Future<void> GuardedDelete(const std::shared_ptr<LockBase>& impl, std::string_view path,
                           const DeleteOptions& options) {
  if (!impl) return Future<void>::Ready(NoLock());
  auto call = MakeDelete(path, options);
  if (!call.ok()) return impl->core().Refuse<void>(call.status());
  auto write = [impl, call = *std::move(call), token = impl->ValidToken()]() mutable {
    return StatusOnly(impl->Write(std::move(call), token));
  };
  return impl->core().Run(std::move(write), path.size());
}

void ReleaseAtEndOfScope(StoreCore& core, absl::AnyInvocable<Future<void>()> release) {
  Future<void> over = core.RunAlways([&core, release = std::move(release)]() mutable {
    Future<void> gone = release();
    if (gone.ready() || core.closed()) return Succeeded();
    return LockScheduler::Of(core)->AwaitBriefly(std::move(gone), kEndOfScopeWait);
  });
  if (MayBlock()) over.Get().IgnoreError();
}

absl::Status CheckLockRecord(const StoreCore& core, std::string_view path,
                             const std::string& value) {
  if (auto put = MakePut(path, value, {.ephemeral = true}); !put.ok()) return put.status();
  if (!core.options().read_only) return absl::OkStatus();
  return MakeError(Error::kReadOnly,
                   fmt::format("cannot lock {}: the store was opened read-only", Quote(path)));
}

}  // namespace metastore::internal
