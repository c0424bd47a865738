// Turns the notifications of every shard into events.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "backends/oxia/keyspace.h"

namespace metastore::wire::oxia {
class NotificationBatch;
}

namespace metastore::internal::oxia {

// Oxia sends every change of a shard to every listener, so watches cost the server nothing and are
// filtered here. The streams start with the first watch, and last until the router closes. Its
// owner keeps it until then.
class NotificationStreams {
 public:
  // `observer` hears of every changed key, watched or not, with its version unless it is deleted.
  using Observer = std::function<void(const std::string& key, std::optional<std::int64_t> version)>;
  NotificationStreams(Keyspace& keys, Observer observer);

  // As on Backend.
  Future<void> Watch(std::string path);
  void Unwatch(const std::string& path) { watched_.erase(path); }
  Future<void> Flush();

  // Starts the streams, and completes once every shard is tapped.
  Future<void> Armed();
  // Completes once all that a read could see at the call has been heard. Unlike Flush it writes
  // nothing, and it soon gives up: an entry that has no notification is never heard.
  Future<void> CatchUp();
  // How often changes may have been missed.
  std::uint64_t gaps() const { return gaps_; }
  // Whether any put has gone to another shard than its key's.
  bool heard_placed() const { return heard_placed_; }

 private:
  // Our place in one shard's notifications.
  struct Tap {
    Tap() = default;

    std::optional<rpc::Stream> stream;
    std::string address;
    std::optional<std::int64_t> offset;
    // Whatever a read can miss from now on will be reported.
    bool ready = false;
    // By the offset that each waits for.
    std::multimap<std::int64_t, Promise<void>> catching_up;
  };
  // A Flush, and the shards on which its sentinel has come back.
  struct Sentinel {
    explicit Sentinel(EventLoop& loop) : progress(loop) {}

    std::set<std::int64_t> heard;
    Signal progress;
  };

  Future<void> CatchUpOn(ShardPtr shard);
  void Arm(absl::Status status);
  Future<void> Supervise();
  Future<void> Follow(ShardPtr shard);
  Future<void> Position(ShardPtr shard, Tap* tap);
  Future<void> Drain(ShardPtr shard, Tap* tap, bool resumed);
  void MarkReady(Tap& tap);
  void Dispatch(const Shard& shard, const wire::oxia::NotificationBatch& batch);
  void NoteIfStray(const Shard& shard, const std::string& key);
  void Emit(EventType type, std::string path);
  Future<void> AwaitSentinel(std::string key, Sentinel* sentinel);

  Keyspace& keys_;
  Router& router_;
  const Observer observer_;
  std::set<std::string, std::less<>> watched_;
  std::map<ShardPtr, Tap> taps_;
  std::map<std::string, Sentinel> sentinels_;
  bool started_ = false;
  std::uint64_t gaps_ = 0;
  bool heard_placed_ = false;
  // Set once every shard is tapped, or one cannot be.
  std::optional<absl::Status> armed_;
  WaitList<> waiting_;
};

}  // namespace metastore::internal::oxia
