// A real server for C++ tests, run by the launcher in tests/harness.
#pragma once

#include <metastore/testing/backend_suite.h>

#include <sys/types.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

namespace metastore::testing {

// Its nodes, numbered from 0, end with it or with the test program. Not thread-safe.
// The calls that return no status throw std::runtime_error, which fails the test.
class LaunchedServer : public TestServer {
 public:
  // Returns once every node serves. `kind` names a module of tests/harness, which reads `settings`.
  //   kUnsupported: an optional program is not installed.
  static absl::StatusOr<std::unique_ptr<LaunchedServer>> Start(
      const std::string& kind, int nodes = 1,
      const std::map<std::string, std::string>& settings = {});

  LaunchedServer(const LaunchedServer&) = delete;
  LaunchedServer& operator=(const LaunchedServer&) = delete;
  ~LaunchedServer() override;

  std::string NewUrl() override;
  // "127.0.0.1:PORT", where clients reach the node.
  std::string Address(int node = 0);
  // Waits until there is a leader.
  int Leader();

  absl::Status Freeze() override { return Call("freeze").status(); }
  absl::Status Thaw() override { return Call("thaw").status(); }
  absl::Status Kill() override { return Call("kill").status(); }
  absl::Status Restart() override { return Call("restart").status(); }

  absl::Status Freeze(int node) { return CallOn("freeze", node).status(); }
  absl::Status Thaw(int node) { return CallOn("thaw", node).status(); }
  absl::Status Kill(int node) { return CallOn("kill", node).status(); }
  absl::Status Restart(int node) { return CallOn("restart", node).status(); }

  // Calls any method of the Python class. An argument of digits arrives as an int.
  absl::StatusOr<std::string> Call(const std::string& method,
                                   const std::vector<std::string>& arguments = {});

 private:
  LaunchedServer(pid_t launcher, int socket) : launcher_(launcher), socket_(socket) {}

  absl::StatusOr<std::string> CallOn(const std::string& method, int node);
  absl::StatusOr<std::string> ReadReply() const;

  pid_t launcher_;
  int socket_;
};

}  // namespace metastore::testing
