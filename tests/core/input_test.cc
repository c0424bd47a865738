// What people type: URLs, paths, versions and credentials files.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <metastore/backend.h>
#include <metastore/store.h>

#include <array>
#include <fstream>

#include "core/credentials.h"
#include "core/json.h"
#include "core/registry.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

// The grammar is the same whichever backends are built.
class InputTest : public ::testing::Test {
 protected:
  static void SetUpTestSuite() {
    for (const auto& [name, port] : {std::pair("zk", 2181), {"etcd", 2379}}) {
      Scheme scheme;
      scheme.name = name;
      scheme.default_port = port;
      scheme.parameters = {"tls"};
      scheme.make = [](const BackendContext&) { return nullptr; };
      if (!FindScheme(name)) {
        ASSERT_TRUE(RegisterScheme(scheme).ok());
      }
    }
  }

  static std::string Parsed(std::string_view text) {
    const auto url = Url::Parse(text);
    return url.ok() ? url->ToString() : MessageOf(url.status());
  }
};

TEST_F(InputTest, UrlsWorkAsPeoplePasteThem) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"zk://h1:2181,h2:2182/a/b", "zk://h1:2181,h2:2182/a/b"},
      {" ZK:H1:2181, h2 /chroot/\r\n", "zk://h1:2181,h2:2181/chroot"},
      {"\xEF\xBB\xBFh1:2181,h2:2181/kafka", "zk://h1:2181,h2:2181/kafka"},
      {"localhost", "zk://localhost:2181"},
      {"zk:2181", "zk://zk:2181"},
      {"zk:10.0.0.1:2181", "zk://10.0.0.1:2181"},
      {"[::1]:2182,[::2]", "zk://[::1]:2182,[::2]:2181"},
      {"etcd:http://h1:2379/, http://h2/p", "etcd://h1:2379,h2:2379/p"},
      {"etcd:https://h1", "etcd://h1:2379?tls=true"},
      {"Memory://name?Scope=identity", "memory:name?scope=identity"},
      {"memory:", "memory:"},
      // BookKeeper and Pulsar.
      {"zk://h1:2181;h2:2181/ledgers", "zk://h1:2181,h2:2181/ledgers"},
      {"zk+longhierarchical://h1;h2/ledgers", "zk://h1:2181,h2:2181/ledgers"},
      {"metadata-store:zk:h1:2181;h2:2181/ledgers", "zk://h1:2181,h2:2181/ledgers"},
      {"metadataServiceUri=metadata-store:zk:zookeeper:2181", "zk://zookeeper:2181"},
      {"metadata-store:etcd:http://h1:2379", "etcd://h1:2379"},
      {"metadata-store:2181", "zk://metadata-store:2181"},
      {"metadataStoreUrl = zk\\:h1\\:2181/p\r", "zk://h1:2181/p"},
      // Kafka, Solr and HBase.
      {"zookeeper.connect=zookeeper:2181;h2:2181,/kafka", "zk://zookeeper:2181,h2:2181/kafka"},
      {"ZK_HOST=\"h1:2181,h2:2181/solr/\"", "zk://h1:2181,h2:2181/solr"},
      {"'zookeeper://h1:2181'", "zk://h1:2181"},
      {"h1,h2:2182:/hbase", "zk://h1:2182,h2:2182/hbase"},
      {"h1:2183,h2:2184:2182:/hbase", "zk://h1:2183,h2:2184/hbase"},
      {"h1:2182:/hbase", "zk://h1:2182/hbase"},
      {"hbase+zk://h1:2181/hbase", "zk://h1:2181/hbase"},
      {"0:0:0:0:0:0:0:1:2182", "zk://[0:0:0:0:0:0:0:1]:2182"},
      // etcd.
      {"http://h1:2379,http://[::1]:2379/", "etcd://h1:2379,[::1]:2379"},
      {R"(["https://h1:2379", "https://h2:2379"])", "etcd://h1:2379,h2:2379?tls=true"},
      {"ETCDCTL_ENDPOINTS=h1:12379", "etcd://h1:12379"},
      {"etcd:2379", "etcd://etcd:2379"},
      {"etcd:http://h1:2379/p,http://h2:2379/p/", "etcd://h1:2379,h2:2379/p"},
      // Paths that only look like something else.
      {"zk://h/a,b/c=d", "zk://h:2181/a,b/c=d"},
      {"zk://h1,h2:2182", "zk://h1:2181,h2:2182"},
  };
  for (const auto& [text, canonical] : cases) {
    EXPECT_EQ(Parsed(text), canonical);
    EXPECT_EQ(Parsed(canonical), canonical);
  }
}

