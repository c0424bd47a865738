// `metastore rm`.
#include <fmt/core.h>

#include <ranges>

#include "cli/records.h"
#include "cli/reports.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

// It fails where the delete would, except for want of the right to delete.
void RehearseRemoval(Context& context, const std::string& path, const Arguments& arguments) {
  const bool recursive = arguments.Has("recursive");
  if (!recursive || path != "/") Must(internal::MakeDelete(path, {}).status());
  const Store& store = context.Reader();
  std::vector<std::string> paths;
  std::vector<std::string> unreadable;
  if (recursive) {
    const internal::RecordTree tree = Await(internal::ReadTree(store, path));
    if (tree.empty() && path != "/") FailAbsent(path);
    for (const auto& [each, node] : tree) {
      if (each != "/") paths.push_back(each);
    }
    unreadable = internal::UnreadableIn(tree);
  } else {
    const std::optional<Version> expected = ExpectedVersion(arguments);
    const auto record = Await(store.Get(path, {.fresh = true}));
    if (!record) FailAbsent(path);
    if (expected && *expected != record->stat.version) {
      Fail(Error::kBadVersion,
           fmt::format("{} is at version {}", path, record->stat.version.ToString()));
    }
    if (!Await(store.Children(path, {.fresh = true})).empty()) {
      Fail(Error::kNotEmpty, fmt::format("{} has children; give -r", path));
    }
    paths.push_back(path);
  }
  Json object = Json::Object().Set("path", path).Set("paths", Json::Array(paths));
  const absl::Status shortfall = ReportUnreadable(object, unreadable);
  context.Conclude(std::move(object), Lines(paths), shortfall);
}

// Deletes all that this login may, deepest first, and gives the paths that it was refused.
std::vector<std::string> RemovePermitted(const Store& store, const std::string& root) {
  const internal::RecordTree tree = Await(internal::ReadTree(store, root));
  std::vector<std::string> refused;
  absl::Status gained_children;
  std::vector<std::vector<std::string>> levels = ByDepth(tree);
  for (std::vector<std::string>& paths : std::views::reverse(levels)) {
    std::erase(paths, "/");
    Pipeline(
        paths.size(), kReadsInFlight, [&](std::size_t i) { return store.Delete(paths[i]); },
        [&](std::size_t i, const absl::Status& deleted) {
          const Error kind = ErrorOf(deleted);
          if (deleted.ok()) return;
          if (kind == Error::kPermissionDenied || tree.at(paths[i]).unreadable) {
            refused.push_back(paths[i]);
          } else if (kind == Error::kNotEmpty) {
            gained_children = deleted;
          } else if (kind != Error::kNotFound) {
            Must(deleted);
          }
        });
  }
  if (root == "/" && tree.contains(root) && tree.at(root).unreadable) refused.push_back(root);
  // The ancestors of what was refused stay too, and are not worth naming.
  if (refused.empty()) Must(gained_children);
  return refused;
}

void RemoveTree(Context& context, const std::string& root) {
  std::vector<std::string> refused;
  const Store& store = context.Writer();
  try {
    AwaitWrite(store.DeleteTree(root));
  } catch (const Failure& failure) {
    if (ErrorOf(failure.status) != Error::kPermissionDenied) throw;
    refused = RemovePermitted(store, root);
  }
  Json object = Json::Object().Set("path", root);
  if (refused.empty()) return context.Print(object, "");
  for (const std::string& path : refused) Complain("no permission to delete " + path);
  context.Conclude(object.Set("refused", Json::Array(refused)), "",
                   MakeError(Error::kPermissionDenied,
                             fmt::format("deleted all but what this login may not ({}), and the "
                                         "parents of that; give --credentials",
                                         internal::FormatCount(refused.size()))));
}

}  // namespace

void Remove(Context& context, const Arguments& arguments) {
  arguments.Exclude("recursive", "if-version");
  const std::string& path = PathOf(arguments);
  if (arguments.Has("recursive")) context.NamedUrl("rm -r");
  if (arguments.Has("dry-run")) return RehearseRemoval(context, path, arguments);
  if (arguments.Has("recursive")) return RemoveTree(context, path);
  const DeleteOptions options = {.if_version = ExpectedVersion(arguments)};
  AwaitWrite(context.Writer().Delete(path, options));
  context.Print(Json::Object().Set("path", path), "");
}

}  // namespace metastore::cli
