// The operator's calls that only read: status, verify and retire.
#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "core/path.h"
#include "core/text.h"
#include "migration/acls/comparison.h"
#include "migration/coordinator/audit.h"
#include "migration/coordinator/old_store.h"
#include "migration/coordinator/owed_seals.h"
#include "migration/operator/operator.h"
#include "migration/pulsar/pulsar.h"
#include "migration/seal/seal.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kMostListed = 1000;
constexpr int kLongestChain = 1024;

void AddDifference(Comparison& comparison, std::string_view path, std::string_view how) {
  if (++comparison.difference_count > kMostListed) return;
  comparison.differences.push_back(fmt::format("{}: {}", Printable(path), how));
}

// As Session::ReadAll, but one record that may not be read does not fail the others.
Future<Session::Readings> ReadEach(std::shared_ptr<Session> store, std::vector<std::string> paths) {
  auto records = co_await retrying::ReadAll(store, paths);
  if (records.ok()) co_return Session::Readings(records->begin(), records->end());
  if (ErrorOf(records) != Error::kPermissionDenied) co_return records.status();
  Session::Readings readings;
  for (const std::string& path : paths) {
    auto record = co_await retrying::Read(store, path);
    readings.push_back(std::move(record));
  }
  co_return readings;
}

// An empty parent is a record on some stores, and only implied on others: by a sequence, or by a
// record somewhere below it.
Future<bool> IsImplied(std::shared_ptr<Session> store, std::string path) {
  const auto children = co_await retrying::List(store, path);
  METASTORE_CO_CHECK(children);
  if (!children->empty()) co_return true;
  const PageHandler stop = [](const std::vector<Entry>& /*page*/) {
    return Future<void>::Ready(MakeError(Error::kCancelled, "found one"));
  };
  const absl::Status scanned = co_await store->Scan(path, ScanOptions(), stop);
  if (ErrorOf(scanned) == Error::kCancelled) co_return true;
  METASTORE_CO_CHECK(scanned);
  co_return false;
}

// Looks for the records of one store's page in the other. The source's pages compare values too.
Future<void> ComparePage(std::vector<Entry> page, std::shared_ptr<Session> other, bool of_source,
                         const Selection* selection, Comparison* comparison) {
  const std::string_view absent = of_source ? "missing in the target" : "only in the target";
  std::erase_if(page, [&](const Entry& entry) {
    if (entry.path == "/" || !selection->Takes(entry.path) || entry.record.stat.ephemeral) {
      return true;
    }
    if (of_source) ++comparison->records;
    const bool named = ValidatePath(entry.path).ok();
    if (named && !entry.unreadable && !entry.duplicated) return false;
    AddDifference(*comparison, entry.path,
                  named ? selection->ObstacleOf(entry)->fault : "its name is not a valid path");
    return true;
  });
  std::vector<std::string> paths;
  paths.reserve(page.size());
  for (const Entry& entry : page) paths.push_back(entry.path);
  const auto found = co_await ReadEach(other, std::move(paths));
  METASTORE_CO_CHECK(found);
  for (std::size_t i = 0; i < page.size(); ++i) {
    const Entry& entry = page[i];
    // The other store's census names it.
    if (ErrorOf((*found)[i]) == Error::kPermissionDenied) continue;
    METASTORE_CO_CHECK((*found)[i]);
    const std::optional<Record>& record = *(*found)[i];
    if (record && !record->stat.ephemeral) {
      if (of_source && record->value != entry.record.value) {
        AddDifference(*comparison, entry.path, "the values differ");
      }
      continue;
    }
    if (entry.record.value.empty() && !record) {
      const auto implied = co_await IsImplied(other, entry.path);
      METASTORE_CO_CHECK(implied);
      if (*implied) continue;
    }
    AddDifference(*comparison, entry.path, absent);
  }
  co_return absl::OkStatus();
}

Future<void> CompareListsOf(std::shared_ptr<Session> source, std::shared_ptr<Session> target,
                            std::vector<std::string> paths, Comparison* comparison) {
  if (paths.empty()) co_return absl::OkStatus();
  const auto differences = co_await CompareLists(source, target, std::move(paths));
  METASTORE_CO_CHECK(differences);
  for (const ListDifference& each : *differences) AddDifference(*comparison, each.path, each.how);
  co_return absl::OkStatus();
}

