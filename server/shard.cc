#include "server/shard.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "backends/oxia/protocol.h"
#include "core/text.h"

namespace metastore::internal::server {
namespace {

constexpr std::string_view kOffsetKey = oxia::kCommitOffsetKey;
constexpr std::string_view kSessionPrefix = oxia::kSessionPrefix;
constexpr std::string_view kNotificationPrefix = "__oxia/notifications/";
constexpr std::int64_t kAbsent = -1;
// About what a row or a result takes beyond its key and value.
constexpr std::size_t kOverheadBytes = 256;

std::uint64_t WidthOf(int shards) { return std::uint64_t{0xFFFFFFFF} / shards + 1; }

std::string NumberedKey(std::string_view prefix, std::int64_t number) {
  return fmt::format("{}{:016x}", prefix, number);
}

bool IsInternal(std::string_view key) { return key.starts_with(Key::kInternalPrefix); }

// Oxia lets these through, and damages itself.
absl::Status RefuseInternal(std::string_view key) {
  if (!IsInternal(key)) return absl::OkStatus();
  return absl::InvalidArgumentError(fmt::format("the key {} belongs to the server", Quote(key)));
}

absl::Status Validate(const pb::WriteRequest& request) {
  absl::Status status;
  for (const pb::Put& put : request.puts()) {
    status.Update(RefuseInternal(put.key()));
    for (const pb::IndexEntry& entry : put.indexes()) status.Update(ValidateIndexEntry(entry));
  }
  for (const pb::Delete& removal : request.deletes()) status.Update(RefuseInternal(removal.key()));
  return status;
}

template <typename Request>
bool IsAsExpected(const Request& request, const RowPtr& row) {
  return !request.has_expected_version() ||
         request.expected_version() == (row ? row->version : kAbsent);
}

void Describe(const Row& row, pb::Version& version) {
  version.set_id(row.version);
  version.set_modifications(row.modifications);
  version.set_created_ms(row.created_ms);
  version.set_modified_ms(row.modified_ms);
  if (row.session) version.set_session(*row.session);
  if (!row.identity.empty()) version.set_identity(row.identity);
}

pb::Change ChangeOf(pb::Change::Kind kind) {
  pb::Change change;
  change.set_kind(kind);
  return change;
}

Row InternalRow(std::string value, std::uint64_t now_ms) {
  Row row;
  row.value = std::move(value);
  row.version = kAbsent;
  row.created_ms = now_ms;
  row.modified_ms = now_ms;
  return row;
}

// A client may override a count with any number.
std::int64_t Successor(std::int64_t count) {
  return count == std::numeric_limits<std::int64_t>::max() ? count : count + 1;
}

// Oxia wraps around instead, and so gives out numbers again.
absl::Status CheckNumbersLeft(const pb::Put& put, const RowPtr& old, std::int64_t next_version) {
  if (old && !put.has_override_modifications() &&
      Successor(old->modifications) == old->modifications) {
    return absl::InvalidArgumentError(fmt::format(
        "{} has the highest count of modifications; delete it first", Quote(put.key())));
  }
  if (put.has_override_version() || next_version <= oxia::kHighestVersion) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "the shard's versions are used up; dump the namespace, and restore it into a new one");
}

}  // namespace

HashRange RangeOf(int shard, int shards) {
  const std::uint64_t first = WidthOf(shards) * shard;
  const std::uint64_t last = shard == shards - 1 ? 0xFFFFFFFF : first + WidthOf(shards) - 1;
  return {static_cast<std::uint32_t>(first), static_cast<std::uint32_t>(last)};
}

int HomeOf(std::string_view key, int shards) {
  const auto hash = static_cast<std::uint32_t>(XXH3_64bits(key.data(), key.size()));
  return static_cast<int>(hash / WidthOf(shards));
}

Shard::Shard(std::string space, int index, int shards, std::int64_t id)
    : space_(std::move(space)), index_(index), shards_(shards), id_(id) {}

void Shard::Restore(const std::string& key, RowPtr row) {
  if (key == kOffsetKey) offset_ = ParseNumber<std::int64_t>(row->value).value_or(offset_);
  if (key.starts_with(kNotificationPrefix))
    notification_bytes_ += row->value.size() + kOverheadBytes;
  // `rocksdb:` keeps a parent's sequence apart. Oxia's clients draw from its count of writes.
  if (row->next_sequence > Successor(row->modifications) && row->next_sequence > 0) {
    Row counted = *row;
    counted.modifications = row->next_sequence - 1;
    row = std::make_shared<const Row>(std::move(counted));
  }
  indexes_.Restore(key);
  table_.Restore(key, row);
}

