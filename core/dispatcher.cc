#include "core/dispatcher.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/continuity.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kMaxListingsInFlight = 256;

}  // namespace

Dispatcher::Dispatcher(std::shared_ptr<EventLoop> loop, const Options& options,
                       Admission& admission)
    : loop_(std::move(loop)),
      read_only_(options.read_only),
      admission_(admission),
      deadlines_(options.timeout),
      deadline_timer_(*loop_),
      retry_timer_(*loop_),
      retry_delays_(kRequestRetry) {}

// Queues.

void Dispatcher::Add(Call& call) {
  AssertOnLoop(*loop_);
  deadlines_.Add(call, loop_->Now());
  if (!refusal_.ok()) return Finish(call, refusal_);
  if (call.writes() && !write_refusal_.ok()) return Finish(call, write_refusal_);
  if (call.deadline_ < deadline_timer_at_) {
    deadline_timer_at_ = call.deadline_;
    deadline_timer_.At(call.deadline_, [this] { Expire(); });
  }
  Enqueue(call);
}

Dispatcher::Lane& Dispatcher::LaneOf(const Call& call) {
  if (call.writes()) return call.as_write().transaction ? commits_ : writes_;
  if (call.gives<std::optional<Record>>())
    return call.as_read().options.fresh ? fresh_gets_ : gets_;
  return call.gives<void>() ? ready_ : children_;
}

void Dispatcher::Enqueue(Call& call) {
  Lane& lane = LaneOf(call);
  const bool in_order = call.writes() || &lane == &fresh_gets_;
  if (in_order && !turns_.Join(call)) return awaiting_turns_.PushBack(call);
  lane.queue.PushBack(call);
  Wake();
}

void Dispatcher::PassTurns(Call& call) {
  if (!call.joined_) return;
  for (Call* next : turns_.Leave(call)) {
    LaneOf(*next).queue.PushBack(*next);
    Wake();
  }
}

// For a call that is known to have changed nothing.
void Dispatcher::Retry(Call& call, const absl::Status& cause) {
  call.sent_ = false;
  if (call.done_) return Finish(call, cause);
  last_setback_ = MessageOf(cause);
  resting_.PushBack(call);
  if (retry_timer_.armed()) return;
  retry_timer_.After(retry_delays_.Next(*loop_), [this] { Requeue(resting_); });
}

void Dispatcher::Requeue(CallQueue& calls) {
  while (!calls.empty()) LaneOf(calls.back()).queue.PushFront(calls.back());
  Wake();
}

// The route and the gate.

void Dispatcher::Attach(Route route, std::shared_ptr<const Tenure> tenure) {
  if (tenure != tenure_) ephemerals_ = std::make_shared<EphemeralLedger>();
  route_ = std::move(route);
  tenure_ = std::move(tenure);
  refusal_ = absl::OkStatus();
  Requeue(resting_);
}

void Dispatcher::Detach(std::string_view cause) {
  ++generation_;
  obstacle_ = cause;
  while (!in_flight_.empty()) {
    const CallRef call(in_flight_.front());
    if (call->writes() && call->sent_) {
      Result<Written> unknown = MakeError(Error::kOutcomeUnknown, cause);
      Conclude(*call, unknown, loop_->Now());
    } else {
      Retry(*call, MakeError(Error::kUnavailable, cause));
    }
  }
  route_ = Route();
  for (Lane* lane : {&gets_, &fresh_gets_, &children_, &writes_, &commits_}) lane->in_flight = 0;
  awaiting_drain_.Complete();
  if (!tenure_ || !tenure_->ended()) return;
  // A write that is tied to the ended tenure can never be sent. Fail it now, rather than when the
  // next session opens.
  for (const CallRef& call : deadlines_.All()) {
    if (!call->writes() || !call->as_write().tenure) continue;
    Finish(*call, MakeError(Error::kSessionLost, cause));
  }
}

Future<void> Dispatcher::Shut() {
  shut_ = true;
  return Drain();
}

Future<void> Dispatcher::Drain() { return drained() ? Succeeded() : awaiting_drain_.Add(); }

void Dispatcher::Open() {
  shut_ = false;
  Wake();
}

void Dispatcher::RefuseAll(const absl::Status& error) {
  refusal_ = error;
  if (!error.ok()) FailUnsent(error, false);
}

void Dispatcher::RefuseWrites(const absl::Status& error) {
  write_refusal_ = error;
  if (!error.ok()) FailUnsent(error, true);
}

void Dispatcher::FailUnsent(const absl::Status& error, bool writes_only) {
  for (const CallRef& call : deadlines_.All()) {
    if (!call->sent_ && (call->writes() || !writes_only)) Finish(*call, error);
  }
  if (!deadlines_.empty()) return;
  deadline_timer_.Cancel();
  deadline_timer_at_ = Time::max();
  retry_timer_.Cancel();
}

