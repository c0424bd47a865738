#pragma once

namespace metastore::internal {

// Whether a BlockingDriver, and so a simulator, runs on this thread.
bool IsSimulating();

}  // namespace metastore::internal
