#include "backends/oxia/writer.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <utility>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::oxia {

struct Writer::Job {
  explicit Job(Write what) : write(std::move(what)) {}

  // With its number, if the put is sequential.
  const std::string& path() const { return write.sequential ? numbered : write.path; }
  bool done() const { return result.has_value(); }
  bool succeeded() const { return result && result->ok(); }

  Write write;
  std::string numbered;
  std::int64_t number = 0;
  // What Inspect saw at the path. The write applies only if that is still so.
  std::optional<std::int64_t> seen_version;
  bool seen_persistent = false;
  std::optional<std::int64_t> marker_version;
  std::optional<Result<Meta>> result;
};

namespace {

using namespace std::chrono_literals;

// A write goes round again if its record changed after the inspection, or its number was taken.
constexpr int kMaxRounds = 5;

absl::Status WrongVersion(const Write& write) {
  return MakeError(Error::kBadVersion, Quote(write.path) + " is not at the expected version");
}

absl::Status CheckSupported(const Write& write) {
  if (write.guard) return MakeError(Error::kUnsupported, "Oxia cannot guard a write");
  // To Oxia, -1 would mean "absent".
  if (write.if_version && write.if_version->number() < 0 && !write.remove) {
    return WrongVersion(write);
  }
  return absl::OkStatus();
}

// Whether the write must not apply to a record that has children.
bool NeedsLeaf(const Write& write) {
  return write.remove || (write.ephemeral && !write.if_absent && !write.sequential);
}

absl::Status CheckCondition(const Write& write, const std::optional<Item>& found) {
  if (write.remove && !found) {
    return MakeError(Error::kNotFound, Quote(write.path) + " does not exist");
  }
  if (write.if_version && (!found || found->meta.version != write.if_version->number())) {
    return WrongVersion(write);
  }
  return absl::OkStatus();
}

template <typename Job, typename Predicate>
std::vector<Job*> Select(const std::vector<Job*>& jobs, Predicate wanted) {
  std::vector<Job*> selected;
  for (Job* job : jobs) {
    if (wanted(*job)) selected.push_back(job);
  }
  return selected;
}

template <typename Job>
std::vector<std::string> PathsOf(const std::vector<Job*>& jobs) {
  std::vector<std::string> paths;
  paths.reserve(jobs.size());
  for (const Job* job : jobs) paths.push_back(job->path());
  return paths;
}

void AddParent(std::string_view path, Paths& parents) {
  if (!parents.contains(ParentOf(path))) parents.emplace(ParentOf(path));
}

}  // namespace

Future<std::vector<Result<Written>>> Writer::Apply(std::vector<Write> writes) {
  std::vector<Job> all;
  all.reserve(writes.size());
  Jobs jobs;
  for (Write& write : writes) {
    Job& job = all.emplace_back(std::move(write));
    if (absl::Status status = CheckSupported(job.write); !status.ok()) job.result = status;
    jobs.push_back(&job);
  }

  const auto open = [](const Job& job) { return !job.done(); };
  for (int round = 1; std::ranges::any_of(all, open); ++round) {
    (co_await Inspect(Select(jobs, open))).IgnoreError();
    (co_await Prepare(Select(jobs, open))).IgnoreError();
    (co_await Commit(Select(jobs, open), round == kMaxRounds)).IgnoreError();
  }
  (co_await Mend(std::move(jobs))).IgnoreError();

  std::vector<Result<Written>> results;
  results.reserve(all.size());
  for (Job& job : all) {
    if (!job.succeeded()) {
      results.emplace_back(job.result->status());
      continue;
    }
    Written written;
    written.path = std::move(job.write.sequential ? job.numbered : job.write.path);
    if (!job.write.remove) written.stat = session_.StatOf(**job.result);
    results.emplace_back(std::move(written));
  }
  co_return std::move(results);
}

void Writer::OnChange(const std::string& path, bool deleted) {
  tree_.Forget(path);
  if (deleted) ephemerals_.erase(path);
}

// A refusal is final, so it must not rest on what a deposed leader says.
Future<void> Writer::Inspect(Jobs jobs) {
  (co_await InspectOnce(jobs, false)).IgnoreError();
  const Jobs refused = Select(jobs, [](const Job& job) {
    const Error error = job.done() ? ErrorOf(*job.result) : Error::kNone;
    return error == Error::kNotFound || error == Error::kBadVersion || error == Error::kNotEmpty;
  });
  for (Job* job : refused) job->result.reset();
  co_return co_await InspectOnce(refused, true);
}

