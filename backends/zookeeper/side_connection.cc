#include "backends/zookeeper/side_connection.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "backends/zookeeper/syntax.h"

namespace metastore::internal::zk {
namespace {

// The connection pings at each tick, and gives up after two thirds of its timeout in silence.
constexpr int kTicksPerTimeout = 6;
constexpr int kMaxSilentTicks = 4;

absl::Status Broken(std::string_view cause) { return MakeError(Error::kUnavailable, cause); }
absl::Status Malformed() { return Broken("sent a malformed reply"); }

}  // namespace

SideConnection::SideConnection(EventLoop& loop, Handlers handlers)
    : loop_(loop), handlers_(std::move(handlers)), stream_(loop, StreamHandlers()), timer_(loop) {}

SideConnection::~SideConnection() {
  handlers_.on_end = nullptr;
  Close();
}

Stream::Handlers SideConnection::StreamHandlers() {
  Stream::Handlers handlers;
  handlers.on_input = [this](std::string_view& unread) { OnInput(unread); };
  handlers.on_end = [this](const absl::Status& cause) { End(cause); };
  return handlers;
}

Future<void> SideConnection::Open(const Endpoint& endpoint, Duration session_timeout) {
  Future<void> opened = opened_.future();
  name_ = endpoint.address.ToString();
  digests_ = {endpoint.digest, endpoint.extra_digest};
  timeout_ = session_timeout;
  timer_.After(timeout_ / kTicksPerTimeout, [this] { OnTimer(); });
  Send(wire::EncodeHandshake(static_cast<std::int32_t>(timeout_ / std::chrono::milliseconds(1))));
  stream_.Open(endpoint);
  return opened;
}

wire::Xid SideConnection::NextXid() {
  last_xid_ = last_xid_ % std::numeric_limits<wire::Xid>::max() + 1;
  return last_xid_;
}

// A failure ends the connection, so a watch that could not be set is set on the next one. The
// exception is a read or a barrier that the server has throttled: a new session would add to its
// load.
template <typename T, typename Decode>
Future<T> SideConnection::Request(wire::Xid xid, std::string_view frame, Decode decode,
                                  bool may_shed) {
  if (!ended_.ok()) return Future<T>::Ready(ended_);
  Promise<T> promise;
  Future<T> future = promise.future();
  auto complete = [this, decode = std::move(decode), may_shed,
                   promise = std::move(promise)](const wire::Reply* reply) mutable {
    if (reply == nullptr) {
      promise.Set(ended_);
      return ended_;
    }
    Result<T> result = decode(*reply);
    if (!result.ok() && !(reply->code == Code::kThrottled && may_shed)) return StatusOf(result);
    promise.Set(std::move(result));
    return absl::OkStatus();
  };
  pending_.push_back({xid, std::move(complete)});
  Send(frame);
  return future;
}

Future<void> SideConnection::Barrier() {
  const wire::Xid xid = NextXid();
  return Request<void>(xid, wire::EncodeBarrier(xid), [](const wire::Reply& reply) {
    if (reply.code != Code::kOk) return ToStatus(reply.code, "/");
    const auto results = wire::DecodeResults(reply.body, 1);
    return results ? BarrierStatus(results->front().code) : Malformed();
  });
}

Future<std::vector<Node>> SideConnection::Read(Query query, std::span<const std::string> paths) {
  if (query == Query::kDescendants || query == Query::kWatchedChildren) {
    std::vector<Future<Node>> reads;
    reads.reserve(paths.size());
    for (const std::string& path : paths) reads.push_back(ReadAlone(query, path));
    return Collect(std::move(reads));
  }
  auto decode = [count = paths.size()](const wire::Reply& reply) -> Result<std::vector<Node>> {
    if (reply.code != Code::kOk) return ToStatus(reply.code, "/");
    auto nodes = wire::DecodeResults(reply.body, count);
    if (!nodes) return Malformed();
    return *std::move(nodes);
  };
  const wire::Xid xid = NextXid();
  return Request<std::vector<Node>>(xid, wire::EncodeRead(xid, query, paths), decode);
}

Future<Node> SideConnection::ReadAlone(Query query, const std::string& path) {
  auto decode = [this, query, path](const wire::Reply& reply) -> Result<Node> {
    if (IsAboutSession(reply.code)) return ToStatus(reply.code, "/");
    auto node = wire::DecodeReadAlone(query, reply);
    if (!node) return Malformed();
    if (query == Query::kWatchedChildren) handlers_.on_listing(path, *node);
    return *std::move(node);
  };
  const wire::Xid xid = NextXid();
  return Request<Node>(xid, wire::EncodeReadAlone(xid, query, path), std::move(decode));
}

// The requests leave in one write, and only the last has a future.
Future<std::vector<Connection::AclReply>> SideConnection::ReadAcls(
    std::span<const std::string> paths) {
  using Replies = std::vector<Connection::AclReply>;
  if (!ended_.ok()) return Future<Replies>::Ready(ended_);
  const auto replies = std::make_shared<Replies>();
  const auto note = [replies](const wire::Reply* reply) {
    if (reply == nullptr) return absl::OkStatus();
    if (IsAboutSession(reply->code)) return ToStatus(reply->code, "/");
    std::optional<std::vector<Acl>> acl = std::vector<Acl>();
    if (reply->code == Code::kOk) acl = wire::DecodeAcl(reply->body);
    if (!acl) return Malformed();
    replies->push_back({reply->code, *std::move(acl)});
    return absl::OkStatus();
  };
  std::string frames;
  for (const std::string& path : paths.first(paths.size() - 1)) {
    pending_.push_back({NextXid(), note});
    frames += wire::EncodeReadAcl(last_xid_, path);
  }
  const wire::Xid xid = NextXid();
  frames += wire::EncodeReadAcl(xid, paths.back());
  const auto conclude = [replies, note](const wire::Reply& reply) -> Result<Replies> {
    if (absl::Status noted = note(&reply); !noted.ok()) return noted;
    return std::move(*replies);
  };
  return Request<Replies>(xid, frames, conclude);
}

Future<void> SideConnection::Watch(std::string_view path) {
  const wire::Xid xid = NextXid();
  const auto decode = [](const wire::Reply& reply) {
    if (reply.code != Code::kMarshallingError) return ToStatus(reply.code, "/");
    return MakeError(Error::kUnsupported,
                     "has no recursive watches; take WatchManagerOptimized out of its "
                     "watchManagerName");
  };
  return Request<void>(xid, wire::EncodeWatch(xid, path), decode, /*may_shed=*/false);
}

void SideConnection::Unwatch(std::string_view path) {
  if (opened_.pending() || !ended_.ok()) return;
  const wire::Xid xid = NextXid();
  // The only likely error is that there was no such watch.
  pending_.push_back({xid, [](const wire::Reply* /*reply*/) { return absl::OkStatus(); }});
  Send(wire::EncodeUnwatch(xid, path));
}

void SideConnection::Close() {
  if (ended_.ok() && session_ != 0) Send(wire::EncodeClose(NextXid()));
  End(Broken("the connection is closed"));
}

Future<void> SideConnection::Finish() {
  if (!ended_.ok()) return Succeeded();
  Future<void> finished = finished_.future();
  const wire::Xid xid = NextXid();
  pending_.push_back({xid, [](const wire::Reply* /*reply*/) { return absl::OkStatus(); }});
  Send(wire::EncodeClose(xid));
  return finished;
}

void SideConnection::OnInput(std::string_view& unread) {
  silent_ticks_ = 0;
  std::string_view frame;
  while (ended_.ok()) {
    const wire::Framing framing = wire::TakeFrame(unread, frame);
    if (framing == wire::Framing::kPartial) break;
    if (framing == wire::Framing::kMalformed) return End(Malformed());
    const absl::Status handled = opened_.pending() ? OnHandshake(frame) : OnFrame(frame);
    if (!handled.ok()) return End(handled);
  }
}

absl::Status SideConnection::OnHandshake(std::string_view frame) {
  const auto handshake = wire::DecodeHandshake(frame);
  if (!handshake) return Malformed();
  session_ = handshake->session;
  timeout_ = std::chrono::milliseconds(handshake->timeout_ms);
  for (const std::string& digest : digests_) {
    if (!digest.empty()) Send(wire::EncodeDigestAuth(digest));
  }
  opened_.Set(absl::OkStatus());
  return absl::OkStatus();
}

absl::Status SideConnection::OnFrame(std::string_view frame) {
  const auto reply = wire::DecodeReply(frame);
  if (!reply) return Malformed();
  last_zxid_ = std::max(last_zxid_, reply->zxid);
  if (reply->xid == wire::kPingXid || reply->xid == wire::kAuthXid) {
    return ToStatus(reply->code, "/");
  }
  if (reply->xid == wire::kEventXid) {
    const auto notification = wire::DecodeNotification(reply->body);
    if (!notification) return Malformed();
    if (notification->type && handlers_.on_change) {
      handlers_.on_change(*notification->type, notification->path);
    }
    return absl::OkStatus();
  }
  if (pending_.empty() || pending_.front().xid != reply->xid) return Malformed();
  // It leaves the queue first, since a handler may end the connection.
  Pending request = std::move(pending_.front());
  pending_.pop_front();
  absl::Status status = request.complete(&*reply);
  if (!status.ok()) {
    End(status);
    request.complete(nullptr).IgnoreError();
  }
  return status;
}

void SideConnection::OnTimer() {
  if (++silent_ticks_ > kMaxSilentTicks) return End(Broken("stopped answering"));
  timer_.After(timeout_ / kTicksPerTimeout, [this] { OnTimer(); });
  if (!opened_.pending()) Send(wire::EncodePing());
}

void SideConnection::End(const absl::Status& cause) {
  if (!ended_.ok()) return;
  // What befalls this session says nothing of the store's, so almost any cause is worth a retry.
  const bool lasting =
      ErrorOf(cause) == Error::kUnsupported || ErrorOf(cause) == Error::kUnauthenticated;
  const Error kind = lasting ? ErrorOf(cause) : Error::kUnavailable;
  ended_ = MakeError(kind, fmt::format("{}: {}", name_, MessageOf(cause)));
  timer_.Cancel();
  stream_.Close();
  if (handlers_.on_end) handlers_.on_end();
  opened_.Set(ended_);
  finished_.Set(absl::OkStatus());
  for (Pending& request : std::exchange(pending_, {})) request.complete(nullptr).IgnoreError();
}

}  // namespace metastore::internal::zk
