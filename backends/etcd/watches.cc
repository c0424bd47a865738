#include "backends/etcd/watches.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::etcd {
namespace {

using namespace std::chrono_literals;

// A request to watch is given up once the stream has been silent for both of these.
constexpr int kBeatsInSilence = 3;
constexpr Duration kLongestSilence = 5s;

EventType TypeOf(const pb::WatchReply::Change& change) {
  if (change.deleted()) return EventType::kDeleted;
  return change.pair().version() == 1 ? EventType::kCreated : EventType::kModified;
}

}  // namespace

Watches::Watches(std::shared_ptr<Connection> connection)
    : connection_(std::move(connection)), retry_(connection_->loop()) {}

Future<void> Watches::Watch(const std::string& path) {
  Path& watched = paths_[path];
  Future<void> started = watched.started.emplace().future();
  if (const auto feed = FeedOf(path); feed == feeds_.end()) {
    CoverAll(path);
  } else if (feed->second.server_id) {
    Start(path, watched, feed->second.revision);
  }
  if (!running_) Run();
  return started;
}

void Watches::Unwatch(const std::string& path) {
  paths_.erase(path);
  if (path == "/" && !catch_ups_.empty()) return;
  if (const auto feed = feeds_.find(path); feed != feeds_.end()) {
    CloseFeed(feed);
    CoverAll(path);
  }
}

Future<void> Watches::CatchUp(std::int64_t revision) {
  Future<void> caught_up = catch_ups_.emplace(revision, Promise<void>())->second.future();
  if (!feeds_.contains("/")) CoverAll("/");
  FinishCatchUps();
  if (!running_) Run();
  return caught_up;
}

void Watches::ResyncAll() {
  for (const auto& [path, watched] : paths_) Report({EventType::kResync, path});
}

Background Watches::Run() {
  const auto self = shared_from_this();
  running_ = true;
  Backoff backoff(kConnectRetry);
  absl::Status usable;
  while (true) {
    usable = co_await connection_->Usable();
    if (!usable.ok()) break;
    // A stream keeps the token that it was opened with, so this one should be fresh.
    const std::uint64_t generation = connection_->generation();
    const absl::Status probed = co_await connection_->Probe();
    if (probed.ok() && generation == connection_->generation()) {
      static_cast<void>(co_await ReadStream(backoff));
    }
    // The session's end should not wait for the pause.
    usable = co_await connection_->Usable();
    if (!usable.ok()) break;
    static_cast<void>(co_await Sleep(connection_->loop(), backoff.Next(connection_->loop())));
  }

  running_ = false;
  retry_.Cancel();
  for (auto& [path, watched] : std::exchange(paths_, {})) {
    if (watched.started) watched.started->Set(usable);
  }
  for (auto& [revision, caught_up] : std::exchange(catch_ups_, {})) caught_up.Set(usable);
}

Future<void> Watches::ReadStream(Backoff& backoff) {
  const std::uint64_t generation = connection_->generation();
  const std::string address = connection_->host().ToString();
  link_.emplace(connection_->OpenStream("Watch/Watch")).logins = connection_->logins();
  CoverAll("/");
  absl::Status end;
  while (true) {
    const auto message = co_await link_->stream.Read();
    pb::WatchReply reply;
    if (!message.ok() || !*message || !reply.ParseFromString(**message)) {
      end = Explain(link_->stream.status(), address, Effect::kReads, true);
      end.Update(MakeError(Error::kUnavailable, "it gave no reason"));
      break;
    }
    link_->beats_in_silence = 0;
    if (!Handle(reply)) break;
    if (!reply.created()) backoff.Reset();
  }
  link_.reset();

  if (ErrorOf(end) == Error::kUnavailable) {
    connection_->Suspect(generation, "etcd ended the stream of watched changes: " + MessageOf(end));
  } else if (!end.ok()) {
    const absl::Status refusal = Annotate(end, "cannot watch");
    while (!feeds_.empty()) HandleRefusal(std::string(feeds_.begin()->first), refusal);
  }
  while (!feeds_.empty()) CloseFeed(feeds_.begin());
  co_return end;
}

