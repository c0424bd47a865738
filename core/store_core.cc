#include "core/store_core.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/text.h"

namespace metastore::internal {
namespace {

// Far more than can still have records on a server.
constexpr std::size_t kEarlierSessionsKept = 256;

absl::Status Closed() { return MakeError(Error::kClosed, "the store is closed"); }

WriteCall ReadRequest(std::string path, ReadOptions options) {
  WriteCall request(Write::Put(std::move(path), ""));
  request.timeout = options.timeout;
  return request;
}

}  // namespace

StoreCore::StoreCore(Options given)
    : client_(std::make_shared<ClientProfile>(std::move(given))),
      callback_thread_(options().callbacks ? nullptr : NewEventLoop()),
      callbacks_(std::make_shared<CallbackExecutor>(
          callback_thread_ ? callback_thread_ : options().callbacks, log())),
      dispatcher_(std::make_shared<Dispatcher>(loop(), options(),
                                               [this](std::size_t bytes) { Discharge(bytes); })) {}

// Calls.

absl::Status StoreCore::Admit(std::size_t bytes) {
  if (const std::size_t waiting = callbacks_->backlog(); waiting >= options().max_pending_calls) {
    return MakeError(
        Error::kOverloaded,
        fmt::format(
            "{} results wait for their callbacks; let those run, or raise max_pending_calls",
            FormatCount(waiting)));
  }
  const std::size_t calls = admitted_calls_.fetch_add(1, std::memory_order_relaxed);
  const std::size_t before = admitted_bytes_.fetch_add(bytes, std::memory_order_relaxed);
  const bool too_large = bytes != 0 && before != 0 && before + bytes > options().max_pending_bytes;
  if (calls < options().max_pending_calls && !too_large) return absl::OkStatus();
  Discharge(bytes);
  return MakeError(Error::kOverloaded,
                   fmt::format("{} calls with {} bytes are pending; wait for some, or raise {}",
                               FormatCount(calls), FormatCount(before),
                               too_large ? "max_pending_bytes" : "max_pending_calls"));
}

void StoreCore::Discharge(std::size_t bytes) {
  admitted_calls_.fetch_sub(1, std::memory_order_relaxed);
  admitted_bytes_.fetch_sub(bytes, std::memory_order_relaxed);
}

template <typename Kind>
auto StoreCore::Enqueue(WriteCall request, bool fresh) {
  Kind kind;
  auto future = kind.promise.future();
  const auto call = std::make_shared<Call>(std::move(kind), std::move(request));
  call->fresh = fresh;
  dispatcher_->Add(call);
  return future;
}

Future<void> StoreCore::Ready() { return Enqueue<Call::Ready>(ReadRequest("/", {}), false); }

Future<std::optional<Record>> StoreCore::Get(std::string path, ReadOptions options) {
  return Enqueue<Call::Get>(ReadRequest(std::move(path), options), options.fresh);
}

Future<std::vector<std::string>> StoreCore::Children(std::string path, ReadOptions options) {
  return Enqueue<Call::Children>(ReadRequest(std::move(path), options), options.fresh);
}

Future<Written> StoreCore::Submit(WriteCall call) {
  if (!closed_ && call.tenure && call.tenure->ended()) {
    return Future<Written>::Ready(
        MakeError(Error::kSessionLost, "the session ended before the write was sent"));
  }
  return Enqueue<Call::Submit>(std::move(call), false);
}

Future<void> StoreCore::Sleep(Duration delay) {
  if (closed_) co_return Closed();
  Signal closing(*loop());
  const Subscription listening = closing_.Add([&closing] { closing.Notify(); });
  const auto keep = shared_from_this();
  (void)co_await closing.Wait(loop()->Now() + delay);
  co_return closed_ ? Closed() : absl::OkStatus();
}

// Watches.

Subscription StoreCore::Watch(std::string path, std::function<void(const Event&)> listener,
                              std::optional<Promise<void>> armed) {
  if (closed_) {
    if (armed) armed->Set(Closed());
    return {};
  }
  const auto watcher = std::make_shared<Watcher>();
  watcher->path = std::move(path);
  watcher->listener = std::move(listener);
  watcher->armed = std::move(armed);
  watchers_.emplace(++last_watcher_, watcher);
  if (session_) Arm(watcher).Detach();
  return Subscription([weak = std::weak_ptr(shared_from_this()), id = last_watcher_] {
    const auto core = weak.lock();
    if (!core) return;
    const auto entry = core->watchers_.extract(id);
    if (!entry) return;
    entry.mapped()->on_session.Cancel();
    entry.mapped()->armed.reset();
  });
}

Future<void> StoreCore::Arm(const std::shared_ptr<Watcher>& watcher) {
  const auto keep = shared_from_this();
  const std::weak_ptr<Watcher> weak = watcher;
  const std::shared_ptr<Session> session = session_;
  Promise<void> promise;
  Future<void> arming = promise.future();
  auto deliver = [this, weak](const Event& event) {
    const auto target = weak.lock();
    if (paused()) {
      target->owed_resync = true;
    } else {
      target->listener(event);
    }
  };
  watcher->on_session = session->Watch(watcher->path, std::move(deliver), std::move(promise));

  const absl::Status status = co_await arming;
  const auto armed = weak.lock();
  if (!armed || session != session_) co_return absl::OkStatus();
  if (armed->armed) std::exchange(armed->armed, std::nullopt)->Set(status);
  if (!status.ok()) {
    if (rearming_) log().Warn(fmt::format("cannot watch {}: {}", armed->path, MessageOf(status)));
    // Until the server relents, a resync after each try stands in for the events.
    Sleep(std::chrono::seconds(1))
        .OnReady([core = shared_from_this(), weak, session](const absl::Status&) {
          const auto refused = weak.lock();
          if (!refused || session != core->session_) return;
          core->Arm(refused).OnReady([core, weak](const absl::Status&) {
            if (const auto tried = weak.lock()) tried->owed_resync = true;
            core->SendResyncs();
          });
        });
  }
  co_return absl::OkStatus();
}

// All resyncs wait for the last watch, so that no listener reads through a cache that has had none.
void StoreCore::RearmWatches() {
  std::vector<Future<void>> arming;
  for (const auto& [id, watcher] : watchers_) {
    watcher->owed_resync = !watcher->armed;
    arming.push_back(Arm(watcher));
  }
  rearming_ = true;
  AllOf(std::move(arming))
      .OnReady([core = shared_from_this(), session = session_](const absl::Status&) {
        if (session != core->session_) return;
        core->rearming_ = false;
        core->SendResyncs();
      });
}

void StoreCore::SendResyncs() {
  if (rearming_ || paused() || !session_) return;
  for (auto next = watchers_.begin(); next != watchers_.end();) {
    const auto [id, watcher] = *next;
    if (std::exchange(watcher->owed_resync, false)) {
      watcher->listener(Event{EventType::kResync, watcher->path});
    }
    next = watchers_.upper_bound(id);
  }
}

// Sessions.

std::shared_ptr<Session> StoreCore::NewSession(Url url, bool read_only) {
  if (!session_ && !closed_) {
    dispatcher_->RefuseAll(absl::OkStatus());
    if (!in_setback_) dispatcher_->SetObstacle("no answer from " + url.ToString());
  }
  auto session = std::make_shared<Session>(client_, std::move(url), read_only);
  std::erase_if(sessions_, [](const auto& weak) { return weak.expired(); });
  sessions_.push_back(session);
  if (closed_) session->Close().Detach();
  return session;
}

void StoreCore::ReportSetback(const absl::Status& error) {
  if (closed_) return;
  if (!std::exchange(in_setback_, true)) log().Warn(MessageOf(error));
  dispatcher_->SetObstacle(MessageOf(error));
  if (!IsTransient(error)) dispatcher_->RefuseAll(error);
}

void StoreCore::Attach(Route route) {
  if (closed_) return;
  if (session_) {
    dispatcher_->Detach("the store is moving");
  } else {
    tenure_ = std::make_shared<Tenure>();
  }
  session_ = route.session;
  traits_ = session_->traits();
  epoch_ = route.epoch;
  highest_epoch_ = std::max(highest_epoch_, epoch_);
  RememberOwner(*session_);
  in_setback_ = false;
  dispatcher_->Attach(std::move(route), tenure_);
  session_changes_ = session_->OnChange([this] { OnSessionChange(); });
  RearmWatches();
  log().Info("connected to " + session_->url().ToString());
  BindTenure(nullptr);
}

void StoreCore::BindTenure(std::shared_ptr<Session> target) {
  target_session_ = std::move(target);
  if (target_session_) RememberOwner(*target_session_);
  target_changes_ =
      target_session_ ? target_session_->OnChange([this] { OnSessionChange(); }) : Subscription();
  OnSessionChange();
}

Future<void> StoreCore::Pause(std::string_view detail) {
  Future<void> drained = dispatcher_->Shut();
  if (told_established_ && !closed_) {
    TellListeners(SessionEventType::kSessionLost, SessionCause::kMigration, detail);
  }
  return drained;
}

void StoreCore::Resume() {
  if (!paused()) return;
  dispatcher_->Open();
  SendResyncs();
  OnSessionChange();
}

void StoreCore::OnSessionChange() {
  if (!session_) return;
  const auto keep = shared_from_this();
  const std::shared_ptr<Session> session = session_;
  if (session->ended()) {
    std::exchange(tenure_, nullptr)->End();
    session_ = nullptr;
    session_changes_.Cancel();
    if (closed_) return dispatcher_->Detach("the store was closed");
    ++sessions_lost_;
    dispatcher_->Detach(
        fmt::format("lost the session with {}: {}", session->url().ToString(), session->detail()));
    return TellListeners(SessionEventType::kSessionLost, session->cause(), session->detail());
  }

  tenure_->Extend(target_session_ ? std::min(session->deadline(), target_session_->deadline())
                                  : session->deadline());
  if (session->connected()) dispatcher_->Wake();
  if (session->connected() == told_disconnected_) {
    TellListeners(
        told_disconnected_ ? SessionEventType::kReconnected : SessionEventType::kConnectionLost,
        SessionCause::kNetwork, told_disconnected_ ? session->url().ToString() : session->detail());
  }
  if (session_ && !told_established_ && !paused()) {
    const absl::Status tokens = CheckTokensRise();
    TellListeners(SessionEventType::kSessionReestablished, loss_cause_,
                  tokens.ok() ? session->url().ToString() : MessageOf(tokens));
  }
}

void StoreCore::TellListeners(SessionEventType type, SessionCause cause, std::string_view detail) {
  const bool bad =
      type == SessionEventType::kConnectionLost || type == SessionEventType::kSessionLost;
  if (type == SessionEventType::kConnectionLost || type == SessionEventType::kReconnected) {
    told_disconnected_ = bad;
  } else {
    told_established_ = !bad;
    loss_cause_ = cause;
    if (!bad) ++establishments_;
  }
  const std::string line = fmt::format("{} ({}): {}", Name(type), Name(cause), detail);
  if (bad && cause != SessionCause::kMigration) {
    log().Warn(line);
  } else if (bad || establishments_ > 1) {
    log().Info(line);
  }
  session_events_.Notify(SessionEvent{type, cause, std::string(detail)});
}

void StoreCore::RememberOwner(const Session& session) {
  owners_.emplace_back(session.url(), session.id());
  if (owners_.size() > kEarlierSessionsKept) owners_.erase(owners_.begin());
}

bool StoreCore::IsEarlierSession(SessionId session) const {
  if (!session_ || session == session_->id()) return false;
  return std::any_of(owners_.begin(), owners_.end(), [&](const auto& owner) {
    return owner.second == session && owner.first == session_->url();
  });
}

// A store that is not what it was.

void StoreCore::ReportBreak(std::string_view evidence) {
  ++continuity_.breaks;
  continuity_.cause = fmt::format("the store was wiped, restored or replaced ({})", evidence);
  const absl::Status tokens = CheckTokensRise();
  log().Warn(tokens.ok() ? continuity_.cause : MessageOf(tokens));
  // It may give the ids of our earlier sessions to other clients.
  owners_.clear();
  if (const auto session = session_) session->End(SessionCause::kExpired, continuity_.cause);
}

// Other clients may have had higher tokens than this one saw, so it is not enough for the revisions
// to catch up. Only a new epoch is sure to be above them all.
void StoreCore::ReportRewind(std::string_view evidence) {
  RequireEpoch(highest_epoch_ + 1);
  ReportBreak(evidence);
}

void StoreCore::RequireEpoch(std::uint32_t epoch) {
  continuity_.least_epoch = std::max(continuity_.least_epoch, epoch);
}

absl::Status StoreCore::CheckTokensRise() const {
  if (epoch_ >= continuity_.least_epoch) return absl::OkStatus();
  if (continuity_.least_epoch > kMaxEpoch) {
    return MakeError(Error::kOverloaded,
                     fmt::format("fencing tokens are used up, after {} moves, restores and raises; "
                                 "copy the records to a new store, and reset all that checks them",
                                 FormatCount(kMaxEpoch)));
  }
  return MakeError(Error::kCorrupt,
                   fmt::format("{}, so fencing tokens could go back; run `metastore tokens raise "
                               "--above {}` on it",
                               continuity_.cause, LastTokenOf(continuity_.least_epoch - 1)));
}

Future<void> StoreCore::Close() {
  const auto keep = shared_from_this();
  const bool first = !std::exchange(closed_, true);
  // Queued calls learn that the store closed, and not merely that the session ended.
  dispatcher_->RefuseAll(Closed());
  if (first) closing_.Notify();
  std::vector<Future<void>> closing;
  for (const auto& weak : std::vector(sessions_)) {
    if (const auto session = weak.lock()) closing.push_back(session->Close());
  }
  dispatcher_->RefuseAll(Closed());
  BindTenure(nullptr);
  for (const auto& [id, watcher] : std::exchange(watchers_, {})) {
    if (watcher->armed) watcher->armed->Set(Closed());
  }
  closing_.Clear();
  session_events_.Clear();
  stats_.Clear();
  dispatcher_->written().Clear();
  return AllOf(std::move(closing));
}

// Listeners.

Subscription StoreCore::OnSessionEvent(std::function<void(const SessionEvent&)> listener) {
  return closed_ ? Subscription() : session_events_.Add(std::move(listener));
}

Subscription StoreCore::OnWrite(std::function<void(const std::string&)> listener) {
  return closed_ ? Subscription() : dispatcher_->written().Add(std::move(listener));
}

Subscription StoreCore::OnStats(std::function<void(StoreStats&)> listener) {
  return closed_ ? Subscription() : stats_.Add(std::move(listener));
}

Subscription StoreCore::OnClose(std::function<void()> listener) {
  if (!closed_) return closing_.Add(std::move(listener));
  // Too late to hear of it in the usual way.
  auto pending = std::make_shared<std::function<void()>>(std::move(listener));
  loop()->Post([pending] {
    if (const auto late = std::exchange(*pending, nullptr)) late();
  });
  return Subscription([pending] { *pending = nullptr; });
}

StoreStats StoreCore::Stats() const {
  StoreStats stats = dispatcher_->Stats();
  stats.sessions_lost = sessions_lost_;
  if (!session_) {
    stats.session_state = closed_ ? "closed" : "connecting";
  } else {
    stats.session_state = session_->connected() ? "connected" : "disconnected";
  }
  stats_.Notify(stats);
  return stats;
}

Future<Route> CurrentRoute(std::shared_ptr<StoreCore> core) {
  while (true) {
    const absl::Status ready = co_await core->Ready();
    METASTORE_CO_CHECK(ready);
    if (core->dispatcher().route().session) co_return core->dispatcher().route();
  }
}

}  // namespace metastore::internal
