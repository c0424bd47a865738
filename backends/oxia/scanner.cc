#include "backends/oxia/scanner.h"

#include <algorithm>
#include <chrono>
#include <iterator>
#include <utility>

#include "core/path.h"

namespace metastore::internal::oxia {
namespace {

bool BelongsInScan(std::string_view key, std::string_view root) {
  return key.starts_with('/') ? IsWithin(key, root) : root == "/" && !IsBookkeeping(key);
}

}  // namespace

Scanner::Scanner(Locator& locator, const ShardSessions& session, std::string root,
                 ScanOptions options, PageHandler handler)
    : locator_(locator),
      router_(locator.keys().router()),
      session_(session),
      root_(std::move(root)),
      census_(options.census),
      placements_(options.placements),
      handler_(std::move(handler)) {}

Future<void> Scanner::Run() {
  std::vector<Future<void>> barriers;
  for (const ShardPtr& shard : router_.shards()) barriers.push_back(router_.Barrier(shard));
  absl::Status status = co_await AllOf(std::move(barriers));
  if (status.ok() && census_) status = co_await Survey();
  METASTORE_CO_CHECK(status);
  const Keyspace::ItemHandler deliver = std::bind_front(&Scanner::Deliver, this);
  co_return co_await Walk(/*values=*/true, deliver);
}

// Shards are read one after another, so a record must be known to have a second copy before the
// scan comes to that.
Future<void> Scanner::Survey() {
  auto indexes = co_await locator_.ListIndexes(kAllHashes);
  METASTORE_CO_CHECK(indexes);
  indexes_ = *std::move(indexes);
  if (router_.shards().size() == 1) co_return absl::OkStatus();

  const Keyspace::ItemHandler note = [this](std::vector<Item> items) {
    for (Item& item : items) {
      if (item.placed) placed_.insert(std::move(item.key));
    }
    return Succeeded();
  };
  co_return co_await Walk(/*values=*/false, note);
}

// A subtree has a range on each level. Other clients may leave out parents, so an empty level
// proves nothing: it goes down as far as any key of the namespace does.
Future<void> Scanner::Walk(bool values, Keyspace::ItemHandler handler) {
  Keyspace& keys = locator_.keys();
  // Servers before 0.15 order deeper levels in another way.
  if (root_ == "/" || router_.legacy()) co_return co_await keys.Scan(KeyRange(), values, handler);

  const auto deepest = co_await keys.GreatestDepth();
  METASTORE_CO_CHECK(deepest);
  absl::Status status = co_await keys.Scan(KeyRange(root_, root_ + '\x01'), values, handler);
  // A range leaves out its end, such as "/a//", and another client may have written that key.
  std::vector<std::string> ends;
  for (int depth = 1; status.ok() && DepthOf(root_) + depth <= *deepest; ++depth) {
    ends.push_back(LevelBelow(root_, depth).end);
    status = co_await keys.Scan(LevelBelow(root_, depth), values, handler);
  }
  METASTORE_CO_CHECK(status);
  auto found = co_await FindPatiently(std::move(ends), {.values = values});
  METASTORE_CO_CHECK(found);
  std::vector<Item> items;
  for (Copies& copies : *found) std::ranges::move(*copies, std::back_inserter(items));
  if (items.empty()) co_return absl::OkStatus();
  co_return co_await handler(std::move(items));
}

Future<void> Scanner::Deliver(std::vector<Item> items) {
  std::erase_if(items, [this](const Item& item) { return !BelongsInScan(item.key, root_); });
  const auto duplicated = co_await DropShadowed(&items);
  METASTORE_CO_CHECK(duplicated);
  const auto sequences = co_await SequencesOf(&items);
  METASTORE_CO_CHECK(sequences);

  std::vector<Entry> page;
  for (std::size_t i = 0; i < items.size(); ++i) {
    Item& item = items[i];
    if (item.key == "/" && (*sequences)[i] == 0 && (!census_ || item.value.empty())) continue;
    Entry& entry = page.emplace_back();
    entry.next_sequence = (*sequences)[i];
    if (census_) {
      entry.placed = item.placed;
      entry.indexed = indexes_.contains(item.key);
      entry.duplicated = duplicated->contains(item.key);
    }
    if (placements_) {
      const absl::Status noted = NotePlacement(item, entry);
      METASTORE_CO_CHECK(noted);
    }
    entry.record.stat = session_.StatOf(item.meta);
    entry.record.value = std::move(item.value);
    entry.path = std::move(item.key);
  }
  if (page.empty()) co_return absl::OkStatus();
  co_return co_await handler_(std::move(page));
}

absl::Status Scanner::NotePlacement(const Item& item, Entry& entry) const {
  if (IsPlain(item)) return absl::OkStatus();
  Placement placement;
  absl::StatusOr<std::optional<std::string>> key = PartitionKeyOf(item);
  if (!key.ok()) return key.status();
  placement.partition_key = *std::move(key);
  if (const auto listed = indexes_.find(item.key); listed != indexes_.end()) {
    placement.indexes = listed->second;
  }
  if (placement == Placement()) return absl::OkStatus();
  entry.guessed_key = placement.partition_key.value_or("").starts_with(kMadeUpKeyPrefix);
  entry.placement = std::make_shared<Placement>(std::move(placement));
  return absl::OkStatus();
}

// Removes the items for which another copy counts, and gives the keys that have several.
Future<Paths> Scanner::DropShadowed(std::vector<Item>* items) {
  std::vector<std::string> keys;
  for (const Item& item : *items) {
    if (item.placed || placed_.contains(item.key)) keys.push_back(item.key);
  }
  const auto found = co_await FindPatiently(std::move(keys), {.values = false});
  METASTORE_CO_CHECK(found);
  Paths duplicated;
  std::map<std::string_view, HashRange> counting;
  for (const Copies& copies : *found) {
    if (copies->size() < 2) continue;
    duplicated.insert(copies->front().key);
    counting[copies->front().key] = copies->front().shard;
  }
  std::erase_if(*items, [&](const Item& item) {
    const auto first = counting.find(item.key);
    return first != counting.end() && !first->second.Overlaps(item.shard);
  });
  co_return std::move(duplicated);
}

Future<std::vector<std::int64_t>> Scanner::SequencesOf(const std::vector<Item>* items) {
  const auto counted = [](const Item& item) {
    return item.meta.modifications != 0 || item.key == "/";
  };
  std::vector<std::string> keys;
  for (const Item& item : *items) {
    if (counted(item)) keys.push_back(MarkerKey(item.key));
  }
  auto markers = co_await FindPatiently(std::move(keys), GetOptions());
  METASTORE_CO_CHECK(markers);

  std::vector<std::int64_t> sequences(items->size());
  auto copies = markers->begin();
  for (std::size_t i = 0; i < items->size(); ++i) {
    if (!counted((*items)[i])) continue;
    std::optional<Item> marker;
    if (!(*copies)->empty()) marker = std::move((*copies)->front());
    ++copies;
    sequences[i] = NextSequenceOf((*items)[i], marker);
  }
  co_return std::move(sequences);
}

// Waits out elections while the session lasts, since a scan that started over would give records
// twice. Each of the results is OK.
Future<std::vector<Copies>> Scanner::FindPatiently(std::vector<std::string> keys,
                                                   GetOptions options) {
  Backoff backoff(kRequestRetry);
  while (true) {
    auto found = co_await locator_.FindAll(keys, options);
    absl::Status status;
    for (const Copies& each : *found) status.Update(each.status());
    if (status.ok()) co_return std::move(found);
    if (ErrorOf(status) != Error::kUnavailable) co_return status;
    status = co_await router_.Pause(backoff.Next(router_.loop()));
    METASTORE_CO_CHECK(status);
  }
}

}  // namespace metastore::internal::oxia
