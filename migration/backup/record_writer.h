#pragma once

#include <optional>
#include <vector>

#include "core/store_core.h"
#include "migration/backup/dump_format.h"
#include "migration/backup/list_restorer.h"

namespace metastore::internal::backup {

// Makes the store's records equal to those of a dump, some at a time. Its writes go through the
// store's queue, so a migration waits for them. It belongs to the loop, and takes one call at a
// time.
class RecordWriter {
 public:
  // `lists` is null if access lists are left to the credentials. `knows_nulls` is whether the dump
  // tells null values from empty ones.
  RecordWriter(StoreCore& core, ListRestorer* lists, bool overwrite, bool knows_nulls)
      : core_(core), lists_(lists), overwrite_(overwrite), knows_nulls_(knows_nulls) {}

  // Gives the error that Restore would for what the store holds now, and writes nothing.
  Future<void> Check(const std::vector<DumpedRecord>& records);
  // A record's parent, if the dump has it, is in this call or an earlier one.
  Future<void> Restore(const std::vector<DumpedRecord>& records);
  // The error for the first record that was taken as finished because ListRestorer was resuming.
  const absl::Status& first_closed() const { return first_closed_; }

 private:
  enum class Step {
    kNone,
    kCreate,
    // Empties the old value, which the readers of the dumped list were not meant to see.
    kBlank,
    // It comes before the put, since the old list's readers were not meant to see the dumped value.
    kSetList,
    kPut,
  };

  // One record, and what the store was last seen to hold there.
  struct Job {
    bool exists() const { return found.has_value(); }

    const DumpedRecord* record = nullptr;
    // Both are null if the record's list is not restored.
    ListPtr own_list;
    ListPtr interim_list;
    std::optional<Record> found;
    AccessList found_list;
    // The interim list has been set, and ListRestorer told.
    bool owed = false;
    bool done = false;
  };

  Job JobFor(const DumpedRecord& record) const;
  Future<void> LookForRecords();
  Future<void> Look(std::vector<Job>& jobs);
  absl::Status Excuse(Job& job, const absl::Status& error);
  static bool ValueDiffers(const Job& job);
  static bool ListDiffers(const Job& job);
  Step NextStep(const Job& job) const;
  Future<void> MayReplace(const Job& job);
  Future<void> CheckAll(const std::vector<Job>& jobs);
  Future<void> RunWave(std::vector<Job> jobs, bool look_first);
  Future<void> RunRound(std::vector<Job>& jobs);
  bool CreatesEmpty(const Job& job) const;
  Write WriteFor(const Job& job, Step step) const;
  void NoteInterimList(Job& job);

  StoreCore& core_;
  ListRestorer* const lists_;
  const bool overwrite_;
  const bool knows_nulls_;
  absl::Status first_closed_;
  bool lockout_checked_ = false;
  // A scan before the first check has found no record.
  std::optional<bool> store_is_empty_;
  // Most of the records that were last read or written did not exist, so creates go first and only
  // those that fail are read.
  bool expect_absent_ = false;
};

}  // namespace metastore::internal::backup
