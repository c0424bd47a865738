// The way to an etcd cluster: one member at a time, and another when that one fails.
#pragma once

#include <etcd.pb.h>
#include <metastore/backend.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "backends/etcd/errors.h"
#include "backends/etcd/history.h"
#include "backends/etcd/layout.h"
#include "backends/grpc/client.h"
#include "core/async.h"
#include "core/wait_list.h"

namespace metastore::internal::etcd {

inline constexpr std::string_view kKeepAliveMethod = "Lease/LeaseKeepAlive";

// Belongs to the loop. Its calls fail with the errors that Backend describes.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  explicit Connection(BackendContext context);

  const BackendContext& context() const { return context_; }
  EventLoop& loop() const { return *context_.loop; }
  const Log& log() const { return context_.log; }
  const Layout& layout() const { return layout_; }
  History& history() { return history_; }
  // Ancestors of written keys that the user's role does not let it read.
  std::set<std::string>& hidden_ancestors() { return hidden_ancestors_; }
  // Of the member in use.
  const HostPort& host() const { return current_->host; }
  bool uses_tls() const;
  // Whether etcd may be checking a role on each key, which it does for every user but root.
  bool has_role() const;
  bool logs_in_through_proxy() const { return current_->is_proxy && !current_->token.empty(); }
  // How often it has been given a token.
  std::uint64_t logins() const { return logins_; }

  // Finds a member that has a leader and accepts the credentials. It tries each once.
  Future<void> Open();
  // Waits out a search for another member. It fails once the session is over.
  Future<void> Usable();

  // `method` is "Service/Method". These fail with kUnavailable during a search.
  Future<std::string> Call(std::string method, std::string request, Effect effect);
  // There is one reply for each operation of the branch that ran.
  Future<pb::TxnReply> Transact(const pb::Txn& txn, Effect effect);
  // As Transact, for a transaction with puts. A full store gives kOverloaded, unless this very
  // transaction may be the one that filled it.
  Future<pb::TxnReply> TransactPuts(pb::Txn txn);
  // Succeeds if a quorum answers. It also renews a stale token.
  Future<void> Probe();
  // Only while usable.
  rpc::Stream OpenStream(std::string_view method);

  // Changes whenever a search starts or ends.
  std::uint64_t generation() const { return generation_; }
  // Starts a search, unless there has been one since `generation`.
  void Suspect(std::uint64_t generation, const std::string& cause);
  // Tells the listener, once, that the session is over. Returns the error for its calls.
  absl::Status Expire(const std::string& cause);
  // Cancels every call. `farewells` are LeaseRefs to revoke first, the session's own in front.
  Future<void> Close(std::vector<std::string> farewells);

  // Runs `call` on the listener, from a task of its own.
  void Tell(std::function<void(BackendListener&)> call);

 private:
  struct Member {
    HostPort host;
    std::string address;
    std::string token;
    bool is_proxy = false;
    // Of its latest attempt in this search.
    absl::Status failure;
  };

  void Search();
  Background TryMember(Member& member, std::uint64_t generation, Duration delay);
  Future<void> Examine(Member& member);
  void Adopt(Member& member);
  void GiveUpIfHopeless();
  void End(const absl::Status& why);
  void Release(const absl::Status& status);

  // Fails as a put would fail for want of space or of revisions. It changes nothing.
  Future<void> CheckTakesPuts();
  Future<void> Revoke(std::vector<std::string> leases);
  Future<void> LogIn(Member& member);
  // Renews the member's token as needed.
  Future<rpc::Reply> Send(Member& member, std::string method, std::string request, Effect effect,
                          std::optional<Duration> timeout);
  pb::Txn ProbeRequest() const;

  BackendContext context_;
  Layout layout_;
  std::unique_ptr<rpc::Client> client_;
  std::vector<Member> members_;
  Member* current_ = nullptr;
  bool opened_ = false;
  bool searching_ = true;
  std::uint64_t generation_ = 0;
  std::uint64_t logins_ = 0;
  History history_;
  std::set<std::string> hidden_ancestors_;
  // The last word on the quota was that it is exceeded.
  bool over_quota_ = false;
  absl::Status ended_;
  WaitList<> waiting_;
};

class Leases;

// What a request needs of its session. Coroutines take a copy, which keeps the connection alive.
struct SessionContext {
  SessionContext() = default;

  std::shared_ptr<Connection> connection;
  std::shared_ptr<Leases> leases;
  // The session's own. 0 if it is read-only, or began on a full store.
  std::int64_t lease = 0;
  // If it began on a full store: the migration flag's revision then, or 0 if there was no flag.
  std::optional<std::int64_t> flag_revision;
  // Its member record has been created, so the session is over once that is gone.
  bool registered = false;
};

// etcd's default for --max-txn-ops.
inline constexpr std::size_t kMaxOperations = 128;

}  // namespace metastore::internal::etcd
