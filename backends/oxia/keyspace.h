// Oxia's flat keys, across all shards. It knows nothing of parents or sequences.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backends/oxia/router.h"

namespace metastore::internal::oxia {

// What Oxia keeps beside a value.
struct Meta {
  Meta() = default;

  std::int64_t version = 0;
  // 0 at creation, and one more with each put.
  std::int64_t modifications = 0;
  std::uint64_t created_ms = 0;
  bool ephemeral = false;
  // The "client identity" of the last put. Oxia does not check it.
  std::string label;
};

struct Item {
  Item() = default;

  std::string key;  // only from Scan
  std::string value;
  Meta meta;
};

// As Mutation::expected_version: there must be no such key.
inline constexpr std::int64_t kAbsent = -1;

// A put or a delete.
struct Mutation {
  Mutation() = default;

  std::string key;
  std::string value;
  bool remove = false;
  std::optional<std::int64_t> expected_version;
  bool ephemeral = false;
  std::string_view label;
  // Stored in place of the numbers that the server would choose.
  std::optional<std::int64_t> version;
  std::optional<std::int64_t> modifications;
};

struct GetOptions {
  bool values = true;
  bool fresh = false;
};

using Found = absl::StatusOr<std::optional<Item>>;

// The futures of calls that give a result for each key never fail themselves.
class Keyspace {
 public:
  using ItemHandler = std::function<Future<void>(std::vector<Item>)>;

  explicit Keyspace(Router& router) : router_(router) {}

  Router& router() const { return router_; }

  Future<std::vector<Found>> Read(std::vector<std::string> keys, GetOptions options);

  // One request to each shard concerned.
  //   kBadVersion: also for a delete of a missing key that expects a version.
  //   kNotFound, kSessionLost, kUnavailable, kOutcomeUnknown.
  Future<std::vector<Result<Meta>>> Write(std::vector<Mutation> mutations);
  Future<Meta> WriteOne(Mutation mutation);

  // Applies `put` to `shard` `times` over and deletes its key, in one commit, and gives the last
  // result. As nothing remains, the key need not belong to that shard, and no outcome is unknown.
  Future<Meta> Scribble(ShardPtr shard, Mutation put, std::int64_t times = 1);

  Future<std::vector<std::string>> List(KeyRange range, bool fresh);
  // Those of `paths` that have a key one level below them.
  Future<std::vector<std::string>> WithChildren(std::vector<std::string> paths, bool fresh = false);
  // Gives each item once, and waits out elections and splits.
  Future<void> Scan(KeyRange range, ItemHandler handler);

  // Fails unless the namespace orders its keys as LevelBelow needs.
  Future<void> CheckKeyOrder();

 private:
  Future<std::vector<std::string>> WithChildrenAt(ShardPtr shard, std::vector<std::string> siblings,
                                                  bool fresh);
  struct Cursor;
  Future<void> ScanShard(Cursor* cursor, const ItemHandler* handler);

  Router& router_;
};

}  // namespace metastore::internal::oxia
