// Threads and descriptors, of which a process can run out. Thread-safe.
#pragma once

#include <metastore/error.h>
#include <metastore/executor.h>

#include <system_error>
#include <thread>

namespace metastore::internal {

// kOverloaded, with the limit to raise, for what std::thread or NewEventLoop has thrown.
absl::Status OutOfResources(const std::system_error& error);

// Runs `body` on a new thread that leaves signals to the application.
absl::StatusOr<std::thread> StartThread(Task body);

// Whether the process could have this many more at once, just now. It is for libraries that abort
// or hang where they get none.
absl::Status CheckSpare(int descriptors, int threads);

}  // namespace metastore::internal
