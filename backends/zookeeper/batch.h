#pragma once

#include <metastore/backend.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "backends/zookeeper/planner.h"
#include "backends/zookeeper/steps.h"

namespace metastore::internal::zk {

// Plans independent writes.
//
// It first guesses what each write needs, and sends them all. A multi that fails names only its
// first culprit, so the batch then reads the records of all the others. That settles every conflict
// and finds every missing parent at once, and the next multi normally succeeds.
class Batch final : public Planner {
 public:
  // The writes must outlive it.
  Batch(std::span<const Write* const> writes, const Chroot& chroot, Setting setting);
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;

  bool done() const override { return open_.empty(); }
  std::vector<std::string> Questions() const override;
  void Learn(const std::vector<std::string>& paths, const std::vector<Node>& nodes) override;

  // The smallest plan has one write, or one missing parent, with its guard and the stamp.
  std::vector<Op>& Plan(std::size_t budget) override;
  std::size_t plan_bytes() const override { return bytes_; }
  bool plan_can_shrink() const override;
  bool plan_uses_stamp() const override {
    return !roles_.empty() && roles_.back().role == Role::kStamp;
  }
  bool AllowForAcls(std::size_t bytes) override;
  Chore Digest(Verdict verdict) override;

  // An unknown outcome spares a write of which the plan has only the parents.
  void FailPlan(const absl::Status& error) override;
  void FailCreates(const absl::Status& error, bool only_ephemeral) override;
  void FailRest(const absl::Status& error) override;

  std::vector<Result<Written>> TakeResults() { return std::move(results_); }
  // What the next batch should guess.
  bool expect_absent() const;
  bool check_sequences() const { return setting_.check_sequences; }

 private:
  enum class Role { kGuard, kProbe, kParent, kWrite, kStamp };
  struct Step {
    Role role = Role::kWrite;
    std::size_t item = 0;
  };
  struct Item {
    Item(const Write& given, std::string server_path)
        : write(&given), path(std::move(server_path)) {}

    // The caller's, unless the batch had to change it.
    const Write* write;
    std::unique_ptr<Write> changed;
    std::string path;   // the server's
    std::string guard;  // the server's
    std::ptrdiff_t depth = std::ranges::count(path, '/');
    bool settled = false;
    bool expect_absent = false;
    bool in_question = false;
    // The server has denied it a create.
    bool create_denied = false;
    // It has changed its record, although not yet as it should.
    bool half_done = false;
    int setbacks = 0;
    // If not OK: `write` now undoes a create, and then the item fails with this.
    absl::Status undoing;
    std::vector<std::string> made_parents;
  };

  static Write& Change(Item& item);
  // Gives the place for its result.
  Result<Written>& Settle(Item& item);
  const Sighting* Seen(std::string_view path) const;
  bool SeenAbsent(std::string_view path) const;
  absl::Status Refusal(const Item& item) const;
  bool PlanItem(std::size_t index);
  void Add(Op op, Role role, std::size_t item);
  void DropLastStep();

  void OnCommitted(std::vector<OpResult> results);
  void UndoCreate(Item& item, std::string numbered_path);
  Chore OnRefused(const Verdict& verdict);
  bool DependsOnEarlier(std::size_t item) const;
  Chore NextChore(Item& item, Role role, const Op& op, const Verdict& verdict);
  void Fail(Item& item, const absl::Status& error);
  void DropSettled();

  Setting setting_;
  const std::size_t chroot_size_;
  std::vector<Item> items_;
  // One for each item.
  std::vector<Result<Written>> results_;
  // The items without a result, in the order in which they are sent.
  std::vector<std::size_t> open_;
  std::unordered_map<std::string, Sighting> seen_;

  // The plan covers the first `planned_` of `open_`, the last perhaps only with its parents.
  std::vector<Op> ops_;
  std::vector<Step> roles_;
  std::size_t planned_ = 0;
  std::size_t bytes_ = 0;
  std::size_t budget_ = 0;
  // Missing records that the plan creates.
  std::unordered_set<std::string_view> creating_;
  // The guard that the plan checked last, unless it has written that record since.
  const Item* checked_ = nullptr;

  // On the writes in one plan. It shrinks while plans fail for reasons that no read shows.
  std::size_t limit_;
  // A tighter limit, for the next plan only.
  std::optional<std::size_t> cut_;
  int failures_in_a_row_ = 0;
  // Of unconditional puts: how many more created than overwrote.
  std::ptrdiff_t creations_ahead_ = 0;
};

}  // namespace metastore::internal::zk
