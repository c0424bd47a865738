// `metastore dump` and `metastore restore`.
#include <metastore/dump.h>

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "cli/context.h"
#include "cli/progress.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

using internal::FormatCount;

// Standard input as a stream that fails at a signal. It cannot seek.
class InputBuffer : public std::streambuf {
  int_type underflow() override {
    bytes_ = ReadInput();
    setg(bytes_.data(), bytes_.data(), bytes_.data() + bytes_.size());
    return bytes_.empty() ? traits_type::eof() : traits_type::to_int_type(bytes_[0]);
  }

  std::string bytes_;
};

std::unique_ptr<std::streambuf> OpenDump(const Arguments& arguments) {
  std::string name = arguments.operands.empty() ? "-" : arguments.operands[0];
  if (name == "-") {
    // A redirected file deserves the same check before writing as a named one.
    if (lseek(STDIN_FILENO, 0, SEEK_CUR) != 0) return std::make_unique<InputBuffer>();
    name = "/dev/stdin";
  }
  auto file = std::make_unique<std::filebuf>();
  // A folder opens like a file.
  std::error_code ignored;
  const bool folder = std::filesystem::is_directory(name, ignored);
  if (folder || file->open(name, std::ios::in | std::ios::binary) == nullptr) {
    const int cause = folder ? EISDIR : errno;
    Refuse(fmt::format("cannot read {}: {}", internal::Quote(name), std::strerror(cause)));
  }
  return file;
}

void DumpRecords(Context& context, const Arguments& arguments) {
  const ProgressScope scope;
  DumpOptions options;
  options.path = RootOf(arguments);
  options.exclude = arguments.Texts("exclude");
  options.drop_acls = arguments.Has("drop-acls");
  options.keep_going = arguments.Has("keep-going");
  std::uint64_t faults = 0;
  options.on_fault = [&](const absl::Status& fault) {
    ++faults;
    Complain(MessageOf(fault));
  };
  // A bar would be drawn across the records.
  if (isatty(STDOUT_FILENO) == 0) {
    options.on_progress = [&](std::uint64_t done) { scope.progress->Update("dumping", done, 0); };
  }
  ReleaseSignals();
  Must(Dump(context.url(), std::cout, options, context.options()));
  if (faults == 0) return;
  // Standard output is the dump, so even --json prints no error there.
  scope.progress->Finish();
  Complain("the dump is written, but is incomplete; faults: " + FormatCount(faults));
  context.set_exit_code(4);
}

RestoreOptions RestoreOptionsFrom(const Arguments& arguments) {
  RestoreOptions options;
  options.overwrite = arguments.Has("overwrite");
  options.prune = arguments.Has("prune");
  options.exclude = arguments.Texts("exclude");
  options.drop_acls = arguments.Has("drop-acls");
  options.drop_placement = arguments.Has("drop-placement");
  options.large_counters = arguments.Has("large-counters");
  if (const auto text = arguments.Text("above-token")) {
    const auto token = ParsePositive(*text);
    if (!token) Refuse("--above-token takes a fencing token, which is a positive number");
    options.above_token = *token;
  }
  return options;
}

void RestoreRecords(Context& context, const Arguments& arguments) {
  const std::string& url = context.NamedUrl("restore");
  const std::unique_ptr<std::streambuf> buffer = OpenDump(arguments);
  std::istream in(buffer.get());
  const ProgressScope scope;
  RestoreOptions options = RestoreOptionsFrom(arguments);
  options.should_stop = [] { return PendingSignal() != 0; };
  options.on_progress = [&](std::uint64_t done, std::uint64_t total) {
    scope.progress->Update("restoring", done, total);
  };
  std::uint64_t pruned = 0;
  options.on_pruned = [&](std::string_view /*path*/) {
    scope.progress->Update("pruning", ++pruned, 0);
  };
  options.on_counting = [&](std::uint64_t done, std::uint64_t total) {
    if (done != 0) scope.progress->Update("counting", done, total);
    return PendingSignal() == 0;
  };
  const auto restored = Restore(url, in, options, context.options());
  scope.progress->Finish();
  if (!restored.ok() && PendingSignal() != 0) {
    Complain("interrupted; some records may have been restored, so run it again");
    FailInterrupted();
  }
  const std::uint64_t records = Must(restored);
  Json json = Json::Object().Set("records", records);
  if (options.prune) json.Set("pruned", pruned);
  context.Print(json, fmt::format("restored {} records{}\n", FormatCount(records),
                                  options.prune ? ", and pruned " + FormatCount(pruned) : ""));
}

}  // namespace

std::vector<Command> BackupCommands() {
  return {
      {.name = "dump",
       .operands = "[PATH]",
       .run = DumpRecords,
       .summary = "write records to standard output as JSON Lines",
       .details = "The lines are sorted by path. A dump holds protected values in the clear, so "
                  "keep it where only their owners can read it.",
       .options = {{"exclude", "PATH", "leave out a subtree or key; may be repeated"},
                   {"keep-going", "", "name what cannot be read, dump the rest, and exit 4"},
                   {"drop-acls", "", "leave out ACLs, which is faster"}},
       .examples = {"dump > backup.jsonl", "dump /app | gzip > app.jsonl.gz",
                    "dump --exclude /kafka --keep-going > backup.jsonl"}},
      {.name = "restore",
       .operands = "[FILE]",
       .run = RestoreRecords,
       .summary = "write a dump into the store",
       .details = "The dump is checked in full, against the store too, before anything is written.",
       .options =
           {{"overwrite", "", "replace records that exist"},
            {"prune", "", "also delete what the dump lacks, below the dumped path"},
            {"exclude", "PATH", "neither write nor prune this subtree or key; may be repeated"},
            {"drop-acls", "", "restore records although their ACLs are lost"},
            {"drop-placement", "",
             "restore records although their partition keys and indexes are lost"},
            {"above-token", "TOKEN", "raise fencing tokens past one issued after a later move"},
            {"large-counters", "", "carry counters however long the store takes to count up"}},
       .examples = {"--store zk://zk1/copy restore backup.jsonl",
                    "--store zk://zk1/prod restore --overwrite --prune backup.jsonl"}},
  };
}

}  // namespace metastore::cli
