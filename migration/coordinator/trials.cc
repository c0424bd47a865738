// Small trials of what could fail a move halfway. They write only the library's
// own records, and remove them again.
#include <fmt/core.h>

#include "core/path.h"
#include "core/text.h"
#include "migration/coordinator/survey.h"

namespace metastore::internal {
namespace {

// Every server takes a value of this size, whatever its settings.
constexpr std::size_t kSmallValue = 4096;
// Fewer steps than this take no time worth a note.
constexpr std::int64_t kNotableSteps = 1'000'000;
constexpr std::int64_t kTimedSteps = 20'000;
// As kLargeCounter, for versions, which are passed about ten times as fast.
constexpr std::int64_t kLargeVersion = 100'000'000;
// What the table of versions takes for each record.
constexpr std::uint64_t kLineageBytes = 32;

std::string TrialPath(const Session& target) {
  return fmt::format("{}/trial-{:016x}", kPrivateRoot, target.id());
}

Future<void> RemoveTrial(std::shared_ptr<Session> target) {
  Write write = Write::Delete(TrialPath(*target));
  (void)co_await retrying::Commit(target, write);
  co_return absl::OkStatus();
}

// A server may be set to take smaller requests than the source's did.
Future<void> TryLargestValue(std::shared_ptr<Session> target, std::size_t bytes) {
  if (bytes <= kSmallValue || bytes > kMaxValueBytes) co_return absl::OkStatus();
  Write write = Write::Put(TrialPath(*target), std::string(bytes, ' '));
  write.ephemeral = true;
  const auto written = co_await Swap(target, std::nullopt, write);
  if (written.ok()) co_return co_await RemoveTrial(target);
  co_return Annotate(
      written.status(),
      fmt::format("the target does not take a value of {} bytes, the source's largest",
                  FormatCount(bytes)));
}

// A role may cover only some subtrees, and a server may reserve one. These puts cannot apply,
// because their guard names a record that does not exist, but a server checks the caller's rights
// before that.
Future<void> TryRights(std::shared_ptr<Session> target, std::set<std::string> branches) {
  if (!target->traits().nested_roots || !target->traits().guarded_writes) {
    co_return absl::OkStatus();
  }
  std::vector<Write> writes;
  for (const std::string& branch : branches) {
    writes.push_back(Write::Put(branch, ""));
    writes.back().guard = Guard{TrialPath(*target) + "-never", std::nullopt};
  }
  const auto outcomes = co_await retrying::CommitAll(target, writes);
  METASTORE_CO_CHECK(outcomes);
  for (std::size_t i = 0; i < writes.size(); ++i) {
    const Error kind = ErrorOf((*outcomes)[i]);
    if (kind != Error::kPermissionDenied && kind != Error::kInvalidArgument) continue;
    co_return Annotate((*outcomes)[i].status(),
                       fmt::format("cannot write {} in the target", Quote(writes[i].path)));
  }
  co_return absl::OkStatus();
}

// How long `steps` take, going by `trial`, which makes kTimedSteps from now.
Future<std::string> Estimate(EventLoop& loop, std::int64_t steps, Future<void> trial) {
  const Time began = loop.Now();
  const absl::Status status = co_await trial;
  METASTORE_CO_CHECK(status);
  const auto whole =
      std::chrono::ceil<std::chrono::seconds>((loop.Now() - began) * (steps / kTimedSteps));
  if (whole < std::chrono::minutes(2)) co_return fmt::format("about {} seconds", whole.count());
  co_return fmt::format("about {} minutes", FormatCount(whole.count() / 60));
}

Future<void> TrySequences(std::shared_ptr<Session> target, std::int64_t steps,
                          MigrationPlan* plan) {
  if (steps < kNotableSteps) co_return absl::OkStatus();
  Future<void> trial =
      retrying::Call(target, &Backend::AdvanceSequence, TrialPath(*target), kTimedSteps);
  const auto time = co_await Estimate(target->loop(), steps, std::move(trial));
  (void)co_await RemoveTrial(target);
  METASTORE_CO_CHECK(time);
  plan->notes.push_back(fmt::format("the target must count through {} sequence numbers, in {}",
                                    FormatCount(steps), *time));
  co_return absl::OkStatus();
}

Future<void> TryVersions(Prospect prospect, std::int64_t highest, MigrationPlan* plan) {
  const std::shared_ptr<Session>& target = prospect.target;
  // Even one step shows whether the server is new enough.
  if (highest < kNotableSteps)
    co_return co_await retrying::Call(target, &Backend::RaiseVersions, 1);
  Future<void> trial = retrying::Call(target, &Backend::RaiseVersions, kTimedSteps);
  const auto time = co_await Estimate(target->loop(), highest, std::move(trial));
  METASTORE_CO_CHECK(time);
  std::string note = fmt::format("the target must count through {} version numbers, in {}",
                                 FormatCount(highest), *time);
  if (highest > kLargeVersion && !prospect.options.large_counters) {
    plan->blockers.push_back(note + "; pass --large-counters to wait for that");
  } else {
    plan->notes.push_back(std::move(note));
  }
  co_return absl::OkStatus();
}

// The pause ends with this count, which is slow where the server cannot skip what is excluded.
Future<void> TryCount(Prospect prospect) {
  const std::shared_ptr<Session>& source = prospect.source;
  if (!source->traits().hides_changes || prospect.options.offline) co_return absl::OkStatus();
  const Time began = source->loop().Now();
  (void)co_await retrying::Call(source, &Backend::Count, prospect.selection->skipped());
  const Duration took = source->loop().Now() - began;
  if (took < prospect.options.max_pause) co_return absl::OkStatus();
  co_return MakeError(Error::kMigrationFailed,
                      fmt::format("counting the source's records takes {}, and the pause must do "
                                  "that; raise --max-pause, or exclude fewer subtrees",
                                  FormatDuration(took)));
}

}  // namespace

Future<void> TryTarget(Prospect prospect, Demands demands, bool import_versions,
                       MigrationPlan* plan) {
  const std::shared_ptr<Session>& target = prospect.target;
  std::vector<std::function<Future<void>()>> trials;
  trials.emplace_back([&] {
    return retrying::Call(target, &Backend::CheckRoom, demands.records,
                          demands.bytes + demands.records * kLineageBytes);
  });
  // The copy relies on both stores' watches, which a server may lack.
  trials.emplace_back([&] { return retrying::Call(prospect.source, &Backend::FlushWatches); });
  trials.emplace_back([&] { return retrying::Call(target, &Backend::FlushWatches); });
  trials.emplace_back([&] { return TryCount(prospect); });
  trials.emplace_back([&] { return TryRights(target, demands.branches); });
  trials.emplace_back([&] { return TrySequences(target, demands.sequence_numbers, plan); });
  if (import_versions) {
    trials.emplace_back([&] { return TryVersions(prospect, demands.highest_version, plan); });
  }
  // Last, since a server may hang up on a request that is too large.
  trials.emplace_back([&] { return TryLargestValue(target, demands.largest_value); });
  for (const auto& trial : trials) {
    const absl::Status status = co_await trial();
    if (status.ok()) continue;
    plan->blockers.push_back(MessageOf(status));
    break;
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal
