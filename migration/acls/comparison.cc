#include "migration/acls/comparison.h"

#include <utility>

#include "core/retrying.h"
#include "migration/acls/rights.h"

namespace metastore::internal {

std::optional<std::string_view> HowListsDiffer(const Result<AccessList>& first,
                                               const Result<AccessList>& second) {
  if (ErrorOf(first) == Error::kNotFound || ErrorOf(second) == Error::kNotFound) {
    return std::nullopt;
  }
  if (!first.ok() || !second.ok()) return "comparing its access lists takes the admin right";
  if (SameList(*first, *second)) return std::nullopt;
  return "the access lists differ";
}

Future<std::vector<ListDifference>> CompareLists(std::shared_ptr<Session> source,
                                                 std::shared_ptr<Session> target,
                                                 std::vector<std::string> paths) {
  auto reading_copies = retrying::Call(target, &Backend::GetAccessLists, paths);
  const auto originals = co_await retrying::Call(source, &Backend::GetAccessLists, paths);
  const auto copies = co_await reading_copies;
  METASTORE_CO_CHECK(originals);
  METASTORE_CO_CHECK(copies);
  std::vector<ListDifference> differences;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const Result<AccessList>& original = (*originals)[i];
    if (paths[i] == "/" && original.ok() && *original == *OpenList()) continue;
    if (const auto how = HowListsDiffer(original, (*copies)[i])) {
      differences.push_back({std::move(paths[i]), *how});
    }
  }
  co_return differences;
}

}  // namespace metastore::internal
