#include "backends/oxia/writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::oxia {
namespace {

// A write goes round again if its record changed after the inspection, or its number was taken.
constexpr int kMaxRounds = 5;

absl::Status WrongVersion(const Write& write) {
  return MakeError(Error::kBadVersion, Quote(write.path) + " is not at the expected version");
}

// Oxia stores any index entry, but stops at the first listing of one that it cannot parse.
absl::Status CheckPlacement(const Write& write) {
  const auto fits = [](const Placement::IndexEntry& entry) {
    return !entry.index.empty() && !entry.index.starts_with('/') && !entry.key.empty() &&
           entry.key.find(kIndexSeparator) == std::string::npos && IsUtf8(entry.index) &&
           IsUtf8(entry.key);
  };
  const Placement& placement = *write.placement;
  if (IsUtf8(placement.partition_key.value_or("")) &&
      std::ranges::all_of(placement.indexes, fits) && !IsPrivate(write.path)) {
    return absl::OkStatus();
  }
  return MakeError(
      Error::kInvalidArgument,
      fmt::format("cannot place {}: keys must be UTF-8, an index needs a name that does "
                  "not start with a slash, and its keys must not be empty or hold the byte 1",
                  Quote(write.path)));
}

absl::Status CheckSupported(const Write& write) {
  if (write.guard) return MakeError(Error::kUnsupported, "Oxia cannot guard a write");
  // To Oxia, -1 would mean "absent".
  if (write.if_version && write.if_version->number() < 0 && !write.remove) {
    return WrongVersion(write);
  }
  if (write.import_version > kHighestVersion) {
    return MakeError(Error::kUnsupported, fmt::format("the version of {} is too high to keep: {}",
                                                      Quote(write.path), *write.import_version));
  }
  return write.placement ? CheckPlacement(write) : absl::OkStatus();
}

// Whether the write must not apply to a record that has children.
bool NeedsLeaf(const Write& write) {
  return write.remove || (write.ephemeral && !write.if_absent && !write.sequential);
}

absl::Status CheckCondition(const Job& job, const Item* found) {
  const Write& write = job.write;
  if (write.remove && found == nullptr) {
    return MakeError(Error::kNotFound, Quote(write.path) + " does not exist");
  }
  if ((write.if_absent || write.sequential) && found != nullptr) {
    return MakeError(Error::kBadVersion, Quote(job.path()) + " already exists");
  }
  if (write.if_version && (found == nullptr || found->meta.version != write.if_version->number())) {
    return WrongVersion(write);
  }
  return absl::OkStatus();
}

bool MayOverwrite(const Job* job) { return !job->write.if_absent && !job->write.sequential; }

Inspection FreshInspection(const Write& write) {
  Inspection seen;
  if (!write.remove) seen.placement = write.placement;
  seen.route = RouteOf(seen.placement.get());
  return seen;
}

// Whether a put can go to the path's own shard as it is, which then checks its condition.
bool GoesHome(const Write& write, const Item& record) {
  if (NeedsLeaf(write) || write.placement || record.placed) return false;
  return write.if_absent || write.sequential || IsPlain(record);
}

// Notes what the copies of its path mean for a write. True if it must keep the first's placement.
bool NoteCopies(Job& job, const std::vector<Item>& copies) {
  const Write& write = job.write;
  Inspection& seen = job.seen;
  const Item* record = copies.empty() ? nullptr : &copies.front();
  seen.exists = record != nullptr;
  if (record != nullptr && GoesHome(write, *record)) return false;
  if (absl::Status status = CheckCondition(job, record); !status.ok()) {
    job.result = std::move(status);
    return false;
  }
  if (record == nullptr) return false;

  seen.persistent = !record->meta.ephemeral;
  seen.version = record->meta.version;
  seen.shadowed.assign(copies.begin() + 1, copies.end());
  if (write.remove) {
    seen.route = Mutation::Delete(*record).route;
    return false;
  }
  if (!write.placement) return !IsPlain(*record) && !IsPrivate(write.path);

  const std::uint32_t target = seen.route.value_or(HashOf(job.path()));
  if (record->shard.Contains(target)) return false;
  seen.source = *record;
  seen.version = kAbsent;
  for (const Item& copy : seen.shadowed) {
    if (copy.shard.Contains(target)) seen.version = copy.meta.version;
  }
  return false;
}

void RedrawIfTaken(Job& job, bool last_round) {
  if (!job.write.sequential || !job.done() || ErrorOf(*job.result) != Error::kBadVersion) return;
  job.result.reset();
  if (!last_round) return;
  job.result = MakeError(Error::kUnavailable,
                         "records already have the numbers drawn for " + Quote(job.write.path));
}

bool WasRefusedUnderFence(const Job& job) {
  if (!job.fence) return false;
  const Error error = ErrorOf(*job.result);
  return error == Error::kBadVersion || error == Error::kNotFound || error == Error::kNotEmpty ||
         error == Error::kInvalidArgument;
}

}  // namespace

