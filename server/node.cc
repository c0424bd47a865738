#include "server/node.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "backends/oxia/protocol.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::server {
namespace {

using std::chrono::milliseconds;

constexpr std::size_t kMaxNamespaces = 4096;
constexpr std::size_t kMaxNamespaceBytes = 255;
constexpr std::size_t kMaxSessionsInShard = 100'000;
// About what a stored row takes beyond its key and value.
constexpr std::uint64_t kStoredRowBytes = 100;
constexpr std::string_view kLayoutKey = "__oxia/shards";

std::uint64_t NowMs() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return static_cast<std::uint64_t>(std::chrono::duration_cast<milliseconds>(now).count());
}

// Reads "FIRST_ID SHARDS".
std::optional<Layout> ParseLayout(std::string_view text) {
  Layout layout;
  const char* end = text.data() + text.size();
  const auto first = std::from_chars(text.data(), end, layout.first_id);
  if (first.ec != std::errc() || first.ptr == end) return std::nullopt;
  std::from_chars(first.ptr + 1, end, layout.shards);
  if (layout.shards < 1 || layout.shards > kMaxShards) return std::nullopt;
  return layout;
}

const Row* FindLayoutRow(const Commit& table) {
  const auto edit = std::find_if(table.edits.begin(), table.edits.end(),
                                 [](const Edit& each) { return each.key == kLayoutKey; });
  return edit == table.edits.end() ? nullptr : edit->row.get();
}

}  // namespace

absl::StatusOr<pb::WriteReply> Leader::Write(pb::WriteRequest request) {
  if (absl::Status room = node_.CheckRoom(request); !room.ok()) return room;
  node_.counts_.write_batch_sizes.Add(request.puts_size() + request.deletes_size() +
                                      request.delete_ranges_size());
  absl::StatusOr<pb::WriteReply> reply = shard_.Write(std::move(request), NowMs());
  if (reply.ok()) Publish();
  return reply;
}

absl::StatusOr<std::int64_t> Leader::CreateSession(const pb::CreateSessionRequest& request) {
  if (sessions_.size() >= kMaxSessionsInShard) {
    return absl::ResourceExhaustedError(
        fmt::format("the shard already has {} sessions", FormatCount(sessions_.size())));
  }
  const std::int64_t session = shard_.CreateSession(request, NowMs());
  Publish();
  StartSession(session, milliseconds(request.timeout_ms()));
  return session;
}

void Leader::StartSession(std::int64_t session, Duration timeout) {
  sessions_.try_emplace(session, node_.loop(), timeout);
  KeepAlive(session);
}

void Leader::RestoreSessions() {
  for (const auto& [session, timeout] : shard_.Sessions()) {
    StartSession(session, timeout);
    if (timeout == Duration::zero()) CloseSession(session);
  }
}

bool Leader::KeepAlive(std::int64_t session) {
  const auto found = sessions_.find(session);
  if (found == sessions_.end()) return false;
  found->second.expiry.After(found->second.timeout, [this, session] {
    ++node_.counts_.sessions_expired;
    CloseSession(session);
  });
  return true;
}

bool Leader::CloseSession(std::int64_t session) {
  if (sessions_.erase(session) == 0) return false;
  shard_.EndSession(session, NowMs());
  Publish();
  return true;
}

Subscription Leader::Follow(Signal& signal) {
  followers_.insert(&signal);
  return Subscription([this, &signal] { followers_.erase(&signal); });
}

void Leader::Publish() {
  const ServerOptions& options = node_.options();
  const auto retention_ms = static_cast<std::uint64_t>(
      std::chrono::duration_cast<milliseconds>(options.notification_retention).count());
  const std::uint64_t now_ms = NowMs();
  shard_.Trim(now_ms - std::min(now_ms, retention_ms), options.notification_bytes);
  Commit commit = shard_.TakeCommit();
  if (commit.edits.empty()) return;
  node_.Store(std::move(commit));
  for (Signal* follower : followers_) follower->Notify();
}

Node::Node(ServerOptions options, EventLoop& loop, Journal& journal)
    : options_(std::move(options)), loop_(loop), journal_(journal), trim_(loop) {
  TrimNowAndThen();
}

void Node::TrimNowAndThen() {
  const Duration pause = std::max<Duration>(options_.notification_retention / 10, milliseconds(10));
  trim_.After(pause, [this] {
    for (auto& [id, leader] : leaders_) leader.Publish();
    TrimNowAndThen();
  });
}

absl::Status Node::Load(std::vector<Commit> contents) {
  std::map<std::string, std::vector<Commit*>> spaces;
  for (Commit& table : contents) spaces[table.space].push_back(&table);
  // "default" may be the only one without shards yet, and must not take the ids of another.
  auto unserved = spaces.extract(std::string(kDefaultNamespace));
  absl::Status loaded;
  for (const auto& [space, tables] : spaces) loaded.Update(LoadNamespace(space, tables));
  if (unserved) loaded.Update(LoadNamespace(unserved.key(), unserved.mapped()));
  if (!loaded.ok()) return loaded;
  for (auto& [id, leader] : leaders_) {
    leader.shard_.FinishLoading();
    leader.RestoreSessions();
  }
  return absl::OkStatus();
}

