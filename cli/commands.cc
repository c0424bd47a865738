#include "cli/commands.h"

#include <fmt/core.h>

namespace metastore::cli {
namespace {

constexpr Option kFresh = {"fresh", "", "see every completed write, past replica lag"};
constexpr Option kIfVersion = {"if-version", "V", "only if the record is at this version"};
constexpr Option kIfAbsent = {"if-absent", "", "only if there is no record"};
constexpr Option kTo = {.name = "to", .value = "URL", .help = "the target", .required = true};
constexpr Option kReuseTarget = {"reuse-target", "",
                                 "reuse an unclean target, or let a rehearsal empty an old one"};
constexpr Option kReplace = {"replace", "", "go back into a store that this one has come from"};
constexpr Option kDropAcls = {"drop-acls", "", "copy records although their ACLs are lost"};
constexpr Option kMaxPause = {"max-pause", "DURATION",
                              "fail if writes pause for this long (default 10s)"};
constexpr Option kExclude = {"exclude", "PATH", "leave a subtree or key behind; may be repeated"};
constexpr Option kDropPlacement = {
    "drop-placement", "", "copy records although their partition keys and indexes are lost"};
constexpr Option kLargeCounters = {"large-counters", "",
                                   "carry counters however long the store takes to count up"};
constexpr Option kIgnoreOuterRoots = {"ignore-outer-roots", "",
                                      "go on without looking for clients of enclosing roots"};
constexpr Option kDropCapability = {"drop-capability", "NAME",
                                    "move although clients use it and the target lacks it"};

std::vector<Command> RecordCommands() {
  return {
      {.name = "info",
       .operands = "",
       .run = Info,
       .in_shell = true,
       .summary = "say which store the URL leads to, and what it can do",
       .details = "The capabilities are guarded_writes, transactions and ordered_sequences.",
       .examples = {"info", "--store zk://zk1/prod info --json"}},
      {.name = "get",
       .operands = "PATH",
       .run = Get,
       .in_shell = true,
       .summary = "print a record's value",
       .details = "Prints the exact bytes. On a terminal, control characters are escaped.",
       .options = {kFresh},
       .examples = {"get /app/greeting", "get /app/state > state.bin"}},
      {.name = "stat",
       .operands = "PATH",
       .run = ShowStat,
       .in_shell = true,
       .summary = "print a record's version, size, times and owner",
       .options = {kFresh},
       .examples = {"stat /app/greeting --json"}},
      {.name = "ls",
       .operands = "PATH",
       .run = List,
       .in_shell = true,
       .summary = "list a path's children",
       .details = "Parents are implied, so a path that is absent has no children.",
       .options = {{"recursive", "", "list the full path of everything below", 'R'},
                   {"long", "", "also kind, size, children, version, time of change, owner", 'l'},
                   kFresh},
       .examples = {"ls /", "ls -l /app", "ls -R /app"}},
      {.name = "tree",
       .operands = "[PATH]",
       .run = Tree,
       .in_shell = true,
       .summary = "draw everything below a path",
       .options = {kFresh},
       .examples = {"tree /app"}},
      {.name = "put",
       .operands = "PATH VALUE",
       .run = Put,
       .in_shell = true,
       .summary = "write a record",
       .details = "A VALUE of - is read from standard input, except in the shell. Put -- before a "
                  "value that starts with a dash.",
       .options = {kIfVersion,
                   kIfAbsent,
                   {"sequential", "", "append a rising number to the path, and print the path"},
                   {"ephemeral", "", "in the shell only: delete the record when the shell ends"}},
       .examples = {"put /app/greeting hello", "put /app/state - < state.bin",
                    "put /jobs/job- compact --sequential"}},
      {.name = "rm",
       .operands = "PATH",
       .run = Remove,
       .in_shell = true,
       .summary = "delete a record",
       .options = {{"recursive", "", "delete everything below too, not atomically", 'r'},
                   {"dry-run", "", "list what would go, and delete nothing"},
                   kIfVersion},
       .examples = {"rm /app/greeting", "--store zk://zk1/test rm -r /app --dry-run",
                    "--store zk://zk1/test rm -r /app"}},
      {.name = "cp",
       .operands = "FROM TO",
       .run = Copy,
       .in_shell = true,
       .summary = "copy a record or a subtree",
       .details = "TO is the path of the copy. Nothing is written if a record there has another "
                  "value, so a copy that was cut short can be run again. With -r, ephemeral "
                  "records are left out.",
       .options = {{"recursive", "", "copy everything below too, not atomically", 'r'},
                   {"to", "URL", "the store that TO is in"},
                   {"overwrite", "", "replace records that have another value"},
                   kDropAcls},
       .examples = {"cp /app/limits /app/limits.old", "cp -r /app /app --to zk://zk2/staging"}},
      {.name = "diff",
       .operands = "A B",
       .run = Diff,
       .in_shell = true,
       .summary = "compare two records, and all below them",
       .details = "It exits with 4 if they differ.",
       .options = {{"to", "URL", "the store that B is in"},
                   {"ephemeral", "", "compare the ephemeral records below them too"},
                   {"acls", "", "compare ZooKeeper's access lists too"}},
       .examples = {"diff /app/limits /app/limits.old", "diff /app /app --to zk://zk2/staging"}},
      {.name = "edit",
       .operands = "PATH",
       .run = Edit,
       .summary = "change a record in $EDITOR",
       .details = "It writes only if no one else has changed the record meanwhile. If it cannot "
                  "write, it keeps your text in a file, and names that.",
       .examples = {"edit /app/limits"}},
      {.name = "watch",
       .operands = "PATH",
       .run = Watch,
       .summary = "stream the changes at and below a path",
       .details = "The first event is ready. Then come created, modified, deleted, "
                  "children_changed, and resync when events may have been missed.",
       .options = {{"values", "", "also the record, as read after each event"}},
       .examples = {"watch /app --json", "watch /app --values"}},
      {.name = "shell",
       .operands = "",
       .run = Shell,
       .summary = "run one command a line on one session",
       .details = "On a terminal it keeps a history, and Tab completes commands and paths. With "
                  "--json each command gets exactly one line in reply. Without, a script exits "
                  "with the code of its last failure.",
       .examples = {"shell", "shell --json < commands.txt"}},
  };
}

std::vector<Command> TransactionCommands() {
  return {
      {.name = "txn",
       .operands = "",
       .run = Txn,
       .summary = "apply lines of put, rm and check, all or none",
       .details = "It reads the lines from standard input, as the shell would. Every condition is "
                  "about the records as they were before. A transaction has at most 40 operations "
                  "and 1,000,000 bytes. Oxia has no transactions.",
       .examples = {"txn < changes.txt"}},
      {.name = "begin",
       .operands = "",
       .run = Begin,
       .in_shell = true,
       .summary = "in the shell: start a transaction",
       .details = "Lines of put, rm and check are then collected until commit or rollback. Reads "
                  "run at once, and do not see what has been collected.",
       .examples = {"begin"},
       .only_as_line = true},
      {.name = "check",
       .operands = "PATH",
       .run = Check,
       .in_shell = true,
       .summary = "in a transaction: require that a record exists",
       .options = {kIfVersion, kIfAbsent},
       .examples = {"check /app/limits --if-version 3", "check /app/lock --if-absent"},
       .only_as_line = true},
      {.name = "commit",
       .operands = "",
       .run = CommitTransaction,
       .in_shell = true,
       .summary = "in the shell: apply the transaction, all or none",
       .details = "It applies nothing if a line since begin was refused.",
       .examples = {"commit"},
       .only_as_line = true},
      {.name = "rollback",
       .operands = "",
       .run = Rollback,
       .in_shell = true,
       .summary = "in the shell: drop the transaction",
       .examples = {"rollback"},
       .only_as_line = true},
  };
}

std::vector<Command> CoordinationCommands() {
  return {
      {.name = "lock",
       .operands = "PATH -- CMD...",
       .run = RunUnderLock,
       .summary = "run a program under a queued lock",
       .details = "The program finds the fencing token in $METASTORE_FENCE, and its exit code is "
                  "passed on. If the lock is lost, it and all that it started get SIGTERM, and two "
                  "seconds later SIGKILL.",
       .options = {{"wait", "DURATION", "give up after waiting this long for others"},
                   {"no-wait", "", "give up at once if the lock is busy"},
                   {"shared", "", "share the lock with other readers"},
                   {"permits", "N", "allow N holders at a time"}},
       .examples = {"lock /locks/backup -- ./backup.sh",
                    "lock /locks/builds --permits 4 --wait 2m -- make"}},
      {.name = "hold",
       .operands = "PATH VALUE",
       .run = Hold,
       .summary = "hold a self-healing lock until signalled",
       .details = "Prints held, suspended, lost and released as they happen.",
       .options = {{"takeover", "", "replace a holder that has the same value"}},
       .examples = {"hold /shards/7 node-1"}},
      {.name = "locks",
       .operands = "[PATH]",
       .run = ListLocks,
       .in_shell = true,
       .summary = "list locks with their holders and waiters",
       .details = "It gives each one's host, age and token, where the store shows them. Ephemeral "
                  "records that are no locks come last.",
       .examples = {"locks", "locks /shards --json"}},
      {.name = "clients",
       .operands = "[PATH]",
       .run = ListClients,
       .in_shell = true,
       .summary = "list the clients that may write, and what they hold",
       .details = "It looks for what they hold at and below PATH.",
       .examples = {"clients", "clients /shards --json"}},
      {.name = "evict",
       .operands = "PATH",
       .run = EvictHolders,
       .in_shell = true,
       .summary = "make a lock's present holders give it up",
       .details = "The holder loses the lock, which does not heal, and has three seconds to stop "
                  "before the next one starts. One that does not answer keeps the lock until its "
                  "session expires. PATH may also name one entry of a lock's queue.",
       .options = {{"wait", "DURATION", "how long to wait for the holder (default 1m)"}},
       .examples = {"--store zk://zk1/prod evict /shards/7"}},
      {.name = "elect",
       .operands = "PATH VALUE",
       .run = Elect,
       .summary = "stand for election until signalled",
       .details = "Prints leading, following and no_leader as they happen.",
       .examples = {"elect /controller node-1:8080"}},
      {.name = "tokens raise",
       .operands = "",
       .run = TokensRaise,
       .summary = "make every later fencing token larger",
       .details = "Run it after a store was wiped, or restored by its own tools. Clients may be "
                  "running: their writes pause until each has heard of it.",
       .options = {{.name = "above",
                    .value = "TOKEN",
                    .help = "the largest token that any resource has seen",
                    .required = true}},
       .examples = {"--store zk://zk1/prod tokens raise --above 4294967412"}},
      {.name = "config get",
       .operands = "PATH [KEY]",
       .run = ConfigGet,
       .in_shell = true,
       .summary = "print dynamic configuration",
       .examples = {"config get /config", "config get /config flush_ms"}},
      {.name = "config set",
       .operands = "PATH KEY VALUE",
       .run = ConfigSet,
       .in_shell = true,
       .summary = "override one setting",
       .examples = {"config set /config flush_ms 250"}},
      {.name = "config unset",
       .operands = "PATH KEY",
       .run = ConfigUnset,
       .in_shell = true,
       .summary = "remove an override",
       .examples = {"config unset /config flush_ms"}},
      {.name = "config watch",
       .operands = "PATH [KEY]",
       .run = ConfigWatch,
       .summary = "print the configuration whenever it changes",
       .examples = {"config watch /config --json"}},
  };
}

std::vector<Command> MigrationCommands() {
  return {
      {.name = "migrate plan",
       .operands = "",
       .run = MigratePlan,
       .summary = "say go or no-go, pausing nobody",
       .options = {kTo, kReplace, kMaxPause, kExclude, kReuseTarget, kDropAcls, kDropPlacement,
                   kLargeCounters, kIgnoreOuterRoots, kDropCapability},
       .examples = {"--store zk://zk1/prod migrate plan --to oxia://db1/prod"}},
      {.name = "migrate start",
       .operands = "",
       .run = MigrateStart,
       .summary = "move the store and its running clients",
       .details = "Runs to the end. Ctrl-C aborts it, and clients go on with the source.",
       .options = {kTo,
                   kReplace,
                   kMaxPause,
                   {"rehearse", "", "do everything but the commit, the pause included"},
                   {"offline", "", "copy everything during the pause"},
                   kReuseTarget,
                   kExclude,
                   kDropAcls,
                   kDropPlacement,
                   kLargeCounters,
                   kIgnoreOuterRoots,
                   kDropCapability},
       .examples = {"--store zk://zk1/prod migrate start --to oxia://db1/prod --rehearse",
                    "--store zk://zk1/prod migrate start --to oxia://db1/prod",
                    "--store oxia://db1/prod migrate start --to zk://zk1/prod --replace"}},
      {.name = "migrate status",
       .operands = "",
       .run = MigrateStatus,
       .summary = "print a migration's phase, and whom it waits for",
       .details = "It speaks of the named store, not of the one that it forwards to.",
       .examples = {"--store zk://zk1/prod migrate status"}},
      {.name = "migrate abort",
       .operands = "",
       .run = MigrateAbort,
       .summary = "fail the migration under way",
       .examples = {"--store zk://zk1/prod migrate abort"}},
      {.name = "migrate verify",
       .operands = "",
       .run = MigrateVerify,
       .summary = "compare two stores record by record",
       .options = {kTo},
       .examples = {"--store zk://zk1/prod migrate verify --to oxia://db1/prod"}},
      {.name = "migrate bridge",
       .operands = "",
       .run = MigrateBridge,
       .summary = "keep Pulsar's scalable topics working through a move",
       .details =
           "Start it before the move. Stop it with Ctrl-C once every broker has the new URL.",
       .examples = {"--store zk://zk1 migrate bridge"}},
      {.name = "migrate seal",
       .operands = "",
       .run = MigrateSeal,
       .summary = "make the old store refuse writes, while its URL still forwards",
       .details = "For ZooKeeper, after the move. If it is interrupted, run it again.",
       .options = {{"undo", "", "give each record its former access list"}},
       .examples = {"--store zk://zk1/prod migrate seal",
                    "--store zk://zk1/prod migrate seal --undo"}},
      {.name = "migrate retire",
       .operands = "",
       .run = MigrateRetire,
       .summary = "say whether the old store can be shut down",
       .examples = {"--store zk://zk1/prod migrate retire"}},
  };
}

std::vector<Command> OtherCommands() {
  return {
      {.name = "doctor",
       .operands = "",
       .run = Doctor,
       .summary = "check the store and its servers, and say what to mend",
       .details =
           "It looks for releases with known faults, servers that are down or differ, quotas "
           "and counters near their end, a stuck move and damaged records. It reads the "
           "whole store from each server, changes nothing, and exits with 4 if it finds any.",
       .options = {{"token", "TOKEN", "also check that the store has not gone back below this"}},
       .examples = {"--store zk://zk1,zk2,zk3/prod doctor"}},
      {.name = "ensemble show",
       .operands = "",
       .run = EnsembleShow,
       .summary = "list the servers of a ZooKeeper ensemble",
       .examples = {"--store zk://zk1 ensemble show"}},
      {.name = "ensemble add",
       .operands = "SERVER...",
       .run = EnsembleAdd,
       .summary = "add running servers to the ensemble",
       .examples = {"--store zk://zk1 ensemble add 'server.4=zk4:2888:3888;2181'"}},
      {.name = "ensemble remove",
       .operands = "ID...",
       .run = EnsembleRemove,
       .summary = "remove servers from the ensemble",
       .examples = {"--store zk://zk1 ensemble remove 1"}},
      {.name = "serve",
       .operands = "",
       .run = Serve,
       .summary = "run a single-node Oxia-protocol server",
       .details = "It is for development and tests, and has no authentication.",
       .options = {{"listen", "HOST:PORT", "default 127.0.0.1:6648; port 0 picks a free one"},
                   {"data", "DIR", "keep records in this folder, not only in memory"},
                   {"shards", "N", "shards in each namespace"},
                   {"metrics", "HOST:PORT", "also answer Prometheus here, at /metrics"}},
       .examples = {"serve", "serve --listen 127.0.0.1:0 --data ./data"}},
      {.name = "bench",
       .operands = "WORK",
       .run = Bench,
       .summary = "load the store, and measure it",
       .details = "WORK is put, get, conflict (puts, one in ten at a wrong version), txn "
                  "(transactions of four puts), mutex or cached. It makes its own records, and "
                  "deletes them afterwards.",
       .options = {{"duration", "DURATION", "default 5s"},
                   {"in-flight", "N", "calls that are open at once; default 1000"},
                   {"records", "N", "default 10000"},
                   {"value-bytes", "N", "default 128"},
                   {"sessions", "N", "contenders for the mutex; default 1"},
                   {"threads", "N", "readers of the cache; default 1"},
                   {"path", "PATH", "where it works; default /metastore-bench"}},
       .examples = {"bench put", "bench get --in-flight 1 --duration 10s"}},
      {.name = "help",
       .operands = "[COMMAND...]",
       .run = Help,
       .in_shell = true,
       .summary = "explain a command",
       .examples = {"help migrate start"}},
      {.name = "manual",
       .operands = "",
       .run = Manual,
       .summary = "print the man page",
       .examples = {"manual | man -l -"}},
      {.name = "completion",
       .operands = "[bash]",
       .run = Completion,
       .summary = "print a completion script for bash",
       .examples = {"completion > ~/.local/share/bash-completion/completions/metastore"}},
  };
}

}  // namespace

const std::vector<Command>& Commands() {
  static const std::vector<Command> all = [] {
    std::vector<Command> commands;
    for (auto* group : {RecordCommands, TransactionCommands, CoordinationCommands,
                        MigrationCommands, BackupCommands, OtherCommands}) {
      for (Command& command : group()) commands.push_back(std::move(command));
    }
    return commands;
  }();
  return all;
}

const std::vector<Option>& GlobalOptions() {
  static const std::vector<Option> all = {
      {"store", "URL", "default $METASTORE_URL, then oxia://localhost:6648"},
      {"json", "", "print one JSON object a line"},
      {"timeout", "DURATION", "the deadline of each call (default 30s)"},
      {"session-timeout", "DURATION", "how long locks outlive a silent client (default 30s)"},
      {"credentials", "FILE", "passwords, tokens and TLS files, by endpoint"},
      {"verbose", "", "log to standard error", 'v'},
      {"help", "", "explain the command", 'h'},
      {"version", "", "print the version"},
  };
  return all;
}

const Command* FindCommand(std::string_view name) {
  for (const Command& command : Commands()) {
    if (command.name == name) return &command;
  }
  return nullptr;
}

std::vector<std::string> NamesAfter(std::string_view group) {
  const std::string prefix = group.empty() ? "" : fmt::format("{} ", group);
  std::vector<std::string> names;
  for (const Command& command : Commands()) {
    if (!command.name.starts_with(prefix)) continue;
    const std::string_view rest = command.name.substr(prefix.size());
    const std::string_view word = rest.substr(0, rest.find(' '));
    if (names.empty() || names.back() != word) names.emplace_back(word);
  }
  return names;
}

std::vector<const Option*> OptionsOf(const Command* command) {
  std::vector<const Option*> options;
  if (command != nullptr) {
    for (const Option& option : command->options) options.push_back(&option);
  }
  for (const Option& option : GlobalOptions()) options.push_back(&option);
  return options;
}

std::string Usage(const Command& command) {
  std::string usage = fmt::format("metastore {}", command.name);
  bool has_more = false;
  for (const Option& option : command.options) {
    if (option.required) usage += fmt::format(" --{} {}", option.name, option.value);
    has_more |= !option.required;
  }
  if (has_more) usage += " [OPTIONS]";
  if (!command.operands.empty()) usage += fmt::format(" {}", command.operands);
  return usage;
}

}  // namespace metastore::cli
