// The rules of transactions that the store and the backends share.
#pragma once

#include <metastore/transaction.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "core/requests.h"

namespace metastore::internal {

// Checks a user's transaction against the rules in transaction.h, and gives the call for it.
absl::StatusOr<WriteCall> MakeCommit(const Transaction& transaction, const CommitOptions& options);

// The results of `transaction`, once the call that carries it has succeeded.
Future<std::vector<Written>> ResultsOf(std::shared_ptr<TransactionCall> transaction,
                                       Future<Written> call);

// The indexes of `operations`, for a backend that takes one after another: checks, then deletes
// with children first, then puts with parents first. In that order, no operation changes what the
// condition of a later one sees.
std::vector<std::size_t> OrderOfApplication(const std::vector<Write>& operations);

}  // namespace metastore::internal
