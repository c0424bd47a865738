// Arithmetic on valid paths.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace metastore::internal {

// The library's own records live at and below this.
inline constexpr std::string_view kPrivateRoot = "/.metastore";
inline constexpr std::string_view kMembersPath = "/.metastore/members";

// "/a" for "/a/b" and for "/a/"; "/" for "/a" and for "/".
std::string_view ParentOf(std::string_view path);
// "b" for "/a/b".
std::string_view NameOf(std::string_view path);
std::string JoinPath(std::string_view parent, std::string_view name);
// Whether `path` is `root` or lies below it.
bool IsWithin(std::string_view path, std::string_view root);
inline bool IsPrivate(std::string_view path) { return IsWithin(path, kPrivateRoot); }
// `prefix` and the number, padded to ten digits.
std::string SequentialPath(std::string_view prefix, std::int64_t number);

// The next two search a map or a set of paths, such as those that are watched.

// The nearest entry at or above `path` that `accept` takes, or the end.
template <typename Paths, typename Accept>
auto FindCovering(Paths& paths, std::string_view path, Accept accept) {
  for (;; path = ParentOf(path)) {
    const auto entry = paths.find(path);
    if (entry != paths.end() && accept(*entry)) return entry;
    if (path == "/") return paths.end();
  }
}
template <typename Paths>
auto FindCovering(Paths& paths, std::string_view path) {
  return FindCovering(paths, path, [](const auto& /*entry*/) { return true; });
}

// The entries of a map that are at or below `root`, each before those below it.
template <typename Paths>
auto FindWithin(Paths& paths, std::string_view root) {
  std::vector<decltype(paths.begin())> found;
  const std::string below = JoinPath(root, "");
  if (const auto top = paths.find(root); top != paths.end()) found.push_back(top);
  for (auto entry = paths.upper_bound(below);
       entry != paths.end() && entry->first.starts_with(below); ++entry) {
    found.push_back(entry);
  }
  return found;
}

}  // namespace metastore::internal