std::map<std::int64_t, Duration> Shard::Sessions() const {
  std::map<std::int64_t, Duration> timeouts;
  for (const std::int64_t session : table_.Sessions()) {
    // Records that `rocksdb:` left behind have no session here, and so they expire at once.
    const RowPtr row = table_.Find(NumberedKey(kSessionPrefix, session));
    pb::CreateSessionRequest request;
    const bool known = row && request.ParseFromString(row->value);
    timeouts[session] = std::chrono::milliseconds(known ? request.timeout_ms() : 0);
  }
  return timeouts;
}

absl::StatusOr<pb::WriteReply> Shard::Write(pb::WriteRequest request, std::uint64_t now_ms) {
  if (absl::Status valid = Validate(request); !valid.ok()) return valid;
  pb::WriteReply reply;
  Notices notices;
  for (pb::Put& put : *request.mutable_puts()) {
    if (absl::Status done = Put(put, now_ms, notices, *reply.add_puts()); !done.ok()) {
      table_.UndoChanges();
      return done;
    }
  }
  // Only now, since an entry cannot be undone.
  for (int i = 0; i < request.puts_size(); ++i) {
    if (reply.puts(i).outcome() == pb::OUTCOME_OK) Index(request.puts(i));
  }
  for (const pb::Delete& removal : request.deletes()) {
    reply.add_deletes()->set_outcome(Delete(removal, notices));
  }
  for (const pb::DeleteRange& range : request.delete_ranges()) {
    DeleteRange(range, notices);
    reply.add_delete_ranges();
  }
  EndEntry(std::move(notices), now_ms);
  return reply;
}

absl::Status Shard::Put(pb::Put& put, std::uint64_t now_ms, Notices& notices,
                        pb::PutResult& result) {
  const bool sequential = !put.sequence_deltas().empty();
  if (sequential) {
    absl::StatusOr<std::string> key = NextInSequence(put);
    if (!key.ok()) return key.status();
    put.set_key(*std::move(key));
  }
  const RowPtr old = table_.Find(put.key());
  if (sequential ? put.has_expected_version() : !IsAsExpected(put, old)) {
    result.set_outcome(pb::OUTCOME_WRONG_VERSION);
    return absl::OkStatus();
  }
  if (put.has_session() && !table_.Find(NumberedKey(kSessionPrefix, put.session()))) {
    result.set_outcome(pb::OUTCOME_NO_SESSION);
    return absl::OkStatus();
  }
  if (absl::Status left = CheckNumbersLeft(put, old, table_.next_version()); !left.ok())
    return left;

  Row row;
  row.value = std::move(*put.mutable_value());
  row.version = put.has_override_version() ? put.override_version() : table_.DrawVersion();
  row.modifications = old ? Successor(old->modifications) : 0;
  if (put.has_override_modifications()) row.modifications = put.override_modifications();
  // For `rocksdb:`, since the count may have been drawn as a sequence number.
  row.next_sequence = row.modifications > 0 ? Successor(row.modifications) : 0;
  if (put.has_session()) row.session = put.session();
  row.identity = put.identity();
  row.created_ms = old ? old->created_ms : now_ms;
  row.modified_ms = now_ms;

  Describe(row, *result.mutable_version());
  if (sequential) result.set_key(put.key());
  pb::Change& change = notices[put.key()];
  change = ChangeOf(row.modifications > 0 ? pb::Change::KIND_MODIFIED : pb::Change::KIND_CREATED);
  change.set_version(row.version);
  table_.Put(put.key(), std::move(row));
  return absl::OkStatus();
}

void Shard::Index(const pb::Put& put) {
  std::vector<std::string> entries;
  for (const pb::IndexEntry& entry : put.indexes()) {
    entries.push_back(oxia::FormatIndexKey(entry.index(), entry.key(), put.key()));
  }
  indexes_.Set(table_, put.key(), std::move(entries));
}

void Shard::Erase(std::string key) {
  table_.Erase(key);
  indexes_.Erase(table_, key);
}

std::string Shard::LastInSequence(std::string_view prefix) const {
  pb::Get get;
  get.set_key(fmt::format("{}-{}", prefix, std::numeric_limits<std::uint64_t>::max()));
  get.set_match(pb::Get::MATCH_LOWER);
  const auto last = Nearest(get);
  const bool found =
      last != table_.rows().end() && last->first.text().starts_with(fmt::format("{}-", prefix));
  return found ? last->first.text() : "";
}

