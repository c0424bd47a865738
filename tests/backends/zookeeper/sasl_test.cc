// Logins by Kerberos, against a real KDC, and by DIGEST-MD5.
#include <metastore/resource_lock.h>

#include <deque>
#include <future>

#include "admin/evict.h"
#include "backends/zookeeper/login.h"
#include "tests/backends/zookeeper/secured.h"

namespace metastore::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using namespace std::chrono_literals;

struct Kerberos {
  static SecuredServer::Settings Settings() { return {{"sasl", "gssapi"}}; }
};

class KerberosTest : public SecuredTest<Kerberos> {
 protected:
  void TearDown() override {
    Ask("on_kdc", {"thaw"});
    Ask("on_kdc", {"restart"});
  }
};

TEST_F(KerberosTest, RecordsAdmitOnlyTheirPrincipalUnlessTheAclSaysMore) {
  Must(OpenStore(app_).Put("/private", "v"));
  app_.acl = "auth::cdrwa,sasl:bob@METASTORE.TEST:r";
  Must(OpenStore(app_).Put("/shared", "v"));

  Options bob = With(server_->CredentialsOf("bob"));
  bob.read_only = true;
  const Store store = Must(Connect(url_, bob));
  EXPECT_EQ(Outcome(store.Get("/private")), Error::kPermissionDenied);
  EXPECT_EQ(ValueAt(store, "/shared"), "v");
}

TEST_F(KerberosTest, AnOperatorsRecordsInheritTheServicesAcl) {
  app_.acl = "auth::cdrwa,sasl:ops@METASTORE.TEST:cdrwa";
  const Store service = OpenStore(app_);
  Options ops = With(server_->CredentialsOf("ops"));
  ops.inherit_acls = InheritAcls::kAlways;
  Must(Must(Connect(url_, ops)).Put("/a/b", "v"));
  EXPECT_EQ(ValueAt(service, "/a/b"), "v");
}

TEST_F(KerberosTest, WithoutAKeytabTheTicketsOfKinitAreUsed) {
  Credentials cached;
  cached.sasl = " Kerberos ";
  EXPECT_THAT(Attempt(cached), FailsWith(Error::kUnauthenticated, "kinit"));
  Ask("on_kdc", {"kinit", "app"});
  Must(OpenStore(cached).Put("/a", "v"));
  EXPECT_EQ(ValueAt(OpenStore(app_), "/a"), "v");
  cached.principal = "bob";
  EXPECT_THAT(Attempt(cached), FailsWith(Error::kUnauthenticated, "kinit"));
}

TEST_F(KerberosTest, EachWrongCredentialIsNamedAtOnce) {
  const auto attempt = [&](std::string Credentials::* field, const std::string& value) {
    Credentials credentials = app_;
    credentials.*field = value;
    return Attempt(credentials);
  };
  constexpr Error kRefused = Error::kUnauthenticated;
  constexpr Error kInvalid = Error::kInvalidArgument;
  EXPECT_THAT(Attempt(Credentials()), FailsWith(kRefused, "keytab_file"));
  EXPECT_THAT(attempt(&Credentials::keytab_file, app_.keytab_file + ".none"),
              FailsWith(kInvalid, "keytab_file"));
  EXPECT_THAT(attempt(&Credentials::keytab_file, Ask("credentials")),
              FailsWith(kInvalid, "keytab_file"));
  EXPECT_THAT(attempt(&Credentials::principal, "nobody"), FailsWith(kRefused, "nobody"));
  EXPECT_THAT(attempt(&Credentials::service_principal, "kafka"),
              FailsWith(kRefused, "kafka/127.0.0.1"));
  EXPECT_THAT(attempt(&Credentials::password, "secret"),
              FailsWith(kInvalid, "no username or password"));

  // The KDC knows this service, but the server has no key for it.
  Ask("on_kdc", {"keytab", "zookeeper/other"});
  EXPECT_THAT(attempt(&Credentials::service_principal, "zookeeper/other"),
              FailsWith(kRefused, "refused the SASL login"));
  EXPECT_EQ(attempt(&Credentials::service_principal, "zookeeper/_HOST"), absl::OkStatus());

  const Credentials outdated = server_->CredentialsOf("outdated");
  Ask("on_kdc", {"administer", "cpw", "-randkey", "outdated"});
  EXPECT_THAT(Attempt(outdated), FailsWith(kRefused, "cannot log in with keytab_file"));
}

