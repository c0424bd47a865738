// The holder's side of an eviction. An operator never deletes a lock's record, since the holder
// would go on trusting its token until it heard of that. The operator leaves a request for the
// holder's client instead. That client ends the lock first, and deletes the record afterwards.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/store_core.h"

namespace metastore::internal {

// An evicted holder keeps its record for this long, unless it releases its handle sooner. That
// gives it time to stop its work before the next holder starts.
inline constexpr Duration kEvictionGrace = std::chrono::seconds(3);

struct EvictionRequest {
  EvictionRequest() = default;
  friend bool operator==(const EvictionRequest&, const EvictionRequest&) = default;

  std::string lock;
  // The holder's ephemeral record: `lock` itself, or an entry of its queue.
  std::string record;
  // That of the record as the operator read it. A handle that first got a resource lock after that
  // has a larger token, and is not meant.
  std::int64_t revision = 0;
  // Who asks, for people.
  std::string by;
};

// The persistent record with the requests for the client that has `identity`. The ZooKeeper
// backend knows it by its name, and gives it an access list that admits that client.
std::string EvictionsPath(std::string_view identity);
// Nullopt for a damaged record, or one of a later format.
std::optional<std::vector<EvictionRequest>> ParseEvictions(std::string_view value);
// It notes the present time too.
std::string SerializeEvictions(const std::vector<EvictionRequest>& requests);

// A dead client cannot be told from a frozen one, which must find its requests when it comes back.
// So they are kept for this long.
inline constexpr std::chrono::days kEvictionRequestLife{7};
// Deletes the requests of any client that are older than that, as far as it may. On the loop.
Future<void> SweepEvictions(std::shared_ptr<StoreCore> core);

// Follows one store's requests. It deletes their record once no resource lock that they mean has
// its own record any more. That is how the operator tells such a record from one that a later
// handle has made at the same path. Belongs to the loop.
class Evictions : public std::enable_shared_from_this<Evictions> {
 public:
  // `wake` wakes the store's locks at a path, and says whether there are any.
  // `outstanding` says whether one of them is yet to let go, as LockBase::OwesRecordTo.
  Evictions(StoreCore& core, std::function<bool(std::string_view lock)> wake,
            std::function<bool(const EvictionRequest&)> outstanding)
      : core_(core), wake_(std::move(wake)), outstanding_(std::move(outstanding)) {}

  // Starts to watch, unless it does already. The store must have had a session.
  void Listen();
  void StopListening();
  bool listening() const { return watch_.has_value(); }
  // Reads the requests again, in case an event was lost.
  void Recheck();
  // Completes once the requests have been read in `tenure`. A lock waits for this before it heals,
  // because it may have been evicted while its client was away.
  Future<void> CatchUp(std::shared_ptr<const Tenure> tenure);

  // Call when a lock has been granted or has finished.
  void AcknowledgeIfDone();
  // Completes once the latest acknowledgement has its answer.
  Future<void> Flush();

  bool empty() const { return requests_.empty(); }
  // The request for a handle that holds `record` and whose first token was `first_token`, or null.
  const EvictionRequest* Find(std::string_view record, Token first_token) const;

 private:
  Background ReadWhileDirty();
  Future<void> Read();

  StoreCore& core_;
  const std::function<bool(std::string_view)> wake_;
  const std::function<bool(const EvictionRequest&)> outstanding_;
  std::optional<Subscription> watch_;
  // The version of the requests' record, from when it is read until its delete is sent.
  std::optional<Version> unacknowledged_;
  std::optional<Future<Written>> acknowledgement_;
  // Those that were heard. Each stays while the store has a lock at its path.
  std::vector<EvictionRequest> requests_;
  // The tenure in which the latest read began and ended.
  std::shared_ptr<const Tenure> read_in_;
  bool reading_ = false;
  bool dirty_ = false;
  // Whether the latest answer was a refusal.
  bool refused_ = false;
  WaitList<> awaiting_read_;
};

}  // namespace metastore::internal
