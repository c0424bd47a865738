#include "backends/zookeeper/writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "backends/zookeeper/quota.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::zk {
namespace {

// A sequence cannot be set, only used up, which takes minutes for this many numbers.
constexpr std::int64_t kMaxAdvance = 10'000'000;
constexpr std::size_t kMaxFillersAtOnce = 1000;

// For a step that only prepares a write, and that does no harm if it is repeated.
absl::Status AsPreparation(const absl::Status& status) {
  if (ErrorOf(status) != Error::kOutcomeUnknown) return status;
  return MakeError(Error::kUnavailable, MessageOf(status));
}

}  // namespace

std::string Writer::StampPath() const { return fmt::format("{}/{:x}", kStampsPath, session_.id()); }

Future<std::vector<Result<Written>>> Writer::Apply(std::vector<Write> writes) {
  Batch batch(std::move(writes), chroot_,
              {session_.id(), AclBytes(session_.access()), chroot_.ToServer(StampPath()),
               expect_absent_, check_sequences_});
  for (bool first = true; !batch.done(); first = false) {
    const absl::Status advanced = co_await Advance(batch, first);
    if (!advanced.ok()) batch.FailRest(AsPreparation(advanced));
  }
  expect_absent_ = batch.expect_absent();
  check_sequences_ = check_sequences_ || batch.check_sequences();
  co_return batch.TakeResults();
}

// One transaction, with what must come before and after it.
Future<void> Writer::Advance(Batch& batch, bool first) {
  if (const std::vector<std::string> paths = batch.Questions(); !paths.empty()) {
    const Result<std::vector<Node>> nodes = co_await reader_.Read(Query::kData, paths, first);
    METASTORE_CO_CHECK(nodes);
    batch.Learn(paths, *nodes);
    if (batch.done()) co_return absl::OkStatus();
  }

  std::vector<Op>& ops = batch.Plan();
  if (batch.plan_uses_stamp() && !has_stamp_) {
    const absl::Status stamped = co_await Ensure(StampPath(), true);
    if (!stamped.ok()) {
      batch.FailCreates(stamped);
      co_return absl::OkStatus();
    }
    has_stamp_ = true;
  }
  Result<std::optional<Verdict>> refusal = co_await inheritance_.Assign(ops);
  METASTORE_CO_CHECK(refusal);
  std::size_t acl_bytes = 0;
  for (const Op& op : ops) {
    acl_bytes = std::max(acl_bytes, AclBytes(op.acl, session_.access().username));
  }
  if (batch.AllowForAcls(acl_bytes)) co_return absl::OkStatus();

  Result<Verdict> verdict;
  if (*refusal) {
    verdict = **std::move(refusal);
  } else {
    verdict = co_await Commit(ops);
  }
  if (!verdict.ok()) {
    batch.FailPlan(verdict.status());
    co_return verdict.status();
  }

  const Batch::Chore chore = batch.Digest(*std::move(verdict));
  if (chore.restore_stamp) has_stamp_ = false;
  if (chore.skip_numbers == 0) co_return absl::OkStatus();
  // If this fails, so will the next try of the one write that needs it.
  (co_await SkipNumbers(chore.parent, chore.skip_numbers)).IgnoreError();
  co_return absl::OkStatus();
}

Future<Verdict> Writer::Commit(const std::vector<Op>& ops) {
  const auto connection = session_.connection();
  METASTORE_CO_CHECK(connection);
  Result<Verdict> verdict = co_await (*connection)->Commit(ops);
  reader_.NoteWrite();
  if (!verdict.ok() || verdict->code != Code::kQuotaExceeded) co_return verdict;

  const std::string& path = ops[verdict->culprit].path;
  const auto quota = co_await FindQuota(reader_, path);
  if (quota.ok() && *quota) {
    verdict->explanation =
        MakeError(Error::kOverloaded,
                  fmt::format("the znode {} would exceed {}", Quote(path), (*quota)->Describe()));
  }
  co_return verdict;
}

Future<void> Writer::Ensure(std::string path, bool ephemeral) {
  std::vector<Write> writes;
  Write& write = writes.emplace_back(Write::Put(std::move(path), ""));
  write.if_absent = true;
  write.ephemeral = ephemeral;
  const auto results = co_await Apply(std::move(writes));
  METASTORE_CO_CHECK(results);
  const absl::Status& status = results->front().status();
  co_return ErrorOf(status) == Error::kBadVersion ? absl::OkStatus() : AsPreparation(status);
}

Future<std::int64_t> Writer::NextSequence(std::string parent) {
  std::vector<std::string> paths = {chroot_.ToServer(parent)};
  const auto nodes = co_await reader_.Read(Query::kData, std::move(paths), true);
  METASTORE_CO_CHECK(nodes);
  const Node& node = nodes->front();
  if (node.code == Code::kNoNode) co_return 0;
  if (node.code != Code::kOk) co_return ToStatus(node.code, parent);
  co_return NextSequenceOf(node.stat);
}

Future<void> Writer::AdvanceSequence(std::string parent, std::int64_t next) {
  const Result<std::int64_t> present = co_await NextSequence(parent);
  METASTORE_CO_CHECK(present);
  if (next - *present > kMaxAdvance || next > kEndOfSequence) {
    co_return MakeError(
        Error::kUnsupported,
        fmt::format("the sequence of {} cannot go from {} to {}: ZooKeeper counts to 2,147,483,647 "
                    "one by one, and can be advanced by at most {}",
                    Quote(parent), FormatCount(*present), FormatCount(next),
                    FormatCount(kMaxAdvance)));
  }
  if (*present == 0) {
    const absl::Status created = co_await Ensure(parent, false);
    METASTORE_CO_CHECK(created);
  }
  co_return co_await SkipNumbers(chroot_.ToServer(parent), next - *present);
}

// The next number is how many children the parent has ever had.
Future<void> Writer::SkipNumbers(std::string server_parent, std::int64_t count) {
  const Op create = {.kind = Op::Kind::kCreate, .path = JoinPath(server_parent, kFillerName)};
  const Op remove = {.kind = Op::Kind::kDelete, .path = create.path};
  const std::size_t pair_bytes = create.bytes() + AclBytes(session_.access()) + remove.bytes();
  const std::size_t most_steps = 2 * std::min(kMaxFillersAtOnce, kBatchBytes / pair_bytes);
  while (count > 0) {
    std::vector<Op> ops;
    for (; count > 0 && ops.size() < most_steps; --count) ops.insert(ops.end(), {create, remove});
    const Result<Verdict> verdict = co_await Commit(ops);
    if (!verdict.ok()) co_return AsPreparation(verdict.status());
    METASTORE_CO_CHECK(verdict->explanation);
    if (verdict->code != Code::kOk) {
      co_return ToStatus(verdict->code, chroot_.FromServer(create.path));
    }
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal::zk
