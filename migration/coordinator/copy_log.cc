#include "migration/coordinator/copy_log.h"

#include <xxhash.h>

#include "core/path.h"
#include "migration/versions.h"

namespace metastore::internal {
namespace {

std::uint64_t FingerprintOf(std::string_view path, std::string_view value) {
  return XXH3_64bits_withSeed(value.data(), value.size(), KeyOf(path));
}

}  // namespace

Future<ListPtr> ListOfOwnLogins(std::shared_ptr<Session> store) {
  if (!store->traits().access_lists) co_return ListPtr();
  const auto identity = co_await FindIdentity(store);
  METASTORE_CO_CHECK(identity);
  if (identity->logins.empty()) co_return ListPtr();
  co_return ListPtr(std::make_shared<AccessList>(identity->logins));
}

Future<void> CopyLog::Load() {
  const auto words = co_await LoadPages(store_, name_);
  if (!words.ok()) co_return Annotate(words.status(), "cannot read what earlier attempts copied");
  entries_.insert(words->begin(), words->end());
  co_return absl::OkStatus();
}

bool CopyLog::Has(std::string_view path, std::string_view value) const {
  return entries_.contains(FingerprintOf(path, value));
}

void CopyLog::Add(std::string_view path, std::string_view value) {
  const std::uint64_t entry = FingerprintOf(path, value);
  if (entries_.insert(entry).second) unsaved_.push_back(entry);
}

void CopyLog::Note(std::string_view path, std::string_view value) {
  Add(path, value);
  for (; path.starts_with('/') && path != "/"; path = ParentOf(path)) Add(path, "");
}

Future<void> CopyLog::Save(std::optional<Guard> guard) {
  if (unsaved_.empty()) co_return absl::OkStatus();
  // With a fingerprint, a reader could test guesses at a protected value.
  if (!access_list_) {
    const auto own = co_await ListOfOwnLogins(store_);
    METASTORE_CO_CHECK(own);
    access_list_ = *own;
  }
  const std::ptrdiff_t count = std::ssize(unsaved_);
  Future<void> saving = SavePages(store_, name_, unsaved_, guard, *access_list_);
  const absl::Status saved = co_await saving;
  if (saved.ok()) unsaved_.erase(unsaved_.begin(), unsaved_.begin() + count);
  co_return saved;
}

}  // namespace metastore::internal