// The move that has put the store at `text` in service. Empty if it is not, or that is unknown.
Future<std::string> MoveInto(std::shared_ptr<Operator> op, std::string text) {
  const absl::StatusOr<Url> url = Url::Parse(text);
  if (!url.ok()) co_return std::string();
  const auto store = co_await op->Dial(*url, /*read_only=*/true, /*tries=*/1);
  if (!store.ok()) co_return std::string();
  const SessionScope scope(*store);
  const auto control = co_await ReadControl(*store);
  if (!control.ok() || control->flag.phase == MigrationPhase::kCompleted) co_return std::string();
  co_return control->marker.attempt;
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
  Marker arrival;
  std::map<std::string, std::string> moves_into;
  for (int hops = 0; url.ok() && hops < kLongestChain; ++hops) {
    const auto store = co_await op->Dial(*url, /*read_only=*/true);
    METASTORE_CO_CHECK(store);
    const SessionScope scope(*store);
    const auto members = co_await ReadMembers(*store);
    METASTORE_CO_CHECK(members);
    for (const Member& member : *members) {
      if (member.is_operator || std::ranges::none_of(member.via, is_old)) continue;
      // A move back may have spelled the URL by which the client was opened in another way.
      const std::string& first = member.via.front();
      if (!is_old(first) && !moves_into.contains(first)) {
        const auto move = co_await MoveInto(op, first);
        moves_into[first] = move.value_or("");
      }
      if (!arrival.attempt.empty() && moves_into[first] == arrival.attempt) continue;
      if (std::ranges::count(clients, member.label) == 0) clients.push_back(member.label);
    }
    const auto control = co_await ReadControl(*store);
    METASTORE_CO_CHECK(control);
    if (control->flag.phase != MigrationPhase::kCompleted || Supersedes(arrival, *control)) {
      co_return clients;
    }
    arrival = MarkerFor(control->flag, *url, control->marker.epoch);
    url = Url::Parse(control->flag.target);
  }
  METASTORE_CO_CHECK(url);
  co_return MakeError(Error::kCorrupt, "the stores forward to each other in a circle");
}

// What outsiders have written in a store that has moved.
Future<std::vector<std::string>> ChangedSinceCommit(Audit audit) {
  if (!audit.control.marker.replacing) co_return co_await LeftBehind(audit);
  // An attempt to move back has deleted the records that the table speaks of.
  auto copied = co_await ReadCopiedRecords(audit.target, audit.control);
  METASTORE_CO_CHECK(copied);
  OldStore old(audit.source, audit.control, *std::move(copied), nullptr);
  const Exclusions& excluded = audit.selection->exclusions();
  const auto found = co_await old.Inspect(excluded.names(), excluded, false, audit.checkpoint);
  METASTORE_CO_CHECK(found);
  std::vector<std::string> paths = found->written.paths;
  for (const Sample* more : {&found->ephemeral, &found->unreadable}) {
    paths.insert(paths.end(), more->paths.begin(), more->paths.end());
  }
  std::ranges::sort(paths);
  paths.resize(std::min(paths.size(), kMostListed));
  co_return paths;
}

Future<bool> Holds(std::shared_ptr<Session> store, std::string path) {
  const auto record = co_await retrying::Read(store, path);
  if (!record.ok() || *record) co_return true;
  co_return co_await IsImplied(store, path);
}

// A move back also excludes what only its target holds.
Future<std::vector<std::string>> ExcludedInSource(Audit audit) {
  std::vector<std::string> names;
  for (const std::string& name : audit.control.flag.excluded) {
    if (name != "/" && ValidatePath(name).ok()) {
      const auto here = co_await Holds(audit.source, name);
      const auto there = co_await Holds(audit.target, name);
      if (!here.value_or(true) && there.value_or(false)) continue;
    }
    names.push_back(name);
  }
  co_return names;
}

}  // namespace

