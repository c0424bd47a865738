// The C API: C99, and the way in for C++17 and for other languages. docs/c.md is its guide. What
// each call means on a store is as in the C++ header that its section names.
//
//   metastore_result_t* got = metastore_get(store, "/a", NULL, NULL);
//   if (got->error == METASTORE_OK) fwrite(got->value, 1, got->value_size, stdout);
//   metastore_result_free(got);
//
// Calls. A function whose last argument is `then` blocks if that is NULL, and returns its result.
// Otherwise it returns NULL at once, and the result goes to that receiver, exactly once, whether
// the call succeeded or not. Any such call can fail with:
//   INVALID_ARGUMENT:     a NULL or malformed argument, or an option that the call does not take.
//   CLOSED:               its handle is NULL, or its store is closed.
//   UNAVAILABLE, TIMEOUT: the deadline passed, and nothing was changed.
//   OVERLOADED, UNAUTHENTICATED, PERMISSION_DENIED.
// A write can also fail with READ_ONLY, and with OUTCOME_UNKNOWN: it was sent and not answered.
//
// Ownership. Arguments are copied before a function returns. Text is UTF-8 and ends in a NUL; a
// value is any bytes. A result that a function returns is never NULL, and you free it. A handle in
// a result is yours, and outlives the result: close it, once. Handles may be closed in any order,
// on any thread and in any callback. Closing NULL does nothing.
//
// Threads. Any thread may use any handle, but none may use one that is being closed. The exception
// is a store's own callbacks, which metastore_close waits for.
//
// fork(). What a child inherits stays the parent's. Calls on it fail with CLOSED, locks give no
// token, queues give nothing, and closing it releases nothing. The child can open its own.
#ifndef METASTORE_C_H_
#define METASTORE_C_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Rises with each release that adds to this header. Nothing is removed or changed.
#define METASTORE_API_VERSION 1
// That of the library that was loaded.
int metastore_api_version(void);

// As a `wait_ms`: no limit.
#define METASTORE_FOREVER INT64_MAX

typedef struct metastore_store metastore_store_t;
typedef struct metastore_lock metastore_lock_t;
typedef struct metastore_candidate metastore_candidate_t;
typedef struct metastore_config metastore_config_t;
typedef struct metastore_subscription metastore_subscription_t;
typedef struct metastore_transaction metastore_transaction_t;
typedef struct metastore_cancel metastore_cancel_t;
typedef struct metastore_queue metastore_queue_t;

// Results (error.h, record.h).

// A write that fails changed nothing, unless its error is OUTCOME_UNKNOWN. More may be added.
enum {
  METASTORE_OK = 0,
  METASTORE_NOT_FOUND = 1,           // there is no such record
  METASTORE_BAD_VERSION = 2,         // the record is not in the state that the write expected
  METASTORE_NOT_EMPTY = 3,           // the record has children
  METASTORE_LOCK_BUSY = 4,           // someone else holds the lock
  METASTORE_LOCK_LOST = 5,           // the handle no longer holds its lock
  METASTORE_FENCED = 6,              // the lock that guarded the write is gone
  METASTORE_INVALID_ARGUMENT = 7,    // a malformed URL, path or option, or input past a limit
  METASTORE_UNAVAILABLE = 8,         // the store could not be reached before the deadline
  METASTORE_TIMEOUT = 9,             // the store was reachable, but the deadline passed
  METASTORE_OUTCOME_UNKNOWN = 10,    // the write may have been applied; read to find out
  METASTORE_SESSION_LOST = 11,       // the session that the call depended on has ended
  METASTORE_OVERLOADED = 12,         // a queue or quota is full; try again later
  METASTORE_UNAUTHENTICATED = 13,    // the server refused the credentials
  METASTORE_PERMISSION_DENIED = 14,  // the credentials do not allow this
  METASTORE_READ_ONLY = 15,          // this store takes no writes
  METASTORE_UNSUPPORTED = 16,        // this backend cannot do that safely
  METASTORE_CORRUPT = 17,            // stored data cannot be read
  METASTORE_CANCELLED = 18,          // the caller gave up
  METASTORE_CLOSED = 19,             // the store or handle is closed
  METASTORE_MIGRATION_FAILED = 20,   // a migration was refused or undone
  METASTORE_INTERNAL = 21            // anything else
};

