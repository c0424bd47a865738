// Ends the sessions under which other clients write.
#pragma once

#include <metastore/backend.h>

#include "backends/oxia/fences.h"

namespace metastore::internal::oxia {

// As on Backend.
Future<void> ShutOutFormerMembers(Router* router, Fences* fences);
Future<void> ShutOutSession(Router* router, Fences* fences, SessionId session);

}  // namespace metastore::internal::oxia
