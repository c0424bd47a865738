// A session's life: opening, heartbeats, the local deadline, and the end.
#include "core/session.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/credentials.h"
#include "core/path.h"
#include "core/registry.h"
#include "core/retrying.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

using std::chrono::seconds;

constexpr int kMemberFormat = 1;
constexpr Duration kLongestClose = seconds(3);

// Shares of the session timeout, counted from the send time of the last answered heartbeat.
// ZooKeeper's client leaves a silent server at two thirds, which leaves it time to fail over.
Duration HeartbeatInterval(Duration timeout) { return timeout / 10; }
Duration SilenceLimit(Duration timeout) { return timeout / 2; }
Duration LeaseLength(Duration timeout) { return timeout * 9 / 10; }

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

bool IsTransient(const absl::Status& status) {
  const Error kind = ErrorOf(status);
  return kind == Error::kUnavailable || kind == Error::kSessionLost;
}

Session::Session(std::shared_ptr<ClientProfile> client, Url url, bool read_only)
    : client_(std::move(client)),
      url_(std::move(url)),
      read_only_(read_only),
      silence_timer_(loop()),
      deadline_timer_(loop()),
      beat_(loop()) {}

Future<void> Session::Open() {
  AssertOnLoop(loop());
  METASTORE_CHECK(backend_ == nullptr);
  const auto self = shared_from_this();
  const Duration limit =
      std::clamp<Duration>(client_->options.session_timeout, seconds(5), seconds(30));
  deadline_timer_.After(limit, [this, limit] {
    End(SessionCause::kDeadline, "no answer in " + FormatDuration(limit));
  });
  const absl::Status status = co_await Establish();
  if (ended()) co_return MakeError(Error::kUnavailable, detail_);
  if (!status.ok()) {
    End(SessionCause::kNetwork, MessageOf(status));
    const bool passing = IsTransient(status) || ErrorOf(status) == Error::kOutcomeUnknown;
    co_return passing ? MakeError(Error::kUnavailable, detail_) : status;
  }
  state_ = State::kLive;
  KeepAlive();
  co_return absl::OkStatus();
}

Future<void> Session::Establish() {
  if (ended()) co_return Lost();
  absl::StatusOr<Credentials> credentials = CredentialsFor(url_, client_->options);
  METASTORE_CO_CHECK(credentials);
  if (client_->identity.empty()) {
    const std::uint64_t high = loop().Random();
    client_->identity = fmt::format("{:016x}{:016x}", high, loop().Random());
  }
  BackendContext context;
  context.url = url_;
  context.credentials = *std::move(credentials);
  context.identity = client_->identity;
  context.session_timeout = client_->options.session_timeout;
  context.read_only = read_only_;
  context.loop = client_->options.loop;
  context.listener = weak_from_this();
  context.log = client_->log;
  context.inherit_acls = inherit_acls_;
  const auto& factory = client_->options.backend_factory;
  backend_ =
      factory ? factory(std::move(context)) : FindScheme(url_.scheme)->make(std::move(context));

  Time sent = loop().Now();
  const auto info = co_await backend_->Connect();
  METASTORE_CO_CHECK(info);
  // OnTimeoutChanged may have run between the backend's answer and this line.
  const Duration reported = info_.timeout;
  info_ = *info;
  if (reported != Duration::zero()) info_.timeout = std::min(info_.timeout, reported);

  member_ = Json::Object().Set("format", kMemberFormat).Set("identity", client_->identity);
  member_.Set("name", client_->options.name).Set("host", HostName());
  for (const auto& [key, value] : client_->member.members()) member_.Set(key, value);
  const absl::Status registered = co_await Register();
  METASTORE_CO_CHECK(registered);
  // The deadline counts from `sent`, so after a slow start little of it would be left.
  while (!ended() && loop().Now() - sent > SilenceLimit(info_.timeout) / 2) {
    sent = loop().Now();
    const absl::Status beat = co_await backend_->Heartbeat();
    METASTORE_CO_CHECK(beat);
  }
  if (!ended()) Renew(sent);
  co_return absl::OkStatus();
}

Future<void> Session::Register() {
  if (read_only_) {
    info_.full = absl::OkStatus();
    co_return absl::OkStatus();
  }
  absl::Status status = info_.full;
  if (status.ok()) status = co_await UpdateMemberRecord("pid", getpid());
  if (status.ok()) {
    first_revision_ = highest_revision_;
    co_return status;
  }
  if (opens_if_full_ && (!info_.full.ok() || ErrorOf(status) == Error::kOverloaded)) {
    info_.full = status;
    co_return absl::OkStatus();
  }
  if (ErrorOf(status) == Error::kPermissionDenied) {
    co_return MakeError(Error::kPermissionDenied,
                        fmt::format("cannot register as a writer: {}; let this client create and "
                                    "write {} and all below it, or open the store read-only",
                                    MessageOf(status), kPrivateRoot));
  }
  co_return Annotate(status, "cannot register as a writer");
}

Future<void> Session::UpdateMemberRecord(std::string key, Json value) {
  const auto self = shared_from_this();
  member_.Set(key, std::move(value));
  (void)co_await member_writers_.Enter();
  const absl::Status written = co_await WriteMemberRecord();
  member_writers_.Leave();
  co_return written;
}

Future<void> Session::WriteMemberRecord() {
  const auto self = shared_from_this();
  // No one else writes the record, so writing it again does no harm.
  Backoff backoff(kRequestRetry);
  for (bool first = true;; first = false) {
    Write write = Write::Put(MemberPath(id()), member_.Dump());
    write.ephemeral = true;
    write.if_absent = first && state_ == State::kOpening;
    const auto written = co_await retrying::Commit(self, write);
    if (ErrorOf(written) != Error::kOutcomeUnknown) co_return written.status();
    (void)co_await retrying::Pause(self, backoff);
  }
}

