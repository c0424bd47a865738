// Takes a seal back.
//
// A saved list is given only to a record whose list still names the key. So a record that was saved
// but never sealed, or that has been replaced since, stays as it is. A record can be on several
// pages if a seal was interrupted. The last of them has the list that the seal replaced, so pages
// are undone from the last to the first.
#include <set>

#include "core/path.h"
#include "migration/seal/key_holder.h"
#include "migration/seal/seal.h"

namespace metastore::internal {
namespace seal {
namespace {

// Gives whether the page is done with. `stuck` has the records whose lists the store has refused.
Future<bool> UndoPage(const KeyHolder& holder, const SavedLists& page, std::set<std::string>& stuck,
                      SealReport& report) {
  std::vector<std::string> paths;
  std::vector<ListPtr> former;
  bool done = true;
  for (const SavedLists::Group& group : page.groups()) {
    const ListPtr list = std::make_shared<AccessList>(group.list);
    for (const std::string& path : group.paths) {
      if (stuck.contains(path)) {
        done = false;
        continue;
      }
      paths.push_back(path);
      former.push_back(list);
    }
  }
  const auto present = co_await holder.GetLists(paths);
  METASTORE_CO_CHECK(present);
  std::vector<AccessChange> changes;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const Result<AccessList>& list = (*present)[i];
    // The key may see every list that names it.
    if (ErrorOf(list) == Error::kNotFound || ErrorOf(list) == Error::kPermissionDenied) continue;
    METASTORE_CO_CHECK(list);
    if (holder.Made(*list)) changes.push_back({paths[i], former[i]});
  }
  const auto statuses = co_await holder.SetLists(changes);
  METASTORE_CO_CHECK(statuses);
  for (std::size_t i = 0; i < changes.size(); ++i) {
    const absl::Status& status = (*statuses)[i];
    // A change that is denied was sent twice, and the first took the key's right away.
    if (status.ok() || ErrorOf(status) == Error::kPermissionDenied) {
      ++report.records;
    } else if (ErrorOf(status) != Error::kNotFound) {
      NoteFailure(report, changes[i].path, MessageOf(status));
      stuck.insert(changes[i].path);
      done = false;
    }
  }
  co_return done;
}

}  // namespace

Future<SealReport> Undo(const KeyHolder& holder) {
  SealReport report;
  std::set<std::string> stuck;
  auto numbers = co_await holder.Pages();
  METASTORE_CO_CHECK(numbers);
  for (; !numbers->empty(); numbers->pop_back()) {
    const std::string path = KeyHolder::PathOfPage(numbers->back());
    const auto record = co_await retrying::Read(holder.session(), path);
    METASTORE_CO_CHECK(record);
    if (!*record) continue;
    const absl::StatusOr<SavedLists> page = SavedLists::Parse((*record)->value);
    if (!page.ok()) {
      co_return Annotate(page.status(), "cannot read the access lists that are saved in " + path);
    }
    const auto done = co_await UndoPage(holder, *page, stuck, report);
    METASTORE_CO_CHECK(done);
    holder.LogProgress("unsealed", report);
    if (!*done) continue;
    const absl::Status deleted = co_await holder.Delete(path);
    METASTORE_CO_CHECK(deleted);
  }
  if (!stuck.empty()) co_return report;

  const absl::Status removed = co_await holder.Delete(kKeyPath);
  if (!removed.ok()) co_return Annotate(removed, std::string("cannot delete ") + kKeyPath);
  co_return report;
}

}  // namespace seal

Future<SealReport> UnsealStore(std::shared_ptr<Operator> op, Url url) {
  const auto plain = co_await op->Dial(url, /*read_only=*/true);
  METASTORE_CO_CHECK(plain);
  const SessionScope scope(*plain);
  seal::KeyHolder holder(op, *plain);
  Result<bool> sealed = false;
  if ((*plain)->traits().access_lists) sealed = co_await holder.Open(/*create=*/false);
  METASTORE_CO_CHECK(sealed);
  if (*sealed) co_return co_await seal::Undo(holder);
  SealReport report;
  report.notes.emplace_back("the store was not sealed");
  co_return report;
}

}  // namespace metastore::internal
