// Removes the paths of queued locks that are no longer in use, and the ancestors made for them.
//
// A record's sequence starts again when it is deleted. So it may go only if a lock created it and
// locks drew every one of its numbers. Any other number may be that of a user's sequential record,
// which must not repeat, or of a kazoo lock, which fails if its path is gone. No one can tell
// afterwards who drew a number. So each store counts its own draws, and the delete is conditional
// on the count: the server refuses it if there has been any other draw, up to that very instant.
//
// Where several stores have used a path, each holds a share of the count. One whose delete is
// refused leaves its share in a ledger, and the next takes it from there and adds its own. A share
// is in one place at a time, and is dropped if the write that moves or spends it goes unanswered.
// So a count is never too high, and a failure only makes a path stay. It also follows that one
// store at most can delete a record, so that its late delete never meets a successor of the record.
//
// Locks need no care of their own. The delete fails while there is an entry, a put of an entry
// makes the path again, and tokens are revisions of the whole store, which do not start again.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/store_core.h"
#include "locks/queue_shares.h"

namespace metastore::internal {

// Belongs to the loop.
class QueueSweeper : public std::enable_shared_from_this<QueueSweeper> {
 public:
  // `in_use` says whether this store has a contender at a path.
  QueueSweeper(std::shared_ptr<StoreCore> core, std::function<bool(std::string_view)> in_use);

  // A contender has created its entry below `path`.
  void NoteEntry(const std::string& path, const Stat& entry);
  // Sweeps every path now, for a store that is about to close.
  Future<void> SweepAll();
  void Stop();

 private:
  struct Tally {
    Share share;
    // The share is of the record that existed at this revision.
    std::int64_t since = 0;
    // It has been in use since the last tick.
    bool recent = false;
  };
  struct Job {
    std::string path;
    Tally tally;
    Stat stat;
  };
  using Jobs = std::vector<Job>;

  void Note(std::string_view path, Tally tally);
  void ForgetIfStoreChanged();
  Background Tick();
  Future<void> Sweep();
  Jobs TakeDeepest();
  Future<Jobs> ReadRecords(Jobs jobs);
  Future<void> Settle(std::string ledger_path, Jobs jobs);
  Future<Jobs> DeleteRecords(Jobs jobs);
  Future<Written> WriteLedger(const std::string& path, const Ledger& ledger,
                              std::optional<Version> version);

  const std::shared_ptr<StoreCore> core_;
  const std::function<bool(std::string_view)> in_use_;
  std::map<std::string, Tally, std::less<>> tallies_;
  // Continuity::breaks when the tallies began.
  std::uint64_t breaks_ = 0;
  Slots sweeping_;
  Timer tick_;
};

}  // namespace metastore::internal
