#pragma once

#include <metastore/executor.h>

#include <cstddef>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backends/zookeeper/protocol.h"

namespace metastore::internal::zk {

// Finds the changes that a recursive watch leaves out. The server sends no event about a node that
// the watcher may not read, such as another login's entry in a lock's queue, yet lists its name.
//
// So each listing of a watched node also sets a one-time watch on its children, which fires on the
// strength of the parent's access list. A little after it fires, the node is listed again. If the
// names are not those of the last listing with the events since applied, some event was withheld.
// The roots of watches are also listed now and then, since a change of access list has no event.
//
// It only decides; Reader does the listing. It must be told of replies and events in the order in
// which they arrive on one connection. Paths are the server's.
class ListingAudit {
 public:
  // Whether the listing shows a change that no event has reported.
  bool OnListing(const std::string& path, const Node& listing, bool root, Time now);
  void OnChange(EventType type, std::string_view path, Time now);
  // The one-time watch has fired, or may be missing.
  void ListSoon(std::string_view path, Time now);

  // Stops auditing those nodes at or below `root` that are not `still_watched`.
  void Forget(std::string_view root, const std::function<bool(std::string_view)>& still_watched);

  // Time::max() if nothing is to be listed.
  Time next_due() const { return agenda_.empty() ? Time::max() : agenda_.begin()->first; }
  // The paths to list now. Each comes up again later, unless its listing arrives.
  std::vector<std::string> TakeDue(Time now);

 private:
  struct Expectation {
    bool listed = false;
    bool root = false;
    Code code = Code::kOk;
    // The hashes of the names, combined by exclusive or.
    std::size_t names = 0;
    std::size_t count = 0;
    Time due = Time::max();
  };
  using Nodes = std::map<std::string, Expectation, std::less<>>;

  void Schedule(Nodes::iterator node, Time due);
  Nodes::iterator Erase(Nodes::iterator node);

  Nodes nodes_;
  std::set<std::pair<Time, std::string>> agenda_;
};

}  // namespace metastore::internal::zk
