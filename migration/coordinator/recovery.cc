#include "migration/coordinator/recovery.h"

#include <fmt/core.h>

#include "migration/coordinator/wipe.h"
#include "migration/seal/seal.h"

namespace metastore::internal {

namespace {

// Leaves a store that still forwards with only what was spared, and tells its inner roots again.
Future<void> WipeCopy(std::shared_ptr<Session> store, OldStoreRules rules,
                      std::optional<Guard> guard, Checkpoint checkpoint) {
  const absl::Status wiped = co_await Wipe(store, guard, checkpoint, &rules);
  if (!wiped.ok() || rules.inner_roots.empty()) co_return wiped;
  const auto control = co_await ReadControl(store);
  METASTORE_CO_CHECK(control);
  co_return co_await TellInnerRoots(store, rules.inner_roots, control->flag, guard);
}

}  // namespace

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

Future<void> Vacate(std::shared_ptr<Session> target, Record proposal, Checkpoint checkpoint,
                    std::function<bool(const Entry&)> is_foreign) {
  const std::optional<Guard> guard = GuardOn(*target, proposal);
  const Marker proposed = *Marker::Parse(proposal.value);
  Marker vacant;
  vacant.state = Marker::State::kVacant;
  vacant.epoch = proposed.epoch;
  absl::Status wiped;
  if (!proposed.replacing) {
    wiped = co_await Wipe(target, guard, checkpoint);
  } else if (proposed.replacing->contents == Replacement::Contents::kCopy) {
    OldStoreRules rules;
    rules.spared = proposed.replacing->spared;
    rules.is_foreign = std::move(is_foreign);
    wiped = co_await WipeCopy(target, rules, guard, checkpoint);
    vacant.replacing.emplace().contents = Replacement::Contents::kNothing;
  } else {
    vacant.replacing.emplace().contents = proposed.replacing->contents;
  }
  METASTORE_CO_CHECK(wiped);
  Write write = Write::Put(kMarkerPath, vacant.Serialize());
  const auto written = co_await Swap(target, proposal, write);
  co_return written.status();
}

Future<void> SealAgain(std::shared_ptr<Operator> op, Url url) {
  const auto report = co_await SealStore(op, url);
  if (report.ok() && report->failures.empty()) co_return absl::OkStatus();
  co_return Failed(
      fmt::format("the target is not sealed any more ({}); run `migrate seal` on it",
                  report.ok() ? report->failures.front() : MessageOf(report.status())));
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
    status = co_await Vacate(*target, *taken, unwatched, nullptr);
    if (status.ok() && marker.replacing && marker.replacing->sealed) {
      status = co_await SealAgain(op, *url);
    }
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
  Result<bool> finished = false;
  if (!control->claim) finished = co_await FinishLeftoverAttempt(op, *control);
  if (control->flag.phase == MigrationPhase::kCompleted) {
    co_return Failed(
        fmt::format("too late to abort: the store has moved to {}; the way back is `migrate start "
                    "--replace` on that store",
                    control->flag.target));
  }
  auto status = co_await ReadStatus(op);
  if (status.ok() && ErrorOf(finished) == Error::kMigrationFailed) {
    status->reason += "; " + MessageOf(finished.status());
  }
  co_return status;
}

}  // namespace metastore::internal
