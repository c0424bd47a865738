#include "backends/etcd/writes.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "backends/etcd/conditions.h"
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
// So many puts can stand behind one set of checks. More would leave room for fewer in all.
constexpr std::size_t kMostSharingChecks = 16;
// These fit beside kMaxAncestorsChecked ancestors, though each takes two operations.
constexpr std::size_t kMaxDrawsAtOnce = 28;
constexpr std::size_t kMaxDrawBytes = 512 << 10;

// A sequence from which nothing was drawn has no counter.
void SaysNext(pb::Compare& counter, std::int64_t next) {
  if (next == 0) return;
  counter.set_field(pb::Compare::VALUE);
  counter.set_value(std::to_string(next));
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

// Puts without conditions have only the checks of their session and their parent. Those cost the
// server more than a put does, so neighbours in a transaction share them.
bool SharesChecks(const Write& write, const Write& other) {
  const auto plain = [](const Write& put) {
    return !put.remove && !put.ephemeral && !put.if_absent && !put.if_version &&
           !put.if_next_sequence && !put.guard;
  };
  return plain(write) && plain(other) && ParentOf(write.path) == ParentOf(other.path);
}

// How many of `jobs`, from the first on, can share a transaction. Deletes keep apart from puts,
// since a full etcd takes only them.
std::size_t CountSharing(std::span<const Job> jobs) {
  std::size_t deepest = 0;
  std::size_t bytes = 0;
  std::size_t count = 0;
  for (const Job& job : jobs) {
    const bool shares = count > 0 && SharesChecks(*job.write, *jobs[count - 1].write);
    deepest = std::max(deepest, job.plan.cost() + (shares ? kMostSharingChecks : 0));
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
  // For each job, the operation of `txn` that holds it.
  std::vector<int> places;
  pb::Txn* changes = nullptr;
  for (const Job& job : jobs) {
    if (changes != nullptr && std::cmp_less(changes->then_size(), kMostSharingChecks) &&
        SharesChecks(*job.write, *jobs[places.size() - 1].write)) {
      job.plan.AddChangesTo(*changes);
    } else {
      changes = &job.plan.AddTo(txn);
    }
    places.push_back(txn.then_size() - 1);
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
  auto place = places.begin();
  for (const Job& job : jobs) {
    if (!reply.ok()) {
      *job.result = AboutKey(reply.status(), "write", layout.RecordKey(job.write->path));
    } else if (const auto failed = job.plan.Failed(reply->replies(*place++))) {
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
