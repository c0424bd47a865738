// One attempt, from the claim to the commit or the undoing. The only commit point is the
// compare-and-set that makes the source's flag COMPLETED; anyone may set FAILED before it.
#include <fmt/core.h>

#include <algorithm>

#include "core/path.h"
#include "core/text.h"
#include "migration/access.h"
#include "migration/audit.h"
#include "migration/blockers.h"
#include "migration/copier.h"
#include "migration/operator.h"
#include "migration/pulsar/pulsar.h"
#include "migration/recovery.h"
#include "migration/survey.h"

namespace metastore::internal {
namespace {

using std::chrono::milliseconds;

constexpr int kTriesAtTarget = 4;
// The pre-copy ends once a round has this little to do, or stops gaining on the writers.
constexpr std::size_t kLittleWork = 100;
constexpr int kMostRounds = 100;
constexpr Duration kLongestWaitForTwins = std::chrono::seconds(1);
// A step that makes no progress for this long, or for the timeout if that is longer, has failed.
constexpr Duration kLongestStall = std::chrono::seconds(60);
// After a request to stop, the step under way gets this long before its sessions are closed.
constexpr Duration kLongestStop = std::chrono::seconds(5);

class Attempt : public std::enable_shared_from_this<Attempt> {
 public:
  Attempt(std::shared_ptr<Operator> op, Url target, MigrationOptions options)
      : op_(std::move(op)),
        target_url_(std::move(target)),
        options_(std::move(options)),
        wake_(op_->loop()),
        watchdog_(op_->loop()),
        stall_(op_->loop()) {}

  Future<MigrationPlan> Plan() {
    const auto self = shared_from_this();
    absl::Status status = co_await Examine();
    if (flag_record_) {
      const absl::Status restored = co_await SetFlag(control_.flag);
      status.Update(restored);
    }
    (void)co_await Leave();
    if (ErrorOf(status) == Error::kMigrationFailed) {
      plan_.blockers.push_back(MessageOf(status));
    } else if (!status.ok()) {
      co_return status;
    }
    co_return plan_;
  }

  Future<MigrationReport> Migrate() {
    const auto self = shared_from_this();
    absl::Status status = co_await Examine();
    if (ErrorOf(status) == Error::kMigrationFailed &&
        control_.flag.phase == MigrationPhase::kCompleted && !options_.rehearse) {
      const auto finished = co_await Settle(op_, control_);
      if (finished.value_or(false) && control_.flag.target == target_url_.ToString()) {
        MigrationReport report = Report(MigrationPhase::kCompleted);
        report.audit = co_await AuditSource(&report);
        (void)co_await Leave();
        co_return report;
      }
    }
    if (status.ok() && !plan_.blockers.empty()) {
      status = Failed(Bullets(plan_.blockers) +
                      (plan_.notes.empty() ? "" : "\nnote: " + Bullets(plan_.notes)));
    }
    if (status.ok()) status = co_await Copy();
    if (status.ok()) status = co_await Commit();
    if (!status.ok()) status = co_await Undo(status);
    MigrationReport report =
        Report(options_.rehearse ? MigrationPhase::kNotStarted : MigrationPhase::kCompleted);
    if (status.ok() && !options_.rehearse) report.audit = co_await AuditSource(&report);
    (void)co_await Leave();
    if (!status.ok()) co_return Annotate(status, "cannot migrate to " + target_url_.ToString());
    co_return report;
  }

 private:
  Time Now() const { return op_->loop().Now(); }

  MigrationReport Report(MigrationPhase phase) const {
    return {phase,  target_url_.ToString(), copier_ ? copier_->CountRecords() : 0,
            pause_, flag_.excluded,         plan_.notes};
  }

  // Stopping.

  void Stop(const std::string& reason) {
    if (!stopped_.ok()) return;
    stopped_ = Failed(reason);
    wake_.Notify();
    stall_.After(kLongestStop, [this] { Abandon(); });
    // At once, since the step under way may be stuck on the target while writers wait.
    if (flag_record_) FailAttempt(source_, flag_.attempt, reason).Detach();
  }