TEST_F(KerberosTest, ASessionGetsNewTicketsAndTakesUpANewKeytab) {
  const Credentials brief = server_->CredentialsOf("brief");
  Ask("on_kdc", {"administer", "modprinc", "-maxlife", "12s", "brief"});
  UseHosts(Ask("capture"));
  const Store store = OpenStore(brief);
  const SessionId session = SessionOf(store);

  Ask("on_kdc", {"rekey", "brief"});
  const std::string logins = Ask("on_kdc", {"logins", "brief"});
  EXPECT_TRUE(Eventually([&] {
    Reconnect(store);
    return Ask("on_kdc", {"logins", "brief"}) != logins;
  }));
  EXPECT_EQ(SessionOf(store), session);
}

TEST_F(KerberosTest, ASessionWithTicketsDoesWithoutTheKdcAndANewOneWaitsForIt) {
  UseHosts(Ask("capture"));
  const Store store = OpenStore(app_);
  const SessionId session = SessionOf(store);
  Ask("on_kdc", {"kill"});
  Reconnect(store);
  EXPECT_EQ(SessionOf(store), session);

  EXPECT_THAT(Attempt(app_, 2s), FailsWith(Error::kUnavailable, "KDC"));
  Future<Store> waiting = Connect(url_, With(app_));
  Ask("on_kdc", {"restart"});
  Must(std::move(waiting));
}

TEST_F(KerberosTest, AKdcThatHangsHoldsUpNeitherTheLoopNorAClose) {
  Options options = With(app_);
  options.loop = NewEventLoop();
  const Store store = Must(Connect(url_, options));
  Ask("on_kdc", {"freeze"});

  Options impatient = options;
  impatient.timeout = 1s;
  Future<Store> stuck = Connect(url_, impatient);
  for (int i = 0; i < 10'000 && !stuck.ready(); ++i) Must(store.Put("/a", "v"));
  ASSERT_TRUE(stuck.WaitFor(10s));
  EXPECT_THAT(stuck.Get().status(), FailsWith(Error::kUnavailable, ""));
}

TEST_F(KerberosTest, ALoginWithATicketDoesNotWaitForAnotherThatNeedsTheKdc) {
  namespace zk = internal::zk;
  const std::shared_ptr<EventLoop> loop = NewEventLoop();
  zk::Access access;
  access.sasl.emplace();
  access.sasl->kerberos = true;
  access.sasl->keytab_file = app_.keytab_file;
  zk::Endpoint endpoint;
  endpoint.security = Must(zk::Security::Make(access, loop, Log()));

  // A login makes its first token without a connection.
  std::deque<zk::Login> logins;
  const auto prepare = [&](const std::string& host) {
    const auto prepared = std::make_shared<std::promise<bool>>();
    std::future<bool> outcome = prepared->get_future();
    loop->Post([&, host, prepared] {
      zk::Login::Handlers handlers;
      handlers.on_prepared = [prepared] { prepared->set_value(true); };
      handlers.on_failure = [prepared](const absl::Status&) { prepared->set_value(false); };
      endpoint.name = host;
      logins.emplace_back(endpoint, std::move(handlers));
    });
    return outcome;
  };
  EXPECT_TRUE(prepare("127.0.0.1").get());
  Ask("on_kdc", {"freeze"});
  const std::future<bool> fetching = prepare("other");
  std::future<bool> cached = prepare("127.0.0.1");
  EXPECT_TRUE(cached.wait_for(10s) == std::future_status::ready && cached.get());
  EXPECT_EQ(fetching.wait_for(0s), std::future_status::timeout);

  std::promise<void> stopped;
  loop->Post([&] {
    logins.clear();
    stopped.set_value();
  });
  stopped.get_future().wait();
}

TEST_F(KerberosTest, AHolderCanReadTheRequestOfAnOperatorWhoseAclLeavesItOut) {
  app_.acl = "auth::cdrwa,sasl:ops@METASTORE.TEST:cdrwa";
  const LockManager locks(OpenStore(app_));
  const ResourceLock lock = Must(locks.Acquire("/lock", "app"));
  Credentials ops = server_->CredentialsOf("ops");
  ops.acl = "auth::cdrwa";
  const Store store = OpenStore(ops);
  EXPECT_EQ(internal::Evict(store, "/lock", 15s).Get().status(), absl::OkStatus());
  EXPECT_EQ(lock.state(), LockState::kLost);
}

TEST(EvictionAclTest, AListThatCannotBeCopiedNeedsAnAclThatAdmitsItsUsers) {
  SecuredServer server({});
  const std::string url = server.NewUrl();
  const auto open = [&](const std::string& user, const std::string& acl) {
    Options options;
    options.timeout = kPatience;
    options.credentials[url].username = user;
    options.credentials[url].password = "secret";
    options.credentials[url].acl = acl;
    return Must(Connect(url, options));
  };
  const LockManager locks(open("app", "auth::cdrwa,world:anyone:cdrw"));
  const ResourceLock lock = Must(locks.Acquire("/lock", "app"));
  const Store narrow = open("ops", "auth::cdrwa");
  ASSERT_EQ(Outcome(internal::Evict(narrow, "/lock", 1s)), Error::kPermissionDenied);
  EXPECT_EQ(lock.state(), LockState::kHeld);
  const Store wide = open("ops", "auth::cdrwa,world:anyone:r");
  Must(internal::Evict(wide, "/lock", kPatience));
  EXPECT_EQ(lock.state(), LockState::kLost);
}

// Whether a worker ran a job. Otherwise it failed it.
bool RunsAJob() {
  static const auto& loop = *new std::shared_ptr<EventLoop>(NewEventLoop());
  const auto ran = std::make_shared<std::promise<bool>>();
  std::future<bool> outcome = ran->get_future();
  std::make_shared<internal::zk::Worker>(loop)->Run(
      ran, [] { return absl::OkStatus(); },
      [ran](const absl::Status& status) { ran->set_value(status.ok()); });
  return outcome.get();
}

TEST(WorkerDeathTest, NoJobStartsOnceTheProcessExits) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto exit_with_a_late_job = [] {
    // Handlers run in reverse order, so this one follows the worker's.
    std::atexit([] { std::_Exit(RunsAJob() ? 1 : 0); });
    if (!RunsAJob()) std::_Exit(2);
    std::exit(3);
  };
  EXPECT_EXIT(exit_with_a_late_job(), ::testing::ExitedWithCode(0), "");
}

