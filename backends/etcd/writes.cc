#include "backends/etcd/writes.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "backends/etcd/leases.h"
#include "backends/etcd/plan.h"
#include "backends/etcd/reads.h"
#include "core/async.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::etcd {
namespace {

// Well under etcd's default limit of 1.5 MiB, which one write alone always fits.
constexpr std::size_t kMaxTxnBytes = 1 << 20;
// Each takes one of the transaction's operations.
constexpr std::size_t kMaxAncestorsChecked = 64;
// These fit beside that many ancestors, though each takes two operations.
constexpr std::size_t kMaxDrawsAtOnce = 28;
constexpr std::size_t kMaxDrawBytes = 512 << 10;
constexpr int kMaxDrawAttempts = 40;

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

// A sequence from which nothing was drawn has no counter.
void SaysNext(pb::Compare& counter, std::int64_t next) {
  if (next == 0) return;
  counter.set_field(pb::Compare::VALUE);
  counter.set_value(std::to_string(next));
}

void RequireMayWrite(Plan& plan, const SessionContext& session, const std::optional<Guard>& guard) {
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

std::vector<std::string> AncestorKeys(const Layout& layout, std::string_view parent) {
  std::vector<std::string> keys;
  for (; keys.size() < kMaxAncestorsChecked && parent != "/"; parent = ParentOf(parent)) {
    keys.push_back(layout.Key(parent));
  }
  return keys;
}

void RequirePersistent(Plan& plan, const SessionContext& session, std::string_view parent) {
  bool first = true;
  for (const std::string& key : AncestorKeys(session.connection->layout(), parent)) {
    if (session.connection->hidden_ancestors().contains(key)) continue;
    SaysLease(
        std::exchange(first, false) ? plan.Require(Check::kAncestorsPersist, key) : plan.And(key),
        0);
  }
}

// A current etcd denies a put whose check of an ancestor is outside the role. This finds such
// ancestors, for later plans to leave out, and gives whether there are any.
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

// The member record, and others of the library's own, stay on the session's first lease.
bool TakesAnyLease(const Write& write) { return write.ephemeral && !IsPrivate(write.path); }

bool CreatesMemberRecord(const SessionContext& session, const Write& write) {
  return !session.registered && write.ephemeral && write.path == MemberPath(session.lease);
}

// `lease` is 0 unless the write is an ephemeral put.
Plan PlanWrite(const SessionContext& session, const Write& write, std::int64_t lease) {
  const Layout& layout = session.connection->layout();
  const std::string key = layout.RecordKey(write.path);
  Plan plan;
  // The member record's creation needs no check: etcd refuses a put with a lease that is gone.
  if (!CreatesMemberRecord(session, write)) RequireMayWrite(plan, session, write.guard);
  if (!write.remove) RequirePersistent(plan, session, ParentOf(write.path));
  if (write.if_absent) plan.Require(Check::kAbsent, key);
  if (write.remove || write.ephemeral) {
    const std::string below = layout.Below(write.path);
    plan.Require(Check::kChildless, below).set_end(EndOf(below));
  }
  if (write.remove) {
    SaysPresent(plan.Require(Check::kExists, key));
    // A scan gives a counter whose parent has no key as a record, so a delete takes it as one too.
    pb::Compare& counter = plan.OrElseDelete(layout.CounterKey(write.path));
    write.if_version ? SaysVersion(counter, *write.if_version) : SaysPresent(counter);
  }
  if (write.if_version) SaysVersion(plan.Require(Check::kAtVersion, key), *write.if_version);
  if (write.if_next_sequence) {
    SaysNext(plan.Require(Check::kAtVersion, layout.CounterKey(write.path)),
             *write.if_next_sequence);
  }

  if (write.remove) {
    plan.Delete(key);
    plan.Delete(layout.CounterKey(write.path));
  } else {
    plan.Put(key, write.value, lease);
  }
  return plan;
}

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

// etcd 3.4 checks a user's permissions only on a transaction's outermost operations. So each key
// is also named there, in the branch that never runs, and the operator's roles hold.
void AskPermission(pb::Txn& txn, const Write& write, std::string key) {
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
  if (!write.remove) {
    Connection& connection = *session.connection;
    connection.history().NotePut(connection.layout().RecordKey(written.path),
                                 reply.header().revision());
    written.stat =
        StatOf(reply.header().revision(), write.ephemeral ? session.lease : 0, session.lease);
  }
  return written;
}

// A write of a batch, and the place for its result.
struct Job {
  const Write* write;
  Result<Written>* result;
  std::int64_t lease;
  Plan plan;  // empty for a sequential put
};

// etcd makes all of a transaction's compares before any of its changes, so a write must not share
// one with another whose change it has to see.
bool MustSee(const Write& write, const Write& other) {
  return (write.guard && write.guard->path == other.path) ||
         (write.ephemeral && IsWithin(other.path, write.path));
}

// How many of `jobs`, from the first on, can share a transaction. Deletes keep apart from puts,
// since a full etcd takes only them.
std::size_t CountSharing(std::span<const Job> jobs) {
  std::size_t deepest = 0;
  std::size_t bytes = 0;
  std::size_t count = 0;
  for (const Job& job : jobs) {
    deepest = std::max(deepest, job.plan.cost());
    bytes += job.plan.txn().ByteSizeLong() + job.write->path.size();
    const bool clashes = std::ranges::any_of(jobs.first(count), [&](const Job& other) {
      return job.write->remove != other.write->remove || MustSee(*job.write, *other.write) ||
             MustSee(*other.write, *job.write);
    });
    if (count > 0 && (count + 1 + deepest > kMaxOperations || bytes > kMaxTxnBytes || clashes)) {
      break;
    }
    ++count;
  }
  return count;
}

Future<void> Commit(SessionContext session, std::span<const Job> jobs, bool replanned = false) {
  const Layout& layout = session.connection->layout();
  pb::Txn txn;
  for (const Job& job : jobs) {
    *txn.add_then()->mutable_txn() = job.plan.txn();
    AskPermission(txn, *job.write, layout.RecordKey(job.write->path));
  }
  auto sent = jobs[0].write->remove ? session.connection->Transact(txn, Effect::kWrites)
                                    : session.connection->TransactPuts(std::move(txn));
  const auto reply = co_await sent;

  if (jobs.size() > 1 && IsWorthSplitting(reply.status())) {
    std::vector<Future<void>> halves;
    halves.push_back(Commit(session, jobs.first(jobs.size() / 2)));
    halves.push_back(Commit(session, jobs.subspan(jobs.size() / 2)));
    auto both = AllOf(std::move(halves));
    co_return co_await both;
  }
  if (ErrorOf(reply) == Error::kPermissionDenied && !jobs[0].write->remove && !replanned) {
    const Job& denied = jobs[0];
    const auto hidden =
        co_await FindHiddenAncestors(session, std::string(ParentOf(denied.write->path)));
    if (hidden.value_or(false)) {
      const Job again = {denied.write, denied.result, denied.lease,
                         PlanWrite(session, *denied.write, denied.lease)};
      co_return co_await Commit(session, std::span(&again, 1), true);
    }
  }
  int index = 0;
  for (const Job& job : jobs) {
    if (!reply.ok()) {
      *job.result = AboutKey(reply.status(), "write", layout.RecordKey(job.write->path));
    } else if (const auto failed = job.plan.Failed(reply->replies(index++))) {
      *job.result = Refusal(session, *failed, *job.write);
    } else {
      *job.result = Outcome(session, *job.write, job.write->path, *reply);
    }
  }
  co_return absl::OkStatus();
}

Future<void> CommitAll(SessionContext session, std::vector<Job> jobs) {
  std::ranges::stable_partition(jobs, [](const Job& job) { return job.write->remove; });
  std::vector<Future<void>> commits;
  for (std::span<const Job> rest = jobs; !rest.empty();) {
    const std::size_t count = CountSharing(rest);
    commits.push_back(Commit(session, rest.first(count)));
    rest = rest.subspan(count);
  }
  auto all = AllOf(std::move(commits));
  co_return co_await all;
}

// To compare a range, every member loads all of its values while other writes wait. So a delete
// that may well meet a large subtree first looks for one key of it, with a read.
Future<void> LookBeforeDeleting(SessionContext session, std::vector<Job> jobs) {
  pb::Txn txn;
  for (const Job& job : jobs) {
    pb::Range& range = *txn.add_then()->mutable_range();
    range.set_key(session.connection->layout().Below(job.write->path));
    range.set_end(EndOf(range.key()));
    range.set_limit(1);
    range.set_keys_only(true);
  }
  const auto reply = co_await session.connection->Transact(txn, Effect::kReads);

  std::vector<Job> childless;
  int index = 0;
  for (Job& job : jobs) {
    if (reply.ok() && !reply->replies(index++).range().pairs().empty()) {
      *job.result = Refusal(session, Check::kChildless, *job.write);
    } else if (reply.ok() || IsWorthSplitting(reply.status())) {
      childless.push_back(std::move(job));
    } else {
      *job.result = reply.status();
    }
  }
  auto commits = CommitAll(session, std::move(childless));
  co_return co_await commits;
}

// Creates the records of `jobs`, numbered from `first`, and moves the counter past them.
Plan PlanDraw(const SessionContext& session, const std::string& parent, const Sequence& seen,
              std::int64_t first, std::span<const Job> jobs, bool create_parent) {
  const Layout& layout = session.connection->layout();
  Plan plan;
  RequireMayWrite(plan, session, jobs.empty() ? std::nullopt : jobs[0].write->guard);
  RequirePersistent(plan, session, parent);
  SaysRevision(plan.Require(Check::kCounterUnmoved, layout.CounterKey(parent)),
               seen.counter_revision);
  plan.And(layout.Key(parent)).set_version(seen.parent_version);

  std::vector<std::string> keys;
  for (const Job& job : jobs) {
    keys.push_back(layout.Key(SequentialPath(job.write->path, first + std::ssize(keys))));
    keys.size() == 1 ? plan.Require(Check::kAbsent, keys.back()) : plan.And(keys.back());
  }
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    plan.Put(keys[i], jobs[i].write->value, jobs[i].lease);
  }
  plan.Put(layout.CounterKey(parent), std::to_string(first + std::ssize(jobs)), 0);
  if (create_parent) plan.Put(layout.Key(parent), "", 0);
  return plan;
}

absl::Status SequenceUsedUp(std::string_view parent) {
  return MakeError(Error::kUnsupported,
                   fmt::format("the sequence of {} is used up: numbers end at {}; use another "
                               "path, or delete this one once it has no children",
                               Quote(parent), FormatCount(kEndOfSequence - 1)));
}

// Numbers `jobs`, which share a parent and a guard, from `floor` at least, and sets their results
// if it succeeds. With no jobs it only raises the counter.
Future<void> Draw(SessionContext session, std::string parent, std::int64_t floor,
                  std::span<const Job> jobs) {
  Connection& connection = *session.connection;
  const Write about = Write::Put(jobs.empty() ? parent : jobs[0].write->path, "");
  Backoff backoff(kConflictRetry);
  std::int64_t skip = 1;
  bool may_create_parent = parent != "/";
  bool knows_hidden_ancestors = false;
  for (int attempt = 0; attempt < kMaxDrawAttempts; ++attempt) {
    auto reading = ReadSequence(session, parent);
    const auto seen = co_await reading;
    METASTORE_CO_CHECK(seen);
    if (jobs.empty() && seen->counter_revision != 0 && seen->next >= floor) {
      co_return absl::OkStatus();
    }
    // The version is past Pulsar's numbers even if the parent has since been given a value.
    const std::int64_t first = std::max({floor, seen->next, seen->parent_version});
    if (first > kEndOfSequence - std::ssize(jobs)) co_return SequenceUsedUp(parent);
    // Whoever tidies up finds a counter by its parent, so there should be one.
    const bool create_parent = may_create_parent && seen->parent_version == 0;
    const Plan plan = PlanDraw(session, parent, *seen, first, jobs, create_parent);
    pb::Txn txn;
    *txn.add_then()->mutable_txn() = plan.txn();
    for (std::int64_t i = 0; i < std::ssize(jobs); ++i) {
      AskPermission(txn, *jobs[i].write,
                    connection.layout().Key(SequentialPath(jobs[i].write->path, first + i)));
    }
    if (create_parent) AskPermission(txn, about, connection.layout().Key(parent));
    const auto reply = co_await connection.TransactPuts(std::move(txn));
    if (create_parent && ErrorOf(reply) == Error::kPermissionDenied) {
      // A role on "/jobs/" does not cover "/jobs".
      may_create_parent = false;
      continue;
    }
    if (ErrorOf(reply) == Error::kPermissionDenied &&
        !std::exchange(knows_hidden_ancestors, true)) {
      const auto hidden = co_await FindHiddenAncestors(session, parent);
      if (hidden.value_or(false)) continue;
    }
    if (!reply.ok())
      co_return AboutKey(reply.status(), "write", connection.layout().Key(about.path));

    const std::optional<Check> failed = plan.Failed(reply->replies(0));
    if (!failed) {
      std::int64_t number = first;
      for (const Job& job : jobs) {
        *job.result =
            Outcome(session, *job.write, SequentialPath(job.write->path, number++), *reply);
      }
      if (create_parent && !jobs.empty()) (*jobs[0].result)->stat.made_parents = 1;
      co_return absl::OkStatus();
    }
    if (*failed == Check::kAbsent) {
      // Plain puts have taken numbered names. Leave a gap, and a longer one each time.
      floor = first + skip;
      skip *= 2;
    } else if (*failed == Check::kCounterUnmoved) {
      static_cast<void>(co_await Sleep(connection.loop(), backoff.Next(connection.loop())));
    } else {
      co_return Refusal(session, *failed, jobs.empty() ? about : *jobs[0].write);
    }
  }
  co_return Refusal(session, Check::kCounterUnmoved, about);
}

// How many of `jobs`, from the first on, can draw their numbers in one transaction.
std::size_t CountDrawing(std::span<const Job> jobs) {
  std::size_t count = 1;
  std::size_t bytes = jobs[0].write->value.size();
  for (; count < std::min(jobs.size(), kMaxDrawsAtOnce); ++count) {
    bytes += jobs[count].write->value.size();
    if (bytes > kMaxDrawBytes || jobs[0].write->guard || jobs[count].write->guard) break;
  }
  return count;
}

// One group after another, since they would only race each other for the counter.
Future<void> DrawAll(SessionContext session, std::string parent, std::span<const Job> jobs) {
  bool singly = false;
  while (!jobs.empty()) {
    const auto group = jobs.first(singly ? 1 : CountDrawing(jobs));
    auto drawing = Draw(session, parent, 0, group);
    const absl::Status drawn = co_await drawing;
    if (group.size() > 1 && IsWorthSplitting(drawn)) {
      singly = true;
      continue;
    }
    if (!drawn.ok()) {
      for (const Job& job : group) *job.result = drawn;
    }
    jobs = jobs.subspan(group.size());
  }
  co_return absl::OkStatus();
}

}  // namespace

