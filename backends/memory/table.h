// The storage under `memory:`, `rocksdb:`, the simulator and `metastore serve`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace metastore::internal {

struct Row {
  Row() = default;

  std::string value;
  // Drawn from the table's counter, unless it was imported.
  std::int64_t version = 0;
  // Writes since the row was created.
  std::int64_t modifications = 0;
  // The number that the next sequential put below it draws.
  std::int64_t next_sequence = 0;
  // The session that it ends with.
  std::optional<std::int64_t> session;
  // Who wrote it; empty if nobody said.
  std::string identity;
  // Since 1970. Only the server keeps them.
  std::uint64_t created_ms = 0;
  std::uint64_t modified_ms = 0;
};

// Rows never change, so readers and the journal keep them without copying or locking.
using RowPtr = std::shared_ptr<const Row>;

// A key in Oxia's hierarchical order: by depth first, so that the children of "/a" are the range
// from "/a/" to "/a//". The server's own keys come after all others.
class Key {
 public:
  static constexpr std::string_view kInternalPrefix = "__oxia/";

  explicit Key(std::string_view text);
  // Where keys that start with `prefix` and have `depth` slashes begin.
  Key(std::string_view prefix, std::size_t depth) : depth_(depth), text_(prefix) {}

  const std::string& text() const { return text_; }
  std::size_t depth() const { return depth_; }
  bool internal() const { return depth_ >= kInternalDepth; }
  static Key FirstInternal() { return {"", kInternalDepth}; }

  friend bool operator<(const Key& left, const Key& right);

 private:
  static constexpr std::size_t kInternalDepth = std::size_t{1} << 30;

  std::size_t depth_;
  std::string text_;
};

struct Change {
  std::string key;
  RowPtr before;  // null if it was created
  RowPtr after;   // null if it was deleted
  // Only its sequence moved, which watches do not report.
  bool quiet = false;
};

// Ordered rows with a version counter, which records its changes. Not thread-safe.
class Table {
 public:
  using Rows = std::map<Key, RowPtr>;

  const Rows& rows() const { return rows_; }
  // Null if there is none.
  RowPtr Find(std::string_view key) const;

  void Put(std::string_view key, Row row, bool quiet = false);
  // Does nothing if there is no such row.
  void Erase(std::string_view key);
  // Returns the keys that it had.
  std::vector<std::string> EraseSession(std::int64_t session);
  // Adds a stored row, which is no change.
  void Restore(std::string_view key, const RowPtr& row) { Replace(key, row); }

  // Those that have rows.
  std::vector<std::int64_t> Sessions() const;

  std::int64_t next_version() const { return next_version_; }
  std::int64_t DrawVersion() { return next_version_++; }
  void RaiseNextVersion(std::int64_t least);

  // The changes since the last call, in order.
  std::vector<Change> TakeChanges();
  std::size_t change_count() const { return changes_.size(); }
  // Takes those changes back, all but the first `kept`. Versions that were drawn stay drawn.
  void UndoChanges(std::size_t kept = 0);

 private:
  // Returns the row that was there.
  RowPtr Replace(std::string_view key, const RowPtr& row);

  Rows rows_;
  std::map<std::int64_t, std::set<std::string, std::less<>>> keys_by_session_;
  std::int64_t next_version_ = 0;
  std::vector<Change> changes_;
};

}  // namespace metastore::internal
