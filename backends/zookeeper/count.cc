#include "backends/zookeeper/count.h"

#include <optional>
#include <utility>
#include <vector>

#include "core/path.h"

namespace metastore::internal::zk {
namespace {

// The server answers each count by going through every node that it holds, so many would stall it.
constexpr std::size_t kMaxCountsAtOnce = 16;

// The count of `root`, less that of each subtree. Nullopt if the server will not give them all.
Future<std::optional<std::int64_t>> CountBySubtraction(Reader& reader, const std::string& root,
                                                       const std::set<std::string>& skip) {
  std::optional<std::int64_t> unknown;
  if (skip.size() >= kMaxCountsAtOnce) co_return unknown;
  std::vector<std::string> paths(1, root);
  paths.insert(paths.end(), skip.begin(), skip.end());
  const auto nodes = co_await reader.Read(Query::kDescendants, std::move(paths), true);
  if (ErrorOf(nodes) == Error::kUnsupported) co_return unknown;
  METASTORE_CO_CHECK(nodes);

  std::int64_t count = 0;
  for (std::size_t i = 0; i < nodes->size(); ++i) {
    const Node& node = (*nodes)[i];
    if (node.code == Code::kNoNode) continue;
    if (node.code != Code::kOk) co_return unknown;
    count += i == 0 ? node.descendants : -(1 + node.descendants);
  }
  co_return std::optional(count);
}

// Lists the tree level by level. A node that may not be listed counts as one, as in a census.
Future<std::int64_t> CountByListing(Reader& reader, const std::string& root,
                                    const std::set<std::string>& skip) {
  std::int64_t count = 0;
  std::vector<std::string> level(1, root);
  for (bool top = true; !level.empty(); top = false) {
    const auto lists = co_await reader.Read(Query::kChildren, level, top);
    METASTORE_CO_CHECK(lists);
    std::vector<std::string> below;
    for (std::size_t i = 0; i < level.size(); ++i) {
      const Node& list = (*lists)[i];
      if (list.code == Code::kNoNode || (list.code == Code::kNoAuth && !top)) continue;
      if (list.code != Code::kOk) co_return ToStatus(list.code, level[i]);
      for (const std::string& name : list.children) {
        std::string child = JoinPath(level[i], name);
        if (!skip.contains(child)) below.push_back(std::move(child));
      }
    }
    count += std::ssize(below);
    level = std::move(below);
  }
  co_return count;
}

}  // namespace

Future<std::int64_t> CountNodes(Reader& reader, std::string root, std::set<std::string> skip) {
  const auto counted = co_await CountBySubtraction(reader, root, skip);
  METASTORE_CO_CHECK(counted);
  if (*counted) co_return **counted;
  co_return co_await CountByListing(reader, root, skip);
}

}  // namespace metastore::internal::zk
