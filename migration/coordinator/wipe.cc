#include "migration/coordinator/wipe.h"

#include <algorithm>
#include <array>
#include <map>

#include "core/path.h"
#include "core/text.h"
#include "migration/coordinator/copier.h"

namespace metastore::internal {
namespace {

constexpr int kMostWipes = 5;
constexpr std::size_t kWritesAtOnce = 5000;

// The library's notes on locks, which speak of records and sessions that are gone.
constexpr std::array<std::string_view, 3> kLockNotes = {
    "/.metastore/holders-", "/.metastore/evict-", "/.metastore/queues/"};

// One scan of the store, and the writes that it calls for.
class Pass {
 public:
  Pass(OldStoreRules* rules, const Selection* selection) : rules_(rules), selection_(selection) {
    for (const std::string& name : selection->exclusions().names()) AddParents(name, staying_);
  }

  absl::Status Take(Entry entry) {
    if (entry.path == "/" || !Wipes(entry.path)) return absl::OkStatus();
    if (rules_ != nullptr) {
      const Stat& stat = entry.record.stat;
      // A scan also gives a counter whose parent is only implied.
      if (stat.revision == 0 && entry.next_sequence != 0) return absl::OkStatus();
      // The pass before may have emptied it.
      const bool blank =
          entry.record.value.empty() && !stat.ephemeral && rules_->emptied.contains(entry.path);
      if (rules_->vet && !blank) {
        if (absl::Status ours = rules_->vet(entry); !ours.ok()) return ours;
      }
      // No copy is unreadable, or has such a name.
      const bool foreign = entry.unreadable || !ValidatePath(entry.path).ok() ||
                           (rules_->is_foreign && rules_->is_foreign(entry));
      if (foreign || KeepsList(entry)) {
        staying_.insert(entry.path);
        AddParents(entry.path, staying_);
      }
      if (foreign) return absl::OkStatus();
    }
    const auto depth = std::ranges::count(entry.path, '/');
    levels_[depth].push_back(
        {std::move(entry.path), entry.record.stat.version, entry.record.value.empty()});
    return absl::OkStatus();
  }

  // Gives whether there was anything to do.
  Future<bool> Apply(std::shared_ptr<Session> target, std::optional<Guard> guard,
                     Checkpoint checkpoint) {
    std::uint64_t done = 0;
    for (auto& level : levels_) {
      while (!level.second.empty()) {
        std::vector<Write> writes = TakeWrites(level.second, guard);
        const auto outcomes = co_await retrying::CommitAll(target, writes);
        METASTORE_CO_CHECK(outcomes);
        for (std::size_t i = 0; i < writes.size(); ++i) {
          const absl::Status& status = (*outcomes)[i].status();
          if (status.ok() || NeedsAnotherLook(status) || ErrorOf(status) == Error::kNotEmpty) {
            continue;
          }
          co_return Annotate(status, "cannot clear " + Quote(writes[i].path) + " in the target");
        }
        const absl::Status go_on = checkpoint(Activity::kCleaningUp, done += writes.size());
        METASTORE_CO_CHECK(go_on);
      }
    }
    co_return done != 0;
  }

 private:
  struct Found {
    std::string path;
    Version version;
    bool empty = false;
  };

  bool Wipes(std::string_view path) const {
    if (IsData(path)) return selection_->exclusions().Find(path) == nullptr;
    const auto begins = [path](std::string_view prefix) { return path.starts_with(prefix); };
    return IsWithin(path, kVersionsPath) ||
           (rules_ != nullptr && std::ranges::any_of(kLockNotes, begins));
  }

  // An empty control record of an inner root would be a damaged one.
  bool KeepsList(const Entry& entry) const {
    return (entry.restricted || rules_->keeps_open) && !entry.record.stat.ephemeral &&
           IsData(entry.path) && (!InnerRootOf(entry.path) || entry.path.ends_with(kPrivateRoot));
  }

  std::vector<Write> TakeWrites(std::vector<Found>& records, const std::optional<Guard>& guard) {
    std::vector<Write> writes;
    for (; !records.empty() && writes.size() < kWritesAtOnce; records.pop_back()) {
      Found& found = records.back();
      const bool stays = staying_.contains(found.path);
      if (stays && rules_ != nullptr) rules_->emptied.insert(found.path);
      if (stays && found.empty) continue;
      Write& write = writes.emplace_back(stays ? Write::Put(std::move(found.path), "")
                                               : Write::Delete(std::move(found.path)));
      // Where there is no guard, this keeps a write that lands late from a later attempt's copy.
      write.if_version = found.version;
      write.guard = guard;
    }
    return writes;
  }

  OldStoreRules* const rules_;
  const Selection* const selection_;
  // Records by their number of slashes, deepest first.
  std::map<std::ptrdiff_t, std::vector<Found>, std::greater<>> levels_;
  // Those that lose only their value.
  std::set<std::string, std::less<>> staying_;
};

}  // namespace

void AddParents(std::string_view path, std::set<std::string, std::less<>>& parents) {
  if (!path.starts_with('/')) return;
  do {
    path = ParentOf(path);
  } while (path != "/" && !path.empty() && parents.emplace(path).second);
}

Future<void> Wipe(std::shared_ptr<Session> target, std::optional<Guard> guard,
                  Checkpoint checkpoint, OldStoreRules* rules) {
  const Traits& traits = target->traits();
  Selection selection;
  ScanOptions options;
  if (rules != nullptr) {
    selection = SelectionAfter(rules->spared, traits, traits, /*pulsar=*/false);
    options.census = true;
    options.acls = traits.access_lists;
    options.skip = selection.skipped();
  }
  for (int passes = 0; passes < kMostWipes; ++passes) {
    Pass pass(rules, &selection);
    const PageHandler collect = [&](std::vector<Entry> page) {
      absl::Status status = checkpoint(Activity::kCleaningUp, 0);
      for (Entry& entry : page) {
        const auto root = rules != nullptr ? InnerRootOf(entry.path) : std::nullopt;
        if (root && ValidatePath(*root).ok() && selection.exclusions().Find(*root) == nullptr) {
          rules->inner_roots.try_emplace(std::string(*root));
        }
        status.Update(pass.Take(std::move(entry)));
      }
      return Future<void>::Ready(status);
    };
    const absl::Status scanned = co_await target->Scan("/", options, collect);
    if (IsTransient(scanned) && !target->ended()) continue;
    METASTORE_CO_CHECK(scanned);
    const auto wrote = co_await pass.Apply(target, guard, checkpoint);
    if (!wrote.ok() || !*wrote) co_return wrote.status();
  }
  co_return MakeError(Error::kNotEmpty, "records keep appearing in " + target->url().ToString());
}

}  // namespace metastore::internal
