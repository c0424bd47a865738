#include "locks/resource_lock_impl.h"

#include <fmt/core.h>

#include "core/text.h"

namespace metastore::internal {
namespace {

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

Future<Written> UnsupportedAsConflict(Future<Written> write) {
  auto written = co_await write;
  if (ErrorOf(written) != Error::kUnsupported) co_return written;
  co_return MakeError(Error::kBadVersion, "the store moved while the write was waiting");
}

// Writes a lock's own record. A write with a guard may wait out a move to a store that has none. It
// then fails as a conflict does, and the next round goes without.
Future<Written> SubmitOwn(StoreCore& core, WriteCall call) {
  const bool guarded = call.write.guard && core.traits().guarded_writes;
  Future<Written> write = core.Submit(std::move(call));
  return guarded ? UnsupportedAsConflict(std::move(write)) : std::move(write);
}

}  // namespace

ResourceLockImpl::ResourceLockImpl(std::shared_ptr<StoreCore> core, std::string path,
                                   std::string value, std::shared_ptr<ResourceLockGroup> group)
    : LockBase(std::move(core), std::move(path)),
      value_(std::move(value)),
      group_(std::move(group)),
      updates_(NewWaiters()),
      confirmations_(NewWaiters()) {}

Future<void> ResourceLockImpl::Acquire(AcquireOptions options, TakeoverRule rule) {
  if (options.takeover) {
    const auto equal = [this](std::string_view value) { return value == value_; };
    takeover_ = rule ? std::move(rule) : TakeoverRule(equal);
  }
  if (group_ && !core().closed()) group_->locks.insert(this);
  return AwaitGrant(core().DeadlineFor(options.timeout));
}

Future<void> ResourceLockImpl::UpdateValue(std::string value) {
  if (ended() || evicted()) return Future<void>::Ready(NoLongerHeld(path()));
  value_ = std::move(value);
  Future<void> written = updates_.Add(core().DeadlineFor());
  Wake();
  return written;
}

// A guard on the record's version is not enough, since a successor's record can have the same
// version on ZooKeeper. So each guarded write first waits for a round that finds the record ours.
Future<Guard> ResourceLockImpl::GuardForWrite(Time deadline) {
  const auto self = shared_from_this();
  Future<void> confirmation = confirmations_.Add(deadline);
  Wake();
  const absl::Status confirmed = co_await confirmation;
  METASTORE_CO_CHECK(confirmed);
  Guard guard{path(), known_.stat.version};
  co_return guard;
}

bool ResourceLockImpl::Accepts(std::string_view value) const {
  if (!acquiring() || !takeover_) return false;
  try {
    return takeover_(value);
  } catch (...) {
    return false;
  }
}

// The line: this store's locks at one path, oldest first. Only the first runs rounds.

bool ResourceLockImpl::Prepare() {
  if (known_.tenure && known_.tenure->ended()) known_.unanswered = {};
  const auto line = Peers<ResourceLockImpl>();
  if (line.front().get() == this) {
    return !ended() || CleanUp(line.size() > 1 ? line[1].get() : nullptr);
  }
  if (!ended()) ContestWith(*line.front());
  if (ended()) {
    Leave();
    return false;
  }
  return Peers<ResourceLockImpl>().front().get() == this;
}

void ResourceLockImpl::ContestWith(ResourceLockImpl& first) {
  if (first.ended()) {
    // If it only waits for an unanswered put to land, it can hand that duty over now.
    if (!first.known_.may_own) first.Wake();
  } else if (!first.acquiring() && first.state() != LockState::kReleased) {
    if (!Accepts(first.value_)) return Abandon(Busy(path(), HeldBy(first.value_)));
    first.displaced_ = true;
    first.Lose("a newer handle took it over");
  }
}

// For the first in line once it has ended: whether it still has rounds to run.
bool ResourceLockImpl::CleanUp(ResourceLockImpl* next) {
  if (known_.may_own && (writes().busy() || !displaced_ || next == nullptr)) return true;
  releases().Complete(absl::OkStatus());
  if (next != nullptr) {
    next->known_ = known_;
    next->known_.spent_token = std::max(known_.spent_token, known_.stat.revision);
  } else if (!known_.unanswered.empty()) {
    return true;
  }
  Leave();
  return false;
}

void ResourceLockImpl::Leave() {
  releases().Complete(absl::OkStatus());
  if (group_) group_->locks.erase(this);
  const bool was_first = Peers<ResourceLockImpl>().front().get() == this;
  Finish();
  if (was_first) WakeThoseBehind();
}

void ResourceLockImpl::WakeThoseBehind() {
  for (const auto& lock : Peers<ResourceLockImpl>()) {
    if (lock.get() != this) lock->Wake();
  }
}

// The record.

Future<void> ResourceLockImpl::Round(RoundStart start) {
  if (!ended() && !acquiring() && token() == 0) {
    (void)co_await scheduler().evictions().CatchUp(start.tenure);
    const absl::Status current = Unchanged(start);
    METASTORE_CO_CHECK(current);
  }
  if (!ended() && token() == 0) {
    const absl::Status rising = core().continuity().CheckTokensRise();
    METASTORE_CO_CHECK(rising);
  }
  const RoundWaiters::Mark updates = updates_.mark();
  const RoundWaiters::Mark confirmations = confirmations_.mark();
  // In a tenure's first round the path is most likely free, so it tries a create without a read.
  const bool first = std::exchange(known_.tenure, start.tenure) != start.tenure;
  if (first) known_.unanswered = {};
  const bool blind = first && !ended();
  absl::Status status;
  if (blind) status = co_await PutRecord(start, std::nullopt, std::nullopt);
  if (!blind || ErrorOf(status) == Error::kBadVersion) status = co_await Reconcile(start);
  if (status.ok()) {
    freshness_.NoteSuccess();
    updates_.Complete(status, updates);
    confirmations_.Complete(status, confirmations);
  }
  co_return status;
}

Future<void> ResourceLockImpl::Reconcile(RoundStart start) {
  absl::Status current = Unchanged(start);
  METASTORE_CO_CHECK(current);
  freshness_.BeginRead(scheduler().gaps());
  const auto read = co_await core().Get(path(), {.fresh = true, .timeout = timeout()});
  METASTORE_CO_CHECK(read);
  freshness_.EndRead(loop().Now());
  current = Unchanged(start);
  METASTORE_CO_CHECK(current);

  const std::optional<Record>& found = *read;
  if (found && found->stat.in_this_session && found->stat.revision != known_.stat.revision) {
    // An unanswered put may have landed. If it was a create, the record was gone for a while, and
    // the old token must not be used again. If it may also have been an update, Track comes first:
    // it needs the token to tell whether that update replaced a rival's record.
    const bool maybe_created = known_.unanswered.MayCreate();
    if (maybe_created && !known_.unanswered.MayReplace())
      SuspendAndRefuseWrites("its record was deleted");
    known_.unanswered.NoteChange(known_.stat, found->stat);
    Track(found->stat);
    if (maybe_created) SuspendAndRefuseWrites("its record may have been deleted");
  }
  std::optional<Stat> stat;
  Intent intent{.value = value_, .released = ended(), .spent_token = known_.spent_token};
  if (found) {
    stat = found->stat;
    intent.from_earlier_session = stat->ephemeral && core().IsEarlierSession(stat->session);
    intent.may_take_over = stat->ephemeral && Accepts(found->value);
  }

  const Step step = NextStep(intent, found);
  if (step == Step::kCreate) SuspendAndRefuseWrites("its record was deleted");
  // Guarded writes in flight check the record's version. A rewrite would make them fail, and a new
  // record, ours or a successor's, could repeat that version and let them pass too late.
  if (writes().busy() &&
      (step == Step::kRewrite || step == Step::kCreate || step == Step::kDelete)) {
    current = co_await writes().Idle();
    co_return Overtaken();
  }
  switch (step) {
    case Step::kKeep:
      co_return co_await GrantIfNeeded(start, *stat);
    case Step::kYield:
      GiveWayTo(*found);
      break;
    case Step::kNothing:
      known_.may_own = false;
      break;
    case Step::kDelete:
      if (!displaced_ || Peers<ResourceLockImpl>().size() == 1)
        co_return co_await DeleteRecord(start, *stat);
      break;
    case Step::kRewrite:
      co_return co_await PutRecord(start, stat, std::nullopt);
    case Step::kCreate:
      co_return co_await PutRecord(start, std::nullopt, std::nullopt);
    case Step::kAdopt:
    case Step::kReplace:
    case Step::kTakeOver:
      SuspendAndRefuseWrites("its record belongs to an earlier session");
      current = co_await PutRecord(start, stat, GuardFor(step, *stat));
      if (step == Step::kTakeOver && ErrorOf(current) == Error::kFenced) {
        unregistered_ = stat->session;
      }
      co_return current;
  }
  co_return absl::OkStatus();
}

// The guard for a write that replaces or deletes another session's record. That session may expire
// while the write is on its way, and a rival may then create the record at the same version. The
// session's member record is deleted along with its lock, so a guard on it makes the write fail.
// A record that is `created_by_self` needs none: it is of the identity scope, where versions never
// repeat.
std::optional<Guard> ResourceLockImpl::GuardFor(Step step, const Stat& found) const {
  if (found.in_this_session || found.created_by_self) return std::nullopt;
  if (step == Step::kTakeOver &&
      (!core().traits().guarded_writes || found.session == unregistered_)) {
    return std::nullopt;
  }
  return Guard{MemberPath(found.session), std::nullopt};
}

Future<void> ResourceLockImpl::PutRecord(RoundStart start, std::optional<Stat> found,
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
  const bool owned = std::exchange(known_.may_own, true);
  return AwaitPut(std::move(start), SubmitOwn(core(), std::move(call)), /*creates=*/!found, owned);
}

// `owned` is what `known_.may_own` was before the put.
Future<void> ResourceLockImpl::AwaitPut(RoundStart start, Future<Written> put, bool creates,
                                        bool owned) {
  const auto written = co_await put;
  if (written.ok()) co_return co_await GrantIfNeeded(start, written->stat);
  if (ErrorOf(written) == Error::kOutcomeUnknown) {
    known_.unanswered.Add(creates);
  } else {
    known_.may_own = owned;
    if (ErrorOf(written) == Error::kNotEmpty && !ended()) {
      GiveWayTo(Record());
      co_return absl::OkStatus();
    }
  }
  co_return written.status();
}

Future<void> ResourceLockImpl::DeleteRecord(RoundStart start, Stat found) {
  METASTORE_CHECK(ended() && !writes().busy());
  known_.may_own = true;
  WriteCall call(metastore::Write::Delete(path()));
  call.write.if_version = found.version;
  call.write.guard = GuardFor(Step::kDelete, found);
  call.tenure = start.tenure;
  if (!call.write.guard) {
    call.precondition = [self = std::static_pointer_cast<ResourceLockImpl>(shared_from_this())] {
      return self->CheckReadIsRecent();
    };
  }
  return AwaitDelete(SubmitOwn(core(), std::move(call)));
}

Future<void> ResourceLockImpl::AwaitDelete(Future<Written> deletion) {
  const auto deleted = co_await deletion;
  if (deleted.ok()) known_.may_own = false;
  co_return deleted.status();
}

// For a write that compares a version and has no guard. In the identity scope versions never
// repeat.
absl::Status ResourceLockImpl::CheckReadIsRecent() {
  if (core().traits().scope == Scope::kIdentity) return absl::OkStatus();
  return freshness_.Admit(scheduler().gaps(), loop().Now()) ? absl::OkStatus() : Overtaken();
}

// Notes a state of the record in this session. An update of a held lock normally writes in place.
// If it created the record anew instead, it hit the record of a rival who had taken the lock over,
// at the same version. That rival's token is larger than ours, so this lock is lost.
void ResourceLockImpl::Track(const Stat& stat) {
  const bool displaced = token() != 0 && IsRecreation(known_.stat, stat);
  known_.stat = stat;
  known_.may_own = true;
  if (displaced) Lose("its record was replaced while it was being updated");
}

Future<void> ResourceLockImpl::GrantIfNeeded(RoundStart start, Stat stat) {
  Track(stat);
  const auto needed = [&] {
    return !ended() && !start.tenure->ended() && (token() == 0 || !IsCurrent(token()));
  };
  absl::Status status;
  if (needed()) status = co_await ShutOutEarlierHolders();
  if (!status.ok() || !needed()) co_return status;
  // After a raise, a read gives the same revision in the new epoch, and that is the new token.
  if (IsCurrent(stat.revision)) {
    Grant(stat.revision, start.tenure);
    WakeThoseBehind();
  } else if (token() == 0) {
    Wake();
  }
  co_return status;
}

void ResourceLockImpl::GiveWayTo(const Record& found) {
  known_.may_own = false;
  const std::string why =
      found.stat.ephemeral ? HeldBy(found.value) : "a persistent record is in its place";
  if (acquiring()) return Abandon(Busy(path(), why));
  Lose(why);
}

void ResourceLockImpl::SuspendAndRefuseWrites(std::string detail) {
  if (!heals_ && token() != 0) return Lose(std::move(detail));
  Suspend(std::move(detail));
  if (!confirmations_.empty()) confirmations_.Complete(NoLongerHeld(path()));
}

// What happens to it.

void ResourceLockImpl::OnEvent(const Event& event) {
  if (event.type != EventType::kModified) freshness_.NoteTurnover();
  // Ignore kCreated. Ours needs no check, and anyone else's came after a kDeleted, which already
  // woke us. Once the lock has ended, though, a create may be an unanswered put of ours.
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
  if (group_) group_->locks.erase(this);
  LockBase::OnStoreClosed();
}

}  // namespace metastore::internal
