// What one shard of Oxia does with each request. It has no clock, network or disk of its own.
#pragma once

#include <metastore/executor.h>

#include <absl/status/statusor.h>
#include <oxia.pb.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/memory/journal.h"
#include "server/indexes.h"

namespace metastore::internal::server {

namespace pb = ::metastore::wire::oxia;

// A reply is cut into messages of about this size.
inline constexpr std::size_t kChunkBytes = std::size_t{2} << 20;

struct HashRange {
  std::uint32_t first = 0;
  std::uint32_t last = 0;
};
HashRange RangeOf(int shard, int shards);
// The shard that clients send `key` to, unless they give a partition key.
int HomeOf(std::string_view key, int shards);

// As in Oxia, all of its state is rows: sessions, index entries, notifications and the log's offset
// are below "__oxia/". Not thread-safe.
class Shard {
 public:
  // The shard numbered `index` of the `shards` of a namespace. Clients know it by `id`.
  Shard(std::string space, int index, int shards, std::int64_t id);

  // Loading.

  void Restore(const std::string& key, RowPtr row);
  void RaiseNextVersion(std::int64_t least) { table_.RaiseNextVersion(least); }
  // Comes after the last Restore.
  void FinishLoading() { indexes_.DropOrphans(table_); }
  // The timeout of each session.
  std::map<std::int64_t, Duration> Sessions() const;

  // Writing. Each of these is one entry of the log.

  // A malformed request changes nothing.
  absl::StatusOr<pb::WriteReply> Write(pb::WriteRequest request, std::uint64_t now_ms);
  std::int64_t CreateSession(const pb::CreateSessionRequest& request, std::uint64_t now_ms);
  void EndSession(std::int64_t session, std::uint64_t now_ms);

  // Drops the notifications from before `oldest_ms`, and the oldest beyond `max_bytes`.
  void Trim(std::uint64_t oldest_ms, std::size_t max_bytes);
  // What has changed since the last call.
  Commit TakeCommit();

  // Reading.

  pb::GetResult Get(const pb::Get& get) const;
  // About a chunk of the range, which is then narrowed to the rest. False if there is no rest.
  // The bounds of a range in an index are the internal keys of its entries.
  bool List(pb::RangeRequest& range, pb::ListReply& reply) const;
  bool Scan(pb::RangeRequest& range, pb::ReadReply& reply) const;
  // The last key that a sequence has made; empty if there is none.
  std::string LastInSequence(std::string_view prefix) const;

  // That of the last entry; -1 before the first.
  std::int64_t offset() const { return offset_; }
  // The first batch that is still kept after `offset`, which is moved to it. Its value is a
  // NotificationBatch. Null if there is none.
  RowPtr NextNotifications(std::int64_t& offset) const;

 private:
  // The last change to each key, in the order of their bytes.
  using Notices = std::map<std::string, pb::Change>;

  absl::Status Put(pb::Put& put, std::uint64_t now_ms, Notices& notices, pb::PutResult& result);
  void Index(const pb::Put& put);
  void Erase(std::string key);
  pb::Outcome Delete(const pb::Delete& request, Notices& notices);
  void DeleteRange(const pb::DeleteRange& range, Notices& notices);
  absl::StatusOr<std::string> NextInSequence(const pb::Put& put) const;
  void EndEntry(Notices notices, std::uint64_t now_ms);

  Table::Rows::const_iterator Nearest(const pb::Get& get) const;
  template <typename Add>
  bool Walk(pb::RangeRequest& range, Add add) const;

  const std::string space_;
  const int index_;
  const int shards_;
  const std::int64_t id_;
  Table table_;
  Indexes indexes_;
  std::int64_t offset_ = -1;
  std::size_t notification_bytes_ = 0;
};

}  // namespace metastore::internal::server
