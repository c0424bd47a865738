#include "core/reconnector.h"

namespace metastore::internal {

Background Reconnector::Run() {
  const auto self = shared_from_this();
  Backoff backoff(kReconnectRetry);
  while (!core_->closed()) {
    const std::uint64_t redirects = redirects_;
    if (session_ && session_->ended()) {
      OnSessionEnded();
      Replace(nullptr);
    }
    const bool serving = state_ != State::kConnecting;
    Future<void> step = serving ? Serve() : Connect();
    const absl::Status status = co_await step;
    // A new session does not reset the backoff, as the step after it may fail every time.
    if (status.ok() && serving) backoff.Reset();
    if (status.ok() || redirects != redirects_) continue;
    if (!attached()) {
      const char* verb = IsTransient(status) ? "cannot reach " : "cannot open ";
      core_->ReportSetback(Annotate(status, verb + url_.ToString()));
    }
    // A session that worked until now is replaced at once.
    if (!attached() || !session_->ended()) (void)co_await core_->Sleep(backoff.Next(loop()));
  }
}

Future<void> Reconnector::Connect() {
  opening_ = core_->NewSession(url_, core_->options().read_only);
  opening_->OpenEvenIfFull();
  return Open(opening_);
}

void Reconnector::Attach(Route route) {
  METASTORE_CHECK(state_ != State::kConnecting && route.session == session_);
  state_ = State::kAttached;
  core_->Attach(std::move(route));
}

void Reconnector::Replace(std::shared_ptr<Session> session) {
  session_ = std::move(session);
  state_ = session_ ? State::kOpen : State::kConnecting;
  const std::shared_ptr<Session> opening = std::exchange(opening_, nullptr);
  if (opening && opening != session_) opening->Close().Detach();
}

void Reconnector::Redirect(Url url) {
  url_ = std::move(url);
  ++redirects_;
}

}  // namespace metastore::internal
