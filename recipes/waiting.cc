#include "recipes/waiting.h"

#include <fmt/core.h>

#include "core/text.h"
#include "locks/reconciler.h"

namespace metastore::internal {
namespace {

// A server can fail to report a change, so a waiter also looks unprompted.
constexpr Duration kLookAgainAfter = std::chrono::seconds(30);

bool IsOutage(const absl::Status& error) {
  const Error kind = ErrorOf(error);
  return IsTransient(error) || kind == Error::kTimeout || kind == Error::kOutcomeUnknown;
}

}  // namespace

// One call of Until.
class PathWaiters::Waiter : public std::enable_shared_from_this<Waiter> {
 public:
  Waiter(std::shared_ptr<PathWaiters> group, WaitOptions options, Promise<bool> outcome)
      : group_(std::move(group)),
        core_(*group_->core_),
        answer_by_(core_.DeadlineFor(options.timeout)),
        wait_until_(options.wait ? core_.DeadlineFor(options.wait) : Time::max()),
        outcome_(std::move(outcome)),
        changed_(loop()),
        timer_(loop()) {}

  Background Run(Look look, std::stop_token cancel) {
    const auto self = shared_from_this();
    const Subscription changes = group_->changes_.Add([this] { changed_.Notify(); });
    const Subscription closing = core_.OnClose([this] { End(StoreClosed()); });
    const std::stop_callback stopping(cancel, [loop = core_.loop(), weak = weak_from_this()] {
      loop->Post([weak] {
        if (const auto waiter = weak.lock()) waiter->Cancel();
      });
    });
    timer_.At(answer_by_ + kGrace, [this] { End(Unanswered()); });
    if (cancel.stop_requested()) Cancel();

    while (outcome_.pending()) {
      Future<bool> looking = look();
      const Result<bool> seen = co_await looking;
      if (!outcome_.pending()) break;
      const Time next_look = Consider(seen);
      (void)co_await changed_.Wait(next_look);
    }
  }

 private:
  EventLoop& loop() const { return *core_.loop(); }

  // Ends the call, or gives the time by which to look again.
  Time Consider(const Result<bool>& seen) {
    const Time now = loop().Now();
    if (!seen.ok()) {
      const bool overdue = !answered_ && now >= answer_by_;
      // A caller holds no session, so to it a lost one is an outage like any other.
      const bool lost = ErrorOf(seen) == Error::kSessionLost;
      if (overdue || !IsOutage(seen.status())) {
        End(lost ? MakeError(Error::kUnavailable, MessageOf(seen.status())) : seen.status());
      }
      return now + backoff_.Next(loop());
    }
    backoff_.Reset();
    if (*seen || now >= wait_until_) {
      End(seen);
    } else if (!std::exchange(answered_, true)) {
      group_->StartWatch();
      timer_.Cancel();
      if (wait_until_ != Time::max()) timer_.At(wait_until_, [this] { End(false); });
    }
    return now + kLookAgainAfter;
  }

  absl::Status Unanswered() const {
    return MakeError(
        core_.tenure() ? Error::kTimeout : Error::kUnavailable,
        fmt::format("the store did not answer about {} in time", Quote(group_->path_)));
  }

  void Cancel() {
    End(MakeError(Error::kCancelled,
                  fmt::format("the wait at {} was cancelled", Quote(group_->path_))));
  }

  void End(Result<bool> outcome) {
    outcome_.Set(std::move(outcome));
    timer_.Cancel();
    changed_.Notify();
  }

  const std::shared_ptr<PathWaiters> group_;
  StoreCore& core_;
  const Time answer_by_;
  const Time wait_until_;
  Promise<bool> outcome_;
  // Whether a look has succeeded. The timer is for `answer_by_` before, and `wait_until_` after.
  bool answered_ = false;
  Signal changed_;
  Timer timer_;
  Backoff backoff_{kConnectRetry};
};

Future<bool> PathWaiters::Until(Look look, WaitOptions options, std::stop_token cancel) {
  AssertOnLoop(*core_->loop());
  Promise<bool> promise;
  Future<bool> outcome = promise.future();
  std::make_shared<Waiter>(shared_from_this(), options, std::move(promise))
      ->Run(std::move(look), std::move(cancel));
  return outcome;
}

// No event reports what changed between a look and the start of the watch, so that start counts
// as a change.
void PathWaiters::StartWatch() {
  if (watch_) return;
  const auto notify = [weak = weak_from_this()](const auto& /*cause*/) {
    if (const auto self = weak.lock()) self->changes_.Notify();
  };
  Promise<void> armed;
  armed.future().OnReady(notify);
  watch_ = core_->Watch(path_, notify, std::move(armed));
}

}  // namespace metastore::internal
