// The schemes of the built-in backends. Each is defined only if its backend is built.
#pragma once

#include <metastore/backend.h>

namespace metastore::internal {

Scheme MemoryScheme();
Scheme RocksDbScheme();
Scheme ZooKeeperScheme();
Scheme OxiaScheme();
Scheme EtcdScheme();

}  // namespace metastore::internal
