#pragma once

#include <metastore/log.h>
#include <metastore/subscription.h>

namespace metastore::internal::rpc {

// Takes gRPC's own log lines off stderr for good, and gives them to `log` at the debug level while
// the subscription lasts. gRPC has one log for the process, so each logger gets every line. It is
// left alone if GRPC_VERBOSITY or GRPC_TRACE is set. Thread-safe.
Subscription FollowLibraryLog(const Log& log);

}  // namespace metastore::internal::rpc
