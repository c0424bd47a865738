// Reads and replaces the access lists of existing nodes.
#pragma once

#include <metastore/backend.h>

#include <string>
#include <vector>

#include "backends/zookeeper/session.h"

namespace metastore::internal::zk {

// As on Backend. `session` and `chroot` must outlive the futures.
Future<std::vector<Result<AccessList>>> GetAccessLists(ZooKeeperSession& session,
                                                       const Chroot& chroot,
                                                       std::vector<std::string> paths);
Future<std::vector<absl::Status>> SetAccessLists(ZooKeeperSession& session, const Chroot& chroot,
                                                 std::vector<AccessChange> changes);

}  // namespace metastore::internal::zk
