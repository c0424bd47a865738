#include "backends/etcd/conditions.h"

#include <fmt/core.h>

#include <utility>

#include "backends/etcd/reads.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::etcd {

void SaysPresent(pb::Compare& compare) { compare.set_relation(pb::Compare::NOT_EQUAL); }

void SaysLease(pb::Compare& compare, std::int64_t lease) {
  compare.set_field(pb::Compare::LEASE);
  compare.set_lease(lease);
}

void SaysRevision(pb::Compare& compare, std::int64_t revision) {
  compare.set_field(pb::Compare::MOD_REVISION);
  compare.set_mod_revision(revision);
}

// An absent key is at revision 0, and no version may match it.
void SaysVersion(pb::Compare& compare, Version version) {
  SaysRevision(compare, version.number() == 0 ? -1 : version.number());
}

std::vector<std::string> AncestorKeys(const Layout& layout, std::string_view parent) {
  std::vector<std::string> keys;
  for (; keys.size() < kMaxAncestorsChecked && parent != "/"; parent = ParentOf(parent)) {
    keys.push_back(layout.Key(parent));
  }
  return keys;
}

Future<bool> FindHiddenAncestors(SessionContext session, std::string parent) {
  const std::vector<std::string> keys = AncestorKeys(session.connection->layout(), parent);
  const auto found = co_await GetKeys(session, keys);
  bool any = false;
  for (std::size_t i = 0; found.ok() && i < keys.size(); ++i) {
    if (ErrorOf((*found)[i]) != Error::kPermissionDenied) continue;
    session.connection->hidden_ancestors().insert(keys[i]);
    any = true;
  }
  co_return any;
}

bool TakesAnyLease(const Write& write) { return write.ephemeral && !IsPrivate(write.path); }

absl::Status Refusal(const SessionContext& session, Check failed, const Write& write) {
  const auto error = [&](Error kind, std::string_view what) {
    return MakeError(kind, fmt::format("{} {}", Quote(write.path), what));
  };
  const Guard guard = write.guard.value_or(Guard());
  switch (failed) {
    case Check::kSessionLives:
      return session.connection->Expire(
          session.flag_revision ? "the migration flag has changed since etcd was found full"
                                : "the session's member record is gone from etcd");
    case Check::kGuardHolds:
      return error(Error::kFenced,
                   fmt::format("is guarded by {}, which {}", Quote(guard.path),
                               guard.absent ? "exists now" : "is gone or has changed"));
    case Check::kAncestorsPersist:
      return error(Error::kInvalidArgument,
                   "is below an ephemeral record, which takes no children");
    case Check::kChildless:
      return error(Error::kNotEmpty, "has children");
    case Check::kExists:
      return error(Error::kNotFound, "does not exist");
    case Check::kAbsent:
      return error(Error::kBadVersion, "exists already");
    case Check::kAtVersion:
      return error(Error::kBadVersion, "is not at the expected version");
    case Check::kCounterUnmoved:
      break;
  }
  return error(Error::kUnavailable, "got no sequence number: other clients kept drawing first");
}

void AskPermission(pb::Txn& txn, const Write& write, std::string key) {
  if (write.check) return txn.add_otherwise()->mutable_range()->set_key(std::move(key));
  // A full etcd refuses a transaction with a put in either branch.
  if (write.remove) return txn.add_otherwise()->mutable_remove()->set_key(std::move(key));
  pb::Put& put = *txn.add_otherwise()->mutable_put();
  put.set_key(std::move(key));
  put.set_keep_value(true);
  put.set_keep_lease(true);
}

Written Outcome(const SessionContext& session, const Write& write, std::string path,
                const pb::TxnReply& reply) {
  Written written;
  written.path = std::move(path);
  if (!write.remove && !write.check) {
    Connection& connection = *session.connection;
    connection.history().NotePut(connection.layout().RecordKey(written.path),
                                 reply.header().revision());
    written.stat =
        StatOf(reply.header().revision(), write.ephemeral ? session.lease : 0, session.lease);
  }
  return written;
}

absl::Status SequenceUsedUp(std::string_view parent) {
  return MakeError(Error::kUnsupported,
                   fmt::format("the sequence of {} is used up: numbers end at {}; use another "
                               "path, or delete this one once it has no children",
                               Quote(parent), FormatCount(kEndOfSequence - 1)));
}

}  // namespace metastore::internal::etcd
