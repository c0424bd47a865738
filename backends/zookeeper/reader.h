#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backends/zookeeper/listing_audit.h"
#include "backends/zookeeper/session.h"
#include "backends/zookeeper/side_connection.h"

namespace metastore::internal::zk {

// Reads and watches, on a side connection to the session's server. Paths are the server's.
//
// Without a side connection it reads through the session's own. If that lasts, as it does on a
// server that has no connection to spare or no recursive watches, it polls: watchers get a kResync
// each second, and so find every change by reading.
class Reader : public std::enable_shared_from_this<Reader> {
 public:
  Reader(const BackendContext& context, std::shared_ptr<ZooKeeperSession> session);

  // Call this once the session has started.
  void Start() { Run(); }
  // Call this whenever the session gains or loses its connection.
  void OnConnectionChanged();
  // Fails all that waits.
  void Stop(absl::Status cause);

  // One node for each path. It sees every write that was noted, and every change that was reported.
  Future<std::vector<Node>> Read(Query query, std::vector<std::string> paths, bool fresh);
  // Call this on each answer to a transaction, or to a listing that was sent behind one.
  void NoteWrite() { doubts_ += ready_ && !same_server_ ? 1 : 0; }
  // How many values one request can ask for, if they are as large as the recent ones.
  std::size_t window() const { return window_; }

  // As on Backend.
  Future<void> Watch(std::string path);
  void Unwatch(const std::string& path);
  Future<void> FlushWatches();
  // Whether `path` is at or below a watch.
  bool Watches(std::string_view path) const;

 private:
  using Armed = std::shared_ptr<Promise<void>>;

  Background Run();
  Future<void> Attach(Endpoint endpoint);
  void OnSideEnded();
  void Poll();
  Future<void> ReadConfig(std::shared_ptr<Channel> channel);
  Future<std::size_t> CountForOneRequest(Query query, std::span<const std::string> paths);
  void Adapt(const std::vector<Node>& nodes);

  Background Arm(std::string path, Armed armed);
  bool IsAuditedRoot(const std::string& path) const;
  void OnChange(EventType type, std::string_view path);
  void OnListing(const std::string& path, const Node& listing);
  void ScheduleAudit();
  void Report(EventType type, std::string_view path);

  const std::shared_ptr<EventLoop> loop_;
  const Log log_;
  const Chroot chroot_;
  const std::weak_ptr<BackendListener> listener_;
  const std::shared_ptr<ZooKeeperSession> session_;

  Signal wake_;
  absl::Status stopped_;
  std::shared_ptr<SideConnection> side_;
  // The side connection has caught up, and has its watches.
  bool ready_ = false;
  // Woken when it is, and at each poll.
  WaitList<> awaiting_ready_;
  bool same_server_ = true;
  // Counts the times that one connection's server may have shown what the other's lacks. A read
  // needs a barrier first, unless one has succeeded since the latest of them.
  std::uint64_t doubts_ = 0;
  std::uint64_t doubts_settled_ = 0;
  std::size_t window_ = 16;

  // Why the last side connection ended, and how many polls have stood in for it.
  std::string obstacle_;
  int polls_ = 0;
  Timer poll_timer_;

  // Each promise is pending until its watch first works.
  std::map<std::string, Armed, std::less<>> watches_;
  ListingAudit audit_;
  Timer audit_timer_;
  Time audit_at_;
};

}  // namespace metastore::internal::zk
