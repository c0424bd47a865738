// Finds the leader of each shard of one namespace, and carries calls to it.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/grpc/client.h"
#include "backends/oxia/protocol.h"
#include "core/async.h"

namespace metastore::internal::oxia {

struct Shard {
  std::int64_t id = 0;
  HashRange hashes;
  // Where calls go: the `assigned` leader, or one that a server hinted at since.
  std::string leader;
  std::string assigned;
  // `leader` has committed a write of ours since calls last went anywhere else, so it has all that
  // we wrote. A server that is cut off can send an old table, which names a deposed leader.
  bool proven = false;
  // Grows whenever `proven` is put in doubt, so that a commit from before then proves nothing.
  std::uint64_t doubts = 0;
  // Our session there. The halves of a split inherit it.
  std::optional<std::int64_t> session;
  // Since the last doubt, `leader` was found to have that session and all that we heard of. A
  // server that was wiped or replaced has the same shard ids, and gives out the same session ids.
  bool confirmed = false;
  // The last batch of notifications from it.
  struct Heard {
    std::int64_t offset = 0;
    std::uint64_t timestamp_ms = 0;
    Time arrived;
  };
  std::optional<Heard> heard;
  // A split has replaced it.
  bool retired = false;
  // Write streams to `leader` that have no request in flight.
  std::vector<rpc::Stream> idle_streams;
};

using ShardPtr = std::shared_ptr<Shard>;

struct AskOptions {
  // Succeed only if the server also commits an empty write. A leader that is cut off and deposed
  // does not know it, and goes on answering reads and heartbeats; it cannot commit.
  bool prove_leadership = false;
  // Go ahead even after Stop or End, and unconfirmed.
  bool closing = false;
  // Go ahead unconfirmed: this call is part of the confirmation.
  bool confirming = false;
  std::optional<Duration> timeout = std::nullopt;
  // Send it to a new leader only if the old one surely refused it.
  bool once = false;
};

// Calls follow leader hints, but do not wait out an election: they fail with kUnavailable. After
// Stop they fail with kSessionLost. Everything belongs to the loop.
class Router : public std::enable_shared_from_this<Router> {
 public:
  explicit Router(BackendContext context);

  const BackendContext& context() const { return context_; }
  EventLoop& loop() const { return *context_.loop; }

  // Completes with the first table of shards, and follows it from then on.
  Future<void> Connect();

  // In the order of their hashes, which they cover.
  const std::vector<ShardPtr>& shards() const { return shards_; }
  // The place in shards() of the one that holds `key`.
  std::size_t IndexOf(std::string_view key) const { return IndexOf(HashOf(key)); }
  std::size_t IndexOf(std::uint32_t hash) const;
  // Whether the server predates Oxia 0.15.
  bool legacy() const { return legacy_; }

  // The session is open. From now on, a call to a shard that is not confirmed waits for `check`.
  void ConfirmWith(std::function<Future<void>(ShardPtr)> check) { check_ = std::move(check); }
  // Ends the session and tells the store why. Gives the kSessionLost that calls now fail with.
  absl::Status End(std::string_view cause);

  // A call that is safe to repeat. The messages of a streamed reply come as one. A "Read" or
  // "List" proves leadership, whatever `options` say, while the shard is not proven.
  Future<std::string> Ask(ShardPtr shard, std::string_view method, std::string request,
                          AskOptions options);
  // Sends a WriteRequest. It is sent again only if the server surely turned it away.
  //   kOutcomeUnknown: it left, and was not answered.
  Future<std::string> Write(ShardPtr shard, std::string request);
  // An empty write. Once it is done, reads see every entry that was committed before it.
  Future<void> Barrier(ShardPtr shard);
  // Comes before a streamed read: a Barrier, if `fresh` or if the shard is not proven.
  Future<void> Prove(ShardPtr shard, bool fresh);

  // A streamed reply from the present leader. Give its end to Explain.
  absl::StatusOr<rpc::Stream> Listen(const Shard& shard, std::string_view method,
                                     std::string request);
  // The error of a call to `address`. It takes up a leader hint.
  absl::Status Explain(Shard& shard, const std::string& address, const rpc::Status& status);

  // Waits for `delay`, or less if shards or leaders change.
  //   kSessionLost: Stop was called.
  Future<void> Pause(Duration delay);
  // Reads the table from another server, in case this one is frozen or cut off.
  void Refresh();

  // Tells the store something, from a task of its own, unless Stop comes first.
  void Report(std::function<void(BackendListener&)> report);

  // Keeps track of a coroutine that ends by itself after Close.
  void Track(Future<void> background);
  // Refuses new calls.
  void Stop();
  bool stopped() const { return stopped_; }
  // After Stop: cancels all calls, and waits for the tracked coroutines.
  Future<void> Close();

 private:
  struct Sleeper {
    explicit Sleeper(EventLoop& loop) : timer(loop) {}
    Promise<void> promise;
    Timer timer;
  };

  Future<void> Follow();
  Future<void> FollowAt(std::string address);
  std::vector<std::string> KnownServers() const;
  void Adopt(const std::vector<Assignment>& table);
  void SetLeader(Shard& shard, std::string leader);
  void DropIfUnused(std::string address);
  void WakeSleepers();

  absl::Status CheckUsable(const Shard& shard, bool closing = false) const;
  Future<void> Confirm(ShardPtr shard);
  Failure Learn(Shard& shard, const std::string& address, const rpc::Status& status);
  rpc::Stream TakeWriteStream(Shard& shard);
  std::string Method(std::string_view name) const;

  const BackendContext context_;
  const std::string namespace_;
  std::unique_ptr<rpc::Client> client_;
  std::vector<ShardPtr> shards_;
  std::optional<rpc::Stream> table_stream_;
  Promise<void> connected_;
  std::function<Future<void>(ShardPtr)> check_;
  absl::Status ended_;
  bool legacy_ = false;
  bool disconnected_ = false;
  bool stopped_ = false;
  std::map<std::uint64_t, Sleeper> sleepers_;
  std::uint64_t next_sleeper_ = 0;
  std::vector<Future<void>> background_;
};

}  // namespace metastore::internal::oxia
