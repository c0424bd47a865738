// The interface to one kind of store. To add one, implement Backend, call RegisterScheme, and run
// the suites in testing/backend_suite.h.
#pragma once

#include <metastore/future.h>
#include <metastore/log.h>
#include <metastore/options.h>
#include <metastore/record.h>
#include <metastore/url.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace metastore {

// What the layers above may rely on.
struct Traits {
  Scope scope = Scope::kSession;
  // Write::guard is checked atomically with the write. Locks can make do with `fences` instead.
  bool guarded_writes = true;
  // A sequential put draws and creates in one step, so a higher number has no lower revision.
  bool atomic_sequences = true;
  // Write::import_version is honoured.
  bool imports_versions = false;

  // Limits on one call of Get or Apply. Bytes count paths and values; one operation alone may
  // exceed them. The store keeps at most `max_batches_in_flight` calls of each open.
  std::size_t max_batch_operations = 1000;
  std::size_t max_batch_bytes = 512 << 10;
  std::size_t max_batches_in_flight = 2;
  // What one session's ephemeral paths may add up to, with the overhead of each. 0: no limit.
  std::size_t max_ephemeral_bytes = 0;
  std::size_t ephemeral_overhead = 4;

  // Write::placement and ScanOptions::placements are honoured, and ShardStarts works.
  bool places_records = false;
  // Each record has an access list, and by default a login keeps what it creates to itself.
  // Write::access_list is honoured, and GetAccessLists and SetAccessLists work.
  bool access_lists = false;
  // Write::null_value is honoured.
  bool null_values = false;
  // The URL's path is a subtree of one tree, which other URLs reach from above or below.
  // GetFromTop works.
  bool nested_roots = false;
  // Some changes reach no watcher, such as those to a record that it may not read. Count works.
  bool hides_changes = false;
  // A later write has no lower revision than an earlier one, whatever their paths. A client then
  // takes a revision that has fallen for a sign that the store was restored.
  bool ordered_revisions = false;
  // The highest `next` that AdvanceSequence takes.
  std::int64_t max_sequence = std::numeric_limits<std::int64_t>::max();
  // AdvanceSequence spends a write on each number that it passes.
  bool steps_sequences = false;
  // Guard::absent is honoured.
  bool absence_guards = false;
  // For a system that cannot check Write::guard: Write::fence is honoured, and OpenFence and
  // the four methods after it work. Locks and migrations build their guards from these.
  bool fences = false;
  // Write::if_next_sequence is honoured, and a put reports Stat::made_parents. With
  // `ordered_revisions`, that lets a queued lock remove its path.
  bool sequence_guards = false;
  // Each new child uses up a number of its parent's sequence, even if it is not sequential.
  bool children_draw_numbers = false;
  // Backend::Commit works.
  bool transactions = false;
  // Backend::Ping costs the servers less than a heartbeat.
  bool pings = false;
};

struct SessionInfo {
  // What Stat::session is for this session's records. No other session, past or present, has it.
  SessionId id = 0;
  // As granted. The server keeps the session for at least this long after a heartbeat is sent.
  Duration timeout{};
  Traits traits;
  // Names the cluster, if the system has such a name. Another name at one URL is another store.
  std::string cluster = "";
  // The store is too full to keep a session, and this error says so. Reads, watches and deletes
  // still work, without a member record, and every put fails with this error.
  absl::Status full = absl::OkStatus();
};

// The ephemeral record that the store creates as the first write of each session.
std::string MemberPath(SessionId session);

// A condition on another record: it exists, at `version` if one is given.
struct Guard {
  std::string path;
  std::optional<Version> version;
  // The opposite: there is no such record. Set only for a delete, and with `absence_guards`.
  bool absent = false;
};

// Where a store with shards keeps a record, and which of its secondary indexes list it.
struct Placement {
  struct IndexEntry {
    std::string index;
    std::string key;

    friend bool operator==(const IndexEntry&, const IndexEntry&) = default;
  };

