#pragma once

#include <functional>
#include <memory>
#include <vector>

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

}  // namespace metastore::internal
