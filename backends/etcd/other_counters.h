// The counters of other roots. Clients of etcd://h/a and etcd://h/a/b reach the same parents, but
// each keeps its counters below its own prefix. A move has to go on past all of their numbers.
//
// A root that the role hides counts as having none.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backends/etcd/connection.h"

namespace metastore::internal::etcd {

// As Backend::NextSequence, over the counters of every root at or above `parent`.
Future<std::int64_t> NextSequenceOfAnyRoot(SessionContext session, std::string parent);

// Gathers them during a census of `top`, always before the entries of their parents are given.
class OtherCounters {
 public:
  OtherCounters(SessionContext session, std::string top)
      : session_(std::move(session)), top_(std::move(top)) {}

  // Before the first entry: reads those of the roots at and above `top`.
  Future<void> ReadOuter();
  // Before the entries of each page: takes those of the roots inside `top`.
  Future<void> ReadInner(const pb::RangeReply& page);
  // Raises each entry's `next_sequence`.
  void Apply(std::span<Entry> entries);
  // After the last page: an empty record for each parent that has had no entry, and has no key.
  Future<std::vector<Entry>> TakeLone();

 private:
  struct Counter {
    std::int64_t next = 0;
    std::int64_t revision = 0;
    bool applied = false;
  };

  Future<void> ReadRoot(std::string root);
  absl::Status Take(const pb::RangeReply& range);

  SessionContext session_;
  std::string top_;
  // By the path of the parent.
  std::map<std::string, Counter> counters_;
  std::set<std::string> roots_read_;
};

}  // namespace metastore::internal::etcd
