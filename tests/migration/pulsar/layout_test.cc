#include "migration/pulsar/layout.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <set>

#include "migration/pulsar/pulsar.h"

namespace metastore::internal::pulsar {
namespace {

// Each "INDEX/KEY", as Oxia stores it.
using Indexes = std::set<std::string>;

const std::string kSegment = "segment%3A%2F%2Ft%2Fn%2Fx%2F0000-ffff-0";
const std::string kFirst = "-00000000000000000001";

Indexes IndexesOf(const Placement& placement) {
  Indexes indexes;
  for (const auto& entry : placement.indexes) indexes.insert(entry.index + '/' + entry.key);
  return indexes;
}

Placement Placed(const std::string& path, const std::string& value) {
  const auto placement = PlacementOf(path, value);
  EXPECT_EQ(placement.status(), absl::OkStatus()) << path << " = " << value;
  return placement.ok() && *placement ? **placement : Placement();
}

// The file holds puts that a Pulsar 5.0.1 broker sent to Oxia, as Oxia's log recorded them, with
// the number added to each sequence key. The broker created, split, merged and converted topics,
// and committed, aborted and left open transactions with sends and both kinds of acknowledgement.
TEST(PulsarLayout, PlacesEachRecordAsABrokerOnOxiaDoes) {
  std::ifstream puts("tests/migration/pulsar/puts-5.0.1.jsonl");
  int count = 0;
  for (std::string line; std::getline(puts, line); ++count) {
    const Json put = *Json::Parse(line);
    const std::string path = *put["path"].AsString();
    Indexes expected;
    for (const auto& [name, key] : put["indexes"].members())
      expected.insert(name + '/' + *key.AsString());

    const Placement placement = Placed(path, *put["value"].AsString());
    EXPECT_EQ(placement.partition_key, put["partition_key"].AsString()) << path;
    EXPECT_EQ(IndexesOf(placement), expected) << path;
    EXPECT_FALSE(IsLeftOut(path)) << path;
  }
  EXPECT_GT(count, 70);
}

TEST(PulsarLayout, LeavesOtherRecordsToTheirPaths) {
  for (const char* path : {"/", "/txns/id/0_1", "/topics-old", "/managed-ledgers/t/n/segment/x"}) {
    EXPECT_EQ(PlacementOf(path, "anything").value(), nullptr) << path;
  }
}

TEST(PulsarLayout, CutsEachTimeToMillisecondsWithoutRounding) {
  const Placement open = Placed(
      "/txn/id/3_7",
      R"({"owner":"\"timeout\":9.0,","state":"OPEN","timeout":0.5,"createdAt":1798231505.999999999})");
  EXPECT_EQ(IndexesOf(open), (Indexes{"idx:txn-by-deadline//txn/id/00000001798231506499"}));
}

TEST(PulsarLayout, KeepsAnAbortBeforeALedgersFirstEntryInTheScannedRange) {
  const std::string folder = "/txn/segment-state/aborted/";
  const Placement mark = Placed(folder + kSegment + ":0_1", R"({"maxLedgerId":7,"maxEntryId":-1})");
  EXPECT_EQ(mark.indexes.at(0).key,
            folder + kSegment + ":00000000000000000007:00000000000000000000");
}

TEST(PulsarLayout, RefusesWhatItDoesNotKnow) {
  const std::string send = R"({"kind":"WRITE","segment":"segment://t/n/x/0000-ffff-0"})";
  const std::string event = R"({"txnId":"0_1","decision":"ABORTED"})";
  const std::vector<std::pair<std::string, std::string>> records = {
      {"/txn", "a value"},
      {"/txn/new", ""},
      {"/txn/id/0_1", ""},
      {"/txn/id/0_1", "not JSON"},
      {"/txn/id/0_1/below", ""},
      {"/txn/id/0-1", R"({"state":"OPEN","timeout":1.0,"createdAt":1.0})"},
      {"/txn/id/0_1", R"({"state":"OPEN","timeout":1.0,"createdAt":1.0,"shard":2})"},
      {"/txn/id/0_1", R"({"state":"OPEN","timeout":1000,"createdAt":1798231505822})"},
      {"/txn/id/0_1", R"({"state":"OPEN","timeout":"PT1S","createdAt":1.0})"},
      {"/txn/id/0_1", R"({"state":"OPEN","timeout":9223372036854775.807,"createdAt":1.0})"},
      {"/txn/id/0_1", R"({"state":"ABORTING","finalizedAt":1.0})"},
      {"/txn/id/0_1", R"({"state":"ABORTED"})"},
      {"/txn/op/0_1-1", send},
      {"/txn/op/0_1" + kFirst + kFirst, send},
      {"/txn/op/0_1" + kFirst, R"({"kind":"NACK","segment":"segment://t/n/x/0000-ffff-0"})"},
      {"/txn/op/0_1" + kFirst, R"({"kind":"ACK","segment":"segment://t/n/x/0000-ffff-0"})"},
      {"/txn/segment-events/" + kSegment, event},
      {"/txn/segment-events/" + kSegment + ":s" + kFirst, event},
      {"/txn/subscription-events/" + kSegment + kFirst, event},
      {"/txn/segment-state/aborted/" + kSegment, R"({"maxLedgerId":1,"maxEntryId":1})"},
      {"/txn/segment-state/aborted/" + kSegment + ":0_1", R"({"maxLedgerId":1})"},
      {"/txn/segment-state/watermark/x", R"({"ledgerId":1,"entryId":1})"},
      {"/txn/tc-seq/0", "7"},
      {"/topics/t/n", "{}"},
      {"/topics/t/n/x", "[]"},
      {"/topics/t/n/x", R"({"labels":{"a":"b"}})"},
      {"/topics/t/n/x", R"({"properties":{"a":null}})"},
      {"/topics/t/n/x", R"({"properties":{"":"b"}})"},
      {"/topics/t/n/x", R"({"properties":{"a":"\u0001"}})"},
      {"/topics/t/n/x/schemas", ""},
      {"/topics/t/n/x/segments/0/owner", "{}"},
      {"/topics/t/n/x/subscriptions/s", R"({"type":"QUEUE","properties":{}})"},
  };
  for (const auto& [path, value] : records) {
    EXPECT_EQ(ErrorOf(PlacementOf(path, value)), Error::kUnsupported) << path << " = " << value;
  }
}

TEST(PulsarLayout, LeavesOutOnlyWhatDrawsNumbers) {
  EXPECT_TRUE(IsLeftOut("/counters/producer-name/-0000000003"));
  EXPECT_TRUE(IsLeftOut("/ledgers/idgen/ID-0000000003"));
  EXPECT_TRUE(IsLeftOut("/ledgers/idgen-long/HOB-0000000001/ID-0000000003"));
  EXPECT_TRUE(IsLeftOut("/txn/op/0_1__seq_counter__"));
  EXPECT_TRUE(IsLeftOut("/txn/segment-events/" + kSegment + "__seq_counter__"));
  for (const char* path :
       {"/", "stray", "/counters/producer-name", "/counters/producer-name/mine", "/ledgers/idgen",
        "/ledgers/idgen-long/HOB-0000000001", "/app/ID-0000000003", "/app/x__seq_counter__"}) {
    EXPECT_FALSE(IsLeftOut(path)) << path;
  }
}

TEST(PulsarLayout, CountsOnlyStatisticsAndEmptyParentsAsIncidental) {
  EXPECT_TRUE(IsIncidental("/loadbalance/bundle-data/t/n/0x00000000_0xffffffff", "{}"));
  EXPECT_TRUE(IsIncidental("/topics/t/n/x/segments/0/load", "{}"));
  EXPECT_TRUE(IsIncidental("/namespace/t/n", ""));
  EXPECT_FALSE(IsIncidental("/loadbalance/resource-quota/default", "{}"));
  EXPECT_FALSE(IsIncidental("/topics/t/n/x", "{}"));
  EXPECT_FALSE(IsIncidental("/topics/t/n/x/subscriptions/segments", "{}"));
  EXPECT_FALSE(IsIncidental("/txn/id/0_1", "{}"));
  EXPECT_FALSE(IsIncidental("/ledgers/idgen", ""));
}

TEST(PulsarTarget, IsOneHostWithoutCredentials) {
  using ::testing::ElementsAre;
  using ::testing::HasSubstr;
  Options options;
  // Any scheme with hosts will do, and this one is in every build that CI makes.
  const auto blockers = [&](const char* url) { return TargetBlockers(*Url::Parse(url), options); };
  EXPECT_THAT(blockers("zk://h1/n"), ElementsAre());
  EXPECT_THAT(blockers("zk://h1,h2/n"), ElementsAre(HasSubstr("name one host")));
  options.credentials["zk://h1"].token = "secret";
  EXPECT_THAT(blockers("zk://h1/n"), ElementsAre(HasSubstr("without TLS or a token")));
}

}  // namespace
}  // namespace metastore::internal::pulsar
