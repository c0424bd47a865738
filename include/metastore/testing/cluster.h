// A deterministic simulator of clients, servers and the network between them. It runs the
// library's real code on one thread and on virtual time, so that a race can be told as a story:
//
//   testing::Cluster cluster;
//   auto& bookie = cluster.AddClient("bookie");
//   auto written = bookie.store().Put("/up", "", {.ephemeral = true}).Get();
//   cluster.ExpireSession(bookie);
//   cluster.RunUntilIdle();
//   EXPECT_EQ(cluster.Read("/up"), std::nullopt);
//
// Nothing runs until the test lets it: by Advance, RunUntil, RunUntilIdle, Step or Future::Get.
// The same seed and the same calls always give the same run.
//
// Use a cluster, and all that is made from it, on the thread that made it, and destroy it last.
// Misuse, and a Future::Get that is still waiting after an hour of virtual time, abort the process
// with a message.
#pragma once

#include <metastore/backend.h>
#include <metastore/store.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace metastore::internal::sim {
class Host;
class Process;
struct Rule;
class World;
}  // namespace metastore::internal::sim

namespace metastore::testing {

struct ClusterOptions {
  // Decides latencies, the order of tasks that are ready together, and EventLoop::Random.
  std::uint64_t seed = 1;
  // That of the first server, which is named "main".
  Scope scope = Scope::kSession;
  // Each message takes a random time in this range. Those of one connection keep their order.
  Duration min_latency = std::chrono::microseconds(500);
  Duration max_latency = std::chrono::microseconds(500);
};

// How a client learns that a server is out of reach.
enum class Outage {
  kSilent,    // it does not: messages wait, and arrive afterwards if the client is still listening
  kReported,  // its connection breaks: open writes are kOutcomeUnknown, and watches resync later
};

// What a server has room for. Reads, watches, heartbeats and deletes always work.
enum class Room {
  kPlenty,
  kNoPuts,      // every put fails with kOverloaded, as over a quota
  kNoSessions,  // likewise, and a new session has SessionInfo::full, as on etcd
};

// A simulated process, with an event loop and a callback executor of its own.
class Client {
 public:
  const std::string& name() const;
  // The store that AddClient opened.
  Store& store();
  // `base`, changed so that whatever is opened with it (stores, a Migrator) runs in this process.
  Options options(Options base = Options()) const;
  const std::shared_ptr<EventLoop>& loop() const;

 private:
  friend class Cluster;
  friend class Server;
  explicit Client(internal::sim::Process& process) : process_(process) {}

  internal::sim::Process& process_;
  std::optional<Store> store_;
};

// A simulated store. Its scope decides which real system it is like:
//
//                                    Scope::kSession (ZooKeeper)   Scope::kIdentity (Oxia)
//   a write can be made to depend on another record                a fence
//   transactions                     yes                           no
//   a sequential put                 is atomic                     draws, then creates
//   versions                         start at 0 for each record    come from one counter
//   an ephemeral put, over another   deletes and creates           binds the record anew
//   a plain put, over an ephemeral   leaves it ephemeral           makes it persistent
//   a session that has expired       can do nothing                can read, and write for a while
//
// It expires a session that has sent no heartbeat for its timeout. With fences, that session's
// persistent writes apply for another timeout unless it is shut out, as on Oxia's other shards.
class Server {
 public:
  const std::string& name() const;
  // "memory:NAME". It names this server only to the cluster's clients.
  std::string url() const;
  // What later sessions are told. Only the limits may be changed, and `fences` turned off, as on an
  // old Oxia, where a session that has expired can do all but ephemeral puts. Many batches may be
  // in flight by default, so that one which is held does not hold up the rest. A sequential put
  // that would draw `max_sequence` fails with kOverloaded.
  Traits& traits();

  // These see the truth at once, whatever faults there are. Versions and revisions are the
  // server's own, without a migration count.
  std::optional<Record> Read(std::string_view path) const;
  std::vector<std::string> Children(std::string_view path) const;  // sorted
  // `path` and all below it, parents first.
  std::vector<std::string> Paths(std::string_view path = "/") const;
  // The name of the client whose session the record ends with; empty if there is none.
  std::string OwnerOf(std::string_view path) const;

  // Writes at once, as a program would that does not use this library. It is named "outsider", and
  // its session never ends.
  absl::StatusOr<Written> Put(std::string_view path, std::string value, PutOptions options = {});
  absl::Status Delete(std::string_view path);