// A stable name in lower case, such as "bad_version". It is never freed.
const char* metastore_error_name(int error);

// Names one state of one record, for compare-and-set. Versions have no order.
typedef struct metastore_version {
  int64_t number;
  uint32_t epoch;
} metastore_version_t;

enum {
  METASTORE_STAT_EPHEMERAL = 1,
  METASTORE_STAT_CREATED_BY_SELF = 2,  // it is ephemeral, and this store made it
  METASTORE_STAT_IN_THIS_SESSION = 4   // it is ephemeral, and bound to this store's session
};

typedef struct metastore_stat {
  metastore_version_t version;
  int64_t revision;    // larger after each write to the path, even across a delete or a migration
  uint64_t session;    // that which an ephemeral record ends with; otherwise 0
  int64_t created_ms;  // since 1970, by the server's clock; 0 if it keeps no such times
  int64_t modified_ms;
  uint32_t flags;  // METASTORE_STAT_*
} metastore_stat_t;

enum {
  METASTORE_ITEM_HOLDS = 1,       // a contender that no one keeps waiting
  METASTORE_ITEM_OVERRIDDEN = 2,  // a setting whose value is not the base value
  METASTORE_ITEM_CHANGED = 4,     // a setting that differs from the event before
  METASTORE_ITEM_REMOVED = 8      // a changed setting that has no value any more
};

// One of a list: a child, an operation's outcome, a contender or a setting.
typedef struct metastore_item {
  const char* name;
  size_t name_size;
  const char* value;
  size_t value_size;
  metastore_stat_t stat;
  uint32_t flags;  // METASTORE_ITEM_*
} metastore_item_t;

// The outcome of a call, or an event. Each function says which fields it fills. The others are 0,
// NULL or empty text. A NUL follows every value. Later releases may add fields at the end.
typedef struct metastore_result {
  void* context;        // the receiver's
  int32_t error;        // METASTORE_OK, or the kind of the error
  int32_t state;        // an event's type, a lock's state, a role, or a log line's level
  const char* message;  // for people: the error's cause, or an event's
  const char* path;
  const char* value;
  size_t value_size;
  metastore_stat_t stat;
  const metastore_item_t* items;
  size_t count;
  int64_t token;             // a fencing token: positive, and larger for each later holder
  uint64_t generation;       // a configuration's count of changes
  int32_t failed_operation;  // the index of the operation that failed a commit; otherwise -1
  int32_t cause;             // METASTORE_CAUSE_*
  uint64_t capabilities;     // METASTORE_CAN_*
  metastore_store_t* store;
  metastore_lock_t* lock;
  metastore_candidate_t* candidate;
  metastore_config_t* config;
  metastore_subscription_t* subscription;
} metastore_result_t;

// Frees a result that a function returned, and gives its `error`. It closes no handle.
int metastore_result_free(metastore_result_t* result);

// Receivers.

// A store's callbacks run one at a time, on a thread of its own. They may block and may call any
// function. `result` is valid until the callback returns. If a call has no store to run it, as with
// a NULL handle or after fork(), its callback runs before the call returns.
typedef void (*metastore_callback_t)(void* context, const metastore_result_t* result);

// Where a result or each event goes: to `queue` if that is set, and otherwise to `callback`. With
// neither, a result is dropped and its handle closed.
typedef struct metastore_receiver {
  metastore_callback_t callback;
  void* context;
  metastore_queue_t* queue;
} metastore_receiver_t;

// A queue keeps results and events for a thread of yours, so that the library's threads never run
// your code. Any number of stores may share one. Gives NULL, and sets errno, if the process is out
// of descriptors or memory.
metastore_queue_t* metastore_queue_new(void);
// For poll(2) or an event loop: it becomes readable when there is something to take. Do not read
// or close it. It is -1 for NULL and for an inherited queue.
int metastore_queue_descriptor(const metastore_queue_t* queue);
// Copies up to `capacity` results into an array whose elements have `result_size` bytes, and gives
// their number. It waits up to `wait_ms` for the first, or until a signal is handled. What they
// point to is valid until the next take, so only one thread at a time may take.
size_t metastore_queue_take(metastore_queue_t* queue, metastore_result_t* results,
                            size_t result_size, size_t capacity, int64_t wait_ms);
