// Which names and values a ZooKeeper server takes, beyond those that every store does.
#pragma once

#include <metastore/backend.h>

#include <cstddef>
#include <vector>

#include "backends/zookeeper/session.h"

namespace metastore::internal::zk {

// The exact size of a request that does nothing but set a node's value. No other request can carry
// a larger value.
constexpr std::size_t BytesOfSet(std::size_t path_bytes, std::size_t value_bytes) {
  return 20 + path_bytes + value_bytes;
}

// As on Backend. `session` and `chroot` must outlive the future.
Future<std::vector<absl::Status>> CheckRecords(ZooKeeperSession& session, const Chroot& chroot,
                                               std::vector<RecordSize> records);

}  // namespace metastore::internal::zk
