#include "migration/client/participant.h"

#include <fmt/core.h>

#include "core/text.h"
#include "migration/acls/admission.h"
#include "migration/selection.h"

namespace metastore::internal {
namespace {

constexpr int kTriesBeforeReport = 3;

absl::Status Withdrawn() { return MakeError(Error::kCancelled, "the attempt is over"); }

}  // namespace

void Participant::Become(State next) {
  AssertOnLoop(*core_->loop());
  METASTORE_CHECK(next == State::kOver || static_cast<int>(next) == static_cast<int>(state_) + 1);
  state_ = next;
}

// On a source with fences, an unfenced write can land after its session has ended, and any write
// can land after its caller gave it up. Neither may happen after the final check. Containing writes
// prevents both but is slow, so we do it only while an attempt is under way.
void Participant::ContainWrites(bool contain) {
  if (!source_ || !source_->session->traits().fences) return;
  source_->session->Call(&Backend::ContainWrites, contain).Detach();
}

void Participant::KeepLists() {
  if (source_ && !std::exchange(keeps_lists_, true)) wake_.Notify();
}

void Participant::TryLogins(const std::vector<std::string>& list_samples) {
  if (source_ && std::exchange(list_samples_, list_samples).empty()) wake_.Notify();
}

void Participant::CopyEarly(bool minds_acls) {
  minds_acls_ = minds_acls;
  if (source_ && !std::exchange(may_copy_early_, true)) wake_.Notify();
}

void Participant::Prepare() {
  METASTORE_CHECK(source_ && core_->paused());
  if (state_ != State::kProbing) return;
  Become(State::kPaused);
  wake_.Notify();
}

void Participant::Withdraw() {
  if (over()) return;
  const bool was_bound = bound();
  Become(State::kOver);
  wake_.Notify();
  ContainWrites(false);
  if (was_bound) core_->BindTenure(nullptr);
  if (session_) session_->Close().Detach();
}

std::shared_ptr<WatchedSession> Participant::HandOver() {
  const bool complete =
      state_ == State::kPrepared && session_->CheckAlive() && source_->session->CheckAlive();
  Become(State::kOver);
  wake_.Notify();
  if (complete) return target_;
  // The tenure stays bound to the closed session. The data has moved without our records, so the
  // locks must not count as held again in the moment before the source session ends.
  if (session_) session_->Close().Detach();
  return nullptr;
}

Background Participant::Run() {
  const auto self = shared_from_this();
  ContainWrites(true);
  Backoff backoff(kConnectRetry);
  for (int tries = 1; !over() && !core_->closed(); ++tries) {
    absl::Status status = co_await OpenTarget();
    const bool reached = status.ok();
    if (reached) status = co_await FollowTarget();
    if (over()) break;
    if (session_) session_->Close().Detach();
    const bool hopeless = !reached && (!IsTransient(status) || tries == kTriesBeforeReport);
    // Once copying has begun, we cannot try again on another target session. The server deletes the
    // ephemeral copies with the session that was just closed, and the coordinator may already have
    // seen them, and so commit without them. Report the failure instead, and DualStore gives up.
    // Nor can we while an early copy may be on its way, since it could land after the final check.
    const bool writing = early_ == Early::kWriting;
    if (bound() || writing || (hopeless && state_ == State::kPaused && flag_.ours())) {
      broken_ = Annotate(status, "cannot prepare " + flag_.target);
      changed_();
      if (writing && !over()) (void)co_await ReportProbe(MessageOf(status));
      break;
    }
    if (hopeless) (void)co_await ReportProbe(MessageOf(status));
    // The end of the session just closed wakes this too. Only a new state cuts the wait short.
    const Time until = core_->loop()->Now() + backoff.Next(*core_->loop());
    const State state = state_;
    absl::Status woken;
    while (woken.ok() && state_ == state && !over()) woken = co_await wake_.Wait(until);
  }
}

Future<void> Participant::OpenTarget() {
  const absl::StatusOr<Url> url = Url::Parse(flag_.target);
  METASTORE_CO_CHECK(url);
  early_ = Early::kNothing;
  early_copies_.clear();
  reported_logins_ = false;
  session_ = core_->NewSession(*url, /*read_only=*/source_ == nullptr);
  auto opening = WatchedSession::Open(session_, [weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->wake_.Notify();
  });
  const auto target = co_await opening;
  METASTORE_CO_CHECK(target);
  target_ = *target;
  if (!source_ || flag_.witness.empty()) co_return absl::OkStatus();
  const absl::Status announced = co_await session_->UpdateMemberRecord("guest", true);
  METASTORE_CO_CHECK(announced);
  const auto witness = co_await retrying::Read(session_, flag_.witness);
  METASTORE_CO_CHECK(witness);
  if (*witness) co_return absl::OkStatus();
  co_return MakeError(Error::kInvalidArgument,
                      "from this client, the URL leads to another store than the coordinator's");
}

// While the target session lives: acknowledges once Prepare has been called, and watches the
// target's marker for the commit.
Future<void> Participant::FollowTarget() {
  if (state_ == State::kProbing) (void)co_await ReportProbe("");
  while (!over()) {
    if ((keeps_lists_ || !list_samples_.empty()) && !reported_logins_) {
      const absl::Status status = co_await ReportLogins();
      METASTORE_CO_CHECK(status);
      continue;
    }
    if (may_copy_early_ && early_ == Early::kNothing) {
      const absl::Status status = co_await MakeEarlyCopies();
      METASTORE_CO_CHECK(status);
    }
    if (state_ == State::kPaused) {
      const absl::Status status = co_await Acknowledge();
      METASTORE_CO_CHECK(status);
    }
    // The source may be shut down before this client has read the commit there.
    const auto control = co_await ReadControl(session_);
    METASTORE_CO_CHECK(control);
    const Marker& marker = control->marker;
    if (!over() && flag_.ours() && marker.attempt == flag_.attempt &&
        marker.state == Marker::State::kActive) {
      committed_ = marker;
      changed_();
    }
    if (!over()) (void)co_await wake_.Wait();
  }
  co_return Withdrawn();
}

Future<void> Participant::ReportProbe(std::string problem) {
  if (!source_ || !flag_.ours()) return Succeeded();
  Json probe = Json::Object().Set("attempt", flag_.attempt);
  if (problem.empty()) {
    probe.Set("copied", early_ == Early::kDone);
  } else {
    probe.Set("problem", std::move(problem));
  }
  return source_->session->UpdateMemberRecord("probe", std::move(probe));
}

// The coordinator goes on only if this reports no problem.
Future<void> Participant::ReportLogins() {
  Future<void> checking = keeps_lists_ ? CheckSameLogins(source_->session, session_)
                                       : CheckAdmitted(session_, list_samples_);
  const absl::Status enough = co_await checking;
  if (over()) co_return Withdrawn();
  if (session_->ended()) co_return MakeError(Error::kUnavailable, "lost the target");
  Json report = Json::Object().Set("attempt", flag_.attempt);
  if (!enough.ok()) report.Set("problem", MessageOf(enough));
  reported_logins_ = true;
  co_return co_await source_->session->UpdateMemberRecord("logins", report);
}

// Locks do not rest on these copies until Acknowledge has compared them with their originals.
Future<void> Participant::MakeEarlyCopies() {
  Json owner(fmt::format("{:016x}", source_->session->id()));
  const absl::Status named = co_await session_->UpdateMemberRecord("guestOf", owner);
  METASTORE_CO_CHECK(named);
  if (state_ != State::kProbing) {
    early_ = Early::kDone;
    co_return absl::OkStatus();
  }
  auto originals = co_await core_->dispatcher().ephemerals()->Collect(source_->session);
  METASTORE_CO_CHECK(originals);
  // Only the coordinator deletes a copy that is outdated, and it does not look at these paths.
  const Exclusions excluded(flag_.excluded);
  std::erase_if(*originals, [&](const Entry& original) {
    return !IsData(original.path) || excluded.Find(original.path) != nullptr;
  });
  Result<ListsByPath> lists = ListsByPath();
  if (keeps_lists_) {
    lists = co_await ReadListsOf(source_->session, &*originals);
  } else if (minds_acls_) {
    originals = co_await KeepOpen(source_->session, *std::move(originals));
  }
  METASTORE_CO_CHECK(lists);
  METASTORE_CO_CHECK(originals);
  if (over()) co_return Withdrawn();
  early_ = Early::kWriting;
  const absl::Status placed = co_await CreateParents(source_->session, session_, &*lists);
  METASTORE_CO_CHECK(placed);
  auto copies = co_await CopyEphemeralsEarly(session_, *std::move(originals), &*lists);
  METASTORE_CO_CHECK(copies);
  early_copies_ = *std::move(copies);
  early_ = Early::kDone;
  if (state_ == State::kProbing) (void)co_await ReportProbe("");
  co_return absl::OkStatus();
}

Future<void> Participant::Acknowledge() {
  (void)co_await core_->dispatcher().Shut();
  if (over() || source_->session->ended()) co_return Withdrawn();
  Become(State::kCopying);
  core_->BindTenure(session_);
  auto originals = co_await core_->dispatcher().ephemerals()->Collect(source_->session);
  METASTORE_CO_CHECK(originals);
  // Others go on using an excluded subtree in the source, so a lock there must not exist in both.
  const Exclusions excluded(flag_.excluded);
  for (const Entry& original : *originals) {
    if (excluded.Find(original.path) == nullptr) continue;
    co_return MakeError(Error::kMigrationFailed,
                        fmt::format("it holds {}, which is excluded", Quote(original.path)));
  }
  Result<ListsByPath> lists = ListsByPath();
  if (keeps_lists_) lists = co_await ReadListsOf(source_->session, &*originals);
  METASTORE_CO_CHECK(lists);
  const absl::Status placed = co_await CreateParents(source_->session, session_, &*lists);
  METASTORE_CO_CHECK(placed);
  const absl::Status created =
      co_await CopyEphemerals(source_->session, session_, *std::move(originals), &*lists,
                              std::move(early_copies_), !flag_.ours());
  METASTORE_CO_CHECK(created);
  if (over()) co_return Withdrawn();
  Become(State::kPrepared);

  if (flag_.ours()) {
    Json attempt(flag_.attempt);
    const absl::Status announced =
        co_await source_->session->UpdateMemberRecord("acknowledged", attempt);
    METASTORE_CO_CHECK(announced);
  }
  // Pulsar's coordinator takes the deletion of this entry for an acknowledgement.
  while (source_->pulsar_entry && !over()) {
    Write write = Write::Delete(*source_->pulsar_entry);
    const auto deleted = co_await retrying::Commit(source_->session, write);
    if (ErrorOf(deleted) == Error::kOutcomeUnknown) continue;
    if (ErrorOf(deleted) != Error::kNotFound) METASTORE_CO_CHECK(deleted);
    source_->pulsar_entry.reset();
    // The attempt may have failed meanwhile, and then this client must join again.
    if (over()) source_->changed();
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal
