#include "migration/coordinator/recovery.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "core/path.h"
#include "migration/coordinator/copier.h"

namespace metastore::internal {
namespace {

constexpr int kMostWipes = 5;
constexpr std::size_t kDeletesAtOnce = 5000;

// Records by their number of slashes, deepest first.
using Levels =
    std::map<std::ptrdiff_t, std::vector<std::pair<std::string, Version>>, std::greater<>>;

Future<void> DeleteLevels(std::shared_ptr<Session> target, std::optional<Guard> guard,
                          Levels levels, Checkpoint checkpoint) {
  std::uint64_t done = 0;
  for (auto& [depth, paths] : levels) {
    while (!paths.empty()) {
      std::vector<Write> writes;
      for (; !paths.empty() && writes.size() < kDeletesAtOnce; paths.pop_back()) {
        writes.push_back(Write::Delete(std::move(paths.back().first)));
        // Where there is no guard, this keeps a delete that lands late from a later attempt's copy.
        writes.back().if_version = paths.back().second;
        writes.back().guard = guard;
      }
      const auto outcomes = co_await retrying::CommitAll(target, std::move(writes));
      METASTORE_CO_CHECK(outcomes);
      for (const Result<Written>& outcome : *outcomes) {
        if (NeedsAnotherLook(outcome.status()) || ErrorOf(outcome) == Error::kNotEmpty) continue;
        METASTORE_CO_CHECK(outcome);
      }
      const absl::Status go_on = checkpoint(Activity::kCleaningUp, done += outcomes->size());
      METASTORE_CO_CHECK(go_on);
    }
  }
  co_return absl::OkStatus();
}

}  // namespace

Future<void> Wipe(std::shared_ptr<Session> target, std::optional<Guard> guard,
                  Checkpoint checkpoint) {
  for (int pass = 0; pass < kMostWipes; ++pass) {
    Levels levels;
    const PageHandler collect = [&](std::vector<Entry> page) {
      for (Entry& entry : page) {
        if (entry.path == "/" || !(IsData(entry.path) || IsWithin(entry.path, kVersionsPath))) {
          continue;
        }
        const auto depth = std::count(entry.path.begin(), entry.path.end(), '/');
        levels[depth].emplace_back(std::move(entry.path), entry.record.stat.version);
      }
      return Future<void>::Ready(checkpoint(Activity::kCleaningUp, 0));
    };
    const absl::Status scanned = co_await target->Scan("/", ScanOptions(), collect);
    if (IsTransient(scanned) && !target->ended()) continue;
    if (!scanned.ok() || levels.empty()) co_return scanned;
    const absl::Status deleted =
        co_await DeleteLevels(target, guard, std::move(levels), checkpoint);
    METASTORE_CO_CHECK(deleted);
  }
  co_return MakeError(Error::kNotEmpty, "records keep appearing in " + target->url().ToString());
}

absl::Status Failed(std::string_view reason) { return MakeError(Error::kMigrationFailed, reason); }

std::optional<Guard> GuardOn(const Session& target, const Record& marker) {
  if (!target.traits().guarded_writes) return std::nullopt;
  return Guard{kMarkerPath, marker.stat.version};
}

bool CanDepose(const Traits& target, const Marker& proposal) {
  return target.guarded_writes || (target.fences && proposal.writer != 0);
}

// Where writes are guarded on the marker, the swap alone deposes its last writer. With fences we
// end that writer's session first, so that it is still named if we die in between.
Future<Record> TakeOver(std::shared_ptr<Session> target, Control found, Marker proposal) {
  proposal.writer = 0;
  if (target->traits().fences) {
    proposal.writer = target->id();
    absl::Status status = co_await retrying::Call(target, &Backend::ContainWrites, true);
    if (status.ok() && found.marker.writer != 0) {
      status = co_await retrying::Call(target, &Backend::ShutOutSession, found.marker.writer);
    }
    METASTORE_CO_CHECK(status);
  }
  Write write = Write::Put(kMarkerPath, proposal.Serialize());
  co_return co_await Swap(target, found.marker_record, write);
}

Future<void> ShutOutFormerMembers(const std::shared_ptr<Session>& store) {
  if (!store->traits().fences) return Succeeded();
  return retrying::Call(store, &Backend::ShutOutFormerMembers);
}

Future<void> Vacate(std::shared_ptr<Session> target, Record proposal, Checkpoint checkpoint) {
  const std::optional<Guard> guard = GuardOn(*target, proposal);
  const absl::Status wiped = co_await Wipe(target, guard, checkpoint);
  METASTORE_CO_CHECK(wiped);
  Marker vacant;
  vacant.state = Marker::State::kVacant;
  vacant.epoch = Marker::Parse(proposal.value)->epoch;
  Write write = Write::Put(kMarkerPath, vacant.Serialize());
  const auto written = co_await Swap(target, proposal, write);
  co_return written.status();
}

Future<bool> FinishLeftoverAttempt(std::shared_ptr<Operator> op, Control control) {
  const absl::StatusOr<Url> url = Url::Parse(control.flag.target);
  // An attempt that is still pending can commit, even after its coordinator has lost its claim.
  if (!control.flag.ours() || control.flag.pending() || !url.ok()) co_return false;
  const auto target = co_await op->Dial(*url, /*read_only=*/false, /*tries=*/1);
  METASTORE_CO_CHECK(target);
  const SessionScope scope(*target);
  const auto found = co_await ReadControl(*target);
  METASTORE_CO_CHECK(found);
  Marker marker = found->marker;
  if (marker.state != Marker::State::kProposed || marker.attempt != control.flag.attempt) {
    co_return false;
  }
  absl::Status status;
  if (control.flag.phase == MigrationPhase::kCompleted) {
    status =
        co_await Activate(*target, MarkerFor(control.flag, op->source(), control.marker.epoch));
  } else if (CanDepose((*target)->traits(), marker)) {
    marker.attempt += " undone";
    const auto taken = co_await TakeOver(*target, *found, marker);
    METASTORE_CO_CHECK(taken);
    const Checkpoint unwatched = [](auto, auto) { return absl::OkStatus(); };
    status = co_await Vacate(*target, *taken, unwatched);
  }
  METASTORE_CO_CHECK(status);
  co_return true;
}

Future<MigrationStatus> AbortMigration(std::shared_ptr<Operator> op) {
  const std::string reason = "an operator aborted it";
  op->stops().Notify(reason);
  const auto source = co_await op->Dial(op->source(), /*read_only=*/false);
  METASTORE_CO_CHECK(source);
  const SessionScope scope(*source);
  auto control = co_await ReadControl(*source);
  METASTORE_CO_CHECK(control);
  if (control->flag.pauses() && !control->flag.ours()) {
    co_return Failed("Pulsar's coordinator runs this migration, and alone can fail it safely");
  }
  // A coordinator that has only its claim so far will find that the flag has changed under it.
  if (control->claim && !control->flag.pending() &&
      control->flag.phase != MigrationPhase::kCompleted) {
    Flag failed = control->flag;
    failed.phase = MigrationPhase::kFailed;
    failed.reason = reason;
    Write write = Write::Put(control->flag_path, failed.Serialize());
    const auto written = co_await Swap(*source, control->flag_record, write);
    if (ErrorOf(written) != Error::kBadVersion) METASTORE_CO_CHECK(written);
    control = co_await ReadControl(*source);
    METASTORE_CO_CHECK(control);
  }
  control = co_await FailAttempt(*source, control->flag.attempt, reason);
  METASTORE_CO_CHECK(control);
  if (!control->claim) (void)co_await FinishLeftoverAttempt(op, *control);
  if (control->flag.phase == MigrationPhase::kCompleted) {
    co_return Failed(
        fmt::format("too late to abort: the store has moved to {}; the way back is a "
                    "migration to a fresh chroot",
                    control->flag.target));
  }
  co_return co_await ReadStatus(op);
}

}  // namespace metastore::internal
