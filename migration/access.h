// Which access lists an operator's tools give to the data that they write. By default a login keeps
// its records to itself, and that would lock out a service that has no login.
#pragma once

#include <memory>

#include "core/session.h"

namespace metastore::internal {

// Whether a client of `url` would give its records the default access list of its login.
bool KeepsRecordsToItself(const Url& url, const Options& options);

// Whether the store has data, and its top level is open to all: its service needs no login.
Future<bool> IsOpenToAll(std::shared_ptr<Session> store);

}  // namespace metastore::internal