absl::Status Node::LoadNamespace(const std::string& space, const std::vector<Commit*>& tables) {
  const auto damaged = [&] {
    return MakeError(Error::kCorrupt, fmt::format("the shards of the namespace {} are damaged; "
                                                  "restore the folder from a backup",
                                                  Quote(space)));
  };
  const Commit& common = *tables.front();  // kAnyShard sorts first
  if (common.shard != kAnyShard) return damaged();
  const Row* stored = FindLayoutRow(common);
  const std::optional<Layout> layout =
      stored != nullptr ? ParseLayout(stored->value) : Create(space, common.next_version);
  if (!layout || tables.back()->shard >= layout->shards) return damaged();
  if (options_.shards && options_.shards != layout->shards) {
    options_.log.Warn(fmt::format("the namespace {} keeps the {} shards that it was made with",
                                  Quote(space), layout->shards));
  }
  AddShards(space, *layout);

  const auto shard = [&](int index) -> Shard& { return Find(layout->first_id + index)->shard_; };
  for (int index = 0; index < layout->shards; ++index) {
    shard(index).RaiseNextVersion(common.next_version);
  }
  for (const Commit* table : tables) {
    if (table->shard != kAnyShard) shard(table->shard).RaiseNextVersion(table->next_version);
    for (const Edit& edit : table->edits) {
      if (edit.key == kLayoutKey) continue;
      const int index = edit.shard == kAnyShard ? HomeOf(edit.key, layout->shards) : edit.shard;
      shard(index).Restore(edit.key, edit.row);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Layout> Node::Open(const std::string& space) {
  if (const auto known = layouts_.find(space); known != layouts_.end()) return known->second;
  if (space.empty() || space.size() > kMaxNamespaceBytes || Printable(space) != space) {
    return absl::InvalidArgumentError(
        fmt::format("the namespace {} must be 1 to {} bytes of printable text", Quote(space),
                    kMaxNamespaceBytes));
  }
  if (layouts_.size() >= kMaxNamespaces) {
    return absl::ResourceExhaustedError(
        fmt::format("the server already has {} namespaces", FormatCount(layouts_.size())));
  }
  const Layout layout = Create(space, /*floor=*/0);
  AddShards(space, layout);
  return layout;
}

Layout Node::Create(const std::string& space, std::int64_t floor) {
  // At random, so that the client of a server which has restarted without its data cannot take
  // somebody else's new session for its own.
  constexpr std::uint64_t kBlocks = 1 << 22;
  Layout layout{0, options_.shards.value_or(kDefaultShards)};
  do {
    layout.first_id = static_cast<std::int64_t>(loop_.Random() % kBlocks) * kMaxShards;
  } while (leaders_.contains(layout.first_id));

  Row row;
  row.value = fmt::format("{} {}", layout.first_id, layout.shards);
  Commit commit{space, kAnyShard, floor, {}};
  commit.edits.push_back({kAnyShard, std::string(kLayoutKey), std::make_shared<Row>(row)});
  Store(std::move(commit));
  return layout;
}

void Node::AddShards(const std::string& space, Layout layout) {
  layouts_[space] = layout;
  for (int index = 0; index < layout.shards; ++index) {
    const std::int64_t id = layout.first_id + index;
    leaders_.try_emplace(id, *this, Shard(space, index, layout.shards, id));
  }
}

Leader* Node::Find(std::int64_t id) {
  const auto found = leaders_.find(id);
  return found == leaders_.end() ? nullptr : &found->second;
}

// A commit that the disk refuses stops the whole server, since the shard has applied it already. So
// puts are refused beforehand, while the folder's reserve still has room for deletes and for what a
// client writes in order to connect.
absl::Status Node::CheckRoom(const pb::WriteRequest& request) const {
  if (!options_.check_room) return absl::OkStatus();
  std::uint64_t bytes = 0;
  for (const pb::Put& put : request.puts()) {
    if (IsPrivate(put.key()) || put.key().starts_with(oxia::kScratchPrefix)) continue;
    // It only fences the next operation on its key, which may be a delete.
    if (put.override_version() == oxia::kPassingVersion && put.value().empty()) continue;
    // Its key is stored again in a notification, and in each index entry.
    bytes += put.ByteSizeLong() + (1 + put.indexes_size()) * (put.key().size() + kStoredRowBytes);
  }
  if (bytes == 0) return absl::OkStatus();
  const absl::Status room = options_.check_room(bytes + *unstored_bytes_);
  return room.ok() ? room : absl::ResourceExhaustedError(room.message());
}

void Node::Store(Commit commit) {
  std::uint64_t bytes = 0;
  for (const Edit& edit : commit.edits) {
    bytes += kStoredRowBytes + edit.key.size() + (edit.row ? edit.row->value.size() : 0);
  }
  *unstored_bytes_ += bytes;
  // Clients hear of a failure through Stored.
  auto done = [log = log_of_failure_, unstored = unstored_bytes_,
               bytes](const absl::Status& stored) {
    *unstored -= bytes;
    if (stored.ok()) return;
    std::exchange(*log, Log()).Warn(MessageOf(stored) + "; every call fails until a restart");
  };
  journal_.Append(std::move(commit), std::move(done));
}

ServerStats Node::Stats() const {
  ServerStats stats = counts_;
  for (const auto& [id, leader] : leaders_) stats.sessions += leader.sessions_.size();
  return stats;
}

Future<void> Node::Stored() {
  Promise<void> promise;
  Future<void> future = promise.future();
  journal_.Await(
      [promise = std::move(promise)](const absl::Status& stored) mutable { promise.Set(stored); });
  return future;
}

}  // namespace metastore::internal::server
