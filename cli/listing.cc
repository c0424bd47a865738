// `metastore stat`, `ls` and `tree`.
#include <fmt/core.h>

#include <unordered_map>

#include "cli/records.h"
#include "cli/reports.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

using internal::Printable;
using internal::RecordTree;
using internal::TreeNode;

// Counting a child's children takes a request for each child. For more of them than this, one scan
// of the whole subtree is likely to be faster.
constexpr std::size_t kMostChildrenToAsk = 1000;

// Without the right to read member records, an owner is known by its session alone.
internal::Clients OwnersIn(const Store& store, const RecordTree& tree) {
  std::set<SessionId> sessions;
  for (const auto& [path, node] : tree) {
    if (node.stat && node.stat->ephemeral) sessions.insert(node.stat->session);
  }
  return Await(internal::ReadClients(store, std::move(sessions)));
}

Json DescribeInFull(std::string_view path, const TreeNode& node, const internal::Clients& owners) {
  if (node.unreadable) return Json::Object().Set("path", path).Set("unreadable", true);
  if (!node.stat) return Json::Object().Set("path", path).Set("child_count", node.children);
  const Stat& stat = *node.stat;
  Json object = Describe(path, stat);
  object.Set("ephemeral", stat.ephemeral).Set("created_by_self", stat.created_by_self);
  object.Set("revision", stat.revision).Set("size", node.size).Set("child_count", node.children);
  if (stat.created) object.Set("created", FormatTime(*stat.created));
  if (stat.modified) object.Set("modified", FormatTime(*stat.modified));
  SetOwner(object, stat.session, owners);
  return object;
}

std::string LongLine(const Json& record, std::string_view name) {
  const auto cell = [&](std::string_view key) {
    return record[key].is_null() ? "-" : record[key].AsString().value_or(record[key].Dump());
  };
  const std::optional<bool> ephemeral = record["ephemeral"].AsBool();
  const char* kind = !ephemeral ? "implied" : *ephemeral ? "ephemeral" : "persistent";
  if (!record["unreadable"].is_null()) kind = "unreadable";
  const std::string owner =
      record["host"].is_null() ? cell("owner") : fmt::format("{}@{}", cell("pid"), cell("host"));
  return fmt::format("{:<10} {:>7} {:>6} {:>10} {:<24} {:<16} {}\n", kind, cell("size"),
                     cell("child_count"), cell("version"), cell("modified"), Printable(owner),
                     Printable(name));
}

// The direct children of `root`.
RecordTree ReadChildren(const Store& store, const std::string& root, ReadOptions options) {
  std::vector<std::string> paths = Await(store.Children(root, options));
  bool by_scan = paths.size() > kMostChildrenToAsk;
  for (std::string& path : paths) {
    path = internal::JoinPath(root, path);
    // Another system's client may have made a name that no call takes.
    by_scan = by_scan || !ValidatePath(path).ok();
  }
  RecordTree tree;
  if (by_scan) {
    tree = Await(internal::ReadTree(store, root));
    std::erase_if(tree, [&](const auto& node) { return internal::ParentOf(node.first) != root; });
    return tree;
  }
  const auto readable = [&](std::size_t i, const auto& result) {
    if (ErrorOf(result) != Error::kPermissionDenied) Must(result.status());
    tree[paths[i]].unreadable |= !result.ok();
    return result.ok();
  };
  Pipeline(
      paths.size(), kReadsInFlight, [&](std::size_t i) { return store.Get(paths[i], options); },
      [&](std::size_t i, const Result<std::optional<Record>>& record) {
        if (!readable(i, record) || !*record) return;
        tree[paths[i]].stat = (*record)->stat;
        tree[paths[i]].size = (*record)->value.size();
      });
  Pipeline(
      paths.size(), kReadsInFlight,
      [&](std::size_t i) { return store.Children(paths[i], options); },
      [&](std::size_t i, const Result<std::vector<std::string>>& names) {
        if (readable(i, names)) tree[paths[i]].children = names->size();
      });
  // These were deleted after they were listed.
  std::erase_if(tree, [](const auto& entry) {
    return !entry.second.stat && !entry.second.unreadable && entry.second.children == 0;
  });
  return tree;
}

