#include "core/switchboard.h"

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

Switchboard::Switchboard(Options given)
    : client_(std::make_shared<ClientProfile>(std::move(given))),
      callback_thread_(options().callbacks ? nullptr : NewEventLoop()),
      callbacks_(std::make_shared<CallbackExecutor>(
          callback_thread_ ? callback_thread_ : options().callbacks, log())),
      dispatcher_(std::make_shared<Dispatcher>(loop(), options(),
                                               [this](std::size_t bytes) { Discharge(bytes); })) {}

std::shared_ptr<Switchboard> Switchboard::self() {
  return std::static_pointer_cast<Switchboard>(shared_from_this());
}

// Calls.

absl::Status Switchboard::Admit(std::size_t bytes) {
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

void Switchboard::Discharge(std::size_t bytes) {
  admitted_calls_.fetch_sub(1, std::memory_order_relaxed);
  admitted_bytes_.fetch_sub(bytes, std::memory_order_relaxed);
}

template <typename Kind>
auto Switchboard::Enqueue(WriteCall request, bool fresh) {
  Kind kind;
  auto future = kind.promise.future();
  const auto call = std::make_shared<Call>(std::move(kind), std::move(request));
  call->fresh = fresh;
  dispatcher_->Add(call);
  return future;
}

Future<void> Switchboard::Ready() { return Enqueue<Call::Ready>(ReadRequest("/", {}), false); }

Future<std::optional<Record>> Switchboard::Get(std::string path, ReadOptions options) {
  return Enqueue<Call::Get>(ReadRequest(std::move(path), options), options.fresh);
}

Future<std::vector<std::string>> Switchboard::Children(std::string path, ReadOptions options) {
  return Enqueue<Call::Children>(ReadRequest(std::move(path), options), options.fresh);
}

Future<Written> Switchboard::Submit(WriteCall call) {
  if (!closed_ && call.tenure && call.tenure->ended()) {
    return Future<Written>::Ready(
        MakeError(Error::kSessionLost, "the session ended before the write was sent"));
  }
  return Enqueue<Call::Submit>(std::move(call), false);
}

Future<void> Switchboard::Sleep(Duration delay) {
  if (closed_) co_return Closed();
  Signal closing(*loop());
  const Subscription listening = closing_.Add([&closing] { closing.Notify(); });
  const auto keep = shared_from_this();
  (void)co_await closing.Wait(loop()->Now() + delay);
  co_return closed_ ? Closed() : absl::OkStatus();
}

// Watches.

Subscription Switchboard::Watch(std::string path, std::function<void(const Event&)> listener,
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
  return Subscription([weak = std::weak_ptr(self()), id = last_watcher_] {
    const auto board = weak.lock();
    if (!board) return;
    const auto entry = board->watchers_.extract(id);
    if (!entry) return;
    entry.mapped()->on_session.Cancel();
    entry.mapped()->armed.reset();
  });
}

Future<void> Switchboard::Arm(const std::shared_ptr<Watcher>& watcher) {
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
    Sleep(std::chrono::seconds(1)).OnReady([board = self(), weak, session](const absl::Status&) {
      const auto refused = weak.lock();
      if (!refused || session != board->session_) return;
      board->Arm(refused).OnReady([board, weak](const absl::Status&) {
        if (const auto tried = weak.lock()) tried->owed_resync = true;
        board->SendResyncs();
      });
    });
  }
  co_return absl::OkStatus();
}

// All resyncs wait for the last watch, so that no listener reads through a cache that has had none.
void Switchboard::RearmWatches() {
  std::vector<Future<void>> arming;
  for (const auto& [id, watcher] : watchers_) {
    watcher->owed_resync = !watcher->armed;
    arming.push_back(Arm(watcher));
  }
  rearming_ = true;
  AllOf(std::move(arming)).OnReady([board = self(), session = session_](const absl::Status&) {
    if (session != board->session_) return;
    board->rearming_ = false;
    board->SendResyncs();
  });
}

