#pragma once

#include <metastore/backend.h>

#include <memory>

#include "backends/zookeeper/server_list.h"

namespace metastore::internal::zk {

// The backend of zk:// URLs. Tests give their own resolver.
std::shared_ptr<Backend> MakeBackend(BackendContext context, Resolver resolver = ResolveBySystem);

}  // namespace metastore::internal::zk
