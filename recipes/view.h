// A copy in memory of one record or of a subtree, which follows the store.
#pragma once

#include <metastore/serializer.h>

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/fork.h"
#include "core/store_core.h"

namespace metastore::internal {

// Events only say which paths to read. Every read is fresh, and begins after the one before it has
// been applied, so a row never goes back, however late or out of order the events come.
class View : public std::enable_shared_from_this<View> {
 public:
  enum class Extent {
    kRecord,   // the root alone, which has a row even while it is absent
    kSubtree,  // all below the root
  };

  struct Row {
    Row() = default;

    Erased value;           // the last that could be decoded; null if there is none
    absl::Status problem;   // why `bytes` are not in force
    bool outdated = false;  // the problem is that their generation is lower than that of `value`
    std::string bytes;
    std::int64_t revision = 0;
    std::uint64_t breaks = 0;  // Continuity::breaks, as the read began
  };
  using RowPtr = std::shared_ptr<const Row>;  // null where there is no row
  using Rows = std::map<std::string, RowPtr, std::less<>>;
  using Listener =
      std::function<void(const std::string& path, const RowPtr& before, const RowPtr& after)>;

  // The generation of a decoded value. A view of one record that has this refuses a lower one,
  // unless the record was deleted or unreadable in between.
  using Generation = std::uint64_t (*)(const Erased& decoded);

  // A view that runs from Start for as long as the pointer is held.
  static std::shared_ptr<View> Make(const Store& store, std::string_view root, Extent extent,
                                    Decoder decoder, Generation generation = nullptr);
  View(std::shared_ptr<StoreCore> core, std::string_view root, Extent extent, Decoder decoder,
       Generation generation);

  // These belong to the loop. The futures complete once all that was written before is shown.
  Future<void> Start();
  Future<void> Refresh();
  void Stop();
  // kCorrupt if the root's row would refuse `record` for its generation.
  absl::Status CheckNotOutdated(const Record& record) const;

  // The rest is thread-safe.
  StoreCore& core() const { return *core_; }
  const std::string& root() const { return root_; }
  RowPtr Find(std::string_view path) const;
  // Both as they were at one moment.
  std::pair<RowPtr, RowPtr> FindBoth(std::string_view first, std::string_view second) const;
  Rows rows() const;
  // Reports each present row, and then each whose bytes change, on the callback executor.
  Subscription Subscribe(Listener listener);

 private:
  // Paths to read, each with whether to read all below it too.
  using Work = std::map<std::string, bool>;
  struct Subscriber;

  void OnEvent(const Event& event);
  void Schedule(const std::string& path, bool deep);
  Background Follow();
  Future<void> CatchUp();
  Future<void> Read(Work window, Work& found);
  RowPtr NextRow(const std::string& path, std::optional<Record> record, bool anew,
                 std::uint64_t breaks) const;
  absl::Status CheckGeneration(const RowPtr& before, const Erased& decoded) const;
  void Publish(const Rows& changed);
  void Wake(const std::shared_ptr<Subscriber>& subscriber);
  void Deliver(const std::shared_ptr<Subscriber>& subscriber);

  const std::shared_ptr<StoreCore> core_;
  const std::string root_;
  const Extent extent_;
  const Decoder decoder_;
  const Generation generation_;

  Subscription watch_;
  Work stale_;
  WaitList<> refreshes_;
  bool root_deleted_ = false;  // since the latest read began
  bool following_ = false;
  bool stopped_ = false;

  mutable ForkSafeMutex mutex_;
  Rows rows_;  // only the loop changes it
  std::list<std::shared_ptr<Subscriber>> subscribers_;
};

}  // namespace metastore::internal
