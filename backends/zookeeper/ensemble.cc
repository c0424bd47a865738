#include <fmt/core.h>
#include <metastore/ensemble.h>

#include <algorithm>
#include <memory>
#include <set>
#include <utility>

#include "backends/zookeeper/session.h"
#include "backends/zookeeper/syntax.h"
#include "core/credentials.h"
#include "core/resources.h"
#include "core/text.h"

namespace metastore {
namespace internal::zk {
namespace {

// Nothing at all, for a read.
struct Change {
  std::vector<EnsembleServer> joining;
  std::vector<std::int64_t> leaving;
};

absl::Status BadRequest(std::string_view message) {
  return MakeError(Error::kInvalidArgument, message);
}

const EnsembleServer* Find(const Ensemble& ensemble, std::int64_t id) {
  const auto found = std::find_if(ensemble.servers.begin(), ensemble.servers.end(),
                                  [id](const EnsembleServer& server) { return server.id == id; });
  return found == ensemble.servers.end() ? nullptr : &*found;
}

bool Reflects(const Ensemble& ensemble, const Change& change) {
  const auto is_member = [&](std::int64_t id) { return Find(ensemble, id) != nullptr; };
  return std::none_of(change.leaving.begin(), change.leaving.end(), is_member) &&
         std::all_of(change.joining.begin(), change.joining.end(),
                     [&](const EnsembleServer& server) { return is_member(server.id); });
}

absl::Status Refusal(Code code) {
  switch (code) {
    case Code::kReconfigDisabled:
      return MakeError(Error::kUnsupported,
                       "the ensemble cannot be changed: restart its servers with "
                       "reconfigEnabled=true");
    case Code::kNoAuth:
      return MakeError(Error::kPermissionDenied,
                       "changing the ensemble takes the credentials of ZooKeeper's super user, or "
                       "of one who may write /zookeeper/config");
    case Code::kBadVersion:
    case Code::kReconfigInProgress:
      return MakeError(Error::kBadVersion,
                       "someone else is changing the ensemble; look at it again");
    case Code::kNewConfigNoQuorum:
      return MakeError(Error::kUnavailable,
                       "the new ensemble would have no quorum; start its servers first");
    case Code::kBadArguments:
      return BadRequest(
          "ZooKeeper refuses the new ensemble: servers may not share an address, and two must vote "
          "unless standaloneEnabled=false");
    default:
      return ToStatus(code, kConfigPath);
  }
}

// One call of the public API, on a loop and a session of its own.
class Operation {
 public:
  Operation(BackendContext context, Duration timeout, Change change, std::string joining)
      : context_(std::move(context)),
        loop_(*context_.loop),
        deadline_(loop_.Now() + timeout),
        change_(std::move(change)),
        joining_(std::move(joining)) {}

  Future<Ensemble> Run() {
    Result<Ensemble> ensemble = co_await ReadPatiently();
    if (ensemble.ok() && !(change_.joining.empty() && change_.leaving.empty())) {
      ensemble = co_await Apply(*ensemble);
    }
    (co_await CloseSession()).IgnoreError();
    co_return ensemble;
  }

 private:
  template <typename T>
  Future<T> InTime(Future<T> future, Error if_late) {
    return WithDeadline(loop_, std::move(future), deadline_,
                        MakeError(if_late, context_.url.ToString() + " did not answer in time"));
  }

  Future<void> CloseSession() {
    const auto session = std::move(session_);
    return session ? session->Close() : Future<void>::Ready(absl::OkStatus());
  }

  // Waits out an election.
  Future<Ensemble> ReadPatiently() {
    Backoff backoff(kConnectRetry);
    while (true) {
      Result<Ensemble> ensemble = co_await ReadOnNewSession();
      const Duration delay = backoff.Next(loop_);
      const bool passing = ErrorOf(ensemble) == Error::kUnavailable;
      if (!passing || loop_.Now() + delay >= deadline_) co_return ensemble;
      (co_await Sleep(loop_, delay)).IgnoreError();
    }
  }

  Future<Ensemble> ReadOnNewSession() {
    (co_await CloseSession()).IgnoreError();
    session_ = std::make_shared<ZooKeeperSession>(context_, ResolveBySystem);
    Future<void> starting = InTime(session_->Start({}), Error::kUnavailable);
    const absl::Status started = co_await starting;
    METASTORE_CO_CHECK(started);
    if (session_->standalone()) {
      co_return MakeError(Error::kUnsupported,
                          context_.url.ToString() + " is a standalone server, not an ensemble");
    }
    const auto connection = session_->connection();
    METASTORE_CO_CHECK(connection);
    const std::string path(kConfigPath);
    auto reading = InTime((*connection)->Read(Query::kData, {&path, 1}), Error::kUnavailable);
    const Result<std::vector<Node>> config = co_await reading;
    METASTORE_CO_CHECK(config);
    if (config->front().code != Code::kOk) co_return ToStatus(config->front().code, path);
    co_return ParseEnsemble(config->front().data);
  }

