// Replaces the lists of a store's records.
//
// A list is saved before it is replaced, and a sealed list names the key. So the store alone says
// how far a seal has come, and any later call can finish it or take it back.
//
// A parent is sealed before its children's lists are read. No one can then put another record in a
// child's place, which would get the readers of the first.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "migration/control.h"
#include "migration/seal/key_holder.h"
#include "migration/selection.h"

namespace metastore::internal::seal {

// Belongs to the loop.
class Sealer {
 public:
  // `control` is that of the store, which has moved.
  Sealer(const KeyHolder& holder, Identity identity, Control control);

  // Finds out what must stay open. Call it first.
  Future<void> Survey();
  // Seals what a scan of `root` finds, and gives whether it changed anything. If it did not, each
  // record was sealed before the scan began, so the scan has missed none. The failures of the
  // report are those of the last pass.
  Future<bool> Pass(std::string root);

  SealReport& report() { return report_; }

 private:
  Future<void> FindLiveRoots();
  Future<void> FindOpenParents();
  ScanOptions Census() const;
  bool ForwardsPulsar() const;
  bool TakesRegistrations(std::string_view path) const;
  bool Leaves(const Entry& entry) const;
  Future<void> SealPage(std::vector<Entry> page);
  Future<void> SealTogether(std::vector<std::string> paths);
  // Why the operator cannot seal a record that has `list`; empty if it can.
  std::string_view ObstacleOf(const std::string& path, const AccessList& list) const;
  std::int32_t RightsKeptAt(std::string_view path) const;
  AccessList Sealed(std::string_view path, const AccessList& list) const;
  Future<void> Save(SavedLists page);

  const KeyHolder& holder_;
  const Identity identity_;
  const Control control_;
  const Exclusions exclusions_;
  // Who may read the key, beside itself.
  AccessList readers_;
  // Subtrees that stay as they are.
  std::vector<std::string> skipped_;
  // The parents of excluded records that come and go, each with such a child.
  std::map<std::string, std::string, std::less<>> open_parents_;
  std::int64_t next_page_ = 0;
  SealReport report_;
};

}  // namespace metastore::internal::seal
