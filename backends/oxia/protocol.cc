#include "backends/oxia/protocol.h"

#include <fmt/core.h>
#include <oxia.pb.h>
#include <xxhash.h>

#include <algorithm>
#include <array>

#include "core/text.h"

namespace metastore::internal::oxia {
namespace {

namespace pb = wire::oxia;

struct KnownError {
  std::string_view reason;  // from Oxia 0.17
  int old_code;             // up to Oxia 0.16
  Error kind;
  bool refused;
  std::string_view meaning;
};

constexpr int kNoOldCode = -1;

// A leader that is closing answers writes that it has already logged with the last three, so those
// are no refusals.
constexpr std::array<KnownError, 13> kKnownErrors = {{
    {"NODE_IS_NOT_LEADER", 106, Error::kUnavailable, true, "does not lead the shard"},
    {"NODE_IS_NOT_MEMBER", 112, Error::kUnavailable, true, "does not hold the shard"},
    {"SHARD_NOT_FOUND", kNoOldCode, Error::kUnavailable, true, "does not know the shard"},
    {"INVALID_STATUS", 102, Error::kUnavailable, true, "is in an election"},
    {"NOT_INITIALIZED", 100, Error::kUnavailable, true, "has not heard from its coordinator"},
    {"SESSION_NOT_FOUND", 108, Error::kSessionLost, true, "does not know the session"},
    {"INVALID_SESSION_TIMEOUT", 109, Error::kInvalidArgument, true, "refused the session timeout"},
    {"NAMESPACE_NOT_FOUND", 110, Error::kInvalidArgument, true,
     "has no such namespace; check the URL, or add it to the cluster's configuration"},
    {"NOTIFICATIONS_NOT_ENABLED", 111, Error::kUnsupported, true,
     "has notifications turned off for this namespace; set notificationsEnabled"},
    // Only `metastore serve` says this.
    {"DISK_FULL", kNoOldCode, Error::kOverloaded, true,
     "has a full disk; make room on it (reads and deletes still work)"},
    {"ABORTED", 103, Error::kUnavailable, false, "gave the call up"},
    {"RESOURCE_UNAVAILABLE", 104, Error::kUnavailable, false, "is closing the shard"},
    {"INVALID_TERM", 101, Error::kUnavailable, false, "is in an election"},
}};

std::string PlainAddress(std::string_view address) {
  constexpr std::string_view kTls = "tls://";
  if (address.starts_with(kTls)) address.remove_prefix(kTls.size());
  return std::string(address);
}

struct Details {
  std::string reason;
  std::string leader;
};

Details ParseDetails(const std::string& bytes) {
  Details found;
  pb::ErrorDetails all;
  if (!all.ParseFromString(bytes)) return found;
  for (const auto& detail : all.details()) {
    pb::LeaderHint hint;
    pb::ErrorInfo info;
    if (detail.type_url().ends_with(".LeaderHint") && hint.ParseFromString(detail.value())) {
      found.leader = PlainAddress(hint.leader());
    } else if (detail.type_url().ends_with("/google.rpc.ErrorInfo") &&
               info.ParseFromString(detail.value()) && info.domain() == "oxia.io") {
      found.reason = info.reason();
      for (const auto& entry : info.metadata()) {
        if (entry.key() == "leader") found.leader = PlainAddress(entry.value());
      }
    }
  }
  return found;
}

bool CoversEveryHash(const std::vector<Assignment>& sorted) {
  std::uint64_t next = 0;
  for (const Assignment& each : sorted) {
    if (each.hashes.first != next || each.hashes.last < each.hashes.first) return false;
    next = std::uint64_t{each.hashes.last} + 1;
  }
  return next == std::uint64_t{1} << 32;
}

}  // namespace

bool IsBookkeeping(std::string_view key) {
  return key.starts_with(kScratchPrefix) || key.starts_with(".pulsar-oxia-session-canary-");
}

std::uint32_t HashOf(std::string_view key) {
  return static_cast<std::uint32_t>(XXH3_64bits(key.data(), key.size()));
}

absl::StatusOr<std::vector<Assignment>> ParseAssignments(const std::string& message,
                                                         std::string_view namespace_name) {
  pb::Assignments all;
  if (!all.ParseFromString(message)) return MalformedReply("GetShardAssignments");
  std::vector<Assignment> shards;
  for (const auto& entry : all.namespaces()) {
    if (entry.name() != namespace_name) continue;
    if (entry.table().router() > pb::ShardTable::ROUTER_XXH3) {
      return MakeError(
          Error::kUnsupported,
          fmt::format("namespace {} routes keys by an unknown hash", Quote(namespace_name)));
    }
    for (const pb::Shard& shard : entry.table().shards()) {
      shards.push_back({.shard = shard.id(),
                        .hashes = {shard.hashes().first(), shard.hashes().last()},
                        .leader = PlainAddress(shard.leader())});
    }
  }
  std::ranges::sort(shards, {}, [](const Assignment& each) { return each.hashes.first; });
  if (!CoversEveryHash(shards)) {
    return MakeError(Error::kUnavailable, fmt::format("the shards of namespace {} are not ready",
                                                      Quote(namespace_name)));
  }
  return shards;
}

Failure Diagnose(const rpc::Status& status, std::string_view address) {
  Details details = ParseDetails(status.details);
  Failure failure;
  failure.leader = std::move(details.leader);
  for (const KnownError& known : kKnownErrors) {
    if (known.reason != details.reason && known.old_code != static_cast<int>(status.code)) continue;
    failure.error = MakeError(known.kind, fmt::format("{} {}", Printable(address), known.meaning));
    failure.refused = known.refused;
    return failure;
  }
  failure.error = rpc::ToError(status, address);
  const Error kind = ErrorOf(failure.error);
  failure.refused = kind == Error::kUnauthenticated || kind == Error::kPermissionDenied ||
                    kind == Error::kUnsupported;
  if (kind == Error::kPermissionDenied) {
    failure.error = MakeError(
        kind, MessageOf(failure.error) + "; name the server as its cluster's configuration does");
  } else if (kind == Error::kInternal) {
    // A server that is shutting down passes on whatever its storage says.
    failure.error = MakeError(Error::kUnavailable, MessageOf(failure.error));
  } else if (kind == Error::kNone) {
    failure.error = MakeError(Error::kUnavailable, Printable(address) + " ended the stream");
  }
  return failure;
}

absl::Status MalformedReply(std::string_view method) {
  return MakeError(Error::kInternal,
                   fmt::format("Oxia's reply to {} does not fit the request", method));
}

KeyRange LevelBelow(std::string_view path, int depth) {
  std::string prefix(path);
  if (path != "/") prefix += '/';
  KeyRange range(prefix, prefix + '/');
  for (int level = 1; level < depth; ++level) {
    range.start += "\x01/";  // before every name that a path can have
    range.end += '/';
  }
  return range;
}

int DepthOf(std::string_view key) { return static_cast<int>(std::ranges::count(key, '/')); }

// Those with three slashes share their level with the keys of sessions, and deeper ones are alone.
// Before 0.15, keys were compared name by name, so the first range has all.
std::vector<KeyRange> IndexRanges(bool legacy) {
  std::vector<KeyRange> ranges = {{"__oxia/idx/\x01/", "__oxia/idy/\x01/"}};
  if (!legacy) ranges.emplace_back("__oxia/idx/\x01/\x01/", "");
  return ranges;
}

bool ChildrenComeFirst(std::string_view left, std::string_view right) {
  const std::size_t shared = std::min(left.size(), right.size());
  const int order = left.substr(0, shared).compare(right.substr(0, shared));
  return order != 0 ? order < 0 : left.size() > right.size();
}

bool MayHaveMissed(std::int64_t last, std::int64_t offset, bool resumed) {
  return offset != last + 1 && (resumed || offset != last + 2);
}

}  // namespace metastore::internal::oxia
