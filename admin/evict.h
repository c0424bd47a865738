// The operator's side of an eviction. locks/evictions.h has the holder's.
#pragma once

#include <string>

#include "admin/holders.h"

namespace metastore::internal {

// Ends the hold of each present holder of the lock at `path`, or of the one whose queue entry is at
// `path`. It gives those holders, once each has stopped and has let go of its record.
//
// It only asks, and deletes nothing. A holder that does not answer keeps its record until its
// session expires, and by then its token is invalid. So no two handles ever hold the lock at once,
// wherever this call stops. Thread-safe.
//   kNotFound:       no one holds a lock there.
//   kUnsupported:    a holder takes no requests. None was made, of any holder.
//   kOutcomeUnknown: a holder still had its record after `wait`. The request stays in force.
Future<Holdings> Evict(const Store& store, std::string path, Duration wait);

}  // namespace metastore::internal
