// The inside of a Store, as locks, caches and recipes use it.
#pragma once

#include <metastore/backend.h>
#include <metastore/store.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/async.h"
#include "core/callbacks.h"

namespace metastore::internal {

// A span of time in which the store's ephemeral records stay its own. It begins with a session and
// ends when one is lost. A migration does not end it, since the records move along. Thread-safe.
class Tenure {
 public:
  // Whether no server can have swept the records by `now`. It can be false for a while and true
  // again while a migration is in doubt. After fork(), the records are the parent's alone.
  bool ValidAt(Time now) const { return now < deadline_.load() && !process_.inherited(); }
  bool ended() const { return deadline_.load() == Time::min(); }

  void Extend(Time deadline) { deadline_.store(deadline); }
  void End() { deadline_.store(Time::min()); }

 private:
  const ProcessBound process_;
  std::atomic<Time> deadline_ = Time();
};

// A token is `epoch << kRevisionBits | revision`, where the epoch counts migrations, restores and
// raises.
inline constexpr int kRevisionBits = 53;
inline constexpr std::uint32_t kMaxEpoch = (1U << (63 - kRevisionBits)) - 1;
// The top of each epoch is kept for the tokens of queued locks that a migration has moved.
inline constexpr std::int64_t kTokensBetweenStores = std::int64_t{1} << 44;
inline constexpr std::int64_t kRevisionLimit =
    (std::int64_t{1} << kRevisionBits) - 1 - kTokensBetweenStores;

inline std::uint32_t EpochOf(Token token) { return token >> kRevisionBits; }
inline Token LastTokenOf(std::uint32_t epoch) {
  return Token{epoch} << kRevisionBits | ((Token{1} << kRevisionBits) - 1);
}

// Whether the store still has the history that this client has seen of it.
struct Continuity {
  // How often it turned out to be wiped, restored or replaced. What was learned under a lower count
  // may never have happened in the store as it is now.
  std::uint64_t breaks = 0;
  // What showed the latest break.
  std::string cause;
  // A token of a lower epoch could be below one that was handed out, so none may be granted.
  std::uint32_t least_epoch = 0;
};

struct WriteCall {
  explicit WriteCall(Write what) : write(std::move(what)) {}

  Write write;
  std::optional<Duration> timeout;
  // If set, the write is sent only while this lasts, and otherwise fails with kSessionLost.
  std::shared_ptr<const Tenure> tenure;
  // If set, it is asked just before the write is sent. An error fails the write unsent.
  std::function<absl::Status()> precondition;
};

// Checks a user's write against the rules in store.h, and gives the call for it.
absl::StatusOr<WriteCall> MakePut(std::string_view path, std::string value,
                                  const PutOptions& options);
absl::StatusOr<WriteCall> MakeDelete(std::string_view path, const DeleteOptions& options);

// Every method belongs to the loop unless it says otherwise. Listeners run on the loop too, each
// from a task of its own or the engine's, never from inside a call to the engine; they must not
// run user code. Subscriptions made here must be cancelled or destroyed on the loop.
//
// Paths are not validated, private ones are allowed, and no call is refused as overload: callers
// bound their own work. The futures have no home executor, so give users only those from Run.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  virtual ~Engine() = default;

  // Any thread.
  virtual const std::shared_ptr<EventLoop>& loop() const = 0;
  // Any thread. Runs user code, in order, and logs what it throws.
  virtual const std::shared_ptr<CallbackExecutor>& callbacks() const = 0;
  virtual const Options& options() const = 0;  // any thread
  virtual const Log& log() const = 0;          // any thread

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

  // Any thread. Counts a user's call against the limits in Options, until it is discharged.
  virtual absl::Status Admit(std::size_t bytes) = 0;
  virtual void Discharge(std::size_t bytes) = 0;

  // As on Store. A fresh Get also waits until this store's earlier writes to the path have been
  // answered or have failed, even those whose callers have timed out.
  virtual Future<void> Ready() = 0;
  virtual Future<std::optional<Record>> Get(std::string path, ReadOptions options = {}) = 0;
  virtual Future<std::vector<std::string>> Children(std::string path, ReadOptions options = {}) = 0;
  // A guard gives kUnsupported where the backend has none. Versions from before a migration are
  // translated, a guard's too.
  virtual Future<Written> Submit(WriteCall call) = 0;

  // Reports changes at and below `path`. `armed`, if given, completes when they start, however
  // long that takes, or fails when the subscription or the store ends or the server refuses. From
  // then on, kResync follows every new session and every migration. While the server refuses, the
  // engine asks again every second, and a kResync after each try stands in for the events.
  virtual Subscription Watch(std::string path, std::function<void(const Event&)> listener,
                             std::optional<Promise<void>> armed = std::nullopt) = 0;

  // As on Store, except that the first session gives kSessionReestablished too.
  virtual Subscription OnSessionEvent(std::function<void(const SessionEvent&)> listener) = 0;

  // Names the path of each of this store's writes that was sent, just before its future completes.
  virtual Subscription OnWrite(std::function<void(const std::string& path)> listener) = 0;

  // Lets a layer add its figures to Store::Stats.
  virtual Subscription OnStats(std::function<void(StoreStats&)> listener) = 0;

  // Runs `listener` once when the store closes. Pending and later calls fail with kClosed, and the
  // end of the session removes its ephemeral records.
  virtual Subscription OnClose(std::function<void()> listener) = 0;
  virtual bool closed() const = 0;
  virtual Future<void> Close() = 0;

  // Waits for `delay`; fails early with kClosed.
  virtual Future<void> Sleep(Duration delay) = 0;

  // The present tenure; null between sessions. `Stat::in_this_session` speaks of the tenure that
  // was present when the read completed, so compare this before and after.
  virtual std::shared_ptr<const Tenure> tenure() const = 0;
  // Whether a migration has paused writes. It holds from its kSessionLost to kSessionReestablished.
  virtual bool paused() const = 0;
  // Those of the latest session. A migration can change them.
  virtual const Traits& traits() const = 0;
  // Whether `session` is one of this store's recent ones, other than the present.
  virtual bool IsEarlierSession(SessionId session) const = 0;

  virtual const Continuity& continuity() const = 0;
  // kCorrupt, with the cause and the remedy, while the store's epoch is below the least one.
  virtual absl::Status CheckTokensRise() const = 0;
  // For a layer that has proof that the store's revisions went back. It ends the present session.
  virtual void ReportRewind(std::string_view evidence) = 0;
};

struct StoreAccess {
  // Holding the engine does not keep the store open; holding a Store does.
  static const std::shared_ptr<Engine>& EngineOf(const Store& store);
  static Store Adopt(std::shared_ptr<Engine> engine);
};

}  // namespace metastore::internal
