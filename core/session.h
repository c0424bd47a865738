// One backend, from its first connection to the end of its session.
#pragma once

#include <metastore/backend.h>
#include <metastore/store.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/async.h"
#include "core/client_profile.h"
#include "core/fanout.h"
#include "core/session_watches.h"

namespace metastore::internal {

// Whether a call that failed so changed nothing, and may succeed later or on another session.
bool IsTransient(const absl::Status& status);

// Keeps a session alive, knows until when it surely is, and is the only caller of its backend.
// It belongs to the loop. Its owner must call End.
class Session final : public BackendListener, public std::enable_shared_from_this<Session> {
 public:
  using Readings = std::vector<Result<std::optional<Record>>>;
  using Outcomes = std::vector<Result<Written>>;
  using CommitOutcomes = std::vector<Result<std::vector<Written>>>;

  Session(std::shared_ptr<ClientProfile> client, Url url, bool read_only);

  // Call before Open, to use another rule than that of the client's options.
  void SetInheritAcls(InheritAcls inherit) { inherit_acls_ = inherit; }
  // Call before Open. If the store is too full for the member record, the session opens without.
  void OpenEvenIfFull() { opens_if_full_ = true; }
  // Connects and, unless read-only, creates the member record. A failure ends the session.
  Future<void> Open();

  // Gives the session up. Calls that are open complete soon after. Only the first End counts.
  void End(SessionCause cause, std::string_view detail);
  // End, completing once the server has been told.
  Future<void> Close();

  // Looks at the clock, and ends the session if its deadline has passed.
  bool CheckAlive();
  bool ended() const { return state_ >= State::kEnded; }
  // Whether the server answers.
  bool connected() const { return state_ == State::kLive && linked_ && !silent_; }
  // The server cannot expire the session before this, unless the latest heartbeat was a ping.
  Time deadline() const { return deadline_; }
  // Lets pings take the place of heartbeats while `idle` says that nothing rests on the deadline.
  void PingWhile(std::function<bool()> idle) { idle_ = std::move(idle); }
  // Call before each request: it ends the pings. If it gives false, a request that rests on the
  // deadline must wait for OnChange.
  bool TrustDeadline();
  // Why it ended, or is not connected.
  SessionCause cause() const { return cause_; }
  const std::string& detail() const { return detail_; }
  // Runs after any of the above has changed.
  Subscription OnChange(std::function<void()> listener);

  const Url& url() const { return url_; }
  SessionId id() const { return info_.id; }
  const Traits& traits() const { return info_.traits; }
  const std::string& cluster() const { return info_.cluster; }
  const Json& member() const { return member_; }
  // Why it has no member record although it may write; OK if it has one, or is read-only.
  const absl::Status& full() const { return info_.full; }
  // That of its member record as it was created; 0 if it has none.
  std::int64_t first_revision() const { return first_revision_; }
  // The highest of any record that it has read or written.
  std::int64_t highest_revision() const { return highest_revision_; }
  EventLoop& loop() const { return *client_->options.loop; }

  // kSessionLost, with the cause.
  absl::Status Lost() const;

  // One request each, with Backend's contract; core/retrying.h has calls that try again. A reply
  // that comes after the deadline counts only if the server can vouch for it.
  Future<Readings> Get(std::vector<std::string> paths, bool fresh);
  Future<std::vector<std::string>> Children(std::string path, bool fresh);
  Future<Outcomes> Apply(std::vector<Write> writes);
  Future<Outcomes> ApplyInPlace(std::vector<const Write*> writes);
  Future<CommitOutcomes> Commit(std::vector<WriteSet> sets);
  Future<void> Scan(std::string path, ScanOptions options, PageHandler handler) {
    return Call(&Backend::Scan, std::move(path), options, std::move(handler));
  }
  // Any other method of the backend.
  template <typename T, typename... Params, typename... Args>
  Future<T> Call(Future<T> (Backend::*method)(Params...), Args... args) {
    const auto self = shared_from_this();
    if (!CheckAlive()) co_return Lost();
    Future<T> calling = (*backend_.*method)(std::move(args)...);
    Result<T> result = co_await calling;
    EndIfLost(StatusOf(result));
    if (!CheckAlive()) co_return Lost();
    co_return result;
  }

  // Sets a field of the member record. Calls that overlap write one after the other.
  Future<void> UpdateMemberRecord(std::string key, Json value);

  // As SessionWatches::Add.
  Subscription Watch(std::string path, std::function<void(const Event&)> listener,
                     std::optional<Promise<void>> armed = std::nullopt) {
    return watches_.Add(std::move(path), std::move(listener), std::move(armed));
  }
  // As BackendListener::OnStrayKey.
  Fanout<const std::string&>& stray_keys() { return stray_keys_; }

 private:
  friend class SessionWatches;
  // kEnded lasts until the server has been told, or has not answered for a while.
  enum class State { kOpening, kLive, kEnded, kClosed };

  void OnDisconnected(std::string_view cause) override;
  void OnReconnected() override;
  void OnExpired(std::string_view cause) override;
  void OnEvent(Event event) override;
  void OnStrayKey(std::string key) override { stray_keys_.Notify(key); }
  void OnTimeoutChanged(Duration timeout, Time sent) override;

  Future<void> Establish();
  Future<void> Register();
  Future<void> WriteMemberRecord();
  Background KeepAlive();
  void Renew(Time sent);
  void SetDeadline(Time deadline);
  void EndIfLost(const absl::Status& status);
  template <typename T>
  Future<T> AwaitOutcomes(Future<T> sent, std::size_t count);

  const std::shared_ptr<ClientProfile> client_;
  const Url url_;
  const bool read_only_;
  bool opens_if_full_ = false;
  InheritAcls inherit_acls_ = client_->options.inherit_acls;
  std::shared_ptr<Backend> backend_;
  SessionInfo info_;
  Json member_;
  Slots member_writers_;
  std::int64_t first_revision_ = 0;
  std::int64_t highest_revision_ = 0;

  State state_ = State::kOpening;
  bool linked_ = true;   // the backend reports a connection
  bool silent_ = false;  // heartbeats go unanswered
  // When the last answered heartbeat was sent, or the request that was granted a shorter timeout.
  Time renewed_;
  Time deadline_ = Time::max();
  std::function<bool()> idle_;
  // TrustDeadline has been called since the last heartbeat or ping was sent.
  bool used_ = false;
  // A ping has been sent since the last heartbeat that was answered.
  bool pinged_ = false;
  SessionCause cause_ = SessionCause::kNetwork;
  std::string detail_;
  Fanout<> changes_;
  Timer silence_timer_;
  Timer deadline_timer_;
  Signal beat_;
  WaitList<> awaiting_close_;

  SessionWatches watches_{*this};
  Fanout<const std::string&> stray_keys_;
};

// What a write counts for in a batch.
inline std::size_t SizeOf(const Write& write) {
  return write.path.size() + write.value.size() + (write.guard ? write.guard->path.size() : 0);
}

}  // namespace metastore::internal
