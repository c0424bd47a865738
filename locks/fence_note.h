// Guarded writes on a backend that cannot check a lock's record along with a write.
//
// A holder sends its writes under a fence, which anyone can close. A persistent note for the lock's
// path names that fence, and two rules make it stop a deposed holder:
//
//   1. A holder enters its fence in the note, then reads that it still has its record, and only
//      then sends writes.
//   2. A contender gets its record, then reads the note and closes the fences of earlier holders,
//      and only then reports the grant.
//
// Each writes first and reads second. So either the holder finds its record gone, or the contender
// finds the fence. An entry leaves the note only when its fence is closed, or when its holder has
// had every write answered and will send no more.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/store_core.h"
#include "locks/store_fence.h"

namespace metastore::internal {

// One visit to the note of one lock. It must outlive the futures of its methods. They give
// kSessionLost if the session has changed meanwhile. Belongs to the loop.
class FenceNote {
 public:
  // `record` is the path of the ephemeral record by which the caller holds the lock at `lock`.
  FenceNote(StoreCore& core, StoreFence& fences, std::string_view lock, std::string record,
            Time deadline);

  // The first step of rule 1. It replaces any other fence that the holder of `token` has entered.
  Future<void> Enter(Token token, FenceName fence);

  // The second step of rule 2. Holders that share the lock with the caller are left alone.
  Future<void> ShutOutEarlierHolders();

  // For the holder of `token`, once it sends no more. `unanswered` says that a write of its may
  // still be on its way, so that its fence must be closed first.
  Future<void> Leave(Token token, bool unanswered);

 private:
  struct Holder {
    std::string record;
    Token token = 0;
    std::string fence;
  };

  ReadOptions Fresh() const;
  absl::Status CheckSameSession() const;
  Future<void> Read();
  Future<void> Remove(Token token, bool close);
  Future<void> Save();

  StoreCore& core_;
  StoreFence& fences_;
  const std::string path_;
  const std::string record_;
  const Time deadline_;
  // A fence's name means something only in the store whose note has it.
  const std::shared_ptr<Session> session_;

  // The note as it was read, and the changes to it.
  std::optional<Version> version_;
  std::vector<Holder> holders_;
};

}  // namespace metastore::internal
