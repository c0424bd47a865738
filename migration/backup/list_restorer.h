// Gives restored records their access lists.
//
// A record's own list may deny the restorer the right to create its children, or to look at it
// again after a failure. So until the end of the restore it has an *interim* list: its own, and all
// rights for the restorer's login. That shows it to no one else, and the restorer has the dump.
//
// Once a record has its own list, the restorer may be unable to compare it. So while the lists are
// being replaced, a *note* in the store says that this login has written all of this dump.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/store_core.h"
#include "migration/acls/rights.h"
#include "migration/backup/dump_format.h"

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
  // Replaces every interim list. With `resumable`, it keeps the note meanwhile.
  Future<void> Finish(bool resumable);

  // Call it for each record of the dump in turn, and then VerifyNote.
  void Fingerprint(const DumpedRecord& record);
  // Disregards a note that is about another dump or login.
  void VerifyNote();
  // An earlier restore was interrupted in Finish. Until VerifyNote, it may be of another dump.
  bool resuming() const { return note_.has_value(); }

  // Whether the restorer may replace `list`, which the record has now.
  Future<bool> MayAdminister(std::string path, AccessList list);

  // Gives `list` to the library's persistent records. Unless `overwrite`, it does so only if they
  // are open to all. The session may be unable to write afterwards.
  Future<void> ProtectOwnRecords(ListPtr list, bool overwrite);

  // As on Backend, on the store's present session. Set gives the first error.
  Future<std::vector<Result<AccessList>>> Get(std::vector<std::string> paths);
  Future<void> Set(std::vector<AccessChange> changes);

 private:
  void Mix(std::string_view field);
  Future<void> CommitToNote(Write write);

  StoreCore& core_;
  Identity identity_;
  std::vector<AccessChange> owed_;
  std::uint64_t fingerprint_ = 0;
  std::optional<std::string> note_;
  // Even another login's note says nothing about the store once this restore has finished.
  bool found_note_ = false;
};

}  // namespace metastore::internal::backup
