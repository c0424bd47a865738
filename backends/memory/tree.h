// The rules of backend.h, carried out on a Table.
#pragma once

#include <metastore/backend.h>

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "backends/memory/table.h"

namespace metastore::internal {

// Who reads or writes. The scope chooses between ZooKeeper's ways and Oxia's.
struct Caller {
  Scope scope = Scope::kSession;
  SessionId session = 0;
  std::string identity;
};

struct PathRow {
  std::string path;
  RowPtr row;
};

Traits TraitsOf(Scope scope);
// `row` as `caller` sees it; nullopt if it is null.
std::optional<Record> RecordOf(const RowPtr& row, const Caller& caller);
// What a watch reports; nullopt for a quiet change.
std::optional<EventType> EventOf(const Change& change);

// The paths that one session watches.
using WatchSet = std::set<std::string, std::less<>>;
bool Covers(const WatchSet& watches, std::string_view path);

// Gives `rows` to `handler` as Backend::Scan does.
Future<void> HandOutPages(std::vector<PathRow> rows, Caller caller, PageHandler handler);

// Not thread-safe.
class Tree {
 public:
  Table& table() { return table_; }
  const Table& table() const { return table_; }

  // Sorted.
  std::vector<std::string> Children(std::string_view path) const;
  // What Backend::Scan gives, parents first.
  std::vector<PathRow> Subtree(std::string_view path) const;

  Result<Written> Apply(Write write, const Caller& caller);
  Result<std::vector<Written>> Apply(WriteSet set, const Caller& caller);

  // The two steps of a sequential put, which Apply takes at once.
  Result<std::int64_t> Draw(std::string_view prefix, const Caller& caller);
  Result<Written> CreateDrawn(Write write, std::int64_t number, const Caller& caller);

  std::int64_t NextSequence(std::string_view parent) const;
  absl::Status AdvanceSequence(std::string_view parent, std::int64_t next, const Caller& caller);

  // As on Backend. A fence does not end with its session: CloseFencesOf says when.
  std::string OpenFence(SessionId owner);
  void CloseFence(const std::string& fence) { fences_.erase(fence); }
  void CloseFencesOf(SessionId owner);

  void EndSession(SessionId session) { table_.EraseSession(static_cast<std::int64_t>(session)); }

 private:
  absl::Status CheckFence(const Write& write) const;
  absl::Status CheckGuard(const Guard& guard, const Caller& caller) const;
  Result<Written> Check(const Write& write, const Caller& caller) const;
  Result<Written> Put(Write write, const Caller& caller);
  Result<Written> Delete(const Write& write, const Caller& caller);
  bool HasChildren(std::string_view path) const;
  // Creates `path` and its ancestors, except "/", where they are missing.
  absl::Status MakeParent(std::string_view path);

  Table table_;
  // The open ones, with their owners.
  std::map<std::string, SessionId> fences_;
  std::uint64_t fences_opened_ = 0;
};

}  // namespace metastore::internal
