// An etcd that fills up, goes back in time, tightens its limits or stands behind its proxy.

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "conformance/bare_session.h"
#include "core/async.h"
#include "core/registry.h"
#include "tests/harness/launched_server.h"

namespace metastore::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// A backend that is connected and has no member record, as on a full store.
class UnregisteredSession {
 public:
  explicit UnregisteredSession(const std::string& url, Duration timeout = kPatience) {
    BackendContext context;
    context.url = Must(Url::Parse(url));
    context.session_timeout = timeout;
    context.listener = listener_;
    context.loop = loop_;
    backend_ = internal::FindScheme("etcd").value().make(context);
    info_ = Must(OnLoop<SessionInfo>([&] { return backend_->Connect(); }));
  }
  ~UnregisteredSession() {
    OnLoop<void>([&] { return std::exchange(backend_, nullptr)->Close(); }).IgnoreError();
  }

  const SessionInfo& info() const { return info_; }
  const Recorder<Duration>& timeouts() const { return listener_->timeouts; }
  absl::Status Heartbeat() {
    return OnLoop<void>([&] { return backend_->Heartbeat(); });
  }
  Error Apply(const Write& write) {
    const auto apply = [&] { return backend_->Apply({write}); };
    return ErrorOf(Must(OnLoop<std::vector<Result<Written>>>(apply)).at(0));
  }

 private:
  struct Listener : BackendListener {
    void OnDisconnected(std::string_view /*cause*/) override {}
    void OnReconnected() override {}
    void OnExpired(std::string_view /*cause*/) override {}
    void OnEvent(Event /*event*/) override {}
    void OnTimeoutChanged(Duration timeout, Time /*sent*/) override { timeouts(timeout); }

    Recorder<Duration> timeouts;
  };

  template <typename T>
  Result<T> OnLoop(const std::function<Future<T>()>& call) {
    Promise<T> promise;
    Future<T> future = promise.future();
    loop_->Post([&call, promise = std::move(promise)]() mutable {
      call().OnReady(internal::Completing(std::move(promise)));
    });
    return future.Get();
  }

  std::shared_ptr<EventLoop> loop_ = NewEventLoop();
  std::shared_ptr<Listener> listener_ = std::make_shared<Listener>();
  std::shared_ptr<Backend> backend_;
  SessionInfo info_;
};

class EtcdChangesTest : public ::testing::Test {
 protected:
  void Start(const std::map<std::string, std::string>& settings = {}) {
    server = Must(LaunchedServer::Start("etcd", 1, settings));
    url = "etcd://" + Must(server->Call("addresses")) + "/app";
  }

  void RestartAfter(const std::string& method, const std::vector<std::string>& arguments = {}) {
    Must(server->Kill());
    Must(server->Call(method, arguments));
    Must(server->Restart());
  }

