#include <metastore/testing/cluster.h>

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/path.h"
#include "simulator/connection.h"
#include "simulator/world.h"

namespace metastore::testing {
namespace {

namespace sim = internal::sim;

constexpr Duration kLongestBusy = std::chrono::hours(1);
// Long enough for any coroutine that sleeps to wake and find its store closed.
constexpr Duration kWindDown = std::chrono::minutes(10);

void TraceFault(const sim::Process& process, std::string_view what) {
  process.world.Trace(fmt::format("{}: {}", process.name, what));
}

absl::StatusOr<Written> WriteFromOutside(sim::Host& host, Write write) {
  absl::StatusOr<Written> written = host.tree().Apply(std::move(write), host.outsider());
  host.Publish(host.outsider().identity);
  return written;
}

}  // namespace

const std::string& Client::name() const { return process_.name; }

Store& Client::store() {
  if (!store_) sim::Die(fmt::format("{} was added without a store", name()));
  return *store_;
}

Options Client::options(Options base) const {
  if (base.name.empty()) base.name = name();
  base.loop = process_.loop;
  base.callbacks = process_.callbacks;
  base.backend_factory = [&process = process_](BackendContext context) {
    const Url& url = context.url;
    sim::Host* host = url.scheme == "memory" ? process.world.FindHost(url.path) : nullptr;
    return sim::MakeBackend(process, host, std::move(context));
  };
  return base;
}

const std::shared_ptr<EventLoop>& Client::loop() const { return process_.loop; }

const std::string& Server::name() const { return host_.name(); }
std::string Server::url() const { return "memory:" + name(); }
Traits& Server::traits() { return host_.traits(); }

std::optional<Record> Server::Read(std::string_view path) const {
  return RecordOf(host_.tree().table().Find(path), host_.outsider());
}

std::vector<std::string> Server::Children(std::string_view path) const {
  return host_.tree().Children(path);
}

std::vector<std::string> Server::Paths(std::string_view path) const {
  std::vector<std::string> paths;
  for (internal::PathRow& row : host_.tree().Subtree(path)) paths.push_back(std::move(row.path));
  return paths;
}

std::string Server::OwnerOf(std::string_view path) const {
  const std::optional<Record> record = Read(path);
  return record ? host_.OwnerOf(record->stat.session) : "";
}

absl::StatusOr<Written> Server::Put(std::string_view path, std::string value, PutOptions options) {
  // Unlike a store, an outsider may write private paths and values of any size.
  absl::Status valid = ValidatePath(options.sequential ? internal::SequentialPath(path, 0) : path);
  if (!valid.ok()) return valid;
  Write write = Write::Put(std::string(path), std::move(value));
  write.if_absent = options.if_absent;
  write.if_version = options.if_version;
  write.ephemeral = options.ephemeral;
  write.sequential = options.sequential;
  return WriteFromOutside(host_, std::move(write));
}

absl::Status Server::Delete(std::string_view path) {
  return WriteFromOutside(host_, Write::Delete(std::string(path))).status();
}

void Server::Stop(Outage outage) { host_.Stop(outage); }
void Server::Start() { host_.Start(); }

void Server::LimitSessionTimeout(Duration longest) { host_.longest_timeout = longest; }
void Server::SetRoom(Room room) { host_.room = room; }
void Server::SetCluster(std::string name) { host_.cluster = std::move(name); }
void Server::Backup() { host_.Backup(); }
void Server::Restore() { host_.Restore(); }

void Server::SkipToRevision(std::int64_t revision) {
  host_.tree().table().RaiseNextVersion(revision - 1);
}

Match& Match::From(const Client& client) {
  return Where([name = client.name()](const Operation& op) { return op.client == name; });
}

Match& Match::To(const Server& server) {
  return Where([name = server.name()](const Operation& op) { return op.server == name; });
}

Match& Match::Of(Operation::Kind kind) {
  return Where([kind](const Operation& op) { return op.kind == kind; });
}

Match& Match::Writes() {
  return Where([](const Operation& op) { return internal::sim::IsWrite(op.kind); });
}

Match& Match::At(std::string path) {
  return Where([path = std::move(path)](const Operation& op) { return op.path == path; });
}

Match& Match::Within(std::string path) {
  return Where([path = std::move(path)](const Operation& op) {
    return !op.path.empty() && internal::IsWithin(op.path, path);
  });
}

Match& Match::Where(std::function<bool(const Operation&)> condition) {
  conditions_.push_back(std::move(condition));
  return *this;
}

bool Match::operator()(const Operation& operation) const {
  return std::all_of(conditions_.begin(), conditions_.end(),
                     [&](const auto& condition) { return condition(operation); });
}

int Interception::count() const { return rule_->caught; }
void Interception::Release() { rule_->Release(); }

Cluster::Cluster(ClusterOptions options) : world_(std::make_unique<sim::World>(options)) {
  AddServer("main", options.scope);
}

Cluster::~Cluster() {
  world_->EndFaults();
  for (const auto& client : clients_) {
    if (client->store_) client->store_->Close().Get().IgnoreError();
    client->store_.reset();
  }
  // A coroutine that is never resumed is never freed.
  const Time limit = Now() + kWindDown;
  while (world_->scheduler().RunOne(limit)) {
  }
}

Server& Cluster::server() { return *servers_.front(); }

Server& Cluster::AddServer(std::string name, Scope scope) {
  return *servers_.emplace_back(new Server(world_->AddHost(std::move(name), scope)));
}

Client& Cluster::AddProcess(std::string name) {
  return *clients_.emplace_back(new Client(world_->AddProcess(std::move(name))));
}

Client& Cluster::AddClient(std::string name, Options options) {
  return AddClient(std::move(name), server().url(), std::move(options));
}

Client& Cluster::AddClient(std::string name, std::string_view url, Options options) {
  Client& client = AddProcess(std::move(name));
  absl::StatusOr<Store> store = Open(url, client.options(std::move(options)));
  if (!store.ok()) sim::Die(MessageOf(Annotate(store.status(), client.name())));
  client.store_ = *std::move(store);
  return client;
}

Time Cluster::Now() const { return world_->scheduler().now(); }

void Cluster::Advance(Duration duration) {
  world_->scheduler().RunUntil([] { return false; }, Now() + duration);
}

void Cluster::RunUntilIdle() {
  if (RunUntil([this] { return world_->idle(); }, kLongestBusy)) return;
  sim::Die("RunUntilIdle: clients are still busy after an hour of virtual time");
}

bool Cluster::RunUntil(const std::function<bool()>& done, Duration limit) {
  return world_->scheduler().RunUntil(done, Now() + limit);
}

bool Cluster::Step() {
  const bool ran = world_->scheduler().RunOne();
  world_->scheduler().RestartWait();
  return ran;
}

void Cluster::After(Duration delay, Task task) {
  world_->script().PostAt(Now() + delay, std::move(task));
}

std::uint64_t Cluster::Random() { return world_->scheduler().Random(); }

void Cluster::ExpireSession(Client& client, ExpireOptions options) {
  for (const auto& host : world_->hosts()) host->Expire(client.process_, options);
}

void Cluster::ExpireSession(Client& client, Server& server, ExpireOptions options) {
  server.host_.Expire(client.process_, options);
}

void Cluster::Sweep() {
  for (const auto& host : world_->hosts()) host->Sweep();
}

void Cluster::Partition(Client& client, Outage outage) {
  TraceFault(client.process_, "is cut off");
  client.process_.partitions.clear();
  client.process_.isolation = outage;
  client.process_.Refresh();
}

void Cluster::Partition(Client& client, Server& server, Outage outage) {
  TraceFault(client.process_, "is cut off from " + server.name());
  client.process_.partitions[server.name()] = outage;
  client.process_.Refresh();
}

void Cluster::Heal(Client& client) {
  TraceFault(client.process_, "is healed");
  client.process_.partitions.clear();
  client.process_.isolation.reset();
  client.process_.Refresh();
}

void Cluster::Pause(Client& client) {
  TraceFault(client.process_, "is paused");
  client.process_.run_state.paused = !client.process_.killed;
}

void Cluster::Resume(Client& client) {
  TraceFault(client.process_, "resumes");
  client.process_.run_state.paused = false;
}

void Cluster::Kill(Client& client) {
  sim::Process& process = client.process_;
  TraceFault(process, "is killed");
  process.killed = true;
  for (const auto& connection : process.connections.Live()) connection->Sever();
  process.run_state = {.paused = false, .dormant = true};
}

Interception Cluster::Intercept(Match match, Fault fault, InterceptOptions options) {
  sim::Rule rule;
  rule.match = std::move(match);
  rule.fault = fault;
  rule.options = options;
  return Interception(world_->AddRule(std::move(rule)));
}

Interception Cluster::DropNextReply(Client& client) {
  const auto is_public = [](const Operation& op) { return !internal::IsPrivate(op.path); };
  return Intercept(Match().From(client).Writes().Where(is_public), Fault::kLoseReply);
}

void Cluster::HoldNotifications(Client& client) {
  TraceFault(client.process_, "has its notifications held");
  client.process_.notifications = sim::Notifications::kHold;
}

void Cluster::DropNotifications(Client& client) {
  TraceFault(client.process_, "has its notifications dropped");
  client.process_.notifications = sim::Notifications::kDrop;
}

void Cluster::RestoreNotifications(Client& client, bool resync) {
  sim::Process& process = client.process_;
  TraceFault(process, "gets notifications again");
  process.notifications = sim::Notifications::kDeliver;
  for (const auto& connection : process.connections.Live()) connection->ReleaseEvents(resync);
}

void Cluster::LagReads(Client& client, bool lag) {
  TraceFault(client.process_, lag ? "reads from a replica that lags" : "reads current data");
  client.process_.lagging = lag;
  client.process_.Refresh();
}

std::optional<Record> Cluster::Read(std::string_view path) const {
  return servers_.front()->Read(path);
}

std::string Cluster::OwnerOf(std::string_view path) const {
  return servers_.front()->OwnerOf(path);
}

int Cluster::WriteCount(const Client& client, std::string_view path) const {
  int count = 0;
  for (const auto& [written, times] : client.process_.writes_by_path) {
    const bool hidden = path == "/" && internal::IsPrivate(written);
    if (!hidden && internal::IsWithin(written, path)) count += times;
  }
  return count;
}

void Cluster::OnWrite(std::function<void(const AppliedWrite&)> hook) {
  world_->write_hooks.push_back(std::move(hook));
}

void Cluster::Trace(std::function<void(std::string_view line)> sink) {
  world_->trace_sink = std::move(sink);
}

}  // namespace metastore::testing