absl::StatusOr<std::string> Shard::NextInSequence(const pb::Put& put) const {
  if (!put.has_partition_key()) return absl::UnknownError("a sequence needs a partition key");
  if (put.sequence_deltas(0) == 0) return absl::UnknownError("a sequence's first delta is zero");

  const std::string last = LastInSequence(put.key());
  std::string_view rest = std::string_view(last).substr(std::min(last.size(), put.key().size()));
  std::string key = put.key();
  for (const std::uint64_t delta : put.sequence_deltas()) {
    std::optional<std::uint64_t> before = 0;
    if (!rest.empty()) {
      const std::string_view part = rest.substr(0, rest.find('-', 1));
      before = ParseNumber<std::uint64_t>(part.substr(1));
      rest.remove_prefix(part.size());
    }
    if (!before) return absl::UnknownError(fmt::format("{} is not a sequence's key", Quote(last)));
    if (delta >= std::numeric_limits<std::uint64_t>::max() - *before) {
      return absl::InvalidArgumentError(fmt::format("the sequence ends at {}", Quote(last)));
    }
    key += fmt::format("-{:020}", *before + delta);
  }
  if (!rest.empty()) return absl::UnknownError("the sequence has more parts than there are deltas");
  return key;
}

pb::Outcome Shard::Delete(const pb::Delete& request, Notices& notices) {
  const RowPtr row = table_.Find(request.key());
  if (!IsAsExpected(request, row)) return pb::OUTCOME_WRONG_VERSION;
  if (!row) return pb::OUTCOME_NO_KEY;
  Erase(request.key());
  notices[request.key()] = ChangeOf(pb::Change::KIND_DELETED);
  return pb::OUTCOME_OK;
}

void Shard::DeleteRange(const pb::DeleteRange& range, Notices& notices) {
  const Key end = std::min(Key(range.end()), Key::FirstInternal());
  std::vector<std::string> keys;
  auto row = table_.rows().lower_bound(Key(range.start()));
  for (; row != table_.rows().end() && row->first < end; ++row) keys.push_back(row->first.text());
  for (std::string& key : keys) Erase(std::move(key));
  if (IsInternal(range.start())) return;
  pb::Change& change = notices[range.start()];
  change = ChangeOf(pb::Change::KIND_RANGE_DELETED);
  change.set_range_end(range.end());
}

std::int64_t Shard::CreateSession(const pb::CreateSessionRequest& request, std::uint64_t now_ms) {
  const std::int64_t session = offset_ + 1;
  Row row = InternalRow(request.SerializeAsString(), now_ms);
  row.version = table_.DrawVersion();
  row.session = session;  // so that it goes with the session's records
  table_.Put(NumberedKey(kSessionPrefix, session), std::move(row));
  EndEntry({}, now_ms);
  return session;
}

void Shard::EndSession(std::int64_t session, std::uint64_t now_ms) {
  Notices notices;
  for (std::string& key : table_.EraseSession(session)) {
    indexes_.Erase(table_, key);
    if (!IsInternal(key)) notices[std::move(key)] = ChangeOf(pb::Change::KIND_DELETED);
  }
  EndEntry(std::move(notices), now_ms);
}

void Shard::EndEntry(Notices notices, std::uint64_t now_ms) {
  pb::NotificationBatch batch;
  batch.set_shard(id_);
  batch.set_offset(++offset_);
  batch.set_timestamp_ms(now_ms);
  for (auto& [key, change] : notices) {
    pb::NotificationBatch::Entry& entry = *batch.add_entries();
    entry.set_key(key);
    *entry.mutable_change() = std::move(change);
  }
  Row row = InternalRow(batch.SerializeAsString(), now_ms);
  notification_bytes_ += row.value.size() + kOverheadBytes;
  table_.Put(NumberedKey(kNotificationPrefix, offset_), std::move(row));
  table_.Put(kOffsetKey, InternalRow(std::to_string(offset_), now_ms));
}

void Shard::Trim(std::uint64_t oldest_ms, std::size_t max_bytes) {
  std::int64_t offset = -1;
  while (const RowPtr row = NextNotifications(offset)) {
    // The last batch never goes for its size: it is what shows a client that it has missed some.
    const bool too_many = notification_bytes_ > max_bytes && offset < offset_;
    if (!too_many && row->created_ms >= oldest_ms) return;
    notification_bytes_ -= row->value.size() + kOverheadBytes;
    table_.Erase(NumberedKey(kNotificationPrefix, offset));
  }
}

