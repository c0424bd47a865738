// The secondary indexes of one shard.
#pragma once

#include <absl/status/status.h>
#include <oxia.pb.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backends/memory/table.h"
#include "backends/oxia/index_key.h"

namespace metastore::internal::server {

// Oxia stores an entry that it cannot parse, and stops at the first listing that meets it.
absl::Status ValidateIndexEntry(const wire::oxia::IndexEntry& entry);

// As in Oxia, each entry is an empty row among the shard's own. So entries are stored with their
// records, and clients can list them.
class Indexes {
 public:
  // Notes a stored row, if it is an entry.
  void Restore(const std::string& key);
  // Erases the entries whose records are gone, which a release without indexes leaves behind.
  void DropOrphans(Table& table);

  // Gives the record exactly these entries.
  void Set(Table& table, const std::string& record, std::vector<std::string> entries);
  void Erase(Table& table, const std::string& record) { Set(table, record, {}); }

  // The entry that a get in an index matches.
  static std::optional<oxia::IndexKey> Find(const Table& table, const wire::oxia::Get& get);

 private:
  // The keys of each record's entries.
  std::map<std::string, std::vector<std::string>> entries_;
};

}  // namespace metastore::internal::server
