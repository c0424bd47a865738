#include "locks/waiting_acquire.h"

#include "core/text.h"

namespace metastore::internal {

absl::Status ManagerClosed() { return MakeError(Error::kClosed, "the lock manager is closed"); }

WaitingAcquire::WaitingAcquire(std::shared_ptr<StoreCore> core, std::string path, std::string value,
                               std::shared_ptr<ResourceLockGroup> group)
    : Reconciler(std::move(core), std::move(path)),
      value_(std::move(value)),
      group_(std::move(group)),
      signal_(loop()),
      patience_(loop()) {}

Future<ResourceLock> WaitingAcquire::Acquire(AcquireOptions options, TakeoverRule rule,
                                             std::stop_token cancel) {
  const auto self = std::static_pointer_cast<WaitingAcquire>(shared_from_this());
  const absl::Status cancelled =
      MakeError(Error::kCancelled, "stopped waiting for the lock " + Quote(path()));
  if (group_->closed) co_return ManagerClosed();
  if (cancel.stop_requested()) co_return cancelled;
  if (core().closed()) co_return StoreClosed();

  const std::function<void()> on_cancel = [self, cancelled] {
    self->loop().Post([self, cancelled] { self->Stop(cancelled); });
  };
  const std::stop_callback<std::function<void()>> cancellation(std::move(cancel), on_cancel);
  const Subscription closing = group_->closing.Add([this] { Stop(ManagerClosed()); });
  Start();
  Future<ResourceLock> persisting = Persist(options, std::move(rule));
  auto lock = co_await persisting;
  patience_.Cancel();
  Finish();
  co_return lock;
}

Future<ResourceLock> WaitingAcquire::Persist(AcquireOptions options, TakeoverRule rule) {
  const Time wait_until = core().DeadlineFor(options.wait);
  for (bool first = true; stopped_.ok(); first = false) {
    worth_trying_ = false;
    attempt_ =
        std::make_shared<ResourceLockImpl>(core().shared_from_this(), path(), value_, group_);
    Future<void> granting = attempt_->Acquire(options, rule);
    const absl::Status status = co_await granting;
    const std::shared_ptr<ResourceLockImpl> lock = std::exchange(attempt_, nullptr);
    if (!stopped_.ok()) break;
    if (status.ok()) co_return LockAccess::Wrap<ResourceLock>(lock);

    const Error kind = ErrorOf(status);
    if (kind == Error::kLockBusy) {
      if (wait_until <= loop().Now()) co_return status;
      if (wait_until != Time::max()) {
        patience_.At(wait_until, [this, status] {
          Stop(scheduler().connected() ? status : scheduler().Overdue(path()));
        });
      }
      FollowLocalHolder();
      // The caller's timeout was for the first answer, and may be too short for any later attempt.
      options.timeout.reset();
    } else if (!first && (kind == Error::kUnavailable || kind == Error::kTimeout)) {
      // Once the caller is waiting, an outage only makes the wait longer.
      RetryLater();
    } else {
      co_return status;
    }
    while (!worth_trying_ && stopped_.ok()) (void)co_await signal_.Wait();
  }
  co_return stopped_;
}

// A holder in this store refuses an attempt even while it is suspended. It may then end without a
// record to delete, and so without an event.
void WaitingAcquire::FollowLocalHolder() {
  const auto line = Peers<ResourceLockImpl>();
  if (line.empty() || line.front() == local_holder_.lock()) return;
  local_holder_ = line.front();
  Future<void> ending = line.front()->Ended();
  // One that has ended refuses no one.
  if (ending.ready()) return;
  ending.OnReady([weak = weak_from_this()](const absl::Status&) {
    if (const auto self = weak.lock()) self->Wake();
  });
}

bool WaitingAcquire::Prepare() {
  worth_trying_ = true;
  signal_.Notify();
  return false;
}

void WaitingAcquire::OnEvent(const Event& event) {
  if (event.type == EventType::kDeleted) Wake();
}

void WaitingAcquire::Stop(const absl::Status& error) {
  stopped_.Update(error);
  if (attempt_) attempt_->Release().Detach();
  signal_.Notify();
}

}  // namespace metastore::internal
