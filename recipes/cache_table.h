// What a cache holds, laid out so that reading threads share no memory that they write.
#pragma once

#include <metastore/cache.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "core/store_core.h"

namespace metastore::internal {

// Each thread reads in one of a few lanes. A lane has its own mutex and its own reference counts,
// and the loop, which is the only writer, locks all lanes.
class CacheTable {
 public:
  using Kind = CacheCore::Kind;

  CacheTable(const StoreCore& core, std::size_t max_bytes);

  // Any thread. Nothing is found once the tenure in which it was read may be over.
  std::optional<Erased> Find(Kind kind, std::string_view path);
  const std::shared_ptr<Executor>& callbacks() const;
  std::size_t bytes() const { return bytes_.load(); }
  std::uint64_t hits();

  // The rest belongs to the loop. A null `value` stands for an absent record.
  void Insert(Kind kind, const std::string& path, Erased value, std::size_t value_bytes,
              const std::shared_ptr<const Tenure>& tenure);
  bool HoldsValue(Kind kind, std::string_view path) const;
  void Erase(Kind kind, std::string_view path);
  void Clear();

 private:
  static constexpr std::size_t kLanes = 8;

  // Two cache lines, since processors fetch them in pairs.
  struct alignas(128) Lane {
    std::mutex mutex;
    std::shared_ptr<Executor> callbacks;
    std::uint64_t hits = 0;
  };

  struct Entry {
    Kind kind = Kind::kRecord;
    std::string path;
    Erased value;
    std::size_t bytes = 0;
    std::atomic<bool> used = false;
    std::array<Erased, kLanes> by_lane;  // `value`, made when a lane first reads it
  };
  using Entries = std::list<Entry>;
  using Index = std::unordered_map<std::string_view, Entries::iterator>;

  static std::size_t ThisLane();
  std::array<std::unique_lock<std::mutex>, kLanes> LockAllLanes();
  Index& IndexOf(Kind kind) { return indexes_[static_cast<std::size_t>(kind)]; }
  void Remove(Entries::iterator entry, Entries& removed);

  std::array<Lane, kLanes> lanes_;
  const std::shared_ptr<EventLoop> loop_;
  const ProcessBound process_;
  const std::size_t max_bytes_;
  std::shared_ptr<const Tenure> tenure_;
  Entries entries_;  // the next to be evicted first
  std::array<Index, 2> indexes_;
  std::atomic<std::size_t> bytes_ = 0;
};

}  // namespace metastore::internal
