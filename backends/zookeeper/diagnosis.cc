#include "backends/zookeeper/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "backends/zookeeper/quota.h"
#include "backends/zookeeper/replicas.h"
#include "backends/zookeeper/version.h"
#include "core/findings.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::zk {
namespace {

constexpr Duration kVisitLimit = std::chrono::seconds(5);
// More than any server is likely to grant, so that its answer is its own limit.
constexpr Duration kLongestTimeoutToAsk = std::chrono::hours(24 * 20);
constexpr std::size_t kMostDisagreements = 10;

// One server that answered.
struct Visit {
  Visit() = default;

  // A session's id begins with the lowest byte of the id of the server that started it.
  std::uint8_t id() const { return side->session() >> 56; }

  HostPort address;
  std::shared_ptr<SideConnection> side;
  Duration longest_timeout{};
  // The reply to "srvr"; empty if there was none.
  std::string status;
};

std::string DescribeNode(const Node& node) {
  if (node.code == Code::kNoNode) return "nothing";
  if (node.code != Code::kOk) return "a znode that this login may not read";
  return fmt::format("version {} of {} bytes, from zxid {:#x}", node.stat.version, node.data.size(),
                     node.stat.mzxid);
}

// It must outlive the future of Run.
class Examination {
 public:
  Examination(BackendContext context, std::shared_ptr<ZooKeeperSession> session,
              std::shared_ptr<Reader> reader)
      : context_(std::move(context)),
        root_(Chroot(context_.url.path).ToServer("/")),
        session_(std::move(session)),
        reader_(std::move(reader)) {}

  Future<Diagnosis> Run() {
    const std::vector<std::string> path(1, std::string(kConfigPath));
    const auto config = co_await reader_->Read(Query::kData, path, true);
    METASTORE_CO_CHECK(config);
    listed_ = ParseEnsemble(config->front().data).value_or(Ensemble()).servers;
    const Time patience_ends = loop().Now() + kVisitLimit;
    while (session_->servers().resolving() && loop().Now() < patience_ends) {
      (void)co_await Sleep(loop(), milliseconds(20));
    }
    for (const HostPort& address : session_->servers().Addresses()) {
      const absl::Status visited = co_await VisitServer(address);
      if (!visited.ok()) silences_.push_back(MessageOf(visited));
    }

    CheckMembers();
    CheckReleases();
    CheckTimeouts();
    CheckZxids();
    absl::Status status = co_await CheckReplicas();
    NoteUnchecked("whether the servers have the same data", status);
    status = co_await CheckWatches();
    NoteUnchecked("recursive watches", status);
    status = co_await CheckLocalSessions();
    NoteUnchecked("local sessions", status);
    status = co_await CheckQuotas();
    NoteUnchecked("quotas", status);
    co_return std::move(diagnosis_);
  }

 private:
  EventLoop& loop() const { return *context_.loop; }

  void Report(std::string check, std::string problem, std::string remedy) {
    diagnosis_.findings.push_back({std::move(check), std::move(problem), std::move(remedy)});
  }

  void NoteUnchecked(std::string_view what, const absl::Status& why) {
    if (!why.ok()) diagnosis_.unchecked.push_back(fmt::format("{}: {}", what, MessageOf(why)));
  }

  Future<std::shared_ptr<SideConnection>> Connect(Endpoint endpoint, Duration timeout) {
    const auto side = std::make_shared<SideConnection>(loop());
    Timer deadline(loop());
    deadline.After(kVisitLimit, [&side] { side->Close(); });
    absl::Status status = co_await side->Open(endpoint, timeout);
    if (status.ok()) status = co_await side->Barrier();
    if (status.ok()) co_return side;
    if (deadline.armed()) co_return status;
    co_return MakeError(Error::kUnavailable, endpoint.address.ToString() + ": does not answer");
  }

  Future<void> VisitServer(HostPort address) {
    const auto connection = session_->connection();
    METASTORE_CO_CHECK(connection);
    Endpoint endpoint = (*connection)->endpoint();
    endpoint.address = address;
    endpoint.name = session_->servers().NameOf(address);
    Visit visit;
    visit.address = address;
    const auto trial = co_await Connect(endpoint, kLongestTimeoutToAsk);
    METASTORE_CO_CHECK(trial);
    visit.longest_timeout = (*trial)->granted_timeout();
    (void)co_await WithDeadline(loop(), (*trial)->Finish(), loop().Now() + kVisitLimit,
                                absl::CancelledError());
    const std::string command = "srvr";
    const auto status = co_await AskServer(context_.loop, endpoint, command);
    visit.status = status.value_or("");
    // This one has an ordinary timeout, so that it ends if the server falls silent.
    const auto side = co_await Connect(endpoint, context_.session_timeout);
    METASTORE_CO_CHECK(side);
    visit.side = *side;
    // One server can have several addresses.
    if (std::ranges::count(visits_, visit.id(), &Visit::id) == 0) visits_.push_back(visit);
    co_return absl::OkStatus();
  }

