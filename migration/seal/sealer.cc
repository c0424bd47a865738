#include "migration/seal/sealer.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/path.h"
#include "core/text.h"
#include "migration/roots.h"

namespace metastore::internal::seal {
namespace {

constexpr std::string_view kMayNotAdminister =
    "this login may not change its access list; use one that has the admin right there";

bool MayAdminister(const AccessList& list, const AccessList& logins) {
  return (RightsOf(list, logins) & AccessEntry::kAdmin) != 0;
}

}  // namespace

Sealer::Sealer(const KeyHolder& holder, Identity identity, Control control)
    : holder_(holder),
      identity_(std::move(identity)),
      control_(std::move(control)),
      exclusions_(control_.flag.excluded) {
  report_.excluded = control_.flag.excluded;
  skipped_ = control_.flag.excluded;
  std::erase(skipped_, "/");
  skipped_.emplace_back(kKeyPath);
  skipped_.emplace_back(kSealClaimPath);
}

Future<void> Sealer::Survey() {
  const std::string key = kKeyPath;
  const auto readers = co_await ReadList(holder_.session(), key);
  METASTORE_CO_CHECK(readers);
  for (const AccessEntry& reader : *readers) {
    if (!holder_.Made(AccessList(1, reader))) readers_.push_back(reader);
  }
  const auto pages = co_await holder_.Pages();
  METASTORE_CO_CHECK(pages);
  next_page_ = pages->empty() ? 0 : pages->back() + 1;
  const absl::Status found = co_await FindOpenParents();
  METASTORE_CO_CHECK(found);
  co_return co_await FindLiveRoots();
}

// The right to create and delete a record is its parent's, and covers all of that parent's
// children.
Future<void> Sealer::FindOpenParents() {
  for (const std::string& name : control_.flag.excluded) {
    if (name == "/" || !ValidatePath(name).ok() || *exclusions_.Find(name) != name) continue;
    const auto record = co_await retrying::Read(holder_.session(), name);
    if (ErrorOf(record) == Error::kPermissionDenied) continue;
    METASTORE_CO_CHECK(record);
    if (*record && (*record)->stat.ephemeral) open_parents_.emplace(ParentOf(name), name);
    if (*record || name.find("\\x") != std::string::npos) continue;
    report_.notes.push_back(name + " is excluded but does not exist, and can no longer be created");
  }
  co_return absl::OkStatus();
}

// A move may have led into a fresh root inside this one. Its marker is then newer than our flag.
Future<void> Sealer::FindLiveRoots() {
  std::vector<std::string> roots;
  const PageHandler look = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      const auto root = InnerRootOf(entry.path);
      if (!root || entry.path.substr(root->size()) != kMarkerPath) continue;
      if (entry.record.stat.revision < control_.flag_record->stat.revision) continue;
      const absl::StatusOr<Marker> marker = Marker::Parse(entry.record.value);
      if (!marker.ok() || marker->state != Marker::State::kVacant) roots.emplace_back(*root);
    }
    return Succeeded();
  };
  const absl::Status scanned = co_await holder_.session()->Scan("/", Census(), look);
  METASTORE_CO_CHECK(scanned);
  for (std::string& root : roots) {
    report_.notes.push_back(Printable(root) + " stays open: a store has moved there since");
    skipped_.push_back(std::move(root));
  }
  co_return absl::OkStatus();
}

ScanOptions Sealer::Census() const {
  ScanOptions options;
  options.census = true;
  options.skip = skipped_;
  return options;
}

Future<bool> Sealer::Pass(std::string root) {
  const std::uint64_t before = report_.records;
  report_.failures.clear();
  for (const auto& [parent, child] : open_parents_) {
    NoteFailure(report_, parent,
                fmt::format("its children can still be created and deleted, since the excluded "
                            "record {} is ephemeral; seal again once its owner has left for good",
                            child));
  }
  // A scan gives neither of these for sure.
  std::vector<std::string> unlisted(1, root == "/" ? root : kStampsParent);
  absl::Status status = co_await SealTogether(unlisted);
  METASTORE_CO_CHECK(status);
  const PageHandler seal = [this](std::vector<Entry> page) { return SealPage(std::move(page)); };
  status = co_await holder_.session()->Scan(root, Census(), seal);
  METASTORE_CO_CHECK(status);
  co_return report_.records != before;
}

