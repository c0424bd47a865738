#include "locks/lock_base.h"

#include <fmt/core.h>

#include "core/text.h"

namespace metastore {
namespace internal {
namespace {

constexpr Duration kEndOfScopeWait = std::chrono::seconds(5);
constexpr Duration kOutwaitPause = std::chrono::milliseconds(100);

absl::Status NoLock() {
  return MakeError(Error::kFenced, "the write was refused: no lock is held");
}

Future<void> StatusOnly(Future<Written> write) {
  const auto written = co_await write;
  co_return written.status();
}

}  // namespace

LockBase::LockBase(std::shared_ptr<StoreCore> core, std::string path)
    : Reconciler(std::move(core), std::move(path)),
      patience_(*this->core().loop()),
      releases_(*this->core().loop(), [this] { return scheduler().Overdue(this->path()); }) {}

LockState LockBase::state() const {
  const std::lock_guard lock(mutex_);
  if (snapshot_.state != LockState::kHeld) return snapshot_.state;
  return snapshot_.tenure->ValidAt(core().loop()->Now()) ? LockState::kHeld : LockState::kSuspended;
}

std::optional<Token> LockBase::ValidToken() const {
  const std::lock_guard lock(mutex_);
  if (snapshot_.state != LockState::kHeld) return std::nullopt;
  if (!snapshot_.tenure->ValidAt(core().loop()->Now())) return std::nullopt;
  return snapshot_.token;
}

void LockBase::Disown() {
  const std::lock_guard lock(mutex_);
  if (snapshot_.state != LockState::kLost) snapshot_.state = LockState::kReleased;
}

void LockBase::Publish(LockState state, std::string detail) {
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

void LockBase::Grant(Token token, std::shared_ptr<const Tenure> tenure) {
  LoseIfStoreChanged();
  if (ended_ || token == token_) return;
  const Token earlier =
      token < last_token_ ? last_token_ : scheduler().NoteGrant(*this, token, tenure);
  if (earlier != 0) {
    return core().ReportRewind(fmt::format("the lock {} had the token {}, and then got {}",
                                           Quote(path()), earlier, token));
  }
  token_ = last_token_ = token;
  breaks_ = core().continuity().breaks;
  tenure_ = std::move(tenure);
  lapsed_ = false;
  Publish(LockState::kHeld, "");
  if (std::exchange(granted_, true)) return;
  GiveUpAt(Time::max(), nullptr);
  acquisition_->Set(absl::OkStatus());
}

void LockBase::Suspend(std::string detail) {
  if (std::exchange(token_, 0) == 0 || lapsed_) return;
  Publish(LockState::kSuspended, std::move(detail));
}

void LockBase::Lose(std::string detail) {
  if (ended_) return;
  if (state() == LockState::kReleased) return End(LockState::kReleased, absl::OkStatus());
  ending_ = MakeError(Error::kLockLost, fmt::format("lost the lock {}: {}", Quote(path()), detail));
  core().log().Warn(MessageOf(ending_));
  End(LockState::kLost, MakeError(Error::kLockLost, detail));
}

void LockBase::Abandon(const absl::Status& error) {
  if (!ended_) End(LockState::kReleased, error);
}

void LockBase::End(LockState state, const absl::Status& error) {
  const auto self = shared_from_this();
  ended_ = true;
  token_ = 0;
  GiveUpAt(Time::max(), nullptr);
  Publish(state, MessageOf(error));
  if (acquisition_) acquisition_->Set(error);
  for (Promise<void>& promise : std::exchange(awaiting_end_, {})) promise.Set(ending_);
  OnEnded();
  Wake();
}

Future<void> LockBase::Release() {
  Abandon(granted_ ? absl::OkStatus()
                   : MakeError(Error::kClosed, fmt::format("gave up acquiring the lock {}, as its "
                                                           "owner has closed",
                                                           Quote(path()))));
  if (!active() || !ending_.ok()) return Future<void>::Ready(absl::OkStatus());
  Future<void> gone = releases_.Add(DeadlineFor(core()));
  // A round in flight is followed by Prepare, which answers, unless it fails.
  if (!in_round()) Wake();
  return gone;
}

Future<void> LockBase::Ended() {
  return ended_ ? Future<void>::Ready(ending_) : awaiting_end_.emplace_back().future();
}

// Others may have held the lock in a history that is gone, so it does not heal.
void LockBase::LoseIfStoreChanged() {
  if (!granted_ || breaks_ == core().continuity().breaks) return;
  const absl::Status tokens = core().CheckTokensRise();
  Lose(tokens.ok() ? core().continuity().cause : MessageOf(tokens));
}

void LockBase::CheckSession() {
  LoseIfStoreChanged();
  if (token_ == 0) return;
  if (tenure_->ended()) return OnTenureEnded();
  const bool lapsed = !tenure_->ValidAt(core().loop()->Now());
  if (lapsed == lapsed_ || (lapsed && !core().paused())) return;
  lapsed_ = lapsed;
  Publish(lapsed ? LockState::kSuspended : LockState::kHeld,
          lapsed ? "the outcome of a migration is in doubt" : "");
}

void LockBase::OnRefused(const absl::Status& error) {
  if (ended_) {
    releases_.Complete(error);
  } else if (!granted_) {
    Abandon(error);
  }
}

void LockBase::OnStoreClosed() {
  Abandon(StoreClosed());
  // The end of the session removes the record.
  releases_.Complete(absl::OkStatus());
}

void LockBase::Count(StoreStats& stats) const {
  if (ended_) return;
  ++(!granted_ ? stats.locks_waiting : ValidToken() ? stats.locks_held : stats.locks_suspended);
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
  const Time deadline = DeadlineFor(core(), call.timeout);
  auto guard = co_await Fence(deadline);
  held = CheckStillHeld(token);
  METASTORE_CO_CHECK(held);
  METASTORE_CO_CHECK(guard);

  call.write.guard = *std::move(guard);
  call.timeout = deadline - core().loop()->Now();
  call.tenure = tenure_;
  call.precondition = [this, self, token] { return CheckStillHeld(token); };
  // A sequential put has no path yet, so a round trip is all that can be waited for.
  const std::string target = call.write.sequential ? path() : call.write.path;
  const std::shared_ptr<const Tenure> tenure = tenure_;
  ++writes_;
  auto written = co_await core().Submit(std::move(call));
  if (ErrorOf(written) == Error::kOutcomeUnknown) {
    OutwaitWrite(target, tenure).Detach();
  } else {
    CountLanded();
  }
  if (ErrorOf(written) == Error::kSessionLost) co_return CheckStillHeld(std::nullopt);
  co_return written;
}

// The backend may still hold a write whose caller has timed out. A fresh read queues behind it.
Future<void> LockBase::OutwaitWrite(std::string path, std::shared_ptr<const Tenure> tenure) {
  const auto self = shared_from_this();
  while (!tenure->ended()) {
    const auto read = co_await core().Get(path, {.fresh = true});
    if (ErrorOf(read) != Error::kTimeout && ErrorOf(read) != Error::kUnavailable) break;
    const absl::Status slept = co_await core().Sleep(kOutwaitPause);
    if (!slept.ok()) break;
  }
  CountLanded();
  co_return absl::OkStatus();
}

void LockBase::CountLanded() {
  if (--writes_ > 0) return;
  for (Promise<void>& promise : std::exchange(awaiting_writes_, {})) promise.Set(absl::OkStatus());
}

Future<void> LockBase::WritesLanded() {
  if (writes_ == 0) return Future<void>::Ready(absl::OkStatus());
  return awaiting_writes_.emplace_back().future();
}

Future<Written> GuardedPut(const std::shared_ptr<LockBase>& hold, std::string_view path,
                           std::string value, const PutOptions& options) {
  if (!hold) return Future<Written>::Ready(NoLock());
  auto call = MakePut(path, std::move(value), options);
  if (!call.ok()) return hold->core().Refuse<Written>(call.status());
  const std::size_t bytes = path.size() + call->write.value.size();
  auto write = [hold, call = *std::move(call), token = hold->ValidToken()]() mutable {
    return hold->Write(std::move(call), token);
  };
  return hold->core().Run(std::move(write), bytes);
}

Future<void> GuardedDelete(const std::shared_ptr<LockBase>& hold, std::string_view path,
                           const DeleteOptions& options) {
  if (!hold) return Future<void>::Ready(NoLock());
  auto call = MakeDelete(path, options);
  if (!call.ok()) return hold->core().Refuse<void>(call.status());
  auto write = [hold, call = *std::move(call), token = hold->ValidToken()]() mutable {
    return StatusOnly(hold->Write(std::move(call), token));
  };
  return hold->core().Run(std::move(write), path.size());
}

void ReleaseAtEndOfScope(StoreCore& core, absl::AnyInvocable<Future<void>()> release) {
  Future<void> over = RunAlways(core, [&core, release = std::move(release)]() mutable {
    Future<void> gone = release();
    if (gone.ready() || core.closed()) return Future<void>::Ready(absl::OkStatus());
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

}  // namespace internal

std::string_view Name(LockState state) {
  switch (state) {
    case LockState::kHeld:
      return "held";
    case LockState::kSuspended:
      return "suspended";
    case LockState::kLost:
      return "lost";
    case LockState::kReleased:
      return "released";
  }
  return "unknown";
}

LockHandle& LockHandle::operator=(LockHandle&& other) noexcept {
  LockHandle replaced(std::move(other));
  hold_.swap(replaced.hold_);
  return *this;
}

LockHandle::~LockHandle() {
  if (!hold_) return;
  hold_->Disown();
  if (hold_->finished()) return;
  internal::ReleaseAtEndOfScope(hold_->core(), [hold = hold_] { return hold->Release(); });
}

std::string_view LockHandle::path() const { return hold_ ? hold_->path() : std::string_view(); }

LockState LockHandle::state() const { return hold_ ? hold_->state() : LockState::kReleased; }

std::optional<Token> LockHandle::ValidToken() const {
  return hold_ ? hold_->ValidToken() : std::nullopt;
}

Subscription LockHandle::OnChange(std::function<void(const LockEvent&)> listener) const {
  if (hold_) return hold_->publisher().Relay(hold_->core(), std::move(listener));
  listener({LockState::kReleased, 0, ""});
  return {};
}

Future<void> LockHandle::Ended() const {
  if (!hold_) return Future<void>::Ready(absl::OkStatus());
  return internal::RunAlways(hold_->core(), [hold = hold_] { return hold->Ended(); });
}

Future<Written> LockHandle::Put(std::string_view path, std::string value,
                                PutOptions options) const {
  return internal::GuardedPut(hold_, path, std::move(value), options);
}

Future<void> LockHandle::Delete(std::string_view path, DeleteOptions options) const {
  return internal::GuardedDelete(hold_, path, options);
}

Future<void> LockHandle::Release() const {
  if (!hold_) return Future<void>::Ready(absl::OkStatus());
  hold_->Disown();
  return internal::RunAlways(hold_->core(), [hold = hold_] { return hold->Release(); });
}

}  // namespace metastore
