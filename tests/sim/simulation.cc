// The course of a run, and the migrations that may move its data.
#include "tests/sim/simulation.h"

#include <fmt/core.h>
#include <metastore/migration.h>

#include <algorithm>
#include <array>
#include <map>

#include "core/async.h"
#include "core/path.h"
#include "core/store_core.h"
#include "migration/control.h"

namespace metastore::simulation {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;
using std::chrono::seconds;
using testing::AppliedWrite;
using testing::Server;

constexpr Duration kStorm = seconds(2);
// Longer than any of the library's own pauses between tries.
constexpr Duration kTimeToConverge = seconds(25);
constexpr std::uint64_t kMostSteps = 1'000'000;

struct Offer {
  std::string_view name;
  std::unique_ptr<Workload> (*make)(Simulation&);
};

// Those with the most to go wrong are here twice.
constexpr std::array<Offer, 18> kOffers = {{
    {"registers", Registers},
    {"registers", Registers},
    {"sequences", Sequences},
    {"counters", Counters},
    {"transfers", Transfers},
    {"transfers", Transfers},
    {"configuration", Configuration},
    {"resource locks", ResourceLocks},
    {"resource locks", ResourceLocks},
    {"queued locks", QueuedLocks},
    {"swept locks", SweptLocks},
    {"elections", Elections},
    {"registry", Registry},
    {"journal", Journals},
    {"journal", Journals},
    {"work queue", WorkQueues},
    {"barrier", Barriers},
    {"double barrier", DoubleBarriers},
}};

// Those whose checks allow for a store that goes back.
constexpr std::array<Offer, 3> kOffersUnderRestores = {{
    {"resource locks", ResourceLocks},
    {"queued locks", QueuedLocks},
    {"elections", Elections},
}};

testing::ClusterOptions ClusterFor(std::uint64_t seed) {
  testing::ClusterOptions options;
  options.seed = seed;
  options.scope = seed % 2 == 0 ? Scope::kSession : Scope::kIdentity;
  options.min_latency = microseconds(100);
  options.max_latency = microseconds(500 << (seed / 2 % 4));
  return options;
}

std::string Describe(Server& server) {
  const bool by_session = server.traits().scope == Scope::kSession;
  return fmt::format("{} has the {} scope", server.name(), by_session ? "session" : "identity");
}

// No session that had ended by the pause can. One that paused for the move lives on for a moment
// after the commit, and a request that it had given up may still arrive, as on etcd.
bool MayWriteAfterMove(const Actor& actor, const Server& source) {
  const auto flag = internal::Flag::Parse(source.Read(internal::kFlagPath)->value);
  return actor.straggles && actor.acknowledged.contains(flag->attempt);
}

// Whether `write` can be part of an attempt to move back into `store`. Its clients make only
// ephemeral copies and their parents, and may be slow at that.
bool FillsAgain(const Actor& actor, const AppliedWrite& write, const Server& store) {
  const auto record = store.Read(internal::kMarkerPath);
  const internal::Marker marker =
      record ? *internal::Marker::Parse(record->value) : internal::Marker();
  if (!marker.replacing) return false;
  if (actor.job == Job::kCoordinator) return marker.state == internal::Marker::State::kProposed;
  return !write.record || write.record->stat.ephemeral || write.record->value.empty();
}

// Plans, rehearses, aborts and runs migrations, each from where the last one led, to a new store or
// back to an earlier one.
class MigrationWorkload final : public Workload {
 public:
  using Workload::Workload;

  bool Employs(Job job) const override { return job == Job::kCoordinator; }

  Future<void> Work(Actor& actor) override {
    while (sim_.migrations() < wanted_) {
      const std::size_t longest = sim_.migrations() == 0 ? 600 : 200;
      (void)co_await sim_.Sleep(actor, milliseconds(20 + sim_.Below(longest)));
      if (!sim_.Busy(actor)) break;
      const auto migrator = Migrator::Open(sim_.store().url(), sim_.OptionsFor(actor));
      const absl::Status outcome = co_await Act(actor, *migrator);
      // Its commit may yet land, and could not be told from that of a later attempt.
      if (ErrorOf(outcome) == Error::kOutcomeUnknown) break;
    }
    co_return absl::OkStatus();
  }

