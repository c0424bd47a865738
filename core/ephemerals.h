#pragma once

#include <absl/container/flat_hash_map.h>
#include <metastore/backend.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/session.h"

namespace metastore::internal {

// The paths that may hold this tenure's ephemeral records: a migration re-creates them, and
// ZooKeeper cannot restart after closing a session that has too many. It errs on the side of
// listing a path, and reads the server now and then to drop those that others have deleted.
class EphemeralLedger : public std::enable_shared_from_this<EphemeralLedger> {
 public:
  // Call before an ephemeral put is sent. kOverloaded if the session has no room for it.
  absl::Status Reserve(const Write& write, const std::shared_ptr<Session>& session);
  // Call once for each write that was sent.
  void RecordOutcome(const Write& write, const Result<Written>& outcome);

  // Whether this tenure surely has no ephemeral record, and is making none.
  bool empty() const {
    return paths_.empty() && unsettled_parents_.empty() && reserved_count_ == 0;
  }

  // The records that `session` really has.
  Future<std::vector<Entry>> Collect(std::shared_ptr<Session> session);

 private:
  void Add(const std::string& path);
  void Remove(const std::string& path);

  // Each with the tick at which it was last written.
  absl::flat_hash_map<std::string, std::uint64_t> paths_;
  // Parents of sequential puts whose names never came back, likewise.
  std::map<std::string, std::uint64_t> unsettled_parents_;
  std::uint64_t tick_ = 0;
  std::size_t bytes_ = 0;
  std::size_t reserved_count_ = 0;
  std::size_t reserved_bytes_ = 0;
  std::size_t count_after_audit_ = 0;
  Time next_audit_;
};

}  // namespace metastore::internal
