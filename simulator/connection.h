// One session's way to a simulated server: the messages on it, and what the server does with them.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "simulator/world.h"

namespace metastore::internal::sim {

bool IsWrite(testing::Operation::Kind kind);

struct Request {
  Request(testing::Operation::Kind kind, std::string path) : kind(kind) {
    write.path = std::move(path);
  }

  testing::Operation::Kind kind;
  // Of anything but a write, only the path.
  Write write;
  // Of a commit.
  WriteSet set;
  bool fresh = false;
  bool ping = false;
  // The number drawn for a put, the next of a sequence, or the floor of versions.
  std::optional<std::int64_t> number;
  // The one to shut out; 0 for all former members.
  SessionId session = 0;
  // As Backend::ContainWrites and Backend::ShutOutFormerMembers have it.
  bool contained = false;
  bool in_large_batch = false;
};

// Only the field that suits the request is set.
struct Answer {
  Answer() = default;

  absl::Status status;
  std::optional<Record> record;
  std::vector<std::string> names;
  std::vector<PathRow> rows;
  Written written;
  std::vector<Written> committed;
  std::string fence;
  std::int64_t number = 0;
};

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Process& process, Host& host, const BackendContext& context);

  const Process& process() const { return process_; }
  const Caller& caller() const { return caller_; }
  // What the server answered to kConnect.
  const SessionInfo& session_info() const { return session_info_; }

  // The client's side.

  // Sends requests of one sort as a batch. The future itself never fails.
  Future<std::vector<Answer>> Call(std::vector<Request> requests);
  void Unwatch(std::string path);
  // Fails the open calls, and tells the listener nothing more.
  void Abandon();
  // Abandon, and loses what is on its way.
  void Sever();

  // The server's side.

  void OnChange(const Change& change);
  void ReportExpiry();
  // The server has forgotten the session: it carries out no more of its requests.
  void Disown() { disowned_ = caller_.session != 0; }

  // The cluster's side.

  // Acts on the faults that the process and the server now have.
  void Refresh();
  // Sends the notifications that were held, and kResync, if wanted, for those that were dropped.
  void ReleaseEvents(bool resync);

 private:
  // Messages in one direction, which keep their order.
  struct Lane {
    Time last_arrival;
    std::deque<Task> stalled;
  };
  struct Batch {
    std::vector<Request> requests;
    std::vector<Answer> answers;
    std::size_t unanswered = 0;
    // The `epoch_` that it was sent in.
    std::uint64_t epoch = 0;
    Promise<std::vector<Answer>> promise;
  };
  using BatchPtr = std::shared_ptr<Batch>;

  void Send(Lane& lane, bool background, Task arrive);
  void SendBatch(const BatchPtr& batch);
  void Refuse(const BatchPtr& batch, const absl::Status& error);
  void LoseMessages();
  void FailOpenCalls(bool keep_watches);
  void Break();
  void Mend();
  void Tell(std::function<void(BackendListener&)> news);

  void Receive(const BatchPtr& batch, std::size_t index);
  std::vector<std::int64_t> ComparedRevisions(const Request& request) const;
  void Reply(const BatchPtr& batch, std::size_t index, Answer answer);
  Answer Perform(const Request& request);
  absl::Status Execute(const Request& request, Answer& answer);
  bool IsRefusedAsExpired(const Request& request) const;
  absl::Status CheckLimits(const Request& request) const;
  absl::Status NoRoom() const;

  RowPtr FindOnReplica(const std::string& path) const;
  std::vector<std::string> ChildrenOnReplica(const std::string& path) const;
  void CatchUp();
  void Notify(Event event);
  void Resync();
  // ZooKeeper orders notifications with replies; Oxia has a stream for them.
  Lane& event_lane() { return caller_.scope == Scope::kSession ? replies_ : events_; }

  Process& process_;
  Host& host_;
  World& world_;
  Caller caller_;
  const Duration session_timeout_;
  const bool read_only_;
  SessionInfo session_info_;
  std::weak_ptr<BackendListener> listener_;

  Lane requests_;
  Lane replies_;
  Lane events_;
  // Rises when the messages on their way are lost.
  std::uint64_t epoch_ = 0;
  std::vector<BatchPtr> open_;
  bool connected_ = false;
  bool broken_ = false;
  bool disowned_ = false;

  WatchSet watches_;
  // What a lagging replica still has for the paths that have changed, and has yet to report.
  std::map<std::string, RowPtr> stale_rows_;
  std::vector<Event> unapplied_;
  // What a fault keeps back.
  std::vector<Event> held_events_;
  std::vector<Task> held_flushes_;
  bool dropped_ = false;
};

// The backend of a session that `process` opens. `host` is null if the URL names no server.
std::shared_ptr<Backend> MakeBackend(Process& process, Host* host, BackendContext context);

}  // namespace metastore::internal::sim