  Placement() = default;

  // Chooses the shard, in place of the record's path.
  std::optional<std::string> partition_key;
  std::vector<IndexEntry> indexes;

  friend bool operator==(const Placement&, const Placement&) = default;
};

// Gives some rights on one record to those whom `scheme` knows as `id`. Two entries are special:
// {"world", "anyone"} is every client, and a store replaces {"auth", ""} by the writer's logins.
struct AccessEntry {
  static constexpr std::int32_t kRead = 1;
  static constexpr std::int32_t kWrite = 2;
  static constexpr std::int32_t kCreate = 4;  // children
  static constexpr std::int32_t kDelete = 8;  // children
  static constexpr std::int32_t kAdmin = 16;  // to replace the list
  static constexpr std::int32_t kAll = 31;

  std::string scheme;
  std::string id;
  std::int32_t permissions = 0;

  friend bool operator==(const AccessEntry&, const AccessEntry&) = default;
};

// Never empty. It says nothing about the record's children.
using AccessList = std::vector<AccessEntry>;

struct AccessChange {
  std::string path;
  std::shared_ptr<const AccessList> list;
};

// A put or a delete, as store.h describes them. In addition:
//   - A put to "/" sets the root's own value, which Get gives back. Only a migration or a restore
//     sends one.
//   - A restore may also send any path and value that CheckRecords has passed.
//   - A put below an ephemeral record fails with kInvalidArgument.
//   - A write whose guard does not hold fails with kFenced, whatever else is wrong with it.
//   - A delete's Written holds only the path.
struct Write {
  Write() = default;
  static Write Put(std::string path, std::string value);
  static Write Delete(std::string path);

  std::string path;
  std::string value;
  bool remove = false;
  bool if_absent = false;
  std::optional<Version> if_version;
  bool ephemeral = false;
  bool sequential = false;
  std::optional<Guard> guard;
  // The version number that the record shall have, for a copy from another store.
  std::optional<std::int64_t> import_version;
  // For a copy too. After the put, the record is where this says and nowhere else, and has exactly
  // these index entries. Without it, a record stays on its shard.
  std::shared_ptr<const Placement> placement;
  // For a copy too. If the put creates the record, that has this list from its first moment. The
  // list of an existing record stays, and implied parents get their usual one.
  std::shared_ptr<const AccessList> access_list;
  // For a copy of a record with Stat::null_value.
  bool null_value = false;
  // If set, a name from this session's OpenFence. Once that fence is closed the write changes
  // nothing, and fails with kFenced.
  std::shared_ptr<const std::string> fence;
  // For a delete: it fails with kBadVersion unless exactly so many numbers have been drawn below
  // the record. The server checks that in one step with the delete.
  std::optional<std::int64_t> if_next_sequence;
  // Only in a WriteSet: it changes nothing, and stands for Transaction::Check.
  bool check = false;
  // For a put whose caller will list its parent next. A backend that can save time by it leaves a
  // listing here before it reports success: an ordinary read, which sees the put. Others ignore it.
  // The store does not hold the backend for that future.
  std::shared_ptr<std::optional<Future<std::vector<std::string>>>> siblings;
  // The listing may come before the events of the changes that it shows, even where Children's
  // would not.
  bool siblings_may_overtake_events = false;
};

// A transaction that keeps to the limit and the rules in transaction.h. Its operations have only
// the options that a user can give.
struct WriteSet {
  WriteSet() = default;

  std::vector<Write> operations;
  // If this does not hold, the transaction fails with kFenced.
  std::optional<Guard> guard;
};

// `error`, as that of a transaction which failed on the operation at `index`.
absl::Status BlameOperation(std::size_t index, const absl::Status& error);

// A record that Scan found.
struct Entry {
  std::string path;
  Record record;
  // As NextSequence gives it.
  std::int64_t next_sequence = 0;
  // It has an access list that would not survive a copy. Set only if ScanOptions::acls.
  bool restricted = false;