  bool AnySays(std::string_view words) const {
    return std::ranges::any_of(visits_, [words](const Visit& visit) {
      return visit.status.find(words) != std::string::npos;
    });
  }

  bool IsEnsemble() const {
    return !AnySays("Mode: standalone") && (listed_.size() > 1 || AnySays("Mode: follower"));
  }

  void CheckMembers() {
    if (!listed_.empty() && AnySays("Mode: standalone")) {
      return Report("stale_ensemble",
                    fmt::format("the server is standalone, yet {} lists an ensemble of {}, as it "
                                "does on a copy of a member's files. Clients that trust the list "
                                "may move to that ensemble",
                                kConfigPath, listed_.size()),
                    fmt::format("as the super user, set {} to an empty value", kConfigPath));
    }
    const std::vector<HostPort> known = session_->servers().Addresses();
    const bool knows_members = std::ranges::any_of(visits_, [this](const Visit& visit) {
      return session_->servers().IsMember(visit.address);
    });
    const std::string causes = fmt::format("{}", fmt::join(silences_, "; "));
    for (const EnsembleServer& server : listed_) {
      const auto id = static_cast<std::uint8_t>(server.id);
      if (std::ranges::count(visits_, id, &Visit::id) != 0) continue;
      const bool tried =
          known.size() >= listed_.size() || (knows_members && !server.client_address.empty());
      if (tried && !silences_.empty()) {
        Report("server_down", fmt::format("server {} does not serve ({})", server.id, causes),
               "start it, or take it out with `metastore ensemble remove`");
      } else {
        diagnosis_.unchecked.push_back(
            fmt::format("server {}: name its client address in the URL", server.id));
      }
    }
    if (visits_.empty()) diagnosis_.unchecked.push_back("the server's settings: " + causes);
  }

  void CheckReleases() {
    std::vector<std::string> faulty;
    for (const Visit& visit : visits_) {
      const std::string version = ParseServerVersion(visit.status);
      if (IsKeeper(visit.status)) {
        Report("keeper",
               visit.address.ToString() +
                   " is ClickHouse Keeper, with which this library is not tested. It never resumes "
                   "a session, so each broken connection costs a client its locks, and before late "
                   "2025 it lacked the creates and watches that the library uses",
               "move the data to Apache ZooKeeper, Oxia or etcd");
      } else if (version.empty()) {
        diagnosis_.unchecked.push_back(fmt::format(
            "the release of {}: it does not answer \"srvr\" as ZooKeeper does; allow that in "
            "4lw.commands.whitelist",
            visit.address.ToString()));
      } else if (ParseRelease(version) < Release{3, 9, 4}) {
        faulty.push_back(fmt::format("{} runs {}", visit.address.ToString(), version));
      }
    }
    if (faulty.empty() || !IsEnsemble()) return;
    Report("release",
           fmt::format("{}. Before 3.9.4, a replica can lose an acknowledged write if the leader "
                       "dies while that replica joins",
                       fmt::join(faulty, ", ")),
           "upgrade every server to ZooKeeper 3.9.4 or later");
  }

  void CheckTimeouts() {
    std::set<Duration> limits;
    std::vector<std::string> grants;
    for (const Visit& visit : visits_) {
      limits.insert(visit.longest_timeout);
      grants.push_back(
          fmt::format("{} at {}", FormatDuration(visit.longest_timeout), visit.address.ToString()));
    }
    if (limits.size() < 2) return;
    Report("timeout_limits",
           fmt::format("the servers differ in the longest session timeout: {}. A session that "
                       "moves to another server can expire sooner than its client believes",
                       fmt::join(grants, ", ")),
           "give every server the same maxSessionTimeout and tickTime");
  }

  // A zxid is the count of elections, and below that 32 bits for the writes since the last one.
  void CheckZxids() {
    std::int64_t& zxid = diagnosis_.revision;
    for (const Visit& visit : visits_) zxid = std::max(zxid, visit.side->last_zxid());
    if (IsNearEnd(zxid, std::int64_t{1} << 52)) {
      Report("revisions",
             fmt::format("ZooKeeper has had {} of the 1,048,575 leader elections for which fencing "
                         "tokens have room",
                         FormatCount(zxid >> 32)),
             "move the data to a new ensemble with `metastore migrate`");
    }
    if (const std::int64_t writes = zxid & 0xffff'ffff;
        IsEnsemble() && IsNearEnd(writes, 1LL << 32)) {
      Report("forced_election",
             fmt::format("the leader has committed {} of the 4,294,967,295 transactions after "
                         "which it must step down",
                         FormatCount(writes)),
             "restart the leader at a quiet time, which starts the count again");
    }
  }

