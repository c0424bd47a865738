// The internal keys in which Oxia, and `metastore serve`, keep the entries of secondary indexes:
// "__oxia/idx/INDEX/KEY", the byte 1, and the record's key escaped as a segment of a URL.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace metastore::internal::oxia {

inline constexpr std::string_view kIndexPrefix = "__oxia/idx/";
inline constexpr char kIndexSeparator = '\x01';

struct IndexKey {
  IndexKey() = default;

  std::string index;
  std::string key;
  std::string record;
};

// Where the entries of `index` for `key` begin.
std::string IndexBound(std::string_view index, std::string_view key);
std::string FormatIndexKey(std::string_view index, std::string_view key, std::string_view record);
// Nullopt for any other key.
std::optional<IndexKey> ParseIndexKey(std::string_view text);

}  // namespace metastore::internal::oxia
