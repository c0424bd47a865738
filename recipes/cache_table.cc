#include "recipes/cache_table.h"

#include <utility>

namespace metastore::internal {
namespace {

// Roughly what an entry costs besides its path and value. cache.h states it.
constexpr std::size_t kEntryOverhead = 400;

// A pointer to the same object, with a reference count of its own on a cache line of its own.
template <typename T>
std::shared_ptr<T> Recount(const std::shared_ptr<T>& pointer) {
  struct Padded {
    std::shared_ptr<T> pointer;
    std::array<char, 32> padding{};
  };
  return {std::make_shared<Padded>(Padded{pointer}), pointer.get()};
}

}  // namespace

CacheTable::CacheTable(const StoreCore& core, std::size_t max_bytes)
    : loop_(core.loop()), max_bytes_(max_bytes) {
  for (Lane& lane : lanes_) lane.callbacks = Recount(core.callbacks());
}

std::size_t CacheTable::ThisLane() {
  static std::atomic<std::size_t> threads = 0;
  thread_local const std::size_t lane = threads++ % kLanes;
  return lane;
}

std::optional<Erased> CacheTable::Find(Kind kind, std::string_view path) {
  // Before the mutex, which a thread of the parent may have held.
  if (process_.inherited()) return std::nullopt;
  const std::size_t lane = ThisLane();
  const std::lock_guard lock(lanes_[lane].mutex);
  const Index& index = IndexOf(kind);
  const auto found = index.find(path);
  if (found == index.end() || !tenure_->ValidAt(loop_->Now())) return std::nullopt;

  ++lanes_[lane].hits;
  Entry& entry = *found->second;
  if (!entry.used.load(std::memory_order_relaxed))
    entry.used.store(true, std::memory_order_relaxed);
  Erased& value = entry.by_lane[lane];
  if (!value && entry.value) value = Recount(entry.value);
  return value;
}

const std::shared_ptr<Executor>& CacheTable::callbacks() const {
  return lanes_[ThisLane()].callbacks;
}

std::uint64_t CacheTable::hits() {
  std::uint64_t hits = 0;
  for (Lane& lane : lanes_) {
    const std::lock_guard lock(lane.mutex);
    hits += lane.hits;
  }
  return hits;
}

void CacheTable::Insert(Kind kind, const std::string& path, Erased value, std::size_t value_bytes,
                        const std::shared_ptr<const Tenure>& tenure) {
  if (tenure != tenure_) Clear();
  Erase(kind, path);
  const std::size_t bytes = kEntryOverhead + path.size() + value_bytes;
  if (bytes > max_bytes_) return;

  Entries removed;
  const auto locks = LockAllLanes();
  // An entry that was read since it was last at the front gets a second chance.
  while (bytes_ + bytes > max_bytes_) {
    if (entries_.front().used.exchange(false)) {
      entries_.splice(entries_.end(), entries_, entries_.begin());
    } else {
      Remove(entries_.begin(), removed);
    }
  }
  const auto entry = entries_.emplace(entries_.end());
  entry->kind = kind;
  entry->path = path;
  entry->value = std::move(value);
  entry->bytes = bytes;
  IndexOf(kind).emplace(entry->path, entry);
  bytes_ += bytes;
  tenure_ = tenure;
}

bool CacheTable::HoldsValue(Kind kind, std::string_view path) const {
  const Index& index = indexes_[static_cast<std::size_t>(kind)];
  const auto found = index.find(path);
  return found != index.end() && found->second->value != nullptr;
}

void CacheTable::Erase(Kind kind, std::string_view path) {
  const auto found = IndexOf(kind).find(path);
  if (found == IndexOf(kind).end()) return;
  Entries removed;
  const auto locks = LockAllLanes();
  Remove(found->second, removed);
}

void CacheTable::Clear() {
  Entries removed;
  const auto locks = LockAllLanes();
  for (Index& index : indexes_) index.clear();
  removed.swap(entries_);
  bytes_ = 0;
}

std::array<std::unique_lock<std::mutex>, CacheTable::kLanes> CacheTable::LockAllLanes() {
  std::array<std::unique_lock<std::mutex>, kLanes> locks;
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    locks[lane] = std::unique_lock(lanes_[lane].mutex);
  }
  return locks;
}

// Moves the entry to `removed`, so that its value is destroyed after the lanes are unlocked.
void CacheTable::Remove(Entries::iterator entry, Entries& removed) {
  IndexOf(entry->kind).erase(entry->path);
  bytes_ -= entry->bytes;
  removed.splice(removed.end(), entries_, entry);
}

}  // namespace metastore::internal
