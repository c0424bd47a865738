// Stands in for ensemble.cc in a build without ZooKeeper.
#include <metastore/ensemble.h>

namespace metastore {
namespace {

absl::Status NotBuilt() {
  return MakeError(Error::kUnsupported,
                   "this build has no ZooKeeper backend; configure it with -Dzookeeper=enabled");
}

}  // namespace

absl::StatusOr<Ensemble> ReadEnsemble(std::string_view /*url*/, const Options& /*options*/) {
  return NotBuilt();
}

absl::StatusOr<Ensemble> AddToEnsemble(std::string_view /*url*/,
                                       const std::vector<std::string>& /*servers*/,
                                       const Options& /*options*/) {
  return NotBuilt();
}

absl::StatusOr<Ensemble> RemoveFromEnsemble(std::string_view /*url*/,
                                            const std::vector<std::int64_t>& /*ids*/,
                                            const Options& /*options*/) {
  return NotBuilt();
}

}  // namespace metastore
