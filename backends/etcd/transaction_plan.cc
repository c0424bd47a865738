#include "backends/etcd/transaction_plan.h"

#include <metastore/transaction.h>

#include <algorithm>
#include <set>
#include <utility>

#include "backends/etcd/conditions.h"
#include "core/path.h"

namespace metastore::internal::etcd {
namespace {

// The transactions that tell the culprit are nested, and each needs room for its one compare.
constexpr std::size_t kMaxCompares = kMaxOperations - 1;
// An operation takes at most three compares and three changes. The session and the guard take one
// compare each, and ancestors get those that are left.
static_assert(3 * kMaxTransactionOperations + 2 <= kMaxCompares);

bool NeedsNoChildren(const Write& write) {
  return write.remove || (write.ephemeral && !write.sequential);
}

bool IsBelow(const Write& write, const Write& other) {
  return IsWithin(ParentOf(write.path), other.path);
}

}  // namespace

std::vector<pb::Range> RangesToBeEmpty(const Layout& layout, const WriteSet& set,
                                       std::size_t index) {
  const Write& write = set.operations[index];
  if (!NeedsNoChildren(write)) return {};
  std::set<std::string> deleted;
  for (const Write& other : set.operations) {
    if (NeedsNoChildren(other) && IsBelow(write, other)) return {};
    if (other.remove && IsBelow(other, write)) deleted.insert(layout.Key(other.path));
  }
  std::vector<pb::Range> ranges;
  std::string from = layout.Below(write.path);
  const std::string end = EndOf(from);
  for (const std::string& key : deleted) {
    ranges.push_back(RangeOf(std::exchange(from, key + '\0'), key));
  }
  ranges.push_back(RangeOf(std::move(from), end));
  return ranges;
}

TransactionPlan::TransactionPlan(const SessionContext& session, const WriteSet& set,
                                 std::span<const std::int64_t> leases,
                                 const Numberings& numberings) {
  const Layout& layout = session.connection->layout();
  RequireMayWrite(*this, session, set.guard);
  // These come first, because a name that another client has drawn is no reason to leave a gap.
  for (const auto& [parent, numbering] : numberings) {
    SaysRevision(Require(Check::kCounterUnmoved, layout.CounterKey(parent)),
                 numbering.seen.counter_revision);
    Require(Check::kCounterUnmoved, layout.Key(parent)).set_version(numbering.seen.parent_version);
  }
  std::map<std::string_view, std::int64_t> drawn;
  for (; operation_ < set.operations.size(); ++operation_) {
    const Write& write = set.operations[operation_];
    std::string& path = paths_.emplace_back(write.path);
    if (write.sequential) {
      const auto& [parent, numbering] = *numberings.find(ParentOf(write.path));
      // etcd refuses to change one key twice, so skip the name of a record that is being deleted.
      do {
        path = SequentialPath(write.path, numbering.first + drawn[parent]++);
      } while (std::ranges::count(set.operations, path, &Write::path) != 0);
    }
    const std::string key = layout.Key(path);
    // In the order of a single write's checks, so that the same one is reported.
    if (write.if_absent || write.sequential) Require(Check::kAbsent, key);
    for (const pb::Range& range : RangesToBeEmpty(layout, set, operation_)) {
      Require(Check::kChildless, range.key()).set_end(range.end());
    }
    if (write.remove || (write.check && !write.if_absent))
      SaysPresent(Require(Check::kExists, key));
    if (write.if_version) SaysVersion(Require(Check::kAtVersion, key), *write.if_version);
    if (write.remove) {
      Delete(key);
      Delete(layout.CounterKey(path));
    } else if (!write.check) {
      Put(key, write.value, leases[operation_]);
    }
  }
  for (const auto& [parent, numbering] : numberings) {
    Put(layout.CounterKey(parent), std::to_string(numbering.first + drawn[parent]), 0);
    if (numbering.create_parent) Put(layout.Key(parent), "", 0);
  }
  RequirePersistentAncestors(session, set);
  for (const pb::Compare& compare : txn_.compares()) {
    *txn_.add_otherwise()->mutable_txn()->add_compares() = compare;
  }
}

void TransactionPlan::RequirePersistentAncestors(const SessionContext& session,
                                                 const WriteSet& set) {
  std::set<std::string> seen = session.connection->hidden_ancestors();
  for (operation_ = 0; operation_ < set.operations.size(); ++operation_) {
    const Write& write = set.operations[operation_];
    if (write.remove || write.check) continue;
    for (std::string& key : AncestorKeys(session.connection->layout(), ParentOf(write.path))) {
      if (!seen.insert(key).second) continue;
      if (conditions_.size() < kMaxCompares) {
        SaysLease(Require(Check::kAncestorsPersist, std::move(key)), 0);
      } else {
        unchecked_ancestors_.push_back({std::move(key), operation_});
      }
    }
  }
}

pb::Compare& TransactionPlan::Require(Check check, std::string key) {
  conditions_.push_back({check, operation_});
  pb::Compare& compare = *txn_.add_compares();
  compare.set_key(std::move(key));
  compare.set_version(0);
  return compare;
}

void TransactionPlan::Put(std::string key, const std::string& value, std::int64_t lease) {
  pb::Put& put = *txn_.add_then()->mutable_put();
  put.set_key(std::move(key));
  put.set_value(value);
  put.set_lease(lease);
}

void TransactionPlan::Delete(std::string key) {
  txn_.add_then()->mutable_remove()->set_key(std::move(key));
}

std::optional<TransactionPlan::Condition> TransactionPlan::Failed(const pb::TxnReply& reply) const {
  for (int i = 0; i < reply.replies_size(); ++i) {
    if (!reply.replies(i).txn().held()) return conditions_[i];
  }
  return std::nullopt;
}

}  // namespace metastore::internal::etcd
