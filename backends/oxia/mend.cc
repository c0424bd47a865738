// The last step of a Writer.
#include <algorithm>
#include <chrono>
#include <map>
#include <utility>

#include "backends/oxia/writer.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::oxia {
namespace {

// Whether the put may have left a copy on another shard. An empty parent can appear at home at any
// time, but no client of ours creates a record elsewhere unasked.
bool MayHaveCopies(const Job& job) {
  return job.succeeded() && !job.write.remove && job.write.placement &&
         (job.seen.route || job.seen.source || !job.seen.shadowed.empty());
}

// The condition of a put with a placement was checked on other shards by a read. This says whether
// `others`, which were read after the put, show that it had stopped holding.
bool WasOvertaken(const Job& job, const std::vector<Item>& others) {
  if (job.write.if_absent) {
    return std::ranges::any_of(others,
                               [](const Item& copy) { return copy.meta.label != kImpliedLabel; });
  }
  if (!job.write.if_version || !job.seen.source || job.evicting) return false;
  return std::ranges::none_of(others, [&](const Item& copy) {
    return copy.shard.Overlaps(job.seen.source->shard) &&
           copy.meta.version == job.seen.source->meta.version;
  });
}

}  // namespace

// The writes have been applied, so their results stand, and this goes on while the session does.
Future<void> Writer::Mend(Jobs jobs) {
  Router& router = keys_.router();
  Backoff backoff(kRequestRetry);
  const auto created = [](const Job& job) {
    return job.succeeded() && !job.write.remove && (*job.result)->modifications == 0;
  };
  const auto deleted = [](const Job& job) {
    return job.succeeded() && job.write.remove &&
           (job.seen.persistent || !job.seen.shadowed.empty());
  };
  while (true) {
    const Jobs placed = Select(jobs, MayHaveCopies);
    const absl::Status moved = co_await MendCopies(placed);
    std::vector<Future<void>> steps;
    steps.push_back(MendCreates(Select(jobs, created)));
    steps.push_back(MendDeletes(Select(jobs, deleted)));
    absl::Status status = co_await AllOf(std::move(steps));
    status.Update(moved);
    if (ErrorOf(status) == Error::kUnavailable) {
      status = co_await router.Pause(backoff.Next(router.loop()));
      if (status.ok()) continue;
    }
    // Until its other copies are gone, a record may still read as it was.
    if (!moved.ok()) {
      for (Job* job : placed) job->result = MakeError(Error::kOutcomeUnknown, MessageOf(moved));
    }
    co_return status;
  }
}

Future<void> Writer::MendCopies(Jobs jobs) {
  if (jobs.empty()) co_return absl::OkStatus();
  auto found = co_await locator_.FindAll(PathsOf(jobs), {.values = false});
  for (const Copies& copies : *found) METASTORE_CO_CHECK(copies);
  std::vector<Future<void>> evictions;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    std::vector<Item>& others = *(*found)[i];
    const std::uint32_t target = jobs[i]->seen.route.value_or(HashOf(jobs[i]->path()));
    std::erase_if(others, [&](const Item& copy) { return copy.shard.Contains(target); });
    if (!others.empty() || jobs[i]->seen.source)
      evictions.push_back(Evict(jobs[i], std::move(others)));
  }
  co_return co_await AllOf(std::move(evictions));
}

// Deletes the copies that a put with a placement has replaced. The put comes first, so that a crash
// leaves two copies and not none.
Future<void> Writer::Evict(Job* job, std::vector<Item> others) {
  if (WasOvertaken(*job, others)) {
    const absl::Status why =
        MakeError(Error::kBadVersion, Quote(job->path()) + " was changed while it was placed");
    co_return co_await Withdraw(job, why);
  }
  if (job->seen.source && job->seen.marker_version) {
    Mutation marker = MarkerOf(job->path(), **job->result);
    const auto marked = co_await keys_.WriteOne(std::move(marker));
    if (!marked.ok()) co_return Repeatable(marked.status());
  }
  for (const Item& copy : others) {
    Mutation remove = Mutation::Delete(copy);
    const auto deleted = co_await keys_.WriteOne(std::move(remove));
    if (deleted.ok() || ErrorOf(deleted) == Error::kOutcomeUnknown) job->evicting = true;
    if (ErrorOf(deleted) == Error::kBadVersion) {
      co_return MakeError(Error::kUnavailable, "other clients keep changing " + Quote(copy.key));
    }
    if (!deleted.ok()) co_return Repeatable(deleted.status());
  }
  co_return absl::OkStatus();
}

Future<void> Writer::MendCreates(Jobs jobs) {
  std::map<std::string, std::int64_t> next_numbers;
  for (const Job* job : jobs) {
    if (!job->write.sequential) continue;
    std::int64_t& next = next_numbers[std::string(ParentOf(job->path()))];
    next = std::max(next, job->number + 1);
  }
  Paths parents = ParentsOf(Select(jobs, [](const Job& job) { return !job.write.sequential; }));
  // A sequence parent that is put back must not start over.
  std::vector<std::pair<std::string, Future<void>>> sequences;
  for (const auto& [parent, next] : next_numbers) {
    sequences.emplace_back(parent, tree_.AdvanceSequence(parent, next));
  }
  auto problems = co_await tree_.Ensure(std::move(parents));
  for (auto& [parent, advanced] : sequences) {
    const absl::Status status = co_await advanced;
    if (!status.ok()) (*problems)[parent] = status;
  }

  absl::Status unmended;
  std::vector<Future<void>> withdrawals;
  for (Job* job : jobs) {
    const auto problem = problems->find(ParentOf(job->path()));
    if (problem == problems->end()) continue;
    if (ErrorOf(problem->second) == Error::kInvalidArgument) {
      withdrawals.push_back(Withdraw(job, problem->second));
    } else {
      unmended.Update(problem->second);
    }
  }
  (co_await AllOf(std::move(withdrawals))).IgnoreError();
  co_return unmended;
}

// Takes back a record that turns out not to be allowed.
Future<void> Writer::Withdraw(Job* job, absl::Status why) {
  Mutation undo;
  undo.key = job->path();
  undo.remove = true;
  undo.route = job->seen.route;
  undo.expected_version = (*job->result)->version;
  const auto undone = co_await keys_.WriteOne(std::move(undo));
  ephemerals_.erase(job->path());
  locator_.Forget(job->path());
  job->result = undone.ok() ? why : MakeError(Error::kOutcomeUnknown, MessageOf(why));
  co_return absl::OkStatus();
}

Future<void> Writer::MendDeletes(Jobs jobs) {
  if (jobs.empty()) co_return absl::OkStatus();
  std::vector<Mutation> leftovers;
  for (const Job* job : jobs) {
    for (const Item& copy : job->seen.shadowed) leftovers.push_back(Mutation::Delete(copy));
    if (!job->seen.marker_version) continue;
    Mutation& marker = leftovers.emplace_back();
    marker.key = MarkerKey(job->path());
    marker.remove = true;
    marker.expected_version = job->seen.marker_version;
  }
  const auto deleted = co_await keys_.Write(std::move(leftovers));
  for (const Result<Meta>& each : *deleted) {
    if (!each.ok() && ErrorOf(each) != Error::kBadVersion) co_return Repeatable(each.status());
  }

  const auto needed = co_await keys_.WithChildren(PathsOf(jobs));
  METASTORE_CO_CHECK(needed);
  Paths parents(needed->begin(), needed->end());
  const auto problems = co_await tree_.Ensure(std::move(parents));
  co_return problems->empty() ? absl::OkStatus() : problems->begin()->second;
}

}  // namespace metastore::internal::oxia
