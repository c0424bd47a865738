#include <metastore/url.h>

#include <string>
#include <utility>

#include "conformance/fixture.h"

namespace metastore::testing {
namespace {

using ::testing::HasSubstr;

class MemoryServer : public TestServer {
 public:
  explicit MemoryServer(std::string scope) : scope_(std::move(scope)) {}

  std::string NewUrl() override {
    return "memory:" + scope_ + std::to_string(++stores_) + "?scope=" + scope_;
  }

 private:
  std::string scope_;
  int stores_ = 0;
};

TEST(MemoryTest, StoresShareDataOnlyIfTheyHaveOneName) {
  Must(Must(Connect("memory:")).Put("/a", "unnamed"));
  Must(Must(Connect("memory:one")).Put("/a", "one"));

  EXPECT_EQ(ValueAt(Must(Connect("memory:")), "/a"), "unnamed");
  EXPECT_EQ(ValueAt(Must(Connect("memory:one?scope=identity")), "/a"), "one");
  EXPECT_EQ(ValueAt(Must(Connect("memory:other")), "/a"), std::nullopt);
}

TEST(MemoryTest, AScopeHasOneSpelling) {
  EXPECT_EQ(Must(Url::Parse("memory:a?scope=Session")).ToString(), "memory:a");
  EXPECT_EQ(Must(Url::Parse("memory:a?scope=IDENTITY")).ToString(), "memory:a?scope=identity");
}

TEST(MemoryTest, AnUnknownScopeIsRefusedWithTheChoices) {
  const absl::Status refused = Open("memory:a?scope=global").status();
  EXPECT_EQ(ErrorOf(refused), Error::kInvalidArgument);
  EXPECT_THAT(MessageOf(refused), HasSubstr("session or identity"));
}

}  // namespace

std::vector<Subject> Subjects() {
  return {{"Memory", [] { return std::make_unique<MemoryServer>("session"); }},
          {"MemoryIdentity", [] { return std::make_unique<MemoryServer>("identity"); }}};
}

}  // namespace metastore::testing
