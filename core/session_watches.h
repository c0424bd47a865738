#pragma once

#include <metastore/record.h>

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "core/async.h"
#include "core/fanout.h"

namespace metastore::internal {

class Session;

// The watches of one session. The backend watches a path once, however many listen to it.
class SessionWatches {
 public:
  explicit SessionWatches(Session& session) : session_(session) {}

  // Reports events at and below `path`, kChildrenChanged included. Private paths reach only
  // watchers of private paths. `armed` completes when the server watches, or fails.
  Subscription Add(std::string path, std::function<void(const Event&)> listener,
                   std::optional<Promise<void>> armed);
  void OnEvent(const Event& event);
  void FailAll(const absl::Status& error);

 private:
  struct WatchedPath {
    Fanout<const Event&> listeners;
    bool armed = false;
    WaitList<> awaiting_server;
  };

  Background Arm(std::string path);
  void DropIfUnwatched(const std::string& path);
  void Deliver(const Event& event);

  Session& session_;
  std::map<std::string, WatchedPath, std::less<>> paths_;
};

}  // namespace metastore::internal
