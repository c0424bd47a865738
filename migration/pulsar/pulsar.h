// What a migration must know about the data of Apache Pulsar. The rest of it knows only the paths
// at which Pulsar's brokers take part.
#pragma once

#include <metastore/backend.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/retrying.h"

namespace metastore::internal::pulsar {

// Pulsar's store is known by the parents of its participants, which ZooKeeper deletes once the last
// one has stopped. This puts them back, so that a stopped cluster is moved like a running one.
Future<void> MarkIfStopped(std::shared_ptr<Session> source);

// The next six apply when Pulsar's store moves from one that does not place records to one
// that does, as from ZooKeeper to Oxia.

// Whether Pulsar has no use for this record in the target, so that it is not copied. If it is
// ephemeral, its owner need not re-create it.
bool IsLeftOut(std::string_view path);

// Whether nothing is lost if the source's record differs from its copy: it is a statistic that
// brokers write even in the pause, or an empty parent that comes and goes. It is still copied. For
// a deleted record, `value` is that of the copy.
bool IsIncidental(std::string_view path, std::string_view value);

// Where Pulsar will look for this persistent record in the target; null if by its path alone. An
// error says why the record must block the move.
absl::StatusOr<std::shared_ptr<const Placement>> PlacementOf(std::string_view path,
                                                             std::string_view value);

// What else stands in the way, each with what to do. The plan asks, and so does the pause.
Future<std::vector<std::string>> Blockers(std::shared_ptr<Session> source);

// What the operator has to do once the store has moved.
Future<std::vector<std::string>> Advice(std::shared_ptr<Session> source);

// Why brokers could not open this target, which the coordinator reaches with `options`.
std::vector<std::string> TargetBlockers(const Url& target, const Options& options);

// Who needs the URL of a store that has moved.
struct Dependants {
  Dependants() = default;

  std::vector<std::string> known;
  // Those that may, each with how to find out.
  std::vector<std::string> unknown;
};

Future<Dependants> DependantsOf(std::shared_ptr<Session> source, std::shared_ptr<Session> target);

}  // namespace metastore::internal::pulsar
