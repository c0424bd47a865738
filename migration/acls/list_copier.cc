#include "migration/acls/list_copier.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/path.h"
#include "core/retrying.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

bool IsPersistent(const std::optional<Record>& record) { return record && !record->stat.ephemeral; }

absl::Status AsError(std::string_view path, const Obstacle& obstacle) {
  return MakeError(Error::kMigrationFailed,
                   fmt::format("{}: {}; {}", Quote(path), obstacle.fault, obstacle.remedy));
}

}  // namespace

Future<void> ListCopier::KnowIdentity() {
  if (identity_) co_return absl::OkStatus();
  const auto identity = co_await FindIdentity(target_);
  if (identity.ok()) identity_ = *identity;
  co_return identity.status();
}

std::optional<Obstacle> ListCopier::ObstacleOf(const Result<AccessList>& list) const {
  if (!list.ok()) {
    return Obstacle{"the coordinator may not read all of its access list",
                    "use a login with the admin right there, or pass --drop-acls"};
  }
  if (identity_->MayDoAll(*list)) return std::nullopt;
  return Obstacle{"its access list would not let the coordinator keep the copy up to date",
                  "use a login for the target that has every right in that list or is an "
                  "administrator there, or pass --drop-acls"};
}

Future<void> ListCopier::CopyOwnList() {
  const std::string root(kPrivateRoot);
  const auto original = co_await ReadList(source_, root);
  if (ErrorOf(original) == Error::kPermissionDenied) co_return absl::OkStatus();
  if (!original.ok() || *original == *OpenList()) co_return original.status();
  const auto present = co_await ReadList(target_, root);
  if (ErrorOf(present) == Error::kPermissionDenied) co_return absl::OkStatus();
  if (!present.ok() || *present != *OpenList()) co_return present.status();
  const absl::Status known = co_await KnowIdentity();
  if (!known.ok() || !identity_->MayDoAll(*original)) co_return known;
  auto changes = co_await ChangesToOwnRecords(target_, std::make_shared<AccessList>(*original));
  METASTORE_CO_CHECK(changes);
  co_return co_await Mend(*std::move(changes));
}

Future<void> ListCopier::Vet(std::vector<std::string> paths, ObstacleHandler handler) {
  const absl::Status known = co_await KnowIdentity();
  METASTORE_CO_CHECK(known);
  auto lists = co_await retrying::Call(source_, &Backend::GetAccessLists, paths);
  METASTORE_CO_CHECK(lists);
  // Neighbours mostly share their list, which is then tried once.
  std::vector<ListPtr> distinct;
  std::vector<std::size_t> first_users;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    Result<AccessList>& list = (*lists)[i];
    if (ErrorOf(list) == Error::kNotFound) continue;
    if (const auto obstacle = ObstacleOf(list)) {
      handler(paths[i], *obstacle);
      continue;
    }
    if (paths[i] == "/") {
      const auto present = co_await ReadList(target_, paths[i]);
      if (ErrorOf(present) != Error::kPermissionDenied) METASTORE_CO_CHECK(present);
      if (!present.ok() || (*present != *OpenList() && !SameList(*present, *list))) {
        handler(paths[i], {"the target's root has another access list of its own",
                           "make the two equal, or pass --exclude / to keep the target's"});
      }
    }
    if (!distinct.empty() && *distinct.back() == *list) continue;
    distinct.push_back(std::make_shared<AccessList>(*std::move(list)));
    first_users.push_back(i);
  }
  const auto answers = co_await TryLists(target_, std::move(distinct));
  METASTORE_CO_CHECK(answers);
  for (std::size_t i = 0; i < first_users.size(); ++i) {
    if ((*answers)[i].ok()) continue;
    handler(paths[first_users[i]], {"the target refuses its access list",
                                    "set its servers up like the source's, or pass --drop-acls"});
  }
  co_return absl::OkStatus();
}

