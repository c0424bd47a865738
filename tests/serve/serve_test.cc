// `metastore serve --data` through our own client: the suites, crashes, and its folder.
#include <metastore/migration.h>

#include <atomic>
#include <thread>

#include "conformance/fixture.h"
#include "server/server.h"
#include "tests/harness/launched_server.h"
#include "tests/harness/scratch_folder.h"

namespace metastore::testing {
namespace {

using internal::server::Server;
using internal::server::ServerOptions;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Writes from several threads until the server has acknowledged `enough`, and kills it among them.
// Each record's value is its path.
void KillUnderLoad(LaunchedServer& server, const std::string& url, int round, std::size_t enough,
                   const Recorder<std::string>& acknowledged) {
  constexpr int kWriters = 8;
  constexpr int kMostWrites = 2000;
  const Store store = Must(Connect(url));
  std::atomic<std::size_t> count = 0;
  std::vector<std::jthread> writers;
  for (int writer = 0; writer < kWriters; ++writer) {
    writers.emplace_back([&, prefix = std::to_string(round) + "-" + std::to_string(writer)] {
      for (int i = 0; i < kMostWrites; ++i) {
        const std::string path = "/load/" + prefix + "-" + std::to_string(i);
        if (!store.Put(path, path).Get().ok()) return;
        acknowledged(path);
        ++count;
      }
    });
  }
  EXPECT_TRUE(Eventually([&] { return count >= enough; }));
  Must(server.Kill());
  store.Close().Get().IgnoreError();
}

TEST(CrashTest, FiftyKillsUnderLoadLoseNoAcknowledgedWrite) {
  const std::unique_ptr<LaunchedServer> server = Must(LaunchedServer::Start("serve"));
  const std::string url = server->NewUrl();
  const Recorder<std::string> acknowledged;
  for (int round = 0; round < 50; ++round) {
    KillUnderLoad(*server, url, round, 20 + round, acknowledged);
    Must(server->Restart());
  }

  const Store store = Must(Connect(url));
  const std::vector<std::string> paths = acknowledged.items();
  std::vector<Future<std::optional<Record>>> reads;
  for (const std::string& path : paths) reads.push_back(store.Get(path));
  for (std::size_t i = 0; i < paths.size(); ++i) {
    ASSERT_EQ(Must(std::move(reads[i])).value_or(Record()).value, paths[i]);
  }
}

class ServedFolderTest : public ::testing::Test {
 protected:
  ServedFolderTest() {
    options.listen = "127.0.0.1:0";
    options.data = scratch / "data";
  }

  Store Serve() {
    server = Must(Server::Start(options));
    return Must(Connect("oxia://" + server->address()));
  }
  Store OpenDirectly() const { return Must(Connect("rocksdb:" + options.data)); }

  ScratchFolder scratch;
  ServerOptions options;
  std::unique_ptr<Server> server;
};

TEST_F(ServedFolderTest, RecordsRevisionsAndSequencesPassBetweenRocksDbAndTheServer) {
  std::int64_t revision = 0;
  std::string numbered;
  int turn = 0;
  const auto take_turn = [&](const Store& store) {
    SCOPED_TRACE(turn);
    EXPECT_EQ(ValueAt(store, "/turns/last").value_or("0"), std::to_string(turn));
    EXPECT_EQ(Must(store.Children("/many")).size(), 20 * turn);
    Must(store.Put("/turns/last", std::to_string(++turn)));
    for (int i = 0; i < 20; ++i) Must(store.Put("/many/" + std::to_string(turn * 100 + i), ""));

    const std::int64_t next_revision = Must(store.Put("/fleeting", "")).stat.revision;
    EXPECT_GT(next_revision, std::exchange(revision, next_revision));
    Must(store.Delete("/fleeting"));
    for (int i = 0; i < 3; ++i) {
      const std::string next = Must(store.Put("/queue/n-", "", {.sequential = true})).path;
      EXPECT_GT(next, std::exchange(numbered, next));
      Must(store.Delete(next));
    }
  };

  for (int i = 0; i < 2; ++i) {
    take_turn(OpenDirectly());
    take_turn(Serve());
    server->Stop();
  }
}

TEST_F(ServedFolderTest, TheServersSessionsAreGoneOnceTheFolderIsOpenedDirectly) {
  const Store client = Serve();
  Must(client.Put("/lock", "", {.ephemeral = true}));
  server->Stop();
  EXPECT_EQ(ValueAt(OpenDirectly(), "/lock"), std::nullopt);
  EXPECT_EQ(ValueAt(Serve(), "/lock"), std::nullopt);
}

TEST_F(ServedFolderTest, AFolderIsServedOrOpenedButNotBoth) {
  {
    const Store direct = OpenDirectly();
    EXPECT_THAT(MessageOf(Server::Start(options).status()), HasSubstr("in use"));
  }
  Serve();
  EXPECT_THAT(MessageOf(Connect("rocksdb:" + options.data).Get().status()), HasSubstr("in use"));
}

TEST_F(ServedFolderTest, ANamespaceKeepsItsShardsWhenTheOptionChanges) {
  options.shards = 3;
  {
    const Store store = Serve();
    for (const char* name : {"/a", "/b", "/c", "/d"}) Must(store.Put(name, name));
  }
  server->Stop();
  options.shards = 7;
  const Store store = Serve();
  EXPECT_THAT(Must(store.Children("/")), ElementsAre("a", "b", "c", "d"));
  EXPECT_EQ(ValueAt(store, "/d"), "/d");
}

TEST_F(ServedFolderTest, AServedFolderIsMigratedWhileItsClientRuns) {
  Must(OpenDirectly().Put("/config", "written directly"));
  const Store client = Serve();
  Must(client.Put("/up", "here", {.ephemeral = true}));

  const std::string source = "oxia://" + server->address();
  MigrationOptions patient;
  patient.max_pause = kPatience;
  Must(Must(Migrator::Open(source)).Start(source + "/next", patient));
  Must(client.Put("/later", "1"));

  const Store moved = Must(Connect(source + "/next"));
  EXPECT_EQ(ValueAt(moved, "/config"), "written directly");
  EXPECT_EQ(ValueAt(moved, "/up"), "here");
  EXPECT_EQ(ValueAt(moved, "/later"), "1");
}

TEST_F(ServedFolderTest, ABadOptionIsRefusedBeforeTheFolderIsMade) {
  for (const char* listen : {"", "6648", "127.0.0.1", "127.0.0.1:", "127.0.0.1:65536",
                             "127.0.0.1:-1", ":0", "::1:0", "oxia://127.0.0.1:0"}) {
    ServerOptions bad = options;
    bad.listen = listen;
    EXPECT_EQ(ErrorOf(Server::Start(bad)), Error::kInvalidArgument) << listen;
  }
  for (const int shards : {0, -1, internal::server::kMaxShards + 1}) {
    options.shards = shards;
    EXPECT_EQ(ErrorOf(Server::Start(options)), Error::kInvalidArgument) << shards;
  }
  EXPECT_FALSE(std::filesystem::exists(options.data));
}

TEST_F(ServedFolderTest, TwoServersNeverShareAPort) {
  Serve();
  ServerOptions second;
  second.listen = server->address();
  EXPECT_EQ(ErrorOf(Server::Start(second)), Error::kUnavailable);
}

}  // namespace

std::vector<Subject> Subjects() {
  return {{"Serve", [] { return LaunchedServer::Start("serve"); }}};
}

}  // namespace metastore::testing
