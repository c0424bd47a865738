// A session's watched paths, on one stream that survives a change of member.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/etcd/connection.h"
#include "core/async.h"

namespace metastore::internal::etcd {

// Each outermost watched path has a feed, which is a watch on the server. Feeds never nest, so a
// change arrives once and in order. Each path remembers the revision that it has been told of, so
// a feed can be replaced at any time by others that start there.
//
// Belongs to the loop.
class Watches : public std::enable_shared_from_this<Watches> {
 public:
  explicit Watches(std::shared_ptr<Connection> connection);

  // As on Backend.
  Future<void> Watch(const std::string& path);
  void Unwatch(const std::string& path);
  bool empty() const { return paths_.empty(); }

  // Completes once all changes up to `revision` have been reported. It must be the revision of a
  // write below the prefix: only a change shows how far a feed has come, since etcd 3.4's answer
  // to a progress request can overtake earlier events.
  Future<void> CatchUp(std::int64_t revision);
  // Covers whatever has not been reported yet with a kResync.
  void ResyncAll();

 private:
  struct Path {
    // Changes up to this revision need no report. Unset until a feed covers the path, and again
    // once etcd has compacted changes that it was not told of.
    std::optional<std::int64_t> told;
    std::optional<Promise<void>> started;
  };
  struct Change {
    Event event;
    std::int64_t revision;
  };
  struct Feed {
    std::int64_t id = 0;
    bool created = false;
    // It has delivered every change up to this revision.
    std::int64_t revision = 0;
    // From fragments whose last is still to come.
    std::vector<Change> changes;
  };
  using Paths = std::map<std::string, Path, std::less<>>;
  using Feeds = std::map<std::string, Feed, std::less<>>;

  Future<void> Run();
  // False if the stream has to be opened again.
  bool Handle(const pb::WatchReply& reply);
  bool HandleCreated(const pb::WatchReply& reply);
  void HandleRefusal(const std::string& path, const std::string& reason);
  void HandleCancelled(const std::string& path, std::int64_t compact_revision);
  void HandleChanges(const std::string& root, const pb::WatchReply& reply);
  void Report(Event event);
  void FinishCatchUps();

  Feeds::iterator FeedOf(std::string_view path);
  // Gives a feed to all that need one at or below `path`.
  void CoverAll(const std::string& path);
  void OpenFeed(const std::string& path);
  void CloseFeed(Feeds::iterator feed);
  void Start(const std::string& path, Path& watched, std::int64_t revision);

  std::shared_ptr<Connection> connection_;
  bool running_ = false;
  std::optional<rpc::Stream> stream_;
  Timer retry_;
  Paths paths_;
  Feeds feeds_;
  std::map<std::int64_t, std::string> feed_paths_;
  // A refusal names no feed, but etcd answers in the order that it was asked.
  std::deque<std::int64_t> unanswered_;
  std::int64_t last_id_ = 0;
  // The highest that a feed has reached.
  std::int64_t revision_ = 0;
  // While there are any, one feed covers "/".
  std::multimap<std::int64_t, Promise<void>> catch_ups_;
};

}  // namespace metastore::internal::etcd
