// `metastore shell`: one command a line, from a script or from a person at a terminal.
#include <editline/readline.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <clocale>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <cwchar>
#include <utility>

#include "cli/context.h"
#include "cli/script.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

constexpr int kHistoryLines = 1000;

// The words that can replace `word`, the last of a line that begins with `before`.
std::vector<std::string> Completions(const Store& store, std::string_view before,
                                     std::string_view word) {
  std::vector<std::string> candidates;
  if (word.starts_with('/')) {
    const std::string_view parent = internal::ParentOf(word);
    const auto names = store.Children(parent, {.timeout = std::chrono::seconds(2)}).Get();
    for (const std::string& name : names.value_or(std::vector<std::string>())) {
      std::string path = internal::JoinPath(parent, name);
      if (ValidatePath(path).ok()) candidates.push_back(std::move(path));
    }
  } else {
    const std::string_view group = internal::Trim(before);
    for (const std::string& name : NamesAfter(group)) {
      const Command* command = FindCommand(internal::Trim(fmt::format("{} {}", group, name)));
      if (command == nullptr ? name == "config" : command->in_shell) candidates.push_back(name);
    }
  }
  std::erase_if(candidates, [word](const std::string& each) { return !each.starts_with(word); });
  return candidates;
}

// libedit's hooks take no context, so there is one editor at a time.
class Editor : public LineSource {
 public:
  explicit Editor(const Store& store) : store_(store) {
    current_ = this;
    std::setlocale(LC_CTYPE, "");
    // libedit's own handler would pass each signal on to the whole process group.
    rl_catch_signals = 0;
    rl_getc_function = ReadCharacter;
    rl_readline_name = "metastore";
    rl_basic_word_break_characters = " \t";
    rl_attempted_completion_function = Complete;
    using_history();
    stifle_history(kHistoryLines);
    if (const char* home = std::getenv("HOME")) {
      history_file_ = fmt::format("{}/.metastore_history", home);
      // Values may be secret.
      close(open(history_file_.c_str(), O_CREAT | O_WRONLY | O_CLOEXEC, 0600));
      read_history(history_file_.c_str());
    }
  }

  std::optional<std::string> Next() override {
    while (true) {
      const std::unique_ptr<char, decltype(&std::free)> typed(readline("metastore> "), std::free);
      if (typed == nullptr) {
        WriteOutput("\n");
        if (PendingSignal() == 0) return std::nullopt;
        if (PendingSignal() != SIGINT) FailInterrupted();
        TakeSignal();
        continue;
      }
      if (!internal::Trim(typed.get()).empty()) add_history(typed.get());
      if (!history_file_.empty()) write_history(history_file_.c_str());
      return typed.get();
    }
  }

 private:
  // -1 at the end of input, and at a signal.
  static int ReadCharacter(FILE* /*input*/) {
    std::mbstate_t state{};
    char byte = 0;
    while (WaitReadable(STDIN_FILENO) && read(STDIN_FILENO, &byte, 1) == 1) {
      wchar_t character = 0;
      const std::size_t length = std::mbrtowc(&character, &byte, 1, &state);
      if (length <= 1) return character;
      if (length == static_cast<std::size_t>(-1)) state = {};
    }
    return -1;
  }

  static char** Complete(const char* word, int start, int /*end*/) {
    rl_attempted_completion_over = 1;  // never fall back on file names
    rl_completion_append_character = *word == '/' ? '\0' : ' ';
    current_->matches_ =
        Completions(current_->store_, std::string_view(rl_line_buffer, start), word);
    return rl_completion_matches(word, [](const char* /*word*/, int index) -> char* {
      const std::vector<std::string>& matches = current_->matches_;
      return std::cmp_less(index, matches.size()) ? strdup(matches[index].c_str()) : nullptr;
    });
  }

  static inline Editor* current_ = nullptr;
  const Store& store_;
  std::string history_file_;
  std::vector<std::string> matches_;
};

// Gives nullopt for the line that ends the shell.
std::optional<absl::Status> RunLine(Context& context, std::string_view line) {
  try {
    const std::vector<std::string> words = WordsOf(line);
    if (words.empty()) return absl::OkStatus();
    if (words[0] == "exit" || words[0] == "quit") return std::nullopt;
    const Arguments arguments = ParseLine(context, words);
    if (auto& transaction = context.transaction(); transaction && transaction->Takes(arguments)) {
      transaction->Add(context, arguments);
      context.Print(Json::Object().Set("operations", transaction->size()), "");
      return absl::OkStatus();
    }
    if (!arguments.Has("help") && !arguments.command->in_shell) {
      Refuse(fmt::format("`{}` does not run in the shell; see `help`", arguments.command->name));
    }
    return context.Run(arguments);
  } catch (const Failure& failure) {
    return failure.status;
  }
}

// A script goes on after a refused line. If that was meant to begin a transaction, or to be a check
// in one, the writes that follow must not apply singly. So a transaction opens that cannot commit.
void NoteRefusedLine(Context& context, std::string_view line, bool interactive) {
  const std::string start = internal::ToLower(internal::Trim(internal::WithoutBom(line)));
  const bool meant = start.starts_with("begin") || start.starts_with("check ");
  if (meant && !interactive && !context.transaction()) context.transaction().emplace();
  if (context.transaction()) context.transaction()->NoteRefusedLine(context.line());
}

}  // namespace

void Shell(Context& context, const Arguments& /*arguments*/) {
  const Store& store = context.Writer();
  context.EnterShell();
  const bool interactive = isatty(STDIN_FILENO) != 0 && isatty(STDOUT_FILENO) != 0;
  std::unique_ptr<LineSource> source = std::make_unique<Script>();
  if (interactive) source = std::make_unique<Editor>(store);

  while (const auto line = source->Next()) {
    context.CountLine();
    const std::optional<absl::Status> status = RunLine(context, *line);
    if (!status) break;
    if (!status->ok()) {
      const Error kind = ErrorOf(*status);
      if (kind == Error::kInvalidArgument) NoteRefusedLine(context, *line, interactive);
      if (context.json()) {
        context.Print(Json::Object().Set("error", Name(kind)).Set("message", MessageOf(*status)),
                      "");
      } else if (interactive) {
        Complain(MessageOf(*status));
      } else {
        Complain(fmt::format("line {}: {}", context.line(), MessageOf(*status)));
        context.set_exit_code(ExitCodeOf(kind));
      }
    }
    // At a terminal, Ctrl-C ends only the command.
    if (interactive && PendingSignal() == SIGINT) TakeSignal();
    if (PendingSignal() != 0) FailInterrupted();
  }
  if (context.transaction()) Refuse("the shell ended in a transaction, which was not committed");
}

}  // namespace metastore::cli
