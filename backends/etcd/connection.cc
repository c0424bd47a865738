#include "backends/etcd/connection.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/async.h"

namespace metastore::internal::etcd {
namespace {

using namespace std::chrono_literals;
using rpc::Code;

// A search asks the member in use first, so that a hiccup does not cancel its calls.
constexpr Duration kHeadStart = 100ms;
constexpr Duration kProbeTimeout = 3s;
// etcd hashes passwords slowly, on purpose.
constexpr Duration kLoginTimeout = 10s;
constexpr Duration kFarewellTimeout = 2s;

bool IsRefusal(const absl::Status& failure) {
  return !failure.ok() && ErrorOf(failure) != Error::kUnavailable;
}

absl::Status CheckCredentials(const Credentials& given) {
  if (!given.token.empty() || !given.acl.empty()) {
    return MakeError(Error::kInvalidArgument,
                     "etcd takes no token or acl; give it a username and password, or a cert_file");
  }
  if (given.username.empty() != given.password.empty()) {
    return MakeError(Error::kInvalidArgument, "etcd needs both a username and a password");
  }
  return absl::OkStatus();
}

std::string FullName(std::string_view method) { return fmt::format("/etcdserverpb.{}", method); }

rpc::CallOptions CallWith(const std::string& token, std::optional<Duration> timeout) {
  rpc::CallOptions options;
  // A member that is cut off then refuses calls and ends streams, instead of going quiet.
  options.metadata.emplace_back("hasleader", "true");
  if (!token.empty()) options.metadata.emplace_back("token", token);
  options.timeout = timeout;
  return options;
}

// grpc-proxy drops a stream of renewals, unanswered, as soon as the client closes its half.
bool IsDroppedByProxy(const rpc::Reply& reply) {
  return reply.status.ok() ? reply.message.empty() : Says(reply.status, "context canceled");
}

// Sends one message and reads one, without closing the stream in between.
Future<rpc::Reply> AskOnOpenStream(rpc::Stream stream, std::string request) {
  stream.Write(std::move(request));
  auto message = co_await stream.Read();
  METASTORE_CO_CHECK(message);
  rpc::Reply reply;
  if (*message) {
    reply.message = **std::move(message);
  } else {
    reply.status = stream.status();
  }
  co_return std::move(reply);
}

}  // namespace

Connection::Connection(BackendContext context)
    : context_(std::move(context)), layout_(context_.url.path) {
  for (const HostPort& host : context_.url.hosts) {
    Member& member = members_.emplace_back();
    member.host = host;
    member.address = host.ToString();
  }
}

bool Connection::uses_tls() const {
  const Credentials& given = context_.credentials;
  return given.tls || context_.url.parameters.contains("tls") || !given.ca_file.empty() ||
         !given.cert_file.empty();
}

bool Connection::has_role() const {
  const Credentials& given = context_.credentials;
  return current_->token.empty() ? !given.cert_file.empty() : given.username != "root";
}

Future<void> Connection::Open() {
  Credentials credentials = context_.credentials;
  credentials.tls |= context_.url.parameters.contains("tls");
  if (absl::Status usable = CheckCredentials(credentials); !usable.ok()) {
    return Future<void>::Ready(std::move(usable));
  }
  auto client = rpc::Client::Make(credentials, context_.log);
  if (!client.ok()) return Future<void>::Ready(client.status());
  client_ = *std::move(client);
  current_ = &members_[loop().Random() % members_.size()];
  Future<void> usable = Usable();
  Search();
  return usable;
}

Future<void> Connection::Usable() {
  if (!ended_.ok() || !searching_) return Future<void>::Ready(ended_);
  return waiting_.Add();
}

Future<std::string> Connection::Call(std::string method, std::string request, Effect effect) {
  const auto self = shared_from_this();
  METASTORE_CO_CHECK(ended_);
  if (searching_) co_return MakeError(Error::kUnavailable, "no member of etcd has answered yet");
  Member& member = *current_;
  const std::uint64_t generation = generation_;
  auto sent = Send(member, std::move(method), std::move(request), effect, std::nullopt);
  auto reply = co_await sent;
  METASTORE_CO_CHECK(reply);
  if (reply->status.ok()) co_return std::move(reply->message);

  const absl::Status error = Explain(reply->status, member.address, effect, opened_);
  if (BlamesMember(reply->status)) Suspect(generation, MessageOf(error));
  if (ErrorOf(error) == Error::kSessionLost) co_return Expire(MessageOf(error));
  co_return error;
}

Future<pb::TxnReply> Connection::Transact(const pb::Txn& txn, Effect effect) {
  const auto self = shared_from_this();
  const int if_held = txn.then_size();
  const int if_not = txn.compares().empty() ? if_held : txn.otherwise_size();
  const std::int64_t known = history_.revision();
  auto call = Call("KV/Txn", txn.SerializeAsString(), effect);
  const auto bytes = co_await call;
  METASTORE_CO_CHECK(bytes);
  pb::TxnReply reply;
  const absl::Status parsed = Parse(*bytes, reply, effect);
  METASTORE_CO_CHECK(parsed);
  if (reply.replies_size() != (reply.held() ? if_held : if_not)) co_return Unreadable(effect);
  if (const auto change = history_.Follow(reply.header(), known)) {
    const absl::Status lost = Expire(*change);
    co_return effect == Effect::kWrites ? MakeError(Error::kOutcomeUnknown, *change) : lost;
  }
  co_return std::move(reply);
}

// etcd gives one error for a put that it refuses and for the put that crosses the quota, which it
// applies. Two things tell them apart: an unchanged revision, and asking before the put is sent.
Future<pb::TxnReply> Connection::TransactPuts(pb::Txn txn) {
  const auto self = shared_from_this();
  absl::Status room = history_.CheckRevisionsLeft();
  if (over_quota_) room = co_await CheckTakesPuts();
  METASTORE_CO_CHECK(room);

  const std::int64_t before = history_.revision();
  auto reply = co_await Transact(txn, Effect::kWrites);
  if (reply.ok() && reply->header().revision() >= kEndOfRevisions) {
    co_return MakeError(Error::kOutcomeUnknown, MessageOf(history_.CheckRevisionsLeft()));
  }
  if (!IsOverQuota(reply.status())) co_return std::move(reply);
  over_quota_ = true;
  const absl::Status probed = co_await Probe();
  if (!probed.ok() || history_.revision() != before) co_return reply.status();
  co_return MakeError(Error::kOverloaded, MessageOf(reply.status()));
}

Future<void> Connection::CheckTakesPuts() {
  const auto self = shared_from_this();
  // A full etcd refuses a put even in the branch that never runs.
  pb::Txn txn;
  txn.add_otherwise()->mutable_put()->set_key(layout_.Key(kFlushPath));
  const auto reply = co_await Transact(txn, Effect::kReads);
  METASTORE_CO_CHECK(reply);
  over_quota_ = false;
  co_return history_.CheckRevisionsLeft();
}

Future<void> Connection::Probe() {
  auto call = Transact(ProbeRequest(), Effect::kReads);
  const auto reply = co_await call;
  co_return reply.status();
}

rpc::Stream Connection::OpenStream(std::string_view method) {
  return client_->Open(current_->address, FullName(method), CallWith(current_->token, {}));
}

void Connection::Suspect(std::uint64_t generation, const std::string& cause) {
  if (generation != generation_ || searching_ || !ended_.ok()) return;
  Tell([cause](BackendListener& listener) { listener.OnDisconnected(cause); });
  Search();
}

absl::Status Connection::Expire(const std::string& cause) {
  if (ended_.ok()) {
    Tell([cause](BackendListener& listener) { listener.OnExpired(cause); });
    End(MakeError(Error::kSessionLost, cause));
  }
  return ended_;
}

Future<void> Connection::Close(std::vector<std::string> farewells) {
  const auto self = shared_from_this();
  End(MakeError(Error::kSessionLost, "the session with etcd is closed"));
  if (!client_) co_return absl::OkStatus();
  auto revoke = WithDeadline(loop(), Revoke(std::move(farewells)), loop().Now() + kFarewellTimeout,
                             absl::CancelledError());
  // If this fails the leases run out by themselves.
  static_cast<void>(co_await revoke);
  client_->Close();
  co_return absl::OkStatus();
}

// The first goes alone, so that the session can no longer write when its other records go.
Future<void> Connection::Revoke(std::vector<std::string> leases) {
  const auto self = shared_from_this();
  std::vector<Future<rpc::Reply>> calls;
  for (std::size_t i = 0; i < leases.size(); ++i) {
    auto call = Send(*current_, "Lease/LeaseRevoke", leases[i], Effect::kWrites, std::nullopt);
    if (i == 0) {
      static_cast<void>(co_await call);
    } else {
      calls.push_back(std::move(call));
    }
  }
  for (Future<rpc::Reply>& call : calls) static_cast<void>(co_await call);
  co_return absl::OkStatus();
}

void Connection::Tell(std::function<void(BackendListener&)> call) {
  loop().Post([listener = context_.listener, call = std::move(call)] {
    if (const auto alive = listener.lock()) call(*alive);
  });
}

// All members are asked at once, so that a silent one costs no time.
void Connection::Search() {
  searching_ = true;
  ++generation_;
  for (Member& member : members_) member.failure = absl::OkStatus();
  for (Member& member : members_) {
    TryMember(member, generation_, &member == current_ ? Duration::zero() : kHeadStart);
  }
}

Background Connection::TryMember(Member& member, std::uint64_t generation, Duration delay) {
  const auto self = shared_from_this();
  Backoff backoff(kRequestRetry);
  while (true) {
    static_cast<void>(co_await Sleep(loop(), delay));
    if (generation != generation_) break;
    const absl::Status examined = co_await Examine(member);
    if (generation != generation_) break;
    member.failure = examined;
    if (member.failure.ok()) {
      Adopt(member);
      break;
    }
    GiveUpIfHopeless();
    if (generation != generation_) break;
    delay = backoff.Next(loop());
  }
}

// Whether the member serves this session. It ends the session if the member has another history.
Future<void> Connection::Examine(Member& member) {
  const std::uint64_t generation = generation_;
  const std::int64_t known = history_.revision();
  auto probe =
      Send(member, "KV/Txn", ProbeRequest().SerializeAsString(), Effect::kReads, kProbeTimeout);
  auto reply = co_await probe;
  METASTORE_CO_CHECK(reply);
  // The socket may lead nowhere by now.
  if (reply->status.code == Code::kDeadlineExceeded && generation == generation_) {
    client_->Disconnect(member.address);
  }
  if (!reply->status.ok())
    co_return Explain(reply->status, member.address, Effect::kReads, opened_);
  pb::TxnReply answer;
  const absl::Status parsed = Parse(reply->message, answer, Effect::kReads);
  if (!parsed.ok() || generation != generation_) co_return parsed;
  if (const auto change = history_.Follow(answer.header(), known)) co_return Expire(*change);

  const History::Put witness = history_.last_put();
  if (witness.revision == 0) co_return absl::OkStatus();
  probe =
      Send(member, "KV/Txn", witness.Query().SerializeAsString(), Effect::kReads, kProbeTimeout);
  reply = co_await probe;
  METASTORE_CO_CHECK(reply);
  if (BlamesMember(reply->status))
    co_return Explain(reply->status, member.address, Effect::kReads, opened_);
  // A refusal shows nothing: the revision may have been compacted, or the role narrowed.
  if (!reply->status.ok() || !answer.ParseFromString(reply->message)) co_return absl::OkStatus();
  if (const auto change = witness.Check(answer)) co_return Expire(*change);
  co_return absl::OkStatus();
}

void Connection::Adopt(Member& member) {
  for (const Member& other : members_) {
    if (other.address != member.address) client_->Disconnect(other.address);
  }
  current_ = &member;
  searching_ = false;
  ++generation_;
  if (std::exchange(opened_, true)) {
    Tell([](BackendListener& listener) { listener.OnReconnected(); });
  }
  Release(absl::OkStatus());
}

void Connection::GiveUpIfHopeless() {
  if (opened_) {
    // The store's next session reads the credentials again.
    if (std::ranges::all_of(members_, IsRefusal, &Member::failure)) {
      Expire(MessageOf(current_->failure)).IgnoreError();
    }
  } else if (std::ranges::none_of(members_, &absl::Status::ok, &Member::failure)) {
    const auto refused = std::ranges::find_if(members_, IsRefusal, &Member::failure);
    End(refused == members_.end() ? current_->failure : refused->failure);
  }
}

void Connection::End(const absl::Status& why) {
  ended_.Update(why);
  ++generation_;
  Release(ended_);
}

void Connection::Release(const absl::Status& status) { waiting_.Complete(status); }

Future<void> Connection::LogIn(Member& member) {
  const auto self = shared_from_this();
  pb::LoginRequest request;
  request.set_name(context_.credentials.username);
  request.set_password(context_.credentials.password);
  auto call = client_->Call(member.address, FullName("Auth/Authenticate"),
                            request.SerializeAsString(), CallWith("", kLoginTimeout));
  const auto reply = co_await call;
  METASTORE_CO_CHECK(reply);
  // A cluster may turn passwords on later, and will ask for one then.
  if (Says(reply->status, "authentication is not enabled")) {
    member.token.clear();
    co_return absl::OkStatus();
  }
  if (!reply->status.ok())
    co_return Explain(reply->status, member.address, Effect::kReads, opened_);
  pb::LoginReply login;
  const absl::Status parsed = Parse(reply->message, login, Effect::kReads);
  member.token = login.token();
  ++logins_;
  co_return parsed;
}

Future<rpc::Reply> Connection::Send(Member& member, std::string method, std::string request,
                                    Effect effect, std::optional<Duration> timeout) {
  const auto self = shared_from_this();
  const bool has_password = !context_.credentials.username.empty();
  // Without a token, etcd would take a client certificate's name for the user.
  bool log_in = has_password && searching_ && member.token.empty();
  for (int renewals = 0;; ++renewals) {
    if (log_in) {
      const absl::Status logged_in = co_await LogIn(member);
      METASTORE_CO_CHECK(logged_in);
    }
    const std::string token = member.token;
    rpc::CallOptions options = CallWith(token, timeout);
    options.repeatable = effect == Effect::kReads;
    const bool keep_open = method == kKeepAliveMethod && member.is_proxy;
    auto call = keep_open ? AskOnOpenStream(
                                client_->Open(member.address, FullName(method), options), request)
                          : client_->Call(member.address, FullName(method), request, options);
    auto reply = co_await call;
    // Only a proxy is treated so, since a member counts each cancelled stream as a failed request.
    if (method == kKeepAliveMethod && !keep_open && reply.ok() && IsDroppedByProxy(*reply)) {
      member.is_proxy = true;
      log_in = false;
      continue;
    }
    if (!has_password || !reply.ok() || !WantsLogin(reply->status) || renewals >= 2) {
      co_return std::move(reply);
    }
    // Another call may have renewed it meanwhile.
    log_in = member.token == token;
  }
}

// Reads are linearizable unless they ask otherwise, so any one needs a quorum.
pb::Txn Connection::ProbeRequest() const {
  pb::Txn txn;
  txn.add_then()->mutable_range()->set_key(layout_.Key(kFlushPath));
  return txn;
}

}  // namespace metastore::internal::etcd