  static void Fill(BareSession& session) {
    // etcd sees the size of its file only once it has flushed it.
    absl::Status full;
    ASSERT_TRUE(Eventually([&] {
      full = session.Apply(Write::Put("/big", std::string(50'000, 'v'))).status();
      return ErrorOf(full) == Error::kOverloaded;
    }));
    EXPECT_THAT(MessageOf(full), HasSubstr("quota"));
  }

  // Waits until the session has ended, and gives the cause.
  static std::string EndOf(BareSession& session) {
    absl::Status end;
    EXPECT_TRUE(Eventually([&] {
      end = session.Call(&Backend::Children, "/", true).Get().status();
      return ErrorOf(end) == Error::kSessionLost;
    }));
    return MessageOf(end);
  }

  std::unique_ptr<LaunchedServer> server;
  std::string url;
};

TEST_F(EtcdChangesTest, AFullServerRefusesPutsForCertainAndTakesDeletes) {
  Start({{"quota_backend_bytes", "500000"}});
  BareSession session(url, Options());
  Must(session.Call(&Backend::Watch, "/a"));
  session.Put("/a");
  Write beside_a_put = Write::Delete("/b");
  beside_a_put.if_version = session.Put("/b").stat.version;
  Fill(session);

  EXPECT_EQ(ErrorOf(session.Apply(Write::Delete("/a"))), Error::kNone);
  EXPECT_THAT(session.Apply({Write::Put("/c", ""), beside_a_put}),
              ElementsAre(Error::kOverloaded, Error::kNone));
  EXPECT_FALSE(session.Get("/c"));
  EXPECT_EQ(Outcome(session.Call(&Backend::FlushWatches)), Error::kNone);
  EXPECT_EQ(Outcome(session.Call(&Backend::CheckRoom, 0, 0)), Error::kOverloaded);

  RestartAfter("set_option", {"quota_backend_bytes", "50000000"});
  Must(server->Call("etcdctl", {"alarm", "disarm"}));
  EXPECT_TRUE(Eventually([&] { return session.Apply(Write::Put("/c", "")).ok(); }));
}

TEST_F(EtcdChangesTest, ASessionThatFindsTheServerFullDeletesUntilAMigrationStarts) {
  Start({{"quota_backend_bytes", "500000"}});
  BareSession earlier(url, Options());
  for (const char* path : {"/a", "/b", "/kept"}) earlier.Put(path);
  Fill(earlier);
  const auto unless_present = [](const char* path, const char* other) {
    Write write = Write::Delete(path);
    write.guard = Guard{other, std::nullopt, /*absent=*/true};
    return write;
  };

  UnregisteredSession session(url);
  EXPECT_THAT(MessageOf(session.info().full), HasSubstr("quota"));
  EXPECT_EQ(session.Apply(Write::Put("/c", "")), Error::kOverloaded);
  EXPECT_EQ(session.Apply(unless_present("/b", "/a")), Error::kFenced);
  EXPECT_EQ(session.Apply(Write::Delete("/a")), Error::kNone);
  EXPECT_EQ(session.Apply(unless_present("/b", "/a")), Error::kNone);

  RestartAfter("set_option", {"quota_backend_bytes", "50000000"});
  Must(server->Call("etcdctl", {"alarm", "disarm"}));
  Must(server->Call("etcdctl", {"put", "/app/.metastore/migration", "{}"}));
  ASSERT_TRUE(
      Eventually([&] { return session.Apply(Write::Delete("/kept")) == Error::kSessionLost; }));
  EXPECT_TRUE(BareSession(url, Options()).Get("/kept"));
}

TEST_F(EtcdChangesTest, ARestoreEndsTheSessionThoughItsLeaseWasInTheBackup) {
  Start();
  BareSession session(url, Options());
  RestartAfter("back_up");
  ASSERT_TRUE(Eventually([&] { return session.Apply(Write::Put("/lost", "")).ok(); }));

  RestartAfter("restore");
  EXPECT_THAT(EndOf(session), HasSubstr("restored"));
  EXPECT_EQ(ErrorOf(session.Apply(Write::Put("/late", ""))), Error::kSessionLost);
}

TEST_F(EtcdChangesTest, ARestoreIsNoticedAfterOthersHaveCaughtUpWithTheRevision) {
  Start();
  BareSession session(url, Options());
  RestartAfter("back_up");
  ASSERT_TRUE(Eventually([&] { return session.Apply(Write::Put("/lost", "")).ok(); }));
  Must(server->Kill());
  EXPECT_EQ(Outcome(session.Call(&Backend::Children, "/", true)), Error::kUnavailable);

  // The others reach it at an address that the session does not know.
  Must(server->Call("restore"));
  Must(server->Call("serve_at", {"aside"}));
  Must(server->Restart());
  for (int i = 0; i < 3; ++i) Must(server->Call("etcdctl", {"put", "/other", ""}));
  RestartAfter("serve_at", {"client"});
  EXPECT_THAT(EndOf(session), HasSubstr("lost the put"));
}

TEST_F(EtcdChangesTest, AnotherClusterAtTheSameAddressEndsTheSession) {
  Start();
  BareSession session(url, Options());
  Must(server->Call("set_option", {"initial_cluster_token", "another"}));

  RestartAfter("wipe");
  EXPECT_THAT(EndOf(session), HasSubstr("another etcd cluster"));
  EXPECT_NE(BareSession(url, Options()).info().cluster, session.info().cluster);
}

TEST_F(EtcdChangesTest, ALeaseThatGetsAnotherTimeToLiveIsReported) {
  Start();
  UnregisteredSession session(url, std::chrono::seconds(4));

  // A lease lasts at least one and a half elections.
  RestartAfter("set_option", {"election_timeout", "3000"});
  ASSERT_TRUE(Eventually([&] { return session.Heartbeat().ok(); }));
  EXPECT_TRUE(session.timeouts().Awaits(std::chrono::seconds(5)));
}

TEST_F(EtcdChangesTest, TighterLimitsSplitBatchesAndAreNamedWhereOneWriteIsTooMuch) {
  Start();
  BareSession session(url, Options());
  Must(server->Call("set_option", {"max_txn_ops", "10"}));
  RestartAfter("set_option", {"max_request_bytes", "20000"});
  ASSERT_TRUE(Eventually([&] { return session.Apply(Write::Put("/a", "")).ok(); }));

  std::vector<Write> writes;
  for (int i = 0; i < 20; ++i) {
    writes.push_back(Write::Put("/" + std::to_string(i), std::string(15'000, 'v')));
  }
  EXPECT_THAT(session.Apply(writes), Each(Error::kNone));
  EXPECT_EQ(ErrorOf(session.Apply(Write::Delete("/a"))), Error::kNone);
  // Past a margin, gRPC refuses it before etcd does.
  for (const std::size_t size : {30'000, 900'000}) {
    const absl::Status large = session.Apply(Write::Put("/a", std::string(size, 'v'))).status();
    EXPECT_EQ(ErrorOf(large), Error::kInvalidArgument);
    EXPECT_THAT(MessageOf(large), HasSubstr("--max-request-bytes"));
  }
  EXPECT_THAT(MessageOf(session.Apply(Write::Put("/a/b/c/d/e/f/g/h/i/j/k", "")).status()),
              HasSubstr("--max-txn-ops"));
}

TEST_F(EtcdChangesTest, ASequenceEndsWithItsLastTenDigitNumber) {
  Start();
  BareSession session(url, Options());
  Write draw = Write::Put("/ids/", "");
  draw.sequential = true;
  const std::int64_t end = session.info().traits.max_sequence;
  EXPECT_EQ(Outcome(session.Call(&Backend::AdvanceSequence, "/ids", end + 1)), Error::kUnsupported);
  Must(session.Call(&Backend::AdvanceSequence, "/ids", end - 1));

  EXPECT_EQ(Must(session.Apply(draw)).path, "/ids/9999999999");
  EXPECT_THAT(MessageOf(session.Apply(draw).status()), HasSubstr("used up"));
  Must(server->Call("etcdctl",
                    {"put", "/app/.metastore/etcd/sequences-v1/ids", "9223372036854775807"}));
  EXPECT_EQ(ErrorOf(session.Apply(draw)), Error::kUnsupported);
}

TEST_F(EtcdChangesTest, HeartbeatsAndWatchesWorkThroughTheProxy) {
  Start({{"proxy", "grpc"}, {"max_txn_ops", "16"}});
  BareSession session(url, Options());
  std::vector<std::string> paths;
  std::vector<Future<void>> watches;
  for (int i = 0; i < 30; ++i) {
    paths.push_back("/" + std::to_string(i));
    watches.push_back(session.Call(&Backend::Watch, paths.back()));
  }
  for (Future<void>& watch : watches) Must(std::move(watch));
  session.Unwatch(paths.back());
  paths.pop_back();

  // The proxy drops the code of the error that makes this batch split.
  std::vector<Write> writes;
  for (const std::string& path : paths) writes.push_back(Write::Put(path, ""));
  ASSERT_THAT(session.Apply(writes), Each(Error::kNone));
  for (const std::string& path : paths) {
    ASSERT_TRUE(session.events().Awaits({EventType::kCreated, path}));
  }
  for (int i = 0; i < 2; ++i) EXPECT_EQ(Outcome(session.Call(&Backend::Heartbeat)), Error::kNone);
}

TEST_F(EtcdChangesTest, ABumpedRevisionResyncsWatchesAndPutsStopBeforeItOutgrowsAToken) {
  Start();
  BareSession session(url, Options());
  Must(session.Call(&Backend::Watch, "/a"));
  session.Put("/a");
  constexpr std::int64_t kEnd = std::int64_t{1} << 52;

  Must(server->Call("bump_revision", {std::to_string(kEnd / 2)}));
  ASSERT_TRUE(session.events().Awaits({EventType::kResync, "/a"}));
  EXPECT_GT(session.Put("/a").stat.revision, kEnd / 2);

  Must(server->Call("bump_revision", {std::to_string(kEnd - 1)}));
  ASSERT_TRUE(Eventually([&] { return session.Call(&Backend::Heartbeat).Get().ok(); }));
  const absl::Status refusal = session.Apply(Write::Put("/b", "")).status();
  EXPECT_EQ(ErrorOf(refusal), Error::kOverloaded);
  EXPECT_THAT(MessageOf(refusal), HasSubstr("--bump-revision"));
  EXPECT_TRUE(session.Get("/a"));
}

}  // namespace
}  // namespace metastore::testing
