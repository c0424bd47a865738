// A fixture for tests that act as the server's operator, through tests/servers/zookeeper_admin.py.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "testing/suites/fixture.h"
#include "tests/support/launched_server.h"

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
  Store OpenStore() const { return OpenStore(options_); }
  Store OpenStore(const Options& options) const { return Must(Connect(url_, options)); }

  std::shared_ptr<LaunchedServer> server_;
  std::string url_;
  std::string root_;  // the chroot of `url_`
  Options options_;
};

// On an error: its kind, and a part of its message.
MATCHER_P2(FailsWith, kind, words, "") {
  *result_listener << Name(ErrorOf(arg));
  return ErrorOf(arg) == kind && MessageOf(arg).find(words) != std::string::npos;
}

}  // namespace metastore::testing
