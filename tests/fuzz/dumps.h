#pragma once

#include "tests/fuzz/parsers.h"

namespace metastore::testing {

// The reader of dumps, in every format.
Parser DumpParser();

}  // namespace metastore::testing
