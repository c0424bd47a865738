// Puts, deletes and sequence numbers, as transactions that check the session's member record.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <string>
#include <vector>

#include "backends/etcd/connection.h"

namespace metastore::internal::etcd {

// As on Backend.
Future<std::vector<Result<Written>>> Apply(SessionContext session, std::vector<Write> writes);
Future<void> AdvanceSequence(SessionContext session, std::string parent, std::int64_t next);

}  // namespace metastore::internal::etcd
