#pragma once

#include <metastore/store.h>

#include <string_view>

namespace metastore::internal {

// As Open. The store is steered by a DualStore, which takes it through migrations.
absl::StatusOr<Store> OpenDualStore(std::string_view url, const Options& options);

}  // namespace metastore::internal
