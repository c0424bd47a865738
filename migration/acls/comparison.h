// Finds the records whose access lists differ between two stores. It changes nothing.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/session.h"

namespace metastore::internal {

// How two results of Backend::GetAccessLists differ, as the end of "PATH: ...". Nullopt if they are
// the same, or if either record is gone.
std::optional<std::string_view> HowListsDiffer(const Result<AccessList>& first,
                                               const Result<AccessList>& second);

struct ListDifference {
  std::string path;
  std::string_view how;
};

// Those of `paths` that both stores have, with lists that differ or are hidden. The root counts
// only if the source's has a list, since a copy leaves the target's root alone otherwise.
Future<std::vector<ListDifference>> CompareLists(std::shared_ptr<Session> source,
                                                 std::shared_ptr<Session> target,
                                                 std::vector<std::string> paths);

}  // namespace metastore::internal
