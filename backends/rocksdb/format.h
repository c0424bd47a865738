// The keys and values of format 1, as docs/formats.md describes them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "backends/memory/journal.h"

namespace metastore::internal {

std::string EncodeRowKey(std::string_view space, int shard, std::string_view key);
std::string EncodeRow(const Row& row);
std::string EncodeCounterKey(std::string_view space, int shard);
std::string EncodeCounter(std::int64_t next_version);

struct StoredKey {
  bool counter = false;
  std::string_view space;
  int shard = kAnyShard;
  std::string_view key;
};

// Nullopt if it is malformed.
std::optional<StoredKey> DecodeKey(std::string_view bytes);
// Adds an entry to the commit of its namespace and shard. False if it is malformed.
bool DecodeInto(const StoredKey& key, std::string_view value, Commit& commit);

}  // namespace metastore::internal
