#pragma once

#include <span>
#include <string>
#include <vector>

#include "backends/zookeeper/planner.h"
#include "backends/zookeeper/transaction_plan.h"

namespace metastore::internal::zk {

// Sends one transaction until it is done, or packs several into each multi.
//
// A multi that succeeds has applied its transactions one after another, so packing changes nothing
// for them. One that is refused may have been refused for the sake of any of them. The batch then
// ends, and leaves those that are not done to batches of their own.
class TransactionBatch final : public Planner {
 public:
  // They must outlive it. If there are several, none may have Questions.
  TransactionBatch(std::vector<TransactionPlan*> transactions, Setting setting)
      : open_(std::move(transactions)), setting_(std::move(setting)) {}

  bool done() const override { return open_.empty(); }
  std::vector<std::string> Questions() const override { return open_.front()->Questions(); }
  void Learn(const std::vector<std::string>& paths, const std::vector<Node>& nodes) override;

  std::vector<Op>& Plan(std::size_t budget) override;
  std::size_t plan_bytes() const override { return bytes_; }
  bool plan_can_shrink() const override { return ends_.size() > 1; }
  bool plan_uses_stamp() const override { return ops_.size() > ends_.back(); }
  bool AllowForAcls(std::size_t bytes) override;
  Chore Digest(Verdict verdict) override;

  void FailPlan(const absl::Status& error) override;
  void FailCreates(const absl::Status& error, bool only_ephemeral) override;
  void FailRest(const absl::Status& error) override;

 private:
  Chore OnRefused(const Verdict& verdict);
  void DropSettled();

  std::vector<TransactionPlan*> open_;
  const bool packs_ = open_.size() > 1;
  Setting setting_;

  // The plan covers the first few of `open_`. `ends_` says where the steps of each end.
  std::vector<Op> ops_;
  std::vector<std::size_t> ends_;
  std::size_t bytes_ = 0;
  int stamps_lost_ = 0;
};

}  // namespace metastore::internal::zk
