#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "core/dispatcher.h"
#include "core/session.h"

namespace metastore::internal {

// The StoreCore: it keeps calls, watches and listeners while sessions come and go. A router, the
// DualStore, tells it which session to use and when to pause. It belongs to the loop.
class StoreCore final : public std::enable_shared_from_this<StoreCore> {
 public:
  explicit StoreCore(Options options);

  const std::shared_ptr<EventLoop>& loop() const { return client_->options.loop; }
  const std::shared_ptr<CallbackExecutor>& callbacks() const { return callbacks_; }
  const Options& options() const { return client_->options; }
  const Log& log() const { return client_->log; }
  // Any thread. Calls `work`, which returns a Future, on the loop, and gives the user's future for
  // it; or kOverloaded if too many calls are pending. `work` is destroyed once it has returned, so
  // it must not be a coroutine itself. `bytes` is the size of what the call is to write.
  template <typename Work>
  auto Run(Work work, std::size_t bytes = 0) -> decltype(work()) {
    using T = typename decltype(work())::value_type;
    if (absl::Status admitted = Admit(bytes); !admitted.ok()) return Refuse<T>(std::move(admitted));
    Promise<T> promise(callbacks());
    Future<T> future = promise.future();
    loop()->Post([self = shared_from_this(), work = std::move(work), bytes,
                  promise = std::move(promise)]() mutable {
      work().OnReady([self, bytes, promise = std::move(promise)](Result<T> result) mutable {
        self->Discharge(bytes);
        promise.Set(std::move(result));
      });
    });
    return future;
  }

  // Any thread. A user's future that has failed.
  template <typename T>
  Future<T> Refuse(absl::Status error) {
    Promise<T> promise(callbacks());
    Future<T> future = promise.future();
    promise.Set(std::move(error));
    return future;
  }

  absl::Status Admit(std::size_t bytes);
  void Discharge(std::size_t bytes);

  Future<void> Ready();
  Future<std::optional<Record>> Get(std::string path, ReadOptions options = {});
  Future<std::vector<std::string>> Children(std::string path, ReadOptions options = {});
  Future<Written> Submit(WriteCall call);
  Subscription Watch(std::string path, std::function<void(const Event&)> listener,
                     std::optional<Promise<void>> armed = std::nullopt);
  Subscription OnSessionEvent(std::function<void(const SessionEvent&)> listener);
  Subscription OnWrite(std::function<void(const std::string&)> listener);
  Subscription OnStats(std::function<void(StoreStats&)> listener);
  Subscription OnClose(std::function<void()> listener);
  bool closed() const { return closed_; }
  Future<void> Close();
  Future<void> Sleep(Duration delay);
  std::shared_ptr<const Tenure> tenure() const { return tenure_; }
  bool paused() const { return dispatcher_->shut(); }
  const Traits& traits() const { return traits_; }
  bool IsEarlierSession(SessionId session) const;
  const Continuity& continuity() const { return continuity_; }
  absl::Status CheckTokensRise() const;
  void ReportRewind(std::string_view evidence);

  // For Store.
  Dispatcher& dispatcher() { return *dispatcher_; }
  StoreStats Stats() const;
  // Whether the kSessionReestablished that is being reported is the store's first.
  bool first_establishment() const { return establishments_ == 1; }
  // Null if the user's executor runs the callbacks. Any thread.
  const std::shared_ptr<EventLoop>& callback_thread() const { return callback_thread_; }

  // For the router.
  ClientProfile& client() { return *client_; }
  // A session that has not been opened yet. Close ends it, if nothing else has.
  std::shared_ptr<Session> NewSession(Url url, bool read_only);
  // Tells waiting calls why there is no session. They fail at once, unless the error is transient.
  void ReportSetback(const absl::Status& error);
  // Sends calls this way, until its session ends. If another route is in use, this one takes over
  // its tenure, and so must already have its ephemeral records.
  void Attach(Route route);
  // Shuts the write gate, and completes when no write is in flight. Events are withheld meanwhile:
  // once others have moved on, the source reports the end of records that live on in the target.
  Future<void> Pause(std::string_view detail);
  void Resume();
  // Keeps the tenure within this session's deadline too. Null undoes it.
  void BindTenure(std::shared_ptr<Session> target);
  // The store is not the one that this client knew. If that has a session, it ends. Locks are lost,
  // and watches resync on the next one. ReportRewind is this, and refuses locks until a raise.
  void ReportBreak(std::string_view evidence);
  // No token below this epoch may be granted from now on.
  void RequireEpoch(std::uint32_t epoch);

 private:
  struct Watcher {
    std::string path;
    std::function<void(const Event&)> listener;
    // Until it is first armed.
    std::optional<Promise<void>> armed;
    bool owed_resync = false;
    Subscription on_session;
  };

  template <typename Kind>
  auto Enqueue(WriteCall request, bool fresh);
  Future<void> Arm(const std::shared_ptr<Watcher>& watcher);
  void RearmWatches();
  void SendResyncs();
  void RememberOwner(const Session& session);
  void OnSessionChange();
  void TellListeners(SessionEventType type, SessionCause cause, std::string_view detail);

  const std::shared_ptr<ClientProfile> client_;
  const std::shared_ptr<EventLoop> callback_thread_;
  const std::shared_ptr<CallbackExecutor> callbacks_;
  std::atomic<std::size_t> admitted_calls_ = 0;
  std::atomic<std::size_t> admitted_bytes_ = 0;
  const std::shared_ptr<Dispatcher> dispatcher_;

  std::shared_ptr<Session> session_;
  std::shared_ptr<Session> target_session_;
  Subscription session_changes_;
  Subscription target_changes_;
  std::vector<std::weak_ptr<Session>> sessions_;
  // Those that may own records of ours. Ids mean nothing without their store.
  std::vector<std::pair<Url, SessionId>> owners_;
  std::shared_ptr<Tenure> tenure_;
  Traits traits_;
  Continuity continuity_;
  // Of the latest route, and the highest of any.
  std::uint32_t epoch_ = 0;
  std::uint32_t highest_epoch_ = 0;

  // What listeners were last told.
  bool told_established_ = false;
  bool told_disconnected_ = false;
  SessionCause loss_cause_ = SessionCause::kNetwork;
  std::uint64_t establishments_ = 0;
  std::uint64_t sessions_lost_ = 0;
  bool in_setback_ = false;
  bool closed_ = false;

  std::map<std::uint64_t, std::shared_ptr<Watcher>> watchers_;
  std::uint64_t last_watcher_ = 0;
  bool rearming_ = false;
  Fanout<const SessionEvent&> session_events_;
  Fanout<StoreStats&> stats_;
  Fanout<> closing_;
};

struct StoreAccess {
  // Holding the core does not keep the store open; holding a Store does.
  static const std::shared_ptr<StoreCore>& CoreOf(const Store& store);
  static Store Adopt(std::shared_ptr<StoreCore> core);
};

// Waits until the core has a session, for work that passes by its dispatcher. On the loop.
Future<Route> CurrentRoute(std::shared_ptr<StoreCore> core);

}  // namespace metastore::internal
