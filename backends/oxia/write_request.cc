#include "backends/oxia/write_request.h"

#include <fmt/core.h>

#include <utility>

#include "core/text.h"

namespace metastore::internal::oxia {
namespace {

namespace pb = wire::oxia;

absl::Status StatusOfOutcome(pb::Outcome outcome, const Mutation& mutation) {
  switch (outcome) {
    case pb::OUTCOME_OK:
      return absl::OkStatus();
    case pb::OUTCOME_NO_KEY:
      return MakeError(Error::kNotFound, Quote(mutation.key) + " does not exist");
    case pb::OUTCOME_WRONG_VERSION:
      return MakeError(Error::kBadVersion,
                       Quote(mutation.key) + (mutation.expected_version == kAbsent
                                                  ? " already exists"
                                                  : " is not at the expected version"));
    case pb::OUTCOME_NO_SESSION:
      return SessionGone();
    default:
      return MakeError(Error::kInternal, fmt::format("Oxia refused the write of {} with status {}",
                                                     Quote(mutation.key), int{outcome}));
  }
}

}  // namespace

Meta TakeMeta(pb::Version& version) {
  Meta meta;
  meta.version = version.id();
  meta.modifications = version.modifications();
  meta.created_ms = version.created_ms();
  meta.modified_ms = version.modified_ms();
  meta.ephemeral = version.has_session();
  if (version.has_identity()) meta.label = std::move(*version.mutable_identity());
  return meta;
}

WriteRequest::WriteRequest(const Shard& shard)
    : shard_(shard.id), session_(shard.session.value_or(kNoSession)) {
  request_.set_shard(shard.id);
}

void WriteRequest::Add(Mutation& mutation, bool in_session) {
  Operations& operations = added_.emplace_back();
  operations.mutation = &mutation;
  std::optional<std::int64_t> expected = mutation.expected_version;
  // An ephemeral put names our session anyway.
  if (mutation.fence || (in_session && !mutation.ephemeral)) {
    const std::int64_t session = mutation.fence ? mutation.fence->SessionOn(shard_) : session_;
    // Each put adds one to the record's count of modifications, and Oxia announces a put as a
    // creation only if it leaves the count at 0. So a new record starts as far below 0 as there are
    // puts to come. If we do not know whether it is new, one more put applies only if it is.
    if (!mutation.remove && !expected) {
      pb::Put& if_new = AddFencingPut(mutation, session);
      if_new.set_expected_version(kAbsent);
      if_new.set_override_modifications(-2);
    }
    operations.fencing_put = request_.puts_size();
    pb::Put& put = AddFencingPut(mutation, session);
    if (expected) put.set_expected_version(*expected);
    // For a delete, this keeps a count that is at its end from overflowing.
    if (expected == kAbsent || (expected && mutation.remove)) put.set_override_modifications(-1);
    expected = kPassingVersion;
  }
  operations.main =
      mutation.remove ? AddDelete(mutation.key, expected) : AddPut(mutation, expected);
  // If the fence has outlived our session, only the first put applies. The record then goes, as it
  // would have gone with the session.
  if (mutation.fence && mutation.ephemeral) AddDelete(mutation.key, kPassingVersion);
}

pb::Put& WriteRequest::AddFencingPut(const Mutation& mutation, std::int64_t session) {
  pb::Put& put = *request_.add_puts();
  put.set_key(mutation.key);
  put.set_session(session);
  put.set_override_version(kPassingVersion);
  // A split divides the operations of a request by it, and these must stay together.
  if (mutation.placement && mutation.placement->partition_key) {
    put.set_partition_key(*mutation.placement->partition_key);
  }
  return put;
}

int WriteRequest::AddPut(Mutation& mutation, std::optional<std::int64_t> expected_version) {
  pb::Put& put = *request_.add_puts();
  put.set_key(mutation.key);
  put.set_value(std::move(mutation.value));
  if (expected_version) put.set_expected_version(*expected_version);
  if (mutation.ephemeral) put.set_session(session_);
  if (!mutation.label.empty()) put.set_identity(mutation.label);
  if (const Placement* placement = mutation.placement.get()) {
    if (placement->partition_key) put.set_partition_key(*placement->partition_key);
    for (const Placement::IndexEntry& entry : placement->indexes) {
      pb::IndexEntry& added = *put.add_indexes();
      added.set_index(entry.index);
      added.set_key(entry.key);
    }
  }
  if (mutation.version) put.set_override_version(*mutation.version);
  if (mutation.modifications) put.set_override_modifications(*mutation.modifications);
  return request_.puts_size() - 1;
}

int WriteRequest::AddDelete(const std::string& key, std::optional<std::int64_t> expected_version) {
  pb::Delete& remove = *request_.add_deletes();
  remove.set_key(key);
  if (expected_version) remove.set_expected_version(*expected_version);
  return request_.deletes_size() - 1;
}

std::vector<Result<Meta>> WriteRequest::Results(const Result<std::string>& bytes) const {
  pb::WriteReply reply;
  absl::Status status = bytes.status();
  if (status.ok() && (!reply.ParseFromString(*bytes) || reply.puts_size() != request_.puts_size() ||
                      reply.deletes_size() != request_.deletes_size())) {
    status = MakeError(Error::kOutcomeUnknown, MessageOf(MalformedReply("WriteStream")));
  }
  std::vector<Result<Meta>> results;
  results.reserve(added_.size());
  for (const Operations& operations : added_) {
    results.push_back(status.ok() ? ResultOf(operations, reply) : status);
  }
  return results;
}

Result<Meta> WriteRequest::ResultOf(const Operations& operations, pb::WriteReply& reply) {
  const Mutation& mutation = *operations.mutation;
  const pb::Outcome outcome = mutation.remove ? reply.deletes(operations.main).outcome()
                                              : reply.puts(operations.main).outcome();
  if (operations.fencing_put != kNone) {
    const pb::PutResult& first = reply.puts(operations.fencing_put);
    if (first.outcome() == pb::OUTCOME_NO_SESSION && mutation.fence) return FenceClosed();
    if (first.outcome() != pb::OUTCOME_OK) return StatusOfOutcome(first.outcome(), mutation);
    if (outcome == pb::OUTCOME_NO_SESSION && mutation.expected_version != kAbsent) {
      return MakeError(Error::kOutcomeUnknown,
                       fmt::format("the session ended as it wrote {}", Quote(mutation.key)));
    }
    // What an unconditional delete has removed may be only the record of its own first put.
    if (mutation.remove && first.version().modifications() == 0) {
      return StatusOfOutcome(pb::OUTCOME_NO_KEY, mutation);
    }
  }
  if (outcome != pb::OUTCOME_OK) return StatusOfOutcome(outcome, mutation);
  if (mutation.remove) return Meta();
  return TakeMeta(*reply.mutable_puts(operations.main)->mutable_version());
}

}  // namespace metastore::internal::oxia
