#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include "cli/context.h"

namespace metastore::cli {
namespace {

// Most commands show their troubles in their results. A server and a bridge have only their logs,
// and a restore logs what it has left for the operator to do.
bool ShowsWarnings(const Command* command) {
  return command == FindCommand("serve") || command == FindCommand("migrate bridge") ||
         command == FindCommand("restore");
}

std::shared_ptr<spdlog::logger> MakeLogger(const Arguments& arguments) {
  const bool verbose = arguments.Has("verbose");
  if (!verbose && !ShowsWarnings(arguments.command)) return nullptr;
  auto logger = std::make_shared<spdlog::logger>("metastore",
                                                 std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_level(verbose ? spdlog::level::debug : spdlog::level::warn);
  return logger;
}

int Execute(const std::vector<std::string>& words) {
  const Arguments arguments =
      ParseArguments(words.empty() ? std::vector<std::string>{"help"} : words);
  if (arguments.Has("version")) {
    WriteOutput("metastore " METASTORE_VERSION "\n");
    return 0;
  }
  Context context(arguments, MakeLogger(arguments));
  const absl::Status status = context.Run(arguments);
  CheckOutput();
  Must(status);
  return words.empty() ? ExitCodeOf(Error::kInvalidArgument) : context.exit_code();
}

}  // namespace
}  // namespace metastore::cli

int main(int argc, char** argv) {
  using namespace metastore;
  cli::CatchSignals();
  try {
    return cli::Execute({argv + 1, argv + argc});
  } catch (const cli::Failure& failure) {
    const Error kind = ErrorOf(failure.status);
    if (kind == Error::kCancelled && cli::PendingSignal() != 0) return 128 + cli::PendingSignal();
    cli::Complain(MessageOf(failure.status));
    return cli::ExitCodeOf(kind);
  }
}