using Branches = std::unordered_map<std::string_view, std::vector<std::string_view>>;

void Draw(const Branches& branches, std::string_view parent, const std::string& indent,
          std::string& text) {
  const std::vector<std::string_view>& paths = branches.at(parent);
  for (const std::string_view& path : paths) {
    const bool last = &path == &paths.back();
    text.append(indent).append(last ? "└── " : "├── ").append(Printable(internal::NameOf(path)));
    text += '\n';
    if (branches.contains(path)) Draw(branches, path, indent + (last ? "    " : "│   "), text);
  }
}

std::vector<std::string> PathsBelow(const RecordTree& tree, const std::string& root) {
  std::vector<std::string> paths;
  for (const auto& [path, node] : tree) {
    if (path != root) paths.push_back(path);
  }
  return paths;
}

Json Listing(const std::vector<std::string>& children) {
  return Json::Object().Set("children", Json::Array(children));
}

void PrintListing(const Context& context, const RecordTree& tree, Json listing,
                  std::string_view text) {
  const absl::Status shortfall = ReportUnreadable(listing, internal::UnreadableIn(tree));
  context.Conclude(std::move(listing), text, shortfall);
}

void ListInFull(Context& context, const std::string& root, const Arguments& arguments) {
  const Store& store = context.Reader();
  const bool recursive = arguments.Has("recursive");
  const RecordTree tree = recursive ? Await(internal::ReadTree(store, root))
                                    : ReadChildren(store, root, ReadOptionsOf(arguments));
  const internal::Clients owners = OwnersIn(store, tree);
  std::vector<std::string> children;
  Json records = Json::Array();
  std::string text;
  for (const auto& [path, node] : tree) {
    if (path == root) continue;
    Json record = DescribeInFull(path, node, owners);
    children.emplace_back(recursive ? path : internal::NameOf(path));
    if (context.json()) {
      records.Append(std::move(record));
    } else {
      text += LongLine(record, children.back());
    }
  }
  Json listing = Listing(children);
  listing.Set("records", std::move(records));
  PrintListing(context, tree, std::move(listing), text);
}

}  // namespace

void ShowStat(Context& context, const Arguments& arguments) {
  const Record record = ReadRecord(context, arguments);
  const std::string& path = arguments.operands[0];
  RecordTree tree;
  TreeNode& node = tree[path] = internal::NodeOf(record);
  // A role may cover a record and not what is below it.
  Call listing(context.Reader().Children(path, ReadOptionsOf(arguments)));
  if (!listing.Wait()) FailInterrupted();
  const auto children = listing.Get();
  if (ErrorOf(children) != Error::kPermissionDenied) node.children = Must(children).size();

  Json object = DescribeInFull(path, node, OwnersIn(context.Reader(), tree));
  if (!children.ok()) object.Set("child_count", Json());
  std::string text;
  for (const auto& [key, value] : object.members()) {
    text += fmt::format("{}: {}\n", key, Printable(value.AsString().value_or(value.Dump())));
  }
  context.Print(object, text);
}

void List(Context& context, const Arguments& arguments) {
  const std::string root = RootOf(arguments);
  if (arguments.Has("long")) return ListInFull(context, root, arguments);
  if (!arguments.Has("recursive")) {
    const auto names = Await(context.Reader().Children(root, ReadOptionsOf(arguments)));
    return context.Print(Listing(names), Lines(names));
  }
  const RecordTree tree = Await(internal::ReadTree(context.Reader(), root));
  const std::vector<std::string> paths = PathsBelow(tree, root);
  PrintListing(context, tree, Listing(paths), Lines(paths));
}

void Tree(Context& context, const Arguments& arguments) {
  const std::string root = RootOf(arguments);
  const RecordTree tree = Await(internal::ReadTree(context.Reader(), root));
  const std::vector<std::string> paths = PathsBelow(tree, root);
  Branches branches = {{root, {}}};
  for (const std::string& path : paths) branches[internal::ParentOf(path)].push_back(path);
  std::string text = root + '\n';
  Draw(branches, root, "", text);
  PrintListing(context, tree, Listing(paths), text);
}

}  // namespace metastore::cli
