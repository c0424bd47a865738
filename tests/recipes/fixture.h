// A simulated cluster with two clients, under each scope.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <metastore/metastore.h>
#include <metastore/migration.h>
#include <metastore/testing/cluster.h>

#include <chrono>
#include <ostream>
#include <stdexcept>
#include <string>

namespace metastore {

inline void PrintTo(Error kind, std::ostream* out) { *out << Name(kind); }

namespace testing {

using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pair;

// Waits for a call, and ends the test as failed if the call did.
template <typename T>
T Must(Future<T> future) {
  Result<T> result = future.Get();
  if constexpr (std::is_void_v<T>) {
    if (!result.ok()) throw std::runtime_error(MessageOf(result));
  } else {
    if (!result.ok()) throw std::runtime_error(MessageOf(result.status()));
    return *std::move(result);
  }
}

template <typename T>
Error Outcome(Future<T> future) {
  return ErrorOf(future.Get());
}

class RecipeTest : public ::testing::TestWithParam<Scope> {
 protected:
  // Long enough for every retry, and for a session to be replaced.
  void Settle() { cluster.Advance(2min); }

  void OutsiderPuts(const std::string& path, const std::string& value, PutOptions options = {}) {
    ASSERT_TRUE(cluster.server().Put(path, value, options).ok());
  }
  void OutsiderDeletes(const std::string& path) { ASSERT_TRUE(cluster.server().Delete(path).ok()); }

  // Calls `trigger`, and runs until an operation has met the fault.
  Interception Await(Match match, Fault fault, const std::function<void()>& trigger) {
    Interception interception = cluster.Intercept(std::move(match), fault);
    trigger();
    EXPECT_TRUE(cluster.RunUntil([&] { return interception.count() == 1; }));
    return interception;
  }

  // Starts to move everything to `target`, a server of the other scope.
  Future<MigrationReport> StartMigration() {
    const Options options = cluster.AddProcess("operator").options();
    migrator_ = Migrator::Open(cluster.server().url(), options).value();
    return migrator_->Start(target.url());
  }

  void Migrate() {
    Must(StartMigration());
    cluster.RunUntilIdle();
  }

  Cluster cluster{{.scope = GetParam()}};
  Server& target = cluster.AddServer(
      "target", GetParam() == Scope::kSession ? Scope::kIdentity : Scope::kSession);
  Client& alice = cluster.AddClient("alice");
  Client& bob = cluster.AddClient("bob");

 private:
  std::optional<Migrator> migrator_;
};

}  // namespace testing
}  // namespace metastore

#define UNDER_BOTH_SCOPES(suite)                                     \
  INSTANTIATE_TEST_SUITE_P(                                          \
      , suite, ::testing::Values(Scope::kSession, Scope::kIdentity), \
      [](const auto& scope) { return scope.param == Scope::kSession ? "Session" : "Identity"; })