TEST_F(InputTest, AUrlWithTwoReadingsIsRefusedWithASpellingOfEach) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"h1:2181/k,h2:2181/k", "zk://h1:2181,h2:2181/k", "zk://h1:2181//k,h2:2181/k"},
      {"zk://h1/k;h2/k", "zk://h1:2181,h2:2181/k", "zk://h1:2181//k;h2/k"},
      {"zk://h1/k,h2:2181", "zk://h1:2181,h2:2181/k", "zk://h1:2181//k,h2:2181"},
      {"zk://h/k # live", "zk://h:2181/k", "zk://h:2181//k # live"},
      {"zk://h/k\",", "zk://h:2181/k", "zk://h:2181//k\","},
      {"h1,h2:2182", "zk://h1:2181,h2:2182", "zk://h1:2182,h2:2182"},
      {"h1:2379,h2:2379", "etcd://h1:2379,h2:2379", "zk://h1:2379,h2:2379"},
      {"https://h", "etcd://h:2379?tls=true", "etcd://h:443?tls=true"},
  };
  for (const auto& [text, first, second] : cases) {
    EXPECT_EQ(ErrorOf(Url::Parse(text)), Error::kInvalidArgument) << text;
    EXPECT_THAT(Parsed(text), ::testing::EndsWith("write " + first + " or " + second));
    EXPECT_EQ(Parsed(first), first);
    EXPECT_EQ(Parsed(second), second);
  }
  EXPECT_EQ(Url::Parse("zk://h1//k,h2/k")->path, "/k,h2/k");
  EXPECT_THAT(Parsed("2001:db8::1:2181"), HasSubstr("[2001:db8::1]:2181 or [2001:db8::1:2181]"));
}

TEST_F(InputTest, CredentialsFollowAnEndpointHoweverItIsSpelled) {
  Options options;
  options.credentials["metadata-store:zk:h1:2181;h2:2181/ledgers"].username = "bookie";
  EXPECT_EQ(CredentialsFor(*Url::Parse("'h2,h1:2181:/hbase'"), options)->username, "bookie");
  EXPECT_EQ(CredentialsFor(*Url::Parse("zk://h1;h3"), options)->username, "");
}

TEST_F(InputTest, ABadUrlIsRefusedWithItsCause) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "it is empty"},
      {"redis://h:1", "unknown scheme \"redis\""},
      {"zk://", "a host is missing"},
      {"zk://a,,b", "a host is missing"},
      {"zk://h:99999", "from 1 to 65535"},
      {"zk://h:x", "from 1 to 65535"},
      {"zk://::1", "in brackets"},
      {"zk://[::1", "lacks its"},
      {"zk://a b", "not a host name"},
      {"zk://h/a//b", "two slashes"},
      {"zk+ssl://h", "unknown scheme"},
      {"etcd:https://h?tls=false", "two values"},
      {"etcd:http://h1/a,http://h2:2379/b", "different paths"},
      {"zk://h?colour=red", "no parameter \"colour\""},
      {std::string(9000, 'h'), "longer than"},
  };
  for (const auto& [text, cause] : cases) {
    EXPECT_THAT(Parsed(text), HasSubstr(cause));
    EXPECT_EQ(ErrorOf(Open(text)), Error::kInvalidArgument);
  }
  for (const char* text : {"zk://me:hunter2@h", "me:hunter2@h", "zk://h?password=hunter2"}) {
    EXPECT_THAT(Parsed(text), ::testing::AllOf(HasSubstr("bad URL"), Not(HasSubstr("hunter2"))));
  }
}

