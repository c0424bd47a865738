#pragma once

#include <absl/status/status.h>

#include <cstddef>
#include <deque>
#include <iosfwd>
#include <string>
#include <vector>

#include "migration/backup/spool.h"

namespace metastore::internal::backup {

// Sorts any amount of lines by the bytes of their keys. Each time that it holds `memory_bytes`, it
// sorts those lines into a temporary file. At the end it merges the files.
class LineSorter {
 public:
  explicit LineSorter(std::size_t memory_bytes) : memory_bytes_(memory_bytes) {}

  absl::Status Add(std::string key, std::string line);
  // The last call. It leaves a failure of `out` to the caller.
  absl::Status WriteTo(std::ostream& out);

 private:
  struct Line {
    std::string key;
    std::string text;
  };

  absl::Status Spill();
  absl::Status MergeInto(std::ostream& out);

  const std::size_t memory_bytes_;
  std::vector<Line> lines_;
  std::size_t bytes_ = 0;
  std::deque<Spool> runs_;
};

}  // namespace metastore::internal::backup
