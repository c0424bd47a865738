// Passwords, roles and TLS on etcd.

#include <metastore/transaction.h>

#include <map>
#include <string>
#include <vector>

#include "conformance/bare_session.h"
#include "tests/harness/launched_server.h"

namespace metastore::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class EtcdCredentialsTest : public ::testing::Test {
 protected:
  void Start(const std::map<std::string, std::string>& settings = {}) {
    server = Must(LaunchedServer::Start("etcd", 1, settings));
    url = "etcd://" + server->Address() + "/app";
  }

  void StartWithPasswords() {
    Start();
    Must(server->Call("add_user", {"app", "secret", "readwrite", "/app/"}));
    Must(server->Call("require_passwords"));
  }

  void Grant(const char* role, const char* prefix) {
    Must(server->Call("etcdctl",
                      {"role", "grant-permission", role, "readwrite", prefix, "--prefix"}));
  }

  Options With(const Credentials& credentials) const {
    Options options;
    options.timeout = kPatience;
    options.credentials["etcd://" + server->Address()] = credentials;
    return options;
  }

  static Credentials Login(const char* username, const char* password) {
    Credentials credentials;
    credentials.username = username;
    credentials.password = password;
    return credentials;
  }

  Credentials Tls(const char* authority, const char* client = nullptr) const {
    Credentials credentials;
    credentials.ca_file = Must(server->Call("pem", {authority}));
    if (client) {
      credentials.cert_file = Must(server->Call("pem", {client}));
      credentials.key_file = Must(server->Call("key", {client}));
    }
    return credentials;
  }

  // A store that waited for its deadline instead would give kUnavailable.
  absl::Status Attempt(const Credentials& credentials) const {
    const auto store = Connect(url, With(credentials)).Get();
    return store.ok() ? store->Put("/a", "").Get().status() : store.status();
  }

  std::unique_ptr<LaunchedServer> server;
  std::string url;
};

TEST_F(EtcdCredentialsTest, OnlyTheRightPasswordGetsIn) {
  StartWithPasswords();

  EXPECT_EQ(Attempt(Login("app", "secret")), absl::OkStatus());
  for (const Credentials& wrong :
       {Login("app", "guess"), Login("nobody", "secret"), Credentials()}) {
    const absl::Status refusal = Attempt(wrong);
    EXPECT_EQ(ErrorOf(refusal), Error::kUnauthenticated);
    EXPECT_THAT(MessageOf(refusal), HasSubstr("password"));
  }

  Credentials token;
  token.token = "bearer";
  EXPECT_EQ(ErrorOf(Attempt(token)), Error::kInvalidArgument);
  EXPECT_EQ(ErrorOf(Attempt(Login("app", ""))), Error::kInvalidArgument);
  url += "-of-another";
  EXPECT_EQ(ErrorOf(Attempt(Login("app", "secret"))), Error::kPermissionDenied);
}

TEST_F(EtcdCredentialsTest, ARoleLimitsEachWriteOfABatch) {
  StartWithPasswords();
  Must(server->Call("add_user", {"narrow", "secret", "read", "/app/"}));
  for (const char* prefix : {"/app/.metastore/", "/app/mine/"}) Grant("narrow", prefix);
  BareSession(url, With(Login("app", "secret"))).Put("/theirs/kept");
  BareSession session(url, With(Login("narrow", "secret")));
  Write sequential = Write::Put("/theirs/", "");
  sequential.sequential = true;

  EXPECT_THAT(session.Apply({Write::Put("/theirs/a", ""), Write::Put("/mine/a", ""),
                             Write::Delete("/theirs/kept"), sequential}),
              ElementsAre(Error::kPermissionDenied, Error::kNone, Error::kPermissionDenied,
                          Error::kPermissionDenied));
  EXPECT_THAT(Must(session.Call(&Backend::Children, "/theirs", true)), ElementsAre("kept"));
}

TEST_F(EtcdCredentialsTest, ARoleLimitsEachOperationOfATransaction) {
  StartWithPasswords();
  Must(server->Call("add_user", {"narrow", "secret", "read", "/app/"}));
  for (const char* prefix : {"/app/.metastore/", "/app/mine/"}) Grant("narrow", prefix);
  const Store owner = Must(Connect(url, With(Login("app", "secret"))));
  Must(owner.Put("/theirs/kept", ""));
  const Store store = Must(Connect(url, With(Login("narrow", "secret"))));

  Must(store.Commit(Transaction().Put("/mine/a", "1").Put("/mine/", "", {.sequential = true})));
  const auto own = [] { return Transaction().Check("/theirs/kept").Put("/mine/a", "2"); };
  for (const Transaction& transaction :
       {own().Put("/theirs/a", ""), own().Delete("/theirs/kept")}) {
    const absl::Status status = store.Commit(transaction).Get().status();
    EXPECT_EQ(ErrorOf(status), Error::kPermissionDenied) << status;
    EXPECT_EQ(FailedOperation(status), 2) << status;
  }
  EXPECT_EQ(ValueAt(owner, "/mine/a"), "1");
  EXPECT_THAT(Must(owner.Children("/theirs")), ElementsAre("kept"));
}

