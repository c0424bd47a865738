#include "backends/zookeeper/writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <utility>

#include "backends/zookeeper/quota.h"
#include "backends/zookeeper/record_limits.h"
#include "backends/zookeeper/transaction_batch.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::zk {
namespace {

// A sequence cannot be set, only used up, which takes minutes for this many numbers.
constexpr std::int64_t kMaxAdvance = 10'000'000;
constexpr std::size_t kMaxFillersAtOnce = 1000;
// In a transaction, each path has its length in front.
constexpr std::size_t kLengthOfPath = 4;

// For a step that only prepares a write, and that does no harm if it is repeated.
absl::Status AsPreparation(const absl::Status& status) {
  if (ErrorOf(status) != Error::kOutcomeUnknown) return status;
  return MakeError(Error::kUnavailable, MessageOf(status));
}

bool CreatesEphemeral(const Op& op) { return op.kind == Op::Kind::kCreate && op.ephemeral; }

// What `ops` would add to the transaction that ends the session.
std::size_t EphemeralBytes(const std::vector<Op>& ops) {
  constexpr std::size_t kDigits = 10;
  std::size_t bytes = 0;
  for (const Op& op : ops) {
    if (CreatesEphemeral(op))
      bytes += op.path.size() + kLengthOfPath + (op.sequential ? kDigits : 0);
  }
  return bytes;
}

absl::Status TooLarge(std::string_view server_path, std::size_t bytes) {
  return MakeError(
      Error::kInvalidArgument,
      fmt::format("the request that writes the znode {} takes {} bytes, and ZooKeeper refuses a "
                  "request of that size; raise jute.maxbuffer on its servers",
                  Quote(server_path), FormatCount(bytes)));
}

}  // namespace

std::string Writer::StampPath() const { return fmt::format("{}/{:x}", kStampsPath, session_.id()); }

Planner::Setting Writer::CurrentSetting() const {
  return {session_.id(), AclBytes(session_.access()), chroot_.ToServer(StampPath()), expect_absent_,
          check_sequences_};
}

Future<std::vector<Result<Written>>> Writer::Apply(std::vector<Write> writes) {
  std::vector<const Write*> kept;
  kept.reserve(writes.size());
  for (const Write& write : writes) kept.push_back(&write);
  Future<std::vector<Result<Written>>> applying = ApplyInPlace(std::move(kept));
  co_return co_await applying;
}

Future<std::vector<Result<Written>>> Writer::ApplyInPlace(std::vector<const Write*> writes) {
  Batch batch(writes, chroot_, CurrentSetting());
  SiblingListings listings(writes, chroot_);
  for (bool first = true; !batch.done(); first = false) {
    const absl::Status advanced = co_await Advance(batch, first, &listings);
    if (!advanced.ok()) batch.FailRest(AsPreparation(advanced));
  }
  expect_absent_ = batch.expect_absent();
  check_sequences_ = check_sequences_ || batch.check_sequences();
  std::vector<Result<Written>> results = batch.TakeResults();
  listings.Deliver(results, reader_);
  co_return results;
}

Future<std::vector<Result<std::vector<Written>>>> Writer::Apply(std::vector<WriteSet> sets) {
  const Planner::Setting setting = CurrentSetting();
  std::deque<TransactionPlan> transactions;
  std::vector<TransactionPlan*> packed;
  for (WriteSet& set : sets) {
    TransactionPlan& plan = transactions.emplace_back(std::move(set), chroot_, setting);
    if (!plan.done() && plan.Questions().empty()) packed.push_back(&plan);
  }
  if (packed.size() > 1) (void)co_await Send(std::move(packed));

  std::vector<Future<void>> alone;
  for (TransactionPlan& plan : transactions) {
    if (!plan.done()) alone.push_back(Send({&plan}));
  }
  (void)co_await AllOf(std::move(alone));

  std::vector<Result<std::vector<Written>>> results;
  std::ptrdiff_t creations_ahead = 0;
  for (TransactionPlan& plan : transactions) {
    creations_ahead += plan.creations_ahead();
    results.push_back(plan.TakeResult());
  }
  if (creations_ahead != 0) expect_absent_ = creations_ahead > 0;
  co_return results;
}

