#include "core/session_watches.h"

#include "core/path.h"
#include "core/retrying.h"

namespace metastore::internal {

Subscription SessionWatches::Add(std::string path, std::function<void(const Event&)> listener,
                                 std::optional<Promise<void>> armed) {
  if (session_.ended()) {
    if (armed) armed->Set(session_.Lost());
    return {};
  }
  const auto [entry, added] = paths_.try_emplace(path);
  WatchedPath& watched = entry->second;
  Subscription listening = watched.listeners.Add(std::move(listener));
  if (armed && watched.armed) armed->Set(absl::OkStatus());
  if (armed && !watched.armed) watched.awaiting_server.Add(*std::move(armed));
  if (added) session_.loop().Post([this, keep = session_.shared_from_this(), path] { Arm(path); });
  return Subscription(
      [this, weak = session_.weak_from_this(), path, listening = std::move(listening)]() mutable {
        listening.Cancel();
        if (const auto keep = weak.lock()) DropIfUnwatched(path);
      });
}

Background SessionWatches::Arm(std::string path) {
  const auto session = session_.shared_from_this();
  const absl::Status status = co_await retrying::Call(session, &Backend::Watch, path);
  if (session->ended()) co_return;
  const auto entry = paths_.find(path);
  METASTORE_CHECK(entry != paths_.end());
  entry->second.armed = status.ok();
  entry->second.awaiting_server.Complete(status);
  if (status.ok()) {
    DropIfUnwatched(path);
  } else {
    paths_.extract(entry);
  }
}

void SessionWatches::DropIfUnwatched(const std::string& path) {
  const auto entry = paths_.find(path);
  if (entry == paths_.end() || !entry->second.armed || !entry->second.listeners.empty()) return;
  paths_.erase(entry);
  if (!session_.ended()) session_.backend_->Unwatch(path);
}

void SessionWatches::FailAll(const absl::Status& error) {
  for (auto& [path, watched] : std::exchange(paths_, {})) watched.awaiting_server.Complete(error);
}

void SessionWatches::OnEvent(const Event& event) {
  Deliver(event);
  if (event.type == EventType::kResync) {
    // The names are copied, since a listener may drop watches.
    std::vector<std::string> within;
    for (const auto entry : FindWithin(paths_, event.path)) within.push_back(entry->first);
    for (const std::string& path : within) {
      const auto entry = path == event.path ? paths_.end() : paths_.find(path);
      if (entry != paths_.end()) entry->second.listeners.Notify(Event{EventType::kResync, path});
    }
  } else if (event.type != EventType::kModified && event.path != kPrivateRoot &&
             event.path != "/") {
    Deliver(Event{EventType::kChildrenChanged, std::string(ParentOf(event.path))});
  }
}

void SessionWatches::Deliver(const Event& event) {
  const std::string_view top = IsPrivate(event.path) ? kPrivateRoot : "/";
  for (std::string_view path = event.path;; path = ParentOf(path)) {
    if (const auto entry = paths_.find(path); entry != paths_.end()) {
      entry->second.listeners.Notify(event);
    }
    if (path == top) return;
  }
}

}  // namespace metastore::internal
