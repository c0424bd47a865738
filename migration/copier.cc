#include "migration/copier.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

// Past this many dirty paths, a survey takes less memory than remembering more.
constexpr std::size_t kMostDirtyPaths = 500'000;
constexpr std::size_t kMostPathsAtOnce = 5000;
constexpr std::size_t kMostBytesAtOnce = 16 << 20;
constexpr std::size_t kCountersAtOnce = 200;
constexpr int kMostWipes = 5;

Future<void> Done(absl::Status status) { return Future<void>::Ready(std::move(status)); }

// Whether another look at the path will tell what to do about a write that failed so.
bool NeedsAnotherLook(const absl::Status& status) {
  const Error kind = ErrorOf(status);
  return kind == Error::kBadVersion || kind == Error::kOutcomeUnknown || kind == Error::kNotFound;
}

absl::Status CannotCopy(const absl::Status& status, std::string_view path) {
  return Annotate(status, fmt::format("cannot write {} in the target", Quote(path)));
}

// Records by their number of slashes, deepest first.
using Levels =
    std::map<std::ptrdiff_t, std::vector<std::pair<std::string, Version>>, std::greater<>>;

Future<void> DeleteLevels(std::shared_ptr<Session> target, std::optional<Guard> guard,
                          Levels levels, Checkpoint checkpoint) {
  std::uint64_t done = 0;
  for (auto& [depth, paths] : levels) {
    while (!paths.empty()) {
      std::vector<Write> writes;
      for (; !paths.empty() && writes.size() < kMostPathsAtOnce; paths.pop_back()) {
        writes.push_back(Write::Delete(std::move(paths.back().first)));
        // Where there is no guard, this keeps a delete that lands late from a later attempt's copy.
        writes.back().if_version = paths.back().second;
        writes.back().guard = guard;
      }
      const auto outcomes = co_await target->CommitAll(std::move(writes));
      METASTORE_CO_CHECK(outcomes);
      for (const Result<Written>& outcome : *outcomes) {
        if (NeedsAnotherLook(outcome.status()) || ErrorOf(outcome) == Error::kNotEmpty) continue;
        METASTORE_CO_CHECK(outcome);
      }
      const absl::Status go_on = checkpoint("cleaning up", done += outcomes->size());
      METASTORE_CO_CHECK(go_on);
    }
  }
  co_return absl::OkStatus();
}

}  // namespace

Future<void> Wipe(std::shared_ptr<Session> target, std::optional<Guard> guard,
                  Checkpoint checkpoint) {
  for (int pass = 0; pass < kMostWipes; ++pass) {
    Levels levels;
    const PageHandler collect = [&levels](std::vector<Entry> page) {
      for (Entry& entry : page) {
        if (entry.path == "/" || !(IsData(entry.path) || IsWithin(entry.path, kVersionsPath))) {
          continue;
        }
        const auto depth = std::count(entry.path.begin(), entry.path.end(), '/');
        levels[depth].emplace_back(std::move(entry.path), entry.record.stat.version);
      }
      return Done(absl::OkStatus());
    };
    const absl::Status scanned = co_await target->Scan("/", ScanOptions(), collect);
    if (IsTransient(scanned) && !target->ended()) continue;
    if (!scanned.ok() || levels.empty()) co_return scanned;
    const absl::Status deleted =
        co_await DeleteLevels(target, guard, std::move(levels), checkpoint);
    METASTORE_CO_CHECK(deleted);
  }
  co_return MakeError(Error::kNotEmpty, "records keep appearing in " + target->url().ToString());
}

// What is known.

Future<void> Copier::StartWatch(const std::shared_ptr<Session>& session, Subscription& watch) {
  Promise<void> armed;
  Future<void> arming = armed.future();
  const bool in_source = session == setup_.source;
  watch = session->Watch(
      "/", [this, in_source](const Event& event) { Notice(event, in_source); }, std::move(armed));
  return arming;
}

void Copier::Notice(const Event& event, bool in_source) {
  if (event.type == EventType::kResync) needs_survey_ = true;
  if (event.type == EventType::kResync || event.type == EventType::kChildrenChanged) return;
  if (!IsData(event.path)) return;
  MarkDirty(event.path);
  if (!in_source || event.type == EventType::kModified) return;
  if (event.path.back() >= '0' && event.path.back() <= '9') {
    dirty_counters_.emplace(ParentOf(event.path));
  }
  if (counters_.contains(event.path)) dirty_counters_.insert(event.path);
}

void Copier::MarkDirty(const std::string& path) {
  if (path == "/") return;
  if (dirty_.size() < kMostDirtyPaths) {
    dirty_.insert(path);
  } else {
    needs_survey_ = true;
  }
}

