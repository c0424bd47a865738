// The shared suites on one real server, and what is peculiar to ZooKeeper.
#include <fmt/core.h>
#include <metastore/resource_lock.h>

#include <atomic>
#include <future>

#include "backends/zookeeper/backend.h"
#include "conformance/bare_session.h"
#include "conformance/fixture.h"
#include "tests/harness/launched_server.h"

namespace metastore::testing {

std::vector<Subject> Subjects() {
  return {{"ZooKeeper", []() -> absl::StatusOr<std::unique_ptr<TestServer>> {
             return LaunchedServer::Start("zookeeper");
           }}};
}

namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using namespace std::chrono_literals;

class ZooKeeperTest : public ::testing::Test {
 protected:
  static void TearDownTestSuite() { server_ = nullptr; }
  void SetUp() override {
    if (!server_) server_ = Must(LaunchedServer::Start("zookeeper"));
    options_.timeout = kPatience;
    url_ = server_->NewUrl();
  }
  void TearDown() override { Must(server_->Call("stop_relay")); }

  Store OpenStore() const { return Must(Connect(url_, options_)); }
  // The stores opened from now on can be disturbed.
  void UseRelay() { url_ = Must(server_->Call("relayed_url")); }
  static void Disturb(const std::string& fault, SessionId session) {
    Must(server_->Call("disturb", {fault, std::to_string(session)}));
  }
  static SessionId SessionOf(const Store& store) {
    return Must(store.Put("/probe", "", {.ephemeral = true})).stat.session;
  }
  static SessionId OwnerOf(const Store& store, std::string_view path) {
    return Must(store.Get(path, {.fresh = true})).value_or(Record()).stat.session;
  }
  Options As(std::string username, std::string password, std::string acl = "") const {
    Options options = options_;
    Credentials& credentials = options.credentials["zk://" + server_->Address()];
    credentials.username = std::move(username);
    credentials.password = std::move(password);
    credentials.acl = std::move(acl);
    return options;
  }
  // Makes the URL name its host, and `resolver` look that up.
  void NameTheRelay(const internal::zk::Resolver& resolver) {
    UseRelay();
    url_ = "zk://zoo.invalid" + url_.substr(url_.rfind(':'));
    options_.backend_factory = [resolver](BackendContext context) {
      return internal::zk::MakeBackend(std::move(context), resolver);
    };
  }

