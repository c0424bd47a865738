#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/store_core.h"
#include "migration/backup/dump_format.h"

namespace metastore::internal::backup {

// Finds what a dump holds and a store cannot take. It changes nothing, and belongs to the loop.
class Obstacles {
 public:
  // `header` must outlive this.
  Obstacles(StoreCore& core, const DumpHeader& header, bool drop_acls, bool drop_placement)
      : core_(core), header_(header), drop_acls_(drop_acls), drop_placement_(drop_placement) {}

  Future<void> Search(const std::vector<DumpedRecord>& records);

  bool any() const { return !kinds_.empty(); }
  // kUnsupported, naming the first records of each kind and what to do about them.
  absl::Status Verdict() const;
  // What will be restored in another form that loses no data, for the log. Empty if nothing.
  std::string Caveat() const;

 private:
  struct Kind {
    std::vector<std::string> first;
    std::uint64_t count = 0;
  };

  void Add(const std::string& path, std::string_view fault, std::string_view remedy);
  void CheckAccess(const DumpedRecord& record, const Traits& traits);
  void CheckPlacement(const DumpedRecord& record, const Traits& traits);
  Future<void> CompareShards(std::shared_ptr<Session> session);
  Future<void> TryEntries(std::shared_ptr<Session> session,
                          const std::vector<DumpedRecord>& records);

  StoreCore& core_;
  const DumpHeader& header_;
  const bool drop_acls_;
  const bool drop_placement_;

  // Each shard of the dumped store lies inside one of this store's, once that has been asked.
  std::optional<bool> shards_fit_;
  // What the store has said to each entry of an access list, by its text.
  std::map<std::string, absl::Status> entries_;
  // By their remedy.
  std::map<std::string_view, Kind> kinds_;
  Kind null_values_;
};

}  // namespace metastore::internal::backup
