#include "backends/etcd/errors.h"

#include <fmt/core.h>

#include "core/text.h"

namespace metastore::internal::etcd {
namespace {

using rpc::Code;

constexpr std::string_view kOverQuotaWords = "is over its storage quota";

// Whether the request was turned away before it reached the cluster's log.
bool WasNotProposed(const rpc::Status& status) {
  return status.sent == 0 || Says(status, "etcdserver: no leader") ||
         Says(status, "proposal dropped") || Says(status, "too many requests");
}

// etcd says it in one way, and in two more far past the limit and through its proxy.
bool IsTooLarge(const rpc::Status& status) {
  return Says(status, "request is too large") ||
         Says(status, "grpc: received message larger than max") ||
         Says(status, "trying to send message larger than max");
}

}  // namespace

bool Says(const rpc::Status& status, std::string_view words) {
  return status.message.find(words) != std::string::npos;
}

bool WantsLogin(const rpc::Status& status) {
  return Says(status, "invalid auth token") || Says(status, "revision of auth store is old") ||
         Says(status, "user name is empty");
}

bool BlamesMember(const rpc::Status& status) {
  return (status.code == Code::kUnavailable && !Says(status, "leader changed")) ||
         status.code == Code::kCancelled || status.code == Code::kDeadlineExceeded ||
         Says(status, "etcdserver: no leader");
}

absl::Status OverQuota(const std::string& address, Effect effect) {
  // etcd reports this both before and after it applies the write that crosses the quota.
  return MakeError(effect == Effect::kWrites ? Error::kOutcomeUnknown : Error::kOverloaded,
                   fmt::format("etcd at {} {}; delete records or raise --quota-backend-bytes, then "
                               "compact it, defragment it and disarm its alarm",
                               address, kOverQuotaWords));
}

absl::Status Explain(const rpc::Status& status, const std::string& address, Effect effect,
                     bool opened) {
  if (status.ok()) return absl::OkStatus();
  const auto error = [&](Error kind, std::string_view what) {
    return MakeError(kind, fmt::format("etcd at {} {}", address, what));
  };
  if (Says(status, "authentication failed")) {
    return error(Error::kUnauthenticated, "refused the username or password");
  }
  if (Says(status, "user name is empty")) {
    return error(Error::kUnauthenticated, "asks for a username and password; none are set for it");
  }
  if (Says(status, "etcdserver: permission denied")) {
    return error(Error::kPermissionDenied,
                 "denied permission; the user's role needs read on PREFIX/, and readwrite on "
                 "PREFIX/.metastore/ and on what it writes");
  }
  if (Says(status, "lease not found")) return error(Error::kSessionLost, "has expired the lease");
  if (Says(status, "database space exceeded")) return OverQuota(address, effect);
  if (Says(status, "too many operations in txn")) {
    return error(Error::kInvalidArgument,
                 "allows too few operations in a transaction for so many records, or a path "
                 "this deep; raise its --max-txn-ops, which is 128 by default");
  }
  if (IsTooLarge(status)) {
    return error(Error::kInvalidArgument,
                 "takes no request this large; raise its --max-request-bytes");
  }
  if (Says(status, "duplicate key given")) {
    return error(Error::kInvalidArgument, "refused a transaction that changes one key twice");
  }
  if (Says(status, "etcdserver: corrupt cluster")) {
    return error(Error::kCorrupt, "has raised its CORRUPT alarm; replace the member that differs");
  }

  absl::Status plain = rpc::ToError(status, "etcd at " + address);
  // A member that dies during a handshake looks like one that refuses it, and ours has passed one.
  const bool broke_off = opened && status.code == Code::kUnavailable;
  const bool passing = broke_off || ErrorOf(plain) == Error::kUnavailable ||
                       status.code == Code::kUnknown || status.code == Code::kInternal ||
                       Says(status, "too many requests") || Says(status, "has been compacted") ||
                       Says(status, "is a future revision");
  if (WantsLogin(status)) return MakeError(Error::kUnavailable, MessageOf(plain));
  if (!passing) return plain;
  const bool harmless = effect == Effect::kReads || WasNotProposed(status);
  return MakeError(harmless ? Error::kUnavailable : Error::kOutcomeUnknown, MessageOf(plain));
}

absl::Status AboutKey(const absl::Status& error, std::string_view verb, std::string_view key) {
  if (!IsWorthSplitting(error)) return error;
  return Annotate(error, fmt::format("cannot {} the key {}", verb, Quote(key)));
}

bool IsOverQuota(const absl::Status& error) {
  const Error kind = ErrorOf(error);
  return (kind == Error::kOverloaded || kind == Error::kOutcomeUnknown) &&
         MessageOf(error).find(kOverQuotaWords) != std::string::npos;
}

bool IsWorthSplitting(const absl::Status& error) {
  const Error kind = ErrorOf(error);
  return kind == Error::kPermissionDenied || kind == Error::kInvalidArgument ||
         (kind == Error::kOverloaded && !IsOverQuota(error));
}

absl::Status Unreadable(Effect effect) {
  return MakeError(effect == Effect::kWrites ? Error::kOutcomeUnknown : Error::kInternal,
                   "etcd sent a reply that cannot be read");
}

absl::Status Parse(const std::string& bytes, google::protobuf::MessageLite& reply, Effect effect) {
  return reply.ParseFromString(bytes) ? absl::OkStatus() : Unreadable(effect);
}

}  // namespace metastore::internal::etcd
