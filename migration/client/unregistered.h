// Writes on a session for whose member record the store had no room.
#pragma once

#include <memory>
#include <vector>

#include "core/retrying.h"

namespace metastore::internal {

// As Session::Apply. Puts fail with Session::full. Deletes give kUnavailable while the store is
// pausing for a migration, or has moved.
Future<Session::Outcomes> ApplyUnregistered(std::shared_ptr<Session> session,
                                            std::vector<Write> writes);

}  // namespace metastore::internal
