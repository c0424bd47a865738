// What can be known to stop a migration before anyone pauses. Each blocker says what to do.
#pragma once

#include <metastore/migration.h>

#include <memory>
#include <string>
#include <vector>

#include "migration/control.h"
#include "migration/selection.h"

namespace metastore::internal {

// What the checks look at.
struct Prospect {
  Prospect() = default;

  std::shared_ptr<Session> source;
  std::shared_ptr<Session> target;
  // The source's, before this attempt wrote its flag.
  Control control;
  MigrationOptions options;
  std::shared_ptr<const Selection> selection;
  // The target is sealed, and takes no trial writes.
  bool sealed = false;
  // The value of the target's root is an outdated one, which a move back replaces.
  bool replaces_root = false;
};

// For a target that is the source.
std::string ItselfBlocker(const MigrationOptions& options);

// Of the URLs alone. Empty if there is none.
std::string OverlapBlocker(const Url& source, const Url& target, const MigrationOptions& options);

// Of the records in a target that had `marker`. Empty if there is none.
Future<std::string> OccupancyBlocker(std::shared_ptr<Session> target, Marker marker);

// The epoch that the data will have in the target.
std::uint32_t EpochOfMove(const Control& source, const Control& target);

// `found` is the target's control records.
Future<std::vector<std::string>> TargetBlockers(Prospect prospect, Control found);

// What the source can do and the target cannot, apart from what the operator gives up.
Capabilities LackedByTarget(const Prospect& prospect);

// Who takes part in an attempt, and what is wrong with them.
struct Attendance {
  Attendance() = default;

  std::vector<std::string> participants;
  std::vector<std::string> blockers;
  std::vector<std::string> notes;
  // One of our own clients is silent, or cannot use the target.
  bool at_fault = false;
  bool has_brokers = false;
};

// `silent` are those that have not answered the probe of `attempt`.
Future<Attendance> TakeAttendance(Prospect prospect, std::string attempt,
                                  std::vector<std::string> silent);

// "a", or "(1) a (2) b". An error is one line, since the command escapes a line break in it.
std::string InOneLine(const std::vector<std::string>& items);

inline constexpr std::size_t kMostExamples = 20;
// "a, b, c and 7 more".
std::string Enumerate(const std::vector<std::string>& items, std::size_t total);

}  // namespace metastore::internal
