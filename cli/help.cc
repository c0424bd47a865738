// The command table, written out as help, as a man page and as a completion script.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "cli/context.h"

namespace metastore::cli {
namespace {

constexpr std::string_view kPurpose =
    "records, locks and live migration on ZooKeeper, Oxia, etcd and RocksDB";
constexpr std::string_view kConventions =
    "A store is zk://h1:2181,h2:2181/chroot, oxia://host:6648/namespace, etcd://h1:2379/prefix or "
    "rocksdb:folder. migrate, restore, evict and rm -r never take the default store. A duration "
    "reads "
    "500ms, 30s or 2m. Options may come before or after the arguments.";
constexpr std::pair<std::string_view, std::string_view> kExitCodes[] = {
    {"0", "done; for lock, the program's own code"},
    {"1", "any other failure"},
    {"2", "bad usage or input"},
    {"3", "not found"},
    {"4", "version conflict, not empty, lock busy, differences, findings; failed move"},
    {"5", "store unreachable, or timed out with nothing changed"},
    {"6", "outcome unknown"},
    {"7", "lock lost"},
    {"128+N", "ended early by signal N"},
};

std::string Wrap(std::string_view text) {
  constexpr std::size_t kWidth = 80;
  std::string wrapped;
  while (text.size() > kWidth) {
    const std::size_t space = text.rfind(' ', kWidth);
    wrapped += fmt::format("{}\n", text.substr(0, space));
    text.remove_prefix(space + 1);
  }
  return fmt::format("{}{}\n", wrapped, text);
}

std::string Spelling(const Option& option) {
  std::string text = option.letter == 0 ? "" : fmt::format("-{}, ", option.letter);
  return fmt::format("{}--{}{}{}", text, option.name, option.value.empty() ? "" : " ",
                     option.value);
}

std::string OptionsHelp(const std::vector<Option>& options) {
  std::string text;
  for (const Option& option : options) {
    text += fmt::format("  {:<27} {}\n", Spelling(option), option.help);
  }
  return text;
}

std::string CommandHelp(const Command& command) {
  std::string text =
      fmt::format("{}: {}\n\nUsage: {}\n", command.name, command.summary, Usage(command));
  if (!command.details.empty()) text += '\n' + Wrap(command.details);
  if (!command.options.empty()) text += "\nOptions:\n" + OptionsHelp(command.options);
  text += "\nExamples:\n";
  for (std::string_view example : command.examples)
    text += fmt::format("  metastore{} {}\n", command.only_as_line ? ">" : "", example);
  return text + "\n`metastore help` lists the global options and exit codes.\n";
}

std::string CommandList(bool shell_only) {
  std::string text = "Commands:\n";
  for (const Command& command : Commands()) {
    if (shell_only && !command.in_shell) continue;
    const std::string synopsis = fmt::format("{} {}", command.name, command.operands);
    text += fmt::format("  {:<27} {}\n", synopsis, command.summary);
  }
  return text;
}

std::string GroupHelp(const std::string& group) {
  std::string text;
  std::string examples;
  for (const std::string& name : NamesAfter(group)) {
    const Command& command = *FindCommand(fmt::format("{} {}", group, name));
    text += fmt::format("{}\n    {}\n", Usage(command), command.summary);
    examples += fmt::format("  metastore {}\n", command.examples.front());
  }
  return fmt::format("{}\nExamples:\n{}\n`metastore help {} COMMAND` says more.\n", text, examples,
                     group);
}

std::string Overview() {
  std::string text = fmt::format(
      "metastore: {}\n\nUsage: metastore [OPTIONS] COMMAND\n\n{}\nOptions:\n{}\n{}\nExit codes:\n",
      kPurpose, CommandList(false), OptionsHelp(GlobalOptions()), Wrap(kConventions));
  for (const auto& [code, meaning] : kExitCodes) text += fmt::format("  {:<6} {}\n", code, meaning);
  return text + "\n`metastore help COMMAND` gives options and examples.\n";
}

// One line of roff that is all text.
std::string Roff(std::string_view text) {
  std::string line = "\\&";
  for (const char c : text) {
    if (c == '\'') {
      line += "\\(aq";
      continue;
    }
    if (c == '-') line += '\\';
    line += c;
  }
  return line + '\n';
}

std::string RoffOptions(const std::vector<Option>& options) {
  std::string text;
  for (const Option& option : options) {
    text += fmt::format(".TP\n.B {}{}", Roff(Spelling(option)), Roff(option.help));
  }
  return text;
}

}  // namespace

void Help(Context& context, const Arguments& arguments) {
  std::vector<std::string> words = arguments.operands;
  words.emplace_back("--help");
  const Arguments topic = ParseArguments(words);
  std::string text;
  if (topic.command != nullptr) {
    text = CommandHelp(*topic.command);
  } else if (!topic.operands.empty()) {
    text = GroupHelp(topic.operands[0]);
  } else {
    text = context.in_shell() ? CommandList(true) + "  exit\n" : Overview();
  }
  context.Print(Json::Object().Set("help", text), text);
}

void Manual(Context& /*context*/, const Arguments& /*arguments*/) {
  std::string page = fmt::format(
      ".TH METASTORE 1\n.SH NAME\nmetastore \\- {}\n.SH SYNOPSIS\n.B metastore\n[OPTIONS] COMMAND\n"
      ".SH DESCRIPTION\n{}.SH OPTIONS\n{}.SH COMMANDS\n",
      kPurpose, Roff(kConventions), RoffOptions(GlobalOptions()));
  for (const Command& command : Commands()) {
    page += fmt::format(".SS {}{}", Roff(Usage(command)), Roff(command.summary));
    if (!command.details.empty()) page += ".PP\n" + Roff(command.details);
    page += RoffOptions(command.options) + ".PP\n.EX\n";
    for (std::string_view example : command.examples) {
      page +=
          Roff(fmt::format("{} {}", command.only_as_line ? "metastore>" : "$ metastore", example));
    }
    page += ".EE\n";
  }
  page += ".SH EXIT STATUS\n";
  for (const auto& [code, meaning] : kExitCodes) {
    page += fmt::format(".TP\n.B {}\n{}", code, Roff(meaning));
  }
  WriteOutput(page);
}

void Completion(Context& /*context*/, const Arguments& arguments) {
  if (!arguments.operands.empty() && arguments.operands[0] != "bash") {
    Refuse("there is completion only for bash");
  }
  std::vector<std::string> with_value;
  std::string cases;
  const auto add_case = [&](std::string_view name) {
    std::vector<std::string> words = NamesAfter(name);
    for (const Option* option : OptionsOf(FindCommand(name))) {
      words.push_back(fmt::format("--{}", option->name));
      const bool is_new = std::ranges::count(with_value, words.back()) == 0;
      if (is_new && !option->value.empty()) with_value.push_back(words.back());
    }
    // Operands follow a whole command, and leave its words as they are.
    const std::string more = FindCommand(name) == nullptr ? "" : fmt::format(" | '{} '*", name);
    cases += fmt::format("    '{}'{}) words='{}' ;;\n", name, more, fmt::join(words, " "));
  };
  add_case("");
  for (const std::string& name : NamesAfter("")) {
    if (FindCommand(name) == nullptr) add_case(name);
  }
  for (const Command& command : Commands()) add_case(command.name);

  // COMP_WORDS is split at colons too, which would cut URLs apart.
  WriteOutput(fmt::format(R"bash(# bash completion for metastore
_metastore() {{
  local typed word command='' words='' is_value='' current=''
  read -ra typed <<<"${{COMP_LINE:0:COMP_POINT}}"
  if [[ ${{COMP_LINE:COMP_POINT-1:1}} != ' ' ]]; then
    current=${{typed[-1]}}
    unset 'typed[-1]'
  fi
  for word in "${{typed[@]:1}}"; do
    if [[ $is_value ]]; then is_value='' && continue; fi
    case $word in
      --) return ;;
      {}) is_value=yes ;;
      -*) ;;
      *) command+=${{command:+ }}$word ;;
    esac
  done
  if [[ $is_value ]]; then return; fi
  case $command in
{}  esac
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}}
complete -o default -F _metastore metastore
)bash",
                          fmt::join(with_value, " | "), cases));
}

}  // namespace metastore::cli
