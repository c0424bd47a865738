// The server's namespaces, and their shards at work: on a clock, with a journal and with watchers.
// All of it belongs to one event loop.
#pragma once

#include <metastore/subscription.h>

#include <atomic>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/async.h"
#include "server/server.h"
#include "server/shard.h"

namespace metastore::internal::server {

class Node;

// Whoever learns something from a leader waits for Node::Stored before it tells a client.
class Leader {
 public:
  Leader(Node& node, Shard shard) : node_(node), shard_(std::move(shard)) {}

  const Shard& shard() const { return shard_; }

  // absl::IsResourceExhausted if the disk lacks room for it.
  absl::StatusOr<pb::WriteReply> Write(pb::WriteRequest request);
  absl::StatusOr<std::int64_t> CreateSession(const pb::CreateSessionRequest& request);
  // These are false if there is no such session.
  bool KeepAlive(std::int64_t session);
  bool CloseSession(std::int64_t session);

  // Notifies `signal` after each write, until the subscription ends.
  Subscription Follow(Signal& signal);

 private:
  friend class Node;
  struct ClientSession {
    ClientSession(EventLoop& loop, Duration timeout) : timeout(timeout), expiry(loop) {}

    Duration timeout;
    Timer expiry;
  };

  // Gives each stored session a whole timeout.
  void RestoreSessions();
  void StartSession(std::int64_t session, Duration timeout);
  // Trims the notifications, stores all that has changed, and wakes the followers.
  void Publish();

  Node& node_;
  Shard shard_;
  std::map<std::int64_t, ClientSession> sessions_;
  std::set<Signal*> followers_;
};

// The shards of a namespace have consecutive ids.
struct Layout {
  std::int64_t first_id = 0;
  int shards = 0;
};

class Node {
 public:
  Node(ServerOptions options, EventLoop& loop, Journal& journal);

  // Takes over what a folder holds.
  absl::Status Load(std::vector<Commit> contents);

  // Creates the namespace if it is new.
  absl::StatusOr<Layout> Open(const std::string& space);
  // Null if there is no such shard.
  Leader* Find(std::int64_t id);

  // Completes once all changes so far are in the journal.
  Future<void> Stored();

  ServerStats Stats() const;
  // For those who count. Its `sessions` is not kept up.
  ServerStats& counts() { return counts_; }

  const ServerOptions& options() const { return options_; }
  EventLoop& loop() const { return loop_; }

 private:
  friend class Leader;

  absl::Status LoadNamespace(const std::string& space, const std::vector<Commit*>& tables);
  // `floor` is the namespace's counter for kAnyShard.
  Layout Create(const std::string& space, std::int64_t floor);
  void AddShards(const std::string& space, Layout layout);
  absl::Status CheckRoom(const pb::WriteRequest& request) const;
  void Store(Commit commit);
  void TrimNowAndThen();

  const ServerOptions options_;
  EventLoop& loop_;
  Journal& journal_;
  // Belongs to the journal's callbacks, which use it once and may outlive the node.
  const std::shared_ptr<Log> log_of_failure_ = std::make_shared<Log>(options_.log);
  // What the journal has been given and has yet to write. Its callbacks share this too.
  const std::shared_ptr<std::atomic<std::uint64_t>> unstored_bytes_ =
      std::make_shared<std::atomic<std::uint64_t>>(0);
  std::map<std::string, Layout> layouts_;
  std::map<std::int64_t, Leader> leaders_;
  Timer trim_;
  ServerStats counts_;
};

}  // namespace metastore::internal::server