Future<std::vector<ListCopier::Alignment>> ListCopier::Align(const std::vector<std::string>* paths,
                                                             Records* sources,
                                                             const Records* targets) {
  std::vector<std::size_t> places;
  std::vector<std::string> originals;
  for (std::size_t i = 0; i < paths->size(); ++i) {
    if (!IsPersistent((*sources)[i])) continue;
    places.push_back(i);
    originals.push_back((*paths)[i]);
  }
  auto found = co_await retrying::Call(source_, &Backend::GetAccessLists, originals);
  METASTORE_CO_CHECK(found);
  // A record that was deleted and made again has a list of its own, which is not for the old value.
  const auto later = co_await retrying::ReadAll(source_, originals);
  METASTORE_CO_CHECK(later);
  auto again = later->begin();
  std::vector<Alignment> alignments(paths->size());
  std::vector<std::size_t> outdated;
  std::vector<std::string> outdated_paths;
  std::vector<AccessChange> wanted;
  auto next = found->begin();
  for (const std::size_t i : places) {
    Result<AccessList>& list = *next++;
    const std::optional<Record>& now = *again++;
    if (ErrorOf(list) == Error::kNotFound || !now ||
        now->stat.created != (*sources)[i]->stat.created) {
      (*sources)[i].reset();
      continue;
    }
    if (const auto obstacle = ObstacleOf(list)) co_return AsError((*paths)[i], *obstacle);
    alignments[i].list = std::make_shared<AccessList>(*std::move(list));
    const std::optional<Record>& copy = (*targets)[i];
    if (!IsPersistent(copy)) continue;
    if (copy->value.empty() || copy->value == (*sources)[i]->value) {
      wanted.push_back({(*paths)[i], alignments[i].list});
    } else {
      outdated.push_back(i);
      outdated_paths.push_back((*paths)[i]);
    }
  }
  const auto present = co_await retrying::Call(target_, &Backend::GetAccessLists, outdated_paths);
  METASTORE_CO_CHECK(present);
  for (std::size_t i = 0; i < outdated.size(); ++i) {
    const Result<AccessList>& list = (*present)[i];
    Alignment& alignment = alignments[outdated[i]];
    alignment.blank_first = !list.ok() || AdmitsNewReaders(*list, *alignment.list);
    if (alignment.blank_first || SameList(*list, *alignment.list)) continue;
    wanted.push_back({outdated_paths[i], alignment.list});
  }
  const absl::Status mended = co_await Mend(std::move(wanted));
  METASTORE_CO_CHECK(mended);
  co_return alignments;
}

Future<void> ListCopier::AlignRoot() {
  const std::string root = "/";
  const auto list = co_await ReadList(source_, root);
  if (ErrorOf(list) != Error::kPermissionDenied) METASTORE_CO_CHECK(list);
  if (const auto obstacle = ObstacleOf(list)) co_return AsError(root, *obstacle);
  if (*list == *OpenList()) co_return absl::OkStatus();
  std::vector<AccessChange> wanted;
  wanted.push_back({root, std::make_shared<AccessList>(*list)});
  co_return co_await Mend(std::move(wanted));
}

Future<void> ListCopier::Compare(std::vector<std::string> paths) {
  const auto originals = co_await retrying::Call(source_, &Backend::GetAccessLists, paths);
  METASTORE_CO_CHECK(originals);
  const auto copies = co_await retrying::Call(target_, &Backend::GetAccessLists, paths);
  METASTORE_CO_CHECK(copies);
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const Result<AccessList>& original = (*originals)[i];
    const Result<AccessList>& copy = (*copies)[i];
    if (ErrorOf(original) == Error::kNotFound || ErrorOf(copy) == Error::kNotFound) continue;
    if (!original.ok()) co_return AsError(paths[i], *ObstacleOf(original));
    if (copy.ok() && SameList(*original, *copy)) continue;
    co_return AsError(paths[i], {"its copy has another access list, or one that is hidden",
                                 "change no lists during the move, and start again"});
  }
  co_return absl::OkStatus();
}

// Sets those of the lists that the target does not have already.
Future<void> ListCopier::Mend(std::vector<AccessChange> wanted) {
  std::vector<std::string> paths;
  paths.reserve(wanted.size());
  for (const AccessChange& change : wanted) paths.push_back(change.path);
  const auto present = co_await retrying::Call(target_, &Backend::GetAccessLists, paths);
  METASTORE_CO_CHECK(present);
  std::vector<AccessChange> changes;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const Result<AccessList>& list = (*present)[i];
    if (!list.ok() || !SameList(*list, *wanted[i].list)) changes.push_back(std::move(wanted[i]));
  }
  const auto statuses = co_await retrying::Call(target_, &Backend::SetAccessLists, changes);
  METASTORE_CO_CHECK(statuses);
  for (std::size_t i = 0; i < changes.size(); ++i) {
    const absl::Status& status = (*statuses)[i];
    if (status.ok() || ErrorOf(status) == Error::kNotFound) continue;
    co_return Annotate(status, fmt::format("cannot set the access list of {} in the target",
                                           Quote(changes[i].path)));
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal
