// The inside of a Store, as locks, recipes and migration use it.
#pragma once

#include <memory>
#include <vector>

#include "core/admission.h"
#include "core/continuity.h"
#include "core/dispatcher.h"
#include "core/relay.h"
#include "core/store_watches.h"

namespace metastore::internal {

class UsedCapabilities;

absl::Status StoreClosed();

// What lasts while sessions come and go: calls, watches and listeners. A Reconnector gives it each
// session, and a migration tells it when to pause.
//
// Every method belongs to the loop unless it says otherwise. Listeners run on the loop too, never
// from inside a call to the core, and must not run user code. Subscriptions made here must be
// cancelled or destroyed on the loop.
//
// Paths are not validated, private ones are allowed, and no call is refused as overload: callers
// bound their own work. The futures have no home executor, so give users only those from Run.
class StoreCore final : public std::enable_shared_from_this<StoreCore> {
 public:
  explicit StoreCore(Options options);

  // For any thread.

  const std::shared_ptr<EventLoop>& loop() const { return client_->options.loop; }
  // Runs user code, in order, and logs what it throws.
  const std::shared_ptr<CallbackExecutor>& callbacks() const { return callbacks_; }
  // Null if the user's executor runs the callbacks.
  const std::shared_ptr<EventLoop>& callback_thread() const { return callback_thread_; }
  const Options& options() const { return client_->options; }
  const Log& log() const { return client_->log; }
  Admission& admission() { return admission_; }
  // The deadline of a call that starts now.
  Time DeadlineFor(std::optional<Duration> timeout = std::nullopt) const;

  // CallOnLoop for a user's call that is to write `bytes`. Too many pending calls give kOverloaded.
  template <typename Work, typename Done>
  void RunInto(Done done, Work work, std::size_t bytes = 0) {
    if (absl::Status room = admission_.Admit(bytes); !room.ok()) return done(std::move(room));
    CallOnLoop(*loop(), std::move(work),
               [self = shared_from_this(), bytes, done = std::move(done)](auto result) mutable {
                 self->admission_.Discharge(bytes);
                 done(std::move(result));
               });
  }
  // As RunInto, but gives the user's future.
  template <typename Work>
  auto Run(Work work, std::size_t bytes = 0) {
    Promise<typename decltype(work())::value_type> promise(callbacks_);
    auto future = promise.future();
    RunInto(Completing(std::move(promise)), std::move(work), bytes);
    return future;
  }
  // As Run, but never refused, since letting go of something must work under overload too.
  template <typename Work>
  auto RunAlways(Work work) {
    return RunOnLoop(*loop(), callbacks_, std::move(work));
  }
  // A user's future that has failed.
  template <typename T>
  Future<T> Refuse(absl::Status error) {
    Promise<T> promise(callbacks_);
    Future<T> future = promise.future();
    promise.Set(std::move(error));
    return future;
  }
  template <typename... Args>
  auto NewRelay(std::function<void(const Args&...)> listener) const {
    return std::make_shared<Relay<Args...>>(loop(), callbacks_, std::move(listener));
  }

  // Calls.

  // As on Store. A fresh Get also waits until this store's earlier writes to the path have been
  // answered or have failed, even those whose callers have timed out.
  Future<void> Ready();
  Future<std::optional<Record>> Get(std::string path, ReadOptions options = {});
  Future<std::vector<std::string>> Children(std::string path, ReadOptions options = {});
  // A guard gives kUnsupported where the backend has none. Versions from before a migration are
  // translated, a guard's too.
  Future<Written> Submit(WriteCall call);
  // Call before each write that rests on `capability` for a user. It completes when the member
  // record says so, which is at once but for the first time, and has the deadline of an ordinary
  // call. It does not check that the backend has the capability.
  //   kUnsupported: a migration took it away, and its operator did not know of this client's use.
  Future<void> Use(Capability capability);
  // Waits for `delay`; fails early with kClosed.
  Future<void> Sleep(Duration delay);
  // Waits until there is a session, for work that passes by the dispatcher.
  Future<Route> CurrentRoute();
  StoreStats Stats() const;
  Future<void> Close();

  // Listeners.

  // As StoreWatches::Add.
  Subscription Watch(std::string path, std::function<void(const Event&)> listener,
                     std::optional<Promise<void>> armed = std::nullopt);
  // Watch into `subscription`, which must outlive the call. It completes when events start, and has
  // the deadline of an ordinary call.
  Future<void> StartWatch(std::string path, std::function<void(const Event&)> listener,
                          Subscription& subscription);
  // As on Store, except that the first session gives kSessionReestablished too.
  Subscription OnSessionEvent(std::function<void(const SessionEvent&)> listener);
  // Names the path of each of this store's writes that was sent, just before its future completes.
  Subscription OnWrite(std::function<void(const std::string& path)> listener);
  // Lets a layer add its figures to Store::Stats.
  Subscription OnStats(std::function<void(StoreStats&)> listener);
  // Runs `listener` once when the store closes. Pending and later calls fail with kClosed, and the
  // end of the session removes its ephemeral records.
  Subscription OnClose(std::function<void()> listener);
  // Close first waits for `work`, which can still make calls and must be brief. It is run once for
  // each call of Close. A store has one such function.
  void BeforeClose(std::function<Future<void>()> work) { before_close_ = std::move(work); }

  // State.

  bool closed() const { return closed_; }
  std::size_t watch_count() const { return watches_->size(); }
  // The present tenure; null between sessions. `Stat::in_this_session` speaks of the tenure that
  // was present when the read completed, so compare this before and after.
  std::shared_ptr<const Tenure> tenure() const { return tenure_; }
  // Whether a migration has paused writes. It holds from its kSessionLost to kSessionReestablished.
  bool paused() const { return dispatcher_->shut(); }
  // Those of the latest session. A migration can change them.
  const Traits& traits() const { return traits_; }
  // Whether `session` is one of this store's recent ones, other than the present.
  bool IsEarlierSession(SessionId session) const;
  // Whether the kSessionReestablished that is being reported is the store's first.
  bool first_establishment() const { return establishments_ == 1; }
  Continuity& continuity() { return continuity_; }
  // The store is not the one that this client knew. The session ends, locks are lost, and watches
  // resync on the next session. ReportRewind also refuses locks until tokens have been raised.
  void ReportBreak(std::string_view evidence);
  void ReportRewind(std::string_view evidence);

  // For the Reconnector and for migration.

  Dispatcher& dispatcher() { return *dispatcher_; }
  ClientProfile& client() { return *client_; }
  const std::shared_ptr<UsedCapabilities>& used_capabilities() const { return used_capabilities_; }
  // A session that has not been opened yet. Close ends it, if nothing else has.
  std::shared_ptr<Session> NewSession(Url url, bool read_only);
  // Tells waiting calls why there is no session. They fail at once, unless the error is transient.
  void ReportSetback(const absl::Status& error);
  // Sends calls this way, until its session ends. If another route is in use, this one takes over
  // its tenure, and so must already have its ephemeral records.
  void Attach(Route route);
  // Shuts the write gate, and completes when no write is in flight.
  Future<void> Pause(std::string_view detail);
  void Resume();
  // Keeps the tenure within the deadline of a migration's target session too. Null undoes it.
  void BindTenure(std::shared_ptr<Session> target);

 private:
  template <typename T, typename Request>
  Future<T> Enqueue(Request request);
  Future<void> CloseNow();
  bool IsIdle() const;
  void RememberOwner(const Session& session);
  void OnSessionChange();
  void TellListeners(SessionEventType type, SessionCause cause, std::string_view detail);

  const std::shared_ptr<ClientProfile> client_;
  const std::shared_ptr<EventLoop> callback_thread_;
  const std::shared_ptr<CallbackExecutor> callbacks_;
  Admission admission_;
  const std::shared_ptr<Dispatcher> dispatcher_;
  const std::shared_ptr<StoreWatches> watches_;
  const std::shared_ptr<UsedCapabilities> used_capabilities_;

  // There is a tenure exactly while there is a session.
  std::shared_ptr<Session> session_;
  std::shared_ptr<Tenure> tenure_;
  std::shared_ptr<Session> target_session_;
  Subscription session_changes_;
  Subscription target_changes_;
  std::vector<std::weak_ptr<Session>> sessions_;
  // Those that may own records of ours. Ids mean nothing without their store.
  std::vector<std::pair<Url, SessionId>> owners_;
  Traits traits_;
  Continuity continuity_;

  // What listeners were last told.
  bool told_established_ = false;
  bool told_disconnected_ = false;
  SessionCause loss_cause_ = SessionCause::kNetwork;
  std::uint64_t establishments_ = 0;
  std::uint64_t sessions_lost_ = 0;
  bool in_setback_ = false;
  bool closed_ = false;

  Fanout<const SessionEvent&> session_events_;
  Fanout<StoreStats&> stats_;
  Fanout<> closing_;
  std::function<Future<void>()> before_close_;
};

struct StoreAccess {
  // Holding the core does not keep the store open; holding a Store does.
  static const std::shared_ptr<StoreCore>& CoreOf(const Store& store);
  static Store Adopt(std::shared_ptr<StoreCore> core);
};

}  // namespace metastore::internal
