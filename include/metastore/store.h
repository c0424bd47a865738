// A metadata store: a tree of small records that behaves alike on every backend.
#pragma once

#include <metastore/capabilities.h>
#include <metastore/future.h>
#include <metastore/listing.h>
#include <metastore/options.h>
#include <metastore/record.h>
#include <metastore/subscription.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace metastore {

namespace internal {
class StoreCore;
struct StoreAccess;
}  // namespace internal

struct StoreStats;  // in stats.h
class Transaction;  // in transaction.h

struct ReadOptions {
  // See every write that any client had completed before the call, past caches and replica lag.
  bool fresh = false;
  std::optional<Duration> timeout = std::nullopt;
};

struct PutOptions {
  // Write only if there is no record.
  bool if_absent = false;
  // Write only if the record is at this version.
  std::optional<Version> if_version = std::nullopt;
  // Bind the record to this session, whoever had it before: it is deleted when the session ends.
  // It can have no children.
  bool ephemeral = false;
  // Create a record at the path with ten digits appended. The numbers under one parent rise, with
  // gaps, and never repeat while the parent exists. The path may end in a slash. The records appear
  // in that order only with Capability::kOrderedSequences, which this counts as a use of.
  bool sequential = false;
  std::optional<Duration> timeout = std::nullopt;
};

struct DeleteOptions {
  // Delete only if the record is at this version.
  std::optional<Version> if_version = std::nullopt;
  std::optional<Duration> timeout = std::nullopt;
};

struct CommitOptions {
  std::optional<Duration> timeout = std::nullopt;
};

// g++ 12 miscompiles other aggregates inside co_await.
static_assert(std::is_trivially_copyable_v<ReadOptions> &&
              std::is_trivially_copyable_v<ListOptions> &&
              std::is_trivially_copyable_v<PutOptions> &&
              std::is_trivially_copyable_v<DeleteOptions> &&
              std::is_trivially_copyable_v<CommitOptions>);

enum class SessionEventType {
  kConnectionLost,        // the server is silent; the session may still be alive
  kReconnected,           // it answers again
  kSessionLost,           // ephemeral records are gone, or soon will be
  kSessionReestablished,  // there is a new session
};

enum class SessionCause {
  kNetwork,    // a connection closed, went silent or came back
  kExpired,    // the server ended the session
  kDeadline,   // no heartbeat was answered in time, so the store gave the session up
  kMigration,  // writes pause for a move to another store; ephemeral records and locks are kept
};

// A short outage gives kConnectionLost, kReconnected. A long one gives kConnectionLost,
// kSessionLost, kReconnected, kSessionReestablished. A migration gives only the second and fourth.
struct SessionEvent {
  SessionEventType type = SessionEventType::kConnectionLost;
  SessionCause cause = SessionCause::kNetwork;
  std::string detail;  // for people
};

// Stable names in lower case, such as "session_lost".
std::string_view Name(SessionEventType type);
std::string_view Name(SessionCause cause);

// A handle to an open store, from Open or Connect. Thread-safe. Copies share the store, and the
// last one to go closes it.
//
// The store opens a new session whenever it loses one, and follows its data to another store when
// an operator migrates it. Calls made meanwhile wait, up to their deadline. Any call can fail with:
//   kInvalidArgument: a path or value breaks the rules in record.h.
//   kUnavailable, kTimeout: the deadline passed, and nothing was changed.
//   kOverloaded, kClosed, kUnauthenticated, kPermissionDenied.
// A write can also fail with kReadOnly, and with kOutcomeUnknown: it was sent and not answered.
// The store never sends such a write again.
//
// Calls are packed into batches while others are in flight. Writes to one path apply in the order
// of the calls; nothing else is ordered until it completes. A store reads its own completed writes.
//
// Parents are implied: a put makes those that it needs. Such a parent reads as an empty record or
// as absent, and may linger after its last child. "/.metastore" belongs to the library: it is left
// out of listings and watches, and takes no writes. Nor does "/" itself.
//
// Listeners and callbacks run one at a time on the callback executor. They may block, throw or
// call the store.
class Store {
 public:
  // Completes once the store has a session.
  Future<void> Ready() const;

