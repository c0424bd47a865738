#include "cli/arguments.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <limits>
#include <utility>

#include "cli/failure.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

using internal::Quote;

// Edits from one word to the other; swapping two neighbours is one.
std::size_t Distance(std::string_view a, std::string_view b) {
  std::vector<std::vector<std::size_t>> cost(a.size() + 1, std::vector<std::size_t>(b.size() + 1));
  for (std::size_t i = 0; i <= a.size(); ++i) {
    for (std::size_t j = 0; j <= b.size(); ++j) {
      if (i == 0 || j == 0) {
        cost[i][j] = i + j;
        continue;
      }
      const std::size_t change = a[i - 1] == b[j - 1] ? 0 : 1;
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1, cost[i - 1][j - 1] + change});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost[a.size()][b.size()];
}

// The name that `typed` was probably meant to be, or else where to read more.
std::string Advice(std::string_view typed, const std::vector<std::string>& names,
                   std::string_view topic) {
  const std::string lower = internal::ToLower(typed.substr(0, 64));
  const std::string* best = nullptr;
  std::size_t least = lower.size() > 4 ? 3 : 2;
  for (const std::string& name : names) {
    const std::size_t distance = Distance(lower, name);
    if (distance < least) std::tie(best, least) = std::pair(&name, distance);
  }
  if (best != nullptr) return fmt::format("did you mean \"{}\"?", *best);
  return fmt::format("see `metastore help{}{}`", topic.empty() ? "" : " ", topic);
}

// What etcdctl and zkCli call our commands.
std::string_view Synonym(std::string_view name) {
  if (name == "set" || name == "create") return "put";
  if (name == "del" || name == "delete" || name == "remove") return "rm";
  if (name == "list") return "ls";
  return name == "cat" ? "get" : name;
}

// "-" and negative numbers are values.
bool LooksLikeOption(std::string_view word) {
  return word.size() > 1 && word[0] == '-' && (word[1] < '0' || word[1] > '9');
}

class Parser {
 public:
  explicit Parser(const std::vector<std::string>& words)
      : next_(words.begin()), end_(words.end()) {}

  Arguments Parse() {
    bool options_ended = false;
    while (next_ != end_) {
      const std::string& word = *next_++;
      if (!options_ended && word == "--") {
        options_ended = true;
      } else if (!options_ended && LooksLikeOption(word)) {
        TakeOption(word);
      } else if (result_.command == nullptr) {
        TakeName(word);
      } else {
        result_.operands.push_back(word);
      }
    }
    if (result_.command == nullptr && !name_.empty()) result_.operands.push_back(name_);
    if (!result_.Has("help") && !result_.Has("version")) CheckComplete();
    return std::move(result_);
  }

 private:
  void TakeName(const std::string& word) {
    const std::string group = std::exchange(name_, name_.empty() ? word : name_ + ' ' + word);
    result_.command = FindCommand(name_);
    if (result_.command != nullptr || (!word.empty() && !NamesAfter(name_).empty())) return;
    const std::string advice =
        Advice(group.empty() ? Synonym(word) : word, NamesAfter(group), group);
    Refuse(fmt::format("there is no command {}; {}", Quote(name_), advice));
  }

  void TakeOption(std::string_view word) {
    const std::string_view spelling = word.substr(0, word.find('='));
    const bool joined = spelling.size() < word.size();
    const Option& option = FindOption(spelling);
    std::string value;
    if (option.value.empty()) {
      if (joined) Refuse(fmt::format("{} takes no value", spelling));
    } else if (joined) {
      value = word.substr(spelling.size() + 1);
    } else if (next_ == end_ || next_->starts_with("--")) {
      Refuse(fmt::format("{0} needs a value: {0} {1}", spelling, option.value));
    } else {
      value = *next_++;
    }
    result_.options[std::string(option.name)].push_back(std::move(value));
  }

  const Option& FindOption(std::string_view spelling) const {
    std::vector<std::string> names;
    for (const Option* option : OptionsOf(result_.command)) {
      names.push_back(fmt::format("--{}", option->name));
      const bool is_letter = spelling.size() == 2 && spelling[1] == option->letter;
      if (is_letter || spelling == names.back()) return *option;
    }
    Refuse(fmt::format("`{}` has no option {}; {}", name_.empty() ? "metastore" : name_,
                       Quote(spelling), Advice(spelling, names, name_)));
  }

  void CheckComplete() const {
    const Command* command = result_.command;
    if (command == nullptr) {
      Refuse(fmt::format("name a command: {}; see `metastore help`",
                         fmt::join(NamesAfter(name_), ", ")));
    }
    std::size_t least = 0;
    std::size_t most = 0;
    for (const std::string& operand : SplitLine(command->operands)) {
      if (operand == "--") continue;
      if (!operand.starts_with('[')) ++least;
      const bool repeats = operand.find("...") != std::string::npos;
      most = repeats ? std::numeric_limits<std::size_t>::max() : most + 1;
    }
    const std::size_t given = result_.operands.size();
    if (given < least) Refuse(fmt::format("too few arguments; usage: {}", Usage(*command)));
    if (given > most) {
      Refuse(fmt::format("unexpected argument {} (quote a value that has spaces); usage: {}",
                         Quote(result_.operands[most]), Usage(*command)));
    }
    for (const Option& option : command->options) {
      if (option.required && !result_.Has(option.name)) {
        Refuse(fmt::format("--{} is missing; usage: {}", option.name, Usage(*command)));
      }
    }
  }