  // A server can answer heartbeats and still turn a request away for ever. Closing its session is
  // what ends the retries. The target goes first, so that the source can still be told.
  void Abandon() {
    const std::shared_ptr<Session>& stuck = target_ && !target_->ended() ? target_ : source_;
    if (!stuck || stuck->ended()) return;
    stuck->Close().Detach();
    stall_.After(kLongestStop, [this] { Abandon(); });
  }

  void ExpectProgress() {
    const Duration limit = std::max(kLongestStall, 2 * op_->options().timeout);
    stall_.After(limit, [this, limit] {
      Stop(fmt::format("a store has kept turning requests away for {}, while {}; see its log",
                       FormatDuration(limit), step_));
      Abandon();
    });
  }

  std::uint64_t TotalOf(std::string_view step) const {
    if (step == "counting") return demands_.sequence_numbers;
    return step == "copying" || step == "verifying" || step == "auditing" ? plan_.records : 0;
  }

  absl::Status Progress(std::string_view step, std::uint64_t done) {
    if (stopped_.ok() || step == "cleaning up") ExpectProgress();
    const bool news = !step.empty() && (step != step_ || Now() >= next_progress_);
    if (news) step_ = step;
    if (news && options_.on_progress) {
      next_progress_ = Now() + milliseconds(50);
      const std::uint64_t total = TotalOf(step);
      const MigrationProgress progress{step, done, total == 0 ? 0 : std::max(total, done)};
      op_->callbacks()->Post([tell = options_.on_progress, progress] { tell(progress); });
    }
    // The claim may have run out while this process was suspended.
    if (!source_->CheckAlive()) return Failed("lost the source: " + source_->detail());
    return step == "cleaning up" ? absl::OkStatus() : stopped_;
  }

  Checkpoint AsCheckpoint() {
    return [this](std::string_view step, std::uint64_t done) { return Progress(step, done); };
  }

  Future<void> NoticeFailure(bool conflicted = false) {
    const auto self = shared_from_this();
    const auto control = co_await ReadControl(source_);
    // Before this attempt has a flag of its own, any change that it meets is meant for it.
    if (control.ok() && control->flag.phase == MigrationPhase::kFailed &&
        (control->flag.attempt == flag_.attempt || (conflicted && !flag_record_))) {
      Stop(control->flag.reason);
    }
    co_return absl::OkStatus();
  }

  // Planning.

  // Fills in the plan. kMigrationFailed is a blocker that rules out looking for more.
  Future<void> Examine() {
    subscriptions_.push_back(op_->stops().Add([this](const std::string& why) { Stop(why); }));
    if (options_.max_pause < milliseconds(1) || options_.max_pause > std::chrono::hours(24)) {
      co_return MakeError(Error::kInvalidArgument, "the longest pause must be from 1ms to 24h");
    }
    const std::string overlap = OverlapBlocker(op_->source(), target_url_);
    if (!overlap.empty()) co_return Failed(overlap);
    ExpectProgress();
    absl::Status status = co_await Claim();
    if (status.ok()) status = co_await ExamineRoots();
    if (status.ok()) status = co_await ExamineTarget();
    if (status.ok()) status = co_await Select();
    const bool probing = status.ok() && plan_.blockers.empty();
    if (probing) status = co_await StartProbe();
    if (status.ok()) status = co_await ExamineSource();
    if (status.ok()) status = co_await ExamineClients(probing);
    if (status.ok() && probing) {
      const bool imports = attendance_.has_brokers && target_->traits().imports_versions;
      status = co_await TryTarget(AsProspect(), demands_, imports, &plan_);
    }
    co_return stopped_.ok() ? status : stopped_;
  }

  void Block(const std::vector<std::string>& blockers) {
    plan_.blockers.insert(plan_.blockers.end(), blockers.begin(), blockers.end());
  }

