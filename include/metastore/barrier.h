// Points at which processes wait, until someone lets them pass or until all have arrived:
//
//   Barrier(store, "/maintenance").Wait().Get();
//
//   auto pass = DoubleBarrier(store, "/rebalance", 3).Enter("node-1").Get();
//   if (pass.ok() && Rebalance()) pass->Leave().Get();
//
// The objects only name a barrier: they are cheap, copyable and thread-safe, and keep the store
// open. All below a barrier's path belongs to it.
//
// A call that has found a barrier closed waits through any outage, lost session or migration, and
// passes if the barrier has opened since, even if it has closed again. Each call can fail with the
// errors of Store, and with:
//   kTimeout:   the barrier was still closed when `wait` ran out.
//   kCancelled: `cancel` was requested first.
//   kCorrupt:   the barrier's record cannot be read, or the store was wiped or restored meanwhile.
#pragma once

#include <metastore/queued_lock.h>

#include <memory>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

namespace metastore {

namespace internal {
struct BarrierMember;
}

// Open until someone closes it. It stays closed if that client dies, and anyone may open it.
class Barrier {
 public:
  Barrier(Store store, std::string_view path) : store_(std::move(store)), path_(path) {}

  // Each does nothing if the barrier is so already.
  Future<void> Close() const;
  Future<void> Open() const;

  Future<void> Wait(WaitOptions options = {}, std::stop_token cancel = {}) const;

 private:
  Store store_;
  std::string path_;
};

// A member's place inside a DoubleBarrier. Move-only, and otherwise thread-safe. It does not keep
// its store open. Destroying it leaves, as ~LockHandle does, without waiting for the others.
class BarrierPass {
 public:
  BarrierPass() = default;

  // Leaves, and waits until every member of its round has left. A member without a session counts
  // as having left. After an error it can be called again. An empty pass, such as a moved-from
  // one, succeeds at once.
  Future<void> Leave(WaitOptions options = {}, std::stop_token cancel = {}) const;

 private:
  friend struct internal::BarrierMember;

  LockHandle place_;
  std::shared_ptr<internal::BarrierMember> member_;
};

// Lets a group start together and finish together, in any number of rounds. A round starts once
// `parties` members are waiting, and ends when all its members have left. The number is no limit:
// one who comes during a round joins it at once.
class DoubleBarrier {
 public:
  DoubleBarrier(Store store, std::string_view path, int parties)
      : store_(std::move(store)), path_(path), parties_(parties) {}

  // Joins under the name `member`, and waits for the round to start. A waiting member counts while
  // it has a session, and stops counting soon after an error.
  //   kLockBusy:        a member of that name is in this round, or its session has yet to expire.
  //   kInvalidArgument: `member` cannot be a segment of a path, `parties` is below 1, or a member
  //                     of this round has another number of them.
  Future<BarrierPass> Enter(std::string_view member, WaitOptions options = {},
                            std::stop_token cancel = {}) const;

 private:
  Store store_;
  std::string path_;
  int parties_;
};

}  // namespace metastore