  // The record, or nullopt if there is none.
  Future<std::optional<Record>> Get(std::string_view path, ReadOptions options = {}) const;

  // The sorted names of the direct children; none if the path is absent.
  Future<std::vector<std::string>> Children(std::string_view path, ReadOptions options = {}) const;

  // A page of the direct children with their records: the first, or the one at `cursor`. A listing
  // is no snapshot. It has each child once that exists throughout, with its record as of that page,
  // and none that was created after the first page or deleted before its own.
  Future<ListPage> List(std::string_view path, ListOptions options = {}) const;
  Future<ListPage> List(const ListCursor& cursor, ListOptions options = {}) const;

  // Writes a record.
  //   kBadVersion: `if_absent` or `if_version` did not hold.
  //   kNotEmpty:   the put is ephemeral, and the record has children.
  // A put that is not ephemeral, over a record that is, leaves it ephemeral on ZooKeeper and
  // makes it persistent on Oxia and etcd. The returned Stat tells which.
  Future<Written> Put(std::string_view path, std::string value, PutOptions options = {}) const;

  // Deletes a record.
  //   kNotFound, even with `if_version`; kBadVersion; kNotEmpty.
  Future<void> Delete(std::string_view path, DeleteOptions options = {}) const;

  // Deletes a record and all below it, deepest first, and not atomically. "/" itself stays.
  //   kNotFound: there was nothing. kNotEmpty: someone added a child meanwhile.
  // After any other error too, part of the tree may be gone.
  Future<void> DeleteTree(std::string_view path) const;

  // Applies all of the operations or none, and gives a result for each. That of a check or a delete
  // holds only its path. Like a write, it keeps its place among the calls on each of its paths.
  //   The error of one operation, which FailedOperation names.
  //   kInvalidArgument: it breaks the limit or a rule in transaction.h, and was not sent.
  //   kUnsupported:     the store lacks Capability::kTransactions, as Oxia does.
  Future<std::vector<Written>> Commit(const Transaction& transaction,
                                      CommitOptions options = {}) const;

  // Reports changes at and below `path`, this store's own included, from the time that the future
  // completes. Events carry no values, and quick changes to one record may be reported as one.
  Future<Subscription> Watch(std::string_view path,
                             std::function<void(const Event&)> listener) const;

  // Reports what happens to the session from now on.
  Subscription OnSessionEvent(std::function<void(const SessionEvent&)> listener) const;

  // Whether the store has `capability` now. To keep it through migrations, require it in Options.
  Future<bool> Supports(Capability capability) const;

  // Which store this is, and what it can do. It asks the server for its version.
  Future<StoreInfo> Info() const;

  // What the store has done and how it stands. It never waits for the server.
  Future<StoreStats> Stats() const;

  // Fails pending calls, releases locks and ends the session, for every copy of this handle.
  // It is idempotent. The last handle's destructor calls it, and waits for it and for callbacks.
  Future<void> Close() const;

 private:
  friend struct internal::StoreAccess;
  struct Owner;
  explicit Store(std::shared_ptr<internal::StoreCore> core);

  std::shared_ptr<Owner> owner_;
};

// Opens the store at `url`, and connects in the background. It fails only with kInvalidArgument,
// or with kOverloaded if the process is out of threads or descriptors. A store does not survive
// fork(): in the child, its calls fail with kClosed.
//
//   zk://h1:2181,h2:2181/chroot      also zk:h1:2181, or just h1:2181
//   oxia://host:6648/namespace
//   etcd://h1:2379,h2:2379/prefix    also etcd:http://h1:2379
//   rocksdb:folder
//   memory:name                      stores of one process that name it share their data
absl::StatusOr<Store> Open(std::string_view url, const Options& options = Options());

// Open, then Ready.
Future<Store> Connect(std::string_view url, const Options& options = Options());

}  // namespace metastore
