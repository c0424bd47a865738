// A log of values that every reader sees whole and in the same order, on every backend:
//
//   auto journal = Journal::Open(store, "/events").Get();
//   auto position = journal->Append("node-1 joined").Get();
//   auto records = journal->Read(next).Get();   // waits for the record at `next`
#pragma once

#include <metastore/election.h>
#include <metastore/queued_lock.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace metastore {

inline constexpr std::size_t kMaxJournalValueBytes = 990'000;

struct JournalRecord {
  // The first record of a journal has 0, and each later one has one more.
  std::uint64_t position = 0;
  std::string value;

  friend bool operator==(const JournalRecord&, const JournalRecord&) = default;
};

struct JournalBounds {
  std::uint64_t first = 0;  // the records before this are trimmed
  std::uint64_t end = 0;    // the position of the next append

  friend bool operator==(const JournalBounds&, const JournalBounds&) = default;
};

// Thread-safe. Copies are one handle, and keep the store open. Any number of handles may append,
// read and trim at once. Lost sessions and migrations only delay their calls.
//
// Calls can fail as Store's do, and with kCorrupt if the journal's records cannot be read, some
// were deleted from outside, or the store was wiped or restored since Open.
class Journal {
 public:
  // Checks the journal at `path`, which need not exist, and writes nothing yet. All below `path`
  // belongs to the journal.
  static Future<Journal> Open(const Store& store, std::string_view path);

  // Adds `value` after every append that has completed, and gives its position. The appends of one
  // handle are stored in the order of the calls, and those that wait together share one write. An
  // append that fails does not stop later ones. It can take up to twice the store's timeout.
  //   kInvalidArgument: the value has more than kMaxJournalValueBytes.
  //   kOutcomeUnknown:  a reply was lost, and the store could not tell in time what became of the
  //                     write. The value is stored at most once, and not after a later one of this
  //                     handle.
  Future<std::uint64_t> Append(std::string value) const;

  // As Append, but with a guarded write, as in LockHandle::Put. The lock or the candidate must be
  // of this journal's store, and need not outlive the call.
  //   kFenced: it is not held, or not with the token that it had at the call; nothing was stored.
  Future<std::uint64_t> Append(std::string value, const LockHandle& lock) const;
  Future<std::uint64_t> Append(std::string value, const Candidate& leader) const;

  // Some consecutive records, starting with the one at `from`. If that is the end, it waits for an
  // append, through any outage, and gives no records if `options.wait` runs out.
  //   kNotFound:        the record at `from` has been trimmed. Bounds says what is left.
  //   kInvalidArgument: `from` is past the end.
  //   kCancelled:       `cancel` was requested first.
  Future<std::vector<JournalRecord>> Read(std::uint64_t from, WaitOptions options = {},
                                          std::stop_token cancel = {}) const;

  // Both are at least as high as they were before the call.
  Future<JournalBounds> Bounds() const;

  // Drops the records before position `before`. It is idempotent.
  //   kInvalidArgument: `before` is past the end.
  //   kOutcomeUnknown:  they may be dropped and still take room. Call it again.
  Future<void> Trim(std::uint64_t before) const;

 private:
  struct Owner;
  explicit Journal(std::shared_ptr<Owner> owner) : owner_(std::move(owner)) {}

  std::shared_ptr<Owner> owner_;
};

}  // namespace metastore
