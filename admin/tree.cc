#include "admin/tree.h"

#include <fmt/core.h>
#include <xxhash.h>

#include "core/path.h"
#include "core/retrying.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

// What one scan gathers. The scan shares it, since it may run on after its caller has given up.
class TreeBuilder {
 public:
  TreeBuilder(EventLoop& loop, std::string root) : root_(std::move(root)), progress_(loop) {
    if (!IsPrivate(root_)) skip_.emplace_back(kPrivateRoot);
  }

  static Future<RecordTree> Run(std::shared_ptr<TreeBuilder> self, std::shared_ptr<Session> session,
                                Duration patience) {
    ScanOptions options;
    // Only a census goes on past a record that it may not read. Elsewhere it is just slower.
    options.census = session->traits().access_lists;
    options.skip = self->skip_;
    const PageHandler take = [self](std::vector<Entry> page) { return self->Take(page); };
    session->Scan(self->root_, options, take).OnReady([self](const absl::Status& status) {
      if (!self->outcome_) self->outcome_ = status;
      self->progress_.Notify();
    });
    while (!self->outcome_) {
      const absl::Status woken = co_await self->progress_.Wait(session->loop().Now() + patience);
      if (woken.ok()) continue;
      self->outcome_ =
          MakeError(Error::kTimeout,
                    fmt::format("{} sent nothing more of {} for {}", session->url().ToString(),
                                Quote(self->root_), FormatDuration(patience)));
    }
    // Where rights cover ranges of keys, a range is refused whole.
    if (ErrorOf(*self->outcome_) == Error::kPermissionDenied) {
      self->NodeAt(self->root_).unreadable = true;
    } else {
      METASTORE_CO_CHECK(*self->outcome_);
    }
    co_return std::move(self->tree_);
  }

 private:
  Future<void> Take(std::vector<Entry>& page) {
    if (outcome_) return Future<void>::Ready(*outcome_);
    for (Entry& entry : page) {
      if (!Belongs(entry.path)) continue;
      TreeNode& node = NodeAt(entry.path);
      const std::size_t children = node.children;
      if (!entry.unreadable && entry.path != "/") node = NodeOf(std::move(entry.record));
      node.children = children;
      node.unreadable = entry.unreadable;
      node.next_sequence = entry.next_sequence;
    }
    progress_.Notify();
    return Succeeded();
  }

  bool Belongs(std::string_view path) const {
    return path.starts_with('/') && IsWithin(path, root_) && (skip_.empty() || !IsPrivate(path));
  }

  // Adds the node and its ancestors, if they are new.
  TreeNode& NodeAt(const std::string& path) {
    auto [entry, added] = tree_.try_emplace(path);
    TreeNode& node = entry->second;
    while (added && entry->first != root_) {
      std::tie(entry, added) = tree_.try_emplace(std::string(ParentOf(entry->first)));
      ++entry->second.children;
    }
    return node;
  }

  const std::string root_;
  std::vector<std::string> skip_;
  RecordTree tree_;
  Signal progress_;
  std::optional<absl::Status> outcome_;
};

Future<std::vector<std::string>> AskRestricted(std::shared_ptr<StoreCore> core,
                                               std::vector<std::string> paths) {
  const auto route = co_await core->CurrentRoute();
  METASTORE_CO_CHECK(route);
  co_return co_await retrying::Call(route->session, &Backend::Restricted, paths);
}

}  // namespace

TreeNode NodeOf(Record record) {
  TreeNode node;
  node.stat = record.stat;
  node.size = record.value.size();
  if (node.size != 0) {
    const XXH128_hash_t hash = XXH3_128bits(record.value.data(), node.size);
    node.digest = {hash.low64, hash.high64};
  }
  if (record.stat.ephemeral) node.value = std::move(record.value);
  return node;
}

Future<RecordTree> ScanTree(std::shared_ptr<StoreCore> core, std::string root) {
  constexpr int kMostScans = 3;
  for (int scans = 1;; ++scans) {
    const auto route = co_await core->CurrentRoute();
    METASTORE_CO_CHECK(route);
    const auto builder = std::make_shared<TreeBuilder>(*core->loop(), root);
    auto tree = co_await TreeBuilder::Run(builder, route->session, core->options().timeout);
    absl::Status status = tree.status();
    if (status.ok() && route->confirm) status = co_await route->confirm();
    // A login that may not read the control records reads the store where it is, as Get does.
    if (tree.ok() && ErrorOf(status) == Error::kPermissionDenied) status = absl::OkStatus();
    // The session was lost, or the store has moved.
    if (IsTransient(status) && scans < kMostScans) {
      status = co_await core->Sleep(kRequestRetry.longest);
      if (status.ok()) continue;
    }
    METASTORE_CO_CHECK(status);
    // As the store does to all that it reads.
    for (auto& [path, node] : *tree) {
      if (!node.stat) continue;
      node.stat->version = Version(node.stat->version.number(), route->epoch);
      node.stat->revision |= std::int64_t{route->epoch} << kRevisionBits;
    }
    co_return std::move(tree);
  }
}

Future<RecordTree> ReadTree(const Store& store, std::string root) {
  const auto& core = StoreAccess::CoreOf(store);
  return core->Run([core, root = std::move(root)] { return ScanTree(core, root); });
}

std::vector<std::string> UnreadableIn(const RecordTree& tree) {
  std::vector<std::string> paths;
  for (const auto& [path, node] : tree) {
    if (node.unreadable) paths.push_back(path);
  }
  return paths;
}

Future<std::vector<std::string>> FindRestricted(const Store& store,
                                                std::vector<std::string> paths) {
  const auto& core = StoreAccess::CoreOf(store);
  return core->Run([core, paths = std::move(paths)] { return AskRestricted(core, paths); });
}

}  // namespace metastore::internal
