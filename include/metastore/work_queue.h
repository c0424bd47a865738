// A queue of work whose items return if their worker dies:
//
//   WorkQueue queue(store, "/compactions");
//   queue.Add("ledger-7").Get();
//   auto item = queue.Take().Get();
//   if (item.ok() && *item && Compact((*item)->value())) (*item)->Done().Get();
#pragma once

#include <metastore/queued_lock.h>

#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

namespace metastore {

namespace internal {
struct ItemSearch;
}

// An item, and the claim on it. The claim is a lock, with a token and guarded writes, that is lost
// when its session ends and kept through a migration. If it is lost, released or destroyed before
// Done, the item returns to its place in the queue. So an item can be worked on more than once.
class WorkItem : public LockHandle {
 public:
  WorkItem() = default;

  // As Add gave it.
  const std::string& id() const { return id_; }
  const std::string& value() const { return value_; }

  // Removes the item for good, and then ends the claim. After an error it can be called again.
  //   kLockLost: the claim is not held, so the item is left to another worker. That is also so
  //              after a Done that succeeded.
  Future<void> Done() const;

 private:
  friend struct internal::ItemSearch;
  explicit WorkItem(std::shared_ptr<internal::LockBase> claim) : LockHandle(std::move(claim)) {}

  std::string id_;
  std::string value_;
  std::string item_path_;
};

// Names a queue. Cheap, copyable and thread-safe; it keeps the store open. All below its path
// belongs to the queue. Calls can fail as Store's do.
class WorkQueue {
 public:
  WorkQueue(Store store, std::string_view path) : store_(std::move(store)), path_(path) {}

  // Adds an item of up to kMaxValueBytes, and gives its id, which no other item has.
  //   kOutcomeUnknown: it may have been added, so adding it again may make two items.
  Future<std::string> Add(std::string value) const;

  // Claims the oldest item that has no claim, or after losing a race for that one, another of the
  // oldest. If there is none it waits, through any outage, and gives nullopt if `options.wait`
  // runs out. Each call lists the whole queue.
  //   kCancelled: `cancel` was requested first.
  //   kCorrupt:   all that is left to take are records which this release does not know as items.
  // After an error or nullopt the caller holds no claim.
  Future<std::optional<WorkItem>> Take(WaitOptions options = {}, std::stop_token cancel = {}) const;

 private:
  Store store_;
  std::string path_;
};

}  // namespace metastore
