#include <metastore/error.h>

#include <absl/strings/cord.h>

#include <array>

namespace metastore {
namespace {

constexpr const char* kPayload = "metastore/error";

struct Kind {
  Error error;
  std::string_view name;
  absl::StatusCode code;
};

using Code = absl::StatusCode;

// Where kinds share a code, the first stands for a status without our payload.
constexpr std::array kKinds = {
    Kind{Error::kNone, "none", Code::kOk},
    Kind{Error::kNotFound, "not_found", Code::kNotFound},
    Kind{Error::kBadVersion, "bad_version", Code::kAborted},
    Kind{Error::kNotEmpty, "not_empty", Code::kFailedPrecondition},
    Kind{Error::kLockBusy, "lock_busy", Code::kAlreadyExists},
    Kind{Error::kLockLost, "lock_lost", Code::kAborted},
    Kind{Error::kFenced, "fenced", Code::kAborted},
    Kind{Error::kInvalidArgument, "invalid_argument", Code::kInvalidArgument},
    Kind{Error::kUnavailable, "unavailable", Code::kUnavailable},
    Kind{Error::kTimeout, "timeout", Code::kDeadlineExceeded},
    Kind{Error::kOutcomeUnknown, "outcome_unknown", Code::kUnknown},
    Kind{Error::kSessionLost, "session_lost", Code::kUnavailable},
    Kind{Error::kOverloaded, "overloaded", Code::kResourceExhausted},
    Kind{Error::kUnauthenticated, "unauthenticated", Code::kUnauthenticated},
    Kind{Error::kPermissionDenied, "permission_denied", Code::kPermissionDenied},
    Kind{Error::kReadOnly, "read_only", Code::kFailedPrecondition},
    Kind{Error::kUnsupported, "unsupported", Code::kUnimplemented},
    Kind{Error::kCorrupt, "corrupt", Code::kDataLoss},
    Kind{Error::kCancelled, "cancelled", Code::kCancelled},
    Kind{Error::kClosed, "closed", Code::kCancelled},
    Kind{Error::kMigrationFailed, "migration_failed", Code::kAborted},
    Kind{Error::kInternal, "internal", Code::kInternal},
};

const Kind& Describe(Error error) {
  for (const Kind& kind : kKinds) {
    if (kind.error == error) return kind;
  }
  return kKinds.back();
}

absl::string_view View(std::string_view text) { return {text.data(), text.size()}; }

}  // namespace

absl::Status MakeError(Error kind, std::string_view message) {
  const Kind& described = Describe(kind);
  absl::Status status(described.code, View(message));
  status.SetPayload(kPayload, absl::Cord(View(described.name)));
  return status;
}

Error ErrorOf(const absl::Status& status) {
  if (status.ok()) return Error::kNone;
  const auto payload = status.GetPayload(kPayload);
  const std::string name = payload ? std::string(*payload) : std::string();
  for (const Kind& kind : kKinds) {
    if (payload ? kind.name == name : kind.code == status.code()) return kind.error;
  }
  return Error::kInternal;
}

std::string MessageOf(const absl::Status& status) { return std::string(status.message()); }

absl::Status Annotate(const absl::Status& status, std::string_view context) {
  return MakeError(ErrorOf(status), std::string(context) + ": " + MessageOf(status));
}

std::string_view Name(Error kind) { return Describe(kind).name; }

}  // namespace metastore
