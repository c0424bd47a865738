#include "backends/grpc/library_use.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "core/fork.h"
#include "core/resources.h"

namespace metastore::internal::rpc {
namespace {

constexpr int kLibraryDescriptors = 8;

// gRPC 1.51 has a pool with a thread for each core, and a few more for timers and lookups.
int LibraryThreads() {
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 2, 32) + 6;
}

}  // namespace

absl::StatusOr<Subscription> UseLibrary() {
  static const ProcessBound first_use;
  if (first_use.inherited()) {
    return MakeError(Error::kUnsupported,
                     "gRPC was in use before fork(), and cannot run in the child; fork before "
                     "opening a store, or exec");
  }
  // It starts that pool with its first channel, and ends it with its last.
  static std::atomic<int> users = 0;
  if (users == 0) {
    absl::Status spare = CheckSpare(kLibraryDescriptors, LibraryThreads());
    if (!spare.ok()) return spare;
  }
  ++users;
  return Subscription([] { --users; });
}

}  // namespace metastore::internal::rpc
