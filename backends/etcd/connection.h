// The way to an etcd cluster: one member at a time, and another when that one fails.
#pragma once

#include <etcd.pb.h>
#include <metastore/backend.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/etcd/layout.h"
#include "backends/grpc/client.h"

namespace metastore::internal::etcd {

namespace pb = wire::etcd;

// Whether a request may have changed something when its reply is lost.
enum class Effect { kReads, kWrites };

// The error for a call to the member at `address`. `opened` says that the cluster has accepted the
// session's credentials before.
absl::Status Explain(const rpc::Status& status, const std::string& address, Effect effect,
                     bool opened);

// Belongs to the loop. Its calls fail with the errors that Backend describes.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  explicit Connection(BackendContext context);

  EventLoop& loop() const { return *context_.loop; }
  const Log& log() const { return context_.log; }
  const Layout& layout() const { return layout_; }
  // The highest that a transaction's reply has shown.
  std::int64_t revision() const { return revision_; }

  // Finds a member that has a leader and accepts the credentials. It tries each once.
  Future<void> Open();
  // Waits out a search for another member. It fails once the session is over.
  Future<void> Usable();

  // `method` is "Service/Method". These fail with kUnavailable during a search.
  Future<std::string> Call(std::string method, std::string request, Effect effect);
  // `txn` has no compares of its own, so there is one reply for each of its operations.
  Future<pb::TxnReply> Transact(const pb::Txn& txn, Effect effect);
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
  // Cancels every call. `farewell`, unless it is empty, is a LeaseRef to revoke first.
  Future<void> Close(std::string farewell);

  // Runs `call` on the listener, from a task of its own.
  void Tell(std::function<void(BackendListener&)> call);

 private:
  struct Member {
    std::string address;
    std::string token;
    // Of its latest attempt in this search.
    absl::Status failure;
  };

  void Search();
  Future<void> Court(Member& member, std::uint64_t generation, Duration delay);
  void Adopt(Member& member);
  void GiveUpIfHopeless();
  void End(const absl::Status& why);
  void Release(const absl::Status& status);

  Future<void> LogIn(Member& member);
  // Renews the member's token as needed.
  Future<rpc::Reply> Send(Member& member, std::string method, std::string request, Effect effect,
                          std::optional<Duration> timeout);
  std::string ProbeRequest() const;

  BackendContext context_;
  Layout layout_;
  std::unique_ptr<rpc::Client> client_;
  std::vector<Member> members_;
  Member* current_ = nullptr;
  bool opened_ = false;
  bool searching_ = true;
  std::uint64_t generation_ = 0;
  std::int64_t revision_ = 0;
  absl::Status ended_;
  std::vector<Promise<void>> waiting_;
};

// What a request needs of its session. Coroutines take a copy, which keeps the connection alive.
struct Session {
  Session() = default;

  std::shared_ptr<Connection> connection;
  // 0 if the session is read-only.
  std::int64_t lease = 0;
  // Its member record has been created, so the session is over once that is gone.
  bool registered = false;
};

// etcd's default for --max-txn-ops.
inline constexpr std::size_t kMaxOperations = 128;

// Whether a request for several keys may have failed over just one of them, or over their number.
bool IsWorthSplitting(const absl::Status& error);

// Reads a reply, and gives `effect`'s kind of error for one that is malformed.
absl::Status Parse(const std::string& bytes, google::protobuf::MessageLite& reply, Effect effect);

}  // namespace metastore::internal::etcd
