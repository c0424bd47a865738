// The parsers that read what people type, servers send and stores hold, for the fuzzer and the
// property test alike.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace metastore::testing {

struct Parser {
  std::string name;
  // Gives whether the input was accepted. Throws std::logic_error if a property does not hold.
  bool (*check)(std::string_view input);
  // Valid inputs to start from.
  std::vector<std::string> seeds;
};

std::vector<Parser> Parsers();

}  // namespace metastore::testing
