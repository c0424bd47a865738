#include "migration/access.h"

#include "core/credentials.h"
#include "core/path.h"

namespace metastore::internal {

bool KeepsRecordsToItself(const Url& url, const Options& options) {
  const absl::StatusOr<Credentials> credentials = CredentialsFor(url, options);
  return credentials.ok() && !credentials->username.empty() && credentials->acl.empty();
}

Future<bool> IsOpenToAll(std::shared_ptr<Session> store) {
  const std::string root = "/";
  auto paths = co_await store->List(root);
  METASTORE_CO_CHECK(paths);
  if (paths->empty()) co_return false;
  for (std::string& name : *paths) name = JoinPath(root, name);
  const auto restricted = co_await store->Restricted(*std::move(paths));
  METASTORE_CO_CHECK(restricted);
  co_return restricted->empty();
}

}  // namespace metastore::internal