void Copier::Track(const std::string& path, const Stat& source, std::int64_t target_revision) {
  const PathKey key = KeyOf(path);
  const Lineage lineage{source.version.number(), source.ephemeral ? 0 : source.revision,
                        target_revision};
  Tracked& tracked = tracked_[key];
  if (unsaved_ && tracked.lineage != lineage) unsaved_->insert(key);
  tracked.lineage = lineage;
  tracked.in_source = survey_;
}

void Copier::Forget(PathKey key) {
  if (tracked_.erase(key) != 0 && unsaved_) unsaved_->insert(key);
}

Write Copier::CopyOf(const std::string& path, Record original) {
  Write write = Write::Put(path, std::move(original.value));
  write.guard = setup_.guard;
  write.if_absent = true;
  const std::int64_t version = original.stat.version.number();
  if (setup_.import_versions && version >= 0) {
    write.import_version = version;
    highest_version_ = std::max(highest_version_, version);
  }
  return write;
}

std::uint64_t Copier::CountRecords() const {
  return std::count_if(tracked_.begin(), tracked_.end(), [](const auto& entry) {
    return entry.second.lineage.source_revision != 0 && entry.second.lineage.target_revision != 0;
  });
}

// Rounds.

Future<std::size_t> Copier::Round() {
  if (survey_ != 0) {
    std::vector<Future<void>> flushes;
    flushes.push_back(setup_.source->FlushWatches());
    flushes.push_back(setup_.target->FlushWatches());
    const absl::Status flushed = co_await AllOf(std::move(flushes));
    METASTORE_CO_CHECK(flushed);
  }
  std::size_t work = dirty_counters_.size();
  if (std::exchange(needs_survey_, false)) {
    const absl::Status surveyed = co_await Survey();
    METASTORE_CO_CHECK(surveyed);
    work += surveyed_ + 1;
  }
  const absl::Status carried = co_await CarryCounters();
  METASTORE_CO_CHECK(carried);

  std::unordered_set<std::string> dirty = std::exchange(dirty_, {});
  work += dirty.size();
  for (std::uint64_t done = 0; !dirty.empty();) {
    const std::size_t most =
        std::clamp<std::size_t>(kMostBytesAtOnce / largest_value_, 1, kMostPathsAtOnce);
    std::vector<std::string> paths;
    while (!dirty.empty() && paths.size() < most) {
      paths.push_back(std::move(dirty.extract(dirty.begin()).value()));
    }
    last_changed_ = paths.back();
    done += paths.size();
    absl::Status status = co_await Sync(std::move(paths));
    if (status.ok()) status = setup_.checkpoint("catching up", done);
    METASTORE_CO_CHECK(status);
  }

  if (highest_version_ > raised_to_) {
    const absl::Status raised =
        co_await setup_.target->RaiseVersions(raised_to_ = highest_version_);
    METASTORE_CO_CHECK(raised);
  }
  co_return work;
}

// Reads both stores whole. It copies what is new, and marks dirty what differs from what is known.
Future<void> Copier::Survey() {
  const bool first = ++survey_ == 1;
  if (first) {
    const absl::Status watching = co_await StartWatch(setup_.source, source_watch_);
    METASTORE_CO_CHECK(watching);
  }
  surveyed_ = 0;
  const PageHandler from_source = [this](auto page) { return TakeSourcePage(std::move(page)); };
  absl::Status status = co_await setup_.source->Scan("/", ScanOptions(), from_source);
  const absl::Status imported = co_await TakeImport();
  status.Update(imported);
  // The target is watched only from here on, which spares the echo of the bulk.
  if (status.ok()) status = co_await CarryCounters();
  if (first) {
    const absl::Status watching = co_await StartWatch(setup_.target, target_watch_);
    METASTORE_CO_CHECK(watching);
  }
  surveyed_ = 0;
  const PageHandler from_target = [this](const auto& page) { return TakeTargetPage(page); };
  if (status.ok()) status = co_await setup_.target->Scan("/", ScanOptions(), from_target);
  if (ErrorOf(status) == Error::kUnavailable) {
    needs_survey_ = true;
    co_return co_await Sleep(setup_.source->loop(), std::chrono::milliseconds(100));
  }
  METASTORE_CO_CHECK(status);

  std::vector<PathKey> missing;
  for (const auto& [key, tracked] : tracked_) {
    if (tracked.in_target == survey_) continue;
    // A copy has vanished, and only the source knows its name.
    if (tracked.in_source == survey_ && tracked.lineage.target_revision != 0) needs_survey_ = true;
    if (tracked.in_source != survey_ || tracked.lineage.target_revision != 0)
      missing.push_back(key);
  }
  for (const PathKey key : missing) Forget(key);
  for (const std::string& path : without_twin_) MarkDirty(path);
  for (const auto& [parent, next] : counters_) {
    if (!first) dirty_counters_.insert(parent);
  }
  co_return absl::OkStatus();
}

