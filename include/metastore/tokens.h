// The repair for a store that was wiped, or restored by its own tools, so that its revisions and
// with them its fencing tokens have gone back. docs/locks.md says when to use it.
#pragma once

#include <metastore/store.h>

#include <cstdint>

namespace metastore {

// Makes every token that is granted from now on larger than `above`, and gives the store's epoch.
// Pass the largest token that any resource has seen. It does nothing if the epoch is above that
// token's already, so it can be repeated.
//
// Clients may be running. Their writes pause, as for a migration, until each has acknowledged: for
// three seconds at most at a time. It tries for Options::timeout and Options::session_timeout
// together, so that the sessions of dead clients can expire. A Version that was read before a raise
// no longer matches after it.
//   kInvalidArgument: tokens have no room above that one.
//   kMigrationFailed: a migration from or into the store is under way.
//   kTimeout:         a client, which is named, did not acknowledge. No token has changed.
Future<std::uint32_t> RaiseTokens(const Store& store, Token above);

}  // namespace metastore
