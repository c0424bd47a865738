#include "backends/etcd/watches.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::etcd {
namespace {

using namespace std::chrono_literals;

// The entries at and below `root`, each before those below it.
template <typename Map>
std::vector<typename Map::iterator> Within(Map& map, const std::string& root) {
  std::vector<typename Map::iterator> entries;
  const std::string below = root == "/" ? root : root + '/';
  if (const auto top = map.find(root); top != map.end()) entries.push_back(top);
  for (auto entry = map.upper_bound(below); entry != map.end() && entry->first.starts_with(below);
       ++entry) {
    entries.push_back(entry);
  }
  return entries;
}

// The nearest entry at or above `path` that `accept` takes.
template <typename Map, typename Accept>
typename Map::iterator FindAbove(Map& map, std::string_view path, Accept accept) {
  for (;; path = ParentOf(path)) {
    const auto entry = map.find(path);
    if (entry != map.end() && accept(entry->second)) return entry;
    if (path == "/") return map.end();
  }
}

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
  } else if (feed->second.created) {
    Start(path, watched, feed->second.revision);
  }
  if (!running_) Run().Detach();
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
  if (!running_) Run().Detach();
  return caught_up;
}

void Watches::ResyncAll() {
  for (const auto& [path, watched] : paths_) Report({EventType::kResync, path});
}

