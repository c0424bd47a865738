// What single writes and transactions share: the compares that say their conditions, and the
// meaning of etcd's answer.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/etcd/connection.h"
#include "backends/etcd/plan.h"

namespace metastore::internal::etcd {

// Of one put. Each takes one of the transaction's operations.
inline constexpr std::size_t kMaxAncestorsChecked = 64;
inline constexpr int kMaxDrawAttempts = 40;

void SaysPresent(pb::Compare& compare);
void SaysLease(pb::Compare& compare, std::int64_t lease);
void SaysRevision(pb::Compare& compare, std::int64_t revision);
void SaysVersion(pb::Compare& compare, Version version);

// Requires that the session lives and the guard holds. `plan` is a Plan or a TransactionPlan.
template <typename AnyPlan>
void RequireMayWrite(AnyPlan& plan, const SessionContext& session,
                     const std::optional<Guard>& guard) {
  const Layout& layout = session.connection->layout();
  if (session.flag_revision) {
    // A migration cannot see a session without a member record, so it must not outlast the flag.
    SaysRevision(plan.Require(Check::kSessionLives, layout.Key(kMigrationFlagPath)),
                 *session.flag_revision);
  } else {
    SaysLease(plan.Require(Check::kSessionLives, layout.Key(MemberPath(session.lease))),
              session.lease);
  }
  if (!guard) return;
  pb::Compare& compare = plan.Require(Check::kGuardHolds, layout.Key(guard->path));
  if (guard->absent) return;
  guard->version ? SaysVersion(compare, *guard->version) : SaysPresent(compare);
}

// Those of `parent` and its ancestors, nearest first.
std::vector<std::string> AncestorKeys(const Layout& layout, std::string_view parent);
// A current etcd denies a put whose check of an ancestor is outside the role. This finds such
// ancestors, for later plans to leave out, and gives whether there are any.
Future<bool> FindHiddenAncestors(SessionContext session, std::string parent);

// The member record, and others of the library's own, stay on the session's first lease.
bool TakesAnyLease(const Write& write);

// etcd 3.4 checks a user's permissions only on a transaction's outermost operations. This names the
// key there, in the branch that never runs, so that the operator's roles hold.
void AskPermission(pb::Txn& txn, const Write& write, std::string key);

// The error of a write that `failed` a check, and the result of one that applied at `path`.
absl::Status Refusal(const SessionContext& session, Check failed, const Write& write);
Written Outcome(const SessionContext& session, const Write& write, std::string path,
                const pb::TxnReply& reply);
absl::Status SequenceUsedUp(std::string_view parent);

}  // namespace metastore::internal::etcd
