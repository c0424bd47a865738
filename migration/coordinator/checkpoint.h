#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <functional>
#include <string_view>

namespace metastore::internal {

// Told how far a step has come; without a step, only that the work goes on. An error stops it.
using Checkpoint = std::function<absl::Status(std::string_view step, std::uint64_t done)>;

}  // namespace metastore::internal
