// The one table of commands. Parsing, help, the man page and completion all come from it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace metastore::cli {

struct Arguments;
class Context;

struct Option {
  std::string_view name;
  std::string_view value;  // a placeholder such as "URL"; empty for a flag
  std::string_view help;
  char letter = 0;
  bool required = false;
};

// It returns when it has succeeded, and otherwise throws Failure.
using Action = void(Context&, const Arguments&);

struct Command {
  std::string_view name;      // one word, or a group and a word
  std::string_view operands;  // such as "PATH [KEY]"; "..." allows more
  Action* run = nullptr;
  bool in_shell = false;  // it gives one reply and ends
  std::string_view summary;
  std::string_view details = {};
  std::vector<Option> options = {};
  std::vector<std::string_view> examples;
  bool only_as_line = false;  // of the shell or of txn
};

const std::vector<Command>& Commands();
const std::vector<Option>& GlobalOptions();
// The part of Commands that is in backup.cc.
std::vector<Command> BackupCommands();

// Null if there is none.
const Command* FindCommand(std::string_view name);
// The words that can follow a group such as "migrate"; for "", those that can come first.
std::vector<std::string> NamesAfter(std::string_view group);
// The command's own options, if it is not null, and then the global ones.
std::vector<const Option*> OptionsOf(const Command* command);
// "metastore migrate plan --to URL [OPTIONS]".
std::string Usage(const Command& command);

Action Info, Get, ShowStat, List, Tree, Put, Remove, Watch, Shell;
Action Copy, Diff, Edit, ListClients, EvictHolders, Doctor;
Action Txn, Begin, Check, CommitTransaction, Rollback;
Action RunUnderLock, Hold, ListLocks, Elect, ConfigGet, ConfigSet, ConfigUnset, ConfigWatch;
Action MigratePlan, MigrateStart, MigrateStatus, MigrateAbort, MigrateVerify, MigrateRetire;
Action MigrateBridge, MigrateSeal;
Action EnsembleShow, EnsembleAdd, EnsembleRemove, Serve;
Action TokensRaise, Bench, Help, Manual, Completion;

}  // namespace metastore::cli
