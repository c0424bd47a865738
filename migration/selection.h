// What a migration does with each thing that its source holds: it copies it, leaves it behind on
// purpose, or refuses to go on. The plan, the copy and the checks afterwards all ask here.
#pragma once

#include <metastore/migration.h>

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/retrying.h"

namespace metastore::internal {

// The names that an operator has excluded, each spelled as Printable spells it.
class Exclusions {
 public:
  Exclusions() = default;
  explicit Exclusions(const std::vector<std::string>& names);

  // The name that covers `path`, or null. "/" covers only the root's own value.
  const std::string* Find(std::string_view path) const;
  // Sorted.
  std::vector<std::string> names() const { return {names_.begin(), names_.end()}; }

 private:
  std::set<std::string, std::less<>> names_;
};

// Reads MigrationOptions::exclude as it was typed. A name loses a trailing slash and the spaces
// around it, unless `source` has a key of just that spelling.
//   kInvalidArgument: a name is empty or lies in the library's own records, or there are too many.
Future<Exclusions> ResolveExclusions(std::shared_ptr<Session> source,
                                     std::vector<std::string> typed);

// Why a record cannot be moved as it is.
struct Obstacle {
  std::string fault;  // completes "PATH: ..."
  std::string_view remedy;
};

class Selection {
 public:
  Selection() = default;
  // `pulsar` says that the source is Pulsar's store.
  Selection(Exclusions exclusions, const Traits& source, const Traits& target, bool pulsar,
            const MigrationOptions& options);

  const Exclusions& exclusions() const { return exclusions_; }
  // Whether records get the places that Pulsar expects in the target.
  bool places_for_pulsar() const { return places_for_pulsar_; }

  // Whether the record is to be copied, or if it is ephemeral, re-created by its owner.
  bool Takes(std::string_view path) const;
  // Subtrees of which nothing is taken, apart from "/.metastore". None lies inside another.
  const std::vector<std::string>& skipped() const { return skipped_; }
  bool Skips(std::string_view path) const;

  // For a record that is taken.
  std::optional<Obstacle> ObstacleOf(const Entry& entry) const;
  // The same, as an error that names the record and the remedy.
  absl::Status Check(const Entry& entry) const;
  // For a persistent record without an obstacle. Null if its path alone places it.
  std::shared_ptr<const Placement> PlacementOf(std::string_view path, std::string_view value) const;

  bool minds_acls() const { return minds_acls_; }
  bool minds_partition_keys() const { return minds_partition_keys_; }

 private:
  Exclusions exclusions_;
  std::vector<std::string> skipped_;
  bool places_for_pulsar_ = false;
  bool minds_acls_ = false;
  bool minds_partition_keys_ = false;
  bool minds_indexes_ = false;
};

// For judging a migration that is over, whose operator has accepted whatever it dropped.
Selection SelectionAfter(const std::vector<std::string>& excluded, const Traits& source,
                         const Traits& target, bool pulsar);

// A census of `store`, without the subtrees that `selection` skips. It must outlive the scan.
Future<void> TakeCensus(Session& store, const Selection& selection, bool acls, PageHandler handler);

}  // namespace metastore::internal
