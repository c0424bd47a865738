#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>

#include "conformance/fixture.h"
#include "tests/harness/scratch_folder.h"

namespace metastore::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class RocksDbServer : public TestServer {
 public:
  std::string NewUrl() override { return "rocksdb:" + (scratch_ / std::to_string(++stores_)); }

 private:
  ScratchFolder scratch_;
  int stores_ = 0;
};

class FolderTest : public ::testing::Test {
 protected:
  // Why the folder cannot be opened, which must be of this kind.
  std::string Refusal(Error kind) const {
    const absl::Status status = Connect(url).Get().status();
    EXPECT_EQ(ErrorOf(status), kind) << status;
    return MessageOf(status);
  }

  ScratchFolder scratch;
  const std::string folder = scratch / "data";
  const std::string url = "rocksdb:" + folder;
};

TEST_F(FolderTest, VersionsRevisionsAndSequencesGoOnAfterAReopening) {
  Written kept, deleted, numbered;
  {
    const Store store = Must(Connect(url));
    Must(store.Put("/kept", "old"));
    kept = Must(store.Put("/kept", "new"));
    numbered = Must(store.Put("/queue/n-", "", {.sequential = true}));
    deleted = Must(store.Put("/deleted", ""));
    Must(store.Delete(numbered.path));
    Must(store.Delete("/deleted"));
  }

  const Store store = Must(Connect(url));
  EXPECT_EQ(ValueAt(store, "/kept"), "new");
  EXPECT_EQ(ValueAt(store, "/deleted"), std::nullopt);
  EXPECT_EQ(Outcome(store.Put("/kept", "", {.if_version = kept.stat.version})), Error::kNone);
  EXPECT_GT(Must(store.Put("/deleted", "")).stat.revision, deleted.stat.revision);
  EXPECT_GT(Must(store.Put("/queue/n-", "", {.sequential = true})).path, numbered.path);
}

TEST_F(FolderTest, AfterACrashAcknowledgedWritesAreThereAndEphemeralsAreGone) {
  const Store running = Must(Connect("rocksdb:" + (scratch / "running")));
  Must(running.Put("/lock", "holder", {.ephemeral = true}));
  Must(running.Put("/record", "value"));
  // These are the files that a crash would leave now.
  fs::copy(scratch / "running", folder, fs::copy_options::recursive);

  const Store store = Must(Connect(url));
  EXPECT_EQ(ValueAt(store, "/record"), "value");
  EXPECT_EQ(ValueAt(store, "/lock"), std::nullopt);
}

TEST_F(FolderTest, AFolderInUseIsRefusedAndOpensOnceItIsFree) {
  Must(Must(Connect(url)).Put("/a", "1"));
  const int other_process = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  ASSERT_EQ(flock(other_process, LOCK_EX | LOCK_NB), 0) << "closing did not free the folder";

  EXPECT_THAT(Refusal(Error::kInvalidArgument), AllOf(HasSubstr(folder), HasSubstr("in use")));
  close(other_process);
  EXPECT_EQ(ValueAt(Must(Connect(url)), "/a"), "1");
}

TEST_F(FolderTest, StoresOfOneProcessShareAFolderHoweverTheySpellIt) {
  const Store first = Must(Connect(url + "/"));
  fs::create_directory_symlink(folder, scratch / "link");
  const Store second = Must(Connect("rocksdb:" + (scratch / "./link")));

  Must(first.Put("/a", "1", {.ephemeral = true}));
  EXPECT_EQ(ValueAt(second, "/a"), "1");
}

TEST_F(FolderTest, AStoreThatWantsSyncsDoesNotJoinOneWithout) {
  const Store unsynced = Must(Connect(url + "?sync=false"));
  EXPECT_THAT(Refusal(Error::kInvalidArgument), HasSubstr("sync=false"));
}

