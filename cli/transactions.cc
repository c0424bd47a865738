// `metastore txn`, and the shell's begin, check, commit and rollback.
#include "cli/transactions.h"

#include <fmt/core.h>

#include <utility>

#include "cli/context.h"
#include "cli/records.h"
#include "cli/script.h"
#include "core/text.h"
#include "core/transaction.h"

namespace metastore::cli {
namespace {

[[noreturn]] void RefuseOutsideTransaction(const Context& context, const Arguments& arguments) {
  const char* const advice =
      context.in_shell() ? "start one with `begin`" : "give it as a line to `shell` or `txn`";
  Refuse(fmt::format("`{}` belongs to a transaction; {}", arguments.command->name, advice));
}

OpenTransaction TakeTransaction(Context& context, const Arguments& arguments) {
  if (!context.transaction()) RefuseOutsideTransaction(context, arguments);
  return *std::exchange(context.transaction(), std::nullopt);
}

// The input of `txn` may be framed as in the shell. Input that was cut short then commits nothing.
enum class Framing { kNone, kBegun, kCommitted };

void ReadLine(const Context& context, const std::vector<std::string>& words,
              OpenTransaction& transaction, Framing& framing) {
  const Arguments arguments = ParseLine(context, words);
  const std::string_view name = arguments.Has("help") ? "help" : arguments.command->name;
  if (framing == Framing::kCommitted) Refuse("nothing may follow `commit`");
  if (OpenTransaction::Takes(arguments)) {
    transaction.Add(context, arguments);
  } else if (name == "begin" && framing == Framing::kNone && transaction.size() == 0) {
    framing = Framing::kBegun;
  } else if (name == "commit") {
    framing = Framing::kCommitted;
  } else {
    Refuse(fmt::format("`{}` cannot be part of a transaction; use put, rm and check", name));
  }
}

}  // namespace

bool OpenTransaction::Takes(const Arguments& arguments) {
  if (arguments.Has("help")) return false;
  const std::string_view name = arguments.command->name;
  return name == "put" || name == "rm" || name == "check";
}

void OpenTransaction::Add(const Context& context, const Arguments& arguments) {
  const std::string& path = arguments.operands[0];
  Transaction longer = transaction_;
  if (arguments.command->name == "put") {
    longer.Put(path, arguments.operands[1], PutOptionsOf(context, arguments));
  } else if (arguments.command->name == "check") {
    arguments.Exclude("if-absent", "if-version");
    longer.Check(path, {arguments.Has("if-absent"), ExpectedVersion(arguments)});
  } else if (arguments.Has("recursive")) {
    Refuse("`rm -r` cannot be part of a transaction; name each record");
  } else if (arguments.Has("dry-run")) {
    Refuse("`rm --dry-run` cannot be part of a transaction; use `check`");
  } else {
    longer.Delete(path, {.if_version = ExpectedVersion(arguments)});
  }
  Must(internal::MakeCommit(longer, {}));
  transaction_ = std::move(longer);
  lines_.push_back(context.line());
}

void OpenTransaction::Commit(Context& context) const {
  if (refused_line_) {
    Refuse(fmt::format("nothing was committed, because line {} was refused", *refused_line_));
  }
  std::vector<Written> results;
  try {
    results = AwaitWrite(context.Writer().Commit(transaction_));
  } catch (const Failure& failure) {
    const std::optional<std::size_t> culprit = FailedOperation(failure.status);
    if (!culprit) throw;
    Must(Annotate(failure.status,
                  fmt::format("nothing was committed, because of line {}", lines_[*culprit])));
  }
  Json objects = Json::Array();
  std::string text;
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Transaction::Operation& operation = transaction_.operations()[i];
    Json object = Json::Object().Set("path", results[i].path);
    if (operation.kind == Transaction::Operation::Kind::kPut) {
      object.Set("version", results[i].stat.version.ToString());
    }
    objects.Append(std::move(object));
    if (operation.options.sequential) text += results[i].path + '\n';
  }
  context.Print(Json::Object().Set("results", std::move(objects)), text);
}

void Txn(Context& context, const Arguments& /*arguments*/) {
  OpenTransaction transaction;
  Framing framing = Framing::kNone;
  Script script;
  while (const auto line = script.Next()) {
    context.CountLine();
    try {
      const std::vector<std::string> words = WordsOf(*line);
      if (!words.empty()) ReadLine(context, words, transaction, framing);
    } catch (const Failure& failure) {
      Must(Annotate(failure.status, fmt::format("line {}", context.line())));
    }
  }
  if (framing == Framing::kBegun) Refuse("the input has `begin`, and ends before `commit`");
  transaction.Commit(context);
}

void Begin(Context& context, const Arguments& arguments) {
  if (!context.in_shell()) RefuseOutsideTransaction(context, arguments);
  if (context.transaction()) Refuse("a transaction is open already");
  context.transaction().emplace();
  context.Print(Json::Object().Set("operations", 0), "");
}

// In a transaction it is collected, and never run.
void Check(Context& context, const Arguments& arguments) {
  RefuseOutsideTransaction(context, arguments);
}

void CommitTransaction(Context& context, const Arguments& arguments) {
  TakeTransaction(context, arguments).Commit(context);
}

void Rollback(Context& context, const Arguments& arguments) {
  const std::size_t size = TakeTransaction(context, arguments).size();
  context.Print(Json::Object().Set("operations", size), "");
}

}  // namespace metastore::cli
