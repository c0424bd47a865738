// `metastore diff`.
#include <fmt/core.h>

#include <algorithm>

#include "cli/reports.h"
#include "core/path.h"
#include "core/retrying.h"
#include "core/text.h"
#include "migration/acls/comparison.h"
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

using Lists = std::vector<Result<AccessList>>;

Future<Lists> FetchLists(std::shared_ptr<internal::StoreCore> core,
                         std::vector<std::string> paths) {
  const auto route = co_await core->CurrentRoute();
  METASTORE_CO_CHECK(route);
  if (!route->session->traits().access_lists) {
    co_return MakeError(Error::kInvalidArgument, route->session->url().ToString() +
                                                     " has no access lists; leave out --acls");
  }
  co_return co_await internal::retrying::Call(route->session, &Backend::GetAccessLists, paths);
}

Lists ReadLists(const Store& store, const std::vector<std::string>& paths) {
  const auto& core = internal::StoreAccess::CoreOf(store);
  return Await(core->Run([core, paths] { return FetchLists(core, paths); }));
}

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
  std::vector<std::string> shared;
  std::vector<std::string> opposites;
  for (const auto& [path, node] : first.tree) {
    const std::string opposite = Rebase(path, a, b);
    if (node.unreadable || second.Hides(opposite)) continue;
    if (node.stat) ++records;
    const auto there = second.tree.find(opposite);
    if (there == second.tree.end()) {
      if (node.stat && (opposite != "/" || node.size != 0))
        found[path] = path + ": only in the first";
      continue;
    }
    if (arguments.Has("acls")) {
      shared.push_back(path);
      opposites.push_back(opposite);
    }
    if (there->second.digest != node.digest) {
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
  if (arguments.Has("acls")) {
    const Lists lists = ReadLists(context.Reader(), shared);
    const Lists opposite_lists = ReadLists(other, opposites);
    for (std::size_t i = 0; i < shared.size(); ++i) {
      const auto how = internal::HowListsDiffer(lists[i], opposite_lists[i]);
      if (!how) continue;
      std::string& line = found[shared[i]];
      line += fmt::format("{}{}", line.empty() ? shared[i] + ": " : ", and ", *how);
    }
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
