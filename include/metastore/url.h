#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace metastore {

struct HostPort {
  std::string host;  // in lower case; an IPv6 address has no brackets
  std::uint16_t port = 0;

  // "host:port" or "[::1]:port".
  std::string ToString() const;
  friend bool operator==(const HostPort&, const HostPort&) = default;
};

// The address of a store.
struct Url {
  // Accepts URLs as other systems' settings spell them: any letter case in the scheme, spaces
  // around hosts, a scheme before each host, a trailing slash, no port. Refuses passwords, which
  // belong in Options::credentials, and schemes that are not registered.
  static absl::StatusOr<Url> Parse(std::string_view text);

  // One spelling, which Parse reads back.
  std::string ToString() const;

  std::string scheme;
  // Empty for a store inside the process.
  std::vector<HostPort> hosts;
  // With hosts: the chroot, namespace or prefix, as "/a/b", or empty. Without: the name or folder.
  std::string path;
  // What follows "?". "https://" or "tls://" before a host sets "tls" to "true".
  std::map<std::string, std::string> parameters;

  friend bool operator==(const Url&, const Url&) = default;
};

}  // namespace metastore