TEST_F(InputTest, PathsFollowTheStrictestStoresRule) {
  for (const char* path : {"/", "/a", "/a b/.c/...", "/größe/名前"}) {
    EXPECT_EQ(ValidatePath(path), absl::OkStatus());
  }
  for (const char* path : {"", "a", "/a/", "//", "/a//b", "/.", "/a/../b", "/a\n", "/\x7f",
                           "/\xc2\x85", "/\xff", "/\xc0\xaf", "/\xed\xa0\x80", "/😀"}) {
    EXPECT_EQ(ErrorOf(ValidatePath(path)), Error::kInvalidArgument) << Printable(path);
  }
  EXPECT_TRUE(ValidatePath("/" + std::string(kMaxPathBytes - 1, 'a')).ok());
  EXPECT_FALSE(ValidatePath("/" + std::string(kMaxPathBytes, 'a')).ok());
}

TEST_F(InputTest, VersionsSurviveAsText) {
  for (const Version version : {Version(0), Version(-7), Version(INT64_MAX, 3)}) {
    EXPECT_EQ(*Version::Parse(" " + version.ToString() + "\n"), version);
  }
  for (const char* text : {"", "x", "1:", ":1", "1.5", "-1:1", "99999999999999999999"}) {
    EXPECT_EQ(ErrorOf(Version::Parse(text)), Error::kInvalidArgument) << text;
  }
}

TEST_F(InputTest, CredentialsGoOnlyToTheHostsOfTheirEntry) {
  Options options;
  options.credentials_file = ::testing::TempDir() + "credentials-" + std::to_string(getpid());
  const auto save = [&](const std::string& text) {
    std::ofstream(options.credentials_file) << text;
  };
  const auto password = [&](const char* url) {
    const auto found = CredentialsFor(*Url::Parse(url), options);
    return found.ok() ? found->password : MessageOf(found.status());
  };
  save(
      "\xEF\xBB\xBF# ours\r\n\r\n[ZK://a, b]\r\n Password = p=1 # kept \r\n"
      "[zk://a/special]\npassword=\" spaced \"\n");
  EXPECT_EQ(password("zk://b,a/x"), "p=1 # kept");
  EXPECT_EQ(password("zk://a/special/x"), " spaced ");
  for (const char* url : {"zk://a,c", "zk://a:1", "etcd://a:2181"}) EXPECT_EQ(password(url), "");

  save("[zk://a]\npassword = rotated\n");
  EXPECT_EQ(password("zk://a"), "rotated");
  options.credentials["zk://a"].password = "in code";
  EXPECT_EQ(password("zk://a"), "in code");
  for (const char* text : {"[zk://b]\nhunter2\n", "[zk://b]\nhunter2=x\n", "\npassword=hunter2"}) {
    save(text);
    EXPECT_THAT(password("zk://b"),
                ::testing::AllOf(HasSubstr("line 2"), Not(HasSubstr("hunter2"))));
  }
  std::remove(options.credentials_file.c_str());
  EXPECT_THAT(password("zk://b"), HasSubstr("No such file"));
}

TEST_F(InputTest, StoredTextCannotForgeALineOrAnEscapeCode) {
  EXPECT_EQ(Printable("a\n\x1b[2J\xc2\x9b\xffé"), "a\\x0a\\x1b[2J\\xc2\\x9b\\xffé");
}

TEST_F(InputTest, JsonRoundTripsAndRefusesDeepNesting) {
  const std::string text = R"({"b":[1,-2.5,true,null,"\u0001é"],"a":{}})";
  EXPECT_EQ(Json::Parse(text)->Dump(), text);
  EXPECT_EQ(ErrorOf(Json::Parse(std::string(100'000, '['))), Error::kCorrupt);
  std::string flat = "[0";
  while (flat.size() < kMaxValueBytes) flat += ",0";
  EXPECT_THAT(MessageOf(Json::Parse(flat + "]").status()), HasSubstr("more than 200,000 values"));
  EXPECT_EQ(ErrorOf(Json::Parse(std::string("{}\0{", 4))), Error::kCorrupt);
}

}  // namespace
}  // namespace metastore::internal
