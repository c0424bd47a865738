#include "core/host_list.h"

#include <arpa/inet.h>
#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <string>

#include "core/text.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kNotThere = std::string_view::npos;
// BookKeeper parts hosts with semicolons.
constexpr const char* kHostSeparators = ",;";
constexpr const char* kHostEnds = ",;/";

absl::Status BadHosts(std::string_view cause) { return MakeError(Error::kInvalidArgument, cause); }

bool IsIpv6(std::string_view text) {
  in6_addr ignored{};
  return inet_pton(AF_INET6, std::string(text.substr(0, text.find('%'))).c_str(), &ignored) == 1;
}

// Java prints an IPv6 address and its port without brackets. That is clear only if the whole is
// not an address too.
absl::StatusOr<HostPort> ParseBareIpv6(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  const HostPort split{ToLower(text.substr(0, colon)),
                       ParseNumber<std::uint16_t>(text.substr(colon + 1)).value_or(0)};
  if (split.port == 0 || !IsIpv6(split.host)) {
    return BadHosts(
        fmt::format("{} has several colons; put an IPv6 address in brackets", Quote(text)));
  }
  if (IsIpv6(text)) return TwoReadings(split.ToString(), fmt::format("[{}]", text));
  return split;
}

absl::StatusOr<HostPort> ParseHost(std::string_view text) {
  const bool bracketed = text.starts_with('[');
  const std::size_t end = bracketed ? text.find(']') : text.find(':');
  if (bracketed && end == kNotThere) return BadHosts(Quote(text) + " lacks its \"]\"");
  if (!bracketed && end != text.rfind(':')) return ParseBareIpv6(text);
  HostPort result{ToLower(bracketed ? text.substr(1, end - 1) : text.substr(0, end))};
  if (result.host.empty()) return BadHosts("a host is missing");
  const std::string allowed =
      std::string("abcdefghijklmnopqrstuvwxyz0123456789.-_") + (bracketed ? ":%" : "");
  if (result.host.find_first_not_of(allowed) != kNotThere ||
      (bracketed && result.host.find(':') == kNotThere)) {
    return BadHosts(fmt::format("{} is not a host name", Quote(result.host)));
  }
  const std::string_view port = end == kNotThere ? "" : text.substr(end + (bracketed ? 1 : 0));
  if (port.empty()) return result;
  result.port = ParseNumber<std::uint16_t>(port.substr(1)).value_or(0);
  if (port[0] != ':' || result.port == 0) {
    return BadHosts(fmt::format("the port of {} is not a number from 1 to 65535", Quote(text)));
  }
  return result;
}

// Moves one host from `text` to `url`, with the scheme that it may have.
absl::Status TakeHost(std::string_view& text, Url& url) {
  text = Trim(text);
  if (const std::size_t mark = text.find("://"); mark < text.find_first_of(kHostEnds)) {
    const std::string transport = ToLower(text.substr(0, mark));
    if (transport == "https" || transport == "tls") {
      url.parameters["tls"] = "true";
    } else if (transport != "http" && transport != url.scheme) {
      return BadHosts(fmt::format("a host has the scheme {}", Quote(transport)));
    }
    text.remove_prefix(mark + 3);
  }
  const std::string_view given = text.substr(0, text.find_first_of(kHostEnds));
  absl::StatusOr<HostPort> host = ParseHost(Trim(given));
  if (!host.ok()) return host.status();
  url.hosts.push_back(*std::move(host));
  text.remove_prefix(given.size());
  return absl::OkStatus();
}

bool TakeSeparator(std::string_view& text) {
  if (text.find_first_of(kHostSeparators) != 0) return false;
  text = Trim(text.substr(1));
  return true;
}

absl::Status TakeHosts(std::string_view& text, Url& url) {
  do {
    if (absl::Status taken = TakeHost(text, url); !taken.ok()) return taken;
    if (text.starts_with("/,") || text.starts_with("/;")) text.remove_prefix(1);
  } while (TakeSeparator(text) && !text.empty() && !text.starts_with('/'));
  return absl::OkStatus();
}

std::string_view WithoutTrailingSlashes(std::string_view path) {
  return path.substr(0, path.find_last_not_of("/ \t\r\n") + 1);
}

