// Servers that change under a running client: their timeouts, data, access lists and logins.
#include <metastore/queued_lock.h>
#include <metastore/resource_lock.h>

#include "backends/zookeeper/backend.h"
#include "conformance/bare_session.h"
#include "tests/backends/zookeeper/administered.h"

namespace metastore::testing {
namespace {

using ::testing::ElementsAre;
using namespace std::chrono_literals;

class TermsTest : public AdministeredTest {
 protected:
  void SetUp() override {
    Use(Launch());
    // Far longer than any test waits, so that no session ends by running out.
    options_.session_timeout = 10min;
  }
};

TEST_F(TermsTest, AHolderCountsOnAShorterTimeoutThoughTheReplyThatGrantsItIsLost) {
  UseRelay();
  const Store store = OpenStore();
  const LockManager locks(store);
  const ResourceLock lock = Must(locks.Acquire("/lock", "me"));
  const Token token = lock.ValidToken().value();
  Disturb("deafen", SessionOf(store));
  Admin("restart_with", {"maxSessionTimeout", "4000"});

  const Store rival = Must(Connect("zk://" + server_->Address() + root_, options_));
  ASSERT_TRUE(Eventually([&] { return !Must(rival.Get("/probe")); }));
  EXPECT_NE(lock.ValidToken(), token);
}

TEST_F(TermsTest, EachChangeOfWhatASessionCanCountOnIsReported) {
  struct Spy : BackendListener {
    void OnDisconnected(std::string_view /*cause*/) override {}
    void OnReconnected() override {}
    void OnExpired(std::string_view /*cause*/) override {}
    void OnEvent(Event /*event*/) override {}
    void OnTimeoutChanged(Duration timeout, Time /*sent*/) override { seconds(timeout / 1s); }
    Recorder<std::int64_t> seconds;
  };
  const auto spy = std::make_shared<Spy>();
  options_.backend_factory = [spy](BackendContext context) {
    context.listener = spy;
    return internal::zk::MakeBackend(std::move(context));
  };
  const BareSession session(url_, options_);
  Admin("restart_with", {"maxSessionTimeout", "120000"});
  ASSERT_TRUE(spy->seconds.Awaits(120));

  // To its clients, the server is now a member of an ensemble.
  Admin("list_members", {server_->Address()});
  Admin("restart_with", {"maxSessionTimeout", "120000"});
  ASSERT_TRUE(spy->seconds.Awaits(100));
  EXPECT_THAT(spy->seconds.items(), ElementsAre(120, 100));
}

TEST_F(TermsTest, ASessionEndsOnAServerThatHasGoneBackInTime) {
  const Store store = OpenStore();
  const Recorder<std::string> causes;
  const Subscription subscription = RecordCauses(store, causes);
  // The backup knows the session, so the server would let it go on.
  const SessionId session = SessionOf(store);
  Admin("back_up");
  for (int i = 0; i < 50; ++i) Must(store.Put("/later", ""));
  Admin("restore");
  EXPECT_TRUE(AwaitsWords(causes, "restored from a backup"));
  EXPECT_NE(SessionOf(store), session);
  EXPECT_FALSE(Must(store.Get("/later")));
}

TEST_F(TermsTest, NoSessionOpensOnAnotherStoreThatAServerLists) {
  const auto production = Launch();
  const Store witness = Must(Connect("zk://" + production->Address(), options_));
  options_.session_timeout = 2s;
  // First as a copy of production's files would, and then with itself among the members.
  for (const bool member : {false, true}) {
    std::vector<std::string> listed = {production->Address()};
    if (member) listed.push_back(server_->Address());
    Admin("list_members", listed);
    const Store store = OpenStore();
    Must(server_->Kill());
    EXPECT_FALSE(store.Put("/a", "staging", {.timeout = 3s}).Get().ok());
    EXPECT_FALSE(store.Put("/a", "staging", {.timeout = 1s}).Get().ok());
    EXPECT_FALSE(Must(witness.Get(root_))) << member;
    Must(server_->Restart());
  }
}

TEST_F(TermsTest, ALoginThatTheServerComesToRequireIsNamed) {
  const Store anonymous = OpenStore();
  const Store named = OpenStore(As("app"));
  const SessionId session = SessionOf(named);
  const Recorder<std::string> causes;
  const Subscription subscription = RecordCauses(anonymous, causes);

  Admin("restart_with",
        {"java", "-Dzookeeper.enforce.auth.enabled=true -Dzookeeper.enforce.auth.schemes=digest"});
  EXPECT_TRUE(AwaitsWords(causes, "only authenticated clients"));
  EXPECT_THAT(anonymous.Get("/a").Get().status(), FailsWith(Error::kUnauthenticated, "password"));
  EXPECT_EQ(SessionOf(named), session);

  Admin("restart_with",
        {"java",
         "-Dzookeeper.sessionRequireClientSASLAuth=true "
         "-Dzookeeper.authProvider.1=org.apache.zookeeper.server.auth.SASLAuthenticationProvider"});
  EXPECT_THAT(Connect(url_, As("app")).Get().status(), FailsWith(Error::kUnauthenticated, "SASL"));
}

class AccessListTest : public AdministeredTest {
 protected:
  static void TearDownTestSuite() { shared_ = nullptr; }
  void SetUp() override {
    if (!shared_) shared_ = Launch();
    Use(shared_);
  }

