// The records of a journal, and how to find them. docs/coordination.md has their format.
//
// Entries are numbered from 1 without gaps, since each is made by a create-only put once the one
// before it has been seen. The start record names the first entry that is kept. A trim raises that
// number before it deletes the entries below it, and never deletes the last entry.
//
// A writer that was paused can create a deleted number again. Such a stray is below the start from
// the moment that it exists. That gives the rule on which everything rests: what was read or
// created at a number is genuine if the start, read afterwards, is not above that number.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/store_core.h"

namespace metastore::internal {

struct JournalStart {
  std::uint64_t generation = 0;
  // Random. It tells this journal from an earlier one at its path. 0 until there is a record.
  std::uint64_t journal = 0;
  // The first position that is not trimmed, and an entry that starts no later.
  std::uint64_t first = 0;
  std::uint64_t entry = 1;
};

// By default, the imaginary entry before the first.
struct JournalEntry {
  struct Writer {
    std::uint64_t id = 0;
    std::uint64_t entry = 0;  // the last that it wrote
  };
  static constexpr std::size_t kMaxWriters = 16;

  std::uint64_t end() const { return first + values.size(); }
  std::string Encode() const;

  std::uint64_t number = 0;
  std::uint64_t journal = 0;
  std::uint64_t first = 0;  // the position of the first value
  std::vector<std::string> values;
  // The latest writers up to and including this entry's, oldest first.
  std::vector<Writer> writers;
};

// Belongs to the loop. Its owner must outlive its calls, whose reads are all fresh.
class JournalRecords {
 public:
  using Entries = std::vector<std::optional<JournalEntry>>;
  struct Located {
    JournalStart start;
    JournalEntry entry;
  };

  JournalRecords(std::shared_ptr<StoreCore> core, std::string path)
      : core_(std::move(core)), path_(std::move(path)) {}

  StoreCore& core() const { return *core_; }
  const std::string& path() const { return path_; }
  std::string EntriesPath() const;
  std::string EntryPath(std::uint64_t number) const;
  // The latest that has been read.
  const JournalStart& start() const { return start_; }
  // kCorrupt if the store was wiped or restored since the first read.
  absl::Status CheckHistory() const;
  // kCorrupt, for an entry that should be there.
  absl::Status Missing(std::uint64_t number) const;

  Future<JournalStart> ReadStart(Time deadline);
  // Creates the start record if there is none, and raises it to at least these.
  Future<void> RaiseStart(std::uint64_t first, std::uint64_t entry);

  // What the next two give may be strays.

  // The entries `first`, `first + stride` and so on, read at once and in no order.
  Future<Entries> ReadEntries(std::uint64_t first, std::uint64_t count, std::uint64_t stride,
                              Time deadline);
  // The last of the entries that follow `after` without a gap and start at or before `position`.
  Future<std::optional<JournalEntry>> Search(std::uint64_t after, std::uint64_t position,
                                             Time deadline);

  // The genuine entry that holds `position`, or the last entry if none does yet. If the position
  // is trimmed, only the start is of use.
  Future<Located> Locate(std::uint64_t position, Time deadline);
  // The genuine entry `number`, or the first that is kept if that one is trimmed. Nullopt if the
  // journal has not reached `number`.
  Future<std::optional<JournalEntry>> ReadKept(std::uint64_t number, Time deadline);

  // Deletes the entries below the start, strays included.
  Future<void> DeleteTrimmed();

 private:
  std::string StartPath() const;
  ReadOptions FreshUntil(Time deadline) const;
  absl::Status CheckFollows(const JournalStart& known, const JournalStart& found) const;

  const std::shared_ptr<StoreCore> core_;
  const std::string path_;
  JournalStart start_;
  // Continuity::breaks, at the first read.
  std::optional<std::uint64_t> breaks_;
};

// A random id from 1 to 2^53, which every JSON parser keeps exactly.
std::uint64_t NewJournalId(EventLoop& loop);

}  // namespace metastore::internal
