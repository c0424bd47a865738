#include "core/dispatcher.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/continuity.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kMaxListingsInFlight = 256;
constexpr Duration kLongestTimeout = std::chrono::hours(24 * 365);

}  // namespace

Dispatcher::Dispatcher(std::shared_ptr<EventLoop> loop, const Options& options,
                       Admission& admission)
    : loop_(std::move(loop)),
      default_timeout_(options.timeout),
      read_only_(options.read_only),
      admission_(admission),
      deadline_timer_(*loop_),
      retry_timer_(*loop_),
      retry_delays_(kRequestRetry) {}

// Queues.

void Dispatcher::Add(const std::shared_ptr<Call>& call) {
  AssertOnLoop(*loop_);
  call->arrived = loop_->Now();
  const Time deadline = call->arrived + std::clamp(call->request.timeout.value_or(default_timeout_),
                                                   Duration::zero(), kLongestTimeout);
  call->deadline = deadlines_.emplace_hint(deadlines_.end(), deadline, call.get());
  if (!refusal_.ok()) return Finish(call, refusal_);
  if (call->writes() && !write_refusal_.ok()) return Finish(call, write_refusal_);
  if (deadline < deadline_timer_at_) {
    deadline_timer_at_ = deadline;
    deadline_timer_.At(deadline, [this] { Expire(); });
  }
  Enqueue(call);
}

void Dispatcher::PutIn(const std::shared_ptr<Call>& call, Call::Queue* queue, bool front) {
  Call& moved = *call;
  Call::Queue* from = std::exchange(moved.queue, queue);
  if (queue == nullptr) {
    if (from != nullptr) from->erase(moved.position);
  } else if (from != nullptr) {
    queue->splice(front ? queue->begin() : queue->end(), *from, moved.position);
  } else {
    moved.position = queue->insert(front ? queue->begin() : queue->end(), call);
  }
}

Dispatcher::Lane& Dispatcher::LaneOf(const Call& call) {
  if (call.writes()) return call.request.transaction ? commits_ : writes_;
  if (std::holds_alternative<Call::Get>(call.reply)) return call.fresh ? fresh_gets_ : gets_;
  return std::holds_alternative<Call::Children>(call.reply) ? children_ : ready_;
}

void Dispatcher::Enqueue(const std::shared_ptr<Call>& call) {
  Lane& lane = LaneOf(*call);
  const bool in_order = call->writes() || &lane == &fresh_gets_;
  if (in_order && !turns_.Join(*call)) return PutIn(call, &awaiting_turns_);
  PutIn(call, &lane.queue);
  Wake();
}

void Dispatcher::PassTurns(Call& call) {
  for (Call* next : turns_.Leave(call)) {
    PutIn(*next->position, &LaneOf(*next).queue);
    Wake();
  }
}

// For a call that is known to have changed nothing.
void Dispatcher::Retry(const std::shared_ptr<Call>& call, const absl::Status& cause) {
  call->sent = false;
  if (call->done) return Finish(call, cause);
  last_setback_ = MessageOf(cause);
  PutIn(call, &resting_);
  if (retry_timer_.armed()) return;
  retry_timer_.After(retry_delays_.Next(*loop_), [this] { Requeue(resting_); });
}

