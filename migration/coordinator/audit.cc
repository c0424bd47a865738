#include "migration/coordinator/audit.h"

#include <algorithm>
#include <set>

#include "core/path.h"
#include "migration/acls/comparison.h"
#include "migration/pulsar/pulsar.h"
#include "migration/roots.h"
#include "migration/versions.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kMostLeftBehind = 1000;

// Whether `stat` is that of a later write than `than`. Without one order of revisions it goes by
// the servers' clocks. Nullopt if the store does not tell.
std::optional<bool> IsLater(const Stat& stat, const Stat& than, const Traits& traits) {
  if (traits.ordered_revisions) return stat.revision > than.revision;
  if (stat.modified && than.modified) return *stat.modified > *than.modified;
  return std::nullopt;
}

// Adds to `changed` those of `paths` whose copies have another list than their originals.
Future<void> FindChangedLists(const Audit* audit, std::vector<std::string> paths,
                              std::vector<std::string>* changed) {
  if (paths.empty()) co_return absl::OkStatus();
  const auto differences = co_await CompareLists(audit->source, audit->target, std::move(paths));
  METASTORE_CO_CHECK(differences);
  if (differences->empty()) co_return absl::OkStatus();
  // Clients write to the target once its marker is active, and may have replaced a copy since.
  const std::string marker_path(kMarkerPath);
  const auto marker = co_await retrying::Read(audit->target, marker_path);
  METASTORE_CO_CHECK(marker);
  for (const ListDifference& difference : *differences) {
    if (changed->size() == kMostLeftBehind) break;
    const auto copy = co_await retrying::Read(audit->target, difference.path);
    if (ErrorOf(copy) != Error::kPermissionDenied) METASTORE_CO_CHECK(copy);
    const bool replaced =
        copy.ok() && (!*copy || (*marker && (*copy)->stat.created >= (*marker)->stat.modified));
    if (!replaced) changed->push_back(difference.path);
  }
  co_return absl::OkStatus();
}

}  // namespace

Future<bool> RootDiffers(std::shared_ptr<Session> source, std::shared_ptr<Session> target) {
  const std::string root = "/";
  const auto original = co_await retrying::Read(source, root);
  if (ErrorOf(original) == Error::kPermissionDenied) co_return true;
  METASTORE_CO_CHECK(original);
  if (!*original || (*original)->value.empty()) co_return false;
  const auto copy = co_await retrying::Read(target, root);
  METASTORE_CO_CHECK(copy);
  co_return !*copy || (*copy)->value != (*original)->value;
}

Future<std::vector<std::string>> LeftBehind(Audit audit) {
  const Control& control = audit.control;
  const Selection& selection = *audit.selection;
  const Marker marker = MarkerFor(control.flag, audit.source->url(), control.marker.epoch);
  auto copied = co_await std::make_shared<VersionTable>(audit.target, marker)->LoadAll();
  if (ErrorOf(copied) != Error::kNotFound) METASTORE_CO_CHECK(copied);

  std::vector<std::string> paths;
  const auto add = [&paths](const std::string& path) {
    if (paths.size() < kMostLeftBehind) paths.push_back(path);
  };
  const auto add_change = [&](const Entry& entry) {
    if (!control.pulsar || !pulsar::IsIncidental(entry.path, entry.record.value)) add(entry.path);
  };
  const auto was_copied = [&](const Entry& entry) {
    const Stat& stat = entry.record.stat;
    // Pulsar's coordinator leaves no table, and a move back into the target deletes it.
    if (!copied.ok()) {
      return !IsLater(stat, control.flag_record->stat, audit.source->traits()).value_or(true);
    }
    const auto lineage = copied->extract(KeyOf(entry.path));
    return lineage && (stat.ephemeral || lineage.mapped().source_revision == stat.revision);
  };
  // A client of an inner root registers before it learns that it may not write.
  std::set<std::string> above_inner_roots;
  std::uint64_t done = 0;
  // Where no lists were kept, the source had none, and so any is new.
  const bool compares_lists = audit.lists && control.flag.keeps_lists;
  const bool finds_lists = audit.lists && !compares_lists && selection.minds_acls();
  const PageHandler find_written = [&](const std::vector<Entry>& page) {
    std::vector<std::string> listed;
    for (const Entry& entry : page) {
      if (entry.path == "/" || !selection.Takes(entry.path)) continue;
      if (const auto root = InnerRootOf(entry.path)) {
        for (std::string_view path = *root; path != "/"; path = ParentOf(path)) {
          above_inner_roots.emplace(path);
        }
        if (copied.ok()) copied->erase(KeyOf(entry.path));
        continue;
      }
      const bool intact = was_copied(entry) && !selection.ObstacleOf(entry);
      if (!intact && (audit.ephemerals || !entry.record.stat.ephemeral)) add_change(entry);
      if (intact && compares_lists && !entry.record.stat.ephemeral) listed.push_back(entry.path);
    }
    const absl::Status go_on = audit.checkpoint(Activity::kAuditing, done += page.size());
    if (!go_on.ok()) return Future<void>::Ready(go_on);
    return FindChangedLists(&audit, std::move(listed), &paths);
  };
  absl::Status scanned = co_await TakeCensus(*audit.source, selection, finds_lists, find_written);
  METASTORE_CO_CHECK(scanned);

  // A scan also gives a counter whose parent is only implied, and that is no record.
  std::vector<std::string> suspects = std::exchange(paths, {});
  for (std::string& path : suspects) {
    if (ValidatePath(path).ok()) {
      const auto record = co_await retrying::Read(audit.source, path);
      if (record.ok() && !*record) continue;
      if (record.ok() && (*record)->value.empty() && above_inner_roots.contains(path)) continue;
    }
    paths.push_back(std::move(path));
  }

  if (selection.Takes("/")) {
    const auto differs = co_await RootDiffers(audit.source, audit.target);
    METASTORE_CO_CHECK(differs);
    if (*differs) add("/");
    std::vector<std::string> root(compares_lists && !*differs ? 1 : 0, "/");
    scanned = co_await FindChangedLists(&audit, std::move(root), &paths);
    METASTORE_CO_CHECK(scanned);
  }

  // What is left was deleted, and only the target still knows its name. Empty parents come and go.
  if (copied.ok()) {
    std::erase_if(*copied, [](const auto& entry) { return entry.second.source_revision == 0; });
  }
  const PageHandler find_deleted = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      if (copied->contains(KeyOf(entry.path)) && !entry.record.value.empty()) add_change(entry);
    }
    return Future<void>::Ready(audit.checkpoint(Activity::kUnchanged, 0));
  };
  if (copied.ok() && !copied->empty()) {
    scanned = co_await TakeCensus(*audit.target, selection, false, find_deleted);
  }
  METASTORE_CO_CHECK(scanned);
  std::sort(paths.begin(), paths.end());
  co_return paths;
}

}  // namespace metastore::internal
