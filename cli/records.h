// The options of writes, which single commands and transactions read alike.
#pragma once

#include <metastore/store.h>

#include <optional>

#include "cli/arguments.h"

namespace metastore::cli {

std::optional<Version> ExpectedVersion(const Arguments& arguments);
PutOptions PutOptionsOf(const Context& context, const Arguments& arguments);

}  // namespace metastore::cli