  void OnCommit(const Actor& coordinator) override {
    if (target_ == &sim_.store()) target_ = nullptr;
    const auto attempt = attempts_.find(coordinator.name());
    if (attempt == attempts_.end()) return sim_.Fail("an attempt committed after it had ended");
    attempt->second = true;
  }

 private:
  Future<void> Act(Actor& actor, const Migrator& migrator) {
    if (target_ == nullptr || sim_.OneIn(4)) target_ = &sim_.AddServer();
    if (sim_.migrations() > 0 && !sim_.OneIn(3)) {
      Server* const earlier = sim_.chain()[sim_.Below(sim_.migrations())];
      if (earlier != &sim_.store()) target_ = earlier;
    }
    MigrationOptions options;
    options.replace = std::ranges::count(sim_.chain(), target_) != 0;
    options.max_pause = milliseconds(sim_.faulty() && sim_.OneIn(2) ? 300 : 2000);
    options.offline = sim_.OneIn(5);
    options.rehearse = sim_.OneIn(6);
    options.reuse_target = options.replace && options.rehearse;
    // No workload needs the order, and transfers stop where there are no transactions.
    options.drop_capabilities = {Capability::kOrderedSequences, Capability::kTransactions};
    const bool alone = attempts_.empty() && sim_.FindActor("other-coordinator") == nullptr;

    if (sim_.OneIn(8)) {
      const auto plan = co_await migrator.Plan(target_->url(), options);
      sim_.Succeeded(actor, "plan", plan.status(), {Error::kSessionLost});
      co_return absl::OkStatus();
    }
    if (!alone && sim_.OneIn(3)) {
      const auto aborted = co_await migrator.Abort();
      sim_.Succeeded(actor, "abort", aborted.status(),
                     {Error::kMigrationFailed, Error::kSessionLost});
      co_return absl::OkStatus();
    }

    const Server& target = *target_;
    const std::string call = (options.rehearse ? "rehearse " : "migrate to ") + target.name();
    sim_.Note(actor, "starts to " + call);
    attempts_[actor.name()] = false;
    const auto report = co_await migrator.Start(target.url(), options);
    const bool ok = sim_.Succeeded(actor, call, report.status(),
                                   {Error::kMigrationFailed, Error::kSessionLost});
    if (ErrorOf(report) == Error::kOutcomeUnknown) co_return report.status();
    const bool committed = attempts_.extract(actor.name()).mapped();
    if (committed && (!ok || options.rehearse)) {
      sim_.Fail(call + " committed, but the operator was told otherwise");
    } else if (ok && !options.rehearse && !target.Read(internal::kMarkerPath)) {
      sim_.Fail(call + " succeeded without a marker in the target");
    } else if (!ok && alone && !sim_.faulty()) {
      sim_.Fail("without any fault, " + MessageOf(report.status()));
    }
    co_return absl::OkStatus();
  }

  const int wanted_ = 1 + static_cast<int>(sim_.Below(4));
  Server* target_ = nullptr;
  // By coordinator, those that are not known to have ended: whether each has committed.
  std::map<std::string, bool> attempts_;
};

}  // namespace

std::unique_ptr<Workload> Migrations(Simulation& sim) {
  return std::make_unique<MigrationWorkload>(sim);
}

Verdict RunSeed(std::uint64_t seed, TraceSink trace) {
  return Simulation(seed, std::move(trace)).Run();
}

Simulation::Simulation(std::uint64_t seed, TraceSink trace)
    : cluster_(ClusterFor(seed)),
      trace_(std::move(trace)),
      start_(cluster_.Now()),
      faulty_(!OneIn(10)),
      pace_(milliseconds(300 << Below(2))),
      servers_{&cluster_.server()},
      chain_(servers_) {
  if (trace_) cluster_.Trace(trace_);
  cluster_.OnWrite([this](const AppliedWrite& write) { OnWrite(write); });
  history_.ceiling = internal::LastTokenOf(0);
  Note(Describe(store()));
}

