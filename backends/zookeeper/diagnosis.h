// What `metastore doctor` checks on ZooKeeper. docs/doctor.md lists it.
#pragma once

#include <metastore/backend.h>

#include <memory>

#include "backends/zookeeper/reader.h"
#include "backends/zookeeper/session.h"

namespace metastore::internal::zk {

// As Backend::Diagnose. It opens a session that owns nothing on each server that `session` could
// move to, and on no other.
Future<Diagnosis> DiagnoseServers(BackendContext context, std::shared_ptr<ZooKeeperSession> session,
                                  std::shared_ptr<Reader> reader);

}  // namespace metastore::internal::zk
