// The past of a store's data, which the flag carries from store to store. docs/formats.md has its
// layout.
#pragma once

#include <metastore/migration.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace metastore::internal {

struct History {
  static constexpr std::size_t kMostRuns = 20;

  struct Run : MigrationRun {
    Run() = default;
    std::string attempt;
  };

  History() = default;
  // Reads the fields of a flag, and leaves out whatever is damaged.
  static History Of(const Json& flag);
  void AddTo(Json& flag) const;

  // Adds `run` as the latest, and drops an old one if there are too many.
  void Begin(Run run);
  // Says how far the run of `attempt` has come. It does nothing if there is no such run.
  void Note(std::string_view attempt, MigrationPhase phase,
            std::optional<std::chrono::system_clock::time_point> ended = std::nullopt);
  // Notes that `attempt` has committed, and that the data has come to `new_epoch` since.
  void Arrive(const std::string& attempt, std::uint32_t new_epoch);

  // Oldest first.
  std::vector<Run> runs;
  // Each attempt that has moved this data, oldest first. A store whose flag names one of them is an
  // ancestor of this one.
  std::vector<std::string> moves;
  // An epoch that this store has reached by the last of `moves`.
  std::uint32_t epoch = 0;
};

// The name of the user that this process runs as.
const std::string& UserName();

}  // namespace metastore::internal
