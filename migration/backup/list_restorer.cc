#include "migration/backup/list_restorer.h"

#include <algorithm>
#include <utility>

#include "core/path.h"
#include "core/retrying.h"
#include "core/text.h"

namespace metastore::internal::backup {
namespace {

constexpr std::size_t kListsAtOnce = 2000;

}  // namespace

Future<void> ListRestorer::Start() {
  const auto route = co_await core_.CurrentRoute();
  METASTORE_CO_CHECK(route);
  const auto identity = co_await FindIdentity(route->session);
  METASTORE_CO_CHECK(identity);
  identity_ = *identity;
  co_return absl::OkStatus();
}

ListPtr ListRestorer::InterimOf(const ListPtr& own) const {
  if (identity_.MayDoAll(*own)) return own;
  auto interim = std::make_shared<AccessList>(*own);
  interim->insert(interim->end(), logins().begin(), logins().end());
  return interim;
}

Future<void> ListRestorer::Finish() {
  absl::Status status;
  while (!owed_.empty()) {
    const auto first = owed_.end() - std::min<std::ptrdiff_t>(std::ssize(owed_), kListsAtOnce);
    std::vector<AccessChange> some(first, owed_.end());
    owed_.erase(first, owed_.end());
    const absl::Status set = co_await Set(std::move(some));
    status.Update(set);
    if (!set.ok() && ErrorOf(set) != Error::kPermissionDenied) break;
  }
  co_return status;
}

Future<void> ListRestorer::ProtectOwnRecords(ListPtr list, bool overwrite) {
  const auto route = co_await core_.CurrentRoute();
  METASTORE_CO_CHECK(route);
  const auto found = co_await ReadList(route->session, std::string(kPrivateRoot));
  // Someone else has closed them.
  if (ErrorOf(found) == Error::kPermissionDenied) co_return absl::OkStatus();
  if (!found.ok() || SameList(*found, *list) || (!overwrite && *found != *OpenList())) {
    co_return found.status();
  }
  auto changes = co_await ChangesToOwnRecords(route->session, list);
  METASTORE_CO_CHECK(changes);
  co_return co_await Set(*std::move(changes));
}

Future<std::vector<Result<AccessList>>> ListRestorer::Get(std::vector<std::string> paths) {
  const auto route = co_await core_.CurrentRoute();
  METASTORE_CO_CHECK(route);
  co_return co_await retrying::Call(route->session, &Backend::GetAccessLists, std::move(paths));
}

Future<void> ListRestorer::Set(std::vector<AccessChange> changes) {
  const auto route = co_await core_.CurrentRoute();
  METASTORE_CO_CHECK(route);
  const auto statuses = co_await retrying::Call(route->session, &Backend::SetAccessLists, changes);
  METASTORE_CO_CHECK(statuses);
  for (std::size_t i = 0; i < changes.size(); ++i) {
    const absl::Status& status = (*statuses)[i];
    if (status.ok() || ErrorOf(status) == Error::kNotFound) continue;
    if (ErrorOf(status) == Error::kPermissionDenied) {
      // A change that was sent again may have taken the right to make it the first time.
      const auto now = co_await Get(std::vector<std::string>(1, changes[i].path));
      METASTORE_CO_CHECK(now);
      const bool gives_up = (RightsOf(*changes[i].list, logins()) & AccessEntry::kAdmin) == 0;
      if (now->front().ok() ? SameList(*now->front(), *changes[i].list) : gives_up) continue;
    }
    co_return Annotate(status, "cannot set the access list of " + Quote(changes[i].path));
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal::backup
