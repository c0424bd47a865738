// Commands that come as lines, in `shell` and `txn`.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/arguments.h"

namespace metastore::cli {

class LineSource {
 public:
  virtual ~LineSource() = default;
  // nullopt at the end. A line past the limit is cut to just over it.
  virtual std::optional<std::string> Next() = 0;
};

// The lines of standard input.
class Script : public LineSource {
 public:
  std::optional<std::string> Next() override;

 private:
  std::string buffer_;
  std::string_view unread_;
};

// As SplitLine, but it refuses a line past the limit.
std::vector<std::string> WordsOf(std::string_view line);
// As ParseArguments, but it refuses options that belong to the whole process.
Arguments ParseLine(const Context& context, const std::vector<std::string>& words);

}  // namespace metastore::cli
