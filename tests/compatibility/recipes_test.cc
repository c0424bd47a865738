// The recipes and serialisers, as release 0.1.0 had them.
#include <metastore/json_serializer.h>
#include <metastore/testing/cluster.h>

#include "support.h"

namespace metastore::release_0_1 {
namespace {

class Release01Recipes : public ::testing::Test {
 protected:
  testing::Cluster cluster_;
  const Store& store_ = cluster_.AddClient("a").store();
};

// What ProtobufSerializer may ask of a message.
struct Note {
  bool IsInitialized() const { return !text.empty(); }
  std::string InitializationErrorString() const { return "text"; }
  std::string GetTypeName() const { return "Note"; }
  std::string SerializeAsString() const { return text; }
  bool ParsePartialFromString(const std::string& bytes) {
    text = bytes;
    return true;
  }
  std::string text;
};

TEST(Release01, Serializers) {
  EXPECT_EQ(Must(StringSerializer::Decode(Must(StringSerializer::Encode("a")))), "a");
  using Notes = ProtobufSerializer<Note>;
  EXPECT_EQ(Must(Notes::Decode(Must(Notes::Encode({"a"})))).text, "a");
  EXPECT_EQ(Versioned<int>(1, Stat()).value, 1);
}

TEST_F(Release01Recipes, Cache) {
  using Numbers = Cache<int, JsonSerializer<int>>;
  const Numbers cache = Must(Numbers::Open(store_, "/numbers", {.max_bytes = 1 << 20}));
  Must(cache.Put("/numbers/a", 1, {.if_absent = true}));
  auto increment = [](const int* current) -> absl::StatusOr<int> { return *current + 1; };
  const Numbers::Entry updated = Must(cache.Update("/numbers/a", increment));
  cluster_.RunUntilIdle();
  EXPECT_TRUE(Must(cache.Get("/numbers/a", {}))->stat.version == updated->stat.version);
  EXPECT_EQ(cache.GetIfCached("/numbers/a").value()->value, 2);
  const Numbers::Names names = Must(cache.Children("/numbers", {}));
  EXPECT_EQ(*names, Names{"a"});
  EXPECT_GT(cache.bytes(), 0);
  Must(cache.Delete("/numbers/a", {}));
}

TEST_F(Release01Recipes, TableView) {
  const auto table = Must(TableView<std::string>::Open(store_, "/table"));
  std::string told;
  const Subscription changes = table.OnChange(
      [&](const std::string&, const TableView<std::string>::Entry& now) { told = now->value; });
  Must(store_.Put("/table/a", "1"));
  Must(table.Refresh());
  cluster_.RunUntilIdle();
  EXPECT_EQ(told, "1");
  EXPECT_EQ(table.Get("/table/a")->value, "1");
  EXPECT_TRUE(table.Entries().contains("/table/a") && table.Problems().empty());
}

TEST_F(Release01Recipes, Configuration) {
  ConfigOptions options;
  options.base = Settings{{"size", "1"}};
  options.validators["size"] = [](std::string_view value) {
    return value == "0" ? MakeError(Error::kInvalidArgument, "zero") : absl::OkStatus();
  };
  const DynamicConfig config = Must(DynamicConfig::Open(store_, "/config", options));
  Names told;
  const DynamicConfig::Listener listener = [&](const ConfigSnapshot&, const Names& changed) {
    told = changed;
  };
  const Subscription changes = config.OnChange(listener);
  EXPECT_EQ(Outcome(config.Set("size", "0")), Error::kInvalidArgument);
  Must(config.Set("size", "2"));
  Must(config.Refresh());
  cluster_.RunUntilIdle();
  const std::shared_ptr<const ConfigSnapshot> now = config.Snapshot();
  EXPECT_TRUE(now->values == now->overrides && now->generation == 1 && now->problem.ok());
  EXPECT_EQ(told, Names{"size"});
  Must(config.Unset("size"));
  EXPECT_EQ(config.Get("size"), "1");
}

TEST_F(Release01Recipes, Counter) {
  const Counter counter = Must(Counter::Open(store_, "/ids", {.block_size = 10}));
  const std::int64_t first = Must(counter.Next());
  EXPECT_EQ(Must(counter.Next()), first + 1);
}

TEST_F(Release01Recipes, Membership) {
  const Membership group = Must(Membership::Open(store_, "/group"));
  MembershipState told;
  const Subscription changes = group.OnChange([&](const MembershipState& now) { told = now; });
  const std::uint64_t id = Must(group.Propose(0, {"a"}));
  EXPECT_TRUE(group.State().proposed && group.State().acknowledged.empty());
  Must(group.Acknowledge(id, "a"));
  Must(group.Withdraw(Must(group.Propose(id, {"a", "b"}))));
  Must(group.Refresh());
  cluster_.RunUntilIdle();
  MemberSet expected;
  expected.id = id;
  expected.members = {"a"};
  EXPECT_TRUE(told == group.State() && told.current == expected);
  EXPECT_TRUE(told.generation > 0 && told.problem.ok());
}

TEST_F(Release01Recipes, Registry) {
  const ServiceRegistry registry(store_, "/up");
  const ServiceView view = Must(registry.Watch());
  std::optional<Service> told;
  const ServiceView::Listener listener = [&](const std::string&, const auto& now) { told = now; };
  const Subscription changes = view.OnChange(listener);
  Registration presence;
  presence = Must(registry.Register("a", "here", {.read_only = false, .takeover = true}));
  const Subscription expiry = presence.OnExpired([](const absl::Status&) { ADD_FAILURE(); });
  Must(presence.SetReadOnly(true));
  EXPECT_TRUE(presence.listed() && presence.read_only());
  Must(view.Refresh());
  cluster_.RunUntilIdle();
  EXPECT_TRUE((told == Service{.value = "here", .read_only = true}));
  Must(presence.Unregister());
  Must(view.Refresh());
  EXPECT_TRUE(view.Services().empty());
}

}  // namespace
}  // namespace metastore::release_0_1
