// The size of the tests that hold many locks at once.
#pragma once

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define METASTORE_SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define METASTORE_SANITIZED
#endif
#endif

namespace metastore::testing {

#ifdef METASTORE_SANITIZED
inline constexpr int kManyLocks = 2'000;
#else
inline constexpr int kManyLocks = 20'000;
#endif

}  // namespace metastore::testing
