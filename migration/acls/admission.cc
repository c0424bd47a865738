#include "migration/acls/admission.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/retrying.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kMostListSamples = 100;

bool LetsReadAndWrite(const AccessList& list, const AccessList& logins) {
  constexpr std::int32_t kBoth = AccessEntry::kRead | AccessEntry::kWrite;
  return (RightsOf(list, logins) & kBoth) == kBoth;
}

// The put cannot apply, because it names a version that is a billion writes away. The server checks
// the caller's rights before that.
Future<bool> RefusesUse(std::shared_ptr<Session> store, std::string path) {
  const auto record = co_await retrying::Read(store, path);
  if (!record.ok() || !*record) co_return ErrorOf(record) == Error::kPermissionDenied;
  Write put = Write::Put(path, "");
  put.if_version = Version((*record)->stat.version.number() ^ (1 << 30));
  Future<Written> trying = retrying::Repeat(store, [&] { return retrying::Commit(store, put); });
  const auto tried = co_await trying;
  co_return ErrorOf(tried) == Error::kPermissionDenied;
}

}  // namespace

void ListSamples::Add(const std::string& path, const AccessList& list) {
  if (lists_.size() > kMostListSamples) return;
  if (LetsReadAndWrite(list, AccessList()) || !LetsReadAndWrite(list, list)) return;
  const auto same = [&list](const AccessList& known) { return SameList(known, list); };
  if (std::ranges::any_of(lists_, same)) return;
  lists_.push_back(list);
  paths_.push_back(path);
}

std::vector<std::string> ListSamples::paths() const {
  return paths_.size() > kMostListSamples ? std::vector<std::string>() : paths_;
}

Future<void> CheckAdmitted(std::shared_ptr<Session> store, std::vector<std::string> paths) {
  if (paths.empty()) co_return absl::OkStatus();
  for (const std::string& path : paths) {
    const auto refuses = co_await RefusesUse(store, path);
    if (!refuses.value_or(false)) co_return absl::OkStatus();
  }
  co_return MakeError(
      Error::kPermissionDenied,
      fmt::format("it has no login there for the records that keep their access lists, such as {}",
                  Quote(paths.front())));
}

}  // namespace metastore::internal