Simulation::~Simulation() = default;

Verdict Simulation::Run() {
  ChooseWorkloads();
  for (std::size_t i = 0, count = 2 + Below(2); i < count; ++i) {
    Spawn(Job::kWriter, std::string(1, static_cast<char>('a' + i)));
  }
  const auto employs = [this](Job job) {
    return std::ranges::any_of(workloads_, [job](const auto& one) { return one->Employs(job); });
  };
  if (employs(Job::kReader) && OneIn(2)) Spawn(Job::kReader, "reader");
  if (employs(Job::kCoordinator)) {
    Spawn(Job::kCoordinator, "coordinator");
    if (OneIn(4)) Spawn(Job::kCoordinator, "other-coordinator");
  }

  const std::function<void()> heal = faulty_ ? StartFaults(*this) : [] {};
  (void)cluster_.RunUntil([this] { return Step(); }, kStorm);
  Note("the faults stop");
  calm_ = true;
  heal();
  Converge();
  WindDown();
  verdict_.migrations = migrations();
  return verdict_;
}

// Few at a time, so that each meets many of a run's faults.
void Simulation::ChooseWorkloads() {
  const auto add = [this](const Offer& offer) {
    if (std::ranges::count(workload_names_, offer.name) != 0) return;
    Note(fmt::format("workload: {}", offer.name));
    workload_names_.push_back(offer.name);
    workloads_.push_back(offer.make(*this));
  };
  if (faulty_ && OneIn(8)) {
    add(Pick(kOffersUnderRestores));
    add({"restores", Restores});
    return add({"raises", Raises});
  }
  for (std::size_t count = 1 + Below(2); count > 0; --count) add(Pick(kOffers));
  if (faulty_ && OneIn(8)) add({"raises", Raises});
  if (OneIn(3)) return;
  add({"migrations", Migrations});
  if (OneIn(2)) add({"ephemeral records", EphemeralRecords});
}

Server& Simulation::AddServer() {
  const Scope scope = OneIn(2) ? Scope::kSession : Scope::kIdentity;
  Server& server = cluster_.AddServer(fmt::format("store{}", servers_.size()), scope);
  Note(Describe(server));
  return *servers_.emplace_back(&server);
}

Actor* Simulation::FindActor(std::string_view name) {
  const auto found = std::ranges::find(actors_, name, &Actor::name);
  return found == actors_.end() ? nullptr : &*found;
}

Options Simulation::OptionsFor(const Actor& actor) {
  Options options;
  options.session_timeout = kSessionTimeout;
  options.timeout = seconds(2);
  return actor.client.options(options);
}

void Simulation::Spawn(Job job, std::string slot) {
  const auto earlier = std::ranges::count(actors_, slot, &Actor::slot);
  const std::string name = earlier == 0 ? slot : fmt::format("{}{}", slot, earlier + 1);
  Options options;
  options.session_timeout = kSessionTimeout;
  options.timeout = milliseconds(faulty_ && OneIn(3) ? 150 : 3000);
  options.read_only = job == Job::kReader;
  testing::Client& client = job == Job::kCoordinator
                                ? cluster_.AddProcess(name)
                                : cluster_.AddClient(name, Pick(chain_)->url(), options);
  Actor& actor = actors_.emplace_back(Actor{client, job, std::move(slot)});
  if (job != Job::kCoordinator) {
    actor.session_events = actor.store().OnSessionEvent([&actor](const SessionEvent& event) {
      if (event.type == SessionEventType::kSessionLost && event.cause != SessionCause::kMigration) {
        actor.deceived_until = Time::min();
      }
    });
  }
  for (std::size_t i = 0; i < workloads_.size(); ++i) {
    if (!workloads_[i]->Employs(job)) continue;
    Launch(actor, workload_names_[i], [this, i, &actor] { return workloads_[i]->Work(actor); });
  }
}

