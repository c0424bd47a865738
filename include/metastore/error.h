// Errors are absl::Status values that carry a metastore::Error kind:
//
//   auto written = store.Put("/a", "b", {.if_absent = true}).Get();
//   if (ErrorOf(written) == Error::kBadVersion) ...
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include <string>
#include <string_view>

namespace metastore {

// A write that fails changed nothing, unless its kind is kOutcomeUnknown.
// Later releases may add kinds at the end.
enum class Error {
  kNone,              // the status is OK
  kNotFound,          // there is no such record
  kBadVersion,        // the record is not in the state that the write expected
  kNotEmpty,          // the record has children
  kLockBusy,          // someone else holds the lock
  kLockLost,          // the handle no longer holds its lock
  kFenced,            // the lock that guarded the write is gone
  kInvalidArgument,   // a malformed URL, path or option, or input past a limit
  kUnavailable,       // the store could not be reached before the deadline
  kTimeout,           // the store was reachable, but the deadline passed
  kOutcomeUnknown,    // the write may have been applied; read to find out
  kSessionLost,       // the session that the call depended on has ended
  kOverloaded,        // a queue or quota is full; try again later
  kUnauthenticated,   // the server refused the credentials
  kPermissionDenied,  // the credentials do not allow this
  kReadOnly,          // this store takes no writes
  kUnsupported,       // this backend cannot do that safely
  kCorrupt,           // stored data cannot be read
  kCancelled,         // the caller gave up
  kClosed,            // the store or handle is closed
  kMigrationFailed,   // a migration was refused or undone; the source is still the store
  kInternal,          // anything else
};

absl::Status MakeError(Error kind, std::string_view message);

// The kind of `status`. One that this library did not make is classed by its code.
Error ErrorOf(const absl::Status& status);

template <typename T>
Error ErrorOf(const absl::StatusOr<T>& result) {
  return ErrorOf(result.status());
}

// The message of `status`, as a standard string.
std::string MessageOf(const absl::Status& status);

// `status` with "context: " before its message, and the same kind.
absl::Status Annotate(const absl::Status& status, std::string_view context);

// A stable name in lower case, such as "bad_version".
std::string_view Name(Error kind);

}  // namespace metastore
