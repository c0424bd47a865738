// Store::Stats for Prometheus. Including this needs prometheus-cpp, which the library itself does
// not link. docs/monitoring.md lists the metrics.
//
//   prometheus::Exposer exposer("127.0.0.1:9100");
//   const auto collector = std::make_shared<PrometheusCollector>(store);
//   exposer.RegisterCollectable(collector);
#pragma once

#include <metastore/stats.h>
#include <metastore/store.h>

#include <prometheus/collectable.h>
#include <prometheus/metric_family.h>

#include <limits>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace metastore {

namespace internal {

// The metrics of one scrape.
class MetricPage {
 public:
  using Labels = std::map<std::string, std::string>;

  MetricPage(std::string prefix, Labels labels)
      : prefix_(std::move(prefix)), labels_(std::move(labels)) {}

  // Starts a family. Samples belong to the latest.
  MetricPage& Counter(const char* name, const char* help) {
    return Family(name, help, prometheus::MetricType::Counter);
  }
  MetricPage& Gauge(const char* name, const char* help) {
    return Family(name, help, prometheus::MetricType::Gauge);
  }

  MetricPage& Sample(std::uint64_t value, const Labels& labels = {}) {
    prometheus::ClientMetric& metric = AddMetric(labels);
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
    return *this;
  }

  // A family of two histograms, with each sample divided by `per_unit`.
  void ReadsAndWrites(const char* name, const char* help, const Histogram& reads,
                      const Histogram& writes, double per_unit) {
    Family(name, help, prometheus::MetricType::Histogram);
    for (const auto& [kind, samples] : {std::pair("read", &reads), std::pair("write", &writes)}) {
      prometheus::ClientMetric::Histogram& histogram = AddMetric({{"kind", kind}}).histogram;
      histogram.sample_sum = static_cast<double>(samples->sum) / per_unit;
      for (std::size_t i = 0; i < Histogram::kBuckets; ++i) {
        histogram.sample_count += samples->buckets[i];
        histogram.bucket.push_back(
            {histogram.sample_count, static_cast<double>(Histogram::UpperBound(i)) / per_unit});
      }
      histogram.bucket.back().upper_bound = std::numeric_limits<double>::infinity();
    }
  }

  std::vector<prometheus::MetricFamily> Take() { return std::move(families_); }

 private:
  MetricPage& Family(const char* name, const char* help, prometheus::MetricType type) {
    families_.push_back({prefix_ + name, help, type, {}});
    return *this;
  }

  prometheus::ClientMetric& AddMetric(Labels labels) {
    labels.insert(labels_.begin(), labels_.end());
    prometheus::ClientMetric& metric = families_.back().metric.emplace_back();
    for (const auto& [name, value] : labels) metric.label.push_back({name, value});
    return metric;
  }

  std::string prefix_;
  Labels labels_;
  std::vector<prometheus::MetricFamily> families_;
};

}  // namespace internal

// Reads the figures at each scrape, and never waits for the server. Thread-safe. It keeps the store
// open. `labels` go on every sample: use them to tell the stores of one process apart.
class PrometheusCollector final : public prometheus::Collectable {
 public:
  explicit PrometheusCollector(Store store, std::map<std::string, std::string> labels = {})
      : store_(std::move(store)), labels_(std::move(labels)) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const absl::StatusOr<StoreStats> stats = store_.Stats().Get();
    if (!stats.ok()) return {};
    internal::MetricPage page("metastore_", labels_);
    page.ReadsAndWrites("call_duration_seconds", "Time to complete a call.",
                        stats->read_microseconds, stats->write_microseconds, 1e6);
    page.ReadsAndWrites("batch_size", "Operations in a request.", stats->read_batch_sizes,
                        stats->write_batch_sizes, 1);
    page.Counter("errors_total", "Calls that failed.");
    for (const auto& [kind, count] : stats->errors) {
      page.Sample(count, {{"error", std::string(Name(kind))}});
    }
    page.Gauge("pending_calls", "Calls that are queued or in flight.").Sample(stats->pending_calls);
    page.Gauge("session_state", "1 for the state that the session is in.");
    for (const char* state : {"connecting", "connected", "disconnected", "closed"}) {
      page.Sample(stats->session_state == state ? 1 : 0, {{"state", state}});
    }
    page.Counter("sessions_lost_total", "Sessions that expired or were given up.")
        .Sample(stats->sessions_lost);
    page.Gauge("migration_phase", "1 for the phase that the store in use is in.");
    for (const char* phase : {"NOT_STARTED", "PREPARATION", "COPYING", "COMPLETED", "FAILED"}) {
      page.Sample(stats->migration_phase == phase ? 1 : 0, {{"phase", phase}});
    }
    page.Gauge("migrations", "Migrations and restores that the data has been through.")
        .Sample(stats->migrations);
    page.Gauge("locks", "Locks, by state.")
        .Sample(stats->locks_held, {{"state", "held"}})
        .Sample(stats->locks_suspended, {{"state", "suspended"}})
        .Sample(stats->locks_waiting, {{"state", "waiting"}});
    page.Counter("cache_lookups_total", "Reads through a cache.")
        .Sample(stats->cache_hits, {{"result", "hit"}})
        .Sample(stats->cache_misses, {{"result", "miss"}});
    return page.Take();
  }

 private:
  const Store store_;
  const std::map<std::string, std::string> labels_;
};

}  // namespace metastore
