// Passwords, roles and TLS on etcd.

#include <map>
#include <string>
#include <vector>

#include "testing/suites/bare_session.h"
#include "tests/support/launched_server.h"

namespace metastore::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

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
  for (const char* prefix : {"/app/.metastore/", "/app/mine/"}) {
    Must(server->Call("etcdctl",
                      {"role", "grant-permission", "narrow", "readwrite", prefix, "--prefix"}));
  }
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
