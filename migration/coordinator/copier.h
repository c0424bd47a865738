#pragma once

#include <deque>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "core/retrying.h"
#include "migration/acls/list_copier.h"
#include "migration/coordinator/checkpoint.h"
#include "migration/coordinator/copy_ledger.h"
#include "migration/coordinator/copy_log.h"
#include "migration/coordinator/counters.h"
#include "migration/coordinator/ephemeral_tally.h"
#include "migration/selection.h"

namespace metastore::internal {

// Whether a write that failed with `status` can be settled by reading its path again.
bool NeedsAnotherLook(const absl::Status& status);

// What ends a move back when it meets such a record.
absl::Status WrittenByOutsider(std::string_view path);

// Makes a target equal to a source that keeps changing. It watches both, and a path that either
// reports is dirty until both have been read and found equal, so every write is verified. All its
// writes are conditional, so a late one changes only what it was meant for. That may be wanted
// again by then: see may_land_late_.
//
// It belongs to the loop. One call at a time, and it must outlive the call.
class Copier {
 public:
  struct Setup {
    Setup() = default;

    std::shared_ptr<Session> source;
    std::shared_ptr<Session> target;
    std::shared_ptr<const Selection> selection;
    std::string attempt;
    std::optional<Guard> guard;
    // Give each copy its original's version number, which Pulsar's brokers count on.
    bool import_versions = false;
    // The plan has read the access lists of the source's records up to this revision.
    std::int64_t vetted_until = std::numeric_limits<std::int64_t>::max();
    // If set, each copy gets its original's access list, and so none is made in bulk.
    std::shared_ptr<ListCopier> lists;
    // For a move back.
    std::shared_ptr<CopyLog> log;
    // If set, that of the table of versions.
    ListPtr table_list;
    Checkpoint checkpoint;
  };

  explicit Copier(Setup setup) : setup_(std::move(setup)) {}

  // Brings over all that changed before the call: the first time, everything. Gives how much there
  // was to do; 0 means that the stores were equal.
  Future<std::size_t> Round();

  // Call after a round that had nothing to do, with the writers paused. Gives whether the source
  // holds only what the rounds have seen. If that is in doubt, the next round reads it whole.
  Future<bool> Recount();

  // Takes the root's value out of the target again, if it was copied.
  Future<void> ClearRoot();

  // Stores what has changed in the table of versions.
  Future<void> SaveVersions() {
    return ledger_.Save(setup_.target, setup_.guard, setup_.attempt, setup_.table_list,
                        setup_.checkpoint);
  }

  // Call before clients are asked to copy their ephemeral records while the source still changes.
  void ExpectEarlyCopies() { early_copies_ = true; }

  std::uint64_t CountRecords() const { return ledger_.CountCopies(); }
  // As of the last round.
  EphemeralTally& ephemerals() { return ephemerals_; }
  // Whether a write of the last round went unanswered, or was refused for what should be a passing
  // cause. Too many such rounds in a row are an error.
  bool in_doubt() const { return setbacks_ != 0; }
  // One of the paths that the last round handled.
  const std::string& last_changed() const { return last_changed_; }

 private:
  using Records = std::vector<std::optional<Record>>;

  // What a write to the target does, and to which record.
  struct Intent {
    // Nullopt for a create.
    std::optional<Version> replaces;
    bool deletes = false;
  };

  // Events, counters and the root: copier.cc.
  Future<void> StartWatch(const std::shared_ptr<Session>& session, Subscription& watch);
  void OnEvent(const Event& event, bool in_source);
  void OnStrayKey(const std::string& key);
  void MarkDirty(const std::string& path);
  void Track(const std::string& path, const Stat& source, std::int64_t target_revision);
  void Forget(PathKey key);
  Write CopyOf(const std::string& path, Record original);
  bool MayBeBelowCopy(const absl::Status& refusal) const;
  absl::Status CheckCopyOutcome(const absl::Status& outcome, const std::string& path,
                                Intent intent);
  absl::Status CheckStaysAbsent(const std::string& path) const;
  absl::Status CheckStays(const std::string& path, const Record& copy, bool has_children) const;
  Future<void> SyncAll(std::vector<std::string> dirty);
  Future<void> CarryCounters();
  Future<void> PutOffAbsentParents(Counters* found);
  Future<void> ReadCounter(std::string parent, Counters* found);
  Future<bool> CarryRoot();

