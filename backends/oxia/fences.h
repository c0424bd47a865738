// Fences, as Backend describes them. Each is one more of Oxia's sessions on every shard.
#pragma once

#include <map>
#include <string>

#include "backends/oxia/keyspace.h"
#include "backends/oxia/session.h"

namespace metastore::internal::oxia {

// A fence's name is "1:TOKEN", and then ",HASH=SESSION" for each shard, with the first of its
// hashes. All numbers are hexadecimal. It names hashes and not shard ids so that it outlasts a
// split. The random token is also in the label of each session, since the same id can be another
// client's after a wipe, or in the store that the name was copied to.
class Fences {
 public:
  Fences(Keyspace& keys, ShardSessions& session)
      : keys_(keys), router_(keys.router()), session_(session) {}

  // As OpenFence and CloseFence on Backend.
  Future<std::string> Open();
  Future<void> Close(std::string name);
  // Ends Oxia's session of that id if its label contains `label_part`. Success means that the
  // shard's log has no such session any more.
  Future<void> Revoke(ShardPtr shard, std::int64_t session, std::string label_part);

  // Null unless it is ours, and open as far as we know.
  FencePtr Find(const std::string& name);
  // Asks every shard. kFenced if one has closed it.
  Future<void> Check(FencePtr fence);
  // Extends those that are open. It never fails: a write under one that was lost is refused.
  Future<void> KeepAlive();
  // For the end of the session. Gives up after two seconds, and never fails.
  Future<void> CloseOwn();

 private:
  Future<void> OpenOn(ShardPtr shard, std::string label, Fence* fence);
  Future<void> CheckOn(ShardPtr shard, FencePtr fence);
  Future<void> KeepAliveOn(ShardPtr shard, FencePtr fence);
  Future<void> Abandon(FencePtr fence);

  Keyspace& keys_;
  Router& router_;
  ShardSessions& session_;
  std::map<std::string, FencePtr> open_;
};

}  // namespace metastore::internal::oxia