  Prospect AsProspect() const {
    Prospect prospect;
    prospect.source = source_;
    prospect.target = target_;
    prospect.control = control_;
    prospect.options = options_;
    prospect.selection = selection_;
    return prospect;
  }

  Future<void> Claim() {
    const auto source = co_await op_->Dial(op_->source(), /*read_only=*/false);
    METASTORE_CO_CHECK(source);
    source_ = *source;
    subscriptions_.push_back(source_->OnChange([this] {
      if (!source_->ended()) return;
      // Without its claim this coordinator must not touch the target again.
      if (target_) target_->Close().Detach();
      Stop("lost the source: " + source_->detail());
    }));
    flag_.attempt = fmt::format("{:016x}", op_->loop().Random());
    Write claim =
        Write::Put(kClaimPath, Json(source_->member()).Set("attempt", flag_.attempt).Dump());
    claim.ephemeral = true;
    const auto claimed = co_await Swap(source_, std::nullopt, claim);
    if (ErrorOf(claimed) != Error::kBadVersion) METASTORE_CO_CHECK(claimed);
    const absl::Status marked = co_await pulsar::MarkIfStopped(source_);
    METASTORE_CO_CHECK(marked);
    auto control = co_await ReadControl(source_);
    METASTORE_CO_CHECK(control);
    if (!claimed.ok()) {
      co_return Failed(fmt::format(
          "another migration is under way, run by {}; wait for it or abort it. The claim of a "
          "coordinator that has died lapses within 10s",
          control->claim ? LabelOf(control->claim->value) : "a coordinator that has just left"));
    }
    if (control->flag.pending() && control->flag.ours()) {
      const std::string reason = "its coordinator died";
      control = co_await FailAttempt(source_, control->flag.attempt, reason);
      METASTORE_CO_CHECK(control);
    }
    control_ = *std::move(control);
    if (!control_.claim) co_return Failed("someone deleted the coordinator's claim");
    if (control_.flag.phase == MigrationPhase::kCompleted) {
      co_return Failed("the source has already moved to " + control_.flag.target);
    }
    if (control_.flag.pauses()) {
      co_return Failed("Pulsar is moving the source to " + control_.flag.target);
    }
    if (control_.marker.state == Marker::State::kProposed) {
      co_return Failed("the source is the target of a migration from " + control_.marker.source);
    }
    co_return stopped_;
  }

  Future<void> ExamineRoots() {
    if (!source_->traits().nested_roots) co_return absl::OkStatus();
    const auto moved = co_await MovedSubtrees::Read(source_, control_);
    METASTORE_CO_CHECK(moved);
    if (const absl::Status stale = moved->Admit(kFlagPath); !stale.ok()) {
      co_return Failed("the source lies in a store that has moved: " + MessageOf(stale));
    }
    const absl::Status told = co_await outer_roots_.Notify(op_);
    if (told.ok() || options_.ignore_outer_roots) co_return stopped_;
    plan_.blockers.push_back(fmt::format(
        "cannot look for clients of the roots around the source, nor warn later ones ({}); use a "
        "login that may write there, or if no client opens them, pass --ignore-outer-roots",
        MessageOf(told)));
    co_return stopped_;
  }

  // Copies of records that were open to all stay so, whoever the operator logs in as.
  Future<InheritAcls> ChooseAcls() {
    if (!KeepsRecordsToItself(target_url_, op_->options())) co_return InheritAcls::kNever;
    if (options_.drop_acls || target_url_.scheme != op_->source().scheme) {
      // The library's records are then closed too, so a client that is locked out fails its probe.
      co_return InheritAcls::kNever;
    }
    const auto open = co_await IsOpenToAll(source_);
    co_return open.value_or(false) ? InheritAcls::kAlways : InheritAcls::kNever;
  }

