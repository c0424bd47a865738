#include <metastore/dump.h>
#include <metastore/resource_lock.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <sstream>

#include "migration/backup/dump_reader.h"
#include "migration/backup/line_sorter.h"
#include "tests/migration/fixture.h"

namespace metastore::testing {
namespace {

using ::testing::ElementsAre;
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

  absl::StatusOr<std::uint64_t> RestoreWith(const std::string& text,
                                            const RestoreOptions& options) {
    Pipe pipe(text);
    std::istream in(&pipe);
    return Restore(target.url(), in, options, admin.options());
  }

  static RestoreOptions Pruning() {
    RestoreOptions options;
    options.prune = true;
    return options;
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
      {R"({"format":"metastore-dump","version":3})", "line 1: the dump has format version 3"},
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

TEST_F(DumpTest, NamesTheLineAtFaultInTheNewerFields) {
  const std::string start = R"({"format":"metastore-dump","version":2,"epoch":0)";
  const std::string plain = start + "}\n";
  const std::string listed = start + ",\"acls\":true}\n";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {start + R"(,"shards":[0,0]})", "line 1: \"shards\""},
      {start + "}\r{}\r", "line 1: its lines end in CR alone"},
      {"{\n  \"format\": 1\n}", "line 1: each object must be on one line"},
      {plain + "{\"path\":\"/a\",\"value\":\"\xF6\"}\n", "line 2: it is not UTF-8"},
      {plain + R"({"path":"/a/","value":""})", "line 2: bad path"},
      {plain + R"({"key":"","value":""})", "line 2: the key is empty"},
      {plain + R"({"key":"/.metastore/","value":""})", "belongs to the library"},
      {plain + R"({"key":"/a/","value":"","next_sequence":1})", "only a valid path"},
      {plain + R"({"path":"/a","value":"","acl":["ip:::1:r"]})", "the header needs"},
      {plain + R"({"path":"/a","value":"","indexes":["a"]})", "line 2: \"indexes\""},
      {listed + R"({"path":"/a","value":"","acls":["ip:::1:r"]})", "no field \"acls\""},
      {listed + R"({"path":"/a","value":"","acl":"hidden","acl":[]})", "\"acl\" comes twice"},
      {listed + R"({"path":"/a","value":"","acl":null})", "one entry or more"},
      {listed + R"({"path":"/a","value":"","acl":["ip:::1:rx"]})", "entry 1 of"},
      {listed + R"({"path":"/a","value":"","acl":["ip:::1:r","auth::r"]})", "entry 2 of"},
      {plain + "{\"path\":\"/a\",\"value\":\"1\"}\n{\"path\":\"/a\",\"value\":\"2\"}",
       "line 3: \"/a\" comes twice"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_THAT(RestoreText(text), FailsWith(Error::kInvalidArgument, message));
    EXPECT_THAT(target.Paths("/a"), IsEmpty());
  }
}

TEST_F(DumpTest, ChecksAllOfAPipeBeforeItWrites) {
  std::string text = header;
  for (int i = 0; i < 5000; ++i) text += R"({"value":"","path":"/a/)" + std::to_string(i) + "\"}\n";
  EXPECT_THAT(RestoreWith(text, RestoreOptions()), FailsWith(Error::kInvalidArgument, "truncated"));
  EXPECT_THAT(target.Paths("/a"), IsEmpty());
}

TEST_F(DumpTest, SortsItsLinesAndCarriesTheRootsValue) {
  for (const char* path : {"/b", "/a/z", "/a-b", "/"}) ASSERT_OK(source.Put(path, "1"));
  EXPECT_EQ(DumpOf(source), R"({"format":"metastore-dump","version":2,"epoch":0,"root":"/"}
{"path":"/","value":"1"}
{"path":"/a","value":""}
{"path":"/a-b","value":"1"}
{"path":"/a/z","value":"1"}
{"path":"/b","value":"1"}
{"end":true,"records":4}
)");
  ASSERT_OK(RestoreText(DumpOf(source)));
  EXPECT_EQ(ValueIn(target, "/"), "1");
  ASSERT_OK(target.Put("/", "2"));
  EXPECT_THAT(RestoreText(DumpOf(source)), FailsWith(Error::kBadVersion, "\"/\" exists"));
}

TEST_F(DumpTest, PrunesOnlyWhatTheDumpWouldHaveHad) {
  for (const char* path : {"/app/kept", "/app/logs/1"}) ASSERT_OK(source.Put(path, "1"));
  std::ostringstream out;
  DumpOptions dump;
  dump.path = "/app";
  dump.exclude = {"/app/logs/", "/app/gone/x"};
  ASSERT_OK(Dump(source.url(), out, dump, admin.options()));
  for (const char* path : {"/app/logs/2", "/app/new/deep/1", "/app/gone/x", "/app/gone/y", "/apple",
                           "/app/mine", "/app/locks"}) {
    ASSERT_OK(target.Put(path, "2"));
  }
  Store& running = AddReadyClient("app", target.url()).store();
  ASSERT_OK(running.Put("/app/locks/held", "", {.ephemeral = true}).Get());

  RestoreOptions options = Pruning();
  options.exclude = {"/app/mine"};
  std::vector<std::string> pruned;
  options.on_pruned = [&](std::string_view path) { pruned.emplace_back(path); };
  EXPECT_EQ(RestoreWith(out.str(), options).value_or(0), 2);
  EXPECT_THAT(pruned,
              ::testing::UnorderedElementsAre("/app/new", "/app/new/deep", "/app/new/deep/1",
                                              "/app/gone/y", "/app/locks"));
  EXPECT_THAT(target.Children("/app"), ElementsAre("gone", "kept", "locks", "logs", "mine"));
  EXPECT_THAT(target.Children("/app/logs"), ElementsAre("2"));
  EXPECT_EQ(ValueIn(target, "/app/locks"), "");
  EXPECT_EQ(ValueIn(target, "/apple"), "2");
}

TEST_F(DumpTest, PrunesNothingWhenItIsUnsureOfTheSubtreeOrRefused) {
  ASSERT_OK(source.Put("/a/b", "dumped"));
  for (const char* path : {"/a/b", "/a/surplus"}) ASSERT_OK(target.Put(path, "theirs"));
  const std::string dump = DumpOf(source, "/a");
  std::string edited = dump;
  edited.replace(edited.find("/a/b"), 4, "/z/b");
  RestoreOptions mistyped = Pruning();
  mistyped.exclude = {"/a/surplus/"};
  mistyped.overwrite = true;

  EXPECT_THAT(RestoreWith(dump, Pruning()), FailsWith(Error::kBadVersion, "/a/b"));
  EXPECT_THAT(RestoreWith(edited, Pruning()), FailsWith(Error::kInvalidArgument, "/z/b"));
  EXPECT_THAT(RestoreWith(dump, mistyped), FailsWith(Error::kInvalidArgument, "/a/surplus/"));
  EXPECT_THAT(RestoreWith(header + R"({"end":true,"records":0})", Pruning()),
              FailsWith(Error::kInvalidArgument, "\"root\""));
  EXPECT_EQ(ValueIn(target, "/a/surplus"), "theirs");
}

TEST_F(DumpTest, SettlesAWriteWhoseReplyIsLost) {
  for (const char* path : {"/a", "/a/b"}) ASSERT_OK(source.Put(path, "1"));
  const std::string dump = DumpOf(source);
  const Interception lost =
      cluster.Intercept(Match().To(target).Puts().Where(
                            [](const Operation& operation) { return operation.path == "/a"; }),
                        Fault::kLoseReply);
  ASSERT_OK(RestoreText(dump));
  EXPECT_GE(lost.count(), 1);
  EXPECT_EQ(ValueIn(target, "/a"), "1");
}

TEST_F(DumpTest, StopsWhenAsked) {
  ASSERT_OK(source.Put("/a", "1"));
  RestoreOptions options;
  options.should_stop = [] { return true; };
  EXPECT_EQ(ErrorOf(RestoreWith(DumpOf(source), options)), Error::kCancelled);
  EXPECT_EQ(target.Read("/a"), std::nullopt);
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

// So does this one.
TEST(DumpFormatTest, ReadsAndWritesEveryFieldOfFormatTwo) {
  using namespace internal::backup;
  std::ifstream file("tests/migration/format-2.jsonl");
  std::stringstream in;
  in << file.rdbuf();
  DumpReader reader(in);
  ASSERT_OK(reader.ReadHeader());
  std::string text = HeaderLine(reader.header());
  std::vector<DumpedRecord> records;
  for (std::size_t omissions = 0; auto record = reader.Next().value();) {
    if (omissions < reader.omissions().size())
      text += OmissionLine(reader.omissions()[omissions++]);
    text += RecordLine(records.emplace_back(*record));
  }
  EXPECT_EQ(text + TrailerLine(reader.records()), in.str());
  ASSERT_EQ(records.size(), 5);
  EXPECT_TRUE(records[1].null_value);
  EXPECT_THAT(*records[1].acl, ElementsAre(AccessEntry{"digest", "ops:aGFzaA==", AccessEntry::kAll},
                                           AccessEntry{"world", "anyone", AccessEntry::kRead}));
  EXPECT_EQ(records[4].path, "/\xFF");
}

TEST(DumpFormatTest, ReadsLinesOfEveryLengthAroundItsBuffer) {
  using namespace internal::backup;
  for (std::size_t size = 16'340; size < 16'380; ++size) {
    DumpedRecord record;
    record.path = "/a";
    record.value.assign(size, 'x');
    std::istringstream in(HeaderLine(DumpHeader()) + RecordLine(record) + TrailerLine(1));
    DumpReader reader(in);
    ASSERT_OK(reader.ReadHeader());
    EXPECT_EQ(reader.Next().value()->value.size(), size);
    EXPECT_FALSE(reader.Next().value());
  }
}

TEST(LineSorterTest, MergesWhatDoesNotFitInMemory) {
  std::vector<std::string> keys;
  std::mt19937 random(1);
  internal::backup::LineSorter sorter(20'000);
  for (int i = 0; i < 3000; ++i) {
    const std::string& key = keys.emplace_back(std::to_string(random()) + char(random()));
    ASSERT_OK(sorter.Add(key, key + '\n'));
  }
  std::ostringstream out;
  ASSERT_OK(sorter.WriteTo(out));
  std::ranges::sort(keys);
  std::string sorted;
  for (const std::string& key : keys) sorted += key + '\n';
  EXPECT_TRUE(out.str() == sorted);
}

}  // namespace
}  // namespace metastore::testing