  std::vector<std::string>::const_iterator next_;
  std::vector<std::string>::const_iterator end_;
  std::string name_;
  Arguments result_;
};

bool IsSpace(char c) { return c == ' ' || c == '\t'; }

char TakeFirst(std::string_view& text) {
  const char first = text.front();
  text.remove_prefix(1);
  return first;
}

// Reads what follows a backslash inside double quotes. An unknown escape keeps its backslash.
char TakeEscape(std::string_view& rest) {
  constexpr std::string_view kLetters = "nrt\"\\";
  constexpr std::string_view kMeanings = "\n\r\t\"\\";
  if (rest.empty()) return '\\';
  if (const std::size_t known = kLetters.find(rest[0]); known != std::string_view::npos) {
    rest.remove_prefix(1);
    return kMeanings[known];
  }
  unsigned char byte = 0;
  if (rest.size() < 3 || rest[0] != 'x') return '\\';
  if (std::from_chars(rest.data() + 1, rest.data() + 3, byte, 16).ptr != rest.data() + 3) {
    return '\\';
  }
  rest.remove_prefix(3);
  return static_cast<char>(byte);
}

std::string TakeWord(std::string_view& rest) {
  const bool quoted = rest[0] == '"' || rest[0] == '\'';
  std::string word;
  char open = 0;
  while (!rest.empty() && (open != 0 || !IsSpace(rest[0]))) {
    const char c = TakeFirst(rest);
    if (quoted && (c == '"' || c == '\'') && (open == 0 || open == c)) {
      open = open == 0 ? c : '\0';
    } else if (c == '\\' && open == '"') {
      word += TakeEscape(rest);
    } else if (c == '\\' && quoted && open == 0 && !rest.empty()) {
      word += TakeFirst(rest);
    } else {
      word += c;
    }
  }
  if (open != 0) Refuse(fmt::format("the line ends inside a quotation; close it with {}", open));
  return word;
}

}  // namespace

std::optional<std::string> Arguments::Text(std::string_view option) const {
  const auto found = options.find(option);
  if (found == options.end()) return std::nullopt;
  return found->second.back();
}

std::vector<std::string> Arguments::Texts(std::string_view option) const {
  const auto found = options.find(option);
  return found == options.end() ? std::vector<std::string>() : found->second;
}

std::optional<Duration> Arguments::Time(std::string_view option) const {
  const auto text = Text(option);
  if (!text) return std::nullopt;
  if (const auto duration = ParseDuration(*text)) return duration;
  Refuse(fmt::format("--{} {} is no duration of up to a year; write it like 500ms, 30s or 2m",
                     option, Quote(*text)));
}

std::optional<int> Arguments::Count(std::string_view option) const {
  const auto text = Text(option);
  if (!text) return std::nullopt;
  const auto number = ParsePositive(*text);
  if (number && std::in_range<int>(*number)) return static_cast<int>(*number);
  Refuse(fmt::format("--{} {} is out of range; give a whole number from 1", option, Quote(*text)));
}

void Arguments::Exclude(std::string_view one, std::string_view other) const {
  if (Has(one) && Has(other)) Refuse(fmt::format("give --{} or --{}, not both", one, other));
}

Arguments ParseArguments(const std::vector<std::string>& words) { return Parser(words).Parse(); }

std::optional<Duration> ParseDuration(std::string_view text) {
  constexpr std::pair<std::string_view, double> kUnits[] = {
      {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"h", 3600}};
  constexpr double kYear = 365 * 24 * 3600;
  text = internal::Trim(text);
  if (text == "0") return Duration::zero();
  double number = 0;
  const char* const end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, number, std::chars_format::fixed);
  if (error != std::errc()) return std::nullopt;
  const std::string unit = internal::ToLower(internal::Trim(std::string_view(rest, end)));
  for (const auto& [name, seconds] : kUnits) {
    if (unit == name && number >= 0 && number * seconds <= kYear) {
      return std::chrono::round<Duration>(std::chrono::duration<double>(number * seconds));
    }
  }
  return std::nullopt;
}

std::optional<std::int64_t> ParsePositive(std::string_view text) {
  const auto number = internal::ParseNumber<std::int64_t>(internal::Trim(text));
  return number && *number >= 1 ? number : std::nullopt;
}

std::vector<std::string> SplitLine(std::string_view line) {
  line = internal::WithoutBom(line);
  std::vector<std::string> words;
  if (internal::Trim(line).starts_with('#')) return words;
  while (!(line = internal::Trim(line)).empty()) words.push_back(TakeWord(line));
  return words;
}

}  // namespace metastore::cli
