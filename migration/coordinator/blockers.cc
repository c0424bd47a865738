#include "migration/coordinator/blockers.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/capabilities.h"
#include "core/continuity.h"
#include "core/dispatcher.h"
#include "core/path.h"
#include "core/text.h"
#include "migration/coordinator/recovery.h"
#include "migration/operator/operator.h"

namespace metastore::internal {
namespace {

constexpr std::uint64_t kMostCounted = 100'000;

Capabilities LostInMove(const Prospect& prospect) {
  Capabilities lost = CapabilitiesOf(prospect.source->traits());
  for (const Capability kept : CapabilitiesOf(prospect.target->traits())) lost.erase(kept);
  return lost;
}

// The labels of the clients that `matches`, as one phrase. Empty if there are none.
template <typename Predicate>
std::string Clients(const std::vector<Member>& members, Predicate matches) {
  std::vector<std::string> labels;
  for (const Member& member : members) {
    if (!member.is_operator && matches(member)) labels.push_back(member.label);
  }
  return Enumerate(labels, labels.size());
}

void CompareCapabilities(const Prospect& prospect, const std::vector<Member>& members,
                         Attendance& found) {
  const auto report_users = [&](Capability capability, std::string_view lack,
                                std::string_view remedy) {
    const std::string users = Clients(members, [&](const Member& member) {
      return member.capabilities && std::ranges::count(*member.capabilities, Name(capability)) != 0;
    });
    if (users.empty()) return;
    const std::string fact =
        fmt::format("{} {}, which is used by {}", lack, Name(capability), users);
    if (prospect.options.drop_capabilities.contains(capability)) {
      found.notes.push_back(fact + "; a client that requires it will stop working");
    } else {
      found.blockers.push_back(
          fmt::format("{}; {}, or if they can do without, pass --drop-capability {}", fact, remedy,
                      Name(capability)));
    }
  };
  const Capabilities lost = LostInMove(prospect);
  for (const Capability capability : lost) {
    report_users(capability, "the target lacks", "choose another target");
  }

  const std::string old = Clients(members, [](const Member& each) { return !each.capabilities; });
  if (old.empty()) return;
  if (!lost.empty()) {
    found.notes.push_back(
        fmt::format("the target lacks {}, and clients of release 0.1.0 cannot tell what they use; "
                    "check or upgrade {}",
                    fmt::join(NamesOf(lost), " and "), old));
  }
  const Traits& target = prospect.target->traits();
  if (prospect.source->traits().guarded_writes && !target.guarded_writes && target.fences) {
    found.notes.push_back(
        fmt::format("clients of release 0.1.0 cannot make guarded_writes in the target, nor can "
                    "any other client while one of them is connected; upgrade {}",
                    old));
    report_users(Capability::kGuardedWrites, "beside a client of release 0.1.0 the target lacks",
                 "upgrade " + old);
  }
}

}  // namespace

std::string Enumerate(const std::vector<std::string>& items, std::size_t total) {
  std::string text;
  const std::size_t shown = std::min(items.size(), kMostExamples);
  for (std::size_t i = 0; i < shown; ++i) text += (i == 0 ? "" : ", ") + items[i];
  return total > shown ? fmt::format("{} and {} more", text, FormatCount(total - shown)) : text;
}

std::string InOneLine(const std::vector<std::string>& items) {
  if (items.size() == 1) return items.front();
  std::string text;
  for (std::size_t i = 0; i < items.size(); ++i) {
    text += fmt::format("{}({}) {}", i == 0 ? "" : " ", i + 1, items[i]);
  }
  return text;
}

std::string ItselfBlocker(const MigrationOptions& options) {
  if (!options.replace) return "the target is the source itself; choose another store";
  return "the target is the source itself; to go back to it, give --store the URL of the store "
         "in service, which `metastore info` shows";
}

std::string OverlapBlocker(const Url& source, const Url& target, const MigrationOptions& options) {
  if (!ShareServers(source, target)) return "";
  if (source.path == target.path) return ItselfBlocker(options);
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
  // Once an attempt is undone, a slow participant can still make ephemeral copies and their
  // parents.
  const auto is_leftover = [&](const Record& record) {
    return marker.state == Marker::State::kVacant &&
           (record.stat.ephemeral ? guests.contains(record.stat.session) : record.value.empty());
  };
  std::uint64_t count = 0;
  const PageHandler tally = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      if (IsData(entry.path) && entry.path != "/" &&
          (entry.unreadable || !is_leftover(entry.record))) {
        ++count;
      }
    }
    return Future<void>::Ready(count < kMostCounted ? absl::OkStatus()
                                                    : MakeError(Error::kCancelled, "enough"));
  };
  ScanOptions options;
  options.census = true;
  const absl::Status scanned = co_await target->Scan("/", options, tally);
  if (count < kMostCounted) METASTORE_CO_CHECK(scanned);
  if (count == 0) co_return std::string();
  co_return fmt::format(
      "the target already holds {}{} record{}; choose an empty chroot, prefix or namespace",
      count < kMostCounted ? "" : "at least ", FormatCount(count), count == 1 ? "" : "s");
}

