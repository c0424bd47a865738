// What follows the scheme in the URL of a server: its hosts, and the chroot, namespace or prefix.
#pragma once

#include <metastore/backend.h>

#include <string_view>

namespace metastore::internal {

// Fills in the hosts and the path of `url`, and "tls" if a host asks for it. A host that names no
// port gets 0.
absl::Status ParseHostsAndPath(std::string_view text, const Scheme& scheme, Url& url);

// Whether `path` holds what could be more hosts, a comment or stray punctuation. A URL gives such
// a path after two slashes.
bool IsAmbiguousPath(std::string_view path);

// kInvalidArgument, which offers both spellings.
absl::Status TwoReadings(std::string_view first, std::string_view second);

// `url` with `port` for each host that has none.
Url WithPort(Url url, std::uint16_t port);

}  // namespace metastore::internal
