#include "migration/blockers.h"

#include <fmt/core.h>

#include <map>
#include <set>

#include "core/dispatcher.h"
#include "core/path.h"
#include "core/text.h"
#include "migration/operator.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kExamples = 5;
constexpr std::uint64_t kMostCounted = 100'000;

// Records that share one fault.
struct Findings {
  void Add(std::string_view path) {
    if (++count <= kExamples) examples.push_back(Quote(path));
  }
  void Report(std::vector<std::string>& blockers, std::string_view fault,
              std::string_view remedy) const {
    if (count == 0) return;
    blockers.push_back(fmt::format("{}: {}; {}", fault, Enumerate(examples, count), remedy));
  }

  std::size_t count = 0;
  std::vector<std::string> examples;
};

// The sessions whose ephemeral records will get twins.
Future<std::set<SessionId>> ParticipatingSessions(std::shared_ptr<Session> source) {
  std::set<SessionId> sessions;
  const PageHandler collect = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) sessions.insert(entry.record.stat.session);
    return Future<void>::Ready(absl::OkStatus());
  };
  for (const std::string_view root : {kMembersPath, std::string_view(kPulsarParticipants)}) {
    const std::string path(root);
    const absl::Status scanned = co_await source->Scan(path, ScanOptions(), collect);
    METASTORE_CO_CHECK(scanned);
  }
  co_return sessions;
}

// `paths` held ephemeral records a moment ago.
Future<std::vector<std::string>> EphemeralBlockers(Prospect prospect,
                                                   std::vector<std::string> paths) {
  // Members are listed on both sides of the reads, since clients come and go meanwhile.
  auto sessions = co_await ParticipatingSessions(prospect.source);
  METASTORE_CO_CHECK(sessions);
  const auto records = co_await prospect.source->ReadAll(paths);
  METASTORE_CO_CHECK(records);
  auto later = co_await ParticipatingSessions(prospect.source);
  METASTORE_CO_CHECK(later);
  sessions->merge(*later);

  Traits limits;
  if (prospect.target) limits = prospect.target->traits();
  std::map<SessionId, std::size_t> bytes;
  Findings foreign;
  Findings excess;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const std::optional<Record>& record = (*records)[i];
    if (!record || !record->stat.ephemeral) continue;
    if (!sessions->contains(record->stat.session)) foreign.Add(paths[i]);
    const std::size_t total = bytes[record->stat.session] +=
        paths[i].size() + limits.ephemeral_overhead;
    if (limits.max_ephemeral_bytes != 0 && total > limits.max_ephemeral_bytes) excess.Add(paths[i]);
  }
  std::vector<std::string> blockers;
  foreign.Report(blockers, "clients that do not take part own these ephemeral records",
                 "stop those clients first");
  excess.Report(blockers,
                fmt::format("in the target one session's ephemeral paths may add up to {} bytes, "
                            "which leaves no room for these",
                            FormatCount(limits.max_ephemeral_bytes)),
                "spread them over more clients");
  co_return blockers;
}

}  // namespace

std::string Enumerate(const std::vector<std::string>& items, std::size_t total) {
  std::string text;
  const std::size_t shown = std::min(items.size(), kExamples);
  for (std::size_t i = 0; i < shown; ++i) text += (i == 0 ? "" : ", ") + items[i];
  return total > shown ? fmt::format("{} and {} more", text, FormatCount(total - shown)) : text;
}

std::string OverlapBlocker(const Url& source, const Url& target) {
  if (!ShareServers(source, target)) return "";
  if (source.path == target.path) return "the target is the source itself; choose another store";
  const auto root = [](const Url& url) { return url.path.empty() ? "/" : url.path; };
  if (!IsWithin(root(source), root(target)) && !IsWithin(root(target), root(source))) return "";
  return "one store lies inside the other; choose a target beside the source";
}

Future<std::string> OccupancyBlocker(std::shared_ptr<Session> target, Marker marker) {
  const auto members = co_await ReadMembers(target);
  METASTORE_CO_CHECK(members);
  std::set<SessionId> guests;
  for (const Member& member : *members) {
    if (member.is_guest) guests.insert(member.session);
  }
  // Once an attempt is undone, a slow participant can still make twins and their parents.
  const auto is_leftover = [&](const Record& record) {
    return marker.state == Marker::State::kVacant &&
           (record.stat.ephemeral ? guests.contains(record.stat.session) : record.value.empty());
  };
  std::uint64_t count = 0;
  const PageHandler tally = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      if (IsData(entry.path) && entry.path != "/" && !is_leftover(entry.record)) ++count;
    }
    return Future<void>::Ready(count < kMostCounted ? absl::OkStatus()
                                                    : MakeError(Error::kCancelled, "enough"));
  };
  const absl::Status scanned = co_await target->Scan("/", ScanOptions(), tally);
  if (count < kMostCounted) METASTORE_CO_CHECK(scanned);
  if (count == 0) co_return std::string();
  co_return fmt::format(
      "the target already holds {}{} record{}; choose an empty chroot, prefix or namespace",
      count < kMostCounted ? "" : "at least ", FormatCount(count), count == 1 ? "" : "s");
}

