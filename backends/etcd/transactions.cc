#include "backends/etcd/transactions.h"

#include <fmt/core.h>

#include <algorithm>
#include <span>
#include <utility>

#include "backends/etcd/conditions.h"
#include "backends/etcd/leases.h"
#include "backends/etcd/reads.h"
#include "backends/etcd/transaction_plan.h"
#include "core/async.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::etcd {
namespace {

bool IsPut(const Write& write) { return !write.remove && !write.check; }
bool Draws(const WriteSet& set) { return std::ranges::any_of(set.operations, &Write::sequential); }

// Carries one transaction through its tries. It must outlive its future.
class Committer {
 public:
  Committer(SessionContext session, const WriteSet& set, std::span<const std::int64_t> leases)
      : session_(std::move(session)), set_(set), leases_(leases) {}

  Future<std::vector<Written>> Run() {
    absl::Status status = co_await LookBeforeDeleting();
    METASTORE_CO_CHECK(status);
    Backoff backoff(kConflictRetry);
    for (int attempt = 0; attempt < kMaxDrawAttempts; ++attempt) {
      status = co_await ReadSequences();
      METASTORE_CO_CHECK(status);
      const TransactionPlan plan(session_, set_, leases_, numberings_);
      status = co_await CheckAncestors(plan);
      METASTORE_CO_CHECK(status);
      Future<pb::TxnReply> sent = Send(plan);
      const Result<pb::TxnReply> reply = co_await sent;
      if (ErrorOf(reply) == Error::kPermissionDenied) {
        status = co_await AskForLess(plan, reply.status());
        METASTORE_CO_CHECK(status);
        continue;
      }
      METASTORE_CO_CHECK(reply);
      if (reply->held()) co_return Results(plan, *reply);
      status = OnRefused(plan, *reply);
      METASTORE_CO_CHECK(status);
      (void)co_await Sleep(connection().loop(), backoff.Next(connection().loop()));
    }
    co_return MakeError(Error::kUnavailable,
                        "the transaction got no sequence number: other clients kept drawing first");
  }

 private:
  Connection& connection() const { return *session_.connection; }

  absl::Status Refuse(Check check, std::size_t index) const {
    const Write& write = set_.operations[index];
    const absl::Status refusal = Refusal(session_, check, write);
    const bool of_check = write.check && check == Check::kExists;
    return BlameOperation(index,
                          of_check ? MakeError(Error::kBadVersion, MessageOf(refusal)) : refusal);
  }

  // As for a single delete, a read spares the servers the compare of a large subtree.
  Future<void> LookBeforeDeleting() {
    std::vector<pb::Range> ranges;
    std::vector<std::size_t> operations;
    for (std::size_t i = 0; i < set_.operations.size() && !set_.guard; ++i) {
      if (!set_.operations[i].remove || set_.operations[i].if_version) continue;
      for (pb::Range& range : RangesToBeEmpty(connection().layout(), set_, i)) {
        range.set_limit(1);
        range.set_keys_only(true);
        ranges.push_back(std::move(range));
        operations.push_back(i);
      }
    }
    if (ranges.empty()) co_return absl::OkStatus();
    const auto found = co_await ReadRanges(session_, std::move(ranges));
    if (!found.ok()) co_return IsWorthSplitting(found.status()) ? absl::OkStatus() : found.status();
    for (std::size_t i = 0; i < operations.size(); ++i) {
      if (!(*found)[i].pairs().empty()) co_return Refuse(Check::kChildless, operations[i]);
    }
    co_return absl::OkStatus();
  }

  Future<void> ReadSequences() {
    numberings_.clear();
    for (std::size_t i = 0; i < set_.operations.size(); ++i) {
      const std::string parent(ParentOf(set_.operations[i].path));
      if (!set_.operations[i].sequential || numberings_.contains(parent)) continue;
      Future<Sequence> reading = ReadSequence(session_, parent);
      const Result<Sequence> seen = co_await reading;
      METASTORE_CO_CHECK(seen);
      const TransactionPlan::Numbering& numbering = numberings_[parent] = Number(parent, *seen);
      if (numbering.first > kEndOfSequence - std::ssize(set_.operations)) {
        co_return BlameOperation(i, SequenceUsedUp(parent));
      }
    }
    co_return absl::OkStatus();
  }

  // By the rules of a single sequential put.
  TransactionPlan::Numbering Number(const std::string& parent, const Sequence& seen) const {
    const bool written = std::ranges::any_of(set_.operations, [&](const Write& write) {
      return IsPut(write) && !write.sequential && write.path == parent;
    });
    return {seen, std::max(seen.next, seen.parent_version) + gap_,
            !asks_for_less_ && seen.parent_version == 0 && parent != "/" && !written};
  }

