// The one algorithm behind Mutex, ReadWriteLock and Semaphore: create a sequential entry, and wait
// until no entry ahead is in the way.
//
// Where a sequential put draws its number and creates its record in two steps, a lower number can
// appear late. There a contender holds a chooser across both steps, and decides only on a listing
// begun after every chooser of its first listing has gone (Lamport's bakery). Listings are no
// snapshots, so it takes two even if the first shows none.
//
// Tokens rise in the order of the queue. With atomic sequences so do the entries' revisions, and
// the token is the revision that the entry was created with, whatever a migration makes of it.
// Otherwise revisions of different paths say nothing, and the grant takes one from a counter
// record.
#include <fmt/core.h>
#include <metastore/queued_lock.h>
#include <xxhash.h>

#include <algorithm>
#include <set>

#include "core/path.h"
#include "core/text.h"
#include "locks/lock_base.h"
#include "locks/queue.h"
#include "locks/queue_sweeper.h"

namespace metastore {
namespace internal {
namespace {

using std::chrono::seconds;

// What the store may take beyond `wait`, unless the caller says otherwise.
constexpr Duration kSlackAfterWait = seconds(5);
// Two who only try must not both fail for having seen each other choose.
constexpr Duration kChooserPatience = seconds(1);
// A refusal waits this long for the entry to go, lest it stand in the way of the next try.
constexpr Duration kWithdrawalWait = seconds(1);
// How long a waiter trusts events before it asks whether the server would send them.
constexpr Duration kHiddenEntryPoll = std::chrono::milliseconds(250);
// Part of the stored format: every client must pick the same counter for a path.
constexpr std::uint64_t kTokenCounters = 64;

std::string TokenCounterPath(std::string_view path) {
  return fmt::format("{}/fences/{}", kPrivateRoot,
                     XXH3_64bits(path.data(), path.size()) % kTokenCounters);
}

using Names = std::vector<std::string>;
// As Write::siblings.
using Siblings = std::shared_ptr<std::optional<Future<Names>>>;

// A place in the queue.
struct Place {
  Place() = default;

  QueueEntry entry;
  Stat stat;
  RoundStart start;
  bool atomic = true;
  // The bakery: the choosers of the first listing that remain; unset before that listing.
  std::optional<std::set<std::string>> choosers;
  // They have all gone, so the next listing shows every entry that can be ahead.
  bool settled = true;
};

// One contender, from its call until its last record is gone.
class QueuedLockImpl final : public LockBase {
 public:
  QueuedLockImpl(std::shared_ptr<StoreCore> core, std::string path, Demand demand)
      : LockBase(std::move(core), std::move(path)),
        demand_(demand),
        poll_(loop()),
        relist_(loop()) {}

  Future<LockHandle> Acquire(WaitOptions options, std::stop_token cancel);

 private:
  bool Prepare() override;
  Future<void> Round(RoundStart start) override;
  void CheckSession() override;
  void OnEvent(const Event& event) override;
  bool WatchesChildren() const override { return true; }
  void OnTenureEnded() override;
  void OnEnded() override { Withdraw(); }
  std::string RecordPath() const override { return JoinPath(path(), place_->entry.name); }

  Future<void> Enter(RoundStart start, Siblings siblings);
  Future<Written> Create(RoundStart start, std::string name, bool sequential, Siblings siblings);
  Future<Names> ListQueue(const RoundStart& start, const Siblings& siblings);
  Future<void> CheckQueue(RoundStart start, Siblings siblings);
  bool Admitted(const std::vector<std::string>& children);
  bool OutwaitChoosers(const std::vector<std::string>& children);
  Background LookIfAwaitedIsHidden();
  absl::Status SequenceUsedUp(std::string_view entry) const;
  void WaitUntil(Time deadline, std::string why);
  Future<void> TakeToken(RoundStart start);

  void Withdraw();
  bool IsUnansweredPut(std::string_view child);
  Future<void> DeleteLeftovers();
  void WakeNextEntrant();
  absl::Status Cancelled() const {
    return MakeError(Error::kCancelled, "stopped waiting for the lock " + Quote(path()));
  }

