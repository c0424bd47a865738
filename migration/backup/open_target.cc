#include "migration/backup/open_target.h"

#include <fmt/core.h>

#include <algorithm>
#include <random>
#include <utility>

#include "core/credentials.h"
#include "core/store_core.h"
#include "migration/client/dual_store.h"

namespace metastore::internal::backup {
namespace {

Future<std::optional<Url>> UrlIfItTakesLists(std::shared_ptr<StoreCore> core) {
  const auto route = co_await core->CurrentRoute();
  METASTORE_CO_CHECK(route);
  std::optional<Url> url;
  if (route->session->traits().access_lists) url = route->session->url();
  co_return url;
}

// That of the store in service, to which `url` may forward. It creates nothing there.
absl::StatusOr<std::optional<Url>> FindStoreWithLists(std::string_view url, Options options) {
  options.read_only = true;
  const absl::StatusOr<Store> store = OpenDualStore(url, options);
  if (!store.ok()) return store.status();
  const auto core = StoreAccess::CoreOf(*store);
  return core->Run([core] { return UrlIfItTakesLists(core); }).Get();
}

// What the client creates without a list is as open as it would be without the login.
void AddTemporaryLogin(Credentials& credentials) {
  std::random_device random;
  credentials.username = "metastore-restore";
  credentials.password.clear();
  for (int i = 0; i < 6; ++i) credentials.password += fmt::format("{:08x}", random());
  if (credentials.acl.empty()) credentials.acl = "world:anyone:cdrwa";
}

}  // namespace

absl::StatusOr<Target> OpenTarget(std::string_view url, Options options, bool has_lists) {
  absl::StatusOr<std::optional<Url>> listing = std::nullopt;
  if (has_lists) listing = FindStoreWithLists(url, options);
  if (!listing.ok()) return listing.status();
  options.inherit_acls = std::max(options.inherit_acls, InheritAcls::kOwnRecords);
  bool temporary_login = false;
  if (*listing) {
    absl::StatusOr<Credentials> credentials = CredentialsFor(**listing, options);
    if (!credentials.ok()) return credentials.status();
    temporary_login = !HasLogin(*credentials);
    if (temporary_login) {
      AddTemporaryLogin(*credentials);
      options.credentials[(*listing)->ToString()] = *credentials;
      options.inherit_acls = InheritAcls::kNever;
    } else if (credentials->acl.empty()) {
      // The dump says whom the records admit, so the root and the parents that it lacks must not
      // keep those clients out.
      options.inherit_acls = InheritAcls::kAlways;
    }
  }
  absl::StatusOr<Store> store = OpenDualStore(url, options);
  if (!store.ok()) return store.status();
  return Target{*std::move(store), listing->has_value(), temporary_login};
}

}  // namespace metastore::internal::backup
