// The program behind `./dev sim`.
#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <csignal>
#include <cstdio>
#include <optional>
#include <random>
#include <span>

#include "tests/sim/simulation.h"

namespace {

constexpr std::string_view kUsage = R"(usage: ./dev sim [--seed S] [--runs N] [--trace]

  --seed S   the first seed (default: a random one)
  --runs N   how many seeds to run, one after another (default: 200, or 1 with --seed)
  --trace    print every request, change, fault and result
)";
constexpr int kMostFailures = 20;

struct Arguments {
  std::optional<std::uint64_t> seed;
  std::optional<std::uint64_t> runs;
  bool trace = false;
  bool help = false;
};

std::optional<std::uint64_t> ParseNumber(std::string_view text) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

absl::StatusOr<Arguments> Parse(std::span<char*> words) {
  Arguments arguments;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::string_view word = words[i];
    const std::string name(word.substr(0, word.find('=')));
    if (word == "--trace") {
      arguments.trace = true;
    } else if (word == "--help" || word == "-h") {
      arguments.help = true;
    } else if (name == "--seed" || name == "--runs") {
      std::optional<std::uint64_t>& number = name == "--seed" ? arguments.seed : arguments.runs;
      const bool joined = name != word;
      if (joined || ++i < words.size()) {
        number = ParseNumber(joined ? word.substr(name.size() + 1) : words[i]);
      }
      if (!number) return absl::InvalidArgumentError(name + " needs a whole number");
    } else {
      return absl::InvalidArgumentError("there is no option " + name);
    }
  }
  if (arguments.runs == 0U) return absl::InvalidArgumentError("--runs must be at least 1");
  return arguments;
}

// Made ready beforehand, since a signal handler can do little more than write.
std::array<char, 64> last_words;
std::size_t last_words_size = 0;

void OnCrash(int signal) {
  [[maybe_unused]] const auto written = write(STDERR_FILENO, last_words.data(), last_words_size);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

int main(int argc, char** argv) {
  const absl::StatusOr<Arguments> arguments = Parse(std::span(argv, argc).subspan(1));
  if (!arguments.ok()) {
    fmt::print(stderr, "sim: {}\n{}", metastore::MessageOf(arguments.status()), kUsage);
    return 2;
  }
  if (arguments->help) {
    fmt::print("{}", kUsage);
    return 0;
  }
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  for (const int signal : {SIGABRT, SIGSEGV, SIGBUS, SIGFPE}) std::signal(signal, OnCrash);
  metastore::simulation::TraceSink trace;
  if (arguments->trace) trace = [](std::string_view line) { fmt::print("{}\n", line); };

  const std::uint64_t first = arguments->seed.value_or(std::random_device()());
  const std::uint64_t wanted = arguments->runs.value_or(arguments->seed ? 1 : 200);
  std::uint64_t runs = 0;
  std::uint64_t steps = 0;
  int migrations = 0;
  int moves_back = 0;
  int failed = 0;
  for (; runs < wanted && failed < kMostFailures; ++runs) {
    const std::uint64_t seed = first + runs;
    last_words_size = fmt::format("seed {} crashed\n", seed).copy(last_words.data(), 64);
    const auto verdict = metastore::simulation::RunSeed(seed, trace);
    steps += verdict.steps;
    migrations += verdict.migrations;
    moves_back += verdict.moves_back;
    if (verdict.violation.empty()) continue;
    ++failed;
    fmt::print("seed {} failed: {}\n", seed, verdict.violation);
  }
  fmt::print("{} runs from seed {}, with {} steps and {} migrations ({} back): {} failed\n", runs,
             first, steps, migrations, moves_back, failed);
  if (failed != 0 && !trace) fmt::print("replay one with: ./dev sim --seed S --trace\n");
  return failed == 0 ? 0 : 1;
}
