#include "simulator/connection.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/path.h"

namespace metastore::internal::sim {
namespace {

using testing::Fault;
using testing::Outage;
using Kind = testing::Operation::Kind;

constexpr std::array kKindNames = {
    "connect",        "heartbeat", "get",        "children",    "scan",          "watch",
    "flush",          "put",       "delete",     "draw",        "next-sequence", "advance",
    "raise-versions", "close",     "open-fence", "close-fence", "shut-out",      "commit"};
constexpr std::array kFaultNames = {"",
                                    " (failed)",
                                    " (request lost)",
                                    " (reply lost)",
                                    " (request held)",
                                    " (reply held)",
                                    " (lands late)"};

Answer Failure(absl::Status error) {
  Answer answer;
  answer.status = std::move(error);
  return answer;
}

// A draw that is lost leaves only a gap, so it may be repeated.
Answer Lost(const Request& request) {
  return Failure(MakeError(IsWrite(request.kind) ? Error::kOutcomeUnknown : Error::kUnavailable,
                           "the simulated server did not answer"));
}

template <typename T>
absl::Status Unpack(Result<T> result, T& into) {
  if (!result.ok()) return result.status();
  into = *std::move(result);
  return absl::OkStatus();
}

}  // namespace

bool IsWrite(Kind kind) {
  return kind == Kind::kPut || kind == Kind::kDelete || kind == Kind::kCommit;
}

Connection::Connection(Process& process, Host& host, const BackendContext& context)
    : process_(process),
      host_(host),
      world_(process.world),
      caller_{host.traits().scope, 0, context.identity},
      session_timeout_(context.session_timeout),
      read_only_(context.read_only),
      listener_(context.listener),
      broken_(process.OutageTo(host) == Outage::kReported) {}

Future<std::vector<Answer>> Connection::Call(std::vector<Request> requests) {
  const auto batch = std::make_shared<Batch>();
  Future<std::vector<Answer>> future = batch->promise.future();
  batch->requests = std::move(requests);
  if (batch->requests.empty()) {
    batch->promise.Set(std::vector<Answer>());
  } else if (process_.killed || (broken_ && batch->requests[0].kind != Kind::kWatch)) {
    Refuse(batch, MakeError(Error::kUnavailable,
                            fmt::format("memory:{} refused the connection", host_.name())));
  } else {
    open_.push_back(batch);
    if (!broken_) SendBatch(batch);
  }
  return future;
}

// Even a refusal takes time, or a caller that tries again at once would stop the clock.
void Connection::Refuse(const BatchPtr& batch, const absl::Status& error) {
  const Time when = world_.scheduler().now() + world_.Latency();
  Task refuse = [batch, error] {
    batch->promise.Set(std::vector(batch->requests.size(), Failure(error)));
  };
  process_.loop->PostAt(when, std::move(refuse));
}

void Connection::SendBatch(const BatchPtr& batch) {
  batch->answers.assign(batch->requests.size(), Answer());
  batch->unanswered = batch->requests.size();
  batch->epoch = epoch_;
  Send(requests_, batch->requests[0].kind == Kind::kHeartbeat, [this, batch] {
    for (std::size_t i = 0; i < batch->requests.size(); ++i) Receive(batch, i);
  });
}

void Connection::Unwatch(std::string path) {
  Send(requests_, /*background=*/false, [this, path = std::move(path)] { watches_.erase(path); });
}

void Connection::Send(Lane& lane, bool background, Task arrive) {
  if (broken_ || process_.killed) return;
  lane.last_arrival = std::max(lane.last_arrival, world_.scheduler().now() + world_.Latency());
  world_.Carry(
      lane.last_arrival, background,
      [self = shared_from_this(), &lane, epoch = epoch_, arrive = std::move(arrive)]() mutable {
        if (epoch != self->epoch_ || self->process_.killed) return;
        if (self->process_.OutageTo(self->host_) || !lane.stalled.empty()) {
          lane.stalled.push_back(std::move(arrive));
        } else {
          arrive();
        }
      });
}

void Connection::Refresh() {
  if (process_.killed) return;
  const std::optional<Outage> outage = process_.OutageTo(host_);
  if (outage == Outage::kReported && !broken_) Break();
  if (!outage && broken_) Mend();
  if (!process_.lagging) CatchUp();
  if (outage) return;
  for (Lane* lane : {&requests_, &replies_, &events_}) {
    if (lane->stalled.empty()) continue;
    world_.Carry(world_.scheduler().now(), /*background=*/false, [self = shared_from_this(), lane] {
      // A message may set off the next fault.
      while (!lane->stalled.empty() && !self->process_.killed &&
             !self->process_.OutageTo(self->host_)) {
        Task arrive = std::move(lane->stalled.front());
        lane->stalled.pop_front();
        arrive();
      }
    });
  }
}

void Connection::LoseMessages() {
  ++epoch_;
  for (Lane* lane : {&requests_, &replies_, &events_}) lane->stalled.clear();
  held_events_.clear();
  held_flushes_.clear();
  unapplied_.clear();
}

void Connection::FailOpenCalls(bool keep_watches) {
  for (const BatchPtr& batch : std::exchange(open_, {})) {
    if (keep_watches && batch->requests[0].kind == Kind::kWatch) {
      open_.push_back(batch);
      continue;
    }
    std::vector<Answer> answers;
    answers.reserve(batch->requests.size());
    for (const Request& request : batch->requests) answers.push_back(Lost(request));
    batch->promise.Set(std::move(answers));
  }
}

void Connection::Abandon() {
  listener_.reset();
  FailOpenCalls(/*keep_watches=*/false);
}

void Connection::Sever() {
  Abandon();
  LoseMessages();
  watches_.clear();
}

void Connection::Break() {
  broken_ = true;
  LoseMessages();
  Tell([](BackendListener& listener) { listener.OnDisconnected("the connection broke"); });
  FailOpenCalls(/*keep_watches=*/true);
}

void Connection::Mend() {
  broken_ = false;
  if (!connected_) return;
  if (!host_.IsAlive(caller_.session)) {
    ReportExpiry();
    return;
  }
  // A new timeout starts as the client hears of it. No client could survive one that it missed.
  Send(replies_, /*background=*/false, [this, sent = world_.scheduler().now()] {
    Tell([this, sent](BackendListener& listener) {
      const Duration timeout = std::min(session_timeout_, host_.longest_timeout);
      if (host_.Retime(caller_.session, timeout)) listener.OnTimeoutChanged(timeout, sent);
      listener.OnReconnected();
    });
  });
  events_.last_arrival = std::max(events_.last_arrival, replies_.last_arrival);
  Resync();
  for (const BatchPtr& batch : open_) SendBatch(batch);
}

void Connection::ReportExpiry() {
  Send(replies_, /*background=*/false, [this] {
    Tell([](BackendListener& listener) { listener.OnExpired("the server ended the session"); });
  });
}

void Connection::Tell(std::function<void(BackendListener&)> news) {
  if (!connected_) return;
  process_.loop->Post([self = shared_from_this(), news = std::move(news)] {
    if (const auto listener = self->listener_.lock()) news(*listener);
  });
}

void Connection::Receive(const BatchPtr& batch, std::size_t index) {
  const Request& request = batch->requests[index];
  testing::Operation operation;
  operation.kind = request.kind;
  operation.client = process_.name;
  operation.server = host_.name();
  operation.path = request.write.path;
  operation.ping = request.ping;
  if (IsWrite(request.kind) || request.kind == Kind::kDraw) operation.write = &request.write;
  if (IsWrite(request.kind)) ++process_.writes_by_path[request.write.path];

  const std::shared_ptr<Rule> rule = world_.Catch(operation);
  const Fault fault = rule ? rule->fault : Fault::kNone;
  if (world_.tracing()) {
    world_.Trace(fmt::format("{} -> {}: {} {}{}", operation.client, operation.server,
                             kKindNames.at(static_cast<std::size_t>(request.kind)), operation.path,
                             kFaultNames.at(static_cast<std::size_t>(fault))));
  }

  const auto self = shared_from_this();
  switch (fault) {
    case Fault::kNone:
      return Reply(batch, index, Perform(request));
    case Fault::kFail:
      return Reply(batch, index, Failure(MakeError(rule->options.error, "a simulated failure")));
    case Fault::kLoseRequest:
      return Reply(batch, index, Lost(request));
    case Fault::kLoseReply:
      Perform(request);
      return Reply(batch, index, Lost(request));
    case Fault::kHoldRequest:
      rule->held.emplace_back([self, batch, index, compared = ComparedRevisions(request),
                               sent = process_.writes_by_path[request.write.path]] {
        const Request& held = batch->requests[index];
        // ZooKeeper takes nothing more from a connection that broke, and on other systems a
        // version never matches a record that was made anew.
        const bool broke = batch->epoch != self->epoch_ && self->caller_.scope == Scope::kSession;
        if (held.contained && batch->epoch != self->epoch_) return;
        if (broke && compared != self->ComparedRevisions(held)) return;
        // Nor can it overtake a later try, which would then compare a version that may repeat.
        const bool retried = sent != self->process_.writes_by_path[held.write.path];
        if (broke && retried && held.write.if_version && !IsPrivate(held.write.path)) return;
        self->Reply(batch, index, self->Perform(held));
      });
      return;
    case Fault::kHoldReply: {
      Answer answer = Perform(request);
      rule->held.emplace_back([self, batch, index, answer = std::move(answer)]() mutable {
        self->Reply(batch, index, std::move(answer));
      });
      return;
    }
    case Fault::kLandLate:
      if (!request.contained) rule->held.emplace_back([self, request] { self->Perform(request); });
      return Reply(batch, index, Lost(request));
  }
}

// Of the records whose versions `request` compares; 0 for one that is absent.
std::vector<std::int64_t> Connection::ComparedRevisions(const Request& request) const {
  std::vector<std::int64_t> revisions;
  const auto add = [&](const std::string& path) {
    const std::optional<Record> record = RecordOf(host_.tree().table().Find(path), caller_);
    revisions.push_back(record ? record->stat.revision : 0);
  };
  const Write& write = request.write;
  if (write.if_version) add(write.path);
  if (write.guard && write.guard->version) add(write.guard->path);
  for (const Write& operation : request.set.operations) {
    if (operation.if_version) add(operation.path);
  }
  return revisions;
}

void Connection::Reply(const BatchPtr& batch, std::size_t index, Answer answer) {
  // A watch that was sent again after a break may be answered twice.
  if (batch->epoch != epoch_ || batch->unanswered == 0) return;
  batch->answers[index] = std::move(answer);
  if (--batch->unanswered > 0) return;

  const Kind kind = batch->requests[0].kind;
  Task arrive = [this, batch, kind] {
    if (kind == Kind::kConnect) connected_ = batch->answers[0].status.ok();
    std::erase(open_, batch);
    batch->promise.Set(std::move(batch->answers));
  };
  if (kind != Kind::kFlushWatches) {
    Send(replies_, kind == Kind::kHeartbeat, std::move(arrive));
  } else if (process_.notifications == Notifications::kDeliver) {
    Send(event_lane(), /*background=*/false, std::move(arrive));
  } else {
    held_flushes_.push_back(std::move(arrive));
  }
}

bool Connection::IsRefusedAsExpired(const Request& request) const {
  if (request.kind == Kind::kConnect || host_.IsAlive(caller_.session)) return false;
  if (disowned_ || caller_.scope == Scope::kSession) return true;
  if (request.kind == Kind::kHeartbeat || request.kind == Kind::kOpenFence) return true;
  const bool counts = request.kind == Kind::kDraw || request.kind == Kind::kAdvanceSequence;
  if (!IsWrite(request.kind) && !counts) return false;
  if (request.write.ephemeral && !counts) return true;
  if (!host_.traits().fences || (request.write.fence && !counts)) return false;
  const bool exempt = request.in_large_batch && !request.contained && !request.write.fence;
  return !exempt && !host_.MayStillWrite(caller_.session);
}

absl::Status Connection::NoRoom() const {
  return MakeError(Error::kOverloaded, fmt::format("memory:{} is full", host_.name()));
}

absl::Status Connection::CheckLimits(const Request& request) const {
  const Write& write = request.write;
  const bool puts = request.kind == Kind::kPut || request.kind == Kind::kDraw ||
                    std::ranges::any_of(request.set.operations,
                                        [](const Write& one) { return !one.remove && !one.check; });
  if (!puts) return absl::OkStatus();
  if (host_.room != testing::Room::kPlenty || !session_info_.full.ok()) return NoRoom();
  const std::string_view parent = ParentOf(write.path);
  if (write.sequential && !request.number &&
      host_.tree().NextSequence(parent) >= host_.traits().max_sequence) {
    return MakeError(Error::kOverloaded, fmt::format("the sequence of {} is used up", parent));
  }
  return absl::OkStatus();
}

Answer Connection::Perform(const Request& request) {
  if (IsRefusedAsExpired(request)) {
    if (request.ping && process_.lagging) return {};
    return Failure(MakeError(Error::kSessionLost, "the server ended the session"));
  }
  Answer answer;
  answer.status = CheckLimits(request);
  if (!answer.status.ok() && request.write.path == MemberPath(caller_.session)) {
    host_.NoteUnregistered(caller_.session);
  }
  if (answer.status.ok()) answer.status = Execute(request, answer);
  host_.Publish(process_.name);
  const bool may_lag =
      request.kind == Kind::kHeartbeat ||
      ((request.kind == Kind::kGet || request.kind == Kind::kChildren) && !request.fresh);
  if (!may_lag) CatchUp();
  return answer;
}

absl::Status Connection::Execute(const Request& request, Answer& answer) {
  Tree& tree = host_.tree();
  const std::string& path = request.write.path;
  switch (request.kind) {
    case Kind::kConnect:
      session_info_.timeout = std::min(session_timeout_, host_.longest_timeout);
      session_info_.id = host_.OpenSession(shared_from_this(), session_info_.timeout);
      session_info_.traits = host_.traits();
      session_info_.cluster = host_.cluster;
      if (host_.room == testing::Room::kNoSessions) session_info_.full = NoRoom();
      caller_.session = session_info_.id;
      if (!session_info_.full.ok() && !read_only_) host_.NoteUnregistered(caller_.session);
      break;
    case Kind::kHeartbeat:
      host_.Extend(caller_.session);
      break;
    case Kind::kGet:
      answer.record =
          RecordOf(request.fresh ? tree.table().Find(path) : FindOnReplica(path), caller_);
      break;
    case Kind::kChildren:
      answer.names = request.fresh ? tree.Children(path) : ChildrenOnReplica(path);
      break;
    case Kind::kScan:
      answer.rows = tree.Subtree(path);
      break;
    case Kind::kWatch:
      watches_.insert(path);
      break;
    case Kind::kFlushWatches:
      break;
    case Kind::kDelete:
      if (const auto& guard = request.write.guard; guard && guard->absent) {
        if (tree.table().Find(guard->path)) {
          return MakeError(Error::kFenced, guard->path + " guards the write, and exists");
        }
        Write unguarded = request.write;
        unguarded.guard.reset();
        return Unpack(tree.Apply(std::move(unguarded), caller_), answer.written);
      }
      [[fallthrough]];
    case Kind::kPut:
      return Unpack(request.number ? tree.CreateDrawn(request.write, *request.number, caller_)
                                   : tree.Apply(request.write, caller_),
                    answer.written);
    case Kind::kCommit:
      return Unpack(tree.Apply(request.set, caller_), answer.committed);
    case Kind::kDraw:
      return Unpack(tree.Draw(path, caller_), answer.number);
    case Kind::kNextSequence:
      answer.number = tree.NextSequence(path);
      break;
    case Kind::kAdvanceSequence:
      return tree.AdvanceSequence(path, request.number.value_or(0), caller_);
    case Kind::kRaiseVersions:
      tree.table().RaiseNextVersion(request.number.value_or(0) + 1);
      break;
    case Kind::kClose:
      host_.ShutOut(caller_.session);
      break;
    case Kind::kOpenFence:
      answer.fence = tree.OpenFence(caller_.session);
      break;
    case Kind::kCloseFence:
      tree.CloseFence(path);
      break;
    case Kind::kShutOutFormerMembers:
      if (request.session == 0) {
        host_.ShutOutFormerMembers();
      } else {
        host_.ShutOut(request.session);
      }
      break;
  }
  return absl::OkStatus();
}

void Connection::OnChange(const Change& change) {
  if (disowned_ || (caller_.scope == Scope::kSession && !host_.IsAlive(caller_.session))) return;
  if (process_.lagging) stale_rows_.try_emplace(change.key, change.before);
  const std::optional<EventType> type = EventOf(change);
  if (!type || !Covers(watches_, change.key)) return;
  if (process_.lagging) {
    unapplied_.push_back({*type, change.key});
  } else {
    Notify({*type, change.key});
  }
}

RowPtr Connection::FindOnReplica(const std::string& path) const {
  const auto stale = stale_rows_.find(path);
  return stale != stale_rows_.end() ? stale->second : host_.tree().table().Find(path);
}

std::vector<std::string> Connection::ChildrenOnReplica(const std::string& path) const {
  std::vector<std::string> names = host_.tree().Children(path);
  for (const auto& [changed, row] : stale_rows_) {
    if (changed == "/" || ParentOf(changed) != path) continue;
    std::erase(names, NameOf(changed));
    if (row) names.emplace_back(NameOf(changed));
  }
  return names;
}

void Connection::CatchUp() {
  stale_rows_.clear();
  for (Event& event : std::exchange(unapplied_, {})) Notify(std::move(event));
}

void Connection::Notify(Event event) {
  if (broken_) return;
  switch (process_.notifications) {
    case Notifications::kDeliver:
      return Send(event_lane(), /*background=*/false, [this, event = std::move(event)] {
        Tell([event](BackendListener& listener) { listener.OnEvent(event); });
      });
    case Notifications::kHold:
      return held_events_.push_back(std::move(event));
    case Notifications::kDrop:
      dropped_ = true;
  }
}

void Connection::Resync() {
  CatchUp();
  for (const std::string& path : watches_) Notify({EventType::kResync, path});
}

void Connection::ReleaseEvents(bool resync) {
  for (Event& event : std::exchange(held_events_, {})) Notify(std::move(event));
  if (std::exchange(dropped_, false) && resync) Resync();
  for (Task& flush : std::exchange(held_flushes_, {})) {
    Send(event_lane(), /*background=*/false, std::move(flush));
  }
}

}  // namespace metastore::internal::sim
