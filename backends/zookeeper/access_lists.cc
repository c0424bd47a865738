#include "backends/zookeeper/access_lists.h"

#include <fmt/core.h>

#include <algorithm>
#include <span>
#include <utility>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::zk {
namespace {

// No multi can hold these requests, so each goes alone, and heartbeats queue behind them.
constexpr std::size_t kListsAtOnce = 256;

// The server shows "x" for each password's hash unless the reader may administer the node.
bool IsMasked(const AccessEntry& entry) {
  return entry.scheme == "digest" && entry.id.ends_with(":x");
}

Result<AccessList> ToList(Connection::AclReply reply, std::string_view path) {
  if (reply.code != Code::kOk) return ToStatus(reply.code, path);
  if (std::ranges::none_of(reply.acl, IsMasked)) return std::move(reply.acl);
  return MakeError(Error::kPermissionDenied,
                   fmt::format("ZooKeeper hides part of the ACL of {} from a client that lacks the "
                               "admin right there",
                               Quote(path)));
}

absl::Status ToChangeStatus(Code code, std::string_view path) {
  if (code != Code::kInvalidAcl) return ToStatus(code, path);
  return MakeError(Error::kInvalidArgument,
                   "ZooKeeper refuses the ACL: an id is malformed, or the servers have no provider "
                   "for its scheme");
}

}  // namespace

Future<std::vector<Result<AccessList>>> GetAccessLists(ZooKeeperSession& session,
                                                       const Chroot& chroot,
                                                       std::vector<std::string> paths) {
  const std::vector<std::string> server_paths = chroot.ToServer(paths);
  std::vector<Result<AccessList>> lists;
  lists.reserve(paths.size());
  while (lists.size() < paths.size()) {
    const auto connection = session.connection();
    METASTORE_CO_CHECK(connection);
    const auto rest = std::span(server_paths).subspan(lists.size());
    const auto some = rest.first(std::min(rest.size(), kListsAtOnce));
    auto replies = co_await (*connection)->ReadAcls(some);
    METASTORE_CO_CHECK(replies);
    for (Connection::AclReply& reply : *replies) {
      if (IsAboutSession(reply.code)) co_return ToStatus(reply.code, "/");
      const std::string& path = paths[lists.size()];
      if (chroot.IsSystem(path)) reply.code = Code::kNoNode;
      lists.push_back(ToList(std::move(reply), path));
    }
  }
  co_return lists;
}

Future<std::vector<absl::Status>> SetAccessLists(ZooKeeperSession& session, const Chroot& chroot,
                                                 std::vector<AccessChange> changes) {
  std::vector<absl::Status> statuses;
  statuses.reserve(changes.size());
  while (statuses.size() < changes.size()) {
    const auto connection = session.connection();
    METASTORE_CO_CHECK(connection);
    const auto rest = std::span(changes).subspan(statuses.size());
    std::vector<Future<Code>> requests;
    for (const AccessChange& change : rest.first(std::min(rest.size(), kListsAtOnce))) {
      if (change.path == kPrivateRoot) {
        (*connection)->WriteAcl(chroot.ToServer(kStampsPath), *change.list).Detach();
      }
      requests.push_back(chroot.IsSystem(change.path)
                             ? Future<Code>::Ready(Code::kNoNode)
                             : (*connection)->WriteAcl(chroot.ToServer(change.path), *change.list));
    }
    const auto codes = co_await Collect(std::move(requests));
    METASTORE_CO_CHECK(codes);
    for (const Code code : *codes) {
      // Earlier changes have applied, so the error must not promise that nothing has.
      if (IsAboutSession(code)) {
        co_return MakeError(Error::kOutcomeUnknown, MessageOf(ToStatus(code, "/")));
      }
      statuses.push_back(ToChangeStatus(code, changes[statuses.size()].path));
    }
  }
  co_return statuses;
}

}  // namespace metastore::internal::zk
