// One seeded run of the production code on testing::Cluster: random workloads under random faults,
// then calm, in which everything must converge. docs/testing.md lists what is checked.
#pragma once

#include <metastore/testing/cluster.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <initializer_list>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace metastore::simulation {

using TraceSink = std::function<void(std::string_view line)>;

struct Verdict {
  // The first promise that was broken; empty if there was none.
  std::string violation;
  std::uint64_t steps = 0;
  int migrations = 0;
  // Those of them that went back into an earlier store.
  int moves_back = 0;
};

// The seed alone decides the run. A `trace` changes nothing.
Verdict RunSeed(std::uint64_t seed, TraceSink trace = nullptr);

// The rest is for workloads.

inline constexpr Duration kSessionTimeout = std::chrono::seconds(1);

enum class Job { kWriter, kReader, kCoordinator };

// A process. One that is killed or closed is followed by another in the same slot.
struct Actor {
  const std::string& name() const { return client.name(); }
  Store& store() const { return client.store(); }

  testing::Client& client;
  Job job;
  std::string slot;
  bool alive = true;
  // A request of its may reach a server after it has stopped waiting for the answer.
  bool straggles = false;
  // The attempts that it has paused for.
  std::set<std::string> acknowledged = {};
  // A server ended its session before the timeout, so until then it may trust a lease that is gone.
  Time deceived_until = Time::min();
  Subscription session_events = {};
};

// What has happened to the store's history, and what that promises of later tokens.
struct History {
  int restores = 0;
  bool raised = false;
  // The latest restore has not been followed by a raise.
  bool needs_raise = false;
  // No token so far can be above this.
  Token ceiling = 0;
  // A raise has put every later token above this.
  Token floor = 0;
};

// What a server has run out of, in order of gravity. It never falls during a run.
enum class Shortage {
  kNone,
  kPassing,    // of room or sequence numbers, until the faults stop
  kRevisions,  // for good: puts are refused, and a lock cannot heal
  kOverflow,   // revisions are past their limit, so the latest records cannot be read either
};

class Simulation;

// Some use of the library, with the checks of what it promises.
class Workload {
 public:
  explicit Workload(Simulation& simulation) : sim_(simulation) {}
  virtual ~Workload() = default;

  virtual bool Employs(Job job) const { return job == Job::kWriter; }
  // Runs on the actor's loop, and so is paused and killed with it. It ends once the run is calm.
  virtual Future<void> Work(Actor& actor) = 0;
  // Deletes a record from outside the library.
  virtual void Tamper() {}

  // After every step.
  virtual void Check() {}
  // For each change in the store that has the data.
  virtual void OnWrite(const testing::AppliedWrite& /*write*/) {}
  // At the instant that `coordinator` commits a migration. The store is now its target.
  virtual void OnCommit(const Actor& /*coordinator*/) {}
  // At the instant that the store goes back to a backup.
  virtual void OnRestore() {}
  // Whether it can end in a store that takes no more puts.
  virtual bool EndsWithoutPuts() const { return true; }
  // Asked again and again once all work has ended: what has yet to converge, or nothing.
  virtual std::string Unsettled() { return ""; }

 protected:
  Simulation& sim_;
};

class Simulation {
 public:
  Simulation(std::uint64_t seed, TraceSink trace);
  ~Simulation();
  Verdict Run();

  testing::Cluster& cluster() { return cluster_; }
  std::deque<Actor>& actors() { return actors_; }
  const std::vector<testing::Server*>& servers() const { return servers_; }
  const std::vector<std::unique_ptr<Workload>>& workloads() const { return workloads_; }
  // The server that has the data.
  testing::Server& store() const { return *chain_.back(); }
  // The first store, and the target of each commit. After a move back, a store is there again.
  const std::vector<testing::Server*>& chain() const { return chain_; }
  int migrations() const { return static_cast<int>(chain_.size()) - 1; }
  // Null for the outsider, and for the end of a session.
  Actor* FindActor(std::string_view name);

  // An empty server of either scope.
  testing::Server& AddServer();
  // Starts a process, and its share of every workload.
  void Spawn(Job job, std::string slot);
  Options OptionsFor(const Actor& actor);