// Drops the results that were not taken and those still to come, and closes their handles.
void metastore_queue_close(metastore_queue_t* queue);

// Once this returns, the listener is not running, and neither a callback nor a take gives another
// of its events. A listener may close its own subscription.
void metastore_subscription_close(metastore_subscription_t* subscription);

// Options. In both structs, set `size` to the struct's and leave what you do not need at zero:
//
//   metastore_call_options_t options = {.size = sizeof options, .flags = METASTORE_IF_ABSENT};
//
// Later releases add fields at the end. A library that is too old for a field that you set refuses
// the call with UNSUPPORTED. NULL stands for all the defaults.

enum {
  METASTORE_FRESH = 1,       // a read sees every write that any client had completed before it
  METASTORE_IF_ABSENT = 2,   // there must be no record
  METASTORE_EPHEMERAL = 4,   // the record is deleted when this session ends
  METASTORE_SEQUENTIAL = 8,  // create a record at the path with ten rising digits appended
  METASTORE_TAKEOVER = 16    // replace a resource lock's holder whose value equals this one
};

typedef struct metastore_call_options {
  size_t size;
  uint64_t flags;
  int64_t timeout_ms;                     // by default the store's
  const metastore_version_t* if_version;  // the record must be at this version
  // Either makes a write guarded: the server applies it only while that lock is held, or that
  // candidate leads. Otherwise it fails with FENCED, or with UNSUPPORTED as lock_handle.h says.
  const metastore_lock_t* lock;
  const metastore_candidate_t* candidate;
  const metastore_cancel_t* cancel;  // ends a wait
} metastore_call_options_t;

// Stores (store.h, options.h).

enum {
  METASTORE_CAN_GUARD_WRITES = 1,
  METASTORE_CAN_COMMIT = 2,
  METASTORE_CAN_ORDER_SEQUENCES = 4
};
enum { METASTORE_LOG_DEBUG = -1, METASTORE_LOG_INFO = 0, METASTORE_LOG_WARNING = 1 };

// `key` is a field of Credentials in options.h, such as "username", "token" or "ca_file". That of
// "tls" is "true" or "false". They apply to URLs whose scheme and hosts `endpoint` lists, such as
// "zk://h1:2181,h2:2181". A NULL endpoint stands for the URL that is being opened.
typedef struct metastore_credential {
  const char* endpoint;
  const char* key;
  const char* value;
} metastore_credential_t;

typedef struct metastore_options {
  size_t size;
  int64_t timeout_ms;          // the deadline of each call that names none; by default 30 s
  int64_t session_timeout_ms;  // how long locks outlive a silent client; by default 30 s
  const char* name;            // labels this client for operators
  const metastore_credential_t* credentials;
  size_t credential_count;
  const char* credentials_file;
  uint64_t required_capabilities;  // on a store that lacks one, calls fail with UNSUPPORTED
  size_t max_pending_calls;        // past these two, calls fail with OVERLOADED
  size_t max_pending_bytes;
  size_t max_pending_events;  // a watch that falls this far behind gets one EVENT_RESYNC instead
  // Gets `state` and `message` for each line of the log, until metastore_close returns. A callback
  // runs on a thread of the log's own.
  metastore_receiver_t log;
  int32_t log_level;  // the lowest that is logged
  int32_t read_only;  // if not 0, writes fail with READ_ONLY
} metastore_options_t;

// Fills `store`, which connects in the background and opens a new session whenever it loses one.
// Calls wait for it, up to their deadline. `url` is such as "zk://h1:2181/chroot" or "memory:".
metastore_result_t* metastore_open(const char* url, const metastore_options_t* options);
// Completes once the store has a session.
metastore_result_t* metastore_ready(metastore_store_t* store, const metastore_receiver_t* then);
// Fills `path` with the URL that calls go to now, `value` with the server's version if it tells,
// and `capabilities`.
metastore_result_t* metastore_info(metastore_store_t* store, const metastore_receiver_t* then);
// Fails pending and later calls with CLOSED, releases locks and ends the session. The handle stays
// valid, so this is how to wake other threads before you close it.
metastore_result_t* metastore_shutdown(metastore_store_t* store, const metastore_receiver_t* then);
// Shuts the store down, waits for that, and frees the handle. It also waits until the callback of
// every call has run, unless it is called in one of the store's callbacks. The store's locks,
// candidates, configurations and subscriptions are still to be closed.
void metastore_close(metastore_store_t* store);