RowPtr Shard::NextNotifications(std::int64_t& offset) const {
  if (offset >= offset_) return nullptr;
  const std::int64_t first = std::max<std::int64_t>(offset + 1, 0);
  const auto row = table_.rows().lower_bound(Key(NumberedKey(kNotificationPrefix, first)));
  if (row == table_.rows().end()) return nullptr;
  const std::string_view key = row->first.text();
  if (!key.starts_with(kNotificationPrefix)) return nullptr;
  offset = ParseNumber<std::int64_t>(key.substr(kNotificationPrefix.size()), 16).value_or(offset_);
  return row->second;
}

Commit Shard::TakeCommit() {
  Commit commit{space_, index_, table_.next_version(), {}};
  for (Change& change : table_.TakeChanges()) {
    const bool at_home = !IsInternal(change.key) && HomeOf(change.key, shards_) == index_;
    commit.edits.push_back(
        {at_home ? kAnyShard : index_, std::move(change.key), std::move(change.after)});
  }
  return commit;
}

Table::Rows::const_iterator Shard::Nearest(const pb::Get& get) const {
  const Table::Rows& rows = table_.rows();
  if (get.match() == pb::Get::MATCH_EQUAL) return rows.find(Key(get.key()));

  const Key key = std::min(Key(get.key()), Key::FirstInternal());
  const bool past_equal =
      get.match() == pb::Get::MATCH_FLOOR || get.match() == pb::Get::MATCH_HIGHER;
  const auto above = past_equal ? rows.upper_bound(key) : rows.lower_bound(key);
  if (get.match() == pb::Get::MATCH_FLOOR || get.match() == pb::Get::MATCH_LOWER) {
    return above == rows.begin() ? rows.end() : std::prev(above);
  }
  return above != rows.end() && above->first.internal() ? rows.end() : above;
}

pb::GetResult Shard::Get(const pb::Get& get) const {
  pb::GetResult result;
  auto found = table_.rows().end();
  if (!get.has_index()) {
    found = Nearest(get);
  } else if (const std::optional<oxia::IndexKey> entry = Indexes::Find(table_, get)) {
    found = table_.rows().find(Key(entry->record));
    result.set_index_key(entry->key);
  }
  if (found == table_.rows().end()) {
    result.set_outcome(pb::OUTCOME_NO_KEY);
    return result;
  }
  Describe(*found->second, *result.mutable_version());
  // Like Oxia, it leaves out a value that is empty.
  if (get.with_value() && !found->second->value.empty()) result.set_value(found->second->value);
  if (get.match() != pb::Get::MATCH_EQUAL || get.has_index()) result.set_key(found->first.text());
  return result;
}

// `add` takes a key and its row, and says how many bytes of the row it kept.
template <typename Add>
bool Shard::Walk(pb::RangeRequest& range, Add add) const {
  const Key end(range.end());
  std::size_t bytes = 0;
  for (auto row = table_.rows().lower_bound(Key(range.start())); row != table_.rows().end();
       ++row) {
    const Key& key = row->first;
    if (key.internal() && !range.with_internal_keys() && !range.has_index()) break;
    if (!range.end().empty() && !(key < end)) break;
    if (bytes >= kChunkBytes) {
      range.set_start(key.text());
      return true;
    }
    bytes += key.text().size();
    if (!range.has_index()) {
      bytes += add(key.text(), *row->second);
      continue;
    }
    // Bounds with different numbers of slashes enclose the entries of other indexes too.
    if (!key.text().starts_with(oxia::IndexBound(range.index(), ""))) continue;
    const std::optional<oxia::IndexKey> entry = oxia::ParseIndexKey(key.text());
    const RowPtr record = entry ? table_.Find(entry->record) : nullptr;
    if (record) bytes += add(entry->record, *record);
  }
  return false;
}

bool Shard::List(pb::RangeRequest& range, pb::ListReply& reply) const {
  return Walk(range, [&](const std::string& key, const Row& /*row*/) {
    reply.add_keys(key);
    return sizeof(std::string);
  });
}

bool Shard::Scan(pb::RangeRequest& range, pb::ReadReply& reply) const {
  return Walk(range, [&](const std::string& key, const Row& row) {
    pb::GetResult& result = *reply.add_results();
    result.set_key(key);
    if (!row.value.empty()) result.set_value(row.value);
    Describe(row, *result.mutable_version());
    return row.value.size() + kOverheadBytes;
  });
}

}  // namespace metastore::internal::server
