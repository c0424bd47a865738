// Several changes that apply as one, or not at all:
//
//   Transaction move;
//   move.Delete("/queue/job", {.if_version = job.stat.version}).Put("/running/job", job.value);
//   auto results = store.Commit(move).Get();
//   if (FailedOperation(results.status()) == 0) ...  // someone else took the job
#pragma once

#include <metastore/store.h>

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace metastore {

// One limit holds on every backend. The bytes are those of all paths and values.
inline constexpr std::size_t kMaxTransactionOperations = 40;
inline constexpr std::size_t kMaxTransactionBytes = 1'000'000;

// With neither condition, the record must exist.
struct CheckOptions {
  // There must be no record.
  bool if_absent = false;
  // The record must be at this version.
  std::optional<Version> if_version = std::nullopt;
};

// A list of operations for Store::Commit. It is a plain value, which touches no store.
//
// Every condition is about the records as they were before the transaction, so the order of the
// operations does not matter. The one exception is that a record counts as childless if the
// transaction deletes all that is below it. A record may be checked any number of times and written
// once. Nothing may be put below a record that the transaction deletes or makes ephemeral, nor at
// a name that one of its sequential puts could draw.
class Transaction {
 public:
  struct Operation {
    enum class Kind { kCheck, kPut, kDelete };

    Kind kind = Kind::kCheck;
    std::string path;
    std::string value;
    // A check and a delete use only the conditions.
    PutOptions options;
  };

  // Changes nothing, and fails the transaction with kBadVersion unless its condition holds.
  Transaction& Check(std::string_view path, CheckOptions options = {});
  // As on Store, except that their `timeout` is not used.
  Transaction& Put(std::string_view path, std::string value, PutOptions options = {});
  Transaction& Delete(std::string_view path, DeleteOptions options = {});

  const std::vector<Operation>& operations() const { return operations_; }

 private:
  std::vector<Operation> operations_;
};

// The index, from 0, of the operation that a commit failed on. If several would fail, it is one of
// them. It is nullopt if the error is about the whole transaction, as kFenced and kTimeout are.
std::optional<std::size_t> FailedOperation(const absl::Status& status);

}  // namespace metastore
