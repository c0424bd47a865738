#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "core/store_core.h"

namespace metastore::internal {

// Deletes one record. It is called on the loop.
using Deleter = std::function<Future<Written>(const std::string& path)>;

// Any thread. Store::DeleteTree, with each record deleted by `remove`.
Future<void> DeleteTree(const std::shared_ptr<StoreCore>& core, std::string_view path,
                        Deleter remove);

}  // namespace metastore::internal
