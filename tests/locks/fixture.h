// Two or three clients on the simulator, under each scope.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <metastore/metastore.h>
#include <metastore/migration.h>
#include <metastore/stats.h>
#include <metastore/testing/cluster.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace metastore {

inline void PrintTo(Error kind, std::ostream* out) { *out << Name(kind); }
inline void PrintTo(LockState state, std::ostream* out) { *out << Name(state); }
inline void PrintTo(Role role, std::ostream* out) { *out << Name(role); }

}  // namespace metastore

namespace metastore::testing {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using ::testing::ElementsAre;
using ::testing::Gt;
using ::testing::IsEmpty;
using ::testing::Optional;
using ::testing::SizeIs;

inline constexpr int kAlways = InterceptOptions::kAlways;

template <typename T>
T Take(Future<T> future) {
  auto result = future.Get();
  if (ErrorOf(result) != Error::kNone) {
    if constexpr (std::is_void_v<T>) {
      throw std::runtime_error(MessageOf(result));
    } else {
      throw std::runtime_error(MessageOf(result.status()));
    }
  }
  if constexpr (!std::is_void_v<T>) return *std::move(result);
}

template <typename T>
Error Fate(Future<T> future) {
  return ErrorOf(future.Get());
}

// The states that a lock reports.
class History {
 public:
  explicit History(const LockHandle& lock)
      : subscription_(
            lock.OnChange([this](const LockEvent& event) { states.push_back(event.state); })) {}

  std::vector<LockState> states;

 private:
  Subscription subscription_;
};

class SimulatedTest : public ::testing::TestWithParam<Scope> {
 protected:
  SimulatedTest() {
    for (Client* client : {&alice, &bob, &carol}) Take(client->store().Ready());
  }

  static bool CanGuard() { return GetParam() == Scope::kSession; }

  // Long enough for a new session and a few retries, and too short for the periodic check.
  void Settle() { cluster.Advance(3s); }

  Future<MigrationReport> Migrate(Server& from, Server& to) {
    Client& process = cluster.AddProcess("operator-" + to.name());
    migrators_.push_back(*Migrator::Open(from.url(), process.options()));
    return migrators_.back().Start(to.url());
  }

  Cluster cluster{{.scope = GetParam()}};
  Server& server = cluster.server();
  Client& alice = cluster.AddClient("alice");
  Client& bob = cluster.AddClient("bob");
  Client& carol = cluster.AddClient("carol");

 private:
  std::vector<Migrator> migrators_;
};

}  // namespace metastore::testing

#define METASTORE_UNDER_BOTH_SCOPES(suite)                           \
  INSTANTIATE_TEST_SUITE_P(                                          \
      , suite, ::testing::Values(Scope::kSession, Scope::kIdentity), \
      [](const auto& scope) { return scope.param == Scope::kSession ? "Session" : "Identity"; })