// Elsewhere Pulsar's flag may be absent, and whoever created it would redirect every client.
bool Sealer::ForwardsPulsar() const { return control_.flag_path == kPulsarFlagPath; }

// A writer creates a record below one of these before it reads the flag that forwards it.
bool Sealer::TakesRegistrations(std::string_view path) const {
  return path.ends_with(kMembersPath) || (ForwardsPulsar() && path == kPulsarParticipants);
}

bool Sealer::Leaves(const Entry& entry) const {
  // One that may not be read does not show that it is ephemeral.
  const bool passing = entry.record.stat.ephemeral || entry.unreadable;
  if (passing && TakesRegistrations(ParentOf(entry.path))) return true;
  if (entry.path == "/") return !entry.unreadable;
  return exclusions_.Find(entry.path) != nullptr;
}

// A scan gives each parent before its children.
Future<void> Sealer::SealPage(std::vector<Entry> page) {
  const std::uint64_t before = report_.records;
  std::vector<std::vector<std::string>> waves;
  std::map<std::string_view, std::size_t> wave_of;
  for (const Entry& entry : page) {
    if (Leaves(entry)) continue;
    if (entry.unreadable) {
      NoteFailure(report_, entry.path,
                  "this login may not read it, so whatever lies below it is not sealed; use one "
                  "that may");
    }
    const auto parent = wave_of.find(ParentOf(entry.path));
    const std::size_t wave = parent == wave_of.end() ? 0 : parent->second + 1;
    wave_of.emplace(entry.path, wave);
    if (wave == waves.size()) waves.emplace_back();
    waves[wave].push_back(entry.path);
  }
  for (std::vector<std::string>& wave : waves) {
    const absl::Status sealed = co_await SealTogether(std::move(wave));
    METASTORE_CO_CHECK(sealed);
  }
  if (report_.records != before) holder_.LogProgress("sealed", report_);
  co_return absl::OkStatus();
}

Future<void> Sealer::SealTogether(std::vector<std::string> paths) {
  const auto lists = co_await holder_.GetLists(paths);
  METASTORE_CO_CHECK(lists);
  std::vector<AccessChange> changes;
  std::vector<SavedLists> pages;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const std::string& path = paths[i];
    const Result<AccessList>& list = (*lists)[i];
    if (!list.ok()) {
      const bool denied = ErrorOf(list) == Error::kPermissionDenied;
      if (ErrorOf(list) == Error::kNotFound) continue;
      NoteFailure(report_, path,
                  denied ? std::string(kMayNotAdminister) : MessageOf(list.status()));
      continue;
    }
    const bool saved = holder_.Made(*list);
    AccessList sealed = Sealed(path, *list);
    // A list that lets no one change anything is as good as sealed.
    const auto only_reads = [](const AccessEntry& entry) {
      return (entry.permissions & AccessEntry::kAll & ~AccessEntry::kRead) == 0;
    };
    if (SameList(sealed, *list) || std::ranges::all_of(*list, only_reads)) continue;
    if (const std::string_view obstacle = saved ? "" : ObstacleOf(path, *list); !obstacle.empty()) {
      NoteFailure(report_, path, obstacle);
      continue;
    }
    changes.push_back({path, std::make_shared<AccessList>(std::move(sealed))});
    if (saved) continue;
    if (pages.empty() || pages.back().full()) pages.emplace_back();
    pages.back().Add(path, *list);
  }
  for (SavedLists& page : pages) {
    const absl::Status status = co_await Save(std::move(page));
    METASTORE_CO_CHECK(status);
  }
  const auto statuses = co_await holder_.SetLists(changes);
  METASTORE_CO_CHECK(statuses);
  for (std::size_t i = 0; i < changes.size(); ++i) {
    const absl::Status& status = (*statuses)[i];
    if (status.ok()) {
      ++report_.records;
    } else if (ErrorOf(status) == Error::kPermissionDenied) {
      NoteFailure(report_, changes[i].path, kMayNotAdminister);
    } else if (ErrorOf(status) != Error::kNotFound) {
      NoteFailure(report_, changes[i].path, MessageOf(status));
    }
  }
  co_return absl::OkStatus();
}

