// A copier's work on dirty paths: it reads each in both stores, and writes what mends a difference.
#include <fmt/core.h>

#include "core/path.h"
#include "core/text.h"
#include "migration/coordinator/copier.h"

namespace metastore::internal {
namespace {

// Reads the paths at `indexes` into the same places of `records`.
Future<void> ReadSome(std::shared_ptr<Session> store, const std::vector<std::string>* paths,
                      std::vector<std::size_t> indexes,
                      std::vector<std::optional<Record>>* records) {
  std::vector<std::string> wanted;
  wanted.reserve(indexes.size());
  for (const std::size_t i : indexes) wanted.push_back((*paths)[i]);
  auto found = co_await retrying::ReadAll(store, std::move(wanted));
  METASTORE_CO_CHECK(found);
  for (std::size_t i = 0; i < indexes.size(); ++i) (*records)[indexes[i]] = std::move((*found)[i]);
  co_return absl::OkStatus();
}

bool IsEphemeral(const std::optional<Record>& record) { return record && record->stat.ephemeral; }

}  // namespace

// A persistent record that is new to the ledger is taken to be absent in the target, because the
// search for an absent record is the dearest read on a store with shards. If that is wrong, the
// create fails, and the next round reads both stores.
Future<void> Copier::ReadBoth(const std::vector<std::string>& paths, Records* sources,
                              Records* targets) {
  std::vector<std::size_t> known;
  std::vector<std::size_t> fresh;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    (ledger_.Find(KeyOf(paths[i])) != nullptr ? known : fresh).push_back(i);
  }
  targets->resize(paths.size());
  Future<void> reading_known = ReadSome(setup_.target, &paths, std::move(known), targets);
  auto originals = co_await retrying::ReadAll(setup_.source, paths);
  absl::Status status = co_await reading_known;
  METASTORE_CO_CHECK(originals);
  METASTORE_CO_CHECK(status);
  *sources = *std::move(originals);
  std::erase_if(fresh, [&](std::size_t i) { return (*sources)[i] && !IsEphemeral((*sources)[i]); });
  status = co_await ReadSome(setup_.target, &paths, std::move(fresh), targets);
  METASTORE_CO_CHECK(status);

  // A client may have made both the original and its copy since the source was read, and it would
  // not make that copy again. A copy is outdated only if its original is gone after it was seen.
  std::vector<std::size_t> orphans;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    if (IsEphemeral((*targets)[i]) && !IsEphemeral((*sources)[i])) orphans.push_back(i);
  }
  co_return co_await ReadSome(setup_.source, &paths, std::move(orphans), sources);
}

// Whether this very write of the record has passed Admit, or the plan.
bool Copier::IsVetted(const std::string& path, const Stat& stat) {
  if (stat.ephemeral) return ephemerals_.Knows(path, stat);
  const CopyLedger::Line* line = ledger_.Find(KeyOf(path));
  return line != nullptr && line->lineage.source_revision == stat.revision;
}

// Holds records that were written after the plan to the plan's rules.
Future<void> Copier::Admit(const std::vector<std::string>& paths, const Records& records) {
  Entry entry;
  std::vector<std::string> present;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    if (!records[i] || IsVetted(paths[i], records[i]->stat)) continue;
    entry.path = paths[i];
    entry.record = *records[i];
    const absl::Status movable = setup_.selection->Check(entry);
    METASTORE_CO_CHECK(movable);
    present.push_back(paths[i]);
  }
  if (present.empty() || !setup_.selection->minds_acls()) co_return absl::OkStatus();
  const auto restricted =
      co_await retrying::Call(setup_.source, &Backend::Restricted, std::move(present));
  if (!restricted.ok() || restricted->empty()) co_return restricted.status();
  entry.path = restricted->front();
  entry.restricted = true;
  co_return setup_.selection->Check(entry);
}

