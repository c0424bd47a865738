// What `metastore doctor` checks on etcd. docs/doctor.md lists it.
#pragma once

#include <metastore/backend.h>

#include <memory>

#include "backends/etcd/connection.h"

namespace metastore::internal::etcd {

// As Backend::Diagnose. It connects to each host of the URL, and to no other.
Future<Diagnosis> DiagnoseMembers(std::shared_ptr<Connection> connection);

}  // namespace metastore::internal::etcd
