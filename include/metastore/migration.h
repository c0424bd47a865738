// Moves a running service to another store. docs/migration.md is the operator's runbook.
#pragma once

#include <metastore/future.h>
#include <metastore/options.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace metastore {

namespace internal {
class Operator;
}

enum class MigrationPhase {
  kNotStarted,   // writers run; a pre-copy may be under way
  kPreparation,  // clients pause their writes and re-create their ephemeral records
  kCopying,      // the remainder is copied and verified
  kCompleted,    // the target is the store, and the source forwards to it
  kFailed,       // the source is still the store
};

// The name in the stored flag, such as "NOT_STARTED".
std::string_view Name(MigrationPhase phase);

struct MigrationProgress {
  // "planning", "copying", "counting", "catching up", "pausing", "verifying", "switching",
  // "auditing" or "cleaning up". While "counting", sequence numbers stand for records.
  std::string_view step;
  std::uint64_t done = 0;   // records, in this step
  std::uint64_t total = 0;  // 0 if unknown
};

struct MigrationOptions {
  MigrationOptions() = default;

  // The migration fails, and writes resume on the source, if they have paused for this long.
  Duration max_pause = std::chrono::seconds(10);
  // Do everything but the commit, the pause included, and leave the target empty.
  bool rehearse = false;
  // Copy everything during the pause. `max_pause` must allow for that.
  bool offline = false;
  // Use a target whose last coordinator stopped uncleanly and cannot be shut out: on Oxia before
  // 0.15.3, or one of release 0.1.0 on any Oxia. Make sure first that that process is dead.
  bool reuse_target = false;
  // Copy records although their access lists are lost.
  bool drop_acls = false;
  // Runs on the callback executor.
  std::function<void(const MigrationProgress&)> on_progress;

  // Subtrees, or keys that are no valid path, to leave behind on purpose. "/" is the root's own
  // value alone.
  std::vector<std::string> exclude;
  // Copy records although their partition keys and secondary indexes are lost.
  bool drop_placement = false;
  // Carry sequence counters however long the target takes to count up to them.
  bool large_counters = false;
  // Go on although the coordinator may not look at the roots that enclose the source. Make sure
  // first that no client is opened by one of them.
  bool ignore_outer_roots = false;
  // Move although running clients use these and the target lacks them. A client that requires one
  // stops working.
  Capabilities drop_capabilities;
  // Move back into a store that this one came from, in place of the outdated records there.
  bool replace = false;
};

struct MigrationPlan {
  std::uint64_t records = 0;
  std::uint64_t bytes = 0;
  std::vector<std::string> participants;
  // Each says what is in the way and what to do. None means go.
  std::vector<std::string> blockers;
  // The records that the blockers speak of, each as "PATH: what is wrong". The first 10,000.
  std::vector<std::string> obstacles = {};
  // What stays behind on purpose.
  std::vector<std::string> excluded = {};
  // What else the operator should know, such as how long large counters will take.
  std::vector<std::string> notes = {};
};

struct MigrationReport {
  // kCompleted, or kNotStarted after a rehearsal.
  MigrationPhase phase = MigrationPhase::kNotStarted;
  std::string target;
  std::uint64_t records = 0;
  // From the request to pause until the commit.
  Duration pause{};
  // As in the plan.
  std::vector<std::string> excluded = {};
  std::vector<std::string> notes = {};
  // After the commit the source is read once more. These are the first 1,000 paths that turned out
  // to differ from what was copied, because a client that does not take part wrote them.
  std::vector<std::string> left_behind = {};
  // Why that reading could not be finished. The migration has committed all the same.
  absl::Status audit = absl::OkStatus();
};

// One migration that was started, whether or not it committed.
struct MigrationRun {
  std::string source;
  std::string target;
  // Who ran it: the user, process and host.
  std::string by;
  // By the coordinator's clock. There is no end while it runs, or if its coordinator died.
  std::chrono::system_clock::time_point started;
  std::optional<std::chrono::system_clock::time_point> ended;
  // How far it has come. kNotStarted with an end is a rehearsal.
  MigrationPhase phase = MigrationPhase::kNotStarted;
};

