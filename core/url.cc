// URLs, and the registry of their schemes.
#include <fmt/core.h>
#include <metastore/url.h>

#include <algorithm>
#include <mutex>

#include "core/fork.h"
#include "core/registry.h"
#include "core/text.h"

namespace metastore {
namespace {

using internal::Quote;
using internal::TakeUntil;
using internal::ToLower;
using internal::Trim;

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
  const std::string_view port = Trim(text.substr(0, text.find_first_of(",/")));
  return !port.empty() && port.find_first_not_of("0123456789") == kNone;
}

// Removes the scheme from `text`. A bare list of hosts means ZooKeeper.
absl::StatusOr<Scheme> TakeScheme(std::string_view& text) {
  const std::size_t end = text.find_first_of(":,/[");
  std::string name = "zk";
  if (end != kNone && text[end] == ':') {
    const std::string word = ToLower(Trim(text.substr(0, end)));
    const std::string_view rest = text.substr(end + 1);
    const std::optional<Scheme> scheme = internal::FindScheme(word);
    // "zk:2181" is a host that is named after its scheme.
    const bool host = scheme ? scheme->default_port != 0 && StartsWithPort(rest)
                             : StartsWithPort(rest) || word.find('.') != kNone;
    if (scheme || !host) name = word;
    if (!host) text = rest.starts_with("//") ? rest.substr(2) : rest;
  }
  if (std::optional<Scheme> scheme = internal::FindScheme(name)) return *std::move(scheme);
  return UnknownScheme(name);
}

absl::StatusOr<HostPort> ParseHost(std::string_view text, std::uint16_t default_port) {
  const bool bracketed = text.starts_with('[');
  const std::size_t end = bracketed ? text.find(']') : text.find(':');
  if (bracketed && end == kNone) return Bad(fmt::format("{} lacks its \"]\"", Quote(text)));
  if (!bracketed && end != text.rfind(':')) {
    return Bad(fmt::format("{} has several colons; put an IPv6 address in brackets", Quote(text)));
  }
  HostPort result{ToLower(bracketed ? text.substr(1, end - 1) : text.substr(0, end)), default_port};
  if (result.host.empty()) return Bad("a host is missing");
  const std::string allowed =
      std::string("abcdefghijklmnopqrstuvwxyz0123456789.-_") + (bracketed ? ":%" : "");
  if (result.host.find_first_not_of(allowed) != kNone ||
      (bracketed && result.host.find(':') == kNone)) {
    return Bad(fmt::format("{} is not a host name", Quote(result.host)));
  }
  const std::string_view port = end == kNone ? "" : text.substr(end + (bracketed ? 1 : 0));
  if (port.empty()) return result;
  result.port = internal::ParseNumber<std::uint16_t>(port.substr(1)).value_or(0);
  if (port[0] != ':' || result.port == 0) {
    return Bad(fmt::format("the port of {} is not a number from 1 to 65535", Quote(text)));
  }
  return result;
}

absl::Status ParseHostsAndPath(std::string_view text, const Scheme& scheme, Url& url) {
  for (bool more = true; more;) {
    text = Trim(text);
    if (const std::size_t mark = text.find("://"); mark < text.find_first_of(",/")) {
      const std::string transport = ToLower(text.substr(0, mark));
      if (transport == "https" || transport == "tls") {
        url.parameters["tls"] = "true";
      } else if (transport != "http" && transport != scheme.name) {
        return Bad(fmt::format("a host has the scheme {}", Quote(transport)));
      }
      text.remove_prefix(mark + 3);
    }
    const std::size_t end = std::min(text.find_first_of(",/"), text.size());
    absl::StatusOr<HostPort> host = ParseHost(Trim(text.substr(0, end)), scheme.default_port);
    if (!host.ok()) return host.status();
    url.hosts.push_back(*std::move(host));
    text.remove_prefix(end);
    if (text.starts_with("/,")) text.remove_prefix(1);
    more = text.starts_with(',');
    if (more) text.remove_prefix(1);
  }
  text = text.substr(0, text.find_last_not_of("/ \t\r\n") + 1);
  url.path = text;
  return text.empty() ? absl::OkStatus() : ValidatePath(text);
}

absl::Status ParseParameters(std::string_view text, const Scheme& scheme, Url& url) {
  while (!text.empty()) {
    std::string_view value = TakeUntil(text, '&');
    const std::string name = ToLower(TakeUntil(value, '='));
    if (!name.empty()) url.parameters[name] = Trim(value);
  }
  for (const auto& [name, value] : url.parameters) {
    if (std::count(scheme.parameters.begin(), scheme.parameters.end(), name) == 0) {
      return Bad(fmt::format("{} URLs have no parameter {}", scheme.name, Quote(name)));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Url> ParseAddress(std::string_view address, std::string_view query) {
  if (address.empty()) return Bad("it is empty");
  const absl::StatusOr<Scheme> scheme = TakeScheme(address);
  if (!scheme.ok()) return scheme.status();
  Url url;
  url.scheme = scheme->name;
  absl::Status status;
  if (scheme->default_port != 0) {
    status = ParseHostsAndPath(address, *scheme, url);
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
  std::string_view query = internal::WithoutBom(text);
  const std::string_view address = TakeUntil(query, '?');
  absl::StatusOr<Url> url = ParseAddress(address, query);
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
