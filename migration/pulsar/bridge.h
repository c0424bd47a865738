#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "migration/operator/operator.h"

namespace metastore::internal {

// As Migrator::Bridge.
Future<void> RunBridge(std::shared_ptr<Operator> op, std::function<void(std::string_view)> on_step);

}  // namespace metastore::internal
