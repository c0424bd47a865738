// `metastore migrate seal`.
#include <metastore/migration.h>

#include <fmt/core.h>

#include "cli/context.h"
#include "core/text.h"

namespace metastore::cli {

void MigrateSeal(Context& context, const Arguments& arguments) {
  const bool undo = arguments.Has("undo");
  const Migrator migrator = Must(Migrator::Open(context.NamedUrl("migrate"), context.options()));
  Call call(undo ? migrator.Unseal() : migrator.Seal());
  const char* const unfinished =
      "the store may be partly sealed: `migrate seal` finishes the seal, and --undo takes it back";
  if (!call.Wait()) Fail(Error::kOutcomeUnknown, fmt::format("interrupted; {}", unfinished));
  const Result<SealReport> result = call.Get();
  if (ErrorOf(result) == Error::kSessionLost) {
    Fail(Error::kOutcomeUnknown, fmt::format("{}; {}", MessageOf(result.status()), unfinished));
  }
  const SealReport report = Must(result);

  absl::Status shortfall;
  if (!report.failures.empty()) {
    shortfall = MakeError(Error::kMigrationFailed,
                          fmt::format("the {} is incomplete; mend what is listed, and run it again",
                                      undo ? "undo" : "seal"));
  }
  context.Conclude(Json::Object()
                       .Set("records", report.records)
                       .Set("failures", Json::Array(report.failures))
                       .Set("excluded", Json::Array(report.excluded))
                       .Set("notes", Json::Array(report.notes)),
                   fmt::format("{} {} record{}\n{}{}{}", undo ? "unsealed" : "sealed",
                               internal::FormatCount(report.records),
                               report.records == 1 ? "" : "s", Lines(report.excluded, "excluded: "),
                               Lines(report.notes, "note: "), Lines(report.failures, "failed: ")),
                   shortfall);
}

}  // namespace metastore::cli
