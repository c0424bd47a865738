// Gets, listings and scans. Every read is linearizable, so each is fresh.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/etcd/connection.h"

namespace metastore::internal::etcd {

// A parent and its counter, at one revision.
struct Sequence {
  Sequence() = default;

  // As Backend::NextSequence.
  std::int64_t next = 0;
  // For compares. Each is 0 if its key is absent.
  std::int64_t counter_revision = 0;
  std::int64_t parent_version = 0;
};

Future<Sequence> ReadSequence(Session session, std::string parent);

// As on Backend.
Future<std::vector<Result<std::optional<Record>>>> Get(Session session,
                                                       std::vector<std::string> paths);
Future<std::vector<std::string>> Children(Session session, std::string path);
Future<void> Scan(Session session, std::string path, PageHandler handler);

}  // namespace metastore::internal::etcd
