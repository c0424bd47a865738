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

// Entries are parted by commas, and so are the parts of a certificate's subject.
std::string TakeAclEntry(std::string_view& entries) {
  std::string text(TakeUntil(entries, ','));
  const bool subject = ToLower(text).starts_with("x509:");
  while (subject && !entries.empty() && text.size() <= kMaxAclBytes && !ParseAclEntry(text)) {
    (text += ',') += TakeUntil(entries, ',');
  }
  return text;
}

absl::Status Invalid(std::string_view message) {
  return MakeError(Error::kInvalidArgument, message);
}

// In base 64, by the longest algorithm that a server may use.
constexpr std::size_t kDigestHashBytes = 96;

// The size of `acl`, where each "auth" entry grows by `growth`.
std::size_t ExpandedBytes(const std::vector<Acl>& acl, std::size_t growth) {
  constexpr std::size_t kFraming = 12;
  std::size_t bytes = 0;
  for (const Acl& entry : acl) {
    bytes += kFraming + entry.scheme.size() + entry.id.size();
    if (entry.scheme == "auth") bytes += growth;
  }
  return bytes;
}

// "zookeeper", "zookeeper/_HOST" or "zookeeper/host".
absl::Status ParseServicePrincipal(std::string_view text, SaslLogin& login) {
  if (Trim(text).empty()) return absl::OkStatus();
  if (text.find('@') != kNone) {
    return Invalid(
        "service_principal cannot name a realm; leave it out, and map the servers' domain to it "
        "under [domain_realm] in krb5.conf");
  }
  login.service = TakeUntil(text, '/');
  if (login.service.empty() || text.find('/') != kNone) {
    return Invalid("service_principal must be SERVICE or SERVICE/HOST, such as zookeeper/_HOST");
  }
  const std::string host = ToLower(Trim(text));
  if (host != "_host") login.service_host = host;
  return absl::OkStatus();
}

absl::StatusOr<SaslLogin> ToSaslLogin(const Credentials& given) {
  std::string mechanism = ToLower(Trim(given.sasl));
  std::replace(mechanism.begin(), mechanism.end(), '_', '-');
  SaslLogin login;
  login.kerberos = mechanism.empty() || mechanism == "gssapi" || mechanism == "kerberos";
  if (login.kerberos) {
    // The digest scheme would send the server what may be the user's Kerberos password.
    if (!given.username.empty() || !given.password.empty()) {
      return Invalid("Kerberos takes no username or password; give a keytab_file, or run kinit");
    }
    login.keytab_file = given.keytab_file;
    login.principal = Trim(given.principal);
    absl::Status parsed = ParseServicePrincipal(given.service_principal, login);
    if (!parsed.ok()) return parsed;
    return login;
  }
  if (mechanism != "digest-md5") return Invalid("sasl must be GSSAPI or DIGEST-MD5");
  if (!given.keytab_file.empty() || !given.principal.empty() || !given.service_principal.empty()) {
    return Invalid("keytab_file, principal and service_principal are for Kerberos, not DIGEST-MD5");
  }
  if (given.username.empty() || given.password.empty()) {
    return Invalid("DIGEST-MD5 needs a username and a password");
  }
  login.username = given.username;
  login.password = given.password;
  return login;
}

// All of Access but its list.
absl::StatusOr<Access> ToIdentity(const Credentials& given) {
  if (!given.token.empty() && !given.token.starts_with(kExtraLoginPrefix)) {
    return Invalid("ZooKeeper takes no token; use a password, Kerberos or a client certificate");
  }
  if (given.cert_file.empty() != given.key_file.empty()) {
    return Invalid("mutual TLS needs both cert_file and key_file");
  }
  Access access;
  if (!given.token.empty()) access.extra_digest = given.token.substr(kExtraLoginPrefix.size());
  if (given.tls || !given.ca_file.empty() || !given.cert_file.empty()) {
    access.tls = TlsFiles{given.ca_file, given.cert_file, given.key_file, given.ca_file.empty()};
  }
  if (AsksForSasl(given)) {
    absl::StatusOr<SaslLogin> login = ToSaslLogin(given);
    if (!login.ok()) return login.status();
    access.sasl = *std::move(login);
    return access;
  }
  if (given.username.empty() != given.password.empty()) {
    return Invalid("ZooKeeper credentials need both a username and a password, or neither");
  }
  if (given.username.find(':') != kNone) return Invalid("a ZooKeeper username cannot hold a colon");
  access.username = given.username;
  if (!given.username.empty()) access.digest = given.username + ':' + given.password;
  return access;
}

}  // namespace

absl::StatusOr<Access> ToAccess(const Credentials& credentials) {
  absl::StatusOr<Access> identity = ToIdentity(credentials);
  if (!identity.ok()) return identity;
  Access access = *std::move(identity);
  const bool named = HasLogin(credentials);
  std::string_view entries = credentials.acl;
  while (!entries.empty()) {
    const std::string text = TakeAclEntry(entries);
    if (text.empty()) continue;
    // An entry may hold a password's hash, so it is named by its place.
    auto entry = ParseAclEntry(text);
    if (!entry) {
      return Invalid(fmt::format(
          "entry {} of the acl is malformed; write scheme:id:permissions, such as world:anyone:r",
          access.acl.size() + 1));
    }
    if (entry->scheme == "auth" && !named && credentials.cert_file.empty()) {
      return Invalid(
          "the acl has an \"auth\" entry, which needs a username and password, Kerberos or a "
          "client certificate");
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
  return ExpandedBytes(acl, username.size() + kDigestHashBytes);
}

std::size_t AclBytes(const std::vector<Acl>& acl, const Access& access) {
  const std::size_t digest =
      access.username.empty() ? 0 : access.username.size() + kDigestHashBytes;
  const std::size_t extra =
      access.extra_digest.empty() ? 0 : access.extra_digest.size() + kDigestHashBytes;
  return ExpandedBytes(acl, digest + extra + access.identity_bytes);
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
