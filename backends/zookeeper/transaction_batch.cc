#include "backends/zookeeper/transaction_batch.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace metastore::internal::zk {

void TransactionBatch::Learn(const std::vector<std::string>& paths,
                             const std::vector<Node>& nodes) {
  open_.front()->Learn(paths, nodes);
  DropSettled();
}

std::vector<Op>& TransactionBatch::Plan(std::size_t budget) {
  const Op stamp = {.kind = Op::Kind::kSet, .path = setting_.stamp};
  ops_.clear();
  ends_.clear();
  bytes_ = kRequestFraming + stamp.bytes();
  bool creates = false;
  for (TransactionPlan* transaction : open_) {
    std::vector<Op> steps = transaction->Steps();
    std::size_t bytes = 0;
    for (const Op& step : steps) {
      bytes += step.bytes() + (step.kind == Op::Kind::kCreate ? setting_.acl_bytes : 0);
    }
    if (!ends_.empty() && bytes_ + bytes > budget) break;
    bytes_ += bytes;
    creates = creates || transaction->creates_a_record();
    std::ranges::move(steps, std::back_inserter(ops_));
    ends_.push_back(ops_.size());
  }
  // A create's reply has a Stat only if it is alone. A set's has the zxid that all steps share.
  if (creates && ops_.size() > 1 && std::ranges::count(ops_, Op::Kind::kSet, &Op::kind) == 0) {
    ops_.push_back(stamp);
  }
  return ops_;
}

bool TransactionBatch::AllowForAcls(std::size_t bytes) {
  return std::exchange(setting_.acl_bytes, std::max(setting_.acl_bytes, bytes)) < bytes;
}

Planner::Chore TransactionBatch::Digest(Verdict verdict) {
  Chore chore;
  if (verdict.code == Code::kOk) {
    for (std::size_t i = 0, start = 0; i < ends_.size(); start = ends_[i++]) {
      open_[i]->OnCommitted(std::span(ops_).subspan(start, ends_[i] - start),
                            std::span(verdict.results).subspan(start, ends_[i] - start));
    }
  } else if (IsAboutSession(verdict.code)) {
    FailRest(ToStatus(verdict.code, "/"));
  } else {
    chore = OnRefused(verdict);
  }
  DropSettled();
  return chore;
}

Planner::Chore TransactionBatch::OnRefused(const Verdict& verdict) {
  if (verdict.culprit >= ends_.back()) {
    const bool restore = verdict.code == Code::kNoNode && ++stamps_lost_ < kMaxSetbacks;
    if (!restore) FailCreates(ToStatus(verdict.code, kStampsPath), /*only_ephemeral=*/false);
    return {.restore_stamp = restore};
  }
  if (!packs_) return open_.front()->OnRefused(ops_[verdict.culprit], verdict);
  open_.clear();
  return {};
}

void TransactionBatch::FailPlan(const absl::Status& error) {
  for (std::size_t i = 0; i < ends_.size(); ++i) open_[i]->Fail(error);
  DropSettled();
}

// Those of a packed multi find out alone whether the error is theirs.
void TransactionBatch::FailCreates(const absl::Status& error, bool /*only_ephemeral*/) {
  if (!packs_) open_.front()->Fail(error);
  open_.clear();
}

void TransactionBatch::FailRest(const absl::Status& error) {
  for (TransactionPlan* transaction : std::exchange(open_, {})) transaction->Fail(error);
}

void TransactionBatch::DropSettled() {
  std::erase_if(open_, [](const TransactionPlan* transaction) { return transaction->done(); });
}

}  // namespace metastore::internal::zk