  History& history() { return history_; }
  // Takes the store back to its latest backup.
  void Restore();
  Shortage shortage() const { return shortage_; }
  void RunShort(Shortage shortage) { shortage_ = std::max(shortage_, shortage); }

  // Whether this run has faults at all. Without any, more is promised.
  bool faulty() const { return faulty_; }
  // Whether the actor should start more work.
  bool Busy(const Actor& actor) const { return actor.alive && !calm_; }
  // Whether the checks have ended, so that no one should wait for anything.
  bool over() const { return over_; }

  std::size_t Below(std::size_t bound) { return cluster_.Random() % bound; }
  bool OneIn(std::size_t odds) { return Below(odds) == 0; }
  template <typename Items>
  auto& Pick(Items& items) {
    return items[Below(items.size())];
  }
  // Up to `longest`, and far shorter about as often, so that there are both bursts and lulls.
  Duration UpTo(Duration longest);
  Future<void> Sleep(const Actor& actor, Duration duration);
  // The pause between an actor's calls.
  Future<void> Think(const Actor& actor);

  void Note(const Actor& actor, std::string_view what);
  void Note(std::string_view what);
  void Fail(std::string_view violation);
  // Gives whether `call` succeeded. Its error must be one that faults explain, or `expected`.
  bool Succeeded(const Actor& actor, std::string_view call, const absl::Status& status,
                 std::initializer_list<Error> expected = {});

 private:
  void ChooseWorkloads();
  void Launch(Actor& actor, std::string_view task, std::function<Future<void>()> work);
  void OnWrite(const testing::AppliedWrite& write);
  void OnFlag(const testing::AppliedWrite& write);
  bool stopped() const { return !verdict_.violation.empty(); }
  bool Step();
  bool Await(const std::function<std::string()>& missing);
  std::string Unfinished(bool of_the_dead) const;
  Future<void> ProveWritable(Actor& actor);
  void Converge();
  void WindDown();

  struct Worker {
    Actor* actor;
    std::string_view task;
    bool done = false;
  };

  testing::Cluster cluster_;  // first, so that it is destroyed last
  const TraceSink trace_;
  const Time start_;
  const bool faulty_;
  const Duration pace_;
  // Actors hurry for a while after each phase of a migration, so that it meets calls in flight.
  Time rush_ends_;
  std::vector<testing::Server*> servers_;
  std::vector<testing::Server*> chain_;
  std::deque<Actor> actors_;
  std::deque<Worker> workers_;
  std::vector<std::unique_ptr<Workload>> workloads_;
  std::vector<std::string_view> workload_names_;
  History history_;
  Shortage shortage_ = Shortage::kNone;
  bool calm_ = false;
  bool over_ = false;
  Verdict verdict_;
};

// Injects the kinds of fault that it armed, until the function that it gives is called. That one
// heals whatever is broken.
std::function<void()> StartFaults(Simulation& sim);

std::unique_ptr<Workload> Registers(Simulation& sim);
std::unique_ptr<Workload> Sequences(Simulation& sim);
std::unique_ptr<Workload> Counters(Simulation& sim);
std::unique_ptr<Workload> Transfers(Simulation& sim);
std::unique_ptr<Workload> Configuration(Simulation& sim);
std::unique_ptr<Workload> ResourceLocks(Simulation& sim);
std::unique_ptr<Workload> QueuedLocks(Simulation& sim);
std::unique_ptr<Workload> SweptLocks(Simulation& sim);
std::unique_ptr<Workload> Elections(Simulation& sim);
std::unique_ptr<Workload> Registry(Simulation& sim);
std::unique_ptr<Workload> Journals(Simulation& sim);
std::unique_ptr<Workload> WorkQueues(Simulation& sim);
std::unique_ptr<Workload> Barriers(Simulation& sim);
std::unique_ptr<Workload> DoubleBarriers(Simulation& sim);
std::unique_ptr<Workload> EphemeralRecords(Simulation& sim);
std::unique_ptr<Workload> Migrations(Simulation& sim);
std::unique_ptr<Workload> Raises(Simulation& sim);
std::unique_ptr<Workload> Restores(Simulation& sim);

}  // namespace metastore::simulation
