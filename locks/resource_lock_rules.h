// What a round of a resource lock decides, apart from any call to the store.
#pragma once

#include <metastore/record.h>

#include <optional>
#include <string_view>

#include "core/async.h"

namespace metastore::internal {

// What a lock wants, and what it knows besides the record that it found.
struct Intent {
  std::string_view value;
  bool released = false;
  // The latest token that an earlier handle of this store had for the path.
  Token spent_token = 0;
  // The record belongs to a session that this store has lost.
  bool from_earlier_session = false;
  // This is the first acquisition, and its takeover rule accepts the record.
  bool may_take_over = false;
};

enum class Step {
  kCreate,
  kKeep,
  kRewrite,   // our record in this session needs another value or token
  kAdopt,     // bind our record to this session
  kReplace,   // delete and create, provided that the record's session still exists
  kTakeOver,  // as kReplace, of another owner's record
  kYield,
  kDelete,
  kNothing,  // there is nothing of ours to delete
};

Step NextStep(const Intent& intent, const std::optional<Record>& found);

// The puts of one tenure whose replies were lost. Each may still land at any time, even after the
// lock's release, so the lock keeps watching its path until it has seen as many land.
class UnansweredPuts {
 public:
  void Add(bool creates);
  // The record of this session has changed from `before` to `after`, by no put that was answered.
  // That counts as the landing of one that was not.
  void NoteChange(const Stat& before, const Stat& after);
  bool empty() const { return count_ == 0; }
  bool MayCreate() const { return !empty() && creates_; }
  bool MayReplace() const { return !empty() && replaces_; }

 private:
  int count_ = 0;
  bool creates_ = false;
  bool replaces_ = false;
};

// Whether a read is recent enough for a write that is conditional on the version it found.
//
// On ZooKeeper a record that is deleted and created again starts at version 0, so a rival's record
// can match the version of ours. The write is therefore sent only soon after the read, and only if
// nothing has hinted at a delete since the read began.
class ReadFreshness {
 public:
  // A watch has reported that the record was created or deleted.
  void NoteTurnover() { ++turnovers_; }
  // `gaps` is LockScheduler::gaps, which counts the times when events may have been missed.
  void BeginRead(std::uint64_t gaps) { hints_at_read_ = turnovers_ + gaps; }
  void EndRead(Time now) { read_at_ = now; }
  // Asked just before the write is sent.
  bool Admit(std::uint64_t gaps, Time now);
  void NoteSuccess() { late_writes_ = 0; }

 private:
  std::uint64_t turnovers_ = 0;
  std::uint64_t hints_at_read_ = 0;
  Time read_at_;
  // How often in a row a write waited too long.
  int late_writes_ = 0;
};

}  // namespace metastore::internal
