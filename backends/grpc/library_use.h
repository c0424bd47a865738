#pragma once

#include <absl/status/status.h>

namespace metastore::internal::rpc {

// Starts gRPC's threads, unless they run already. They last as long as the process. Call it before
// gRPC itself. Thread-safe.
//   kUnsupported: this is a child of fork(), and the parent has used gRPC.
//   kOverloaded:  gRPC would abort or hang for want of descriptors or threads.
absl::Status UseLibrary();

}  // namespace metastore::internal::rpc
