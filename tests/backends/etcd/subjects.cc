// The servers that the suites run on.

#include <cstdlib>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "conformance/fixture.h"
#include "tests/harness/launched_server.h"

namespace metastore::testing {
namespace {

using Started = absl::StatusOr<std::unique_ptr<TestServer>>;

// Asks for passwords, and its clients log in as a user who is not root.
class ServerWithRole : public TestServer {
 public:
  ServerWithRole() : server_(Must(LaunchedServer::Start("etcd"))), address_(server_->Address()) {
    Must(server_->Call("add_user", {"app", "secret", "readwrite", "/"}));
    Must(server_->Call("require_passwords"));
  }

  std::string NewUrl() override { return server_->NewUrl(); }
  void Configure(Options& options) const override {
    Credentials& login = options.credentials["etcd://" + address_];
    login.username = "app";
    login.password = "secret";
  }
  absl::Status Freeze() override { return server_->Freeze(); }
  absl::Status Thaw() override { return server_->Thaw(); }
  absl::Status Kill() override { return server_->Kill(); }
  absl::Status Restart() override { return server_->Restart(); }

 private:
  std::unique_ptr<LaunchedServer> server_;
  std::string address_;
};

}  // namespace

// Debian's etcd runs them as it comes. Another release runs them as it is set up in production.
std::vector<Subject> Subjects() {
  if (std::getenv("ETCD_BIN") == nullptr) {
    return {{"Etcd", []() -> Started { return LaunchedServer::Start("etcd"); }}};
  }
  return {{"EtcdWithRole", []() -> Started { return std::make_unique<ServerWithRole>(); }},
          {"EtcdBehindProxy",
           []() -> Started { return LaunchedServer::Start("etcd", 1, {{"proxy", "grpc"}}); }}};
}

}  // namespace metastore::testing
