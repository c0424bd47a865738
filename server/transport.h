// Serves gRPC calls of any method as coroutines on an event loop, without gRPC's headers.
//
// Memory is bounded: past its limits on calls, and on the bytes that they hold, a call fails with
// RESOURCE_EXHAUSTED.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "backends/grpc/client.h"
#include "core/async.h"

namespace metastore::internal::server {

// Belongs to the loop. One Read and one Write may be open at a time.
class Call {
 public:
  virtual ~Call() = default;

  // "/package.Service/Method".
  virtual const std::string& method() const = 0;
  // The "host:port" that the client dialled.
  virtual const std::string& authority() const = 0;
  virtual std::optional<std::string> Header(const std::string& name) const = 0;

  // The next message. absl::IsOutOfRange once the client has sent its last, or has gone.
  virtual Future<std::string> Read() = 0;
  // Completes once the client has room for the message.
  virtual Future<void> Write(std::string message) = 0;
  // Sends `message` together with the status, if that is OK.
  virtual absl::Status WriteLast(std::string message) = 0;

  // Whether the client has gone, or the server is stopping. `wakeup` is notified then.
  virtual bool ended() const = 0;
  virtual Signal& wakeup() = 0;
};

class Transport {
 public:
  // Its result ends the call.
  using Handler = std::function<Future<rpc::Status>(std::shared_ptr<Call>)>;

  // kUnavailable if it cannot listen on `address`.
  static absl::StatusOr<std::unique_ptr<Transport>> Listen(const std::string& address,
                                                           std::shared_ptr<EventLoop> loop,
                                                           Handler handler);

  // Ends every call, and waits for their handlers. Not on the loop.
  virtual ~Transport() = default;

  virtual int port() const = 0;
};

}  // namespace metastore::internal::server
