#include "locks/reconciler.h"

#include <fmt/core.h>

#include "core/text.h"

namespace metastore::internal {
namespace {

// A conflict or a lost reply is nearly always settled by reading again.
constexpr int kImmediateRetries = 2;
// Whether a later try may succeed without anyone mending the cause.
bool IsSetback(Error kind) {
  switch (kind) {
    case Error::kBadVersion:
    case Error::kNotFound:
    case Error::kFenced:
    case Error::kUnavailable:
    case Error::kTimeout:
    case Error::kOutcomeUnknown:
    case Error::kSessionLost:
      return true;
    default:
      return false;
  }
}

}  // namespace

void Reconciler::Start() {
  AssertOnLoop(loop());
  METASTORE_CHECK(scheduler_ == nullptr && !core_->closed());
  scheduler_ = LockScheduler::Of(*core_);
  scheduler_->Attach(shared_from_this());
  state_ = State::kIdle;
  Wake();
}

void Reconciler::Finish() {
  if (state_.exchange(State::kStopped) == State::kStopped) return;
  retry_.Cancel();
  SetFailing(absl::OkStatus());
  scheduler_->Detach(*this);
}

// Every change leads into kAwaitingSlot or out of it. Finish can come at any point, and is final.
void Reconciler::Become(State next) {
  if (!active()) return;
  METASTORE_CHECK((state_ == State::kAwaitingSlot) != (next == State::kAwaitingSlot));
  state_ = next;
}

std::optional<Duration> Reconciler::timeout() const {
  if (deadline_ == Time::max()) return std::nullopt;
  return deadline_ - loop().Now();
}

absl::Status Reconciler::Overtaken() {
  return MakeError(Error::kBadVersion, "it changed while it was being checked");
}

absl::Status Reconciler::Unchanged(const RoundStart& start) const {
  if (!active()) return StoreClosed();
  if (start.tenure->ended()) return MakeError(Error::kSessionLost, "the session ended");
  if (core_->paused() || start.pause_changes != scheduler_->pause_changes()) return Overtaken();
  return absl::OkStatus();
}

void Reconciler::Wake() {
  AssertOnLoop(loop());
  if (!active()) return;
  const auto self = shared_from_this();
  dirty_ = true;
  CheckSession();
  if (state_ == State::kIdle) RunRounds();
}

void Reconciler::RetryLater() {
  retry_.After(backoff_.Next(loop()), [this] { Wake(); });
}

Background Reconciler::RunRounds() {
  const auto self = shared_from_this();
  Become(State::kAwaitingSlot);
  // Without a session a round runs only to tell a waiting caller why there is none.
  while (active() && Prepare() && dirty_ && !core_->paused() && (core_->tenure() || timeout())) {
    retry_.Cancel();
    if (!scheduler_->round_slots_.TryEnter()) (void)co_await scheduler_->round_slots_.Enter();
    // The wait for a slot may have been long.
    if (active() && !core_->paused() && Prepare()) {
      dirty_ = false;
      Become(State::kRunning);
      const absl::Status outcome = co_await RunRound();
      Become(State::kAwaitingSlot);
      if (active()) ScheduleRetry(outcome);
    }
    scheduler_->round_slots_.Leave();
  }
  Become(State::kIdle);
}

Future<void> Reconciler::RunRound() {
  RoundStart start;
  start.tenure = core_->tenure();
  start.pause_changes = scheduler_->pause_changes();
  return start.tenure ? Round(start) : AwaitSession();
}

Future<void> Reconciler::AwaitSession() {
  if (!timeout()) co_return MakeError(Error::kSessionLost, "there is no session");
  // A read waits for a session, and its error tells the caller why none came.
  const auto read = co_await core_->Get(path_, {.timeout = timeout()});
  co_return read.ok() ? Overtaken() : read.status();
}

void Reconciler::ScheduleRetry(const absl::Status& outcome) {
  if (outcome.ok()) {
    setbacks_ = 0;
    backoff_.Reset();
    return SetFailing(outcome);
  }
  const Error kind = ErrorOf(outcome);
  if (core_->paused() || kind == Error::kSessionLost) {
    // The store reports these itself, and they say nothing about the next try.
    setbacks_ = 0;
    backoff_.Reset();
    return RetryLater();
  }
  const bool overdue = deadline_ <= loop().Now();
  if (IsSetback(kind) && !overdue && ++setbacks_ <= kImmediateRetries) {
    dirty_ = true;
    return;
  }
  // A caller that waits gets the error instead.
  if (!timeout() && kind != Error::kBadVersion && kind != Error::kClosed) SetFailing(outcome);
  if (!IsSetback(kind)) {
    OnRefused(outcome);
  } else if (overdue) {
    OnRefused(kind == Error::kUnavailable ? outcome : scheduler_->Overdue(path_));
  }
  if (active()) RetryLater();
}

// One line for a streak of failures, however many locks take part in it.
void Reconciler::SetFailing(const absl::Status& error) {
  if (std::exchange(failing_, !error.ok()) == !error.ok()) return;
  if (error.ok()) {
    --scheduler_->failing_;
  } else if (scheduler_->failing_++ == 0) {
    core_->log().Warn(
        fmt::format("cannot check the lock {}; trying again: {}", Quote(path_), MessageOf(error)));
  }
}

}  // namespace metastore::internal
