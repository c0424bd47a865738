// A copier's survey: it reads both stores whole, copies what is new in bulk, and marks dirty what
// differs from what is known.
#include "migration/coordinator/copier.h"

#include "core/path.h"

namespace metastore::internal {
namespace {

// With one page at a time, the target idles while the last batch of each is answered.
constexpr std::size_t kImportsAtOnce = 2;

}  // namespace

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
  const absl::Status imported = co_await AwaitImports(0);
  status.Update(imported);
  // The target is watched only from here on, which spares the echo of the bulk.
  if (status.ok() && !setup_.lists) status = co_await CarryCounters();
  if (first) {
    const absl::Status watching = co_await StartWatch(setup_.target, target_watch_);
    METASTORE_CO_CHECK(watching);
  }
  surveyed_ = 0;
  const PageHandler from_target = [this](const auto& page) { return TakeTargetPage(page); };
  // A target that was sealed may have outsiders' records among its members, and unreadable ones.
  std::vector<std::string> skipped = setup_.selection->skipped();
  skipped.emplace_back(kMembersPath);
  skipped.emplace_back(kWayBackPath);
  ScanOptions options;
  options.skip = skipped;
  if (status.ok()) status = co_await setup_.target->Scan("/", options, from_target);
  if (ErrorOf(status) == Error::kUnavailable) {
    needs_survey_ = true;
    co_return co_await Sleep(setup_.source->loop(), std::chrono::milliseconds(100));
  }
  METASTORE_CO_CHECK(status);

  std::vector<PathKey> missing;
  for (const auto& [key, line] : ledger_.lines()) {
    if (line.in_target == survey_) continue;
    // A copy has vanished, and only the source knows its name.
    if (line.in_source == survey_ && line.lineage.target_revision != 0) needs_survey_ = true;
    if (line.in_source != survey_ || line.lineage.target_revision != 0) missing.push_back(key);
  }
  for (const PathKey key : missing) Forget(key);
  for (const std::string& path : ephemerals_.paths()) MarkDirty(path);
  for (const auto& [path, intents] : may_land_late_) MarkDirty(path);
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
    CopyLedger::Line* const known = ledger_.Find(KeyOf(entry.path));
    // One that is newer than the plan goes by Sync, which looks at its access list.
    if (known == nullptr && !stat.ephemeral && stat.revision <= setup_.vetted_until &&
        !setup_.lists) {
      Track(entry.path, stat, 0);
      originals.push_back(stat);
      writes.push_back(CopyOf(entry.path, std::move(entry.record)));
      continue;
    }
    if (known != nullptr) known->in_source = survey_;
    if (stat.ephemeral || known == nullptr || known->lineage.source_revision != stat.revision ||
        known->lineage.target_revision == 0) {
      MarkDirty(entry.path);
    }
  }
  if (setup_.log) {
    for (const Write& write : writes) setup_.log->Note(write.path, write.value);
    const absl::Status logged = co_await SaveLog();
    METASTORE_CO_CHECK(logged);
  }
  const absl::Status imported = co_await AwaitImports(kImportsAtOnce - 1);
  METASTORE_CO_CHECK(imported);
  const absl::Status go_on = setup_.checkpoint(Activity::kCopying, surveyed_);
  if (go_on.ok()) imports_.push_back(Import(std::move(writes), std::move(originals)));
  co_return go_on;
}

// Waits until `most` are left, and gives the first error.
Future<void> Copier::AwaitImports(std::size_t most) {
  std::vector<Future<void>> oldest;
  for (; imports_.size() > most; imports_.pop_front())
    oldest.push_back(std::move(imports_.front()));
  return AllOf(std::move(oldest));
}

Future<void> Copier::Import(std::vector<Write> writes, std::vector<Stat> originals) {
  std::vector<std::string> paths;
  paths.reserve(writes.size());
  for (const Write& write : writes) paths.push_back(write.path);
  const auto outcomes = co_await retrying::CommitAll(setup_.target, std::move(writes));
  METASTORE_CO_CHECK(outcomes);
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const Result<Written>& outcome = (*outcomes)[i];
    if (outcome.ok()) Track(paths[i], originals[i], outcome->stat.revision);
    const absl::Status judged = CheckCopyOutcome(outcome.status(), paths[i], Intent());
    METASTORE_CO_CHECK(judged);
  }
  co_return absl::OkStatus();
}

Future<void> Copier::TakeTargetPage(const std::vector<Entry>& page) {
  for (const Entry& entry : page) {
    if (!setup_.selection->Takes(entry.path) || entry.path == "/") continue;
    ++surveyed_;
    CopyLedger::Line* const known = ledger_.Find(KeyOf(entry.path));
    if (known != nullptr) known->in_target = survey_;
    if (known == nullptr || known->in_source != survey_ ||
        known->lineage.target_revision != entry.record.stat.revision) {
      MarkDirty(entry.path);
    }
  }
  return Future<void>::Ready(setup_.checkpoint(Activity::kVerifying, surveyed_));
}

}  // namespace metastore::internal
