#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/switchboard.h"
#include "migration/control.h"

namespace metastore::internal {

// A session, with a watch on its store's control records.
struct Outpost {
  // `changed` runs when a control record may have changed, or the session has ended.
  static Future<std::shared_ptr<Outpost>> Open(std::shared_ptr<Session> session,
                                               std::function<void()> changed);

  Outpost() = default;
  Outpost(const Outpost&) = delete;
  Outpost& operator=(const Outpost&) = delete;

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
  Participant(std::shared_ptr<Switchboard> board, std::shared_ptr<Outpost> home, Flag flag,
              std::function<void()> changed);

  void Start();
  // Call with the write gate shut. It is idempotent.
  void Prepare();
  // Closes the target's session, and with it the twins.
  void Withdraw();
  // Hands over the target's session if it has every twin; otherwise withdraws and gives null.
  std::shared_ptr<Outpost> HandOver();

  const Flag& flag() const { return flag_; }
  const std::shared_ptr<Outpost>& home() const { return home_; }
  // The target's marker, once it shows that the attempt has committed.
  const std::optional<Marker>& committed() const { return committed_; }
  // Why this client cannot go through with the attempt.
  const absl::Status& broken() const { return broken_; }

 private:
  Future<void> Run();
  Future<void> Reach();
  Future<void> Attend();
  Future<void> Acknowledge();
  Future<void> CreateTwins(std::vector<Entry> originals);
  Future<void> CheckStillOwned(std::vector<std::string> paths);
  Future<void> Report(std::string problem);

  const std::shared_ptr<Switchboard> board_;
  const std::shared_ptr<Outpost> home_;
  const Flag flag_;
  const std::function<void()> changed_;
  Signal wake_;

  std::shared_ptr<Session> session_;
  std::shared_ptr<Outpost> target_;
  bool asked_ = false;
  bool bound_ = false;
  bool has_twins_ = false;
  bool over_ = false;
  std::optional<Marker> committed_;
  absl::Status broken_;
};

}  // namespace metastore::internal
