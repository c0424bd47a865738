#include "migration/backup/record_writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "core/path.h"
#include "core/text.h"
#include "migration/control.h"
#include "migration/coordinator/access.h"

namespace metastore::internal::backup {
namespace {

// A record takes at most three steps. The rest is for lost races and lost replies.
constexpr int kMostRounds = 12;

absl::Status CannotCompare(const absl::Status& error) {
  if (ErrorOf(error) != Error::kPermissionDenied) return error;
  return Annotate(error, "a record of the dump exists, and this login cannot compare it");
}

}  // namespace

RecordWriter::Job RecordWriter::JobFor(const DumpedRecord& record) const {
  Job job;
  job.record = &record;
  // The root was there before the restore, so whoever protected it is not overruled by an open one.
  if (lists_ == nullptr || (record.path == "/" && !record.acl)) return job;
  job.own_list = record.acl ? record.acl : OpenList();
  job.interim_list = lists_->InterimOf(job.own_list);
  return job;
}

// Most restores are into an empty store, where one scan spares a read of each record.
Future<void> RecordWriter::LookForRecords() {
  const auto route = co_await core_.CurrentRoute();
  METASTORE_CO_CHECK(route);
  const PageHandler stop_at_first = [](const std::vector<Entry>& page) {
    const auto counts = [](const Entry& entry) { return entry.path != "/" && IsData(entry.path); };
    if (std::ranges::none_of(page, counts)) return Succeeded();
    return Future<void>::Ready(MakeError(Error::kCancelled, "the store has records"));
  };
  const std::string root = "/";
  const absl::Status scanned = co_await route->session->Scan(root, ScanOptions(), stop_at_first);
  store_is_empty_ = expect_absent_ = scanned.ok();
  co_return absl::OkStatus();
}

Future<void> RecordWriter::Look(std::vector<Job>& jobs) {
  std::vector<Future<std::optional<Record>>> reads;
  reads.reserve(jobs.size());
  for (const Job& job : jobs) reads.push_back(core_.Get(job.record->path, {.fresh = true}));
  std::vector<Job*> listed;
  std::vector<std::string> paths;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    auto found = co_await std::move(reads[i]);
    if (!found.ok()) {
      const absl::Status excused = Excuse(jobs[i], found.status());
      METASTORE_CO_CHECK(excused);
      continue;
    }
    jobs[i].found = *std::move(found);
    if (!jobs[i].found || !jobs[i].own_list) continue;
    listed.push_back(&jobs[i]);
    paths.push_back(jobs[i].record->path);
  }
  if (listed.empty()) co_return absl::OkStatus();
  auto lists = co_await lists_->Get(std::move(paths));
  METASTORE_CO_CHECK(lists);
  for (std::size_t i = 0; i < listed.size(); ++i) {
    Result<AccessList>& list = (*lists)[i];
    if (ErrorOf(list) == Error::kNotFound) {
      listed[i]->found.reset();
      continue;
    }
    if (!list.ok()) {
      const absl::Status excused = Excuse(*listed[i], list.status());
      METASTORE_CO_CHECK(excused);
      continue;
    }
    listed[i]->found_list = *std::move(list);
  }
  co_return absl::OkStatus();
}

// The job is done if its record cannot be read because an interrupted restore has finished it.
absl::Status RecordWriter::Excuse(Job& job, const absl::Status& error) {
  job.done = ErrorOf(error) == Error::kPermissionDenied && job.interim_list != job.own_list &&
             lists_->resuming();
  if (!job.done) return CannotCompare(error);
  first_closed_.Update(CannotCompare(error));
  return absl::OkStatus();
}

// A dump has the root for the sake of its counter too, which says nothing about its value.
bool RecordWriter::ValueDiffers(const Job& job) {
  const DumpedRecord& record = *job.record;
  return job.found->value != record.value && !(record.path == "/" && record.value.empty());
}

bool RecordWriter::ListDiffers(const Job& job) {
  return job.own_list && !SameList(job.found_list, *job.own_list) &&
         !SameList(job.found_list, *job.interim_list);
}

