#include "migration/client/watched_session.h"

#include "core/path.h"

namespace metastore::internal {

Future<std::shared_ptr<WatchedSession>> WatchedSession::Open(std::shared_ptr<Session> session,
                                                             std::function<void()> changed) {
  const absl::Status opened = co_await session->Open();
  METASTORE_CO_CHECK(opened);
  const auto watched = std::make_shared<WatchedSession>();
  watched->session = session;
  watched->changed = std::move(changed);
  WatchedSession* const self = watched.get();
  watched->subscriptions.push_back(session->OnChange([self] {
    if (self->session->ended()) std::function(self->changed)();
  }));

  const auto on_control = [self](const Event& event) {
    const bool noise =
        event.type == EventType::kChildrenChanged || ParentOf(event.path) == kPulsarParticipants;
    if (!noise) std::function(self->changed)();
  };
  std::vector<Future<void>> arming;
  for (const char* path : {kFlagPath, kMarkerPath, kClaimPath, kPulsarRoot}) {
    Promise<void> armed;
    arming.push_back(armed.future());
    watched->subscriptions.push_back(session->Watch(path, on_control, std::move(armed)));
  }
  // No coordinator waits for a session that lacks its member record, so that one must not go on.
  watched->subscriptions.push_back(
      session->Watch(MemberPath(session->id()), [self](const Event& event) {
        if (event.type != EventType::kDeleted) return;
        self->session->End(SessionCause::kExpired, "its member record is gone");
      }));
  const absl::Status watching = co_await AllOf(std::move(arming));
  if (watching.ok()) co_return watched;
  session->Close().Detach();
  co_return watching;
}

}  // namespace metastore::internal
