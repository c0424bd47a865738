// Some stores cannot set a counter, and spend a write on each number that it passes. These do that
// in pieces, so that the work shows progress and can be stopped.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>

#include "core/retrying.h"
#include "migration/coordinator/checkpoint.h"

namespace metastore::internal {

// The next number of each parent's sequence.
using Counters = std::map<std::string, std::int64_t>;

// A counter that takes more steps than this is carried only on request.
inline constexpr std::int64_t kLargeCounter = 10'000'000;

// Does Session::AdvanceSequence for each of some counters. It belongs to the loop, and must outlive
// each step.
class SequenceAdvancer {
 public:
  SequenceAdvancer(std::shared_ptr<Session> store, Counters counters)
      : store_(std::move(store)), waiting_(std::move(counters)) {}

  // Does about a second's work at most. An error names the parent.
  Future<void> Step();
  bool finished() const { return waiting_.empty() && climbs_.empty(); }
  // How many numbers have cost a write so far.
  std::uint64_t counted() const { return counted_; }

 private:
  struct Climb {
    std::string parent;
    // The counter is known to have come this far.
    std::int64_t reached = 0;
    std::int64_t goal = 0;
  };

  Future<void> FindStart(Climb* climb);
  Future<void> Advance(std::string parent, std::int64_t next);

  const std::shared_ptr<Session> store_;
  Counters waiting_;
  std::deque<Climb> climbs_;
  std::uint64_t counted_ = 0;
};

// Runs a SequenceAdvancer to its end.
Future<void> AdvanceSequences(std::shared_ptr<Session> store, Counters counters,
                              Checkpoint checkpoint);

// Session::RaiseVersions, for a store whose versions are known to exceed `from`.
Future<void> RaiseVersions(std::shared_ptr<Session> store, std::int64_t from, std::int64_t floor,
                           Checkpoint checkpoint);

}  // namespace metastore::internal
