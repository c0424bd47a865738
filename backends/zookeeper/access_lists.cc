#include "backends/zookeeper/access_lists.h"

#include <fmt/core.h>

#include <algorithm>
#include <span>
#include <utility>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::zk {
namespace {

constexpr Duration kLongestIdle = std::chrono::seconds(1);
// No multi can hold a change, so each goes alone, and heartbeats queue behind them.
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

Future<std::vector<Result<AccessList>>> AccessLists::Get(std::vector<std::string> paths) {
  std::unique_ptr<AclCheck> check = std::move(spare_);
  if (!check) check = std::make_unique<AclCheck>(loop_, session_);
  auto replies = co_await check->Read(chroot_.ToServer(paths));
  METASTORE_CO_CHECK(replies);
  spare_ = std::move(check);
  idle_.After(kLongestIdle, [this] { Rest(); });
  std::vector<Result<AccessList>> lists;
  lists.reserve(paths.size());
  for (Connection::AclReply& reply : *replies) {
    const std::string& path = paths[lists.size()];
    if (chroot_.IsSystem(path)) reply.code = Code::kNoNode;
    lists.push_back(ToList(std::move(reply), path));
  }
  co_return lists;
}

Future<std::vector<absl::Status>> AccessLists::Set(std::vector<AccessChange> changes) {
  std::vector<absl::Status> statuses;
  statuses.reserve(changes.size());
  const bool stamps_follow =
      std::ranges::find(changes, kStampsPath, &AccessChange::path) == changes.end();
  while (statuses.size() < changes.size()) {
    const auto connection = session_.connection();
    METASTORE_CO_CHECK(connection);
    const auto rest = std::span(changes).subspan(statuses.size());
    std::vector<Future<Code>> requests;
    for (const AccessChange& change : rest.first(std::min(rest.size(), kListsAtOnce))) {
      if (change.path == kPrivateRoot && stamps_follow) {
        (*connection)->WriteAcl(chroot_.ToServer(kStampsPath), *change.list).Detach();
      }
      requests.push_back(
          chroot_.IsSystem(change.path)
              ? Future<Code>::Ready(Code::kNoNode)
              : (*connection)->WriteAcl(chroot_.ToServer(change.path), *change.list));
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
