// One backend, from its first connection to the end of its session.
#pragma once

#include <metastore/backend.h>
#include <metastore/store.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/async.h"
#include "core/fanout.h"
#include "core/json.h"

namespace metastore::internal {

// What all of one client's sessions share.
struct ClientProfile {
  // Fills in the loop, if the options have none.
  explicit ClientProfile(Options given);

  Options options;
  Log log;
  // Drawn on the loop, by the first session.
  std::string identity;
  // Fields of each member record, beside those that the session adds.
  Json member = Json::Object();
};

// Parses `url`, and gives kInvalidArgument if it, an option or the credentials file cannot work.
absl::StatusOr<Url> CheckOpening(std::string_view url, const Options& options);

// Whether a call that failed so changed nothing, and may succeed later or on another session.
bool IsTransient(const absl::Status& status);

// Keeps a session alive, knows until when it surely is, and is the only caller of its backend.
// It belongs to the loop. Its owner must call End.
class Session final : public BackendListener, public std::enable_shared_from_this<Session> {
 public:
  using Readings = std::vector<Result<std::optional<Record>>>;
  using Outcomes = std::vector<Result<Written>>;

  Session(std::shared_ptr<ClientProfile> client, Url url, bool read_only);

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
  bool ended() const { return state_ == State::kEnded; }
  // Whether the server answers.
  bool connected() const { return state_ == State::kLive && linked_ && !silent_; }
  // The server cannot expire the session before this.
  Time deadline() const { return deadline_; }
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

  // One request each, with Backend's contract. A reply that comes after the deadline counts only
  // if the server can vouch for it.
  Future<Readings> Get(std::vector<std::string> paths, bool fresh);
  Future<std::vector<std::string>> Children(std::string path, bool fresh);
  Future<Outcomes> Apply(std::vector<Write> writes);

  // For the library's own work. These batch any amount, read fresh, and try again for as long as
  // the session lives, after which they give kSessionLost. No two writes may share a path.
  Future<std::optional<Record>> Read(std::string path);
  Future<std::vector<std::optional<Record>>> ReadAll(std::vector<std::string> paths);
  Future<std::vector<std::string>> List(std::string path);
  Future<Written> Commit(Write write);
  Future<Outcomes> CommitAll(std::vector<Write> writes);
  Future<void> FlushWatches();
  Future<std::int64_t> NextSequence(std::string parent);
  Future<void> AdvanceSequence(std::string parent, std::int64_t next);
  Future<void> RaiseVersions(std::int64_t floor);
  Future<Readings> ReadFromTop(std::vector<std::string> paths);
  Future<std::int64_t> Count(std::vector<std::string> skip);
  Future<std::vector<std::string>> Restricted(std::vector<std::string> paths);
  Future<void> CheckRoom(std::uint64_t records, std::uint64_t bytes);
  // This one is not tried again, since pages would repeat.
  Future<void> Scan(std::string path, ScanOptions options, PageHandler handler);

  // Sets a field of the member record.
  Future<void> UpdateMemberRecord(std::string key, Json value);

  // Reports events at and below `path`, kChildrenChanged included. Private paths reach only
  // watchers of private paths. `armed` completes when the server watches, or fails.
  Subscription Watch(std::string path, std::function<void(const Event&)> listener,
                     std::optional<Promise<void>> armed = std::nullopt);
  // As BackendListener::OnStrayKey.
  Fanout<const std::string&>& stray_keys() { return stray_keys_; }

 private:
  enum class State { kOpening, kLive, kEnded };
  struct WatchedPath {
    Fanout<const Event&> listeners;
    bool armed = false;
    std::vector<Promise<void>> waiting;
  };

  void OnDisconnected(std::string_view cause) override;
  void OnReconnected() override;
  void OnExpired(std::string_view cause) override;
  void OnEvent(Event event) override;
  void OnStrayKey(std::string key) override { stray_keys_.Notify(key); }
  void OnTimeoutChanged(Duration timeout, Time sent) override;

  Future<void> Establish();
  Future<void> Register();
  Future<void> KeepAlive();
  void Renew(Time sent);
  void SetDeadline(Time deadline);
  absl::Status Lost() const;
  void EndIfLost(const absl::Status& status);
  // Waits a little before another attempt; kSessionLost if there is none to make.
  Future<void> Pause(Backoff& backoff);
  template <typename T>
  Future<T> Persist(std::function<Future<T>()> attempt);
  template <typename Item, typename Answer>
  Future<std::vector<Result<Answer>>> InBatches(
      std::vector<Item> items,
      std::function<Future<std::vector<Result<Answer>>>(std::vector<Item>)> send);

  Future<void> ArmWatch(std::string path);
  void DropIfUnwatched(const std::string& path);
  void Deliver(const Event& event);

  const std::shared_ptr<ClientProfile> client_;
  const Url url_;
  const bool read_only_;
  bool opens_if_full_ = false;
  std::shared_ptr<Backend> backend_;
  SessionInfo info_;
  Json member_;
  std::int64_t first_revision_ = 0;
  std::int64_t highest_revision_ = 0;

  State state_ = State::kOpening;
  bool linked_ = true;   // as the backend reports
  bool silent_ = false;  // heartbeats go unanswered
  // When the last answered heartbeat was sent.
  Time renewed_;
  Time deadline_ = Time::max();
  SessionCause cause_ = SessionCause::kNetwork;
  std::string detail_;
  Fanout<> changes_;
  Timer silence_timer_;
  Timer deadline_timer_;
  Signal beat_;
  bool closed_ = false;
  std::vector<Promise<void>> awaiting_close_;

  std::map<std::string, WatchedPath, std::less<>> watches_;
  Fanout<const std::string&> stray_keys_;
};

// What a write counts for in a batch.
inline std::size_t SizeOf(const Write& write) {
  return write.path.size() + write.value.size() + (write.guard ? write.guard->path.size() : 0);
}

}  // namespace metastore::internal