Future<void> Watches::Run() {
  const auto self = shared_from_this();
  running_ = true;
  Backoff backoff(20ms, 1s);
  absl::Status usable;
  while (true) {
    usable = co_await connection_->Usable();
    if (!usable.ok()) break;
    // A stream keeps the token that it was opened with, so this one should be fresh.
    const std::uint64_t generation = connection_->generation();
    const absl::Status probed = co_await connection_->Probe();
    if (probed.ok() && generation == connection_->generation()) {
      stream_ = connection_->OpenStream("Watch/Watch");
      CoverAll("/");
      while (true) {
        const auto message = co_await stream_->Read();
        pb::WatchReply reply;
        if (!message.ok() || !*message || !reply.ParseFromString(**message)) {
          connection_->Suspect(generation, "etcd ended the stream of watched changes");
          break;
        }
        if (!Handle(reply)) break;
        backoff.Reset();
      }
      stream_.reset();
      unanswered_.clear();
      while (!feeds_.empty()) CloseFeed(feeds_.begin());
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
  co_return usable;
}

bool Watches::Handle(const pb::WatchReply& reply) {
  if (reply.created()) {
    if (!HandleCreated(reply)) return false;
  } else if (const auto known = feed_paths_.find(reply.id()); known != feed_paths_.end()) {
    const std::string path = known->second;
    if (reply.cancelled()) {
      HandleCancelled(path, reply.compact_revision());
    } else {
      HandleChanges(path, reply);
    }
  }
  FinishCatchUps();
  return true;
}

bool Watches::HandleCreated(const pb::WatchReply& reply) {
  if (unanswered_.empty()) return false;
  const auto known = feed_paths_.find(unanswered_.front());
  unanswered_.pop_front();
  if (known == feed_paths_.end()) return true;
  const std::string path = known->second;

  if (reply.cancelled()) {
    // Any other reason is a token that has gone stale.
    if (reply.cancel_reason().find("permission denied") == std::string::npos) return false;
    HandleRefusal(path, reply.cancel_reason());
    return true;
  }
  Feed& feed = feeds_.at(path);
  feed.created = true;
  if (feed.revision == 0) feed.revision = reply.header().revision();
  for (const auto entry : Within(paths_, path)) {
    if (!entry->second.told) Start(entry->first, entry->second, reply.header().revision());
  }
  return true;
}

void Watches::HandleRefusal(const std::string& path, const std::string& reason) {
  const absl::Status refusal =
      MakeError(Error::kPermissionDenied,
                fmt::format("etcd refused to watch {}: {}", Quote(path), Printable(reason)));
  CloseFeed(feeds_.find(path));
  if (path == "/") {
    for (auto& [revision, caught_up] : std::exchange(catch_ups_, {})) caught_up.Set(refusal);
  }
  const auto watched = paths_.find(path);
  if (watched != paths_.end() && !watched->second.started) {
    // It was allowed once, and may be again.
    retry_.After(1s, [this] { CoverAll("/"); });
    return;
  }
  if (watched != paths_.end()) {
    watched->second.started->Set(refusal);
    paths_.erase(watched);
  }
  CoverAll(path);
}

void Watches::HandleCancelled(const std::string& path, std::int64_t compact_revision) {
  CloseFeed(feeds_.find(path));
  for (const auto entry : Within(paths_, path)) {
    if (entry->second.told < compact_revision) entry->second.told.reset();
  }
  CoverAll(path);
}

void Watches::HandleChanges(const std::string& root, const pb::WatchReply& reply) {
  Feed& feed = feeds_.at(root);
  for (const pb::WatchReply::Change& change : reply.changes()) {
    const std::string_view path = connection_->layout().PathOf(change.pair().key());
    feed.changes.push_back({{TypeOf(change), std::string(path)}, change.pair().mod_revision()});
  }
  if (reply.fragment()) return;

  // With no changes it is etcd's own report of progress, which keeps its place in the stream.
  const std::int64_t reached =
      feed.changes.empty() ? reply.header().revision() : feed.changes.back().revision;
  for (Change& change : std::exchange(feed.changes, {})) {
    // The feed's range of keys also holds siblings such as "a-b".
    if (!IsWithin(change.event.path, root) || IsWithin(change.event.path, kOwnRoot)) continue;
    const auto is_news = [&](const Path& watched) {
      return watched.told && *watched.told < change.revision;
    };
    if (FindAbove(paths_, change.event.path, is_news) != paths_.end()) {
      Report(std::move(change.event));
    }
  }
  feed.revision = std::max(feed.revision, reached);
  revision_ = std::max(revision_, reached);
}

void Watches::Report(Event event) {
  connection_->Tell(
      [event = std::move(event)](BackendListener& listener) { listener.OnEvent(event); });
}

void Watches::FinishCatchUps() {
  if (catch_ups_.empty()) return;
  const auto feed = feeds_.find("/");
  if (feed == feeds_.end() || !feed->second.created) return;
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
  return FindAbove(feeds_, path, [](const Feed&) { return true; });
}

void Watches::CoverAll(const std::string& path) {
  if (!stream_) return;
  if (!catch_ups_.empty() && !feeds_.contains("/")) OpenFeed("/");
  for (const auto entry : Within(paths_, path)) {
    if (FeedOf(entry->first) == feeds_.end()) OpenFeed(entry->first);
  }
}

void Watches::OpenFeed(const std::string& path) {
  for (const auto inner : Within(feeds_, path)) CloseFeed(inner);
  Feed& feed = feeds_[path];
  feed.id = ++last_id_;
  for (const auto entry : Within(paths_, path)) {
    const std::optional<std::int64_t>& told = entry->second.told;
    if (told && (feed.revision == 0 || *told < feed.revision)) feed.revision = *told;
  }
  feed_paths_[feed.id] = path;
  unanswered_.push_back(feed.id);

  const Layout& layout = connection_->layout();
  pb::WatchRequest request;
  pb::WatchRequest::Create& create = *request.mutable_create();
  create.set_id(feed.id);
  create.set_key(layout.Key(path));
  create.set_end(EndOf(layout.Below(path)));
  // One earlier than needed: a watch that starts at the very revision of a compaction is accepted,
  // yet misses a delete made at that revision. 0 is the present.
  create.set_start_revision(feed.revision);
  create.set_report_progress(true);
  create.set_allow_fragments(true);
  stream_->Write(request.SerializeAsString());
}

void Watches::CloseFeed(Feeds::iterator feed) {
  for (const auto entry : Within(paths_, feed->first)) {
    std::optional<std::int64_t>& told = entry->second.told;
    if (told) told = std::max(*told, feed->second.revision);
  }
  if (stream_) {
    pb::WatchRequest request;
    request.mutable_cancel()->set_id(feed->second.id);
    stream_->Write(request.SerializeAsString());
  }
  feed_paths_.erase(feed->second.id);
  feeds_.erase(feed);
}

void Watches::Start(const std::string& path, Path& watched, std::int64_t revision) {
  // The member may lag behind what this session has already seen or reported.
  watched.told = std::max({revision, revision_, connection_->revision()});
  if (watched.started) {
    std::exchange(watched.started, std::nullopt)->Set(absl::OkStatus());
  } else {
    Report({EventType::kResync, path});
  }
}

}  // namespace metastore::internal::etcd
