// The recipes, briefly, on real threads and a real backend. Their races are told on the simulator.
#include <metastore/metastore.h>

#include <atomic>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "conformance/fixture.h"

namespace metastore::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Strings = Cache<std::string>;

class RecipeSuite : public SuiteTest {};

TEST_P(RecipeSuite, ACacheShowsItsStoresWritesAtOnceAndOthersSoon) {
  const Store store = OpenStore();
  const Strings cache = Must(Strings::Open(store, "/c"));
  for (int i = 0; i < 20; ++i) {
    Must(store.Put("/c/mine", std::to_string(i)));
    ASSERT_EQ(Must(cache.Get("/c/mine"))->value, std::to_string(i));
  }
  EXPECT_EQ(Must(cache.Get("/c/x/y/theirs")), nullptr);
  EXPECT_THAT(*Must(cache.Children("/c")), ElementsAre("mine"));

  Must(OpenStore().Put("/c/x/y/theirs", "hello"));

  EXPECT_TRUE(Eventually([&] { return Must(cache.Get("/c/x/y/theirs")) != nullptr; }));
  EXPECT_TRUE(Eventually([&] { return Must(cache.Children("/c"))->size() == 2; }));
}

TEST_P(RecipeSuite, RacingUpdatesAllCountWhileAThreadReads) {
  const std::vector<Strings> caches = {Must(Strings::Open(OpenStore(), "/c")),
                                       Must(Strings::Open(OpenStore(), "/c"))};
  std::atomic<bool> went_back = false;
  const std::jthread reader([&](const std::stop_token& stop) {
    for (std::size_t longest = 0; !stop.stop_requested(); std::this_thread::yield()) {
      const auto entry = caches[0].Get("/c/tally").Get();
      if (!entry.ok() || !*entry) continue;
      if ((*entry)->value.size() < std::exchange(longest, (*entry)->value.size())) went_back = true;
    }
  });

  std::vector<Future<Strings::Entry>> updates;
  updates.reserve(30);
  for (int i = 0; i < 30; ++i) {
    updates.push_back(caches[i % 2].Update(
        "/c/tally", [](const std::string* tally) { return tally ? *tally + "|" : "|"; }));
  }
  for (auto& update : updates) Must(std::move(update));

  EXPECT_EQ(Must(caches[0].Get("/c/tally", {.fresh = true}))->value, std::string(30, '|'));
  EXPECT_FALSE(went_back);
}

TEST_P(RecipeSuite, ATableViewLoadsMoreThanOneReplyCanCarryAndThenFollows) {
  const Store writer = OpenStore();
  for (int i = 0; i < 12; ++i) {
    Must(writer.Put("/t/big/" + std::to_string(i), std::string(600'000, 'x')));
  }
  const auto view = Must(TableView<std::string>::Open(OpenStore(), "/t"));
  EXPECT_EQ(view.Entries().size(), 12U);

  Must(writer.DeleteTree("/t/big"));
  Must(writer.Put("/t/a/b", "small"));

  EXPECT_TRUE(Eventually([&] { return view.Get("/t/a/b") && view.Entries().size() == 1; }));
}

TEST_P(RecipeSuite, AStandbyFollowsTheConfiguration) {
  ConfigOptions options;
  options.base = {{"threads", "4"}};
  const auto leader = Must(DynamicConfig::Open(OpenStore(), "/config", options));
  const auto standby = Must(DynamicConfig::Open(OpenStore(), "/config", options));
  const Recorder<std::string> applied;
  const Subscription listening = standby.OnChange(
      [applied](const ConfigSnapshot& now, const auto&) { applied(now.values.at("threads")); });

  Must(leader.Set("threads", "8"));
  EXPECT_TRUE(applied.Awaits("8"));
  Must(leader.Unset("threads"));
  Must(standby.Refresh());
  EXPECT_EQ(standby.Get("threads"), "4");
}

TEST_P(RecipeSuite, AMembershipChangeOutlivesItsProposer) {
  const std::set<std::string> members = {"a", "b", "c"};
  const auto id = Must(Must(Membership::Open(OpenStore(), "/group")).Propose(0, members));
  const auto successor = Must(Membership::Open(OpenStore(), "/group"));

  Must(successor.Acknowledge(id, "a"));
  EXPECT_THAT(successor.State().current.members, IsEmpty());
  Must(successor.Acknowledge(id, "c"));
  EXPECT_EQ(successor.State().current.members, members);
}

TEST_P(RecipeSuite, TwoCountersShareNoId) {
  const std::vector<Counter> counters = {
      Must(Counter::Open(OpenStore(), "/ids", {.block_size = 3})),
      Must(Counter::Open(OpenStore(), "/ids", {.block_size = 3}))};
  std::set<std::int64_t> ids;
  for (int round = 0; round < 15; ++round) {
    auto racing = counters[0].Next();
    ids.insert(Must(counters[1].Next()));
    ids.insert(Must(std::move(racing)));
  }

  EXPECT_EQ(ids.size(), 30U);
}

TEST_P(RecipeSuite, ARegistrationFlipsHealsAndIsTakenOverByARestart) {
  const Store observer = OpenStore();
  const ServiceView view = Must(ServiceRegistry(observer, "/available").Watch());
  const ServiceRegistry registry(OpenStore(), "/available");
  const Registration presence = Must(registry.Register("b1", "host:3181"));
  const Recorder<Error> expiry;
  const Subscription listening =
      presence.OnExpired([expiry](const absl::Status& cause) { expiry(ErrorOf(cause)); });

  Must(presence.SetReadOnly(true));
  Must(view.Refresh());
  EXPECT_TRUE(view.Services().at("b1").read_only);

  Must(observer.Delete("/available/readonly/b1"));
  EXPECT_TRUE(Eventually([&] { return Must(observer.Get("/available/readonly/b1")).has_value(); }));
  EXPECT_THAT(expiry.items(), IsEmpty());

  const ServiceRegistry restarted(OpenStore(), "/available");
  const Registration successor = Must(restarted.Register("b1", "host:3181", {.read_only = true}));
  EXPECT_TRUE(expiry.Awaits(Error::kLockLost));

  Must(successor.Unregister());
  EXPECT_TRUE(Eventually([&] { return view.Services().empty(); }));
}

METASTORE_RUN_ON_EVERY_SUBJECT(RecipeSuite);

}  // namespace
}  // namespace metastore::testing