  Future<void> CheckAncestors(const TransactionPlan& plan) {
    std::vector<std::string> keys;
    for (const auto& ancestor : plan.unchecked_ancestors()) keys.push_back(ancestor.key);
    if (keys.empty()) co_return absl::OkStatus();
    const auto found = co_await GetKeys(session_, std::move(keys));
    METASTORE_CO_CHECK(found);
    for (std::size_t i = 0; i < found->size(); ++i) {
      const auto& record = (*found)[i];
      if (ErrorOf(record) == Error::kPermissionDenied) continue;
      METASTORE_CO_CHECK(record);
      if (!*record || !(*record)->stat.ephemeral) continue;
      co_return Refuse(Check::kAncestorsPersist, plan.unchecked_ancestors()[i].operation);
    }
    co_return absl::OkStatus();
  }

  Future<pb::TxnReply> Send(const TransactionPlan& plan) const {
    if (std::ranges::any_of(set_.operations, IsPut)) return connection().TransactPuts(plan.txn());
    return connection().Transact(plan.txn(), Effect::kWrites);
  }

  // After a denial. A role on "/jobs/" does not cover "/jobs", so the next try leaves such
  // ancestors out. If that is denied too, this finds the operation to blame.
  Future<void> AskForLess(const TransactionPlan& plan, absl::Status denial) {
    const bool first = !std::exchange(asks_for_less_, true);
    for (std::size_t i = 0; i < set_.operations.size(); ++i) {
      const Write& write = set_.operations[i];
      if (first) {
        const std::string parent(ParentOf(write.path));
        if (IsPut(write)) (void)co_await FindHiddenAncestors(session_, parent);
        continue;
      }
      const std::string key = connection().layout().Key(plan.paths()[i]);
      pb::Txn probe;
      AskPermission(probe, write, key);
      const auto reply = co_await connection().Transact(probe, Effect::kReads);
      if (ErrorOf(reply) != Error::kPermissionDenied) continue;
      co_return BlameOperation(i, AboutKey(denial, write.check ? "read" : "write", key));
    }
    co_return first ? absl::OkStatus() : denial;
  }

  // OK if only the numbers of sequential puts were at fault, so that another try may succeed.
  absl::Status OnRefused(const TransactionPlan& plan, const pb::TxnReply& reply) {
    const std::optional<TransactionPlan::Condition> failed = plan.Failed(reply);
    if (!failed) return Unreadable(Effect::kReads);
    if (failed->check == Check::kCounterUnmoved) return absl::OkStatus();
    if (failed->check == Check::kSessionLives) return Refusal(session_, failed->check, Write());
    if (failed->check == Check::kGuardHolds) {
      return MakeError(Error::kFenced,
                       fmt::format("the transaction is guarded by {}, which is gone or has changed",
                                   Quote(set_.guard->path)));
    }
    if (failed->check == Check::kAbsent && set_.operations[failed->operation].sequential) {
      // Plain puts have taken numbered names. Leave a gap, and a longer one each time.
      gap_ = std::min<std::int64_t>(2 * gap_ + 1, kLongestGap);
      return absl::OkStatus();
    }
    return Refuse(failed->check, failed->operation);
  }

  std::vector<Written> Results(const TransactionPlan& plan, const pb::TxnReply& reply) const {
    std::vector<Written> results;
    for (std::size_t i = 0; i < set_.operations.size(); ++i) {
      results.push_back(Outcome(session_, set_.operations[i], plan.paths()[i], reply));
    }
    return results;
  }

  static constexpr std::int64_t kLongestGap = 1 << 20;

  const SessionContext session_;
  const WriteSet& set_;
  const std::span<const std::int64_t> leases_;
  TransactionPlan::Numberings numberings_;
  std::int64_t gap_ = 0;
  bool asks_for_less_ = false;
};

Future<std::vector<Written>> CommitSet(SessionContext session, const WriteSet& set) {
  const auto spread =
      static_cast<std::size_t>(std::ranges::count_if(set.operations, TakesAnyLease));
  const auto reserved = co_await session.leases->Reserve(spread);
  METASTORE_CO_CHECK(reserved);
  std::vector<std::int64_t> leases;
  auto next = reserved->begin();
  for (const Write& write : set.operations) leases.push_back(TakesAnyLease(write) ? *next++ : 0);

  Committer committer(session, set, leases);
  auto results = co_await committer.Run();
  session.leases->Finish(*reserved);
  co_return std::move(results);
}

}  // namespace

Future<std::vector<Result<std::vector<Written>>>> CommitSets(SessionContext session,
                                                             std::vector<WriteSet> sets) {
  // Those that draw numbers go one after another, since they would only race each other.
  std::vector<std::optional<Future<std::vector<Written>>>> started(sets.size());
  for (std::size_t i = 0; i < sets.size(); ++i) {
    if (!Draws(sets[i])) started[i] = CommitSet(session, sets[i]);
  }
  std::vector<Result<std::vector<Written>>> outcomes;
  for (std::size_t i = 0; i < sets.size(); ++i) {
    if (!started[i]) started[i] = CommitSet(session, sets[i]);
    Future<std::vector<Written>> committing = *std::move(started[i]);
    auto outcome = co_await committing;
    outcomes.push_back(std::move(outcome));
  }
  co_return outcomes;
}

}  // namespace metastore::internal::etcd
