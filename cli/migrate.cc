// `metastore migrate ...`.
#include <metastore/migration.h>

#include <fmt/core.h>

#include "cli/context.h"
#include "cli/progress.h"
#include "cli/reports.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

using internal::FormatCount;
using internal::Printable;

Migrator OpenSource(const Context& context) {
  return Must(Migrator::Open(context.NamedUrl("migrate"), context.options()));
}

MigrationOptions OptionsFrom(const Arguments& arguments, const ProgressScope& scope) {
  MigrationOptions options;
  options.max_pause = arguments.Time("max-pause").value_or(options.max_pause);
  options.rehearse = arguments.Has("rehearse");
  options.offline = arguments.Has("offline");
  options.reuse_target = arguments.Has("reuse-target");
  options.replace = arguments.Has("replace");
  options.drop_acls = arguments.Has("drop-acls");
  options.exclude = arguments.Texts("exclude");
  options.drop_placement = arguments.Has("drop-placement");
  options.large_counters = arguments.Has("large-counters");
  options.ignore_outer_roots = arguments.Has("ignore-outer-roots");
  for (const std::string& name : arguments.Texts("drop-capability")) {
    options.drop_capabilities.insert(Must(ParseCapability(name)));
  }
  options.on_progress = [progress = scope.progress](const MigrationProgress& now) {
    progress->Update(now.step, now.done, now.total);
  };
  return options;
}

std::string Section(std::string_view title, const std::vector<std::string>& items) {
  return items.empty() ? "" : fmt::format("{}:\n{}", title, Lines(items, "  "));
}

// The library lists so many paths that were left behind, and no more.
std::string Cut(const std::vector<std::string>& paths) {
  if (paths.size() < 1000) return "";
  return "  only the first 1,000 are listed; there may be more\n";
}

std::string DescribeRun(const MigrationRun& run) {
  std::string_view outcome = Name(run.phase);
  if (run.phase == MigrationPhase::kNotStarted) outcome = run.ended ? "rehearsed" : "begun";
  return fmt::format("{} to {}: {}, from {} to {}, by {}", FormatTime(run.started),
                     run.ended ? FormatTime(*run.ended) : "(no end)", outcome, run.source,
                     run.target, run.by);
}

Json RunAsJson(const MigrationRun& run) {
  return Json::Object()
      .Set("source", run.source)
      .Set("target", run.target)
      .Set("by", run.by)
      .Set("started", FormatTime(run.started))
      .Set("ended", run.ended ? Json(FormatTime(*run.ended)) : Json())
      .Set("phase", Name(run.phase));
}

void PrintStatus(const Context& context, const MigrationStatus& status) {
  std::string text = fmt::format("phase: {}\n", Name(status.phase));
  if (!status.target.empty()) text += Lines({status.target}, "target: ");
  if (status.running) text += "a coordinator is at work\n";
  if (status.sealed) text += "the store is sealed\n";
  if (!status.reason.empty()) text += Lines({status.reason}, "reason: ");
  Json history = Json::Array();
  std::vector<std::string> runs;
  for (const MigrationRun& run : status.history) {
    history.Append(RunAsJson(run));
    runs.push_back(DescribeRun(run));
  }
  context.Print(Json::Object()
                    .Set("phase", Name(status.phase))
                    .Set("target", status.target)
                    .Set("waiting_for", Json::Array(status.waiting_for))
                    .Set("running", status.running)
                    .Set("sealed", status.sealed)
                    .Set("reason", status.reason)
                    .Set("history", std::move(history)),
                text + Section("waiting for", status.waiting_for) + Section("history", runs));
}

MigrationReport Migrate(const Context& context, const Arguments& arguments) {
  const ProgressScope scope;
  const MigrationOptions options = OptionsFrom(arguments, scope);
  std::optional<Migrator> migrator = OpenSource(context);
  Call call(migrator->Start(*arguments.Text("to"), options));
  if (!call.Wait()) {
    scope.progress->Finish();
    Complain("aborting the migration");
    // Unlike Abort, this cannot hit someone else's. It may have committed already; the call tells.
    migrator.reset();
  }
  return Must(call.Get());
}

}  // namespace

