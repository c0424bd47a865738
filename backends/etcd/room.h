// What a member's status tells: whether more records fit under its quota, and its release.
#pragma once

#include <metastore/future.h>

#include <cstdint>
#include <memory>
#include <string>

#include "backends/etcd/connection.h"

namespace metastore::internal::etcd {

// As much as the member tells. Some releases give their status only to root, and before 3.6 the
// quota is only among the metrics.
Future<pb::StatusReply> ReadStatus(std::shared_ptr<Connection> connection);

// As on Backend. It goes by the member in use.
Future<void> CheckRoom(std::shared_ptr<Connection> connection, std::uint64_t records,
                       std::uint64_t bytes);
Future<std::string> ServerVersion(std::shared_ptr<Connection> connection);

}  // namespace metastore::internal::etcd
