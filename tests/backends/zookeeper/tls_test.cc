// The shared suites on secured servers, and what is peculiar to TLS.
#include <metastore/ensemble.h>

#include <absl/strings/str_replace.h>

#include <fstream>
#include <iterator>

#include "backends/zookeeper/backend.h"
#include "backends/zookeeper/version.h"
#include "core/async.h"
#include "tests/backends/zookeeper/secured.h"
#include "tests/harness/scratch_folder.h"

namespace metastore::testing {

// A sanitizer's build and a current server each run the suites once, with both layers together.
std::vector<Subject> Subjects() {
  const auto subject = [](std::string name, const SecuredServer::Settings& settings) {
    return Subject{std::move(name), [settings]() -> absl::StatusOr<std::unique_ptr<TestServer>> {
                     return std::make_unique<SecuredServer>(settings);
                   }};
  };
  if (!METASTORE_WITH_SASL) return {subject("ZooKeeperMutualTls", {{"tls", "mutual"}})};
  if (METASTORE_SANITIZED || std::getenv("ZOOKEEPER_CLASSPATH") != nullptr) {
    return {subject("ZooKeeperMutualTlsKerberos", {{"tls", "mutual"}, {"sasl", "gssapi"}})};
  }
  return {subject("ZooKeeperMutualTls", {{"tls", "mutual"}}),
          subject("ZooKeeperKerberos", {{"sasl", "gssapi"}})};
}

namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;
using ::testing::Value;
using namespace std::chrono_literals;

std::string ContentsOf(const std::string& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

void Save(const std::string& path, const std::string& contents) { std::ofstream(path) << contents; }

// Why the store cannot serve a read just now; empty if it can.
std::string ObstacleOf(const Store& store) {
  return MessageOf(store.Get("/", {.fresh = true, .timeout = 100ms}).Get().status());
}

struct MutualTls {
  static SecuredServer::Settings Settings() { return {{"tls", "mutual"}}; }
};

class TlsTest : public SecuredTest<MutualTls> {
 protected:
  std::string File(const std::string& name) const { return folder_ / name; }

  // Uses each kind of connection: main, side, the trial of a size, and that of a server.
  void UseEveryConnection(const Credentials& credentials) {
    const Store store = OpenStore(credentials);
    const SessionId session = SessionOf(store);
    const Recorder<Event> events;
    const Subscription watch = Must(store.Watch("/", events));
    const std::string value = "telltale-value" + std::string(900'000, '.');
    Must(store.Put("/telltale-path", value));
    EXPECT_TRUE(events.Awaits({EventType::kCreated, "/telltale-path"}));
    Reconnect(store);
    EXPECT_TRUE(ValueAt(store, "/telltale-path") == value);
    EXPECT_EQ(SessionOf(store), session);
  }

  ScratchFolder folder_;
};

TEST_F(TlsTest, ACaptureShowsNothingInTheClear) {
  Credentials plain;
  plain.username = app_.username = "telltale-user";
  plain.password = app_.password = "telltale-password";
  const auto telltales = {"telltale-path", "telltale-value", "telltale-password"};

  // The same capture does see all of it without TLS.
  UseHosts(Ask("capture", {"client"}));
  UseEveryConnection(plain);
  for (const char* text : telltales) EXPECT_NE(Ask("captured", {text}), "0") << text;
  EXPECT_EQ(Ask("captured_tls"), "0");

  url_ = server_->NewUrl();
  UseHosts(Ask("capture"));
  UseEveryConnection(app_);
  for (const char* text : telltales) EXPECT_EQ(Ask("captured", {text}), "0") << text;
  EXPECT_EQ(Ask("captured_clear"), "0");
  EXPECT_GE(std::stoi(Ask("captured_tls")), 2 * 5);
}

TEST_F(TlsTest, AFourLetterCommandGoesOverTlsToo) {
  namespace zk = internal::zk;
  UseHosts(Ask("capture"));
  const std::shared_ptr<EventLoop> loop = NewEventLoop();
  zk::Endpoint endpoint;
  endpoint.address = Must(Url::Parse(url_)).hosts[0];
  endpoint.name = endpoint.address.host;
  endpoint.security = Must(zk::Security::Make(Must(zk::ToAccess(app_)), loop, Log()));
  const auto ask = [&] { return zk::AskServerVersion(loop, endpoint); };
  EXPECT_THAT(Must(internal::RunOnLoop(*loop, nullptr, ask)), StartsWith("3."));
  EXPECT_EQ(Ask("captured_clear"), "0");
}

TEST_F(TlsTest, APortWithoutTlsIsSentNothingButTheHandshake) {
  UseHosts(Ask("capture", {"client"}));
  EXPECT_THAT(Attempt(app_), FailsWith(Error::kUnauthenticated, "has no TLS"));
  EXPECT_EQ(Ask("captured_clear"), "0");
  EXPECT_NE(Ask("captured_tls"), "0");
}

TEST_F(TlsTest, APortThatTakesOnlyTlsIsNamedAndGetsNoPassword) {
  UseHosts(Ask("capture"));
  Credentials plain;
  plain.username = "app";
  plain.password = "telltale";
  EXPECT_THAT(Attempt(plain), FailsWith(Error::kUnauthenticated, "takes only TLS"));
  EXPECT_EQ(Ask("captured", {"telltale"}), "0");
}

TEST_F(TlsTest, TheUrlAloneTurnsTlsOnWithTheSystemsRoots) {
  EXPECT_EQ(Must(Url::Parse("zk://h?TLS=True")).ToString(), "zk://h:2181?tls=true");
  EXPECT_EQ(Must(Url::Parse("zk://h?tls=false")).ToString(), "zk://h:2181");
  EXPECT_EQ(ErrorOf(Url::Parse("zk://h?tls=maybe")), Error::kInvalidArgument);
  url_ += "?tls=true";
  EXPECT_THAT(Attempt(Credentials()), FailsWith(Error::kUnauthenticated, "not trusted"));
}

TEST_F(TlsTest, TheServerMustComeFromTheAuthority) {
  app_.ca_file = Ask("authority", {"other"});
  EXPECT_THAT(Attempt(app_), FailsWith(Error::kUnauthenticated, "check ca_file"));
}

TEST_F(TlsTest, TheServerMustHaveTheNameOrAddressOfTheUrl) {
  const std::string port = std::to_string(Must(Url::Parse(url_)).hosts[0].port);
  const auto attempt_as = [&](const std::string& name) {
    UseHosts(name + ':' + port);
    Options options = With(app_);
    options.backend_factory = [](BackendContext context) {
      return internal::zk::MakeBackend(std::move(context), [](const std::string& /*name*/) {
        return std::vector<std::string>{"127.0.0.1"};
      });
    };
    return Connect(url_, options).Get().status();
  };
  EXPECT_EQ(attempt_as("LocalHost."), absl::OkStatus());
  // The certificate lists the address that this name leads to, which is not enough.
  EXPECT_THAT(attempt_as("zoo.invalid"),
              FailsWith(Error::kUnauthenticated, "not for \"zoo.invalid\""));
  UseHosts(Ask("capture", {"secure", "127.0.0.2"}));
  EXPECT_THAT(Attempt(app_), FailsWith(Error::kUnauthenticated, "not for \"127.0.0.2\""));
}

TEST_F(TlsTest, OneServerWithAWrongCertificateDoesNotKeepAClientFromTheOthers) {
  UseHosts(Ask("capture", {"secure", "127.0.0.2"}) + ',' + Ask("addresses"));
  // Each store orders the servers at random.
  for (int tries = 0; tries < 40 && Ask("captured_tls") == "0"; ++tries) Must(Attempt(app_));
  EXPECT_NE(Ask("captured_tls"), "0");
}

TEST_F(TlsTest, AClientWithoutATrustedCertificateIsToldSo) {
  app_.cert_file = Ask("pem", {"stranger", "other"});
  app_.key_file = Ask("key", {"stranger"});
  EXPECT_THAT(Attempt(app_), FailsWith(Error::kUnauthenticated, "refuses the TLS certificate"));
  app_.cert_file = app_.key_file = "";
  EXPECT_THAT(Attempt(app_), FailsWith(Error::kUnauthenticated, "give cert_file and key_file"));
}

TEST_F(TlsTest, AClientWhoseCertificateHasExpiredIsToldSo) {
  app_.cert_file = Ask("expired_pem", {"app"});
  EXPECT_THAT(Attempt(app_), FailsWith(Error::kUnauthenticated, "which has expired"));
}

TEST_F(TlsTest, AFileThatCannotBeUsedIsNamed) {
  const auto attempt = [&](std::string Credentials::* field, const std::string& path) {
    Credentials credentials = app_;
    credentials.*field = path;
    absl::Status status = Attempt(credentials);
    EXPECT_THAT(MessageOf(status), Not(HasSubstr("-----")));
    return status;
  };
  constexpr Error kInvalid = Error::kInvalidArgument;
  Save(File("store.jks"), "\xfe\xed\xfe\xed");
  EXPECT_THAT(attempt(&Credentials::ca_file, File("none")), FailsWith(kInvalid, "No such file"));
  EXPECT_THAT(attempt(&Credentials::ca_file, File("")), FailsWith(kInvalid, "Is a directory"));
  EXPECT_THAT(attempt(&Credentials::ca_file, File("store.jks")), FailsWith(kInvalid, "JKS"));
  EXPECT_THAT(attempt(&Credentials::ca_file, app_.key_file), FailsWith(kInvalid, "ca_file"));
  EXPECT_THAT(attempt(&Credentials::cert_file, app_.key_file), FailsWith(kInvalid, "cert_file"));
  EXPECT_THAT(attempt(&Credentials::key_file, ""), FailsWith(kInvalid, "both"));
  EXPECT_THAT(attempt(&Credentials::key_file, Ask("key", {"bob"})),
              FailsWith(kInvalid, "not the key"));
  EXPECT_THAT(attempt(&Credentials::key_file, Ask("locked_key", {"app"})),
              FailsWith(kInvalid, "passphrase"));
}

TEST_F(TlsTest, FilesAreReadAsWindowsSavesThem) {
  const auto windows = [](const std::string& text) {
    return "\xef\xbb\xbf" + absl::StrReplaceAll(text, {{"\n", "\r\n"}});
  };
  Save(File("ca.pem"), windows(ContentsOf(app_.ca_file)));
  Save(File("both.pem"), windows(ContentsOf(app_.cert_file) + ContentsOf(app_.key_file)));
  app_.ca_file = File("ca.pem");
  app_.cert_file = app_.key_file = File("both.pem");
  EXPECT_EQ(Attempt(app_), absl::OkStatus());
}

TEST_F(TlsTest, AnAclCanNameTheSubjectOfACertificate) {
  app_.acl = "auth::cdrwa, x509:CN=bob, O=Example:r, x509:CN=eve:r";
  Must(OpenStore(app_).Put("/a", "v"));
  const auto read_as = [&](const std::string& user) {
    Options options = With(server_->CredentialsOf(user));
    options.read_only = true;
    return Outcome(Must(Open(url_, options)).Get("/a"));
  };
  EXPECT_EQ(read_as("bob"), Error::kNone);
  EXPECT_EQ(read_as("eve"), Error::kPermissionDenied);
}

TEST_F(TlsTest, ASessionTakesUpANewCertificateAndOutlastsAHalfMadeChange) {
  const Credentials bob = server_->CredentialsOf("bob");
  app_.acl = "world:anyone:cdrwa";
  Must(OpenStore(app_).Put("/open", ""));
  Credentials only_bob = bob;
  only_bob.acl = "auth::cdrwa";
  Must(OpenStore(only_bob).Put("/bobs", "v"));

  UseHosts(Ask("capture"));
  Save(File("cert"), ContentsOf(app_.cert_file));
  Save(File("key"), ContentsOf(app_.key_file));
  app_.cert_file = File("cert");
  app_.key_file = File("key");
  const Store store = OpenStore(app_);
  const SessionId session = SessionOf(store);

  Save(File("cert"), ContentsOf(bob.cert_file));
  Reconnect(store);
  EXPECT_EQ(Outcome(store.Get("/bobs")), Error::kPermissionDenied);
  Save(File("key"), ContentsOf(bob.key_file));
  Reconnect(store);
  EXPECT_EQ(ValueAt(store, "/bobs"), "v");
  EXPECT_EQ(SessionOf(store), session);
}

TEST_F(TlsTest, ASessionThatIsRefusedSaysWhyAndWaitsForABetterCertificate) {
  const std::string trusted = ContentsOf(app_.ca_file);
  Save(app_.ca_file = File("ca"), trusted);
  UseHosts(Ask("capture"));
  const Store store = OpenStore(app_);
  const SessionId session = SessionOf(store);

  Save(app_.ca_file, ContentsOf(Ask("authority", {"other"})));
  Ask("cut");
  EXPECT_TRUE(Eventually([&] { return Value(ObstacleOf(store), HasSubstr("not trusted")); }));
  Save(app_.ca_file, trusted);
  EXPECT_EQ(SessionOf(store), session);
}

// The ensemble lists only the ports that take plain connections. Here those take TLS too.
TEST(TlsEnsembleTest, AClientFollowsTheEnsembleOnlyFromAPortThatItLists) {
  SecuredServer ensemble({{"tls", "mutual"}, {"unified", "true"}}, 3);
  const std::string secure = ensemble.Ask("address", {"0", "secure"});
  const std::string listed = ensemble.Ask("address", {"0"});
  Options options;
  options.timeout = options.session_timeout = kPatience;
  Credentials& credentials = options.credentials["zk://" + secure + ',' + listed];
  credentials = ensemble.CredentialsOf("app");
  // Only a connection with this certificate may touch the records.
  credentials.acl = "auth::cdrwa";
  EXPECT_EQ(Must(ReadEnsemble(secure, options)).servers.at(0).client_address, listed);
  const Store staying = Must(Connect(secure + "/a", options));
  const Store following = Must(Connect(listed + "/a", options));
  const SessionId session = Must(following.Put("/e", "v", {.ephemeral = true})).stat.session;

  ensemble.Ask("kill", {"0"});
  EXPECT_EQ(Must(following.Get("/e", {.fresh = true})).value_or(Record()).stat.session, session);
  // After a whole round, the cause names each server that was tried.
  std::string cause;
  ASSERT_TRUE(Eventually([&] {
    cause = ObstacleOf(staying);
    return Value(cause, HasSubstr("no ZooKeeper server answers"));
  }));
  EXPECT_THAT(cause, HasSubstr(secure));
  for (const char* node : {"0", "1", "2"}) {
    EXPECT_THAT(cause, Not(HasSubstr(ensemble.Ask("address", {node}))));
  }
}

}  // namespace
}  // namespace metastore::testing
