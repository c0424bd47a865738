#include "backends/etcd/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "backends/etcd/reads.h"
#include "backends/etcd/room.h"
#include "core/findings.h"
#include "core/text.h"

namespace metastore::internal::etcd {
namespace {

constexpr Duration kMemberPatience = std::chrono::seconds(30);
// Our own clients with a role keep far below this.
constexpr std::int64_t kCrowdedLease = 1000;
constexpr std::int64_t kKeysPerRequest = 128;
// Each takes a transaction, which the members must agree on.
constexpr std::int64_t kMostCountersTried = 1000;
constexpr std::size_t kMostParentsNamed = 10;

// One host of the URL that answered.
struct Visit {
  Visit() = default;

  std::string address;
  std::shared_ptr<Connection> connection;
  pb::StatusReply status;
};

// Whether each put with a lease checks the caller's role on every key of that lease.
bool ChecksWholeLeases(const Release& release) {
  return release >= Release{3, 6, 11} ||
         (release >= Release{3, 5, 30} && release < Release{3, 6, 0}) ||
         (release >= Release{3, 4, 44} && release < Release{3, 5, 0});
}

template <typename T>
Future<T> Promptly(EventLoop& loop, Future<T> call) {
  return WithDeadline(
      loop, std::move(call), loop.Now() + kMemberPatience,
      MakeError(Error::kTimeout, "no answer in " + FormatDuration(kMemberPatience)));
}

template <typename Reply>
Future<Reply> AskMember(std::shared_ptr<Connection> connection, const char* method,
                        std::string request) {
  auto call = Promptly(connection->loop(), connection->Call(method, request, Effect::kReads));
  const auto bytes = co_await call;
  METASTORE_CO_CHECK(bytes);
  Reply reply;
  const absl::Status parsed = Parse(*bytes, reply, Effect::kReads);
  METASTORE_CO_CHECK(parsed);
  co_return std::move(reply);
}

// It must outlive the future of Run.
class Examination {
 public:
  explicit Examination(std::shared_ptr<Connection> connection) : main_(std::move(connection)) {}

  Future<Diagnosis> Run() {
    absl::Status status = co_await main_->Probe();
    METASTORE_CO_CHECK(status);
    diagnosis_.revision = main_->history().revision();
    for (const HostPort& host : main_->context().url.hosts) (void)co_await VisitMember(host);

    for (const Visit& visit : visits_) CheckStatus(visit);
    if (IsNearEnd(diagnosis_.revision, kEndOfRevisions)) {
      Report(
          "revisions",
          fmt::format("etcd is at revision {}, and fencing tokens have room for those below 2^52",
                      FormatCount(diagnosis_.revision)),
          "move the data to a new cluster with `metastore migrate`");
    }
    status = co_await CheckMembers();
    NoteUnchecked("the list of members", status);
    status = co_await CheckReplicas();
    NoteUnchecked("whether the members have the same data", status);
    status = co_await CheckLeases();
    NoteUnchecked("leases", status);
    status = co_await CheckRole();
    NoteUnchecked("this login's role", status);
    for (const Visit& visit : visits_) visit.connection->Close({}).Detach();
    co_return std::move(diagnosis_);
  }

 private:
  void Report(std::string check, std::string problem, std::string remedy) {
    diagnosis_.findings.push_back({std::move(check), std::move(problem), std::move(remedy)});
  }

  void NoteUnchecked(std::string_view what, const absl::Status& why) {
    if (!why.ok()) diagnosis_.unchecked.push_back(fmt::format("{}: {}", what, MessageOf(why)));
  }

  Future<void> VisitMember(HostPort host) {
    BackendContext context = main_->context();
    context.url.hosts.assign(1, host);
    context.listener.reset();
    Visit visit;
    visit.address = host.ToString();
    visit.connection = std::make_shared<Connection>(std::move(context));
    const absl::Status opened = co_await Promptly(main_->loop(), visit.connection->Open());
    const std::string cluster = visit.connection->history().ClusterName();
    if (!opened.ok()) {
      ++absent_;
      Report("server_down", fmt::format("{} does not serve ({})", visit.address, MessageOf(opened)),
             "start it, or take it out of the cluster and of the clients' URL");
    } else if (cluster != main_->history().ClusterName()) {
      Report("replicas_differ",
             fmt::format("{} is of the cluster {}, and {} of the cluster {}", visit.address,
                         cluster, main_->host().ToString(), main_->history().ClusterName()),
             "list the members of only one cluster in the URL");
    } else {
      auto status = co_await Promptly(main_->loop(), ReadStatus(visit.connection));
      if (status.ok()) visit.status = *std::move(status);
      visits_.push_back(std::move(visit));
      co_return absl::OkStatus();
    }
    visit.connection->Close({}).Detach();
    co_return absl::OkStatus();
  }

