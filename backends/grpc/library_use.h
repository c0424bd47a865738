#pragma once

#include <absl/status/statusor.h>
#include <metastore/subscription.h>

namespace metastore::internal::rpc {

// Call it before gRPC itself, and keep the result for as long as gRPC is used. Thread-safe.
//   kUnsupported: this is a child of fork(), and the parent has used gRPC.
//   kOverloaded:  gRPC would abort or hang for want of descriptors or threads.
absl::StatusOr<Subscription> UseLibrary();

}  // namespace metastore::internal::rpc
