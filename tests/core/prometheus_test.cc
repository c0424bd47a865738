#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <metastore/metastore.h>
#include <metastore/prometheus.h>
#include <prometheus/text_serializer.h>

namespace metastore {
namespace {

using ::testing::HasSubstr;

std::string Scrape(const PrometheusCollector& collector) {
  return prometheus::TextSerializer().Serialize(collector.Collect());
}

TEST(PrometheusTest, AScrapeShowsCallsErrorsAndLocks) {
  const Store store = *Connect("memory:").Get();
  const PrometheusCollector collector(store, {{"store", "main"}});
  const auto lock = LockManager(store).Acquire("/lock", "me").Get();
  ASSERT_TRUE(lock.ok());
  ASSERT_EQ(ErrorOf(store.Delete("/absent").Get()), Error::kNotFound);

  const std::string page = Scrape(collector);
  const std::string writes = std::to_string(store.Stats().Get()->write_microseconds.count);
  EXPECT_THAT(page, HasSubstr(R"(metastore_errors_total{error="not_found",store="main"} 1)"));
  EXPECT_THAT(page, HasSubstr(R"(metastore_locks{state="held",store="main"} 1)"));
  EXPECT_THAT(page, HasSubstr(R"(metastore_session_state{state="connected",store="main"} 1)"));
  EXPECT_THAT(page, HasSubstr(R"(metastore_migration_phase{phase="NOT_STARTED",store="main"} 1)"));
  EXPECT_THAT(page, HasSubstr(R"(seconds_bucket{kind="write",store="main",le="+Inf"} )" + writes));
}

TEST(PrometheusTest, AClosedStoreStillAnswers) {
  const Store store = *Connect("memory:").Get();
  const PrometheusCollector collector(store);
  ASSERT_TRUE(store.Close().Get().ok());
  EXPECT_THAT(Scrape(collector), HasSubstr(R"(metastore_session_state{state="closed"} 1)"));
  EXPECT_THAT(Scrape(collector), HasSubstr(R"(metastore_session_state{state="connected"} 0)"));
}

}  // namespace
}  // namespace metastore
