#include "backends/zookeeper/login.h"

#include <utility>

#include "backends/zookeeper/wire.h"

namespace metastore::internal::zk {
namespace {

absl::Status OutOfTurn() {
  return MakeError(Error::kUnavailable, "sent a malformed reply during the SASL login");
}

}  // namespace

Login::Login(const Endpoint& endpoint, Handlers handlers)
    : worker_(endpoint.security.worker),
      kdc_worker_(endpoint.security.kdc_worker),
      exchange_(endpoint.security.identity->NewExchange()),
      handlers_(std::move(handlers)) {
  Start(endpoint.name, /*ask_kdc=*/false);
}

void Login::Start(const std::string& host, bool ask_kdc) {
  Worker& worker = ask_kdc ? *kdc_worker_ : *worker_;
  worker.Run(
      wanted_, [exchange = exchange_, host, ask_kdc] { return exchange->Start(host, ask_kdc); },
      [this, host](absl::StatusOr<SaslExchange::Step> step) {
        if (step.ok() && step->needs_kdc) return Start(host, /*ask_kdc=*/true);
        OnStep(std::move(step));
      });
}

Login::~Login() { Stop(); }

void Login::Stop() {
  if (!succeeded()) state_ = State::kStopped;
  wanted_ = nullptr;
  if (exchange_) worker_->Release(std::move(exchange_));
}

void Login::OnInput(std::string_view& unread) {
  while (state_ != State::kSucceeded && state_ != State::kStopped) {
    const std::string_view before = unread;
    std::string_view frame;
    const wire::Framing framing = wire::TakeFrame(unread, frame);
    if (framing == wire::Framing::kPartial) return;
    if (framing == wire::Framing::kMalformed || state_ == State::kWorking) return Fail(OutOfTurn());
    if (state_ == State::kAwaitingSession) {
      OnSession(before.substr(0, before.size() - unread.size()), frame);
    } else {
      OnToken(frame);
    }
  }
}

void Login::OnSession(std::string_view reply, std::string_view frame) {
  granted_ = reply;
  if (wire::DecodeHandshake(frame)) return SendToken();
  // The session has expired. The client must hear of that, but may not go on without a login.
  handlers_.pass_on(granted_);
  Fail(MakeError(Error::kUnavailable, "granted no session"));
}

void Login::OnToken(std::string_view frame) {
  const auto reply = wire::DecodeReply(frame);
  if (!reply || reply->xid != wire::kSaslXid) return Fail(OutOfTurn());
  const auto token = wire::DecodeSaslToken(reply->body);
  if (reply->code == Code::kOk && !token) return Fail(OutOfTurn());
  if (reply->code == Code::kOk && step_.last) return Succeed();

  // A server that has no SASL, or that admits clients whose login fails, sends no error.
  if (reply->code != Code::kOk || token->empty()) {
    worker_->Run(
        exchange_, [exchange = exchange_] { return exchange->OnRefused(), absl::OkStatus(); },
        [](const absl::Status& /*done*/) {});
    return Fail(MakeError(Error::kUnauthenticated,
                          "refused the SASL login; check the password or service_principal, and "
                          "that the server's JAAS file is set up for this mechanism"));
  }
  state_ = State::kWorking;
  worker_->Run(
      wanted_,
      [exchange = exchange_, challenge = std::string(*token)] {
        return exchange->Answer(challenge);
      },
      [this](absl::StatusOr<SaslExchange::Step> step) { OnStep(std::move(step)); });
}

void Login::OnStep(absl::StatusOr<SaslExchange::Step> step) {
  if (!step.ok()) return Fail(step.status());
  step_ = *std::move(step);
  if (granted_.empty()) {
    state_ = State::kAwaitingSession;
    return handlers_.on_prepared();
  }
  if (step_.last && step_.token.empty()) return Succeed();
  SendToken();
}

void Login::SendToken() {
  state_ = State::kAwaitingToken;
  handlers_.send(wire::EncodeSaslToken(step_.token));
}

void Login::Succeed() {
  state_ = State::kSucceeded;
  Stop();
  handlers_.pass_on(granted_);
}

void Login::Fail(const absl::Status& cause) {
  if (state_ == State::kStopped) return;
  Stop();
  handlers_.on_failure(cause);
}

}  // namespace metastore::internal::zk
