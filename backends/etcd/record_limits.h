// Which keys and values an etcd takes, beyond those that every store does.
#pragma once

#include <metastore/backend.h>

#include <vector>

#include "backends/etcd/connection.h"

namespace metastore::internal::etcd {

// As on Backend.
Future<std::vector<absl::Status>> CheckRecords(SessionContext session,
                                               std::vector<RecordSize> records);

}  // namespace metastore::internal::etcd
