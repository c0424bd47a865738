#pragma once

#include <deque>
#include <string>
#include <string_view>

#include "backends/zookeeper/channel.h"
#include "backends/zookeeper/connection.h"
#include "backends/zookeeper/stream.h"
#include "backends/zookeeper/wire.h"
#include "core/async.h"

namespace metastore::internal::zk {

// A connection for what the C client lacks: recursive watches, counts, and many reads in
// one request. It has a session of its own, which owns nothing, changes nothing and ends with it.
class SideConnection final : public Channel {
 public:
  // They get the server's paths, as each message arrives, and so in the server's order.
  struct Handlers {
    // These two are never called inside a call to the connection.
    absl::AnyInvocable<void(EventType, std::string_view)> on_change;
    // For each path of a read of Query::kWatchedChildren.
    absl::AnyInvocable<void(const std::string&, const Node&)> on_listing;
    // It is called once, maybe inside a call, so it should only signal.
    Task on_end;
  };

  // One that sets no watch needs no handlers.
  explicit SideConnection(EventLoop& loop, Handlers handlers = {});
  ~SideConnection() override;
  SideConnection(const SideConnection&) = delete;
  SideConnection& operator=(const SideConnection&) = delete;

  // Call it first, and wait for it.
  Future<void> Open(const Endpoint& endpoint, Duration session_timeout);

  SessionId session() const { return session_; }
  Duration granted_timeout() const { return timeout_; }
  // The server had applied this transaction when it last replied.
  std::int64_t last_zxid() const { return last_zxid_; }
  // Why the connection ended; OK until then.
  const absl::Status& ended() const { return ended_; }
  // It was the other side that ended it.
  bool hung_up() const { return stream_.hung_up(); }

  // Every change that was committed before a barrier is reported before it completes.
  Future<void> Barrier() override;
  Future<std::vector<Node>> Read(Query query, std::span<const std::string> paths) override;
  // For one or more paths.
  Future<std::vector<Connection::AclReply>> ReadAcls(std::span<const std::string> paths);
  //   kUnsupported: the server has no recursive watches.
  Future<void> Watch(std::string_view path);
  void Unwatch(std::string_view path);

  // Asks the server to end the session, and hangs up without waiting.
  void Close();
  // Likewise, but waits for the server to hang up, which frees its place under maxClientCnxns.
  Future<void> Finish();

 private:
  struct Pending {
    wire::Xid xid = 0;
    // Gets the reply, or null if none will come. An error that it returns ends the connection.
    absl::AnyInvocable<absl::Status(const wire::Reply*)> complete;
  };

  wire::Xid NextXid();
  template <typename T, typename Decode>
  Future<T> Request(wire::Xid xid, std::string_view frame, Decode decode, bool may_shed = true);
  Future<Node> ReadAlone(Query query, const std::string& path);
  Stream::Handlers StreamHandlers();
  void Send(std::string_view frame) { stream_.Write(frame); }
  void OnInput(std::string_view& unread);
  absl::Status OnHandshake(std::string_view frame);
  absl::Status OnFrame(std::string_view frame);
  void OnTimer();
  void End(const absl::Status& cause);

  EventLoop& loop_;
  Handlers handlers_;

  std::string name_;
  std::vector<std::string> digests_;
  Stream stream_;

  Promise<void> opened_;
  SessionId session_ = 0;
  std::int64_t last_zxid_ = 0;
  absl::Status ended_;
  Promise<void> finished_;
  wire::Xid last_xid_ = 0;
  std::deque<Pending> pending_;

  Duration timeout_{};
  int silent_ticks_ = 0;
  Timer timer_;
};

}  // namespace metastore::internal::zk
