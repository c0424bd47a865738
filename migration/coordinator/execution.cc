// An attempt after its checks: the copy, the pause, and the commit.
#include <fmt/core.h>

#include <algorithm>

#include "core/text.h"
#include "migration/coordinator/attempt.h"
#include "migration/coordinator/recovery.h"
#include "migration/coordinator/wipe.h"

namespace metastore::internal {
namespace {

// The pre-copy ends once a round has this little to do, or stops gaining on the writers.
constexpr std::size_t kLittleWork = 100;
constexpr int kMostRounds = 100;
// Copying fewer ephemeral records than this adds nothing to the pause.
constexpr std::size_t kFewestToCopyEarly = 64;
constexpr Duration kLongestWaitForEphemerals = std::chrono::seconds(1);

// No one should pause for an attempt that a client cannot go through with.
absl::Status CheckNoProblem(const std::vector<Member>& members, const std::string& attempt) {
  for (const Member& member : members) {
    if (member.reached != attempt || member.problem.empty()) continue;
    return Failed(
        fmt::format("{} cannot use the target: {}; start again", member.label, member.problem));
  }
  return absl::OkStatus();
}

}  // namespace

Future<MigrationReport> Attempt::Migrate() {
  const auto self = shared_from_this();
  absl::Status status = co_await Examine();
  if (ErrorOf(status) == Error::kMigrationFailed &&
      control_.flag.phase == MigrationPhase::kCompleted && !options_.rehearse) {
    const auto finished = co_await FinishLeftoverAttempt(op_, control_);
    if (finished.value_or(false) && control_.flag.target == target_url_.ToString()) {
      MigrationReport report = Report(MigrationPhase::kCompleted);
      report.audit = co_await AuditSource(&report);
      if (options_.replace && target_) (void)co_await WithdrawNotices(op_, target_);
      (void)co_await Leave();
      co_return report;
    }
  }
  if (status.ok() && !plan_.blockers.empty()) {
    status = Failed(InOneLine(plan_.blockers) +
                    (plan_.notes.empty() ? "" : ". Note: " + InOneLine(plan_.notes)));
  }
  if (status.ok()) status = co_await Copy();
  if (status.ok()) status = co_await Commit();
  if (!status.ok()) status = co_await Undo(status);
  MigrationReport report =
      Report(options_.rehearse ? MigrationPhase::kNotStarted : MigrationPhase::kCompleted);
  if (status.ok() && !options_.rehearse) {
    if (way_back_) (void)co_await TidyAfterWayBack();
    report.audit = co_await AuditSource(&report);
  } else if (way_back_ && way_back_->owed_seal) {
    stall_.Cancel();
    const auto news = co_await SealAgain(op_, source_, *way_back_->owed_seal);
    if (news.ok() && !news->empty()) {
      report.notes.push_back(*news);
      if (!status.ok()) status = MakeError(ErrorOf(status), MessageOf(status) + "; " + *news);
    }
  }
  (void)co_await Leave();
  if (!status.ok()) co_return Annotate(status, "cannot migrate to " + target_url_.ToString());
  co_return report;
}

MigrationReport Attempt::Report(MigrationPhase phase) const {
  return {phase,  target_url_.ToString(), copier_ ? copier_->CountRecords() : 0,
          pause_, flag_.excluded,         plan_.notes};
}

Future<void> Attempt::Copy() {
  if (control_.flag.phase == MigrationPhase::kFailed && control_.flag.target != flag_.target &&
      control_.flag.attempt != target_control_.marker.attempt) {
    (void)co_await FinishLeftoverAttempt(op_, control_);
  }
  absl::Status status = co_await Propose();
  if (status.ok()) {
    status = co_await RaiseInnerEpochs(target_, inner_roots_, flag_.epoch,
                                       GuardOn(*target_, *proposal_));
  }
  if (status.ok() && !options_.offline) {
    status = co_await CatchUp();
    if (status.ok()) status = co_await AskForEarlyCopies();
    if (status.ok()) status = co_await copier_->SaveVersions();
    if (status.ok()) status = co_await CatchUp();
    if (status.ok() && flag_.copy_early) status = co_await CheckEarlyCopiers();
  }
  if (status.ok()) status = co_await PauseWriters();
  if (status.ok()) status = co_await SetPhase(MigrationPhase::kCopying);
  if (status.ok()) status = co_await CopyRemainder();
  if (status.ok() && MindsLogins()) status = co_await CheckLogins();
  if (status.ok() && demands_.lists) {
    status = co_await demands_.lists->Compare(copier_->ephemerals().paths());
  }
  if (status.ok()) status = co_await copier_->SaveVersions();
  co_return status;
}

Future<void> Attempt::Propose() {
  Marker marker = MarkerFor(flag_, op_->source(), control_.marker.epoch);
  marker.state = Marker::State::kProposed;
  marker.epoch = target_control_.marker.epoch;
  ListPtr own_list;
  if (way_back_) {
    marker.replacing = target_control_.marker.replacing.value_or(Replacement());
    own_list = way_back_->own_list;
  }
  const auto proposed = co_await TakeOver(target_, target_control_, marker, own_list);
  METASTORE_CO_CHECK(proposed);
  if (!way_back_ && target_control_.marker.state != Marker::State::kProposed) {
    const absl::Status empty = co_await ConfirmEmpty();
    if (!empty.ok()) {
      Write write = Write::Put(kMarkerPath, target_control_.marker.Serialize());
      (void)co_await Swap(target_, *proposed, write);
      co_return empty;
    }
  }
  proposal_ = *proposed;
  Reach(Stage::kProposed);
  Future<void> preparing = way_back_ ? ClearOldStore() : CreateTargetFlag();
  const absl::Status prepared = co_await preparing;
  METASTORE_CO_CHECK(prepared);

  Copier::Setup setup;
  setup.source = source_;
  setup.target = target_;
  setup.attempt = flag_.attempt;
  setup.guard = GuardOn(*target_, *proposal_);
  setup.selection = selection_;
  setup.import_versions = attendance_.has_brokers;
  if (selection_->minds_acls() && source_->traits().hides_changes) {
    setup.vetted_until = control_.claim->stat.revision;
  }
  setup.lists = demands_.lists;
  if (way_back_) setup.log = way_back_->log;
  setup.table_list = own_list;
  setup.checkpoint = AsCheckpoint();
  copier_.emplace(setup);
  if (way_back_ || target_control_.marker.state == Marker::State::kActive) co_return stopped_;
  co_return co_await Wipe(target_, setup.guard, setup.checkpoint);
}

// Whoever puts the target in service writes the history there.
Future<void> Attempt::CreateTargetFlag() {
  if (target_control_.flag_record) co_return absl::OkStatus();
  Write write = Write::Put(target_control_.flag_path, Flag().Serialize());
  const auto created = co_await Swap(target_, std::nullopt, write);
  co_return ErrorOf(created) == Error::kBadVersion ? absl::OkStatus() : created.status();
}

// The target took writes until it was proposed. Its own clients say when they have stopped.
Future<void> Attempt::ConfirmEmpty() {
  const Time deadline = Now() + options_.max_pause;
  while (true) {
    auto members = co_await ReadMembers(target_);
    METASTORE_CO_CHECK(members);
    std::erase_if(*members, [this](const Member& member) {
      return member.is_operator || member.is_guest || member.acknowledged == flag_.attempt;
    });
    if (members->empty()) break;
    if (!stopped_.ok() || Now() >= deadline) {
      co_return Failed(fmt::format(
          "no answer from {}, a client of the target; stop it, and let its session expire",
          members->front().label));
    }
    ExpectProgress();
    (void)co_await wake_.Wait(Now() + milliseconds(50));
  }
  const absl::Status shut_out = co_await ShutOutFormerMembers(target_);
  METASTORE_CO_CHECK(shut_out);
  const auto occupied = co_await OccupancyBlocker(target_, target_control_.marker);
  METASTORE_CO_CHECK(occupied);
  if (!occupied->empty()) co_return Failed(*occupied);
  co_return absl::OkStatus();
}

Future<void> Attempt::CatchUp() {
  std::size_t before = SIZE_MAX;
  for (int round = 0, stalls = 0; round < kMostRounds && stalls < 3; ++round) {
    const auto work = co_await copier_->Round();
    METASTORE_CO_CHECK(work);
    // No one should pause for a target that may be failing.
    if (copier_->in_doubt()) continue;
    if (*work <= kLittleWork && round != 0) break;
    if (*work >= std::exchange(before, *work)) ++stalls;
  }
  co_return stopped_;
}

// Has the clients copy their ephemeral records now, and verifies those copies, so that the pause is
// left with what changes meanwhile. Nothing rests on it: the pause copies whatever is missing.
Future<void> Attempt::AskForEarlyCopies() {
  // Pulsar's brokers have no member records, by which the owners of copies are checked.
  if (control_.pulsar || copier_->ephemerals().size() < kFewestToCopyEarly) co_return stopped_;
  copier_->ExpectEarlyCopies();
  flag_.copy_early = true;
  flag_.minds_acls = selection_->minds_acls();
  const absl::Status asked = co_await SetPhase(flag_.phase);
  METASTORE_CO_CHECK(asked);
  const auto owes = [this](const Member& member) {
    return member.reached == flag_.attempt && member.owes_early_copies;
  };
  for (const Time deadline = Now() + options_.max_pause; stopped_.ok() && Now() < deadline;) {
    const auto members = co_await ReadMembers(source_);
    METASTORE_CO_CHECK(members);
    const absl::Status able = CheckNoProblem(*members, flag_.attempt);
    METASTORE_CO_CHECK(able);
    if (std::ranges::none_of(*members, owes)) break;
    ExpectProgress();
    (void)co_await wake_.Wait(std::min(deadline, Now() + std::chrono::seconds(1)));
  }
  METASTORE_CO_CHECK(stopped_);
  co_return co_await CatchUp();
}

// A slow client's copies may have failed since AskForEarlyCopies stopped waiting.
Future<void> Attempt::CheckEarlyCopiers() {
  const auto members = co_await ReadMembers(source_);
  METASTORE_CO_CHECK(members);
  co_return CheckNoProblem(*members, flag_.attempt);
}

Future<void> Attempt::PauseWriters() {
  Progress(Activity::kPausing, 0).IgnoreError();
  paused_at_ = Now();
  // With no one waiting, an offline copy may take as long as it needs.
  if (!options_.offline || !plan_.participants.empty()) {
    watchdog_.After(options_.max_pause, [this] {
      const std::string cause =
          waiting_for_.empty() ? "the copy needs longer, so raise --max-pause"
                               : "no answer from " + Enumerate(waiting_for_, waiting_for_.size());
      Stop(fmt::format("writes were paused for {}: {}", FormatDuration(options_.max_pause), cause));
    });
  }
  const absl::Status flagged = co_await SetPhase(MigrationPhase::kPreparation);
  METASTORE_CO_CHECK(flagged);
  const auto waiting = co_await AwaitAnswers(paused_at_ + 2 * options_.max_pause);
  METASTORE_CO_CHECK(waiting);
  if (!waiting->empty()) co_return Failed("no answer from " + Enumerate(*waiting, waiting->size()));
  // We did not wait for clients whose sessions have ended, and their writes may be on their way.
  std::vector<Future<void>> stores;
  stores.push_back(ShutOutFormerMembers(source_));
  stores.push_back(ShutOutFormerMembers(target_));
  if (flag_.copy_early) stores.push_back(ReadGuests());
  co_return co_await AllOf(std::move(stores));
}

Future<void> Attempt::ReadGuests() {
  const auto guests = co_await ReadMembers(target_);
  if (guests.ok()) copier_->ephemerals().CheckOwnersAgainst(*guests);
  co_return guests.status();
}

// Ends with a round that finds the stores equal.
Future<void> Attempt::CopyRemainder() {
  const auto blockers = co_await LateBlockers();
  METASTORE_CO_CHECK(blockers);
  if (!blockers->empty()) co_return Failed(InOneLine(*blockers));
  std::optional<Time> patience;
  bool recounted = false;
  for (int busy_rounds = 0; stopped_.ok();) {
    const auto work = co_await copier_->Round();
    METASTORE_CO_CHECK(work);
    if (*work != 0 && ++busy_rounds < kMostRounds) continue;
    if (*work != 0) {
      co_return Failed(fmt::format("a client that does not take part keeps writing {}; stop it",
                                   Quote(copier_->last_changed())));
    }
    const std::vector<std::string> alone = copier_->ephemerals().Uncopied();
    if (alone.empty() && std::exchange(recounted, true)) co_return absl::OkStatus();
    if (alone.empty()) {
      const auto complete = co_await copier_->Recount();
      if (!complete.ok() || *complete) co_return complete.status();
      continue;
    }
    // A session that has just ended may be swept a little later on another shard.
    if (!patience) patience = Now() + std::min(kLongestWaitForEphemerals, options_.max_pause / 4);
    if (Now() >= *patience) {
      co_return Failed(fmt::format(
          "no client re-created the ephemeral record {}{}; stop its owner, which does not take "
          "part",
          Quote(alone.front()),
          alone.size() > 1 ? fmt::format(" and {} more", FormatCount(alone.size() - 1)) : ""));
    }
    (void)co_await wake_.Wait(Now() + milliseconds(50));
  }
  co_return stopped_;
}

// A client may have joined since the plan, or opened the target again with other credentials.
Future<void> Attempt::CheckLogins() {
  auto members = co_await ReadMembers(source_);
  METASTORE_CO_CHECK(members);
  // One that has joined in the pause may have yet to answer.
  std::erase_if(*members, [this](const Member& member) {
    return member.acknowledged != flag_.attempt && member.compared_logins != flag_.attempt;
  });
  const std::vector<std::string> blockers = LoginBlockers(*members);
  if (!blockers.empty()) co_return Failed(InOneLine(blockers));
  co_return absl::OkStatus();
}

Future<void> Attempt::Commit() {
  const absl::Status go_on = Progress(Activity::kSwitching, 0);
  METASTORE_CO_CHECK(go_on);
  const auto control = co_await ReadControl(source_);
  METASTORE_CO_CHECK(control);
  if (control->marker.epoch != control_.marker.epoch) {
    co_return Failed("a dump was restored into the source meanwhile; start again");
  }
  if (options_.rehearse) co_return co_await EndRehearsal();
  if (!target_->CheckAlive()) co_return Failed("lost the target: " + target_->detail());
  METASTORE_CHECK(flag_.phase == MigrationPhase::kCopying && waiting_for_.empty());
  Reach(Stage::kCommitSent);
  const absl::Status committed = co_await SetPhase(MigrationPhase::kCompleted);
  pause_ = Now() - paused_at_;
  METASTORE_CO_CHECK(committed);
  watchdog_.Cancel();
  // If this fails, the first client that comes does it.
  (void)co_await Activate(target_, MarkerFor(flag_, op_->source(), control_.marker.epoch));
  co_return absl::OkStatus();
}

Future<MigrationPlan> PlanMigration(std::shared_ptr<Operator> op, Url target,
                                    MigrationOptions options) {
  return std::make_shared<Attempt>(std::move(op), std::move(target), std::move(options))->Plan();
}

Future<MigrationReport> RunMigration(std::shared_ptr<Operator> op, Url target,
                                     MigrationOptions options) {
  return std::make_shared<Attempt>(std::move(op), std::move(target), std::move(options))->Migrate();
}

}  // namespace metastore::internal
