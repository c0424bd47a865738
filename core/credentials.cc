#include "core/credentials.h"

#include <fmt/core.h>
#include <metastore/error.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kMaxFileBytes = 1 << 20;

absl::Status Bad(std::string_view cause) { return MakeError(Error::kInvalidArgument, cause); }

std::string* TextField(Credentials& credentials, std::string_view key) {
  if (key == "username" || key == "user") return &credentials.username;
  if (key == "password") return &credentials.password;
  if (key == "token") return &credentials.token;
  if (key == "acl") return &credentials.acl;
  if (key == "ca_file") return &credentials.ca_file;
  if (key == "cert_file") return &credentials.cert_file;
  if (key == "key_file") return &credentials.key_file;
  if (key == "sasl") return &credentials.sasl;
  if (key == "keytab_file" || key == "keytab") return &credentials.keytab_file;
  if (key == "principal") return &credentials.principal;
  if (key == "service_principal") return &credentials.service_principal;
  return nullptr;
}

absl::Status SetField(Credentials& credentials, std::string key, std::string_view value) {
  std::replace(key.begin(), key.end(), '-', '_');
  // Quotes keep the spaces at the ends of a value.
  const bool quoted =
      value.size() >= 2 && (value[0] == '"' || value[0] == '\'') && value.back() == value[0];
  if (quoted) value = value.substr(1, value.size() - 2);
  if (std::string* field = TextField(credentials, key)) {
    *field = value;
    return absl::OkStatus();
  }
  if (key != "tls") {
    return Bad(
        "the key is none of username, password, token, acl, tls, ca_file, cert_file, "
        "key_file, sasl, keytab_file, principal, service_principal");
  }
  const std::string word = ToLower(value);
  credentials.tls = word == "true" || word == "yes" || word == "on" || word == "1";
  if (credentials.tls || word == "false" || word == "no" || word == "off" || word == "0") {
    return absl::OkStatus();
  }
  return Bad("tls must be true or false");
}

absl::Status ParseLine(std::string_view line, CredentialEntries& entries) {
  if (line.empty() || line[0] == '#' || line[0] == ';') return absl::OkStatus();
  if (line.starts_with('[') && line.ends_with(']')) {
    absl::StatusOr<Url> endpoint = Url::Parse(line.substr(1, line.size() - 2));
    if (endpoint.ok()) entries.emplace_back(*endpoint, Credentials());
    return endpoint.status();
  }
  const std::size_t equals = line.find('=');
  if (equals == std::string_view::npos) return Bad("expected [ENDPOINT] or KEY = VALUE");
  if (entries.empty()) return Bad("name an endpoint first, such as [zk://host:2181]");
  return SetField(entries.back().second, ToLower(Trim(line.substr(0, equals))),
                  Trim(line.substr(equals + 1)));
}

absl::StatusOr<CredentialEntries> ReadCredentials(const std::string& path) {
  std::string text(kMaxFileBytes + 1, '\0');
  int error = 0;
  if (std::FILE* file = std::fopen(path.c_str(), "rbe")) {
    text.resize(std::fread(text.data(), 1, text.size(), file));
    if (std::ferror(file) != 0) error = errno;
    std::fclose(file);
  } else {
    error = errno;
  }
  if (error != 0) return Bad(std::generic_category().message(error));
  if (text.size() > kMaxFileBytes) return Bad("it is larger than 1 MiB");
  return ParseCredentials(text);
}

bool Covers(const Url& endpoint, const Url& url) {
  const auto listed = [&](const HostPort& host) {
    return std::count(endpoint.hosts.begin(), endpoint.hosts.end(), host) != 0;
  };
  return endpoint.scheme == url.scheme && std::all_of(url.hosts.begin(), url.hosts.end(), listed);
}

// An entry serves every chroot of its hosts, but one that names this URL's is preferred.
const Credentials* BestMatch(const CredentialEntries& entries, const Url& url) {
  const Credentials* best = nullptr;
  std::size_t best_score = 0;
  for (const auto& [endpoint, credentials] : entries) {
    if (!Covers(endpoint, url)) continue;
    const bool above = endpoint.path.empty() || IsWithin(url.path, endpoint.path);
    const std::size_t score = above ? 2 + endpoint.path.size() : 1;
    if (score <= best_score) continue;
    best = &credentials;
    best_score = score;
  }
  return best;
}

}  // namespace

bool AsksForSasl(const Credentials& given) {
  return !given.sasl.empty() || !given.keytab_file.empty() || !given.principal.empty() ||
         !given.service_principal.empty();
}

bool HasLogin(const Credentials& given) { return !given.username.empty() || AsksForSasl(given); }

absl::StatusOr<CredentialEntries> ParseCredentials(std::string_view text) {
  text = internal::WithoutBom(text);
  if (text.find('\0') != std::string_view::npos) return Bad("it is not UTF-8; save it as that");
  CredentialEntries entries;
  for (int number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<std::size_t>(1, text.size()));
    const absl::Status status = ParseLine(Trim(line), entries);
    if (!status.ok()) return Annotate(status, fmt::format("line {}", number));
  }
  return entries;
}

absl::StatusOr<Credentials> CredentialsFor(const Url& url, const Options& options) {
  CredentialEntries given;
  for (const auto& [text, credentials] : options.credentials) {
    absl::StatusOr<Url> endpoint = Url::Parse(text);
    if (!endpoint.ok()) return Annotate(endpoint.status(), "credentials");
    given.emplace_back(*std::move(endpoint), credentials);
  }
  if (const Credentials* match = BestMatch(given, url)) return *match;
  if (options.credentials_file.empty()) return Credentials();

  const absl::StatusOr<CredentialEntries> stored = ReadCredentials(options.credentials_file);
  if (!stored.ok()) {
    return Annotate(stored.status(), "credentials file " + Quote(options.credentials_file));
  }
  const Credentials* match = BestMatch(*stored, url);
  return match ? *match : Credentials();
}

}  // namespace metastore::internal
