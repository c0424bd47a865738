// libFuzzer's entry points. $PARSER names the parser, whose seeds go to the folder corpus-$PARSER.
// Without it, the program lists the names.
#include <sys/stat.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>

#include "tests/fuzz/parsers.h"

namespace {

bool (*check)(std::string_view) = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const char* wanted = std::getenv("PARSER");
  for (const metastore::testing::Parser& parser : metastore::testing::Parsers()) {
    if (wanted == nullptr) std::cout << parser.name << std::endl;
    if (wanted == nullptr || parser.name != wanted) continue;
    check = parser.check;
    const std::string folder = "corpus-" + parser.name;
    mkdir(folder.c_str(), 0777);
    for (std::size_t i = 0; i < parser.seeds.size(); ++i) {
      std::ofstream(folder + "/seed" + std::to_string(i)) << parser.seeds[i];
    }
  }
  if (check == nullptr) std::_Exit(wanted == nullptr ? 0 : 2);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  check(std::string_view(reinterpret_cast<const char*>(data), size));
  return 0;
}
