// ZooKeeper's quotas. Only a hard limit can refuse a write; a soft one just makes the server log.
#pragma once

#include <metastore/future.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "backends/zookeeper/reader.h"

namespace metastore::internal::zk {

struct Quota {
  // `limits` and `usage` are the values of the server's two records of the quota on `path`.
  static Quota Parse(std::string path, std::string_view limits, std::string_view usage);

  bool Admits(std::uint64_t more_records, std::uint64_t more_bytes) const;
  // Names it, with its figures and how to raise it.
  std::string Describe() const;

  std::string path;  // the server's
  std::uint64_t records = 0;
  std::uint64_t bytes = 0;
  std::optional<std::uint64_t> max_records;
  std::optional<std::uint64_t> max_bytes;
};

// The quota that governs the server's `path`: the nearest at or above it that may be read.
Future<std::optional<Quota>> FindQuota(Reader& reader, std::string path);

}  // namespace metastore::internal::zk
