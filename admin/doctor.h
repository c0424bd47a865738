// Checks a store and its servers. docs/doctor.md lists the checks.
#pragma once

#include <metastore/backend.h>
#include <metastore/store.h>

#include <optional>

namespace metastore::internal {

// It reads the whole store, and changes nothing. `seen` is the largest fencing token that any
// resource has seen, if the caller knows it. Thread-safe.
Future<Diagnosis> Examine(const Store& store, std::optional<Token> seen = std::nullopt);

}  // namespace metastore::internal
