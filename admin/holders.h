// Who owns a store's ephemeral records, and which of those are locks.
#pragma once

#include <metastore/queued_lock.h>

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "admin/tree.h"
#include "core/json.h"

namespace metastore::internal {

// A session's member record. docs/formats.md has the fields.
struct ClientRecord {
  ClientRecord() = default;

  // Null if the record is damaged, or may not be read.
  Json fields;
  Stat stat;
};
// A session that is missing here belongs to another program, or to a client of another root.
using Clients = std::map<SessionId, ClientRecord>;

// The clients with these sessions, or all of them. Thread-safe.
Future<Clients> ReadClients(const Store& store, std::optional<std::set<SessionId>> sessions);
// The same, on the loop.
Future<Clients> FetchClients(std::shared_ptr<StoreCore> core,
                             std::optional<std::set<SessionId>> sessions);

enum class HoldingKind {
  kQueued,     // an entry in the queue of a mutex, a read-write lock or a semaphore
  kResource,   // a ResourceLock, a leader or a registration
  kEphemeral,  // no lock of this library's
};
std::string_view Name(HoldingKind kind);

// One ephemeral record.
struct Holding {
  Holding() = default;

  HoldingKind kind = HoldingKind::kEphemeral;
  // The lock's path: the record's own, or the parent of a queue's entry.
  std::string lock;
  std::string path;
  // Empty for an entry that may not be read.
  Record record;
  // These two speak of an entry.
  bool waits = false;
  ContenderKind demand = ContenderKind::kExclusive;
  // The fencing token, where the record shows it.
  std::optional<Token> token;
};

// The ephemeral records of `tree`, with each queue in its order. A queue counts only if its own
// path is in the tree, since otherwise there is no telling who is ahead.
std::vector<Holding> FindHoldings(const RecordTree& tree, const Clients& clients,
                                  const Traits& traits);

struct Holdings {
  Holdings() = default;

  Clients clients;
  std::vector<Holding> records;
  std::vector<std::string> unreadable;
};

// The ephemeral records at and below `root`, and all clients. Thread-safe.
Future<Holdings> ReadHoldings(const Store& store, std::string root);

}  // namespace metastore::internal
