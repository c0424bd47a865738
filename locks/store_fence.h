#pragma once

#include <memory>
#include <set>
#include <string>

#include "core/store_core.h"
#include "core/wait_list.h"

namespace metastore::internal {

// As Write::fence. Those of one StoreFence can be compared by address.
using FenceName = std::shared_ptr<const std::string>;

// The fence under which a store sends the guarded writes of all its locks, on a backend that has
// Traits::fences. It is opened at the first such write, and again whenever it has been closed or
// the session has changed. Belongs to the loop.
class StoreFence : public std::enable_shared_from_this<StoreFence> {
 public:
  explicit StoreFence(StoreCore& core) : core_(core) {}

  // The fence that is open now, as far as this store knows.
  Future<FenceName> Open(Time deadline);
  bool IsOpen(const FenceName& fence) const;
  // Stops using `fence`, and closes it. One that has refused a write may be open on other shards.
  void GiveUp(const FenceName& fence);

  // Closes anyone's fence, on the session that read its name.
  Future<void> Close(std::shared_ptr<Session> session, std::string fence, Time deadline);

  // kUnsupported, naming the client, while one of release 0.1.0 may write to the store. Such a
  // client closes no fence when it takes a lock, so it would not stop a deposed holder's writes.
  Future<void> CheckAllMembersCloseFences(Time deadline);

  void OnStoreClosed() { members_watch_.Cancel(); }

 private:
  Background Reopen();
  Future<void> ReadNewMembers(Time deadline);

  StoreCore& core_;

  FenceName fence_;
  std::weak_ptr<Session> session_;
  WaitList<FenceName> awaiting_open_;

  // One coroutine at a time reads the members, and those behind use its result.
  Slots turn_;
  Subscription members_watch_;
  bool watching_members_ = false;
  // A member may have come that is not among the known ones.
  bool members_changed_ = true;
  std::set<std::string> known_members_;
};

}  // namespace metastore::internal