Future<void> Copier::Sync(std::vector<std::string> paths) {
  Records sources;
  Records targets;
  const absl::Status read = co_await ReadBoth(paths, &sources, &targets);
  METASTORE_CO_CHECK(read);
  const absl::Status admitted = co_await Admit(paths, sources);
  METASTORE_CO_CHECK(admitted);

  std::vector<Write> writes;
  std::vector<std::size_t> written_for;
  std::vector<bool> deleted;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    auto remedy = Remedy(paths[i], std::move(sources[i]), targets[i]);
    METASTORE_CO_CHECK(remedy);
    if (!*remedy) continue;
    deleted.push_back((*remedy)->remove);
    writes.push_back(**std::move(remedy));
    written_for.push_back(i);
  }
  const auto outcomes = co_await retrying::CommitAll(setup_.target, std::move(writes));
  METASTORE_CO_CHECK(outcomes);
  for (std::size_t i = 0; i < written_for.size(); ++i) {
    const std::string& path = paths[written_for[i]];
    const absl::Status& status = (*outcomes)[i].status();
    if (ErrorOf(status) != Error::kNotEmpty) {
      const absl::Status judged = CheckCopyOutcome(status, path, !targets[written_for[i]]);
      METASTORE_CO_CHECK(judged);
      MarkDirty(path);
      // A parent that was kept for this child may go now.
      if (deleted[i]) MarkDirty(std::string(ParentOf(path)));
      continue;
    }
    // It stays as a parent that the source only implies, or until its children have gone.
    const Record& parent = *targets[written_for[i]];
    if (parent.value.empty()) {
      Forget(KeyOf(path));
      continue;
    }
    Write blank = Write::Put(path, "");
    blank.guard = setup_.guard;
    blank.if_version = parent.stat.version;
    const auto blanked = co_await retrying::Commit(setup_.target, blank);
    const absl::Status judged = CheckCopyOutcome(blanked.status(), path, /*creates=*/false);
    METASTORE_CO_CHECK(judged);
    MarkDirty(path);
  }
  co_return absl::OkStatus();
}

bool Copier::IsCopy(const std::string& path, const Record& source, const Record& target) const {
  if (source.value != target.value || source.stat.ephemeral != target.stat.ephemeral) return false;
  if (source.stat.ephemeral) return true;
  if (setup_.source->traits().null_values && setup_.target->traits().null_values &&
      source.stat.null_value != target.stat.null_value) {
    return false;
  }
  if (setup_.selection->PlacementOf(path, source.value)) {
    const auto placed = placed_.find(KeyOf(path));
    if (placed == placed_.end() || placed->second != source.stat.revision) return false;
  }
  return !setup_.import_versions || source.stat.version.number() < 0 ||
         source.stat.version == target.stat.version;
}

// Notes how a path stands, and gives the write that brings the target nearer to the source.
absl::StatusOr<std::optional<Write>> Copier::Remedy(const std::string& path,
                                                    std::optional<Record> source,
                                                    const std::optional<Record>& target) {
  const PathKey key = KeyOf(path);
  const bool ephemeral = source && source->stat.ephemeral;
  // A late create fails while the copy exists. Without one it would bring the record back.
  if (!source && may_land_late_.contains(path)) {
    return MakeError(Error::kMigrationFailed,
                     fmt::format("{} was deleted while its copy, which the target never answered, "
                                 "may still arrive; start again",
                                 Quote(path)));
  }
  const bool equal = source && target && IsCopy(path, *source, *target);
  if (ephemeral) {
    ephemerals_.Note(path, source->stat, equal ? &target->stat : nullptr);
  } else {
    ephemerals_.Forget(path);
  }
  if (source) {
    largest_value_ = std::max(largest_value_, source->value.size());
    Track(path, source->stat, equal ? target->stat.revision : 0);
  } else if (!target) {
    Forget(key);
  } else if (!target->stat.ephemeral && !target->value.empty() && !ledger_.Find(key)) {
    return MakeError(Error::kNotEmpty,
                     fmt::format("someone else has written {} in the target", Quote(path)));
  }
  // Ephemeral records are copied by their owners.
  if (equal || (!target && (!source || ephemeral))) return std::nullopt;
  if (ephemeral && target->stat.ephemeral) return std::nullopt;
  // On some stores a sequence lives in its parent, which others only imply.
  if (!source && !target->stat.ephemeral && target->value.empty() && counters_.contains(path)) {
    Forget(key);
    return std::nullopt;
  }

  const bool copy = source && !ephemeral && !(target && target->stat.ephemeral);
  Write write = copy ? CopyOf(path, *std::move(source)) : Write::Delete(path);
  write.guard = setup_.guard;
  write.if_absent = !target;
  if (target) write.if_version = target->stat.version;
  return write;
}

}  // namespace metastore::internal