  void CheckStatus(const Visit& visit) {
    const pb::StatusReply& status = visit.status;
    if (status.version().empty()) {
      diagnosis_.unchecked.push_back(fmt::format(
          "the release, alarms and size of {}: it may tell those only to root", visit.address));
      return;
    }
    if (ParseRelease(status.version()) < Release{3, 4, 0}) {
      Report("release",
             fmt::format("{} runs {}, whose watches lack ids and fragments", visit.address,
                         Printable(status.version())),
             "upgrade to etcd 3.4 or later");
    }
    const auto has_alarm = [&](std::string_view name) {
      return std::ranges::any_of(status.errors(), [name](const std::string& error) {
        return error.find(name) != std::string::npos;
      });
    };
    constexpr const char* kMakeRoom =
        "delete records or raise --quota-backend-bytes, and run `etcdctl compaction`, `etcdctl "
        "defrag` and `etcdctl alarm disarm`. Set --auto-compaction-retention";
    if (has_alarm("NOSPACE")) {
      Report("quota", visit.address + " is over its quota, so it takes no puts and no new sessions",
             kMakeRoom);
    } else if (status.quota_bytes() == 0) {
      diagnosis_.unchecked.push_back(
          fmt::format("the quota of {}: it tells that neither in its status nor in plain /metrics",
                      visit.address));
    } else if (status.quota_bytes() > 0 && IsNearEnd(status.file_bytes(), status.quota_bytes())) {
      Report("quota",
             fmt::format("{} has used {} of the {} bytes of its quota", visit.address,
                         FormatCount(status.file_bytes()), FormatCount(status.quota_bytes())),
             kMakeRoom);
    }
  }

  Future<void> CheckMembers() {
    std::set<std::uint64_t> reached;
    std::optional<pb::MemberList> members;
    for (const Visit& visit : visits_) {
      const auto list =
          co_await AskMember<pb::MemberList>(visit.connection, "Cluster/MemberList", std::string());
      METASTORE_CO_CHECK(list);
      // The proxy lists itself, with no id, in place of the members.
      if (std::ranges::count(list->members(), 0U, &pb::MemberList::Member::id) == 0) {
        reached.insert(list->header().member());
        members = *list;
        continue;
      }
      Report("proxy",
             visit.address +
                 " is etcd's grpc-proxy. It answers heartbeats late, and does not pass a login on "
                 "when it renews a lease, so with passwords a current etcd ends every session",
             "list the members in the URL in place of the proxy");
    }
    if (!members || reached.size() + absent_ >= static_cast<std::size_t>(members->members_size())) {
      co_return absl::OkStatus();
    }
    for (const pb::MemberList::Member& member : members->members()) {
      if (reached.contains(member.id())) continue;
      diagnosis_.unchecked.push_back(
          fmt::format("the member {}: name its client address in the URL", Quote(member.name())));
    }
    co_return absl::OkStatus();
  }

  // Each member has answered a linearizable read since `revision`, so each has that revision. A
  // hash covers the history since the member's last compaction.
  Future<void> CheckReplicas() {
    if (visits_.size() < 2) co_return absl::OkStatus();
    pb::HashRequest request;
    request.set_revision(diagnosis_.revision);
    const std::string bytes = request.SerializeAsString();
    std::set<std::int64_t> compactions;
    std::set<std::uint32_t> hashes;
    std::vector<std::string> figures;
    for (const Visit& visit : visits_) {
      const auto hash =
          co_await AskMember<pb::HashReply>(visit.connection, "Maintenance/HashKV", bytes);
      METASTORE_CO_CHECK(hash);
      compactions.insert(hash->compact_revision());
      hashes.insert(hash->hash());
      figures.push_back(fmt::format("{:08x} at {}", hash->hash(), visit.address));
    }
    if (compactions.size() > 1) {
      co_return MakeError(Error::kUnavailable, "they are compacting; try again");
    }
    if (hashes.size() == 1) co_return absl::OkStatus();
    Report("replicas_differ",
           fmt::format("the members' data up to revision {} have different hashes: {}",
                       diagnosis_.revision, fmt::join(figures, ", ")),
           "remove the member that differs from the cluster, and add it again with an empty data "
           "folder. Until then, run no dump or migration");
    co_return absl::OkStatus();
  }

