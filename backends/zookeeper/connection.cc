#include "backends/zookeeper/connection.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>
#include <zookeeper/zookeeper.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <thread>
#include <utility>

#include "backends/zookeeper/client_log.h"
#include "backends/zookeeper/multi.h"
#include "core/resources.h"
#include "core/text.h"

namespace metastore::internal::zk {
namespace {

using std::chrono::milliseconds;

// Makes one call to the C client.
template <typename Call>
auto Logged(const Log& log, Call call) {
  const ClientLogScope scope(log);
  return call();
}

const char* OrNull(const std::string& text) { return text.empty() ? nullptr : text.c_str(); }

Future<void> ToBarrierOutcome(Future<Verdict> answer) {
  const Result<Verdict> verdict = co_await answer;
  METASTORE_CO_CHECK(verdict);
  co_return BarrierStatus(verdict->code);
}

}  // namespace

struct Connection::Handle {
  explicit Handle(std::vector<Acl> list) : acl(std::move(list)) {}
  // While the socket works, this ends the session and blocks until the server has answered.
  ~Handle() {
    if (client != nullptr) zookeeper_close(client);
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  zhandle_t* client = nullptr;
  const AclVector acl;
};

// What the C client passes to its several kinds of completion.
struct Connection::Answer {
  Node ToNode() const {
    Node node;
    node.code = code();
    node.data = text;
    if (stat != nullptr) node.stat = FromC(*stat);
    node.stat.null_value = null_value;
    if (names != nullptr) node.children.assign(names->data, names->data + names->count);
    return node;
  }
  Code code() const { return static_cast<Code>(result); }

  static void OfNothing(int result, const void* to) { Complete(to, {.result = result}); }
  static void OfStat(int result, const ::Stat* stat, const void* to) {
    Complete(to, {.result = result, .stat = stat});
  }
  static void OfPath(int result, const char* path, const ::Stat* stat, const void* to) {
    Complete(to, {.result = result, .text = path != nullptr ? path : "", .stat = stat});
  }
  static void OfData(int result, const char* data, int size, const ::Stat* stat, const void* to) {
    const std::string_view text(data, static_cast<std::size_t>(std::max(size, 0)));
    Complete(to, {.result = result, .text = text, .null_value = size < 0, .stat = stat});
  }
  static void OfNames(int result, const String_vector* names, const void* to) {
    Complete(to, {.result = result, .names = names});
  }
  static void OfAcl(int result, ACL_vector* acl, ::Stat* /*stat*/, const void* to) {
    Complete(to, {.result = result, .acl = acl});
  }