TEST_F(FolderTest, SomebodyElsesFolderIsLeftUntouched) {
  fs::create_directory(folder);
  std::ofstream(folder + "/thesis.tex") << "precious";

  EXPECT_THAT(Refusal(Error::kInvalidArgument), HasSubstr("not a metastore's"));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

TEST_F(FolderTest, AFileIsNoFolder) {
  std::ofstream(folder) << "precious";
  EXPECT_THAT(Refusal(Error::kInvalidArgument), HasSubstr(folder));
}

TEST_F(FolderTest, MalformedUrlsAreRefused) {
  EXPECT_EQ(ErrorOf(Open("rocksdb:")), Error::kInvalidArgument);
  EXPECT_EQ(ErrorOf(Open(url + "?sync=sometimes")), Error::kInvalidArgument);
}

TEST_F(FolderTest, ALaterFormatIsRefused) {
  Must(Connect(url));
  std::ofstream(folder + "/METASTORE") << "metastore format 2\n";
  EXPECT_THAT(Refusal(Error::kUnsupported), HasSubstr("format 2"));
}

TEST_F(FolderTest, ALostDatabaseIsNotTakenForAnEmptyStore) {
  Must(Connect(url));
  fs::remove_all(folder + "/db");
  EXPECT_THAT(Refusal(Error::kCorrupt), HasSubstr("damaged"));
}

TEST_F(FolderTest, DamageInTheMiddleOfTheLogIsReportedAndNotSkipped) {
  {
    const Store store = Must(Connect(url));
    for (int i = 0; i < 10; ++i) Must(store.Put("/" + std::to_string(i), std::string(20'000, 'x')));
  }
  for (const auto& file : fs::directory_iterator(folder + "/db")) {
    if (file.path().extension() != ".log") continue;
    std::fstream(file.path()).seekp(50'000) << "damage";
  }
  EXPECT_THAT(Refusal(Error::kCorrupt), HasSubstr("damaged"));
}

TEST_F(FolderTest, ACreationThatWasCutShortIsDoneAgain) {
  fs::create_directories(folder + "/db");
  std::ofstream(folder + "/METASTORE").flush();
  Must(Must(Connect(url)).Put("/a", "1"));
  EXPECT_EQ(ValueAt(Must(Connect(url)), "/a"), "1");
}

TEST_F(FolderTest, AReaderMakesNoFolderAndSeesTheOneThatAWriterMakes) {
  Options options;
  options.read_only = true;
  const Store reader = Must(Connect(url, options));
  EXPECT_THAT(Must(reader.Children("/")), IsEmpty());
  EXPECT_FALSE(fs::exists(folder));

  const Store writer = Must(Connect(url));
  Must(writer.Put("/a", "1"));
  EXPECT_EQ(ValueAt(reader, "/a"), "1");
}

TEST_F(FolderTest, AWriteThatTheDiskRefusesIsNeverAcknowledgedAndTheStoreRecovers) {
  const Store store = Must(Connect(url));
  Must(store.Put("/before", "1"));

  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit small{500'000, usual.rlim_max};
  const auto handler = signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  EXPECT_EQ(Outcome(store.Put("/large", std::string(900'000, 'x'))), Error::kOutcomeUnknown);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &usual), 0);
  signal(SIGXFSZ, handler);

  EXPECT_EQ(ValueAt(store, "/large"), std::nullopt);
  EXPECT_EQ(ValueAt(store, "/before"), "1");
  EXPECT_EQ(Outcome(store.Put("/after", "2")), Error::kNone);
}

// Release 0.1 wrote this folder, and was killed. Never write it anew: add one for each new format.
TEST_F(FolderTest, AFolderOfTheFirstFormatStillOpens) {
  fs::copy(FIXTURE_FOLDER, folder, fs::copy_options::recursive);
  const Store store = Must(Connect(url));

  EXPECT_THAT(Must(store.Children("/")), ElementsAre("config", "queue", "served"));
  const std::optional<Record> record = Must(store.Get("/config/colour"));
  ASSERT_TRUE(record);
  EXPECT_EQ(record->value, "green");
  EXPECT_EQ(record->stat.version, Version(1));
  EXPECT_EQ(ValueAt(store, "/served"), "through the server");
  EXPECT_EQ(Must(store.Put("/queue/n-", "", {.sequential = true})).path, "/queue/n-0000000002");
}

}  // namespace

std::vector<Subject> Subjects() {
  return {{"RocksDb", [] { return std::make_unique<RocksDbServer>(); }}};
}

}  // namespace metastore::testing
