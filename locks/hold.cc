#include "locks/hold.h"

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

Hold::Hold(std::shared_ptr<Engine> engine, std::string path)
    : Keeper(std::move(engine), std::move(path)),
      patience_(*this->engine().loop()),
      releases_(*this->engine().loop(), [this] { return monitor().Overdue(this->path()); }) {}

LockState Hold::state() const {
  const std::lock_guard lock(mutex_);
  if (snapshot_.state != LockState::kHeld) return snapshot_.state;
  return snapshot_.tenure->ValidAt(engine().loop()->Now()) ? LockState::kHeld
                                                           : LockState::kSuspended;
}

std::optional<Token> Hold::ValidToken() const {
  const std::lock_guard lock(mutex_);
  if (snapshot_.state != LockState::kHeld) return std::nullopt;
  if (!snapshot_.tenure->ValidAt(engine().loop()->Now())) return std::nullopt;
  return snapshot_.token;
}

void Hold::Disown() {
  const std::lock_guard lock(mutex_);
  if (snapshot_.state != LockState::kLost) snapshot_.state = LockState::kReleased;
}

void Hold::Publish(LockState state, std::string detail) {
  {
    const std::lock_guard lock(mutex_);
    // Once disowned, it has nothing to report but its release.
    if (snapshot_.state == LockState::kReleased && state != LockState::kReleased) return;
    snapshot_ = {state, token_, tenure_};
  }
  feed_->Publish(engine(), {state, state == LockState::kHeld ? token_ : 0, std::move(detail)});
}

Future<void> Hold::AwaitGrant(Time deadline) {
  Future<void> grant = acquisition_.emplace().future();
  if (engine().closed()) {
    Abandon(StoreClosed());
  } else {
    ExpectAnswerBy(deadline);
    Start();
  }
  return grant;
}

void Hold::GiveUpAt(Time when, std::function<absl::Status()> why) {
  SetDeadline(Time::max());
  if (when == Time::max()) return patience_.Cancel();
  patience_.At(when, [this, why = std::move(why)] { Abandon(why()); });
}

void Hold::ExpectAnswerBy(Time deadline) {
  GiveUpAt(deadline + kGrace, [this] { return monitor().Overdue(path()); });
  SetDeadline(deadline);
}

void Hold::Grant(Token token, std::shared_ptr<const Tenure> tenure) {
  LoseIfStoreChanged();
  if (ended_ || token == token_) return;
  const Token earlier =
      token < last_token_ ? last_token_ : monitor().NoteGrant(*this, token, tenure);
  if (earlier != 0) {
    return engine().ReportRewind(fmt::format("the lock {} had the token {}, and then got {}",
                                             Quote(path()), earlier, token));
  }
  token_ = last_token_ = token;
  breaks_ = engine().continuity().breaks;
  tenure_ = std::move(tenure);
  lapsed_ = false;
  Publish(LockState::kHeld, "");
  if (std::exchange(granted_, true)) return;
  GiveUpAt(Time::max(), nullptr);
  acquisition_->Set(absl::OkStatus());
}

void Hold::Suspend(std::string detail) {
  if (std::exchange(token_, 0) == 0 || lapsed_) return;
  Publish(LockState::kSuspended, std::move(detail));
}

void Hold::Lose(std::string detail) {
  if (ended_) return;
  if (state() == LockState::kReleased) return End(LockState::kReleased, absl::OkStatus());
  ending_ = MakeError(Error::kLockLost, fmt::format("lost the lock {}: {}", Quote(path()), detail));
  engine().log().Warn(MessageOf(ending_));
  End(LockState::kLost, MakeError(Error::kLockLost, detail));
}

void Hold::Abandon(const absl::Status& error) {
  if (!ended_) End(LockState::kReleased, error);
}

