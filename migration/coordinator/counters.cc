#include "migration/coordinator/counters.h"

#include <algorithm>

#include "core/text.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kParentsAtOnce = 200;
constexpr std::int64_t kNumbersAtOnce = 20'000;

// Below this, making a counter's steps again costs less than asking how far it has come.
constexpr std::int64_t kFewNumbers = 100;

}  // namespace

Future<void> SequenceAdvancer::FindStart(Climb* climb) {
  const auto next = co_await retrying::Call(store_, &Backend::NextSequence, climb->parent);
  METASTORE_CO_CHECK(next);
  climb->reached = std::min(*next, climb->goal);
  co_return absl::OkStatus();
}

Future<void> SequenceAdvancer::Advance(std::string parent, std::int64_t next) {
  const absl::Status status =
      co_await retrying::Call(store_, &Backend::AdvanceSequence, parent, next);
  co_return status.ok() ? status : Annotate(status, "cannot set the sequence of " + Quote(parent));
}

Future<void> SequenceAdvancer::Step() {
  std::vector<Future<void>> reads;
  while (!waiting_.empty() && climbs_.size() < kParentsAtOnce) {
    auto counter = waiting_.extract(waiting_.begin());
    Climb& climb = climbs_.emplace_back(Climb{std::move(counter.key()), 0, counter.mapped()});
    if (!store_->traits().steps_sequences) climb.reached = climb.goal;
    if (climb.goal - climb.reached > kFewNumbers) reads.push_back(FindStart(&climb));
  }
  const absl::Status started = co_await AllOf(std::move(reads));
  METASTORE_CO_CHECK(started);

  std::vector<Future<void>> advances;
  for (std::int64_t budget = kNumbersAtOnce; budget > 0 && !climbs_.empty();) {
    Climb& climb = climbs_.front();
    const std::int64_t stride = std::min(budget, climb.goal - climb.reached);
    budget -= stride;
    counted_ += stride;
    advances.push_back(Advance(climb.parent, climb.reached += stride));
    if (climb.reached == climb.goal) climbs_.pop_front();
  }
  co_return co_await AllOf(std::move(advances));
}

Future<void> AdvanceSequences(std::shared_ptr<Session> store, Counters counters,
                              Checkpoint checkpoint) {
  SequenceAdvancer advancer(std::move(store), std::move(counters));
  while (!advancer.finished()) {
    absl::Status status = co_await advancer.Step();
    const std::uint64_t done = advancer.counted();
    if (status.ok())
      status =
          checkpoint(done >= kNumbersAtOnce ? Activity::kCounting : Activity::kUnchanged, done);
    METASTORE_CO_CHECK(status);
  }
  co_return absl::OkStatus();
}

Future<void> RaiseVersions(std::shared_ptr<Session> store, std::int64_t from, std::int64_t floor,
                           Checkpoint checkpoint) {
  while (from < floor) {
    from += std::min(floor - from, kNumbersAtOnce);
    absl::Status status = co_await retrying::Call(store, &Backend::RaiseVersions, from);
    if (status.ok())
      status = checkpoint(from < floor ? Activity::kCounting : Activity::kUnchanged, from);
    METASTORE_CO_CHECK(status);
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal
