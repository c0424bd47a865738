#include "migration/backup/list_restorer.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/path.h"
#include "core/retrying.h"
#include "core/text.h"
#include "migration/backup/dump_format.h"

namespace metastore::internal::backup {
namespace {

constexpr std::size_t kListsAtOnce = 2000;

bool SameHolder(const AccessEntry& left, const AccessEntry& right) {
  return left.scheme == right.scheme && left.id == right.id;
}

}  // namespace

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

Future<void> ListRestorer::Start() {
  const auto route = co_await core_.CurrentRoute();
  METASTORE_CO_CHECK(route);
  const std::string path = fmt::format("{}/restorer-{:016x}", kPrivateRoot, route->session->id());
  Write probe = Write::Put(path, "");
  probe.ephemeral = true;
  probe.access_list = std::make_shared<AccessList>(1, AccessEntry{"auth", "", AccessEntry::kAll});
  const auto written = co_await core_.Submit(WriteCall(probe));
  METASTORE_CO_CHECK(written);
  const auto lists = co_await Get(std::vector<std::string>(1, path));
  METASTORE_CO_CHECK(lists);
  METASTORE_CO_CHECK(lists->front());
  logins_ = *lists->front();
  const auto deleted = co_await core_.Submit(WriteCall(Write::Delete(path)));
  co_return deleted.status();
}

ListPtr ListRestorer::InterimOf(const ListPtr& own) const {
  if (RightsOf(*own, logins_) == AccessEntry::kAll) return own;
  auto interim = std::make_shared<AccessList>(*own);
  interim->insert(interim->end(), logins_.begin(), logins_.end());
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
  const std::string root(kPrivateRoot);
  const auto present = co_await Get(std::vector<std::string>(1, root));
  METASTORE_CO_CHECK(present);
  const Result<AccessList>& found = present->front();
  if (!found.ok() || SameList(*found, *list) || (!overwrite && *found != *OpenList())) {
    co_return absl::OkStatus();
  }
  const auto route = co_await core_.CurrentRoute();
  METASTORE_CO_CHECK(route);
  std::vector<AccessChange> changes;
  const PageHandler note = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      if (!entry.record.stat.ephemeral) changes.push_back({entry.path, list});
    }
    return Succeeded();
  };
  ScanOptions options;
  options.census = true;
  const absl::Status scanned = co_await route->session->Scan(root, options, note);
  METASTORE_CO_CHECK(scanned);
  co_return co_await Set(std::move(changes));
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
      const bool gives_up = (RightsOf(*changes[i].list, logins_) & AccessEntry::kAdmin) == 0;
      if (now->front().ok() ? SameList(*now->front(), *changes[i].list) : gives_up) continue;
    }
    co_return Annotate(status, "cannot set the access list of " + Quote(changes[i].path));
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal::backup
