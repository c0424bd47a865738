#include "core/path.h"

#include <metastore/error.h>
#include <metastore/record.h>

#include <fmt/core.h>

#include <algorithm>

#include "core/text.h"

namespace metastore {
namespace {

// ZooKeeper's rule, which is the strictest.
bool IsPortable(std::int32_t point) {
  return (point >= 0x20 && point < 0x7F) || (point > 0x9F && point < 0xD800) ||
         (point > 0xF8FF && point < 0xFFF0);
}

std::string FaultOf(std::string_view path) {
  if (path.empty()) return "it is empty";
  if (path[0] != '/') return "it must start with a slash";
  if (path.size() > kMaxPathBytes) {
    return fmt::format("it has {} bytes, and the limit is {}", path.size(), kMaxPathBytes);
  }
  if (path == "/") return "";
  if (path.back() == '/') return "it ends with a slash";
  for (std::string_view rest = path.substr(1); !rest.empty();) {
    const std::string_view segment = rest.substr(0, rest.find('/'));
    if (segment.empty()) return "it has two slashes in a row";
    if (segment == "." || segment == "..") return "\".\" and \"..\" are not allowed as names";
    rest.remove_prefix(std::min(segment.size() + 1, rest.size()));
  }
  if (std::ranges::all_of(path, [](char byte) { return byte >= 0x20 && byte < 0x7F; })) return "";
  for (std::string_view rest = path; !rest.empty();) {
    const std::int32_t point = internal::TakeCodePoint(rest);
    if (point < 0) return "it is not UTF-8";
    if (!IsPortable(point)) return fmt::format("not every store allows U+{:04X}", point);
  }
  return "";
}

}  // namespace

absl::Status ValidatePath(std::string_view path) {
  const std::string fault = FaultOf(path);
  if (fault.empty()) return absl::OkStatus();
  return MakeError(Error::kInvalidArgument,
                   fmt::format("bad path {}: {}", internal::Quote(path), fault));
}

namespace internal {

std::string_view ParentOf(std::string_view path) {
  const std::size_t slash = path.rfind('/');
  return slash == 0 || slash == std::string_view::npos ? "/" : path.substr(0, slash);
}

std::string_view NameOf(std::string_view path) { return path.substr(path.rfind('/') + 1); }

std::string JoinPath(std::string_view parent, std::string_view name) {
  std::string path(parent);
  if (parent != "/") path += '/';
  return path += name;
}

bool IsWithin(std::string_view path, std::string_view root) {
  return root == "/" ||
         (path.starts_with(root) && (path.size() == root.size() || path[root.size()] == '/'));
}

std::string SequentialPath(std::string_view prefix, std::int64_t number) {
  return fmt::format("{}{:010}", prefix, number);
}

}  // namespace internal
}  // namespace metastore
