#pragma once

#include <metastore/backend.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "backends/zookeeper/connection.h"
#include "backends/zookeeper/request_limit.h"
#include "backends/zookeeper/server_list.h"
#include "backends/zookeeper/side_connection.h"
#include "core/async.h"

namespace metastore::internal::zk {

// The URL parameter that, when "false", keeps a client to the hosts of its URL.
inline constexpr const char* kFollowParameter = "follow_ensemble";
// The one that, when it is there, turns TLS on.
inline constexpr const char* kTlsParameter = "tls";

// One ZooKeeper session, kept on whichever server will have it until it expires or is closed.
class ZooKeeperSession : public std::enable_shared_from_this<ZooKeeperSession> {
 public:
  // Told of each change after Start has succeeded, and before Close. Never from inside a call.
  struct Hooks {
    // It is called again if there is a new cause.
    std::function<void(const absl::Status& cause)> disconnected = [](const absl::Status&) {};
    std::function<void()> reconnected = [] {};
    std::function<void(const absl::Status& cause)> expired = [](const absl::Status&) {};
    // With assured_timeout(), which holds for a request that was `sent` then or later.
    std::function<void(Duration timeout, Time sent)> timeout_changed = [](Duration, Time) {};
  };

  ZooKeeperSession(const BackendContext& context, Resolver resolver);

  // Tries each server once.
  Future<void> Start(Hooks hooks);
  // Ends the session, on the server too if that is quick. It is idempotent.
  Future<void> Close();

  // The present connection. Its server has applied all that the session ever saw or wrote.
  //   kUnavailable: there is none just now. kSessionLost: there will be none.
  absl::StatusOr<std::shared_ptr<Connection>> connection() const;

  // These hold once Start has succeeded.
  SessionId id() const { return ticket_->session; }
  Duration timeout() const { return timeout_; }
  // How long the session surely lasts after a heartbeat is sent.
  Duration assured_timeout() const;
  // That of the present connection, or else of the last.
  const std::shared_ptr<RequestLimit>& request_limit() const { return request_limit_; }
  const Access& access() const { return access_; }
  const ServerList& servers() const { return *servers_; }
  bool standalone() const { return standalone_; }

  // Whether `other`, a session just started at the present address, is surely on the same server.
  // Behind a load balancer it need not be.
  bool SharesServerWith(SessionId other) const;

  // Takes note of the value of kConfigPath.
  void OnConfig(const Node& config);
  // Takes note of a transaction that a server has shown to be committed.
  void NoteZxid(std::int64_t zxid) { last_zxid_ = std::max(last_zxid_, zxid); }

 private:
  Future<void> Run(Promise<void> started);
  Future<void> Recover();
  Future<void> TryEachServer();
  Future<void> FindWrongPort(std::vector<HostPort> addresses);
  Future<void> Survey(Endpoint endpoint, Duration limit);
  Future<void> TryServer(Endpoint endpoint, Duration limit);
  std::vector<HostPort> MembersOf(const Node& config, const HostPort& source) const;
  void SetTimeout(Duration timeout, Time sent);
  std::optional<HostPort> NextServer(const std::vector<HostPort>& tried) const;
  void GiveUp();

  const std::shared_ptr<EventLoop> loop_;
  const Log log_;
  const Credentials credentials_;
  const bool follow_;
  Access access_;
  Security security_;
  Hooks hooks_;
  // What a server has granted, or may be about to; and the last assured_timeout() that was told.
  Duration timeout_;
  Duration told_timeout_{};
  std::int64_t last_zxid_ = 0;

  // Wakes Run when a connection or a lookup ends, and at Close.
  const std::shared_ptr<Signal> wake_;
  const std::shared_ptr<ServerList> servers_;
  // The latest connection, which is `ready_` once it may be used.
  std::shared_ptr<Connection> connection_;
  bool ready_ = false;
  std::shared_ptr<RequestLimit> request_limit_;
  std::shared_ptr<SideConnection> survey_;
  int silent_surveys_ = 0;  // since the last connection
  std::optional<Ticket> ticket_;
  // The server that the session was last on, and whether it has been on another connection.
  HostPort last_server_;
  bool moved_ = false;
  bool standalone_ = false;

  std::optional<Future<void>> running_;
  // Why no more requests are taken; OK until then.
  absl::Status over_;
  bool given_up_ = false;
};

}  // namespace metastore::internal::zk