  Future<void> ExamineTarget() {
    const auto acls = co_await ChooseAcls();
    const auto target = co_await op_->Dial(target_url_, /*read_only=*/false, kTriesAtTarget, *acls);
    if (!target.ok()) {
      plan_.blockers.push_back(MessageOf(target.status()));
      co_return stopped_;
    }
    target_ = *target;
    if (source_->ended()) co_return stopped_;
    auto found = co_await ReadControl(target_);
    METASTORE_CO_CHECK(found);
    target_control_ = *std::move(found);
    auto blockers = co_await TargetBlockers(AsProspect(), target_control_);
    METASTORE_CO_CHECK(blockers);
    Block(*blockers);
    co_return stopped_;
  }

  Future<void> Select() {
    auto exclusions = co_await ResolveExclusions(source_, options_.exclude);
    METASTORE_CO_CHECK(exclusions);
    flag_.excluded = exclusions->names();
    selection_ = std::make_shared<const Selection>(*std::move(exclusions), source_->traits(),
                                                   target_ ? target_->traits() : Traits(),
                                                   control_.pulsar, options_);
    co_return absl::OkStatus();
  }

  Future<void> ExamineSource() {
    auto survey = co_await SurveySource(AsProspect(), AsCheckpoint());
    METASTORE_CO_CHECK(survey);
    Block(survey->plan.blockers);
    survey->plan.blockers = plan_.blockers;
    plan_ = std::move(survey->plan);
    demands_ = std::move(survey->demands);
    inner_roots_ = std::move(survey->inner_roots);
    const auto blockers = co_await LateBlockers();
    METASTORE_CO_CHECK(blockers);
    Block(*blockers);
    if (!selection_->places_for_pulsar()) co_return absl::OkStatus();
    const auto advice = co_await pulsar::Advice(source_);
    METASTORE_CO_CHECK(advice);
    plan_.notes.insert(plan_.notes.end(), advice->begin(), advice->end());
    co_return absl::OkStatus();
  }

  // Those that can arise at any time, so that the pause must look for them again.
  Future<std::vector<std::string>> LateBlockers() {
    absl::StatusOr<std::vector<std::string>> blockers = std::vector<std::string>();
    if (selection_->places_for_pulsar()) blockers = co_await pulsar::Blockers(source_);
    METASTORE_CO_CHECK(blockers);
    const auto outsiders = co_await outer_roots_.Blocker();
    METASTORE_CO_CHECK(outsiders);
    if (!outsiders->empty()) blockers->push_back(*outsiders);
    co_return blockers;
  }

  Future<void> StartProbe() {
    std::vector<Future<void>> arming;
    const auto watch = [&](std::string path, std::function<void(const Event&)> listener) {
      Promise<void> armed;
      arming.push_back(armed.future());
      subscriptions_.push_back(
          source_->Watch(std::move(path), std::move(listener), std::move(armed)));
    };
    watch(std::string(kMembersPath), [this](const Event&) { wake_.Notify(); });
    watch(kPulsarParticipants, [this](const Event&) { wake_.Notify(); });
    watch(control_.flag_path, [this](const Event&) { NoticeFailure().Detach(); });
    const absl::Status watching = co_await AllOf(std::move(arming));
    METASTORE_CO_CHECK(watching);

    flag_.target = target_url_.ToString();
    flag_.witness = MemberPath(target_->id());
    flag_.epoch = std::max(control_.marker.epoch, target_control_.marker.epoch) + 1;
    flag_.max_pause = options_.max_pause;
    probe_ends_ = Now() + std::min(options_.max_pause, op_->options().timeout);
    co_return co_await SetFlag(flag_);
  }

  Future<void> ExamineClients(bool probing) {
    std::vector<std::string> silent;
    if (probing) {
      // A client that has yet to connect gets longer than it would in the pause.
      auto waiting = co_await AwaitAnswers(std::max(probe_ends_, Now() + std::chrono::seconds(2)));
      METASTORE_CO_CHECK(waiting);
      silent = *std::move(waiting);
    }
    auto attendance = co_await TakeAttendance(AsProspect(), flag_.attempt, silent);
    METASTORE_CO_CHECK(attendance);
    attendance_ = *std::move(attendance);
    plan_.participants = attendance_.participants;
    Block(attendance_.blockers);
    if (attendance_.has_brokers && selection_->places_for_pulsar()) {
      Block(pulsar::TargetBlockers(target_url_, op_->options()));
    }
    co_return absl::OkStatus();
  }