  Future<void> CheckLeases() {
    const auto is_affected = [](const Visit& visit) {
      return visit.status.version().empty() ||
             ChecksWholeLeases(ParseRelease(visit.status.version()));
    };
    const bool has_users = main_->has_role() || main_->logins() > 0;
    if (!has_users || std::ranges::none_of(visits_, is_affected)) co_return absl::OkStatus();

    // For each lease, how many keys it has, and one of them.
    std::map<std::int64_t, std::pair<std::int64_t, std::string>> leases;
    for (KeyWalk walk(main_->layout().Below("/")); !walk.done();) {
      // Values come too, since a current etcd leaves the leases out of a reply with only keys.
      const pb::Txn txn = NextRangeOf(walk, kKeysPerRequest);
      const auto reply = co_await main_->Transact(txn, Effect::kReads);
      METASTORE_CO_CHECK(reply);
      const pb::RangeReply& range = reply->replies(0).range();
      for (const pb::Pair& pair : range.pairs()) {
        if (pair.lease() != 0 && leases[pair.lease()].first++ == 0) {
          leases[pair.lease()].second = pair.key();
        }
      }
      if (range.more() && !range.pairs().empty()) {
        walk.ResumeAt(range.pairs().rbegin()->key() + '\0', range.count());
      } else {
        walk.FinishRange();
      }
    }
    for (const auto& [lease, keys] : leases) {
      if (keys.first < kCrowdedLease) continue;
      Report("crowded_lease",
             fmt::format("the lease {:x} has {} keys, such as {}. Unless its client is root, each "
                         "put on it checks the role against all of them, and stalls other clients",
                         lease, FormatCount(keys.first), Quote(keys.second)),
             "have that client spread its keys over leases, as this library does after release "
             "0.1.0, or let it log in as root");
    }
    co_return absl::OkStatus();
  }

  // etcd checks the role against both branches of a transaction. This one has no condition, so its
  // second branch never runs.
  Future<bool> MayWrite(std::string key) {
    pb::Txn txn;
    txn.add_otherwise()->mutable_remove()->set_key(std::move(key));
    const auto reply = co_await main_->Transact(txn, Effect::kReads);
    if (ErrorOf(reply) == Error::kPermissionDenied) co_return false;
    METASTORE_CO_CHECK(reply);
    co_return true;
  }

  Future<bool> LacksOnlyParent(std::string parent) {
    const Layout& layout = main_->layout();
    const auto own = co_await MayWrite(layout.Key(parent));
    METASTORE_CO_CHECK(own);
    if (*own) co_return false;
    co_return co_await MayWrite(layout.Below(parent) + "0");
  }

  // The counters show where sequential puts are made.
  Future<void> CheckRole() {
    if (!main_->has_role()) co_return absl::OkStatus();
    const std::string counters = main_->layout().CounterKey("/");
    pb::Txn txn;
    pb::Range& range = *txn.add_then()->mutable_range() = RangeOf(counters, EndOf(counters));
    range.set_keys_only(true);
    range.set_limit(kMostCountersTried);
    const auto reply = co_await main_->Transact(txn, Effect::kReads);
    METASTORE_CO_CHECK(reply);
    const pb::RangeReply& found = reply->replies(0).range();
    std::vector<std::string> parents;
    for (const pb::Pair& pair : found.pairs()) {
      const std::string parent = pair.key().substr(counters.size() - 1);
      if (parent == "/" || parents.size() == kMostParentsNamed) continue;
      const auto lacks = co_await LacksOnlyParent(parent);
      METASTORE_CO_CHECK(lacks);
      if (*lacks) parents.push_back(Quote(main_->layout().Key(parent)));
    }
    if (found.more()) {
      diagnosis_.unchecked.push_back(fmt::format("this login's role, past the first {} parents",
                                                 FormatCount(kMostCountersTried)));
    }
    if (parents.empty()) co_return absl::OkStatus();
    Report("role",
           fmt::format("this login may write below {}, but not that key itself. A sequential put "
                       "cannot create its parent there, and one of release 0.1.0 fails",
                       fmt::join(parents, ", ")),
           "grant the role that key too, with `etcdctl role grant-permission ROLE readwrite KEY`");
    co_return absl::OkStatus();
  }

  const std::shared_ptr<Connection> main_;
  std::vector<Visit> visits_;
  // Hosts of the URL that did not answer.
  std::size_t absent_ = 0;
  Diagnosis diagnosis_;
};

}  // namespace

Future<Diagnosis> DiagnoseMembers(std::shared_ptr<Connection> connection) {
  Examination examination(std::move(connection));
  co_return co_await examination.Run();
}

}  // namespace metastore::internal::etcd
