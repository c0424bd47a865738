#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/zookeeper/connection.h"

namespace metastore::internal::zk {

// The server's default. Other members of the ensemble, or the same server after a restart, may not
// be able to read back a larger request. So only a restore of a larger value sends one.
inline constexpr std::size_t kLargestRequest = (1 << 20) - 1;

// Finds out how large a request the server of one connection takes: its jute.maxbuffer.
//
// A server does not tell its limit. It hangs up on a request that is over it, which leaves every
// write in flight in doubt. So a size is first tried out with a read, on a connection made for
// that. Where no such connection can be had, the size is taken to fit.
class RequestLimit : public std::enable_shared_from_this<RequestLimit> {
 public:
  RequestLimit(EventLoop& loop, std::shared_ptr<Connection> connection)
      : loop_(loop), connection_(std::move(connection)) {}

  // Whether a request of this size may be sent. If not, budget() is now smaller than it.
  //   kUnavailable: the connection has ended.
  Future<bool> Admits(std::size_t bytes);
  // The size at which to cut batches.
  std::size_t budget() const;

 private:
  Future<void> Narrow(std::size_t bytes);
  Future<bool> HangsUpOn(std::size_t bytes);

  EventLoop& loop_;
  const std::shared_ptr<Connection> connection_;

  // The limit is at least `taken_`, and below `refused_`. Small requests go untried.
  std::size_t taken_ = 8 << 10;
  std::optional<std::size_t> refused_;
  // One size is tried at a time.
  Slots trials_;
};

}  // namespace metastore::internal::zk
