#include "cli/script.h"

#include <fmt/core.h>

#include "cli/context.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

// Room for the largest value with every byte written as \xNN.
constexpr std::size_t kMaxLineBytes = 5 * kMaxValueBytes;

}  // namespace

std::optional<std::string> Script::Next() {
  std::string line;
  while (true) {
    if (unread_.empty()) unread_ = buffer_ = ReadInput();
    if (unread_.empty()) return line.empty() ? std::nullopt : std::optional(line);
    const std::size_t end = unread_.find('\n');
    if (line.size() <= kMaxLineBytes) line += unread_.substr(0, end);
    unread_ = end == std::string_view::npos ? std::string_view() : unread_.substr(end + 1);
    if (end != std::string_view::npos) return line;
  }
}

std::vector<std::string> WordsOf(std::string_view line) {
  if (line.size() > kMaxLineBytes) {
    Refuse(fmt::format("the line is over {} bytes", internal::FormatCount(kMaxLineBytes)));
  }
  std::vector<std::string> words = SplitLine(line);
  // Such a comment would hide all that follows it.
  if (words.empty() && internal::Trim(line).find('\r') != std::string_view::npos) {
    Refuse("the lines end in a carriage return alone; save them with LF or CRLF");
  }
  return words;
}

Arguments ParseLine(const Context& context, const std::vector<std::string>& words) {
  Arguments arguments = ParseArguments(words);
  for (const Option& option : GlobalOptions()) {
    const bool harmless = option.name == "help" || (option.name == "json" && context.json());
    if (arguments.Has(option.name) && !harmless) {
      Refuse(fmt::format("--{} belongs to the whole {}; give it at the start", option.name,
                         context.in_shell() ? "shell" : "transaction"));
    }
  }
  return arguments;
}

}  // namespace metastore::cli
