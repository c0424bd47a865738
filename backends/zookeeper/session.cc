#include "backends/zookeeper/session.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "backends/zookeeper/version.h"

namespace metastore::internal::zk {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kCloseLimit(1500);
constexpr milliseconds kFirstSurveyLimit(2000);
// How long a known address waits for word that it has changed.
constexpr milliseconds kLookupGrace(200);

bool WorthRetrying(const absl::Status& status) { return ErrorOf(status) == Error::kUnavailable; }

// Of the errors of TLS and SASL: one that lasts until someone changes a credential or a server.
bool IsRefusal(const absl::Status& status) {
  return ErrorOf(status) == Error::kUnauthenticated || ErrorOf(status) == Error::kInvalidArgument;
}

Credentials CredentialsOf(const BackendContext& context) {
  Credentials credentials = context.credentials;
  credentials.tls |= context.url.parameters.contains(kTlsParameter);
  return credentials;
}

absl::Status Silent(const HostPort& address) {
  return MakeError(Error::kUnavailable, address.ToString() + ": does not answer");
}

bool Follows(const Url& url) {
  const auto parameter = url.parameters.find(kFollowParameter);
  return parameter == url.parameters.end() || parameter->second != "false";
}

// A session's id begins with the id of the server that started it.
std::uint64_t BirthplaceOf(SessionId session) { return session >> 56; }

}  // namespace

ZooKeeperSession::ZooKeeperSession(const BackendContext& context, Resolver resolver)
    : loop_(context.loop),
      log_(context.log),
      credentials_(CredentialsOf(context)),
      follow_(Follows(context.url)),
      timeout_(context.session_timeout),
      wake_(std::make_shared<Signal>(*loop_)),
      servers_(std::make_shared<ServerList>(context, std::move(resolver),
                                            [wake = wake_] { wake->Notify(); })) {}

Future<void> ZooKeeperSession::Start(Hooks hooks) {
  absl::StatusOr<Access> access = ToAccess(credentials_);
  if (!access.ok()) return Future<void>::Ready(access.status());
  access_ = *std::move(access);
  absl::StatusOr<Security> security = Security::Make(access_, loop_, log_);
  if (!security.ok()) return Future<void>::Ready(security.status());
  security_ = *std::move(security);
  hooks_ = std::move(hooks);
  Promise<void> started;
  Future<void> future = started.future();
  running_ = Run(std::move(started));
  return future;
}

Future<void> ZooKeeperSession::Run(Promise<void> started) {
  const auto self = shared_from_this();
  absl::Status status = co_await TryEachServer();
  started.Set(status);
  while (status.ok()) {
    if (!connection_->ended().ok()) {
      status = co_await Recover();
    } else if (over_.ok()) {
      status = co_await wake_->Wait();
    } else {
      co_return co_await connection_->EndSession();
    }
  }
  co_return status;
}

Future<void> ZooKeeperSession::Recover() {
  ready_ = false;
  absl::Status status = connection_->ended();
  absl::Status told = status;
  if (over_.ok()) hooks_.disconnected(status);

  // Several rounds of the servers must fit into even a short session.
  Backoff backoff({kRequestRetry.first, std::min(timeout_ / 20, kRequestRetry.longest)});
  // A session that is being closed gets one round, so that its records need not linger.
  for (bool last_round = false; WorthRetrying(status) && !last_round;) {
    last_round = !over_.ok();
    status = co_await TryEachServer();
    if (!WorthRetrying(status)) break;
    if (over_.ok() && std::exchange(told, status) != status) hooks_.disconnected(status);
    const Time next_round = loop_->Now() + backoff.Next(*loop_);
    while (over_.ok() && loop_->Now() < next_round) {
      (co_await wake_->Wait(next_round)).IgnoreError();
    }
  }

  if (!over_.ok()) co_return status;
  if (status.ok()) {
    hooks_.reconnected();
  } else {
    over_ = MakeError(Error::kSessionLost, MessageOf(status));
    hooks_.expired(status);
  }
  co_return status;
}

