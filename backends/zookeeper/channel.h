#pragma once

#include <metastore/future.h>

#include <span>
#include <string>
#include <vector>

#include "backends/zookeeper/protocol.h"

namespace metastore::internal::zk {

// What both kinds of connection can do. Paths are the server's. Requests are served in the order
// of the calls, and fail with kUnavailable if the connection ends first.
class Channel {
 public:
  virtual ~Channel() = default;

  // Commits a transaction that changes nothing. That proves a quorum, and the server has then
  // applied all that was committed before. ZooKeeper's `sync` promises neither: a leader answers
  // it alone, even one that has been deposed.
  virtual Future<void> Barrier() = 0;

  // One node for each path. kUnsupported if this kind of connection lacks the query.
  virtual Future<std::vector<Node>> Read(Query query, std::span<const std::string> paths) = 0;
};

// The results of requests that are all on their way, or the first error.
template <typename T>
Future<std::vector<T>> Collect(std::vector<Future<T>> requests) {
  std::vector<T> results;
  results.reserve(requests.size());
  for (Future<T>& request : requests) {
    Result<T> result = co_await request;
    if (!result.ok()) co_return result.status();
    results.push_back(*std::move(result));
  }
  co_return results;
}

// The outcome of a barrier that got `code`. The right to read the root is beside the point.
inline absl::Status BarrierStatus(Code code) {
  return code == Code::kNoAuth ? absl::OkStatus() : ToStatus(code, "/");
}

}  // namespace metastore::internal::zk
