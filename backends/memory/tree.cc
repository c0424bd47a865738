#include "backends/memory/tree.h"

#include <fmt/core.h>

#include <utility>

#include "core/async.h"
#include "core/path.h"
#include "core/text.h"
#include "core/transaction.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kPageBytes = 1 << 20;
constexpr std::size_t kPageRecords = 1000;

Version VersionOf(const Row& row, Scope scope) {
  return Version(scope == Scope::kSession ? row.modifications : row.version);
}

Stat StatOf(const Row& row, const Caller& caller) {
  Stat stat;
  stat.version = VersionOf(row, caller.scope);
  stat.revision = row.version + 1;
  if (!row.session) return stat;
  stat.session = static_cast<SessionId>(*row.session);
  stat.ephemeral = true;
  stat.in_this_session = stat.session == caller.session;
  stat.created_by_self =
      caller.scope == Scope::kSession ? stat.in_this_session : row.identity == caller.identity;
  return stat;
}

bool IsAt(const RowPtr& row, const Version& version, Scope scope) {
  return row && VersionOf(*row, scope).number() == version.number();
}

absl::Status Refusal(Error kind, std::string_view path, std::string_view why) {
  return MakeError(kind, fmt::format("{} {}", Quote(path), why));
}

absl::Status CheckExpectation(const Write& write, const RowPtr& row, Scope scope) {
  if (write.if_absent && row) return Refusal(Error::kBadVersion, write.path, "already exists");
  if (write.if_version && !IsAt(row, *write.if_version, scope)) {
    return Refusal(Error::kBadVersion, write.path,
                   row ? "is not at the expected version" : "does not exist");
  }
  return absl::OkStatus();
}

std::string ChildPrefix(std::string_view path) {
  return path == "/" ? "/" : std::string(path) + "/";
}

// Calls `visit` for the rows that start with `prefix` and have `depth` slashes, while it is true.
template <typename Visit>
void VisitLevel(const Table::Rows& rows, const std::string& prefix, std::size_t depth,
                Visit visit) {
  for (auto row = rows.upper_bound(Key(prefix, depth)); row != rows.end(); ++row) {
    const Key& key = row->first;
    if (key.depth() != depth || !key.text().starts_with(prefix)) return;
    // "/a//" has the depth of a child of "/a", and is none.
    if (!key.text().ends_with("//") && !visit(key.text(), row->second)) return;
  }
}

}  // namespace

Traits TraitsOf(Scope scope) {
  Traits traits;
  traits.scope = scope;
  traits.ordered_revisions = true;
  traits.guarded_writes = scope == Scope::kSession;
  traits.transactions = scope == Scope::kSession;
  traits.fences = scope == Scope::kIdentity;
  traits.atomic_sequences = scope == Scope::kSession;
  traits.sequence_guards = scope == Scope::kSession;
  traits.imports_versions = scope == Scope::kIdentity;
  return traits;
}

std::optional<Record> RecordOf(const RowPtr& row, const Caller& caller) {
  if (!row) return std::nullopt;
  return Record{row->value, StatOf(*row, caller)};
}

std::optional<EventType> EventOf(const Change& change) {
  if (change.quiet) return std::nullopt;
  if (!change.after) return EventType::kDeleted;
  return change.before ? EventType::kModified : EventType::kCreated;
}

bool Covers(const WatchSet& watches, std::string_view path) {
  return FindCovering(watches, path) != watches.end();
}

Future<void> HandOutPages(std::vector<PathRow> rows, Caller caller, PageHandler handler) {
  std::vector<Entry> page;
  std::size_t bytes = 0;
  for (PathRow& found : rows) {
    bytes += found.path.size() + found.row->value.size();
    Entry& entry = page.emplace_back();
    entry.path = std::move(found.path);
    entry.record = {found.row->value, StatOf(*found.row, caller)};
    entry.next_sequence = found.row->next_sequence;
    if (bytes < kPageBytes && page.size() < kPageRecords && &found != &rows.back()) continue;

    bytes = 0;
    Future<void> taking = handler(std::exchange(page, {}));
    const absl::Status taken = co_await taking;
    METASTORE_CO_CHECK(taken);
  }
  co_return absl::OkStatus();
}

std::vector<std::string> Tree::Children(std::string_view path) const {
  const std::string prefix = ChildPrefix(path);
  std::vector<std::string> names;
  VisitLevel(table_.rows(), prefix, Key(prefix).depth(), [&](const std::string& key, const auto&) {
    names.push_back(key.substr(prefix.size()));
    return true;
  });
  return names;
}