TEST_F(EtcdCredentialsTest, AStaleTokenIsRenewedWithinTheSession) {
  StartWithPasswords();
  BareSession session(url, With(Login("app", "secret")));
  Must(session.Call(&Backend::Watch, "/a"));

  // Setting a password, even to what it was, ends the user's tokens.
  Must(server->Call("change_password", {"app", "secret"}));
  Must(session.Call(&Backend::Watch, "/b"));
  Must(server->Call("change_password", {"app", "secret"}));
  session.Put("/a");
  session.Put("/b");

  EXPECT_TRUE(session.events().Awaits({EventType::kCreated, "/a"}));
  EXPECT_TRUE(session.events().Awaits({EventType::kCreated, "/b"}));
  EXPECT_EQ(Outcome(session.Call(&Backend::Heartbeat)), Error::kNone);

  Must(server->Call("change_password", {"app", "rotated"}));
  EXPECT_EQ(Outcome(session.Call(&Backend::Heartbeat)), Error::kSessionLost);
}

TEST_F(EtcdCredentialsTest, AWatchOutsideTheRoleIsRefusedAndOthersGoOn) {
  StartWithPasswords();
  Must(server->Call("add_user", {"narrow", "secret", "readwrite", "/app/.metastore/"}));
  BareSession session(url, With(Login("narrow", "secret")));
  Must(session.Call(&Backend::Watch, "/.metastore/mine"));

  EXPECT_EQ(Outcome(session.Call(&Backend::Watch, "/")), Error::kPermissionDenied);
  session.Put("/.metastore/mine");
  EXPECT_TRUE(session.events().Awaits({EventType::kCreated, "/.metastore/mine"}));
}

TEST_F(EtcdCredentialsTest, AClientWithAPasswordCarriesOnWhenPasswordsAreTurnedOn) {
  Start();
  Must(server->Call("add_user", {"app", "secret", "readwrite", "/app/"}));
  BareSession session(url, With(Login("app", "secret")));

  Must(server->Call("require_passwords"));
  EXPECT_EQ(ErrorOf(session.Apply(Write::Put("/a", ""))), Error::kNone);
}

TEST_F(EtcdCredentialsTest, AClientWithAPasswordCarriesOnWhenPasswordsAreTurnedOff) {
  StartWithPasswords();
  BareSession session(url, With(Login("app", "secret")));

  Must(server->Call("allow_anyone"));
  Must(session.Call(&Backend::Watch, "/a"));
  EXPECT_EQ(ErrorOf(session.Apply(Write::Put("/a", ""))), Error::kNone);
  EXPECT_EQ(Outcome(session.Call(&Backend::Heartbeat)), Error::kNone);
  EXPECT_TRUE(session.events().Awaits({EventType::kCreated, "/a"}));
}

TEST_F(EtcdCredentialsTest, AClientWithoutAPasswordIsToldWhenPasswordsAreTurnedOn) {
  Start();
  BareSession session(url, Options());

  Must(server->Call("require_passwords"));
  const absl::Status end = session.Call(&Backend::Heartbeat).Get();
  EXPECT_EQ(ErrorOf(end), Error::kSessionLost);
  EXPECT_THAT(MessageOf(end), HasSubstr("password"));
}

TEST_F(EtcdCredentialsTest, ASessionThatHasLostItsRoleEndsWithThatCause) {
  StartWithPasswords();
  Options options = With(Login("app", "secret"));
  options.session_timeout = std::chrono::seconds(6);
  BareSession session(url, options);

  Must(server->Call("etcdctl", {"user", "revoke-role", "app", "app"}));
  absl::Status end;
  ASSERT_TRUE(Eventually([&] {
    end = session.Call(&Backend::Heartbeat).Get();
    return ErrorOf(end) == Error::kSessionLost;
  }));
  EXPECT_THAT(MessageOf(end), HasSubstr("role"));
}

TEST_F(EtcdCredentialsTest, AWatchThatIsNoLongerAllowedLeavesThoseBelowItWorking) {
  StartWithPasswords();
  BareSession session(url, With(Login("app", "secret")));
  Must(session.Call(&Backend::Watch, "/"));
  Must(session.Call(&Backend::Watch, "/mine"));
  for (const char* prefix : {"/app/.metastore/", "/app/mine"}) Grant("app", prefix);
  Must(server->Call("etcdctl", {"role", "revoke-permission", "app", "/app/", "--prefix"}));

  // etcd checks a watch only when it is set.
  Must(server->Kill());
  Must(server->Restart());
  Must(server->Call("etcdctl", {"put", "/app/mine", ""}));
  EXPECT_TRUE(session.events().Awaits({EventType::kCreated, "/mine"}));

  Grant("app", "/app/");
  EXPECT_TRUE(session.events().Awaits({EventType::kResync, "/"}));
}

