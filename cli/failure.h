// How a command fails. Unlike the library it throws, since every error ends it in the same way.
#pragma once

#include <metastore/error.h>

#include <string_view>
#include <utility>

namespace metastore::cli {

struct Failure {
  absl::Status status;
};

[[noreturn]] inline void Fail(Error kind, std::string_view message) {
  throw Failure{MakeError(kind, message)};
}

// For bad usage or input.
[[noreturn]] inline void Refuse(std::string_view message) {
  Fail(Error::kInvalidArgument, message);
}

inline void Must(absl::Status status) {
  if (!status.ok()) throw Failure{std::move(status)};
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// Scripts depend on these.
constexpr int ExitCodeOf(Error kind) {
  switch (kind) {
    case Error::kNone:
      return 0;
    case Error::kInvalidArgument:
      return 2;
    case Error::kNotFound:
      return 3;
    case Error::kBadVersion:
    case Error::kNotEmpty:
    case Error::kLockBusy:
    case Error::kMigrationFailed:
      return 4;
    case Error::kUnavailable:
    case Error::kTimeout:
    case Error::kSessionLost:
      return 5;
    case Error::kOutcomeUnknown:
      return 6;
    case Error::kLockLost:
    case Error::kFenced:
      return 7;
    default:
      return 1;
  }
}

}  // namespace metastore::cli
