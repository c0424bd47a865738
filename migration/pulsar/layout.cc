#include "core/path.h"
#include "migration/pulsar/pulsar.h"

namespace metastore::internal::pulsar {

bool IsLeftOut(std::string_view path) { return ParentOf(path) == "/counters/producer-name"; }

absl::StatusOr<std::shared_ptr<const Placement>> PlacementOf(std::string_view path,
                                                             std::string_view value) {
  if (value.empty() || !(IsWithin(path, "/topics") || IsWithin(path, "/txn"))) return nullptr;
  return MakeError(Error::kUnsupported, "Pulsar needs this record placed in a way that is unknown");
}

Future<std::vector<std::string>> Blockers(std::shared_ptr<Session> /*source*/) {
  co_return std::vector<std::string>();
}

Future<Dependants> DependantsOf(std::shared_ptr<Session> /*source*/,
                                std::shared_ptr<Session> /*target*/) {
  Dependants dependants;
  dependants.unknown.emplace_back("Pulsar's brokers and bookies; check each one's settings");
  co_return dependants;
}

}  // namespace metastore::internal::pulsar