void Dispatcher::Requeue(Call::Queue& calls) {
  while (!calls.empty()) PutIn(calls.back(), &LaneOf(*calls.back()).queue, /*front=*/true);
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
    const std::shared_ptr<Call> call = in_flight_.front();
    if (call->writes() && call->sent) {
      Conclude(call, MakeError(Error::kOutcomeUnknown, cause));
    } else {
      Retry(call, MakeError(Error::kUnavailable, cause));
    }
  }
  route_ = Route();
  for (Lane* lane : {&gets_, &fresh_gets_, &children_, &writes_, &commits_}) lane->in_flight = 0;
  awaiting_drain_.Complete();
  if (!tenure_ || !tenure_->ended()) return;
  // A write that is tied to the ended tenure can never be sent. Fail it now, rather than when the
  // next session opens.
  Batch orphans;
  for (const auto& [deadline, call] : deadlines_) {
    if (call->request.tenure) orphans.push_back(*call->position);
  }
  for (const auto& call : orphans) Finish(call, MakeError(Error::kSessionLost, cause));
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
  Batch calls;
  for (const auto& [deadline, call] : deadlines_) {
    if (!call->sent && (call->writes() || !writes_only)) calls.push_back(*call->position);
  }
  for (const auto& call : calls) Finish(call, error);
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
  while (MaySend(ready_, 1)) Finish(Batch::value_type(ready_.queue.front()), absl::OkStatus());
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
  while (MaySend(children_, kMaxListingsInFlight)) SendChildren(children_.queue.front());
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
    std::shared_ptr<Call> call = lane.queue.front();
    const std::size_t size = SizeOf(call->request);
    if (!batch.empty() && bytes + size > traits.max_batch_bytes) break;
    if (call->writes() && !Prepare(call, now)) continue;
    bytes += size;
    operations += std::max<std::size_t>(call->request.operations().size(), 1);
    batch.push_back(call);
    call->sent = true;
    PutIn(call, &in_flight_);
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

  for (std::size_t i = 0; i < batch.size(); ++i) {
    const std::shared_ptr<Call>& call = batch[i];
    absl::Status status = readings.ok() ? (*readings)[i].status() : readings.status();
    if (status.ok() && *(*readings)[i]) status = Stamp((*(*readings)[i])->stat);
    if (IsTransient(status)) {
      Retry(call, status);
    } else if (!status.ok()) {
      Finish(call, status);
    } else if (PutIn(call, nullptr); Retire(*call, status)) {
      std::get<Call::Get>(call->reply).promise.Set(*std::move((*readings)[i]));
    }
  }
  if (!lane.queue.empty()) Wake();
}

Background Dispatcher::SendChildren(std::shared_ptr<Call> call) {
  const auto self = shared_from_this();
  const std::uint64_t generation = generation_;
  call->sent = true;
  PutIn(call, &in_flight_);
  ++children_.in_flight;
  auto names = co_await route_.session->Children(call->path(), call->fresh || shut_);
  if (generation == generation_ && names.ok()) {
    const absl::Status current = co_await Confirm(call->fresh);
    if (!current.ok()) names = current;
  }
  if (generation != generation_) co_return;
  --children_.in_flight;

  if (IsTransient(names.status())) {
    Retry(call, names.status());
  } else if (PutIn(call, nullptr); Retire(*call, names.status())) {
    std::get<Call::Children>(call->reply).promise.Set(std::move(names));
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
  const char* const what = call.request.transaction ? "transaction on" : "write to";
  return MakeError(Error::kOutcomeUnknown, fmt::format("the {} {} may have been applied: {}", what,
                                                       Quote(call.path()), cause));
}

// Takes the call out of its queue, and completes it with `error`. That may be OK only for a call
// whose result has no value, such as a delete.
void Dispatcher::Finish(const std::shared_ptr<Call>& call, const absl::Status& error) {
  PutIn(call, nullptr);
  PassTurns(*call);
  if (Retire(*call, error)) std::visit([&](auto& kind) { kind.promise.Set(error); }, call->reply);
}

// Does the bookkeeping of a completion. False if the call has already completed.
bool Dispatcher::Retire(Call& call, const absl::Status& status) {
  if (std::exchange(call.done, true)) return false;
  deadlines_.erase(call.deadline);
  if (call.charge) admission_.Discharge(*call.charge);
  const auto took = std::chrono::ceil<std::chrono::microseconds>(loop_->Now() - call.arrived);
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
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    const std::shared_ptr<Call> call = *deadlines_.begin()->second->position;
    const absl::Status error = Overdue(*call);
    if (!call->writes() || !call->sent) {
      Finish(call, error);
      continue;
    }
    // A write in flight may still land. So its caller is told now, but it keeps its turns until
    // Conclude, and the next write to one of its paths cannot overtake it.
    for (const Write& write : call->request.operations()) written_.Notify(write.path);
    Retire(*call, error);
    std::visit([&](auto& kind) { kind.promise.Set(error); }, call->reply);
  }
  deadline_timer_at_ = deadlines_.empty() ? Time::max() : deadlines_.begin()->first;
  if (!deadlines_.empty()) deadline_timer_.At(deadline_timer_at_, [this] { Expire(); });
}

absl::Status Dispatcher::Overdue(const Call& call) const {
  const std::string waited = FormatDuration(call.deadline->first - call.arrived);
  if (call.writes() && call.sent) return Unknown(call, "no answer in " + waited);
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
