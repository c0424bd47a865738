#include "cli/metrics.h"

#include "cli/failure.h"

#ifdef METASTORE_WITH_PROMETHEUS
#include <metastore/prometheus.h>

#include <fmt/core.h>
#include <prometheus/exposer.h>

namespace metastore::cli {
namespace {

using internal::server::Server;

class ServerCollector final : public prometheus::Collectable {
 public:
  explicit ServerCollector(Server& server) : server_(server) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const internal::server::ServerStats stats = server_.Stats();
    internal::MetricPage page("metastore_server_", {});
    page.ReadsAndWrites("request_duration_seconds", "Time to answer a request.",
                        stats.read_microseconds, stats.write_microseconds, 1e6);
    page.ReadsAndWrites("batch_size", "Operations in a request.", stats.read_batch_sizes,
                        stats.write_batch_sizes, 1);
    page.Counter("errors_total", "Calls that failed.");
    for (const auto& [code, count] : stats.errors) page.Sample(count, {{"error", code}});
    page.Gauge("open_calls", "Calls and streams that are open.").Sample(stats.open_calls);
    page.Gauge("sessions", "Sessions, on all shards.").Sample(stats.sessions);
    page.Counter("sessions_expired_total", "Sessions that timed out.")
        .Sample(stats.sessions_expired);
    return page.Take();
  }

 private:
  Server& server_;
};

class ExposedMetrics final : public MetricsEndpoint {
 public:
  ExposedMetrics(HostPort address, Server& server)
      : address_(std::move(address)),
        collector_(std::make_shared<ServerCollector>(server)),
        exposer_(address_.ToString()) {
    address_.port = static_cast<std::uint16_t>(exposer_.GetListeningPorts().at(0));
    exposer_.RegisterCollectable(collector_);
  }

  std::string address() const override { return address_.ToString(); }

 private:
  HostPort address_;
  const std::shared_ptr<ServerCollector> collector_;
  prometheus::Exposer exposer_;
};

}  // namespace

std::unique_ptr<MetricsEndpoint> MetricsEndpoint::Start(std::string_view listen, Server& server) {
  const HostPort address = Must(internal::server::ParseListen(listen));
  try {
    return std::make_unique<ExposedMetrics>(address, server);
  } catch (const std::exception&) {
    Fail(Error::kUnavailable,
         fmt::format("cannot serve metrics on {}: it is in use, or is not an address of this "
                     "machine; choose another",
                     address.ToString()));
  }
}

}  // namespace metastore::cli

#else

namespace metastore::cli {

std::unique_ptr<MetricsEndpoint> MetricsEndpoint::Start(std::string_view /*listen*/,
                                                        internal::server::Server& /*server*/) {
  Fail(Error::kUnsupported, "this build has no metrics; build with -Dprometheus=enabled");
}

}  // namespace metastore::cli

#endif
