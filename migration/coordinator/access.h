// Which access lists an operator's tools give to the data that they write. By default a login keeps
// its records to itself. That protects a service with the same login, and locks out any other.
#pragma once

#include <memory>

#include "migration/operator/operator.h"

namespace metastore::internal {

// Decides without writing to the target.
//   kMigrationFailed: the service could be locked out or exposed, so the operator has to choose.
Future<InheritAcls> ChooseAclsOfCopies(std::shared_ptr<Operator> op,
                                       std::shared_ptr<Session> source, Url target,
                                       const MigrationOptions& options);

// kPermissionDenied, with advice, if the records that `store` creates would be closed to a service
// that evidently has no login.
Future<void> CheckNoLockout(std::shared_ptr<Session> store, Options options);

}  // namespace metastore::internal
