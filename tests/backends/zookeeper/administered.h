// A fixture for tests that act as the server's operator, through tests/harness/zookeeper_admin.py.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "conformance/fixture.h"
#include "tests/harness/launched_server.h"

namespace metastore::testing {

class AdministeredTest : public ::testing::Test {
 protected:
  void Use(std::shared_ptr<LaunchedServer> server) {
    server_ = std::move(server);
    options_.timeout = kPatience;
    url_ = server_->NewUrl();
    root_ = url_.substr(url_.rfind('/'));
  }
  static std::shared_ptr<LaunchedServer> Launch(
      const std::map<std::string, std::string>& settings = {}, int nodes = 1) {
    return Must(LaunchedServer::Start("zookeeper_admin", nodes, settings));
  }

  std::string Admin(const std::string& method, const std::vector<std::string>& arguments = {}) {
    return Must(server_->Call(method, arguments));
  }
  Options As(std::string username, InheritAcls inherit = InheritAcls::kNever) const {
    Options options = options_;
    Credentials& credentials = options.credentials["zk://" + server_->Address()];
    credentials.username = std::move(username);
    credentials.password = "pw";
    options.inherit_acls = inherit;
    return options;
  }
  // The stores opened from now on can be disturbed.
  void UseRelay() {
    url_ = Admin("relayed_url");
    root_ = url_.substr(url_.rfind('/'));
  }
  void Disturb(const std::string& fault, SessionId session) {
    Admin("disturb", {fault, std::to_string(session)});
  }
  static SessionId SessionOf(const Store& store) {
    return Must(store.Put("/probe", "", {.ephemeral = true})).stat.session;
  }
  // The error of a store that cannot be opened.
  absl::Status Refusal(Options options) const {
    options.timeout = std::chrono::seconds(3);
    return Connect(url_, options).Get().status();
  }
  Store OpenStore() const { return OpenStore(options_); }
  Store OpenStore(const Options& options) const { return Must(Connect(url_, options)); }

  std::shared_ptr<LaunchedServer> server_;
  std::string url_;
  std::string root_;  // the chroot of `url_`
  Options options_;
};

// Keeps all that a store's session events say.
inline Subscription RecordCauses(const Store& store, const Recorder<std::string>& causes) {
  return store.OnSessionEvent([causes](const SessionEvent& event) { causes(event.detail); });
}

inline bool AwaitsWords(const Recorder<std::string>& causes, const std::string& words) {
  return Eventually([&] {
    return ::testing::Value(causes.items(), ::testing::Contains(::testing::HasSubstr(words)));
  });
}

// On an error: its kind, and a part of its message.
MATCHER_P2(FailsWith, kind, words, "") {
  *result_listener << Name(ErrorOf(arg));
  return ErrorOf(arg) == kind && MessageOf(arg).find(words) != std::string::npos;
}

}  // namespace metastore::testing