Future<void> Writer::Send(std::vector<TransactionPlan*> transactions) {
  TransactionBatch batch(std::move(transactions), CurrentSetting());
  for (bool first = true; !batch.done(); first = false) {
    const absl::Status advanced = co_await Advance(batch, first);
    if (!advanced.ok()) batch.FailRest(AsPreparation(advanced));
  }
  co_return absl::OkStatus();
}

// One multi, with what must come before and after it.
Future<void> Writer::Advance(Planner& batch, bool first, SiblingListings* listings) {
  if (const std::vector<std::string> paths = batch.Questions(); !paths.empty()) {
    const Result<std::vector<Node>> nodes = co_await reader_.Read(Query::kData, paths, first);
    METASTORE_CO_CHECK(nodes);
    batch.Learn(paths, *nodes);
    if (batch.done()) co_return absl::OkStatus();
  }

  const std::shared_ptr<RequestLimit> limit = session_.request_limit();
  std::vector<Op>& ops = batch.Plan(limit->budget());
  if (batch.plan_uses_stamp() && !has_stamp_) {
    const absl::Status stamped = co_await Ensure(StampPath(), true);
    if (!stamped.ok()) {
      batch.FailCreates(stamped, /*only_ephemeral=*/false);
      co_return absl::OkStatus();
    }
    has_stamp_ = true;
  }
  Result<std::optional<Verdict>> refusal = co_await inheritance_.Assign(ops);
  METASTORE_CO_CHECK(refusal);
  std::size_t acl_bytes = 0;
  for (const Op& op : ops) {
    acl_bytes = std::max(acl_bytes, AclBytes(op.acl, session_.access()));
  }
  if (batch.AllowForAcls(acl_bytes)) co_return absl::OkStatus();

  const std::size_t reserved = EphemeralBytes(ops);
  ephemeral_bytes_ += reserved;
  const Result<bool> fits = co_await CheckSizes(batch, ops, *limit);
  if (!fits.ok() || !*fits) {
    ephemeral_bytes_ -= reserved;
    co_return fits.status();
  }
  Result<Verdict> verdict;
  if (*refusal) {
    verdict = **std::move(refusal);
  } else {
    verdict = co_await Commit(ops, listings);
  }
  if (ErrorOf(verdict) != Error::kOutcomeUnknown) ephemeral_bytes_ -= reserved;
  if (verdict.ok() && verdict->code == Code::kOk) NoteEphemerals(ops, *verdict);
  if (!verdict.ok()) {
    batch.FailPlan(verdict.status());
    co_return verdict.status();
  }

  const Planner::Chore chore = batch.Digest(*std::move(verdict));
  if (chore.restore_stamp) has_stamp_ = false;
  if (chore.skip_numbers == 0) co_return absl::OkStatus();
  // If this fails, so will the next try of the one write that needs it.
  (co_await SkipNumbers(chore.parent, chore.skip_numbers)).IgnoreError();
  co_return absl::OkStatus();
}