Future<void> Writer::InspectOnce(Jobs jobs, bool fresh) {
  Jobs unknown;
  std::vector<std::string> keys;
  for (Job* job : jobs) {
    const Write& write = job->write;
    if (!NeedsLeaf(write)) continue;
    job->seen_version.reset();
    job->seen_persistent = false;
    const auto own = ephemerals_.find(write.path);
    if (own != ephemerals_.end() &&
        (!write.if_version || write.if_version->number() == own->second)) {
      job->seen_version = own->second;
      continue;
    }
    unknown.push_back(job);
    keys.push_back(write.path);
    keys.push_back(MarkerKey(write.path));
  }
  if (unknown.empty()) co_return absl::OkStatus();

  const auto found = co_await keys_.Read(std::move(keys), {.values = false, .fresh = fresh});
  for (std::size_t i = 0; i < unknown.size(); ++i) {
    Job& job = *unknown[i];
    const Found& item = (*found)[2 * i];
    const Found& marker = (*found)[2 * i + 1];
    if (absl::Status status = item.ok() ? CheckCondition(job.write, *item) : item.status();
        !status.ok()) {
      job.result = std::move(status);
    } else if (*item) {
      job.seen_version = (*item)->meta.version;
      job.seen_persistent = !(*item)->meta.ephemeral;
      if (marker.ok() && *marker) job.marker_version = (*marker)->meta.version;
    }
  }

  const Jobs parents = Select(unknown, [](const Job& job) { return job.seen_persistent; });
  const auto full = co_await keys_.WithChildren(PathsOf(parents), fresh);
  const Paths with_children = full.ok() ? Paths(full->begin(), full->end()) : Paths();
  for (Job* job : parents) {
    if (!full.ok()) {
      job->result = full.status();
    } else if (with_children.contains(job->path())) {
      job->result = MakeError(Error::kNotEmpty, Quote(job->path()) + " has children");
    }
  }
  co_return absl::OkStatus();
}

Future<void> Writer::Prepare(Jobs jobs) {
  std::map<std::string_view, Jobs> sequential;
  Jobs homeless;
  Paths parents;
  for (Job* job : jobs) {
    const Write& write = job->write;
    // A write that only applies to an existing record has its parent.
    const bool may_create = !write.remove && !write.if_version && !job->seen_version;
    if (write.sequential) {
      sequential[ParentOf(write.path)].push_back(job);
    } else if (may_create && !tree_.Remembers(ParentOf(write.path))) {
      homeless.push_back(job);
      AddParent(write.path, parents);
    }
  }

  std::vector<Future<void>> draws;
  for (auto& [parent, siblings] : sequential) {
    draws.push_back(Number(std::string(parent), std::move(siblings)));
  }
  const auto problems = co_await tree_.Ensure(std::move(parents));
  for (Job* job : homeless) {
    const auto problem = problems->find(ParentOf(job->path()));
    if (problem != problems->end()) job->result = problem->second;
  }
  co_return co_await AllOf(std::move(draws));
}

Future<void> Writer::Number(std::string parent, Jobs jobs) {
  const auto numbers = co_await tree_.Draw(std::move(parent), jobs.size());
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    if (!numbers.ok()) {
      jobs[i]->result = numbers.status();
      continue;
    }
    jobs[i]->number = (*numbers)[i];
    jobs[i]->numbered = SequentialPath(jobs[i]->write.path, jobs[i]->number);
  }
  co_return absl::OkStatus();
}

Future<void> Writer::Commit(Jobs jobs, bool last_round) {
  std::vector<Mutation> mutations;
  mutations.reserve(jobs.size());
  for (Job* job : jobs) mutations.push_back(MutationOf(*job, last_round));
  auto results = co_await keys_.Write(std::move(mutations));
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    Settle(*jobs[i], std::move((*results)[i]), last_round);
  }
  co_return absl::OkStatus();
}

