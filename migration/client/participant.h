#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/store_core.h"
#include "migration/control.h"

namespace metastore::internal {

// A session, with a watch on its store's control records.
struct WatchedSession {
  // `changed` runs when a control record may have changed, or the session has ended.
  static Future<std::shared_ptr<WatchedSession>> Open(std::shared_ptr<Session> session,
                                                      std::function<void()> changed);

  WatchedSession() = default;
  WatchedSession(const WatchedSession&) = delete;
  WatchedSession& operator=(const WatchedSession&) = delete;

  std::shared_ptr<Session> session;
  std::function<void()> changed;
  std::vector<Subscription> subscriptions;
  // Its record among Pulsar's participants, while it has one.
  std::optional<std::string> pulsar_entry;
};

// One client's part in one attempt, on one session of the source: it reaches the target, and when
// asked re-creates its ephemeral records there and acknowledges. It belongs to the loop.
class Participant : public std::enable_shared_from_this<Participant> {
 public:
  // Without `home` it only looks out for the commit. `changed` runs when committed() or broken()
  // has become true.
  Participant(std::shared_ptr<StoreCore> core, std::shared_ptr<WatchedSession> home, Flag flag,
              std::function<void()> changed);

  void Start();
  // Call with the write gate shut. It is idempotent.
  void Prepare();
  // Closes the target's session, and with it the twins.
  void Withdraw();
  // Hands over the target's session if it has every twin; otherwise withdraws and gives null.
  std::shared_ptr<WatchedSession> HandOver();

  const Flag& flag() const { return flag_; }
  const std::shared_ptr<WatchedSession>& home() const { return home_; }
  // The target's marker, once it shows that the attempt has committed.
  const std::optional<Marker>& committed() const { return committed_; }
  // Why this client cannot go through with the attempt.
  const absl::Status& broken() const { return broken_; }

 private:
  Future<void> Run();
  Future<void> Reach();
  Future<void> Attend();
  Future<void> Acknowledge();
  Future<void> CopyEphemerals(std::vector<Entry> originals);
  Future<void> CheckStillOwned(std::vector<std::string> paths);
  Future<void> Report(std::string problem);

  const std::shared_ptr<StoreCore> core_;
  const std::shared_ptr<WatchedSession> home_;
  const Flag flag_;
  const std::function<void()> changed_;
  Signal wake_;

  std::shared_ptr<Session> session_;
  std::shared_ptr<WatchedSession> target_;
  bool asked_ = false;
  bool bound_ = false;
  bool has_copies_ = false;
  bool over_ = false;
  std::optional<Marker> committed_;
  absl::Status broken_;
};

}  // namespace metastore::internal
