#include "simulator/world.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "simulator/connection.h"

namespace metastore::internal::sim {

using testing::Outage;

void ConnectionList::Add(const std::shared_ptr<Connection>& connection) {
  std::erase_if(connections_, [](const auto& old) { return old.expired(); });
  connections_.push_back(connection);
}

std::vector<std::shared_ptr<Connection>> ConnectionList::Live() const {
  std::vector<std::shared_ptr<Connection>> live;
  for (const auto& connection : connections_) {
    if (auto held = connection.lock()) live.push_back(std::move(held));
  }
  return live;
}

void Rule::Release() {
  options.times = 0;
  for (Task& task : std::exchange(held, {})) task();
}

Process::Process(World& world, std::string name)
    : world(world),
      name(std::move(name)),
      loop(world.scheduler().NewLoop(&run_state)),
      callbacks(world.scheduler().NewExecutor(&run_state)) {}

std::optional<Outage> Process::OutageTo(const Host& host) const {
  // A partition hides whatever else is wrong.
  if (const auto cut = partitions.find(host.name()); cut != partitions.end()) return cut->second;
  return isolation ? isolation : host.outage();
}

void Process::Refresh() const {
  for (const auto& connection : connections.Live()) connection->Refresh();
}

Host::Host(World& world, std::string name, Scope scope)
    : world_(world),
      name_(std::move(name)),
      traits_(TraitsOf(scope)),
      outsider_{scope, world.NewSessionId(), "outsider"} {
  traits_.max_batches_in_flight = 64;
  traits_.pings = true;
  traits_.absence_guards = traits_.guarded_writes;
}

void Host::Publish(std::string_view client) {
  const std::vector<Change> changes = tree_.table().TakeChanges();
  if (changes.empty()) return;
  for (const auto& connection : connections.Live()) {
    for (const Change& change : changes) connection->OnChange(change);
  }
  if (!world_.tracing() && world_.write_hooks.empty()) return;

  for (const Change& change : changes) {
    const std::optional<EventType> type = EventOf(change);
    if (!type) continue;
    world_.Trace(fmt::format("{}: {} {}", name_, Name(*type), change.key));
    testing::AppliedWrite write;
    write.server = name_;
    write.client = client;
    write.type = *type;
    write.path = change.key;
    write.record = RecordOf(change.after, outsider_);
    for (const auto& hook : world_.write_hooks) hook(write);
  }
}

SessionId Host::OpenSession(const std::shared_ptr<Connection>& connection, Duration timeout) {
  const SessionId id = world_.NewSessionId();
  sessions_[id] = {connection->process().name, connection, timeout};
  Extend(id);
  return id;
}

bool Host::IsAlive(SessionId session) const {
  const auto found = sessions_.find(session);
  return found != sessions_.end() && found->second.alive;
}

void Host::Extend(SessionId session) {
  SimulatedSession& state = sessions_.at(session);
  VirtualLoop& network = world_.network();
  network.Cancel(state.expiry);
  state.expiry = network.PostAt(network.Now() + state.timeout, [this, session] {
    // Only ZooKeeper tells its clients.
    if (!outage_) Expire(session, {.silent = traits_.scope == Scope::kIdentity});
  });
}

void Host::CloseSession(SessionId session) {
  if (IsAlive(session)) Expire(session, {.silent = true});
}

void Host::Expire(SessionId session, testing::ExpireOptions options) {
  if (!IsAlive(session)) return;
  SimulatedSession& state = sessions_.at(session);
  world_.Trace(fmt::format("{}: session {} of {} ends", name_, session, state.client));
  world_.network().Cancel(state.expiry);
  state.alive = false;
  if (traits_.fences) {
    former_sessions_.insert(session);
    world_.network().PostAt(world_.network().Now() + state.timeout, [this, session] {
      former_sessions_.erase(session);
      tree_.CloseFencesOf(session);
    });
  }
  if (const auto connection = state.connection.lock(); connection && !options.silent) {
    connection->ReportExpiry();
  }
  if (options.linger) return;
  sessions_.erase(session);
  tree_.EndSession(session);
  Publish("");
}

std::vector<SessionId> Host::SessionsWhere(
    const std::function<bool(const SimulatedSession&)>& test) const {
  std::vector<SessionId> found;
  for (const auto& [id, session] : sessions_) {
    if (test(session)) found.push_back(id);
  }
  return found;
}

void Host::Expire(const Process& process, testing::ExpireOptions options) {
  const auto its_own = [&](const SimulatedSession& session) {
    return session.client == process.name;
  };
  for (const SessionId session : SessionsWhere(its_own)) Expire(session, options);
}

void Host::Sweep() {
  for (const SessionId session :
       SessionsWhere([](const SimulatedSession& s) { return !s.alive; })) {
    sessions_.erase(session);
    tree_.EndSession(session);
  }
  Publish("");
}

void Host::NoteUnregistered(SessionId session) {
  if (IsAlive(session)) sessions_.at(session).unregistered = true;
}

void Host::ShutOutFormerMembers() {
  std::vector<SessionId> suspects =
      SessionsWhere([](const SimulatedSession& s) { return s.unregistered; });
  suspects.insert(suspects.end(), former_sessions_.begin(), former_sessions_.end());
  for (const SessionId session : suspects) {
    if (!tree_.table().Find(MemberPath(session))) ShutOut(session);
  }
}

void Host::ShutOut(SessionId session) {
  CloseSession(session);
  former_sessions_.erase(session);
  tree_.CloseFencesOf(session);
}

std::string Host::OwnerOf(SessionId session) const {
  if (session == outsider_.session) return outsider_.identity;
  const auto found = sessions_.find(session);
  return found == sessions_.end() ? "" : found->second.client;
}

void Host::Stop(Outage outage) { SetOutage(outage); }

void Host::Start() {
  if (!outage_) return;
  for (const SessionId session : SessionsWhere([](const SimulatedSession& s) { return s.alive; })) {
    Extend(session);
  }
  SetOutage(std::nullopt);
}

bool Host::Retime(SessionId session, Duration timeout) {
  if (!IsAlive(session) || std::exchange(sessions_.at(session).timeout, timeout) == timeout) {
    return false;
  }
  Extend(session);
  return true;
}

void Host::Backup() {
  world_.Trace(fmt::format("{}: is backed up", name_));
  backup_ = tree_;
  for (const std::int64_t session : backup_.table().Sessions()) backup_.EndSession(session);
  backup_.table().TakeChanges();
}

void Host::Restore() {
  world_.Trace(fmt::format("{}: is restored", name_));
  for (const SessionId session : SessionsWhere([](const SimulatedSession& s) { return s.alive; })) {
    Expire(session, {.linger = true});
  }
  sessions_.clear();
  tree_ = backup_;
  for (const auto& connection : connections.Live()) connection->Disown();
}

void Host::SetOutage(std::optional<Outage> outage) {
  world_.Trace(fmt::format("{}: {}", name_, outage ? "stops" : "starts"));
  outage_ = outage;
  for (const auto& connection : connections.Live()) connection->Refresh();
}

World::World(const testing::ClusterOptions& options)
    : options_(options),
      scheduler_(options.seed),
      network_(scheduler_.NewLoop(nullptr)),
      script_(scheduler_.NewLoop(nullptr)) {
  if (options.min_latency < Duration::zero() || options.max_latency < options.min_latency) {
    Die("the latencies must be 0 <= min_latency <= max_latency");
  }
}

// Tasks refer to processes and servers, so they go first.
World::~World() { scheduler_.Shutdown(); }

Host& World::AddHost(std::string name, Scope scope) {
  if (FindHost(name) != nullptr) Die(fmt::format("there is already a server named {}", name));
  return *hosts_.emplace_back(std::make_unique<Host>(*this, std::move(name), scope));
}

Process& World::AddProcess(std::string name) {
  for (const auto& process : processes_) {
    if (process->name == name) Die(fmt::format("there is already a client named {}", name));
  }
  return *processes_.emplace_back(std::make_unique<Process>(*this, std::move(name)));
}

Host* World::FindHost(std::string_view name) const {
  for (const auto& host : hosts_) {
    if (host->name() == name) return host.get();
  }
  return nullptr;
}

Duration World::Latency() {
  const auto spread =
      static_cast<std::uint64_t>((options_.max_latency - options_.min_latency).count());
  if (spread == 0) return options_.min_latency;
  return options_.min_latency + Duration(scheduler_.Random() % (spread + 1));
}

void World::Carry(Time when, bool background, Task arrive) {
  const int weight = background ? 0 : 1;
  messages_ += weight;
  network_->PostAt(when, [this, weight, arrive = std::move(arrive)]() mutable {
    messages_ -= weight;
    arrive();
  });
}

std::shared_ptr<Rule> World::AddRule(Rule rule) {
  return rules_.emplace_back(std::make_shared<Rule>(std::move(rule)));
}

std::shared_ptr<Rule> World::Catch(const testing::Operation& operation) {
  std::erase_if(rules_, [](const auto& r) { return r->options.times == 0 && r->held.empty(); });
  std::shared_ptr<Rule> decider;
  // A copy, since a condition may add a rule.
  for (const auto& rule : std::vector(rules_)) {
    const bool decides = rule->fault != testing::Fault::kNone;
    if (rule->options.times == 0 || (decides && decider) || !rule->match(operation)) continue;
    if (rule->options.skip > 0) {
      --rule->options.skip;
      continue;
    }
    ++rule->caught;
    if (rule->options.times > 0) --rule->options.times;
    if (decides) decider = rule;
  }
  return decider;
}

void World::Trace(std::string_view line) const {
  if (!trace_sink) return;
  const std::chrono::duration<double> elapsed = scheduler_.elapsed();
  trace_sink(fmt::format("{:11.6f} {}", elapsed.count(), line));
}

void World::EndFaults() {
  trace_sink = nullptr;
  write_hooks.clear();
  for (const auto& rule : std::exchange(rules_, {})) rule->Release();
  for (const auto& host : hosts_) host->Start();
  for (const auto& process : processes_) {
    process->run_state = {};
    process->isolation.reset();
    process->partitions.clear();
    process->Refresh();
  }
  script_->Clear();
}

}  // namespace metastore::internal::sim
