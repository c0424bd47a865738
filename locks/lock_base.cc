#include "locks/lock_base.h"

#include <fmt/core.h>

#include "core/delete_tree.h"
#include "core/path.h"
#include "core/text.h"
#include "core/transaction.h"
#include "locks/fence_note.h"

namespace metastore::internal {
namespace {

constexpr Duration kEndOfScopeWait = std::chrono::seconds(5);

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

Future<void> ShutOutByNote(std::unique_ptr<FenceNote> note) {
  co_return co_await note->ShutOutEarlierHolders();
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
  if (next == LockPhase::kSuspended || next == LockPhase::kLost) writes_.Revoke();
  const LockState state = StateOf(next);
  if (state == LockState::kSuspended && before == state) return;
  {
    const std::lock_guard lock(mutex_);
    // An evicted lock has reported its loss already.
    if (snapshot_.state == LockState::kLost) return;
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
  first_token_ = granted;
  GiveUpAt(Time::max(), nullptr);
  scheduler().evictions().Listen();
  // An operator can see the record, and ask for it, before the grant.
  ObeyEviction();
  scheduler().evictions().AcknowledgeIfDone();
  acquisition_->Set(absl::OkStatus());
}

// The holder is told at once, and its token stops being valid. The phase stays as it is for the
// grace period, so that no round deletes the record until the holder has had time to stop.
void LockBase::ObeyEviction() {
  if (acquiring() || ended() || evicted_ || scheduler().evictions().empty()) return;
  const EvictionRequest* request = scheduler().evictions().Find(RecordPath(), first_token_);
  if (request == nullptr) return;
  const std::string detail = "it was evicted by " + Printable(request->by);
  {
    const std::lock_guard lock(mutex_);
    if (snapshot_.state == LockState::kReleased) return;
    snapshot_.state = LockState::kLost;
  }
  evicted_ = true;
  writes_.Revoke();
  loss_ = MakeError(Error::kLockLost, fmt::format("lost the lock {}: {}", Quote(path()), detail));
  core().log().Warn(MessageOf(loss_));
  publisher_->Publish(core(), {LockState::kLost, 0, detail});
  awaiting_end_.Complete(loss_);
  if (token() == 0) return End(LockPhase::kLost, loss_);
  patience_.After(kEvictionGrace, [this] { End(LockPhase::kLost, loss_); });
}

void LockBase::Suspend(std::string detail) {
  if (evicted_) return Lose(std::move(detail));
  if (token() != 0) Become(LockPhase::kSuspended, std::move(detail));
}

void LockBase::Lose(std::string detail) {
  if (ended()) return;
  if (evicted_) return End(LockPhase::kLost, loss_);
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
  writes_.Stop();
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
  // After a round in flight, Prepare completes the release. A round that fails is tried again.
  if (!in_round()) Wake();
  return gone;
}

Future<void> LockBase::Ended() {
  return ended() || evicted_ ? Future<void>::Ready(loss_) : awaiting_end_.Add();
}

// After a restore, others may have held the lock in the history that is gone. This holder cannot
// know what they did, so the lock does not heal.
void LockBase::LoseIfStoreChanged() {
  if (!acquiring() && breaks_ != core().continuity().breaks()) Lose(core().continuity().Explain());
}

void LockBase::CheckSession() {
  LoseIfStoreChanged();
  ObeyEviction();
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
  if (ended() || evicted_) return;
  ++(acquiring() ? stats.locks_waiting : ValidToken() ? stats.locks_held : stats.locks_suspended);
}

// This is for a queued lock; ResourceLockImpl overrides it. No one else ever uses the name of the
// lock's record, so a guard that the record exists is enough, without a version. On a store without
// guards the write goes under a fence, which checks no record, so the record is read here instead.
Future<Guard> LockBase::GuardForWrite(Time deadline) {
  Guard guard{RecordPath(), std::nullopt};
  if (core().traits().guarded_writes) co_return guard;
  const ReadOptions options{.fresh = true, .timeout = deadline - loop().Now()};
  const auto record = co_await core().Get(guard.path, options);
  METASTORE_CO_CHECK(record);
  if (*record) co_return guard;
  co_return MakeError(Error::kFenced, fmt::format("the write was refused: the lock {} has lost its "
                                                  "record",
                                                  Quote(path())));
}

Future<void> LockBase::ShutOutEarlierHolders() {
  // A session without `fences` must look too: others may have connected after the server's upgrade.
  if (core().traits().guarded_writes) return Succeeded();
  return ShutOutByNote(std::make_unique<FenceNote>(core(), scheduler().fence(), path(),
                                                   RecordPath(), core().DeadlineFor(timeout())));
}

Future<Written> GuardedPut(const std::shared_ptr<LockBase>& impl, std::string_view path,
                           std::string value, const PutOptions& options) {
  if (!impl) return Future<Written>::Ready(NoLock());
  auto call = MakePut(path, std::move(value), options);
  if (!call.ok()) return impl->core().Refuse<Written>(call.status());
  const std::size_t bytes = path.size() + call->write.value.size();
  auto write = [impl, call = *std::move(call), token = impl->ValidToken()]() mutable {
    return impl->writes().Add(std::move(call), token);
  };
  return impl->core().Run(std::move(write), bytes);
}

Future<void> GuardedDelete(const std::shared_ptr<LockBase>& impl, std::string_view path,
                           const DeleteOptions& options) {
  if (!impl) return Future<void>::Ready(NoLock());
  auto call = MakeDelete(path, options);
  if (!call.ok()) return impl->core().Refuse<void>(call.status());
  auto write = [impl, call = *std::move(call), token = impl->ValidToken()]() mutable {
    return StatusOnly(impl->writes().Add(std::move(call), token));
  };
  return impl->core().Run(std::move(write), path.size());
}

Future<std::vector<Written>> GuardedCommit(const std::shared_ptr<LockBase>& impl,
                                           const Transaction& transaction,
                                           const CommitOptions& options) {
  if (!impl) return Future<std::vector<Written>>::Ready(NoLock());
  auto call = MakeCommit(transaction, options);
  if (!call.ok()) return impl->core().Refuse<std::vector<Written>>(call.status());
  const std::size_t bytes = SizeOf(*call);
  auto commit = [impl, call = *std::move(call), token = impl->ValidToken()]() mutable {
    const auto sent = call.transaction;
    return ResultsOf(sent, impl->writes().Add(std::move(call), token));
  };
  return impl->core().Run(std::move(commit), bytes);
}

Future<void> GuardedDeleteTree(const std::shared_ptr<LockBase>& impl, std::string_view path) {
  if (!impl) return Future<void>::Ready(NoLock());
  if (IsWithin(impl->path(), path)) {
    return impl->core().Refuse<void>(
        MakeError(Error::kInvalidArgument,
                  fmt::format("cannot delete {} under the lock {}, which is inside it", Quote(path),
                              Quote(impl->path()))));
  }
  const auto remove = [impl, token = impl->ValidToken()](const std::string& record) {
    return impl->writes().Add(WriteCall(Write::Delete(record)), token);
  };
  return DeleteTree(impl->core().shared_from_this(), path, remove);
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
