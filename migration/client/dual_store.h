#pragma once

#include <metastore/store.h>

#include <string_view>

namespace metastore::internal {

// As Open. The store is steered by a DualStore: the router that opens one session after another,
// and takes the store through a migration to the next.
absl::StatusOr<Store> OpenDualStore(std::string_view url, const Options& options);

}  // namespace metastore::internal
