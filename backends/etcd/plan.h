// One write as a transaction.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backends/etcd/errors.h"

namespace metastore::internal::etcd {

// What a write needs to be true.
enum class Check {
  kSessionLives,
  kGuardHolds,
  kAncestorsPersist,
  kChildless,
  kExists,
  kAbsent,
  kAtVersion,
  kCounterUnmoved,
};

// A change behind a series of checks. Each check is a transaction nested in the one before, so the
// depth of the reply tells which one failed.
class Plan {
 public:
  // Starts a check, and returns its first compare.
  pb::Compare& Require(Check check, std::string key) {
    innermost_ = innermost_ ? innermost_->add_then()->mutable_txn() : outermost_.get();
    checks_.push_back(check);
    return And(std::move(key));
  }

  // Adds a compare to the latest check. Unless it is changed, it says that `key` is absent.
  pb::Compare& And(std::string key) {
    ++cost_;
    pb::Compare& compare = *innermost_->add_compares();
    compare.set_key(std::move(key));
    compare.set_version(0);
    return compare;
  }

  void Put(std::string key, const std::string& value, std::int64_t lease) {
    pb::Put& put = *AddChange().mutable_put();
    put.set_key(std::move(key));
    put.set_value(value);
    put.set_lease(lease);
  }

  void Delete(std::string key) { AddChange().mutable_remove()->set_key(std::move(key)); }

  // Lets the latest check pass after all if the compare that this returns holds for `key`. The
  // plan's only change is then to delete that key.
  pb::Compare& OrElseDelete(std::string key) {
    ++cost_;
    pb::Txn& fallback = *innermost_->add_otherwise()->mutable_txn();
    fallback.add_then()->mutable_remove()->set_key(key);
    pb::Compare& compare = *fallback.add_compares();
    compare.set_key(std::move(key));
    compare.set_version(0);
    return compare;
  }

  // Copies the plan into `outer`, as one of its operations. Gives the copy's list of changes.
  pb::Txn& AddTo(pb::Txn& outer) const {
    pb::Txn* level = outer.add_then()->mutable_txn();
    *level = *outermost_;
    for (std::size_t depth = 1; depth < checks_.size(); ++depth) {
      level = level->mutable_then(0)->mutable_txn();
    }
    return *level;
  }
  // Copies only the changes, into the list of a plan that has the same checks.
  void AddChangesTo(pb::Txn& changes) const {
    changes.mutable_then()->MergeFrom(innermost_->then());
  }

  const pb::Txn& txn() const { return *outermost_; }
  // How much of kMaxOperations it takes. Nested transactions share what their parent leaves.
  std::size_t cost() const { return cost_; }

  std::optional<Check> Failed(const pb::OperationReply& reply) const {
    const pb::TxnReply* level = &reply.txn();
    for (const Check check : checks_) {
      if (level->replies().empty()) return check;
      if (!level->held())
        return level->replies(0).txn().held() ? std::nullopt : std::optional(check);
      level = &level->replies(0).txn();
    }
    return std::nullopt;
  }

 private:
  pb::Operation& AddChange() {
    if (innermost_->then_size() >= innermost_->compares_size()) ++cost_;
    return *innermost_->add_then();
  }

  std::unique_ptr<pb::Txn> outermost_ = std::make_unique<pb::Txn>();
  pb::Txn* innermost_ = nullptr;
  std::vector<Check> checks_;
  std::size_t cost_ = 0;
};

}  // namespace metastore::internal::etcd
