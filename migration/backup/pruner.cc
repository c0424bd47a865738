#include "migration/backup/pruner.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/path.h"
#include "core/text.h"
#include "migration/control.h"
#include "migration/roots.h"

namespace metastore::internal::backup {
namespace {

constexpr std::size_t kDeletesAtOnce = 2000;

std::size_t HashOf(std::string_view path) { return std::hash<std::string_view>()(path); }

}  // namespace

void Pruner::Keep(std::string_view path) {
  dumped_.insert(HashOf(path));
  KeepParentsOf(path);
}

void Pruner::KeepParentsOf(std::string_view path) {
  do {
    path = ParentOf(path);
  } while (path != "/" && parents_.insert(HashOf(path)).second);
}

bool Pruner::IsKeptParent(const std::string& path) const {
  return path == "/" || parents_.contains(HashOf(path));
}

Future<void> Pruner::Survey(std::string root, Exclusions spared, bool sees_all_keys) {
  const auto route = co_await core_.CurrentRoute();
  METASTORE_CO_CHECK(route);
  bool has_root = false;
  const PageHandler take = [&](std::vector<Entry> page) {
    absl::Status status;
    for (Entry& entry : page) {
      has_root = has_root || entry.path == "/";
      const bool unseen = !sees_all_keys && (entry.path == "/" || !ValidatePath(entry.path).ok());
      status.Update(Note(entry, unseen || spared.Find(entry.path) != nullptr, route->epoch));
    }
    return Future<void>::Ready(status);
  };
  ScanOptions options;
  options.census = true;
  absl::Status status = co_await route->session->Scan(root, options, take);
  METASTORE_CO_CHECK(status);
  if (root == "/" && !has_root) {
    const auto found = co_await retrying::Read(route->session, root);
    METASTORE_CO_CHECK(found);
    std::vector<Entry> page(*found ? 1 : 0);
    for (Entry& entry : page) entry.path = root, entry.record = **found;
    status = co_await take(std::move(page));
  }
  std::erase_if(surplus_, [this](const Surplus& record) {
    return !record.has_value && IsKeptParent(record.path);
  });
  std::ranges::sort(surplus_, {}, &Surplus::depth);
  co_return status;
}

absl::Status Pruner::Note(Entry& entry, bool spared, std::uint32_t epoch) {
  if (dumped_.contains(HashOf(entry.path))) return absl::OkStatus();
  // The library's own records stay, and so do those of a root inside this one.
  if (spared || entry.record.stat.ephemeral || !IsData(entry.path) || InnerRootOf(entry.path)) {
    KeepParentsOf(entry.path);
    return absl::OkStatus();
  }
  if (entry.unreadable) {
    return MakeError(Error::kPermissionDenied,
                     fmt::format("cannot prune {}, which this client may not read; use a login "
                                 "that may, or --exclude it",
                                 Quote(entry.path)));
  }
  Surplus& record = surplus_.emplace_back();
  record.version = Version(entry.record.stat.version.number(), epoch);
  record.has_value = !entry.record.value.empty();
  record.depth = std::ranges::count(entry.path, '/');
  record.path = std::move(entry.path);
  return absl::OkStatus();
}

// The records of one step are equally deep, so none has to wait for another.
Future<std::vector<std::string>> Pruner::Step() {
  std::vector<std::string> paths;
  std::vector<Future<Written>> writes;
  const std::ptrdiff_t depth = surplus_.back().depth;
  while (!surplus_.empty() && surplus_.back().depth == depth && paths.size() < kDeletesAtOnce) {
    const std::string& path = paths.emplace_back(std::move(surplus_.back().path));
    Write write = IsKeptParent(path) ? Write::Put(path, "") : Write::Delete(path);
    write.if_version = surplus_.back().version;
    writes.push_back(core_.Submit(WriteCall(std::move(write))));
    surplus_.pop_back();
  }
  for (std::size_t i = 0; i < writes.size(); ++i) {
    const auto written = co_await std::move(writes[i]);
    if (written.ok() || ErrorOf(written) == Error::kNotFound) continue;
    co_return Annotate(written.status(), "cannot prune " + Quote(paths[i]));
  }
  co_return paths;
}

}  // namespace metastore::internal::backup
