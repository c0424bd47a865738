#include "backends/oxia/locator.h"

#include <fmt/core.h>

#include <utility>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::oxia {
namespace {

constexpr std::size_t kMaxPlainVersions = 100'000;
// A shard with a 65,536th of the hashes is missed with a chance of one in nine million.
constexpr int kMaxKeysToTry = 1 << 20;
constexpr std::string_view kBeforePartitionKey = "+=";

bool MayBePlaced(std::string_view key) {
  return !IsPrivate(key) && !key.starts_with(kScratchPrefix);
}

}  // namespace

// A split keeps a record in the half that its stored partition key hashes to, or its own key if it
// has none. For a placed record that would be neither half, and Oxia would drop it. So where the
// key that placed it is unknown, it gets another that leads to the same shard.
absl::StatusOr<std::optional<std::string>> PartitionKeyOf(const Item& item) {
  const std::string& label = item.meta.label;
  const std::size_t mark = label.find(kBeforePartitionKey);
  if (!item.meta.ephemeral && label.starts_with(kOurLabel) && mark != std::string::npos) {
    std::string key = label.substr(mark + kBeforePartitionKey.size());
    if (item.shard.Contains(HashOf(key))) return key;
  }
  if (!item.placed) return std::nullopt;
  for (int i = 0; i < kMaxKeysToTry; ++i) {
    std::string key = fmt::format("{}{}", kMadeUpKeyPrefix, i);
    if (item.shard.Contains(HashOf(key))) return key;
  }
  return MakeError(Error::kUnsupported,
                   fmt::format("found no partition key for the shard of {}; write it with the "
                               "client that placed it",
                               Quote(item.key)));
}

std::string LabelOf(std::string_view word, const Placement* placement) {
  if (placement != nullptr && placement->partition_key) {
    return fmt::format("{}{}{}", word, kBeforePartitionKey, *placement->partition_key);
  }
  return std::string(word) + (placement != nullptr && !placement->indexes.empty() ? "+" : "");
}

std::optional<std::uint32_t> RouteOf(const Placement* placement) {
  if (placement == nullptr || !placement->partition_key) return std::nullopt;
  return HashOf(*placement->partition_key);
}

bool IsPlain(const Item& item) {
  const std::string& label = item.meta.label;
  return !item.placed && !item.meta.ephemeral &&
         (label == kOurLabel || label == kImportedLabel || label == kImpliedLabel);
}

Future<std::vector<Found>> Locator::Find(std::vector<std::string> keys, GetOptions options) {
  std::vector<Lookup> lookups;
  lookups.reserve(keys.size());
  for (const std::string& key : keys) lookups.push_back({router_.IndexOf(key), key});
  auto found = co_await keys_.Read(std::move(lookups), options);

  std::vector<Lookup> elsewhere;
  std::vector<std::size_t> askers;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const Found& item = (*found)[i];
    if (item.ok() && *item && IsPlain(**item)) NotePlain(keys[i], (*item)->meta.version);
    if (!item.ok() || *item || !MayBePlaced(keys[i])) continue;
    const std::size_t home = router_.IndexOf(keys[i]);
    for (std::size_t shard = 0; shard < router_.shards().size(); ++shard) {
      if (shard == home) continue;
      elsewhere.push_back({shard, keys[i]});
      askers.push_back(i);
    }
  }
  if (elsewhere.empty()) co_return std::move(found);

  auto placed = co_await keys_.Read(std::move(elsewhere), options);
  for (std::size_t i = 0; i < askers.size(); ++i) {
    Found& item = (*found)[askers[i]];
    if (item.ok() && !*item) item = std::move((*placed)[i]);
  }
  co_return std::move(found);
}

Future<std::vector<Copies>> Locator::FindAll(std::vector<std::string> keys, GetOptions options) {
  std::vector<Lookup> lookups;
  std::vector<std::size_t> askers;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const std::size_t home = router_.IndexOf(keys[i]);
    lookups.push_back({home, keys[i]});
    const std::size_t shards = MayBePlaced(keys[i]) ? router_.shards().size() : 0;
    for (std::size_t shard = 0; shard < shards; ++shard) {
      if (shard != home) lookups.push_back({shard, keys[i]});
    }
    askers.resize(lookups.size(), i);
  }
  auto found = co_await keys_.Read(std::move(lookups), options);

  std::vector<Copies> all(keys.size(), std::vector<Item>());
  for (std::size_t i = 0; i < askers.size(); ++i) {
    Found& item = (*found)[i];
    Copies& copies = all[askers[i]];
    if (!item.ok()) {
      copies = item.status();
    } else if (*item && copies.ok()) {
      copies->emplace_back(**std::move(item)).key = keys[askers[i]];
    }
  }
  co_return std::move(all);
}

Future<std::vector<std::shared_ptr<const Placement>>> Locator::PlacementsOf(
    std::vector<const Item*> items) {
  std::map<std::uint32_t, Future<IndexEntries>> listings;
  for (const Item* item : items) {
    if (IsPlain(*item) || listings.contains(item->shard.first)) continue;
    listings.emplace(item->shard.first, ListIndexes(item->shard));
  }
  std::map<std::uint32_t, IndexEntries> indexes;
  absl::Status status;
  for (auto& [shard, listing] : listings) {
    auto entries = co_await listing;
    status.Update(entries.status());
    if (entries.ok()) indexes[shard] = *std::move(entries);
  }
  METASTORE_CO_CHECK(status);

  std::vector<std::shared_ptr<const Placement>> placements;
  for (const Item* item : items) {
    auto key = PartitionKeyOf(*item);
    METASTORE_CO_CHECK(key);
    auto placement = std::make_shared<Placement>();
    placement->partition_key = *std::move(key);
    placement->indexes = indexes[item->shard.first][item->key];
    placements.push_back(*placement == Placement() ? nullptr : std::move(placement));
  }
  co_return std::move(placements);
}

Future<IndexEntries> Locator::ListIndexes(HashRange hashes) {
  const auto keys = co_await keys_.ListInternal(IndexRanges(router_.legacy()), hashes);
  METASTORE_CO_CHECK(keys);
  IndexEntries entries;
  for (const std::string& key : *keys) {
    if (const std::optional<IndexKey> parsed = ParseIndexKey(key)) {
      entries[parsed->record].push_back({parsed->index, parsed->key});
    }
  }
  co_return std::move(entries);
}

std::optional<std::int64_t> Locator::PlainVersion(const std::string& path) const {
  const auto found = plain_.find(path);
  return found == plain_.end() ? std::nullopt : std::optional(found->second);
}

void Locator::NotePlain(const std::string& path, std::int64_t version) {
  if (plain_.size() >= kMaxPlainVersions) plain_.clear();
  plain_[path] = version;
}

}  // namespace metastore::internal::oxia
