#include "core/store_core.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/capabilities.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

// Far more than can still have records on a server.
constexpr std::size_t kEarlierSessionsKept = 256;

}  // namespace

absl::Status StoreClosed() { return MakeError(Error::kClosed, "the store is closed"); }

StoreCore::StoreCore(Options given)
    : client_(std::make_shared<ClientProfile>(std::move(given))),
      callback_thread_(options().callbacks ? nullptr : NewEventLoop()),
      callbacks_(std::make_shared<CallbackExecutor>(
          callback_thread_ ? callback_thread_ : options().callbacks, log())),
      admission_(options(), *callbacks_),
      dispatcher_(std::make_shared<Dispatcher>(loop(), options(), admission_)),
      watches_(std::make_shared<StoreWatches>(log())),
      used_capabilities_(std::make_shared<UsedCapabilities>(client_, dispatcher_)) {}

// Calls.

Time StoreCore::DeadlineFor(std::optional<Duration> timeout) const {
  constexpr Duration kLongest = std::chrono::hours(24 * 365 * 100);
  return loop()->Now() +
         std::clamp(timeout.value_or(options().timeout), Duration::zero(), kLongest);
}

template <typename T, typename Request>
Future<T> StoreCore::Enqueue(Request request) {
  auto [call, future] = Call::Make<T>(std::move(request), nullptr);
  dispatcher_->Add(*call);
  return std::move(future);
}

Future<void> StoreCore::Ready() { return Enqueue<void>(ReadCall{"/", {}}); }

Future<std::optional<Record>> StoreCore::Get(std::string path, ReadOptions options) {
  return Enqueue<std::optional<Record>>(ReadCall{std::move(path), options});
}

Future<std::vector<std::string>> StoreCore::Children(std::string path, ReadOptions options) {
  return Enqueue<std::vector<std::string>>(ReadCall{std::move(path), options});
}

Future<Written> StoreCore::Submit(WriteCall call) {
  if (!closed_ && call.tenure && call.tenure->ended()) {
    return Future<Written>::Ready(
        MakeError(Error::kSessionLost, "the session ended before the write was sent"));
  }
  return Enqueue<Written>(std::move(call));
}

Future<void> StoreCore::Use(Capability capability) {
  const auto keep = shared_from_this();
  if (closed_) co_return StoreClosed();
  used_capabilities_->Add(capability);
  if (!session_) {
    const absl::Status ready = co_await Ready();
    METASTORE_CO_CHECK(ready);
  }
  Future<void> noting = used_capabilities_->Noted();
  if (!noting.ready()) {
    const absl::Status late = MakeError(
        Error::kTimeout, fmt::format("the use of {} was not noted within {}", Name(capability),
                                     FormatDuration(options().timeout)));
    noting = WithDeadline(*loop(), std::move(noting), DeadlineFor(), late);
  }
  const absl::Status noted = co_await noting;
  METASTORE_CO_CHECK(noted);
  co_return used_capabilities_->CheckKept(capability);
}

Future<void> StoreCore::Sleep(Duration delay) {
  if (closed_) co_return StoreClosed();
  Signal closing(*loop());
  const Subscription listening = closing_.Add([&closing] { closing.Notify(); });
  const auto keep = shared_from_this();
  (void)co_await closing.Wait(loop()->Now() + delay);
  co_return closed_ ? StoreClosed() : absl::OkStatus();
}

Future<Route> StoreCore::CurrentRoute() {
  const auto keep = shared_from_this();
  while (true) {
    const absl::Status ready = co_await Ready();
    METASTORE_CO_CHECK(ready);
    if (session_) co_return dispatcher_->route();
  }
}

// Sessions.