  static inline std::unique_ptr<LaunchedServer> server_;
  std::string url_;
  Options options_;
};

TEST_F(ZooKeeperTest, ANestedChrootIsMadeByTheFirstWriterAndNotByAReader) {
  Options reading = options_;
  reading.read_only = true;
  const Store above = Must(Connect(url_, reading));
  const Store reader = Must(Connect(url_ + "/a/b", reading));
  const Recorder<Event> events;
  const Subscription watch = Must(reader.Watch("/", events));
  EXPECT_THAT(Must(reader.Children("/")), IsEmpty());
  EXPECT_FALSE(Must(above.Get("/a")));

  Must(Must(Connect(url_ + "/a/b", options_)).Put("/c", "v"));
  EXPECT_EQ(Must(above.Get("/a/b/c"))->value, "v");
  EXPECT_TRUE(events.Awaits({EventType::kCreated, "/c"}));
}

TEST_F(ZooKeeperTest, TheServersOwnRecordsAreHiddenAtTheRealRoot) {
  const Store store = Must(Connect(server_->Address(), options_));
  Must(store.Put("/zookeepers", ""));
  EXPECT_THAT(Must(store.Children("/")), Contains("zookeepers"));
  EXPECT_THAT(Must(store.Children("/")), Not(Contains("zookeeper")));
  EXPECT_FALSE(Must(store.Get("/zookeeper/config")));
  EXPECT_EQ(Outcome(store.Put("/zookeeper/mine", "")), Error::kInvalidArgument);
  EXPECT_THAT(BareSession(server_->Address(), options_).Scan("/zookeeper"), IsEmpty());
  Must(OpenStore().Put("/zookeeper/mine", ""));
}

TEST_F(ZooKeeperTest, UrlsThatCannotWorkAreRefused) {
  for (const std::string& tail : std::vector<std::string>{"/zookeeper/a", "?follow_ensemble=maybe",
                                                          "/" + std::string(2000, 'c')}) {
    EXPECT_EQ(ErrorOf(Open("zk://" + server_->Address() + tail)), Error::kInvalidArgument) << tail;
  }
}

TEST_F(ZooKeeperTest, RecordsCreatedTogetherGetTheRevisionThatAReadShows) {
  BareSession session(url_, options_);
  for (const std::string parent : {"/first", "/after-the-stamp-is-gone"}) {
    const auto written =
        Must(session.Call(&Backend::Apply, std::vector{Write::Put(parent + "/a", ""),
                                                       Write::Put(parent + "/b", "")}));
    EXPECT_EQ(Must(written[1]).stat.revision, session.Get(parent + "/b")->stat.revision);
    Must(session.Apply(Write::Delete(fmt::format("/.metastore/stamps/{:x}", session.info().id))));
  }
}

TEST_F(ZooKeeperTest, ASequentialPutPassesNamesThatAreTaken) {
  const Store store = OpenStore();
  for (const char* path : {"/q/n0000000002", "/q/n0000000003"}) Must(store.Put(path, "by hand"));
  EXPECT_GT(Must(store.Put("/q/n", "drawn", {.sequential = true})).path, "/q/n0000000003");
  EXPECT_EQ(Must(store.Children("/q")).size(), 3);
}

TEST_F(ZooKeeperTest, ASequenceIsNotAdvancedFurtherThanCanBeDone) {
  BareSession session(url_, options_);
  EXPECT_EQ(Outcome(session.Call(&Backend::AdvanceSequence, "/q", 1'000'000'000)),
            Error::kUnsupported);
  EXPECT_FALSE(session.Get("/q"));
}

TEST_F(ZooKeeperTest, ASessionFullOfEphemeralsEndsInATransactionThatTheServerCanReplay) {
  const auto fill = [&](const std::string& url, int count) {
    const Store store = Must(Connect(url, options_));
    std::vector<Future<Written>> puts;
    for (int i = 0; i < count; ++i) {
      puts.push_back(
          store.Put(fmt::format("/namespace/tenant/bundle-{:012}", i), "", {.ephemeral = true}));
    }
    int accepted = 0;
    for (auto& put : puts) {
      const Error outcome = Outcome(std::move(put));
      accepted += outcome == Error::kNone;
      EXPECT_TRUE(outcome == Error::kNone || outcome == Error::kOverloaded) << Name(outcome);
    }
    return accepted;
  };
  EXPECT_GE(fill(url_, 25'000), 20'000);
  EXPECT_GT(fill(url_ + "/" + std::string(500, 'c'), 3000), 1000);

  Must(server_->Kill());
  Must(server_->Restart());
  EXPECT_THAT(Must(OpenStore().Children("/namespace/tenant")), IsEmpty());
}

TEST_F(ZooKeeperTest, ClosingUnderLoadAnswersEveryCallAndEndsTheSession) {
  options_.session_timeout = 10min;
  const Store store = OpenStore();
  Must(store.Put("/mine", "", {.ephemeral = true}));
  std::vector<Future<Written>> puts;
  for (int i = 0; i < 10'000; ++i) puts.push_back(store.Put(fmt::format("/load/{}", i), ""));
  Must(store.Close());

  const Store other = OpenStore();
  for (int i = 0; i < 10'000; ++i) {
    const Error outcome = Outcome(std::move(puts[i]));
    if (outcome == Error::kOutcomeUnknown || i % 100 != 0) continue;
    EXPECT_EQ(Must(other.Get(fmt::format("/load/{}", i))).has_value(), outcome == Error::kNone);
  }
  EXPECT_TRUE(Eventually([&] { return !Must(other.Get("/mine")); }));
}

TEST_F(ZooKeeperTest, AWriteWhoseReplyIsLostIsUnknownAndAppliedOnce) {
  const Store direct = Must(Connect(url_, options_));
  const std::string chroot = url_.substr(url_.rfind('/'));
  UseRelay();
  url_.replace(url_.rfind('/'), std::string::npos, chroot);
  const Store store = OpenStore();
  const SessionId session = SessionOf(store);
  Must(store.Put("/a", "old"));

  Disturb("mute", session);
  auto put = store.Put("/a", "new", {.if_version = Version(0)});
  ASSERT_TRUE(Eventually([&] { return Must(direct.Get("/a"))->value == "new"; }));
  Disturb("cut", session);
  EXPECT_EQ(Outcome(std::move(put)), Error::kOutcomeUnknown);
  EXPECT_EQ(Must(store.Get("/a"))->stat.version, Version(1));
  EXPECT_EQ(OwnerOf(store, "/probe"), session);
}

TEST_F(ZooKeeperTest, WithoutTheSideConnectionCallsGoOnAndWatchersAreToldToResync) {
  UseRelay();
  const Store store = OpenStore();
  const Recorder<Event> events;
  const Subscription watch = Must(store.Watch("/w", events));

  Disturb("favour", SessionOf(store));
  Must(store.Put("/w/missed", "v"));
  EXPECT_EQ(Must(store.Get("/w/missed"))->value, "v");
  EXPECT_FALSE(Must(store.Get("/w/absent")));
  EXPECT_THAT(Must(store.Children("/w")), ElementsAre("missed"));

  // It polls meanwhile, so only an event shows that the side connection is back.
  EXPECT_TRUE(events.Awaits({EventType::kResync, "/w"}));
  Disturb("favour", 0);
  EXPECT_TRUE(Eventually([&] {
    Must(store.Put("/w/missed", "v"));
    return events.Saw({EventType::kModified, "/w/missed"});
  }));
  Must(store.Put("/w/seen", ""));
  EXPECT_TRUE(events.Awaits({EventType::kCreated, "/w/seen"}));
}

TEST_F(ZooKeeperTest, AScanOutlastsABrokenConnection) {
  UseRelay();
  BareSession session(url_, options_);
  std::vector<Write> writes;
  for (int i = 0; i < 7000; ++i) writes.push_back(Write::Put(fmt::format("/s/{}", i), ""));
  session.Apply(std::move(writes));

  std::size_t count = 0;
  const PageHandler handler = [&](const std::vector<Entry>& page) {
    if (count == 0) Disturb("cut", session.info().id);
    count += page.size();
    return Future<void>::Ready(absl::OkStatus());
  };
  Must(session.Call(&Backend::Scan, "/s", ScanOptions(), handler));
  EXPECT_EQ(count, 7001);
}

TEST_F(ZooKeeperTest, ALockComesBackAfterTheServerSweptIt) {
  UseRelay();
  const Store store = OpenStore();
  const Recorder<SessionEventType> events;
  const Subscription subscription = RecordSessionEvents(store, events);
  const LockManager locks(store);
  const ResourceLock lock = Must(locks.Acquire("/lock", "me"));
  const Token first = lock.ValidToken().value();
  const SessionId old_session = OwnerOf(store, "/lock");

  Must(server_->Call("expire", {std::to_string(old_session)}));
  EXPECT_TRUE(Eventually([&] { return lock.ValidToken() > first; }));
  EXPECT_TRUE(events.Awaits(SessionEventType::kSessionLost));
  EXPECT_EQ(OwnerOf(store, "/lock"), SessionOf(store));
  EXPECT_NE(OwnerOf(store, "/lock"), old_session);
}

TEST_F(ZooKeeperTest, ALockThatLingersMovesToTheNewSessionAndSurvivesTheOldOnesEnd) {
  UseRelay();
  options_.session_timeout = 4s;
  const Store store = OpenStore();
  const LockManager locks(store);
  const ResourceLock lock = Must(locks.Acquire("/lock", "me"));
  const Token first = lock.ValidToken().value();
  const SessionId old_session = SessionOf(store);

  Must(server_->Call("strand", {std::to_string(old_session)}));
  EXPECT_TRUE(Eventually([&] { return lock.ValidToken() > first; }));
  EXPECT_EQ(OwnerOf(store, "/probe"), old_session);

  const std::int64_t revision = Must(store.Get("/lock"))->stat.revision;
  Must(server_->Call("expire", {std::to_string(old_session)}));
  EXPECT_EQ(OwnerOf(store, "/probe"), 0);
  EXPECT_EQ(Must(store.Get("/lock")).value().stat.revision, revision);
}

TEST_F(ZooKeeperTest, ASessionFindsAServerWhoseAddressHasChanged) {
  const auto moved = std::make_shared<std::atomic<bool>>(false);
  NameTheRelay([moved](const std::string&) {
    return std::vector<std::string>{*moved ? "127.0.0.1" : "127.0.0.2"};
  });
  const Store store = OpenStore();
  const SessionId session = SessionOf(store);
  *moved = true;
  Must(server_->Call("stop_relay"));
  EXPECT_EQ(OwnerOf(store, "/probe"), session);
}

TEST_F(ZooKeeperTest, ASessionReconnectsWhileTheResolverHangs) {
  std::promise<void> test_ends;
  NameTheRelay([asked = std::make_shared<std::atomic<bool>>(false),
                end = test_ends.get_future().share()](const std::string&) {
    if (asked->exchange(true)) end.wait();
    return std::vector<std::string>{"127.0.0.2"};
  });
  const Store store = OpenStore();
  const SessionId session = SessionOf(store);
  Disturb("cut", session);
  EXPECT_EQ(OwnerOf(store, "/probe"), session);
}

TEST_F(ZooKeeperTest, AFailureToConnectNamesItsCause) {
  NameTheRelay([](const std::string&) { return MakeError(Error::kUnavailable, "no such name"); });
  url_.insert(url_.rfind('/'), "," + Must(server_->Call("address", {"0", "unused"})));
  options_.timeout = 2s;
  const auto store = Connect(url_, options_).Get();
  EXPECT_EQ(ErrorOf(store), Error::kUnavailable);
  EXPECT_THAT(MessageOf(store.status()), HasSubstr("connection refused"));
  EXPECT_THAT(MessageOf(store.status()), HasSubstr("\"zoo.invalid\": no such name"));
}

TEST_F(ZooKeeperTest, TheDefaultAclCoversImpliedParentsAndTheLibrarysRecords) {
  const Store owner = Must(Connect(url_, As("app", "secret")));
  Must(owner.Put("/a/b", "v"));
  EXPECT_EQ(Must(owner.Get("/a/b"))->value, "v");

  BareSession stranger("zk://" + server_->Address(), options_);
  const std::string root = url_.substr(url_.rfind('/'));
  for (const char* path : {"", "/a", "/a/b", "/.metastore", "/.metastore/members"}) {
    const auto read = Must(stranger.Call(&Backend::Get, std::vector{root + path}, false));
    EXPECT_EQ(ErrorOf(read[0]), Error::kPermissionDenied) << path;
  }
  EXPECT_THAT(
      stranger.Apply({Write::Put("/x", ""), Write::Put(root + "/a/b", ""),
                      Write::Put(root + "/a/c/d", ""), Write::Put("/y", "")}),
      ElementsAre(Error::kNone, Error::kPermissionDenied, Error::kPermissionDenied, Error::kNone));
  EXPECT_EQ(Outcome(Connect(url_, options_)), Error::kPermissionDenied);
}

TEST_F(ZooKeeperTest, AWrongPasswordFailsAtOnceEvenWhereAnyoneMayRead) {
  for (const char* acl : {"", "auth::cdrwa,world:anyone:r"}) {
    const std::string url = server_->NewUrl();
    Must(Connect(url, As("app", "secret", acl)));
    Must(Connect(url, As("app", "secret", acl)));
    const auto refused = Connect(url, As("app", "mistyped", acl)).Get();
    EXPECT_EQ(ErrorOf(refused), Error::kUnauthenticated) << acl;
    EXPECT_THAT(MessageOf(refused.status()), HasSubstr("password"));
    EXPECT_THAT(MessageOf(refused.status()), Not(HasSubstr("mistyped")));
  }
}

TEST_F(ZooKeeperTest, AScanTellsWhichRecordsAreRestricted) {
  Must(OpenStore().Put("/s/open", ""));
  BareSession owner(url_, As("app", "secret"));
  owner.Put("/s/closed");

  std::map<std::string, bool> restricted;
  const PageHandler handler = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) restricted[entry.path] = entry.restricted;
    return Future<void>::Ready(absl::OkStatus());
  };
  Must(owner.Call(&Backend::Scan, "/s", ScanOptions{.acls = true}, handler));
  EXPECT_EQ(restricted,
            (std::map<std::string, bool>{{"/s", false}, {"/s/open", false}, {"/s/closed", true}}));
  BareSession stranger(url_, options_);
  EXPECT_EQ(Outcome(stranger.Call(&Backend::Scan, "/s", ScanOptions(), handler)),
            Error::kPermissionDenied);
}

}  // namespace
}  // namespace metastore::testing