void Simulation::Launch(Actor& actor, std::string_view task, std::function<Future<void>()> work) {
  Worker& worker = workers_.emplace_back(Worker{&actor, task});
  actor.client.loop()->Post([this, &worker, work = std::move(work)] {
    work().OnReady([this, &worker](const absl::Status& status) {
      worker.done = true;
      if (!status.ok()) Fail(fmt::format("{}: {}", worker.task, MessageOf(status)));
    });
  });
}

// Every session ends at once, sooner than its client can know.
void Simulation::Restore() {
  ++history_.restores;
  history_.needs_raise = true;
  history_.floor = 0;
  for (Actor& actor : actors_) {
    actor.deceived_until = cluster_.Now() + kSessionTimeout;
    actor.straggles = true;
  }
  store().Restore();
  for (const auto& workload : workloads_) workload->OnRestore();
}

Duration Simulation::UpTo(Duration longest) {
  const Duration bound = longest / (1 << Below(6));
  return Duration(Below(bound.count()));
}

Future<void> Simulation::Sleep(const Actor& actor, Duration duration) {
  return internal::Sleep(*actor.client.loop(), duration);
}

Future<void> Simulation::Think(const Actor& actor) {
  return Sleep(actor, UpTo(cluster_.Now() < rush_ends_ ? pace_ / 10 : pace_));
}

// Reporting.

void Simulation::Note(const Actor& actor, std::string_view what) {
  if (trace_) Note(fmt::format("{} {}", actor.name(), what));
}

void Simulation::Note(std::string_view what) {
  if (!trace_) return;
  const std::chrono::duration<double> elapsed = cluster_.Now() - start_;
  trace_(fmt::format("{:11.6f} * {}", elapsed.count(), what));
}

void Simulation::Fail(std::string_view violation) {
  if (stopped() || over_) return;
  Note(fmt::format("VIOLATION: {}", violation));
  verdict_.violation = violation;
}

bool Simulation::Succeeded(const Actor& actor, std::string_view call, const absl::Status& status,
                           std::initializer_list<Error> expected) {
  if (trace_) Note(actor, fmt::format("{}: {}", call, status.ok() ? "ok" : MessageOf(status)));
  if (status.ok()) return true;
  const Error kind = ErrorOf(status);
  const bool outage =
      kind == Error::kUnavailable || kind == Error::kTimeout || kind == Error::kOutcomeUnknown;
  const bool explained = (outage && faulty_) ||
                         (kind == Error::kOverloaded && shortage_ != Shortage::kNone) ||
                         (kind == Error::kCorrupt && history_.restores > 0);
  if (actor.alive && !explained && std::ranges::count(expected, kind) == 0) {
    Fail(
        fmt::format("{} {}: unexpected {}: {}", actor.name(), call, Name(kind), MessageOf(status)));
  }
  return false;
}

// Following the data from store to store.

void Simulation::OnWrite(const AppliedWrite& write) {
  if (write.path == internal::kFlagPath) return OnFlag(write);
  if (write.path == internal::kMarkerPath && write.record) {
    const std::uint32_t epoch = internal::Marker::Parse(write.record->value)->epoch;
    history_.ceiling = std::max(history_.ceiling, internal::LastTokenOf(epoch));
  }
  Actor* actor = FindActor(write.client);
  if (actor != nullptr && write.record && internal::IsWithin(write.path, internal::kMembersPath)) {
    const auto member = internal::Json::Parse(write.record->value).value_or(internal::Json());
    if (const auto attempt = member["acknowledged"].AsString())
      actor->acknowledged.insert(*attempt);
  }
  if (!internal::IsData(write.path)) return;
  const auto home = std::ranges::find(chain_, write.server, &Server::name);
  if (home == chain_.end()) return;
  const auto complain = [&](std::string_view where) {
    Fail(fmt::format("{} wrote {} in {}, {}", write.client, write.path, write.server, where));
  };

  if (*home != &store()) {
    if (actor == nullptr || FillsAgain(*actor, write, **home)) return;
    if (!MayWriteAfterMove(*actor, **home)) complain("which had moved");
  } else if (actor == nullptr || actor->job != Job::kCoordinator) {
    for (const auto& workload : workloads_) workload->OnWrite(write);
  } else {
    complain("which is live");
  }
}