std::shared_ptr<Session> StoreCore::NewSession(Url url, bool read_only) {
  if (!session_ && !closed_) {
    dispatcher_->RefuseAll(absl::OkStatus());
    if (!in_setback_) {
      dispatcher_->SetObstacle(fmt::format(
          "no answer from {}, which has neither opened a session nor refused one; check that its "
          "server is running, and that the URL has the scheme and client port of that server",
          url.ToString()));
    }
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
  AssertOnLoop(*loop());
  METASTORE_CHECK(!session_ == !tenure_ && !route.session->ended());
  if (closed_) return;
  if (session_) {
    dispatcher_->Detach("the store is moving");
  } else {
    tenure_ = std::make_shared<Tenure>();
  }
  session_ = route.session;
  traits_ = session_->traits();
  continuity_.SetEpoch(route.epoch);
  // Nothing else in a store that went back shows it, so `doctor` relies on this.
  if (continuity_.least_epoch() > route.epoch && !options().read_only && session_->full().ok()) {
    loop()->Post([session = session_, least = continuity_.least_epoch()] {
      session->UpdateMemberRecord("leastEpoch", least).Detach();
    });
  }
  RememberOwner(*session_);
  in_setback_ = false;
  dispatcher_->Attach(std::move(route), tenure_);
  used_capabilities_->SetSession(session_);
  session_->PingWhile([weak = weak_from_this()] {
    const auto self = weak.lock();
    return self && self->IsIdle();
  });
  session_changes_ = session_->OnChange([this] { OnSessionChange(); });
  watches_->SetSession(session_);
  log().Info("connected to " + session_->url().ToString());
  BindTenure(nullptr);
}

// Whether nothing rests on the session's deadline. A watch does: a server that is cut off sends no
// events, and caches stop answering only when the deadline has passed.
bool StoreCore::IsIdle() const {
  return dispatcher_->idle() && dispatcher_->ephemerals()->empty() && watches_->empty() &&
         !paused() && !target_session_;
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
  watches_->SetPaused(true);
  if (told_established_ && !closed_) {
    TellListeners(SessionEventType::kSessionLost, SessionCause::kMigration, detail);
  }
  return drained;
}

void StoreCore::Resume() {
  if (!paused()) return;
  dispatcher_->Open();
  watches_->SetPaused(false);
  OnSessionChange();
}

void StoreCore::OnSessionChange() {
  if (!session_) return;
  const auto keep = shared_from_this();
  const std::shared_ptr<Session> session = session_;
  if (session->ended()) {
    std::exchange(tenure_, nullptr)->End();
    session_ = nullptr;
    watches_->SetSession(nullptr);
    session_changes_.Cancel();
    if (closed_) return dispatcher_->Detach("the store was closed");
    ++sessions_lost_;
    dispatcher_->Detach(
        fmt::format("lost the session with {}: {}", session->url().ToString(), session->detail()));
    return TellListeners(SessionEventType::kSessionLost, session->cause(), session->detail());
  }

  tenure_->SetDeadline(target_session_ ? std::min(session->deadline(), target_session_->deadline())
                                       : session->deadline());
  if (session->connected()) dispatcher_->Wake();
  if (session->connected() == told_disconnected_) {
    TellListeners(
        told_disconnected_ ? SessionEventType::kReconnected : SessionEventType::kConnectionLost,
        SessionCause::kNetwork, told_disconnected_ ? session->url().ToString() : session->detail());
  }
  if (session_ && !told_established_ && !paused()) {
    const absl::Status tokens = continuity_.CheckTokensRise();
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
  continuity_.CountBreak(evidence);
  log().Warn(continuity_.Explain());
  // A store that went back may give the ids of our earlier sessions to other clients, whose records
  // IsEarlierSession would then take for ours.
  owners_.clear();
  if (const auto session = session_) session->End(SessionCause::kExpired, continuity_.cause());
}

void StoreCore::ReportRewind(std::string_view evidence) {
  continuity_.RequireNewEpoch();
  ReportBreak(evidence);
}

Future<void> StoreCore::Close() {
  const auto keep = shared_from_this();
  if (before_close_) (void)co_await before_close_();
  co_return co_await CloseNow();
}

Future<void> StoreCore::CloseNow() {
  before_close_ = nullptr;
  const bool first = !std::exchange(closed_, true);
  // Queued calls learn that the store closed, and not merely that the session ended.
  dispatcher_->RefuseAll(StoreClosed());
  if (first) closing_.Notify();
  std::vector<Future<void>> closing;
  for (const auto& weak : std::vector(sessions_)) {
    if (const auto session = weak.lock()) closing.push_back(session->Close());
  }
  dispatcher_->RefuseAll(StoreClosed());
  BindTenure(nullptr);
  watches_->FailAll(StoreClosed());
  closing_.Clear();
  session_events_.Clear();
  stats_.Clear();
  dispatcher_->written().Clear();
  return AllOf(std::move(closing));
}

// Listeners.

Subscription StoreCore::Watch(std::string path, std::function<void(const Event&)> listener,
                              std::optional<Promise<void>> armed) {
  AssertOnLoop(*loop());
  if (!closed_) return watches_->Add(std::move(path), std::move(listener), std::move(armed));
  if (armed) armed->Set(StoreClosed());
  return {};
}

Future<void> StoreCore::StartWatch(std::string path, std::function<void(const Event&)> listener,
                                   Subscription& subscription) {
  const auto keep = shared_from_this();
  const Time deadline = DeadlineFor();
  // This knows why a store is out of reach, which a watch that never starts would not say.
  const absl::Status ready = co_await Ready();
  METASTORE_CO_CHECK(ready);

  const absl::Status late =
      MakeError(Error::kTimeout, fmt::format("the server did not start to watch {} within {}",
                                             Quote(path), FormatDuration(options().timeout)));
  Promise<void> armed;
  Future<void> started = WithDeadline(*loop(), armed.future(), deadline, late);
  subscription = Watch(path, std::move(listener), std::move(armed));
  co_return co_await started;
}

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

}  // namespace metastore::internal
