// Empties the target of an attempt: before the copy, and after a failure.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "migration/coordinator/checkpoint.h"
#include "migration/roots.h"

namespace metastore::internal {

// What a wipe must mind in a store that has been in service before. There, a record that has an
// access list only loses its value, so that its next copy is as protected as it was.
struct OldStoreRules {
  OldStoreRules() = default;

  // These stay untouched, as Exclusions spells them.
  std::vector<std::string> spared;
  // If set, it is asked before a record is changed, and its error ends the wipe.
  std::function<absl::Status(const Entry&)> vet;
  // If set, a record of which it says so stays as it is.
  std::function<bool(const Entry&)> is_foreign;
  // Open records only lose their values too. It is for a coordinator whose copies would be closed.
  bool keeps_open = false;
  // The wipe adds each record that it leaves empty.
  std::set<std::string> emptied;
  // The wipe adds each root that it finds inside the store.
  InnerEpochs inner_roots;
};

// Deletes all data in `target`, guarded by `guard` if given. `rules` must outlive the call.
Future<void> Wipe(std::shared_ptr<Session> target, std::optional<Guard> guard,
                  Checkpoint checkpoint, OldStoreRules* rules = nullptr);

// Adds each path that `path` lies below, apart from "/".
void AddParents(std::string_view path, std::set<std::string, std::less<>>& parents);

}  // namespace metastore::internal
