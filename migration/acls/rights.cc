#include "migration/acls/rights.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/path.h"
#include "core/retrying.h"

namespace metastore::internal {
namespace {

bool SameHolder(const AccessEntry& left, const AccessEntry& right) {
  return left.scheme == right.scheme && left.id == right.id;
}

// The list that the store shows for a new record whose only entry is `entry`.
Future<AccessList> ListOfProbe(std::shared_ptr<Session> store, AccessEntry entry) {
  const std::string path = fmt::format("{}/login-{:016x}", kPrivateRoot, store->id());
  Write put = Write::Put(path, "");
  put.ephemeral = put.if_absent = true;
  put.access_list = std::make_shared<AccessList>(1, entry);
  const Write remove = Write::Delete(path);
  // A conflict comes only from a request of ours that was sent again.
  Future<Written> creating = retrying::Repeat(store, [&] { return retrying::Commit(store, put); });
  const auto created = co_await creating;
  if (ErrorOf(created) != Error::kBadVersion) METASTORE_CO_CHECK(created);
  const auto list = co_await ReadList(store, path);
  Future<Written> deleting =
      retrying::Repeat(store, [&] { return retrying::Commit(store, remove); });
  const auto deleted = co_await deleting;
  if (ErrorOf(deleted) != Error::kNotFound) METASTORE_CO_CHECK(deleted);
  co_return list;
}

}  // namespace

const ListPtr& OpenList() {
  static const auto* const kList = new ListPtr(
      std::make_shared<AccessList>(1, AccessEntry{"world", "anyone", AccessEntry::kAll}));
  return *kList;
}

bool SameList(const AccessList& left, const AccessList& right) {
  return std::ranges::is_permutation(left, right);
}

std::int32_t RightsOf(const AccessList& list, const AccessList& logins) {
  std::int32_t rights = 0;
  for (const AccessEntry& entry : list) {
    const auto names = [&](const AccessEntry& login) { return SameHolder(entry, login); };
    if (names(OpenList()->front()) || std::ranges::any_of(logins, names)) {
      rights |= entry.permissions;
    }
  }
  return rights;
}

bool AdmitsNewReaders(const AccessList& present, const AccessList& next) {
  constexpr std::int32_t kReveals = AccessEntry::kRead | AccessEntry::kAdmin;
  return std::ranges::any_of(next, [&](const AccessEntry& entry) {
    return (entry.permissions & kReveals) != 0 && (RightsOf(present, {entry}) & kReveals) == 0;
  });
}

Future<Identity> FindIdentity(std::shared_ptr<Session> store) {
  const AccessEntry writer = {"auth", "", AccessEntry::kAll};
  const AccessEntry nobody = {"world", "anyone", 0};
  const auto logins = co_await ListOfProbe(store, writer);
  if (ErrorOf(logins) != Error::kInvalidArgument) METASTORE_CO_CHECK(logins);
  const auto closed = co_await ListOfProbe(store, nobody);
  if (ErrorOf(closed) != Error::kPermissionDenied) METASTORE_CO_CHECK(closed);
  Identity identity;
  if (logins.ok()) identity.logins = *logins;
  identity.exempt = closed.ok();
  co_return identity;
}

Future<void> CheckSameLogins(std::shared_ptr<Session> source, std::shared_ptr<Session> target) {
  const auto before = co_await FindIdentity(source);
  METASTORE_CO_CHECK(before);
  const auto after = co_await FindIdentity(target);
  if (!after.ok() || after->exempt) co_return after.status();
  const auto kept = [&](const AccessEntry& login) { return RightsOf(after->logins, {login}) != 0; };
  if (!before->exempt && std::ranges::all_of(before->logins, kept)) co_return absl::OkStatus();
  co_return MakeError(Error::kPermissionDenied,
                      "it lacks a login or an administrator's rights that it has in the source");
}

Future<std::set<std::string>> FindAbsent(std::shared_ptr<Session> store,
                                         std::set<std::string> paths) {
  paths.erase("/");
  if (paths.empty()) co_return paths;
  const std::vector<std::string> asked(paths.begin(), paths.end());
  const auto lists = co_await retrying::Call(store, &Backend::GetAccessLists, asked);
  METASTORE_CO_CHECK(lists);
  for (std::size_t i = 0; i < asked.size(); ++i) {
    if (ErrorOf((*lists)[i]) != Error::kNotFound) paths.erase(asked[i]);
  }
  co_return paths;
}

Future<AccessList> ReadList(std::shared_ptr<Session> store, std::string path) {
  const std::vector<std::string> paths(1, path);
  auto lists = co_await retrying::Call(store, &Backend::GetAccessLists, paths);
  METASTORE_CO_CHECK(lists);
  co_return std::move(lists->front());
}

// The store checks a list before it looks for the record, so one that does not exist will do.
Future<std::vector<absl::Status>> TryLists(std::shared_ptr<Session> store,
                                           std::vector<ListPtr> lists) {
  std::vector<AccessChange> trials;
  trials.reserve(lists.size());
  for (ListPtr& list : lists) trials.push_back({JoinPath(kPrivateRoot, "absent"), std::move(list)});
  auto answers = co_await retrying::Call(store, &Backend::SetAccessLists, trials);
  METASTORE_CO_CHECK(answers);
  for (absl::Status& answer : *answers) {
    if (ErrorOf(answer) != Error::kInvalidArgument) answer = absl::OkStatus();
  }
  co_return answers;
}

Future<std::vector<AccessChange>> ChangesToOwnRecords(std::shared_ptr<Session> store,
                                                      ListPtr list) {
  std::vector<AccessChange> changes;
  const PageHandler note = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      const Stat& stat = entry.record.stat;
      if (!stat.ephemeral || stat.in_this_session) changes.push_back({entry.path, list});
    }
    return Succeeded();
  };
  const std::string root(kPrivateRoot);
  ScanOptions options;
  options.census = true;
  const absl::Status scanned = co_await store->Scan(root, options, note);
  METASTORE_CO_CHECK(scanned);
  co_return changes;
}

}  // namespace metastore::internal
