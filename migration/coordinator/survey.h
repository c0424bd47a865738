// The plan's reading of the whole source.
#pragma once

#include <metastore/migration.h>

#include <set>
#include <string>

#include "migration/acls/list_copier.h"
#include "migration/coordinator/blockers.h"
#include "migration/coordinator/checkpoint.h"
#include "migration/roots.h"

namespace metastore::internal {

// What a source asks of its target.
struct Demands {
  Demands() = default;

  std::uint64_t records = 0;
  std::uint64_t bytes = 0;
  std::size_t largest_value = 0;
  std::int64_t highest_version = 0;
  // Over all sequence counters.
  std::int64_t sequence_numbers = 0;
  // Some of the root's children.
  std::set<std::string> branches;
  // Set if some records have access lists, and the target is to get them.
  std::shared_ptr<ListCopier> lists;
};

struct Survey {
  Survey() = default;

  MigrationPlan plan;
  Demands demands;
  InnerEpochs inner_roots;
};

// Counts what the source holds, and finds what would not survive.
Future<Survey> SurveySource(Prospect prospect, Checkpoint checkpoint);

// Tries whether the target can meet `demands`, and adds to the plan's blockers and notes.
// `import_versions` says that its versions must pass those of the source.
Future<void> TryTarget(Prospect prospect, Demands demands, bool import_versions,
                       MigrationPlan* plan);

}  // namespace metastore::internal
