#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "core/session.h"

namespace metastore::internal {

// A store's watches, which outlast its sessions. Whenever a listener may have missed events, it
// gets one kResync in their place. Belongs to the loop.
class StoreWatches : public std::enable_shared_from_this<StoreWatches> {
 public:
  explicit StoreWatches(Log log) : log_(std::move(log)) {}

  // Reports changes at and below `path`. `armed`, if given, completes when they start, however
  // long that takes, or fails when the subscription or the store ends or the server refuses. While
  // the server refuses, it is asked again every second, and each try ends with a kResync.
  Subscription Add(std::string path, std::function<void(const Event&)> listener,
                   std::optional<Promise<void>> armed);

  // Moves every watch to `session`, which is null between sessions.
  void SetSession(std::shared_ptr<Session> session);
  // Holds events back during a migration's pause. Once other clients have left for the target, the
  // source reports the end of their ephemeral records, although those live on in the target.
  void SetPaused(bool paused);
  void FailAll(const absl::Status& error);
  bool empty() const { return watchers_.empty(); }
  std::size_t size() const { return watchers_.size(); }

 private:
  struct Watcher {
    std::string path;
    std::function<void(const Event&)> listener;
    // Until it is first armed.
    std::optional<Promise<void>> armed;
    bool owed_resync = false;
    Subscription on_session;
    std::optional<Timer> retry;
  };

  Future<void> Arm(std::weak_ptr<Watcher> weak);
  Background ArmAgain(std::weak_ptr<Watcher> weak);
  Background ArmAll();
  void SendResyncs();

  const Log log_;
  std::shared_ptr<Session> session_;
  std::map<std::uint64_t, std::shared_ptr<Watcher>> watchers_;
  std::uint64_t last_id_ = 0;
  bool arming_all_ = false;
  bool paused_ = false;
};

}  // namespace metastore::internal
