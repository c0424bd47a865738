// What the commands on records share, and transactions with them.
#pragma once

#include <metastore/store.h>

#include <optional>

#include "cli/arguments.h"
#include "core/json.h"

namespace metastore::cli {

ReadOptions ReadOptionsOf(const Arguments& arguments);
// The record that the first operand names.
Record ReadRecord(Context& context, const Arguments& arguments);
[[noreturn]] void FailAbsent(std::string_view path);
// Its path and version.
internal::Json Describe(std::string_view path, const Stat& stat);

std::optional<Version> ExpectedVersion(const Arguments& arguments);
PutOptions PutOptionsOf(const Context& context, const Arguments& arguments);

}  // namespace metastore::cli
