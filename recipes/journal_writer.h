// The appends of one Journal handle.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "locks/lock_base.h"
#include "recipes/journal_records.h"

namespace metastore::internal {

// The lock that an append is guarded by, and its token at the call. Empty for a plain append.
struct AppendGuard {
  std::shared_ptr<LockBase> lock;
  Token token = 0;

  friend bool operator==(const AppendGuard&, const AppendGuard&) = default;
};

// Writes one entry at a time, with all the appends that waited meanwhile. Belongs to the loop. Must
// be owned by a std::shared_ptr.
class JournalWriter : public std::enable_shared_from_this<JournalWriter> {
 public:
  explicit JournalWriter(std::shared_ptr<JournalRecords> records) : records_(std::move(records)) {}

  Future<std::uint64_t> Append(std::string value, AppendGuard guard);

 private:
  struct Waiting {
    std::string value;
    AppendGuard guard;
    Time deadline;
    Promise<std::uint64_t> position;
  };
  struct Batch {
    JournalEntry entry;
    AppendGuard guard;
    Time deadline;
    std::vector<Promise<std::uint64_t>> positions;
    // A put of `entry` may have been applied, or may yet be.
    bool in_doubt = false;
  };

  StoreCore& core() const { return records_->core(); }
  EventLoop& loop() const { return *core().loop(); }

  Background Serve();
  Batch TakeBatch();
  Future<void> WriteBatch(Batch& batch);
  Future<void> FindTail(Time deadline);
  void PlaceAfterTail(JournalEntry& entry) const;
  Future<bool> Compete(Batch& batch);
  Future<void> CheckFollowsNoGap(Batch& batch);
  Future<Written> Create(const Batch& batch) const;

  const std::shared_ptr<JournalRecords> records_;
  std::deque<Waiting> waiting_;
  bool serving_ = false;
  // Names this writer in entries. All its puts at one number have the same values, so it takes
  // another id after it has given up on a put in doubt. 0 while it has none.
  std::uint64_t id_ = 0;
  // The last entry that is known, and when this writer last found that to be the end. It may be a
  // stray. The number after a stray is taken or trimmed, so an attempt at it only fails.
  JournalEntry tail_;
  std::optional<Time> tail_seen_;
};

}  // namespace metastore::internal
