// The commands that read, write and watch records.
#include "cli/records.h"

#include <fmt/chrono.h>
#include <fmt/core.h>
#include <unistd.h>

#include <mutex>

#include "cli/context.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

using internal::Printable;

ReadOptions ReadOptionsOf(const Arguments& arguments) { return {.fresh = arguments.Has("fresh")}; }

Record ReadRecord(Context& context, const Arguments& arguments) {
  const std::string& path = PathOf(arguments);
  auto record = Await(context.Reader().Get(path, ReadOptionsOf(arguments)));
  if (!record) Fail(Error::kNotFound, fmt::format("there is no record at {}", path));
  return *std::move(record);
}

Json Describe(std::string_view path, const Stat& stat) {
  return Json::Object().Set("path", path).Set("version", stat.version.ToString());
}

// Such as "2026-01-31T12:00:00.250Z".
std::string FormatTime(std::chrono::system_clock::time_point time) {
  const auto second = std::chrono::floor<std::chrono::seconds>(time);
  const auto rest = std::chrono::floor<std::chrono::milliseconds>(time - second);
  return fmt::format("{:%FT%T}.{:03}Z", fmt::gmtime(second.time_since_epoch().count()),
                     rest.count());
}

Json DescribeInFull(std::string_view path, const Record& record) {
  Json object = Describe(path, record.stat)
                    .Set("ephemeral", record.stat.ephemeral)
                    .Set("created_by_self", record.stat.created_by_self)
                    .Set("revision", record.stat.revision)
                    .Set("size", record.value.size());
  if (record.stat.created) object.Set("created", FormatTime(*record.stat.created));
  if (record.stat.modified) object.Set("modified", FormatTime(*record.stat.modified));
  return object;
}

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

void Draw(const Subtree& subtree, const std::string& path, const std::string& indent,
          std::string& text) {
  const std::vector<std::string>& names = subtree.at(path);
  for (const std::string& name : names) {
    const bool last = &name == &names.back();
    text += fmt::format("{}{}{}\n", indent, last ? "└── " : "├── ", Printable(name));
    Draw(subtree, internal::JoinPath(path, name), indent + (last ? "    " : "│   "), text);
  }
}

std::vector<std::string> PathsBelow(const Subtree& subtree, const std::string& root) {
  std::vector<std::string> paths;
  for (const auto& [path, names] : subtree) {
    if (path != root) paths.push_back(path);
  }
  return paths;
}

Json Listing(const std::vector<std::string>& children) {
  return Json::Object().Set("children", Json::Array(children));
}

std::string LongLine(const Json& record, std::string_view name) {
  const auto cell = [&](std::string_view key) {
    return record[key].is_null() ? "-" : record[key].AsString().value_or(record[key].Dump());
  };
  const std::optional<bool> ephemeral = record["ephemeral"].AsBool();
  const char* const kind = !ephemeral ? "implied" : *ephemeral ? "ephemeral" : "persistent";
  return fmt::format("{:<10} {:>7} {:>10} {:<24} {}\n", kind, cell("size"), cell("version"),
                     cell("modified"), Printable(name));
}

// It keeps no value beyond its page.
void ListInFull(Context& context, const std::string& root, const Arguments& arguments) {
  const Store& store = context.Reader();
  const bool recursive = arguments.Has("recursive");
  std::vector<std::string> parents = {root};
  if (recursive) {
    for (const auto& [path, names] : ReadSubtree(store, root, ReadOptionsOf(arguments))) {
      if (path != root && !names.empty()) parents.push_back(path);
    }
  }
  std::map<std::string, Json> found;
  for (const std::string& parent : parents) {
    for (std::optional<ListCursor> at = ListCursor(parent); at;) {
      const ListPage page = Await(store.List(*at, {.fresh = arguments.Has("fresh")}));
      for (const Child& child : page.children) {
        const std::string path = internal::JoinPath(parent, child.name);
        found[recursive ? path : child.name] =
            child.record ? DescribeInFull(path, *child.record) : Json::Object().Set("path", path);
      }
      at = page.next;
    }
  }
  std::vector<std::string> children;
  Json records = Json::Array();
  std::string text;
  for (auto& [name, record] : found) {
    children.push_back(name);
    text += LongLine(record, name);
    records.Append(std::move(record));
  }
  context.Print(Listing(children).Set("records", std::move(records)), text);
}

}  // namespace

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

void ShowStat(Context& context, const Arguments& arguments) {
  const Json object = DescribeInFull(arguments.operands[0], ReadRecord(context, arguments));
  std::string text;
  for (const auto& [key, value] : object.members()) {
    text += fmt::format("{}: {}\n", key, value.AsString().value_or(value.Dump()));
  }
  context.Print(object, text);
}

void List(Context& context, const Arguments& arguments) {
  const std::string root = RootOf(arguments);
  if (arguments.Has("long")) return ListInFull(context, root, arguments);
  const ReadOptions options = ReadOptionsOf(arguments);
  const std::vector<std::string> children =
      arguments.Has("recursive") ? PathsBelow(ReadSubtree(context.Reader(), root, options), root)
                                 : Await(context.Reader().Children(root, options));
  context.Print(Listing(children), Lines(children));
}

void Tree(Context& context, const Arguments& arguments) {
  const std::string root = RootOf(arguments);
  const Subtree subtree = ReadSubtree(context.Reader(), root, ReadOptionsOf(arguments));
  std::string text = root + '\n';
  Draw(subtree, root, "", text);
  context.Print(Listing(PathsBelow(subtree, root)), text);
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

void Remove(Context& context, const Arguments& arguments) {
  arguments.Exclude("recursive", "if-version");
  const std::string& path = PathOf(arguments);
  const DeleteOptions options = {.if_version = ExpectedVersion(arguments)};
  if (arguments.Has("recursive")) {
    context.NamedUrl("rm -r");
    AwaitWrite(context.Writer().DeleteTree(path));
  } else {
    AwaitWrite(context.Writer().Delete(path, options));
  }
  context.Print(Json::Object().Set("path", path), "");
}

void Watch(Context& context, const Arguments& arguments) {
  const std::string root = RootOf(arguments);
  // An event can arrive before this thread learns that the watch is armed.
  const auto announced = std::make_shared<std::once_flag>();
  const auto report = [&context, root, announced](const Event* event) {
    const auto print = [&context](std::string_view name, std::string_view path) {
      context.Print(Json::Object().Set("event", name).Set("path", path),
                    fmt::format("{} {}\n", name, Printable(path)));
    };
    std::call_once(*announced, print, "ready", root);
    if (event != nullptr) print(Name(event->type), event->path);
  };
  const Subscription watch =
      Await(context.Reader().Watch(root, [report](const Event& event) { report(&event); }));
  report(nullptr);
  WaitWhileRead();
}

}  // namespace metastore::cli
