#include <cstdint>

#include "tests/capi/fixture.h"

namespace capi_test {
namespace {

using Arguments = EachWay;
INSTANTIATE_TEST_SUITE_P(, Arguments, kAllWays, NameOfWay);

TEST_P(Arguments, ANullHandleActsAsAClosedOne) {
  for (const Copy& result : {
           Do(metastore_ready, nullptr),
           Do(metastore_get, nullptr, "/a", nullptr),
           Do(metastore_put, nullptr, "/a", "", 0, nullptr),
           Do(metastore_watch, nullptr, "/a", events.receiver()),
           Do(metastore_lock_exclusive, nullptr, "/a", 0, nullptr),
           Do(metastore_lock_release, nullptr),
           Do(metastore_stand, nullptr, "/a", "", 0),
           Do(metastore_candidate_elected, nullptr, 0, nullptr),
           Do(metastore_config_open, nullptr, "/a", nullptr, 0),
           Do(metastore_config_set, nullptr, "a", "b"),
           Got(metastore_on_session_event(nullptr, events)),
           Got(metastore_lock_on_change(nullptr, events)),
           Got(metastore_candidate_leadership(nullptr)),
           Got(metastore_config_snapshot(nullptr)),
       }) {
    EXPECT_EQ(result.error, METASTORE_CLOSED);
    EXPECT_THAT(result.message, HasSubstr("NULL"));
  }
}

TEST_P(Arguments, ABadArgumentIsNamedAndChangesNothing) {
  const metastore_call_options_t unsized = {};
  const auto fresh = With(METASTORE_FRESH), absent = With(METASTORE_IF_ABSENT);
  auto negative = With();
  negative.timeout_ms = -1;
  const metastore_setting_t valueless[] = {{"a", nullptr}};
  const std::pair<Copy, const char*> refusals[] = {
      {Do(metastore_get, store, nullptr, nullptr), "path is NULL"},
      {Do(metastore_get, store, "a", nullptr), "bad path"},
      {Do(metastore_get, store, "/a", &negative), "negative"},
      {Do(metastore_put, store, "/a", nullptr, 1, nullptr), "value is NULL"},
      {Do(metastore_put, store, "/a", "", SIZE_MAX, nullptr), "limit"},
      {Do(metastore_put, store, "/a", "", 0, &unsized), "sizeof"},
      {Do(metastore_put, store, "/a", "", 0, &fresh), "METASTORE_FRESH"},
      {Do(metastore_delete, store, "/a", &absent), "METASTORE_IF_ABSENT"},
      {Do(metastore_watch, store, "/a", nullptr), "listener"},
      {Do(metastore_commit, store, nullptr, nullptr), "transaction is NULL"},
      {Do(metastore_lock_exclusive, store, "/a", -1, nullptr), "negative"},
      {Do(metastore_lock_permit, store, "/a", 0, 0, nullptr), "permit"},
      {Do(metastore_leader, store, nullptr, nullptr), "path is NULL"},
      {Do(metastore_config_open, store, "/a", nullptr, 1), "NULL"},
      {Do(metastore_config_open, store, "/a", valueless, 1), "NULL"},
      {Got(metastore_open(nullptr, nullptr)), "URL is NULL"},
      {Got(metastore_open("nonsense://x", nullptr)), "nonsense"},
  };
  for (const auto& [result, cause] : refusals) {
    EXPECT_EQ(result.error, METASTORE_INVALID_ARGUMENT) << cause;
    EXPECT_THAT(result.message, HasSubstr(cause));
  }
  EXPECT_THAT(Do(metastore_children, store, "/", nullptr).names, ElementsAre());
}

TEST_F(CApi, FunctionsWithoutAResultAcceptNull) {
  metastore_close(nullptr);
  metastore_lock_close(nullptr);
  metastore_candidate_close(nullptr);
  metastore_config_close(nullptr);
  metastore_subscription_close(nullptr);
  metastore_transaction_put(nullptr, nullptr, nullptr, 0, nullptr);
  metastore_transaction_close(nullptr);
  metastore_cancel_request(nullptr);
  metastore_cancel_close(nullptr);
  EXPECT_EQ(metastore_result_free(nullptr), METASTORE_OK);
  EXPECT_EQ(metastore_lock_state(nullptr), METASTORE_RELEASED);
  EXPECT_EQ(metastore_lock_token(nullptr) + metastore_candidate_token(nullptr), 0);
  EXPECT_EQ(metastore_queue_descriptor(nullptr), -1);
  EXPECT_STREQ(metastore_error_name(METASTORE_BAD_VERSION), "bad_version");
  EXPECT_STREQ(metastore_error_name(METASTORE_CLOSED), "closed");
  EXPECT_STREQ(metastore_error_name(-1), "unknown");
}

TEST_F(CApi, AnOperationThatCouldNotBeAddedFailsTheCommit) {
  metastore_transaction_t* transaction = metastore_transaction_new();
  metastore_transaction_put(transaction, "/a", "", 0, nullptr);
  metastore_transaction_check(transaction, nullptr, nullptr);
  const Copy result = Got(metastore_commit(store, transaction, nullptr, nullptr));
  EXPECT_EQ(result.error, METASTORE_INVALID_ARGUMENT);
  EXPECT_EQ(result.failed_operation, 1);
  EXPECT_EQ(Got(metastore_get(store, "/a", nullptr, nullptr)).error, METASTORE_NOT_FOUND);
  metastore_transaction_close(transaction);
}

TEST_F(CApi, TheOptionsOfALaterReleaseWorkUntilTheySetWhatIsNew) {
  struct {
    metastore_call_options_t known = With();
    int64_t added = 0;
  } grown;
  grown.known.size = sizeof grown;
  grown.known.timeout_ms = INT64_MAX;
  Must(metastore_put(store, "/a", "", 0, &grown.known, nullptr));
  grown.added = 1;
  EXPECT_EQ(Got(metastore_get(store, "/a", &grown.known, nullptr)).error, METASTORE_UNSUPPORTED);
  const auto flagged = With(1 << 20);
  EXPECT_EQ(Got(metastore_get(store, "/a", &flagged, nullptr)).error, METASTORE_UNSUPPORTED);
}

TEST_F(CApi, StoreOptionsApplyOrAreRefused) {
  auto options = StoreOptions();
  options.read_only = 1;
  metastore_store_t* reader = Open(&options);
  EXPECT_EQ(Got(metastore_put(reader, "/a", "", 0, nullptr, nullptr)).error, METASTORE_READ_ONLY);
  metastore_close(reader);

  const metastore_credential_t swapped = {nullptr, "hunter2", "password"};
  options.credentials = &swapped;
  options.credential_count = 1;
  const Copy refused = Got(metastore_open("memory:", &options));
  EXPECT_EQ(refused.error, METASTORE_INVALID_ARGUMENT);
  EXPECT_THAT(refused.message, ::testing::Not(HasSubstr("hunter2")));
  EXPECT_EQ(refused.store, nullptr);
}

}  // namespace
}  // namespace capi_test