  const Demand demand_;
  Time wait_until_ = Time::max();
  std::optional<Place> place_;
  bool entering_ = false;
  // Children whose deletion is worth another look, and those deleted since a listing began.
  std::set<std::string, std::less<>> awaited_;
  std::optional<Names> deleted_;
  // Children of ours to delete, and the prefixes of those that may yet appear within a tenure.
  std::set<std::string> to_delete_;
  std::map<std::string, std::shared_ptr<const Tenure>> unanswered_;
  bool unanswered_checked_ = true;
  Timer poll_;
  Timer relist_;
};

Future<LockHandle> QueuedLockImpl::Acquire(WaitOptions options, std::stop_token cancel) {
  const auto self = std::static_pointer_cast<QueuedLockImpl>(shared_from_this());
  if (cancel.stop_requested()) co_return Cancelled();
  Time deadline = core().DeadlineFor(options.timeout);
  if (options.wait) wait_until_ = core().DeadlineFor(options.wait);
  if (options.wait && !options.timeout)
    deadline = std::min(deadline, wait_until_ + kSlackAfterWait);

  Future<void> grant = AwaitGrant(deadline);
  const std::function<void()> on_cancel = [self] {
    self->loop().Post([self] {
      if (self->acquiring()) self->Abandon(self->Cancelled());
    });
  };
  const std::stop_callback<std::function<void()>> cancellation(std::move(cancel), on_cancel);
  const absl::Status granted = co_await grant;
  if (granted.ok()) co_return LockAccess::Wrap<LockHandle>(self);
  const Error kind = ErrorOf(granted);
  if (active() && (kind == Error::kLockBusy || kind == Error::kCancelled)) {
    const absl::Status withdrawn = co_await scheduler().AwaitBriefly(Release(), kWithdrawalWait);
    withdrawn.IgnoreError();
  }
  co_return granted;
}

bool QueuedLockImpl::Prepare() {
  if (ended()) {
    std::erase_if(unanswered_, [](const auto& put) { return put.second->ended(); });
    if (to_delete_.empty() && (unanswered_.empty() || unanswered_checked_)) {
      releases().Complete(absl::OkStatus());
      if (unanswered_.empty()) Finish();
    }
    return active();
  }
  if (place_) return true;
  // A store's contenders enter one by one. That keeps them in the order of their calls, and out of
  // one batch, in which their entries would share a revision.
  const auto peers = Peers<QueuedLockImpl>();
  if (std::ranges::any_of(peers, &QueuedLockImpl::entering_)) return false;
  const auto outside = [](const auto& peer) { return !peer->place_ && !peer->ended(); };
  return std::ranges::find_if(peers, outside)->get() == this;
}

void QueuedLockImpl::WakeNextEntrant() {
  for (const auto& peer : Peers<QueuedLockImpl>()) {
    if (peer->place_ || peer->ended()) continue;
    if (peer.get() != this) peer->Wake();
    return;
  }
}

Future<void> QueuedLockImpl::Round(RoundStart start) {
  absl::Status status;
  Siblings siblings;
  if (!place_ && !ended()) {
    entering_ = true;
    if (core().traits().atomic_sequences) siblings = std::make_shared<Siblings::element_type>();
    status = co_await Enter(start, siblings);
    entering_ = false;
    WakeNextEntrant();
  }
  if (writes().leaving_note()) (void)co_await writes().Idle();
  Future<void> deleting = DeleteLeftovers();
  if (place_ || !unanswered_.empty()) {
    const absl::Status looked = co_await CheckQueue(start, siblings);
    status.Update(looked);
  }
  deleted_.reset();
  const absl::Status deleted = co_await deleting;
  status.Update(deleted);
  if (status.ok() && !to_delete_.empty()) Wake();
  co_return status;
}

Future<void> QueuedLockImpl::Enter(RoundStart start, Siblings siblings) {
  const absl::Status rising = core().continuity().CheckTokensRise();
  METASTORE_CO_CHECK(rising);
  // Each try has its own name, so that what an earlier one left behind is never taken for it.
  const std::uint64_t high = loop().Random();
  const std::string id = fmt::format("{:016x}{:016x}", high, loop().Random());
  const bool atomic = core().traits().atomic_sequences;
  if (!atomic) {
    const auto chooser = co_await Create(start, ChooserName(id), /*sequential=*/false, nullptr);
    METASTORE_CO_CHECK(chooser);
    // It is deleted only after this returns, when the entry exists.
    to_delete_.insert(ChooserName(id));
  }
  if (siblings) deleted_.emplace();
  const auto written =
      co_await Create(start, EntryPrefix(id, demand_), /*sequential=*/true, siblings);
  METASTORE_CO_CHECK(written);
  scheduler().sweeper().NoteEntry(path(), written->stat);

  auto entry = ParseEntry(NameOf(written->path));
  if (!entry) {
    to_delete_.emplace(NameOf(written->path));
    co_return SequenceUsedUp(NameOf(written->path));
  }
  METASTORE_CHECK(!place_);
  Place& place = place_.emplace();
  place.entry = *std::move(entry);
  place.stat = written->stat;
  place.start = start;
  place.atomic = place.settled = atomic;
  // The put may have waited out a migration to a store that needs the other protocol.
  if (ended() || start.tenure->ended() || atomic != core().traits().atomic_sequences) {
    Withdraw();
    co_return Overtaken();
  }
  co_return absl::OkStatus();
}

Future<Written> QueuedLockImpl::Create(RoundStart start, std::string name, bool sequential,
                                       Siblings siblings) {
  WriteCall call(metastore::Write::Put(JoinPath(path(), name), core().options().name));
  call.write.ephemeral = true;
  call.write.sequential = sequential;
  call.write.if_absent = !sequential;
  call.write.siblings = std::move(siblings);
  // A cache should have heard of the last holder's writes by the time of the grant.
  call.write.siblings_may_overtake_events = !scheduler().has_other_watchers();
  call.timeout = timeout();
  call.tenure = start.tenure;
  call.precondition = [self = std::static_pointer_cast<QueuedLockImpl>(shared_from_this())] {
    return self->ended() ? Overtaken() : absl::OkStatus();
  };
  auto written = co_await core().Submit(std::move(call));
  if (ErrorOf(written) == Error::kOutcomeUnknown) {
    unanswered_.emplace(std::move(name), start.tenure);
    unanswered_checked_ = false;
  }
  co_return written;
}

// Takes the listing that came with the entry, or else asks for one.
//
// A grant always rests on a listing, even if events have reported that all entries ahead are gone.
// Someone may have deleted the whole queue in one step, and the event for ours may be yet to come.
Future<Names> QueuedLockImpl::ListQueue(const RoundStart& start, const Siblings& siblings) {
  // A plain read is enough if entries appear in order: a replica that has ours has every earlier
  // one. That does not hold for entries that a migration copied, nor for a put that was not
  // answered.
  const bool fresh = !place_ || !place_->atomic || !unanswered_.empty() ||
                     place_->start.pause_changes != start.pause_changes;
  if (!fresh && siblings && *siblings) {
    // Only after a call of Children does a backend look out for changes that have no event.
    if (core().traits().hides_changes) relist_.After(kHiddenEntryPoll, [this] { Wake(); });
    if ((*siblings)->ready()) return *std::move(*siblings);
    return WithDeadline(loop(), *std::move(*siblings), core().DeadlineFor(timeout()),
                        MakeError(Error::kTimeout, "the lock's queue was not listed in time"));
  }
  deleted_.emplace();
  relist_.Cancel();
  return core().Children(path(), {.fresh = fresh, .timeout = timeout()});
}

Future<void> QueuedLockImpl::CheckQueue(RoundStart start, Siblings siblings) {
  absl::Status current = Unchanged(start);
  METASTORE_CO_CHECK(current);
  Future<Names> listing = ListQueue(start, siblings);
  const auto children = co_await listing;
  const Names deleted = *std::exchange(deleted_, std::nullopt);
  METASTORE_CO_CHECK(children);
  current = Unchanged(start);
  METASTORE_CO_CHECK(current);

  for (const std::string& child : *children) IsUnansweredPut(child);
  std::erase_if(unanswered_, [](const auto& put) { return put.second->ended(); });
  unanswered_checked_ = true;
  if (!place_) co_return absl::OkStatus();

  if (std::ranges::find(*children, place_->entry.name) == children->end()) {
    place_.reset();
    if (!acquiring()) Lose("its entry was deleted");
    Wake();
    co_return absl::OkStatus();
  }
  awaited_ = {place_->entry.name};
  const bool admitted = acquiring() && Admitted(*children);
  const auto is_awaited = [this](const std::string& name) { return awaited_.contains(name); };
  if (std::ranges::any_of(deleted, is_awaited)) {
    Wake();
  } else if (admitted) {
    co_return co_await TakeToken(start);
  }
  co_return absl::OkStatus();
}

// If not, it has arranged for the next look, or given up.
bool QueuedLockImpl::Admitted(const std::vector<std::string>& children) {
  std::vector<QueueEntry> ahead = ParseQueue(children);
  // A full sequence repeats its last number. Of two entries with one number, at least the later
  // sees the other, and whoever does gives up. So they never both hold the lock.
  const auto tie = std::ranges::find_if(ahead, [this](const QueueEntry& entry) {
    return entry.number == place_->entry.number && entry.name != place_->entry.name;
  });
  const auto overflow = std::ranges::find_if(children, HasOverflowed);
  if (tie != ahead.end() || overflow != children.end()) {
    Abandon(SequenceUsedUp(tie != ahead.end() ? tie->name : *overflow));
    return false;
  }
  std::erase_if(ahead, [this](const QueueEntry& entry) {
    return entry.number >= place_->entry.number || to_delete_.contains(entry.name);
  });
  for (const QueueEntry& entry : ahead) {
    if (demand_.permits == 0 || entry.demand.permits == 0) continue;
    if (entry.demand.permits == demand_.permits) continue;
    Abandon(MakeError(Error::kInvalidArgument,
                      fmt::format("the semaphore {} is in use with {} permits, not {}",
                                  Quote(path()), entry.demand.permits, demand_.permits)));
    return false;
  }

  const bool settled = OutwaitChoosers(children);
  const auto blockers = Blockers(demand_, ahead);
  for (const QueueEntry& blocker : blockers) awaited_.insert(blocker.name);
  if (!blockers.empty() && core().traits().hides_changes && !relist_.armed()) {
    poll_.After(kHiddenEntryPoll, [this] { LookIfAwaitedIsHidden(); });
  }
  if (!blockers.empty()) {
    WaitUntil(wait_until_, fmt::format("{} ahead in its queue", FormatCount(ahead.size())));
  } else if (!settled && !place_->settled) {
    WaitUntil(std::max(wait_until_, loop().Now() + kChooserPatience),
              "another contender is joining its queue");
  }
  return settled && blockers.empty();
}

// The server reports nothing about an entry that this client may not read, though it lists it.
// Behind such an entry, each look leads to the next. Behind any other, events take over from here.
Background QueuedLockImpl::LookIfAwaitedIsHidden() {
  const auto self = shared_from_this();
  if (!place_ || !acquiring()) co_return;
  std::vector<Future<std::optional<Record>>> reads;
  for (const std::string& name : awaited_) {
    if (name != place_->entry.name) reads.push_back(core().Get(JoinPath(path(), name)));
  }
  for (Future<std::optional<Record>>& read : reads) {
    const auto found = co_await read;
    if (found.ok() && *found) continue;
    Wake();
    break;
  }
}

absl::Status QueuedLockImpl::SequenceUsedUp(std::string_view entry) const {
  return MakeError(Error::kOverloaded,
                   fmt::format("cannot queue for the lock {}: its sequence numbers are used up, as "
                               "{} shows; delete that path while no one holds the lock",
                               Quote(path()), Quote(entry)));
}

// Whether `children` holds every entry that can ever be ahead.
bool QueuedLockImpl::OutwaitChoosers(const std::vector<std::string>& children) {
  if (place_->settled) return true;
  std::set<std::string> remaining;
  for (const std::string& child : children) {
    if (!IsChooser(child) || to_delete_.contains(child)) continue;
    if (!place_->choosers || place_->choosers->contains(child)) remaining.insert(child);
  }
  awaited_.insert(remaining.begin(), remaining.end());
  place_->settled = remaining.empty();
  place_->choosers = std::move(remaining);
  if (place_->settled) Wake();
  return false;
}

void QueuedLockImpl::WaitUntil(Time deadline, std::string why) {
  const absl::Status busy =
      MakeError(Error::kLockBusy, fmt::format("the lock {} is busy: {}", Quote(path()), why));
  if (deadline <= loop().Now()) return Abandon(busy);
  GiveUpAt(deadline,
           [this, busy] { return scheduler().connected() ? busy : scheduler().Overdue(path()); });
}

Future<void> QueuedLockImpl::TakeToken(RoundStart start) {
  const Place place = *place_;
  std::optional<Token> token = place.stat.revision;
  Future<void> shutting_out = ShutOutEarlierHolders();
  absl::Status status;
  if (!place.atomic) {
    WriteCall call(metastore::Write::Put(TokenCounterPath(path()), ""));
    call.timeout = timeout();
    call.tenure = start.tenure;
    const auto counted = co_await core().Submit(std::move(call));
    status = counted.status();
    if (counted.ok()) {
      // Those behind may have their tokens already, from entries in the new store.
      const bool moved = counted->stat.version.epoch() != place.stat.version.epoch();
      token = moved ? TokenBetweenStores(*token, place.entry.number) : counted->stat.revision;
    }
  }
  const absl::Status shut_out = co_await shutting_out;
  status.Update(shut_out);
  METASTORE_CO_CHECK(status);
  poll_.Cancel();
  if (!place_ || !start.tenure->ValidAt(loop().Now())) co_return Overtaken();
  // An entry from before a raise cannot give a token above it. A new one, at the back, can.
  if (!token || !IsCurrent(*token)) {
    Withdraw();
    co_return Overtaken();
  }
  Grant(*token, start.tenure);
  co_return absl::OkStatus();
}

void QueuedLockImpl::CheckSession() {
  LockBase::CheckSession();
  if (place_ && place_->start.tenure->ended()) Withdraw();
}

void QueuedLockImpl::OnTenureEnded() {
  // The entry is left for the server to expire. Deleting it would admit the next contender at once,
  // and the holder needs the rest of the session timeout to stop its work.
  place_.reset();
  Lose("the session ended");
}

void QueuedLockImpl::OnEvent(const Event& event) {
  const std::string_view child = NameOf(event.path);
  if (event.type != EventType::kDeleted) {
    if (IsUnansweredPut(child)) Wake();
  } else if (deleted_) {
    deleted_->emplace_back(child);
  } else if (awaited_.contains(child)) {
    Wake();
  }
}

void QueuedLockImpl::Withdraw() {
  poll_.Cancel();
  relist_.Cancel();
  awaited_.clear();
  if (place_) {
    to_delete_.insert(std::exchange(place_, std::nullopt)->entry.name);
  } else if (active()) {
    WakeNextEntrant();
  }
}

// Whether `child` is what an unanswered put created. If so, it is to be deleted.
bool QueuedLockImpl::IsUnansweredPut(std::string_view child) {
  const auto made_it = [&](const auto& put) { return child.starts_with(put.first); };
  if (std::erase_if(unanswered_, made_it) == 0) return false;
  to_delete_.emplace(child);
  return true;
}

// No one else ever has these names, so deleting them needs no condition.
Future<void> QueuedLockImpl::DeleteLeftovers() {
  const std::vector<std::string> names(to_delete_.begin(), to_delete_.end());
  std::vector<Future<Written>> deletes;
  deletes.reserve(names.size());
  for (const std::string& name : names) {
    deletes.push_back(core().Submit(WriteCall(metastore::Write::Delete(JoinPath(path(), name)))));
  }
  absl::Status status;
  for (std::size_t i = 0; i < names.size(); ++i) {
    Future<Written>& deletion = deletes[i];
    const auto deleted = co_await deletion;
    if (deleted.ok() || ErrorOf(deleted) == Error::kNotFound) {
      to_delete_.erase(names[i]);
    } else {
      status.Update(deleted.status());
    }
  }
  co_return status;
}

Future<LockHandle> Contend(const Store& store, const std::string& path, Demand demand,
                           WaitOptions options, std::stop_token cancel) {
  const auto& core = StoreAccess::CoreOf(store);
  absl::Status valid = CheckLockRecord(*core, path, "");
  if (valid.ok()) {
    const std::string longest = SequentialPath(EntryPrefix(std::string(32, '0'), demand), 0);
    valid = ValidatePath(JoinPath(path, longest));
  }
  if (demand.kind == ContenderKind::kPermit && demand.permits < 1) {
    valid = MakeError(Error::kInvalidArgument,
                      fmt::format("the semaphore {} needs at least one permit, not {}", Quote(path),
                                  demand.permits));
  }
  if (!valid.ok()) return core->Refuse<LockHandle>(std::move(valid));
  return core->Run([lock = std::make_shared<QueuedLockImpl>(core, path, demand), options,
                    cancel = std::move(cancel)] { return lock->Acquire(options, cancel); });
}

}  // namespace
}  // namespace internal

Future<LockHandle> Mutex::Lock(WaitOptions options, std::stop_token cancel) const {
  return internal::Contend(store_, path_, {}, options, std::move(cancel));
}

Future<LockHandle> ReadWriteLock::Lock(WaitOptions options, std::stop_token cancel) const {
  return internal::Contend(store_, path_, {}, options, std::move(cancel));
}

Future<LockHandle> ReadWriteLock::LockShared(WaitOptions options, std::stop_token cancel) const {
  return internal::Contend(store_, path_, {ContenderKind::kShared}, options, std::move(cancel));
}

Future<LockHandle> Semaphore::Acquire(WaitOptions options, std::stop_token cancel) const {
  return internal::Contend(store_, path_, {ContenderKind::kPermit, permits_}, options,
                           std::move(cancel));
}

}  // namespace metastore