Future<void> ZooKeeperSession::TryEachServer() {
  servers_->Refresh();
  const Time grace_ends = loop_->Now() + kLookupGrace;
  while (ticket_ && servers_->resolving() && loop_->Now() < grace_ends) {
    (co_await wake_->Wait(grace_ends)).IgnoreError();
  }

  // Only a new session waits for slow names. One that is running out goes round the others again.
  const Time lookups_end = ticket_ ? grace_ends : loop_->Now() + timeout_ / 3;
  std::vector<HostPort> tried;
  std::vector<HostPort> turned_away;
  std::vector<std::string> problems;
  absl::Status refusal;
  while (!given_up_) {
    const std::optional<HostPort> address = NextServer(tried);
    if (!address) {
      if (!servers_->resolving() || loop_->Now() >= lookups_end) break;
      (co_await wake_->Wait(lookups_end)).IgnoreError();
      continue;
    }
    tried.push_back(*address);
    // Servers that are silent must leave time for the rest.
    const Duration limit = timeout_ / (servers_->Addresses().size() > 1 ? 6 : 1);
    const Endpoint endpoint = {*address, servers_->NameOf(*address), access_.digest, security_,
                               access_.extra_digest};
    absl::Status status;
    if (ticket_ && over_.ok()) status = co_await Survey(endpoint, limit);
    if (status.ok() && !given_up_) status = co_await TryServer(endpoint, limit);
    if (given_up_) break;
    // One server may have a bad certificate or keytab, while the others are sound.
    if (security_.any() && IsRefusal(status)) {
      refusal.Update(status);
    } else if (!WorthRetrying(status)) {
      co_return status;
    }
    if (!ticket_ && connection_->turned_away()) turned_away.push_back(*address);
    problems.push_back(MessageOf(status));
  }

  // A session that exists keeps trying while it lasts, since a credential may be in mid-renewal.
  if (!ticket_ && refusal.ok()) refusal = co_await FindWrongPort(turned_away);
  if (!ticket_ && !refusal.ok()) co_return refusal;

  std::string message = "no ZooKeeper server answers";
  for (std::string& problem : servers_->Problems()) problems.push_back(std::move(problem));
  for (std::size_t i = 0; i < problems.size(); ++i) message += (i == 0 ? ": " : "; ") + problems[i];
  co_return MakeError(Error::kUnavailable, message);
}

// Looks for a port that has TLS while this client has none, or the reverse.
Future<void> ZooKeeperSession::FindWrongPort(std::vector<HostPort> addresses) {
  const bool tls = access_.tls.has_value();
  const char* const cause =
      tls ? ": has no TLS; put the servers' secureClientPort in the URL"
          : ": takes only TLS; add ?tls=true to the URL, or give a ca_file in its credentials";
  for (const HostPort& address : addresses) {
    if (given_up_) break;
    // Close does not wait for the answer.
    const auto wrong = std::make_shared<std::optional<bool>>();
    Future<bool> asking = tls ? TakesNoTls(loop_, address) : TakesOnlyTls(loop_, address);
    asking.OnReady([wrong, wake = wake_](const Result<bool>& answer) {
      *wrong = answer.value_or(false);
      wake->Notify();
    });
    while (!*wrong && !given_up_) (co_await wake_->Wait()).IgnoreError();
    if (wrong->value_or(false)) {
      co_return MakeError(Error::kUnauthenticated, address.ToString() + cause);
    }
  }
  co_return absl::OkStatus();
}

std::optional<HostPort> ZooKeeperSession::NextServer(const std::vector<HostPort>& tried) const {
  std::optional<HostPort> last_resort;
  for (const HostPort& address : servers_->Addresses()) {
    if (std::find(tried.begin(), tried.end(), address) != tried.end()) continue;
    if (address != last_server_) return address;
    last_resort = address;
  }
  return last_resort;
}

// Looks at a server through a session that owns nothing, before it is asked to resume this one.
//
// That request clamps the timeout anew, even if its reply never arrives, so a shorter timeout must
// be known beforehand. And a server that was restored from a backup may know the session, though
// not what it has done since.
Future<void> ZooKeeperSession::Survey(Endpoint endpoint, Duration limit) {
  const HostPort& address = endpoint.address;
  const auto survey = survey_ = std::make_shared<SideConnection>(*loop_);
  // A server that is still starting may accept a connection and then forget it, so even the only
  // server gets little time at first. One that is just slow gets more at each try.
  const Duration patience = kFirstSurveyLimit * (1 << std::min(silent_surveys_, 10));
  Timer deadline(*loop_);
  deadline.After(std::min(limit, patience), [&] { survey->Close(); });
  absl::Status status = co_await survey->Open(endpoint, timeout_);
  if (status.ok()) status = co_await survey->Barrier();
  if (!status.ok() && !deadline.armed()) {
    ++silent_surveys_;
    co_return Silent(address);
  }
  (co_await survey->Finish()).IgnoreError();
  METASTORE_CO_CHECK(status);

  if (survey->last_zxid() < last_zxid_) {
    co_return MakeError(
        Error::kSessionLost,
        fmt::format(
            "ZooKeeper at {} has been wiped or restored from a backup: it is at zxid {:#x}, "
            "and this session has seen {:#x}",
            address.ToString(), survey->last_zxid(), last_zxid_));
  }
  SetTimeout(std::min(timeout_, survey->granted_timeout()), loop_->Now());
  co_return CheckZxid(survey->last_zxid());
}

