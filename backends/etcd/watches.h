// A session's watched paths, on one stream that survives a change of member.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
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
  // Call it after each heartbeat that was answered. It gives up on a stream that has gone deaf.
  void CheckStream();

 private:
  struct Path {
    // Changes up to this revision need no report. Unset until a feed covers the path, and again
    // once etcd has compacted changes that it was not told of.
    std::optional<std::int64_t> told;
    std::optional<Promise<void>> started;
    // etcd has stopped allowing it. Until the next try, the paths below have feeds of their own.
    bool refused = false;
  };
  struct Change {
    Event event;
    std::int64_t revision;
  };
  struct Feed {
    std::int64_t id = 0;
    // Set once the server has created it. grpc-proxy ignores `id`, and numbers feeds itself.
    std::optional<std::int64_t> server_id;
    // It has delivered every change up to this revision.
    std::int64_t revision = 0;
    // From fragments whose last is still to come.
    std::vector<Change> changes;
  };
  // A request to create a feed, which may have been closed since.
  struct Request {
    std::string path;
    std::int64_t id;
  };
  // What holds for one stream only.
  struct Link {
    explicit Link(rpc::Stream opened) : stream(std::move(opened)) {}

    rpc::Stream stream;
    // Connection::logins when it was opened.
    std::uint64_t logins = 0;
    // A refusal names no feed, so answers are matched by their order. A member answers in the
    // order that it was asked. A proxy does not, and is asked for one feed at a time.
    enum class Peer { kUnknown, kMember, kProxy } peer = Peer::kUnknown;
    std::deque<Request> unsent;
    std::deque<Request> unanswered;
    // By Feed::server_id.
    std::map<std::int64_t, std::string> feed_paths;
    // The heartbeats that were answered while a request was not, and the time of the first.
    int beats_in_silence = 0;
    Time silent_since;
  };
  using Paths = std::map<std::string, Path, std::less<>>;
  using Feeds = std::map<std::string, Feed, std::less<>>;

  Background Run();
  Future<void> ReadStream(Backoff& backoff);
  // False if the stream has to be opened again.
  bool Handle(const pb::WatchReply& reply);
  bool HandleCreated(const pb::WatchReply& reply);
  void HandleRefusal(const std::string& path, const absl::Status& refusal);
  void HandleCancelled(const std::string& path, std::int64_t compact_revision);
  void HandleChanges(const std::string& root, const pb::WatchReply& reply);
  void Report(Event event);
  void FinishCatchUps();

  Feeds::iterator FeedOf(std::string_view path);
  // Gives a feed to all that need one at or below `path`.
  void CoverAll(const std::string& path);
  void OpenFeed(const std::string& path);
  void SendRequests();
  Feeds::iterator FeedFor(const Request& request);
  void CancelOnServer(std::int64_t server_id);
  void CloseFeed(Feeds::iterator feed);
  void Start(const std::string& path, Path& watched, std::int64_t revision);

  std::shared_ptr<Connection> connection_;
  bool running_ = false;
  std::optional<Link> link_;
  Timer retry_;
  Paths paths_;
  Feeds feeds_;
  std::int64_t last_id_ = 0;
  // While there are any, one feed covers "/".
  std::multimap<std::int64_t, Promise<void>> catch_ups_;
};

}  // namespace metastore::internal::etcd