  Future<Ensemble> Apply(Ensemble before) {
    std::string leaving;
    for (const std::int64_t id : change_.leaving) {
      if (Find(before, id) == nullptr) {
        co_return MakeError(Error::kNotFound, fmt::format("the ensemble has no server {}", id));
      }
      leaving += fmt::format("{}{}", leaving.empty() ? "" : ",", id);
    }
    const auto connection = session_->connection();
    METASTORE_CO_CHECK(connection);
    auto changing = InTime((*connection)->Reconfigure(joining_, leaving, before.version),
                           Error::kOutcomeUnknown);
    const Result<Node> reply = co_await changing;
    if (reply.ok() && reply->code != Code::kOk) co_return Refusal(reply->code);
    if (reply.ok()) co_return ParseEnsemble(reply->data);
    if (ErrorOf(reply) != Error::kOutcomeUnknown) co_return reply.status();

    // A change that touches the leader ends every connection, often before the reply.
    Result<Ensemble> after = co_await ReadPatiently();
    if (after.ok() && after->version > before.version && Reflects(*after, change_)) co_return after;
    co_return reply.status();
  }

  const BackendContext context_;
  EventLoop& loop_;
  const Time deadline_;
  const Change change_;
  // The new servers as the caller wrote them, with the addresses that they are to listen on.
  const std::string joining_;
  std::shared_ptr<ZooKeeperSession> session_;
};

absl::StatusOr<Ensemble> Perform(std::string_view text, const Options& options, Change change,
                                 std::string joining) {
  absl::StatusOr<Url> url = Url::Parse(text);
  if (!url.ok()) return url.status();
  if (url->scheme != "zk") {
    return BadRequest(fmt::format("{} is not a ZooKeeper URL", Quote(url->ToString())));
  }
  absl::StatusOr<Credentials> credentials = CredentialsFor(*url, options);
  if (!credentials.ok()) return credentials.status();

  BackendContext context;
  context.url = *std::move(url);
  context.credentials = *std::move(credentials);
  context.session_timeout = options.session_timeout;
  context.log = Log(options.logger);
  try {
    context.loop = NewEventLoop();
  } catch (const std::system_error& error) {
    return OutOfResources(error);
  }
  const std::shared_ptr<EventLoop> loop = context.loop;
  std::optional<Operation> operation;
  return RunOnLoop(*loop, nullptr,
                   [&] {
                     // ServerList remembers members by identity, and this call should learn them
                     // afresh.
                     context.identity = std::to_string(loop->Random());
                     operation.emplace(std::move(context), options.timeout, std::move(change),
                                       std::move(joining));
                     return operation->Run();
                   })
      .Get();
}

}  // namespace
}  // namespace internal::zk

absl::StatusOr<Ensemble> ReadEnsemble(std::string_view url, const Options& options) {
  return internal::zk::Perform(url, options, {}, "");
}

absl::StatusOr<Ensemble> AddToEnsemble(std::string_view url,
                                       const std::vector<std::string>& servers,
                                       const Options& options) {
  using internal::zk::BadRequest;
  if (servers.empty()) return BadRequest("name at least one server to add");
  internal::zk::Change change;
  std::set<std::int64_t> ids;
  std::string joining;
  for (const std::string& line : servers) {
    absl::StatusOr<EnsembleServer> server = internal::zk::ParseServer(line);
    if (!server.ok()) return server.status();
    if (server->client_address.empty()) {
      return BadRequest(internal::Quote(line) + " lacks the port for clients; add \";2181\"");
    }
    if (!ids.insert(server->id).second) {
      return BadRequest(fmt::format("server {} is named twice", server->id));
    }
    joining += fmt::format("{}server.{}={}:{};{}", joining.empty() ? "" : ",", server->id,
                           server->peer_address, server->observer ? "observer" : "participant",
                           internal::Trim(std::string_view(line).substr(line.find(';') + 1)));
    change.joining.push_back(*std::move(server));
  }
  return internal::zk::Perform(url, options, std::move(change), std::move(joining));
}

absl::StatusOr<Ensemble> RemoveFromEnsemble(std::string_view url,
                                            const std::vector<std::int64_t>& ids,
                                            const Options& options) {
  if (ids.empty()) return internal::zk::BadRequest("name at least one server to remove");
  return internal::zk::Perform(url, options, {.joining = {}, .leaving = ids}, "");
}

}  // namespace metastore