Future<std::vector<Result<Written>>> Writer::Apply(std::vector<Write> writes) {
  std::vector<Job> all;
  all.reserve(writes.size());
  Jobs jobs;
  for (Write& write : writes) {
    Job& job = all.emplace_back(std::move(write));
    if (absl::Status status = CheckSupported(job.write); !status.ok()) job.result = status;
    if (job.write.fence) job.fence = fences_.Find(*job.write.fence);
    if (job.write.fence && !job.fence) job.result = FenceClosed();
    jobs.push_back(&job);
  }

  const auto open = [](const Job& job) { return !job.done(); };
  for (int round = 1; std::ranges::any_of(all, open); ++round) {
    (co_await Number(Select(jobs, open))).IgnoreError();
    (co_await Inspect(Select(jobs, open))).IgnoreError();
    (co_await Prepare(Select(jobs, open))).IgnoreError();
    (co_await Commit(Select(jobs, open), round == kMaxRounds)).IgnoreError();
    for (Job& job : all) RedrawIfTaken(job, round == kMaxRounds);
  }
  for (const Jobs& group : GroupByFence(Select(jobs, WasRefusedUnderFence))) {
    (co_await BlameFence(group)).IgnoreError();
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

void Writer::OnChange(const std::string& path, std::optional<std::int64_t> version) {
  tree_.Forget(path);
  if (!version) ephemerals_.erase(path);
  // We hear of our own writes too.
  if (!version || version > locator_.PlainVersion(path)) locator_.Forget(path);
}

Future<void> Writer::Number(Jobs jobs) {
  std::map<std::string_view, Jobs> families;
  for (Job* job : jobs) {
    if (job->write.sequential) families[ParentOf(job->write.path)].push_back(job);
  }
  std::vector<Future<void>> draws;
  for (const auto& [parent, siblings] : families) {
    for (Jobs& group : GroupByFence(siblings)) {
      draws.push_back(NumberSiblings(std::string(parent), std::move(group)));
    }
  }
  return AllOf(std::move(draws));
}

Future<void> Writer::NumberSiblings(std::string parent, Jobs jobs) {
  const auto numbers = co_await tree_.Draw(std::move(parent), jobs.size(), jobs.front()->fence);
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

// Starts the job's inspection, and says whether what we remember is enough for it.
bool Writer::Recall(Job& job) const {
  const Write& write = job.write;
  job.seen = FreshInspection(write);
  if (job.seen.placement) return false;
  std::optional<std::int64_t> known;
  if (NeedsLeaf(write)) {
    const auto own = ephemerals_.find(write.path);
    if (own != ephemerals_.end()) known = own->second;
  } else if (IsPrivate(write.path)) {
    return true;
  } else if (write.if_absent || write.sequential) {
    return keys_.router().shards().size() == 1;
  } else {
    known = locator_.PlainVersion(write.path);
  }
  if (!known || (write.if_version && write.if_version->number() != known)) return false;
  job.seen.exists = true;
  // A put that names this version itself has nothing to go round again for.
  if (NeedsLeaf(write) || !write.if_version) job.seen.version = known;
  return true;
}

// A refusal is final, so it must not rest on what a deposed leader says.
Future<void> Writer::Inspect(Jobs jobs) {
  jobs = Select(jobs, [this](Job& job) { return !Recall(job); });
  const auto simple = [](const Job* job) {
    return !NeedsLeaf(job->write) && !job->write.placement;
  };
  const auto puts = static_cast<std::size_t>(std::ranges::count_if(jobs, simple));
  const bool overwrites = std::ranges::any_of(jobs, MayOverwrite);
  const auto plain = co_await plain_.Passes(puts, overwrites);
  if (*plain) std::erase_if(jobs, simple);

  (co_await InspectOnce(jobs, false)).IgnoreError();
  const Jobs refused = Select(jobs, [](const Job& job) {
    const Error error = job.done() ? ErrorOf(*job.result) : Error::kNone;
    return error == Error::kNotFound || error == Error::kBadVersion || error == Error::kNotEmpty;
  });
  for (Job* job : refused) {
    job->result.reset();
    job->seen = FreshInspection(job->write);
  }
  co_return co_await InspectOnce(refused, true);
}

Future<void> Writer::InspectOnce(Jobs jobs, bool fresh) {
  if (jobs.empty()) co_return absl::OkStatus();
  // A marker goes with its record, whether that is deleted or moved.
  const Jobs marked =
      Select(jobs, [](const Job& job) { return job.write.remove || job.write.placement; });
  std::vector<std::string> keys = PathsOf(jobs);
  for (const Job* job : marked) keys.push_back(MarkerKey(job->path()));
  const auto found = co_await locator_.FindAll(std::move(keys), {.values = false, .fresh = fresh});

  Jobs rewrites;
  std::vector<const Item*> records;
  auto copies = found->begin();
  for (Job* job : jobs) {
    if (!copies->ok()) {
      job->result = copies->status();
    } else if (NoteCopies(*job, **copies)) {
      rewrites.push_back(job);
      records.push_back(&(*copies)->front());
    }
    ++copies;
  }
  for (Job* job : marked) {
    if (!copies->ok()) {
      job->result = copies->status();
    } else if (!(*copies)->empty()) {
      job->seen.marker_version = (*copies)->front().meta.version;
    }
    ++copies;
  }

  const auto may_be_parent = [](const Job& job) {
    return !job.done() && NeedsLeaf(job.write) && job.seen.persistent;
  };
  std::vector<Future<void>> steps;
  steps.push_back(RefuseParents(Select(jobs, may_be_parent), fresh));
  steps.push_back(KeepPlacements(std::move(rewrites), std::move(records)));
  co_return co_await AllOf(std::move(steps));
}

Future<void> Writer::KeepPlacements(Jobs jobs, std::vector<const Item*> records) {
  const auto placements = co_await locator_.PlacementsOf(std::move(records));
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    if (!placements.ok()) {
      jobs[i]->result = placements.status();
      continue;
    }
    jobs[i]->seen.placement = (*placements)[i];
    jobs[i]->seen.route = RouteOf((*placements)[i].get());
  }
  co_return absl::OkStatus();
}

Future<void> Writer::RefuseParents(Jobs jobs, bool fresh) {
  const auto full = co_await keys_.WithChildren(PathsOf(jobs), fresh);
  const Paths with_children = full.ok() ? Paths(full->begin(), full->end()) : Paths();
  for (Job* job : jobs) {
    if (!full.ok()) {
      job->result = full.status();
    } else if (with_children.contains(job->path())) {
      job->result = MakeError(Error::kNotEmpty, Quote(job->path()) + " has children");
    }
  }
  co_return absl::OkStatus();
}

Future<void> Writer::Prepare(Jobs jobs) {
  // A record that exists has its parent, and a draw has made that of a sequential one.
  const Jobs homeless = Select(jobs, [this](const Job& job) {
    const Write& write = job.write;
    return !write.remove && !write.if_version && !write.sequential && !job.seen.exists &&
           !tree_.Remembers(ParentOf(write.path));
  });
  std::vector<Future<void>> groups;
  for (Jobs& group : GroupByFence(homeless)) groups.push_back(MakeParents(std::move(group)));
  return AllOf(std::move(groups));
}

Future<void> Writer::MakeParents(Jobs jobs) {
  const auto problems = co_await tree_.Ensure(ParentsOf(jobs), jobs.front()->fence);
  for (Job* job : jobs) {
    const auto problem = problems->find(ParentOf(job->path()));
    if (problem != problems->end()) job->result = problem->second;
  }
  co_return absl::OkStatus();
}

Future<void> Writer::Commit(Jobs jobs, bool last_round) {
  std::vector<Mutation> mutations;
  mutations.reserve(jobs.size());
  for (Job* job : jobs) mutations.push_back(MutationOf(*job, last_round));
  auto results = co_await keys_.Write(std::move(mutations));
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    FinishOrRetry(*jobs[i], std::move((*results)[i]), last_round);
  }
  co_return absl::OkStatus();
}

Mutation Writer::MutationOf(Job& job, bool last_round) const {
  Write& write = job.write;
  const Inspection& seen = job.seen;
  Mutation mutation;
  mutation.key = job.path();
  mutation.remove = write.remove;
  mutation.route = seen.route;
  mutation.fence = job.fence;
  // The last round insists on no version, or a busy record could never be deleted. But away from
  // home, a put that found the record gone would make one that a create at home does not exclude.
  const bool insists = !last_round || seen.route;
  if (write.if_version && !seen.source) {
    mutation.expected_version = write.if_version->number();
  } else if (write.if_absent || write.sequential) {
    mutation.expected_version = kAbsent;
  } else if (insists) {
    mutation.expected_version = seen.version;
  }
  if (write.remove) return mutation;

  mutation.ephemeral = write.ephemeral;
  mutation.version = write.import_version;
  mutation.placement = seen.placement;
  // The count is the record's sequence, so it moves with it.
  if (seen.source) {
    mutation.modifications = std::min(seen.source->meta.modifications, kEndOfSequence) + 1;
  }
  mutation.label = write.ephemeral ? session_.label()
                                   : LabelOf(write.import_version ? kImportedLabel : kOurLabel,
                                             seen.placement.get());
  if (seen.version || write.sequential || IsPrivate(write.path)) {
    mutation.value = write.value;  // it may go round again
  } else {
    mutation.value = std::move(write.value);
  }
  return mutation;
}

// Gives the job its result, or leaves it open for another round.
void Writer::FinishOrRetry(Job& job, Result<Meta> result, bool last_round) {
  const Write& write = job.write;
  const bool plain = result.ok() && !write.remove && !job.seen.placement;
  if (plain && write.ephemeral) {
    ephemerals_[job.path()] = result->version;
  } else if (job.seen.version || result.ok()) {
    ephemerals_.erase(job.path());
  }
  if (plain && !write.ephemeral) {
    locator_.NotePlain(job.path(), result->version);
  } else {
    locator_.Forget(job.path());
  }
  if (write.remove || write.ephemeral) tree_.Forget(job.path());

  const Error error = ErrorOf(result);
  // It will not be mended, so let the next write below that parent check.
  if (error == Error::kOutcomeUnknown) tree_.Forget(std::string(ParentOf(job.path())));
  // A full server refuses a request whole. What needs no room goes again, without the rest.
  if (error == Error::kOverloaded && !last_round && (write.remove || IsPrivate(write.path))) return;
  if (error == Error::kBadVersion && job.seen.version) {
    if (!last_round) return;
    if (!write.if_version) {
      result = MakeError(Error::kUnavailable, "other clients keep changing " + Quote(write.path));
    }
  }
  job.result = std::move(result);
}

// A write's own condition is checked before its fence, by Inspect and by Oxia. The caller must hear
// of the fence first, or it would take the next holder's work for an ordinary conflict.
Future<void> Writer::BlameFence(Jobs jobs) {
  const absl::Status open = co_await fences_.Check(jobs.front()->fence);
  if (open.ok()) co_return open;
  for (Job* job : jobs) job->result = open;
  co_return absl::OkStatus();
}

}  // namespace metastore::internal::oxia