std::uint32_t EpochOfMove(const Control& source, const Control& target) {
  const bool forwards = target.flag.phase == MigrationPhase::kCompleted;
  return std::max({source.marker.epoch, target.marker.epoch, forwards ? target.flag.epoch : 0}) + 1;
}

Future<std::vector<std::string>> TargetBlockers(Prospect prospect, Control found) {
  const Marker& marker = found.marker;
  const Traits& traits = prospect.target->traits();
  const bool replace = prospect.options.replace;
  std::vector<std::string> blockers;
  if (found.claim && found.claim->value == prospect.control.claim->value) {
    blockers.push_back(ItselfBlocker(prospect.options));
  } else if (found.flag.phase == MigrationPhase::kCompleted && !replace) {
    blockers.push_back(
        fmt::format("the target has itself moved to {}, and only forwards; choose "
                    "a fresh chroot, prefix or namespace, or if the source has come from it, pass "
                    "--replace to go back",
                    found.flag.target));
  } else if (found.claim || found.flag.pauses()) {
    blockers.emplace_back(
        "the target is the source of another migration; wait for its end. The claim of a "
        "coordinator that has died lapses within 10s");
  } else if (marker.state == Marker::State::kProposed) {
    // An ancestor's proposal is that of an attempt which has failed, or it would be in service.
    if (!replace && marker.source != prospect.source->url().ToString() &&
        marker.attempt != prospect.control.flag.attempt) {
      blockers.push_back(
          fmt::format("the target is claimed by a migration from {}; finish or "
                      "abort that one, or choose another target",
                      marker.source));
    } else if (!CanDepose(traits, marker) && !prospect.options.reuse_target) {
      blockers.emplace_back(
          "an earlier attempt stopped uncleanly in the target, which cannot shut out its "
          "coordinator; make sure that that process is dead, then pass --reuse-target");
    }
  } else if (!replace) {
    const auto occupied = co_await OccupancyBlocker(prospect.target, marker);
    METASTORE_CO_CHECK(occupied);
    if (!occupied->empty()) {
      blockers.push_back(*occupied);
    } else if (marker.state == Marker::State::kActive && !marker.source.empty()) {
      blockers.push_back(
          fmt::format("{} already forwards to the target; choose another", marker.source));
    }
  }
  if (EpochOfMove(prospect.control, found) > kMaxEpoch) {
    blockers.push_back(fmt::format(
        "the data has been moved or restored {} times, and fencing tokens have room for no more",
        kMaxEpoch));
  }
  co_return blockers;
}

Capabilities LackedByTarget(const Prospect& prospect) {
  Capabilities lacked = LostInMove(prospect);
  for (const Capability dropped : prospect.options.drop_capabilities) lacked.erase(dropped);
  return lacked;
}

Future<Attendance> TakeAttendance(Prospect prospect, std::string attempt,
                                  std::vector<std::string> silent) {
  const auto members = co_await ReadMembers(prospect.source);
  METASTORE_CO_CHECK(members);
  Attendance found;
  for (const Member& member : *members) {
    if (member.is_operator) continue;
    found.participants.push_back(member.label);
    if (member.reached != attempt || member.problem.empty()) continue;
    found.blockers.push_back(
        fmt::format("{} cannot use the target: {}; mend its network or credentials", member.label,
                    member.problem));
  }
  if (!silent.empty()) {
    found.blockers.push_back(fmt::format(
        "no answer from {}; resume or stop each, and let the session of a dead one expire",
        Enumerate(silent, silent.size())));
  }
  found.at_fault = !found.blockers.empty();
  if (prospect.target) CompareCapabilities(prospect, *members, found);
  if (!prospect.control.pulsar) co_return found;

  const auto names = co_await retrying::List(prospect.source, kPulsarParticipants);
  METASTORE_CO_CHECK(names);
  for (const std::string& name : *names) {
    // Ours have an entry there too, named after their member record.
    const auto ours = [&](const Member& member) { return name.ends_with(NameOf(member.path)); };
    if (std::any_of(members->begin(), members->end(), ours)) continue;
    found.participants.push_back("Pulsar participant " + name);
    found.has_brokers = true;
  }
  if (found.has_brokers && prospect.options.rehearse) {
    found.blockers.emplace_back(
        "Pulsar's brokers may not register again after a rehearsal; use `migrate plan` instead");
  }
  if (found.has_brokers && prospect.target && !prospect.target->traits().imports_versions) {
    found.blockers.emplace_back(
        "Pulsar's brokers can follow only to Oxia; choose that as the target");
  }
  co_return found;
}

}  // namespace metastore::internal