  // The rest is set only in a census.
  // This session may not read its value or list its children. Only `path` is sure to be filled in.
  bool unreadable = false;
  // A partition key has put it on another shard than its path would.
  bool placed = false;
  // A secondary index lists it.
  bool indexed = false;
  // Another shard has a record of the same path, so Get can give only one of them.
  bool duplicated = false;

  // With ScanOptions::placements: what puts a copy in the same place. Null if its path does.
  std::shared_ptr<const Placement> placement = nullptr;
  // The store does not tell the real partition key. This one only leads to the same shard.
  bool guessed_key = false;
};

struct RecordSize {
  std::string path;
  std::size_t value_bytes = 0;
};

struct ScanOptions {
  bool acls = false;
  // Account for all that the store holds under its URL. The scan goes on past a record that it may
  // not read. A scan of "/" also gives "/" itself if that has a value, and keys that do not start
  // with a slash.
  bool census = false;
  // Subtrees that the caller will ignore. A backend need not enter them. They outlive the scan.
  std::span<const std::string> skip = {};
  // Only in a census.
  bool placements = false;
};

// Something that an operator should mend.
struct Finding {
  // A stable name in lower case, such as "quota".
  std::string check;
  // These two are for people: what was seen, and what to do about it.
  std::string problem;
  std::string remedy;
};

struct Diagnosis {
  Diagnosis() = default;

  std::vector<Finding> findings;
  // For people: each check that could not be made, and why.
  std::vector<std::string> unchecked;
  // With Traits::ordered_revisions, the latest revision of the whole system. 0 if it is not known.
  std::int64_t revision = 0;
};

// Takes a page of a scan. The scan waits for the returned future, and ends with its error.
using PageHandler = std::function<Future<void>(std::vector<Entry>)>;

// What a backend reports unasked. It calls these on the loop, and never from inside a call to it.
class BackendListener {
 public:
  virtual ~BackendListener() = default;

  // The connection broke or is back, within one session. The store sends only heartbeats between.
  virtual void OnDisconnected(std::string_view cause) = 0;
  virtual void OnReconnected() = 0;
  // The session is over for good.
  virtual void OnExpired(std::string_view cause) = 0;
  // kCreated, kModified or kDeleted: once for each change below any watched path, in each record's
  // order, and only when a Get would see the change. Other changes may be reported too. kResync,
  // once the watches work again, whenever changes at or below its path may have been missed.
  virtual void OnEvent(Event event) = 0;
  // While "/" is watched: someone wrote a key that is no valid path, or a record that is placed.
  // A backend with Traits::hides_changes need not report these.
  virtual void OnStrayKey(std::string /*key*/) {}
  // The server has granted another timeout, which counts from when the request was `sent`. The
  // backend reports this before OnReconnected.
  virtual void OnTimeoutChanged(Duration /*timeout*/, Time /*sent*/) {}
};

struct BackendContext {
  BackendContext() = default;

  Url url;
  Credentials credentials;
  // The same for every session of one store, and for no other store.
  std::string identity;
  Duration session_timeout{};
  // No Apply will come, so create nothing on the server, not even a missing chroot.
  bool read_only = false;
  std::shared_ptr<EventLoop> loop;
  std::weak_ptr<BackendListener> listener;
  Log log;
  InheritAcls inherit_acls = InheritAcls::kNever;
};

// One session with one system. It never carries a request into another session: the store makes a
// new backend instead. The store also owns validation, deadlines, retries, batching and heartbeat
// timing.
//
// Every method is called on the loop and must not block. Futures may complete from any thread.
// They need no deadline of their own, but must all complete once Close is called. The store holds
// the backend until they have.
//
// These errors tell the store what to do; any other goes to the caller:
//   kUnavailable:    nothing was changed, nor will be. The store tries again.
//   kSessionLost:    likewise, and the session is over.
//   kOutcomeUnknown: a write may have been applied, or may still be.
//
// Backends fill in every field of Stat. Its `revision` is below 2^52.
class Backend {
 public:
  virtual ~Backend() = default;

