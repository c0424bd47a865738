// The state behind testing::Cluster: its servers, its processes and their faults.
#pragma once

#include <metastore/testing/cluster.h>

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "backends/memory/tree.h"
#include "simulator/scheduler.h"

namespace metastore::internal::sim {

class Connection;

// The connections of a server or a process, oldest first.
class ConnectionList {
 public:
  void Add(const std::shared_ptr<Connection>& connection);
  // A copy, since whatever is done to one may add another.
  std::vector<std::shared_ptr<Connection>> Live() const;

 private:
  std::vector<std::weak_ptr<Connection>> connections_;
};

struct Rule {
  void Release();

  testing::Match match;
  testing::Fault fault = testing::Fault::kNone;
  testing::InterceptOptions options;
  int caught = 0;
  std::vector<Task> held;
};

enum class Notifications { kDeliver, kHold, kDrop };

class Process {
 public:
  Process(World& world, std::string name);

  // Why it cannot reach `host`, if it cannot.
  std::optional<testing::Outage> OutageTo(const Host& host) const;
  // Lets its connections act on a change to the fields below.
  void Refresh() const;

  World& world;
  const std::string name;
  RunState run_state;
  const std::shared_ptr<EventLoop> loop;
  const std::shared_ptr<Executor> callbacks;
  ConnectionList connections;

  bool killed = false;
  std::optional<testing::Outage> isolation;
  std::map<std::string, testing::Outage> partitions;  // by server
  Notifications notifications = Notifications::kDeliver;
  bool lagging = false;
  std::map<std::string, int> writes_by_path;
};

class Host {
 public:
  Host(World& world, std::string name, Scope scope);

  const std::string& name() const { return name_; }
  Traits& traits() { return traits_; }
  Tree& tree() { return tree_; }
  const Caller& outsider() const { return outsider_; }
  std::optional<testing::Outage> outage() const { return outage_; }

  // Tells watchers and hooks what `client` has just changed in the tree.
  void Publish(std::string_view client);

  SessionId OpenSession(const std::shared_ptr<Connection>& connection, Duration timeout);
  bool IsAlive(SessionId session) const;
  void Extend(SessionId session);
  void CloseSession(SessionId session);
  void Expire(const Process& process, testing::ExpireOptions options);
  void Sweep();
  // With fences: it has ended, but as on Oxia other shards may not know that yet.
  bool MayStillWrite(SessionId session) const { return former_sessions_.contains(session); }
  // It may write, and there was no room for its member record.
  void NoteUnregistered(SessionId session);
  void ShutOutFormerMembers();
  void ShutOut(SessionId session);
  std::string OwnerOf(SessionId session) const;

  void Stop(testing::Outage outage);
  void Start();

  // Gives the session `timeout`, counted from now. False if it had that already, or has ended.
  bool Retime(SessionId session, Duration timeout);
  void Backup();
  void Restore();

  ConnectionList connections;
  Duration longest_timeout = Duration::max();
  testing::Room room = testing::Room::kPlenty;
  std::string cluster;

 private:
  // It is kept for as long as it may have records.
  struct SimulatedSession {
    std::string client;
    std::weak_ptr<Connection> connection;
    Duration timeout{};
    EventLoop::TimerId expiry = 0;
    bool alive = true;
    bool unregistered = false;
  };

  void Expire(SessionId session, testing::ExpireOptions options);
  std::vector<SessionId> SessionsWhere(
      const std::function<bool(const SimulatedSession&)>& test) const;
  void SetOutage(std::optional<testing::Outage> outage);

  World& world_;
  const std::string name_;
  Traits traits_;
  Caller outsider_;
  Tree tree_;
  Tree backup_;
  std::map<SessionId, SimulatedSession> sessions_;
  // Sessions that have ended, and whose writes and fences may still be honoured.
  std::set<SessionId> former_sessions_;
  std::optional<testing::Outage> outage_;
};

class World {
 public:
  explicit World(const testing::ClusterOptions& options);
  ~World();

  Scheduler& scheduler() { return scheduler_; }
  // Runs the servers and the network.
  VirtualLoop& network() { return *network_; }
  // Runs the tasks of Cluster::After.
  VirtualLoop& script() { return *script_; }

  Host& AddHost(std::string name, Scope scope);
  Process& AddProcess(std::string name);
  // Null if there is none.
  Host* FindHost(std::string_view name) const;
  const std::vector<std::unique_ptr<Host>>& hosts() const { return hosts_; }

  // No two servers give out the same one, so that a mix-up in a migration shows.
  SessionId NewSessionId() { return ++last_session_; }
  Duration Latency();
  // Runs `arrive` at `when`. Until then the cluster is not idle, unless it is `background`.
  void Carry(Time when, bool background, Task arrive);
  bool idle() const { return messages_ == 0 && !scheduler_.HasReadyTask(); }

  std::shared_ptr<Rule> AddRule(Rule rule);
  // The rule that decides what becomes of `operation`, or null.
  std::shared_ptr<Rule> Catch(const testing::Operation& operation);

  bool tracing() const { return static_cast<bool>(trace_sink); }
  void Trace(std::string_view line) const;

  // Forgets all that the test has set up, since that may refer to its locals.
  void EndFaults();

  std::function<void(std::string_view)> trace_sink;
  std::vector<std::function<void(const testing::AppliedWrite&)>> write_hooks;

 private:
  const testing::ClusterOptions options_;
  Scheduler scheduler_;
  std::shared_ptr<VirtualLoop> network_;
  std::shared_ptr<VirtualLoop> script_;
  std::vector<std::unique_ptr<Host>> hosts_;
  std::vector<std::unique_ptr<Process>> processes_;
  std::vector<std::shared_ptr<Rule>> rules_;
  SessionId last_session_ = 0;
  int messages_ = 0;
};

}  // namespace metastore::internal::sim