void MigratePlan(Context& context, const Arguments& arguments) {
  const ProgressScope scope;
  const MigrationOptions options = OptionsFrom(arguments, scope);
  const Migrator migrator = OpenSource(context);
  const MigrationPlan plan = Await(migrator.Plan(*arguments.Text("to"), options));
  scope.progress->Finish();
  context.Print(
      Json::Object()
          .Set("records", plan.records)
          .Set("bytes", plan.bytes)
          .Set("participants", Json::Array(plan.participants))
          .Set("blockers", Json::Array(plan.blockers))
          .Set("obstacles", Json::Array(plan.obstacles))
          .Set("excluded", Json::Array(plan.excluded))
          .Set("notes", Json::Array(plan.notes)),
      fmt::format("records: {}\nbytes: {}\n{}{}{}{}{}{}", FormatCount(plan.records),
                  FormatCount(plan.bytes), Section("participants", plan.participants),
                  Section("excluded", plan.excluded), Section("notes", plan.notes),
                  Section("records in the way", plan.obstacles), Section("blockers", plan.blockers),
                  plan.blockers.empty() ? "go\n" : ""));
  if (!plan.blockers.empty()) {
    Fail(Error::kMigrationFailed, "no-go: clear the blockers, then plan again");
  }
}

void MigrateStart(Context& context, const Arguments& arguments) {
  const MigrationReport report = Migrate(context, arguments);
  const auto pause = std::chrono::round<std::chrono::milliseconds>(report.pause);
  const bool moved = report.phase == MigrationPhase::kCompleted;
  context.Print(Json::Object()
                    .Set("phase", Name(report.phase))
                    .Set("target", report.target)
                    .Set("records", report.records)
                    .Set("pause_ms", pause.count())
                    .Set("excluded", Json::Array(report.excluded))
                    .Set("notes", Json::Array(report.notes))
                    .Set("left_behind", Json::Array(report.left_behind)),
                fmt::format("{} {} record{} to {}; writes paused for {}\n{}{}{}",
                            moved ? "moved" : "rehearsed moving", FormatCount(report.records),
                            report.records == 1 ? "" : "s", Printable(report.target),
                            internal::FormatDuration(pause), Section("excluded", report.excluded),
                            Section("notes", report.notes),
                            Section("left behind", report.left_behind) + Cut(report.left_behind)));
  if (!report.audit.ok()) {
    Fail(
        Error::kOutcomeUnknown,
        fmt::format("the store has moved, but the source could not be checked afterwards ({}); run "
                    "`migrate retire` to see whether anything was left behind",
                    MessageOf(report.audit)));
  }
  if (!report.left_behind.empty()) {
    Fail(Error::kOutcomeUnknown,
         "the store has moved, but a client that does not take part has changed records in the "
         "source too late to be copied; stop it, and copy what you need");
  }
}

void MigrateStatus(Context& context, const Arguments& /*arguments*/) {
  PrintStatus(context, Await(OpenSource(context).Status()));
}

void MigrateAbort(Context& context, const Arguments& /*arguments*/) {
  PrintStatus(context, AwaitWrite(OpenSource(context).Abort()));
}

void MigrateVerify(Context& context, const Arguments& arguments) {
  const Comparison found = Await(OpenSource(context).Verify(*arguments.Text("to")));
  const std::string verdict =
      fmt::format("compared {} records; differences: {}", FormatCount(found.records),
                  FormatCount(found.difference_count));
  context.Print(Json::Object()
                    .Set("records", found.records)
                    .Set("differences", Json::Array(found.differences))
                    .Set("difference_count", found.difference_count),
                found.difference_count == 0 ? verdict + '\n' : Lines(found.differences));
  if (found.difference_count != 0) Fail(Error::kMigrationFailed, verdict);
}

void MigrateBridge(Context& context, const Arguments& /*arguments*/) {
  std::optional<Migrator> migrator = OpenSource(context);
  Call call(migrator->Bridge([&context](std::string_view step) {
    context.Print(Json::Object().Set("step", step),
                  step == "waiting" ? "waiting for the move\n"
                                    : "bridging; stop this once every broker has the new URL\n");
  }));
  if (!call.Wait()) migrator.reset();
  Must(call.Get());
}

void MigrateRetire(Context& context, const Arguments& /*arguments*/) {
  const Retirement found = Await(OpenSource(context).CheckRetirement());
  const std::string obstacles =
      Section("restart these clients with the new URL", found.clients) +
      Section("written here after the commit; copy what you need, and stop the writer",
              found.changed) +
      Cut(found.changed);
  Json json = Json::Object()
                  .Set("clients", Json::Array(found.clients))
                  .Set("changed", Json::Array(found.changed));
  if (!found.excluded.empty()) json.Set("excluded", Json::Array(found.excluded));
  if (!found.unknown.empty()) json.Set("unknown", Json::Array(found.unknown));
  const std::string caveats = Section("excluded from the move, so held only here", found.excluded) +
                              Section("cannot be seen from here, so check yourself", found.unknown);
  const std::string verdict =
      fmt::format("{}the old store can be shut down\n", caveats.empty() ? "" : "apart from that, ");
  context.Print(json, caveats + (obstacles.empty() ? verdict : obstacles));
  if (!obstacles.empty()) Fail(Error::kMigrationFailed, "the old store cannot be shut down yet");
}

}  // namespace metastore::cli
