#include "migration/coordinator/access.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/credentials.h"
#include "core/path.h"

namespace metastore::internal {
namespace {

// Whether a client of `url` has a login, and has not said whom its records shall admit.
bool HasBareLogin(const Url& url, const Options& options) {
  const absl::StatusOr<Credentials> credentials = CredentialsFor(url, options);
  return credentials.ok() && HasLogin(*credentials) && credentials->acl.empty();
}

std::string AskForAcl(const Url& url) {
  return fmt::format(
      "records in {} would admit only this login, which could lock the service out; say whom they "
      "shall admit in its credentials, as `acl = auth::cdrwa` or `acl = world:anyone:cdrwa`",
      url.ToString());
}

enum class Exposure { kAbsent, kOpen, kProtected };

Future<Exposure> ExposureOf(std::shared_ptr<Session> store, std::vector<std::string> paths) {
  const auto restricted = co_await retrying::Call(store, &Backend::Restricted, paths);
  METASTORE_CO_CHECK(restricted);
  if (!restricted->empty()) co_return Exposure::kProtected;
  if (paths.empty()) co_return Exposure::kAbsent;
  const auto first = co_await retrying::Read(store, paths.front());
  METASTORE_CO_CHECK(first);
  co_return *first ? Exposure::kOpen : Exposure::kAbsent;
}

// It goes by the top level.
Future<Exposure> ExposureOfData(std::shared_ptr<Session> store) {
  const std::string root = "/";
  auto paths = co_await retrying::List(store, root);
  METASTORE_CO_CHECK(paths);
  for (std::string& name : *paths) name = JoinPath(root, name);
  co_return co_await ExposureOf(store, *std::move(paths));
}

Future<Exposure> ExposureAt(std::shared_ptr<Session> store, std::string_view path) {
  return ExposureOf(std::move(store), {std::string(path)});
}

}  // namespace

Future<InheritAcls> ChooseAclsOfCopies(std::shared_ptr<Operator> op,
                                       std::shared_ptr<Session> source, Url url,
                                       const MigrationOptions& options) {
  // On the way back, a new record below a protected one must not be open to all.
  const absl::StatusOr<Credentials> credentials = CredentialsFor(url, op->options());
  if (options.replace && credentials.ok() && credentials->acl.find("world:") != std::string::npos) {
    co_return InheritAcls::kAlways;
  }
  if (!HasBareLogin(url, op->options())) co_return InheritAcls::kNever;
  const auto target = co_await op->Dial(url, /*read_only=*/true, /*tries=*/4);
  METASTORE_CO_CHECK(target);
  const SessionScope scope(*target);
  if (!(*target)->traits().access_lists) co_return InheritAcls::kNever;

  // Whoever protected the target's root has said whom it is for.
  const auto root = co_await ExposureAt(*target, "/");
  METASTORE_CO_CHECK(root);
  if (*root == Exposure::kProtected) co_return InheritAcls::kAlways;

  // Without --drop-acls every record of such a source is open, or else blocks the move.
  const bool source_has_lists = source->traits().access_lists;
  if (source_has_lists && !options.drop_acls) co_return InheritAcls::kAlways;

  // If the library's records are closed like the copies, a client that is locked out says so when
  // it tries the target. With no client to try, a protected source shows that there is a login.
  const auto own = co_await ExposureAt(*target, kPrivateRoot);
  METASTORE_CO_CHECK(own);
  const auto data = co_await ExposureOfData(source);
  METASTORE_CO_CHECK(data);
  const auto members = co_await ReadMembers(source);
  METASTORE_CO_CHECK(members);
  const bool has_clients = !std::ranges::all_of(*members, &Member::is_operator);
  if (*own != Exposure::kOpen && (has_clients || *data == Exposure::kProtected)) {
    co_return InheritAcls::kNever;
  }
  co_return MakeError(Error::kMigrationFailed, AskForAcl(url));
}

Future<void> CheckNoLockout(std::shared_ptr<Session> store, Options options) {
  if (!store->traits().access_lists || !HasBareLogin(store->url(), options)) {
    co_return absl::OkStatus();
  }
  const auto data = co_await ExposureOfData(store);
  if (!data.ok() || *data != Exposure::kOpen) co_return data.status();
  co_return MakeError(Error::kPermissionDenied, AskForAcl(store->url()));
}

}  // namespace metastore::internal