  // Both stores, whole: copier_survey.cc.
  Future<void> Survey();
  Future<void> TakeSourcePage(std::vector<Entry> page);
  Future<void> AwaitImports(std::size_t most);
  Future<void> Import(std::vector<Write> writes, std::vector<Stat> originals);
  Future<void> TakeTargetPage(const std::vector<Entry>& page);

  // Dirty paths: copier_sync.cc.
  Future<void> ReadBoth(const std::vector<std::string>& paths, Records* sources, Records* targets);
  bool IsVetted(const std::string& path, const Stat& stat);
  Future<std::vector<bool>> Admit(const std::vector<std::string>& paths, const Records& records);
  Future<std::set<std::string>> FindAbsentParents(const std::vector<std::string>& paths,
                                                  const Records& sources, const Records& targets);
  Future<void> Sync(std::vector<std::string> paths);
  bool IsCopy(const std::string& path, const Record& source, const Record& target) const;
  absl::StatusOr<std::optional<Write>> Remedy(const std::string& path, std::optional<Record> source,
                                              const std::optional<Record>& target);

  // With a log: copier_outsiders.cc.
  Future<void> SaveLog();
  bool WasTakenAway(const std::string& path, const Record& source,
                    const std::optional<Record>& target);
  Future<void> LearnGuests(const Records& sources, const Records& targets);
  bool IsStrangersEphemeral(const std::optional<Record>& source,
                            const std::optional<Record>& target) const;
  // Fails on an outsider's record, and takes a path that needs a second look out of `admitted`.
  Future<void> KeepOffOutsiders(const std::vector<std::string>& paths, const Records& sources,
                                const Records& targets, std::vector<bool>* admitted);

  const Setup setup_;
  Subscription source_watch_;
  Subscription target_watch_;
  Subscription stray_keys_;

  CopyLedger ledger_;
  std::uint32_t survey_ = 0;
  bool needs_survey_ = true;
  std::uint64_t surveyed_ = 0;
  std::deque<Future<void>> imports_;
  std::unordered_set<std::string> dirty_;
  EphemeralTally ephemerals_;
  bool early_copies_ = false;
  std::string last_changed_;
  std::size_t largest_value_ = 1;
  // Records of the source that are neither taken nor in a skipped subtree. Recount needs them.
  std::set<std::string> left_out_;
  // The source's revision of each record that has been written with a placement. Reading the target
  // does not show a placement, so an equal value is not enough for these.
  std::unordered_map<PathKey, std::int64_t> placed_;
  bool wrote_root_ = false;
  // Records in the target that have been met once without being in the log.
  std::unordered_set<PathKey> doubted_;
  // The sessions that clients are known to have had in the target.
  std::set<SessionId> guests_;
  // The error that puts this round in doubt, and how many rounds in a row had one.
  absl::Status setback_;
  int setbacks_ = 0;
  // The writes that were never answered, by path. Each may land until the marker is made active,
  // and in a target that cannot guard, even later. So a path must not come to rest in a state that
  // meets the condition of one. A target with fences has none, since TakeOver has contained our
  // writes.
  std::map<std::string, std::vector<Intent>> may_land_late_;

  // The next number that each sequence has been given in the target.
  Counters counters_;
  std::set<std::string> dirty_counters_;
  std::int64_t highest_version_ = 0;
  std::int64_t raised_to_ = 0;
};

}  // namespace metastore::internal
