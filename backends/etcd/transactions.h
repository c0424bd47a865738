// A user's transaction, as one of etcd's.
#pragma once

#include <metastore/backend.h>

#include <vector>

#include "backends/etcd/connection.h"

namespace metastore::internal::etcd {

// As Backend::Commit.
Future<std::vector<Result<std::vector<Written>>>> CommitSets(SessionContext session,
                                                             std::vector<WriteSet> sets);

}  // namespace metastore::internal::etcd