  // Gives those who have not answered the flag by `deadline`.
  Future<std::vector<std::string>> AwaitAnswers(Time deadline) {
    while (stopped_.ok()) {
      auto waiting = co_await WaitingFor(source_, flag_, control_.pulsar);
      METASTORE_CO_CHECK(waiting);
      waiting_for_ = *waiting;
      if (waiting->empty() || Now() >= deadline) co_return waiting;
      ExpectProgress();
      (void)co_await wake_.Wait(std::min(deadline, Now() + kLongestStall / 2));
    }
    co_return stopped_;
  }

  Future<void> SetFlag(Flag flag) {
    Write write = Write::Put(control_.flag_path, flag.Serialize());
    const std::optional<Record> seen = flag_record_ ? flag_record_ : control_.flag_record;
    auto written = co_await Swap(source_, seen, write);
    if (written.ok()) flag_record_ = *written;
    if (ErrorOf(written) != Error::kBadVersion) co_return written.status();
    (void)co_await NoticeFailure(/*conflicted=*/true);
    co_return stopped_.ok() ? Failed("someone else changed the migration flag") : stopped_;
  }

  Future<void> SetPhase(MigrationPhase phase) {
    flag_.phase = phase;
    return stopped_.ok() ? SetFlag(flag_) : Future<void>::Ready(stopped_);
  }

  // Copying.

  Future<void> Copy() {
    if (control_.flag.phase == MigrationPhase::kFailed && control_.flag.target != flag_.target &&
        control_.flag.attempt != target_control_.marker.attempt) {
      (void)co_await Settle(op_, control_);
    }
    absl::Status status = co_await Propose();
    if (status.ok()) {
      status = co_await RaiseInnerEpochs(target_, inner_roots_, flag_.epoch,
                                         GuardOn(*target_, *proposal_));
    }
    if (status.ok() && !options_.offline) {
      status = co_await CatchUp();
      if (status.ok()) status = co_await copier_->SaveVersions();
      if (status.ok()) status = co_await CatchUp();
    }
    if (status.ok()) status = co_await PauseWriters();
    if (status.ok()) status = co_await SetPhase(MigrationPhase::kCopying);
    if (status.ok()) status = co_await CopyRemainder();
    if (status.ok()) status = co_await copier_->SaveVersions();
    co_return status;
  }

  Future<void> Propose() {
    Marker marker = MarkerFor(flag_, op_->source(), control_.marker.epoch);
    marker.state = Marker::State::kProposed;
    marker.epoch = target_control_.marker.epoch;
    Write write = Write::Put(kMarkerPath, marker.Serialize());
    const auto proposed = co_await Swap(target_, target_control_.marker_record, write);
    METASTORE_CO_CHECK(proposed);
    if (target_control_.marker.state != Marker::State::kProposed) {
      const absl::Status empty = co_await ConfirmEmpty();
      if (!empty.ok()) {
        write.value = target_control_.marker.Serialize();
        (void)co_await Swap(target_, *proposed, write);
        co_return empty;
      }
    }
    proposal_ = *proposed;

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
    setup.checkpoint = AsCheckpoint();
    copier_.emplace(setup);
    if (target_control_.marker.state == Marker::State::kActive) co_return absl::OkStatus();
    co_return co_await Wipe(target_, setup.guard, setup.checkpoint);
  }

  // The target took writes until it was proposed. Its own clients say when they have stopped.
  Future<void> ConfirmEmpty() {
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
    const auto occupied = co_await OccupancyBlocker(target_, target_control_.marker);
    METASTORE_CO_CHECK(occupied);
    if (!occupied->empty()) co_return Failed(*occupied);
    co_return absl::OkStatus();
  }