// Its page is written while the next is read.
Future<void> Copier::TakeSourcePage(std::vector<Entry> page) {
  std::vector<Write> writes;
  std::vector<Stat> originals;
  for (Entry& entry : page) {
    if (!IsData(entry.path)) continue;
    if (entry.next_sequence > 0) dirty_counters_.insert(entry.path);
    if (entry.path == "/") continue;
    ++surveyed_;
    largest_value_ = std::max(largest_value_, entry.record.value.size());
    const Stat stat = entry.record.stat;
    const auto known = tracked_.find(KeyOf(entry.path));
    if (known == tracked_.end() && !stat.ephemeral) {
      Track(entry.path, stat, 0);
      originals.push_back(stat);
      writes.push_back(CopyOf(entry.path, std::move(entry.record)));
      continue;
    }
    if (known != tracked_.end()) known->second.in_source = survey_;
    if (stat.ephemeral || known->second.lineage.source_revision != stat.revision ||
        known->second.lineage.target_revision == 0) {
      MarkDirty(entry.path);
    }
  }
  const absl::Status imported = co_await TakeImport();
  METASTORE_CO_CHECK(imported);
  const absl::Status go_on = setup_.checkpoint("copying", surveyed_);
  if (go_on.ok()) importing_ = Import(std::move(writes), std::move(originals));
  co_return go_on;
}

Future<void> Copier::TakeImport() { return std::exchange(importing_, Done(absl::OkStatus())); }

Future<void> Copier::Import(std::vector<Write> writes, std::vector<Stat> originals) {
  std::vector<std::string> paths;
  paths.reserve(writes.size());
  for (const Write& write : writes) paths.push_back(write.path);
  const auto outcomes = co_await setup_.target->CommitAll(std::move(writes));
  METASTORE_CO_CHECK(outcomes);
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const Result<Written>& outcome = (*outcomes)[i];
    if (outcome.ok()) {
      Track(paths[i], originals[i], outcome->stat.revision);
    } else if (NeedsAnotherLook(outcome.status())) {
      MarkDirty(paths[i]);
    } else {
      co_return CannotCopy(outcome.status(), paths[i]);
    }
  }
  co_return absl::OkStatus();
}

Future<void> Copier::TakeTargetPage(const std::vector<Entry>& page) {
  for (const Entry& entry : page) {
    if (!IsData(entry.path) || entry.path == "/") continue;
    ++surveyed_;
    const auto known = tracked_.find(KeyOf(entry.path));
    if (known != tracked_.end()) known->second.in_target = survey_;
    if (known == tracked_.end() || known->second.in_source != survey_ ||
        known->second.lineage.target_revision != entry.record.stat.revision) {
      MarkDirty(entry.path);
    }
  }
  return Done(setup_.checkpoint("verifying", surveyed_));
}

Future<void> Copier::CarryCounters() {
  std::set<std::string> parents = std::exchange(dirty_counters_, {});
  while (!parents.empty()) {
    std::vector<Future<void>> carrying;
    while (!parents.empty() && carrying.size() < kCountersAtOnce) {
      carrying.push_back(CarryCounter(parents.extract(parents.begin()).value()));
    }
    absl::Status status = co_await AllOf(std::move(carrying));
    if (status.ok()) status = setup_.checkpoint("", 0);
    METASTORE_CO_CHECK(status);
  }
  co_return absl::OkStatus();
}

Future<void> Copier::CarryCounter(std::string parent) {
  const auto next = co_await setup_.source->NextSequence(parent);
  METASTORE_CO_CHECK(next);
  if (*next == 0) {
    if (counters_.erase(parent) != 0) MarkDirty(parent);
    co_return absl::OkStatus();
  }
  // Even if it is unchanged: the parent may have been deleted in the target since.
  counters_[parent] = *next;
  const absl::Status advanced = co_await setup_.target->AdvanceSequence(parent, *next);
  co_return advanced.ok() ? advanced : CannotCopy(advanced, parent);
}

