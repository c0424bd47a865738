#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <functional>

namespace metastore::internal {

// What a coordinator is doing, as MigrationProgress reports it.
enum class Activity {
  kUnchanged,
  kPlanning,
  kCopying,
  kVerifying,
  kCatchingUp,
  kCounting,
  kPausing,
  kSwitching,
  kAuditing,
  kCleaningUp,
};

// Told how many records an activity has dealt with. An error stops the work.
using Checkpoint = std::function<absl::Status(Activity activity, std::uint64_t done)>;

}  // namespace metastore::internal