void Watches::CheckStream() {
  if (!link_) return;
  // A proxy resumes our feeds with the stream's token, and says nothing if that has gone stale.
  if (link_->peer == Link::Peer::kProxy && link_->logins != connection_->logins()) {
    return link_->stream.Cancel();
  }
  if (link_->unanswered.empty()) return;
  const Time now = connection_->loop().Now();
  if (link_->beats_in_silence++ == 0) link_->silent_since = now;
  if (link_->beats_in_silence < kBeatsInSilence || now - link_->silent_since < kLongestSilence) {
    return;
  }
  link_->stream.Cancel();
  const Request request = link_->unanswered.front();
  if (FeedFor(request) == feeds_.end()) return;
  HandleRefusal(request.path,
                MakeError(Error::kUnsupported,
                          fmt::format("etcd at {} answers reads, but not the request to watch {}; "
                                      "if a proxy is in between, list the members instead",
                                      connection_->host().ToString(), Quote(request.path))));
}

bool Watches::Handle(const pb::WatchReply& reply) {
  if (reply.created()) {
    if (!HandleCreated(reply)) return false;
    SendRequests();
  } else if (const auto known = link_->feed_paths.find(reply.id());
             known != link_->feed_paths.end()) {
    const std::string path = known->second;
    if (reply.compact_revision() != 0) {
      HandleCancelled(path, reply.compact_revision());
    } else if (reply.cancelled()) {
      // Asking again at once might go on without end.
      return false;
    } else {
      HandleChanges(path, reply);
    }
  }
  FinishCatchUps();
  return true;
}

bool Watches::HandleCreated(const pb::WatchReply& reply) {
  if (link_->unanswered.empty()) return false;
  const Request request = std::move(link_->unanswered.front());
  link_->unanswered.pop_front();
  const auto found = FeedFor(request);

  if (reply.cancelled()) {
    if (WantsLogin(rpc::Status(rpc::Code::kUnknown, reply.cancel_reason()))) return false;
    if (found == feeds_.end()) return true;
    const bool denied = reply.cancel_reason().find("permission denied") != std::string::npos;
    HandleRefusal(request.path,
                  MakeError(denied ? Error::kPermissionDenied : Error::kUnsupported,
                            fmt::format("etcd refused to watch {}: {}", Quote(request.path),
                                        Printable(reply.cancel_reason()))));
    return true;
  }
  // A proxy counts from 0 and we from 1, so its ids never meet ours.
  link_->peer = reply.id() == request.id ? Link::Peer::kMember : Link::Peer::kProxy;
  if (found == feeds_.end()) {
    CancelOnServer(reply.id());
    return true;
  }
  Feed& feed = found->second;
  feed.server_id = reply.id();
  link_->feed_paths[reply.id()] = request.path;
  if (feed.revision == 0) feed.revision = reply.header().revision();
  for (const auto entry : FindWithin(paths_, request.path)) {
    if (!entry->second.told) Start(entry->first, entry->second, reply.header().revision());
  }
  return true;
}

void Watches::HandleRefusal(const std::string& path, const absl::Status& refusal) {
  CloseFeed(feeds_.find(path));
  if (path == "/") {
    for (auto& [revision, caught_up] : std::exchange(catch_ups_, {})) caught_up.Set(refusal);
  }
  const auto watched = paths_.find(path);
  if (watched != paths_.end() && watched->second.started) {
    watched->second.started->Set(refusal);
    paths_.erase(watched);
  } else if (watched != paths_.end()) {
    // It was allowed once, and gets a kResync when it is allowed again.
    if (std::exchange(watched->second.told, std::nullopt)) {
      connection_->log().Warn(MessageOf(refusal) + "; trying again each second");
    }
    watched->second.refused = true;
    retry_.After(1s, [this] {
      for (auto& each : paths_) each.second.refused = false;
      CoverAll("/");
    });
  }
  CoverAll(path);
}

void Watches::HandleCancelled(const std::string& path, std::int64_t compact_revision) {
  CloseFeed(feeds_.find(path));
  for (const auto entry : FindWithin(paths_, path)) {
    if (entry->second.told < compact_revision) entry->second.told.reset();
  }
  CoverAll(path);
}

void Watches::HandleChanges(const std::string& root, const pb::WatchReply& reply) {
  Feed& feed = feeds_.at(root);
  for (const pb::WatchReply::Change& change : reply.changes()) {
    const pb::Pair& pair = change.pair();
    feed.changes.push_back(
        {{TypeOf(change), connection_->layout().PathOf(pair.key())}, pair.mod_revision()});
    if (!change.deleted()) connection_->history().NotePut(pair.key(), pair.mod_revision());
  }
  if (reply.fragment()) return;

  // With no changes it is etcd's own report of progress, which keeps its place in the stream.
  const std::int64_t reached =
      feed.changes.empty() ? reply.header().revision() : feed.changes.back().revision;
  for (Change& change : std::exchange(feed.changes, {})) {
    // The feed's range of keys also holds siblings such as "a-b".
    if (!IsWithin(change.event.path, root) || IsWithin(change.event.path, kOwnRoot)) continue;
    const auto is_news = [&](const auto& watched) {
      return watched.second.told && *watched.second.told < change.revision;
    };
    if (FindCovering(paths_, change.event.path, is_news) != paths_.end()) {
      Report(std::move(change.event));
    }
  }
  feed.revision = std::max(feed.revision, reached);
  connection_->history().NoteRevision(reached);
}

