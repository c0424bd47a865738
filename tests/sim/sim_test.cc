#include <gtest/gtest.h>

#include "tests/sim/simulation.h"

namespace metastore::simulation {
namespace {

constexpr std::uint64_t kSeedsPerBlock = 50;
#ifdef SANITIZED
constexpr std::uint64_t kBlocks = 2;
#else
constexpr std::uint64_t kBlocks = 7;
#endif

std::string TraceOf(std::uint64_t seed) {
  std::string trace;
  RunSeed(seed, [&trace](std::string_view line) { trace.append(line).push_back('\n'); });
  return trace;
}

TEST(SimulationTest, ASeedAlwaysGivesTheSameTraceAndNoOtherSeedDoes) {
  std::string previous;
  for (std::uint64_t seed = 1; seed <= 2 * kBlocks; ++seed) {
    const std::string trace = TraceOf(seed);
    EXPECT_TRUE(trace == TraceOf(seed)) << "seed " << seed;
    EXPECT_TRUE(trace != std::exchange(previous, trace)) << "seed " << seed;
  }
}

TEST(SimulationTest, TracingDoesNotChangeARun) {
  for (std::uint64_t seed = 1; seed <= kBlocks; ++seed) {
    EXPECT_EQ(RunSeed(seed).steps, RunSeed(seed, [](std::string_view) {}).steps) << seed;
  }
}

TEST(SimulationTest, SomeRunsMoveBack) {
  std::uint64_t seed = 0;
  while (seed < 2 * kSeedsPerBlock && RunSeed(seed).moves_back == 0) ++seed;
  EXPECT_LT(seed, 2 * kSeedsPerBlock);
}

// In blocks, so that even a crash says roughly where it was.
class SeedsTest : public ::testing::TestWithParam<std::uint64_t> {};

TEST_P(SeedsTest, KeepEveryPromise) {
  int migrations = 0;
  for (std::uint64_t seed = GetParam(); seed < GetParam() + kSeedsPerBlock; ++seed) {
    const Verdict verdict = RunSeed(seed);
    EXPECT_EQ(verdict.violation, "") << "replay it with: ./dev sim --trace --seed " << seed;
    migrations += verdict.migrations;
  }
  // Runs that never migrate would pass too.
  EXPECT_GT(migrations, 0);
}

INSTANTIATE_TEST_SUITE_P(From, SeedsTest,
                         ::testing::Range<std::uint64_t>(0, kBlocks* kSeedsPerBlock,
                                                         kSeedsPerBlock),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace metastore::simulation
