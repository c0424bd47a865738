#include "migration/backup/list_restorer.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/path.h"
#include "core/retrying.h"
#include "core/text.h"

namespace metastore::internal::backup {
namespace {

constexpr std::size_t kListsAtOnce = 2000;
constexpr char kNotePath[] = "/.metastore/restoring";

}  // namespace

Future<void> ListRestorer::Start() {
  const auto route = co_await core_.CurrentRoute();
  METASTORE_CO_CHECK(route);
  const auto identity = co_await FindIdentity(route->session);
  METASTORE_CO_CHECK(identity);
  identity_ = *identity;
  for (const AccessEntry& login : logins()) Mix(FormatEntry(login));
  const std::string path = kNotePath;
  const auto note = co_await retrying::Read(route->session, path);
  found_note_ = !note.ok() || note->has_value();
  // It is another login's.
  if (ErrorOf(note) == Error::kPermissionDenied) co_return absl::OkStatus();
  METASTORE_CO_CHECK(note);
  if (*note) note_ = (*note)->value;
  co_return absl::OkStatus();
}

// A build that hashes otherwise only fails to recognize the note.
void ListRestorer::Mix(std::string_view field) {
  fingerprint_ = std::rotl(fingerprint_ ^ std::hash<std::string_view>()(field), 29) *
                 std::uint64_t{0x9e3779b97f4a7c15};
}

void ListRestorer::Fingerprint(const DumpedRecord& record) {
  Mix(record.path);
  Mix(record.value);
  Mix(record.null_value ? "null" : "");
  Mix(std::to_string(record.next_sequence));
  if (!record.acl) return;
  for (const AccessEntry& entry : *record.acl) Mix(FormatEntry(entry));
}

void ListRestorer::VerifyNote() {
  if (note_ != std::to_string(fingerprint_)) note_.reset();
}

Future<void> ListRestorer::CommitToNote(Write write) {
  const auto route = co_await core_.CurrentRoute();
  METASTORE_CO_CHECK(route);
  Future<Written> writing =
      retrying::Repeat(route->session, [&] { return retrying::Commit(route->session, write); });
  const auto written = co_await writing;
  const Error kind = ErrorOf(written);
  if (written.ok() || kind == Error::kNotFound || kind == Error::kBadVersion) {
    co_return absl::OkStatus();
  }
  co_return Annotate(written.status(), "cannot note how far the restore has come");
}

Future<bool> ListRestorer::MayAdminister(std::string path, AccessList list) {
  if (identity_.exempt || (RightsOf(list, logins()) & AccessEntry::kAdmin) != 0) co_return true;
  const auto by_address = [](const AccessEntry& entry) {
    return entry.scheme == "ip" && (entry.permissions & AccessEntry::kAdmin) != 0;
  };
  if (std::ranges::none_of(list, by_address)) co_return false;
  // Only the store knows the client's address, so it is asked to set the list that is there.
  const auto route = co_await core_.CurrentRoute();
  METASTORE_CO_CHECK(route);
  std::vector<AccessChange> same;
  same.push_back({std::move(path), std::make_shared<AccessList>(std::move(list))});
  const auto statuses = co_await retrying::Call(route->session, &Backend::SetAccessLists, same);
  METASTORE_CO_CHECK(statuses);
  const absl::Status& status = statuses->front();
  if (ErrorOf(status) == Error::kPermissionDenied) co_return false;
  if (ErrorOf(status) != Error::kNotFound) METASTORE_CO_CHECK(status);
  co_return true;
}

ListPtr ListRestorer::InterimOf(const ListPtr& own) const {
  if (identity_.MayDoAll(*own)) return own;
  auto interim = std::make_shared<AccessList>(*own);
  interim->insert(interim->end(), logins().begin(), logins().end());
  return interim;
}

Future<void> ListRestorer::Finish(bool resumable) {
  absl::Status status;
  const Write remove = Write::Delete(kNotePath);
  const bool notes = resumable && !resuming() && !owed_.empty() && !logins().empty();
  if (notes) {
    Write put = Write::Put(kNotePath, std::to_string(fingerprint_));
    put.if_absent = true;
    put.access_list = std::make_shared<AccessList>(logins());
    status = co_await CommitToNote(remove);
    if (status.ok()) status = co_await CommitToNote(put);
    METASTORE_CO_CHECK(status);
  }
  while (!owed_.empty()) {
    const auto first = owed_.end() - std::min<std::ptrdiff_t>(std::ssize(owed_), kListsAtOnce);
    std::vector<AccessChange> some(first, owed_.end());
    owed_.erase(first, owed_.end());
    // The root comes last, since its own list may keep the restorer from opening the store.
    std::ranges::reverse(some);
    const absl::Status set = co_await Set(std::move(some));
    status.Update(set);
    if (!set.ok() && ErrorOf(set) != Error::kPermissionDenied) break;
  }
  if (status.ok() && (notes || found_note_)) status = co_await CommitToNote(remove);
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
