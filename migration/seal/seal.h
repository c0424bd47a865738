// Makes a store that has moved refuse writes, by taking the rights out of each record's access
// list. docs/sealing.md is the runbook, and key_holder.h says who can take a seal back.
//
// Both calls open sessions of their own, and first wait up to 15 s for another seal or undo to end.
#pragma once

#include <metastore/migration.h>

#include <memory>

#include "core/session.h"

namespace metastore::internal {

class Operator;

// Whether a seal has been begun, and not wholly undone. Any session may ask, even a read-only one.
Future<bool> IsSealed(std::shared_ptr<Session> store);

// As Migrator::Seal, for the store at `url`. Its flag must say that it has moved, and its marker
// must not be a proposal.
Future<SealReport> SealStore(std::shared_ptr<Operator> op, Url url);

// As Migrator::Unseal. The seal is gone if the report has no failures.
//   kPermissionDenied: another login has made the seal.
Future<SealReport> UnsealStore(std::shared_ptr<Operator> op, Url url);

}  // namespace metastore::internal
