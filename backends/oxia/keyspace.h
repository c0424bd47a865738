// Oxia's flat keys, across all shards. It knows nothing of parents or sequences.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/oxia/router.h"

namespace metastore::internal::oxia {

// What Oxia keeps beside a value.
struct Meta {
  Meta() = default;

  std::int64_t version = 0;
  // 0 at creation, and one more with each put, or two more if that is fenced.
  std::int64_t modifications = 0;
  std::uint64_t created_ms = 0;
  std::uint64_t modified_ms = 0;
  bool ephemeral = false;
  // The "client identity" of the last put. Oxia does not check it.
  std::string label;
};

struct Item {
  Item() = default;

  std::string key;  // not from Read
  std::string value;
  Meta meta;
  // The shard that has it, and whether that is another than its key hashes to.
  HashRange shard;
  bool placed = false;
};

// As Mutation::expected_version: there must be no such key.
inline constexpr std::int64_t kAbsent = -1;

// A fence that this session has opened.
struct Fence {
  std::int64_t SessionOn(std::int64_t shard) const {
    const auto found = sessions.find(shard);
    return found == sessions.end() ? kNoSession : found->second;
  }

  std::string name;
  // By shard id.
  std::map<std::int64_t, std::int64_t> sessions;
};

using FencePtr = std::shared_ptr<const Fence>;

// The errors of a put whose session the shard no longer has: a fence's, or our own.
absl::Status FenceClosed();
absl::Status SessionGone();
// kUnsupported.
absl::Status CannotFence();

// A put or a delete.
struct Mutation {
  Mutation() = default;
  // Of that very copy, at that version.
  static Mutation Delete(const Item& item);

  std::string key;
  std::string value;
  bool remove = false;
  std::optional<std::int64_t> expected_version;
  bool ephemeral = false;
  std::string label;
  std::shared_ptr<const Placement> placement;
  // A hash that chooses the shard, in place of the key's.
  std::optional<std::uint32_t> route;
  // Stored in place of the numbers that the server would choose.
  std::optional<std::int64_t> version;
  std::optional<std::int64_t> modifications;
  FencePtr fence;
};

struct GetOptions {
  bool values = true;
  bool fresh = false;
};

struct Lookup {
  std::size_t shard = 0;  // its place in Router::shards()
  std::string_view key;
};

using Found = absl::StatusOr<std::optional<Item>>;

// The futures of calls that give a result for each key never fail themselves.
class Keyspace {
 public:
  using ItemHandler = std::function<Future<void>(std::vector<Item>)>;

  explicit Keyspace(Router& router) : router_(router) {}

  Router& router() const { return router_; }

  // Whether the servers were found to honour fenced writes.
  bool fences() const { return fences_; }
  void EnableFences() { fences_ = true; }
  // From then on, our session fences each mutation of a small call that has no fence of its own.
  void FenceBySessionFrom(Time start) { session_fences_from_ = start; }

  Future<std::vector<Found>> Read(std::vector<Lookup> lookups, GetOptions options);

  // One request to each shard concerned.
  //   kBadVersion: also for a delete of a missing key that expects a version.
  //   kNotFound, kFenced, kSessionLost, kUnavailable, kOutcomeUnknown.
  Future<std::vector<Result<Meta>>> Write(std::vector<Mutation> mutations);
  Future<Meta> WriteOne(Mutation mutation);
  // While there is a `writer`, Write calls that, and Send does what Write otherwise does.
  using WriteHandler = std::function<Future<std::vector<Result<Meta>>>(std::vector<Mutation>)>;
  void DivertWrites(WriteHandler writer) { diverted_to_ = std::move(writer); }
  Future<std::vector<Result<Meta>>> Send(std::vector<Mutation> mutations);

  // Applies `put` to `shard` `times` over and deletes its key, in one commit, and gives the last
  // result. As nothing remains, the key need not belong to that shard, and no outcome is unknown.
  Future<Meta> Scribble(ShardPtr shard, Mutation put, std::int64_t times = 1,
                        AskOptions options = AskOptions());

  Future<std::vector<std::string>> List(KeyRange range, bool fresh);
  // The server's own keys, on the shards that overlap `hashes`.
  Future<std::vector<std::string>> ListInternal(std::vector<KeyRange> ranges, HashRange hashes);
  // The value of one of them; empty if there is none.
  Future<std::string> ReadInternal(ShardPtr shard, std::string_view key, AskOptions options);
  // The most slashes that any key has.
  Future<int> GreatestDepth();
  // Those of `paths` that have a key one level below them.
  Future<std::vector<std::string>> WithChildren(std::vector<std::string> paths, bool fresh = false);
  // Gives each item once, and waits out elections and splits while the session lasts. Without
  // `values`, the items have no Meta either.
  Future<void> Scan(KeyRange range, bool values, ItemHandler handler);

  // Fails unless the namespace orders its keys as LevelBelow needs.
  Future<void> CheckKeyOrder();

 private:
  Future<std::vector<std::string>> WithChildrenAt(ShardPtr shard, std::vector<std::string> siblings,
                                                  bool fresh);
  struct Cursor;
  Future<void> ScanShard(Cursor* cursor, bool values, const ItemHandler* handler);

  Router& router_;
  bool fences_ = false;
  Time session_fences_from_ = Time::max();
  WriteHandler diverted_to_;
};

}  // namespace metastore::internal::oxia
