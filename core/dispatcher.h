// The life of a call: it queues, is packed into a batch, is tried again if that is safe, and
// completes exactly once.
#pragma once

#include <metastore/stats.h>

#include <functional>
#include <memory>
#include <string>

#include "core/admission.h"
#include "core/call_queue.h"
#include "core/deadlines.h"
#include "core/ephemerals.h"
#include "core/session.h"
#include "core/turns.h"

namespace metastore::internal {

// Where calls go.
struct Route {
  Route() = default;

  std::shared_ptr<Session> session;
  // How many migrations, restores and raises the data has been through.
  std::uint32_t epoch = 0;
  // Gives today's version of a record that is unchanged since it had a version of another epoch;
  // otherwise kBadVersion or kNotFound.
  std::function<Future<Version>(std::string path, Version old)> translate;
  // Asked after a read that a migration may have overtaken. An error means that the data has moved.
  std::function<Future<void>()> confirm;
  // Asked before each write. An error fails it, as when its path has moved under another root.
  std::function<absl::Status(std::string_view path)> admit;
  // If set, it carries writes in place of Session::ApplyInPlace.
  std::function<Future<Session::Outcomes>(std::vector<Write>)> apply;
};

// Belongs to the loop.
class Dispatcher : public std::enable_shared_from_this<Dispatcher> {
 public:
  Dispatcher(std::shared_ptr<EventLoop> loop, const Options& options, Admission& admission);

  void Add(Call& call);

  // Sends calls this way. If the tenure is a new one, so are the ephemeral records.
  void Attach(Route route, std::shared_ptr<const Tenure> tenure);
  // Stops sending. Reads in flight queue again; writes in flight get kOutcomeUnknown.
  void Detach(std::string_view cause);
  // Posts a Pump. Call it whenever sending may have become possible, as after a reconnection.
  void Wake();

  // The write gate. It is checked in the same task that counts a batch as sent, so once the future
  // of Shut completes, no write is in flight until Open.
  Future<void> Shut();
  void Open();
  bool shut() const { return shut_; }
  // Completes when no write is in flight. It leaves the gate open, so refuse writes first.
  Future<void> Drain();
  // While held, writes wait in their order. Unlike the gate, this says nothing about a migration.
  void HoldWrites(bool held) {
    if (std::exchange(held_, held) && !held) Wake();
  }

  // Fails waiting and later calls, or only writes, with `error`; OK accepts them again.
  void RefuseAll(const absl::Status& error);
  void RefuseWrites(const absl::Status& error);
  // Names why there is no session, for calls that time out.
  void SetObstacle(std::string obstacle) { obstacle_ = std::move(obstacle); }

  Fanout<const std::string&>& written() { return written_; }
  // Whether no call is waiting or in flight.
  bool idle() const { return deadlines_.empty() && drained(); }
  const Route& route() const { return route_; }
  const std::shared_ptr<EphemeralLedger>& ephemerals() const { return ephemerals_; }
  StoreStats Stats() const;

 private:
  using Batch = std::vector<CallRef>;
  struct Lane {
    CallQueue queue;
    std::size_t in_flight = 0;
  };

  Lane& LaneOf(const Call& call);
  void Enqueue(Call& call);
  void PassTurns(Call& call);
  void Retry(Call& call, const absl::Status& cause);
  void Requeue(CallQueue& calls);

  void Pump();
  bool MaySend(Lane& lane, std::size_t most) const;
  Batch TakeBatch(Lane& lane);
  Background SendGets(Lane& lane, Batch batch);
  Background SendChildren(CallRef call);
  Future<void> Confirm(bool fresh);
  absl::Status Stamp(Stat& stat) const;
  absl::Status RevisionsUsedUp() const;

  // In dispatcher_writes.cc.
  absl::Status CheckSendable(const Call& call, Time now) const;
  bool Prepare(Call& call, Time now);
  absl::Status ReserveEphemerals(const WriteCall& request);
  Background Translate(CallRef call);
  Background SendWrites(Batch batch);
  Background SendCommits(Batch batch);
  void OnBatchAnswered(Lane& lane);
  void Conclude(Call& call, Result<Written>& outcome, Time now);

  bool drained() const { return writes_.in_flight == 0 && commits_.in_flight == 0; }
  static absl::Status Unknown(const Call& call, std::string_view cause);
  void Finish(Call& call, const absl::Status& error);
  bool Retire(Call& call, const absl::Status& status, Time now);
  void Expire();
  absl::Status Overdue(const Call& call) const;
  void FailUnsent(const absl::Status& error, bool writes_only);

  const std::shared_ptr<EventLoop> loop_;
  const bool read_only_;
  Admission& admission_;

  Route route_;
  std::shared_ptr<const Tenure> tenure_;
  std::shared_ptr<EphemeralLedger> ephemerals_;
  // Rises with each Detach, so that a late reply is known for what it is.
  std::uint64_t generation_ = 0;
  bool shut_ = false;
  bool held_ = false;
  WaitList<> awaiting_drain_;
  absl::Status refusal_;
  absl::Status write_refusal_;
  std::string obstacle_;

  Lane ready_, gets_, fresh_gets_, children_, writes_, commits_;
  // Calls that wait for their turns, for the server, and for another try.
  CallQueue awaiting_turns_, in_flight_, resting_;
  Turns turns_;
  Deadlines deadlines_;

  bool pump_posted_ = false;
  Timer deadline_timer_;
  Time deadline_timer_at_ = Time::max();
  Timer retry_timer_;
  Backoff retry_delays_;
  std::string last_setback_;
  Fanout<const std::string&> written_;
  StoreStats stats_;
};

}  // namespace metastore::internal