struct MigrationStatus {
  MigrationPhase phase = MigrationPhase::kNotStarted;
  std::string target;
  // Whether a coordinator is at work.
  bool running = false;
  // Clients that have not yet answered it.
  std::vector<std::string> waiting_for;
  // Why the last attempt failed.
  std::string reason;
  // The latest migrations of this data, oldest first. Release 0.1.0 records none.
  std::vector<MigrationRun> history = {};
  // Whether Seal has been run on the store, and not undone.
  bool sealed = false;
};

// What Seal or Unseal did. It is complete if there are no `failures`.
struct SealReport {
  // How many records had their access lists replaced.
  std::uint64_t records = 0;
  // The first 1,000 records that could not be changed, each as "PATH: why".
  std::vector<std::string> failures;
  // What the migration left there on purpose, and stays as it is.
  std::vector<std::string> excluded;
  // What else the operator should know.
  std::vector<std::string> notes;
};

struct Comparison {
  std::uint64_t records = 0;
  std::uint64_t difference_count = 0;
  // The first 1,000, each as "PATH: how it differs".
  std::vector<std::string> differences;
};

// The old store can be shut down if both lists are empty.
struct Retirement {
  // Running clients that were opened by its URL, and would need it to restart.
  std::vector<std::string> clients;
  // Paths that were written in it after the commit, by clients that did not take part.
  std::vector<std::string> changed;
  // What the migration left there on purpose, and will be gone with the store.
  std::vector<std::string> excluded = {};
  // Who may still need the store, though it cannot be seen.
  std::vector<std::string> unknown = {};
};

// An operator's handle on one store: the named one, never the one that it forwards to.
// Thread-safe. Copies are one handle, and the last to go aborts the migration that it runs.
class Migrator {
 public:
  // Connects in the background. Fails only as metastore::Open does.
  static absl::StatusOr<Migrator> Open(std::string_view source, const Options& options = Options());

  // Lists what would stop Start, and has every client prove that it can reach the target.
  // It pauses nobody.
  Future<MigrationPlan> Plan(std::string_view target,
                             const MigrationOptions& options = MigrationOptions()) const;

  // Runs a migration to its end, first finishing or undoing one whose coordinator died. Everything
  // has arrived if the report's `audit` is OK and nothing is `left_behind`.
  //   kMigrationFailed: it was refused or undone, and writers go on with the source.
  //   kOutcomeUnknown:  the commit was not answered. Clients agree on the outcome; Status shows it.
  Future<MigrationReport> Start(std::string_view target,
                                const MigrationOptions& options = MigrationOptions()) const;

  Future<MigrationStatus> Status() const;

  // Fails the migration under way, whoever runs it. It does nothing if there is none.
  //   kMigrationFailed: it has already committed.
  Future<MigrationStatus> Abort() const;

  // Compares the persistent records of both stores, apart from those that the migration excluded.
  Future<Comparison> Verify(std::string_view target) const;

  // Says whether the store can be shut down. kMigrationFailed if it has not been migrated.
  Future<Retirement> CheckRetirement() const;

  // Makes a store that has moved refuse every write, while its URL still forwards. A call that was
  // interrupted is finished by the next one, or taken back by Unseal.
  //   kMigrationFailed: it has not been migrated.
  //   kUnsupported:     this kind of store cannot be sealed.
  Future<SealReport> Seal() const;

  // Gives each record the access list that it had before Seal. It does nothing if there is no seal.
  Future<SealReport> Unseal() const;

  // Keeps Pulsar's scalable topics working on brokers that still have this store's URL. It runs
  // until the last handle goes, and then gives OK. On the callback executor, `on_step` hears
  // "waiting" if the store has yet to move, and "bridging" once it has caught up after the move.
  //   kMigrationFailed: Pulsar does not use the store, or another bridge is running.
  Future<void> Bridge(std::function<void(std::string_view step)> on_step = nullptr) const;

 private:
  struct Owner;
  explicit Migrator(std::shared_ptr<internal::Operator> impl);

  std::shared_ptr<Owner> owner_;
};

}  // namespace metastore
