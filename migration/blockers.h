// What can be known to stop a migration before anyone pauses. Each blocker says what to do.
#pragma once

#include <metastore/migration.h>

#include <memory>
#include <string>
#include <vector>

#include "migration/control.h"
#include "migration/copier.h"

namespace metastore::internal {

// What the checks look at.
struct Prospect {
  Prospect() = default;

  std::shared_ptr<Session> source;
  std::shared_ptr<Session> target;
  // The source's, before this attempt wrote its flag.
  Control control;
  MigrationOptions options;
};

// Of the URLs alone. Empty if there is none.
std::string OverlapBlocker(const Url& source, const Url& target);

// Of the records in a target that had `marker`. Empty if there is none.
Future<std::string> OccupancyBlocker(std::shared_ptr<Session> target, Marker marker);

// `found` is the target's control records.
Future<std::vector<std::string>> TargetBlockers(Prospect prospect, Control found);

// Reads the whole source, to count it and to find what would not survive.
Future<MigrationPlan> SurveySource(Prospect prospect, Checkpoint checkpoint);

// "a, b, c and 7 more".
std::string Enumerate(const std::vector<std::string>& items, std::size_t total);

}  // namespace metastore::internal
