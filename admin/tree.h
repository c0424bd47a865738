// Reads a whole subtree for an operator's tools, by one scan in place of a listing for each record.
#pragma once

#include <metastore/store.h>

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/store_core.h"

namespace metastore::internal {

struct TreeNode {
  // Absent for a parent that is only implied, and for a record that may not be read.
  std::optional<Stat> stat;
  // Only an ephemeral record's value is kept. `size` and `digest` describe that of any record.
  std::string value;
  std::size_t size = 0;
  // A hash of the value; all zeros for an empty one.
  std::array<std::uint64_t, 2> digest = {};
  std::size_t children = 0;
  std::int64_t next_sequence = 0;
  // This client may not read it, and so does not know what is below it either.
  bool unreadable = false;
};

TreeNode NodeOf(Record record);

// By path. With each path it has all of that path's ancestors, up to the root that was read.
using RecordTree = std::map<std::string, TreeNode, std::less<>>;

// What is at and below `root`; empty if there is nothing. It is fresh, but no snapshot. The store's
// timeout bounds each wait for the server, and not the whole. Thread-safe.
Future<RecordTree> ReadTree(const Store& store, std::string root);
// The same, on the loop.
Future<RecordTree> ScanTree(std::shared_ptr<StoreCore> core, std::string root);

std::vector<std::string> UnreadableIn(const RecordTree& tree);

// Those of `paths` that have an access list which a copy would lack. Thread-safe.
Future<std::vector<std::string>> FindRestricted(const Store& store, std::vector<std::string> paths);

}  // namespace metastore::internal