  Future<void> CatchUp() {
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

  Future<void> PauseWriters() {
    Progress("pausing", 0).IgnoreError();
    paused_at_ = Now();
    // With no one waiting, an offline copy may take as long as it needs.
    if (!options_.offline || !plan_.participants.empty()) {
      watchdog_.After(options_.max_pause, [this] {
        const std::string cause =
            waiting_for_.empty() ? "the copy needs longer, so raise --max-pause"
                                 : "no answer from " + Enumerate(waiting_for_, waiting_for_.size());
        Stop(fmt::format("writes were paused for {}: {}", FormatDuration(options_.max_pause),
                         cause));
      });
    }
    const absl::Status flagged = co_await SetPhase(MigrationPhase::kPreparation);
    METASTORE_CO_CHECK(flagged);
    const auto waiting = co_await AwaitAnswers(paused_at_ + 2 * options_.max_pause);
    METASTORE_CO_CHECK(waiting);
    if (waiting->empty()) co_return absl::OkStatus();
    co_return Failed("no answer from " + Enumerate(*waiting, waiting->size()));
  }

  // Ends with a round that finds the stores equal.
  Future<void> CopyRemainder() {
    const auto blockers = co_await LateBlockers();
    METASTORE_CO_CHECK(blockers);
    if (!blockers->empty()) co_return Failed(Bullets(*blockers));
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
      const std::set<std::string>& alone = copier_->without_twin();
      if (alone.empty() && std::exchange(recounted, true)) co_return absl::OkStatus();
      if (alone.empty()) {
        const auto complete = co_await copier_->Recount();
        if (!complete.ok() || *complete) co_return complete.status();
        continue;
      }
      // A session that has just ended may be swept a little later on another shard.
      if (!patience) patience = Now() + std::min(kLongestWaitForTwins, options_.max_pause / 4);
      if (Now() >= *patience) {
        co_return Failed(fmt::format(
            "no client re-created the ephemeral record {}{}; stop its owner, which does not take "
            "part",
            Quote(*alone.begin()),
            alone.size() > 1 ? fmt::format(" and {} more", FormatCount(alone.size() - 1)) : ""));
      }
      (void)co_await wake_.Wait(Now() + milliseconds(50));
    }
    co_return stopped_;
  }

  // Ending.

  Future<void> Commit() {
    const absl::Status go_on = Progress("switching", 0);
    METASTORE_CO_CHECK(go_on);
    const auto control = co_await ReadControl(source_);
    METASTORE_CO_CHECK(control);
    if (control->marker.epoch != control_.marker.epoch) {
      co_return Failed("a dump was restored into the source meanwhile; start again");
    }
    if (options_.rehearse) co_return co_await EndRehearsal();
    if (!target_->CheckAlive()) co_return Failed("lost the target: " + target_->detail());
    commit_sent_ = true;
    const absl::Status committed = co_await SetPhase(MigrationPhase::kCompleted);
    pause_ = Now() - paused_at_;
    METASTORE_CO_CHECK(committed);
    watchdog_.Cancel();
    // If this fails, the first client that comes does it.
    (void)co_await Activate(target_, MarkerFor(flag_, op_->source(), control_.marker.epoch));
    co_return absl::OkStatus();
  }

