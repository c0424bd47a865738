// What the opaque handles of c.h hold.
#pragma once

#include <metastore/c.h>
#include <metastore/config.h>
#include <metastore/election.h>
#include <metastore/resource_lock.h>
#include <metastore/transaction.h>

#include <memory>
#include <stop_token>
#include <variant>

#include "capi/outcome.h"
#include "core/store_core.h"

namespace metastore::capi {

class ElectionWaits;
class LogDelivery;
class Queue;

// Shared by a store's handle and by each of its calls whose callback has yet to return.
struct Unfinished {
  // metastore_close waits for this to be destroyed.
  Promise<void> promise;
  // The handle, if it was closed inside a callback. Later callbacks may still use it.
  std::unique_ptr<metastore_store> closed;
};

// The store that a handle came from. It does not keep that open.
struct Origin {
  std::shared_ptr<internal::StoreCore> core;
  std::weak_ptr<Unfinished> unfinished;
};

}  // namespace metastore::capi

struct metastore_store {
  static constexpr const char* kNoun = "store";
  // First, so that it hears the store to its end.
  std::shared_ptr<metastore::capi::LogDelivery> log;
  metastore::Store store;
  metastore::LockManager locks;
  metastore::capi::Origin origin;
  std::shared_ptr<metastore::capi::Unfinished> unfinished;
};

struct metastore_lock {
  static constexpr const char* kNoun = "lock";
  const metastore::LockHandle& held() const {
    return std::visit([](const auto& kind) -> const metastore::LockHandle& { return kind; }, lock);
  }

  metastore::capi::Origin origin;
  std::variant<metastore::LockHandle, metastore::ResourceLock> lock;
};

struct metastore_candidate {
  static constexpr const char* kNoun = "candidate";
  metastore::capi::Origin origin;
  std::shared_ptr<metastore::capi::ElectionWaits> waits;
  metastore::Candidate candidate;
};

struct metastore_config {
  static constexpr const char* kNoun = "configuration";
  metastore::capi::Origin origin;
  metastore::DynamicConfig config;
};

struct metastore_subscription {
  std::shared_ptr<metastore::capi::Backlog> backlog;
  metastore::Subscription subscription;
};

struct metastore_transaction {
  metastore::Transaction transaction;
  // That of the first operation that could not be added.
  absl::Status error;
};

struct metastore_cancel {
  std::stop_source source;
};

struct metastore_queue {
  std::shared_ptr<metastore::capi::Queue> queue;
};
