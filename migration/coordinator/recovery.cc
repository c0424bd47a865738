#include "migration/coordinator/recovery.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "migration/coordinator/copy_log.h"
#include "migration/coordinator/owed_seals.h"
#include "migration/coordinator/wipe.h"

namespace metastore::internal {

namespace {

// A little more than the claim of a dead coordinator lasts.
constexpr Duration kLongestWaitForDebtor = std::chrono::seconds(13);

// Deletes the copy from a store that still forwards, and tells its inner roots again.
Future<void> WipeCopy(std::shared_ptr<Session> store, std::vector<std::string> spared,
                      std::optional<Guard> guard, Checkpoint checkpoint) {
  const auto control = co_await ReadControl(store);
  METASTORE_CO_CHECK(control);
  CopyLog log(store, control->flag.attempt);
  const absl::Status loaded = co_await log.Load();
  METASTORE_CO_CHECK(loaded);
  const auto members = co_await ReadMembers(store);
  METASTORE_CO_CHECK(members);
  std::set<SessionId> guests;
  for (const Member& member : *members) {
    if (member.is_guest) guests.insert(member.session);
  }
  const auto own_list = co_await ListOfOwnLogins(store);
  METASTORE_CO_CHECK(own_list);

  OldStoreRules rules;
  rules.spared = std::move(spared);
  rules.keeps_open = *own_list != nullptr;
  rules.is_foreign = [&](const Entry& entry) {
    if (!IsData(entry.path) || InnerRootOf(entry.path)) return false;
    const Record& record = entry.record;
    return record.stat.ephemeral ? !guests.contains(record.stat.session)
                                 : !log.Has(entry.path, record.value);
  };
  const absl::Status wiped = co_await Wipe(store, guard, checkpoint, &rules);
  if (!wiped.ok() || rules.inner_roots.empty()) co_return wiped;
  co_return co_await TellInnerRoots(store, rules.inner_roots, control->flag, guard);
}

// For a proposal that can no longer commit. Unless CanDepose, it is left for --reuse-target.
Future<void> UndoProposal(std::shared_ptr<Session> target, Control found) {
  Marker marker = found.marker;
  if (!CanDepose(target->traits(), marker)) co_return absl::OkStatus();
  marker.attempt += " undone";
  const auto taken = co_await TakeOver(target, found, marker);
  METASTORE_CO_CHECK(taken);
  const Checkpoint unwatched = [](auto, auto) { return absl::OkStatus(); };
  co_return co_await Vacate(target, *taken, unwatched);
}

// A store with a proposal takes no seal, and that may be any earlier run's.
Future<void> UndoEndedRun(std::shared_ptr<Operator> op, std::string target_url, History history) {
  const absl::StatusOr<Url> url = Url::Parse(target_url);
  METASTORE_CO_CHECK(url);
  const auto target = co_await op->Dial(*url, /*read_only=*/false, /*tries=*/1);
  METASTORE_CO_CHECK(target);
  const SessionScope scope(*target);
  const auto found = co_await ReadControl(*target);
  METASTORE_CO_CHECK(found);
  const Marker& marker = found->marker;
  const auto proposed_it = [&marker](const History::Run& run) {
    const bool rehearsed = run.phase == MigrationPhase::kNotStarted && run.ended;
    return (rehearsed || run.phase == MigrationPhase::kFailed) &&
           marker.attempt.substr(0, marker.attempt.find(' ')) == run.attempt;
  };
  if (UnfinishedWayBack(marker).empty() || std::ranges::none_of(history.runs, proposed_it)) {
    co_return absl::OkStatus();
  }
  co_return co_await UndoProposal(*target, *found);
}

// While a seal is owed, only the end of the claim shows whether its coordinator will pay that.
Future<Control> AwaitDebtor(std::shared_ptr<Session> source, Control control) {
  const Time deadline = source->loop().Now() + kLongestWaitForDebtor;
  while (control.claim && source->loop().Now() < deadline) {
    const auto debts = co_await ReadOwedSeals(source);
    if (!debts.ok() || debts->empty()) break;
    (void)co_await Sleep(source->loop(), milliseconds(200));
    auto later = co_await ReadControl(source);
    METASTORE_CO_CHECK(later);
    control = *std::move(later);
  }
  co_return control;
}

// Gives what to tell the operator, with "; " before each part.
Future<std::string> PayOwedSeals(std::shared_ptr<Operator> op, std::shared_ptr<Session> source,
                                 History history) {
  const auto debts = co_await ReadOwedSeals(source);
  METASTORE_CO_CHECK(debts);
  std::string all;
  for (const OwedSeal& owed : *debts) {
    (void)co_await UndoEndedRun(op, owed.target, history);
    const auto news = co_await SealAgain(op, source, owed);
    if (news.ok() && !news->empty()) all += "; " + *news;
  }
  co_return all;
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
Future<Record> TakeOver(std::shared_ptr<Session> target, Control found, Marker proposal,
                        ListPtr access_list) {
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
  if (!found.marker_record) write.access_list = access_list;
  co_return co_await Swap(target, found.marker_record, write);
}

Future<void> ShutOutFormerMembers(const std::shared_ptr<Session>& store) {
  if (!store->traits().fences) return Succeeded();
  return retrying::Call(store, &Backend::ShutOutFormerMembers);
}

Future<void> Vacate(std::shared_ptr<Session> target, Record proposal, Checkpoint checkpoint) {
  const std::optional<Guard> guard = GuardOn(*target, proposal);
  const Marker proposed = *Marker::Parse(proposal.value);
  Marker vacant;
  vacant.state = Marker::State::kVacant;
  vacant.epoch = proposed.epoch;
  absl::Status wiped;
  if (!proposed.replacing) {
    wiped = co_await Wipe(target, guard, checkpoint);
  } else if (proposed.replacing->contents == Replacement::Contents::kCopy) {
    wiped = co_await WipeCopy(target, proposed.replacing->spared, guard, checkpoint);
    vacant.replacing.emplace().contents = Replacement::Contents::kNothing;
  } else {
    vacant.replacing.emplace().contents = proposed.replacing->contents;
  }
  METASTORE_CO_CHECK(wiped);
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
  const Marker& marker = found->marker;
  if (marker.state != Marker::State::kProposed || marker.attempt != control.flag.attempt) {
    co_return false;
  }
  absl::Status status;
  if (control.flag.phase == MigrationPhase::kCompleted) {
    status =
        co_await Activate(*target, MarkerFor(control.flag, op->source(), control.marker.epoch));
  } else {
    status = co_await UndoProposal(*target, *found);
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
  const std::string unfinished = UnfinishedWayBack(control->marker);
  if (!unfinished.empty()) co_return Failed("this store is not the one to abort: " + unfinished);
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
  control = co_await AwaitDebtor(*source, *control);
  METASTORE_CO_CHECK(control);
  Result<std::string> news = std::string();
  if (!control->claim) {
    (void)co_await FinishLeftoverAttempt(op, *control);
    news = co_await PayOwedSeals(op, *source, control->flag.history);
  }
  if (control->flag.phase == MigrationPhase::kCompleted) {
    co_return Failed(
        fmt::format("too late to abort: the store has moved to {}; the way back is `migrate start "
                    "--replace` on that store",
                    control->flag.target));
  }
  auto status = co_await ReadStatus(op);
  if (status.ok() && news.ok() && !news->empty()) {
    status->reason += news->substr(status->reason.empty() ? 2 : 0);
  }
  co_return status;
}

}  // namespace metastore::internal
