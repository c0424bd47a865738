#include "capi/election_waits.h"

namespace metastore::capi {

Future<Token> ElectionWaits::Add(const Candidate& candidate, std::optional<Duration> limit,
                                 std::stop_token cancel) {
  if (core_->callbacks()->inherited()) return Future<Token>::Ready(internal::InheritedByFork());
  if (const auto token = candidate.ValidToken()) return Future<Token>::Ready(*token);
  const auto self = shared_from_this();
  const auto wait = std::make_shared<Wait>(core_->callbacks());
  Future<Token> future = wait->promise.future();
  bool first = false;
  {
    const std::lock_guard lock(mutex_);
    waits_.push_back(wait);
    first = !std::exchange(asked_, true);
  }
  if (first) {
    Future<Token> elected = candidate.Elected();
    const Executor::Scope scope(core_->loop().get());
    elected.OnReady([self](const Result<Token>& result) { self->EndAll(result); });
  }
  core_->loop()->Post(
      [self, wait, limit, cancel = std::move(cancel)] { self->Arm(wait, limit, cancel); });
  return future;
}

void ElectionWaits::Arm(const std::shared_ptr<Wait>& wait, std::optional<Duration> limit,
                        std::stop_token cancel) {
  if (!wait->promise.pending()) return;
  const auto ending = [self = shared_from_this(), wait](Error kind, std::string_view cause) {
    return [self, wait, kind, cause] { self->End(wait, MakeError(kind, cause)); };
  };
  if (limit) {
    wait->timer =
        core_->loop()->PostAt(core_->DeadlineFor(limit),
                              ending(Error::kLockBusy, "the candidate was not elected in time"));
  }
  wait->on_cancel.emplace(
      std::move(cancel),
      [loop = core_->loop(), end = ending(Error::kCancelled, "stopped waiting to be elected")] {
        loop->Post(end);
      });
}

void ElectionWaits::End(const std::shared_ptr<Wait>& wait, const Result<Token>& result) {
  {
    const std::lock_guard lock(mutex_);
    std::erase(waits_, wait);
  }
  core_->loop()->Cancel(wait->timer);
  wait->on_cancel.reset();
  wait->promise.Set(result);
}

void ElectionWaits::EndAll(const Result<Token>& result) {
  std::vector<std::shared_ptr<Wait>> ended;
  {
    const std::lock_guard lock(mutex_);
    ended.swap(waits_);
    asked_ = false;
  }
  for (const auto& wait : ended) End(wait, result);
}

}  // namespace metastore::capi
