#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/etcd/connection.h"
#include "backends/etcd/plan.h"
#include "backends/etcd/reads.h"

namespace metastore::internal::etcd {

// The ranges that hold all that is below operation `index`, apart from what `set` deletes. There
// are none unless the operation needs its record to be childless, and no other one covers that.
std::vector<pb::Range> RangesToBeEmpty(const Layout& layout, const WriteSet& set,
                                       std::size_t index);

// One try at a transaction. It only decides; CommitSets does the talking.
//
// Unlike Plan it is flat, since etcd and protobuf both limit nesting. All compares stand side by
// side. If they fail, the other branch repeats each one alone, which tells the culprit.
class TransactionPlan {
 public:
  // How the sequential puts below one parent get their numbers.
  struct Numbering {
    Sequence seen;
    std::int64_t first = 0;
    bool create_parent = false;
  };
  using Numberings = std::map<std::string, Numbering, std::less<>>;

  struct Condition {
    Check check = Check::kSessionLives;
    // The index of the operation that needs it.
    std::size_t operation = 0;
  };
  struct Ancestor {
    std::string key;
    std::size_t operation = 0;
  };

  // `leases` has one for each operation, which is 0 unless it is an ephemeral put.
  TransactionPlan(const SessionContext& session, const WriteSet& set,
                  std::span<const std::int64_t> leases, const Numberings& numberings);

  const pb::Txn& txn() const { return txn_; }
  // That of each operation, with its number if it is sequential.
  const std::vector<std::string>& paths() const { return paths_; }
  // They must not be ephemeral, and the transaction has no room left to compare them.
  const std::vector<Ancestor>& unchecked_ancestors() const { return unchecked_ancestors_; }

  // For a reply that did not hold: the first condition that failed.
  std::optional<Condition> Failed(const pb::TxnReply& reply) const;

  // As on Plan, for the operation that is being planned.
  pb::Compare& Require(Check check, std::string key);

 private:
  void RequirePersistentAncestors(const SessionContext& session, const WriteSet& set);
  void Put(std::string key, const std::string& value, std::int64_t lease);
  void Delete(std::string key);

  pb::Txn txn_;
  // One for each compare.
  std::vector<Condition> conditions_;
  std::size_t operation_ = 0;
  std::vector<std::string> paths_;
  std::vector<Ancestor> unchecked_ancestors_;
};

}  // namespace metastore::internal::etcd
