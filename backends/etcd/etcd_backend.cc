// The etcd:// backend. A session is a lease.

#include <fmt/core.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "backends/etcd/connection.h"
#include "backends/etcd/reads.h"
#include "backends/etcd/watches.h"
#include "backends/etcd/writes.h"
#include "backends/schemes.h"
#include "core/async.h"
#include "core/text.h"

namespace metastore::internal {
namespace etcd {
namespace {

class EtcdBackend : public Backend, public std::enable_shared_from_this<EtcdBackend> {
 public:
  explicit EtcdBackend(BackendContext context)
      : timeout_(context.session_timeout),
        read_only_(context.read_only),
        connection_(std::make_shared<Connection>(std::move(context))),
        watches_(std::make_shared<Watches>(connection_)) {
    session_.connection = connection_;
  }

  Future<SessionInfo> Connect() override {
    const auto self = shared_from_this();
    const absl::Status opened = co_await connection_->Open();
    METASTORE_CO_CHECK(opened);
    SessionInfo info;
    if (read_only_) {
      // Leases are positive, so no record can seem to be this session's.
      info.id = connection_->loop().Random() | SessionId{1} << 63;
    } else {
      const absl::Status granted = co_await GrantLease();
      METASTORE_CO_CHECK(granted);
      info.id = static_cast<SessionId>(session_.lease);
    }
    info.timeout = timeout_;
    co_return info;
  }

  Future<void> Heartbeat() override {
    const auto self = shared_from_this();
    const absl::Status usable = co_await connection_->Usable();
    METASTORE_CO_CHECK(usable);
    // A quarter of the session leaves time to try another member. After a miss the whole cluster
    // may be slow, and a late answer is better than none.
    const Duration patience = missed_heartbeat_ ? timeout_ / 2 : timeout_ / 4;
    const std::uint64_t generation = connection_->generation();
    const std::string silence =
        fmt::format("etcd answered no heartbeat within {}", FormatDuration(patience));
    auto bounded = WithDeadline(connection_->loop(), Renew(), connection_->loop().Now() + patience,
                                MakeError(Error::kTimeout, silence));
    const absl::Status renewed = co_await bounded;
    missed_heartbeat_ = ErrorOf(renewed) == Error::kTimeout;
    // The store's next session reads the credentials again.
    if (ErrorOf(renewed) == Error::kUnauthenticated) {
      co_return connection_->Expire(MessageOf(renewed));
    }
    if (!missed_heartbeat_) co_return renewed;
    connection_->Suspect(generation, silence);
    co_return MakeError(Error::kUnavailable, silence);
  }

  Future<std::vector<Result<std::optional<Record>>>> Get(std::vector<std::string> paths,
                                                         bool /*fresh*/) override {
    return etcd::Get(session_, std::move(paths));
  }

  Future<std::vector<std::string>> Children(std::string path, bool /*fresh*/) override {
    return etcd::Children(session_, std::move(path));
  }

  Future<std::vector<Result<Written>>> Apply(std::vector<Write> writes) override {
    const auto self = shared_from_this();
    auto applying = etcd::Apply(session_, std::move(writes));
    auto results = co_await applying;
    if (results.ok() && !session_.registered) {
      session_.registered = std::ranges::any_of(*results, &Result<Written>::ok);
    }
    co_return std::move(results);
  }

  Future<void> Scan(std::string path, ScanOptions /*options*/, PageHandler handler) override {
    return etcd::Scan(session_, std::move(path), std::move(handler));
  }

  Future<void> Watch(std::string path) override { return watches_->Watch(path); }
  void Unwatch(std::string path) override { watches_->Unwatch(path); }

  Future<void> FlushWatches() override {
    const auto self = shared_from_this();
    if (watches_->empty()) co_return absl::OkStatus();
    if (read_only_) {
      watches_->ResyncAll();
      co_return co_await Sleep(connection_->loop(), Duration::zero());
    }
    const std::vector<Write> mark(1, Write::Put(std::string(kFlushPath), ""));
    auto marking = etcd::Apply(session_, mark);
    const auto marked = co_await marking;
    METASTORE_CO_CHECK(marked);
    const Result<Written>& written = marked->front();
    // Whether the mark landed matters to no one.
    if (ErrorOf(written) == Error::kOutcomeUnknown) {
      co_return MakeError(Error::kUnavailable, MessageOf(written.status()));
    }
    METASTORE_CO_CHECK(written);
    co_return co_await watches_->CatchUp(written->stat.revision);
  }

  Future<std::int64_t> NextSequence(std::string parent) override {
    auto reading = ReadSequence(session_, std::move(parent));
    const auto sequence = co_await reading;
    METASTORE_CO_CHECK(sequence);
    co_return sequence->next;
  }

  Future<void> AdvanceSequence(std::string parent, std::int64_t next) override {
    return etcd::AdvanceSequence(session_, std::move(parent), next);
  }

  Future<void> Close() override { return connection_->Close(LeaseRef()); }

 private:
  // Empty if there is no lease.
  std::string LeaseRef() const {
    pb::LeaseRef lease;
    lease.set_id(session_.lease);
    return lease.SerializeAsString();
  }

  // Repeating either call is harmless: a lease that nobody learns of holds nothing, and runs out.
  Future<pb::LeaseReply> CallLease(std::string method, std::string request) {
    auto call = connection_->Call(std::move(method), std::move(request), Effect::kReads);
    const auto bytes = co_await call;
    METASTORE_CO_CHECK(bytes);
    pb::LeaseReply reply;
    const absl::Status parsed = Parse(*bytes, reply, Effect::kReads);
    METASTORE_CO_CHECK(parsed);
    if (reply.id() == 0) co_return MakeError(Error::kUnavailable, "etcd's reply named no lease");
    co_return std::move(reply);
  }

  Future<void> GrantLease() {
    pb::GrantRequest request;
    request.set_seconds(std::chrono::ceil<std::chrono::seconds>(timeout_).count());
    auto call = CallLease("Lease/LeaseGrant", request.SerializeAsString());
    const auto lease = co_await call;
    METASTORE_CO_CHECK(lease);
    session_.lease = lease->id();
    timeout_ = std::chrono::seconds(lease->seconds());
    co_return absl::OkStatus();
  }

  Future<void> Renew() {
    const auto self = shared_from_this();
    if (!read_only_) {
      auto call = CallLease("Lease/LeaseKeepAlive", LeaseRef());
      const auto lease = co_await call;
      METASTORE_CO_CHECK(lease);
      if (lease->seconds() <= 0) co_return connection_->Expire("etcd has expired the lease");
    }
    // A leader renews leases without asking its peers, even after they have deposed it.
    co_return co_await connection_->Probe();
  }

  Duration timeout_;
  const bool read_only_;
  const std::shared_ptr<Connection> connection_;
  const std::shared_ptr<Watches> watches_;
  Session session_;
  bool missed_heartbeat_ = false;
};

}  // namespace
}  // namespace etcd

Scheme EtcdScheme() {
  Scheme scheme;
  scheme.name = "etcd";
  scheme.default_port = 2379;
  scheme.parameters = {"tls"};
  scheme.normalize = rpc::NormalizeTls;
  scheme.make = [](BackendContext context) -> std::shared_ptr<Backend> {
    return std::make_shared<etcd::EtcdBackend>(std::move(context));
  };
  return scheme;
}

}  // namespace metastore::internal