Future<void> Copier::Sync(std::vector<std::string> paths) {
  auto reading_target = setup_.target->ReadAll(paths);
  auto sources = co_await setup_.source->ReadAll(paths);
  const auto targets = co_await reading_target;
  METASTORE_CO_CHECK(sources);
  METASTORE_CO_CHECK(targets);

  std::vector<Write> writes;
  std::vector<std::size_t> written_for;
  std::vector<bool> deleted;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    auto remedy = Remedy(paths[i], std::move((*sources)[i]), (*targets)[i]);
    METASTORE_CO_CHECK(remedy);
    if (!*remedy) continue;
    deleted.push_back((*remedy)->remove);
    writes.push_back(**std::move(remedy));
    written_for.push_back(i);
  }
  const auto outcomes = co_await setup_.target->CommitAll(std::move(writes));
  METASTORE_CO_CHECK(outcomes);
  for (std::size_t i = 0; i < written_for.size(); ++i) {
    const std::string& path = paths[written_for[i]];
    const absl::Status& status = (*outcomes)[i].status();
    if (ErrorOf(status) != Error::kNotEmpty) {
      if (!status.ok() && !NeedsAnotherLook(status)) co_return CannotCopy(status, path);
      MarkDirty(path);
      // A parent that was kept for this child may go now.
      if (deleted[i]) MarkDirty(std::string(ParentOf(path)));
      continue;
    }
    // It stays as a parent that the source only implies, or until its children have gone.
    const Record& parent = *(*targets)[written_for[i]];
    if (parent.value.empty()) {
      Forget(KeyOf(path));
      continue;
    }
    Write blank = Write::Put(path, "");
    blank.guard = setup_.guard;
    blank.if_version = parent.stat.version;
    const auto blanked = co_await setup_.target->Commit(blank);
    if (!blanked.ok() && !NeedsAnotherLook(blanked.status())) {
      co_return CannotCopy(blanked.status(), path);
    }
    MarkDirty(path);
  }
  co_return absl::OkStatus();
}

// Notes how a path stands, and gives the write that brings the target nearer to the source.
absl::StatusOr<std::optional<Write>> Copier::Remedy(const std::string& path,
                                                    std::optional<Record> source,
                                                    const std::optional<Record>& target) {
  const PathKey key = KeyOf(path);
  const bool ephemeral = source && source->stat.ephemeral;
  const bool equal = source && target && source->value == target->value &&
                     ephemeral == target->stat.ephemeral &&
                     (ephemeral || !setup_.import_versions || source->stat.version.number() < 0 ||
                      source->stat.version == target->stat.version);
  if (ephemeral && !equal) {
    without_twin_.insert(path);
  } else {
    without_twin_.erase(path);
  }
  if (source) {
    largest_value_ = std::max(largest_value_, source->value.size());
    Track(path, source->stat, equal ? target->stat.revision : 0);
  } else if (!target) {
    Forget(key);
  } else if (!target->stat.ephemeral && !target->value.empty() && !tracked_.contains(key)) {
    return MakeError(Error::kNotEmpty,
                     fmt::format("someone else has written {} in the target", Quote(path)));
  }
  // Twins are for their owners to make.
  if (equal || (!target && (!source || ephemeral))) return std::nullopt;
  if (ephemeral && target->stat.ephemeral) return std::nullopt;
  // On some stores a sequence lives in its parent, which others only imply.
  if (!source && target->value.empty() && counters_.contains(path)) {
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

Future<void> Copier::SaveVersions() {
  LineageList lineages;
  if (unsaved_) {
    for (const PathKey key : *unsaved_) {
      const auto known = tracked_.find(key);
      lineages.emplace_back(key, known == tracked_.end() ? Lineage() : known->second.lineage);
    }
  } else {
    lineages.reserve(tracked_.size());
    for (const auto& [key, tracked] : tracked_) lineages.emplace_back(key, tracked.lineage);
  }
  unsaved_.emplace();
  std::vector<Write> writes = table_.AddLayer(std::move(lineages), setup_.attempt);
  while (!writes.empty()) {
    std::vector<Write> some;
    for (; !writes.empty() && some.size() < 100; writes.pop_back()) {
      some.push_back(std::move(writes.back()));
      some.back().guard = setup_.guard;
    }
    const auto outcomes = co_await setup_.target->CommitAll(some);
    METASTORE_CO_CHECK(outcomes);
    for (std::size_t i = 0; i < some.size(); ++i) {
      const absl::Status& status = (*outcomes)[i].status();
      if (ErrorOf(status) == Error::kOutcomeUnknown) {
        writes.push_back(std::move(some[i]));
      } else if (!status.ok()) {
        co_return CannotCopy(status, some[i].path);
      }
    }
    const absl::Status go_on = setup_.checkpoint("", 0);
    METASTORE_CO_CHECK(go_on);
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal
