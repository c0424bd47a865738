// Scans and counts of whole subtrees.
//
// A counter whose parent has no key is an entry too: an empty record at the counter's revision.
// Count includes those of this root only, since nothing short of a scan finds the roots inside it.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <string>
#include <vector>

#include "backends/etcd/connection.h"

namespace metastore::internal::etcd {

// As on Backend.
Future<void> Scan(SessionContext session, std::string path, ScanOptions options,
                  PageHandler handler);
Future<std::int64_t> Count(SessionContext session, std::vector<std::string> skip);

}  // namespace metastore::internal::etcd