  Future<void> EndRehearsal() {
    Flag idle;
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

  Future<void> EmptyTarget() {
    if (copier_) (void)co_await copier_->ClearRoot();
    co_return co_await Vacate(target_, *proposal_, AsCheckpoint());
  }

  // Clients are at work on the target meanwhile.
  Future<void> AuditSource(MigrationReport* report) {
    copier_.reset();
    const absl::Status go_on = Progress("auditing", 0);
    METASTORE_CO_CHECK(go_on);
    const auto control = co_await ReadControl(source_);
    METASTORE_CO_CHECK(control);
    if (!target_) {
      const auto target = co_await op_->Dial(target_url_, /*read_only=*/true, kTriesAtTarget);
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
    audit.checkpoint = AsCheckpoint();
    auto paths = co_await LeftBehind(audit);
    if (paths.ok()) report->left_behind = *std::move(paths);
    co_return paths.status();
  }

  // Gives what to tell the operator: OK if the attempt committed after all.
  Future<void> Undo(absl::Status cause) {
    watchdog_.Cancel();
    ExpectProgress();
    if (!stopped_.ok()) cause = stopped_;
    if (!flag_record_) co_return cause;
    std::string reason = MessageOf(cause);
    if (!proposal_ && !attendance_.at_fault && stopped_.ok()) {
      const absl::Status restored = co_await SetFlag(control_.flag);
      if (restored.ok()) co_return Failed(reason);
    }
    auto control = co_await FailAttempt(source_, flag_.attempt, reason);
    if (!control.ok() && commit_sent_) control = co_await FailOnNewSession(reason);
    if (!control.ok()) {
      if (!commit_sent_) co_return Failed(reason);
      co_return MakeError(Error::kOutcomeUnknown,
                          reason + "; the commit was not answered, so see `migrate status`");
    }
    if (control->flag.phase == MigrationPhase::kCompleted &&
        control->flag.attempt == flag_.attempt) {
      (void)co_await Settle(op_, *control);
      co_return absl::OkStatus();
    }
    if (!proposal_) co_return Failed(reason);
    if (attendance_.has_brokers) reason += "; restart Pulsar's brokers before the next attempt";
    const absl::Status vacated = co_await EmptyTarget();
    if (vacated.ok()) co_return Failed(reason);
    co_return Failed(reason + "; the target keeps its partial copy until the next attempt");
  }

  Future<Control> FailOnNewSession(std::string reason) {
    const auto source = co_await op_->Dial(op_->source(), /*read_only=*/false);
    METASTORE_CO_CHECK(source);
    const SessionScope scope(*source);
    co_return co_await FailAttempt(*source, flag_.attempt, reason);
  }

  // The claim goes last, and before the caller hears, so that the next attempt can start at once.
  Future<void> Leave() {
    watchdog_.Cancel();
    stall_.Cancel();
    subscriptions_.clear();
    (void)co_await outer_roots_.Close();
    if (target_) (void)co_await target_->Close();
    if (source_) (void)co_await source_->Close();
    co_return absl::OkStatus();
  }

  const std::shared_ptr<Operator> op_;
  const Url target_url_;
  const MigrationOptions options_;
  Signal wake_;
  Timer watchdog_;
  Timer stall_;
  std::vector<Subscription> subscriptions_;
  absl::Status stopped_;
  std::string_view step_ = "planning";
  Time next_progress_;

  std::shared_ptr<Session> source_;
  std::shared_ptr<Session> target_;
  // Both stores' records, as this attempt found them.
  Control control_;
  Control target_control_;
  MigrationPlan plan_;
  Time probe_ends_;
  OuterRoots outer_roots_;
  std::shared_ptr<const Selection> selection_;
  Demands demands_;
  InnerEpochs inner_roots_;
  Attendance attendance_;

  Flag flag_;
  // The flag and the marker, once this attempt has written them.
  std::optional<Record> flag_record_;
  std::optional<Record> proposal_;
  std::optional<Copier> copier_;
  std::vector<std::string> waiting_for_;
  Time paused_at_;
  Duration pause_{};
  bool commit_sent_ = false;
};

}  // namespace

Future<MigrationPlan> PlanMigration(std::shared_ptr<Operator> op, Url target,
                                    MigrationOptions options) {
  return std::make_shared<Attempt>(std::move(op), std::move(target), std::move(options))->Plan();
}

Future<MigrationReport> RunMigration(std::shared_ptr<Operator> op, Url target,
                                     MigrationOptions options) {
  return std::make_shared<Attempt>(std::move(op), std::move(target), std::move(options))->Migrate();
}

}  // namespace metastore::internal
