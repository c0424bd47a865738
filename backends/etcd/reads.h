// Gets and listings. Every read is linearizable, so each is fresh.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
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

Future<Sequence> ReadSequence(SessionContext session, std::string parent);

// As on Backend.
Future<std::vector<Result<std::optional<Record>>>> Get(SessionContext session,
                                                       std::vector<std::string> paths);
Future<std::vector<std::string>> Children(SessionContext session, std::string path);
// As Get, by key.
Future<std::vector<Result<std::optional<Record>>>> GetKeys(SessionContext session,
                                                           std::vector<std::string> keys);

// The rest are the parts that a scan shares with those.

pb::Range RangeOf(std::string key, std::string end = "");
pb::Txn NextRangeOf(const KeyWalk& walk, std::int64_t limit);
// One reply for each range, in as few transactions as etcd allows.
Future<std::vector<pb::RangeReply>> ReadRanges(SessionContext session,
                                               std::vector<pb::Range> ranges);

Record TakeRecord(pb::Pair& pair, std::int64_t own_lease);
// For stats whose session MayBeExtraLease: puts the lease's owner there.
Future<void> NameOwners(SessionContext session, std::vector<Stat*> stats);
std::int64_t PulsarsNextNumber(const pb::Pair& parent);
absl::StatusOr<std::int64_t> ParseCounter(std::string_view key, std::string_view value);
// 0 if the counter is absent.
absl::StatusOr<std::int64_t> CounterValue(const pb::Pair& counter);

}  // namespace metastore::internal::etcd
