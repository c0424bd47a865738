// Where tables keep their rows between runs. docs/formats.md has the layout on disk.
#pragma once

#include <absl/functional/any_invocable.h>
#include <absl/status/status.h>

#include <string>
#include <string_view>
#include <vector>

#include "backends/memory/table.h"

namespace metastore::internal {

// The namespace that `rocksdb:` opens.
inline constexpr std::string_view kDefaultNamespace = "default";

// In place of a shard's number. A row with it is in whichever shard its key hashes to, so that
// `rocksdb:` needs to know nothing of shards. A counter with it is a floor for all of them.
inline constexpr int kAnyShard = -1;

struct Edit {
  int shard = kAnyShard;
  std::string key;
  RowPtr row;  // null deletes
};

// Changes to one table, which are stored all or not at all.
struct Commit {
  std::string space;  // the namespace
  // Whose counter `next_version` is.
  int shard = kAnyShard;
  std::int64_t next_version = 0;
  std::vector<Edit> edits;
};

// Thread-safe. A table is changed first and its commit appended after, so whoever reads the table
// waits for the journal before it answers: nobody learns of a change that a crash could undo.
class Journal {
 public:
  // Runs on any thread, perhaps inside the call that it was given to. It must not block or call
  // the journal. They run in the order given. After one error, all get that error.
  using Done = absl::AnyInvocable<void(const absl::Status&)>;

  // Finishes what has been appended.
  virtual ~Journal() = default;

  virtual void Append(Commit commit, Done done) = 0;
  // Calls `done` once all earlier commits are stored.
  virtual void Await(Done done) = 0;
};

// Stores nothing, at once.
class NoJournal final : public Journal {
 public:
  void Append(Commit /*commit*/, Done done) override { done(absl::OkStatus()); }
  void Await(Done done) override { done(absl::OkStatus()); }
};

}  // namespace metastore::internal
