#include "locks/guarded_writes.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/capabilities.h"
#include "core/text.h"
#include "locks/fence_note.h"
#include "locks/lock_base.h"

namespace metastore::internal {
namespace {

constexpr Duration kOutwaitPause = milliseconds(100);

}  // namespace

Future<Written> GuardedWrites::Add(WriteCall call, std::optional<Token> token) {
  // Now, and not only when it is sent: it may wait out the whole pause of a move.
  lock_.core().used_capabilities()->AddNeedsOf(call);
  auto write = std::make_shared<Pending>(lock_.loop(), std::move(call));
  write->token = token;
  write->deadline = lock_.core().DeadlineFor(write->call.timeout);
  Future<Written> written = write->promise.future();
  Wait(++last_turn_, std::move(write));
  return written;
}

void GuardedWrites::Revoke() {
  if (in_flight_ > 0) lock_.scheduler().fence().GiveUp(last_fence_);
}

void GuardedWrites::Stop() {
  stopped_ = true;
  if (entry_ && !running_) Run();
}

Future<void> GuardedWrites::Idle() { return busy() ? awaiting_idle_.Add() : Succeeded(); }

void GuardedWrites::Wait(Turn turn, std::shared_ptr<Pending> write) {
  write->timer.At(write->deadline + kGrace, [this, turn] {
    waiting_.extract(turn).mapped()->promise.Set(lock_.scheduler().Overdue(lock_.path()));
  });
  waiting_.emplace(turn, std::move(write));
  if (!running_) Run();
}

Background GuardedWrites::Run() {
  const auto self = lock_.shared_from_this();
  running_ = true;
  while (!waiting_.empty() || leaving_note()) {
    if (waiting_.empty()) {
      // If this fails, the next holder closes the fence.
      (void)co_await LeaveNote();
      entry_.reset();
      continue;
    }
    // A write that comes back meanwhile has an earlier turn, and a deadline of its own.
    const Turn first = waiting_.begin()->first;
    const Turn last = waiting_.rbegin()->first;
    absl::Status status = co_await SendWaiting();
    // A migration changes the session and keeps the lock, so the next try decides.
    if (ErrorOf(status) == Error::kSessionLost) {
      status = co_await lock_.core().Sleep(kConflictRetry.first);
    }
    if (!status.ok()) Fail(first, last, status);
  }
  running_ = false;
  if (!busy()) awaiting_idle_.Complete();
}

// Sends the writes that are waiting now, unless the lock or its fence changes first. Later ones
// wait for the next call, since the lock must be confirmed after a write is asked for.
Future<void> GuardedWrites::SendWaiting() {
  Time deadline = Time::min();
  std::erase_if(waiting_, [&](const auto& entry) {
    const absl::Status held = CheckStillHeld(entry.second->token);
    if (held.ok()) deadline = std::max(deadline, entry.second->deadline);
    if (!held.ok()) entry.second->promise.Set(held);
    return !held.ok();
  });
  if (waiting_.empty()) co_return absl::OkStatus();
  const Turn last = waiting_.rbegin()->first;
  const std::optional<Token> token = waiting_.begin()->second->token;

  const absl::Status noted = co_await lock_.core().Use(Capability::kGuardedWrites);
  if (!noted.ok() || !CheckStillHeld(token).ok()) co_return noted;

  // Writes under an outdated condition may come back, and then they go first.
  if (in_flight_ > 0 && !IsUpToDate(last_fence_)) co_return co_await awaiting_answers_.Add();

  FenceName fence;
  if (!lock_.core().traits().guarded_writes) {
    const absl::Status entered = co_await EnterNote(*token, deadline);
    METASTORE_CO_CHECK(entered);
    if (!CheckStillHeld(token).ok()) co_return absl::OkStatus();
    fence = entry_->fence;
  }
  const auto guard = co_await lock_.GuardForWrite(deadline);
  METASTORE_CO_CHECK(guard);
  if (!CheckStillHeld(token).ok() || !IsUpToDate(fence)) co_return absl::OkStatus();
  if (in_flight_ > 0 && fence != last_fence_) co_return absl::OkStatus();

  last_fence_ = fence;
  while (!waiting_.empty() && waiting_.begin()->first <= last) {
    auto next = waiting_.extract(waiting_.begin());
    Send(next.key(), std::move(next.mapped()), fence ? std::nullopt : std::optional(*guard));
  }
  co_return absl::OkStatus();
}

// Whether the present session takes writes under `fence`, or if that is null, under a guard.
bool GuardedWrites::IsUpToDate(const FenceName& fence) const {
  return fence ? lock_.scheduler().fence().IsOpen(fence) : lock_.core().traits().guarded_writes;
}

// Makes sure that the lock's note names the store's fence.
Future<void> GuardedWrites::EnterNote(Token token, Time deadline) {
  StoreCore& core = lock_.core();
  if (!core.traits().fences) {
    co_return MakeError(Error::kUnsupported,
                        "this store cannot check a lock and write in one step; have the protected "
                        "resource compare fencing tokens instead");
  }
  const std::string record = lock_.RecordPath();
  StoreFence& fences = lock_.scheduler().fence();
  absl::Status status = co_await fences.CheckAllMembersCloseFences(deadline);
  METASTORE_CO_CHECK(status);
  // A migration may have led to a store that has no fences. Then the caller starts over.
  if (!core.traits().fences) co_return MakeError(Error::kSessionLost, "the session ended");
  if (entry_ && entry_->token == token && fences.IsOpen(entry_->fence)) co_return status;

  const auto fence = co_await fences.Open(deadline);
  METASTORE_CO_CHECK(fence);
  if (stopped_) co_return status;
  if (!fences.IsOpen(*fence)) co_return MakeError(Error::kSessionLost, "the session ended");
  entry_ = {record, token, nullptr};
  FenceNote note(core, fences, lock_.path(), record, deadline);
  status = co_await note.Enter(token, *fence);
  if (status.ok()) entry_->fence = *fence;
  co_return status;
}

Future<void> GuardedWrites::LeaveNote() {
  if (in_flight_ > 0) (void)co_await awaiting_answers_.Add();
  StoreCore& core = lock_.core();
  const absl::Status ready = co_await core.Ready();
  if (!ready.ok() || !core.traits().fences) co_return ready;
  FenceNote note(core, lock_.scheduler().fence(), lock_.path(), entry_->record, core.DeadlineFor());
  co_return co_await note.Leave(entry_->token, unanswered_);
}

Background GuardedWrites::Send(Turn turn, std::shared_ptr<Pending> write,
                               std::optional<Guard> guard) {
  const auto self = lock_.shared_from_this();
  const FenceName fence = last_fence_;
  const std::shared_ptr<const Tenure> tenure = lock_.tenure_;
  write->timer.Cancel();
  WriteCall call = write->call;
  call.write.guard = std::move(guard);
  call.write.fence = fence;
  call.timeout = write->deadline - lock_.loop().Now();
  call.tenure = tenure;
  call.precondition = [this, self, fence, token = write->token, needs = write->call.precondition] {
    const absl::Status kept = needs ? needs() : absl::OkStatus();
    return kept.ok() ? CheckStillHeld(IsUpToDate(fence) ? token : std::nullopt) : kept;
  };

  ++in_flight_;
  auto written = co_await lock_.core().Submit(std::move(call));
  const Error kind = ErrorOf(written);
  const bool refused = kind == Error::kFenced || kind == Error::kUnsupported;
  // The precondition gives kFenced too, once the lock has ended. That says nothing of the fence.
  if (fence && kind == Error::kFenced && CheckStillHeld(write->token).ok()) {
    lock_.scheduler().fence().GiveUp(fence);
  }
  if (refused && !IsUpToDate(fence)) {
    Wait(turn, write);
  } else if (kind == Error::kSessionLost) {
    write->promise.Set(CheckStillHeld(std::nullopt));
  } else {
    write->promise.Set(std::move(written));
  }

  if (kind == Error::kOutcomeUnknown) {
    unanswered_ |= fence != nullptr;
    // A sequential put has no path yet, so a round trip is all that can be waited for.
    const Write& sent = write->call.write;
    Future<void> answered = Outwait(sent.sequential ? lock_.path() : sent.path, tenure);
    (void)co_await answered;
  }
  if (--in_flight_ == 0) awaiting_answers_.Complete();
  if (!busy()) awaiting_idle_.Complete();
}

// The backend may still hold a write whose caller has timed out. A fresh read queues behind it.
Future<void> GuardedWrites::Outwait(std::string path, std::shared_ptr<const Tenure> tenure) {
  while (!tenure->ended()) {
    const auto read = co_await lock_.core().Get(path, {.fresh = true});
    if (ErrorOf(read) != Error::kTimeout && ErrorOf(read) != Error::kUnavailable) break;
    const absl::Status slept = co_await lock_.core().Sleep(kOutwaitPause);
    METASTORE_CO_CHECK(slept);
  }
  co_return absl::OkStatus();
}

void GuardedWrites::Fail(Turn first, Turn last, const absl::Status& error) {
  for (auto next = waiting_.lower_bound(first); next != waiting_.end() && next->first <= last;) {
    const absl::Status held = CheckStillHeld(next->second->token);
    next->second->promise.Set(held.ok() ? error : held);
    next = waiting_.erase(next);
  }
}

absl::Status GuardedWrites::CheckStillHeld(std::optional<Token> token) const {
  if (token && lock_.ValidToken() == token) return absl::OkStatus();
  return MakeError(Error::kFenced, fmt::format("the write was refused: the lock {} is not held",
                                               Quote(lock_.path())));
}

}  // namespace metastore::internal
