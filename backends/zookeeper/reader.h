#pragma once

#include <metastore/backend.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backends/zookeeper/session.h"
#include "backends/zookeeper/side_connection.h"

namespace metastore::internal::zk {

// Reads and watches. It keeps a side connection to the session's server, and reads through the
// session's own connection while it has none. Paths are the server's.
class Reader : public std::enable_shared_from_this<Reader> {
 public:
  Reader(const BackendContext& context, std::shared_ptr<Session> session);

  // Call this once the session has started.
  void Start() { Run().Detach(); }
  // Call this whenever the session gains or loses its connection.
  void OnConnectionChanged();
  // Fails all that waits.
  void Stop(absl::Status cause);

  // One node for each path. It sees every write that was noted, and every change that was reported.
  Future<std::vector<Node>> Read(Query query, std::vector<std::string> paths, bool fresh);
  // Call this on each answer to a transaction.
  void NoteWrite() { behind_ = behind_ || (ready_ && !same_server_); }
  // How many values one request can ask for, if they are as large as the recent ones.
  std::size_t window() const { return window_; }

  // As on Backend.
  Future<void> Watch(std::string path);
  void Unwatch(const std::string& path);
  Future<void> FlushWatches();

 private:
  using Armed = std::shared_ptr<Promise<void>>;

  Future<void> Run();
  Future<void> Attach(HostPort address);
  Future<void> ReadConfig(std::shared_ptr<SideConnection> side);
  void Arm(const std::string& path, Armed armed);
  void OnChange(EventType type, std::string_view path);
  void Report(EventType type, std::string_view path);
  void Adapt(const std::vector<Node>& nodes);

  const std::shared_ptr<EventLoop> loop_;
  const Log log_;
  const Chroot chroot_;
  const std::weak_ptr<BackendListener> listener_;
  const std::shared_ptr<Session> session_;

  Signal wake_;
  absl::Status stopped_;
  std::shared_ptr<SideConnection> side_;
  // The side connection has caught up, and has its watches.
  bool ready_ = false;
  std::vector<Promise<void>> awaiting_ready_;
  bool same_server_ = true;
  // The next read goes to a server that may lack something that the other has shown.
  bool behind_ = false;

  // Each promise is pending until its watch is first set.
  std::map<std::string, Armed> watches_;
  std::size_t window_ = 16;
};

}  // namespace metastore::internal::zk
