// The operator's calls that only read: status, verify and retire.
#include <fmt/core.h>

#include <algorithm>

#include "core/path.h"
#include "core/text.h"
#include "migration/operator.h"
#include "migration/versions.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kMostListed = 1000;
constexpr int kLongestChain = 1024;

bool IsPersistentData(const Entry& entry) {
  return entry.path != "/" && IsData(entry.path) && !entry.record.stat.ephemeral;
}

void AddDifference(Comparison& comparison, std::string_view path, std::string_view how) {
  if (++comparison.difference_count > kMostListed) return;
  comparison.differences.push_back(fmt::format("{}: {}", Printable(path), how));
}

// Looks for the records of one store's page in the other. The source's pages compare values too.
Future<void> ComparePage(std::vector<Entry> page, std::shared_ptr<Session> other, bool of_source,
                         Comparison* comparison) {
  const std::string_view absent = of_source ? "missing in the target" : "only in the target";
  std::erase_if(page, [&](const Entry& entry) {
    if (!IsPersistentData(entry)) return true;
    if (of_source) ++comparison->records;
    if (ValidatePath(entry.path).ok()) return false;
    AddDifference(*comparison, entry.path, "its name is not a valid path");
    return true;
  });
  std::vector<std::string> paths;
  paths.reserve(page.size());
  for (const Entry& entry : page) paths.push_back(entry.path);
  const auto found = co_await other->ReadAll(std::move(paths));
  METASTORE_CO_CHECK(found);
  for (std::size_t i = 0; i < page.size(); ++i) {
    const Entry& entry = page[i];
    const std::optional<Record>& record = (*found)[i];
    if (record && !record->stat.ephemeral) {
      if (of_source && record->value != entry.record.value) {
        AddDifference(*comparison, entry.path, "the values differ");
      }
      continue;
    }
    // An empty parent is a record on some stores, and only implied on others.
    if (entry.record.value.empty()) {
      const auto children = co_await other->List(entry.path);
      METASTORE_CO_CHECK(children);
      if (!children->empty()) continue;
    }
    AddDifference(*comparison, entry.path, absent);
  }
  co_return absl::OkStatus();
}

// Follows the forwards from `url` to the store in service, and names its clients that came by
// `old`.
Future<std::vector<std::string>> ClientsThatNeed(std::shared_ptr<Operator> op, Url old) {
  const auto is_old = [&old](const std::string& text) {
    const absl::StatusOr<Url> url = Url::Parse(text);
    return url.ok() && ShareServers(*url, old) && url->path == old.path;
  };
  std::vector<std::string> clients;
  absl::StatusOr<Url> url = old;
  for (int hops = 0; url.ok() && hops < kLongestChain; ++hops) {
    const auto store = co_await op->Dial(*url, /*read_only=*/true);
    METASTORE_CO_CHECK(store);
    const SessionScope scope(*store);
    const auto members = co_await ReadMembers(*store);
    METASTORE_CO_CHECK(members);
    for (const Member& member : *members) {
      if (!member.is_operator && std::any_of(member.via.begin(), member.via.end(), is_old) &&
          std::count(clients.begin(), clients.end(), member.label) == 0) {
        clients.push_back(member.label);
      }
    }
    const auto control = co_await ReadControl(*store);
    METASTORE_CO_CHECK(control);
    if (control->flag.phase != MigrationPhase::kCompleted) co_return clients;
    url = Url::Parse(control->flag.target);
  }
  METASTORE_CO_CHECK(url);
  co_return MakeError(Error::kCorrupt, "the stores forward to each other in a circle");
}

