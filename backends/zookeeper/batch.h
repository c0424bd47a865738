#pragma once

#include <metastore/backend.h>

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "backends/zookeeper/protocol.h"

namespace metastore::internal::zk {

// Turns independent writes into transactions, which are all-or-nothing. It only decides; Writer
// does the talking:
//
//   until done():  read Questions() and Learn(), if there are any
//                  commit Plan() and Digest() the verdict
//
// It first guesses what each write needs, and sends them all. A transaction that fails names only
// its first culprit, so the batch then reads the records of all the others. That settles every
// conflict and finds every missing parent at once, and the next transaction normally succeeds.
class Batch {
 public:
  struct Setting {
    SessionId session = 0;
    std::size_t acl_bytes = 0;
    // The server's path of the record whose set gives a transaction's zxid.
    std::string stamp;
    // Guess that an unconditional put has no record yet.
    bool expect_absent = false;
    // Read the parent of each sequential put first, since some sequence has been seen to be full.
    bool check_sequences = false;
  };

  // What Writer must do after a verdict, before the next plan.
  struct Chore {
    bool restore_stamp = false;
    // Use up this many sequence numbers below the server's path `parent`: their names are taken.
    std::int64_t skip_numbers = 0;
    std::string parent = {};
  };

  Batch(std::vector<Write> writes, const Chroot& chroot, Setting setting);
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;

  bool done() const { return open_.empty(); }

  // The server's paths to read before the next plan. The read must be fresh, unless a verdict has
  // just shown the server to be up to date.
  std::vector<std::string> Questions() const;
  void Learn(const std::vector<std::string>& paths, const std::vector<Node>& nodes);

  // The next transaction. It refers to values that the batch holds. It is over `budget` bytes only
  // if it has no more than one write, or one missing parent, with its guard and the stamp.
  std::vector<Op>& Plan(std::size_t budget = kBatchBytes);
  // At most the size of its request, and whether a smaller budget would make that smaller.
  std::size_t plan_bytes() const { return bytes_; }
  bool plan_can_shrink() const;
  // Makes later plans leave this much room for each create's access list. False if they did.
  bool AllowForAcls(std::size_t bytes);
  bool plan_uses_stamp() const { return !roles_.empty() && roles_.back().role == Role::kStamp; }
  Chore Digest(Verdict verdict);

  // Fails the writes of the plan. An unknown outcome spares one of which it has only the parents.
  void FailPlan(const absl::Status& error);
  // Fails those of them that create a record.
  void FailCreates(const absl::Status& error, bool only_ephemeral = false);
  // Fails every write that is still open. None of them is on its way.
  void FailRest(const absl::Status& error);

  std::vector<Result<Written>> TakeResults();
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
    Write write;
    std::string path;   // the server's
    std::string guard;  // the server's
    std::size_t depth = 0;
    bool expect_absent = false;
    bool in_question = false;
    // The server has denied it a create.
    bool create_denied = false;
    // It has changed its record, although not yet as it should.
    bool half_done = false;
    // If not OK: `write` now undoes a create, and then the item fails with this.
    absl::Status undoing;
    int setbacks = 0;
    std::vector<std::string> made_parents;
    std::optional<Result<Written>> result;
  };
  // A record as it was read: its Stat, or nullopt if it was absent.
  using Sighting = std::optional<NodeStat>;

  const Sighting* Seen(std::string_view path) const;
  bool SeenAbsent(std::string_view path) const;
  absl::Status Refusal(const Item& item) const;
  std::vector<Op> OpsFor(const Item& item) const;
  bool PlanItem(std::size_t index);
  void Add(Op op, Role role, std::size_t item);
  void DropLastStep();

  void OnCommitted(std::vector<OpResult> results);
  void UndoCreate(Item& item, std::string numbered_path);
  Chore OnRefused(const Verdict& verdict);
  bool DependsOnEarlier(std::size_t item) const;
  Chore NextChore(Item& item, Role role, const Op& op, const Verdict& verdict);
  static void Fail(Item& item, const absl::Status& error);
  void DropSettled();

  Setting setting_;
  const std::size_t chroot_size_;
  std::vector<Item> items_;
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
