// How the Dispatcher prepares, sends and concludes writes and transactions.
#include <fmt/core.h>

#include <algorithm>
#include <list>

#include "core/continuity.h"
#include "core/dispatcher.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

// Puts stop well short of the limit, so that all that this library wrote stays readable.
constexpr std::int64_t kLastRevisionToPutAt = kRevisionLimit - (std::int64_t{1} << 40);

bool IsPut(const Write& write) { return !write.remove && !write.check; }

bool IsStale(const std::optional<Version>& version, std::uint32_t epoch) {
  return version && version->epoch() != epoch;
}

bool HasStaleGuard(const WriteCall& request, std::uint32_t epoch) {
  return request.write.guard && IsStale(request.write.guard->version, epoch);
}

// The first operation that expects a version of another epoch, or null.
Write* FindStale(WriteCall& request, std::uint32_t epoch) {
  for (Write& write : request.operations()) {
    if (IsStale(write.if_version, epoch)) return &write;
  }
  return nullptr;
}

// `error`, which is about one operation of `request`, as the error of the whole call.
absl::Status About(const WriteCall& request, const Write& operation, const absl::Status& error) {
  if (!request.transaction) return error;
  return BlameOperation(&operation - request.operations().data(), error);
}

// Backends know only their own numbers.
void DropEpoch(std::optional<Version>& version) {
  if (version) version = Version(version->number());
}

// `write` as a backend must see it. Where that takes a copy, `copies` keeps it.
const Write& WithoutEpochs(const Write& write, std::list<Write>& copies) {
  if (!IsStale(write.if_version, 0) && !(write.guard && IsStale(write.guard->version, 0))) {
    return write;
  }
  Write& copy = copies.emplace_back(write);
  DropEpoch(copy.if_version);
  if (copy.guard) DropEpoch(copy.guard->version);
  return copy;
}

std::vector<Write> CopyAll(const std::vector<const Write*>& writes) {
  std::vector<Write> copies;
  copies.reserve(writes.size());
  for (const Write* write : writes) copies.push_back(*write);
  return copies;
}

}  // namespace

absl::Status Dispatcher::CheckSendable(const Call& call, Time now) const {
  const WriteCall& request = call.as_write();
  const Session& session = *route_.session;
  const auto lacks = [&](std::string_view what) {
    return MakeError(Error::kUnsupported, fmt::format("{} {}", session.url().ToString(), what));
  };
  // The timer that fails an overdue call may be due after this task.
  if (call.deadline_ <= now) return Overdue(call);
  // A write that is tried again may have been in flight when the refusal began.
  if (!write_refusal_.ok()) return write_refusal_;
  if (session.highest_revision() >= kLastRevisionToPutAt &&
      std::ranges::any_of(request.operations(), IsPut)) {
    return RevisionsUsedUp();
  }
  if (request.tenure && request.tenure != tenure_) {
    return MakeError(Error::kSessionLost, "the session ended before the write was sent");
  }
  if (request.transaction && !session.traits().transactions) return lacks("has no transactions");
  // No migration waits for a session without a member record, and only single deletes have another
  // way to keep out of one.
  if (request.transaction && !session.full().ok()) {
    return Annotate(session.full(), "until there is room, only single deletes work");
  }
  if (request.write.guard && !session.traits().guarded_writes) {
    return lacks("cannot guard a write atomically");
  }
  absl::Status status = request.precondition ? request.precondition() : absl::OkStatus();
  for (const Write& write : request.operations()) {
    if (!status.ok() || !route_.admit) break;
    status = route_.admit(write.path);
    if (!status.ok()) status = About(request, write, status);
  }
  return status;
}

// Whether the write can go now. If not, it has left its queue.
bool Dispatcher::Prepare(Call& call, Time now) {
  WriteCall& request = call.as_write();
  absl::Status status = CheckSendable(call, now);
  if (status.ok() && (HasStaleGuard(request, route_.epoch) || FindStale(request, route_.epoch))) {
    in_flight_.PushBack(call);
    Translate(CallRef(call));
    return false;
  }
  if (status.ok()) status = ReserveEphemerals(request);
  if (!status.ok()) Finish(call, status);
  return status.ok();
}

// For all of the operations, or for none.
absl::Status Dispatcher::ReserveEphemerals(const WriteCall& request) {
  for (const Write& write : request.operations()) {
    if (!write.ephemeral) continue;
    const absl::Status room = ephemerals_->Reserve(write, route_.session);
    if (room.ok()) continue;
    for (const Write* earlier = request.operations().data(); earlier != &write; ++earlier) {
      ephemerals_->RecordOutcome(*earlier, room);
    }
    return About(request, write, room);
  }
  return absl::OkStatus();
}

// Translates one version of the call, and queues it again.
Background Dispatcher::Translate(CallRef call) {
  const auto self = shared_from_this();
  const std::uint64_t generation = generation_;
  // Yield first, because TakeBatch is still packing a batch further up the stack. Any request can
  // find the local deadline passed and end the session. Detach would then clear the route and
  // complete or requeue the calls that TakeBatch has packed.
  (void)co_await Sleep(*loop_, Duration::zero());
  if (generation != generation_) co_return;
  WriteCall& request = call->as_write();
  const bool of_guard = HasStaleGuard(request, route_.epoch);
  Write& write = of_guard ? request.write : *FindStale(request, route_.epoch);
  std::optional<Version>& version = of_guard ? write.guard->version : write.if_version;
  const std::string path = of_guard ? write.guard->path : write.path;
  const auto translated = co_await route_.translate(path, *version);
  if (generation != generation_ || call->done_) co_return;

  const Error kind = ErrorOf(translated);
  if (translated.ok()) {
    version = *translated;
    LaneOf(*call).queue.PushFront(*call);
    Wake();
  } else if (IsTransient(translated.status())) {
    Retry(*call, translated.status());
  } else if (kind != Error::kBadVersion && kind != Error::kNotFound) {
    Finish(*call, translated.status());
  } else if (of_guard) {
    Finish(*call, MakeError(Error::kFenced, MessageOf(translated.status())));
  } else {
    const Error reported = write.remove ? kind : Error::kBadVersion;
    Finish(*call, About(request, write, MakeError(reported, MessageOf(translated.status()))));
  }
}