  // Starts the session. It should fail as soon as the cause is known: with kUnavailable if trying
  // again may help, and otherwise with an error that pending calls then get at once.
  virtual Future<SessionInfo> Connect() = 0;

  // Succeeds only if the system, and not just one cut-off server of it, has extended the session.
  // One is open at a time.
  virtual Future<void> Heartbeat() = 0;
  // Takes a heartbeat's place while the store is idle. It keeps the session alive too, but a server
  // that is cut off may answer it for a while. Needed with `pings`.
  virtual Future<void> Ping();

  // One result for each path, in order. Every read sees this session's completed writes.
  virtual Future<std::vector<Result<std::optional<Record>>>> Get(std::vector<std::string> paths,
                                                                 bool fresh) = 0;

  // The names of the direct children, in any order; none if the path is absent.
  virtual Future<std::vector<std::string>> Children(std::string path, bool fresh) = 0;

  // One result for each write, in order. The writes are independent: they may apply in any order,
  // and one's failure must not fail another. Only sequential puts share a path with a write in
  // flight. If the future itself fails, its error holds for every write.
  virtual Future<std::vector<Result<Written>>> Apply(std::vector<Write> writes) = 0;
  // As Apply, for writes that the caller keeps unchanged until the future completes. By default it
  // gives Apply a copy of them.
  virtual Future<std::vector<Result<Written>>> ApplyInPlace(std::vector<const Write*> writes);

  // As Apply, for transactions, which are independent of each other. Each applies whole or not at
  // all, and if it does, has a result for each operation. Needed with `transactions`.
  virtual Future<std::vector<Result<std::vector<Written>>>> Commit(std::vector<WriteSet> sets);

  // Gives `handler` each record at or below `path`, once, in any order and in pages of a few
  // megabytes at most. It is as fresh as a fresh read, but no snapshot. "/" is given only if it has
  // a sequence. Records of the system itself, such as "/zookeeper", are left out, here and in
  // Children.
  virtual Future<void> Scan(std::string path, ScanOptions options, PageHandler handler) = 0;

  // Reports changes at and below `path`, which need not exist, from the time that the future
  // completes. A path is watched at most once at a time, but watched paths may nest. The future
  // waits out a broken connection.
  virtual Future<void> Watch(std::string path) = 0;
  virtual void Unwatch(std::string path) = 0;

  // Completes once every watched change that was committed before the call has been reported,
  // or covered by a kResync. It may write below "/.metastore".
  virtual Future<void> FlushWatches() = 0;

  // A number above every one that a sequential put below `parent` has drawn, and no higher than
  // the next. It may be 0 if none has been drawn.
  virtual Future<std::int64_t> NextSequence(std::string parent) = 0;
  // Makes later sequential puts below `parent` draw at least `next`. It creates the parent if
  // needed and keeps its value. It is idempotent.
  virtual Future<void> AdvanceSequence(std::string parent, std::int64_t next) = 0;

  // Makes the version number of every later write exceed `floor`. Needed with `imports_versions`.
  virtual Future<void> RaiseVersions(std::int64_t floor);

  // The next four serve a migration's checks.

  // As a fresh Get, but the paths start at the top of the servers' tree and not at the URL's path.
  // Needed with `nested_roots`.
  virtual Future<std::vector<Result<std::optional<Record>>>> GetFromTop(
      std::vector<std::string> paths);

  // How many entries other than "/" a census of "/" would give, leaving out "/.metastore" and
  // those at or below any of `skip`, which do not nest. It counts what this session may not read,
  // is fresh, and is much faster than a scan. It need not be exact while records come and go.
  // Needed with `hides_changes`.
  virtual Future<std::int64_t> Count(std::vector<std::string> skip);

  // Those of `paths` that would be Entry::restricted. By default there are none.
  virtual Future<std::vector<std::string>> Restricted(std::vector<std::string> paths);

