#pragma once

#include <metastore/backend.h>

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "backends/zookeeper/planner.h"
#include "backends/zookeeper/steps.h"

namespace metastore::internal::zk {

// The steps of one transaction, which always travel in one multi.
//
// A multi has no "put": it must say whether it creates or sets, and create each missing parent. So
// the plan first guesses. If the server refuses a guess, the plan reads its records and tries
// again. The server's verdict on one of the user's conditions is final.
class TransactionPlan {
 public:
  TransactionPlan(WriteSet set, const Chroot& chroot, const Planner::Setting& setting);

  bool done() const { return result_.has_value(); }
  Result<std::vector<Written>> TakeResult() { return *std::move(result_); }
  // Of the unconditional puts that applied: how many more created than overwrote.
  std::ptrdiff_t creations_ahead() const { return creations_ahead_; }

  // As on Planner.
  std::vector<std::string> Questions() const;
  void Learn(const std::vector<std::string>& paths, const std::vector<Node>& nodes);

  // The calls after it are about the steps that it last gave.
  std::vector<Op> Steps();
  bool creates_a_record() const { return creates_a_record_; }
  void OnCommitted(std::span<const Op> steps, std::span<OpResult> results);
  Planner::Chore OnRefused(const Op& step, const Verdict& verdict);
  void Fail(absl::Status error) { result_ = std::move(error); }

 private:
  enum class Role { kGuard, kAbsence, kParent, kOperation };
  struct Purpose {
    Role role = Role::kOperation;
    std::size_t operation = 0;
  };
  struct Target {
    std::string path;  // the server's
    bool expect_absent = false;
    bool create_denied = false;
  };

  absl::Status CheckExpressible() const;
  const Sighting* Seen(std::string_view path) const;
  bool SeenAbsent(std::string_view path) const;
  void AddSteps(std::size_t index, std::set<std::string_view>& creating, std::vector<Op>& steps);
  absl::Status CorrectGuess(Purpose purpose, const Op& step, const Verdict& verdict);

  const WriteSet set_;
  const Chroot& chroot_;
  const SessionId session_;
  // One for each operation.
  std::vector<Target> targets_;
  std::map<std::string, Sighting, std::less<>> seen_;
  bool must_read_ = false;
  int setbacks_ = 0;

  // One for each step.
  std::vector<Purpose> purposes_;
  bool creates_a_record_ = false;
  std::ptrdiff_t creations_ahead_ = 0;
  std::optional<Result<std::vector<Written>>> result_;
};

}  // namespace metastore::internal::zk
