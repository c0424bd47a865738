// What the suites share. A suite is a class and its tests:
//
//   class LockSuite : public SuiteTest {};
//   TEST_P(LockSuite, ...) { Store store = OpenStore(); ... }
//   METASTORE_RUN_ON_EVERY_SUBJECT(LockSuite);
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <metastore/store.h>
#include <metastore/testing/backend_suite.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

namespace metastore {

// For GoogleTest's messages.
inline void PrintTo(Error kind, std::ostream* out) { *out << Name(kind); }
inline void PrintTo(SessionEventType type, std::ostream* out) { *out << Name(type); }
inline void PrintTo(const Event& event, std::ostream* out) {
  *out << Name(event.type) << ' ' << event.path;
}

}  // namespace metastore

namespace metastore::testing {

inline void PrintTo(const Subject& subject, std::ostream* out) { *out << subject.name; }

// How long to wait for what must happen. Only a failing test waits that long.
inline constexpr std::chrono::seconds kPatience{60};

// Whether `condition` comes to hold within `patience`.
bool Eventually(const std::function<bool()>& condition, Duration patience = kPatience);

// Ends the test as failed, by an exception, unless `status` is OK.
void Must(const absl::Status& status);

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

template <typename T>
T Must(Future<T> future) {
  return Must(future.Get());
}

// Waits for a call, and gives the kind of its error.
template <typename T>
Error Outcome(Future<T> future) {
  return ErrorOf(future.Get());
}

template <typename T>
std::vector<Error> Outcomes(std::vector<Future<T>> futures) {
  std::vector<Error> kinds;
  kinds.reserve(futures.size());
  for (Future<T>& future : futures) kinds.push_back(Outcome(std::move(future)));
  return kinds;
}

// The value that a fresh read finds.
std::optional<std::string> ValueAt(const Store& store, std::string_view path);

// Keeps what a listener was told. Thread-safe. Copies share the list, so a listener may outlive
// the test's own copy.
template <typename T>
class Recorder {
 public:
  void operator()(const T& item) const {
    const std::lock_guard lock(state_->mutex);
    state_->items.push_back(item);
  }

  std::vector<T> items() const {
    const std::lock_guard lock(state_->mutex);
    return state_->items;
  }

  bool Saw(const T& item) const {
    const std::lock_guard lock(state_->mutex);
    return std::find(state_->items.begin(), state_->items.end(), item) != state_->items.end();
  }

  bool Awaits(const T& item) const {
    return Eventually([&] { return Saw(item); });
  }

 private:
  struct State {
    std::mutex mutex;
    std::vector<T> items;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

// Records the types of a store's session events from now on.
Subscription RecordSessionEvents(const Store& store, const Recorder<SessionEventType>& recorder);

// Gives each test an empty store on its subject's server, which starts once for all suites.
class SuiteTest : public ::testing::TestWithParam<Subject> {
 protected:
  void SetUp() override;
  // Undoes a Freeze or Kill that a failing test left behind.
  void TearDown() override;

  const std::string& url() const { return url_; }

  // A session that outlasts any hiccup, and one that a test can wait out.
  Options LongSession() const;
  Options ShortSession() const;

  // A connected client of this test's store.
  Store OpenStore() const { return OpenStore(LongSession()); }
  Store OpenStore(const Options& options) const;

  // False if the server cannot produce the fault: skip the test.
  [[nodiscard]] bool Freeze();
  [[nodiscard]] bool Kill();
  // Thaws or restarts the server.
  void Revive();

 private:
  bool Disturb(absl::Status (TestServer::*fault)(), absl::Status (TestServer::*remedy)());

  TestServer* server_ = nullptr;
  std::string url_;
  absl::Status (TestServer::*remedy_)() = nullptr;
};

}  // namespace metastore::testing

#define METASTORE_RUN_ON_EVERY_SUBJECT(suite)                                              \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::ValuesIn(::metastore::testing::Subjects()), \
                           [](const auto& subject) { return subject.param.name; })
