// URLs, and the registry of their schemes.
#include <absl/strings/str_replace.h>
#include <fmt/core.h>
#include <metastore/url.h>

#include <algorithm>
#include <mutex>

#include "core/fork.h"
#include "core/host_list.h"
#include "core/registry.h"
#include "core/text.h"

namespace metastore {
namespace {

using internal::Quote;
using internal::TakeUntil;
using internal::ToLower;
using internal::Trim;
using internal::TwoReadings;
using internal::WithPort;

constexpr std::size_t kNone = std::string_view::npos;
constexpr std::size_t kMaxUrlBytes = 8192;

struct Registry {
  static Registry& Instance() {
    static auto* const registry = new Registry;
    return *registry;
  }

  internal::ForkSafeMutex mutex;
  std::vector<Scheme> schemes = internal::BuiltinSchemes();
};

absl::Status Bad(std::string_view cause) { return MakeError(Error::kInvalidArgument, cause); }

absl::Status UnknownScheme(std::string_view name) {
  Registry& registry = Registry::Instance();
  const std::lock_guard lock(registry.mutex);
  std::string known;
  for (const Scheme& scheme : registry.schemes) known += (known.empty() ? "" : ", ") + scheme.name;
  return Bad(fmt::format("unknown scheme {}; this build has {}", Quote(name), known));
}

bool StartsWithPort(std::string_view text) {
  const std::string_view port = Trim(text.substr(0, text.find_first_of(",;/")));
  return port.find_first_of("0123456789") == 0 && port.find_first_not_of("0123456789:") == kNone;
}

std::string_view Unquote(std::string_view text) {
  text = Trim(text);
  const bool quoted =
      text.size() >= 2 && (text[0] == '"' || text[0] == '\'') && text.ends_with(text[0]);
  return quoted ? Trim(text.substr(1, text.size() - 2)) : text;
}

bool Mentions(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](auto word) { return text.find(word) != kNone; });
}

// A URL, and the name of the setting that it was pasted with, if any, in lower case.
struct Pasted {
  std::string setting;
  std::string url;
};

// Takes off what belongs to the file that `text` came from.
Pasted Unwrap(std::string_view text) {
  Pasted pasted;
  text = Unquote(internal::WithoutBom(text));
  if (const std::size_t equals = text.find('='); equals < text.find_first_of(":/?")) {
    const std::string name = ToLower(text.substr(0, equals));
    if (Mentions(name, {"url", "uri", "zk", "zookeeper", "etcd", "endpoint"})) {
      pasted.setting = name;
      text = Unquote(text.substr(equals + 1));
    }
  }
  // A list in JSON or YAML. An IPv6 address has brackets too, but neither quotes nor a scheme.
  if (text.starts_with('[') && text.ends_with(']') && Mentions(text, {"\"", "'", "://"})) {
    for (std::string_view items = text.substr(1, text.size() - 2); !Trim(items).empty();) {
      if (!pasted.url.empty()) pasted.url += ',';
      pasted.url += Unquote(TakeUntil(items, ','));
    }
  } else {
    pasted.url = text;
  }
  // Java writes a backslash before each colon in a properties file.
  if (text.substr(0, text.find(':')).ends_with('\\')) {
    pasted.url = absl::StrReplaceAll(pasted.url, {{"\\:", ":"}});
  }
  // So BookKeeper names a store of Pulsar's.
  constexpr std::string_view kDriver = "metadata-store:";
  if (ToLower(pasted.url).starts_with(kDriver) &&
      !StartsWithPort(pasted.url.substr(kDriver.size()))) {
    pasted.url.erase(0, kDriver.size());
  }
  return pasted;
}

// The scheme that others call `word`.
std::optional<Scheme> FindSchemeOrAlias(std::string_view word) {
  if (std::optional<Scheme> scheme = internal::FindScheme(word)) return scheme;
  if (word == "zookeeper" || word == "hbase+zk") return internal::FindScheme("zk");
  // BookKeeper adds the layout of its ledgers, which says nothing of the store.
  for (const std::string_view layout :
       {"+null", "+flat", "+hierarchical", "+longhierarchical", "+ms"}) {
    if (word.ends_with(layout)) return internal::FindScheme(word.substr(0, word.find('+')));
  }
  return std::nullopt;
}

// Removes the scheme from `text`. Nullopt if it starts with a host.
absl::StatusOr<std::optional<Scheme>> TakeScheme(std::string_view& text) {
  const std::size_t end = text.find_first_of(":,;/[");
  if (end == kNone || text[end] != ':') return std::nullopt;
  const std::string word = ToLower(Trim(text.substr(0, end)));
  const std::string_view rest = text.substr(end + 1);
  std::optional<Scheme> scheme = FindSchemeOrAlias(word);
  if (!scheme) {
    const bool ipv6 = Mentions(text.substr(0, text.find('/')), {"::"});
    if (StartsWithPort(rest) || ipv6 || Mentions(word, {"."}) || word == "http" || word == "https")
      return std::nullopt;
    return UnknownScheme(word);
  }
  // "zk:2181" is a host that is named after its scheme.
  if (scheme->default_port != 0 && StartsWithPort(rest)) return std::nullopt;
  text = rest.starts_with("//") ? rest.substr(2) : rest;
  return scheme;
}

// Hosts without a scheme are ZooKeeper's, unless something shows them to be another server's.
absl::StatusOr<Scheme> GuessScheme(std::string_view text, std::string_view setting) {
  const std::string start = ToLower(text.substr(0, text.find_first_of(",;/")));
  std::string name = "zk";
  if (start == "http:" || start == "https:" || start == "etcd:2379" || Mentions(setting, {"etcd"}))
    name = "etcd";
  if (start == "oxia:6648") name = "oxia";
  if (std::optional<Scheme> scheme = internal::FindScheme(name)) return *std::move(scheme);
  return UnknownScheme(name);
}