Future<std::vector<std::string>> TargetBlockers(Prospect prospect, Control found) {
  const Marker& marker = found.marker;
  const Traits& traits = prospect.target->traits();
  std::vector<std::string> blockers;
  if (found.claim && found.claim->value == prospect.control.claim->value) {
    blockers.emplace_back("the target is the source itself; choose another store");
  } else if (found.flag.phase == MigrationPhase::kCompleted) {
    blockers.push_back(
        fmt::format("the target has itself moved to {}, and only forwards; choose "
                    "a fresh chroot, prefix or namespace",
                    found.flag.target));
  } else if (found.claim || found.flag.pauses()) {
    blockers.emplace_back("the target is the source of another migration; wait for its end");
  } else if (marker.state == Marker::State::kProposed) {
    if (marker.source != prospect.source->url().ToString() &&
        marker.attempt != prospect.control.flag.attempt) {
      blockers.push_back(
          fmt::format("the target is claimed by a migration from {}; finish or "
                      "abort that one, or choose another target",
                      marker.source));
    } else if (!traits.guarded_writes && !prospect.options.reuse_target) {
      blockers.emplace_back(
          "an earlier attempt stopped uncleanly in the target, which cannot shut out its "
          "coordinator; make sure that that process is dead, then pass --reuse-target");
    }
  } else {
    const auto occupied = co_await OccupancyBlocker(prospect.target, marker);
    METASTORE_CO_CHECK(occupied);
    if (!occupied->empty()) {
      blockers.push_back(*occupied);
    } else if (marker.state == Marker::State::kActive && !marker.source.empty()) {
      blockers.push_back(
          fmt::format("{} already forwards to the target; choose another", marker.source));
    }
  }
  if (std::max(marker.epoch, prospect.control.marker.epoch) >= kMaxEpoch) {
    blockers.push_back(fmt::format(
        "the data has been moved or restored {} times, and fencing tokens have room for no more",
        kMaxEpoch));
  }
  co_return blockers;
}

Future<MigrationPlan> SurveySource(Prospect prospect, Checkpoint checkpoint) {
  MigrationPlan plan;
  Findings unportable;
  Findings oversized;
  Findings restricted;
  std::vector<std::string> ephemerals;
  bool nested = false;
  const std::string witness = prospect.target ? MemberPath(prospect.target->id()) : "";
  const PageHandler examine = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      if (!IsData(entry.path) || entry.path == "/") continue;
      nested = nested || (prospect.target && entry.path.ends_with(witness));
      if (!ValidatePath(entry.path).ok()) {
        unportable.Add(entry.path);
      } else if (entry.record.stat.ephemeral) {
        ephemerals.push_back(entry.path);
      }
      if (entry.record.value.size() > kMaxValueBytes) oversized.Add(entry.path);
      if (entry.restricted) restricted.Add(entry.path);
      plan.records += entry.record.stat.ephemeral ? 0 : 1;
      plan.bytes += entry.path.size() + entry.record.value.size();
    }
    return Future<void>::Ready(checkpoint("planning", plan.records));
  };
  ScanOptions options;
  options.acls = !prospect.options.drop_acls;
  const absl::Status scanned = co_await prospect.source->Scan("/", options, examine);
  METASTORE_CO_CHECK(scanned);

  if (nested) {
    plan.blockers.emplace_back("the target lies inside the source; choose a target beside it");
    co_return plan;
  }
  unportable.Report(plan.blockers, "not every store allows these names", "rename or delete them");
  oversized.Report(plan.blockers,
                   fmt::format("these values exceed {} bytes", FormatCount(kMaxValueBytes)),
                   "shrink or delete them");
  restricted.Report(plan.blockers, "the access lists of these records would be lost",
                    "protect the target by its own means, then pass --drop-acls");
  const auto more = co_await EphemeralBlockers(prospect, std::move(ephemerals));
  METASTORE_CO_CHECK(more);
  plan.blockers.insert(plan.blockers.end(), more->begin(), more->end());
  co_return plan;
}

}  // namespace metastore::internal