Background Dispatcher::SendWrites(Batch batch) {
  METASTORE_CHECK(!shut_);
  const auto self = shared_from_this();
  const std::uint64_t generation = generation_;
  // `batch` keeps them until the backend has answered, even if their calls complete before.
  std::vector<const Write*> writes;
  std::list<Write> copies;
  writes.reserve(batch.size());
  for (const CallRef& call : batch)
    writes.push_back(&WithoutEpochs(call->as_write().write, copies));
  stats_.write_batch_sizes.Add(batch.size());
  ++writes_.in_flight;
  Future<Session::Outcomes> applying = route_.apply
                                           ? route_.apply(CopyAll(writes))
                                           : route_.session->ApplyInPlace(std::move(writes));
  auto outcomes = co_await applying;
  if (generation != generation_) co_return;

  if (!outcomes.ok()) outcomes = Session::Outcomes(batch.size(), outcomes.status());
  const Time now = loop_->Now();
  for (std::size_t i = 0; i < batch.size(); ++i) {
    const CallRef call = std::move(batch[i]);
    Conclude(*call, (*outcomes)[i], now);
  }
  OnBatchAnswered(writes_);
}

Background Dispatcher::SendCommits(Batch batch) {
  METASTORE_CHECK(!shut_);
  const auto self = shared_from_this();
  const std::uint64_t generation = generation_;
  std::vector<WriteSet> sets;
  sets.reserve(batch.size());
  for (const auto& call : batch) {
    WriteSet& set = sets.emplace_back();
    set.operations = call->as_write().transaction->operations;
    set.guard = call->as_write().write.guard;
    for (Write& write : set.operations) DropEpoch(write.if_version);
    if (set.guard) DropEpoch(set.guard->version);
  }
  stats_.write_batch_sizes.Add(batch.size());
  ++commits_.in_flight;
  auto outcomes = co_await route_.session->Commit(std::move(sets));
  if (generation != generation_) co_return;

  const Time now = loop_->Now();
  for (std::size_t i = 0; i < batch.size(); ++i) {
    TransactionCall& transaction = *batch[i]->as_write().transaction;
    absl::Status status = outcomes.ok() ? (*outcomes)[i].status() : outcomes.status();
    if (status.ok()) transaction.results = *std::move((*outcomes)[i]);
    if (status.ok() && transaction.results.size() != transaction.operations.size()) {
      status = MakeError(Error::kOutcomeUnknown, "the backend gave the wrong count of results");
    }
    Result<Written> outcome = status.ok() ? Result<Written>(Written()) : status;
    Conclude(*batch[i], outcome, now);
  }
  OnBatchAnswered(commits_);
}

void Dispatcher::OnBatchAnswered(Lane& lane) {
  METASTORE_CHECK(lane.in_flight > 0);
  --lane.in_flight;
  if (drained()) awaiting_drain_.Complete();
  if (!lane.queue.empty()) Wake();
}

// For a write that was sent. It has kept its turns until now, even if its caller timed out.
void Dispatcher::Conclude(Call& call, Result<Written>& outcome, Time now) {
  WriteCall& request = call.as_write();
  const std::span<const Write> operations = request.operations();
  // One for each operation, or none if the call failed.
  std::span<Written> results;
  if (outcome.ok()) {
    results = request.transaction ? request.transaction->results : std::span(&*outcome, 1);
  }
  for (std::size_t i = 0; i < operations.size(); ++i) {
    const Write& write = operations[i];
    if (!write.remove && !write.ephemeral) continue;
    if (request.transaction && outcome.ok()) {
      ephemerals_->RecordOutcome(write, results[i]);
    } else {
      ephemerals_->RecordOutcome(write, outcome);
    }
  }
  if (IsTransient(outcome.status())) return Retry(call, outcome.status());
  for (std::size_t i = 0; i < operations.size(); ++i) {
    if (operations[i].check && outcome.ok()) continue;
    written_.Notify(outcome.ok() ? results[i].path : operations[i].path);
  }
  call.sent_ = false;
  if (!outcome.ok()) {
    const bool unknown = ErrorOf(outcome) == Error::kOutcomeUnknown;
    return Finish(call, unknown ? Unknown(call, MessageOf(outcome.status())) : outcome.status());
  }
  if (call.gives<void>()) return Finish(call, outcome.status());
  for (Written& result : results) {
    const absl::Status stamped = Stamp(result.stat);
    if (!stamped.ok()) return Finish(call, Unknown(call, MessageOf(stamped)));
  }
  const CallRef keep = CallQueue::Remove(call);
  PassTurns(call);
  if (!Retire(call, outcome.status(), now)) return;
  if (call.gives<Written>()) return call.Give<Written>(*std::move(outcome));
  call.Give<std::vector<Written>>(std::move(request.transaction->results));
}

}  // namespace metastore::internal