bool Tree::HasChildren(std::string_view path) const {
  const std::string prefix = ChildPrefix(path);
  bool found = false;
  VisitLevel(table_.rows(), prefix, Key(prefix).depth(), [&](const auto&, const auto&) {
    found = true;
    return false;
  });
  return found;
}

std::vector<PathRow> Tree::Subtree(std::string_view path) const {
  std::vector<PathRow> found;
  if (path == "/") {
    // A served folder may have keys that are no paths. A migration must see them, to refuse them.
    for (const auto& [key, row] : table_.rows()) {
      if (key.text() != "/" || row->next_sequence > 0) found.push_back({key.text(), row});
    }
    return found;
  }
  if (RowPtr top = table_.Find(path)) found.push_back({std::string(path), std::move(top)});
  if (table_.rows().empty()) return found;
  // Level by level, and not by descent: clients of a served folder may have left out parents.
  const std::string prefix = ChildPrefix(path);
  const std::size_t deepest = table_.rows().rbegin()->first.depth();
  for (std::size_t depth = Key(prefix).depth(); depth <= deepest; ++depth) {
    // Unlike a listing, this takes the keys that end in slashes.
    for (auto row = table_.rows().lower_bound(Key(prefix, depth));
         row != table_.rows().end() && row->first.depth() == depth &&
         row->first.text().starts_with(prefix);
         ++row) {
      found.push_back({row->first.text(), row->second});
    }
  }
  return found;
}

std::string Tree::OpenFence(SessionId owner) {
  return fences_.emplace(fmt::format("{}-{}", owner, ++fences_opened_), owner).first->first;
}

void Tree::CloseFencesOf(SessionId owner) {
  std::erase_if(fences_, [owner](const auto& fence) { return fence.second == owner; });
}

absl::Status Tree::CheckFence(const Write& write) const {
  if (!write.fence || fences_.contains(*write.fence)) return absl::OkStatus();
  return Refusal(Error::kFenced, write.path, "was not written, as the write's fence is closed");
}

Result<Written> Tree::Apply(Write write, const Caller& caller) {
  if (absl::Status open = CheckFence(write); !open.ok()) return open;
  if (write.guard) {
    if (absl::Status held = CheckGuard(*write.guard, caller); !held.ok()) return held;
  }
  if (write.remove) return Delete(write, caller);
  int missing = 0;
  for (auto up = ParentOf(write.path); up != "/" && !table_.Find(up); up = ParentOf(up)) ++missing;
  const Result<std::int64_t> number = write.sequential ? Draw(write.path, caller) : 0;
  if (!number.ok()) return number.status();
  Result<Written> written = write.sequential ? CreateDrawn(std::move(write), *number, caller)
                                             : Put(std::move(write), caller);
  if (written.ok()) written->stat.made_parents = missing;
  return written;
}

Result<std::vector<Written>> Tree::Apply(WriteSet set, const Caller& caller) {
  if (set.guard) {
    if (absl::Status held = CheckGuard(*set.guard, caller); !held.ok()) return held;
  }
  const std::size_t earlier_changes = table_.change_count();
  std::vector<Written> results(set.operations.size());
  for (const std::size_t index : OrderOfApplication(set.operations)) {
    Write& write = set.operations[index];
    Result<Written> result = write.check ? Check(write, caller) : Apply(std::move(write), caller);
    if (!result.ok()) {
      table_.UndoChanges(earlier_changes);
      return BlameOperation(index, result.status());
    }
    results[index] = *std::move(result);
  }
  return results;
}

Result<Written> Tree::Check(const Write& write, const Caller& caller) const {
  const RowPtr row = table_.Find(write.path);
  if (!row && !write.if_absent) return Refusal(Error::kBadVersion, write.path, "does not exist");
  if (absl::Status met = CheckExpectation(write, row, caller.scope); !met.ok()) return met;
  return Written{write.path, Stat()};
}

absl::Status Tree::CheckGuard(const Guard& guard, const Caller& caller) const {
  if (caller.scope == Scope::kIdentity) {
    return MakeError(Error::kUnsupported, "this store cannot guard a write by another record");
  }
  const RowPtr row = table_.Find(guard.path);
  if (row && (!guard.version || IsAt(row, *guard.version, caller.scope))) return absl::OkStatus();
  return Refusal(Error::kFenced, guard.path, "guards the write, and is gone or has changed");
}

