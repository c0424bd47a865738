// Gives restored records their access lists.
//
// A record's own list may deny the restorer the right to create its children, or to look at it
// again after a failure. So until the end of the restore it has an *interim* list: its own, and all
// rights for the restorer's login. That shows it to no one else, and the restorer has the dump.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/store_core.h"
#include "migration/acls/rights.h"

namespace metastore::internal::backup {

// Belongs to the loop.
class ListRestorer {
 public:
  explicit ListRestorer(StoreCore& core) : core_(core) {}

  // Finds out under which names the store knows this client. Call it first.
  Future<void> Start();
  const AccessList& logins() const { return identity_.logins; }

  // It is `own` itself if the restorer may do everything under that.
  ListPtr InterimOf(const ListPtr& own) const;
  // Notes that the record has its interim list.
  void Owe(std::string path, ListPtr own) { owed_.push_back({std::move(path), std::move(own)}); }
  // Replaces every interim list.
  Future<void> Finish();

  // Gives `list` to the library's persistent records. Unless `overwrite`, it does so only if they
  // are open to all. The session may be unable to write afterwards.
  Future<void> ProtectOwnRecords(ListPtr list, bool overwrite);

  // As on Backend, on the store's present session. Set gives the first error.
  Future<std::vector<Result<AccessList>>> Get(std::vector<std::string> paths);
  Future<void> Set(std::vector<AccessChange> changes);

 private:
  StoreCore& core_;
  Identity identity_;
  std::vector<AccessChange> owed_;
};

}  // namespace metastore::internal::backup