TEST_F(EtcdCredentialsTest, ARoleBelowAParentDrawsNumbersWithoutWritingThatParent) {
  StartWithPasswords();
  Must(server->Call("add_user", {"narrow", "secret", "read", "/app/"}));
  for (const char* prefix : {"/app/.metastore/", "/app/jobs/"}) Grant("narrow", prefix);
  const Store store = Must(Connect(url, With(Login("narrow", "secret"))));

  const Written first = Must(store.Put("/jobs/j-", "", {.sequential = true}));
  Must(store.Delete(first.path));
  EXPECT_GT(Must(store.Put("/jobs/j-", "", {.sequential = true})).path, first.path);
  EXPECT_FALSE(Must(store.Get("/jobs")));
  EXPECT_THAT(MessageOf(store.Put("/other", "").Get().status()), HasSubstr("/app/other"));
}

TEST_F(EtcdCredentialsTest, ARoleThatMayNotReadTheAncestorsWritesAndDrawsBelowThem) {
  StartWithPasswords();
  Must(server->Call("add_user", {"narrow", "secret", "readwrite", "/app/.metastore/"}));
  Grant("narrow", "/app/teams/ours/");
  Write draw = Write::Put("/teams/ours/jobs/", "");
  draw.sequential = true;

  for (const Write& write : {Write::Put("/teams/ours/a", ""), draw}) {
    BareSession session(url, With(Login("narrow", "secret")));
    EXPECT_THAT(session.Apply({write, Write::Put("/teams/theirs/a", "")}),
                ElementsAre(Error::kNone, Error::kPermissionDenied));
  }
}

TEST_F(EtcdCredentialsTest, ARoleSpreadsEphemeralRecordsOverLeasesThatActAsOneSession) {
  StartWithPasswords();
  Options options = With(Login("app", "secret"));
  BareSession reader(url, options);
  BareSession owner(url, options);
  std::vector<Write> writes;
  for (int i = 0; i < 1000; ++i) {
    writes.push_back(Write::Put("/e/" + std::to_string(i), ""));
    writes.back().ephemeral = true;
  }
  const auto leases = [&] { return std::stoi(Must(server->Call("count_leases"))); };

  ASSERT_THAT(owner.Apply(writes), Each(Error::kNone));
  // The reader's, and one for each 256 records.
  EXPECT_EQ(leases(), 5);
  const auto scanned = reader.Scan("/e");
  EXPECT_EQ(scanned.size(), writes.size());
  for (const auto& [path, entry] : scanned) EXPECT_EQ(entry.record.stat.session, owner.info().id);
  EXPECT_EQ(reader.Get("/e/999").value().stat.session, owner.info().id);
  EXPECT_FALSE(reader.Get("/e/999").value().stat.in_this_session);
  EXPECT_TRUE(owner.Get("/e/999").value().stat.in_this_session);

  const auto renewals = [&] {
    return std::stoi(Must(server->Call("metric", {"etcd_debugging_lease_renewed_total"})));
  };
  const int before = renewals();
  Must(owner.Call(&Backend::Heartbeat));
  EXPECT_EQ(renewals() - before, 4);

  owner.Close();
  EXPECT_THAT(Must(reader.Call(&Backend::Children, "/e", true)), IsEmpty());
}

TEST_F(EtcdCredentialsTest, EphemeralRecordsThatComeAndGoNeedNoMoreLeases) {
  StartWithPasswords();
  BareSession session(url, With(Login("app", "secret")));
  std::vector<Write> puts;
  std::vector<Write> deletes;
  for (int i = 0; i < 64; ++i) {
    puts.push_back(Write::Put("/" + std::to_string(i), ""));
    puts.back().ephemeral = true;
    deletes.push_back(Write::Delete(puts.back().path));
  }

  for (int round = 0; round < 10; ++round) {
    ASSERT_THAT(session.Apply(puts), Each(Error::kNone));
    ASSERT_THAT(session.Apply(deletes), Each(Error::kNone));
  }
  EXPECT_EQ(Must(server->Call("count_leases")), "1");
}

TEST_F(EtcdCredentialsTest, TlsChecksTheServer) {
  Start({{"tls", "server"}});
  EXPECT_EQ(Attempt(Tls("trusted")), absl::OkStatus());
  EXPECT_EQ(ErrorOf(Attempt(Tls("stranger"))), Error::kUnauthenticated);

  // The system's roots do not know the server either.
  url = "etcd:https://" + server->Address();
  EXPECT_EQ(ErrorOf(Attempt(Credentials())), Error::kUnauthenticated);
}

TEST_F(EtcdCredentialsTest, MutualTlsChecksTheClient) {
  Start({{"tls", "mutual"}});
  EXPECT_EQ(Attempt(Tls("trusted", "trusted")), absl::OkStatus());
  EXPECT_EQ(ErrorOf(Attempt(Tls("trusted", "stranger"))), Error::kUnauthenticated);
  EXPECT_EQ(ErrorOf(Attempt(Tls("trusted"))), Error::kUnauthenticated);
}

}  // namespace
}  // namespace metastore::testing
