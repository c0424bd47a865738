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

// etcd gives one code to unlike errors. Its own clients tell them apart by these words too.
bool Says(const rpc::Status& status, std::string_view words) {
  return status.message.find(words) != std::string::npos;
}

bool WantsLogin(const rpc::Status& status) {
  return Says(status, "invalid auth token") || Says(status, "revision of auth store is old") ||
         Says(status, "user name is empty");
}

// Whether another member may do better.
bool BlamesMember(const rpc::Status& status) {
  return (status.code == Code::kUnavailable && !Says(status, "leader changed")) ||
         status.code == Code::kCancelled || status.code == Code::kDeadlineExceeded;
}

// Whether the request was turned away before it reached the cluster's log.
bool WasNotProposed(const rpc::Status& status) {
  return status.sent == 0 || Says(status, "etcdserver: no leader") ||
         Says(status, "proposal dropped") || Says(status, "too many requests");
}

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

absl::Status Unreadable(Effect effect) {
  return MakeError(effect == Effect::kWrites ? Error::kOutcomeUnknown : Error::kInternal,
                   "etcd sent a reply that cannot be read");
}

}  // namespace

absl::Status Explain(const rpc::Status& status, const std::string& address, Effect effect,
                     bool opened) {
  if (status.ok()) return absl::OkStatus();
  const auto error = [&](Error kind, std::string_view what) {
    return MakeError(kind, fmt::format("etcd at {} {}", address, what));
  };
  if (Says(status, "authentication failed")) {
    return error(Error::kUnauthenticated, "refused the username or password");
  }
  if (Says(status, "user name is empty")) {
    return error(Error::kUnauthenticated, "asks for a username and password; none are set for it");
  }
  if (Says(status, "lease not found")) return error(Error::kSessionLost, "has expired the lease");
  if (Says(status, "database space exceeded")) {
    // etcd reports this both before and after it applies the write that crosses the quota.
    return error(effect == Effect::kWrites ? Error::kOutcomeUnknown : Error::kOverloaded,
                 "is over its storage quota; compact it, defragment it and disarm its alarm");
  }

  absl::Status plain = rpc::ToError(status, "etcd at " + address);
  // A member that dies during a handshake looks like one that refuses it, and ours has passed one.
  const bool broke_off = opened && status.code == Code::kUnavailable;
  const bool passing = broke_off || ErrorOf(plain) == Error::kUnavailable ||
                       status.code == Code::kUnknown || status.code == Code::kInternal ||
                       Says(status, "too many requests") || Says(status, "has been compacted");
  if (WantsLogin(status)) return MakeError(Error::kUnavailable, MessageOf(plain));
  if (!passing) return plain;
  const bool harmless = effect == Effect::kReads || WasNotProposed(status);
  return MakeError(harmless ? Error::kUnavailable : Error::kOutcomeUnknown, MessageOf(plain));
}

bool IsWorthSplitting(const absl::Status& error) {
  const Error kind = ErrorOf(error);
  return kind == Error::kPermissionDenied || kind == Error::kInvalidArgument ||
         kind == Error::kOverloaded;
}

absl::Status Parse(const std::string& bytes, google::protobuf::MessageLite& reply, Effect effect) {
  return reply.ParseFromString(bytes) ? absl::OkStatus() : Unreadable(effect);
}

Connection::Connection(BackendContext context)
    : context_(std::move(context)), layout_(context_.url.path) {
  for (const HostPort& host : context_.url.hosts) members_.emplace_back().address = host.ToString();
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
  return waiting_.emplace_back().future();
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
  const int expected = txn.then_size();
  auto call = Call("KV/Txn", txn.SerializeAsString(), effect);
  const auto bytes = co_await call;
  METASTORE_CO_CHECK(bytes);
  pb::TxnReply reply;
  const absl::Status parsed = Parse(*bytes, reply, effect);
  METASTORE_CO_CHECK(parsed);
  if (reply.replies_size() != expected) co_return Unreadable(effect);
  revision_ = std::max(revision_, reply.header().revision());
  co_return std::move(reply);
}

Future<void> Connection::Probe() {
  auto call = Call("KV/Txn", ProbeRequest(), Effect::kReads);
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

Future<void> Connection::Close(std::string farewell) {
  const auto self = shared_from_this();
  End(MakeError(Error::kSessionLost, "the session with etcd is closed"));
  if (!client_) co_return absl::OkStatus();
  if (!farewell.empty()) {
    auto revoke = WithDeadline(
        loop(), Send(*current_, "Lease/LeaseRevoke", std::move(farewell), Effect::kWrites, {}),
        loop().Now() + kFarewellTimeout, absl::CancelledError());
    // If this fails the lease runs out by itself.
    static_cast<void>(co_await revoke);
  }
  client_->Close();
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
    Court(member, generation_, &member == current_ ? Duration::zero() : kHeadStart).Detach();
  }
}

Future<void> Connection::Court(Member& member, std::uint64_t generation, Duration delay) {
  const auto self = shared_from_this();
  Backoff backoff(50ms, 400ms);
  while (true) {
    static_cast<void>(co_await Sleep(loop(), delay));
    if (generation != generation_) break;
    auto probe = Send(member, "KV/Txn", ProbeRequest(), Effect::kReads, kProbeTimeout);
    const auto reply = co_await probe;
    if (generation != generation_) break;

    member.failure = reply.ok() ? Explain(reply->status, member.address, Effect::kReads, opened_)
                                : reply.status();
    if (member.failure.ok()) {
      Adopt(member);
      break;
    }
    // The socket may lead nowhere by now.
    if (reply.ok() && reply->status.code == Code::kDeadlineExceeded) {
      client_->Disconnect(member.address);
    }
    GiveUpIfHopeless();
    if (generation != generation_) break;
    delay = backoff.Next(loop());
  }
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

void Connection::Release(const absl::Status& status) {
  for (Promise<void>& waiter : std::exchange(waiting_, {})) waiter.Set(status);
}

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
  if (Says(reply->status, "authentication is not enabled")) co_return absl::OkStatus();
  if (!reply->status.ok())
    co_return Explain(reply->status, member.address, Effect::kReads, opened_);
  pb::LoginReply login;
  const absl::Status parsed = Parse(reply->message, login, Effect::kReads);
  member.token = login.token();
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
    auto call = client_->Call(member.address, FullName(method), request, options);
    auto reply = co_await call;
    if (!has_password || !reply.ok() || !WantsLogin(reply->status) || renewals == 2) {
      co_return std::move(reply);
    }
    // Another call may have renewed it meanwhile.
    log_in = member.token == token;
  }
}

// Reads are linearizable unless they ask otherwise, so any one needs a quorum.
std::string Connection::ProbeRequest() const {
  pb::Txn txn;
  txn.add_then()->mutable_range()->set_key(layout_.Key(kFlushPath));
  return txn.SerializeAsString();
}

}  // namespace metastore::internal::etcd
