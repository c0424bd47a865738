#include "migration/client/source_watcher.h"

#include "migration/client/watched_session.h"

namespace metastore::internal {

Background SourceWatcher::Run() {
  const auto self = shared_from_this();
  const absl::StatusOr<Url> url = Url::Parse(proposal_.source);
  if (!url.ok()) Report();
  const auto wake = std::make_shared<Signal>(*core_->loop());
  const std::function<void()> notify = [wake] { wake->Notify(); };
  while (url.ok() && changed_ && !core_->closed()) {
    session_ = core_->NewSession(*url, /*read_only=*/true);
    const auto watched = co_await WatchedSession::Open(session_, notify);
    while (watched.ok()) {
      const auto control = co_await ReadControl(session_);
      if (!control.ok()) break;
      const Flag& flag = control->flag;
      if (flag.phase == MigrationPhase::kCompleted && flag.attempt == proposal_.attempt) {
        committed_ = MarkerFor(flag, *url, proposal_.source_epoch);
      }
      Report();
      (void)co_await wake->Wait();
    }
    session_->Close().Detach();
    Report();
    if (changed_) (void)co_await core_->Sleep(kConnectRetry.longest);
  }
}

void SourceWatcher::Report() {
  has_looked_ = true;
  if (changed_) changed_();
}

void SourceWatcher::Stop() {
  changed_ = nullptr;
  if (session_) session_->Close().Detach();
}

}  // namespace metastore::internal
