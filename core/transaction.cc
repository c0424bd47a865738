#include "core/transaction.h"

#include <absl/strings/cord.h>
#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "core/async.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore {
namespace {

constexpr const char* kOperationPayload = "metastore/operation";

}  // namespace

Transaction& Transaction::Check(std::string_view path, CheckOptions options) {
  const PutOptions conditions = {.if_absent = options.if_absent, .if_version = options.if_version};
  operations_.push_back({Operation::Kind::kCheck, std::string(path), "", conditions});
  return *this;
}

Transaction& Transaction::Put(std::string_view path, std::string value, PutOptions options) {
  operations_.push_back({Operation::Kind::kPut, std::string(path), std::move(value), options});
  return *this;
}

Transaction& Transaction::Delete(std::string_view path, DeleteOptions options) {
  const PutOptions conditions = {.if_version = options.if_version};
  operations_.push_back({Operation::Kind::kDelete, std::string(path), "", conditions});
  return *this;
}

absl::Status BlameOperation(std::size_t index, const absl::Status& error) {
  absl::Status blamed =
      MakeError(ErrorOf(error),
                fmt::format("{} (operation {} of the transaction)", MessageOf(error), index + 1));
  // Clang and GCC give different symbols to Cord's constructor from a temporary string, so that one
  // does not link when Abseil was built by the other compiler.
  const std::string number = std::to_string(index);
  blamed.SetPayload(kOperationPayload, absl::Cord(number));
  return blamed;
}

std::optional<std::size_t> FailedOperation(const absl::Status& status) {
  const auto payload = status.GetPayload(kOperationPayload);
  return payload ? internal::ParseNumber<std::size_t>(std::string(*payload)) : std::nullopt;
}

namespace internal {
namespace {

absl::StatusOr<WriteCall> MakeCheck(std::string_view path, const PutOptions& conditions) {
  const auto invalid = [path](std::string_view cause) {
    return MakeError(Error::kInvalidArgument,
                     fmt::format("cannot check {}: {}", Quote(path), cause));
  };
  if (absl::Status status = ValidatePath(path); !status.ok()) return status;
  if (path == "/") return invalid("the root is not a record");
  if (IsPrivate(path)) return invalid("that subtree belongs to the library");
  if (conditions.if_absent && conditions.if_version) {
    return invalid("a record cannot both be absent and have a version");
  }
  WriteCall call(Write::Put(std::string(path), ""));
  call.write.check = true;
  call.write.if_absent = conditions.if_absent;
  call.write.if_version = conditions.if_version;
  return call;
}

absl::StatusOr<WriteCall> MakeOperation(const Transaction::Operation& operation) {
  switch (operation.kind) {
    case Transaction::Operation::Kind::kCheck:
      return MakeCheck(operation.path, operation.options);
    case Transaction::Operation::Kind::kPut:
      return MakePut(operation.path, operation.value, operation.options);
    case Transaction::Operation::Kind::kDelete:
      break;
  }
  return MakeDelete(operation.path, {.if_version = operation.options.if_version});
}

absl::Status CheckSize(const std::vector<Transaction::Operation>& operations) {
  if (operations.size() > kMaxTransactionOperations) {
    return MakeError(Error::kInvalidArgument,
                     fmt::format("a transaction may have {} operations, and this one has more; "
                                 "split it up",
                                 kMaxTransactionOperations));
  }
  std::size_t bytes = 0;
  for (const auto& operation : operations) bytes += operation.path.size() + operation.value.size();
  if (bytes <= kMaxTransactionBytes) return absl::OkStatus();
  return MakeError(Error::kInvalidArgument,
                   fmt::format("a transaction may have {} bytes of paths and values, and this one "
                               "has {}; split it up",
                               FormatCount(kMaxTransactionBytes), FormatCount(bytes)));
}

// Whether `path` is, or lies below, a name that the sequential put at `prefix` could draw.
bool CouldBeDrawn(std::string_view path, std::string_view prefix) {
  if (!path.starts_with(prefix)) return false;
  path.remove_prefix(prefix.size());
  const std::string_view number = path.substr(0, path.find('/'));
  return number.size() == SequentialPath("", 0).size() && ParseNumber<std::uint64_t>(number);
}

// Why `write` cannot be in one transaction with `other`; empty if it can.
std::string Clash(const Write& write, const Write& other) {
  if (write.check || other.check) return "";
  if (other.sequential) {
    const bool collides = !write.remove && CouldBeDrawn(write.path, other.path);
    return collides ? "a sequential put of the transaction could draw that name" : "";
  }
  if (!write.sequential && write.path == other.path) return "the transaction writes it twice";
  if (write.remove || !IsWithin(ParentOf(write.path), other.path)) return "";
  if (other.remove) return fmt::format("the transaction deletes {}", Quote(other.path));
  if (other.ephemeral) return fmt::format("the transaction makes {} ephemeral", Quote(other.path));
  return "";
}

// Of two writes to one record, it blames the later.
absl::Status CheckCompatible(const std::vector<Write>& writes) {
  for (std::size_t i = writes.size(); i-- > 0;) {
    for (const Write& other : writes) {
      const std::string clash = &other == &writes[i] ? "" : Clash(writes[i], other);
      if (clash.empty()) continue;
      const std::string message = fmt::format("cannot write {}: {}", Quote(writes[i].path), clash);
      return BlameOperation(i, MakeError(Error::kInvalidArgument, message));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<WriteCall> MakeCommit(const Transaction& transaction, const CommitOptions& options) {
  if (absl::Status fits = CheckSize(transaction.operations()); !fits.ok()) return fits;
  auto made = std::make_shared<TransactionCall>();
  made->operations.reserve(transaction.operations().size());
  made->paths.reserve(transaction.operations().size());
  for (const Transaction::Operation& operation : transaction.operations()) {
    absl::StatusOr<WriteCall> one = MakeOperation(operation);
    if (!one.ok()) return BlameOperation(made->operations.size(), one.status());
    const Write& write = made->operations.emplace_back(std::move(one->write));
    if (!write.sequential && std::ranges::count(made->paths, write.path) == 0) {
      made->paths.push_back(write.path);
    }
  }
  if (absl::Status compatible = CheckCompatible(made->operations); !compatible.ok()) {
    return compatible;
  }
  WriteCall call(Write::Put(made->paths.empty() ? "/" : made->paths.front(), ""));
  call.transaction = std::move(made);
  call.timeout = options.timeout;
  return call;
}

Future<std::vector<Written>> ResultsOf(std::shared_ptr<TransactionCall> transaction,
                                       Future<Written> call) {
  const Result<Written> committed = co_await call;
  METASTORE_CO_CHECK(committed);
  co_return std::move(transaction->results);
}

std::vector<std::size_t> OrderOfApplication(const std::vector<Write>& operations) {
  const auto rank = [&](std::size_t index) -> std::pair<int, std::ptrdiff_t> {
    const Write& write = operations[index];
    if (write.check) return {0, 0};
    const std::ptrdiff_t depth = std::ranges::count(write.path, '/');
    return {1, write.remove ? -depth : depth};
  };
  std::vector<std::size_t> order(operations.size());
  std::iota(order.begin(), order.end(), 0);
  if (!std::ranges::is_sorted(order, {}, rank)) std::ranges::stable_sort(order, {}, rank);
  return order;
}

}  // namespace internal
}  // namespace metastore
