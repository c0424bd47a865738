// The entries of a queued lock, and who has to wait for whom.
#pragma once

#include <metastore/queued_lock.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace metastore::internal {

// What a contender asks for.
struct Demand {
  ContenderKind kind = ContenderKind::kExclusive;
  int permits = 0;  // for kPermit
};

struct QueueEntry {
  std::string name;
  std::int64_t number = 0;
  Demand demand;
};

// The name of an entry, without its number, and of the record that says that it is being drawn.
std::string EntryPrefix(std::string_view id, Demand demand);
std::string ChooserName(std::string_view id);
bool IsChooser(std::string_view name);

// Nullopt for a child that is no entry. Other libraries' entries count as exclusive.
std::optional<QueueEntry> ParseEntry(std::string_view name);
// Whether `name` is an entry but for its number, which a counter that wrapped has made negative.
bool HasOverflowed(std::string_view name);
// The entries among a lock's children, in order.
std::vector<QueueEntry> ParseQueue(const std::vector<std::string>& children);

// The entries of which one must leave before a contender behind `ahead` can be admitted; none if
// it is admitted now. They are the nearest ones, so that a release wakes only who is next.
std::span<const QueueEntry> Blockers(Demand demand, std::span<const QueueEntry> ahead);

// The token of a waiter whose entry has `revision` and `number`, once a migration has moved it. It
// is above every revision of the old store, and below every one of the new. Nullopt if the number
// is too large for that.
std::optional<Token> TokenBetweenStores(std::int64_t revision, std::int64_t number);

}  // namespace metastore::internal
