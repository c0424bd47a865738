#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "core/store_core.h"
#include "migration/client/ephemeral_copies.h"
#include "migration/client/watched_session.h"

namespace metastore::internal {

// One client's part in one attempt, on one session of the source. It opens a session on the target,
// and when asked copies its ephemeral records there and acknowledges. It belongs to the loop.
class Participant : public std::enable_shared_from_this<Participant> {
 public:
  // Without `source` it only watches for the commit. `changed` runs when committed() or broken()
  // has become true.
  Participant(std::shared_ptr<StoreCore> core, std::shared_ptr<WatchedSession> source, Flag flag,
              std::function<void()> changed)
      : core_(std::move(core)),
        source_(std::move(source)),
        flag_(std::move(flag)),
        changed_(std::move(changed)),
        wake_(*core_->loop()) {}

  Background Run();
  // Call once the flag has Flag::keeps_lists, before CopyEarly and Prepare. It is idempotent.
  void KeepLists();
  // Likewise for Flag::list_samples.
  void TryLogins(const std::vector<std::string>& list_samples);
  // Call once the flag allows it, with Flag::minds_acls. It is idempotent.
  void CopyEarly(bool minds_acls);
  // Call with the write gate shut. It is idempotent.
  void Prepare();
  // Closes the target session, which deletes the copies. After HandOver it does nothing.
  void Withdraw();
  // Gives the target session if it has every copy; otherwise closes it and gives null.
  std::shared_ptr<WatchedSession> HandOver();

  const Flag& flag() const { return flag_; }
  const std::shared_ptr<WatchedSession>& source() const { return source_; }
  // The target's marker, once it shows that the attempt has committed.
  const std::optional<Marker>& committed() const { return committed_; }
  // Why this client cannot go through with the attempt.
  const absl::Status& broken() const { return broken_; }

 private:
  // It passes through these in order, or skips to the last.
  enum class State {
    kProbing,   // the source still takes writes; it shows that it can reach the target
    kPaused,    // it has been asked to prepare, and may yet try another target session
    kCopying,   // from here on, locks are valid only while both sessions are
    kPrepared,  // the target session has a copy of every ephemeral record
    kOver,
  };

  // What the present target session has done about Flag::copy_early.
  enum class Early { kNothing, kWriting, kDone };

  bool over() const { return state_ == State::kOver; }
  bool bound() const { return state_ == State::kCopying || state_ == State::kPrepared; }
  void Become(State next);
  void ContainWrites(bool contain);
  Future<void> OpenTarget();
  Future<void> FollowTarget();
  Future<void> ReportLogins();
  Future<void> MakeEarlyCopies();
  Future<void> Acknowledge();
  Future<void> ReportProbe(std::string problem);

  const std::shared_ptr<StoreCore> core_;
  const std::shared_ptr<WatchedSession> source_;
  const Flag flag_;
  const std::function<void()> changed_;
  Signal wake_;

  State state_ = State::kProbing;
  // The target session, and its watches once it is open.
  std::shared_ptr<Session> session_;
  std::shared_ptr<WatchedSession> target_;
  bool may_copy_early_ = false;
  bool minds_acls_ = false;
  bool keeps_lists_ = false;
  std::vector<std::string> list_samples_;
  // For the present target session.
  bool reported_logins_ = false;
  Early early_ = Early::kNothing;
  EarlyCopies early_copies_;
  std::optional<Marker> committed_;
  absl::Status broken_;
};

}  // namespace metastore::internal