// Whether the plan may be sent. If not, the next one is smaller, or lacks the writes at fault.
Future<bool> Writer::CheckSizes(Planner& batch, const std::vector<Op>& ops, RequestLimit& limit) {
  // A restore brings such a value, which may be as large as the server allows to the byte.
  if (ops.size() == 1 && ops[0].kind == Op::Kind::kSet && ops[0].data.size() > kMaxValueBytes) {
    const std::size_t bytes = BytesOfSet(ops[0].path.size(), ops[0].data.size());
    const Result<bool> fits = co_await limit.Admits(bytes);
    if (fits.ok() && !*fits) batch.FailPlan(TooLarge(ops[0].path, bytes));
    co_return fits;
  }
  // Only a transaction can be this large, by the creates of its parents.
  if (batch.plan_bytes() > kLargestRequest) {
    batch.FailPlan(
        MakeError(Error::kInvalidArgument,
                  fmt::format("with its missing parents, the transaction takes {} bytes, "
                              "and ZooKeeper's limit is {}; put the parents first",
                              FormatCount(batch.plan_bytes()), FormatCount(kLargestRequest))));
    co_return false;
  }
  const Result<bool> request_fits = co_await limit.Admits(batch.plan_bytes());
  METASTORE_CO_CHECK(request_fits);
  if (!*request_fits) {
    const Op& last = ops[ops.size() - (batch.plan_uses_stamp() ? 2 : 1)];
    if (!batch.plan_can_shrink()) batch.FailPlan(TooLarge(last.path, batch.plan_bytes()));
    co_return false;
  }
  if (EphemeralBytes(ops) == 0) co_return true;

  // The store keeps a session's ephemeral paths within the default limit. This is for a lower one.
  // The sum is rounded up, or each new path would be a new size to try.
  constexpr std::size_t kStep = 4 << 10;
  const std::size_t end_bytes = std::min((ephemeral_bytes_ / kStep + 1) * kStep, kLargestRequest);
  const Result<bool> end_fits = co_await limit.Admits(end_bytes);
  METASTORE_CO_CHECK(end_fits);
  if (!*end_fits) {
    batch.FailCreates(MakeError(Error::kOverloaded,
                                "this session's ephemeral paths would add up to more than "
                                "ZooKeeper's jute.maxbuffer, and a server cannot restart after "
                                "ending such a session; use fewer, or raise that limit"),
                      /*only_ephemeral=*/true);
  }
  co_return *end_fits;
}

void Writer::NoteEphemerals(const std::vector<Op>& ops, const Verdict& verdict) {
  for (std::size_t i = 0; i < ops.size(); ++i) {
    const Op& op = ops[i];
    const std::string& path = op.sequential ? verdict.results[i].numbered_path : op.path;
    if (CreatesEphemeral(op)) {
      if (ephemerals_.insert(std::hash<std::string>()(path)).second) {
        ephemeral_bytes_ += path.size() + kLengthOfPath;
      }
    } else if (op.kind == Op::Kind::kDelete &&
               ephemerals_.erase(std::hash<std::string>()(path)) > 0) {
      ephemeral_bytes_ -= path.size() + kLengthOfPath;
    }
  }
}

Future<Verdict> Writer::Commit(const std::vector<Op>& ops, SiblingListings* listings) {
  const auto connection = session_.connection();
  METASTORE_CO_CHECK(connection);
  Future<Verdict> committing = (*connection)->Commit(ops);
  if (listings != nullptr) listings->OnSent(**connection);
  Result<Verdict> verdict = co_await committing;
  reader_.NoteWrite();
  METASTORE_CO_CHECK(verdict);
  for (const OpResult& result : verdict->results) {
    // Only the member record, a session's first write, can fail here, and it ends with the session.
    // The epoch changes only while the session has no connection, and ZooKeeperSession then checks
    // it.
    const absl::Status in_range = CheckZxid(result.stat.mzxid);
    METASTORE_CO_CHECK(in_range);
    session_.NoteZxid(result.stat.mzxid);
  }
  if (verdict->code != Code::kQuotaExceeded) co_return verdict;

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
  while (count > 0) {
    const std::shared_ptr<RequestLimit> limit = session_.request_limit();
    const std::size_t room = (limit->budget() - kRequestFraming) / pair_bytes;
    const std::size_t pairs = std::clamp<std::size_t>(
        room, 1, std::min(kMaxFillersAtOnce, static_cast<std::size_t>(count)));
    const std::size_t bytes = kRequestFraming + pairs * pair_bytes;
    const Result<bool> admitted = co_await limit->Admits(bytes);
    METASTORE_CO_CHECK(admitted);
    if (!*admitted && pairs == 1) co_return TooLarge(create.path, bytes);
    if (!*admitted) continue;

    std::vector<Op> ops;
    for (; ops.size() < 2 * pairs; --count) ops.insert(ops.end(), {create, remove});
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
