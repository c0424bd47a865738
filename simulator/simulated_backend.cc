// Backend's calls, as requests on a simulated connection.
#include <fmt/core.h>

#include <utility>

#include "core/async.h"
#include "core/path.h"
#include "simulator/connection.h"

namespace metastore::internal::sim {
namespace {

using Kind = testing::Operation::Kind;
using Answers = Result<std::vector<Answer>>;

constexpr Duration kCloseTimeout = std::chrono::seconds(2);
// As on an Oxia whose shards are never split.
constexpr std::size_t kMostWritesFencedBySession = 8;

class SimulatedBackend final : public Backend,
                               public std::enable_shared_from_this<SimulatedBackend> {
 public:
  SimulatedBackend(Process& process, Host* host, BackendContext context)
      : context_(std::move(context)), host_(host) {
    if (host == nullptr) return;
    connection_ = std::make_shared<Connection>(process, *host, context_);
    process.connections.Add(connection_);
    host->connections.Add(connection_);
  }

  Future<SessionInfo> Connect() override {
    const auto self = shared_from_this();
    Future<void> connecting = Do(Request(Kind::kConnect, ""));
    const absl::Status connected = co_await connecting;
    METASTORE_CO_CHECK(connected);
    co_return connection_->session_info();
  }

  Future<void> Heartbeat() override { return Do(Request(Kind::kHeartbeat, "")); }

  Future<void> Ping() override {
    Request request(Kind::kHeartbeat, "");
    request.ping = true;
    return Do(std::move(request));
  }

  Future<std::vector<Result<std::optional<Record>>>> Get(std::vector<std::string> paths,
                                                         bool fresh) override {
    std::vector<Request> requests;
    for (std::string& path : paths)
      requests.emplace_back(Kind::kGet, std::move(path)).fresh = fresh;
    auto calling = Call(std::move(requests));
    Answers answers = co_await calling;
    METASTORE_CO_CHECK(answers);
    std::vector<Result<std::optional<Record>>> records;
    for (Answer& answer : *answers) Collect(answer.status, std::move(answer.record), records);
    co_return records;
  }

  Future<std::vector<std::string>> Children(std::string path, bool fresh) override {
    Request request(Kind::kChildren, std::move(path));
    request.fresh = fresh;
    return Ask(std::move(request), &Answer::names);
  }

  Future<std::vector<Result<Written>>> Apply(std::vector<Write> writes) override {
    const auto self = shared_from_this();
    const bool two_steps = host_ != nullptr && !host_->traits().atomic_sequences;
    std::vector<Request> requests;
    std::vector<std::size_t> draws;
    for (const Write& write : writes) {
      const bool draw = two_steps && write.sequential;
      if (draw) draws.push_back(requests.size());
      const Kind kind = write.remove ? Kind::kDelete : Kind::kPut;
      requests.emplace_back(draw ? Kind::kDraw : kind, "").write = write;
    }
    auto calling = Call(std::move(requests));
    Answers answers = co_await calling;
    METASTORE_CO_CHECK(answers);

    std::erase_if(draws, [&](std::size_t index) { return !(*answers)[index].status.ok(); });
    std::vector<Request> creations;
    for (const std::size_t index : draws) {
      Request& creation = creations.emplace_back(Kind::kPut, "");
      creation.write = std::move(writes[index]);
      creation.number = (*answers)[index].number;
    }
    auto creating = Call(std::move(creations));
    Answers created = co_await creating;
    for (std::size_t i = 0; i < draws.size(); ++i) {
      Answer& answer = (*answers)[draws[i]];
      answer.status = created.status();
      if (created.ok()) answer = std::move((*created)[i]);
    }

    std::vector<Result<Written>> results;
    for (Answer& answer : *answers) Collect(answer.status, std::move(answer.written), results);
    for (std::size_t i = 0; i < writes.size(); ++i) {
      // Some backends do this and some do not, so callers meet both.
      if (!writes[i].siblings || !results[i].ok() || context_.loop->Random() % 2 == 0) continue;
      *writes[i].siblings = Children(std::string(ParentOf(writes[i].path)), /*fresh=*/false);
    }
    co_return results;
  }

  Future<std::vector<Result<std::vector<Written>>>> Commit(std::vector<WriteSet> sets) override {
    std::vector<Request> requests;
    for (WriteSet& set : sets) {
      Request& request = requests.emplace_back(Kind::kCommit, "");
      if (!set.operations.empty()) request.write.path = set.operations.front().path;
      request.write.guard = set.guard;
      request.set = std::move(set);
    }
    auto calling = Call(std::move(requests));
    Answers answers = co_await calling;
    METASTORE_CO_CHECK(answers);
    std::vector<Result<std::vector<Written>>> results;
    for (Answer& answer : *answers) Collect(answer.status, std::move(answer.committed), results);
    co_return results;
  }

  Future<void> Scan(std::string path, ScanOptions /*options*/, PageHandler handler) override {
    const auto self = shared_from_this();
    auto listing = Ask(Request(Kind::kScan, std::move(path)), &Answer::rows);
    Result<std::vector<PathRow>> rows = co_await listing;
    METASTORE_CO_CHECK(rows);
    Future<void> paging = HandOutPages(*std::move(rows), connection_->caller(), std::move(handler));
    co_return co_await paging;
  }

  Future<void> Watch(std::string path) override {
    return Do(Request(Kind::kWatch, std::move(path)));
  }

  void Unwatch(std::string path) override {
    if (connection_) connection_->Unwatch(std::move(path));
  }

  Future<void> FlushWatches() override { return Do(Request(Kind::kFlushWatches, "")); }

  Future<std::int64_t> NextSequence(std::string parent) override {
    return Ask(Request(Kind::kNextSequence, std::move(parent)), &Answer::number);
  }

  Future<void> AdvanceSequence(std::string parent, std::int64_t next) override {
    Request request(Kind::kAdvanceSequence, std::move(parent));
    request.number = next;
    return Do(std::move(request));
  }

  Future<void> RaiseVersions(std::int64_t floor) override {
    Request request(Kind::kRaiseVersions, "");
    request.number = floor;
    return Do(std::move(request));
  }

  Future<std::string> OpenFence() override {
    return Ask(Request(Kind::kOpenFence, ""), &Answer::fence);
  }

  Future<void> CloseFence(std::string fence) override {
    return Do(Request(Kind::kCloseFence, std::move(fence)));
  }

  Future<void> ShutOutFormerMembers() override {
    return Do(Request(Kind::kShutOutFormerMembers, ""));
  }

  Future<void> ShutOutSession(SessionId session) override {
    Request request(Kind::kShutOutFormerMembers, "");
    request.session = session;
    return Do(std::move(request));
  }

  Future<void> ContainWrites(bool contain) override {
    contains_writes_ = contain;
    return Succeeded();
  }

  Future<void> Close() override {
    const auto self = shared_from_this();
    if (!connection_ || closed_) co_return absl::OkStatus();
    connection_->Abandon();
    Future<void> closing = Do(Request(Kind::kClose, ""));
    closed_ = true;
    EventLoop& loop = *context_.loop;
    Future<void> waiting =
        WithDeadline(loop, std::move(closing), loop.Now() + kCloseTimeout, absl::OkStatus());
    (co_await waiting).IgnoreError();  // then the session times out
    connection_->Sever();
    co_return absl::OkStatus();
  }

 private:
  template <typename T>
  static void Collect(const absl::Status& status, T value, std::vector<absl::StatusOr<T>>& into) {
    if (status.ok()) {
      into.emplace_back(std::move(value));
    } else {
      into.emplace_back(status);
    }
  }

  Future<std::vector<Answer>> Call(std::vector<Request> requests) {
    for (Request& request : requests) {
      const Kind kind = request.kind;
      const bool writes = kind == Kind::kPut || kind == Kind::kDelete || kind == Kind::kDraw ||
                          kind == Kind::kAdvanceSequence;
      const bool ephemeral = kind == Kind::kPut && request.write.ephemeral;
      request.contained = contains_writes_ && writes && !ephemeral && !request.write.fence;
      request.in_large_batch = requests.size() > kMostWritesFencedBySession;
    }
    if (connection_ && !closed_) return connection_->Call(std::move(requests));
    return Future<std::vector<Answer>>::Ready(
        closed_ ? MakeError(Error::kSessionLost, "the session is closed")
                : MakeError(Error::kUnavailable,
                            fmt::format("the cluster has no server {}", context_.url.ToString())));
  }

  // Gives one field of the answer to one request.
  template <typename T>
  Future<T> Ask(Request request, T Answer::* field) {
    std::vector<Request> requests;
    requests.push_back(std::move(request));
    auto calling = Call(std::move(requests));
    Answers answers = co_await calling;
    METASTORE_CO_CHECK(answers);
    METASTORE_CO_CHECK(answers->front().status);
    co_return std::move(answers->front().*field);
  }

  Future<void> Do(Request request) {
    auto asking = Ask(std::move(request), &Answer::number);
    const Result<std::int64_t> answer = co_await asking;
    co_return answer.status();
  }

  const BackendContext context_;
  Host* const host_;
  std::shared_ptr<Connection> connection_;
  bool contains_writes_ = false;
  bool closed_ = false;
};

}  // namespace

std::shared_ptr<Backend> MakeBackend(Process& process, Host* host, BackendContext context) {
  return std::make_shared<SimulatedBackend>(process, host, std::move(context));
}

}  // namespace metastore::internal::sim
