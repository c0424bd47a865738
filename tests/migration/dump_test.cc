#include <metastore/dump.h>
#include <metastore/resource_lock.h>

#include <fstream>
#include <sstream>

#include "tests/migration/fixture.h"

namespace metastore::testing {
namespace {

using ::testing::IsEmpty;

// Input that cannot seek, as a pipe.
class Pipe : public std::streambuf {
 public:
  explicit Pipe(std::string text) : text_(std::move(text)) {
    setg(text_.data(), text_.data(), text_.data() + text_.size());
  }

 private:
  std::string text_;
};

class DumpTest : public ::testing::Test, public Scene {
 protected:
  DumpTest() : Scene({Scope::kSession, Scope::kIdentity}) {}

  std::string DumpOf(const Server& server, const std::string& path = "/") {
    std::ostringstream out;
    DumpOptions options;
    options.path = path;
    const auto count = Dump(server.url(), out, options, admin.options());
    return count.ok() ? out.str() : std::string(Name(ErrorOf(count)));
  }

  absl::StatusOr<std::uint64_t> RestoreText(const std::string& text, bool overwrite = false) {
    std::istringstream in(text);
    RestoreOptions options;
    options.overwrite = overwrite;
    return Restore(target.url(), in, options, admin.options());
  }

  const std::string header = R"({"format":"metastore-dump","version":1,"epoch":0})"
                             "\n";
};

TEST_F(DumpTest, CarriesBytesCountersAndRisingTokensButNoEphemerals) {
  Store& store = AddReadyClient("app").store();
  std::string bytes;
  for (int i = 0; i < 256; ++i) bytes += static_cast<char>(i);
  const std::string largest(kMaxValueBytes, '\x01');
  ASSERT_OK(store.Put("/d/bytes", bytes).Get());
  ASSERT_OK(store.Put("/d/largest", largest).Get());
  ASSERT_OK(store.Put("/d", "naïve \"text\"\n").Get());
  std::string last;
  for (int i = 0; i < 9; ++i) {
    last = store.Put("/ids/", "", {.sequential = true}).Get()->path;
    ASSERT_OK(store.Delete(last).Get());
  }
  auto lock = LockManager(store).Acquire("/lock", "app").Get();

  ASSERT_OK(RestoreText(DumpOf(source)));

  EXPECT_EQ(ValueIn(target, "/d/bytes"), bytes);
  EXPECT_TRUE(ValueIn(target, "/d/largest") == largest);
  EXPECT_EQ(ValueIn(target, "/d"), "naïve \"text\"\n");
  EXPECT_EQ(target.Read("/lock"), std::nullopt);
  Store& restored = AddReadyClient("restored", target.url()).store();
  EXPECT_GT(restored.Put("/ids/", "", {.sequential = true}).Get()->path, last);
  EXPECT_GT(*LockManager(restored).Acquire("/lock", "").Get()->ValidToken(), *lock->ValidToken());
}

TEST_F(DumpTest, LeavesTheTokensAndVersionsOfRunningClientsAlone) {
  ASSERT_OK(source.Put("/a", "1"));
  Store& running = AddReadyClient("app", target.url()).store();
  const Version version = running.Put("/b", "1").Get()->stat.version;
  ASSERT_OK(RestoreText(DumpOf(source)));
  cluster.Advance(std::chrono::seconds(1));
  EXPECT_EQ(running.Put("/b", "2", {.if_version = version}).Get()->stat.version.epoch(), 0);
}

TEST_F(DumpTest, RaisesTokensPastOneThatWasIssuedAfterTheDump) {
  std::istringstream in(DumpOf(source));
  RestoreOptions options;
  options.above_token = (Token{5} << 53) + 1000;
  ASSERT_OK(Restore(target.url(), in, options, admin.options()));
  const LockManager locks(AddReadyClient("app", target.url()).store());
  EXPECT_GT(*locks.Acquire("/lock", "").Get()->ValidToken(), options.above_token);
}

TEST_F(DumpTest, RefusesATargetThatIsStillBeingFilled) {
  auto halted = StartAndHaltBefore(MigrationPhase::kPreparation);
  EXPECT_EQ(DumpOf(target), "migration_failed");
  ASSERT_OK(halted.Finish());
}

TEST_F(DumpTest, CoversOnlyTheSubtreeAndFollowsAMove) {
  for (const char* path : {"/a/in", "/ab"}) ASSERT_OK(source.Put(path, "1"));
  ASSERT_OK(Migrate());
  ASSERT_OK(target.Put("/a/newer", "1"));
  EXPECT_THAT(DumpOf(source, "/a"), ::testing::AllOf(::testing::HasSubstr("/a/newer"),
                                                     ::testing::Not(::testing::HasSubstr("/ab"))));
  EXPECT_EQ(DumpOf(source, "/none"), "not_found");
}

TEST_F(DumpTest, RefusesToOverwriteUnlessToldAndThenWritesNothing) {
  for (const char* path : {"/a", "/z"}) ASSERT_OK(source.Put(path, "dumped"));
  ASSERT_OK(target.Put("/z", "theirs"));
  const std::string dump = DumpOf(source);
  EXPECT_THAT(RestoreText(dump), FailsWith(Error::kBadVersion, "\"/z\""));
  EXPECT_EQ(target.Read("/a"), std::nullopt);
  ASSERT_OK(RestoreText(dump, /*overwrite=*/true));
  EXPECT_EQ(ValueIn(target, "/z"), "dumped");
  ASSERT_OK(RestoreText(dump));
}

TEST_F(DumpTest, ReadsAPipeWithABomCrlfBlankLinesAndAChildBeforeItsParent) {
  Pipe pipe("\xEF\xBB\xBF" + header + "\r\n" +
            R"({"path":"/a/b","value":"1"})"
            "\r\n  \r\n" +
            R"({"path":"/a","value":"2"})"
            "\r\n"
            R"({"end":true,"records":2})");
  std::istream in(&pipe);
  EXPECT_EQ(*Restore(target.url(), in, RestoreOptions(), admin.options()), 2);
  EXPECT_EQ(ValueIn(target, "/a"), "2");
}

TEST_F(DumpTest, NamesTheLineAtFaultBeforeWritingAnything) {
  const std::string good = header + R"({"path":"/a","value":"1"})"
                                    "\n";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "line 1: the dump is empty"},
      {R"({"path":"/a","value":"1"})", "line 1: this is not a dump"},
      {R"({"format":"metastore-dump","version":2})", "line 1: the dump has format version 2"},
      {good, "line 2: the dump is truncated"},
      {good + R"({"path":"/b","val)", "line 3: not valid JSON"},
      {good + "\n"
              R"({"path":"b","value":""})",
       "line 4: bad path"},
      {good + R"({"path":"/.metastore/marker","value":""})", "belongs to the library"},
      {good + R"({"path":"/b","value_base64":"?"})", "line 3: \"value_base64\""},
      {good + R"({"path":"/b"})", "line 3: a record needs"},
      {good + R"({"end":true,"records":2})", "line 3: the dump has 1 records"},
      {good + R"({"end":true,"records":1})"
              "\n{}",
       "line 4: text follows"},
      {good + std::string(7'000'000, 'x'), "line 3: it is too long"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_THAT(RestoreText(text), FailsWith(Error::kInvalidArgument, message));
    EXPECT_THAT(target.Paths("/a"), IsEmpty());
  }
}

// The file stays as it is: every later release must read it.
TEST_F(DumpTest, OpensADumpOfFormatOne) {
  std::ifstream in("tests/migration/format-1.jsonl");
  EXPECT_EQ(Restore(target.url(), in, RestoreOptions(), admin.options()).value_or(0), 3);
  EXPECT_EQ(ValueIn(target, "/config"), "größe = 7\n");
  EXPECT_EQ(ValueIn(target, "/config/key"), std::string("\0\xff", 2));
  Store& store = AddReadyClient("app", target.url()).store();
  EXPECT_GE(store.Put("/ids/", "", {.sequential = true}).Get()->path, "/ids/0000000042");
}

}  // namespace
}  // namespace metastore::testing
