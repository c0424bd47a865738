// Building and committing a transaction.
#include <metastore/backend.h>

#include <new>

#include "capi/receiver.h"

using namespace metastore;
using namespace metastore::capi;

namespace {

// Keeps the first error for the commit, so that a transaction never applies without an operation.
template <typename Add>
void AddOperation(metastore_transaction_t* handle, Add add) noexcept {
  if (handle == nullptr || !handle->error.ok()) return;
  try {
    add(handle->transaction);
  } catch (...) {
    handle->error = BlameOperation(handle->transaction.operations().size(), CaughtError());
  }
}

}  // namespace

metastore_transaction_t* metastore_transaction_new() {
  return new (std::nothrow) metastore_transaction();
}

void metastore_transaction_check(metastore_transaction_t* transaction, const char* path,
                                 const metastore_call_options_t* options) {
  AddOperation(transaction, [&](Transaction& list) {
    const CallOptions given(options, METASTORE_IF_ABSENT | kTakesVersion);
    list.Check(Path(path), {given.has(METASTORE_IF_ABSENT), given.version()});
  });
}

void metastore_transaction_put(metastore_transaction_t* transaction, const char* path,
                               const void* value, size_t value_size,
                               const metastore_call_options_t* options) {
  AddOperation(transaction, [&](Transaction& list) {
    list.Put(Path(path), Value(value, value_size), CallOptions(options, kTakenByPut).ForPut());
  });
}

void metastore_transaction_delete(metastore_transaction_t* transaction, const char* path,
                                  const metastore_call_options_t* options) {
  AddOperation(transaction, [&](Transaction& list) {
    list.Delete(Path(path), CallOptions(options, kTakesVersion).ForDelete());
  });
}

void metastore_transaction_close(metastore_transaction_t* transaction) { delete transaction; }

metastore_result_t* metastore_commit(metastore_store_t* store,
                                     const metastore_transaction_t* transaction,
                                     const metastore_call_options_t* options,
                                     const metastore_receiver_t* then) {
  const auto start = [&](metastore_store& open) {
    if (transaction == nullptr) Refuse("the transaction is NULL");
    if (!transaction->error.ok()) throw Refusal{transaction->error};
    const CallOptions given(options, kTakesTimeout | kTakesGuard);
    return given.WriteThrough(open, [&](const auto& writer) {
      return writer.Commit(transaction->transaction, {given.timeout()});
    });
  };
  return Call(store, then, start, [](Outcome& outcome, std::vector<Written> results) {
    std::vector<Outcome::Item> items;
    items.reserve(results.size());
    for (Written& each : results) items.push_back({std::move(each.path), "", ToC(each.stat)});
    outcome.SetItems(std::move(items));
  });
}