void Hold::End(LockState state, const absl::Status& error) {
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

Future<void> Hold::Release() {
  Abandon(granted_ ? absl::OkStatus()
                   : MakeError(Error::kClosed, fmt::format("gave up acquiring the lock {}, as its "
                                                           "owner has closed",
                                                           Quote(path()))));
  if (!active() || !ending_.ok()) return Future<void>::Ready(absl::OkStatus());
  Future<void> gone = releases_.Add(DeadlineFor(engine()));
  // A round in flight is followed by Prepare, which answers, unless it fails.
  if (!in_round()) Wake();
  return gone;
}

Future<void> Hold::Ended() {
  return ended_ ? Future<void>::Ready(ending_) : awaiting_end_.emplace_back().future();
}

// Others may have held the lock in a history that is gone, so it does not heal.
void Hold::LoseIfStoreChanged() {
  if (!granted_ || breaks_ == engine().continuity().breaks) return;
  const absl::Status tokens = engine().CheckTokensRise();
  Lose(tokens.ok() ? engine().continuity().cause : MessageOf(tokens));
}

void Hold::Notice() {
  LoseIfStoreChanged();
  if (token_ == 0) return;
  if (tenure_->ended()) return OnTenureEnded();
  const bool lapsed = !tenure_->ValidAt(engine().loop()->Now());
  if (lapsed == lapsed_ || (lapsed && !engine().paused())) return;
  lapsed_ = lapsed;
  Publish(lapsed ? LockState::kSuspended : LockState::kHeld,
          lapsed ? "the outcome of a migration is in doubt" : "");
}

void Hold::OnRefused(const absl::Status& error) {
  if (ended_) {
    releases_.Complete(error);
  } else if (!granted_) {
    Abandon(error);
  }
}

void Hold::OnStoreClosed() {
  Abandon(StoreClosed());
  // The end of the session removes the record.
  releases_.Complete(absl::OkStatus());
}

void Hold::Count(StoreStats& stats) const {
  if (ended_) return;
  ++(!granted_ ? stats.locks_waiting : ValidToken() ? stats.locks_held : stats.locks_suspended);
}

absl::Status Hold::CheckStillHeld(std::optional<Token> token) const {
  if (token && ValidToken() == token) return absl::OkStatus();
  return MakeError(Error::kFenced,
                   fmt::format("the write was refused: the lock {} is not held", Quote(path())));
}

Future<Written> Hold::Write(WriteCall call, std::optional<Token> token) {
  const auto self = shared_from_this();
  if (!engine().traits().guarded_writes) {
    co_return MakeError(Error::kUnsupported,
                        "this store cannot check a lock and write in one step; have the protected "
                        "resource compare fencing tokens instead");
  }
  absl::Status held = CheckStillHeld(token);
  METASTORE_CO_CHECK(held);
  const Time deadline = DeadlineFor(engine(), call.timeout);
  auto guard = co_await Fence(deadline);
  held = CheckStillHeld(token);
  METASTORE_CO_CHECK(held);
  METASTORE_CO_CHECK(guard);

  call.write.guard = *std::move(guard);
  call.timeout = deadline - engine().loop()->Now();
  call.tenure = tenure_;
  call.precondition = [this, self, token] { return CheckStillHeld(token); };
  // A sequential put has no path yet, so a round trip is all that can be waited for.
  const std::string target = call.write.sequential ? path() : call.write.path;
  const std::shared_ptr<const Tenure> tenure = tenure_;
  ++writes_;
  auto written = co_await engine().Submit(std::move(call));
  if (ErrorOf(written) == Error::kOutcomeUnknown) {
    OutwaitWrite(target, tenure).Detach();
  } else {
    CountLanded();
  }
  if (ErrorOf(written) == Error::kSessionLost) co_return CheckStillHeld(std::nullopt);
  co_return written;
}

// The backend may still hold a write whose caller has timed out. A fresh read queues behind it.
Future<void> Hold::OutwaitWrite(std::string path, std::shared_ptr<const Tenure> tenure) {
  const auto self = shared_from_this();
  while (!tenure->ended()) {
    const auto read = co_await engine().Get(path, {.fresh = true});
    if (ErrorOf(read) != Error::kTimeout && ErrorOf(read) != Error::kUnavailable) break;
    const absl::Status slept = co_await engine().Sleep(kOutwaitPause);
    if (!slept.ok()) break;
  }
  CountLanded();
  co_return absl::OkStatus();
}

void Hold::CountLanded() {
  if (--writes_ > 0) return;
  for (Promise<void>& promise : std::exchange(awaiting_writes_, {})) promise.Set(absl::OkStatus());
}

Future<void> Hold::WritesLanded() {
  if (writes_ == 0) return Future<void>::Ready(absl::OkStatus());
  return awaiting_writes_.emplace_back().future();
}

Future<Written> GuardedPut(const std::shared_ptr<Hold>& hold, std::string_view path,
                           std::string value, const PutOptions& options) {
  if (!hold) return Future<Written>::Ready(NoLock());
  auto call = MakePut(path, std::move(value), options);
  if (!call.ok()) return hold->engine().Refuse<Written>(call.status());
  const std::size_t bytes = path.size() + call->write.value.size();
  auto write = [hold, call = *std::move(call), token = hold->ValidToken()]() mutable {
    return hold->Write(std::move(call), token);
  };
  return hold->engine().Run(std::move(write), bytes);
}

Future<void> GuardedDelete(const std::shared_ptr<Hold>& hold, std::string_view path,
                           const DeleteOptions& options) {
  if (!hold) return Future<void>::Ready(NoLock());
  auto call = MakeDelete(path, options);
  if (!call.ok()) return hold->engine().Refuse<void>(call.status());
  auto write = [hold, call = *std::move(call), token = hold->ValidToken()]() mutable {
    return StatusOnly(hold->Write(std::move(call), token));
  };
  return hold->engine().Run(std::move(write), path.size());
}

void ReleaseAtEndOfScope(Engine& engine, absl::AnyInvocable<Future<void>()> release) {
  Future<void> over = RunAlways(engine, [&engine, release = std::move(release)]() mutable {
    Future<void> gone = release();
    if (gone.ready() || engine.closed()) return Future<void>::Ready(absl::OkStatus());
    return Monitor::Of(engine)->AwaitBriefly(std::move(gone), kEndOfScopeWait);
  });
  if (MayBlock()) over.Get().IgnoreError();
}

absl::Status CheckLockRecord(const Engine& engine, std::string_view path,
                             const std::string& value) {
  if (auto put = MakePut(path, value, {.ephemeral = true}); !put.ok()) return put.status();
  if (!engine.options().read_only) return absl::OkStatus();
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
  internal::ReleaseAtEndOfScope(hold_->engine(), [hold = hold_] { return hold->Release(); });
}

std::string_view LockHandle::path() const { return hold_ ? hold_->path() : std::string_view(); }

LockState LockHandle::state() const { return hold_ ? hold_->state() : LockState::kReleased; }

std::optional<Token> LockHandle::ValidToken() const {
  return hold_ ? hold_->ValidToken() : std::nullopt;
}

Subscription LockHandle::OnChange(std::function<void(const LockEvent&)> listener) const {
  if (hold_) return hold_->feed().Relay(hold_->engine(), std::move(listener));
  listener({LockState::kReleased, 0, ""});
  return {};
}

Future<void> LockHandle::Ended() const {
  if (!hold_) return Future<void>::Ready(absl::OkStatus());
  return internal::RunAlways(hold_->engine(), [hold = hold_] { return hold->Ended(); });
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
  return internal::RunAlways(hold_->engine(), [hold = hold_] { return hold->Release(); });
}

}  // namespace metastore
