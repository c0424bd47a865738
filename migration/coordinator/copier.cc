#include "migration/coordinator/copier.h"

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
constexpr int kMostUnansweredRounds = 6;
constexpr int kMostUnansweredSaves = 10;
constexpr int kMostRecounts = 3;

Future<void> Done(absl::Status status) { return Future<void>::Ready(std::move(status)); }

absl::Status CannotCopy(const absl::Status& status, std::string_view path) {
  return Annotate(status, fmt::format("cannot write {} in the target", Quote(path)));
}

}  // namespace

bool NeedsAnotherLook(const absl::Status& status) {
  const Error kind = ErrorOf(status);
  return kind == Error::kBadVersion || kind == Error::kOutcomeUnknown || kind == Error::kNotFound;
}

// What is known.

Future<void> Copier::StartWatch(const std::shared_ptr<Session>& session, Subscription& watch) {
  Promise<void> armed;
  Future<void> arming = armed.future();
  const bool in_source = session == setup_.source;
  watch = session->Watch(
      "/", [this, in_source](const Event& event) { OnEvent(event, in_source); }, std::move(armed));
  return arming;
}

void Copier::OnEvent(const Event& event, bool in_source) {
  if (event.type == EventType::kResync) needs_survey_ = true;
  if (event.type == EventType::kResync || event.type == EventType::kChildrenChanged) return;
  if (setup_.selection->Skips(event.path)) return;
  if (setup_.selection->Takes(event.path)) {
    if (!ValidatePath(event.path).ok()) return OnStrayKey(event.path);
    MarkDirty(event.path);
  } else if (in_source && event.type == EventType::kDeleted) {
    left_out_.erase(event.path);
  } else if (in_source) {
    left_out_.insert(event.path);
  }
  if (!in_source || event.type == EventType::kModified) return;
  if (event.path.back() >= '0' && event.path.back() <= '9') {
    dirty_counters_.emplace(ParentOf(event.path));
  }
  if (counters_.contains(event.path)) dirty_counters_.insert(event.path);
}

// Only a census can tell whether such a key is still there, and so in the way.
void Copier::OnStrayKey(const std::string& key) {
  const Selection& selection = *setup_.selection;
  if (selection.Takes(key) && (selection.minds_partition_keys() || !ValidatePath(key).ok())) {
    needs_survey_ = true;
  }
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
  placed_.erase(key);
  if (tracked_.erase(key) != 0 && unsaved_) unsaved_->insert(key);
}

Write Copier::CopyOf(const std::string& path, Record original) {
  Write write = Write::Put(path, std::move(original.value));
  write.guard = setup_.guard;
  write.if_absent = true;
  write.null_value = original.stat.null_value && setup_.target->traits().null_values;
  write.placement = setup_.selection->PlacementOf(path, write.value);
  if (write.placement) placed_[KeyOf(path)] = original.stat.revision;
  const std::int64_t version = original.stat.version.number();
  if (setup_.import_versions && version >= 0) {
    write.import_version = version;
    highest_version_ = std::max(highest_version_, version);
  }
  return write;
}

// Takes the outcome of a write to `path`. It is an error only if another look cannot help.
absl::Status Copier::CheckCopyOutcome(const absl::Status& outcome, const std::string& path,
                                      bool creates) {
  if (outcome.ok()) return outcome;
  if (!NeedsAnotherLook(outcome)) return CannotCopy(outcome, path);
  if (ErrorOf(outcome) == Error::kOutcomeUnknown) {
    unanswered_ = CannotCopy(outcome, path);
    if (creates && !setup_.target->traits().fences) may_land_late_.insert(path);
  }
  placed_.erase(KeyOf(path));
  MarkDirty(path);
  return absl::OkStatus();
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
    flushes.push_back(retrying::Call(setup_.source, &Backend::FlushWatches));
    flushes.push_back(retrying::Call(setup_.target, &Backend::FlushWatches));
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
    if (status.ok()) status = setup_.checkpoint(Activity::kCatchingUp, done);
    METASTORE_CO_CHECK(status);
  }

  const auto root_changed = co_await CarryRoot();
  METASTORE_CO_CHECK(root_changed);
  const std::int64_t from = std::exchange(raised_to_, highest_version_);
  const absl::Status raised =
      co_await RaiseVersions(setup_.target, from, raised_to_, setup_.checkpoint);
  METASTORE_CO_CHECK(raised);

  const absl::Status unanswered = std::exchange(unanswered_, absl::OkStatus());
  unanswered_rounds_ = unanswered.ok() ? 0 : unanswered_rounds_ + 1;
  if (unanswered_rounds_ == kMostUnansweredRounds) co_return unanswered;
  co_return work + (*root_changed ? 1 : 0);
}

