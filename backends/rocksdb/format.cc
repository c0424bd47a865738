#include "backends/rocksdb/format.h"

#include <memory>
#include <utility>

namespace metastore::internal {
namespace {

constexpr char kRowTag = 'r';
constexpr char kCounterTag = 'c';

// Big-endian, in two's complement.
template <typename Number>
void Append(std::string& bytes, Number number) {
  for (std::size_t left = sizeof(Number); left-- > 0;) {
    bytes.push_back(static_cast<char>(static_cast<std::uint64_t>(number) >> (8 * left)));
  }
}

template <typename Number>
bool Take(std::string_view& bytes, Number& number) {
  if (bytes.size() < sizeof(Number)) return false;
  std::uint64_t bits = 0;
  for (const char byte : bytes.substr(0, sizeof(Number))) {
    bits = bits << 8 | static_cast<unsigned char>(byte);
  }
  number = static_cast<Number>(bits);
  bytes.remove_prefix(sizeof(Number));
  return true;
}

std::string EncodePlace(char tag, std::string_view space, int shard) {
  std::string bytes(1, tag);
  bytes.append(space).push_back('\0');
  Append(bytes, static_cast<std::int16_t>(shard));
  return bytes;
}

RowPtr DecodeRow(std::string_view bytes) {
  Row row;
  std::uint8_t ephemeral = 0;
  std::int64_t session = 0;
  std::uint32_t identity_size = 0;
  const bool whole = Take(bytes, row.version) && Take(bytes, row.modifications) &&
                     Take(bytes, row.next_sequence) && Take(bytes, row.created_ms) &&
                     Take(bytes, row.modified_ms) && Take(bytes, ephemeral) &&
                     Take(bytes, session) && Take(bytes, identity_size);
  if (!whole || ephemeral > 1 || identity_size > bytes.size()) return nullptr;
  if (ephemeral == 1) row.session = session;
  row.identity = bytes.substr(0, identity_size);
  row.value = bytes.substr(identity_size);
  return std::make_shared<const Row>(std::move(row));
}

}  // namespace

std::string EncodeRowKey(std::string_view space, int shard, std::string_view key) {
  return EncodePlace(kRowTag, space, shard).append(key);
}

std::string EncodeRow(const Row& row) {
  std::string bytes;
  Append(bytes, row.version);
  Append(bytes, row.modifications);
  Append(bytes, row.next_sequence);
  Append(bytes, row.created_ms);
  Append(bytes, row.modified_ms);
  Append(bytes, static_cast<std::uint8_t>(row.session.has_value()));
  Append(bytes, row.session.value_or(0));
  Append(bytes, static_cast<std::uint32_t>(row.identity.size()));
  bytes.append(row.identity).append(row.value);
  return bytes;
}

std::string EncodeCounterKey(std::string_view space, int shard) {
  return EncodePlace(kCounterTag, space, shard);
}

std::string EncodeCounter(std::int64_t next_version) {
  std::string bytes;
  Append(bytes, next_version);
  return bytes;
}

std::optional<StoredKey> DecodeKey(std::string_view bytes) {
  const std::size_t end = bytes.find('\0');
  if (end == std::string_view::npos || (bytes[0] != kRowTag && bytes[0] != kCounterTag)) {
    return std::nullopt;
  }
  StoredKey key;
  key.counter = bytes[0] == kCounterTag;
  key.space = bytes.substr(1, end - 1);
  key.key = bytes.substr(end + 1);
  std::int16_t shard = 0;
  if (!Take(key.key, shard) || shard < kAnyShard) return std::nullopt;
  key.shard = shard;
  return key;
}

bool DecodeInto(const StoredKey& key, std::string_view value, Commit& commit) {
  commit.space = key.space;
  commit.shard = key.shard;
  if (key.counter) return key.key.empty() && Take(value, commit.next_version) && value.empty();
  RowPtr row = DecodeRow(value);
  if (!row) return false;
  commit.edits.push_back({key.shard, std::string(key.key), std::move(row)});
  return true;
}

}  // namespace metastore::internal
