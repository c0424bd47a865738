// `metastore dump` and `metastore restore`.
#include <metastore/dump.h>

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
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
  if (file->open(name, std::ios::in | std::ios::binary) == nullptr) {
    Refuse(fmt::format("cannot read {}: {}", internal::Quote(name), std::strerror(errno)));
  }
  return file;
}

void DumpRecords(Context& context, const Arguments& arguments) {
  DumpOptions options;
  options.path = RootOf(arguments);
  const ProgressScope scope;
  // A bar would be drawn across the records.
  if (isatty(STDOUT_FILENO) == 0) {
    options.on_progress = [&](std::uint64_t done) { scope.progress->Update("dumping", done, 0); };
  }
  ReleaseSignals();
  Must(Dump(context.url(), std::cout, options, context.options()));
  if (!std::cout.flush()) Fail(Error::kInternal, "cannot write the dump to standard output");
}

void RestoreRecords(Context& context, const Arguments& arguments) {
  const std::string& url = context.NamedUrl("restore");
  const std::unique_ptr<std::streambuf> buffer = OpenDump(arguments);
  std::istream in(buffer.get());
  const ProgressScope scope;
  RestoreOptions options;
  options.overwrite = arguments.Has("overwrite");
  if (const auto text = arguments.Text("above-token")) {
    const auto token = ParsePositive(*text);
    if (!token) Refuse("--above-token takes a fencing token, which is a positive number");
    options.above_token = *token;
  }
  options.on_progress = [&](std::uint64_t done, std::uint64_t total) {
    scope.progress->Update("restoring", done, total);
    if (PendingSignal() != 0) in.setstate(std::ios::badbit);
  };
  options.large_counters = arguments.Has("large-counters");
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
  context.Print(Json::Object().Set("records", records),
                fmt::format("restored {} records\n", FormatCount(records)));
}

}  // namespace

std::vector<Command> BackupCommands() {
  return {
      {.name = "dump",
       .operands = "[PATH]",
       .run = DumpRecords,
       .summary = "write records to standard output as JSON Lines",
       .examples = {"dump > backup.jsonl", "dump /app | gzip > app.jsonl.gz"}},
      {.name = "restore",
       .operands = "[FILE]",
       .run = RestoreRecords,
       .summary = "write a dump into the store",
       .details = "A file is checked in full before anything is written. Standard input is "
                  "checked as it is read.",
       .options = {{"overwrite", "", "replace records that exist"},
                   {"above-token", "TOKEN",
                    "raise fencing tokens past one issued after a later move"},
                   {"large-counters", "",
                    "carry counters however long the store takes to count up"}},
       .examples = {"--store zk://zk1/copy restore backup.jsonl"}},
  };
}

}  // namespace metastore::cli
