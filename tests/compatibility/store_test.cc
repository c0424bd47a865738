// Errors, futures, executors, URLs and the store itself, as release 0.1.0 had them.
#include <metastore/ensemble.h>
#include <metastore/log.h>
#include <metastore/prometheus.h>
#include <metastore/testing/cluster.h>
#include <metastore/url.h>
#include <poll.h>
#include <unistd.h>

#include "support.h"

namespace metastore::release_0_1 {
namespace {

static_assert(CountUp(Error::kNone, Error::kNotFound, Error::kBadVersion, Error::kNotEmpty,
                      Error::kLockBusy, Error::kLockLost, Error::kFenced, Error::kInvalidArgument,
                      Error::kUnavailable, Error::kTimeout, Error::kOutcomeUnknown,
                      Error::kSessionLost, Error::kOverloaded, Error::kUnauthenticated,
                      Error::kPermissionDenied, Error::kReadOnly, Error::kUnsupported,
                      Error::kCorrupt, Error::kCancelled, Error::kClosed, Error::kMigrationFailed,
                      Error::kInternal));
static_assert(CountUp(EventType::kCreated, EventType::kModified, EventType::kDeleted,
                      EventType::kChildrenChanged, EventType::kResync));
static_assert(CountUp(SessionEventType::kConnectionLost, SessionEventType::kReconnected,
                      SessionEventType::kSessionLost, SessionEventType::kSessionReestablished));
static_assert(CountUp(SessionCause::kNetwork, SessionCause::kExpired, SessionCause::kDeadline,
                      SessionCause::kMigration));
static_assert(kMaxValueBytes >= 1'000'000 && kMaxPathBytes >= 4096);
static_assert(std::is_same_v<Time::clock, BootClock> && std::is_same_v<Token, std::int64_t>);
static_assert(std::is_same_v<Future<int>::value_type, int>);

TEST(Release01, ErrorsAndValues) {
  const absl::Status error = Annotate(MakeError(Error::kNotFound, "gone"), "/a");
  EXPECT_EQ(ErrorOf(error), Error::kNotFound);
  EXPECT_EQ(MessageOf(error), "/a: gone");
  EXPECT_EQ(Name(Error::kNotFound), "not_found");
  EXPECT_EQ(ErrorOf(ValidatePath("a")), Error::kInvalidArgument);

  const Version version = Must(Version::Parse(Version(7, 2).ToString()));
  EXPECT_TRUE(version.number() == 7 && version.epoch() == 2 && version != Version());

  const Url url = Must(Url::Parse("memory:a?scope=identity"));
  EXPECT_TRUE(url.scheme == "memory" && url.hosts.empty() && url.path == "a");
  EXPECT_EQ(url.parameters.at("scope"), "identity");
  EXPECT_TRUE(Must(Url::Parse(url.ToString())) == url);
  const HostPort address{.host = "h", .port = 1};
  EXPECT_EQ(address.ToString(), "h:1");
  EXPECT_TRUE(address != HostPort());

  const Log silent(nullptr);
  silent.Debug("a");
  silent.Info("b");
  silent.Warn("c");
  EXPECT_TRUE(silent == Log() && !silent.debugging());
}

Future<int> Doubled(Future<int> number) {
  const Result<int> result = co_await number;
  co_return 2 * result.value();
}

class HeldTasks final : public Executor {
 public:
  void Post(Task task) override { tasks.push_back(std::move(task)); }
  std::vector<Task> tasks;
};

TEST(Release01, Futures) {
  Promise<int> promise;
  Future<int> doubled = Doubled(promise.future());
  EXPECT_TRUE(promise.pending() && !doubled.ready());
  promise.Set(4);
  EXPECT_EQ(Must(std::move(doubled)), 8);
  EXPECT_EQ(Outcome(Doubled(Future<int>::Ready(MakeError(Error::kTimeout, "")))), Error::kInternal);
  Future<void>::Ready(absl::OkStatus()).Detach();

  const auto home = std::make_shared<HeldTasks>();
  Error heard = Error::kNone;
  Promise<void>(home).future().OnReady([&](Result<void> result) { heard = ErrorOf(result); });
  const Executor::Scope scope(home.get());
  EXPECT_EQ(Executor::Current(), home.get());
  home->tasks.at(0)();
  EXPECT_EQ(heard, Error::kClosed);

  int cancelled = 0;
  Subscription subscription;
  subscription = Subscription([&] { ++cancelled; });
  subscription.Cancel();
  EXPECT_EQ(cancelled, 1);
}

TEST(Release01, EventLoop) {
  const std::shared_ptr<EventLoop> loop = NewEventLoop();
  int pipe[2];
  ASSERT_EQ(::pipe(pipe), 0);
  Promise<int> readable;
  Future<int> events = readable.future();
  loop->Post([&] {
    const EventLoop::TimerId never = loop->PostAt(loop->Now(), [] { ADD_FAILURE(); });
    loop->Cancel(never);
    loop->PostAt(loop->Now() + Duration(loop->Random() % 1000),
                 [&] { EXPECT_EQ(::write(pipe[1], "x", 1), 1); });
    loop->WatchDescriptor(pipe[0], POLLIN, [&](int revents) {
      loop->ForgetDescriptor(pipe[0]);
      readable.Set(revents);
    });
  });
  EXPECT_EQ(Must(std::move(events)), POLLIN);
  ::close(pipe[0]);
  ::close(pipe[1]);
}

TEST(Release01, Options) {
  Credentials unused;
  unused.username = unused.password = unused.token = unused.acl = "x";
  unused.ca_file = unused.cert_file = unused.key_file = "x.pem";
  unused.tls = true;
  Options options;
  options.timeout = options.session_timeout = 20s;
  options.name = "reader";
  options.read_only = true;
  options.credentials["etcd://127.0.0.1:1"] = unused;
  options.credentials_file = "";
  options.max_pending_calls = options.max_pending_bytes = options.max_pending_events = 10'000;
  options.logger = nullptr;
  options.callbacks = NewEventLoop();
  options.loop = NewEventLoop();
  options.backend_factory = nullptr;
  const Store store = Must(Open("memory:options", options));
  Must(store.Ready());
  EXPECT_EQ(Outcome(store.Put("/a", "")), Error::kReadOnly);
  Must(store.Close());
  EXPECT_EQ(Outcome(store.Get("/a")), Error::kClosed);
}

TEST(Release01, Records) {
  const Store store = Must(Connect("memory:records"));
  const Written made = Must(store.Put("/a/b", "1",
                                      {.if_absent = true,
                                       .if_version = std::nullopt,
                                       .ephemeral = true,
                                       .sequential = false,
                                       .timeout = 20s}));
  EXPECT_EQ(made.path, "/a/b");
  const Record record = Must(store.Get("/a/b", {.fresh = true, .timeout = 20s})).value();
  const Stat& stat = record.stat;
  const SessionId session = stat.session;
  EXPECT_EQ(record.value, "1");
  EXPECT_TRUE(stat.version == made.stat.version && stat.revision > 0 && session != 0);
  EXPECT_TRUE(stat.ephemeral && stat.created_by_self && stat.in_this_session);
  EXPECT_EQ(Must(store.Children("/a")), Names{"b"});
  EXPECT_EQ(Outcome(store.Delete("/a")), Error::kNotEmpty);
  EXPECT_EQ(Outcome(store.Put("/a/b", "2", {.if_absent = true})), Error::kBadVersion);
  Must(store.Delete("/a/b", {.if_version = stat.version, .timeout = 20s}));
  EXPECT_EQ(Must(store.Put("/a/n", "", {.sequential = true})).path.size(), 14);
  Must(store.DeleteTree("/a"));
  EXPECT_FALSE(Must(store.Get("/a")));
}

TEST(Release01, Events) {
  testing::Cluster cluster;
  testing::Client& client = cluster.AddClient("client");
  std::vector<Event> events;
  std::vector<SessionEvent> sessions;
  const Subscription watch =
      Must(client.store().Watch("/a", [&](const Event& event) { events.push_back(event); }));
  const Subscription session =
      client.store().OnSessionEvent([&](const SessionEvent& event) { sessions.push_back(event); });
  Must(client.store().Put("/a", ""));
  cluster.RunUntilIdle();
  EXPECT_TRUE((events.at(0) == Event{.type = EventType::kCreated, .path = "/a"}));
  EXPECT_EQ(Name(events[0].type), "created");
  cluster.ExpireSession(client);
  cluster.Advance(5s);
  ASSERT_GE(sessions.size(), 2);
  const SessionEvent& lost = sessions[sessions.size() - 2];
  EXPECT_EQ(Name(lost.type), "session_lost");
  EXPECT_EQ(Name(lost.cause), "expired");
  EXPECT_NE(lost.detail, "");
}

TEST(Release01, StatisticsAndMetrics) {
  Histogram histogram;
  histogram.Add(Histogram::UpperBound(3));
  EXPECT_TRUE(histogram.buckets[3] == 1 && histogram.count == 1 && histogram.sum == 8);
  EXPECT_EQ(histogram.buckets.size(), Histogram::kBuckets);

  const Store store = Must(Connect("memory:statistics"));
  Must(store.Get("/a"));
  EXPECT_EQ(Outcome(store.Delete("/a")), Error::kNotFound);
  const StoreStats stats = Must(store.Stats());
  EXPECT_TRUE(stats.read_microseconds.count > 0 && stats.write_microseconds.count > 0);
  EXPECT_TRUE(stats.read_batch_sizes.count > 0 && stats.write_batch_sizes.count > 0);
  EXPECT_EQ(stats.errors.at(Error::kNotFound), 1);
  EXPECT_TRUE(stats.session_state == "connected" && stats.migration_phase == "NOT_STARTED");
  EXPECT_EQ(stats.pending_calls + stats.sessions_lost + stats.migrations + stats.locks_held +
                stats.locks_suspended + stats.locks_waiting + stats.cache_hits + stats.cache_misses,
            0);

  std::set<std::string> metrics;
  for (const auto& family : PrometheusCollector(store, {{"app", "a"}}).Collect()) {
    metrics.insert(family.name);
  }
  for (const std::string name :
       {"call_duration_seconds", "batch_size", "errors_total", "pending_calls", "session_state",
        "sessions_lost_total", "migration_phase", "migrations", "locks", "cache_lookups_total"}) {
    EXPECT_TRUE(metrics.contains("metastore_" + name)) << name;
  }
}

TEST(Release01, Ensembles) {
  const EnsembleServer server{
      .id = 1, .peer_address = "a", .client_address = "b", .observer = true};
  const Ensemble ensemble{.servers = {server}, .version = 1};
  EXPECT_TRUE(ensemble.servers[0] == server);
  EXPECT_EQ(ErrorOf(ReadEnsemble("memory:")), Error::kInvalidArgument);
  EXPECT_EQ(ErrorOf(AddToEnsemble("memory:", {"4=h:1:2;3"}, Options())), Error::kInvalidArgument);
  EXPECT_EQ(ErrorOf(RemoveFromEnsemble("memory:", {4}, Options())), Error::kInvalidArgument);
}

}  // namespace
}  // namespace metastore::release_0_1
