// What a member's status tells: whether more records fit under its quota, and its release.
#pragma once

#include <metastore/future.h>

#include <cstdint>
#include <memory>
#include <string>

#include "backends/etcd/connection.h"

namespace metastore::internal::etcd {

// As on Backend. It goes by the member in use.
Future<void> CheckRoom(std::shared_ptr<Connection> connection, std::uint64_t records,
                       std::uint64_t bytes);
Future<std::string> ServerVersion(std::shared_ptr<Connection> connection);

}  // namespace metastore::internal::etcd
