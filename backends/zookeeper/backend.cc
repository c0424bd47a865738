// zk:// as a Backend. ZooKeeperSession keeps the connection; Reader, Writer and Scanner do the
// work.
#include "backends/zookeeper/backend.h"

#include <fmt/core.h>

#include <set>
#include <utility>

#include "backends/schemes.h"
#include "backends/zookeeper/access_lists.h"
#include "backends/zookeeper/acl_check.h"
#include "backends/zookeeper/count.h"
#include "backends/zookeeper/diagnosis.h"
#include "backends/zookeeper/quota.h"
#include "backends/zookeeper/reader.h"
#include "backends/zookeeper/record_limits.h"
#include "backends/zookeeper/scan.h"
#include "backends/zookeeper/session.h"
#include "backends/zookeeper/version.h"
#include "backends/zookeeper/writer.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal {
namespace zk {
namespace {

// The end of a session is one transaction that names all its ephemeral nodes. A server that has
// logged one of over 1 MiB cannot start again. This leaves room for the stamp.
constexpr std::size_t kMaxEphemeralBytes = 1'040'000;

using Readings = std::vector<Result<std::optional<Record>>>;

class ZooKeeperBackend final : public Backend,
                               public std::enable_shared_from_this<ZooKeeperBackend> {
 public:
  ZooKeeperBackend(BackendContext context, Resolver resolver)
      : context_(std::move(context)),
        chroot_(context_.url.path),
        session_(std::make_shared<ZooKeeperSession>(context_, std::move(resolver))),
        reader_(std::make_shared<Reader>(context_, session_)),
        lists_(std::make_unique<AccessLists>(*context_.loop, chroot_, *session_)),
        writer_(context_, chroot_, *session_, *reader_) {}

  ~ZooKeeperBackend() override {
    // They hold sockets and timers, so they end on the loop, even if Close was never called.
    context_.loop->Post([session = std::move(session_), reader = std::move(reader_),
                         lists = std::move(lists_)] { Shut(*session, *reader).Detach(); });
  }
  ZooKeeperBackend(const ZooKeeperBackend&) = delete;
  ZooKeeperBackend& operator=(const ZooKeeperBackend&) = delete;

  Future<SessionInfo> Connect() override {
    Future<void> starting = session_->Start(Hooks());
    const absl::Status started = co_await starting;
    METASTORE_CO_CHECK(started);
    reader_->Start();
    const absl::Status admitted = co_await CheckPassword();
    METASTORE_CO_CHECK(admitted);
    announced_ = true;

    SessionInfo info;
    info.id = session_->id();
    info.timeout = session_->assured_timeout();
    // With fewer and larger batches, client and server take turns to be idle.
    info.traits.max_batch_operations = 256;
    info.traits.max_batches_in_flight = 4;
    info.traits.max_ephemeral_bytes = kMaxEphemeralBytes;
    info.traits.ephemeral_overhead += chroot_.size();
    info.traits.access_lists = true;
    info.traits.null_values = true;
    info.traits.nested_roots = true;
    info.traits.ordered_revisions = true;
    info.traits.hides_changes = true;
    info.traits.max_sequence = kEndOfSequence;
    info.traits.steps_sequences = true;
    info.traits.sequence_guards = true;
    info.traits.children_draw_numbers = true;
    info.traits.transactions = true;
    info.traits.pings = true;
    co_return info;
  }

  Future<void> Heartbeat() override {
    const auto connection = session_->connection();
    return connection.ok() ? (*connection)->Barrier() : Future<void>::Ready(connection.status());
  }

  // Any request keeps the session alive. This read has a small reply, and may be denied.
  Future<void> Ping() override {
    const auto connection = session_->connection();
    METASTORE_CO_CHECK(connection);
    const std::string root = "/";
    const auto reply = co_await (*connection)->ReadAcl(root);
    METASTORE_CO_CHECK(reply);
    co_return IsAboutSession(reply->code) ? ToStatus(reply->code, root) : absl::OkStatus();
  }

  Future<Readings> Get(std::vector<std::string> paths, bool fresh) override {
    return GetBelow(chroot_, std::move(paths), fresh);
  }
  Future<Readings> GetFromTop(std::vector<std::string> paths) override {
    return GetBelow(top_, std::move(paths), true);
  }

  Future<std::vector<std::string>> Children(std::string path, bool fresh) override {
    if (chroot_.IsSystem(path)) co_return std::vector<std::string>();
    std::vector<std::string> server_paths = {chroot_.ToServer(path)};
    const Query query =
        reader_->Watches(server_paths[0]) ? Query::kWatchedChildren : Query::kChildren;
    auto nodes = co_await reader_->Read(query, std::move(server_paths), fresh);
    METASTORE_CO_CHECK(nodes);
    Node& node = nodes->front();
    if (node.code != Code::kOk && node.code != Code::kNoNode) co_return ToStatus(node.code, path);
    if (path == "/" || path == kPrivateRoot) {
      std::erase_if(node.children,
                    [&](const std::string& name) { return chroot_.Hides(JoinPath(path, name)); });
    }
    co_return std::move(node.children);
  }

  Future<std::vector<Result<Written>>> Apply(std::vector<Write> writes) override {
    return writer_.Apply(std::move(writes));
  }
  Future<std::vector<Result<Written>>> ApplyInPlace(std::vector<const Write*> writes) override {
    return writer_.ApplyInPlace(std::move(writes));
  }

  Future<std::vector<Result<std::vector<Written>>>> Commit(std::vector<WriteSet> sets) override {
    return writer_.Apply(std::move(sets));
  }

  Future<void> Scan(std::string path, ScanOptions options, PageHandler handler) override {
    Scanner scanner(*context_.loop, chroot_, *session_, *reader_, options);
    Future<void> scanning = scanner.Run(std::move(path), std::move(handler));
    co_return co_await scanning;
  }

  Future<void> Watch(std::string path) override {
    if (chroot_.IsSystem(path)) return Succeeded();
    return reader_->Watch(chroot_.ToServer(path));
  }
  void Unwatch(std::string path) override { reader_->Unwatch(chroot_.ToServer(path)); }
  Future<void> FlushWatches() override { return reader_->FlushWatches(); }

  Future<std::int64_t> NextSequence(std::string parent) override {
    return writer_.NextSequence(std::move(parent));
  }
  Future<void> AdvanceSequence(std::string parent, std::int64_t next) override {
    return writer_.AdvanceSequence(std::move(parent), next);
  }

  Future<std::int64_t> Count(std::vector<std::string> skip) override {
    std::set<std::string> subtrees = {chroot_.ToServer(kPrivateRoot)};
    if (chroot_.IsSystem(kSystemPath)) subtrees.emplace(kSystemPath);
    for (const std::string& path : skip) {
      if (path == "/") return Future<std::int64_t>::Ready(0);
      if (!path.starts_with('/') || IsPrivate(path) || chroot_.IsSystem(path)) continue;
      subtrees.insert(chroot_.ToServer(path));
    }
    return CountNodes(*reader_, chroot_.ToServer("/"), std::move(subtrees));
  }

  Future<std::vector<std::string>> Restricted(std::vector<std::string> paths) override {
    AclCheck check(*context_.loop, *session_);
    const auto restricted = co_await check.AreRestricted(chroot_.ToServer(paths));
    METASTORE_CO_CHECK(restricted);
    std::vector<std::string> found;
    for (std::size_t i = 0; i < paths.size(); ++i) {
      if ((*restricted)[i]) found.push_back(std::move(paths[i]));
    }
    co_return found;
  }

  Future<void> CheckRoom(std::uint64_t records, std::uint64_t bytes) override {
    const auto quota = co_await FindQuota(*reader_, chroot_.ToServer("/"));
    METASTORE_CO_CHECK(quota);
    if (!*quota || (*quota)->Admits(records, bytes)) co_return absl::OkStatus();
    co_return MakeError(
        Error::kOverloaded,
        fmt::format("{} more records with up to {} bytes would exceed {}", FormatCount(records),
                    FormatCount(bytes), (*quota)->Describe()));
  }

  Future<std::vector<absl::Status>> CheckRecords(std::vector<RecordSize> records) override {
    return zk::CheckRecords(*session_, chroot_, std::move(records));
  }
  Future<std::vector<Result<AccessList>>> GetAccessLists(std::vector<std::string> paths) override {
    return lists_->Get(std::move(paths));
  }
  Future<std::vector<absl::Status>> SetAccessLists(std::vector<AccessChange> changes) override {
    return lists_->Set(std::move(changes));
  }

  Future<std::string> ServerVersion() override {
    const auto connection = session_->connection();
    if (!connection.ok()) return Future<std::string>::Ready(connection.status());
    return AskServerVersion(context_.loop, (*connection)->endpoint());
  }

  Future<Diagnosis> Diagnose() override { return DiagnoseServers(context_, session_, reader_); }

  Future<void> Close() override {
    lists_->Rest();
    return Shut(*session_, *reader_);
  }

 private:
  static Future<void> Shut(ZooKeeperSession& session, Reader& reader) {
    reader.Stop(MakeError(Error::kSessionLost, "the ZooKeeper session is closed"));
    return session.Close();
  }

  ZooKeeperSession::Hooks Hooks() {
    ZooKeeperSession::Hooks hooks;
    hooks.disconnected = [weak = weak_from_this()](const absl::Status& cause) {
      if (const auto listener = OnConnectionChanged(weak))
        listener->OnDisconnected(MessageOf(cause));
    };
    hooks.reconnected = [weak = weak_from_this()] {
      if (const auto listener = OnConnectionChanged(weak)) listener->OnReconnected();
    };
    hooks.expired = [weak = weak_from_this()](const absl::Status& cause) {
      if (const auto self = weak.lock()) self->reader_->Stop(self->session_->connection().status());
      if (const auto listener = OnConnectionChanged(weak)) listener->OnExpired(MessageOf(cause));
    };
    hooks.timeout_changed = [weak = weak_from_this()](Duration timeout, Time sent) {
      const auto self = weak.lock();
      const auto listener = self && self->announced_ ? self->context_.listener.lock() : nullptr;
      if (listener) listener->OnTimeoutChanged(timeout, sent);
    };
    return hooks;
  }

  // Tells the reader, and gives the listener if that is to be told too.
  static std::shared_ptr<BackendListener> OnConnectionChanged(
      const std::weak_ptr<ZooKeeperBackend>& weak) {
    const auto self = weak.lock();
    if (!self) return nullptr;
    self->reader_->OnConnectionChanged();
    return self->announced_ ? self->context_.listener.lock() : nullptr;
  }

  // The server accepts any password, and just takes the client for someone else. So ask what that
  // someone may do with the store's own records, or with its root if it has none yet.
  Future<void> CheckPassword() {
    const std::string& username = session_->access().username;
    if (username.empty()) co_return absl::OkStatus();
    for (const std::string_view path : {kPrivateRoot, std::string_view("/")}) {
      const auto connection = session_->connection();
      METASTORE_CO_CHECK(connection);
      const std::string server_path = chroot_.ToServer(path);
      const auto reply = co_await (*connection)->ReadAcl(server_path);
      METASTORE_CO_CHECK(reply);
      if (reply->code == Code::kNoNode) continue;
      if (reply->code != Code::kNoAuth && !ShowsWrongPassword(reply->acl, username)) {
        co_return ToStatus(reply->code, path);
      }
      co_return MakeError(Error::kUnauthenticated,
                          fmt::format("wrong ZooKeeper username or password: the ACL of {} does "
                                      "not admit {} with this password",
                                      Quote(server_path), Quote(username)));
    }
    co_return absl::OkStatus();
  }

  Future<Readings> GetBelow(const Chroot& root, std::vector<std::string> paths, bool fresh) {
    auto nodes = co_await reader_->Read(Query::kData, root.ToServer(paths), fresh);
    METASTORE_CO_CHECK(nodes);
    Readings readings;
    readings.reserve(paths.size());
    for (std::size_t i = 0; i < paths.size(); ++i) {
      Node& node = (*nodes)[i];
      if (root.IsSystem(paths[i])) node.code = Code::kNoNode;
      readings.push_back(ToRecord(paths[i], node));
    }
    co_return readings;
  }

  Result<std::optional<Record>> ToRecord(std::string_view path, Node& node) const {
    if (node.code == Code::kNoNode) return std::optional<Record>();
    if (node.code != Code::kOk) return ToStatus(node.code, path);
    return std::optional(Record{std::move(node.data), ToStat(node.stat, session_->id())});
  }

  const BackendContext context_;
  const Chroot chroot_;
  const Chroot top_ = Chroot("");
  std::shared_ptr<ZooKeeperSession> session_;
  std::shared_ptr<Reader> reader_;
  std::unique_ptr<AccessLists> lists_;
  Writer writer_;
  // Connect has succeeded.
  bool announced_ = false;
};

absl::Status Normalize(Url& url) {
  const auto invalid = [](std::string_view why) { return MakeError(Error::kInvalidArgument, why); };
  if (url.path.size() > kMaxChrootBytes) {
    return invalid(fmt::format("the chroot is over {} bytes", FormatCount(kMaxChrootBytes)));
  }
  if (Chroot("").IsSystem(url.path)) {
    return invalid("\"/zookeeper\" belongs to ZooKeeper; choose another chroot");
  }
  // A parameter that has its default is left out.
  for (const auto& [name, usual] :
       {std::pair(kFollowParameter, "true"), std::pair(kTlsParameter, "false")}) {
    const auto given = url.parameters.find(name);
    if (given == url.parameters.end()) continue;
    given->second = ToLower(given->second);
    if (given->second != "true" && given->second != "false") {
      return invalid(fmt::format("{} must be true or false", name));
    }
    if (given->second == usual) url.parameters.erase(given);
  }
  return absl::OkStatus();
}

}  // namespace

std::shared_ptr<Backend> MakeBackend(BackendContext context, Resolver resolver) {
  return std::make_shared<ZooKeeperBackend>(std::move(context), std::move(resolver));
}

}  // namespace zk

Scheme ZooKeeperScheme() {
  Scheme scheme;
  scheme.name = "zk";
  scheme.default_port = 2181;
  scheme.parameters = {zk::kFollowParameter, zk::kTlsParameter};
  scheme.normalize = zk::Normalize;
  scheme.make = [](BackendContext context) { return zk::MakeBackend(std::move(context)); };
  return scheme;
}

}  // namespace metastore::internal