struct DigestOverTls {
  static SecuredServer::Settings Settings() { return {{"sasl", "digest-md5"}, {"tls", "server"}}; }
};
using DigestMd5Test = SecuredTest<DigestOverTls>;

TEST_F(DigestMd5Test, EachConnectionOfASessionLogsIn) {
  UseHosts(Ask("capture"));
  app_.sasl = "Digest_MD5";
  const Store store = OpenStore(app_);
  const SessionId session = SessionOf(store);
  Reconnect(store);
  const Recorder<Event> events;
  const Subscription watch = Must(store.Watch("/", events));
  Must(store.Put("/a", "v"));
  EXPECT_TRUE(events.Awaits({EventType::kCreated, "/a"}));
  EXPECT_EQ(SessionOf(store), session);
  EXPECT_EQ(Ask("captured_clear"), "0");
}

TEST_F(DigestMd5Test, AWrongPasswordOrUserIsNamedAtOnceAndNotRepeated) {
  app_.password = "telltale";
  const absl::Status refusal = Attempt(app_);
  EXPECT_THAT(refusal, FailsWith(Error::kUnauthenticated, "password"));
  EXPECT_THAT(MessageOf(refusal), Not(HasSubstr("telltale")));
  app_.username = "nobody";
  EXPECT_THAT(Attempt(app_), FailsWith(Error::kUnauthenticated, "refused the SASL login"));
}

TEST(SaslTest, AServerWithoutSaslIsNotTakenToHaveLoggedTheClientIn) {
  SecuredServer server({});
  const std::string url = server.NewUrl();
  Options options;
  options.timeout = kPatience;
  options.credentials[url].sasl = "DIGEST-MD5";
  options.credentials[url].username = "app";
  options.credentials[url].password = "secret";
  EXPECT_THAT(Connect(url, options).Get().status(), FailsWith(Error::kUnauthenticated, "JAAS"));
}

}  // namespace
}  // namespace metastore::testing
