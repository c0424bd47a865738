#include "cli/progress.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "core/text.h"

namespace metastore::cli {
namespace {

using internal::FormatCount;
using namespace std::chrono_literals;

constexpr std::size_t kBarWidth = 16;
constexpr const char* kWipeLine = "\r\x1b[K";

std::string TimeLeft(double seconds) {
  const auto whole = static_cast<std::int64_t>(seconds + 0.5);
  if (whole < 60) return fmt::format("{}s", whole);
  return fmt::format("{}m{:02}s", whole / 60, whole % 60);
}

// A line that wraps could not be wiped.
std::size_t TerminalWidth() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

std::string DescribeProgress(std::string_view step, std::uint64_t done, std::uint64_t total,
                             Duration elapsed, bool with_bar) {
  std::string text(step);
  if (done == 0 && total == 0) return text;
  // Writers may add records after they were counted.
  if (total != 0) total = std::max(total, done);
  if (with_bar && total != 0) {
    text += fmt::format(" [{:-<{}}]", std::string(kBarWidth * done / total, '#'), kBarWidth);
  }
  text += ' ' + FormatCount(done);
  if (total != 0) text += '/' + FormatCount(total);
  text += step == "counting" ? " numbers" : " records";
  // Each round of catching up counts from 0 again.
  if (done == 0 || elapsed < 100ms || step == "catching up") return text;
  const double rate = static_cast<double>(done) / std::chrono::duration<double>(elapsed).count();
  text += fmt::format(", {}/s", FormatCount(static_cast<std::uint64_t>(rate)));
  if (total > done)
    text += fmt::format(", {} left", TimeLeft(static_cast<double>(total - done) / rate));
  return text;
}

Progress::Progress() : terminal_(isatty(STDERR_FILENO) != 0) {}

void Progress::Update(std::string_view step, std::uint64_t done, std::uint64_t total) {
  const std::lock_guard lock(mutex_);
  if (finished_) return;
  const Clock::time_point now = Clock::now();
  if (step != step_) {
    step_ = step;
    step_began_ = now;
  } else if (now - shown_ < (terminal_ ? 100ms : 2000ms)) {
    return;
  }
  shown_ = now;
  const std::string text = DescribeProgress(step, done, total, now - step_began_, terminal_);
  const std::string line =
      terminal_ ? kWipeLine + text.substr(0, TerminalWidth() - 1) : text + '\n';
  std::fputs(line.c_str(), stderr);
}

void Progress::Finish() {
  const std::lock_guard lock(mutex_);
  if (terminal_ && !finished_ && !step_.empty()) std::fputs(kWipeLine, stderr);
  finished_ = true;
}

}  // namespace metastore::cli
