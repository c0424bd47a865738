#include "conformance/fixture.h"

#include <map>
#include <stdexcept>
#include <thread>
#include <utility>

namespace metastore::testing {
namespace {

// Owns the servers, so that they stop before static objects are destroyed.
class Servers : public ::testing::Environment {
 public:
  const absl::StatusOr<std::unique_ptr<TestServer>>& Of(const Subject& subject) {
    auto found = started_.find(subject.name);
    if (found == started_.end()) found = started_.emplace(subject.name, subject.start()).first;
    return found->second;
  }

  void TearDown() override { started_.clear(); }

 private:
  std::map<std::string, absl::StatusOr<std::unique_ptr<TestServer>>> started_;
};

// GoogleTest owns it.
auto* const servers = static_cast<Servers*>(::testing::AddGlobalTestEnvironment(new Servers));

}  // namespace

bool Eventually(const std::function<bool()>& condition, Duration patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  Duration pause = std::chrono::milliseconds(1);
  while (!condition()) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(pause);
    pause = std::min<Duration>(pause * 2, std::chrono::milliseconds(50));
  }
  return true;
}

void Must(const absl::Status& status) {
  if (status.ok()) return;
  throw std::runtime_error(std::string(Name(ErrorOf(status))) + ": " + MessageOf(status));
}

std::optional<std::string> ValueAt(const Store& store, std::string_view path) {
  std::optional<Record> record = Must(store.Get(path, {.fresh = true}));
  if (!record) return std::nullopt;
  return std::move(record->value);
}

Subscription RecordSessionEvents(const Store& store, const Recorder<SessionEventType>& recorder) {
  return store.OnSessionEvent([recorder](const SessionEvent& event) { recorder(event.type); });
}

void SuiteTest::SetUp() {
  const auto& server = servers->Of(GetParam());
  if (ErrorOf(server) == Error::kUnsupported) GTEST_SKIP() << MessageOf(server.status());
  ASSERT_TRUE(server.ok()) << "cannot start the server: " << MessageOf(server.status());
  server_ = server->get();
  url_ = server_->NewUrl();
}

void SuiteTest::TearDown() { Revive(); }

Options SuiteTest::LongSession() const {
  Options options;
  options.timeout = kPatience;
  server_->Configure(options);
  return options;
}

Options SuiteTest::ShortSession() const {
  Options options = LongSession();
  options.session_timeout = server_->ShortSession();
  return options;
}

Store SuiteTest::OpenStore(const Options& options) const { return Must(Connect(url_, options)); }

bool SuiteTest::Freeze() { return Disturb(&TestServer::Freeze, &TestServer::Thaw); }

bool SuiteTest::Kill() { return Disturb(&TestServer::Kill, &TestServer::Restart); }

void SuiteTest::Revive() {
  if (auto remedy = std::exchange(remedy_, nullptr)) Must((server_->*remedy)());
}

bool SuiteTest::Disturb(absl::Status (TestServer::*fault)(), absl::Status (TestServer::*remedy)()) {
  const absl::Status done = (server_->*fault)();
  if (ErrorOf(done) == Error::kUnsupported) return false;
  Must(done);
  remedy_ = remedy;
  return true;
}

}  // namespace metastore::testing
