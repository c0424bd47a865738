#include "backends/zookeeper/version.h"

#include <utility>

#include "backends/zookeeper/stream.h"
#include "core/async.h"

namespace metastore::internal::zk {
namespace {

constexpr std::size_t kMaxAnswerBytes = 16 << 20;

struct Answered {
  std::string text;
  absl::Status end;  // why the connection ended
  bool turned_away = false;
};

Future<Answered> Exchange(std::shared_ptr<EventLoop> loop, Endpoint endpoint, std::string command,
                          Duration patience = std::chrono::seconds(2)) {
  if (endpoint.security.certificates) patience += std::chrono::seconds(3);
  Answered answered;
  Signal done(*loop);
  Stream::Handlers handlers;
  handlers.on_input = [&](std::string_view& unread) {
    answered.text.append(unread);
    unread.remove_prefix(unread.size());
    if (answered.text.size() > kMaxAnswerBytes) done.Notify();
  };
  handlers.on_end = [&](const absl::Status& cause) {
    answered.end = cause;
    done.Notify();
  };
  Stream stream(*loop, std::move(handlers));
  // A login needs a session.
  endpoint.security.identity = nullptr;
  stream.Write(command);
  stream.Open(endpoint);
  const absl::Status ended = co_await done.Wait(loop->Now() + patience);
  METASTORE_CO_CHECK(ended);
  answered.turned_away = stream.turned_away();
  co_return answered;
}

}  // namespace

Future<std::string> AskServer(std::shared_ptr<EventLoop> loop, Endpoint endpoint,
                              std::string command) {
  Result<Answered> answered = co_await Exchange(loop, endpoint, command);
  METASTORE_CO_CHECK(answered);
  co_return std::move(answered->text);
}

std::string ParseServerVersion(std::string_view reply) {
  constexpr std::string_view kLead = "Zookeeper version: ";
  const std::size_t lead = reply.find(kLead);
  if (lead == std::string_view::npos) return "";
  reply.remove_prefix(lead + kLead.size());
  return std::string(reply.substr(0, reply.find_first_not_of("0123456789.")));
}

bool IsKeeper(std::string_view reply) { return reply.starts_with("ClickHouse Keeper"); }

Future<std::string> AskServerVersion(std::shared_ptr<EventLoop> loop, Endpoint endpoint) {
  const std::string command = "srvr";
  const Result<std::string> reply = co_await AskServer(loop, endpoint, command);
  METASTORE_CO_CHECK(reply);
  co_return ParseServerVersion(*reply);
}

Future<bool> TakesOnlyTls(std::shared_ptr<EventLoop> loop, HostPort address) {
  Endpoint endpoint;
  endpoint.address = address;
  endpoint.name = address.host;
  // A plain port answers this even without a quorum. A TLS port waits for five bytes.
  const std::string command = "srvr\n";
  const Result<Answered> plain = co_await Exchange(loop, endpoint, command);
  constexpr char kTlsAlert = 21;
  if (!plain.ok() || (!plain->text.empty() && plain->text[0] != kTlsAlert)) co_return false;

  // With no one to trust, the handshake ends as soon as the server has shown a certificate.
  Access access;
  access.tls.emplace().system_roots = false;
  endpoint.security = *Security::Make(access, loop, Log());
  const Result<Answered> secure = co_await Exchange(loop, endpoint, command);
  co_return secure.ok() && ErrorOf(secure->end) == Error::kUnauthenticated;
}

// A plain port takes four bytes for the length of a request, finds it absurd, and hangs up. TLS
// cannot judge a record by fewer than five.
//
// The first connection rules out a proxy that hangs up after a while. The second rules out a server
// that is full, which hangs up before the fourth byte. That byte goes on the connection that has
// waited, since a full server may admit one connection and not the next.
Future<bool> TakesNoTls(std::shared_ptr<EventLoop> loop, HostPort address) {
  constexpr std::string_view kFour = "\x16\x03\x01\x02";
  constexpr Duration kToHangUp = milliseconds(500);
  Endpoint endpoint;
  endpoint.address = address;
  const std::string four(kFour);
  const Result<Answered> judged = co_await Exchange(loop, endpoint, four, kToHangUp);
  if (!judged.ok() || !judged->turned_away) co_return false;

  Signal done(*loop);
  Stream::Handlers handlers;
  handlers.on_input = [&](std::string_view& /*unread*/) { done.Notify(); };
  handlers.on_end = [&](const absl::Status& /*cause*/) { done.Notify(); };
  Stream stream(*loop, std::move(handlers));
  stream.Write(kFour.substr(0, 3));
  stream.Open(endpoint);
  const absl::Status early = co_await done.Wait(loop->Now() + milliseconds(750));
  if (early.ok()) co_return false;
  stream.Write(kFour.substr(3));
  const absl::Status ended = co_await done.Wait(loop->Now() + kToHangUp);
  co_return ended.ok() && stream.turned_away();
}

}  // namespace metastore::internal::zk