RecordWriter::Step RecordWriter::NextStep(const Job& job) const {
  const DumpedRecord& record = *job.record;
  if (!job.found) return record.path == "/" && record.value.empty() ? Step::kNone : Step::kCreate;
  if (ListDiffers(job)) {
    const bool reveals = ValueDiffers(job) && !job.found->value.empty() &&
                         AdmitsNewReaders(job.found_list, *job.own_list);
    return reveals ? Step::kBlank : Step::kSetList;
  }
  // It has its own list, which may be in the way of its value or its children.
  if (job.own_list && !SameList(job.found_list, *job.interim_list) &&
      (RightsOf(job.found_list, lists_->logins()) & AccessEntry::kAdmin) != 0) {
    return Step::kSetList;
  }
  const bool null_differs = knows_nulls_ && core_.traits().null_values && record.path != "/" &&
                            record.null_value != job.found->stat.null_value;
  // A read does not show where a record is placed, so that is written in any case.
  const bool put =
      ValueDiffers(job) || (null_differs && (record.null_value || overwrite_)) || record.placement;
  return put ? Step::kPut : Step::kNone;
}

// For a record that exists and differs.
Future<void> RecordWriter::MayReplace(const Job& job) {
  const std::string& path = job.record->path;
  const bool loses_value = ValueDiffers(job) && !job.found->value.empty();
  const bool loses_list = ListDiffers(job) && job.found_list != *OpenList();
  if (!loses_value && !loses_list) {
    if (path == "/" || CreatesEmpty(job)) co_return absl::OkStatus();
    // It may be an implied parent, which a child earlier in the dump has made.
    const auto children = co_await core_.Children(path);
    if (!children.ok() || !children->empty()) co_return children.status();
  }
  co_return MakeError(
      Error::kBadVersion,
      fmt::format("{} exists with another {}; restore into an empty store, or pass --overwrite",
                  Quote(path), ValueDiffers(job) ? "value" : "access list"));
}

Future<void> RecordWriter::CheckAll(const std::vector<Job>& jobs) {
  for (const Job& job : jobs) {
    if (job.done) continue;
    if (job.found && job.found->stat.ephemeral) {
      co_return MakeError(Error::kBadVersion,
                          fmt::format("{} exists as an ephemeral record, which ends with its "
                                      "session; stop the client that holds it, or --exclude it",
                                      Quote(job.record->path)));
    }
    if (job.found && !overwrite_ && (ValueDiffers(job) || ListDiffers(job))) {
      const absl::Status allowed = co_await MayReplace(job);
      METASTORE_CO_CHECK(allowed);
    }
    // The value may be emptied first, and would be lost if the list could not follow.
    if (job.found && ListDiffers(job)) {
      const auto may = co_await lists_->MayAdminister(job.record->path, job.found_list);
      METASTORE_CO_CHECK(may);
      if (!*may) {
        co_return MakeError(Error::kPermissionDenied,
                            fmt::format("{} has another access list, and this login lacks the "
                                        "admin right there; use one that has it, or --exclude it",
                                        Quote(job.record->path)));
      }
    }
    const bool creates = !job.found && job.record->path != "/";
    if (creates && lists_ == nullptr && !std::exchange(lockout_checked_, true)) {
      const auto route = co_await core_.CurrentRoute();
      METASTORE_CO_CHECK(route);
      const absl::Status admitted = co_await CheckNoLockout(route->session, core_.options());
      METASTORE_CO_CHECK(admitted);
    }
  }
  co_return absl::OkStatus();
}

Future<void> RecordWriter::Check(const std::vector<DumpedRecord>& records) {
  absl::Status status;
  if (!store_is_empty_) status = co_await LookForRecords();
  METASTORE_CO_CHECK(status);
  std::vector<Job> jobs;
  for (const DumpedRecord& record : records) {
    // The scan may have left out the root, and keys that are no path.
    if (*store_is_empty_ && record.path != "/" && ValidatePath(record.path).ok()) continue;
    jobs.push_back(JobFor(record));
  }
  const absl::Status looked = co_await Look(jobs);
  METASTORE_CO_CHECK(looked);
  expect_absent_ = std::ranges::count(jobs, true, &Job::exists) * 2 < std::ssize(records);
  co_return co_await CheckAll(jobs);
}

