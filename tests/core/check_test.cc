// What a bug of the library's own does to the process.
#include "core/check.h"

#include <gtest/gtest.h>

#include <stdexcept>

#include "core/async.h"

namespace metastore::internal {
namespace {

Background ThrowInBackground() {
  (void)co_await Succeeded();
  throw std::runtime_error("careless");
}

TEST(CheckDeathTest, ABrokenInvariantIsNamedWithItsPlace) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const int holders = 2;
  METASTORE_CHECK(holders == 2);
  EXPECT_DEATH(METASTORE_CHECK(holders == 1), "check_test.cc.*holders == 1");
  EXPECT_DEATH(ThrowInBackground(), "careless");
}

TEST(CheckDeathTest, OnlyTheLoopPassesAssertOnLoop) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto loop = NewEventLoop();
  Promise<void> passed;
  Future<void> ran = passed.future();
  loop->Post([&loop, passed = std::move(passed)]() mutable {
    AssertOnLoop(*loop);
    passed.Set(absl::OkStatus());
  });
  EXPECT_TRUE(ran.Get().ok());
  EXPECT_DEATH(AssertOnLoop(*loop), "on the store's loop");
}

}  // namespace
}  // namespace metastore::internal