  static inline std::shared_ptr<LaunchedServer> shared_;
};

TEST_F(AccessListTest, AWaiterHearsThatAnEntryWhichItMayNotReadHasGone) {
  Must(OpenStore().Put("/locks/a", ""));
  BareSession holder(url_, As("first"));
  BareSession waiter(url_, As("second"));
  holder.Put("/locks/a/hidden");
  Must(waiter.Call(&Backend::Watch, "/locks").Get());
  EXPECT_THAT(Must(waiter.Call(&Backend::Children, "/locks/a", true)), ElementsAre("hidden"));

  // This uses up the server's watch on the children.
  waiter.Put("/locks/a/visible");
  Must(holder.Apply(Write::Delete("/locks/a/hidden")));
  EXPECT_TRUE(waiter.events().Awaits({EventType::kResync, "/locks/a"}));
}

TEST_F(AccessListTest, ALockPassesBetweenLoginsThatCannotReadEachOthersEntries) {
  Must(OpenStore().Put("/lock", ""));
  const Store first = OpenStore(As("first"));
  const Store second = OpenStore(As("second"));
  auto held = Must(Mutex(first, "/lock").Lock());
  // It gives up before the lock's own periodic check would wake it.
  auto waiting = Mutex(second, "/lock").Lock({.wait = 20s});
  ASSERT_TRUE(Eventually([&] { return Must(second.Children("/lock")).size() == 2; }));
  Must(held.Release().Get());
  EXPECT_EQ(Outcome(std::move(waiting)), Error::kNone);
}

TEST_F(AccessListTest, AWatchOnWhatMayNotBeReadIsRefusedOrResyncs) {
  const Store store = OpenStore();
  Must(store.Put("/open", ""));
  Admin("set_acl", {root_ + "/closed", "other:cdrwa"});
  const Recorder<Event> events;
  EXPECT_THAT(store.Watch("/closed", events).Get().status(),
              FailsWith(Error::kPermissionDenied, "ACL"));

  const Subscription watch = Must(store.Watch("/open", events));
  Admin("set_acl", {root_ + "/open", "other:cdrwa"});
  EXPECT_TRUE(events.Awaits({EventType::kResync, "/open"}));
  EXPECT_THAT(store.Get("/open").Get().status(), FailsWith(Error::kPermissionDenied, "ACL"));
}

TEST_F(AccessListTest, AClientThatMayNotMakeTheLibrarysRecordsIsToldWhoseListIsAtFault) {
  Admin("set_acl", {root_ + "/data", "anyone:cdrwa"});
  Admin("set_acl", {root_, "anyone:r"});
  EXPECT_THAT(Connect(url_, options_).Get().status(),
              FailsWith(Error::kPermissionDenied,
                        root_ + "\" does not let this client create \".metastore\""));
  options_.read_only = true;
  EXPECT_TRUE(Must(OpenStore().Get("/data")));
}

}  // namespace
}  // namespace metastore::testing