std::string UnfinishedWayBack(const Marker& marker) {
  if (marker.state != Marker::State::kProposed || !marker.replacing) return "";
  return fmt::format(
      "a move back into it has not ended; run `migrate status` or `migrate abort` on {}",
      marker.source);
}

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
  const auto sealed = co_await IsSealed(*source);
  METASTORE_CO_CHECK(sealed);
  status.sealed = *sealed;
  status.reason = flag.reason.empty() ? UnfinishedWayBack(control->marker) : flag.reason;
  // A login that may not read these can still be told the rest.
  const auto debts = co_await ReadOwedSeals(*source);
  for (const OwedSeal& owed : debts.value_or(std::vector<OwedSeal>())) {
    if (flag.phase == MigrationPhase::kCompleted && flag.target == owed.target) continue;
    status.reason += fmt::format(
        "{}a move back has lifted the seal of {}; if its coordinator has died, `migrate abort` "
        "seals it again",
        status.reason.empty() ? "" : "; ", owed.target);
  }
  status.history.assign(flag.history.runs.begin(), flag.history.runs.end());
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

  const auto control = co_await ReadControl(*source);
  METASTORE_CO_CHECK(control);
  const auto other = co_await ReadControl(*target);
  METASTORE_CO_CHECK(other);
  std::vector<std::string> excluded;
  bool kept_lists = true;
  for (const Flag* flag : {&control->flag, &other->flag}) {
    if (flag->phase != MigrationPhase::kCompleted) continue;
    excluded.insert(excluded.end(), flag->excluded.begin(), flag->excluded.end());
    kept_lists = kept_lists && flag->keeps_lists;
  }
  const Selection selection =
      SelectionAfter(excluded, (*source)->traits(), (*target)->traits(), control->pulsar);

  // A move that kept no lists has given its copies those of the operator's credentials, and a seal
  // has replaced all of its store's.
  bool lists = (*source)->traits().access_lists && (*target)->traits().access_lists && kept_lists;
  for (int side = 0; lists && side < 2; ++side) {
    const std::shared_ptr<Session>& store = side == 0 ? *source : *target;
    const auto sealed = co_await IsSealed(store);
    METASTORE_CO_CHECK(sealed);
    lists = !*sealed;
  }

  Comparison comparison;
  if (selection.Takes("/")) {
    const auto differs = co_await RootDiffers(*source, *target);
    METASTORE_CO_CHECK(differs);
    if (*differs) AddDifference(comparison, "/", "the values differ");
    std::vector<std::string> root(lists ? 1 : 0, "/");
    const absl::Status compared =
        co_await CompareListsOf(*source, *target, std::move(root), &comparison);
    METASTORE_CO_CHECK(compared);
  }
  for (const bool of_source : {true, false}) {
    const std::shared_ptr<Session>& store = of_source ? *source : *target;
    const PageHandler compare = [&](std::vector<Entry> page) {
      std::vector<std::string> listed;
      for (const Entry& entry : page) {
        const bool plain = entry.path != "/" && !entry.unreadable && !entry.record.stat.ephemeral;
        if (lists && of_source && plain && selection.Takes(entry.path))
          listed.push_back(entry.path);
      }
      std::vector<Future<void>> parts;
      parts.push_back(CompareListsOf(*source, *target, std::move(listed), &comparison));
      parts.push_back(ComparePage(std::move(page), of_source ? *target : *source, of_source,
                                  &selection, &comparison));
      return AllOf(std::move(parts));
    };
    const absl::Status scanned = co_await TakeCensus(*store, selection, false, compare);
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
  const auto next = co_await ReadControl(*target);
  METASTORE_CO_CHECK(next);
  std::string unfinished = UnfinishedWayBack(control->marker);
  if (Supersedes(MarkerFor(control->flag, op->source(), control->marker.epoch), *next)) {
    unfinished = "its target still forwards to it; run `migrate start` again to finish the move";
  }
  if (!unfinished.empty()) {
    co_return MakeError(Error::kMigrationFailed,
                        fmt::format("{} is still needed: {}", op->source().ToString(), unfinished));
  }

  Audit audit;
  audit.source = *source;
  audit.target = *target;
  audit.control = *control;
  audit.selection = std::make_shared<const Selection>(SelectionAfter(
      control->flag.excluded, (*source)->traits(), (*target)->traits(), control->pulsar));
  audit.ephemerals = true;
  audit.checkpoint = [](auto, auto) { return absl::OkStatus(); };
  auto changed = co_await ChangedSinceCommit(audit);
  METASTORE_CO_CHECK(changed);
  auto clients = co_await ClientsThatNeed(op, op->source());
  METASTORE_CO_CHECK(clients);

  Retirement retirement;
  retirement.clients = *std::move(clients);
  retirement.changed = *std::move(changed);
  const auto held = co_await ExcludedInSource(audit);
  METASTORE_CO_CHECK(held);
  retirement.excluded = *held;
  if (!control->pulsar) co_return retirement;
  const auto dependants = co_await pulsar::DependantsOf(*source, *target);
  METASTORE_CO_CHECK(dependants);
  retirement.clients.insert(retirement.clients.end(), dependants->known.begin(),
                            dependants->known.end());
  retirement.unknown = dependants->unknown;
  co_return retirement;
}

}  // namespace metastore::internal