void Simulation::OnFlag(const AppliedWrite& write) {
  if (!write.record) return Fail("the flag was deleted");
  // A new target gets an idle flag, to hold the history.
  if (std::ranges::count(chain_, write.server, &Server::name) == 0) return;
  const internal::Flag flag = *internal::Flag::Parse(write.record->value);
  Note(fmt::format("{} sets {} {} {}", write.client, Name(flag.phase), flag.target, flag.reason));
  rush_ends_ = cluster_.Now() + milliseconds(40);
  if (write.server != store().name()) return Fail("the flag changed after its commit");
  if (flag.phase != MigrationPhase::kCompleted) return;
  Server* const target = *std::ranges::find(servers_, flag.target, &Server::url);
  if (std::ranges::count(chain_, target) != 0) ++verdict_.moves_back;
  chain_.push_back(target);
  for (const auto& workload : workloads_) workload->OnCommit(*FindActor(write.client));
}

// Running.

// Gives whether to stop.
bool Simulation::Step() {
  if (++verdict_.steps == kMostSteps) Fail("something spins: the run has taken a million steps");
  for (const auto& workload : workloads_) workload->Check();
  return stopped();
}

// Runs until nothing is `missing`.
bool Simulation::Await(const std::function<std::string()>& missing) {
  const Time deadline = cluster_.Now() + kTimeToConverge;
  while (!stopped() && !missing().empty()) {
    if (cluster_.Now() >= deadline) Fail("long after the faults stopped, " + missing());
    (void)cluster_.RunUntil([this] { return Step(); }, milliseconds(50));
  }
  return !stopped();
}

std::string Simulation::Unfinished(bool of_the_dead) const {
  for (const Worker& worker : workers_) {
    if (worker.done || !(worker.actor->alive || of_the_dead)) continue;
    return fmt::format("{} is still waiting in {}", worker.actor->name(), worker.task);
  }
  return "";
}

Future<void> Simulation::ProveWritable(Actor& actor) {
  const std::string path = "/writable/" + actor.name();
  while (!over_) {
    const int before = migrations();
    const auto written = co_await actor.store().Put(path, "yes");
    if (Succeeded(actor, "put " + path, written.status())) {
      if (before == migrations() && !store().Read(path)) Fail(path + " went to another store");
      break;
    }
    (void)co_await Sleep(actor, milliseconds(50));
  }
  co_return absl::OkStatus();
}

void Simulation::Converge() {
  const auto unfinished = [this] { return Unfinished(/*of_the_dead=*/false); };
  if (!Await(unfinished) || shortage_ == Shortage::kOverflow) return;
  for (Actor& actor : actors_) {
    if (!actor.alive || actor.job != Job::kWriter || shortage_ == Shortage::kRevisions) continue;
    Launch(actor, "its last write", [this, &actor] { return ProveWritable(actor); });
  }
  if (!Await(unfinished)) return;
  Await([this] {
    std::string unsettled;
    for (const auto& workload : workloads_) unsettled += workload->Unsettled();
    return unsettled;
  });
}

// Closing a store completes its calls, even in a process that was killed.
void Simulation::WindDown() {
  over_ = true;
  Note("the stores close");
  for (Actor& actor : actors_) {
    actor.alive = false;
    actor.client.loop()->Post([] {});
    if (actor.job != Job::kCoordinator) actor.store().Close().Detach();
  }
  const auto finished = [this] { return std::ranges::all_of(workers_, &Worker::done); };
  if (!cluster_.RunUntil(finished, kTimeToConverge) && !stopped()) {
    verdict_.violation = "long after its store closed, " + Unfinished(/*of_the_dead=*/true);
  }
  cluster_.Trace(nullptr);
}

}  // namespace metastore::simulation