// `url`, if its path is read as "/chroot,host/chroot,...". Nullopt if nothing speaks for that.
std::optional<Url> WithHostsFromPath(Url url, bool& chroots_agree) {
  const std::string path = url.path;
  std::string_view rest = path;
  const auto take_chroot = [&rest] {
    const std::string_view chroot = rest.substr(0, rest.find_first_of(kHostSeparators));
    rest.remove_prefix(chroot.size());
    return WithoutTrailingSlashes(chroot);
  };
  url.path = take_chroot();
  bool likely = false;
  while (TakeSeparator(rest) && !rest.empty()) {
    if (!TakeHost(rest, url).ok()) return std::nullopt;
    const std::string_view chroot = take_chroot();
    likely = likely || url.hosts.back().port != 0 || chroot == url.path;
    chroots_agree = chroots_agree && (chroot.empty() || chroot == url.path);
  }
  return likely ? std::optional(url) : std::nullopt;
}

// `path` without a comment, or the punctuation that ended it in the file that it came from.
std::string_view WithoutLeftovers(std::string_view path) {
  path = path.substr(0, path.find(" #"));
  return path.substr(0, path.find_last_not_of(",;\"'/ ") + 1);
}

bool CanOpen(Url url, const Scheme& scheme) {
  return ValidatePath(url.path).ok() && (!scheme.normalize || scheme.normalize(url).ok());
}

// ZooKeeper's clients take all that follows the first slash for the chroot. So where a setting
// says "h1/kafka,h2/kafka", the data may really be under "/kafka,h2/kafka". Only its owner knows.
absl::Status ResolveAmbiguousPath(const Scheme& scheme, Url& url) {
  bool chroots_agree = true;
  Url trimmed = url;
  trimmed.path = WithoutLeftovers(url.path);
  const Url meant = WithHostsFromPath(trimmed, chroots_agree).value_or(trimmed);
  if (meant == url) return absl::OkStatus();
  if (CanOpen(url, scheme)) {
    return TwoReadings(WithPort(meant, scheme.default_port).ToString(),
                       WithPort(url, scheme.default_port).ToString());
  }
  if (!chroots_agree) return BadHosts("its hosts have different paths; give one, after the last");
  url = meant;
  return absl::OkStatus();
}

// HBase's cluster key, as in "h1,h2:2181:/hbase", where one port serves all hosts that have none.
absl::Status ParseClusterKeyHosts(std::string_view hosts, Url& url) {
  const std::size_t colon = hosts.rfind(':');
  const std::uint16_t port =
      colon == kNotThere ? 0 : ParseNumber<std::uint16_t>(hosts.substr(colon + 1)).value_or(0);
  if (port != 0) hosts = hosts.substr(0, colon);
  absl::Status status = TakeHosts(hosts, url);
  url = WithPort(std::move(url), port);
  return status;
}

}  // namespace

absl::Status ParseHostsAndPath(std::string_view text, const Scheme& scheme, Url& url) {
  const std::size_t slash = text.find('/');
  const bool cluster_key = slash != kNotThere && text.substr(0, slash).ends_with(':') &&
                           !text.substr(slash).starts_with("//");
  absl::Status status =
      cluster_key ? ParseClusterKeyHosts(text.substr(0, slash - 1), url) : TakeHosts(text, url);
  if (!status.ok()) return status;
  text = WithoutTrailingSlashes(cluster_key ? text.substr(slash) : text);
  const bool literal = text.starts_with("//");
  url.path = text.substr(literal ? 1 : 0);
  if (!literal && IsAmbiguousPath(url.path)) status = ResolveAmbiguousPath(scheme, url);
  return !status.ok() || url.path.empty() ? status : ValidatePath(url.path);
}

bool IsAmbiguousPath(std::string_view path) {
  Url url;
  url.path = path;
  bool chroots_agree = true;
  // With its scheme unknown, a host that repeats one would not be seen for what it is.
  return WithoutLeftovers(path) != path || path.find("://") != kNotThere ||
         path.find_first_of(kHostSeparators) == 1 || WithHostsFromPath(url, chroots_agree);
}

absl::Status TwoReadings(std::string_view first, std::string_view second) {
  return BadHosts(fmt::format("it can be read in two ways; write {} or {}", Printable(first),
                              Printable(second)));
}

Url WithPort(Url url, std::uint16_t port) {
  for (HostPort& host : url.hosts) {
    if (host.port == 0) host.port = port;
  }
  return url;
}

}  // namespace metastore::internal
