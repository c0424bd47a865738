// Shows long work on standard error: as a bar on a terminal, and as plain lines elsewhere.
#pragma once

#include <metastore/executor.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

namespace metastore::cli {

// "copying [#####---------------] 250/1,000 records, 125/s, 6s left". A `total` of 0 is unknown.
std::string DescribeProgress(std::string_view step, std::uint64_t done, std::uint64_t total,
                             Duration elapsed, bool with_bar);

// Thread-safe.
class Progress {
 public:
  Progress();

  // Cheap enough to call for each record.
  void Update(std::string_view step, std::uint64_t done, std::uint64_t total);
  // Wipes the bar, and ignores later updates.
  void Finish();

 private:
  using Clock = std::chrono::steady_clock;

  const bool terminal_;
  std::mutex mutex_;
  bool finished_ = false;
  std::string step_;
  Clock::time_point step_began_;
  Clock::time_point shown_;
};

// Finishes a Progress at the end of its scope, although callbacks may still hold it.
class ProgressScope {
 public:
  ProgressScope() = default;
  ProgressScope(const ProgressScope&) = delete;
  ProgressScope& operator=(const ProgressScope&) = delete;
  ~ProgressScope() { progress->Finish(); }

  const std::shared_ptr<Progress> progress = std::make_shared<Progress>();
};

}  // namespace metastore::cli
