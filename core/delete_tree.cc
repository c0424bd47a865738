#include "core/delete_tree.h"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kDeletesAtOnce = 1000;
constexpr int kMostScans = 3;

using Keys = std::set<std::string, std::less<>>;

// The users' keys at and below `path`.
Future<Keys> ScanKeys(std::shared_ptr<StoreCore> core, std::string path) {
  const std::vector<std::string> skip(1, std::string(kPrivateRoot));
  ScanOptions options;
  options.skip = skip;
  Keys keys;
  const PageHandler note = [&keys](std::vector<Entry> page) {
    for (Entry& entry : page) {
      if (entry.path.starts_with('/') && !IsPrivate(entry.path)) keys.insert(std::move(entry.path));
    }
    return Succeeded();
  };
  for (int scans = 1;; ++scans) {
    const auto route = co_await core->CurrentRoute();
    METASTORE_CO_CHECK(route);
    absl::Status status = co_await route->session->Scan(path, options, note);
    if (status.ok()) co_return keys;
    if (!IsTransient(status) || scans == kMostScans) co_return status;
    status = co_await core->Sleep(kRequestRetry.longest);
    METASTORE_CO_CHECK(status);
  }
}

// Another client's key may be no valid path, as "/a/" is, or may lack its parent. No listing leads
// to such a key. Gives whether there were any at or below `path`.
Future<bool> DeleteStrayKeys(std::shared_ptr<StoreCore> core, std::string path, Deleter remove) {
  const auto keys = co_await ScanKeys(core, path);
  METASTORE_CO_CHECK(keys);
  // What a listing does lead to is being deleted anyway, or was made since and stays.
  std::set<std::string_view> listed = {"/"};
  std::map<std::ptrdiff_t, std::vector<std::string_view>, std::greater<>> by_depth;
  for (const std::string& key : *keys) {
    if (key == path || (ValidatePath(key).ok() && listed.contains(ParentOf(key)))) {
      listed.insert(key);
    } else {
      by_depth[std::ranges::count(key, '/')].push_back(key);
    }
  }
  bool any = false;
  for (const auto& level : by_depth) {
    const std::vector<std::string_view>& strays = level.second;
    for (std::size_t first = 0; first < strays.size(); first += kDeletesAtOnce) {
      std::vector<Future<Written>> deletes;
      for (std::size_t i = first; i < std::min(first + kDeletesAtOnce, strays.size()); ++i) {
        deletes.push_back(remove(std::string(strays[i])));
      }
      for (Future<Written>& deleting : deletes) {
        const auto deleted = co_await deleting;
        if (ErrorOf(deleted) != Error::kNotFound) METASTORE_CO_CHECK(deleted);
        any = any || deleted.ok();
      }
    }
  }
  co_return any;
}

// Gives whether it deleted anything.
Future<bool> DeleteSubtree(std::shared_ptr<StoreCore> core, std::string path, Deleter remove) {
  const auto names = co_await core->Children(path, ReadOptions{.fresh = true});
  METASTORE_CO_CHECK(names);
  // Most children are leaves, which go in one batch. The rest refuse, or are only implied.
  for (std::size_t first = 0; first < names->size(); first += kDeletesAtOnce) {
    std::vector<std::pair<std::string, Future<Written>>> deletes;
    for (std::size_t i = first; i < std::min(first + kDeletesAtOnce, names->size()); ++i) {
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
  // Not every store counts such keys as children, so the delete of their parent proves nothing.
  const auto had_strays = co_await DeleteStrayKeys(core, path, remove);
  METASTORE_CO_CHECK(had_strays);
  if (*deleted || *had_strays) co_return absl::OkStatus();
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