// Compares the source with the table of what was copied from it.
Future<std::vector<std::string>> ChangedSinceCommit(std::shared_ptr<Session> source,
                                                    std::shared_ptr<Session> target,
                                                    Control control) {
  const Marker marker = MarkerFor(control.flag, source->url(), control.marker.epoch);
  auto copied = co_await std::make_shared<VersionTable>(target, marker)->LoadAll();
  if (ErrorOf(copied) != Error::kNotFound) METASTORE_CO_CHECK(copied);

  std::vector<std::string> changed;
  const auto add = [&changed](const std::string& path) {
    if (changed.size() < kMostListed) changed.push_back(path);
  };
  const PageHandler find_written = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      if (entry.path == "/" || !IsData(entry.path)) continue;
      const Stat& stat = entry.record.stat;
      // Pulsar leaves no table, but its source numbers all writes in one order.
      if (!copied.ok()) {
        if (stat.revision > control.flag_record->stat.revision) add(entry.path);
        continue;
      }
      const auto lineage = copied->extract(KeyOf(entry.path));
      if (!lineage || (!stat.ephemeral && lineage.mapped().source_revision != stat.revision)) {
        add(entry.path);
      }
    }
    return Future<void>::Ready(absl::OkStatus());
  };
  absl::Status scanned = co_await source->Scan("/", ScanOptions(), find_written);
  METASTORE_CO_CHECK(scanned);
  if (!copied.ok()) co_return changed;

  // What is left was deleted, and only the target still knows its name. Empty parents come and go.
  std::erase_if(*copied, [](const auto& entry) { return entry.second.source_revision == 0; });
  const PageHandler find_deleted = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      if (copied->contains(KeyOf(entry.path)) && !entry.record.value.empty()) add(entry.path);
    }
    return Future<void>::Ready(absl::OkStatus());
  };
  if (!copied->empty()) scanned = co_await target->Scan("/", ScanOptions(), find_deleted);
  METASTORE_CO_CHECK(scanned);
  co_return changed;
}

}  // namespace

Future<MigrationStatus> ReadStatus(std::shared_ptr<Operator> op) {
  const auto source = co_await op->Dial(op->source(), /*read_only=*/true);
  METASTORE_CO_CHECK(source);
  const SessionScope scope(*source);
  const auto control = co_await ReadControl(*source);
  METASTORE_CO_CHECK(control);
  const Flag& flag = control->flag;
  MigrationStatus status;
  status.phase = flag.phase;
  status.target = flag.target;
  status.running = control->claim || (flag.pauses() && !flag.ours());
  status.reason = flag.reason;
  if (flag.probes() || flag.phase == MigrationPhase::kPreparation) {
    auto waiting = co_await WaitingFor(*source, flag, control->pulsar);
    METASTORE_CO_CHECK(waiting);
    status.waiting_for = *std::move(waiting);
  }
  co_return status;
}

Future<Comparison> CompareStores(std::shared_ptr<Operator> op, Url target_url) {
  const auto source = co_await op->Dial(op->source(), /*read_only=*/true);
  METASTORE_CO_CHECK(source);
  const SessionScope source_scope(*source);
  const auto target = co_await op->Dial(target_url, /*read_only=*/true);
  METASTORE_CO_CHECK(target);
  const SessionScope target_scope(*target);

  Comparison comparison;
  for (const bool of_source : {true, false}) {
    const std::shared_ptr<Session>& store = of_source ? *source : *target;
    const PageHandler compare = [&](std::vector<Entry> page) {
      return ComparePage(std::move(page), of_source ? *target : *source, of_source, &comparison);
    };
    const absl::Status scanned = co_await store->Scan("/", ScanOptions(), compare);
    METASTORE_CO_CHECK(scanned);
  }
  std::sort(comparison.differences.begin(), comparison.differences.end());
  co_return comparison;
}

Future<Retirement> CheckRetirement(std::shared_ptr<Operator> op) {
  const auto source = co_await op->Dial(op->source(), /*read_only=*/true);
  METASTORE_CO_CHECK(source);
  const SessionScope source_scope(*source);
  const auto control = co_await ReadControl(*source);
  METASTORE_CO_CHECK(control);
  if (control->flag.phase != MigrationPhase::kCompleted) {
    co_return MakeError(Error::kMigrationFailed,
                        fmt::format("{} is still in service: its migration is {}",
                                    op->source().ToString(), Name(control->flag.phase)));
  }
  const absl::StatusOr<Url> url = Url::Parse(control->flag.target);
  METASTORE_CO_CHECK(url);
  const auto target = co_await op->Dial(*url, /*read_only=*/true);
  METASTORE_CO_CHECK(target);
  const SessionScope target_scope(*target);

  auto changed = co_await ChangedSinceCommit(*source, *target, *control);
  METASTORE_CO_CHECK(changed);
  auto clients = co_await ClientsThatNeed(op, op->source());
  METASTORE_CO_CHECK(clients);
  std::sort(changed->begin(), changed->end());
  co_return Retirement{*std::move(clients), *std::move(changed)};
}

}  // namespace metastore::internal