void Watches::Report(Event event) {
  connection_->Tell(
      [event = std::move(event)](BackendListener& listener) { listener.OnEvent(event); });
}

void Watches::FinishCatchUps() {
  if (catch_ups_.empty()) return;
  const auto feed = feeds_.find("/");
  if (feed == feeds_.end() || !feed->second.server_id) return;
  while (!catch_ups_.empty() && catch_ups_.begin()->first <= feed->second.revision) {
    // Through the loop, behind the events that were posted to it.
    connection_->loop().Post([caught_up = std::move(catch_ups_.begin()->second)]() mutable {
      caught_up.Set(absl::OkStatus());
    });
    catch_ups_.erase(catch_ups_.begin());
  }
  if (catch_ups_.empty() && !paths_.contains("/")) {
    CloseFeed(feed);
    CoverAll("/");
  }
}

Watches::Feeds::iterator Watches::FeedOf(std::string_view path) {
  return FindCovering(feeds_, path);
}

void Watches::CoverAll(const std::string& path) {
  if (!link_) return;
  if (!catch_ups_.empty() && !feeds_.contains("/")) OpenFeed("/");
  for (const auto entry : FindWithin(paths_, path)) {
    if (!entry->second.refused && FeedOf(entry->first) == feeds_.end()) OpenFeed(entry->first);
  }
}

void Watches::OpenFeed(const std::string& path) {
  for (const auto inner : FindWithin(feeds_, path)) CloseFeed(inner);
  Feed& feed = feeds_[path];
  feed.id = ++last_id_;
  for (const auto entry : FindWithin(paths_, path)) {
    const std::optional<std::int64_t>& told = entry->second.told;
    if (told && (feed.revision == 0 || *told < feed.revision)) feed.revision = *told;
  }
  link_->unsent.push_back({path, feed.id});
  SendRequests();
}

void Watches::SendRequests() {
  const Layout& layout = connection_->layout();
  while (!link_->unsent.empty() &&
         (link_->unanswered.empty() || link_->peer == Link::Peer::kMember)) {
    Request next = std::move(link_->unsent.front());
    link_->unsent.pop_front();
    const auto feed = FeedFor(next);
    if (feed == feeds_.end()) continue;

    pb::WatchRequest request;
    pb::WatchRequest::Create& create = *request.mutable_create();
    create.set_id(next.id);
    create.set_key(layout.Key(next.path));
    create.set_end(EndOf(layout.Below(next.path)));
    // One earlier than needed: a watch that starts at the very revision of a compaction is
    // accepted, yet misses a delete made at that revision. 0 is the present.
    create.set_start_revision(feed->second.revision);
    create.set_report_progress(true);
    create.set_allow_fragments(true);
    link_->stream.Write(request.SerializeAsString());
    link_->unanswered.push_back(std::move(next));
  }
}

Watches::Feeds::iterator Watches::FeedFor(const Request& request) {
  const auto feed = feeds_.find(request.path);
  return feed != feeds_.end() && feed->second.id == request.id ? feed : feeds_.end();
}

void Watches::CancelOnServer(std::int64_t server_id) {
  pb::WatchRequest request;
  request.mutable_cancel()->set_id(server_id);
  link_->stream.Write(request.SerializeAsString());
  link_->feed_paths.erase(server_id);
}

void Watches::CloseFeed(Feeds::iterator feed) {
  for (const auto entry : FindWithin(paths_, feed->first)) {
    std::optional<std::int64_t>& told = entry->second.told;
    if (told) told = std::max(*told, feed->second.revision);
  }
  // One that is still to be created is cancelled when the answer comes.
  if (link_ && feed->second.server_id) CancelOnServer(*feed->second.server_id);
  feeds_.erase(feed);
}

void Watches::Start(const std::string& path, Path& watched, std::int64_t revision) {
  // The member may lag behind what this session has already seen or reported.
  watched.told = std::max(revision, connection_->history().revision());
  if (watched.started) {
    std::exchange(watched.started, std::nullopt)->Set(absl::OkStatus());
  } else {
    Report({EventType::kResync, path});
  }
}

}  // namespace metastore::internal::etcd
