#pragma once

#include <metastore/migration.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/retrying.h"
#include "migration/control.h"

namespace metastore::internal {

// What the calls of one Migrator share. It belongs to the loop.
class Operator : public std::enable_shared_from_this<Operator> {
 public:
  Operator(Url source, Options options);

  const Url& source() const { return source_; }
  const Options& options() const { return client_->options; }
  const Log& log() const { return client_->log; }
  EventLoop& loop() const { return *options().loop; }
  const std::shared_ptr<Executor>& callbacks() const { return callbacks_; }

  // Opens a session, trying until the timeout or for `tries` times.
  Future<std::shared_ptr<Session>> Dial(Url url, bool read_only, int tries = 0,
                                        InheritAcls inherit = InheritAcls::kAlways);
  // Likewise, with credentials that `adjust` has changed.
  Future<std::shared_ptr<Session>> DialAs(Url url, bool read_only, int tries,
                                          std::function<void(Credentials&)> adjust);

  // Tells the work under way to stop, and why.
  Fanout<const std::string&>& stops() { return stops_; }

  // Counts a call as under way while the result lives.
  Subscription Busy();
  // While the result lives, sessions can be opened although Close has begun.
  Subscription Finishing();
  // Stops the work under way, waits for it, and then for its sessions to close.
  Future<void> Close();

 private:
  Future<std::shared_ptr<Session>> DialFor(std::shared_ptr<ClientProfile> client, Url url,
                                           bool read_only, int tries, InheritAcls inherit);

  const Url source_;
  const std::shared_ptr<ClientProfile> client_;
  const std::shared_ptr<Executor> callbacks_;
  Fanout<const std::string&> stops_;
  std::vector<std::weak_ptr<Session>> sessions_;
  std::vector<std::weak_ptr<Session>> readers_;
  int busy_ = 0;
  int finishing_ = 0;
  bool closed_ = false;
  Signal idle_;
};

// Ends a session with its scope.
class SessionScope {
 public:
  explicit SessionScope(std::shared_ptr<Session> session) : session_(std::move(session)) {}
  ~SessionScope() { session_->Close().Detach(); }
  SessionScope(const SessionScope&) = delete;
  SessionScope& operator=(const SessionScope&) = delete;

 private:
  std::shared_ptr<Session> session_;
};

// Whether two URLs have a server, or a folder, in common.
bool ShareServers(const Url& a, const Url& b);

// Empty unless a move back into the store of `marker` has yet to be finished or undone.
std::string UnfinishedWayBack(const Marker& marker);

// The calls of Migrator, in coordinator/ and inspect.cc.
Future<MigrationPlan> PlanMigration(std::shared_ptr<Operator> op, Url target,
                                    MigrationOptions options);
Future<MigrationReport> RunMigration(std::shared_ptr<Operator> op, Url target,
                                     MigrationOptions options);
Future<MigrationStatus> AbortMigration(std::shared_ptr<Operator> op);
Future<MigrationStatus> ReadStatus(std::shared_ptr<Operator> op);
Future<Comparison> CompareStores(std::shared_ptr<Operator> op, Url target);
Future<Retirement> CheckRetirement(std::shared_ptr<Operator> op);

}  // namespace metastore::internal
