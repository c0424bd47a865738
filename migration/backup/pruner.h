#pragma once

#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "core/store_core.h"
#include "migration/selection.h"

namespace metastore::internal::backup {

// Deletes the persistent records that a dump lacks. A parent of something that stays is emptied
// instead. It belongs to the loop.
class Pruner {
 public:
  explicit Pruner(StoreCore& core) : core_(core) {}

  // Call this for each record of the dump.
  void Keep(std::string_view path);
  // Then this, which lists what is to go at and below `root`, and writes nothing. `spared` is left
  // alone. So are the root's value and keys that are no path, unless the dump would have had them.
  Future<void> Survey(std::string root, Exclusions spared, bool sees_all_keys);

  bool finished() const { return surplus_.empty(); }
  // Removes some thousand records at most, and gives their paths.
  Future<std::vector<std::string>> Step();

 private:
  struct Surplus {
    std::string path;
    Version version;
    bool has_value = false;
    std::ptrdiff_t depth = 0;
  };

  void KeepParentsOf(std::string_view path);
  bool IsKeptParent(const std::string& path) const;
  absl::Status Note(Entry& entry, bool spared, std::uint32_t epoch);

  StoreCore& core_;
  // Hashes of paths. One that collides can only save a record from deletion.
  std::unordered_set<std::size_t> dumped_;
  std::unordered_set<std::size_t> parents_;
  // The deepest come last.
  std::vector<Surplus> surplus_;
};

}  // namespace metastore::internal::backup
