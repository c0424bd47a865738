#include "locks/resource_lock_impl.h"

#include <fmt/core.h>

#include "core/text.h"

namespace metastore::internal {
namespace {

// How long a write that only a version protects may wait to be sent. It doubles with each miss, so
// that a store whose queue is always long still gets it out.
constexpr Duration kReadShelfLife = std::chrono::seconds(1);
constexpr int kMaxShelfLifeDoublings = 6;

absl::Status Busy(std::string_view path, std::string_view why) {
  return MakeError(Error::kLockBusy, fmt::format("cannot lock {}: {}", Quote(path), why));
}

std::string HeldBy(std::string_view value) { return "it is held by " + Quote(value); }

absl::Status NoLongerHeld(std::string_view path) {
  return MakeError(Error::kLockLost, fmt::format("the lock {} is no longer held", Quote(path)));
}

// Whether `later`, a later state in the same session, is of a record that was created anew. A write
// in place raises the version on every backend.
bool IsRecreation(const Stat& earlier, const Stat& later) {
  return later.session == earlier.session && later.revision != earlier.revision &&
         later.version.epoch() == earlier.version.epoch() &&
         later.version.number() <= earlier.version.number();
}

}  // namespace

Step NextStep(const Intent& intent, const std::optional<Record>& found) {
  if (!found) return intent.released ? Step::kNothing : Step::kCreate;
  const Stat& stat = found->stat;
  if (intent.released) {
    const bool ours = stat.in_this_session || stat.created_by_self || intent.from_earlier_session;
    return ours ? Step::kDelete : Step::kNothing;
  }
  if (stat.in_this_session) {
    const bool fits = found->value == intent.value && stat.revision > intent.spent_token;
    return fits ? Step::kKeep : Step::kRewrite;
  }
  // The identity outlives the session, so the server may still sweep this record.
  if (stat.created_by_self) return Step::kAdopt;
  if (intent.from_earlier_session) return Step::kReplace;
  return stat.ephemeral && intent.may_take_over ? Step::kTakeOver : Step::kYield;
}

ResourceLockImpl::ResourceLockImpl(std::shared_ptr<StoreCore> core, std::string path,
                                   std::string value, std::shared_ptr<ResourceLockGroup> group)
    : LockBase(std::move(core), std::move(path)),
      value_(std::move(value)),
      group_(std::move(group)),
      updates_(*this->core().loop(), [this] { return scheduler().Overdue(this->path()); }),
      confirmations_(*this->core().loop(), [this] { return scheduler().Overdue(this->path()); }) {}

Future<void> ResourceLockImpl::Acquire(AcquireOptions options, TakeoverRule rule) {
  if (options.takeover) {
    const auto equal = [this](std::string_view value) { return value == value_; };
    takeover_ = rule ? std::move(rule) : TakeoverRule(equal);
  }
  if (group_ && !core().closed()) group_->claims.insert(this);
  return AwaitGrant(DeadlineFor(core(), options.timeout));
}

Future<void> ResourceLockImpl::UpdateValue(std::string value) {
  if (ended()) return Future<void>::Ready(NoLongerHeld(path()));
  value_ = std::move(value);
  Future<void> written = updates_.Add(DeadlineFor(core()));
  Wake();
  return written;
}

// ZooKeeper's versions repeat, so the guard alone would take a successor's record for ours.
Future<Guard> ResourceLockImpl::Fence(Time deadline) {
  const auto self = shared_from_this();
  Future<void> confirmation = confirmations_.Add(deadline);
  Wake();
  const absl::Status confirmed = co_await confirmation;
  METASTORE_CO_CHECK(confirmed);
  Guard guard{path(), stat_.version};
  co_return guard;
}

bool ResourceLockImpl::Accepts(std::string_view value) const {
  if (granted() || ended() || !takeover_) return false;
  try {
    return takeover_(value);
  } catch (...) {
    return false;
  }
}

// The line.

bool ResourceLockImpl::Prepare() {
  if (tenure_ && tenure_->ended()) doubts_ = 0;
  const auto line = Peers<ResourceLockImpl>();
  if (line.front().get() == this) {
    return !ended() || WindDown(line.size() > 1 ? line[1].get() : nullptr);
  }
  if (!ended()) Challenge(*line.front());
  if (ended()) {
    Leave();
    return false;
  }
  return Peers<ResourceLockImpl>().front().get() == this;
}

void ResourceLockImpl::Challenge(ResourceLockImpl& first) {
  if (first.ended()) {
    // It may be waiting for a doubtful put, which is a duty that it can hand over.
    if (!first.may_own_) first.Wake();
  } else if (first.granted() && first.state() != LockState::kReleased) {
    if (!Accepts(first.value_)) return Abandon(Busy(path(), HeldBy(first.value_)));
    first.displaced_ = true;
    first.Lose("a newer handle took it over");
  }
}

// For the first in line once it has ended: whether it still has rounds to run.
bool ResourceLockImpl::WindDown(ResourceLockImpl* next) {
  if (may_own_ && (writing() || !displaced_ || next == nullptr)) return true;
  releases().Complete(absl::OkStatus());
  if (next != nullptr) {
    next->may_own_ = may_own_;
    next->tenure_ = tenure_;
    next->doubts_ = doubts_;
    next->doubts_create_ = doubts_create_;
    next->doubts_replace_ = doubts_replace_;
    next->stat_ = stat_;
    next->spent_token_ = std::max(spent_token_, stat_.revision);
  } else if (doubts_ > 0) {
    return true;
  }
  Leave();
  return false;
}

void ResourceLockImpl::Leave() {
  releases().Complete(absl::OkStatus());
  if (group_) group_->claims.erase(this);
  const bool was_first = Peers<ResourceLockImpl>().front().get() == this;
  Finish();
  if (was_first) WakeThoseBehind();
}

void ResourceLockImpl::WakeThoseBehind() {
  for (const auto& claim : Peers<ResourceLockImpl>()) {
    if (claim.get() != this) claim->Wake();
  }
}

// The record.

Future<void> ResourceLockImpl::Round(RoundStart start) {
  if (!ended() && token() == 0) {
    const absl::Status rising = core().CheckTokensRise();
    METASTORE_CO_CHECK(rising);
  }
  const Waiters::Mark updates = updates_.mark();
  const Waiters::Mark confirmations = confirmations_.mark();
  // Only a session's first round expects nothing there, and so saves the read.
  const bool first = std::exchange(tenure_, start.tenure) != start.tenure;
  if (first) doubts_ = 0;
  const bool blind = first && !ended();
  absl::Status status;
  if (blind) status = co_await Bind(start, std::nullopt, std::nullopt);
  if (!blind || ErrorOf(status) == Error::kBadVersion) status = co_await Reconcile(start);
  if (status.ok()) {
    late_writes_ = 0;
    updates_.Complete(status, updates);
    confirmations_.Complete(status, confirmations);
  }
  co_return status;
}

Future<void> ResourceLockImpl::Reconcile(RoundStart start) {
  absl::Status current = Unchanged(start);
  METASTORE_CO_CHECK(current);
  upsets_at_read_ = ChangeCount();
  const auto read = co_await core().Get(path(), {.fresh = true, .timeout = timeout()});
  METASTORE_CO_CHECK(read);
  read_at_ = core().loop()->Now();
  current = Unchanged(start);
  METASTORE_CO_CHECK(current);

  const std::optional<Record>& found = *read;
  if (found && found->stat.in_this_session && found->stat.revision != stat_.revision) {
    // One of the puts in doubt has landed. A create can only have followed a delete.
    // If it may have been an update too, Track must first judge it while the token stands.
    const bool maybe_created = doubts_ > 0 && doubts_create_;
    if (maybe_created && !doubts_replace_) SuspendAndRefuseWrites("its record was deleted");
    doubts_ = std::max(doubts_ - 1, 0);
    Track(found->stat);
    if (maybe_created) SuspendAndRefuseWrites("its record may have been deleted");
  }
  std::optional<Stat> stat;
  Intent intent{.value = value_, .released = ended(), .spent_token = spent_token_};
  if (found) {
    stat = found->stat;
    intent.from_earlier_session = stat->ephemeral && core().IsEarlierSession(stat->session);
    intent.may_take_over = stat->ephemeral && Accepts(found->value);
  }

  const Step step = NextStep(intent, found);
  if (step == Step::kCreate) SuspendAndRefuseWrites("its record was deleted");
  // A new version would fence the lock's own writes. A new record, this claim's or a successor's,
  // could repeat the version that they check.
  if (writing() && (step == Step::kRewrite || step == Step::kCreate || step == Step::kDelete)) {
    current = co_await WritesLanded();
    co_return Overtaken();
  }
  switch (step) {
    case Step::kKeep:
      Own(start, *stat);
      break;
    case Step::kYield:
      Yield(*found);
      break;
    case Step::kNothing:
      may_own_ = false;
      break;
    case Step::kDelete:
      if (!displaced_ || Peers<ResourceLockImpl>().size() == 1)
        co_return co_await Remove(start, *stat);
      break;
    case Step::kRewrite:
      co_return co_await Bind(start, stat, std::nullopt);
    case Step::kCreate:
      co_return co_await Bind(start, std::nullopt, std::nullopt);
    case Step::kAdopt:
    case Step::kReplace:
    case Step::kTakeOver:
      SuspendAndRefuseWrites("its record belongs to an earlier session");
      current = co_await Bind(start, stat, GuardFor(step, *stat));
      if (step == Step::kTakeOver && ErrorOf(current) == Error::kFenced) {
        unregistered_ = stat->session;
      }
      co_return current;
  }
  co_return absl::OkStatus();
}

// If the record is swept, a rival's may appear at the same version. The member record of its
// session is swept with it, and so tells the two apart. Versions of the identity scope never
// repeat.
std::optional<Guard> ResourceLockImpl::GuardFor(Step step, const Stat& found) const {
  if (found.in_this_session || found.created_by_self) return std::nullopt;
  if (step == Step::kTakeOver &&
      (!core().traits().guarded_writes || found.session == unregistered_)) {
    return std::nullopt;
  }
  return Guard{MemberPath(found.session), std::nullopt};
}

Future<void> ResourceLockImpl::Bind(RoundStart start, std::optional<Stat> found,
                                    std::optional<Guard> guard) {
  WriteCall call(metastore::Write::Put(path(), value_));
  call.write.ephemeral = true;
  call.write.if_absent = !found;
  if (found) call.write.if_version = found->version;
  call.write.guard = std::move(guard);
  call.timeout = timeout();
  call.tenure = start.tenure;
  call.precondition = [self = std::static_pointer_cast<ResourceLockImpl>(shared_from_this()),
                       by_version_alone = found && !call.write.guard] {
    if (self->ended()) return Overtaken();
    return by_version_alone ? self->CheckReadIsRecent() : absl::OkStatus();
  };
  const bool owned = std::exchange(may_own_, true);
  const auto written = co_await core().Submit(std::move(call));
  if (written.ok()) {
    Own(start, written->stat);
  } else if (ErrorOf(written) == Error::kOutcomeUnknown) {
    doubts_create_ = !found || (doubts_create_ && doubts_ > 0);
    doubts_replace_ = found || (doubts_replace_ && doubts_ > 0);
    ++doubts_;
  } else {
    may_own_ = owned;
    if (ErrorOf(written) == Error::kNotEmpty && !ended()) {
      Yield(Record());
      co_return absl::OkStatus();
    }
  }
  co_return written.status();
}

Future<void> ResourceLockImpl::Remove(RoundStart start, Stat found) {
  may_own_ = true;
  WriteCall call(metastore::Write::Delete(path()));
  call.write.if_version = found.version;
  call.write.guard = GuardFor(Step::kDelete, found);
  call.tenure = start.tenure;
  if (!call.write.guard) {
    call.precondition = [self = std::static_pointer_cast<ResourceLockImpl>(shared_from_this())] {
      return self->CheckReadIsRecent();
    };
  }
  const auto deleted = co_await core().Submit(std::move(call));
  if (deleted.ok()) may_own_ = false;
  co_return deleted.status();
}

// Rises with each sign that the record may have been replaced.
std::uint64_t ResourceLockImpl::ChangeCount() const { return turnovers_ + scheduler().gaps(); }

// For a write that compares a version and has no guard, just before it is sent. In the session
// scope, a record that took the place of the one that was read can have the same version.
absl::Status ResourceLockImpl::CheckReadIsRecent() {
  if (core().traits().scope == Scope::kIdentity) return absl::OkStatus();
  if (ChangeCount() != upsets_at_read_) return Overtaken();
  const Duration age = core().loop()->Now() - read_at_;
  if (age <= kReadShelfLife * (1 << late_writes_)) return absl::OkStatus();
  late_writes_ = std::min(late_writes_ + 1, kMaxShelfLifeDoublings);
  return Overtaken();
}

// Notes a state of the record in this session. An update that had to create it anew has replaced a
// newcomer's, whose token is larger.
void ResourceLockImpl::Track(const Stat& stat) {
  const bool displaced = token() != 0 && IsRecreation(stat_, stat);
  stat_ = stat;
  may_own_ = true;
  if (displaced) Lose("its record was replaced while it was being updated");
}

void ResourceLockImpl::Own(const RoundStart& start, const Stat& stat) {
  Track(stat);
  if (start.tenure->ended() || (token() != 0 && IsCurrent(token()))) return;
  // After a raise, a read gives the same revision in the new epoch, and that is the new token.
  if (!IsCurrent(stat.revision)) {
    if (token() == 0 && !ended()) Wake();
    return;
  }
  Grant(stat.revision, start.tenure);
  WakeThoseBehind();
}

void ResourceLockImpl::Yield(const Record& found) {
  may_own_ = false;
  const std::string why =
      found.stat.ephemeral ? HeldBy(found.value) : "a persistent record is in its place";
  if (granted()) {
    Lose(why);
  } else {
    Abandon(Busy(path(), why));
  }
}

void ResourceLockImpl::SuspendAndRefuseWrites(std::string detail) {
  Suspend(std::move(detail));
  if (!confirmations_.empty()) confirmations_.Complete(NoLongerHeld(path()));
}

// What happens to it.

void ResourceLockImpl::OnEvent(const Event& event) {
  if (event.type != EventType::kModified) ++turnovers_;
  // Its own create would cost a read, and another's can only follow a delete.
  if (event.type != EventType::kCreated || ended()) Wake();
}

void ResourceLockImpl::OnRefused(const absl::Status& error) {
  updates_.Complete(error);
  confirmations_.Complete(error);
  LockBase::OnRefused(error);
}

void ResourceLockImpl::OnTenureEnded() { SuspendAndRefuseWrites("the session ended"); }

void ResourceLockImpl::OnEnded() {
  if (!updates_.empty()) updates_.Complete(NoLongerHeld(path()));
  if (!confirmations_.empty()) confirmations_.Complete(NoLongerHeld(path()));
}

void ResourceLockImpl::OnStoreClosed() {
  if (group_) group_->claims.erase(this);
  LockBase::OnStoreClosed();
}

}  // namespace metastore::internal
