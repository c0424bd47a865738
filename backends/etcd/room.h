// Whether more records fit under etcd's storage quota.
#pragma once

#include <metastore/future.h>

#include <cstdint>
#include <memory>

#include "backends/etcd/connection.h"

namespace metastore::internal::etcd {

// As on Backend. It goes by the member in use.
Future<void> CheckRoom(std::shared_ptr<Connection> connection, std::uint64_t records,
                       std::uint64_t bytes);

}  // namespace metastore::internal::etcd