// A server may send no event for a record that the coordinator may not read, but it counts it.
Future<bool> Copier::Recount() {
  if (!setup_.source->traits().hides_changes) co_return true;
  // A count can be off while clients join, or outsiders write in an excluded subtree.
  for (int tries = 0; tries < kMostRecounts; ++tries) {
    const auto count =
        co_await retrying::Call(setup_.source, &Backend::Count, setup_.selection->skipped());
    if (!count.ok()) break;
    if (*count == std::ssize(tracked_) + std::ssize(left_out_)) co_return true;
  }
  needs_survey_ = true;
  co_return false;
}

// Gives whether it had to write.
Future<bool> Copier::CarryRoot() {
  const std::string root = "/";
  if (!setup_.selection->Takes(root)) co_return false;
  const auto original = co_await retrying::Read(setup_.source, root);
  METASTORE_CO_CHECK(original);
  std::string value = *original ? (*original)->value : "";
  // A value that the target's root had of its own stays.
  if (value.empty() && !wrote_root_) co_return false;
  const auto copy = co_await retrying::Read(setup_.target, root);
  METASTORE_CO_CHECK(copy);
  if (*copy && (*copy)->value == value) co_return false;
  wrote_root_ = true;
  Write write = Write::Put(root, std::move(value));
  write.guard = setup_.guard;
  const auto written = co_await Swap(setup_.target, *copy, write);
  if (!written.ok() && !NeedsAnotherLook(written.status())) {
    co_return CannotCopy(written.status(), root);
  }
  co_return true;
}

Future<void> Copier::ClearRoot() {
  if (!wrote_root_) co_return absl::OkStatus();
  Write write = Write::Put("/", "");
  write.guard = setup_.guard;
  const auto written = co_await retrying::Commit(setup_.target, write);
  co_return written.status();
}

// Reads both stores whole. It copies what is new, and marks dirty what differs from what is known.
Future<void> Copier::Survey() {
  const bool first = ++survey_ == 1;
  if (first) {
    stray_keys_ =
        setup_.source->stray_keys().Add([this](const std::string& key) { OnStrayKey(key); });
    const absl::Status watching = co_await StartWatch(setup_.source, source_watch_);
    METASTORE_CO_CHECK(watching);
  }
  surveyed_ = 0;
  left_out_.clear();
  const PageHandler from_source = [this](auto page) { return TakeSourcePage(std::move(page)); };
  absl::Status status = co_await TakeCensus(*setup_.source, *setup_.selection, false, from_source);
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
  for (const std::string& path : uncopied_ephemerals_) MarkDirty(path);
  for (const auto& [parent, next] : counters_) {
    if (!first) dirty_counters_.insert(parent);
  }
  co_return absl::OkStatus();
}

// Starts writing the page's new records, which goes on while the next page is read.
Future<void> Copier::TakeSourcePage(std::vector<Entry> page) {
  std::vector<Write> writes;
  std::vector<Stat> originals;
  for (Entry& entry : page) {
    if (entry.path == "/" && entry.next_sequence > 0) dirty_counters_.insert(entry.path);
    if (setup_.selection->Skips(entry.path)) continue;
    if (!setup_.selection->Takes(entry.path)) {
      left_out_.insert(entry.path);
      continue;
    }
    const absl::Status movable = setup_.selection->Check(entry);
    METASTORE_CO_CHECK(movable);
    if (entry.path == "/") continue;
    if (entry.next_sequence > 0) dirty_counters_.insert(entry.path);
    ++surveyed_;
    largest_value_ = std::max(largest_value_, entry.record.value.size());
    const Stat stat = entry.record.stat;
    const auto known = tracked_.find(KeyOf(entry.path));
    // One that is newer than the plan goes by Sync, which looks at its access list.
    if (known == tracked_.end() && !stat.ephemeral && stat.revision <= setup_.vetted_until) {
      Track(entry.path, stat, 0);
      originals.push_back(stat);
      writes.push_back(CopyOf(entry.path, std::move(entry.record)));
      continue;
    }
    if (known != tracked_.end()) known->second.in_source = survey_;
    if (stat.ephemeral || known == tracked_.end() ||
        known->second.lineage.source_revision != stat.revision ||
        known->second.lineage.target_revision == 0) {
      MarkDirty(entry.path);
    }
  }
  const absl::Status imported = co_await TakeImport();
  METASTORE_CO_CHECK(imported);
  const absl::Status go_on = setup_.checkpoint(Activity::kCopying, surveyed_);
  if (go_on.ok()) importing_ = Import(std::move(writes), std::move(originals));
  co_return go_on;
}

Future<void> Copier::TakeImport() { return std::exchange(importing_, Done(absl::OkStatus())); }

