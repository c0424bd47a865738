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
};

Future<Answered> Exchange(std::shared_ptr<EventLoop> loop, Endpoint endpoint, std::string command) {
  const std::chrono::seconds patience(endpoint.security.certificates ? 5 : 2);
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

}  // namespace metastore::internal::zk
