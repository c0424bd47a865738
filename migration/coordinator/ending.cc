// What follows an attempt's commit, or takes its place: the audit, or the undoing.
#include <algorithm>

#include "core/wall_clock.h"
#include "migration/coordinator/attempt.h"
#include "migration/coordinator/audit.h"
#include "migration/coordinator/recovery.h"

namespace metastore::internal {

Future<void> Attempt::EndRehearsal() {
  Flag idle;
  idle.history = flag_.history;
  idle.history.Note(flag_.attempt, MigrationPhase::kNotStarted, TimeOfDay(op_->loop()));
  // Pulsar's brokers resume on nothing but FAILED.
  if (control_.pulsar) {
    idle.phase = MigrationPhase::kFailed;
    idle.target = flag_.target;
    idle.reason = "it was a rehearsal";
  }
  const absl::Status resumed = co_await SetFlag(idle);
  pause_ = Now() - paused_at_;
  METASTORE_CO_CHECK(resumed);
  watchdog_.Cancel();
  co_return co_await EmptyTarget();
}

Future<void> Attempt::EmptyTarget() {
  if (copier_) (void)co_await copier_->ClearRoot();
  // It has heard of the parents of ephemeral copies since its last round.
  if (way_back_) (void)co_await way_back_->log->Save(GuardOn(*target_, *proposal_));
  co_return co_await Vacate(target_, *proposal_, AsCheckpoint());
}

// Clients are at work on the target meanwhile.
Future<void> Attempt::AuditSource(MigrationReport* report) {
  copier_.reset();
  const absl::Status go_on = Progress(Activity::kAuditing, 0);
  METASTORE_CO_CHECK(go_on);
  const auto control = co_await ReadControl(source_);
  METASTORE_CO_CHECK(control);
  const absl::Status told = co_await TellInnerRoots(source_, inner_roots_, control->flag);
  if (!told.ok()) report->notes.push_back("an inner root was not told: " + MessageOf(told));
  if (!target_) {
    const auto target = co_await op_->Dial(target_url_, /*read_only=*/true);
    METASTORE_CO_CHECK(target);
    target_ = *target;
    report->excluded = control->flag.excluded;
    selection_ = std::make_shared<const Selection>(
        SelectionAfter(report->excluded, source_->traits(), target_->traits(), control->pulsar));
  }
  Audit audit;
  audit.source = source_;
  audit.target = target_;
  audit.control = *control;
  audit.selection = selection_;
  audit.lists = true;
  audit.checkpoint = AsCheckpoint();
  auto paths = co_await LeftBehind(audit);
  METASTORE_CO_CHECK(paths);
  report->left_behind = *std::move(paths);
  // Brokers cannot follow a move back. Without the account, one refuses whatever it cannot judge.
  if (control->pulsar) co_return absl::OkStatus();
  const absl::Status saved = co_await SaveCopiedRecords(target_, source_, *control);
  if (!saved.ok()) {
    report->notes.push_back(
        "the old store has no account of what was copied, which a move back needs only if the data "
        "has moved on and the new store is gone: " +
        MessageOf(saved));
  }
  if (selection_->Takes("/")) {
    (void)co_await SaveCopiedRoot(target_, source_, control->flag.attempt);
  }
  co_return absl::OkStatus();
}

// Gives what to tell the operator: OK if the attempt committed after all.
Future<void> Attempt::Undo(absl::Status cause) {
  watchdog_.Cancel();
  ExpectProgress();
  if (!stopped_.ok()) cause = stopped_;
  if (stage_ == Stage::kExamining) co_return cause;
  std::string reason = MessageOf(cause);
  // A refusal at the plan has disturbed no one, so it leaves the flag as it found it.
  if (stage_ == Stage::kFlagged && !attendance_.at_fault && stopped_.ok()) {
    const absl::Status restored = co_await SetFlag(control_.flag);
    if (restored.ok()) co_return Failed(reason);
  }
  // This and the commit are swaps of one record. If the commit won, the flag now shows it.
  auto control = co_await FailAttempt(source_, flag_.attempt, reason);
  if (!control.ok() && stage_ == Stage::kCommitSent) control = co_await FailOnNewSession(reason);
  if (!control.ok()) {
    if (stage_ != Stage::kCommitSent) {
      co_return Failed(reason + "; see `migrate status`, since another run may have taken over");
    }
    co_return MakeError(Error::kOutcomeUnknown,
                        reason + "; the commit was not answered, so see `migrate status`");
  }
  if (control->flag.phase == MigrationPhase::kCompleted && control->flag.attempt == flag_.attempt) {
    (void)co_await FinishLeftoverAttempt(op_, *control);
    co_return absl::OkStatus();
  }
  // The data may even have come back since, which has replaced the flag.
  if (std::ranges::count(control->flag.history.moves, flag_.attempt) != 0)
    co_return absl::OkStatus();
  (void)co_await RecordFailure(*control);
  if (stage_ == Stage::kFlagged) co_return Failed(reason);
  if (attendance_.has_brokers) reason += "; restart Pulsar's brokers before the next attempt";
  const absl::Status vacated = co_await EmptyTarget();
  if (vacated.ok()) co_return Failed(reason);
  co_return Failed(reason + "; the target keeps its partial copy until the next attempt");
}

Future<Control> Attempt::FailOnNewSession(std::string reason) {
  const auto source = co_await op_->Dial(op_->source(), /*read_only=*/false);
  METASTORE_CO_CHECK(source);
  const SessionScope scope(*source);
  co_return co_await FailAttempt(*source, flag_.attempt, reason);
}

}  // namespace metastore::internal
