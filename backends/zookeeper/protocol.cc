#include "backends/zookeeper/protocol.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::zk {
namespace {

std::optional<std::chrono::system_clock::time_point> ToTime(std::int64_t since_1970) {
  using std::chrono::milliseconds;
  using std::chrono::system_clock;
  constexpr auto kLatest = std::chrono::floor<milliseconds>(system_clock::duration::max());
  if (since_1970 <= 0 || since_1970 > kLatest.count()) return std::nullopt;
  return system_clock::time_point(milliseconds(since_1970));
}

}  // namespace

absl::Status ToStatus(Code code, std::string_view path) {
  const auto about = [path](Error kind, std::string_view what) {
    return MakeError(kind, fmt::format("{} {}", Quote(path), what));
  };
  switch (code) {
    case Code::kOk:
      return absl::OkStatus();
    case Code::kNoNode:
      return about(Error::kNotFound, "does not exist");
    case Code::kNodeExists:
      return about(Error::kBadVersion, "already exists");
    case Code::kBadVersion:
      return about(Error::kBadVersion, "is not at the expected version");
    case Code::kNotEmpty:
      return about(Error::kNotEmpty, "has children");
    case Code::kNoChildrenForEphemerals:
      return about(Error::kInvalidArgument,
                   "is below an ephemeral record, which can have no children");
    case Code::kBadArguments:
      return about(Error::kInvalidArgument, "is not a path that ZooKeeper allows this on");
    case Code::kNoAuth:
      return about(Error::kPermissionDenied,
                   "is protected by a ZooKeeper ACL; check the username and password");
    case Code::kInvalidAcl:
      return about(Error::kInvalidArgument,
                   "cannot be created: ZooKeeper refuses the acl of the credentials");
    case Code::kQuotaExceeded:
      return about(Error::kOverloaded, "would exceed a hard quota of ZooKeeper; see listquota");
    case Code::kEphemeralOnLocalSession:
      return about(
          Error::kUnsupported,
          "cannot be ephemeral, since ZooKeeper keeps its sessions local; set "
          "localSessionsUpgradingEnabled=true on the servers, or open the store read-only");
    case Code::kSessionExpired:
      return MakeError(Error::kSessionLost, "ZooKeeper has expired the session");
    case Code::kSessionMoved:
      return MakeError(Error::kUnavailable, "the session has moved to another ZooKeeper server");
    case Code::kThrottled:
      return MakeError(Error::kUnavailable, "ZooKeeper is throttling requests, to shed load");
    case Code::kNotReadOnly:
      return MakeError(Error::kUnavailable, "the ZooKeeper server has no quorum");
    case Code::kAuthFailed:
      return MakeError(Error::kUnauthenticated, "ZooKeeper refused the digest credentials");
    case Code::kAuthRequired:
      return MakeError(Error::kUnauthenticated,
                       "ZooKeeper admits only authenticated clients; give a username and password "
                       "if digest is among its enforce.auth.schemes, or else a SASL login: a "
                       "keytab_file for Kerberos, or sasl = DIGEST-MD5");
    case Code::kUnimplemented:
      return MakeError(Error::kUnsupported, "the server is too old; use ZooKeeper 3.6 or later");
    default:
      return about(Error::kInternal, fmt::format("got ZooKeeper error {}", static_cast<int>(code)));
  }
}

bool IsAboutSession(Code code) {
  return code == Code::kSessionExpired || code == Code::kSessionMoved || code == Code::kThrottled ||
         code == Code::kNotReadOnly || code == Code::kAuthFailed || code == Code::kAuthRequired;
}

absl::Status CheckZxid(std::int64_t zxid) {
  if (zxid >= 0 && zxid < std::int64_t{1} << 52) return absl::OkStatus();
  return MakeError(Error::kUnsupported,
                   fmt::format("ZooKeeper's zxid {:#x} is too high for fencing tokens, which have "
                               "room for 1,048,575 of its epochs; dump the store, and restore it "
                               "to a new ensemble",
                               zxid));
}

Version ToVersion(std::int32_t version) { return Version(static_cast<std::uint32_t>(version)); }

Stat ToStat(const NodeStat& node, SessionId reader) {
  return {
      .version = ToVersion(node.version),
      .revision = std::max<std::int64_t>(node.mzxid, 1),  // the root is older than any transaction
      .session = node.owner,
      .ephemeral = node.owner != 0,
      .created_by_self = node.owner == reader,
      .in_this_session = node.owner == reader,
      .null_value = node.null_value,
      .created = ToTime(node.ctime),
      .modified = ToTime(node.mtime),
  };
}

std::int64_t NextSequenceOf(const NodeStat& node) {
  // The server counts creations, and reports creations plus deletions in a number that wraps.
  return (static_cast<std::uint32_t>(node.cversion) + static_cast<std::uint32_t>(node.children)) /
         2;
}

std::string Chroot::ToServer(std::string_view path) const {
  return path == "/" && !prefix_.empty() ? prefix_ : PrefixToServer(path);
}

std::vector<std::string> Chroot::ToServer(const std::vector<std::string>& paths) const {
  std::vector<std::string> translated;
  translated.reserve(paths.size());
  for (const std::string& path : paths) translated.push_back(ToServer(path));
  return translated;
}

std::string_view Chroot::FromServer(std::string_view path) const {
  if (prefix_.empty()) return path;
  if (!IsWithin(path, prefix_)) return {};
  return path == prefix_ ? "/" : path.substr(prefix_.size());
}

bool Chroot::IsSystem(std::string_view path) const {
  return prefix_.empty() && IsWithin(path, kSystemPath);
}

bool Chroot::Hides(std::string_view path) const {
  return IsSystem(path) || IsWithin(path, kStampsPath);
}

}  // namespace metastore::internal::zk
