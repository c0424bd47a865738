// The schemes that URLs may have. Thread-safe.
#pragma once

#include <metastore/backend.h>

#include <optional>
#include <string_view>
#include <vector>

namespace metastore::internal {

// `name` is in lower case.
std::optional<Scheme> FindScheme(std::string_view name);

// Those of this build. Defined in metastore.cc, which alone knows the backends.
std::vector<Scheme> BuiltinSchemes();

}  // namespace metastore::internal
