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
// owner keeps the feed until then.
class Feed {
 public:
  // `observer` hears of every changed key, watched or not, with its version unless it is deleted.
  using Observer = std::function<void(const std::string& key, std::optional<std::int64_t> version)>;
  Feed(Keyspace& keys, Observer observer);

  // As on Backend.
  Future<void> Watch(std::string path);
  void Unwatch(const std::string& path) { watched_.erase(path); }
  Future<void> Flush();

 private:
  // Our place in one shard's notifications.
  struct Tap {
    Tap() = default;

    std::optional<rpc::Stream> stream;
    std::string address;
    std::optional<std::int64_t> offset;
    // Whatever a read can miss from now on will be reported.
    bool ready = false;
  };
  // A Flush, and the shards on which its sentinel has come back.
  struct Sentinel {
    explicit Sentinel(EventLoop& loop) : progress(loop) {}

    std::set<std::int64_t> heard;
    Signal progress;
  };

  Future<void> Armed();
  void Arm(absl::Status status);
  Future<void> Supervise();
  Future<void> Follow(ShardPtr shard);
  Future<void> Position(ShardPtr shard, Tap* tap);
  Future<void> Drain(ShardPtr shard, Tap* tap, bool resumed);
  void MarkReady(Tap& tap);
  void Dispatch(const Shard& shard, const wire::oxia::NotificationBatch& batch);
  void ReportIfStray(const Shard& shard, const std::string& key);
  bool IsWatched(std::string_view path) const;
  void Emit(EventType type, std::string path);
  Future<void> AwaitSentinel(std::string key, Sentinel* sentinel);

  Keyspace& keys_;
  Router& router_;
  const Observer observer_;
  std::set<std::string, std::less<>> watched_;
  std::map<ShardPtr, Tap> taps_;
  std::map<std::string, Sentinel> sentinels_;
  bool started_ = false;
  // Set once every shard is tapped, or one cannot be.
  std::optional<absl::Status> armed_;
  std::vector<Promise<void>> waiting_;
};

}  // namespace metastore::internal::oxia
