// The command's pure functions. The Python tests beside this file run the program itself.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "backends/grpc/client.h"
#include "cli/arguments.h"
#include "cli/context.h"
#include "cli/progress.h"

namespace metastore::cli {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using namespace std::chrono_literals;

TEST(SplitLine, AcceptsLinesAsEditorsSaveThem) {
  EXPECT_THAT(SplitLine("\xEF\xBB\xBF  get \t/a \r"), ElementsAre("get", "/a"));
  EXPECT_THAT(SplitLine(" \r"), IsEmpty());
  EXPECT_THAT(SplitLine("  # it's a comment"), IsEmpty());
}

TEST(SplitLine, KeepsWhatIsQuotedTogether) {
  EXPECT_THAT(SplitLine(R"(" a b " '' 'x\n' 'it'"'"'s' 'it'\''s')"),
              ElementsAre(" a b ", "", "x\\n", "it's", "it's"));
}

TEST(SplitLine, ReadsEscapesInsideDoubleQuotes) {
  EXPECT_THAT(SplitLine(R"("\"\\\n\t\xff\x00" "\d\xZZ\x4")"),
              ElementsAre(std::string("\"\\\n\t\xff\0", 6), R"(\d\xZZ\x4)"));
}

TEST(SplitLine, LeavesAnUnquotedWordAsItStands) {
  EXPECT_THAT(SplitLine(R"({"a":1} it's C:\dir #1)"),
              ElementsAre(R"({"a":1})", "it's", R"(C:\dir)", "#1"));
}

TEST(SplitLine, RefusesAnOpenQuotation) {
  for (const char* line : {"put /a 'x", "put /a \"x", R"(put /a "x\")", R"(put /a "x\)"}) {
    EXPECT_THROW(SplitLine(line), Failure) << line;
  }
}

TEST(ParseDuration, ReadsWhatPeopleType) {
  EXPECT_EQ(ParseDuration("500ms"), 500ms);
  EXPECT_EQ(ParseDuration(" 1.5 S "), 1500ms);
  EXPECT_EQ(ParseDuration("2m"), 2min);
  EXPECT_EQ(ParseDuration("0"), 0s);
}

TEST(ParseDuration, RefusesTheAmbiguousAndTheAbsurd) {
  for (const char* text : {"", "30", "s", "-1s", "1e3s", "nans", "infs", "9999999h", "1m30"}) {
    EXPECT_EQ(ParseDuration(text), std::nullopt) << text;
  }
}

TEST(ParseArguments, TakesGlobalOptionsAnywhere) {
  const Arguments parsed = ParseArguments(SplitLine("--json config --store=a:1 set /c k -5 -v"));
  EXPECT_EQ(parsed.command->name, "config set");
  EXPECT_THAT(parsed.operands, ElementsAre("/c", "k", "-5"));
  EXPECT_EQ(parsed.Text("store"), "a:1");
  EXPECT_TRUE(parsed.Has("json") && parsed.Has("verbose"));
}

TEST(ParseArguments, LeavesAllAfterTwoDashesToTheProgram) {
  const Arguments parsed = ParseArguments(SplitLine("lock /l -- ls --json -- -h"));
  EXPECT_THAT(parsed.operands, ElementsAre("/l", "ls", "--json", "--", "-h"));
  EXPECT_THAT(parsed.options, IsEmpty());
}

TEST(Commands, EachHasExamplesThatParseAsIt) {
  for (const Command& command : Commands()) {
    EXPECT_FALSE(command.examples.empty()) << command.name;
    for (const std::string_view example : command.examples) {
      const std::string_view before_redirection = example.substr(0, example.find_first_of("<>|"));
      EXPECT_EQ(ParseArguments(SplitLine(before_redirection)).command, &command) << example;
    }
  }
}

// Nothing connects here, so that a broken guard cannot reach a developer's own server.
TEST(Context, GivesDrasticCommandsOnlyAStoreThatWasNamed) {
  const Arguments bare = ParseArguments(SplitLine("rm -r /"));
  unsetenv("METASTORE_URL");
  EXPECT_THROW(Context(bare, nullptr).NamedUrl("rm -r"), Failure);

  setenv("METASTORE_URL", "memory:variable", 1);
  EXPECT_EQ(Context(bare, nullptr).NamedUrl("rm -r"), "memory:variable");
  const Arguments named = ParseArguments(SplitLine("rm -r / --store memory:option"));
  EXPECT_EQ(Context(named, nullptr).NamedUrl("rm -r"), "memory:option");
}

TEST(DescribeProgress, GivesRateAndTimeLeft) {
  EXPECT_EQ(DescribeProgress("copying", 250, 1000, 2s, true),
            "copying [####------------] 250/1,000 records, 125/s, 6s left");
  EXPECT_EQ(DescribeProgress("copying", 10, 1000, 1s, false),
            "copying 10/1,000 records, 10/s, 1m39s left");
}

TEST(DescribeProgress, ClaimsOnlyWhatIsKnown) {
  EXPECT_EQ(DescribeProgress("pausing", 0, 0, 1s, true), "pausing");
  EXPECT_EQ(DescribeProgress("catching up", 50, 0, 9s, true), "catching up 50 records");
  EXPECT_EQ(DescribeProgress("dumping", 50, 0, 1s, true), "dumping 50 records, 50/s");
  EXPECT_EQ(DescribeProgress("copying", 12, 10, 0s, true),
            "copying [################] 12/12 records");
}

#ifdef METASTORE_WITH_SERVER
// `serve` warns of any address that this does not accept.
TEST(IsLoopback, AcceptsOnlyWhatOtherHostsCannotReach) {
  for (const char* address : {"127.0.0.1:6648", "127.1.2.3:0", "LOCALHOST:1", "[::1]:6648"}) {
    EXPECT_TRUE(internal::rpc::IsLoopback(address)) << address;
  }
  for (const char* address : {"0.0.0.0:1", "[::]:1", "192.0.2.1:1", "127.0.0.1.example.com:1"}) {
    EXPECT_FALSE(internal::rpc::IsLoopback(address)) << address;
  }
}
#endif

}  // namespace
}  // namespace metastore::cli