// Sending. No call waits for others to join its batch. Pump runs after the tasks that are already
// posted, and packs whatever has queued by then.

void Dispatcher::Wake() {
  if (std::exchange(pump_posted_, true)) return;
  loop_->Post([self = shared_from_this()] { self->Pump(); });
}

void Dispatcher::Pump() {
  pump_posted_ = false;
  while (MaySend(ready_, 1)) Finish(ready_.queue.front(), absl::OkStatus());
  if (!route_.session) return;
  const std::size_t window = route_.session->traits().max_batches_in_flight;
  while (!shut_ && !held_ && MaySend(writes_, window)) {
    Batch batch = TakeBatch(writes_);
    if (!batch.empty()) SendWrites(std::move(batch));
  }
  while (!shut_ && !held_ && MaySend(commits_, window)) {
    Batch batch = TakeBatch(commits_);
    if (!batch.empty()) SendCommits(std::move(batch));
  }
  for (Lane* lane : {&gets_, &fresh_gets_}) {
    while (MaySend(*lane, window)) SendGets(*lane, TakeBatch(*lane));
  }
  while (MaySend(children_, kMaxListingsInFlight)) {
    SendChildren(CallRef(children_.queue.front()));
  }
}

bool Dispatcher::MaySend(Lane& lane, std::size_t most) const {
  if (lane.queue.empty() || lane.in_flight >= most) return false;
  const std::shared_ptr<Session> session = route_.session;
  if (!session || !session->CheckAlive() || !session->connected()) return false;
  return &lane == &ready_ || session->TrustDeadline() || &lane == &gets_;
}

Dispatcher::Batch Dispatcher::TakeBatch(Lane& lane) {
  const Traits traits = route_.session->traits();
  const Time now = loop_->Now();
  Batch batch;
  std::size_t bytes = 0;
  std::size_t operations = 0;
  while (!lane.queue.empty() && operations < traits.max_batch_operations) {
    Call& call = lane.queue.front();
    const std::size_t size = call.size();
    if (!batch.empty() && bytes + size > traits.max_batch_bytes) break;
    if (call.writes() && !Prepare(call, now)) continue;
    bytes += size;
    operations += call.writes() ? std::max<std::size_t>(call.as_write().operations().size(), 1) : 1;
    batch.emplace_back(call);
    call.sent_ = true;
    in_flight_.PushBack(call);
  }
  return batch;
}

// A read may have come from a store that has moved. That cannot happen to a member whose gate is
// open: no migration commits until every member has shut its gate and acknowledged. A client
// without a member record is not waited for, so each of its fresh reads is checked.
Future<void> Dispatcher::Confirm(bool fresh) {
  const bool member = !read_only_ && route_.session->full().ok();
  if (shut_ || (!member && fresh)) return route_.confirm();
  return Succeeded();
}

Background Dispatcher::SendGets(Lane& lane, Batch batch) {
  const auto self = shared_from_this();
  const std::uint64_t generation = generation_;
  const bool fresh = &lane == &fresh_gets_;
  std::vector<std::string> paths;
  paths.reserve(batch.size());
  for (const auto& call : batch) paths.push_back(call->path());
  stats_.read_batch_sizes.Add(batch.size());
  ++lane.in_flight;
  // Every read is fresh while the gate is shut. After a commit, reads go to the target before the
  // gate opens. The replica that serves them may not yet have all that the coordinator copied, so
  // an ordinary read could miss a write that this client completed on the source.
  auto readings = co_await route_.session->Get(std::move(paths), fresh || shut_);
  if (generation == generation_ && readings.ok()) {
    const absl::Status current = co_await Confirm(fresh);
    if (!current.ok()) readings = current;
  }
  if (generation != generation_) co_return;
  --lane.in_flight;

  const Time now = loop_->Now();
  for (std::size_t i = 0; i < batch.size(); ++i) {
    const CallRef call = std::move(batch[i]);
    absl::Status status = readings.ok() ? (*readings)[i].status() : readings.status();
    if (status.ok() && *(*readings)[i]) status = Stamp((*(*readings)[i])->stat);
    if (IsTransient(status)) {
      Retry(*call, status);
    } else if (!status.ok()) {
      Finish(*call, status);
    } else if (CallQueue::Remove(*call); Retire(*call, status, now)) {
      call->Give<std::optional<Record>>(*std::move((*readings)[i]));
    }
  }
  if (!lane.queue.empty()) Wake();
}

