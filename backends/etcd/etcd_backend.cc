// The etcd:// backend. A session is a lease.

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <memory>
#include <utility>

#include "backends/etcd/connection.h"
#include "backends/etcd/diagnosis.h"
#include "backends/etcd/leases.h"
#include "backends/etcd/other_counters.h"
#include "backends/etcd/reads.h"
#include "backends/etcd/record_limits.h"
#include "backends/etcd/room.h"
#include "backends/etcd/scan.h"
#include "backends/etcd/transactions.h"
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
    session_.leases = std::make_shared<Leases>(connection_);
  }

  Future<SessionInfo> Connect() override {
    const auto self = shared_from_this();
    absl::Status status = co_await connection_->Open();
    METASTORE_CO_CHECK(status);
    if (!read_only_) status = co_await StartWriting();
    METASTORE_CO_CHECK(status);
    renewed_at_ = connection_->loop().Now();

    SessionInfo info;
    // Leases are positive, so no record can seem to be of a session that has none.
    info.id = session_.lease != 0 ? static_cast<SessionId>(session_.lease)
                                  : connection_->loop().Random() | SessionId{1} << 63;
    info.timeout = timeout_;
    info.cluster = connection_->history().ClusterName();
    info.full = full_;
    info.traits.transactions = true;
    info.traits.absence_guards = true;
    info.traits.sequence_guards = true;
    info.traits.nested_roots = true;
    info.traits.ordered_revisions = true;
    // A watch of "/" leaves out the root's own value, and keys that do not start with a slash.
    info.traits.hides_changes = true;
    info.traits.max_sequence = kEndOfSequence;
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
    const Time sent = connection_->loop().Now();
    auto bounded = WithDeadline(connection_->loop(), Renew(), sent + patience,
                                MakeError(Error::kTimeout, "no heartbeat"));
    const absl::Status renewed = co_await bounded;
    missed_heartbeat_ = ErrorOf(renewed) == Error::kTimeout;
    if (renewed.ok()) {
      renewed_at_ = sent;
      proxy_renews_ = connection_->logs_in_through_proxy();
      watches_->CheckStream();
    }
    if (IsRefusedForGood(renewed)) co_return connection_->Expire(MessageOf(renewed));
    if (!missed_heartbeat_) co_return renewed;

    std::string silence =
        fmt::format("etcd answered no heartbeat within {}", FormatDuration(patience));
    if (connection_->logs_in_through_proxy() && !proxy_renews_) {
      silence += "; its grpc-proxy passes no login on when it renews a lease, so list the members";
      if (IsHalfSpent()) {
        connection_->log().Warn(silence);
        co_return connection_->Expire(silence);
      }
    }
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
    auto applying =
        full_.ok() ? etcd::Apply(session_, std::move(writes)) : ApplyToFullStore(std::move(writes));
    auto results = co_await applying;
    if (results.ok() && !session_.registered) {
      session_.registered = std::ranges::any_of(*results, &Result<Written>::ok);
    }
    co_return std::move(results);
  }

  Future<std::vector<Result<std::vector<Written>>>> Commit(std::vector<WriteSet> sets) override {
    return CommitSets(session_, std::move(sets));
  }

  Future<void> Scan(std::string path, ScanOptions options, PageHandler handler) override {
    return etcd::Scan(session_, std::move(path), options, std::move(handler));
  }

  Future<std::vector<Result<std::optional<Record>>>> GetFromTop(
      std::vector<std::string> paths) override {
    return GetKeys(session_, std::move(paths));
  }

  Future<std::int64_t> Count(std::vector<std::string> skip) override {
    return etcd::Count(session_, std::move(skip));
  }

  Future<void> CheckRoom(std::uint64_t records, std::uint64_t bytes) override {
    if (!full_.ok()) return Future<void>::Ready(full_);
    return etcd::CheckRoom(connection_, records, bytes);
  }

  Future<std::vector<absl::Status>> CheckRecords(std::vector<RecordSize> records) override {
    return etcd::CheckRecords(session_, std::move(records));
  }

  Future<std::string> ServerVersion() override { return etcd::ServerVersion(connection_); }
  Future<Diagnosis> Diagnose() override { return DiagnoseMembers(connection_); }

  Future<void> Watch(std::string path) override { return watches_->Watch(path); }
  void Unwatch(std::string path) override { watches_->Unwatch(path); }

  Future<void> FlushWatches() override {
    const auto self = shared_from_this();
    if (watches_->empty()) co_return absl::OkStatus();
    if (session_.lease == 0) co_return co_await ResyncWatches();
    const std::vector<Write> mark(1, Write::Put(std::string(kFlushPath), ""));
    auto marking = etcd::Apply(session_, mark);
    const auto marked = co_await marking;
    METASTORE_CO_CHECK(marked);
    const Result<Written>& written = marked->front();
    if (ErrorOf(written) == Error::kOverloaded) co_return co_await ResyncWatches();
    // Whether the mark landed matters to no one.
    if (ErrorOf(written) == Error::kOutcomeUnknown) {
      co_return MakeError(Error::kUnavailable, MessageOf(written.status()));
    }
    METASTORE_CO_CHECK(written);
    co_return co_await watches_->CatchUp(written->stat.revision);
  }

  Future<std::int64_t> NextSequence(std::string parent) override {
    return NextSequenceOfAnyRoot(session_, std::move(parent));
  }

  Future<void> AdvanceSequence(std::string parent, std::int64_t next) override {
    if (!full_.ok()) return Future<void>::Ready(full_);
    return etcd::AdvanceSequence(session_, std::move(parent), next);
  }

  Future<void> Close() override { return connection_->Close(session_.leases->Refs()); }

 private:
  // Takes a lease, or prepares to delete without one if the store is full.
  Future<void> StartWriting() {
    full_ = connection_->history().CheckRevisionsLeft();
    if (full_.ok()) {
      const auto granted = co_await session_.leases->Open(timeout_);
      if (granted.ok()) {
        session_.lease = session_.leases->own();
        timeout_ = *granted;
      }
      if (!IsOverQuota(granted.status())) co_return granted.status();
      full_ = granted.status();
    }
    const std::vector<std::string> path(1, std::string(kMigrationFlagPath));
    const auto flags = co_await etcd::Get(session_, path);
    METASTORE_CO_CHECK(flags);
    const auto& flag = flags->front();
    METASTORE_CO_CHECK(flag);
    session_.flag_revision = *flag ? (*flag)->stat.revision : 0;
    co_return absl::OkStatus();
  }

  Future<void> Renew() {
    const auto self = shared_from_this();
    if (session_.lease != 0) {
      const Time sent = connection_->loop().Now();
      const auto granted = co_await session_.leases->Renew();
      METASTORE_CO_CHECK(granted);
      if (std::exchange(timeout_, *granted) != *granted) {
        connection_->Tell([timeout = *granted, sent](BackendListener& listener) {
          listener.OnTimeoutChanged(timeout, sent);
        });
      }
    }
    // A leader renews leases without asking its peers, even after they have deposed it.
    co_return co_await connection_->Probe();
  }

  bool IsHalfSpent() const { return connection_->loop().Now() - renewed_at_ > timeout_ / 2; }

  // Ending the session names the cause, and the next one reads the credentials again. A role gets
  // some time, since an operator edits it by taking a permission away and granting another.
  bool IsRefusedForGood(const absl::Status& renewal) const {
    return ErrorOf(renewal) == Error::kUnauthenticated ||
           (ErrorOf(renewal) == Error::kPermissionDenied && IsHalfSpent());
  }

  // Puts fail with `full_`, and deletes go ahead.
  Future<std::vector<Result<Written>>> ApplyToFullStore(std::vector<Write> writes) {
    const auto self = shared_from_this();
    std::vector<Write> deletes;
    std::ranges::copy_if(writes, std::back_inserter(deletes), &Write::remove);
    auto deleted = co_await etcd::Apply(session_, std::move(deletes));
    METASTORE_CO_CHECK(deleted);
    std::vector<Result<Written>> results(writes.size(), full_);
    auto next = deleted->begin();
    for (std::size_t i = 0; i < writes.size(); ++i) {
      if (writes[i].remove) results[i] = std::move(*next++);
    }
    co_return std::move(results);
  }

  // Covers what a flush would have waited for, where nothing can be written to mark the place.
  Future<void> ResyncWatches() {
    watches_->ResyncAll();
    return Sleep(connection_->loop(), Duration::zero());
  }

  Duration timeout_;
  const bool read_only_;
  const std::shared_ptr<Connection> connection_;
  const std::shared_ptr<Watches> watches_;
  SessionContext session_;
  // As SessionInfo::full.
  absl::Status full_;
  // When the last heartbeat that was answered was sent.
  Time renewed_at_;
  // A proxy has renewed the lease for a user with a password, as only older releases let it.
  bool proxy_renews_ = false;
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
