#include "backends/zookeeper/count.h"

#include <optional>
#include <utility>
#include <vector>

#include "core/path.h"

namespace metastore::internal::zk {
namespace {

// The server answers each count by going through every node that it holds, so many would stall it.
constexpr std::size_t kMaxCountsAtOnce = 16;
// Listing more nodes than this costs more than a count.
constexpr std::size_t kMostNodesToList = 5000;

// Whether `path` holds the library's or the server's own records, which are few.
bool IsBookkeeping(std::string_view path) {
  return path == kSystemPath || path.ends_with(kPrivateRoot);
}

// The nodes at and below `root`. Nullopt if they are many, or some may not be listed.
Future<std::optional<std::int64_t>> CountFewNodes(Reader& reader, std::string root) {
  std::optional<std::int64_t> unknown;
  std::int64_t count = 0;
  std::vector<std::string> level(1, root);
  while (!level.empty()) {
    if (count + level.size() > kMostNodesToList) co_return unknown;
    const auto lists = co_await reader.Read(Query::kChildren, level, /*fresh=*/count == 0);
    METASTORE_CO_CHECK(lists);
    std::vector<std::string> below;
    for (std::size_t i = 0; i < level.size(); ++i) {
      const Node& list = (*lists)[i];
      if (list.code == Code::kNoNode) continue;
      if (list.code != Code::kOk) co_return unknown;
      ++count;
      for (const std::string& name : list.children) below.push_back(JoinPath(level[i], name));
    }
    level = std::move(below);
  }
  co_return std::optional(count);
}

// The count of `root`, less that of each subtree. Nullopt if the server will not give them all.
Future<std::optional<std::int64_t>> CountBySubtraction(Reader& reader, const std::string& root,
                                                       const std::set<std::string>& skip) {
  std::optional<std::int64_t> unknown;
  if (skip.size() >= kMaxCountsAtOnce) co_return unknown;
  std::int64_t count = 0;
  std::vector<std::string> paths(1, root);
  for (const std::string& subtree : skip) {
    Result<std::optional<std::int64_t>> listed = unknown;
    if (IsBookkeeping(subtree)) listed = co_await CountFewNodes(reader, subtree);
    METASTORE_CO_CHECK(listed);
    count -= listed->value_or(0);
    if (!*listed) paths.push_back(subtree);
  }
  const auto nodes = co_await reader.Read(Query::kDescendants, std::move(paths), true);
  if (ErrorOf(nodes) == Error::kUnsupported) co_return unknown;
  METASTORE_CO_CHECK(nodes);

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
