// `metastore diff`.
#include <fmt/core.h>

#include <algorithm>

#include "cli/reports.h"
#include "core/path.h"
#include "core/text.h"
#include "migration/control.h"

namespace metastore::cli {
namespace {

struct Side {
  Side(std::string top, internal::RecordTree found, bool with_ephemerals)
      : root(std::move(top)), tree(std::move(found)) {
    std::erase_if(tree, [&](const auto& entry) {
      const auto& [path, node] = entry;
      const bool ephemeral = node.stat && node.stat->ephemeral;
      return path != root && (!internal::IsData(path) || (ephemeral && !with_ephemerals));
    });
  }

  // Whether there is no telling what this side has at `path`.
  bool Hides(std::string_view path) const {
    const auto unreadable = [](const auto& entry) { return entry.second.unreadable; };
    return internal::FindCovering(tree, path, unreadable) != tree.end();
  }

  std::string root;
  internal::RecordTree tree;
};

}  // namespace

// A parent that is only implied counts as an empty record, since other stores keep one in its
// place. If the other side lacks it, its children tell that.
void Diff(Context& context, const Arguments& arguments) {
  const std::string a = RootOf(arguments, 0);
  const std::string b = RootOf(arguments, 1);
  Options reading = context.options();
  reading.read_only = true;
  const std::optional<std::string> url = arguments.Text("to");
  const Store other = url ? Must(Open(*url, reading)) : context.Reader();
  auto scanning = internal::ReadTree(other, b);
  const Side first(a, Await(internal::ReadTree(context.Reader(), a)), arguments.Has("ephemeral"));
  const Side second(b, Await(std::move(scanning)), arguments.Has("ephemeral"));
  if (first.tree.empty() && second.tree.empty() && a != "/" && b != "/") {
    Fail(Error::kNotFound, fmt::format("there is no record at {}, nor at {}", a, b));
  }

  // By the path on the first side.
  std::map<std::string, std::string> found;
  std::size_t records = 0;
  for (const auto& [path, node] : first.tree) {
    const std::string opposite = Rebase(path, a, b);
    if (node.unreadable || second.Hides(opposite)) continue;
    if (node.stat) ++records;
    const auto there = second.tree.find(opposite);
    if (there == second.tree.end()) {
      if (node.stat && (opposite != "/" || node.size != 0))
        found[path] = path + ": only in the first";
    } else if (there->second.digest != node.digest) {
      found[path] =
          fmt::format("{}: the values differ ({} and {} bytes)", path,
                      internal::FormatCount(node.size), internal::FormatCount(there->second.size));
    }
  }
  for (const auto& [path, node] : second.tree) {
    const std::string opposite = Rebase(path, b, a);
    if (!node.stat || first.tree.contains(opposite) || first.Hides(opposite)) continue;
    ++records;
    if (opposite != "/" || node.size != 0) found[opposite] = path + ": only in the second";
  }

  std::vector<std::string> differences;
  for (auto& [path, line] : found) differences.push_back(std::move(line));
  std::vector<std::string> unreadable = internal::UnreadableIn(first.tree);
  std::ranges::move(internal::UnreadableIn(second.tree), std::back_inserter(unreadable));
  Json object = Json::Object().Set("records", records).Set("differences", Json::Array(differences));
  absl::Status verdict = ReportUnreadable(object, unreadable);
  if (!differences.empty()) {
    verdict.Update(MakeError(
        Error::kBadVersion,
        fmt::format("compared {} records; differences: {}", internal::FormatCount(records),
                    internal::FormatCount(differences.size()))));
  }
  context.Conclude(std::move(object), Lines(differences), verdict);
}

}  // namespace metastore::cli
