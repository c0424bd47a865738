#include "core/store_watches.h"

#include <fmt/core.h>

namespace metastore::internal {

Subscription StoreWatches::Add(std::string path, std::function<void(const Event&)> listener,
                               std::optional<Promise<void>> armed) {
  const auto watcher = std::make_shared<Watcher>();
  watcher->path = std::move(path);
  watcher->listener = std::move(listener);
  watcher->armed = std::move(armed);
  watchers_.emplace(++last_id_, watcher);
  if (session_) Arm(watcher).Detach();
  return Subscription([weak = weak_from_this(), id = last_id_] {
    const auto self = weak.lock();
    if (!self) return;
    const auto entry = self->watchers_.extract(id);
    if (!entry) return;
    entry.mapped()->on_session.Cancel();
    entry.mapped()->armed.reset();
  });
}

Future<void> StoreWatches::Arm(std::weak_ptr<Watcher> weak) {
  const auto self = shared_from_this();
  const std::shared_ptr<Session> session = session_;
  Promise<void> promise;
  Future<void> arming = promise.future();
  auto deliver = [this, weak](const Event& event) {
    const auto target = weak.lock();
    if (paused_) {
      target->owed_resync = true;
    } else {
      target->listener(event);
    }
  };
  std::shared_ptr<Watcher> watcher = weak.lock();
  watcher->retry.reset();
  watcher->on_session = session->Watch(watcher->path, std::move(deliver), std::move(promise));
  watcher = nullptr;

  const absl::Status status = co_await arming;
  watcher = weak.lock();
  if (!watcher || session != session_) co_return status;
  if (watcher->armed) std::exchange(watcher->armed, std::nullopt)->Set(status);
  if (status.ok()) co_return status;
  if (arming_all_) log_.Warn(fmt::format("cannot watch {}: {}", watcher->path, MessageOf(status)));
  watcher->retry.emplace(session->loop()).After(std::chrono::seconds(1), [this, weak] {
    ArmAgain(weak);
  });
  co_return status;
}

Background StoreWatches::ArmAgain(std::weak_ptr<Watcher> weak) {
  const auto self = shared_from_this();
  if (!session_) co_return;
  (void)co_await Arm(weak);
  if (const auto watcher = weak.lock()) watcher->owed_resync = true;
  SendResyncs();
}

void StoreWatches::SetSession(std::shared_ptr<Session> session) {
  session_ = std::move(session);
  if (session_) ArmAll();
}

// No resync is sent before the last watch works. Otherwise a listener that reads again could be
// answered by a cache whose own resync is yet to come.
Background StoreWatches::ArmAll() {
  const auto self = shared_from_this();
  const std::shared_ptr<Session> session = session_;
  std::vector<Future<void>> arming;
  for (const auto& [id, watcher] : watchers_) {
    watcher->owed_resync = !watcher->armed;
    arming.push_back(Arm(watcher));
  }
  arming_all_ = true;
  (void)co_await AllOf(std::move(arming));
  if (session != session_) co_return;
  arming_all_ = false;
  SendResyncs();
}

void StoreWatches::SetPaused(bool paused) {
  paused_ = paused;
  SendResyncs();
}

void StoreWatches::SendResyncs() {
  if (arming_all_ || paused_ || !session_) return;
  for (auto next = watchers_.begin(); next != watchers_.end();) {
    const auto [id, watcher] = *next;
    if (std::exchange(watcher->owed_resync, false)) {
      watcher->listener(Event{EventType::kResync, watcher->path});
    }
    next = watchers_.upper_bound(id);
  }
}

void StoreWatches::FailAll(const absl::Status& error) {
  for (const auto& [id, watcher] : std::exchange(watchers_, {})) {
    if (watcher->armed) watcher->armed->Set(error);
  }
}

}  // namespace metastore::internal
