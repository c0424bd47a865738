#include "backends/zookeeper/syntax.h"

#include <arpa/inet.h>
#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "core/credentials.h"
#include "core/text.h"

namespace metastore::internal::zk {
namespace {

constexpr auto kNone = std::string_view::npos;

// TakeUntil, from the other end.
std::string_view TakeLast(std::string_view& text, char separator) {
  const std::size_t at = text.rfind(separator);
  const std::string_view taken = text.substr(at == kNone ? 0 : at + 1);
  text = text.substr(0, at == kNone ? 0 : at);
  return Trim(taken);
}

// "host:port", "[::1]:port", or a port alone.
std::optional<HostPort> ParseAddress(std::string_view text) {
  const auto port = ParseNumber<std::uint16_t>(TakeLast(text, ':'));
  std::string_view host = Trim(text);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  if (!port || *port == 0 || host.find_first_of(bracketed ? " ,;=\n" : " ,;=\n:") != kNone) {
    return std::nullopt;
  }
  return HostPort{ToLower(host), *port};
}

// The host of "host:quorum_port:election_port". Several such may be joined by '|'.
std::optional<std::string> ParsePeerHost(std::string_view peers) {
  std::optional<std::string> first;
  while (!peers.empty()) {
    std::string_view peer = TakeUntil(peers, '|');
    const auto election_port = ParseNumber<std::uint16_t>(TakeLast(peer, ':'));
    const auto quorum = ParseAddress(peer);
    if (!election_port || !quorum || quorum->host.empty()) return std::nullopt;
    if (!first) first = quorum->host;
  }
  return first;
}

bool IsWildcard(std::string_view host) { return host.find_first_not_of("0.:") == kNone; }

// Whether a connection to `host` stays on the machine that makes it, whichever that is.
bool MeansOwnMachine(const std::string& host) {
  if (IsWildcard(host)) return true;
  in6_addr address = {};
  if (inet_pton(AF_INET6, host.c_str(), &address) == 1 ||
      inet_pton(AF_INET6, ("::ffff:" + host).c_str(), &address) == 1) {
    return IN6_IS_ADDR_LOOPBACK(&address) ||
           (IN6_IS_ADDR_V4MAPPED(&address) && address.s6_addr[12] == 127);
  }
  const std::string_view name = std::string_view(host).substr(0, host.find('.'));
  return name == "localhost" || name == "localhost6" || name == "ip6-localhost" ||
         host.ends_with(".localhost");
}

// "scheme:id:permissions". The id may hold colons itself.
std::optional<Acl> ParseAclEntry(std::string_view text) {
  if (std::count(text.begin(), text.end(), ':') < 2) return std::nullopt;
  Acl entry;
  entry.scheme = ToLower(TakeUntil(text, ':'));
  for (const char letter : ToLower(TakeLast(text, ':'))) {
    const std::size_t bit = std::string_view("rwcda").find(letter);
    if (bit == kNone) return std::nullopt;
    entry.permissions |= 1 << bit;
  }
  entry.id = Trim(text);
  if (entry.scheme.empty() || entry.permissions == 0) return std::nullopt;
  return entry;
}

absl::Status Invalid(std::string_view message) {
  return MakeError(Error::kInvalidArgument, message);
}

}  // namespace

absl::StatusOr<Access> ToAccess(const Credentials& credentials) {
  if (!credentials.token.empty() || credentials.tls || !credentials.ca_file.empty() ||
      !credentials.cert_file.empty() || !credentials.key_file.empty() || AsksForSasl(credentials)) {
    return Invalid(
        "the ZooKeeper backend has no TLS, SASL or tokens; its credentials are username, password "
        "and "
        "acl");
  }
  const bool named = !credentials.username.empty();
  if (named == credentials.password.empty()) {
    return Invalid("ZooKeeper credentials need both a username and a password, or neither");
  }
  if (credentials.username.find(':') != kNone) {
    return Invalid("a ZooKeeper username cannot hold a colon");
  }

  Access access;
  access.username = credentials.username;
  if (named) access.digest = credentials.username + ':' + credentials.password;
  std::string_view entries = credentials.acl;
  while (!entries.empty()) {
    const std::string_view text = TakeUntil(entries, ',');
    if (text.empty()) continue;
    // An entry may hold a password's hash, so it is named by its place.
    auto entry = ParseAclEntry(text);
    if (!entry) {
      return Invalid(fmt::format(
          "entry {} of the acl is malformed; write scheme:id:permissions, such as world:anyone:r",
          access.acl.size() + 1));
    }
    if (entry->scheme == "auth" && !named) {
      return Invalid("the acl has an \"auth\" entry, which needs a username and password");
    }
    access.acl.push_back(*std::move(entry));
  }
  if (access.acl.empty()) {
    access.acl.push_back(named ? Acl{"auth", "", Acl::kAll} : Acl{"world", "anyone", Acl::kAll});
  }
  if (AclBytes(access) > kMaxAclBytes) {
    return Invalid(fmt::format("the acl is over the limit of {} bytes", FormatCount(kMaxAclBytes)));
  }
  return access;
}

std::size_t AclBytes(const std::vector<Acl>& acl, std::string_view username) {
  constexpr std::size_t kFraming = 12;
  constexpr std::size_t kHash = 96;  // in base 64, by the longest algorithm that a server may use
  std::size_t bytes = 0;
  for (const Acl& entry : acl) {
    bytes += kFraming + entry.scheme.size() + entry.id.size();
    if (entry.scheme == "auth") bytes += username.size() + kHash;
  }
  return bytes;
}

bool IsOpen(const std::vector<Acl>& acl) {
  return std::find(acl.begin(), acl.end(), Acl{"world", "anyone", Acl::kAll}) != acl.end();
}

bool ShowsWrongPassword(const std::vector<Acl>& acl, std::string_view username) {
  // The server shows "x" for each hash unless the reader may administer the node. So a user whom
  // the list makes an administrator sees that only if the server does not take them for that user.
  const std::string masked = fmt::format("{}:x", username);
  bool listed = false;
  for (const Acl& entry : acl) {
    if (entry.scheme != "digest" || entry.id != masked) continue;
    if ((entry.permissions & Acl::kAdmin) == 0) return false;
    listed = true;
  }
  return listed;
}

absl::StatusOr<EnsembleServer> ParseServer(std::string_view line) {
  const std::string lower = ToLower(line);
  std::string_view rest = lower;
  std::string_view key = TakeUntil(rest, '=');
  if (key.starts_with("server.")) TakeUntil(key, '.');
  const auto id = ParseNumber<std::int64_t>(key);

  EnsembleServer server;
  std::string_view peers = TakeUntil(rest, ';');
  server.observer = peers.ends_with(":observer");
  if (server.observer || peers.ends_with(":participant")) TakeLast(peers, ':');
  const auto host = ParsePeerHost(peers);
  auto client = ParseAddress(rest);
  if (!id || *id < 0 || !host || (!client && !Trim(rest).empty())) {
    return Invalid(fmt::format(
        "{} does not describe a server; write server.ID=HOST:QUORUM_PORT:ELECTION_PORT;CLIENT_PORT",
        Quote(line)));
  }
  server.id = *id;
  server.peer_address = peers;
  if (client) {
    if (IsWildcard(client->host)) client->host = *host;
    server.client_address = client->ToString();
  }
  return server;
}

absl::StatusOr<Ensemble> ParseEnsemble(std::string_view config) {
  Ensemble ensemble;
  while (!config.empty()) {
    std::string_view line = TakeUntil(config, '\n');
    if (line.starts_with("server.")) {
      auto server = ParseServer(line);
      if (!server.ok()) {
        return MakeError(Error::kCorrupt,
                         fmt::format("cannot read the line {} of {}", Quote(line), kConfigPath));
      }
      ensemble.servers.push_back(*std::move(server));
    } else if (TakeUntil(line, '=') == "version") {
      ensemble.version = ParseNumber<std::int64_t>(Trim(line), 16).value_or(0);
    }
  }
  std::sort(ensemble.servers.begin(), ensemble.servers.end(),
            [](const EnsembleServer& a, const EnsembleServer& b) { return a.id < b.id; });
  return ensemble;
}

std::vector<HostPort> ClientAddresses(const Ensemble& ensemble, const HostPort& source) {
  std::vector<HostPort> addresses;
  for (const EnsembleServer& server : ensemble.servers) {
    const auto address = ParseAddress(server.client_address);
    if (address && (!MeansOwnMachine(address->host) || MeansOwnMachine(source.host))) {
      addresses.push_back(*address);
    }
  }
  return addresses;
}

}  // namespace metastore::internal::zk
