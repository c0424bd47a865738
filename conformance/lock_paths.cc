// What a queued lock leaves behind, and the conditional delete that it removes its path with.
#include <metastore/metastore.h>

#include <string>

#include "conformance/bare_session.h"

namespace metastore::testing {
namespace {

class LockPathSuite : public SuiteTest {
 protected:
  static Token Cycle(const Store& store, std::string_view path) {
    const LockHandle lock = Must(Mutex(store, path).Lock());
    const Token token = lock.ValidToken().value();
    Must(lock.Release());
    return token;
  }
};

TEST_P(LockPathSuite, ReleasedLocksLeaveNothingWhereTheBackendCanGuardASequence) {
  BareSession session(url(), LongSession());
  const Store one = OpenStore();
  const Store other = OpenStore();
  Token before = 0;
  for (const Store& store : {one, other, one}) {
    for (const char* path : {"/locks/a", "/locks/b/job"}) Cycle(store, path);
    before = Cycle(store, "/locks/c");
  }
  Must(one.Close());
  Must(other.Close());
  // A scan also shows a counter that has outlived its record.
  const bool sweeps = session.info().traits.sequence_guards;
  EXPECT_TRUE(Eventually([&] { return session.Scan("/locks").empty() == sweeps; }));
  EXPECT_GT(Cycle(OpenStore(), "/locks/c"), before);
}

TEST_P(LockPathSuite, AValueStaysAndAUsersNumbersDoNotRepeat) {
  const Store user = OpenStore();
  const Store locker = OpenStore();
  for (const char* path : {"/valued", "/counted"}) Cycle(locker, path);
  Must(user.Put("/valued", "precious"));
  const std::string first = Must(user.Put("/counted/n", "", {.sequential = true})).path;
  Must(user.Delete(first));
  Must(locker.Close());
  EXPECT_EQ(ValueAt(user, "/valued"), "precious");
  for (int draws = 0; draws < 2; ++draws) {
    EXPECT_GT(Must(user.Put("/counted/n", "", {.sequential = true})).path, first);
  }
}

TEST_P(LockPathSuite, ADeleteCanDependOnHowManyNumbersWereDrawn) {
  BareSession session(url(), LongSession());
  Write draw = Write::Put("/q/n", "");
  draw.sequential = true;
  const Written first = Must(session.Apply(draw));
  const Written second = Must(session.Apply(draw));
  EXPECT_EQ(second.stat.made_parents, 0);
  if (!session.info().traits.sequence_guards) return;
  EXPECT_EQ(first.stat.made_parents, 1);

  const auto remove = [&](std::int64_t next) {
    Write write = Write::Delete("/q");
    write.if_next_sequence = next;
    return session.Apply({write, Write::Put("/bystander", "")});
  };
  using ::testing::ElementsAre;
  EXPECT_THAT(remove(2), ElementsAre(Error::kNotEmpty, Error::kNone));
  for (const Written& child : {first, second}) Must(session.Apply(Write::Delete(child.path)));
  for (const std::int64_t wrong : {0, 1, 3}) {
    EXPECT_THAT(remove(wrong), ElementsAre(Error::kBadVersion, Error::kNone)) << wrong;
  }
  EXPECT_THAT(remove(2), ElementsAre(Error::kNone, Error::kNone));
  EXPECT_THAT(remove(2), ElementsAre(Error::kNotFound, Error::kNone));
}

METASTORE_RUN_ON_EVERY_SUBJECT(LockPathSuite);

}  // namespace
}  // namespace metastore::testing
