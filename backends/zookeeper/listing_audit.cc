#include "backends/zookeeper/listing_audit.h"

#include <algorithm>

#include "core/path.h"

namespace metastore::internal::zk {
namespace {

constexpr Duration kAfterChange = std::chrono::milliseconds(250);
constexpr Duration kBetweenRootListings = std::chrono::seconds(10);

// Long listings are made less often, so that each node costs the server about the same.
Duration Stretched(Duration wait, std::size_t names) {
  constexpr std::size_t kNamesPerWait = 2500;
  return wait * static_cast<Duration::rep>(1 + names / kNamesPerWait);
}

std::size_t HashOfName(std::string_view name) { return std::hash<std::string_view>()(name); }

}  // namespace

bool ListingAudit::OnListing(const std::string& path, const Node& listing, bool root, Time now) {
  const auto node = nodes_.try_emplace(path).first;
  Expectation& expected = node->second;
  std::size_t names = 0;
  for (const std::string& name : listing.children) names ^= HashOfName(name);
  const bool surprise =
      expected.listed && (expected.code != listing.code || expected.names != names);

  expected.listed = true;
  expected.root = root;
  expected.code = listing.code;
  expected.names = names;
  expected.count = listing.children.size();
  Schedule(node, root ? now + Stretched(kBetweenRootListings, expected.count) : Time::max());
  if (!root && listing.code != Code::kOk) Erase(node);
  return surprise;
}

void ListingAudit::OnChange(EventType type, std::string_view path, Time now) {
  if (type == EventType::kModified) return;
  if (const auto parent = nodes_.find(ParentOf(path)); parent != nodes_.end()) {
    parent->second.names ^= HashOfName(NameOf(path));
  }
  const auto node = nodes_.find(path);
  if (node == nodes_.end()) return;
  if (type == EventType::kCreated) {
    node->second.code = Code::kOk;
    ListSoon(path, now);
  } else if (node->second.root) {
    node->second.code = Code::kNoNode;
  } else {
    Erase(node);
  }
}

void ListingAudit::ListSoon(std::string_view path, Time now) {
  const auto node = nodes_.try_emplace(std::string(path)).first;
  Schedule(node, std::min(node->second.due, now + Stretched(kAfterChange, node->second.count)));
}

void ListingAudit::Forget(std::string_view root,
                          const std::function<bool(std::string_view)>& still_watched) {
  auto node = nodes_.lower_bound(root);
  while (node != nodes_.end() && node->first.starts_with(root)) {
    node = still_watched(node->first) ? std::next(node) : Erase(node);
  }
}

std::vector<std::string> ListingAudit::TakeDue(Time now) {
  std::vector<std::string> paths;
  while (next_due() <= now) {
    paths.push_back(agenda_.begin()->second);
    Schedule(nodes_.find(paths.back()), now + kBetweenRootListings);
  }
  return paths;
}

void ListingAudit::Schedule(Nodes::iterator node, Time due) {
  const Time before = std::exchange(node->second.due, due);
  if (before != Time::max()) agenda_.erase({before, node->first});
  if (due != Time::max()) agenda_.emplace(due, node->first);
}

ListingAudit::Nodes::iterator ListingAudit::Erase(Nodes::iterator node) {
  Schedule(node, Time::max());
  return nodes_.erase(node);
}

}  // namespace metastore::internal::zk