enum {
  METASTORE_CONNECTION_LOST = 1,  // the server is silent; the session may still be alive
  METASTORE_RECONNECTED = 2,
  METASTORE_SESSION_ENDED = 3,  // ephemeral records are gone, or soon will be; see the cause
  METASTORE_SESSION_REESTABLISHED = 4
};
enum {
  METASTORE_CAUSE_NETWORK = 1,
  METASTORE_CAUSE_EXPIRED = 2,   // the server ended the session
  METASTORE_CAUSE_DEADLINE = 3,  // no heartbeat was answered in time
  METASTORE_CAUSE_MIGRATION = 4  // writes pause for a move; ephemeral records and locks are kept
};

// Fills `subscription`. Each event has `state`, `cause` and `message`.
metastore_result_t* metastore_on_session_event(metastore_store_t* store,
                                               const metastore_receiver_t* listener);

// Records (store.h). A path is absolute and has up to 4,096 bytes; a value has up to 1,000,000.
// Reads take FRESH and `timeout_ms`. Writes take `timeout_ms`, and `lock` or `candidate`.

// Fills `value` and `stat`. NOT_FOUND: there is no record.
metastore_result_t* metastore_get(metastore_store_t* store, const char* path,
                                  const metastore_call_options_t* options,
                                  const metastore_receiver_t* then);
// As metastore_get, but fills only `stat`.
metastore_result_t* metastore_exists(metastore_store_t* store, const char* path,
                                     const metastore_call_options_t* options,
                                     const metastore_receiver_t* then);
// Fills `items` with the sorted names of the direct children; none if the path is absent.
metastore_result_t* metastore_children(metastore_store_t* store, const char* path,
                                       const metastore_call_options_t* options,
                                       const metastore_receiver_t* then);
// Writes a record and the parents that it needs, and fills `path` and `stat`. It takes IF_ABSENT,
// EPHEMERAL, SEQUENTIAL and `if_version`.
//   BAD_VERSION: a condition did not hold. NOT_EMPTY: the put is ephemeral, and there are children.
metastore_result_t* metastore_put(metastore_store_t* store, const char* path, const void* value,
                                  size_t value_size, const metastore_call_options_t* options,
                                  const metastore_receiver_t* then);
// It takes `if_version`. NOT_FOUND, BAD_VERSION, NOT_EMPTY.
metastore_result_t* metastore_delete(metastore_store_t* store, const char* path,
                                     const metastore_call_options_t* options,
                                     const metastore_receiver_t* then);
// Deletes a record and all below it, and not atomically: after an error, part may be gone. It takes
// no `timeout_ms`. NOT_FOUND: there was nothing. NOT_EMPTY: someone added a child meanwhile.
metastore_result_t* metastore_delete_tree(metastore_store_t* store, const char* path,
                                          const metastore_call_options_t* options,
                                          const metastore_receiver_t* then);

enum {
  METASTORE_EVENT_CREATED = 1,
  METASTORE_EVENT_MODIFIED = 2,
  METASTORE_EVENT_DELETED = 3,
  METASTORE_EVENT_CHILDREN_CHANGED = 4,
  METASTORE_EVENT_RESYNC = 5  // events at or below the path may have been missed: read again
};

// Fills `subscription`, and reports changes at and below `path` until that is closed. Each event
// has `state` and `path`. The first may come before the call's own result. After an error there is
// no event.
metastore_result_t* metastore_watch(metastore_store_t* store, const char* path,
                                    const metastore_receiver_t* listener,
                                    const metastore_receiver_t* then);

// Transactions (transaction.h).