Mutation Writer::MutationOf(Job& job, bool last_round) const {
  Write& write = job.write;
  Mutation mutation;
  mutation.key = job.path();
  mutation.remove = write.remove;
  if (write.if_version) {
    mutation.expected_version = write.if_version->number();
  } else if (write.if_absent || write.sequential) {
    mutation.expected_version = kAbsent;
  } else if (!last_round) {  // or a busy record could never be deleted
    mutation.expected_version = job.seen_version;
  }
  mutation.ephemeral = write.ephemeral;
  mutation.version = write.import_version;
  if (write.ephemeral) {
    mutation.label = session_.label();
  } else {
    mutation.label = write.import_version ? kImportedLabel : PersistentLabel(write.value);
  }
  if (job.seen_version || write.sequential) {
    mutation.value = write.value;  // it may go round again
  } else {
    mutation.value = std::move(write.value);
  }
  return mutation;
}

// Gives the job its result, or leaves it open for another round.
void Writer::Settle(Job& job, Result<Meta> result, bool last_round) {
  const Write& write = job.write;
  if (result.ok() && write.ephemeral) {
    ephemerals_[job.path()] = result->version;
  } else if (job.seen_version || result.ok()) {
    ephemerals_.erase(job.path());
  }
  if (write.remove || write.ephemeral) tree_.Forget(job.path());

  const Error error = ErrorOf(result);
  // It will not be mended, so let the next write below that parent check.
  if (error == Error::kOutcomeUnknown) tree_.Forget(std::string(ParentOf(job.path())));
  if (error == Error::kBadVersion && (job.seen_version || write.sequential)) {
    if (!last_round) return;
    if (write.sequential) {
      result = MakeError(Error::kUnavailable,
                         "records already have the numbers drawn for " + Quote(write.path));
    }
  }
  job.result = std::move(result);
}

// The writes have been applied, so their results stand, and this goes on while the session does.
Future<void> Writer::Mend(Jobs jobs) {
  Router& router = keys_.router();
  Backoff backoff(20ms, 500ms);
  const auto created = [](const Job& job) {
    return job.succeeded() && !job.write.remove && (*job.result)->modifications == 0;
  };
  const auto deleted = [](const Job& job) {
    return job.succeeded() && job.write.remove && job.seen_persistent;
  };
  while (true) {
    Future<void> creates = MendCreates(Select(jobs, created));
    absl::Status status = co_await MendDeletes(Select(jobs, deleted));
    const absl::Status mended = co_await creates;
    status.Update(mended);
    if (ErrorOf(status) != Error::kUnavailable) co_return status;
    const absl::Status paused = co_await router.Pause(backoff.Next(router.loop()));
    METASTORE_CO_CHECK(paused);
  }
}

Future<void> Writer::MendCreates(Jobs jobs) {
  Paths parents;
  std::map<std::string, std::int64_t> next_numbers;
  for (const Job* job : jobs) {
    if (job->write.sequential) {
      std::int64_t& next = next_numbers[std::string(ParentOf(job->path()))];
      next = std::max(next, job->number + 1);
    } else {
      AddParent(job->path(), parents);
    }
  }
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

// Takes back a record whose parent turned out to have become ephemeral.
Future<void> Writer::Withdraw(Job* job, absl::Status why) {
  Mutation undo;
  undo.key = job->path();
  undo.remove = true;
  undo.expected_version = (*job->result)->version;
  const auto undone = co_await keys_.WriteOne(std::move(undo));
  ephemerals_.erase(job->path());
  job->result = undone.ok() ? why : MakeError(Error::kOutcomeUnknown, MessageOf(why));
  co_return absl::OkStatus();
}

Future<void> Writer::MendDeletes(Jobs jobs) {
  if (jobs.empty()) co_return absl::OkStatus();
  std::vector<Mutation> markers;
  for (Job* job : jobs) {
    if (!job->marker_version) continue;
    Mutation& marker = markers.emplace_back();
    marker.key = MarkerKey(job->path());
    marker.remove = true;
    marker.expected_version = std::exchange(job->marker_version, std::nullopt);
  }
  (co_await keys_.Write(std::move(markers))).IgnoreError();

  const auto needed = co_await keys_.WithChildren(PathsOf(jobs));
  METASTORE_CO_CHECK(needed);
  Paths parents(needed->begin(), needed->end());
  const auto problems = co_await tree_.Ensure(std::move(parents));
  co_return problems->empty() ? absl::OkStatus() : problems->begin()->second;
}

}  // namespace metastore::internal::oxia
