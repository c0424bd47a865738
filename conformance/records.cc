// The contract of Store's reads and writes.

#include <set>
#include <string>
#include <vector>

#include "conformance/fixture.h"

namespace metastore::testing {
namespace {

using ::testing::AnyOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::ElementsAreArray;
using ::testing::IsEmpty;
using ::testing::MatchesRegex;

std::int64_t NumberOf(const Written& written) {
  return std::stoll(written.path.substr(written.path.size() - 10));
}

class RecordSuite : public SuiteTest {};

TEST_P(RecordSuite, AMissingRecordIsAbsentAndChildless) {
  const Store store = OpenStore();
  const Version version = Must(store.Put("/other", "")).stat.version;

  EXPECT_FALSE(Must(store.Get("/no/such")));
  EXPECT_THAT(Must(store.Children("/no/such")), IsEmpty());
  EXPECT_EQ(Outcome(store.Delete("/no/such")), Error::kNotFound);
  EXPECT_EQ(Outcome(store.Delete("/no/such", {.if_version = version})), Error::kNotFound);
  EXPECT_EQ(Outcome(store.DeleteTree("/no/such")), Error::kNotFound);
  EXPECT_EQ(Outcome(store.Put("/no/such", "", {.if_version = version})), Error::kBadVersion);
  EXPECT_THAT(Must(store.Children("/")), ElementsAre("other"));
}

TEST_P(RecordSuite, APutReadsBackWithTheStatThatItReturned) {
  const Store store = OpenStore();
  for (const char* value : {"created", "updated"}) {
    const Written written = Must(store.Put("/a/b", value));
    const Record record = Must(store.Get("/a/b")).value();

    EXPECT_EQ(written.path, "/a/b");
    EXPECT_EQ(record.value, value);
    EXPECT_EQ(record.stat.version, written.stat.version);
    EXPECT_EQ(record.stat.revision, written.stat.revision);
    for (const Stat& stat : {written.stat, record.stat}) {
      EXPECT_FALSE(stat.ephemeral || stat.created_by_self || stat.in_this_session);
      EXPECT_EQ(stat.session, 0U);
    }
  }
}

TEST_P(RecordSuite, AWriteWhoseConditionFailsChangesNothing) {
  const Store store = OpenStore();
  const Version stale = Must(store.Put("/a", "1", {.if_absent = true})).stat.version;
  const Version current = Must(store.Put("/a", "2", {.if_version = stale})).stat.version;

  EXPECT_EQ(Outcome(store.Put("/a", "3", {.if_absent = true})), Error::kBadVersion);
  EXPECT_EQ(Outcome(store.Put("/a", "3", {.if_version = stale})), Error::kBadVersion);
  EXPECT_EQ(Outcome(store.Put("/a", "3", {.if_version = stale, .ephemeral = true})),
            Error::kBadVersion);
  EXPECT_EQ(Outcome(store.Delete("/a", {.if_version = stale})), Error::kBadVersion);

  EXPECT_EQ(ValueAt(store, "/a"), "2");
  EXPECT_EQ(Outcome(store.Delete("/a", {.if_version = current})), Error::kNone);
  EXPECT_EQ(ValueAt(store, "/a"), std::nullopt);
}

TEST_P(RecordSuite, NoVersionMatchesAMissingRecord) {
  const Store store = OpenStore();
  EXPECT_EQ(Outcome(store.Put("/a", "", {.if_version = Version(0)})), Error::kBadVersion);
  EXPECT_EQ(ValueAt(store, "/a"), std::nullopt);
}

TEST_P(RecordSuite, RevisionsRiseEvenAcrossADelete) {
  const Store store = OpenStore();
  std::int64_t last = 0;
  for (const bool ephemeral : {false, true, false}) {
    for (int i = 0; i < 2; ++i) {
      const Stat stat = Must(store.Put("/a", "same", {.ephemeral = ephemeral})).stat;
      EXPECT_GT(stat.revision, last);
      last = stat.revision;
    }
    Must(store.Delete("/a"));
  }
}

TEST_P(RecordSuite, ValuesAreAnyBytesUpToTheLimit) {
  const Store store = OpenStore();
  std::string every_byte;
  for (int byte = 0; byte < 256; ++byte) every_byte.push_back(static_cast<char>(byte));
  for (const std::string& value : {every_byte, std::string()}) {
    Must(store.Put("/a", value));
    EXPECT_EQ(ValueAt(store, "/a"), value);
  }

  const std::string longest = "/" + std::string(kMaxPathBytes - 1, 'p');
  const std::string largest(kMaxValueBytes, '\xff');
  Must(store.Put(longest, largest));
  Must(store.Put(longest, largest));
  EXPECT_EQ(Outcome(store.Put(longest, largest + "!")), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(store.Put(longest + "p", "")), Error::kInvalidArgument);
  EXPECT_TRUE(ValueAt(store, longest) == largest);
}

TEST_P(RecordSuite, MalformedPathsAreRefused) {
  const Store store = OpenStore();
  for (const char* path : {"", "a", "/a/", "/a//b", "/a/../b", "/a\n", "/\xff"}) {
    EXPECT_EQ(Outcome(store.Get(path)), Error::kInvalidArgument) << path;
    EXPECT_EQ(Outcome(store.Put(path, "")), Error::kInvalidArgument) << path;
  }
  EXPECT_THAT(Must(store.Children("/")), IsEmpty());
}

TEST_P(RecordSuite, OddNamesAreKeptAndListedInOrder) {
  const Store store = OpenStore();
  // "a b", "a-b" and "a.b" sort between "a" and "a/", and "a0" right after all of "a/".
  const std::vector<std::string> names = {" ",   "%2F", "...", ".a", "A", "\\", "a",
                                          "a b", "a-b", "a.b", "a0", "~", "é",  "世界"};
  for (const std::string& name : names) {
    Must(store.Put("/p/" + name, name));
    Must(store.Put("/p/" + name + "/below", ""));
  }

  EXPECT_THAT(Must(store.Children("/p")), ElementsAreArray(names));
  for (const std::string& name : names) {
    EXPECT_EQ(ValueAt(store, "/p/" + name), name);
    EXPECT_THAT(Must(store.Children("/p/" + name)), ElementsAre("below"));
  }
}

TEST_P(RecordSuite, ParentsAreImpliedAndOnlyDirectChildrenAreListed) {
  const Store store = OpenStore();
  Must(store.Put("/a/c/d/e", "deep"));
  Must(store.Put("/a/b", ""));
  Must(store.Put("/ab", ""));

  EXPECT_THAT(Must(store.Children("/")), ElementsAre("a", "ab"));
  EXPECT_THAT(Must(store.Children("/a")), ElementsAre("b", "c"));
  EXPECT_EQ(ValueAt(store, "/a/c").value_or(""), "");

  Must(store.Put("/a/c", "now explicit"));
  EXPECT_EQ(ValueAt(store, "/a/c"), "now explicit");
  EXPECT_EQ(ValueAt(store, "/a/c/d/e"), "deep");
}

TEST_P(RecordSuite, APathMayBeHundredsOfLevelsDeep) {
  const Store store = OpenStore();
  std::string path;
  for (int level = 0; level < 200; ++level) path += "/d";

  Must(store.Put(path, "bottom"));
  EXPECT_EQ(ValueAt(store, path), "bottom");
}

TEST_P(RecordSuite, AWideParentListsEveryChild) {
  const Store store = OpenStore();
  std::vector<std::string> names;
  std::vector<Future<Written>> puts;
  for (int i = 1000; i < 2500; ++i) {
    names.push_back(std::to_string(i));
    puts.push_back(store.Put("/wide/" + names.back() + (i % 100 == 0 ? "/implied" : ""), ""));
  }
  EXPECT_THAT(Outcomes(std::move(puts)), Each(Error::kNone));
  EXPECT_EQ(Must(store.Children("/wide")), names);
}

TEST_P(RecordSuite, ARecordWithChildrenCannotBeDeleted) {
  const Store store = OpenStore();
  Must(store.Put("/a", "parent"));
  Must(store.Put("/a/b/c", ""));

  EXPECT_EQ(Outcome(store.Delete("/a")), Error::kNotEmpty);
  EXPECT_THAT(Outcome(store.Delete("/a/b")), AnyOf(Error::kNotEmpty, Error::kNotFound));
  EXPECT_EQ(ValueAt(store, "/a"), "parent");
  EXPECT_EQ(ValueAt(store, "/a/b/c"), "");
}

TEST_P(RecordSuite, DeletingATreeSparesItsSiblings) {
  const Store store = OpenStore();
  for (const char* path : {"/a", "/a/b/c/d", "/a/e", "/a-b", "/a0", "/ab/c"}) {
    Must(store.Put(path, "x"));
  }

  Must(store.DeleteTree("/a"));
  EXPECT_THAT(Must(store.Children("/")), ElementsAre("a-b", "a0", "ab"));
  EXPECT_EQ(ValueAt(store, "/a/b/c/d"), std::nullopt);

  Must(store.DeleteTree("/"));
  EXPECT_THAT(Must(store.Children("/")), IsEmpty());
  EXPECT_EQ(Outcome(store.Put("/still-usable", "")), Error::kNone);
}

TEST_P(RecordSuite, ThePrivateRootIsHiddenAndTakesNoWrites) {
  const Store store = OpenStore();
  EXPECT_THAT(Must(store.Children("/")), IsEmpty());
  EXPECT_EQ(Outcome(store.Put("/.metastore/mine", "")), Error::kInvalidArgument);
  EXPECT_EQ(Outcome(store.DeleteTree("/.metastore")), Error::kInvalidArgument);

  Must(store.Put("/.metastore2", ""));
  EXPECT_THAT(Must(store.Children("/")), ElementsAre(".metastore2"));
}

TEST_P(RecordSuite, DataOutlivesTheStoreThatWroteIt) {
  const Store first = OpenStore();
  const Version version = Must(first.Put("/a/b", "kept")).stat.version;
  Must(first.Close());
  EXPECT_EQ(Outcome(first.Get("/a/b")), Error::kClosed);
  EXPECT_EQ(Outcome(first.Put("/a/b", "late")), Error::kClosed);

  const Record record = Must(OpenStore().Get("/a/b")).value();
  EXPECT_EQ(record.value, "kept");
  EXPECT_EQ(record.stat.version, version);
}

TEST_P(RecordSuite, AnothersWritesAppearAfterAMiss) {
  const Store reader = OpenStore();
  const Store writer = OpenStore();
  EXPECT_FALSE(Must(reader.Get("/a/b")));
  EXPECT_THAT(Must(reader.Children("/a")), IsEmpty());

  Must(writer.Put("/a/b", ""));
  EXPECT_THAT(Must(reader.Children("/a", {.fresh = true})), ElementsAre("b"));
  EXPECT_TRUE(Eventually([&] { return Must(reader.Get("/a/b")).has_value(); }));
}

TEST_P(RecordSuite, AReadOnlyStoreReadsAndRefusesWrites) {
  const Store writer = OpenStore();
  Must(writer.Put("/a", "1"));
  Options options = LongSession();
  options.read_only = true;
  const Store reader = OpenStore(options);

  EXPECT_EQ(Outcome(reader.Put("/a", "2")), Error::kReadOnly);
  EXPECT_EQ(ValueAt(reader, "/a"), "1");
}

TEST_P(RecordSuite, RacingCreatesAndDeletesHaveOneWinner) {
  const std::vector<Store> stores = {OpenStore(), OpenStore(), OpenStore()};
  std::vector<Future<Written>> creates;
  for (const Store& store : stores) creates.push_back(store.Put("/a/b", "", {.if_absent = true}));
  EXPECT_THAT(
      Outcomes(std::move(creates)),
      ::testing::UnorderedElementsAre(Error::kNone, Error::kBadVersion, Error::kBadVersion));

  std::vector<Future<void>> deletes;
  for (const Store& store : stores) deletes.push_back(store.Delete("/a/b"));
  EXPECT_THAT(Outcomes(std::move(deletes)),
              ::testing::UnorderedElementsAre(Error::kNone, Error::kNotFound, Error::kNotFound));
}

TEST_P(RecordSuite, UnconditionalPutsRacingOnAnAbsentPathAllSucceed) {
  const std::vector<Store> stores = {OpenStore(), OpenStore(), OpenStore()};
  std::vector<Future<Written>> puts;
  for (int i = 0; i < 20; ++i) {
    for (const Store& store : stores) puts.push_back(store.Put("/" + std::to_string(i) + "/a", ""));
  }
  EXPECT_THAT(Outcomes(std::move(puts)), Each(Error::kNone));
}

TEST_P(RecordSuite, RacingIncrementsLoseNothing) {
  const std::vector<Store> stores = {OpenStore(), OpenStore(), OpenStore()};
  Must(stores[0].Put("/count", "0"));
  for (int round = 0; round < 10; ++round) {
    const Record seen = Must(stores[0].Get("/count", {.fresh = true})).value();
    ASSERT_EQ(seen.value, std::to_string(round));
    std::vector<Future<Written>> puts;
    for (const Store& store : stores) {
      puts.push_back(
          store.Put("/count", std::to_string(round + 1), {.if_version = seen.stat.version}));
    }
    EXPECT_THAT(
        Outcomes(std::move(puts)),
        ::testing::UnorderedElementsAre(Error::kNone, Error::kBadVersion, Error::kBadVersion));
  }
}

TEST_P(RecordSuite, WritesToOnePathApplyInTheOrderOfTheCalls) {
  const Store store = OpenStore();
  std::vector<Future<Written>> puts;
  std::vector<Future<void>> deletes;
  for (int i = 0; i < 10; ++i) {
    puts.push_back(store.Put("/a", "", {.if_absent = true}));
    deletes.push_back(store.Delete("/a"));
  }
  puts.push_back(store.Put("/a", "last", {.if_absent = true}));

  EXPECT_THAT(Outcomes(std::move(puts)), Each(Error::kNone));
  EXPECT_THAT(Outcomes(std::move(deletes)), Each(Error::kNone));
  EXPECT_EQ(ValueAt(store, "/a"), "last");
}

TEST_P(RecordSuite, CallsThatAddUpToMoreThanOneMessageAreAllAnswered) {
  const Store store = OpenStore();
  const auto value = [](int i) { return std::string(kMaxValueBytes, static_cast<char>('a' + i)); };
  std::vector<Future<Written>> puts;
  for (int i = 0; i < 6; ++i) puts.push_back(store.Put("/" + std::to_string(i), value(i)));
  EXPECT_THAT(Outcomes(std::move(puts)), Each(Error::kNone));

  std::vector<Future<std::optional<Record>>> gets;
  for (int i = 0; i < 24; ++i) gets.push_back(store.Get("/" + std::to_string(i % 6)));
  for (int i = 0; i < 24; ++i) {
    EXPECT_TRUE(Must(std::move(gets[i])).value().value == value(i % 6)) << i;
  }
}

TEST_P(RecordSuite, SequentialPutsRiseAndKeepTheParentsValue) {
  const Store store = OpenStore();
  Must(store.Put("/q", "precious"));
  std::int64_t last = -1;
  for (const std::string prefix : {"/q/item-", "/q/", "/q/other", "/q/item-"}) {
    const Written written = Must(store.Put(prefix, "v", {.sequential = true}));
    ASSERT_THAT(written.path, MatchesRegex(prefix + "[0-9]{10}"));
    EXPECT_GT(NumberOf(written), last);
    last = NumberOf(written);
    EXPECT_EQ(ValueAt(store, written.path), "v");
    // Deleting the highest must not free its number.
    Must(store.Delete(written.path, {.if_version = written.stat.version}));
  }
  EXPECT_EQ(ValueAt(store, "/q"), "precious");

  Must(store.Put("/q", "rewritten"));
  EXPECT_GT(NumberOf(Must(store.Put("/q/", "", {.sequential = true}))), last);
}

TEST_P(RecordSuite, SequentialPutsWorkAtTheTopLevel) {
  const Store store = OpenStore();
  const Written first = Must(store.Put("/n", "", {.sequential = true}));
  const Written second = Must(store.Put("/n", "", {.sequential = true}));

  EXPECT_THAT(Must(store.Children("/")), ElementsAre(first.path.substr(1), second.path.substr(1)));
}

TEST_P(RecordSuite, RacingSequentialPutsNeverShareANumber) {
  const std::vector<Store> stores = {OpenStore(), OpenStore(), OpenStore()};
  std::vector<Future<Written>> puts;
  for (int i = 0; i < 150; ++i) {
    const PutOptions options = {.ephemeral = i % 5 == 0, .sequential = true};
    puts.push_back(stores[i % 3].Put(i % 2 == 0 ? "/new/q/a-" : "/new/q/b-", "", options));
  }
  std::set<std::int64_t> numbers;
  for (Future<Written>& put : puts) numbers.insert(NumberOf(Must(std::move(put))));

  EXPECT_EQ(numbers.size(), 150U);
  EXPECT_EQ(Must(stores[0].Children("/new/q", {.fresh = true})).size(), 150U);
}

std::vector<std::string> NamesIn(const ListPage& page) {
  std::vector<std::string> names;
  for (const Child& child : page.children) names.push_back(child.name);
  return names;
}

TEST_P(RecordSuite, AListingGivesChildrenWithTheirRecordsInSortedPages) {
  const Store store = OpenStore();
  for (const char* name : {"d", "b", "a-z", "a/below", "c"}) {
    Must(store.Put(std::string("/p/") + name, name));
  }

  const ListPage first = Must(store.List("/p", {.limit = 3}));
  ASSERT_THAT(NamesIn(first), ElementsAre("a", "a-z", "b"));
  EXPECT_EQ(first.children[0].record.value_or(Record()).value, "");
  EXPECT_EQ(first.children[2].record.value().value, "b");
  EXPECT_EQ(first.children[2].record->stat.version, Must(store.Get("/p/b"))->stat.version);
  const ListPage last = Must(store.List(first.next.value(), {.limit = 2}));
  EXPECT_THAT(NamesIn(last), ElementsAre("c", "d"));
  EXPECT_FALSE(last.next);

  EXPECT_THAT(NamesIn(Must(store.List(ListCursor("/p", "bb")))), ElementsAre("c", "d"));
  EXPECT_THAT(NamesIn(Must(store.List("/p", {.max_bytes = 7}))), ElementsAre("a", "a-z"));
  EXPECT_THAT(NamesIn(Must(store.List("/"))), ElementsAre("p"));
  EXPECT_THAT(NamesIn(Must(store.List("/absent"))), IsEmpty());
}

TEST_P(RecordSuite, DeletesBetweenPagesSkipNoOtherChild) {
  const Store store = OpenStore();
  for (const char* name : {"a", "b", "c", "d", "e", "f", "g"}) {
    Must(store.Put(std::string("/p/") + name, ""));
  }
  const ListCursor rest = Must(store.List("/p", {.limit = 2})).next.value();
  const Store other = OpenStore();
  for (const char* path : {"/p/a", "/p/b", "/p/c", "/p/e", "/p/g"}) Must(other.Delete(path));

  const ListPage page = Must(store.List(rest, {.limit = 2, .fresh = true}));

  EXPECT_THAT(NamesIn(page), ElementsAre("d", "f"));
  const ListPage last = Must(store.List(page.next.value(), {.fresh = true}));
  EXPECT_THAT(NamesIn(last), IsEmpty());
  EXPECT_FALSE(last.next);
}

// A backend need not keep times, but one that does gives them from every call.
TEST_P(RecordSuite, TimesAreAbsentOrAgreeBetweenPutsAndReads) {
  const Store store = OpenStore();
  const auto start = std::chrono::system_clock::now();
  std::vector<Future<Written>> puts;
  for (const char* path : {"/t/a", "/t/b", "/t/c"}) puts.push_back(store.Put(path, "1"));
  for (Future<Written>& put : puts) {
    const Written created = Must(std::move(put));
    const Stat first = Must(store.Get(created.path))->stat;
    const Stat changed = Must(store.Put(created.path, "2")).stat;
    const Stat second = Must(store.Get(created.path))->stat;

    EXPECT_EQ(first.modified, first.created);
    EXPECT_EQ(std::pair(created.stat.created, created.stat.modified),
              std::pair(first.created, first.modified));
    EXPECT_EQ(std::pair(changed.created, changed.modified),
              std::pair(first.created, second.modified));
    EXPECT_EQ(second.created, first.created);
    EXPECT_LT(std::chrono::abs(second.modified.value_or(start) - start), std::chrono::hours(1));
  }
}

TEST_P(RecordSuite, AStoreOpensExactlyWithTheCapabilitiesThatItReports) {
  const Store store = OpenStore();
  const StoreInfo info = Must(store.Info());
  for (const Capability capability : kAllCapabilities) {
    const bool has = info.capabilities.contains(capability);
    Options options = LongSession();
    options.required_capabilities = {capability};

    EXPECT_EQ(Must(store.Supports(capability)), has);
    EXPECT_EQ(Outcome(Connect(url(), options)), has ? Error::kNone : Error::kUnsupported);
  }
}

METASTORE_RUN_ON_EVERY_SUBJECT(RecordSuite);

}  // namespace
}  // namespace metastore::testing
