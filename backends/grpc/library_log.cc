#include "backends/grpc/library_log.h"

#include <grpc/support/log.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <mutex>
#include <string>

namespace metastore::internal::rpc {
namespace {

struct Followers {
  std::mutex mutex;
  // One entry for each subscription, so a logger may be here several times.
  std::list<Log> logs;
};

// Never destroyed, since gRPC's threads may log while the process exits.
Followers& AllFollowers() {
  static auto* const followers = new Followers;
  return *followers;
}

void OnLibraryLine(gpr_log_func_args* line) {
  auto& [mutex, logs] = AllFollowers();
  const std::lock_guard lock(mutex);
  for (auto log = logs.begin(); log != logs.end(); ++log) {
    if (std::find(logs.begin(), log, *log) == log)
      log->Debug(std::string("gRPC: ") + line->message);
  }
}

}  // namespace

Subscription FollowLibraryLog(const Log& log) {
  static std::once_flag once;
  std::call_once(once, [] {
    if (std::getenv("GRPC_VERBOSITY") != nullptr || std::getenv("GRPC_TRACE") != nullptr) return;
    gpr_set_log_function(OnLibraryLine);
  });
  if (!log.debugging()) return {};
  Followers& followers = AllFollowers();
  const std::lock_guard lock(followers.mutex);
  return Subscription([&followers, entry = followers.logs.insert(followers.logs.end(), log)] {
    const std::lock_guard leaving(followers.mutex);
    followers.logs.erase(entry);
  });
}

}  // namespace metastore::internal::rpc
