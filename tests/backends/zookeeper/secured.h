// A ZooKeeper with TLS or SASL, as tests/harness/zookeeper_secured.py runs it.
#pragma once

#include <cstdlib>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/credentials.h"
#include "tests/backends/zookeeper/administered.h"

namespace metastore::testing {

class SecuredServer : public TestServer {
 public:
  using Settings = std::map<std::string, std::string>;

  // If it has a KDC, this process uses that one from now on.
  explicit SecuredServer(const Settings& settings, int nodes = 1)
      : server_(Must(LaunchedServer::Start("zookeeper_secured", nodes, settings))),
        endpoint_("zk://" + Ask("addresses")),
        app_(CredentialsOf("app")) {
    const auto sasl = settings.find("sasl");
    if (sasl == settings.end() || sasl->second != "gssapi") return;
    setenv("KRB5_CONFIG", Ask("on_kdc", {"configuration"}).c_str(), 1);
    unsetenv("KRB5CCNAME");
  }

  std::string NewUrl() override { return server_->NewUrl(); }
  void Configure(Options& options) const override { options.credentials[endpoint_] = app_; }
  absl::Status Freeze() override { return server_->Freeze(); }
  absl::Status Thaw() override { return server_->Thaw(); }
  absl::Status Kill() override { return server_->Kill(); }
  absl::Status Restart() override { return server_->Restart(); }

  std::string Ask(const std::string& method, const std::vector<std::string>& arguments = {}) {
    return Must(server_->Call(method, arguments));
  }
  // All that the server demands of `user`.
  Credentials CredentialsOf(const std::string& user) {
    Options options;
    options.credentials_file = Ask("credentials", {user});
    return Must(internal::CredentialsFor(Must(Url::Parse(endpoint_)), options));
  }

 private:
  std::unique_ptr<LaunchedServer> server_;
  std::string endpoint_;
  Credentials app_;
};

// The tests of one suite share the server that `Setup` describes.
template <typename Setup>
class SecuredTest : public ::testing::Test {
 protected:
  static void TearDownTestSuite() { server_ = nullptr; }
  void SetUp() override {
    if (!server_) server_ = std::make_unique<SecuredServer>(Setup::Settings());
    url_ = server_->NewUrl();
    app_ = server_->CredentialsOf("app");
  }

  static std::string Ask(const std::string& method, const std::vector<std::string>& words = {}) {
    return server_->Ask(method, words);
  }
  // Keeps the chroot.
  void UseHosts(const std::string& hosts) { url_ = "zk://" + hosts + url_.substr(url_.rfind('/')); }
  Options With(const Credentials& credentials) const {
    Options options;
    options.timeout = kPatience;
    options.credentials[url_] = credentials;
    return options;
  }
  Store OpenStore(const Credentials& credentials) const {
    return Must(Connect(url_, With(credentials)));
  }
  // An error that is not named at once comes as kTimeout or kUnavailable, after `patience`.
  absl::Status Attempt(const Credentials& credentials, Duration patience = kPatience) const {
    Options options = With(credentials);
    options.timeout = patience;
    return Connect(url_, options).Get().status();
  }

  static SessionId SessionOf(const Store& store) {
    return Must(store.Put("/probe", "", {.ephemeral = true})).stat.session;
  }
  // Breaks the connections that go through the capture, and waits until the store has new ones.
  static void Reconnect(const Store& store) {
    const Recorder<SessionEventType> events;
    const Subscription subscription = RecordSessionEvents(store, events);
    Ask("cut");
    ASSERT_TRUE(events.Awaits(SessionEventType::kReconnected));
  }

  static inline std::unique_ptr<SecuredServer> server_;
  std::string url_;
  Credentials app_;
};

}  // namespace metastore::testing
