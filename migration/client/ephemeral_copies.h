#pragma once

#include <vector>

#include "core/retrying.h"

namespace metastore::internal {

using retrying::SessionPtr;

// Makes a record in `target` for each of `originals`, the ephemeral records of `source`. A client
// does this itself in a migration's pause, since only its own session can own them.
// `keep_versions` is for a move by Pulsar's coordinator, which keeps no table of old versions.
Future<void> CopyEphemerals(SessionPtr source, SessionPtr target, std::vector<Entry> originals,
                            bool keep_versions);

}  // namespace metastore::internal
