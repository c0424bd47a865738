// Finds what a committed migration has left behind. It trusts neither the copier's watches nor its
// memory: it takes a census of the source, and compares that with the table in the target.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "migration/control.h"
#include "migration/coordinator/checkpoint.h"
#include "migration/selection.h"

namespace metastore::internal {

struct Audit {
  Audit() = default;

  std::shared_ptr<Session> source;
  std::shared_ptr<Session> target;
  // The source's, after the commit.
  Control control;
  std::shared_ptr<const Selection> selection;
  // Also name ephemeral records that came later. They are no data, but show an outsider.
  bool ephemerals = false;
  // Also name records whose access lists were changed after they were copied. That holds only just
  // after the commit: later, the operator may change lists in either store.
  bool lists = false;
  Checkpoint checkpoint;
};

// The first 1,000 paths at which the source is not as it was copied, sorted.
Future<std::vector<std::string>> LeftBehind(Audit audit);

// Whether the source's root has a value that the target's lacks. No client can write either.
Future<bool> RootDiffers(std::shared_ptr<Session> source, std::shared_ptr<Session> target);

}  // namespace metastore::internal
