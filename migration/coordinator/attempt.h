// One attempt at a migration, from the claim to the commit or the undoing. The only commit point is
// the compare-and-set that makes the source's flag COMPLETED; anyone may set FAILED before it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "migration/coordinator/blockers.h"
#include "migration/coordinator/copier.h"
#include "migration/coordinator/old_store.h"
#include "migration/coordinator/owed_seals.h"
#include "migration/coordinator/survey.h"
#include "migration/operator/operator.h"

namespace metastore::internal {

// With MigrationOptions::replace, once the target is known to be an ancestor of the source.
struct WayBack {
  WayBack() = default;

  // The attempt that moved the data out of the target, and what it copied.
  std::string left_by;
  CopiedRecords copied;
  // What that attempt excluded, and those of the names that the operator has not excluded now.
  std::vector<std::string> left_there;
  std::vector<std::string> must_be_absent;
  // The target's root, if its value is still the one that was copied.
  std::optional<Version> outdated_root;
  // From the plan until the target has been cleared.
  std::optional<OldStore> old_store;
  std::shared_ptr<CopyLog> log;
  // Set if the target forwards clients that have no login, whom our own records must admit too.
  ListPtr own_list;
  // For Flag::list_samples. None if the source's lists replace the target's.
  std::vector<std::string> list_samples;
  // A plan leaves a seal as it is. A migration lifts it, and owes it unless it commits.
  bool sealed = false;
  std::optional<OwedSeal> owed_seal;
};

// Belongs to the loop. Call Plan or Migrate, once.
class Attempt : public std::enable_shared_from_this<Attempt> {
 public:
  Attempt(std::shared_ptr<Operator> op, Url target, MigrationOptions options);
  Future<MigrationPlan> Plan();
  Future<MigrationReport> Migrate();

 private:
  // How far it has come, which says what Undo has to take back.
  enum class Stage {
    kExamining,  // it has written nothing but its claim
    kFlagged,    // the source's flag names it, so clients are probing the target
    kProposed,   // the target's marker names it, and the target is being filled
    kCommitSent,
  };

  void Reach(Stage next);
  Time Now() const { return op_->loop().Now(); }

  // Progress, stopping and the flag: attempt.cc.
  void Stop(const std::string& reason);
  void Abandon();
  void ExpectProgress();
  std::uint64_t TotalOf(Activity activity) const;
  absl::Status Progress(Activity activity, std::uint64_t done);
  Checkpoint AsCheckpoint();
  Future<void> StopIfFailed(bool conflicted = false);
  Future<std::vector<std::string>> AwaitAnswers(Time deadline);
  Future<void> SetFlag(Flag flag);
  Future<void> SetPhase(MigrationPhase phase);
  // `last_move` is from LastMoveInto.
  void BeginHistory(const std::string& last_move);
  Future<void> RecordFailure(Control failed);
  Future<void> Leave();

  // The checks that a plan and a migration share: planning.cc.
  Future<void> Examine();
  void Block(const std::vector<std::string>& blockers);
  Prospect AsProspect() const;
  Future<void> Claim();
  Future<void> ExamineRoots();
  Future<void> ExamineTarget();
  Future<void> Select();
  Future<void> ExamineSource();
  Future<std::vector<std::string>> LateBlockers();
  Future<void> StartProbe();
  Future<void> ExamineClients(bool probing);
  bool MindsLogins() const;
  Future<void> ExamineLogins();
  std::vector<std::string> LoginBlockers(const std::vector<Member>& members) const;

  // Copying, pausing, and the commit: execution.cc.
  MigrationReport Report(MigrationPhase phase) const;
  Future<void> Copy();
  Future<void> Propose();
  Future<void> CreateTargetFlag();
  Future<void> ConfirmEmpty();
  Future<void> CatchUp();
  Future<void> AskForEarlyCopies();
  Future<void> CheckEarlyCopiers();
  Future<void> PauseWriters();
  Future<void> ReadGuests();
  Future<void> CopyRemainder();
  Future<void> CheckLogins();
  Future<void> Commit();

  // What follows the commit, or takes its place: ending.cc.
  Future<void> EndRehearsal();
  Future<void> EmptyTarget();
  Future<void> AuditSource(MigrationReport* report);
  Future<void> Undo(absl::Status cause);
  Future<Control> FailOnNewSession(std::string reason);

  // A move back into a store that the data has come from: way_back.cc.
  Future<void> ExamineAncestry();
  Future<void> LiftSeal(std::shared_ptr<Session> store);
  Future<std::vector<std::string>> InheritExclusions(Exclusions chosen);
  Future<void> ExamineOldStore();
  void WarnOfClearing(std::uint64_t outdated);
  Future<void> ExamineOldLists(std::vector<std::string> paths);
  Future<std::vector<std::string>> LateBlockersOfWayBack();
  Future<void> ClearOldStore();
  Future<void> NoteWhatStays(std::optional<Guard> guard);
  Future<void> TidyAfterWayBack();

  const std::shared_ptr<Operator> op_;
  const Url target_url_;
  const MigrationOptions options_;
  const std::chrono::system_clock::time_point started_;
  bool only_plans_ = false;
  Signal wake_;
  Timer watchdog_;
  Timer stall_;
  std::vector<Subscription> subscriptions_;
  absl::Status stopped_;
  Activity activity_ = Activity::kPlanning;
  Time next_progress_;

  std::shared_ptr<Session> source_;
  std::shared_ptr<Session> target_;
  // Both stores' records, as this attempt found them.
  Control control_;
  Control target_control_;
  MigrationPlan plan_;
  Time probe_ends_;
  OuterRoots outer_roots_;
  std::shared_ptr<const Selection> selection_;
  Demands demands_;
  InnerEpochs inner_roots_;
  Attendance attendance_;
  std::optional<WayBack> way_back_;

  Stage stage_ = Stage::kExamining;
  Flag flag_;
  // The flag as last written, from kFlagged on, and the marker, from kProposed on.
  std::optional<Record> flag_record_;
  std::optional<Record> proposal_;
  std::optional<Copier> copier_;
  std::vector<std::string> waiting_for_;
  Time paused_at_;
  Duration pause_{};
};

}  // namespace metastore::internal
