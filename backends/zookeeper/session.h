#pragma once

#include <metastore/backend.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "backends/zookeeper/connection.h"
#include "backends/zookeeper/server_list.h"
#include "core/async.h"

namespace metastore::internal::zk {

// The URL parameter that, when "false", keeps a client to the hosts of its URL.
inline constexpr const char* kFollowParameter = "follow_ensemble";

// One ZooKeeper session, kept on whichever server will have it until it expires or is closed.
class Session : public std::enable_shared_from_this<Session> {
 public:
  // Told of each change after Start has succeeded, and before Close. Never from inside a call.
  struct Hooks {
    std::function<void(const absl::Status& cause)> disconnected = [](const absl::Status&) {};
    std::function<void()> reconnected = [] {};
    std::function<void(const absl::Status& cause)> expired = [](const absl::Status&) {};
  };

  Session(const BackendContext& context, Resolver resolver);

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
  const Access& access() const { return access_; }
  bool standalone() const { return standalone_; }

  // Whether `other`, a session just started at the present address, is surely on the same server.
  // Behind a load balancer it need not be.
  bool SharesServerWith(SessionId other) const;

  // Takes note of the value of kConfigPath.
  void OnConfig(const Node& config);

 private:
  Future<void> Run(Promise<void> started);
  Future<void> Recover();
  Future<void> TryEachServer();
  Future<void> TryServer(HostPort address, Duration limit);
  std::optional<HostPort> NextServer(const std::vector<HostPort>& tried) const;
  void GiveUp();

  const std::shared_ptr<EventLoop> loop_;
  const Log log_;
  const Credentials credentials_;
  const bool follow_;
  Access access_;
  Hooks hooks_;
  Duration timeout_;

  // Wakes Run when a connection or a lookup ends, and at Close.
  const std::shared_ptr<Signal> wake_;
  const std::shared_ptr<ServerList> servers_;
  // The latest connection, which is `ready_` once it may be used.
  std::shared_ptr<Connection> connection_;
  bool ready_ = false;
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