  int result = ZOK;
  std::string_view text = {};
  bool null_value = false;
  const ::Stat* stat = nullptr;
  const String_vector* names = nullptr;
  const ACL_vector* acl = nullptr;
  bool lost = false;  // no reply came, and the C client made this one up
};

Connection::Connection(EventLoop& loop, Log log, Endpoint endpoint, std::vector<Acl> acl,
                       Task on_end)
    : loop_(loop),
      log_(std::move(log)),
      endpoint_(std::move(endpoint)),
      acl_(std::move(acl)),
      on_end_(std::move(on_end)),
      timer_(loop),
      drained_(loop) {}

Connection::~Connection() {
  on_end_ = nullptr;
  Abort(MakeError(Error::kUnavailable, "the connection is closed"));
}

Future<void> Connection::Open(Duration session_timeout, const std::optional<Ticket>& ticket) {
  ClientLogScope::Prepare(log_);
  Future<void> opened = opened_.future();
  clientid_t id = {};
  if (ticket) {
    id.client_id = static_cast<std::int64_t>(ticket->session);
    std::copy(ticket->password.begin(), ticket->password.end(), id.passwd);
  }
  absl::StatusOr<HostPort> target = address();
  if (endpoint_.security.any()) target = tunnel_.emplace(loop_).MakeDecoy();
  if (!target.ok()) {
    Fail(target.status());
    return opened;
  }
  // The C client takes an IPv6 address without brackets, and doubles the timeout in an int.
  const std::string host = fmt::format("{}:{}", target->host, target->port);
  const auto timeout_ms = static_cast<int>(
      std::clamp<std::int64_t>(session_timeout / milliseconds(1), 100, 1'000'000'000));
  handle_ = std::make_unique<Handle>(acl_);
  handle_->client = Logged(log_, [&] {
    return zookeeper_init2(host.c_str(), nullptr, timeout_ms, ticket ? &id : nullptr, nullptr,
                           ZOO_NO_LOG_CLIENTENV, ClientLogScope::OnLine);
  });
  if (handle_->client == nullptr) {
    OnFailure(ZSYSTEMERROR, errno);
    return opened;
  }
  zoo_set_servers_resolution_delay(handle_->client, -1);
  for (const std::string& digest : {endpoint_.digest, endpoint_.extra_digest}) {
    if (digest.empty()) continue;
    zoo_add_auth(handle_->client, "digest", digest.data(), static_cast<int>(digest.size()), nullptr,
                 nullptr);
  }
  Poll();
  return opened;
}

void Connection::SetPatience(Duration patience) {
  patience_ = patience;
  timer_.Cancel();
  if (handle_) Poll();
}

bool Connection::connected() const {
  return handle_ && zoo_state(handle_->client) == ZOO_CONNECTED_STATE;
}

// Lets the C client connect, ping and time out, and waits for what it is interested in.
void Connection::Poll() {
  int fd = -1;
  int interest = 0;
  timeval wait = {};
  const int result =
      Logged(log_, [&] { return zookeeper_interest(handle_->client, &fd, &interest, &wait); });
  if (result != ZOK) return OnFailure(result, errno);
  // It drops the socket without a word when a send fails.
  if (!opened_.pending() && !connected()) return OnFailure(ZCONNECTIONLOSS, EPIPE);

  if (socket_ < 0) {
    const absl::Status diverted = tunnel_ ? tunnel_->Open(fd, endpoint_) : absl::OkStatus();
    if (!diverted.ok()) return Fail(diverted);
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    socket_ = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (socket_ < 0) return OnFailure(ZSYSTEMERROR, errno);
  }
  const int events = POLLIN | ((interest & ZOOKEEPER_WRITE) != 0 ? POLLOUT : 0);
  if (std::exchange(events_, events) != events) {
    loop_.WatchDescriptor(socket_, events, [this](int revents) { OnReady(revents); });
  }
  // Traffic only postpones the C client's deadlines, so a timer that is set may stay.
  if (!timer_.armed()) {
    Duration delay = std::chrono::seconds(wait.tv_sec) + std::chrono::microseconds(wait.tv_usec);
    if (patience_) delay = std::min(delay, *patience_ / 4);
    timer_.After(delay, [this] { OnTimer(); });
  }
}

void Connection::OnReady(int revents) {
  const bool failed = (revents & (POLLERR | POLLHUP)) != 0;
  const bool readable = failed || (revents & POLLIN) != 0;
  const bool writable = failed || (revents & POLLOUT) != 0;
  if (readable) silent_since_ = loop_.Now();
  const int events = (readable ? ZOOKEEPER_READ : 0) | (writable ? ZOOKEEPER_WRITE : 0);
  const int result = Logged(log_, [&] { return zookeeper_process(handle_->client, events); });
  if (result != ZOK && result != ZNOTHING) return OnFailure(result, errno);

  if (opened_.pending() && connected()) {
    const clientid_t* id = zoo_client_id(handle_->client);
    ticket_.session = static_cast<SessionId>(id->client_id);
    std::copy_n(id->passwd, ticket_.password.size(), ticket_.password.begin());
    granted_timeout_ = milliseconds(zoo_recv_timeout(handle_->client));
    timer_.Cancel();
    opened_.Set(absl::OkStatus());
  }
  Poll();
}

void Connection::OnTimer() {
  pollfd unread = {.fd = socket_, .events = POLLIN, .revents = 0};
  // The silence may be this process's own, if it was stopped.
  if (tunnel_) tunnel_->CatchUp();
  if (poll(&unread, 1, 0) > 0) return OnReady(unread.revents);
  if (patience_ && !pending_.empty() && loop_.Now() - silent_since_ > *patience_) {
    return OnFailure(ZOPERATIONTIMEOUT, ETIMEDOUT);
  }
  Poll();
}

void Connection::OnFailure(int result, int error_number) {
  if (result == ZSESSIONEXPIRED || result == ZAUTHFAILED) {
    return Abort(ToStatus(static_cast<Code>(result), "/"));
  }
  if (tunnel_ && !tunnel_->ended().ok()) {
    turned_away_ = tunnel_->turned_away();
    return Fail(tunnel_->ended());
  }
  std::string cause = ToLower(std::generic_category().message(error_number));
  if (error_number == EHOSTDOWN) cause = "closed the connection";  // its word for end of file
  const bool hung_up =
      error_number == EHOSTDOWN || error_number == ECONNRESET || error_number == EPIPE;
  turned_away_ = hung_up && opened_.pending();
  if (turned_away_) cause = kTurnedAway;
  if (result == ZOPERATIONTIMEOUT) cause = "stopped answering";
  if (result == ZRUNTIMEINCONSISTENCY) cause = "does not speak ZooKeeper's protocol";
  Fail(MakeError(Error::kUnavailable, cause));
}

// Once the connection has worked, any failure is a reason to make another.
void Connection::Fail(const absl::Status& cause) {
  const Error kind = opened_.pending() ? ErrorOf(cause) : Error::kUnavailable;
  Abort(MakeError(kind, fmt::format("{}: {}", address().ToString(), MessageOf(cause))));
}

void Connection::Abort(absl::Status cause) {
  if (!ended_.ok()) return;
  ended_ = std::move(cause);
  timer_.Cancel();
  if (socket_ >= 0) {
    // Closing the handle can now neither block nor end the session.
    shutdown(socket_, SHUT_RDWR);
    loop_.ForgetDescriptor(socket_);
    close(std::exchange(socket_, -1));
  }
  if (on_end_) on_end_();
  handle_ = nullptr;
  if (tunnel_) tunnel_->Close();
  // Some versions of the C client drop their completions when closed.
  while (!pending_.empty()) Complete(this, {});
  opened_.Set(ended_);
}

Future<void> Connection::EndSession() {
  // The C client takes any byte for the reply to its request, and hangs up. The server then
  // discards the request, so no other reply may be on its way.
  while (!pending_.empty()) {
    const absl::Status woken = co_await drained_.Wait();
    METASTORE_CO_CHECK(woken);
  }
  if (!connected()) co_return ended_;
  timer_.Cancel();
  loop_.ForgetDescriptor(socket_);

  Promise<void> promise;
  Future<void> closed = promise.future();
  auto thread = StartThread([handle = std::move(handle_), promise = std::move(promise)]() mutable {
    handle = nullptr;
    promise.Set(absl::OkStatus());
  });
  // Without a thread, the handle went with the task, and has ended the session on this one.
  if (!thread.ok()) co_return absl::OkStatus();
  thread->detach();
  co_return co_await closed;
}

// `start` hands the request to the C client, and `convert` makes a T of its answer.
template <typename T, typename Start, typename Convert>
Future<T> Connection::Request(Error if_lost, Start start, Convert convert) {
  if (!connected()) {
    return Future<T>::Ready(MakeError(
        Error::kUnavailable, fmt::format("the connection to {} is lost", address().ToString())));
  }
  if (const int result = Logged(log_, [&] { return start(handle_->client); }); result != ZOK) {
    return Future<T>::Ready(MakeError(
        Error::kInvalidArgument,
        fmt::format("ZooKeeper's client library refused the request: {}", zerror(result))));
  }
  Promise<T> promise;
  Future<T> future = promise.future();
  if (pending_.empty()) silent_since_ = loop_.Now();
  pending_.emplace_back([this, if_lost, promise = std::move(promise),
                         convert = std::move(convert)](const Answer& answer) mutable {
    if (!answer.lost) return promise.Set(convert(answer));
    promise.Set(MakeError(if_lost, fmt::format("the connection to {} was lost before its reply",
                                               address().ToString())));
  });
  if (connected()) {
    Poll();
  } else {
    OnFailure(ZCONNECTIONLOSS, EPIPE);
  }
  return future;
}

void Connection::Complete(const void* connection, Answer answer) {
  auto& self = *static_cast<Connection*>(const_cast<void*>(connection));
  answer.lost = !self.connected();
  Completion completion = std::move(self.pending_.front());
  self.pending_.pop_front();
  completion(answer);
  if (self.pending_.empty()) self.drained_.Notify();
}

Future<void> Connection::Barrier() {
  const std::vector<Op> ops = {{.kind = Op::Kind::kCheck, .path = "/"}};
  return ToBarrierOutcome(CommitTogether(ops, Error::kUnavailable));
}

Future<std::vector<Node>> Connection::Read(Query query, std::span<const std::string> paths) {
  if (query == Query::kDescendants) {
    return Future<std::vector<Node>>::Ready(
        MakeError(Error::kUnsupported, "ZooKeeper's client library cannot count"));
  }
  std::vector<Future<Node>> reads;
  reads.reserve(paths.size());
  for (const std::string& path : paths) {
    reads.push_back(Request<Node>(
        Error::kUnavailable,
        [&](zhandle_t* client) {
          return query == Query::kData
                     ? zoo_aget(client, path.c_str(), 0, Answer::OfData, this)
                     : zoo_aget_children(client, path.c_str(), 0, Answer::OfNames, this);
        },
        [](const Answer& answer) { return answer.ToNode(); }));
  }
  return Collect(std::move(reads));
}

Future<Connection::AclReply> Connection::ReadAcl(const std::string& path) {
  return Request<AclReply>(
      Error::kUnavailable,
      [&](zhandle_t* client) { return zoo_aget_acl(client, path.c_str(), Answer::OfAcl, this); },
      [](const Answer& answer) {
        AclReply reply;
        reply.code = answer.code();
        for (int i = 0; answer.acl != nullptr && i < answer.acl->count; ++i) {
          const ACL& entry = answer.acl->data[i];
          reply.acl.push_back({entry.id.scheme, entry.id.id, entry.perms});
        }
        return reply;
      });
}

Future<std::vector<Connection::AclReply>> Connection::ReadAcls(std::span<const std::string> paths) {
  std::vector<Future<AclReply>> reads;
  reads.reserve(paths.size());
  for (const std::string& path : paths) reads.push_back(ReadAcl(path));
  return Collect(std::move(reads));
}

Future<Code> Connection::WriteAcl(const std::string& path, const std::vector<Acl>& acl) {
  return Request<Code>(
      Error::kOutcomeUnknown,
      [&](zhandle_t* client) {
        const AclVector list(acl);
        ACL_vector entries = *list.get();
        return zoo_aset_acl(client, path.c_str(), Op::kAnyVersion, &entries, Answer::OfNothing,
                            this);
      },
      [](const Answer& answer) { return answer.code(); });
}

Future<Verdict> Connection::Commit(const std::vector<Op>& ops) {
  if (ops.size() == 1 && ops[0].kind != Op::Kind::kCheck) return CommitAlone(ops[0]);
  return CommitTogether(ops, Error::kOutcomeUnknown);
}

Future<Verdict> Connection::CommitAlone(const Op& op) {
  return Request<Verdict>(
      Error::kOutcomeUnknown,
      [&](zhandle_t* client) {
        const char* path = op.path.c_str();
        if (op.kind == Op::Kind::kDelete) {
          return zoo_adelete(client, path, op.version, Answer::OfNothing, this);
        }
        if (op.kind == Op::Kind::kSet) {
          return zoo_aset(client, path, DataOf(op), SizeOf(op), op.version, Answer::OfStat, this);
        }
        const AclVector own(op.acl);
        const AclVector& acl = op.acl.empty() ? handle_->acl : own;
        return zoo_acreate2(client, path, DataOf(op), SizeOf(op), acl.get(), ModeOf(op),
                            Answer::OfPath, this);
      },
      [sequential = op.sequential](const Answer& answer) {
        Verdict verdict;
        verdict.code = answer.code();
        OpResult& result = verdict.results.emplace_back();
        if (sequential) result.numbered_path = answer.text;
        if (answer.stat != nullptr) result.stat = FromC(*answer.stat);
        return verdict;
      });
}

Future<Verdict> Connection::CommitTogether(const std::vector<Op>& ops, Error if_lost) {
  auto multi =
      std::make_shared<Multi>(ops, handle_ ? handle_->acl.get() : nullptr, ticket_.session);
  return Request<Verdict>(
      if_lost, [&](zhandle_t* client) { return multi->Send(client, Answer::OfNothing, this); },
      [multi](const Answer& answer) { return multi->Conclude(answer.code()); });
}

Future<Node> Connection::Reconfigure(const std::string& joining, const std::string& leaving,
                                     std::int64_t version) {
  return Request<Node>(
      Error::kOutcomeUnknown,
      [&](zhandle_t* client) {
        return zoo_areconfig(client, OrNull(joining), OrNull(leaving), nullptr, version,
                             Answer::OfData, this);
      },
      [](const Answer& answer) { return answer.ToNode(); });
}

}  // namespace metastore::internal::zk
