#include "backends/oxia/notifications.h"

#include <fmt/core.h>
#include <oxia.pb.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::oxia {
namespace {

namespace pb = wire::oxia;
using namespace std::chrono_literals;

// A sentinel that has not come back by then is written again, in case it was trimmed.
constexpr Duration kSentinelPatience = 1s;
constexpr Duration kCatchUpPatience = 250ms;
// Batches may be ready faster than we take them, and heartbeats need the loop too.
constexpr int kBatchesPerTurn = 64;

EventType TypeOf(pb::Change::Kind kind) {
  switch (kind) {
    case pb::Change::KIND_CREATED:
      return EventType::kCreated;
    case pb::Change::KIND_MODIFIED:
      return EventType::kModified;
    case pb::Change::KIND_DELETED:
      return EventType::kDeleted;
    default:
      // A deleted range does not say which keys were in it.
      return EventType::kResync;
  }
}

}  // namespace

NotificationStreams::NotificationStreams(Keyspace& keys, Observer observer)
    : keys_(keys), router_(keys.router()), observer_(std::move(observer)) {}

Future<void> NotificationStreams::Watch(std::string path) {
  watched_.insert(std::move(path));
  return Armed();
}

Future<void> NotificationStreams::Armed() {
  if (!std::exchange(started_, true)) router_.Track(Supervise());
  if (armed_) return Future<void>::Ready(*armed_);
  return waiting_.Add();
}

void NotificationStreams::Arm(absl::Status status) {
  if (armed_) return;
  waiting_.Complete(status);
  armed_ = std::move(status);
}

// Keeps one tap on each shard, at its present leader. A deposed one just falls silent.
Future<void> NotificationStreams::Supervise() {
  absl::Status running = co_await router_.Pause(0ms);
  while (running.ok() && !router_.stopped()) {
    for (const ShardPtr& shard : router_.shards()) {
      if (taps_.try_emplace(shard).second) router_.Track(Follow(shard));
    }
    for (auto& [shard, tap] : taps_) {
      if (tap.stream && tap.address != shard->leader) tap.stream->Cancel();
    }
    running = co_await router_.Pause(1h);
  }
  Arm(MakeError(Error::kSessionLost, "the session is closed"));
  for (auto& [key, sentinel] : sentinels_) sentinel.progress.Notify();
  co_return absl::OkStatus();
}

Future<void> NotificationStreams::Follow(ShardPtr shard) {
  Tap& tap = taps_.at(shard);
  Backoff backoff(kRequestRetry);
  while (!shard->retired && !router_.stopped()) {
    const std::optional<std::int64_t> before = tap.offset;
    absl::Status status = co_await Position(shard, &tap);
    if (status.ok()) status = co_await Drain(shard, &tap, before.has_value());
    tap.stream.reset();
    const Error error = ErrorOf(status);
    if (error != Error::kUnavailable) Arm(status);
    // Notifications have been turned off or forbidden, and the watchers would be deaf.
    if (armed_ && armed_->ok() &&
        (error == Error::kUnsupported || error == Error::kPermissionDenied)) {
      router_.End(MessageOf(status)).IgnoreError();
    }
    if (tap.offset != before) backoff.Reset();
    (co_await router_.Pause(backoff.Next(router_.loop()))).IgnoreError();
  }
  taps_.erase(shard);
  co_return absl::OkStatus();
}

// Opens the stream: after the last offset heard, or else at the present.
Future<void> NotificationStreams::Position(ShardPtr shard, Tap* tap) {
  pb::NotificationsRequest request;
  request.set_shard(shard->id);
  if (tap->offset) request.set_after_offset(*tap->offset);
  auto stream = router_.Listen(*shard, "GetNotifications", request.SerializeAsString());
  METASTORE_CO_CHECK(stream);
  tap->stream = *std::move(stream);
  tap->address = shard->leader;

  if (!tap->offset) {
    const auto message = co_await tap->stream->Read();
    if (!*message) co_return router_.Explain(*shard, tap->address, tap->stream->status());
    pb::NotificationBatch first;
    if (!first.ParseFromString(**message)) co_return MalformedReply("GetNotifications");
    tap->offset = first.offset();
  }
  // A new stream starts after entries that are committed but perhaps not yet readable, and this
  // waits for them. On a resumed one it makes a batch, whose offset shows what was trimmed.
  const absl::Status settled = co_await router_.Barrier(shard);
  METASTORE_CO_CHECK(settled);
  MarkReady(*tap);
  co_return absl::OkStatus();
}

void NotificationStreams::MarkReady(Tap& tap) {
  if (std::exchange(tap.ready, true)) return;
  // The half of a split has a log of its own, and we heard its parent's only so far.
  if (armed_) return Emit(EventType::kResync, "/");
  const auto tapped = [this](const ShardPtr& shard) {
    const auto found = taps_.find(shard);
    return found != taps_.end() && found->second.ready;
  };
  if (std::ranges::all_of(router_.shards(), tapped)) Arm(absl::OkStatus());
}