  // A stopped server keeps its data and sessions, and each session has a whole timeout after Start.
  void Stop(Outage outage = Outage::kReported);
  void Start();

  // Grants no longer timeout from now on. As on ZooKeeper, a session that is open gets the new one
  // when it next reconnects.
  void LimitSessionTimeout(Duration longest);
  void SetRoom(Room room);
  // The next write has at least this revision.
  void SkipToRevision(std::int64_t revision);
  // What later sessions have as SessionInfo::cluster.
  void SetCluster(std::string name);
  // Restore ends every session, and puts back the persistent records and the revision of the latest
  // Backup. If there was none, it wipes the server. Cluster::OnWrite hears nothing of it.
  void Backup();
  void Restore();

 private:
  friend class Cluster;
  explicit Server(internal::sim::Host& host) : host_(host) {}

  internal::sim::Host& host_;
};

// One thing that a client asks of a server. A batch is one of these for each path.
struct Operation {
  enum class Kind {
    kConnect,
    kHeartbeat,
    kGet,
    kChildren,
    kScan,
    kWatch,
    kFlushWatches,
    kPut,  // where a sequential put takes two steps, the second
    kDelete,
    kDraw,  // the first of those steps
    kNextSequence,
    kAdvanceSequence,
    kRaiseVersions,
    kClose,
    kOpenFence,
    kCloseFence,  // its path is the fence's name
    kShutOutFormerMembers,
    kCommit,  // a whole transaction; its path is that of its first operation
  };

  Operation() = default;

  Kind kind = Kind::kConnect;
  std::string_view client;
  std::string_view server;
  // That of a sequential put has no number.
  std::string_view path;
  // Set for kPut, kDelete and kDraw. For kCommit it holds only the path and the guard.
  const Write* write = nullptr;
  // For kHeartbeat: it is an idle store's Backend::Ping. While the client's reads lag, one is
  // answered even if the session has expired.
  bool ping = false;
};

// Selects operations: `Match().From(bookie).Puts().At("/up")`. It starts with all of them.
class Match {
 public:
  Match& From(const Client& client);
  Match& To(const Server& server);
  Match& Of(Operation::Kind kind);
  Match& Gets() { return Of(Operation::Kind::kGet); }
  Match& Puts() { return Of(Operation::Kind::kPut); }
  Match& Deletes() { return Of(Operation::Kind::kDelete); }
  Match& Commits() { return Of(Operation::Kind::kCommit); }
  // Puts, deletes and commits.
  Match& Writes();
  Match& At(std::string path);
  // At or below.
  Match& Within(std::string path);
  // Asked only if the conditions before it hold.
  Match& Where(std::function<bool(const Operation&)> condition);

  bool operator()(const Operation& operation) const;

 private:
  std::vector<std::function<bool(const Operation&)>> conditions_;
};

// What happens to an intercepted operation. The others of its batch are carried out, but are
// answered only when it is. "Lost" is kOutcomeUnknown for a write, and otherwise kUnavailable.
enum class Fault {
  kNone,         // it is only counted
  kFail,         // it is not carried out, and fails with InterceptOptions::error
  kLoseRequest,  // it is not carried out, and is reported lost
  kLoseReply,    // it is carried out, and is reported lost
  kHoldRequest,  // it is carried out and answered on Release; later ones overtake it
  kHoldReply,    // it is carried out now, and answered on Release
  kLandLate,     // it is reported lost now, and is carried out on Release
};

struct InterceptOptions {
  static constexpr int kAlways = -1;

  // How many operations to catch, after letting `skip` pass.
  int times = 1;
  int skip = 0;
  // For Fault::kFail. The store itself retries after kUnavailable.
  Error error = Error::kUnavailable;
};

// A handle on a fault. Dropping it changes nothing.
class Interception {
 public:
  // How many operations it has caught.
  int count() const;
  // Catches no more, and lets those that it holds go on.
  void Release();

 private:
  friend class Cluster;
  explicit Interception(std::shared_ptr<internal::sim::Rule> rule) : rule_(std::move(rule)) {}

  std::shared_ptr<internal::sim::Rule> rule_;
};

struct ExpireOptions {
  // The session's records stay until Cluster::Sweep.
  bool linger = false;
  // The client is not told, and finds out from its next heartbeat or refused request.
  bool silent = false;
};

// A change that a server has just made to one record.
struct AppliedWrite {
  AppliedWrite() = default;

