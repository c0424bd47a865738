#pragma once

#include <absl/container/flat_hash_map.h>

#include <list>
#include <string_view>
#include <vector>

#include "core/call.h"

namespace metastore::internal {

// Keeps the calls on one path in the order of their arrival. One write at a time has a path's turn,
// and later writes and fresh gets wait for it. A get only waits, and holds no turn itself.
//
// A transaction goes once it has the turn of each of its paths. It joins all their queues at once,
// so a call only ever waits for earlier ones, and no two can wait for each other.
class Turns {
 public:
  // For a write or a fresh get. Gives whether it may go now.
  bool Join(Call& call);
  // Gives up the call's turns and its places in the queues, if it has any. Returns the calls that
  // may go as a result.
  std::vector<Call*> Leave(Call& call);

 private:
  // A path has an entry while a write has its turn. The key is a view of that write's own string,
  // by whose address Leave knows it, so calls that have joined must not share a TransactionCall.
  // The list holds those that wait.
  absl::flat_hash_map<std::string_view, std::list<Call*>, std::hash<std::string_view>,
                      std::equal_to<>>
      paths_;
};

}  // namespace metastore::internal
