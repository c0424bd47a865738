#include "locks/queue_sweeper.h"

#include <algorithm>

#include "core/path.h"

namespace metastore::internal {
namespace {

// A path is swept once it has been idle from one tick to the next, so a busy lock pays nothing.
constexpr Duration kSweepTick = std::chrono::seconds(2);
constexpr Duration kLongestLastSweep = std::chrono::seconds(1);
constexpr std::size_t kPathsPerWave = 1000;
constexpr int kLedgerAttempts = 8;

// Whether a call surely changed nothing, and may work later.
bool IsWorthRepeating(Error kind) { return kind == Error::kUnavailable || kind == Error::kTimeout; }

}  // namespace

QueueSweeper::QueueSweeper(std::shared_ptr<StoreCore> core,
                           std::function<bool(std::string_view)> in_use)
    : core_(std::move(core)),
      in_use_(std::move(in_use)),
      breaks_(core_->continuity().breaks()),
      tick_(*core_->loop()) {}

void QueueSweeper::NoteEntry(const std::string& path, const Stat& entry) {
  if (!core_->traits().sequence_guards || !core_->traits().ordered_revisions) return;
  ForgetIfStoreChanged();
  Note(path, {{.made = entry.made_parents > 0, .draws = 1}, entry.revision, true});
  std::string_view above = ParentOf(path);
  for (int level = 1; level < entry.made_parents; ++level, above = ParentOf(above)) {
    Note(above, {{.made = true}, entry.revision, true});
  }
}

void QueueSweeper::Note(std::string_view path, Tally tally) {
  if (path == "/" || core_->closed()) return;
  auto known = tallies_.find(path);
  if (known == tallies_.end()) {
    tallies_.emplace(path, tally);
  } else {
    known->second.share.Add(tally.share);
    known->second.since = std::min(known->second.since, tally.since);
    known->second.recent |= tally.recent;
  }
  if (!tick_.armed()) tick_.After(kSweepTick, [this] { Tick(); });
}

// A store that was restored has not seen all the draws that were counted.
void QueueSweeper::ForgetIfStoreChanged() {
  const std::uint64_t breaks = core_->continuity().breaks();
  if (std::exchange(breaks_, breaks) != breaks) tallies_.clear();
}

void QueueSweeper::Stop() {
  tallies_.clear();
  tick_.Cancel();
}

Background QueueSweeper::Tick() {
  const auto self = shared_from_this();
  if (tallies_.empty()) co_return;
  tick_.After(kSweepTick, [this] { Tick(); });
  if (!sweeping_.idle()) co_return;
  (void)co_await Sweep();
  for (auto& [path, tally] : tallies_) tally.recent = in_use_(path);
}

Future<void> QueueSweeper::SweepAll() {
  if (tallies_.empty() && sweeping_.idle()) return Succeeded();
  for (auto& [path, tally] : tallies_) tally.recent = false;
  EventLoop& loop = *core_->loop();
  return WithDeadline(loop, Sweep(), loop.Now() + kLongestLastSweep, absl::OkStatus());
}

Future<void> QueueSweeper::Sweep() {
  const auto self = shared_from_this();
  (void)co_await sweeping_.Enter();
  while (core_->tenure() && !core_->paused()) {
    Jobs idle = TakeDeepest();
    if (idle.empty()) break;
    Future<Jobs> reading = ReadRecords(std::move(idle));
    auto jobs = co_await reading;
    if (!jobs.ok()) break;
    std::map<std::string, Jobs> by_ledger;
    for (Job& job : *jobs) by_ledger[LedgerPath(job.path)].push_back(std::move(job));
    std::vector<Future<void>> settling;
    settling.reserve(by_ledger.size());
    for (auto& [ledger, its] : by_ledger) settling.push_back(Settle(ledger, std::move(its)));
    Future<void> all = AllOf(std::move(settling));
    (void)co_await all;
  }
  sweeping_.Leave();
  co_return absl::OkStatus();
}

// Idle paths of one depth, since a parent can go only after its children.
QueueSweeper::Jobs QueueSweeper::TakeDeepest() {
  ForgetIfStoreChanged();
  Jobs jobs;
  std::ptrdiff_t deepest = 0;
  for (const auto& [path, tally] : tallies_) {
    const std::ptrdiff_t depth = tally.recent ? -1 : std::ranges::count(path, '/');
    if (depth > deepest) jobs.clear();
    deepest = std::max(deepest, depth);
    if (depth == deepest && jobs.size() < kPathsPerWave) jobs.push_back({path, tally, Stat()});
  }
  for (const Job& job : jobs) tallies_.erase(job.path);
  return jobs;
}

// Keeps the jobs whose records have no value, and have been neither written nor replaced since
// their tallies began.
Future<QueueSweeper::Jobs> QueueSweeper::ReadRecords(Jobs jobs) {
  const std::uint64_t breaks = breaks_;
  std::vector<Future<std::optional<Record>>> reads;
  reads.reserve(jobs.size());
  for (const Job& job : jobs) reads.push_back(core_->Get(job.path, {.fresh = true}));
  Jobs kept;
  for (Job& job : jobs) {
    Future<std::optional<Record>>& read = reads[&job - jobs.data()];
    const auto found = co_await read;
    if (breaks != core_->continuity().breaks()) co_return Jobs();
    if (IsWorthRepeating(ErrorOf(found))) {
      job.tally.recent = true;
      Note(job.path, job.tally);
    }
    if (!found.ok() || !*found) continue;
    job.stat = (*found)->stat;
    if ((*found)->value.empty() && !job.stat.ephemeral && job.stat.revision <= job.tally.since) {
      kept.push_back(std::move(job));
    }
  }
  co_return kept;
}

// Takes the shares that others have left for these paths, deletes what it can, and leaves the rest.
// The ledger is written by compare-and-set. So of two stores that each hold half of a count, the
// second to leave its half fails, reads again, and finds the other.
Future<void> QueueSweeper::Settle(std::string ledger_path, Jobs jobs) {
  const std::uint64_t breaks = breaks_;
  absl::Status status;
  for (int attempt = 0; attempt < kLedgerAttempts; ++attempt) {
    const auto found = co_await core_->Get(ledger_path, {.fresh = true});
    status = found.status();
    if (!status.ok()) break;
    std::optional<Version> version;
    if (*found) version = (*found)->stat.version;
    std::optional<Ledger> ledger = *found ? Ledger::Parse((*found)->value) : Ledger();
    if (!ledger || breaks != core_->continuity().breaks()) co_return absl::OkStatus();

    std::vector<Share> taken;
    for (const Job& job : jobs) taken.push_back(ledger->Take(job.path, job.stat.revision));
    if (!std::ranges::all_of(taken, &Share::empty)) {
      const auto written = co_await WriteLedger(ledger_path, *ledger, version);
      status = written.status();
      if (ErrorOf(status) == Error::kBadVersion) continue;
      if (!status.ok()) break;
      version = written->stat.version;
      for (std::size_t i = 0; i < jobs.size(); ++i) jobs[i].tally.share.Add(taken[i]);
    }

    Future<Jobs> deleting = DeleteRecords(std::move(jobs));
    auto refused = co_await deleting;
    if (!refused.ok() || refused->empty()) co_return refused.status();
    jobs = *std::move(refused);
    for (const Job& job : jobs) ledger->Leave(job.path, job.stat.revision, job.tally.share);
    const auto left = co_await WriteLedger(ledger_path, *ledger, version);
    status = left.status();
    if (ErrorOf(status) != Error::kBadVersion) break;
  }
  const bool kept = IsWorthRepeating(ErrorOf(status)) || ErrorOf(status) == Error::kBadVersion;
  if (!kept || breaks != core_->continuity().breaks()) co_return status;
  for (const Job& job : jobs) Note(job.path, {job.tally.share, job.stat.revision, true});
  co_return status;
}

// Gives the jobs whose records surely remain, and that have a share to leave.
Future<QueueSweeper::Jobs> QueueSweeper::DeleteRecords(Jobs jobs) {
  const auto unchanged = [core = core_, breaks = breaks_] {
    if (core->traits().sequence_guards && core->continuity().breaks() == breaks) {
      return absl::OkStatus();
    }
    return MakeError(Error::kFenced, "the store has moved or was restored");
  };
  std::vector<Future<Written>> deletes;
  deletes.reserve(jobs.size());
  for (const Job& job : jobs) {
    WriteCall call(Write::Delete(job.path));
    call.write.if_version = job.stat.version;
    call.write.if_next_sequence = job.tally.share.draws;
    call.precondition = unchanged;
    // Where children draw numbers, a record that was made for a child has drawn one. A delete that
    // expects none could only match a record that a user has made in its place.
    const Share& share = job.tally.share;
    const bool ours = share.made && (share.draws > 0 || !core_->traits().children_draw_numbers);
    deletes.push_back(ours ? core_->Submit(std::move(call))
                           : Future<Written>::Ready(MakeError(Error::kBadVersion, "not ours")));
  }
  Jobs refused;
  for (Job& job : jobs) {
    Future<Written>& deletion = deletes[&job - jobs.data()];
    const auto deleted = co_await deletion;
    const Error kind = ErrorOf(deleted);
    if (deleted.ok()) {
      const Share drawn{.draws = core_->traits().children_draw_numbers ? 1 : 0};
      Note(ParentOf(job.path), {drawn, job.stat.revision, false});
    } else if (kind == Error::kBadVersion || kind == Error::kNotEmpty || IsWorthRepeating(kind)) {
      if (!job.tally.share.empty()) refused.push_back(std::move(job));
    }
  }
  co_return refused;
}

Future<Written> QueueSweeper::WriteLedger(const std::string& path, const Ledger& ledger,
                                          std::optional<Version> version) {
  WriteCall call(Write::Put(path, ledger.ToString()));
  call.write.if_absent = !version;
  call.write.if_version = version;
  return core_->Submit(std::move(call));
}

}  // namespace metastore::internal
