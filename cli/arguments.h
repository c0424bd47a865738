// Reads what people type: a command line, or a line of the shell. Bad input throws Failure.
#pragma once

#include <metastore/executor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/commands.h"

namespace metastore::cli {

struct Arguments {
  // Null if no whole command was named; `operands` then holds a group such as "migrate", if any.
  const Command* command = nullptr;
  std::vector<std::string> operands;
  // By long name, without dashes: each value that was given. A flag's value is empty.
  std::map<std::string, std::vector<std::string>, std::less<>> options;

  bool Has(std::string_view option) const { return options.contains(option); }
  // The last, if it was given more than once.
  std::optional<std::string> Text(std::string_view option) const;
  std::vector<std::string> Texts(std::string_view option) const;
  std::optional<Duration> Time(std::string_view option) const;
  std::optional<int> Count(std::string_view option) const;
  // Refuses the two options together.
  void Exclude(std::string_view one, std::string_view other) const;
};

// Checks names and the number of operands against the command table. With --help or --version,
// the command may be incomplete.
Arguments ParseArguments(const std::vector<std::string>& words);

// "500ms", "1.5s", "2m", "1h" or "0"; a year at most.
std::optional<Duration> ParseDuration(std::string_view text);

// A positive decimal integer.
std::optional<std::int64_t> ParsePositive(std::string_view text);

// The words of a shell line; none for a blank line or a # comment. A word that starts with a quote
// is read as sh reads it, with \n, \r, \t and \xNN inside double quotes too. Any other word is
// taken as it stands, so that {"a":1} needs no quoting.
std::vector<std::string> SplitLine(std::string_view line);

}  // namespace metastore::cli
