#include "backends/zookeeper/replicas.h"

#include <algorithm>
#include <set>

#include "core/async.h"
#include "core/path.h"

namespace metastore::internal::zk {
namespace {

// Values have up to a megabyte, and paths must fit a server with a low jute.maxbuffer.
constexpr std::size_t kPathsPerComparison = 32;
constexpr std::size_t kPathBytesPerComparison = 6000;

using Replicas = std::vector<std::shared_ptr<Channel>>;
// For each server, a node for each path.
using Views = std::vector<std::vector<Node>>;

Future<Views> ReadEverywhere(const Replicas& servers, Query query,
                             const std::vector<std::string>& paths) {
  std::vector<Future<std::vector<Node>>> reads;
  for (const auto& server : servers) reads.push_back(server->Read(query, paths));
  return Collect(std::move(reads));
}

Future<void> CatchUpEverywhere(const Replicas& servers) {
  std::vector<Future<void>> barriers;
  for (const auto& server : servers) barriers.push_back(server->Barrier());
  return AllOf(std::move(barriers));
}

std::vector<Node> NodesAt(const Views& views, std::size_t index) {
  std::vector<Node> nodes;
  for (const std::vector<Node>& view : views) nodes.push_back(view[index]);
  return nodes;
}

// A missing child shows at its own path, so the counts of children are left out.
bool AllAgree(const std::vector<Node>& nodes) {
  return std::ranges::all_of(nodes, [&first = nodes.front()](const Node& node) {
    return node.code == first.code && node.data == first.data &&
           node.stat.mzxid == first.stat.mzxid && node.stat.owner == first.stat.owner;
  });
}

// Whether each server still has what `suspect` says. After a barrier, a server has all that any
// other had shown before it, so one that only lagged has changed. It takes two rounds, since a
// znode can be absent on one server before its creation and after its deletion, and present on
// another in between.
Future<bool> Persists(Replicas servers, Disagreement suspect) {
  const std::vector<std::string> path(1, suspect.path);
  for (int round = 0; round < 2; ++round) {
    const absl::Status caught_up = co_await CatchUpEverywhere(servers);
    METASTORE_CO_CHECK(caught_up);
    const auto views = co_await ReadEverywhere(servers, Query::kData, path);
    METASTORE_CO_CHECK(views);
    if (NodesAt(*views, 0) != suspect.nodes) co_return false;
  }
  co_return true;
}

std::vector<std::string> TakeSome(std::vector<std::string>& paths) {
  std::vector<std::string> some;
  for (std::size_t bytes = 0; !paths.empty() && some.size() < kPathsPerComparison;) {
    bytes += paths.back().size();
    if (!some.empty() && bytes > kPathBytesPerComparison) break;
    some.push_back(std::move(paths.back()));
    paths.pop_back();
  }
  return some;
}

}  // namespace

Future<std::vector<Disagreement>> CompareReplicas(std::vector<std::shared_ptr<Channel>> servers,
                                                  std::string root, std::size_t most) {
  std::vector<Disagreement> found;
  std::vector<std::string> unvisited(1, root);
  while (!unvisited.empty() && found.size() < most) {
    const std::vector<std::string> paths = TakeSome(unvisited);
    const auto views = co_await ReadEverywhere(servers, Query::kData, paths);
    METASTORE_CO_CHECK(views);
    std::vector<std::string> parents;
    for (std::size_t i = 0; i < paths.size(); ++i) {
      const Disagreement suspect = {paths[i], NodesAt(*views, i)};
      const auto has_children = [](const Node& node) { return node.stat.children > 0; };
      if (std::ranges::any_of(suspect.nodes, has_children)) parents.push_back(paths[i]);
      if (AllAgree(suspect.nodes) || found.size() == most) continue;
      const auto persists = co_await Persists(servers, suspect);
      METASTORE_CO_CHECK(persists);
      if (*persists) found.push_back(suspect);
    }
    if (parents.empty()) continue;
    const auto listings = co_await ReadEverywhere(servers, Query::kChildren, parents);
    METASTORE_CO_CHECK(listings);
    std::set<std::string> children;
    for (const std::vector<Node>& listing : *listings) {
      for (std::size_t i = 0; i < parents.size(); ++i) {
        for (const std::string& name : listing[i].children) {
          children.insert(JoinPath(parents[i], name));
        }
      }
    }
    children.erase(std::string(kSystemPath));
    unvisited.insert(unvisited.end(), children.begin(), children.end());
  }
  co_return found;
}

}  // namespace metastore::internal::zk
