// A server that comes back at the same address, and is not what it was.
#include <filesystem>
#include <string>

#include "conformance/bare_session.h"
#include "tests/harness/launched_server.h"

namespace metastore::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

Write Ephemeral(std::string path) {
  Write write = Write::Put(std::move(path), "");
  write.ephemeral = true;
  return write;
}

// The parameter is the kind of server. The sessions here outlast each test unless they are ended.
class ReplacedServerTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    auto started = LaunchedServer::Start(GetParam(), 1, {{"shards", "1"}});
    if (ErrorOf(started) == Error::kUnsupported) GTEST_SKIP() << MessageOf(started.status());
    server = Must(std::move(started));
    url = server->NewUrl();
    folder = Must(server->Call("node_folder"));
    options.session_timeout = std::chrono::minutes(5);
  }

  // Stops the server, has `change` work on its files, and starts it again.
  void Restart(const std::function<void()>& change) {
    Must(server->Kill());
    change();
    Must(server->Restart());
  }

  void Wipe() const {
    for (const char* name : {"data", "db", "wal"}) fs::remove_all(folder / name);
  }

  static void Copy(const fs::path& from, const fs::path& to) {
    fs::create_directories(to);
    for (const char* name : {"data", "db", "wal"}) {
      if (fs::exists(from / name)) fs::copy(from / name, to / name, fs::copy_options::recursive);
    }
  }

  // The first answer to a put, once the server is back.
  static absl::Status PutOutcome(BareSession& session, const std::string& path) {
    absl::Status status;
    EXPECT_TRUE(Eventually([&] {
      status = session.Apply(Ephemeral(path)).status();
      return ErrorOf(status) != Error::kUnavailable && ErrorOf(status) != Error::kOutcomeUnknown;
    }));
    return status;
  }

  std::unique_ptr<LaunchedServer> server;
  std::string url;
  fs::path folder;
  Options options;
};

INSTANTIATE_TEST_SUITE_P(, ReplacedServerTest, ::testing::Values("oxia", "serve"),
                         [](const auto& kind) { return kind.param == "oxia" ? "Oxia" : "Serve"; });

TEST_P(ReplacedServerTest, ASessionEndsAtAWipeAndLeavesItsIdToTheNextClient) {
  BareSession before(url, options);
  Restart([this] { Wipe(); });
  // On Oxia it is given the same session id, on a shard with the same id.
  BareSession after(url, options);
  Must(after.Apply(Ephemeral("/theirs")));

  const absl::Status status = PutOutcome(before, "/ours");
  EXPECT_EQ(ErrorOf(status), Error::kSessionLost);
  EXPECT_THAT(MessageOf(status), HasSubstr("wiped"));
  EXPECT_EQ(Outcome(before.Call(&Backend::Heartbeat)), Error::kSessionLost);
  before.Close();
  EXPECT_FALSE(after.Get("/ours"));
  EXPECT_TRUE(after.Get("/theirs"));
}

TEST_P(ReplacedServerTest, ASessionOutlastsARestartButNotABackupThatHasIt) {
  BareSession session(url, options);
  Must(session.Call(&Backend::Watch, "/"));
  Restart([this] { Copy(folder, folder / "backup"); });
  Must(PutOutcome(session, "/lock"));
  for (int i = 0; i < 20; ++i) session.Put("/later");
  Must(session.Call(&Backend::FlushWatches));

  Restart([this] {
    Wipe();
    Copy(folder / "backup", folder);
  });
  const absl::Status status = PutOutcome(session, "/next");
  EXPECT_EQ(ErrorOf(status), Error::kSessionLost);
  EXPECT_THAT(MessageOf(status), HasSubstr("restored"));
}

}  // namespace
}  // namespace metastore::testing