Future<void> Copier::Import(std::vector<Write> writes, std::vector<Stat> originals) {
  std::vector<std::string> paths;
  paths.reserve(writes.size());
  for (const Write& write : writes) paths.push_back(write.path);
  const auto outcomes = co_await retrying::CommitAll(setup_.target, std::move(writes));
  METASTORE_CO_CHECK(outcomes);
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const Result<Written>& outcome = (*outcomes)[i];
    if (outcome.ok()) Track(paths[i], originals[i], outcome->stat.revision);
    const absl::Status judged = CheckCopyOutcome(outcome.status(), paths[i], /*creates=*/true);
    METASTORE_CO_CHECK(judged);
  }
  co_return absl::OkStatus();
}

Future<void> Copier::TakeTargetPage(const std::vector<Entry>& page) {
  for (const Entry& entry : page) {
    if (!setup_.selection->Takes(entry.path) || entry.path == "/") continue;
    ++surveyed_;
    const auto known = tracked_.find(KeyOf(entry.path));
    if (known != tracked_.end()) known->second.in_target = survey_;
    if (known == tracked_.end() || known->second.in_source != survey_ ||
        known->second.lineage.target_revision != entry.record.stat.revision) {
      MarkDirty(entry.path);
    }
  }
  return Done(setup_.checkpoint(Activity::kVerifying, surveyed_));
}

Future<void> Copier::CarryCounters() {
  std::set<std::string> parents = std::exchange(dirty_counters_, {});
  Counters found;
  while (!parents.empty()) {
    std::vector<Future<void>> reading;
    while (!parents.empty() && reading.size() < kCountersAtOnce) {
      reading.push_back(ReadCounter(parents.extract(parents.begin()).value(), &found));
    }
    absl::Status status = co_await AllOf(std::move(reading));
    if (status.ok()) status = setup_.checkpoint(Activity::kUnchanged, 0);
    METASTORE_CO_CHECK(status);
  }
  // Even one that is unchanged: its parent may have been deleted in the target since.
  co_return co_await AdvanceSequences(setup_.target, std::move(found), setup_.checkpoint);
}

Future<void> Copier::ReadCounter(std::string parent, Counters* found) {
  const auto next = co_await retrying::Call(setup_.source, &Backend::NextSequence, parent);
  METASTORE_CO_CHECK(next);
  if (*next != 0) {
    (*found)[parent] = counters_[parent] = *next;
  } else if (counters_.erase(parent) != 0) {
    MarkDirty(parent);
  }
  co_return absl::OkStatus();
}

// Holds records that were written after the plan to the plan's rules.
Future<void> Copier::Admit(const std::vector<std::string>& paths,
                           const std::vector<std::optional<Record>>& records) {
  Entry entry;
  std::vector<std::string> present;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    if (!records[i]) continue;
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
  auto reading_target = retrying::ReadAll(setup_.target, paths);
  auto sources = co_await retrying::ReadAll(setup_.source, paths);
  const auto targets = co_await reading_target;
  METASTORE_CO_CHECK(sources);
  METASTORE_CO_CHECK(targets);
  const absl::Status admitted = co_await Admit(paths, *sources);
  METASTORE_CO_CHECK(admitted);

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
  const auto outcomes = co_await retrying::CommitAll(setup_.target, std::move(writes));
  METASTORE_CO_CHECK(outcomes);
  for (std::size_t i = 0; i < written_for.size(); ++i) {
    const std::string& path = paths[written_for[i]];
    const absl::Status& status = (*outcomes)[i].status();
    if (ErrorOf(status) != Error::kNotEmpty) {
      const absl::Status judged = CheckCopyOutcome(status, path, !(*targets)[written_for[i]]);
      METASTORE_CO_CHECK(judged);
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
  if (ephemeral && !equal) {
    uncopied_ephemerals_.insert(path);
  } else {
    uncopied_ephemerals_.erase(path);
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
  // Ephemeral records are copied by their owners.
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
  for (int fruitless = 0; !writes.empty(); ++fruitless) {
    std::vector<Write> some;
    for (; !writes.empty() && some.size() < 100; writes.pop_back()) {
      some.push_back(std::move(writes.back()));
      some.back().guard = setup_.guard;
    }
    const auto outcomes = co_await retrying::CommitAll(setup_.target, some);
    METASTORE_CO_CHECK(outcomes);
    for (std::size_t i = 0; i < some.size(); ++i) {
      const absl::Status& status = (*outcomes)[i].status();
      if (status.ok()) {
        fruitless = 0;
      } else if (ErrorOf(status) == Error::kOutcomeUnknown && fruitless < kMostUnansweredSaves) {
        writes.push_back(std::move(some[i]));
      } else {
        co_return CannotCopy(status, some[i].path);
      }
    }
    const absl::Status go_on = setup_.checkpoint(Activity::kUnchanged, 0);
    METASTORE_CO_CHECK(go_on);
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal
