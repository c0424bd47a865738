// How the Dispatcher prepares, sends and concludes writes and transactions.
#include <fmt/core.h>

#include <algorithm>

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

}  // namespace

absl::Status Dispatcher::CheckSendable(const Call& call, Time now) const {
  const WriteCall& request = call.request;
  const Session& session = *route_.session;
  const auto lacks = [&](std::string_view what) {
    return MakeError(Error::kUnsupported, fmt::format("{} {}", session.url().ToString(), what));
  };
  // The timer that fails an overdue call may be due after this task.
  if (call.deadline->first <= now) return Overdue(call);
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
bool Dispatcher::Prepare(const std::shared_ptr<Call>& call, Time now) {
  WriteCall& request = call->request;
  absl::Status status = CheckSendable(*call, now);
  if (status.ok() && (HasStaleGuard(request, route_.epoch) || FindStale(request, route_.epoch))) {
    PutIn(call, &in_flight_);
    Translate(call);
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
Background Dispatcher::Translate(std::shared_ptr<Call> call) {
  const auto self = shared_from_this();
  const std::uint64_t generation = generation_;
  // Yield first, because TakeBatch is still packing a batch further up the stack. Any request can
  // find the local deadline passed and end the session. Detach would then clear the route and
  // complete or requeue the calls that TakeBatch has packed.
  (void)co_await Sleep(*loop_, Duration::zero());
  if (generation != generation_) co_return;
  WriteCall& request = call->request;
  const bool of_guard = HasStaleGuard(request, route_.epoch);
  Write& write = of_guard ? request.write : *FindStale(request, route_.epoch);
  std::optional<Version>& version = of_guard ? write.guard->version : write.if_version;
  const std::string path = of_guard ? write.guard->path : write.path;
  const auto translated = co_await route_.translate(path, *version);
  if (generation != generation_ || call->done) co_return;

  const Error kind = ErrorOf(translated);
  if (translated.ok()) {
    version = *translated;
    PutIn(call, &LaneOf(*call).queue, /*front=*/true);
    Wake();
  } else if (IsTransient(translated.status())) {
    Retry(call, translated.status());
  } else if (kind != Error::kBadVersion && kind != Error::kNotFound) {
    Finish(call, translated.status());
  } else if (of_guard) {
    Finish(call, MakeError(Error::kFenced, MessageOf(translated.status())));
  } else {
    const Error reported = write.remove ? kind : Error::kBadVersion;
    Finish(call, About(request, write, MakeError(reported, MessageOf(translated.status()))));
  }
}

Background Dispatcher::SendWrites(Batch batch) {
  METASTORE_CHECK(!shut_);
  const auto self = shared_from_this();
  const std::uint64_t generation = generation_;
  std::vector<Write> writes;
  writes.reserve(batch.size());
  for (const auto& call : batch) {
    Write& write = writes.emplace_back(call->request.write);
    DropEpoch(write.if_version);
    if (write.guard) DropEpoch(write.guard->version);
  }
  stats_.write_batch_sizes.Add(batch.size());
  ++writes_.in_flight;
  Future<Session::Outcomes> applying =
      route_.apply ? route_.apply(std::move(writes)) : route_.session->Apply(std::move(writes));
  auto outcomes = co_await applying;
  if (generation != generation_) co_return;

  for (std::size_t i = 0; i < batch.size(); ++i) {
    Conclude(batch[i], outcomes.ok() ? std::move((*outcomes)[i]) : outcomes.status());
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
    set.operations = call->request.transaction->operations;
    set.guard = call->request.write.guard;
    for (Write& write : set.operations) DropEpoch(write.if_version);
    if (set.guard) DropEpoch(set.guard->version);
  }
  stats_.write_batch_sizes.Add(batch.size());
  ++commits_.in_flight;
  auto outcomes = co_await route_.session->Commit(std::move(sets));
  if (generation != generation_) co_return;

  for (std::size_t i = 0; i < batch.size(); ++i) {
    TransactionCall& transaction = *batch[i]->request.transaction;
    absl::Status status = outcomes.ok() ? (*outcomes)[i].status() : outcomes.status();
    if (status.ok()) transaction.results = *std::move((*outcomes)[i]);
    if (status.ok() && transaction.results.size() != transaction.operations.size()) {
      status = MakeError(Error::kOutcomeUnknown, "the backend gave the wrong count of results");
    }
    Conclude(batch[i], status.ok() ? Result<Written>(Written()) : status);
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
void Dispatcher::Conclude(const std::shared_ptr<Call>& call, Result<Written> outcome) {
  WriteCall& request = call->request;
  const std::span<const Write> operations = request.operations();
  // One for each operation, or none if the call failed.
  std::span<Written> results;
  if (outcome.ok()) {
    results = request.transaction ? request.transaction->results : std::span(&*outcome, 1);
  }
  for (std::size_t i = 0; i < operations.size(); ++i) {
    const Write& write = operations[i];
    if (!write.remove && !write.ephemeral) continue;
    ephemerals_->RecordOutcome(write, outcome.ok() ? Result<Written>(results[i]) : outcome);
  }
  if (IsTransient(outcome.status())) return Retry(call, outcome.status());
  for (std::size_t i = 0; i < operations.size(); ++i) {
    if (operations[i].check && outcome.ok()) continue;
    written_.Notify(outcome.ok() ? results[i].path : operations[i].path);
  }
  call->sent = false;
  if (ErrorOf(outcome) == Error::kOutcomeUnknown) {
    return Finish(call, Unknown(*call, MessageOf(outcome.status())));
  }
  auto* submit = std::get_if<Call::Submit>(&call->reply);
  if (!outcome.ok() || submit == nullptr) return Finish(call, outcome.status());
  for (Written& result : results) {
    const absl::Status stamped = Stamp(result.stat);
    if (!stamped.ok()) return Finish(call, Unknown(*call, MessageOf(stamped)));
  }
  PutIn(call, nullptr);
  PassTurns(*call);
  if (Retire(*call, outcome.status())) submit->promise.Set(std::move(outcome));
}

}  // namespace metastore::internal
