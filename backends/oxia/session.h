// One session of ours: one of Oxia's on every shard.
#pragma once

#include <metastore/backend.h>

#include <string>

#include "backends/oxia/keyspace.h"

namespace metastore::internal::oxia {

// Oxia's session ids are unique only within a shard. So each of our ephemeral records is labelled
// "IDENTITY#SESSION", from which any client can tell whose it is.
class ShardSessions {
 public:
  explicit ShardSessions(Keyspace& keys);

  SessionId id() const { return id_; }
  // The one asked for, within what Oxia allows.
  Duration timeout() const { return timeout_; }
  const std::string& label() const { return label_; }
  Stat StatOf(const Meta& meta) const;

  Future<void> Open();
  // Waits out elections. It reports the end of the session to the store.
  Future<void> Heartbeat();
  // Gives up after two seconds, and never fails.
  Future<void> Close();

 private:
  Future<void> OpenOn(ShardPtr shard);
  Future<void> Confirm(ShardPtr shard);
  Future<void> Probe(ShardPtr shard);
  Future<void> CheckOwner(ShardPtr shard, AskOptions options);
  Future<void> CheckHistory(ShardPtr shard);
  Future<void> KeepAliveOn(ShardPtr shard);
  Future<void> CloseOn(ShardPtr shard);

  Keyspace& keys_;
  Router& router_;
  const SessionId id_;
  const Duration timeout_;
  const std::string label_;
};

}  // namespace metastore::internal::oxia