// A list of up to 40 operations. It belongs to no store, and only one thread at a time may add to
// it. The functions that add take the options of their namesakes, without a timeout or a guard. A
// bad argument to one of them fails the commit. Gives NULL if the process is out of memory.
metastore_transaction_t* metastore_transaction_new(void);
// The record must exist, or else meet IF_ABSENT or `if_version`.
void metastore_transaction_check(metastore_transaction_t* transaction, const char* path,
                                 const metastore_call_options_t* options);
void metastore_transaction_put(metastore_transaction_t* transaction, const char* path,
                               const void* value, size_t value_size,
                               const metastore_call_options_t* options);
void metastore_transaction_delete(metastore_transaction_t* transaction, const char* path,
                                  const metastore_call_options_t* options);
void metastore_transaction_close(metastore_transaction_t* transaction);

// Applies all of the operations or none. Fills `items` with each one's path and a put's `stat`.
//   The error of the operation that `failed_operation` names. UNSUPPORTED: the store is an Oxia.
metastore_result_t* metastore_commit(metastore_store_t* store,
                                     const metastore_transaction_t* transaction,
                                     const metastore_call_options_t* options,
                                     const metastore_receiver_t* then);

// Locks (queued_lock.h, resource_lock.h, lock_handle.h).

// Ends every wait that was given it, now or later, with CANCELLED. A grant can come first, so look
// at the result all the same. Gives NULL if the process is out of memory.
metastore_cancel_t* metastore_cancel_new(void);
// It does not block, but is not for signal handlers.
void metastore_cancel_request(metastore_cancel_t* cancel);
// Requests nothing. Waits that were given it go on.
void metastore_cancel_close(metastore_cancel_t* cancel);

// These four fill `lock`. They wait for others up to `wait_ms`, where 0 only tries, and take
// `cancel` and `timeout_ms`. No lock is re-entrant. After an error the caller holds nothing.
//   LOCK_BUSY: `wait_ms` ran out. CANCELLED.
//
// A mutex, which is also the writer's side of a read-write lock. Contenders are served in order.
metastore_result_t* metastore_lock_exclusive(metastore_store_t* store, const char* path,
                                             int64_t wait_ms,
                                             const metastore_call_options_t* options,
                                             const metastore_receiver_t* then);
// The reader's side.
metastore_result_t* metastore_lock_shared(metastore_store_t* store, const char* path,
                                          int64_t wait_ms, const metastore_call_options_t* options,
                                          const metastore_receiver_t* then);
// One of a semaphore's `permits`, a number on which all contenders must agree.
metastore_result_t* metastore_lock_permit(metastore_store_t* store, const char* path, int permits,
                                          int64_t wait_ms, const metastore_call_options_t* options,
                                          const metastore_receiver_t* then);
// A resource lock: one ephemeral record with this value. After a lost session it is held again,
// with a larger token, unless someone else took it. It also takes TAKEOVER.
metastore_result_t* metastore_lock_resource(metastore_store_t* store, const char* path,
                                            const void* value, size_t value_size, int64_t wait_ms,
                                            const metastore_call_options_t* options,
                                            const metastore_receiver_t* then);
// Fills `items` with the holders and waiters of any but a resource lock, in order. Each value is
// its owner's name.
metastore_result_t* metastore_contenders(metastore_store_t* store, const char* path,
                                         const metastore_receiver_t* then);

enum {
  METASTORE_HELD = 1,
  METASTORE_SUSPENDED = 2,  // someone else may hold it by now: stop work until it is held again
  METASTORE_LOST = 3,       // for good
  METASTORE_RELEASED = 4    // for good
};

// Neither blocks. The token is 0 unless the lock is held at this instant. NULL reads as released.
int metastore_lock_state(const metastore_lock_t* lock);
int64_t metastore_lock_token(const metastore_lock_t* lock);
// Fills `subscription`. It reports the present state and then each change, in `state`, `token` and
// `message`. Events follow the facts with a delay, so rest safety on the token.
metastore_result_t* metastore_lock_on_change(metastore_lock_t* lock,
                                             const metastore_receiver_t* listener);
// Changes a resource lock's value. LOCK_LOST: it has ended.
metastore_result_t* metastore_lock_update(metastore_lock_t* lock, const void* value,
                                          size_t value_size, const metastore_receiver_t* then);