// A child that overtook its parent would make that an implied one, which has neither the dumped
// list nor the dumped place. Where that matters, each generation waits for the one before.
Future<void> RecordWriter::Restore(const std::vector<DumpedRecord>& records) {
  const auto placed = [](const DumpedRecord& record) { return record.placement != nullptr; };
  const bool in_order = lists_ != nullptr || std::ranges::any_of(records, placed);
  std::unordered_map<std::string_view, std::size_t> wave_of;
  std::vector<Job> root;
  std::vector<std::vector<Job>> waves(1);
  for (const DumpedRecord& record : records) {
    if (record.path == "/") {
      root.assign(1, JobFor(record));
      continue;
    }
    const auto parent = wave_of.find(ParentOf(record.path));
    const std::size_t wave = parent == wave_of.end() ? 0 : parent->second + 1;
    if (in_order) wave_of[record.path] = wave;
    if (wave == waves.size()) waves.emplace_back();
    waves[wave].push_back(JobFor(record));
  }
  const bool look_first = !expect_absent_ || (lists_ != nullptr && lists_->resuming());
  absl::Status status = co_await RunWave(std::move(root), /*look_first=*/true);
  for (std::vector<Job>& wave : waves) {
    if (status.ok()) status = co_await RunWave(std::move(wave), look_first);
  }
  co_return status;
}

Future<void> RecordWriter::RunWave(std::vector<Job> jobs, bool look_first) {
  const std::ptrdiff_t total = std::ssize(jobs);
  for (int round = 1; !jobs.empty(); ++round) {
    if (round > kMostRounds) {
      co_return MakeError(
          Error::kOutcomeUnknown,
          Quote(jobs[0].record->path) + " keeps changing, or its writes get no reply");
    }
    absl::Status status;
    if (look_first || round > 1) status = co_await Look(jobs);
    if (round == (look_first ? 1 : 2)) {
      expect_absent_ = std::ranges::count(jobs, true, &Job::exists) * 2 < total;
    }
    if (status.ok()) status = co_await CheckAll(jobs);
    if (status.ok()) status = co_await RunRound(jobs);
    METASTORE_CO_CHECK(status);
    std::erase_if(jobs, [](const Job& job) { return job.done; });
  }
  co_return absl::OkStatus();
}

// Takes one step of each job.
Future<void> RecordWriter::RunRound(std::vector<Job>& jobs) {
  struct Flight {
    Job* job;
    Step step;
    Future<Written> outcome;
  };
  std::vector<Flight> flights;
  flights.reserve(jobs.size());
  std::vector<AccessChange> changes;
  for (Job& job : jobs) {
    if (job.done) continue;
    const Step step = NextStep(job);
    if (job.found && job.own_list && SameList(job.found_list, *job.interim_list)) {
      NoteInterimList(job);
    }
    if (step == Step::kNone) {
      job.done = true;
    } else if (step == Step::kSetList) {
      changes.push_back({job.record->path, job.interim_list});
    } else {
      flights.push_back({&job, step, core_.Submit(WriteCall(WriteFor(job, step)))});
    }
  }
  absl::Status status;
  if (!changes.empty()) status = co_await lists_->Set(std::move(changes));
  for (Flight& flight : flights) {
    const auto written = co_await flight.outcome;
    Job& job = *flight.job;
    if (written.ok() && flight.step == Step::kCreate) NoteInterimList(job);
    job.done = written.ok() &&
               (flight.step == Step::kPut || (flight.step == Step::kCreate && !CreatesEmpty(job)));
    const Error kind = ErrorOf(written);
    if (kind != Error::kBadVersion && kind != Error::kOutcomeUnknown)
      status.Update(written.status());
  }
  co_return status;
}

// A create has the access list in its request, where the largest values leave no room for one.
bool RecordWriter::CreatesEmpty(const Job& job) const {
  return core_.traits().access_lists && job.record->value.size() > kMaxValueBytes;
}

Write RecordWriter::WriteFor(const Job& job, Step step) const {
  const DumpedRecord& record = *job.record;
  const bool empty = step == Step::kBlank || (step == Step::kCreate && CreatesEmpty(job));
  Write write = Write::Put(record.path, empty ? "" : record.value);
  write.null_value = record.null_value && core_.traits().null_values;
  write.placement = record.placement;
  if (step == Step::kCreate) {
    write.if_absent = true;
    write.access_list = job.interim_list;
  } else {
    write.if_version = job.found->stat.version;
  }
  return write;
}

void RecordWriter::NoteInterimList(Job& job) {
  if (job.interim_list == job.own_list || std::exchange(job.owed, true)) return;
  lists_->Owe(job.record->path, job.own_list);
}

}  // namespace metastore::internal::backup