  Future<void> CheckReplicas() {
    if (visits_.size() < 2) co_return absl::OkStatus();
    std::vector<std::shared_ptr<Channel>> servers;
    for (const Visit& visit : visits_) servers.push_back(visit.side);
    const auto found = co_await CompareReplicas(servers, root_, kMostDisagreements);
    METASTORE_CO_CHECK(found);
    for (const Disagreement& each : *found) {
      std::vector<std::string> versions;
      for (std::size_t i = 0; i < visits_.size(); ++i) {
        versions.push_back(
            fmt::format("{} has {}", visits_[i].address.ToString(), DescribeNode(each.nodes[i])));
      }
      Report(
          "replicas_differ",
          fmt::format("the servers differ at {}: {}", Quote(each.path), fmt::join(versions, "; ")),
          "stop the server that is wrong, empty its data folder but for myid, and start it "
          "again. Until then, run no dump or migration");
    }
    co_return absl::OkStatus();
  }

  // A refusal ends the connection, so this comes after the other uses of it.
  Future<void> CheckWatches() {
    absl::Status outcome;
    for (const Visit& visit : visits_) {
      const absl::Status watched = co_await visit.side->Watch(kConfigPath);
      if (ErrorOf(watched) != Error::kUnsupported) {
        outcome.Update(watched);
        continue;
      }
      Report("watches",
             visit.address.ToString() +
                 " has no recursive watches, so its clients poll, and a migration fails",
             "take WatchManagerOptimized out of its watchManagerName, and restart it");
    }
    co_return outcome;
  }

  // The server refuses the kind of znode before it looks for the parent, which does not exist.
  Future<void> CheckLocalSessions() {
    const auto connection = session_->connection();
    METASTORE_CO_CHECK(connection);
    std::vector<Op> create(1);
    create[0].kind = Op::Kind::kCreate;
    create[0].path = fmt::format("{}/absent-{:016x}/trial", kSystemPath, loop().Random());
    create[0].ephemeral = true;
    const auto verdict = co_await (*connection)->Commit(create);
    METASTORE_CO_CHECK(verdict);
    if (verdict->code != Code::kEphemeralOnLocalSession) co_return absl::OkStatus();
    Report("local_sessions",
           (*connection)->address().ToString() +
               " keeps its sessions local, so they can own no ephemeral record, and no client of "
               "this library can write",
           "set localSessionsUpgradingEnabled=true on every server");
    co_return absl::OkStatus();
  }

  // The server's records of quotas form a tree like that of the paths that have one.
  Future<void> CheckQuotas() {
    std::set<std::string> reported;
    std::vector<std::string> places(1, root_);
    while (!places.empty()) {
      const std::string place = std::move(places.back());
      places.pop_back();
      const auto quota = co_await FindQuota(*reader_, place);
      METASTORE_CO_CHECK(quota);
      if (*quota && reported.insert((*quota)->path).second) CheckQuota(**quota);
      const std::vector<std::string> folder(1, "/zookeeper/quota" + (place == "/" ? "" : place));
      const auto listing = co_await reader_->Read(Query::kChildren, folder, false);
      METASTORE_CO_CHECK(listing);
      for (const std::string& name : listing->front().children) {
        if (!name.starts_with("zookeeper_")) places.push_back(JoinPath(place, name));
      }
    }
    co_return absl::OkStatus();
  }

  void CheckQuota(const Quota& quota) {
    const auto check = [&](std::uint64_t used, std::optional<std::uint64_t> limit,
                           std::string_view unit) {
      if (!limit || !IsNearEnd(used, *limit)) return;
      Report("quota",
             fmt::format("{} has {} of the {} {} that its hard quota allows", Quote(quota.path),
                         FormatCount(used), FormatCount(*limit), unit),
             "delete records, or raise the quota with setquota");
    };
    check(quota.records, quota.max_records, "znodes");
    check(quota.bytes, quota.max_bytes, "bytes");
  }

  const BackendContext context_;
  const std::string root_;
  const std::shared_ptr<ZooKeeperSession> session_;
  const std::shared_ptr<Reader> reader_;
  std::vector<EnsembleServer> listed_;
  std::vector<Visit> visits_;
  // Why the other addresses did not answer.
  std::vector<std::string> silences_;
  Diagnosis diagnosis_;
};

}  // namespace

Future<Diagnosis> DiagnoseServers(BackendContext context, std::shared_ptr<ZooKeeperSession> session,
                                  std::shared_ptr<Reader> reader) {
  Examination examination(std::move(context), std::move(session), std::move(reader));
  co_return co_await examination.Run();
}

}  // namespace metastore::internal::zk
