// A backend that was written for release 0.1.0, and so has none of the later methods.
#include <metastore/backend.h>
#include <metastore/testing/backend_suite.h>

#include "support.h"

namespace metastore::release_0_1 {
namespace {

template <typename T>
Future<T> Now(T value) {
  return Future<T>::Ready(std::move(value));
}

Future<void> Done() { return Future<void>::Ready(absl::OkStatus()); }

// Just enough of a store for one client's plain puts and gets.
class MapBackend final : public Backend {
 public:
  explicit MapBackend(BackendContext context) : context_(std::move(context)) {}

  Future<SessionInfo> Connect() override {
    EXPECT_TRUE(context_.url.path == "normal" && context_.credentials.username.empty());
    EXPECT_TRUE(!context_.identity.empty() && !context_.read_only && !context_.log.debugging());
    const Traits traits{.scope = Scope::kSession,
                        .guarded_writes = true,
                        .atomic_sequences = true,
                        .imports_versions = false,
                        .max_batch_operations = 10,
                        .max_batch_bytes = 1000,
                        .max_batches_in_flight = 1,
                        .max_ephemeral_bytes = 0,
                        .ephemeral_overhead = 4};
    return Now(SessionInfo{.id = kSession, .timeout = context_.session_timeout, .traits = traits});
  }

  Future<std::vector<Result<std::optional<Record>>>> Get(Names paths, bool) override {
    std::vector<Result<std::optional<Record>>> results;
    for (const std::string& path : paths) {
      results.emplace_back(records_.contains(path) ? std::optional(records_[path]) : std::nullopt);
    }
    return Now(std::move(results));
  }

  Future<std::vector<Result<Written>>> Apply(std::vector<Write> writes) override {
    std::vector<Result<Written>> results;
    for (const Write& write : writes) {
      EXPECT_FALSE(write.sequential || write.import_version);
      ++revision_;
      const Stat stat{.version = Version(revision_),
                      .revision = revision_,
                      .session = write.ephemeral ? kSession : 0,
                      .ephemeral = write.ephemeral,
                      .created_by_self = write.ephemeral,
                      .in_this_session = write.ephemeral};
      records_[write.path] = Record{.value = write.value, .stat = stat};
      if (write.remove) records_.erase(write.path);
      results.emplace_back(Written{.path = write.path, .stat = stat});
      context_.loop->Post([listener = context_.listener, path = write.path] {
        if (const auto heard = listener.lock()) heard->OnEvent({EventType::kModified, path});
      });
    }
    return Now(std::move(results));
  }

  Future<void> Scan(std::string path, ScanOptions options, PageHandler handler) override {
    if (!records_.contains(path)) return Done();
    return handler(
        {{.path = path, .record = records_[path], .next_sequence = 0, .restricted = options.acls}});
  }

  Future<Names> Children(std::string, bool) override { return Now(Names()); }
  Future<void> Heartbeat() override { return Done(); }
  Future<void> Watch(std::string) override { return Done(); }
  void Unwatch(std::string) override {}
  Future<void> FlushWatches() override { return Done(); }
  Future<std::int64_t> NextSequence(std::string) override { return Now<std::int64_t>(0); }
  Future<void> AdvanceSequence(std::string, std::int64_t) override { return Done(); }
  Future<void> RaiseVersions(std::int64_t floor) override { return Backend::RaiseVersions(floor); }
  Future<void> Close() override { return Done(); }

  static constexpr SessionId kSession = 5;

 private:
  const BackendContext context_;
  std::map<std::string, Record> records_;
  std::int64_t revision_ = 0;
};

struct DeafListener : BackendListener {
  void OnDisconnected(std::string_view) override {}
  void OnReconnected() override {}
  void OnExpired(std::string_view) override {}
  void OnEvent(Event) override {}
};
static_assert(!std::is_abstract_v<DeafListener>);

TEST(Release01, Backends) {
  Scheme scheme;
  scheme.name = "map";
  scheme.default_port = 0;
  scheme.parameters = {"colour"};
  scheme.normalize = [](Url& url) {
    url.path = "normal";
    return absl::OkStatus();
  };
  scheme.make = [](BackendContext context) {
    return std::make_shared<MapBackend>(std::move(context));
  };
  Must(RegisterScheme(scheme));
  const Store store = Must(Connect("map:a?colour=red"));
  Must(store.Put("/a", "1"));
  EXPECT_EQ(Must(store.Get("/a")).value().value, "1");
  EXPECT_TRUE(MemberPath(MapBackend::kSession).starts_with("/.metastore/"));

  Write write = Write::Put("/a", "2");
  write.guard = Guard{.path = "/lock", .version = Version(1)};
  EXPECT_FALSE(write.if_absent || write.if_version || write.remove);
  EXPECT_TRUE(Write::Delete("/a").remove);
}

TEST(Release01, SubjectsOfTheSuites) {
  struct MapServer : testing::TestServer {
    std::string NewUrl() override { return "map:a"; }
    void Configure(Options& options) const override { TestServer::Configure(options); }
  };
  static_assert(std::is_same_v<decltype(testing::Subjects()), std::vector<testing::Subject>>);
  const testing::Subject subject{.name = "Map",
                                 .start = [] { return std::make_unique<MapServer>(); }};
  const std::unique_ptr<testing::TestServer> server = Must(subject.start());
  EXPECT_EQ(server->ShortSession(), 4s);
  for (const auto& fault : {server->Freeze(), server->Thaw(), server->Kill(), server->Restart()}) {
    EXPECT_EQ(ErrorOf(fault), Error::kUnsupported);
  }
}

}  // namespace
}  // namespace metastore::release_0_1