// Gives the lock up at once, and completes when its record is gone. It is idempotent. After an
// error the store keeps trying.
metastore_result_t* metastore_lock_release(metastore_lock_t* lock,
                                           const metastore_receiver_t* then);
// Releases the lock, waits for that for five seconds at most, and frees the handle.
void metastore_lock_close(metastore_lock_t* lock);

// Elections (election.h).

enum {
  METASTORE_NO_LEADER = 1,  // the seat is empty, or this store has no session
  METASTORE_LEADING = 2,
  METASTORE_FOLLOWING = 3
};

// Fills `candidate`, once that leads or follows. It stands again whenever it is deposed.
//   LOCK_BUSY: the path holds a persistent record, so no one can ever lead.
metastore_result_t* metastore_stand(metastore_store_t* store, const char* path, const void* value,
                                    size_t value_size, const metastore_receiver_t* then);
// Fills `value` with the leader's, or with that of a resource lock's holder. It is a read.
//   NOT_FOUND: there is none.
metastore_result_t* metastore_leader(metastore_store_t* store, const char* path,
                                     const metastore_call_options_t* options,
                                     const metastore_receiver_t* then);
// Fills `subscription`. It reports as metastore_candidate_on_change does, without standing.
metastore_result_t* metastore_observe(metastore_store_t* store, const char* path,
                                      const metastore_receiver_t* listener,
                                      const metastore_receiver_t* then);

// It does not block, and is 0 unless the candidate leads at this instant.
int64_t metastore_candidate_token(const metastore_candidate_t* candidate);
// Fills `state` with the role, `value` with the leader's, and `token`, from memory.
metastore_result_t* metastore_candidate_leadership(const metastore_candidate_t* candidate);
// Fills `subscription`. It reports those three fields now, and after each change.
metastore_result_t* metastore_candidate_on_change(metastore_candidate_t* candidate,
                                                  const metastore_receiver_t* listener);
// Fills `token` once the candidate leads. It takes `cancel`.
//   LOCK_BUSY: `wait_ms` ran out. CANCELLED. It still stands after either. CLOSED: it resigned.
metastore_result_t* metastore_candidate_elected(metastore_candidate_t* candidate, int64_t wait_ms,
                                                const metastore_call_options_t* options,
                                                const metastore_receiver_t* then);
// As metastore_lock_release and metastore_lock_close.
metastore_result_t* metastore_candidate_resign(metastore_candidate_t* candidate,
                                               const metastore_receiver_t* then);
void metastore_candidate_close(metastore_candidate_t* candidate);

// Dynamic configuration (config.h): overrides, kept in one record, over base values.

typedef struct metastore_setting {
  const char* key;
  const char* value;
} metastore_setting_t;

// Fills `config`, which follows the record at `path`. That need not exist.
//   CORRUPT: it cannot be read.
metastore_result_t* metastore_config_open(metastore_store_t* store, const char* path,
                                          const metastore_setting_t* base, size_t base_count,
                                          const metastore_receiver_t* then);
// Fills `value`, from memory. NOT_FOUND: the key has neither an override nor a base value.
metastore_result_t* metastore_config_get(const metastore_config_t* config, const char* key);
// Fills `items` with all settings, sorted by key, and `generation`, from memory. If the record is
// not wholly in force, `message` says why, and the items are the last good ones.
metastore_result_t* metastore_config_snapshot(const metastore_config_t* config);
// Fills `subscription`. It reports a snapshot now, and after each change. Items that have been
// removed come last.
metastore_result_t* metastore_config_on_change(metastore_config_t* config,
                                               const metastore_receiver_t* listener);
// Set and unset one override. Once either completes, this handle shows the change or a later one.
//   CORRUPT: the record cannot be read; rewrite or delete it.
metastore_result_t* metastore_config_set(metastore_config_t* config, const char* key,
                                         const char* value, const metastore_receiver_t* then);
metastore_result_t* metastore_config_unset(metastore_config_t* config, const char* key,
                                           const metastore_receiver_t* then);
// Catches up with every change that any client had completed before the call.
metastore_result_t* metastore_config_refresh(metastore_config_t* config,
                                             const metastore_receiver_t* then);
void metastore_config_close(metastore_config_t* config);

#ifdef __cplusplus
}
#endif

#endif  // METASTORE_C_H_
