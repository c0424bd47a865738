// The figures of Store::Stats. Counts run from the time that the store was opened.
#pragma once

#include <metastore/error.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

namespace metastore {

// Bucket i counts the samples above UpperBound(i - 1), up to UpperBound(i). The last has no bound.
struct Histogram {
  static constexpr std::size_t kBuckets = 27;
  static constexpr std::uint64_t UpperBound(std::size_t bucket) {
    return std::uint64_t{1} << bucket;
  }

  void Add(std::uint64_t sample);

  std::array<std::uint64_t, kBuckets> buckets{};
  std::uint64_t count = 0;
  std::uint64_t sum = 0;
};

struct StoreStats {
  // From a call's arrival on the store's loop to its completion. Those of locks and recipes count.
  Histogram read_microseconds;
  Histogram write_microseconds;
  std::map<Error, std::uint64_t> errors;

  // Operations in each request.
  Histogram read_batch_sizes;
  Histogram write_batch_sizes;
  // Calls that are queued or in flight.
  std::uint64_t pending_calls = 0;

  // "connecting", "connected", "disconnected" or "closed".
  std::string session_state;
  std::uint64_t sessions_lost = 0;
  // As the flag of the store in use has it, such as "NOT_STARTED" or "COPYING".
  std::string migration_phase;
  // How many migrations, restores and raises the data has been through.
  std::uint32_t migrations = 0;

  std::uint64_t locks_held = 0;
  std::uint64_t locks_suspended = 0;
  std::uint64_t locks_waiting = 0;

  std::uint64_t cache_hits = 0;
  std::uint64_t cache_misses = 0;
};

}  // namespace metastore
