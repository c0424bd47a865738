// Oxia's client service: its methods and its errors.
#pragma once

#include <memory>

#include "server/node.h"
#include "server/transport.h"

namespace metastore::internal::server {

// Answers one call, on the node's loop. The node must outlive it.
Future<rpc::Status> Answer(Node* node, std::shared_ptr<Call> call);

}  // namespace metastore::internal::server
