// Backend::Scan, for one call.
#pragma once

#include <metastore/backend.h>

#include <string>
#include <vector>

#include "backends/oxia/locator.h"
#include "backends/oxia/session.h"
#include "backends/oxia/tree.h"

namespace metastore::internal::oxia {

// It gives even keys that are no valid path, so that a migration can say what it would lose. Of a
// key that several shards have, it gives the copy that Get does.
class Scanner {
 public:
  Scanner(Locator& locator, const ShardSessions& session, std::string root, ScanOptions options,
          PageHandler handler);

  Future<void> Run();

 private:
  Future<void> Survey();
  Future<void> Walk(bool values, Keyspace::ItemHandler handler);
  Future<void> Deliver(std::vector<Item> items);
  absl::Status NotePlacement(const Item& item, Entry& entry) const;
  Future<Paths> DropShadowed(std::vector<Item>* items);
  Future<std::vector<std::int64_t>> SequencesOf(const std::vector<Item>* items);
  Future<std::vector<Copies>> FindPatiently(std::vector<std::string> keys, GetOptions options);

  Locator& locator_;
  Router& router_;
  const ShardSessions& session_;
  const std::string root_;
  const bool census_;
  const bool placements_;
  const PageHandler handler_;
  // What a census learns before it reads the records.
  Paths placed_;
  IndexEntries indexes_;
};

}  // namespace metastore::internal::oxia