void Switchboard::SendResyncs() {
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

std::shared_ptr<Session> Switchboard::NewSession(Url url, bool read_only) {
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

void Switchboard::ReportSetback(const absl::Status& error) {
  if (closed_) return;
  if (!std::exchange(in_setback_, true)) log().Warn(MessageOf(error));
  dispatcher_->SetObstacle(MessageOf(error));
  if (!IsTransient(error)) dispatcher_->RefuseAll(error);
}

void Switchboard::Attach(Route route) {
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

void Switchboard::BindTenure(std::shared_ptr<Session> twin) {
  twin_ = std::move(twin);
  if (twin_) RememberOwner(*twin_);
  twin_changes_ = twin_ ? twin_->OnChange([this] { OnSessionChange(); }) : Subscription();
  OnSessionChange();
}

Future<void> Switchboard::Pause(std::string_view detail) {
  Future<void> drained = dispatcher_->Shut();
  if (told_established_ && !closed_) {
    Announce(SessionEventType::kSessionLost, SessionCause::kMigration, detail);
  }
  return drained;
}

void Switchboard::Resume() {
  if (!paused()) return;
  dispatcher_->Open();
  SendResyncs();
  OnSessionChange();
}

void Switchboard::OnSessionChange() {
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
    return Announce(SessionEventType::kSessionLost, session->cause(), session->detail());
  }

  tenure_->Extend(twin_ ? std::min(session->deadline(), twin_->deadline()) : session->deadline());
  if (session->connected()) dispatcher_->Wake();
  if (session->connected() == told_disconnected_) {
    Announce(
        told_disconnected_ ? SessionEventType::kReconnected : SessionEventType::kConnectionLost,
        SessionCause::kNetwork, told_disconnected_ ? session->url().ToString() : session->detail());
  }
  if (session_ && !told_established_ && !paused()) {
    const absl::Status tokens = CheckTokensRise();
    Announce(SessionEventType::kSessionReestablished, loss_cause_,
             tokens.ok() ? session->url().ToString() : MessageOf(tokens));
  }
}

void Switchboard::Announce(SessionEventType type, SessionCause cause, std::string_view detail) {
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

void Switchboard::RememberOwner(const Session& session) {
  owners_.emplace_back(session.url(), session.id());
  if (owners_.size() > kEarlierSessionsKept) owners_.erase(owners_.begin());
}

bool Switchboard::IsEarlierSession(SessionId session) const {
  if (!session_ || session == session_->id()) return false;
  return std::any_of(owners_.begin(), owners_.end(), [&](const auto& owner) {
    return owner.second == session && owner.first == session_->url();
  });
}

// A store that is not what it was.

void Switchboard::ReportBreak(std::string_view evidence) {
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
void Switchboard::ReportRewind(std::string_view evidence) {
  RequireEpoch(highest_epoch_ + 1);
  ReportBreak(evidence);
}

void Switchboard::RequireEpoch(std::uint32_t epoch) {
  continuity_.least_epoch = std::max(continuity_.least_epoch, epoch);
}

absl::Status Switchboard::CheckTokensRise() const {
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

Future<void> Switchboard::Close() {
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

Subscription Switchboard::OnSessionEvent(std::function<void(const SessionEvent&)> listener) {
  return closed_ ? Subscription() : session_events_.Add(std::move(listener));
}

Subscription Switchboard::OnWrite(std::function<void(const std::string&)> listener) {
  return closed_ ? Subscription() : dispatcher_->written().Add(std::move(listener));
}

Subscription Switchboard::OnStats(std::function<void(StoreStats&)> listener) {
  return closed_ ? Subscription() : stats_.Add(std::move(listener));
}

Subscription Switchboard::OnClose(std::function<void()> listener) {
  if (!closed_) return closing_.Add(std::move(listener));
  // Too late to hear of it in the usual way.
  auto pending = std::make_shared<std::function<void()>>(std::move(listener));
  loop()->Post([pending] {
    if (const auto late = std::exchange(*pending, nullptr)) late();
  });
  return Subscription([pending] { *pending = nullptr; });
}

StoreStats Switchboard::Stats() const {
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

std::shared_ptr<Switchboard> BoardOf(const Store& store) {
  return std::static_pointer_cast<Switchboard>(StoreAccess::EngineOf(store));
}

Future<Route> CurrentRoute(std::shared_ptr<Switchboard> board) {
  while (true) {
    const absl::Status ready = co_await board->Ready();
    METASTORE_CO_CHECK(ready);
    if (board->dispatcher().route().session) co_return board->dispatcher().route();
  }
}

}  // namespace metastore::internal