  std::string server;
  // Who asked for it; empty if the end of a session deleted the record.
  std::string client;
  // kCreated, kModified or kDeleted.
  EventType type = EventType::kCreated;
  std::string path;
  // Absent after a delete.
  std::optional<Record> record;
};

class Cluster {
 public:
  explicit Cluster(ClusterOptions options = {});
  // Ends every fault, and closes the clients' stores.
  ~Cluster();
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;

  // Servers and clients live as long as the cluster. Each needs a name of its own.

  Server& server();  // "main"
  Server& AddServer(std::string name, Scope scope);

  // A process with an open store, on "main" or at `url`. It connects once the simulation runs.
  // Options::name defaults to `name`.
  Client& AddClient(std::string name, Options options = Options());
  Client& AddClient(std::string name, std::string_view url, Options options = Options());
  // A process without a store. See Client::options.
  Client& AddProcess(std::string name);

  // Running.

  Time Now() const;
  // Runs all that is due within `duration`.
  void Advance(Duration duration);
  // Runs until no task is ready and no message but heartbeats is on its way. It does not wait for
  // timers, such as the pause before a retry: use Advance or RunUntil for those.
  void RunUntilIdle();
  // Runs until `done`, which is asked after each step. False if `limit` passes first.
  [[nodiscard]] bool RunUntil(const std::function<bool()>& done,
                              Duration limit = std::chrono::minutes(10));
  // Runs one task, timer or message, moving the clock to it. False if there is none.
  bool Step();
  // Runs `task` after `delay`, outside any client.
  void After(Duration delay, Task task);
  // From the seed.
  std::uint64_t Random();

  // Faults. One that takes a client but no server applies on all servers.

  // Ends the client's present sessions on the server's side.
  void ExpireSession(Client& client, ExpireOptions options = {});
  void ExpireSession(Client& client, Server& server, ExpireOptions options = {});
  // Deletes the records that linger.
  void Sweep();

  void Partition(Client& client, Outage outage = Outage::kSilent);
  void Partition(Client& client, Server& server, Outage outage = Outage::kSilent);
  // Ends all of the client's partitions.
  void Heal(Client& client);

  // As SIGSTOP and SIGCONT. Resume a client before you wait for it, as destructors do.
  void Pause(Client& client);
  void Resume(Client& client);
  // As SIGKILL: nothing more of it reaches a server, and its sessions are left to time out. Its
  // objects can still be destroyed. Its code runs again only for that, and then its calls fail.
  void Kill(Client& client);

  // Applies `fault` to operations as they reach a server. The earliest interception that catches
  // an operation decides, except that those with Fault::kNone only look on.
  Interception Intercept(Match match, Fault fault, InterceptOptions options = {});
  // Fault::kLoseReply for the client's next put or delete outside "/.metastore".
  Interception DropNextReply(Client& client);

  // Keeps back, or loses, the changes that the client's watches would report from now on.
  void HoldNotifications(Client& client);
  void DropNotifications(Client& client);
  // Delivers those that were held. A loss is followed by kResync only if `resync`.
  void RestoreNotifications(Client& client, bool resync = true);

  // Puts the client on a replica that follows only when it must: for the client's own writes and
  // fresh reads. Its other reads and its notifications stay behind, until `lag` is false.
  void LagReads(Client& client, bool lag = true);

  // Observing.

  // As on server().
  std::optional<Record> Read(std::string_view path) const;
  std::string OwnerOf(std::string_view path) const;

  // How many puts and deletes at or below `path` have reached a server from the client, whatever
  // became of them. "/" leaves out "/.metastore".
  int WriteCount(const Client& client, std::string_view path = "/") const;
  // Calls `hook` for each change, once the operation that made it is complete. It may inspect the
  // servers and inject faults, but must not run the simulation.
  void OnWrite(std::function<void(const AppliedWrite&)> hook);
  // Gives `sink` a line for each operation, change and fault.
  void Trace(std::function<void(std::string_view line)> sink);

 private:
  std::unique_ptr<internal::sim::World> world_;
  std::vector<std::unique_ptr<Server>> servers_;
  std::vector<std::unique_ptr<Client>> clients_;
};

}  // namespace metastore::testing