Background Dispatcher::SendChildren(CallRef call) {
  const auto self = shared_from_this();
  const std::uint64_t generation = generation_;
  const bool fresh = call->as_read().options.fresh;
  call->sent_ = true;
  in_flight_.PushBack(*call);
  ++children_.in_flight;
  auto names = co_await route_.session->Children(call->path(), fresh || shut_);
  if (generation == generation_ && names.ok()) {
    const absl::Status current = co_await Confirm(fresh);
    if (!current.ok()) names = current;
  }
  if (generation != generation_) co_return;
  --children_.in_flight;

  if (IsTransient(names.status())) {
    Retry(*call, names.status());
  } else if (CallQueue::Remove(*call); Retire(*call, names.status(), loop_->Now())) {
    call->Give<std::vector<std::string>>(std::move(names));
  }
  if (!children_.queue.empty()) Wake();
}

absl::Status Dispatcher::Stamp(Stat& stat) const {
  if (stat.revision >= kRevisionLimit) return RevisionsUsedUp();
  stat.version = Version(stat.version.number(), route_.epoch);
  stat.revision |= std::int64_t{route_.epoch} << kRevisionBits;
  return absl::OkStatus();
}

absl::Status Dispatcher::RevisionsUsedUp() const {
  const Session& session = *route_.session;
  return MakeError(Error::kOverloaded,
                   fmt::format("the revisions of {} have reached {}, and fencing tokens have no "
                               "room for more; migrate to a new store",
                               session.url().ToString(), FormatCount(session.highest_revision())));
}

// Completing.

absl::Status Dispatcher::Unknown(const Call& call, std::string_view cause) {
  const char* const what = call.as_write().transaction ? "transaction on" : "write to";
  return MakeError(Error::kOutcomeUnknown, fmt::format("the {} {} may have been applied: {}", what,
                                                       Quote(call.path()), cause));
}

// Takes the call out of its queue, and completes it with `error`. That may be OK only for a call
// whose result has no value, such as a delete.
void Dispatcher::Finish(Call& call, const absl::Status& error) {
  const CallRef keep = CallQueue::Remove(call);
  PassTurns(call);
  if (Retire(call, error, loop_->Now())) call.End(error);
}

// Does the bookkeeping of a completion. False if the call has already completed.
bool Dispatcher::Retire(Call& call, const absl::Status& status, Time now) {
  if (std::exchange(call.done_, true)) return false;
  deadlines_.Remove(call);
  if (call.charge) admission_.Discharge(*call.charge);
  const auto took = std::chrono::ceil<std::chrono::microseconds>(now - call.arrived_);
  (call.writes() ? stats_.write_microseconds : stats_.read_microseconds).Add(took.count());
  if (status.ok()) {
    retry_delays_.Reset();
    last_setback_.clear();
  } else {
    ++stats_.errors[ErrorOf(status)];
  }
  return true;
}

void Dispatcher::Expire() {
  const Time now = loop_->Now();
  while (!deadlines_.empty() && deadlines_.earliest().deadline_ <= now) {
    const CallRef call(deadlines_.earliest());
    const absl::Status error = Overdue(*call);
    if (!call->writes() || !call->sent_) {
      Finish(*call, error);
      continue;
    }
    // A write in flight may still land. So its caller is told now, but it keeps its turns until
    // Conclude, and the next write to one of its paths cannot overtake it.
    for (const Write& write : call->as_write().operations()) written_.Notify(write.path);
    Retire(*call, error, now);
    call->End(error);
  }
  deadline_timer_at_ = deadlines_.empty() ? Time::max() : deadlines_.earliest().deadline_;
  if (!deadlines_.empty()) deadline_timer_.At(deadline_timer_at_, [this] { Expire(); });
}

absl::Status Dispatcher::Overdue(const Call& call) const {
  const std::string waited = FormatDuration(call.deadline_ - call.arrived_);
  if (call.writes() && call.sent_) return Unknown(call, "no answer in " + waited);
  const auto error = [&](Error kind, std::string_view cause) {
    return MakeError(kind, fmt::format("{} (gave up after {})", cause, waited));
  };
  if (!route_.session) return error(Error::kUnavailable, obstacle_);
  const std::string url = route_.session->url().ToString();
  if (!route_.session->connected()) {
    return error(Error::kUnavailable,
                 fmt::format("cannot reach {}: {}", url, route_.session->detail()));
  }
  if (call.writes() && shut_) {
    return error(Error::kTimeout, fmt::format("writes to {} are paused for a migration", url));
  }
  if (!last_setback_.empty()) return error(Error::kUnavailable, url + ": " + last_setback_);
  return error(Error::kTimeout, fmt::format("no answer from {} about {}", url, Quote(call.path())));
}

StoreStats Dispatcher::Stats() const {
  StoreStats stats = stats_;
  stats.pending_calls = deadlines_.size();
  stats.migrations = route_.epoch;
  return stats;
}

}  // namespace metastore::internal
