#include "core/delete_tree.h"

#include <algorithm>
#include <vector>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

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
  const auto deleted = co_await last;
  if (ErrorOf(deleted) == Error::kNotFound) co_return !names->empty();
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
