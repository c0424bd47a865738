// What every step of an attempt relies on: progress, stopping, and the flag.
#include "migration/coordinator/attempt.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "core/text.h"
#include "core/wall_clock.h"
#include "migration/coordinator/recovery.h"

namespace metastore::internal {
namespace {

// A step that makes no progress for this long, or for the timeout if that is longer, has failed.
constexpr Duration kLongestStall = std::chrono::seconds(60);
// After a request to stop, the step under way gets this long before its sessions are closed.
constexpr Duration kLongestStop = std::chrono::seconds(5);

std::string_view NameOf(Activity activity) {
  constexpr std::array kNames{"",         "planning", "copying",   "verifying", "catching up",
                              "counting", "pausing",  "switching", "auditing",  "cleaning up"};
  return kNames.at(static_cast<std::size_t>(activity));
}

}  // namespace

Attempt::Attempt(std::shared_ptr<Operator> op, Url target, MigrationOptions options)
    : op_(std::move(op)),
      target_url_(std::move(target)),
      options_(std::move(options)),
      started_(TimeOfDay(op_->loop())),
      wake_(op_->loop()),
      watchdog_(op_->loop()),
      stall_(op_->loop()) {}

void Attempt::Reach(Stage next) {
  AssertOnLoop(op_->loop());
  METASTORE_CHECK(static_cast<int>(next) == static_cast<int>(stage_) + 1);
  METASTORE_CHECK(flag_record_ && proposal_.has_value() == (next >= Stage::kProposed));
  stage_ = next;
}

void Attempt::Stop(const std::string& reason) {
  if (!stopped_.ok()) return;
  stopped_ = Failed(reason);
  wake_.Notify();
  stall_.After(kLongestStop, [this] { Abandon(); });
  // At once, since the step under way may be stuck on the target while writers wait.
  if (stage_ >= Stage::kFlagged) FailAttempt(source_, flag_.attempt, reason).Detach();
}

// A server can answer heartbeats and still turn a request away for ever. Closing its session is
// what ends the retries. The target goes first, so that the source can still be told.
void Attempt::Abandon() {
  const std::shared_ptr<Session>& stuck = target_ && !target_->ended() ? target_ : source_;
  if (!stuck || stuck->ended()) return;
  stuck->Close().Detach();
  stall_.After(kLongestStop, [this] { Abandon(); });
}

void Attempt::ExpectProgress() {
  const Duration limit = std::max(kLongestStall, 2 * op_->options().timeout);
  stall_.After(limit, [this, limit] {
    Stop(fmt::format("a store has kept turning requests away for {}, while {}; see its log",
                     FormatDuration(limit), NameOf(activity_)));
    Abandon();
  });
}

std::uint64_t Attempt::TotalOf(Activity activity) const {
  if (activity == Activity::kCounting) return demands_.sequence_numbers;
  return activity == Activity::kCopying || activity == Activity::kVerifying ||
                 activity == Activity::kAuditing
             ? plan_.records
             : 0;
}

absl::Status Attempt::Progress(Activity activity, std::uint64_t done) {
  if (stopped_.ok() || activity == Activity::kCleaningUp) ExpectProgress();
  const bool news =
      activity != Activity::kUnchanged && (activity != activity_ || Now() >= next_progress_);
  if (news) activity_ = activity;
  if (news && options_.on_progress) {
    next_progress_ = Now() + milliseconds(50);
    const std::uint64_t total = TotalOf(activity);
    const MigrationProgress progress{NameOf(activity), done,
                                     total == 0 ? 0 : std::max(total, done)};
    op_->callbacks()->Post([tell = options_.on_progress, progress] { tell(progress); });
  }
  // The claim may have run out while this process was suspended.
  if (!source_->CheckAlive()) return Failed("lost the source: " + source_->detail());
  return activity == Activity::kCleaningUp ? absl::OkStatus() : stopped_;
}

Checkpoint Attempt::AsCheckpoint() {
  return [this](Activity activity, std::uint64_t done) { return Progress(activity, done); };
}

Future<void> Attempt::StopIfFailed(bool conflicted) {
  const auto self = shared_from_this();
  const auto control = co_await ReadControl(source_);
  // Before this attempt has a flag of its own, any change that it meets is meant for it.
  if (control.ok() && control->flag.phase == MigrationPhase::kFailed &&
      (control->flag.attempt == flag_.attempt || (conflicted && stage_ == Stage::kExamining))) {
    Stop(control->flag.reason);
  }
  co_return absl::OkStatus();
}

// Gives those who have not answered the flag by `deadline`.
Future<std::vector<std::string>> Attempt::AwaitAnswers(Time deadline) {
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

Future<void> Attempt::SetFlag(Flag flag) {
  // An earlier coordinator may have a write of the flag on its way.
  if (stage_ == Stage::kExamining) {
    const absl::Status shut_out = co_await ShutOutFormerMembers(source_);
    METASTORE_CO_CHECK(shut_out);
  }
  Write write = Write::Put(control_.flag_path, flag.Serialize());
  const std::optional<Record> seen = flag_record_ ? flag_record_ : control_.flag_record;
  auto written = co_await Swap(source_, seen, write);
  if (written.ok()) flag_record_ = *written;
  if (written.ok() && stage_ == Stage::kExamining) Reach(Stage::kFlagged);
  if (ErrorOf(written) != Error::kBadVersion) co_return written.status();
  (void)co_await StopIfFailed(/*conflicted=*/true);
  co_return stopped_.ok() ? Failed("someone else changed the migration flag") : stopped_;
}

Future<void> Attempt::SetPhase(MigrationPhase phase) {
  flag_.phase = phase;
  const bool ends = phase == MigrationPhase::kCompleted;
  flag_.history.Note(flag_.attempt, phase,
                     ends ? std::optional(TimeOfDay(op_->loop())) : std::nullopt);
  return stopped_.ok() ? SetFlag(flag_) : Future<void>::Ready(stopped_);
}

void Attempt::BeginHistory(const std::string& last_move) {
  flag_.history = control_.flag.history;
  if (last_move.empty()) flag_.history.moves.clear();
  // A move by release 0.1.0 is not in the history yet.
  flag_.history.Arrive(last_move, control_.marker.epoch);
  if (only_plans_) return;
  History::Run run;
  run.attempt = flag_.attempt;
  run.source = op_->source().ToString();
  run.target = flag_.target;
  run.by = fmt::format("{}, {}", UserName(), LabelOf(source_->member().Dump()));
  run.started = started_;
  flag_.history.Begin(std::move(run));
}

// Whoever has failed the attempt wrote no end, and a client of release 0.1.0 drops the history.
Future<void> Attempt::RecordFailure(Control failed) {
  Flag& flag = failed.flag;
  if (flag.attempt != flag_.attempt || flag.phase != MigrationPhase::kFailed) {
    co_return absl::OkStatus();
  }
  flag.history = flag_.history;
  flag.history.Note(flag.attempt, flag.phase, TimeOfDay(op_->loop()));
  Write write = Write::Put(failed.flag_path, flag.Serialize());
  const auto written = co_await Swap(source_, failed.flag_record, write);
  co_return written.status();
}

// The claim goes last, and before the caller hears, so that the next attempt can start at once.
Future<void> Attempt::Leave() {
  watchdog_.Cancel();
  stall_.Cancel();
  subscriptions_.clear();
  (void)co_await outer_roots_.Close();
  if (target_) (void)co_await target_->Close();
  if (source_) (void)co_await source_->Close();
  co_return absl::OkStatus();
}

}  // namespace metastore::internal
