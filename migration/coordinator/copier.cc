// A copier's rounds, and what it learns from events.
#include "migration/coordinator/copier.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/path.h"
#include "core/text.h"
#include "migration/roots.h"

namespace metastore::internal {
namespace {

// Past this many dirty paths, a survey takes less memory than remembering more.
constexpr std::size_t kMostDirtyPaths = 500'000;
constexpr std::size_t kMostPathsAtOnce = 5000;
constexpr std::size_t kMostBytesAtOnce = 16 << 20;
constexpr std::size_t kCountersAtOnce = 200;
constexpr int kMostSetbacks = 6;
constexpr int kMostRecounts = 3;

// Whether a sequential put can have made this name.
bool EndsInSequenceNumber(std::string_view path) {
  constexpr std::size_t kDigits = 10;
  return path.size() > kDigits && path.find_last_not_of("0123456789") < path.size() - kDigits;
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
  // Its owner may copy it, parents and all, and an inner root's clients register in the target.
  if (setup_.log && (in_source || InnerRootOf(event.path))) setup_.log->Note(event.path);
  if (setup_.selection->Takes(event.path)) {
    if (!ValidatePath(event.path).ok()) return OnStrayKey(event.path);
    MarkDirty(event.path);
  } else if (in_source && event.type == EventType::kDeleted) {
    left_out_.erase(event.path);
  } else if (in_source) {
    left_out_.insert(event.path);
  }
  if (event.type == EventType::kModified) return;
  if (in_source && EndsInSequenceNumber(event.path)) dirty_counters_.emplace(ParentOf(event.path));
  const bool left_target = !in_source && event.type == EventType::kDeleted;
  if ((in_source || left_target) && counters_.contains(event.path)) {
    dirty_counters_.insert(event.path);
  }
  // An ephemeral copy that ends with its session may be all that kept its parent there.
  if (left_target && setup_.selection->Takes(event.path)) {
    MarkDirty(std::string(ParentOf(event.path)));
  }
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
  ledger_.Note(KeyOf(path), source, target_revision).in_source = survey_;
}

void Copier::Forget(PathKey key) {
  placed_.erase(key);
  ledger_.Forget(key);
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

// A write is refused below an ephemeral record. If that is an outdated copy, it is dirty, and so is
// gone within two rounds.
bool Copier::MayBeBelowCopy(const absl::Status& refusal) const {
  return early_copies_ && ErrorOf(refusal) == Error::kInvalidArgument;
}

// Takes the outcome of a write to `path`. It is an error only if another look cannot help.
absl::Status Copier::CheckCopyOutcome(const absl::Status& outcome, const std::string& path,
                                      Intent intent) {
  if (outcome.ok()) return outcome;
  const bool unanswered = ErrorOf(outcome) == Error::kOutcomeUnknown;
  if (unanswered || MayBeBelowCopy(outcome)) {
    setback_ = CannotCopy(outcome, path);
  } else if (!NeedsAnotherLook(outcome)) {
    return CannotCopy(outcome, path);
  }
  if (unanswered && !setup_.target->traits().fences) may_land_late_[path].push_back(intent);
  placed_.erase(KeyOf(path));
  MarkDirty(path);
  return absl::OkStatus();
}

// A late create fails while the copy exists. Without one it would bring the record back.
absl::Status Copier::CheckStaysAbsent(const std::string& path) const {
  const auto late = may_land_late_.find(path);
  const auto creates = [](const Intent& intent) { return !intent.replaces; };
  if (late == may_land_late_.end() || std::ranges::none_of(late->second, creates)) {
    return absl::OkStatus();
  }
  return MakeError(Error::kMigrationFailed,
                   fmt::format("{} was deleted while its copy, which the target never answered, "
                               "may still arrive; start again",
                               Quote(path)));
}

// For a `copy` that is to be left as it is. Where versions repeat, a late write can also hit a
// successor of the record that it was meant for.
absl::Status Copier::CheckStays(const std::string& path, const Record& copy,
                                bool has_children) const {
  const auto late = may_land_late_.find(path);
  if (late == may_land_late_.end()) return absl::OkStatus();
  for (const Intent& intent : late->second) {
    if (intent.replaces != copy.stat.version || (intent.deletes && has_children)) continue;
    return MakeError(Error::kMigrationFailed,
                     fmt::format("the copy of {} is needed again, while a {} of it, which the "
                                 "target never answered, may still arrive; start again",
                                 Quote(path), intent.deletes ? "delete" : "put"));
  }
  return absl::OkStatus();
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
  // A counter or a child creates its missing parent, with the default access list. So where lists
  // are kept, the root goes first, then the records from the top down, and the counters last.
  absl::Status status;
  if (!setup_.lists) {
    status = co_await CarryCounters();
  } else if (setup_.selection->Takes("/")) {
    status = co_await setup_.lists->AlignRoot();
  }
  METASTORE_CO_CHECK(status);

  std::vector<std::string> dirty;
  dirty.reserve(dirty_.size());
  while (!dirty_.empty()) dirty.push_back(std::move(dirty_.extract(dirty_.begin()).value()));
  work += dirty.size();
  status = co_await SyncAll(std::move(dirty));
  if (status.ok() && setup_.lists) {
    work = std::max(work, dirty_counters_.size());
    status = co_await CarryCounters();
  }
  METASTORE_CO_CHECK(status);

  const auto root_changed = co_await CarryRoot();
  METASTORE_CO_CHECK(root_changed);
  const std::int64_t from = std::exchange(raised_to_, highest_version_);
  const absl::Status raised =
      co_await RaiseVersions(setup_.target, from, raised_to_, setup_.checkpoint);
  METASTORE_CO_CHECK(raised);

  const absl::Status setback = std::exchange(setback_, absl::OkStatus());
  setbacks_ = setback.ok() ? 0 : setbacks_ + 1;
  if (setbacks_ == kMostSetbacks) co_return setback;
  co_return work + (*root_changed ? 1 : 0);
}

// Where lists are kept, each batch holds paths of one depth.
Future<void> Copier::SyncAll(std::vector<std::string> dirty) {
  std::map<std::ptrdiff_t, std::vector<std::string>> levels;
  for (std::string& path : dirty) {
    const std::ptrdiff_t depth = setup_.lists ? std::ranges::count(path, '/') : 0;
    levels[depth].push_back(std::move(path));
  }
  std::uint64_t done = 0;
  for (auto& level : levels) {
    for (auto next = level.second.begin(); next != level.second.end();) {
      const std::size_t most =
          std::clamp<std::size_t>(kMostBytesAtOnce / largest_value_, 1, kMostPathsAtOnce);
      std::vector<std::string> paths;
      while (next != level.second.end() && paths.size() < most) paths.push_back(std::move(*next++));
      last_changed_ = paths.back();
      done += paths.size();
      absl::Status status = co_await Sync(std::move(paths));
      if (status.ok()) status = setup_.checkpoint(Activity::kCatchingUp, done);
      METASTORE_CO_CHECK(status);
    }
  }
  co_return absl::OkStatus();
}

// A server may send no event for a record that the coordinator may not read, but it counts it.
Future<bool> Copier::Recount() {
  if (!setup_.source->traits().hides_changes) co_return true;
  // A count can be off while clients join, or outsiders write in an excluded subtree.
  for (int tries = 0; tries < kMostRecounts; ++tries) {
    const auto count =
        co_await retrying::Call(setup_.source, &Backend::Count, setup_.selection->skipped());
    if (!count.ok()) break;
    if (*count == std::ssize(ledger_.lines()) + std::ssize(left_out_)) co_return true;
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
  if (setup_.lists) {
    const absl::Status aligned = co_await setup_.lists->AlignRoot();
    METASTORE_CO_CHECK(aligned);
  }
  std::string value = *original ? (*original)->value : "";
  // A value that the target's root had of its own stays.
  if (value.empty() && !wrote_root_) co_return false;
  const auto copy = co_await retrying::Read(setup_.target, root);
  METASTORE_CO_CHECK(copy);
  if (*copy && (*copy)->value == value) {
    if (setup_.log) setup_.log->Note(root, value);
    co_return false;
  }
  if (setup_.log) {
    if (*copy && !(*copy)->value.empty() && !setup_.log->Has(root, (*copy)->value)) {
      co_return WrittenByOutsider(root);
    }
    setup_.log->Note(root, value);
    const absl::Status logged = co_await SaveLog();
    METASTORE_CO_CHECK(logged);
  }
  wrote_root_ = true;
  Write write = Write::Put(root, std::move(value));
  write.guard = setup_.guard;
  const auto written = co_await Swap(setup_.target, *copy, write);
  // Swap has sent it many times. If the original changed back, a late one would go unnoticed.
  const bool may_land =
      ErrorOf(written) == Error::kOutcomeUnknown && !setup_.target->traits().fences;
  if (may_land || (!written.ok() && !NeedsAnotherLook(written.status()))) {
    co_return CannotCopy(written.status(), root);
  }
  co_return true;
}

Future<void> Copier::ClearRoot() {
  if (!wrote_root_) co_return absl::OkStatus();
  Write write = Write::Put("/", "");
  write.guard = setup_.guard;
  if (setup_.log) {
    const auto copy = co_await retrying::Read(setup_.target, write.path);
    if (!copy.ok() || !*copy || !setup_.log->Has(write.path, (*copy)->value))
      co_return copy.status();
    write.if_version = (*copy)->stat.version;
  }
  const auto written = co_await retrying::Commit(setup_.target, write);
  co_return written.status();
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
  if (setup_.lists) {
    const absl::Status put_off = co_await PutOffAbsentParents(&found);
    METASTORE_CO_CHECK(put_off);
  }
  if (setup_.log) {
    for (const auto& [parent, next] : found) setup_.log->Note(parent);
    const absl::Status logged = co_await SaveLog();
    METASTORE_CO_CHECK(logged);
  }
  // Even one that is unchanged: its parent may have been deleted in the target since.
  const absl::Status advanced = co_await AdvanceSequences(setup_.target, found, setup_.checkpoint);
  if (!MayBeBelowCopy(advanced)) co_return advanced;
  setback_ = advanced;
  for (const auto& [parent, next] : found) dirty_counters_.insert(parent);
  co_return absl::OkStatus();
}

// Leaves to the next round the counters whose parents have yet to be copied.
Future<void> Copier::PutOffAbsentParents(Counters* found) {
  std::set<std::string> parents;
  for (const auto& [parent, next] : *found) {
    if (setup_.selection->Takes(parent)) parents.insert(parent);
  }
  const auto absent = co_await FindAbsent(setup_.target, std::move(parents));
  METASTORE_CO_CHECK(absent);
  for (const std::string& parent : *absent) {
    found->erase(parent);
    dirty_counters_.insert(parent);
    MarkDirty(parent);
  }
  co_return absl::OkStatus();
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

}  // namespace metastore::internal
