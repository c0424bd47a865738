// An idle store sends pings in place of heartbeats, and never rests anything on their answers.
#include <metastore/metastore.h>

#include "tests/migration/fixture.h"

namespace metastore::testing {
namespace {

using std::chrono::minutes;
using std::chrono::seconds;

class IdleClientsTest : public ::testing::TestWithParam<Scope>, public Scene {
 protected:
  IdleClientsTest() : Scene({GetParam(), GetParam()}) {}

  Match Beats(bool ping) {
    return Match().From(app).Of(Operation::Kind::kHeartbeat).Where([ping](const Operation& beat) {
      return beat.ping == ping;
    });
  }

  // How many go out in a minute, once the watches of released locks have ended.
  int Count(bool ping) {
    cluster.Advance(minutes(2));
    Interception beats =
        cluster.Intercept(Beats(ping), Fault::kNone, {.times = InterceptOptions::kAlways});
    cluster.Advance(minutes(1));
    beats.Release();
    return beats.count();
  }

  Client& app = AddReadyClient("app");
  Store& store = app.store();
};

TEST_P(IdleClientsTest, OnlyAStoreThatHoldsAndWatchesNothingPings) {
  EXPECT_EQ(Count(/*ping=*/false), 0);
  {
    const auto lock = Mutex(store, "/mutex").Lock().Get();
    EXPECT_EQ(Count(/*ping=*/true), 0);
  }
  EXPECT_EQ(Count(/*ping=*/false), 0);
  {
    const auto lock = LockManager(store).Acquire("/lock", "app").Get();
    EXPECT_EQ(Count(/*ping=*/true), 0);
  }
  EXPECT_EQ(Count(/*ping=*/false), 0);
  {
    const auto cache = Cache<std::string>::Open(store, "/cached").Get();
    EXPECT_EQ(Count(/*ping=*/true), 0);
  }
  cluster.Intercept(Match().Puts().At("/up"), Fault::kLoseReply);
  EXPECT_EQ(ErrorOf(store.Put("/up", "", {.ephemeral = true}).Get()), Error::kOutcomeUnknown);
  EXPECT_EQ(Count(/*ping=*/true), 0);
  ASSERT_OK(store.Delete("/up").Get());
  EXPECT_EQ(Count(/*ping=*/false), 0);
  EXPECT_EQ(store.Stats().Get()->sessions_lost, 0);
}

TEST_P(IdleClientsTest, AClientWhosePingsHidItsExpiryDoesNotUseTheStoreThatMoved) {
  ASSERT_OK(store.Put("/a", "old").Get());
  cluster.Advance(seconds(10));
  cluster.LagReads(app);
  cluster.ExpireSession(app, {.silent = true});
  ASSERT_OK(Migrate());
  ASSERT_OK(AddReadyClient("other").store().Put("/a", "new").Get());
  cluster.Advance(minutes(1));
  ASSERT_EQ(store.Stats().Get()->sessions_lost, 0);

  auto read = store.Get("/a", {.fresh = true});
  auto written = store.Put("/b", "1");
  EXPECT_EQ(read.Get().value().value().value, "new");
  written.Get().IgnoreError();
  EXPECT_EQ(source.Read("/b"), std::nullopt);
}

TEST_P(IdleClientsTest, AfterPingsAWriteWaitsForOneHeartbeatAndAPlainGetDoesNot) {
  cluster.Advance(seconds(10));
  Interception beat = cluster.Intercept(Beats(/*ping=*/false), Fault::kHoldReply);
  auto written = store.Put("/a", "1");
  ASSERT_OK(store.Get("/b").Get());
  EXPECT_FALSE(written.WaitFor(std::chrono::milliseconds(100)));
  beat.Release();
  EXPECT_TRUE(written.WaitFor(std::chrono::milliseconds(100)));
  ASSERT_OK(written.Get());
}

TEST_P(IdleClientsTest, AClientThatPollsIsNotIdle) {
  const Interception pings = cluster.Intercept(Beats(/*ping=*/true), Fault::kNone);
  for (int polls = 0; polls < 60; ++polls) {
    ASSERT_OK(store.Get("/a").Get());
    cluster.Advance(seconds(1));
  }
  EXPECT_EQ(pings.count(), 0);
}

INSTANTIATE_TEST_SUITE_P(, IdleClientsTest, ::testing::Values(Scope::kSession, Scope::kIdentity));

}  // namespace
}  // namespace metastore::testing
