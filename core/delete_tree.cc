#include "core/delete_tree.h"

#include <algorithm>
#include <set>
#include <vector>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

// Another client's key may be no valid path, as "/a/" is. No listing shows it, and yet it keeps
// "/a" from being deleted. Gives whether there were any at or below `path`.
Future<bool> DeleteStrayKeys(std::shared_ptr<StoreCore> core, std::string path, Deleter remove) {
  const auto route = co_await core->CurrentRoute();
  METASTORE_CO_CHECK(route);
  // Each comes before the keys that it starts with.
  std::set<std::string, std::greater<>> keys;
  const PageHandler note = [&keys](std::vector<Entry> page) {
    for (Entry& entry : page) {
      if (!ValidatePath(entry.path).ok()) keys.insert(std::move(entry.path));
    }
    return Succeeded();
  };
  const absl::Status scanned = co_await route->session->Scan(path, ScanOptions(), note);
  if (!scanned.ok()) co_return false;
  for (const std::string& key : keys) {
    Future<Written> deleting = remove(key);
    const auto deleted = co_await deleting;
    if (!deleted.ok() && ErrorOf(deleted) != Error::kNotFound) co_return deleted.status();
  }
  co_return !keys.empty();
}

// Gives whether it deleted anything.
Future<bool> DeleteSubtree(std::shared_ptr<StoreCore> core, std::string path, Deleter remove) {
  constexpr std::size_t kAtOnce = 1000;
  const auto names = co_await core->Children(path, ReadOptions{.fresh = true});
  METASTORE_CO_CHECK(names);
  // Most children are leaves, which go in one batch. The rest refuse, or are only implied.
  for (std::size_t first = 0; first < names->size(); first += kAtOnce) {
    std::vector<std::pair<std::string, Future<Written>>> deletes;
    for (std::size_t i = first; i < std::min(first + kAtOnce, names->size()); ++i) {
      const std::string child = JoinPath(path, (*names)[i]);
      deletes.emplace_back(child, remove(child));
    }
    for (auto& [child, deleting] : deletes) {
      const auto deleted = co_await deleting;
      if (ErrorOf(deleted) == Error::kNotEmpty || ErrorOf(deleted) == Error::kNotFound) {
        const auto below = co_await DeleteSubtree(core, child, remove);
        METASTORE_CO_CHECK(below);
      } else {
        METASTORE_CO_CHECK(deleted);
      }
    }
  }
  if (path == "/") co_return true;
  Future<Written> last = remove(path);
  auto deleted = co_await last;
  Result<bool> had_strays = false;
  if (ErrorOf(deleted) == Error::kNotEmpty)
    had_strays = co_await DeleteStrayKeys(core, path, remove);
  METASTORE_CO_CHECK(had_strays);
  if (*had_strays) {
    last = remove(path);
    deleted = co_await last;
  }
  if (ErrorOf(deleted) == Error::kNotFound) co_return *had_strays || !names->empty();
  METASTORE_CO_CHECK(deleted);
  co_return true;
}

Future<void> DeleteExistingTree(std::shared_ptr<StoreCore> core, std::string path, Deleter remove) {
  const auto deleted = co_await DeleteSubtree(core, path, remove);
  METASTORE_CO_CHECK(deleted);
  if (*deleted) co_return absl::OkStatus();
  co_return MakeError(Error::kNotFound, Quote(path) + " does not exist");
}

}  // namespace

Future<void> DeleteTree(const std::shared_ptr<StoreCore>& core, std::string_view path,
                        Deleter remove) {
  const absl::Status valid = path == "/" ? absl::OkStatus() : MakeDelete(path, {}).status();
  if (!valid.ok()) return core->Refuse<void>(valid);
  return core->Run([core, path = std::string(path), remove = std::move(remove)] {
    return DeleteExistingTree(core, path, remove);
  });
}

}  // namespace metastore::internal
