// A move back lifts its target's seal, and owes it unless it commits. The source keeps a record of
// that debt from before the seal is touched, so that it outlives the coordinator.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "migration/operator/operator.h"

namespace metastore::internal {

struct OwedSeal {
  OwedSeal() = default;

  // The attempt that moved the data out of the sealed store, and that store's URL.
  std::string left_by;
  std::string target;
  Version version;
};

Future<std::vector<OwedSeal>> ReadOwedSeals(std::shared_ptr<Session> source);

Future<OwedSeal> OweSeal(std::shared_ptr<Session> source, std::string left_by, Url target);

// Ends the debt, unless another coordinator has taken it over since.
Future<void> ForgetSeal(std::shared_ptr<Session> source, OwedSeal owed);

// Seals the store and ends the debt, even while the Migrator is being closed. Gives what to tell
// the operator, which is nothing if the store has been in service again since.
Future<std::string> SealAgain(std::shared_ptr<Operator> op, std::shared_ptr<Session> source,
                              OwedSeal owed);

}  // namespace metastore::internal
