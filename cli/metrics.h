// `serve --metrics`.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "server/server.h"

namespace metastore::cli {

// Answers Prometheus at /metrics, until it is destroyed.
class MetricsEndpoint {
 public:
  // `server` must outlive it. Throws a Failure if it cannot listen, or is not in this build.
  static std::unique_ptr<MetricsEndpoint> Start(std::string_view listen,
                                                internal::server::Server& server);

  virtual ~MetricsEndpoint() = default;

  // "host:port", with the port that it really listens on.
  virtual std::string address() const = 0;
};

}  // namespace metastore::cli
