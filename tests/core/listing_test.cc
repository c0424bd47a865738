// What Store::List costs, and how it bears faults. conformance/records.cc has its contract.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <metastore/testing/cluster.h>

namespace metastore::testing {
namespace {

class ListingTest : public ::testing::Test {
 protected:
  void Fill(int count, std::size_t bytes) {
    for (int i = 0; i < count; ++i) {
      const std::string path = "/p/" + std::to_string(10'000 + i);
      ASSERT_TRUE(cluster.server().Put(path, std::string(bytes, 'x')).ok());
    }
  }
  Interception Count(Operation::Kind kind) {
    return cluster.Intercept(Match().Of(kind).Within("/p"), Fault::kNone,
                             {.times = InterceptOptions::kAlways});
  }
  std::vector<std::size_t> PageSizes(ListOptions options) {
    std::vector<std::size_t> sizes;
    for (std::optional<ListCursor> at = ListCursor("/p"); at;) {
      const auto page = store.List(*at, options).Get();
      sizes.push_back(page.value().children.size());
      at = page->next;
    }
    return sizes;
  }

  Cluster cluster;
  Client& app = cluster.AddClient("app");
  Store& store = app.store();
};

TEST_F(ListingTest, ManyPagesListTheParentOnceAndReadEachChildOnce) {
  Fill(1000, 1);
  const Interception listings = Count(Operation::Kind::kChildren);
  const Interception reads = Count(Operation::Kind::kGet);
  EXPECT_EQ(PageSizes({.limit = 10}), std::vector<std::size_t>(100, 10));
  EXPECT_EQ(listings.count(), 1);
  EXPECT_EQ(reads.count(), 1000);
}

TEST_F(ListingTest, LargeValuesAreNotReadFarAheadOfTheirPage) {
  Fill(20, kMaxValueBytes);
  const Interception reads = Count(Operation::Kind::kGet);
  EXPECT_EQ(PageSizes({}), std::vector<std::size_t>(5, 4));
  EXPECT_LE(reads.count(), 20 + 5);
  EXPECT_EQ(PageSizes({.max_bytes = 1}), std::vector<std::size_t>(20, 1));
}

TEST_F(ListingTest, APageThatFailedCanBeAskedForAgain) {
  Fill(4, 1);
  const ListCursor second = *store.List("/p", {.limit = 2}).Get()->next;
  cluster.Intercept(Match().Gets().At("/p/10003"), Fault::kFail,
                    {.error = Error::kPermissionDenied});
  EXPECT_EQ(ErrorOf(store.List(second).Get()), Error::kPermissionDenied);
  EXPECT_EQ(store.List(second).Get()->children.size(), 2);
}

TEST_F(ListingTest, ACursorOfAnotherStoreDoesNotBringItsNames) {
  Fill(4, 1);
  const ListCursor second = *store.List("/p", {.limit = 2}).Get()->next;
  Server& other = cluster.AddServer("other", Scope::kSession);
  ASSERT_TRUE(other.Put("/p/z", "").ok());
  const auto page = cluster.AddClient("elsewhere", other.url()).store().List(second).Get();
  ASSERT_EQ(page->children.size(), 1);
  EXPECT_EQ(page->children[0].name, "z");
}

TEST_F(ListingTest, BadArgumentsAreRefused) {
  EXPECT_EQ(ErrorOf(store.List("p").Get()), Error::kInvalidArgument);
  EXPECT_EQ(ErrorOf(store.List("/p", {.limit = 0}).Get()), Error::kInvalidArgument);
  EXPECT_EQ(ErrorOf(store.List("/p", {.max_bytes = 0}).Get()), Error::kInvalidArgument);
}

}  // namespace
}  // namespace metastore::testing
