// Arithmetic on valid paths.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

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

}  // namespace metastore::internal
