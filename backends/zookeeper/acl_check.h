#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backends/zookeeper/session.h"
#include "backends/zookeeper/side_connection.h"

namespace metastore::internal::zk {

// Reads the access lists of many nodes.
//
// Each list takes a request of its own. The server takes one request from each connection whenever
// its threads wake, and waking them costs more than the answer. So many requests are spread over
// several connections, the *lanes*, which makes them about four times as fast. If the server does
// not grant all the lanes, the session's own connection is used.
//
// One call at a time, and it must outlive the call.
class AclCheck {
 public:
  AclCheck(EventLoop& loop, ZooKeeperSession& session) : loop_(loop), session_(session) {}

  using Replies = std::vector<Connection::AclReply>;

  // One for each of the server's `paths`. It sees every change that was committed before the call.
  Future<Replies> Read(std::vector<std::string> paths);
  // Likewise: whether each exists, with a list that is not open to all.
  Future<std::vector<bool>> AreRestricted(std::vector<std::string> paths);

 private:
  // A call's paths, which the lanes take in turns.
  struct Work {
    std::span<const std::string> paths;
    std::size_t next = 0;
    Replies replies;
  };

  Future<void> CatchUp();
  Future<void> OpenLanes();
  Future<void> AskOnLane(SideConnection* lane, Work* work);
  Future<Replies> AskOnSession(std::span<const std::string> paths);

  EventLoop& loop_;
  ZooKeeperSession& session_;
  std::vector<std::unique_ptr<SideConnection>> lanes_;
  // The session's connection when the lanes were opened. They lead to its server.
  std::shared_ptr<Connection> beside_;
  int failures_ = 0;
};

}  // namespace metastore::internal::zk
