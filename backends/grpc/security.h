// Turns a store's credentials into those of a gRPC channel.
#pragma once

#include <absl/status/statusor.h>
#include <grpcpp/security/credentials.h>
#include <metastore/options.h>

#include <memory>

namespace metastore::internal::rpc {

bool AsksForTls(const Credentials& given);

// kInvalidArgument if a file cannot be read or is not PEM, or if the fields do not go together.
absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Security(const Credentials& given);

}  // namespace metastore::internal::rpc
