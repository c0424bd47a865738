// Checks of the library's own invariants. They run in every build, so each simulated seed tests
// them. A failure is a bug of ours and aborts the process, which frees its locks for others. What a
// user or a server sends is never checked this way: it gets an error.
#pragma once

#include <metastore/executor.h>

#include <source_location>

#define METASTORE_CHECK(condition) \
  ((condition) ? void() : ::metastore::internal::CheckFailed(#condition))

namespace metastore::internal {

[[noreturn]] void CheckFailed(const char* condition,
                              std::source_location where = std::source_location::current());

// One of the library's loops, which is Executor::Current in all its tasks. A user's need not be.
class OwnLoop : public EventLoop {};

inline void AssertOnLoop(const EventLoop& loop,
                         std::source_location where = std::source_location::current()) {
  if (Executor::Current() != &loop && dynamic_cast<const OwnLoop*>(&loop) != nullptr) {
    CheckFailed("called on the store's loop", where);
  }
}

}  // namespace metastore::internal