Result<Written> Tree::Put(Write write, const Caller& caller) {
  RowPtr old = table_.Find(write.path);
  if (absl::Status met = CheckExpectation(write, old, caller.scope); !met.ok()) return met;
  if (write.ephemeral && (write.path == "/" || HasChildren(write.path))) {
    return Refusal(Error::kNotEmpty, write.path, "has children, so it cannot be ephemeral");
  }
  if (!old) {
    if (absl::Status made = MakeParent(ParentOf(write.path)); !made.ok()) return made;
  }

  Row row;
  if (write.ephemeral) {
    row.session = static_cast<std::int64_t>(caller.session);
    row.identity = caller.identity;
  }
  // As on ZooKeeper, a record has the same owner for as long as it exists.
  if (old && caller.scope == Scope::kSession && old->session != row.session) {
    if (write.ephemeral) {
      table_.Erase(write.path);
      old = nullptr;
    } else {
      row.session = old->session;
      row.identity = old->identity;
    }
  }
  if (old) {
    row.modifications = old->modifications + 1;
    row.next_sequence = old->next_sequence;
    row.created_ms = old->created_ms;
  }
  // As on Oxia, an import leaves the counter where it is.
  const bool imported = write.import_version && caller.scope == Scope::kIdentity;
  row.version = imported ? *write.import_version : table_.DrawVersion();
  row.value = std::move(write.value);

  const Stat stat = StatOf(row, caller);
  table_.Put(write.path, std::move(row));
  return Written{std::move(write.path), stat};
}

Result<Written> Tree::Delete(const Write& write, const Caller& caller) {
  const RowPtr row = table_.Find(write.path);
  if (!row) return Refusal(Error::kNotFound, write.path, "does not exist");
  if (absl::Status met = CheckExpectation(write, row, caller.scope); !met.ok()) return met;
  if (HasChildren(write.path)) return Refusal(Error::kNotEmpty, write.path, "has children");
  // Versions repeat here, so a record with a value may be a successor of the one that was meant.
  if (write.if_next_sequence &&
      (*write.if_next_sequence != row->next_sequence || !row->value.empty())) {
    return Refusal(Error::kBadVersion, write.path, "is not at the expected sequence number");
  }
  table_.Erase(write.path);
  return Written{write.path, Stat()};
}

absl::Status Tree::MakeParent(std::string_view path) {
  std::vector<std::string_view> missing;
  for (; path != "/"; path = ParentOf(path)) {
    const RowPtr row = table_.Find(path);
    if (row && row->session) {
      return Refusal(Error::kInvalidArgument, path, "is ephemeral, so it can have no children");
    }
    if (row) break;
    // A restore may write a key that is no path. What comes before its slashes need not be one.
    if (ValidatePath(path).ok()) missing.push_back(path);
  }
  for (auto parent = missing.rbegin(); parent != missing.rend(); ++parent) {
    Row row;
    row.version = table_.DrawVersion();
    table_.Put(*parent, std::move(row));
  }
  return absl::OkStatus();
}

Result<std::int64_t> Tree::Draw(std::string_view prefix, const Caller& caller) {
  const std::string_view parent = ParentOf(prefix);
  const std::int64_t number = NextSequence(parent);
  if (absl::Status moved = AdvanceSequence(parent, number + 1, caller); !moved.ok()) return moved;
  return number;
}

Result<Written> Tree::CreateDrawn(Write write, std::int64_t number, const Caller& caller) {
  if (absl::Status open = CheckFence(write); !open.ok()) return open;
  // A plain put may have taken the name.
  while (table_.Find(SequentialPath(write.path, number))) {
    const Result<std::int64_t> next = Draw(write.path, caller);
    if (!next.ok()) return next.status();
    number = *next;
  }
  write.path = SequentialPath(write.path, number);
  return Put(std::move(write), caller);
}

std::int64_t Tree::NextSequence(std::string_view parent) const {
  const RowPtr row = table_.Find(parent);
  return row ? row->next_sequence : 0;
}

absl::Status Tree::AdvanceSequence(std::string_view parent, std::int64_t next,
                                   const Caller& caller) {
  if (absl::Status made = MakeParent(parent); !made.ok()) return made;
  if (NextSequence(parent) >= next) return absl::OkStatus();
  const RowPtr old = table_.Find(parent);  // only "/" can still be missing
  Row row = old ? *old : Row();
  row.next_sequence = next;
  // Oxia counts by writing the parent; ZooKeeper's counter is out of sight.
  const bool visible = caller.scope == Scope::kIdentity;
  if (visible) {
    row.version = table_.DrawVersion();
    ++row.modifications;
  }
  table_.Put(parent, std::move(row), /*quiet=*/!visible);
  return absl::OkStatus();
}

}  // namespace metastore::internal
