// What stores know of the history of a queue's path, and the records in which they pool it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace metastore::internal {

// The part of a record's history that locks are known to be the cause of.
struct Share {
  bool empty() const { return !made && draws == 0; }
  void Add(const Share& other) {
    made = made || other.made;
    draws += other.draws;
  }

  // The put of an entry created the record.
  bool made = false;
  // So many of its sequence numbers went to entries, or to queues' paths that are gone again.
  std::int64_t draws = 0;
};

// Which of a fixed number of records holds the shares of `path`.
std::string LedgerPath(std::string_view path);

// The value of such a record: the format's version, and a line "HASH REVISION MADE DRAWS" for each
// path. When it is full it forgets the oldest line, whose path then stays.
class Ledger {
 public:
  // Nullopt for another format.
  static std::optional<Ledger> Parse(std::string_view value);
  std::string ToString() const;

  // `revision` tells a record from earlier ones at its path. Take removes the share that it gives.
  Share Take(std::string_view path, std::int64_t revision);
  void Leave(std::string_view path, std::int64_t revision, Share share);

 private:
  struct Line {
    std::uint64_t hash = 0;
    std::int64_t revision = 0;
    Share share;
  };

  std::vector<Line> lines_;
};

}  // namespace metastore::internal
