// A copier's work on dirty paths: it reads each in both stores, and writes what mends a difference.
#include <fmt/core.h>

#include "core/path.h"
#include "core/text.h"
#include "migration/control.h"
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

// Holds records that were written after the plan to the plan's rules. Gives whether each has
// passed. One that changed before its access list was known has not, and is dirty again.
Future<std::vector<bool>> Copier::Admit(const std::vector<std::string>& paths,
                                        const Records& records) {
  Entry entry;
  std::vector<std::size_t> indexes;
  std::vector<std::string> present;
  std::vector<std::int64_t> revisions;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    if (!records[i] || IsVetted(paths[i], records[i]->stat)) continue;
    entry.path = paths[i];
    entry.record = *records[i];
    const absl::Status movable = setup_.selection->Check(entry);
    METASTORE_CO_CHECK(movable);
    indexes.push_back(i);
    present.push_back(paths[i]);
    revisions.push_back(records[i]->stat.revision);
  }
  std::vector<bool> passed(paths.size(), true);
  if (!setup_.selection->minds_acls() || setup_.lists) co_return passed;
  const auto openness =
      co_await ReadOpenness(setup_.source, std::move(present), std::move(revisions));
  METASTORE_CO_CHECK(openness);
  for (std::size_t i = 0; i < indexes.size(); ++i) {
    if ((*openness)[i] == Openness::kOpen) continue;
    entry.path = paths[indexes[i]];
    entry.record = *records[indexes[i]];
    entry.restricted = (*openness)[i] == Openness::kRestricted;
    const absl::Status movable = setup_.selection->Check(entry);
    METASTORE_CO_CHECK(movable);
    passed[indexes[i]] = false;
    MarkDirty(entry.path);
  }
  co_return passed;
}

// Of the copies that are to be created, the parents that the target lacks.
Future<std::set<std::string>> Copier::FindAbsentParents(const std::vector<std::string>& paths,
                                                        const Records& sources,
                                                        const Records& targets) {
  std::set<std::string> parents;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    if (!sources[i] || IsEphemeral(sources[i]) || targets[i]) continue;
    std::string parent(ParentOf(paths[i]));
    if (setup_.selection->Takes(parent)) parents.insert(std::move(parent));
  }
  return FindAbsent(setup_.target, std::move(parents));
}

Future<void> Copier::Sync(std::vector<std::string> paths) {
  Records sources;
  Records targets;
  const absl::Status read = co_await ReadBoth(paths, &sources, &targets);
  METASTORE_CO_CHECK(read);
  auto admitted = co_await Admit(paths, sources);
  METASTORE_CO_CHECK(admitted);
  if (setup_.log) {
    const absl::Status ours = co_await KeepOffOutsiders(paths, sources, targets, &*admitted);
    METASTORE_CO_CHECK(ours);
  }
  Result<std::vector<ListCopier::Alignment>> alignments = std::vector<ListCopier::Alignment>();
  Result<std::set<std::string>> absent = std::set<std::string>();
  if (setup_.lists) {
    alignments = co_await setup_.lists->Align(&paths, &sources, &targets);
    METASTORE_CO_CHECK(alignments);
    absent = co_await FindAbsentParents(paths, sources, targets);
    METASTORE_CO_CHECK(absent);
  }

  std::vector<Write> writes;
  std::vector<std::size_t> written_for;
  std::vector<Intent> intents;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    if (!(*admitted)[i]) continue;
    auto remedy = Remedy(paths[i], std::move(sources[i]), targets[i]);
    METASTORE_CO_CHECK(remedy);
    if (!*remedy) continue;
    if (setup_.lists) {
      // An implied parent would get the default list, so the child waits for the next round.
      if (const auto parent = absent->find(std::string(ParentOf(paths[i])));
          parent != absent->end()) {
        MarkDirty(*parent);
        MarkDirty(paths[i]);
        continue;
      }
      (*remedy)->access_list = (*alignments)[i].list;
      if ((*alignments)[i].blank_first) (*remedy)->value.clear();
    }
    intents.push_back({(*remedy)->if_version, (*remedy)->remove});
    writes.push_back(**std::move(remedy));
    written_for.push_back(i);
  }
  const auto outcomes = co_await retrying::CommitAll(setup_.target, std::move(writes));
  METASTORE_CO_CHECK(outcomes);
  for (std::size_t i = 0; i < written_for.size(); ++i) {
    const std::string& path = paths[written_for[i]];
    const absl::Status& status = (*outcomes)[i].status();
    if (ErrorOf(status) != Error::kNotEmpty) {
      const absl::Status judged = CheckCopyOutcome(status, path, intents[i]);
      METASTORE_CO_CHECK(judged);
      MarkDirty(path);
      // A parent that was kept for this child may go now.
      if (intents[i].deletes) MarkDirty(std::string(ParentOf(path)));
      continue;
    }
    // It stays as a parent that the source only implies, or until its children have gone.
    const Record& parent = *targets[written_for[i]];
    if (parent.value.empty()) {
      const absl::Status stays = CheckStays(path, parent, /*has_children=*/true);
      METASTORE_CO_CHECK(stays);
      Forget(KeyOf(path));
      continue;
    }
    Write blank = Write::Put(path, "");
    blank.guard = setup_.guard;
    blank.if_version = parent.stat.version;
    const auto blanked = co_await retrying::Commit(setup_.target, blank);
    const absl::Status judged =
        CheckCopyOutcome(blanked.status(), path, Intent{blank.if_version, /*deletes=*/false});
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
  if (!source) {
    if (absl::Status stays = CheckStaysAbsent(path); !stays.ok()) return stays;
  }
  const bool equal = source && target && IsCopy(path, *source, *target);
  // On some stores a sequence lives in its parent, which others only imply.
  const bool holds_sequence = !source && target && !target->stat.ephemeral &&
                              target->value.empty() && counters_.contains(path);
  if (equal || holds_sequence) {
    if (absl::Status stays = CheckStays(path, *target, /*has_children=*/false); !stays.ok())
      return stays;
  }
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
  if (holds_sequence) {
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
