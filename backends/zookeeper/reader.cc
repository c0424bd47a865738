#include "backends/zookeeper/reader.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "core/path.h"

namespace metastore::internal::zk {
namespace {

// The server builds a reply whole in memory, and cannot be told to stop at a size.
constexpr std::size_t kReplyBytes = 4 << 20;
constexpr std::size_t kMaxWindow = 256;

constexpr Duration kPollInterval = std::chrono::seconds(1);
// Polling starts once this many side connections in a row have failed, or one has taken this long.
constexpr int kFailuresBeforePolling = 2;
constexpr Duration kLongestAttach = std::chrono::seconds(4);
// After this many polls, FlushWatches no longer waits for a side connection.
constexpr int kPollsBeforeRefusal = 10;

}  // namespace

Reader::Reader(const BackendContext& context, std::shared_ptr<ZooKeeperSession> session)
    : loop_(context.loop),
      log_(context.log),
      chroot_(context.url.path),
      listener_(context.listener),
      session_(std::move(session)),
      wake_(*loop_),
      poll_timer_(*loop_),
      audit_timer_(*loop_) {}

void Reader::OnConnectionChanged() {
  if (side_) side_->Close();
  poll_timer_.Cancel();
  polls_ = 0;
  wake_.Notify();
}

void Reader::Stop(absl::Status cause) {
  stopped_.Update(std::move(cause));
  OnConnectionChanged();
  for (auto& [path, armed] : std::exchange(watches_, {})) armed->Set(stopped_);
  awaiting_ready_.Complete(stopped_);
}

Background Reader::Run() {
  const auto self = shared_from_this();
  Backoff backoff(kReconnectRetry);
  int failures = 0;
  // The side connection is not tried again before `next_try`, while the session stays on this one.
  std::shared_ptr<Connection> failed_beside;
  Time next_try;
  while (stopped_.ok()) {
    const auto connection = session_->connection();
    if (!connection.ok() || (*connection == failed_beside && loop_->Now() < next_try)) {
      const Time until = connection.ok() ? next_try : Time::max();
      (co_await wake_.Wait(until)).IgnoreError();
      continue;
    }
    if (!poll_timer_.armed()) {
      obstacle_ = (*connection)->address().ToString() + " does not answer on a second connection";
      poll_timer_.After(kLongestAttach, [this] { Poll(); });
    }
    const absl::Status attached = co_await Attach((*connection)->endpoint());
    if (attached.ok() || *connection != failed_beside) {
      backoff.Reset();
      failures = 0;
    }
    while (attached.ok() && side_->ended().ok()) (co_await wake_.Wait()).IgnoreError();
    side_->Close();
    if (!stopped_.ok() || !(*connection)->ended().ok()) continue;

    obstacle_ = "the second connection fails: " + MessageOf(side_->ended());
    log_.Info(obstacle_);
    const bool hopeless = ErrorOf(attached) == Error::kUnsupported;
    failed_beside = *connection;
    next_try = hopeless ? Time::max() : loop_->Now() + backoff.Next(*loop_);
    if (!attached.ok() && (hopeless || ++failures >= kFailuresBeforePolling) && polls_ == 0) Poll();
  }
}

Future<void> Reader::Attach(Endpoint endpoint) {
  SideConnection::Handlers handlers;
  handlers.on_change = [this](EventType type, std::string_view path) { OnChange(type, path); };
  handlers.on_listing = [this](const std::string& path, const Node& node) {
    OnListing(path, node);
  };
  handlers.on_end = [this] { OnSideEnded(); };
  const auto side = std::make_shared<SideConnection>(*loop_, std::move(handlers));
  side_ = side;
  const absl::Status opened = co_await side->Open(endpoint, session_->timeout());
  METASTORE_CO_CHECK(opened);

  // Watches that have worked before are set again. Polling may add to them meanwhile.
  std::set<Armed> resumed;
  std::vector<Future<void>> steps;
  steps.push_back(side->Watch(kConfigPath));
  steps.push_back(ReadConfig(side));
  while (true) {
    for (const auto& [path, armed] : watches_) {
      if (!armed->pending() && resumed.insert(armed).second) steps.push_back(side->Watch(path));
    }
    if (steps.empty()) break;
    Future<void> setting_up = AllOf(std::exchange(steps, {}));
    const absl::Status set_up = co_await setting_up;
    METASTORE_CO_CHECK(set_up);
  }
  METASTORE_CO_CHECK(side->ended());

  ready_ = true;
  poll_timer_.Cancel();
  polls_ = 0;
  same_server_ = session_->SharesServerWith(side->session());
  NoteWrite();
  for (const auto& [path, armed] : std::map(watches_)) {
    if (armed->pending()) Arm(path, armed);
    if (ready_ && IsAuditedRoot(path)) audit_.ListSoon(path, loop_->Now());
  }
  ScheduleAudit();
  if (!resumed.empty()) Report(EventType::kResync, "/");
  awaiting_ready_.Complete();
  co_return absl::OkStatus();
}

void Reader::OnSideEnded() {
  NoteWrite();
  ready_ = false;
  session_->NoteZxid(side_->last_zxid());
  audit_ = ListingAudit();
  audit_timer_.Cancel();
  wake_.Notify();
}

void Reader::Poll() {
  const auto self = shared_from_this();
  const auto connection = session_->connection();
  if (!connection.ok()) return;
  if (polls_ == 0) log_.Warn("watches on ZooKeeper fall back to polling, since " + obstacle_);
  polls_ = std::min(polls_ + 1, kPollsBeforeRefusal);
  poll_timer_.After(kPollInterval, [this] { Poll(); });
  ReadConfig(*connection).Detach();

  bool missed = false;
  for (const auto& [path, armed] : watches_) {
    missed = missed || !armed->pending();
    armed->Set(absl::OkStatus());
  }
  awaiting_ready_.Complete();
  if (missed) Report(EventType::kResync, "/");
}

Future<void> Reader::ReadConfig(std::shared_ptr<Channel> channel) {
  const auto session = session_;
  const std::string path(kConfigPath);
  const auto config = co_await channel->Read(Query::kData, std::span(&path, 1));
  if (config.ok()) session->OnConfig(config->front());
  co_return config.status();
}

Future<std::vector<Node>> Reader::Read(Query query, std::vector<std::string> paths, bool fresh) {
  const auto self = shared_from_this();
  // A standalone server is never behind.
  bool catch_up = fresh && !session_->standalone();
  std::vector<Node> nodes;
  while (nodes.size() < paths.size()) {
    const auto rest = std::span<const std::string>(paths).subspan(nodes.size());
    Result<std::size_t> count = rest.size();
    if (rest.size() > 1) count = co_await CountForOneRequest(query, rest);
    METASTORE_CO_CHECK(count);
    const auto connection = session_->connection();
    METASTORE_CO_CHECK(connection);
    // The side connection has no writes for a read to queue behind.
    std::shared_ptr<Channel> channel = *connection;
    if (ready_) channel = side_;

    const std::uint64_t doubts = doubts_;
    Future<void> barrier = std::exchange(catch_up, false) || doubts_settled_ < doubts
                               ? channel->Barrier()
                               : Succeeded();
    Future<std::vector<Node>> reading = channel->Read(query, rest.first(*count));
    const absl::Status caught_up = co_await barrier;
    METASTORE_CO_CHECK(caught_up);
    doubts_settled_ = std::max(doubts_settled_, doubts);
    Result<std::vector<Node>> read = co_await reading;
    METASTORE_CO_CHECK(read);
    for (const Node& node : *read) {
      if (IsAboutSession(node.code)) co_return ToStatus(node.code, "/");
      session_->NoteZxid(node.stat.mzxid);
    }
    if (query == Query::kData) Adapt(*read);
    if (read->size() == paths.size()) co_return std::move(read);
    nodes.reserve(paths.size());
    std::move(read->begin(), read->end(), std::back_inserter(nodes));
  }
  co_return nodes;
}

// How many of `paths`, from the first, one request may ask for.
Future<std::size_t> Reader::CountForOneRequest(Query query, std::span<const std::string> paths) {
  constexpr std::size_t kPerPath = 16;
  const std::size_t most = std::min(paths.size(), query == Query::kData ? window_ : kMaxWindow);
  const std::shared_ptr<RequestLimit> limit = session_->request_limit();
  while (true) {
    std::size_t count = 1;
    std::size_t bytes = kRequestFraming + kPerPath + paths[0].size();
    while (count < most && bytes + kPerPath + paths[count].size() <= limit->budget()) {
      bytes += kPerPath + paths[count++].size();
    }
    if (count == 1 || !ready_) co_return count;
    const Result<bool> admitted = co_await limit->Admits(bytes);
    METASTORE_CO_CHECK(admitted);
    if (*admitted) co_return count;
  }
}

void Reader::Adapt(const std::vector<Node>& nodes) {
  std::size_t bytes = 1;
  for (const Node& node : nodes) bytes += node.data.size();
  // It shrinks at once, but grows only on the evidence of nearly as many values.
  const std::size_t earned = std::min(std::max(window_, 2 * nodes.size()), kMaxWindow);
  window_ = std::clamp<std::size_t>(kReplyBytes * nodes.size() / bytes, 1, earned);
}

Future<void> Reader::Watch(std::string path) {
  if (!stopped_.ok()) return Future<void>::Ready(stopped_);
  const auto armed = std::make_shared<Promise<void>>();
  Future<void> future = armed->future();
  watches_[path] = armed;
  if (ready_) Arm(std::move(path), armed);
  if (polls_ > 0) armed->Set(absl::OkStatus());
  return future;
}

// If the side connection fails, the promise stays pending for the next one, or for a poll.
Background Reader::Arm(std::string path, Armed armed) {
  const auto self = shared_from_this();
  const auto side = side_;
  Future<void> watching = side->Watch(path);
  bool denied = false;
  if (IsAuditedRoot(path)) {
    const auto listing = co_await side->Read(Query::kWatchedChildren, std::span(&path, 1));
    denied = listing.ok() && listing->front().code == Code::kNoAuth;
    if (!listing.ok() && ready_) {
      audit_.ListSoon(path, loop_->Now());
      ScheduleAudit();
    }
  }
  const absl::Status watched = co_await watching;
  if (!watched.ok()) co_return;
  if (!side->ended().ok()) co_return;
  if (denied && armed->pending()) {
    armed->Set(Annotate(ToStatus(Code::kNoAuth, chroot_.FromServer(path)),
                        "ZooKeeper reports no change to a record that the watcher may not read"));
    Unwatch(path);
  }
  armed->Set(absl::OkStatus());
}

void Reader::Unwatch(const std::string& path) {
  const auto watch = watches_.extract(path);
  if (!watch) return;
  watch.mapped()->Set(MakeError(Error::kCancelled, "the watch was removed"));
  if (side_) side_->Unwatch(path);
  audit_.Forget(path, [this](std::string_view node) { return Watches(node); });
  // The server has dropped its watch on the children too.
  if (ready_ && Watches(path)) audit_.ListSoon(path, loop_->Now());
  ScheduleAudit();
}

bool Reader::Watches(std::string_view path) const {
  return FindCovering(watches_, path) != watches_.end();
}

// Every client watches some of the library's own records, and reads each of them by its name.
bool Reader::IsAuditedRoot(const std::string& path) const {
  return watches_.contains(path) && !IsPrivate(chroot_.FromServer(path));
}

Future<void> Reader::FlushWatches() {
  const auto self = shared_from_this();
  while (stopped_.ok()) {
    if (ready_) {
      const auto side = side_;
      const absl::Status flushed = co_await side->Barrier();
      if (flushed.ok() || side->ended().ok()) co_return flushed;
    } else if (polls_ >= kPollsBeforeRefusal) {
      co_return MakeError(Error::kUnsupported,
                          "cannot follow each change on ZooKeeper, since " + obstacle_);
    } else {
      Future<void> ready = awaiting_ready_.Add();
      (co_await ready).IgnoreError();
    }
  }
  co_return stopped_;
}

void Reader::OnChange(EventType type, std::string_view path) {
  if (path == kConfigPath) return ReadConfig(side_).Detach();
  // Until the side connection is ready, reads may not see the change. A kResync will cover it.
  if (!ready_) return;
  if (type != EventType::kChildrenChanged) {
    audit_.OnChange(type, path, loop_->Now());
  } else if (Watches(path)) {
    audit_.ListSoon(path, loop_->Now());
  }
  ScheduleAudit();
  const std::string_view inside = chroot_.FromServer(path);
  if (type == EventType::kChildrenChanged || inside.empty()) return;
  if (!chroot_.Hides(inside) && NameOf(inside) != kFillerName) Report(type, inside);
}

void Reader::OnListing(const std::string& path, const Node& listing) {
  if (!Watches(path)) return audit_.Forget(path, [this](auto node) { return Watches(node); });
  const bool surprise = audit_.OnListing(path, listing, IsAuditedRoot(path), loop_->Now());
  ScheduleAudit();
  if (surprise) Report(EventType::kResync, chroot_.FromServer(path));
}

void Reader::ScheduleAudit() {
  const Time due = audit_.next_due();
  if (due == Time::max() || (audit_timer_.armed() && audit_at_ <= due)) return;
  audit_at_ = due;
  audit_timer_.At(due, [this] {
    Read(Query::kWatchedChildren, audit_.TakeDue(loop_->Now()), false).Detach();
    ScheduleAudit();
  });
}

void Reader::Report(EventType type, std::string_view path) {
  if (const auto listener = listener_.lock()) listener->OnEvent({type, std::string(path)});
}

}  // namespace metastore::internal::zk
