#include "migration/selection.h"

#include <fmt/core.h>

#include "core/path.h"
#include "core/text.h"
#include "migration/control.h"
#include "migration/pulsar/pulsar.h"
#include "migration/roots.h"

namespace metastore::internal {
namespace {

// The names are stored in the flag, which every client reads.
constexpr std::size_t kMostExcludedBytes = 200'000;

// The outermost of `names` that `path` is or lies below.
const std::string* Outermost(const std::set<std::string, std::less<>>& names,
                             std::string_view path) {
  for (std::size_t end = path.find('/', 2);; end = path.find('/', end + 1)) {
    const auto found = names.find(path.substr(0, end));
    if (found != names.end()) return &*found;
    if (end == std::string_view::npos) return nullptr;
  }
}

// A backend cannot be asked to skip a name that has bytes in this form.
bool HasEscapes(std::string_view name) { return name.find("\\x") != std::string_view::npos; }

bool HasMoved(const Entry& entry) {
  if (!entry.path.ends_with(kFlagPath)) return false;
  const absl::StatusOr<Flag> flag = Flag::Parse(entry.record.value);
  return flag.ok() && flag->phase == MigrationPhase::kCompleted;
}

}  // namespace

Exclusions::Exclusions(const std::vector<std::string>& names) {
  for (const std::string& name : names) names_.insert(Printable(name));
}

const std::string* Exclusions::Find(std::string_view path) const {
  return names_.empty() ? nullptr : Outermost(names_, Printable(path));
}

Future<Exclusions> ResolveExclusions(std::shared_ptr<Session> source,
                                     std::vector<std::string> typed) {
  std::size_t bytes = 0;
  for (std::string& name : typed) {
    std::string_view tidy = Trim(name);
    if (tidy.size() > 1 && tidy.ends_with('/')) tidy.remove_suffix(1);
    if (tidy != name && ValidatePath(tidy).ok()) {
      const auto exact = co_await retrying::Read(source, name);
      if (IsTransient(exact.status())) co_return exact.status();
      if (!exact.ok() || !*exact) name = std::string(tidy);
    }
    if (name.empty()) co_return MakeError(Error::kInvalidArgument, "an excluded name is empty");
    if (IsPrivate(name) || InnerRootOf(name)) {
      co_return MakeError(Error::kInvalidArgument,
                          fmt::format("cannot exclude {} alone: it is one of the library's own "
                                      "records, so exclude the store that it belongs to",
                                      Quote(name)));
    }
    bytes += Printable(name).size();
  }
  if (bytes <= kMostExcludedBytes) co_return Exclusions(typed);
  co_return MakeError(Error::kInvalidArgument,
                      fmt::format("the excluded names add up to over {} bytes; name their parents",
                                  FormatCount(kMostExcludedBytes)));
}

Selection::Selection(Exclusions exclusions, const Traits& source, const Traits& target, bool pulsar,
                     const MigrationOptions& options)
    : exclusions_(std::move(exclusions)),
      places_for_pulsar_(pulsar && !source.places_records && target.places_records),
      minds_acls_(!options.drop_acls),
      // Without shards, a client has no partition key to look a record up by.
      minds_partition_keys_(!options.drop_placement && target.places_records),
      minds_indexes_(!options.drop_placement) {
  if (exclusions_.Find(kPulsarRoot) == nullptr) skipped_.emplace_back(kPulsarRoot);
  for (std::string& name : exclusions_.names()) {
    const bool below_pulsars = IsWithin(name, kPulsarRoot) && name != kPulsarRoot;
    if (name != "/" && !below_pulsars && !HasEscapes(name) && *exclusions_.Find(name) == name) {
      skipped_.push_back(std::move(name));
    }
  }
}

bool Selection::Skips(std::string_view path) const {
  const std::string* name = exclusions_.Find(path);
  return !IsData(path) || (name != nullptr && !HasEscapes(*name));
}

bool Selection::Takes(std::string_view path) const {
  // The marker of an inner root is written anew, by RaiseInnerEpochs.
  return IsData(path) && exclusions_.Find(path) == nullptr && !path.ends_with(kMarkerPath) &&
         !(places_for_pulsar_ && pulsar::IsLeftOut(path));
}

std::optional<Obstacle> Selection::ObstacleOf(const Entry& entry) const {
  if (entry.unreadable) {
    return Obstacle{"the coordinator may not read it", "use a login that may, or --exclude it"};
  }
  if (!ValidatePath(entry.path).ok()) {
    return Obstacle{"not every store allows its name", "rename, delete or --exclude it"};
  }
  if (entry.record.value.size() > kMaxValueBytes) {
    return Obstacle{fmt::format("its value exceeds {} bytes", FormatCount(kMaxValueBytes)),
                    "shrink, delete or --exclude it"};
  }
  if (entry.duplicated) {
    return Obstacle{"several shards hold a record of this name",
                    "delete all but one by their partition keys, or --exclude it"};
  }
  if (entry.restricted && minds_acls_) {
    return Obstacle{"its access list would be lost",
                    "protect the target by its own means, then pass --drop-acls"};
  }
  if (entry.indexed && minds_indexes_) {
    return Obstacle{"its entries in secondary indexes would be lost",
                    "if no client needs them, pass --drop-placement"};
  }
  if (entry.placed && minds_partition_keys_) {
    return Obstacle{"its partition key cannot be read, so clients that use it would miss the copy",
                    "if none does, pass --drop-placement"};
  }
  if (HasMoved(entry)) {
    return Obstacle{"it says that the store above it has moved, so the data there is stale",
                    "--exclude that store's root"};
  }
  if (!places_for_pulsar_ || entry.record.stat.ephemeral) return std::nullopt;
  const absl::Status placed = pulsar::PlacementOf(entry.path, entry.record.value).status();
  if (placed.ok()) return std::nullopt;
  return Obstacle{MessageOf(placed), "if Pulsar has no use for it, delete or --exclude it"};
}

absl::Status Selection::Check(const Entry& entry) const {
  const std::optional<Obstacle> obstacle = ObstacleOf(entry);
  if (!obstacle) return absl::OkStatus();
  return MakeError(Error::kMigrationFailed,
                   fmt::format("{}: {}; {}", Quote(entry.path), obstacle->fault, obstacle->remedy));
}

std::shared_ptr<const Placement> Selection::PlacementOf(std::string_view path,
                                                        std::string_view value) const {
  return places_for_pulsar_ ? pulsar::PlacementOf(path, value).value_or(nullptr) : nullptr;
}

Selection SelectionAfter(const std::vector<std::string>& excluded, const Traits& source,
                         const Traits& target, bool pulsar) {
  MigrationOptions accepted;
  accepted.drop_acls = accepted.drop_placement = true;
  return {Exclusions(excluded), source, target, pulsar, accepted};
}

Future<void> TakeCensus(Session& store, const Selection& selection, bool acls,
                        PageHandler handler) {
  ScanOptions options;
  options.census = true;
  options.acls = acls;
  options.skip = selection.skipped();
  return store.Scan("/", options, std::move(handler));
}

}  // namespace metastore::internal
