// What a call can ask of the store.
#pragma once

#include <metastore/backend.h>
#include <metastore/store.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/tenure.h"

namespace metastore::internal {

// A get or a listing, or a wait for a session.
struct ReadCall {
  std::string path;
  ReadOptions options;
};

struct TransactionCall {
  std::vector<Write> operations;
  // Those of the operations, each once. A sequential put has none yet.
  std::vector<std::string> paths;
  // Set when the call succeeds.
  std::vector<Written> results;
};

// A put, a delete or a transaction.
struct WriteCall {
  explicit WriteCall(Write what) : write(std::move(what)) {}

  std::span<Write> operations() {
    return transaction ? transaction->operations : std::span(&write, 1);
  }
  std::span<const Write> operations() const {
    return transaction ? std::span<const Write>(transaction->operations) : std::span(&write, 1);
  }
  // Those on which the call keeps its place among other calls.
  std::span<const std::string> paths() const {
    if (transaction) return transaction->paths;
    return {&write.path, write.sequential ? 0U : 1U};
  }

  // Of a transaction, this holds only the guard, and one of the paths.
  Write write;
  std::shared_ptr<TransactionCall> transaction;
  std::optional<Duration> timeout;
  // If set, the write is sent only while this lasts, and otherwise fails with kSessionLost.
  std::shared_ptr<const Tenure> tenure;
  // If set, it is asked just before the write is sent. An error fails the write unsent.
  std::function<absl::Status()> precondition;
};

// Checks a user's write against the rules in store.h, and gives the call for it.
absl::StatusOr<WriteCall> MakePut(std::string_view path, std::string value,
                                  const PutOptions& options);
absl::StatusOr<WriteCall> MakeDelete(std::string_view path, const DeleteOptions& options);

// What a call counts for in a batch, and against the limit on pending bytes.
inline std::size_t SizeOf(const WriteCall& call) {
  std::size_t bytes = call.write.guard ? call.write.guard->path.size() : 0;
  for (const Write& write : call.operations()) bytes += write.path.size() + write.value.size();
  return bytes;
}

}  // namespace metastore::internal
