// The suites that every backend passes. To run them on yours, link the `metastore-suites` library
// and GoogleTest into a program that defines Subjects.
#pragma once

#include <metastore/error.h>
#include <metastore/options.h>

#include <absl/status/statusor.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace metastore::testing {

// A running system that the suites can open stores on, and disturb. A fault that it cannot produce
// gives kUnsupported, and the tests that need it are reported as skipped.
class TestServer {
 public:
  virtual ~TestServer() = default;

  // The URL of an empty store. Earlier ones are no longer in use.
  virtual std::string NewUrl() = 0;

  // Adds what a client needs to be let in, such as credentials.
  virtual void Configure(Options& /*options*/) const {}

  // The session timeout to ask for in tests that wait one out.
  virtual std::chrono::milliseconds ShortSession() const { return std::chrono::seconds(4); }

  // Stops answering with its sockets open, and goes on again.
  virtual absl::Status Freeze() { return Unable(); }
  virtual absl::Status Thaw() { return Unable(); }

  // Dies without warning, and starts again on the same address with its data.
  virtual absl::Status Kill() { return Unable(); }
  virtual absl::Status Restart() { return Unable(); }

 private:
  static absl::Status Unable() {
    return MakeError(Error::kUnsupported, "this test server cannot produce that fault");
  }
};

struct Subject {
  // Letters and digits; it ends each test's name.
  std::string name;
  // Called once, by the first test that needs the server. kUnsupported skips the tests by name;
  // any other error fails them.
  std::function<absl::StatusOr<std::unique_ptr<TestServer>>()> start;
};

// Defined by the test program.
std::vector<Subject> Subjects();

}  // namespace metastore::testing