Future<void> ZooKeeperSession::TryServer(Endpoint endpoint, Duration limit) {
  const HostPort& address = endpoint.address;
  const auto connection = std::make_shared<Connection>(*loop_, log_, endpoint, access_.acl,
                                                       [wake = wake_] { wake->Notify(); });
  connection_ = connection;
  Timer deadline(*loop_);
  deadline.After(limit, [&] { connection->Abort(Silent(address)); });
  const Time sent = loop_->Now();
  const absl::Status opened = co_await connection->Open(timeout_, ticket_);
  METASTORE_CO_CHECK(opened);
  if (ticket_) SetTimeout(std::min(timeout_, connection->granted_timeout()), sent);

  // The server may be behind the last one. The barrier also settles the writes that were lost.
  const std::string config_path(kConfigPath);
  Future<void> barrier = connection->Barrier();
  Future<std::vector<Node>> reading = connection->Read(Query::kData, std::span(&config_path, 1));
  absl::Status status = co_await barrier;
  const Result<std::vector<Node>> config = co_await reading;
  status.Update(config.status());
  if (status.ok() && IsAboutSession(config->front().code)) {
    status = ToStatus(config->front().code, kConfigPath);
  }
  if (status.ok() && !ticket_ &&
      !servers_->IsOfThisStore(address, MembersOf(config->front(), address))) {
    status = MakeError(Error::kUnavailable,
                       address.ToString() + ": was a member, but now serves another store");
  }
  if (!status.ok()) {
    connection->Abort(status);
    co_return WorthRetrying(status) ? connection->ended() : status;
  }

  moved_ = ticket_.has_value();
  silent_surveys_ = 0;
  access_.identity_bytes = security_.IdentityBytes();
  ticket_ = connection->ticket();
  last_server_ = address;
  ready_ = true;
  request_limit_ = std::make_shared<RequestLimit>(*loop_, connection);
  standalone_ = false;
  OnConfig(config->front());
  SetTimeout(connection->granted_timeout(), sent);
  if (!standalone_) connection->SetPatience(timeout_ / 3);
  log_.Info(fmt::format("ZooKeeper session {:#x} is on {}", id(), address.ToString()));
  co_return absl::OkStatus();
}

void ZooKeeperSession::OnConfig(const Node& config) {
  if (config.code != Code::kOk) return;
  standalone_ = config.data.empty();
  if (follow_) servers_->SetMembers(MembersOf(config, last_server_), last_server_);
}

std::vector<HostPort> ZooKeeperSession::MembersOf(const Node& config,
                                                  const HostPort& source) const {
  const absl::StatusOr<Ensemble> ensemble = ParseEnsemble(config.data);
  if (ensemble.ok()) return ClientAddresses(*ensemble, source);
  if (follow_) log_.Warn(MessageOf(ensemble.status()));
  return {};
}

// A follower tells the leader of a heartbeat only at their next ping. If it dies before that, the
// session runs out as if that heartbeat had never come.
Duration ZooKeeperSession::assured_timeout() const {
  return standalone_ ? timeout_ : timeout_ - timeout_ / 6;
}

void ZooKeeperSession::SetTimeout(Duration timeout, Time sent) {
  timeout_ = timeout;
  const Duration told = std::exchange(told_timeout_, assured_timeout());
  const bool changed = told != Duration::zero() && told != told_timeout_;
  if (changed && over_.ok()) hooks_.timeout_changed(told_timeout_, sent);
}

absl::StatusOr<std::shared_ptr<Connection>> ZooKeeperSession::connection() const {
  if (!over_.ok()) return over_;
  if (ready_ && connection_->ended().ok()) return connection_;
  return MakeError(Error::kUnavailable, "there is no connection to ZooKeeper");
}

bool ZooKeeperSession::SharesServerWith(SessionId other) const {
  return standalone_ || servers_->IsMember(last_server_) ||
         (!moved_ && BirthplaceOf(other) == BirthplaceOf(id()));
}

Future<void> ZooKeeperSession::Close() {
  const auto self = shared_from_this();
  if (over_.ok()) over_ = MakeError(Error::kSessionLost, "the ZooKeeper session is closed");
  if (!running_) co_return absl::OkStatus();
  Future<void> running = *std::exchange(running_, std::nullopt);
  wake_->Notify();
  Timer deadline(*loop_);
  deadline.After(ticket_ ? kCloseLimit : milliseconds(0), [this] { GiveUp(); });
  // Whatever went wrong, the server will expire the session.
  (co_await running).IgnoreError();
  GiveUp();
  co_return absl::OkStatus();
}

void ZooKeeperSession::GiveUp() {
  given_up_ = true;
  if (survey_) survey_->Close();
  if (connection_) connection_->Abort(over_);
  wake_->Notify();
}

}  // namespace metastore::internal::zk
