// The commands that read and write one record.
#include "cli/records.h"

#include <fmt/core.h>
#include <unistd.h>

#include "cli/context.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

std::string ValueOf(const Context& context, const Arguments& arguments) {
  std::string value = arguments.operands[1];
  if (value == "-" && !context.in_shell()) {
    value.clear();
    for (std::string more; value.size() <= kMaxValueBytes && !(more = ReadInput()).empty();) {
      value += more;
    }
  }
  if (value.size() > kMaxValueBytes) {
    Refuse(fmt::format("the value for {} is too large: the limit is {} bytes; split it up",
                       arguments.operands[0], internal::FormatCount(kMaxValueBytes)));
  }
  return value;
}

}  // namespace

ReadOptions ReadOptionsOf(const Arguments& arguments) { return {.fresh = arguments.Has("fresh")}; }

Record ReadRecord(Context& context, const Arguments& arguments) {
  const std::string& path = PathOf(arguments);
  auto record = Await(context.Reader().Get(path, ReadOptionsOf(arguments)));
  if (!record) FailAbsent(path);
  return *std::move(record);
}

void FailAbsent(std::string_view path) {
  Fail(Error::kNotFound, fmt::format("there is no record at {}", path));
}

Json Describe(std::string_view path, const Stat& stat) {
  return Json::Object().Set("path", path).Set("version", stat.version.ToString());
}

std::optional<Version> ExpectedVersion(const Arguments& arguments) {
  const auto text = arguments.Text("if-version");
  if (!text) return std::nullopt;
  return Must(Version::Parse(*text));
}

PutOptions PutOptionsOf(const Context& context, const Arguments& arguments) {
  arguments.Exclude("if-absent", "if-version");
  arguments.Exclude("sequential", "if-version");
  const PutOptions options = {.if_absent = arguments.Has("if-absent"),
                              .if_version = ExpectedVersion(arguments),
                              .ephemeral = arguments.Has("ephemeral"),
                              .sequential = arguments.Has("sequential")};
  if (options.ephemeral && !context.in_shell()) {
    Refuse("an ephemeral record would end with this command; use `hold`, or put it in `shell`");
  }
  return options;
}

void Get(Context& context, const Arguments& arguments) {
  const Record record = ReadRecord(context, arguments);
  Json object = Describe(arguments.operands[0], record.stat);
  std::string text = ForOutput(record.value);
  const bool more_follows = context.in_shell() || isatty(STDOUT_FILENO) != 0;
  if (more_follows && !text.ends_with('\n')) text += '\n';
  context.Print(SetBytes(object, "value", record.value), text);
}

void Put(Context& context, const Arguments& arguments) {
  const PutOptions options = PutOptionsOf(context, arguments);
  const std::string& path = arguments.operands[0];
  Must(ValidatePath(options.sequential ? internal::SequentialPath(path, 0) : path));
  std::string value = ValueOf(context, arguments);
  const Written written = AwaitWrite(context.Writer().Put(path, std::move(value), options));
  context.Print(Describe(written.path, written.stat),
                options.sequential ? written.path + '\n' : "");
}

}  // namespace metastore::cli
