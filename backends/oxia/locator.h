// Finds records on whichever shard they are, and what a rewrite must say to leave them there.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <metastore/backend.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/oxia/keyspace.h"

namespace metastore::internal::oxia {

// Oxia gives back neither a record's partition key nor its index entries, and every put replaces
// both. So the label of each persistent record that we write says whether it has any: one of these
// words alone if not, and otherwise followed by "+", or by "+=" and the partition key.
inline constexpr std::string_view kOurLabel = "metastore";
inline constexpr std::string_view kImportedLabel = "metastore-import";  // it kept its version
inline constexpr std::string_view kImpliedLabel = "metastore-parent";   // made for a child's sake

std::string LabelOf(std::string_view word, const Placement* placement);
// The partition key that keeps a record where it is, if it needs one. Where the real one is
// unknown, this is a made-up one that starts with kMadeUpKeyPrefix.
inline constexpr std::string_view kMadeUpKeyPrefix = "metastore-";
absl::StatusOr<std::optional<std::string>> PartitionKeyOf(const Item& item);
// As Mutation::route.
std::optional<std::uint32_t> RouteOf(const Placement* placement);
// Whether the record is known to have neither a partition key nor an index entry.
bool IsPlain(const Item& item);

// The records of one key, on different shards. The first is the one that counts: that on the key's
// own shard if there is one, and otherwise that on the shard with the lowest hashes.
using Copies = absl::StatusOr<std::vector<Item>>;
// By the key of the record that they list.
using IndexEntries = std::map<std::string, std::vector<Placement::IndexEntry>, std::less<>>;

// A record is "at home" on the shard that its key hashes to, and "placed" on any other. The
// library's own keys are looked for only at home.
class Locator {
 public:
  explicit Locator(Keyspace& keys) : keys_(keys), router_(keys.router()) {}

  Keyspace& keys() const { return keys_; }

  // The copy that counts. It takes a second round trip, to all other shards, if any is not at home.
  Future<std::vector<Found>> Find(std::vector<std::string> keys, GetOptions options);
  // One round trip, to all shards. Each item has its key.
  Future<std::vector<Copies>> FindAll(std::vector<std::string> keys, GetOptions options);

  // For each item, which has its key, what keeps its shard and its index entries when it is written
  // again; null if nothing is needed. That holds while the record has the version that was read.
  Future<std::vector<std::shared_ptr<const Placement>>> PlacementsOf(
      std::vector<const Item*> items);
  // All those of the shards that overlap `hashes`.
  Future<IndexEntries> ListIndexes(HashRange hashes);

  // A version at which the record was plain. A write that expects it needs no search.
  std::optional<std::int64_t> PlainVersion(const std::string& path) const;
  void NotePlain(const std::string& path, std::int64_t version);
  void Forget(const std::string& path) { plain_.erase(path); }

 private:
  Keyspace& keys_;
  Router& router_;
  absl::flat_hash_map<std::string, std::int64_t> plain_;
};

}  // namespace metastore::internal::oxia
