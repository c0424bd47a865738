#pragma once

#include <metastore/future.h>

#include <cstdint>
#include <set>
#include <string>

#include "backends/zookeeper/reader.h"

namespace metastore::internal::zk {

// How many nodes lie below `root`, apart from those at or below any of `skip`, which lie below it
// and do not nest. It is fresh, and reads no value. Paths are the server's.
Future<std::int64_t> CountNodes(Reader& reader, std::string root, std::set<std::string> skip);

}  // namespace metastore::internal::zk
