#pragma once

#include <metastore/log.h>
#include <metastore/url.h>

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/zookeeper/channel.h"
#include "backends/zookeeper/endpoint.h"
#include "backends/zookeeper/tunnel.h"
#include "core/async.h"

namespace metastore::internal::zk {

// What lets a session go on over a new connection.
struct Ticket {
  SessionId session = 0;
  std::array<char, 16> password = {};
};

// One TCP connection of a session: a handle of the single-threaded C client, driven by the loop.
//
// The handle never reconnects by itself. If it did, it would resolve names on the loop, wait most
// of a session timeout for each dead server, and after a failed send carry half a request over
// to the next one. ZooKeeperSession makes a new Connection instead.
class Connection final : public Channel {
 public:
  // `acl` is as in Access. `on_end` is called once, maybe inside a call, so it should only signal.
  Connection(EventLoop& loop, Log log, Endpoint endpoint, std::vector<Acl> acl, Task on_end);
  ~Connection() override;
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  // Starts a session, or goes on with the one of `ticket`. Call it first, and wait for it.
  //   kSessionLost: that session has expired.
  Future<void> Open(Duration session_timeout, const std::optional<Ticket>& ticket);

  const Endpoint& endpoint() const { return endpoint_; }
  const HostPort& address() const { return endpoint_.address; }
  const Ticket& ticket() const { return ticket_; }
  Duration granted_timeout() const { return granted_timeout_; }
  // Why the connection ended; OK until then.
  const absl::Status& ended() const { return ended_; }
  // The server hung up without granting a session.
  bool turned_away() const { return turned_away_; }

  // Ends the connection if the server owes a reply and is silent for this long. Without it, the C
  // client waits for two thirds of the session timeout.
  void SetPatience(Duration patience);

  Future<void> Barrier() override;
  Future<std::vector<Node>> Read(Query query, std::span<const std::string> paths) override;

  struct AclReply {
    Code code = Code::kOk;
    std::vector<Acl> acl;
  };
  Future<AclReply> ReadAcl(const std::string& path);
  Future<std::vector<AclReply>> ReadAcls(std::span<const std::string> paths);

  // These three fail with kUnavailable if nothing was sent, and kOutcomeUnknown if no reply came.
  // Applies all of `ops` or none.
  Future<Verdict> Commit(const std::vector<Op>& ops);
  Future<Code> WriteAcl(const std::string& path, const std::vector<Acl>& acl);
  // Changes the ensemble if it is at `version`. The node's data is the new configuration.
  Future<Node> Reconfigure(const std::string& joining, const std::string& leaving,
                           std::int64_t version);

  // Waits for the replies that are due, then ends the session. Only Abort bounds the wait.
  Future<void> EndSession();
  // Drops the connection, and leaves the session to the server.
  void Abort(absl::Status cause);

 private:
  struct Handle;
  struct Answer;
  using Completion = absl::AnyInvocable<void(const Answer&)>;

  template <typename T, typename Start, typename Convert>
  Future<T> Request(Error if_lost, Start start, Convert convert);
  Future<Verdict> CommitAlone(const Op& op);
  Future<Verdict> CommitTogether(const std::vector<Op>& ops, Error if_lost);
  static void Complete(const void* connection, Answer answer);

  bool connected() const;
  void OnReady(int revents);
  void OnTimer();
  void Poll();
  void OnFailure(int result, int error_number);
  void Fail(const absl::Status& cause);

  EventLoop& loop_;
  const Log log_;
  const Endpoint endpoint_;
  const std::vector<Acl> acl_;
  Task on_end_;

  // Only with TLS or SASL. Otherwise the C client has the server to itself.
  std::optional<Tunnel> tunnel_;
  std::unique_ptr<Handle> handle_;
  // A duplicate of the C client's socket, which it closes without notice.
  int socket_ = -1;
  int events_ = 0;
  Timer timer_;

  Promise<void> opened_;
  Ticket ticket_;
  Duration granted_timeout_{};
  absl::Status ended_;
  bool turned_away_ = false;

  // In the order of the requests, which is that of the replies.
  std::deque<Completion> pending_;
  Signal drained_;
  std::optional<Duration> patience_;
  Time silent_since_;
};

}  // namespace metastore::internal::zk