Future<void> NotificationStreams::Drain(ShardPtr shard, Tap* tap, bool resumed) {
  pb::NotificationBatch batch;
  for (std::uint64_t count = 1;; ++count) {
    const auto message = co_await tap->stream->Read();
    if (!*message) co_return router_.Explain(*shard, tap->address, tap->stream->status());
    if (!batch.ParseFromString(**message)) {
      // Asking again would bring the same bytes, so start over from the present.
      tap->offset.reset();
      tap->ready = false;
      co_return MalformedReply("GetNotifications");
    }
    if (MayHaveMissed(*tap->offset, batch.offset(), resumed && count == 1)) {
      Emit(EventType::kResync, "/");
    }
    tap->offset = batch.offset();
    shard->heard = {batch.offset(), batch.timestamp_ms(), router_.loop().Now()};
    Dispatch(*shard, batch);
    while (!tap->catching_up.empty() && tap->catching_up.begin()->first <= batch.offset()) {
      tap->catching_up.extract(tap->catching_up.begin()).mapped().Set(absl::OkStatus());
    }
    if (count % kBatchesPerTurn == 0) (co_await router_.Pause(0ms)).IgnoreError();
  }
}

void NotificationStreams::Dispatch(const Shard& shard, const pb::NotificationBatch& batch) {
  Sentinel* heard = nullptr;
  for (const auto& entry : batch.entries()) {
    const std::string& key = entry.key();
    const EventType type = TypeOf(entry.change().kind());
    if (type == EventType::kCreated || type == EventType::kModified) NoteIfStray(shard, key);
    if (type == EventType::kResync) {
      Emit(type, "/");
    } else if (key.starts_with('/')) {
      const bool deleted = type == EventType::kDeleted;
      observer_(key, deleted ? std::nullopt : std::optional(entry.change().version()));
      if (key != "/" && ValidatePath(key).ok() && FindCovering(watched_, key) != watched_.end())
        Emit(type, key);
    } else if (const auto sentinel = sentinels_.find(key); sentinel != sentinels_.end()) {
      heard = &sentinel->second;
    }
  }
  if (heard != nullptr) {
    heard->heard.insert(shard.id);
    heard->progress.Notify();
  }
}

void NotificationStreams::NoteIfStray(const Shard& shard, const std::string& key) {
  const bool placed = !shard.hashes.Contains(HashOf(key));
  heard_placed_ |= placed;
  if (!watched_.contains("/") || IsBookkeeping(key) || (!placed && ValidatePath(key).ok())) return;
  const auto listener = router_.context().listener.lock();
  if (listener && !router_.stopped()) listener->OnStrayKey(key);
}

void NotificationStreams::Emit(EventType type, std::string path) {
  if (type == EventType::kResync) ++gaps_;
  const auto listener = router_.context().listener.lock();
  if (listener && !router_.stopped()) listener->OnEvent({type, std::move(path)});
}

Future<void> NotificationStreams::CatchUp() {
  std::vector<Future<void>> shards;
  for (const ShardPtr& shard : router_.shards()) shards.push_back(CatchUpOn(shard));
  return AllOf(std::move(shards));
}

Future<void> NotificationStreams::CatchUpOn(ShardPtr shard) {
  const auto text = co_await keys_.ReadInternal(shard, kCommitOffsetKey, AskOptions());
  METASTORE_CO_CHECK(text);
  const absl::Status behind = MakeError(Error::kUnavailable, "the notifications are behind");
  const std::optional<std::int64_t> applied = ParseNumber<std::int64_t>(*text);
  const auto tap = taps_.find(shard);
  if (!applied || tap == taps_.end() || !tap->second.ready) co_return behind;
  if (tap->second.offset >= applied) co_return absl::OkStatus();
  Future<void> heard = tap->second.catching_up.emplace(*applied, Promise<void>())->second.future();
  const Time deadline = router_.loop().Now() + kCatchUpPatience;
  co_return co_await WithDeadline(router_.loop(), std::move(heard), deadline, behind);
}

Future<void> NotificationStreams::Flush() {
  const absl::Status armed = co_await Armed();
  METASTORE_CO_CHECK(armed);
  const std::string key = fmt::format("{}flush-{:016x}", kScratchPrefix, router_.loop().Random());
  Sentinel& sentinel = sentinels_.try_emplace(key, router_.loop()).first->second;
  const absl::Status status = co_await AwaitSentinel(key, &sentinel);
  sentinels_.erase(key);
  co_return status;
}

// Each shard reports in the order of its log, so what precedes the sentinel has been heard.
Future<void> NotificationStreams::AwaitSentinel(std::string key, Sentinel* sentinel) {
  const auto heard = [sentinel](const ShardPtr& shard) {
    return sentinel->heard.contains(shard->id);
  };
  Mutation put;
  put.key = std::move(key);
  while (!std::ranges::all_of(router_.shards(), heard)) {
    std::vector<Future<Meta>> writes;
    for (const ShardPtr& shard : router_.shards()) {
      if (!heard(shard)) writes.push_back(keys_.Scribble(shard, put));
    }
    absl::Status fatal;
    for (Future<Meta>& write : writes) {
      const auto written = co_await write;
      if (ErrorOf(written) != Error::kUnavailable) fatal.Update(written.status());
    }
    METASTORE_CO_CHECK(fatal);

    const Time deadline = router_.loop().Now() + kSentinelPatience;
    while (!std::ranges::all_of(router_.shards(), heard) && !router_.stopped()) {
      const absl::Status woken = co_await sentinel->progress.Wait(deadline);
      if (!woken.ok()) break;
    }
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal::oxia