std::string_view Sealer::ObstacleOf(const std::string& path, const AccessList& list) const {
  // Only the store knows this client's address, so an entry that names one is worth a try.
  const auto by_address = [](const AccessEntry& entry) {
    return entry.scheme == "ip" && (entry.permissions & AccessEntry::kAdmin) != 0;
  };
  if (!identity_.exempt && !MayAdminister(list, identity_.logins) &&
      std::ranges::none_of(list, by_address)) {
    return kMayNotAdminister;
  }
  // Whoever can read the key can administer each sealed record, and so read it.
  const auto gains_nothing = [&](const AccessEntry& reader) {
    const auto is_reader = [&](const AccessEntry& login) {
      return login.scheme == reader.scheme && login.id == reader.id;
    };
    return std::ranges::any_of(identity_.logins, is_reader) ||
           MayAdminister(list, AccessList(1, reader));
  };
  if (!std::ranges::all_of(readers_, gains_nothing)) {
    const bool anonymous = RightsOf(readers_, AccessList()) != 0;
    if (anonymous && std::ranges::any_of(list, by_address)) {
      return "it admits only some addresses, but anyone may read the key of a seal that has no "
             "login; undo the seal, and make it again with any username and password";
    }
    return "sealing it would give its admin right to those who may read the seal's key; undo the "
           "seal, and make it again under a login that may administer this record";
  }
  return SavedLists::CanHold(path, list) ? "" : "its name or its access list is too long to save";
}

std::int32_t Sealer::RightsKeptAt(std::string_view path) const {
  std::int32_t kept = AccessEntry::kRead;
  if (TakesRegistrations(path)) kept |= AccessEntry::kCreate;
  // The server removes Pulsar's parent of participants when it is empty, and a broker makes it
  // anew.
  if (ForwardsPulsar() && path == kPulsarRoot) kept |= AccessEntry::kCreate;
  if ((ForwardsPulsar() && path == kPulsarParticipants) || open_parents_.contains(path)) {
    kept |= AccessEntry::kCreate | AccessEntry::kDelete;
  }
  if (path == "/" && exclusions_.Find(path) != nullptr) kept |= AccessEntry::kWrite;
  return kept;
}

AccessList Sealer::Sealed(std::string_view path, const AccessList& list) const {
  const std::int32_t kept = RightsKeptAt(path);
  AccessList sealed;
  for (AccessEntry entry : list) {
    entry.permissions &= kept;
    if (entry.permissions == 0 || holder_.Made(AccessList(1, entry))) continue;
    // The store drops an entry that repeats another.
    if (std::ranges::find(sealed, entry) == sealed.end()) sealed.push_back(std::move(entry));
  }
  sealed.push_back(holder_.holder());
  sealed.back().permissions = IsPrivate(path) ? AccessEntry::kAll : AccessEntry::kAdmin;
  return sealed;
}

Future<void> Sealer::Save(SavedLists page) {
  const auto is_open = [](const SavedLists::Group& group) { return group.list == *OpenList(); };
  Write put = Write::Put(KeyHolder::PathOfPage(next_page_++), page.Serialize());
  // Other lists may hold the hashes of passwords. A page without any need not stop a tool that
  // walks the tree.
  put.access_list =
      holder_.ListWith(std::ranges::all_of(page.groups(), is_open) ? readers_ : AccessList());
  const auto written = co_await Swap(holder_.session(), std::nullopt, put);
  if (!written.ok()) co_return Annotate(written.status(), "cannot save the present access lists");
  co_return absl::OkStatus();
}

}  // namespace metastore::internal::seal