// Refuses hosts without a scheme if their author may well have meant something else.
absl::Status CheckGuess(const Url& url, const Scheme& scheme, std::string_view text) {
  const std::string guess = WithPort(url, scheme.default_port).ToString();
  const std::uint16_t last_port = url.hosts.back().port;
  const auto portless = std::ranges::count(url.hosts, 0, &HostPort::port);
  if (ToLower(text).starts_with("http") && Mentions(text, {"://"}) && portless > 0) {
    return TwoReadings(guess, WithPort(url, url.parameters.contains("tls") ? 443 : 80).ToString());
  }
  // To HBase the last port is that of all hosts, and to Kafka it is the last one's.
  if (last_port != 0 && last_port != scheme.default_port && portless > 0 &&
      portless + 1 == std::ssize(url.hosts)) {
    return TwoReadings(guess, WithPort(url, last_port).ToString());
  }
  if (scheme.name == "zk" && (last_port == 2379 || last_port == 6648)) {
    Url other = WithPort(url, last_port);
    other.scheme = last_port == 2379 ? "etcd" : "oxia";
    return TwoReadings(other.ToString(), guess);
  }
  return absl::OkStatus();
}

absl::Status ParseParameters(std::string_view text, const Scheme& scheme, Url& url) {
  while (!text.empty()) {
    std::string_view value = TakeUntil(text, '&');
    const std::string name = ToLower(TakeUntil(value, '='));
    if (name.empty()) continue;
    const auto [given, first] = url.parameters.try_emplace(name, Trim(value));
    if (!first && ToLower(given->second) != ToLower(Trim(value))) {
      return Bad(fmt::format("it gives {} two values; keep one", Quote(name)));
    }
  }
  for (const auto& [name, value] : url.parameters) {
    if (std::count(scheme.parameters.begin(), scheme.parameters.end(), name) == 0) {
      return Bad(fmt::format("{} URLs have no parameter {}", scheme.name, Quote(name)));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Url> ParseAddress(std::string_view address, std::string_view query,
                                 std::string_view setting) {
  if (address.empty()) return Bad("it is empty");
  const absl::StatusOr<std::optional<Scheme>> named = TakeScheme(address);
  if (!named.ok()) return named.status();
  const absl::StatusOr<Scheme> scheme = *named ? **named : GuessScheme(address, setting);
  if (!scheme.ok()) return scheme.status();
  Url url;
  url.scheme = scheme->name;
  absl::Status status;
  if (scheme->default_port != 0) {
    status = internal::ParseHostsAndPath(address, *scheme, url);
    if (status.ok() && !*named) status = CheckGuess(url, *scheme, address);
    url = WithPort(std::move(url), scheme->default_port);
  } else {
    url.path = Trim(address);
    while (url.path.starts_with("//")) url.path.erase(0, 1);
  }
  if (status.ok()) status = ParseParameters(query, *scheme, url);
  if (status.ok() && scheme->normalize) status = scheme->normalize(url);
  if (!status.ok()) return status;
  return url;
}

}  // namespace

std::string HostPort::ToString() const {
  return host.find(':') == kNone ? fmt::format("{}:{}", host, port)
                                 : fmt::format("[{}]:{}", host, port);
}

absl::StatusOr<Url> Url::Parse(std::string_view text) {
  if (text.size() > kMaxUrlBytes) {
    return Bad(fmt::format("bad URL: it is longer than {} bytes", kMaxUrlBytes));
  }
  const Pasted pasted = Unwrap(text);
  std::string_view query = pasted.url;
  const std::string_view address = TakeUntil(query, '?');
  absl::StatusOr<Url> url = ParseAddress(address, query, pasted.setting);
  if (url.ok()) return url;
  // Neither what precedes an "@" nor a parameter's value is repeated: it may be a secret.
  if (text.find('@') != kNone) {
    return Bad("bad URL: it cannot hold a user or password; give them as credentials");
  }
  return Annotate(url.status(), "bad URL " + Quote(address));
}

std::string Url::ToString() const {
  std::string text = scheme + ":";
  const char* separator = "//";
  for (const HostPort& host : hosts) text += std::exchange(separator, ",") + host.ToString();
  if (!hosts.empty() && internal::IsAmbiguousPath(path)) text += '/';
  text += path;
  separator = "?";
  for (const auto& [name, value] : parameters) {
    text += fmt::format("{}{}={}", std::exchange(separator, "&"), name, value);
  }
  return text;
}

absl::Status RegisterScheme(Scheme scheme) {
  if (scheme.name.empty() || scheme.name != ToLower(scheme.name) || !scheme.make) {
    return Bad("a scheme needs a name in lower case, and `make`");
  }
  Registry& registry = Registry::Instance();
  const std::lock_guard lock(registry.mutex);
  for (const Scheme& known : registry.schemes) {
    if (known.name == scheme.name) return Bad("the scheme " + Quote(known.name) + " is taken");
  }
  registry.schemes.push_back(std::move(scheme));
  return absl::OkStatus();
}

std::optional<Scheme> internal::FindScheme(std::string_view name) {
  Registry& registry = Registry::Instance();
  const std::lock_guard lock(registry.mutex);
  for (const Scheme& scheme : registry.schemes) {
    if (scheme.name == name) return scheme;
  }
  return std::nullopt;
}

}  // namespace metastore