  // kOverloaded, naming the quota and the figures, if the store is known to lack room for so many
  // more records, whose paths and values add up to `bytes`. By default there is room.
  virtual Future<void> CheckRoom(std::uint64_t records, std::uint64_t bytes);

  // The next four serve copies that keep all that a store holds.

  // One status for each record: kUnsupported, with the cause, if the store is known to refuse its
  // path or a value of its size. It changes nothing. By default the limits of record.h hold.
  virtual Future<std::vector<absl::Status>> CheckRecords(std::vector<RecordSize> records);

  // One result for each of any number of paths. Needed with `access_lists`.
  //   kNotFound:         there is no such record.
  //   kPermissionDenied: the list is hidden from this session, whole or in part.
  virtual Future<std::vector<Result<AccessList>>> GetAccessLists(std::vector<std::string> paths);

  // Replaces lists in the order given, and gives a status for each. No value or version changes,
  // and no watcher is told. The backend's hidden records below "/.metastore" follow the list of
  // that path. Needed with `access_lists`.
  //   kInvalidArgument:  the store refuses the list. This is checked before the record is.
  //   kNotFound:         there is no such record.
  //   kPermissionDenied: this session lacks AccessEntry::kAdmin there.
  virtual Future<std::vector<absl::Status>> SetAccessLists(std::vector<AccessChange> changes);

  // The lowest hash of each shard, in rising order. Needed with `places_records`.
  virtual Future<std::vector<std::uint32_t>> ShardStarts();

  // The release of the system, such as "3.8.0", for people. By default empty: it does not tell.
  virtual Future<std::string> ServerVersion();

  // Looks for faults in the servers' releases, settings and data, and changes nothing. It may take
  // as long as a scan of each server. By default it finds none.
  virtual Future<Diagnosis> Diagnose();

  // The next five are needed with `fences`. A fence is a permit to write that anyone can revoke.

  // Opens a new fence and gives its name, which is short text and never repeats. The fence stays
  // open until someone closes it, or for about as long as this session lives.
  virtual Future<std::string> OpenFence();

  // Closes a fence of any session. Once this has succeeded, no write under that fence applies, even
  // one that was sent before. It is idempotent. A session that has neither guards nor `fences` is
  // asked too, if it finds the fence of one that connected to a later release of the server.
  virtual Future<void> CloseFence(std::string fence);

  // Once this has succeeded, no write applies that was sent by a session whose member record had
  // ended with it before the call, or for which the store had no room. It ends no other session.
  // A backend may exempt writes that were neither under a fence nor contained, if it says which.
  virtual Future<void> ShutOutFormerMembers();

  // The same for one session, which this ends even if it is alive and believes so.
  virtual Future<void> ShutOutSession(SessionId session);

  // Whether the writes from this call on are contained, which may slow them. Then a request that
  // went unanswered cannot apply after the call that sent it has completed, unless the session has
  // ended by then. Ephemeral puts are exempt. A write's own fence may be closed to that end.
  virtual Future<void> ContainWrites(bool contain);

  // Ends the session, on the server too if that can be done within about two seconds. It may be
  // called at any time, even during Connect, and is the last call.
  virtual Future<void> Close() = 0;
};

struct Scheme {
  Scheme() = default;

  // In lower case.
  std::string name;
  // 0 for a store inside the process, whose URL has a name in place of hosts.
  std::uint16_t default_port = 0;
  // The parameters that its URLs may have.
  std::vector<std::string> parameters;
  // Optional. Refuses a URL that cannot work, and fills in defaults so that one store has one URL.
  std::function<absl::Status(Url&)> normalize;
  // Makes a backend. Errors wait for Connect.
  std::function<std::shared_ptr<Backend>(BackendContext)> make;
};

// Lets Open use the scheme. Thread-safe. kInvalidArgument if its name is taken.
absl::Status RegisterScheme(Scheme scheme);

}  // namespace metastore