Future<std::vector<Result<Written>>> Apply(SessionContext session, std::vector<Write> writes) {
  const auto spread = static_cast<std::size_t>(std::ranges::count_if(writes, TakesAnyLease));
  const auto leases = co_await session.leases->Reserve(spread);
  METASTORE_CO_CHECK(leases);
  auto next_lease = leases->begin();

  std::vector<Result<Written>> results(writes.size());
  std::vector<Future<void>> requests;
  std::vector<Job> plain;
  std::vector<Job> blind_deletes;
  std::map<std::string, std::vector<Job>> sequential;
  for (std::size_t i = 0; i < writes.size(); ++i) {
    const Write& write = writes[i];
    std::int64_t lease = write.ephemeral ? session.lease : 0;
    if (TakesAnyLease(write)) lease = *next_lease++;
    if (write.sequential) {
      sequential[std::string(ParentOf(write.path))].push_back({&write, &results[i], lease, Plan()});
      continue;
    }
    // On a full store every delete has a guard, which stands in for the member record.
    const bool blind = write.remove && !write.if_version && (!write.guard || session.flag_revision);
    (blind ? blind_deletes : plain)
        .push_back({&write, &results[i], lease, PlanWrite(session, write, lease)});
    if (blind_deletes.size() == kMaxOperations) {
      requests.push_back(LookBeforeDeleting(session, std::exchange(blind_deletes, {})));
    }
  }

  if (!blind_deletes.empty())
    requests.push_back(LookBeforeDeleting(session, std::move(blind_deletes)));
  requests.push_back(CommitAll(session, std::move(plain)));
  for (const auto& [parent, jobs] : sequential) requests.push_back(DrawAll(session, parent, jobs));
  auto all = AllOf(std::move(requests));
  const absl::Status done = co_await all;
  session.leases->Finish(*leases);
  if (!done.ok()) co_return MakeError(Error::kOutcomeUnknown, MessageOf(done));
  co_return std::move(results);
}

Future<void> AdvanceSequence(SessionContext session, std::string parent, std::int64_t next) {
  return Draw(std::move(session), std::move(parent), next, {});
}

}  // namespace metastore::internal::etcd
