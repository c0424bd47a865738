#include "backends/oxia/router.h"

#include <fmt/core.h>
#include <oxia.pb.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/text.h"

namespace metastore::internal::oxia {
namespace {

namespace pb = wire::oxia;
using namespace std::chrono_literals;

// Servers with different tables can point at each other.
constexpr int kMaxRedirects = 3;
// How long one of several servers gets to send its table.
constexpr Duration kTableTimeout = 2s;
// How long a server that leads nothing any more gets to answer what it was asked.
constexpr Duration kDrainTime = 500ms;

absl::Status Stopped() { return MakeError(Error::kSessionLost, "the session is closed"); }

absl::Status ChangingLeaders(const Shard& shard) {
  return MakeError(Error::kUnavailable, fmt::format("shard {} is changing leaders", shard.id));
}

std::string EmptyWrite(const Shard& shard) {
  pb::WriteRequest request;
  request.set_shard(shard.id);
  return request.SerializeAsString();
}

void DoubtLeader(Shard& shard) {
  shard.proven = false;
  shard.confirmed = false;
  ++shard.doubts;
}

// `address` has committed a write that was sent when the shard had `doubts`.
void NoteCommit(Shard& shard, const std::string& address, std::uint64_t doubts) {
  if (address != shard.leader) {
    DoubtLeader(shard);
  } else if (doubts == shard.doubts) {
    shard.proven = true;
  }
}

// The session that a new shard has from those that it replaces, if they agree on one.
std::optional<std::int64_t> InheritedSession(const std::vector<ShardPtr>& before,
                                             const HashRange& hashes) {
  std::optional<std::int64_t> session;
  for (const ShardPtr& parent : before) {
    if (!parent->hashes.Overlaps(hashes)) continue;
    if (!parent->session || (session && session != parent->session)) return std::nullopt;
    session = parent->session;
  }
  return session;
}

}  // namespace

Router::Router(BackendContext context)
    : context_(std::move(context)),
      namespace_(context_.url.path.empty() ? "default" : context_.url.path.substr(1)) {}

Future<void> Router::Connect() {
  if (stopped_) return Future<void>::Ready(Stopped());
  Credentials credentials = context_.credentials;
  const auto tls = context_.url.parameters.find("tls");
  credentials.tls |= tls != context_.url.parameters.end() && tls->second == "true";
  auto client = rpc::Client::Make(credentials, context_.log);
  if (!client.ok()) return Future<void>::Ready(client.status());
  client_ = *std::move(client);
  Future<void> connected = connected_.future();
  Track(Follow());
  return connected;
}

// Reads the table from one server after another, for as long as each lasts.
Future<void> Router::Follow() {
  const auto self = shared_from_this();
  Backoff backoff(kRequestRetry);
  std::size_t failures = 0;
  for (std::size_t turn = 0; !stopped_; ++turn) {
    const std::vector<std::string> servers = KnownServers();
    const std::string& address = servers[turn % servers.size()];
    absl::Status status = co_await FollowAt(address);
    if (ErrorOf(status) == Error::kUnsupported && shards_.empty() && !legacy_) {
      legacy_ = true;
      status = co_await FollowAt(address);
      legacy_ = !shards_.empty();
    }
    failures = status.ok() ? 0 : failures + 1;
    if (status.ok()) backoff.Reset();
    const bool all_failed = failures >= servers.size();

    if (connected_.pending()) {
      if (!all_failed && ErrorOf(status) == Error::kUnavailable) continue;
      connected_.Set(status);
      break;
    }
    if (all_failed && !std::exchange(disconnected_, true)) {
      Report([cause = MessageOf(status)](auto& listener) { listener.OnDisconnected(cause); });
    }
    (co_await Pause(backoff.Next(loop()))).IgnoreError();
  }
  co_return absl::OkStatus();
}

// Succeeds if the server gave at least one table before its stream ended.
Future<void> Router::FollowAt(std::string address) {
  pb::AssignmentsRequest request;
  request.set_namespace_name(namespace_);
  table_stream_ = client_->Listen(address, Method("GetShardAssignments"),
                                  request.SerializeAsString(), rpc::CallOptions());
  Timer patience(loop());
  patience.After(kTableTimeout, [this] { Refresh(); });
  bool served = false;
  while (true) {
    const auto message = co_await table_stream_->Read();
    if (stopped_) co_return Stopped();
    if (!*message) break;
    const auto table = ParseAssignments(**message, namespace_);
    if (!table.ok() && served) continue;
    METASTORE_CO_CHECK(table);
    served = true;
    patience.Cancel();
    Adopt(*table);
    connected_.Set(absl::OkStatus());
    if (std::exchange(disconnected_, false)) {
      Report([](BackendListener& listener) { listener.OnReconnected(); });
    }
  }
  // The whole cluster may have been stopped, and an idle connection would not show it.
  if (served && table_stream_->status().code != rpc::Code::kCancelled) {
    for (const ShardPtr& shard : shards_) DoubtLeader(*shard);
  }
  co_return served ? absl::OkStatus() : Diagnose(table_stream_->status(), address).error;
}

std::vector<std::string> Router::KnownServers() const {
  std::vector<std::string> servers;
  const auto add = [&](const std::string& address) {
    if (!address.empty() && std::ranges::count(servers, address) == 0) servers.push_back(address);
  };
  for (const HostPort& host : context_.url.hosts) add(host.ToString());
  for (const ShardPtr& shard : shards_) add(shard->assigned);
  return servers;
}

void Router::Refresh() {
  if (table_stream_ && KnownServers().size() > 1) table_stream_->Cancel();
}

void Router::Adopt(const std::vector<Assignment>& table) {
  const std::vector<ShardPtr> before = std::exchange(shards_, {});
  std::map<std::int64_t, ShardPtr> left_over;
  for (const ShardPtr& shard : before) left_over[shard->id] = shard;

  for (const Assignment& assignment : table) {
    ShardPtr shard;
    if (auto known = left_over.extract(assignment.shard)) {
      shard = std::move(known.mapped());
    } else {
      shard = std::make_shared<Shard>();
      shard->id = assignment.shard;
      shard->session = InheritedSession(before, assignment.hashes);
    }
    shard->hashes = assignment.hashes;
    shard->assigned = assignment.leader;
    SetLeader(*shard, assignment.leader);
    shards_.push_back(std::move(shard));
  }
  for (const auto& [id, shard] : left_over) {
    context_.log.Info(fmt::format("Oxia has replaced shard {}", id));
    shard->retired = true;
    SetLeader(*shard, "");
  }
  WakeSleepers();
}

void Router::SetLeader(Shard& shard, std::string leader) {
  if (shard.leader == leader) return;
  DoubtLeader(shard);
  shard.idle_streams.clear();
  std::string previous = std::exchange(shard.leader, std::move(leader));
  if (!previous.empty()) DropIfUnused(std::move(previous));
  WakeSleepers();
}

// A server that lost its shards because it froze would keep our calls open for a long time.
void Router::DropIfUnused(std::string address) {
  loop().PostAt(loop().Now() + kDrainTime, [weak = weak_from_this(), address = std::move(address)] {
    const auto self = weak.lock();
    const auto led = [&](const ShardPtr& shard) { return shard->leader == address; };
    if (self && std::ranges::none_of(self->shards_, led)) self->client_->Disconnect(address);
  });
}

std::size_t Router::IndexOf(std::uint32_t hash) const {
  const auto found = std::ranges::lower_bound(
      shards_, hash, {}, [](const ShardPtr& shard) { return shard->hashes.last; });
  return static_cast<std::size_t>(found - shards_.begin());
}

std::string Router::Method(std::string_view name) const {
  return fmt::format("/{}.OxiaClient/{}",
                     legacy_ ? "io.streamnative.oxia.proto" : "io.oxia.proto.v1", name);
}

absl::Status Router::CheckUsable(const Shard& shard, bool closing) const {
  if (stopped_ && !closing) return Stopped();
  if (!ended_.ok() && !closing) return ended_;
  if (!shard.leader.empty()) return absl::OkStatus();
  return MakeError(Error::kUnavailable,
                   fmt::format("shard {} of namespace {} {}", shard.id, Quote(namespace_),
                               shard.retired ? "was split" : "has no leader"));
}

absl::Status Router::End(std::string_view cause) {
  if (!ended_.ok()) return ended_;
  ended_ = MakeError(Error::kSessionLost, cause);
  for (const ShardPtr& shard : shards_) DoubtLeader(*shard);
  Report([cause = std::string(cause)](BackendListener& listener) { listener.OnExpired(cause); });
  return ended_;
}

Future<void> Router::Confirm(ShardPtr shard) {
  for (int attempt = 0; check_ && !shard->confirmed; ++attempt) {
    if (attempt > kMaxRedirects) co_return ChangingLeaders(*shard);
    const std::uint64_t doubts = shard->doubts;
    const absl::Status checked = co_await check_(shard);
    METASTORE_CO_CHECK(checked);
    if (doubts == shard->doubts) shard->confirmed = true;
  }
  co_return absl::OkStatus();
}

Failure Router::Learn(Shard& shard, const std::string& address, const rpc::Status& status) {
  Failure failure = Diagnose(status, address);
  // A server that dies during a handshake looks like one that refuses it, and ours has passed one.
  if (status.code == rpc::Code::kUnavailable) {
    failure.error = MakeError(Error::kUnavailable, MessageOf(failure.error));
  }
  // A token that is no longer accepted ends the session, because the next one reads it anew.
  if (check_ && status.code == rpc::Code::kUnauthenticated) {
    failure.error = End(MessageOf(failure.error));
  }
  if (shard.leader == address) {
    if (ErrorOf(failure.error) == Error::kUnavailable) DoubtLeader(shard);
    // A hint may be older than the table, so it is trusted only until it fails.
    SetLeader(shard, failure.leader.empty() ? shard.assigned : failure.leader);
  }
  return failure;
}

absl::Status Router::Explain(Shard& shard, const std::string& address, const rpc::Status& status) {
  return Learn(shard, address, status).error;
}

Future<std::string> Router::Ask(ShardPtr shard, std::string_view method, std::string request,
                                AskOptions options) {
  const auto self = shared_from_this();
  rpc::CallOptions call;
  call.repeatable = true;
  call.timeout = options.timeout;
  const bool reads = method == "Read" || method == "List";
  for (int redirects = 0;; ++redirects) {
    if (!shard->confirmed && !options.closing && !options.confirming) {
      const absl::Status confirmed = co_await Confirm(shard);
      METASTORE_CO_CHECK(confirmed);
    }
    const absl::Status usable = CheckUsable(*shard, options.closing);
    METASTORE_CO_CHECK(usable);
    const std::string address = shard->leader;
    const std::uint64_t doubts = shard->doubts;
    Future<rpc::Reply> answer = client_->Call(address, Method(method), request, call);
    std::optional<Future<rpc::Reply>> proof;
    if (options.prove_leadership || (reads && !shard->proven && !options.closing)) {
      proof = client_->Call(address, Method("Write"), EmptyWrite(*shard), call);
    }
    auto reply = co_await answer;
    if (proof && reply->status.ok()) {
      const auto proven = co_await std::move(*proof);
      reply->status = proven->status;
    }
    if (reply->status.ok()) {
      if (proof || method == "Write") NoteCommit(*shard, address, doubts);
      co_return std::move(reply->message);
    }
    const Failure failure = Learn(*shard, address, reply->status);
    if (shard->leader == address || redirects == kMaxRedirects) co_return failure.error;
    if (options.once && !failure.refused) co_return failure.error;
  }
}

// A stream carries one request at a time. An error ends the whole stream without saying which
// request it was for, so with two in flight "not the leader" could not be trusted for either.
rpc::Stream Router::TakeWriteStream(Shard& shard) {
  if (!shard.idle_streams.empty()) {
    rpc::Stream stream = std::move(shard.idle_streams.back());
    shard.idle_streams.pop_back();
    return stream;
  }
  rpc::CallOptions options;
  options.metadata = {{"shard-id", std::to_string(shard.id)}, {"namespace", namespace_}};
  return client_->Open(shard.leader, Method("WriteStream"), options);
}

Future<std::string> Router::Write(ShardPtr shard, std::string request) {
  const auto self = shared_from_this();
  for (int redirects = 0;; ++redirects) {
    if (!shard->confirmed) {
      const absl::Status confirmed = co_await Confirm(shard);
      METASTORE_CO_CHECK(confirmed);
    }
    const absl::Status usable = CheckUsable(*shard);
    METASTORE_CO_CHECK(usable);
    const std::string address = shard->leader;
    const std::uint64_t doubts = shard->doubts;
    const bool reused = !shard->idle_streams.empty();
    rpc::Stream stream = TakeWriteStream(*shard);
    const std::size_t sent_before = reused ? stream.status().sent : 0;
    stream.Write(request);
    auto reply = co_await stream.Read();
    if (*reply) {
      NoteCommit(*shard, address, doubts);
      if (shard->leader == address) shard->idle_streams.push_back(std::move(stream));
      co_return **std::move(reply);
    }

    const rpc::Status status = stream.status();
    const Failure failure = Learn(*shard, address, status);
    shard->idle_streams.clear();
    if (status.sent > sent_before && !failure.refused) {
      co_return MakeError(Error::kOutcomeUnknown,
                          "the write may have been applied: " + MessageOf(failure.error));
    }
    const bool worth_retrying = reused || shard->leader != address;
    if (!worth_retrying || redirects == kMaxRedirects) co_return failure.error;
  }
}

Future<void> Router::Barrier(ShardPtr shard) {
  const auto reply = co_await Ask(shard, "Write", EmptyWrite(*shard), AskOptions());
  co_return reply.status();
}

Future<void> Router::Prove(ShardPtr shard, bool fresh) {
  if (shard->proven && shard->confirmed && !fresh) co_return absl::OkStatus();
  const absl::Status committed = co_await Barrier(shard);
  if (!committed.ok() || shard->proven) co_return committed;
  co_return ChangingLeaders(*shard);
}

absl::StatusOr<rpc::Stream> Router::Listen(const Shard& shard, std::string_view method,
                                           std::string request) {
  if (absl::Status usable = CheckUsable(shard); !usable.ok()) return usable;
  rpc::CallOptions options;
  options.repeatable = true;
  return client_->Listen(shard.leader, Method(method), std::move(request), options);
}

Future<void> Router::Pause(Duration delay) {
  if (stopped_) return Future<void>::Ready(Stopped());
  const std::uint64_t id = next_sleeper_++;
  Sleeper& sleeper = sleepers_.try_emplace(id, loop()).first->second;
  sleeper.timer.After(delay,
                      [this, id] { sleepers_.extract(id).mapped().promise.Set(absl::OkStatus()); });
  return sleeper.promise.future();
}

void Router::WakeSleepers() {
  for (auto& [id, sleeper] : sleepers_) {
    sleeper.promise.Set(stopped_ ? Stopped() : absl::OkStatus());
  }
  sleepers_.clear();
}

void Router::Report(std::function<void(BackendListener&)> report) {
  loop().Post([self = shared_from_this(), report = std::move(report)] {
    const auto listener = self->context_.listener.lock();
    if (listener && !self->stopped_) report(*listener);
  });
}

void Router::Track(Future<void> background) {
  std::erase_if(background_, [](const Future<void>& each) { return each.ready(); });
  background_.push_back(std::move(background));
}

void Router::Stop() {
  stopped_ = true;
  connected_.Set(Stopped());
  WakeSleepers();
}

Future<void> Router::Close() {
  if (client_) client_->Close();
  return AllOf(std::exchange(background_, {}));
}

}  // namespace metastore::internal::oxia
