// One session of ours: one of Oxia's on every shard.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "backends/oxia/keyspace.h"

namespace metastore::internal::oxia {

// The key of one of Oxia's sessions, and the request that names it.
std::string SessionKey(std::int64_t session);
std::string SessionRef(const Shard& shard, std::int64_t session);

// What the label of one of Oxia's sessions says, if a session of ours fences its writes by it.
struct WriterLabel {
  SessionId owner = 0;
  // It belongs to a fence, and is not the owner's own session on its shard.
  bool is_fence = false;
};
// Takes the value of the session's key, which ends with the label.
std::optional<WriterLabel> ParseWriterLabel(std::string_view opened);

// A put for Keyspace::Scribble.
Mutation ProbeMutation();

// Oxia's session ids are unique only within a shard. So each of our ephemeral records is labelled
// "IDENTITY#SESSION", from which any client can tell whose it is.
class ShardSessions {
 public:
  explicit ShardSessions(Keyspace& keys);

  SessionId id() const { return id_; }
  // The one asked for, within what Oxia allows.
  Duration timeout() const { return timeout_; }
  const std::string& label() const { return label_; }
  // What the label of each of Oxia's sessions that we write under starts with.
  std::string writer_label() const;
  Stat StatOf(const Meta& meta) const;

  // It also finds out whether the servers honour fenced writes.
  Future<void> Open();
  // Backend::Heartbeat, or Backend::Ping. Waits out elections. It reports the end of the session to
  // the store.
  Future<void> Heartbeat(bool ping);
  // Gives up after two seconds, and never fails.
  Future<void> Close();

  // Whether the shard's log still has our session. kSessionLost if not.
  Future<void> Probe(ShardPtr shard);
  // Opens one of Oxia's sessions, with our timeout, and closes one that we opened as Close does.
  Future<std::int64_t> Create(ShardPtr shard, std::string label);
  Future<void> CloseOn(ShardPtr shard, std::int64_t session);

 private:
  Future<void> OpenOn(ShardPtr shard);
  Future<void> Confirm(ShardPtr shard);
  Future<void> DetectFences();
  Future<void> ProbeOverrides(ShardPtr shard);
  Future<void> CheckOwner(ShardPtr shard, std::int64_t session, AskOptions options);
  Future<void> CheckHistory(ShardPtr shard);
  Future<void> KeepAliveOn(ShardPtr shard, bool ping);

  Keyspace& keys_;
  Router& router_;
  const SessionId id_;
  const Duration timeout_;
  const std::string label_;
};

}  // namespace metastore::internal::oxia
