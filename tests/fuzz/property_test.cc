// The fuzzer's checks, on inputs that a fixed seed decides.
#include <gtest/gtest.h>

#include <random>

#include "core/text.h"
#include "tests/fuzz/parsers.h"

namespace metastore::testing {
namespace {

constexpr int kInputs = 3000;

void Mutate(std::string& text, const std::string& donor, std::mt19937& random) {
  constexpr std::string_view kAwkward = "/:,?&=@[]{}\"'\\#. \r\n0-9\x1b\xff";
  const std::size_t at = random() % (text.size() + 1);
  const std::size_t length = random() % 4;
  switch (random() % 4) {
    case 0:
      text.erase(at, length);
      break;
    case 1:
      text.replace(at, length % 2, 1, static_cast<char>(random()));
      break;
    case 2:
      text.insert(at, 1, kAwkward[random() % kAwkward.size()]);
      break;
    default:
      text.insert(at, donor, random() % donor.size(), 4 * length);
  }
}

class ParserTest : public ::testing::TestWithParam<std::size_t> {};

TEST_P(ParserTest, KeepsItsPromisesOnDamagedInput) {
  const Parser parser = Parsers()[GetParam()];
  for (const std::string& seed : parser.seeds) ASSERT_TRUE(parser.check(seed)) << seed;
  std::mt19937 random(1);
  int refused = 0;
  for (int i = 0; i < kInputs; ++i) {
    const std::string& seed = parser.seeds[i % parser.seeds.size()];
    std::string input = seed;
    for (int edits = i % 3; edits >= 0; --edits) Mutate(input, seed, random);
    ASSERT_NO_THROW(refused += parser.check(input) ? 0 : 1) << internal::Printable(input);
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, kInputs);
}

INSTANTIATE_TEST_SUITE_P(, ParserTest, ::testing::Range<std::size_t>(0, Parsers().size()),
                         [](const auto& index) { return Parsers()[index.param].name; });

}  // namespace
}  // namespace metastore::testing
