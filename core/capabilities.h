// Which capabilities a backend has, and which of them one store's program depends on.
#pragma once

#include <metastore/capabilities.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/dispatcher.h"

namespace metastore::internal {

Capabilities CapabilitiesOf(const Traits& traits);
std::vector<std::string> NamesOf(const Capabilities& capabilities);

// kUnsupported, naming them, if `session` lacks any that `options` require. A read-only store is
// excused from guarded writes: it makes none, and a backend may need a write to find out.
absl::Status CheckRequired(const Options& options, const Session& session);

// Keeps the member record's list of the capabilities that the store uses or requires, which is what
// a migration's plan reads. No write is sent while the record is behind. Belongs to the loop.
class UsedCapabilities : public std::enable_shared_from_this<UsedCapabilities> {
 public:
  UsedCapabilities(std::shared_ptr<ClientProfile> client, std::shared_ptr<Dispatcher> dispatcher);

  // Call it before the write that needs `capability` is queued. It is idempotent.
  void Add(Capability capability);
  // For a user's write, before it is queued. The library's own sequential puts need no order.
  void AddNeedsOf(WriteCall& call);
  // Call it in the task that gives the dispatcher this session.
  void SetSession(const std::shared_ptr<Session>& session);
  // Completes when no update of the member record is under way.
  Future<void> Noted();
  // Runs after each first use.
  Fanout<>& added() { return added_; }

  // Those of `names` that are in use.
  Capabilities Among(const std::vector<std::string>& names) const;
  // A migration has taken `capability` away, and its operator did not know of this client's use.
  // It does nothing unless the latest session had it: a new client is merely being forwarded.
  void Forfeit(Capability capability, absl::Status why);
  // The error for a call that needs `capability`, if it is forfeited.
  absl::Status CheckKept(Capability capability) const;

 private:
  void AddNeed(WriteCall& call, Capability capability);
  Background UpdateMemberRecord();

  const std::shared_ptr<ClientProfile> client_;
  const std::shared_ptr<Dispatcher> dispatcher_;
  Capabilities used_;
  std::map<Capability, absl::Status> forfeited_;
  Fanout<> added_;

  // The latest session, and what it has.
  std::weak_ptr<Session> session_;
  Capabilities offered_;
  // How many updates of its member record are under way.
  int updates_ = 0;
  WaitList<> awaiting_update_;
};

}  // namespace metastore::internal
