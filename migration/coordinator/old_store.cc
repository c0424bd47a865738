#include "migration/coordinator/old_store.h"

#include <algorithm>

#include "core/path.h"
#include "migration/coordinator/wipe.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kMostSampled = 1000;
// Values may be large.
constexpr std::ptrdiff_t kSuspectsAtOnce = 100;

using Contents = Replacement::Contents;

}  // namespace

void Sample::Add(const std::string& path) {
  if (++count <= kMostSampled) paths.push_back(path);
}

OldStore::OldStore(std::shared_ptr<Session> store, Control control, CopiedRecords copied,
                   std::shared_ptr<Session> live)
    : store_(std::move(store)),
      live_(std::move(live)),
      control_(std::move(control)),
      copied_(std::move(copied)),
      log_(std::make_shared<CopyLog>(store_, control_.flag.attempt)) {
  if (control_.marker.replacing) spared_before_ = Exclusions(control_.marker.replacing->spared);
}

Contents OldStore::contents() const {
  return control_.marker.replacing ? control_.marker.replacing->contents : Contents::kOutdated;
}

bool OldStore::IsOutdated(const Entry& entry) const {
  const Stat& stat = entry.record.stat;
  if (!IsData(entry.path)) return true;
  if (entry.unreadable || entry.duplicated || !ValidatePath(entry.path).ok()) return false;
  if (stat.ephemeral) return guests_.contains(stat.session);
  const bool copy = contents() == Contents::kCopy;
  if (copy && spared_before_.Find(entry.path) != nullptr) return false;
  // A client of an inner root registers before it learns that it may not write.
  if (InnerRootOf(entry.path) && (copy || !entry.path.ends_with(kFlagPath))) return true;
  const bool empty = entry.record.value.empty();
  if ((copy || empty) && log_->Has(entry.path, entry.record.value)) return true;
  if (contents() != Contents::kOutdated || !copied_) return false;
  // An attempt that stopped while it cleared the store may have emptied it.
  const bool emptied = empty && control_.marker.replacing;
  const auto lineage = copied_->find(KeyOf(entry.path));
  return lineage != copied_->end() && (emptied || lineage->second.source_revision == stat.revision);
}

bool OldStore::MayDelete(const Entry& entry) const {
  if (IsOutdated(entry)) return true;
  const auto accepted = accepted_.find(KeyOf(entry.path));
  return accepted != accepted_.end() && accepted->second == entry.record.stat.revision;
}

void OldStore::Examine(const Entry& entry, const Exclusions& excluded, Findings& found) {
  unseen_.erase(KeyOf(entry.path));
  const auto root = InnerRootOf(entry.path);
  if (root) AddParents(entry.path, parents_);
  const bool outdated = IsOutdated(entry);
  const bool ephemeral = entry.record.stat.ephemeral;
  if (excluded.Find(entry.path) != nullptr) {
    const bool matters = !root && !ephemeral && !entry.record.value.empty();
    if (outdated && matters) found.revived.Add(entry.path);
    return;
  }
  if (entry.restricted && !entry.unreadable && !ephemeral) found.restricted.push_back(entry.path);
  if (outdated && !root && !entry.record.value.empty()) ++found.outdated;
  if (outdated) return;
  if (entry.unreadable) return found.unreadable.Add(entry.path);
  if (entry.duplicated || !ValidatePath(entry.path).ok()) return found.written.Add(entry.path);
  suspects_.push_back(entry.path);
}

Future<OldStore::Findings> OldStore::Inspect(std::vector<std::string> unread, Exclusions excluded,
                                             bool acls, Checkpoint checkpoint) {
  if (lacks_table()) {
    auto saved = co_await ReadSavedRecords(store_, control_.flag.attempt);
    METASTORE_CO_CHECK(saved);
    copied_ = *std::move(saved);
  }
  const absl::Status loaded = co_await log_->Load();
  METASTORE_CO_CHECK(loaded);
  const auto members = co_await ReadMembers(store_);
  METASTORE_CO_CHECK(members);
  for (const Member& member : *members) {
    if (member.is_guest && member.acknowledged.empty()) guests_.insert(member.session);
  }
  for (const std::string& name : excluded.names()) AddParents(name, parents_);
  if (copied_ && live_ && !control_.marker.replacing) {
    for (const auto& [key, lineage] : *copied_) {
      if (lineage.source_revision != 0) unseen_.insert(key);
    }
  }

  Findings found;
  const Selection selection = SelectionAfter(unread, store_->traits(), store_->traits(), false);
  std::uint64_t done = 0;
  const PageHandler examine = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      if (entry.path == "/" || !IsData(entry.path)) continue;
      if (selection.exclusions().Find(entry.path) == nullptr) Examine(entry, excluded, found);
    }
    return Future<void>::Ready(checkpoint(Activity::kPlanning, done += page.size()));
  };
  absl::Status status = co_await TakeCensus(*store_, selection, acls, examine);
  while (status.ok() && !suspects_.empty()) {
    status = co_await SettleSuspects(&found);
    if (status.ok()) status = checkpoint(Activity::kUnchanged, 0);
  }
  // What lies below an unreadable record has not been seen either.
  if (status.ok() && !unseen_.empty() && found.unreadable.count == 0) {
    status = co_await NameDeleted(&selection, checkpoint, &found);
  }
  METASTORE_CO_CHECK(status);
  unseen_ = std::unordered_set<PathKey>();
  co_return found;
}

// Takes some of the suspects. A scan also gives a counter whose parent is only implied, and that is
// no record, so each is read again.
Future<void> OldStore::SettleSuspects(Findings* found) {
  const auto first = suspects_.end() - std::min(std::ssize(suspects_), kSuspectsAtOnce);
  const std::vector<std::string> paths(first, suspects_.end());
  suspects_.erase(first, suspects_.end());
  const auto records = co_await retrying::ReadAll(store_, paths);
  METASTORE_CO_CHECK(records);
  Result<std::vector<std::optional<Record>>> live =
      std::vector<std::optional<Record>>(paths.size());
  if (live_) live = co_await retrying::ReadAll(live_, paths);
  METASTORE_CO_CHECK(live);
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const std::optional<Record>& record = (*records)[i];
    const std::optional<Record>& same = (*live)[i];
    if (!record) {
      accepted_[KeyOf(paths[i])] = 0;
    } else if (record->stat.ephemeral) {
      found->ephemeral.Add(paths[i]);
    } else if ((record->value.empty() && parents_.contains(paths[i])) ||
               (same && !same->stat.ephemeral && same->value == record->value)) {
      accepted_[KeyOf(paths[i])] = record->stat.revision;
      log_->Note(paths[i]);
      if (!record->value.empty()) ++found->outdated;
    } else {
      found->written.Add(paths[i]);
    }
  }
  co_return absl::OkStatus();
}

// The table has only their hashes. Empty parents come and go.
Future<void> OldStore::NameDeleted(const Selection* selection, Checkpoint checkpoint,
                                   Findings* found) {
  const PageHandler name = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      if (entry.record.value.empty() || !unseen_.contains(KeyOf(entry.path))) continue;
      found->deleted.Add(entry.path);
    }
    return Future<void>::Ready(checkpoint(Activity::kUnchanged, 0));
  };
  co_return co_await TakeCensus(*live_, *selection, false, name);
}

}  // namespace metastore::internal
