// The checks that a plan and a migration share, so that "go" means that the move will run.
#include <fmt/core.h>

#include <algorithm>

#include "core/capabilities.h"
#include "core/path.h"
#include "migration/coordinator/access.h"
#include "migration/coordinator/ancestry.h"
#include "migration/coordinator/attempt.h"
#include "migration/coordinator/recovery.h"
#include "migration/pulsar/pulsar.h"

namespace metastore::internal {
namespace {

constexpr int kTriesAtTarget = 4;

absl::Status AlreadyMoved(const Flag& flag, const MigrationOptions& options) {
  return Failed(fmt::format(
      "the source has already moved to {}{}", flag.target,
      options.replace ? "; if that is where it should be, the move is done, so go on with `migrate "
                        "retire`. To go back from there, give --store the URL of the store in "
                        "service, which `metastore info` shows, and --to that of the old one"
                      : ""));
}

}  // namespace

Future<MigrationPlan> Attempt::Plan() {
  const auto self = shared_from_this();
  only_plans_ = true;
  absl::Status status = co_await Examine();
  if (stage_ == Stage::kFlagged) {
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

// Fills in the plan. kMigrationFailed is a blocker that rules out looking for more.
Future<void> Attempt::Examine() {
  subscriptions_.push_back(op_->stops().Add([this](const std::string& why) { Stop(why); }));
  if (options_.max_pause < milliseconds(1) || options_.max_pause > std::chrono::hours(24)) {
    co_return MakeError(Error::kInvalidArgument, "the longest pause must be from 1ms to 24h");
  }
  const std::string overlap = OverlapBlocker(op_->source(), target_url_, options_);
  if (!overlap.empty()) co_return Failed(overlap);
  ExpectProgress();
  absl::Status status = co_await Claim();
  if (status.ok()) status = co_await ExamineRoots();
  if (status.ok() && options_.replace) status = co_await ExamineAncestry();
  if (status.ok()) status = co_await ExamineTarget();
  if (status.ok()) status = co_await Select();
  const bool probing = status.ok() && plan_.blockers.empty();
  if (probing) status = co_await StartProbe();
  if (status.ok()) status = co_await ExamineSource();
  if (status.ok() && probing && way_back_) status = co_await ExamineOldStore();
  if (status.ok()) status = co_await ExamineClients(probing);
  const bool writable = !way_back_ || !way_back_->sealed;
  if (status.ok() && writable && MindsLogins() && plan_.blockers.empty()) {
    status = co_await ExamineLogins();
  }
  if (status.ok() && writable && probing) {
    const bool imports = attendance_.has_brokers && target_->traits().imports_versions;
    status = co_await TryTarget(AsProspect(), demands_, imports, &plan_);
  }
  co_return stopped_.ok() ? status : stopped_;
}

void Attempt::Block(const std::vector<std::string>& blockers) {
  plan_.blockers.insert(plan_.blockers.end(), blockers.begin(), blockers.end());
}

Prospect Attempt::AsProspect() const {
  Prospect prospect;
  prospect.source = source_;
  prospect.target = target_;
  prospect.control = control_;
  prospect.options = options_;
  prospect.selection = selection_;
  prospect.sealed = way_back_ && way_back_->sealed;
  prospect.replaces_root = way_back_ && way_back_->outdated_root;
  return prospect;
}

Future<void> Attempt::Claim() {
  const auto source = co_await op_->Dial(op_->source(), /*read_only=*/false);
  if (ErrorOf(source) == Error::kOverloaded) {
    co_return Failed(MessageOf(source.status()) +
                     "; a move writes a few records in its source, so make room there first");
  }
  METASTORE_CO_CHECK(source);
  source_ = *source;
  subscriptions_.push_back(source_->OnChange([this] {
    if (!source_->ended()) return;
    // Without its claim this coordinator must not touch the target again.
    if (target_) target_->Close().Detach();
    Stop("lost the source: " + source_->detail());
  }));
  // So that no write of the flag can land once the next coordinator has shut this one out.
  if (source_->traits().fences) {
    const absl::Status contained = co_await retrying::Call(source_, &Backend::ContainWrites, true);
    METASTORE_CO_CHECK(contained);
  }
  flag_.attempt = fmt::format("{:016x}", op_->loop().Random());
  Write claim =
      Write::Put(kClaimPath, Json(source_->member()).Set("attempt", flag_.attempt).Dump());
  claim.ephemeral = true;
  const auto claimed = co_await Swap(source_, std::nullopt, claim);
  // A sealed store takes no claim.
  if (ErrorOf(claimed) == Error::kPermissionDenied) {
    const auto seen = co_await ReadControl(source_);
    if (seen.ok() && seen->flag.phase == MigrationPhase::kCompleted) {
      co_return AlreadyMoved(seen->flag, options_);
    }
  }
  if (ErrorOf(claimed) != Error::kBadVersion) METASTORE_CO_CHECK(claimed);
  const absl::Status marked = co_await pulsar::MarkIfStopped(source_);
  METASTORE_CO_CHECK(marked);
  auto control = co_await ReadControl(source_);
  METASTORE_CO_CHECK(control);
  if (!claimed.ok() && control->flag.phase == MigrationPhase::kCompleted) {
    co_return AlreadyMoved(control->flag, options_);
  }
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
    co_return AlreadyMoved(control_.flag, options_);
  }
  if (control_.flag.pauses()) {
    co_return Failed("Pulsar is moving the source to " + control_.flag.target);
  }
  if (control_.marker.state == Marker::State::kProposed) {
    co_return Failed("the source is the target of a migration from " + control_.marker.source);
  }
  co_return stopped_;
}

Future<void> Attempt::ExamineRoots() {
  if (!source_->traits().nested_roots) co_return absl::OkStatus();
  const auto moved = co_await MovedSubtrees::Read(source_, control_);
  METASTORE_CO_CHECK(moved);
  if (const std::string* news = moved->NewsOf(kFlagPath)) {
    co_return Failed("the source is part of another store: " + *news);
  }
  const absl::Status told = co_await outer_roots_.Notify(op_);
  if (told.ok()) co_return stopped_;
  if (options_.ignore_outer_roots) {
    plan_.notes.push_back("clients of a root around the source go unseen: " + MessageOf(told));
    co_return stopped_;
  }
  const bool passing = IsTransient(told) || ErrorOf(told) == Error::kTimeout;
  plan_.blockers.push_back(fmt::format(
      "cannot look for clients of the roots around the source, nor warn later ones ({}); {}",
      MessageOf(told),
      passing ? "that takes another connection for each of them, so mend that cause and try again"
              : "use a login that may write there, or if no client opens them, pass "
                "--ignore-outer-roots"));
  co_return stopped_;
}

Future<void> Attempt::ExamineTarget() {
  const auto acls = co_await ChooseAclsOfCopies(op_, source_, target_url_, options_);
  if (!acls.ok()) {
    plan_.blockers.push_back(MessageOf(acls.status()));
    co_return stopped_;
  }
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
  if (way_back_ && target_control_.flag.attempt != way_back_->left_by) {
    co_return Failed("the target's flag has changed meanwhile; start again");
  }
  auto blockers = co_await TargetBlockers(AsProspect(), target_control_);
  METASTORE_CO_CHECK(blockers);
  Block(*blockers);
  const bool have_lists = source_->traits().access_lists && target_->traits().access_lists;
  // A store that still forwards must go on admitting every client that it has admitted.
  if (have_lists && !options_.drop_acls && !way_back_ && plan_.blockers.empty()) {
    ListCopier lists(source_, target_);
    const absl::Status copied = co_await lists.CopyOwnList();
    METASTORE_CO_CHECK(copied);
  }
  co_return stopped_;
}

Future<void> Attempt::Select() {
  auto exclusions = co_await ResolveExclusions(source_, options_.exclude);
  METASTORE_CO_CHECK(exclusions);
  if (way_back_ && target_) {
    const auto names = co_await InheritExclusions(*exclusions);
    METASTORE_CO_CHECK(names);
    exclusions = Exclusions(*names);
  }
  flag_.excluded = exclusions->names();
  selection_ = std::make_shared<const Selection>(*std::move(exclusions), source_->traits(),
                                                 target_ ? target_->traits() : Traits(),
                                                 control_.pulsar, options_);
  co_return absl::OkStatus();
}

Future<void> Attempt::ExamineSource() {
  auto survey = co_await SurveySource(AsProspect(), AsCheckpoint());
  METASTORE_CO_CHECK(survey);
  Block(survey->plan.blockers);
  survey->plan.blockers = plan_.blockers;
  survey->plan.notes.insert(survey->plan.notes.end(), plan_.notes.begin(), plan_.notes.end());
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
Future<std::vector<std::string>> Attempt::LateBlockers() {
  absl::StatusOr<std::vector<std::string>> blockers = std::vector<std::string>();
  if (selection_->places_for_pulsar()) blockers = co_await pulsar::Blockers(source_);
  if (way_back_) blockers = co_await LateBlockersOfWayBack();
  METASTORE_CO_CHECK(blockers);
  const auto outsiders = co_await outer_roots_.Blocker();
  METASTORE_CO_CHECK(outsiders);
  if (!outsiders->empty()) blockers->push_back(*outsiders);
  co_return blockers;
}

Future<void> Attempt::StartProbe() {
  std::vector<Future<void>> arming;
  const auto watch = [&](std::string path, std::function<void(const Event&)> listener) {
    Promise<void> armed;
    arming.push_back(armed.future());
    subscriptions_.push_back(
        source_->Watch(std::move(path), std::move(listener), std::move(armed)));
  };
  watch(std::string(kMembersPath), [this](const Event&) { wake_.Notify(); });
  watch(kPulsarParticipants, [this](const Event&) { wake_.Notify(); });
  watch(control_.flag_path, [this](const Event&) { StopIfFailed().Detach(); });
  const absl::Status watching = co_await AllOf(std::move(arming));
  METASTORE_CO_CHECK(watching);

  flag_.target = target_url_.ToString();
  flag_.witness = MemberPath(target_->id());
  flag_.epoch = EpochOfMove(control_, target_control_);
  flag_.max_pause = options_.max_pause;
  flag_.lacks = NamesOf(LackedByTarget(AsProspect()));
  const auto last_move = co_await LastMoveInto(source_);
  METASTORE_CO_CHECK(last_move);
  BeginHistory(*last_move);
  probe_ends_ = Now() + std::min(options_.max_pause, op_->options().timeout);
  co_return co_await SetFlag(flag_);
}

Future<void> Attempt::ExamineClients(bool probing) {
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
  plan_.notes.insert(plan_.notes.end(), attendance_.notes.begin(), attendance_.notes.end());
  if (attendance_.has_brokers && selection_->places_for_pulsar()) {
    Block(pulsar::TargetBlockers(target_url_, op_->options()));
  }
  co_return absl::OkStatus();
}

bool Attempt::MindsLogins() const {
  return demands_.lists || (way_back_ && !way_back_->list_samples.empty());
}

// Under the source's lists, a client keeps its rights only if the target knows it as the source
// does. Under the target's own, it can only try.
Future<void> Attempt::ExamineLogins() {
  flag_.keeps_lists = demands_.lists != nullptr;
  if (way_back_) flag_.list_samples = way_back_->list_samples;
  const absl::Status asked = co_await SetFlag(flag_);
  METASTORE_CO_CHECK(asked);
  const auto answered = [this](const Member& member) {
    return member.is_operator || member.compared_logins == flag_.attempt;
  };
  const Duration patience = std::min(options_.max_pause, op_->options().timeout);
  const Time deadline = Now() + std::max<Duration>(patience, std::chrono::seconds(2));
  while (stopped_.ok()) {
    const auto members = co_await ReadMembers(source_);
    METASTORE_CO_CHECK(members);
    if (std::ranges::all_of(*members, answered) || Now() >= deadline) {
      Block(LoginBlockers(*members));
      attendance_.at_fault = !plan_.blockers.empty();
      break;
    }
    ExpectProgress();
    (void)co_await wake_.Wait(std::min(deadline, Now() + std::chrono::seconds(1)));
  }
  co_return stopped_;
}

std::vector<std::string> Attempt::LoginBlockers(const std::vector<Member>& members) const {
  std::vector<std::string> blockers;
  for (const Member& member : members) {
    if (member.is_operator) continue;
    if (member.compared_logins != flag_.attempt) {
      blockers.push_back(fmt::format(
          "{} has not compared its logins in the two stores, so the access lists could lock it "
          "out; upgrade or stop it{}",
          member.label, demands_.lists ? ", or pass --drop-acls" : ""));
    } else if (!member.login_problem.empty()) {
      blockers.push_back(fmt::format("{} cannot use the target: {}; mend its credentials",
                                     member.label, member.login_problem));
    }
  }
  return blockers;
}

}  // namespace metastore::internal