Background Session::KeepAlive() {
  const auto self = shared_from_this();
  Duration rest = HeartbeatInterval(info_.timeout) / 2;
  while (true) {
    Future<void> due = beat_.Wait(loop().Now() + rest);
    (void)co_await due;
    if (!CheckAlive()) break;
    const Time sent = loop().Now();
    const bool ping = !std::exchange(used_, false) && traits().pings && idle_ && idle_();
    pinged_ = pinged_ || ping;
    Future<void> beating = ping ? backend_->Ping() : backend_->Heartbeat();
    const absl::Status status = co_await beating;
    EndIfLost(status);
    if (!CheckAlive()) break;
    // Ignore a heartbeat that was sent before `renewed_`. That happens when a reconnection overtook
    // it and was granted a shorter timeout (OnTimeoutChanged). The grant proves that the server
    // heard from us later, so counting from this heartbeat could only bring the deadline forward.
    if (status.ok() && sent >= renewed_) {
      Renew(sent);
      pinged_ = ping;
      changes_.Notify();
    }
    rest = HeartbeatInterval(info_.timeout) / (status.ok() ? 1 : 4) - (loop().Now() - sent);
  }
}

// A server that is cut off answers pings, so a deadline that counts from one may be too late. The
// session may even have expired, and a migration gone on without it. So an ephemeral record must
// not be made, and no write or fresh read is safe, until a heartbeat has been answered again.
bool Session::TrustDeadline() {
  if (!std::exchange(used_, true) && pinged_) beat_.Notify();
  return !pinged_;
}

void Session::Renew(Time sent) {
  renewed_ = sent;
  silent_ = false;
  SetDeadline(sent + LeaseLength(info_.timeout));
}

void Session::SetDeadline(Time deadline) {
  deadline_ = deadline;
  deadline_timer_.At(deadline_, [this] { CheckAlive(); });
  silence_timer_.At(renewed_ + SilenceLimit(info_.timeout), [this] {
    const auto self = shared_from_this();
    if (linked_)
      detail_ = "no heartbeat answered in " + FormatDuration(SilenceLimit(info_.timeout));
    silent_ = true;
    changes_.Notify();
  });
}

bool Session::CheckAlive() {
  if (!ended() && loop().Now() >= deadline_) {
    End(SessionCause::kDeadline,
        fmt::format("no heartbeat answered in {}{}", FormatDuration(LeaseLength(info_.timeout)),
                    linked_ ? "" : "; " + detail_));
  }
  return !ended();
}

void Session::EndIfLost(const absl::Status& status) {
  if (ErrorOf(status) == Error::kSessionLost) End(SessionCause::kExpired, MessageOf(status));
}

absl::Status Session::Lost() const {
  return MakeError(Error::kSessionLost,
                   fmt::format("the session with {} ended: {}", url_.ToString(), detail_));
}

void Session::OnDisconnected(std::string_view cause) {
  if (ended()) return;
  linked_ = false;
  detail_ = cause;
  changes_.Notify();
}

void Session::OnReconnected() {
  if (!CheckAlive()) return;
  linked_ = true;
  beat_.Notify();
  changes_.Notify();
}

// A longer timeout is ignored, because it may not last. A server may store only the session's first
// timeout, and a new leader then goes back to that one without telling the client.
void Session::OnTimeoutChanged(Duration timeout, Time sent) {
  if (!CheckAlive() || (info_.timeout != Duration::zero() && timeout >= info_.timeout)) return;
  client_->log.Info(fmt::format("{} now grants a session timeout of {}", url_.ToString(),
                                FormatDuration(timeout)));
  info_.timeout = timeout;
  // Establish has yet to set the first deadline, and counts it from before this grant.
  if (deadline_ == Time::max()) return;
  renewed_ = std::max(renewed_, sent);
  SetDeadline(std::min(deadline_, sent + LeaseLength(timeout)));
  beat_.Notify();
  if (CheckAlive()) changes_.Notify();
}

void Session::OnExpired(std::string_view cause) { End(SessionCause::kExpired, cause); }

Subscription Session::OnChange(std::function<void()> listener) {
  return changes_.Add(std::move(listener));
}

void Session::End(SessionCause cause, std::string_view detail) {
  if (ended()) return;
  const auto self = shared_from_this();
  state_ = State::kEnded;
  cause_ = cause;
  detail_ = std::string(detail);
  deadline_ = Time();
  silence_timer_.Cancel();
  deadline_timer_.Cancel();
  beat_.Notify();
  // Listeners hear first: once the server is told, another client may take this one's locks.
  changes_.Notify();
  watches_.FailAll(Lost());

  if (backend_ == nullptr) {
    state_ = State::kClosed;
    return;
  }
  WithDeadline(loop(), backend_->Close(), loop().Now() + kLongestClose, Lost())
      .OnReady([self](const absl::Status& /*told*/) {
        self->state_ = State::kClosed;
        self->awaiting_close_.Complete();
      });
}

Future<void> Session::Close() {
  End(SessionCause::kNetwork, "it was closed");
  return state_ == State::kClosed ? Succeeded() : awaiting_close_.Add();
}

void Session::OnEvent(Event event) {
  AssertOnLoop(loop());
  if (CheckAlive()) watches_.OnEvent(event);
}

}  // namespace metastore::internal
