// What a copier knows of each record. It becomes the target's table of versions.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "migration/acls/rights.h"
#include "migration/coordinator/checkpoint.h"
#include "migration/versions.h"

namespace metastore::internal {

// Belongs to the loop, and must outlive a call of Save.
class CopyLedger {
 public:
  struct Line {
    // Its `target_revision` is 0 while the record is not known to have a copy.
    Lineage lineage;
    // The surveys that last met it.
    std::uint32_t in_source = 0;
    std::uint32_t in_target = 0;
  };

  // Null if the record is unknown. Change its lineage only by Note.
  Line* Find(PathKey key);
  const std::unordered_map<PathKey, Line>& lines() const { return lines_; }
  // The persistent records that have a copy.
  std::uint64_t CountCopies() const;

  Line& Note(PathKey key, const Stat& source, std::int64_t target_revision);
  void Forget(PathKey key);

  // Adds a layer to the table, with what has changed since the last call. `access_list` may be
  // null.
  Future<void> Save(std::shared_ptr<Session> target, std::optional<Guard> guard,
                    std::string attempt, ListPtr access_list, Checkpoint checkpoint);

 private:
  LineageList TakeUnsaved();

  std::unordered_map<PathKey, Line> lines_;
  VersionTableWriter table_;
  // Since the table's first layer was saved.
  std::optional<std::unordered_set<PathKey>> unsaved_;
};

// `status`, as the error of a write to the target.
absl::Status CannotCopy(const absl::Status& status, std::string_view path);

}  // namespace metastore::internal
