// The records by which a coordinator and its participants agree. docs/formats.md has their layout.
#pragma once

#include <metastore/migration.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/retrying.h"
#include "migration/history.h"

namespace metastore::internal {

inline constexpr const char* kFlagPath = "/.metastore/migration";
inline constexpr const char* kMarkerPath = "/.metastore/marker";
inline constexpr const char* kClaimPath = "/.metastore/coordinator";
inline constexpr const char* kPulsarRoot = "/pulsar/migration-coordinator";
inline constexpr const char* kPulsarFlagPath = "/pulsar/migration-coordinator/migration";
inline constexpr const char* kPulsarParticipants = "/pulsar/migration-coordinator/participants";

// Whether `path` is a user's, and so is copied, compared and dumped.
bool IsData(std::string_view path);

// In the source: how far a migration has come. Pulsar reads `phase` and `target`.
struct Flag {
  Flag() = default;
  // kCorrupt for a record that this release cannot read.
  static absl::StatusOr<Flag> Parse(std::string_view text);
  std::string Serialize() const;

  // Pulsar's coordinator names no attempt. Its flags are not ours to fail.
  bool ours() const { return !attempt.empty(); }
  bool pauses() const {
    return phase == MigrationPhase::kPreparation || phase == MigrationPhase::kCopying;
  }
  // The plan or the pre-copy, which have no phase of their own because Pulsar knows none.
  bool probes() const { return phase == MigrationPhase::kNotStarted && ours(); }
  bool pending() const { return pauses() || probes(); }

  MigrationPhase phase = MigrationPhase::kNotStarted;
  std::string target;
  std::string attempt;
  // The coordinator's member record in the target: proof that a URL leads to the same store.
  std::string witness;
  std::uint32_t epoch = 0;  // the target's
  Duration max_pause{};
  std::string reason;
  // What stays in the source, as Exclusions spells it.
  std::vector<std::string> excluded;
  // The capabilities that the move would take away, other than those that the operator gives up.
  std::vector<std::string> lacks;
  // The target is the attempt's own, and clients may copy their ephemeral records before the pause.
  bool copy_early = false;
  // With `copy_early`: no record that has an access list may be copied.
  bool minds_acls = false;
  // Copies get their originals' access lists, and each client is to compare its logins.
  bool keeps_lists = false;
  // Records of the target that keep their own lists. Each client is to try its logins on them.
  std::vector<std::string> list_samples;
  History history;
};

// In the marker of a store that has moved, from the first attempt to move back into it until one
// commits.
struct Replacement {
  enum class Contents {
    kOutdated,  // the records that it had when it moved, or some of them
    kCopy,      // outside `spared`, what an attempt has copied
    kNothing,   // that copy has been deleted again
  };

  Replacement() = default;

  Contents contents = Contents::kOutdated;
  // What the attempt that made the copy has excluded.
  std::vector<std::string> spared;
};

// In the target: whose data this is. It is never deleted, since writes are guarded on its version.
struct Marker {
  enum class State {
    kVacant,    // an attempt was undone
    kProposed,  // an attempt is filling the store, which takes no other writes
    kActive,    // the store is in service
  };

  Marker() = default;
  static absl::StatusOr<Marker> Parse(std::string_view text);
  std::string Serialize() const;

  State state = State::kActive;
  // Empty after a restore. A source without an attempt means that Pulsar did the copy.
  std::string source;
  std::string attempt;
  // How many migrations, restores and raises the data has been through. A proposal keeps it.
  std::uint32_t epoch = 0;
  std::uint32_t source_epoch = 0;
  // In a proposal to a store with Traits::fences, the session that may fill or empty it. 0 if the
  // proposal is that of release 0.1.0, which does not fence its writes.
  SessionId writer = 0;
  std::optional<Replacement> replacing;
  // Not stored in the marker. MarkerFor sets it, for Activate to put into the target's flag.
  History history;
};

// One store's control records, read fresh.
struct Control {
  Control() = default;

  // The coordinator that set the flag has died, or left.
  bool orphaned() const { return flag.ours() && !claim; }

  // Of ours and Pulsar's, the one that has come furthest.
  Flag flag;
  std::string flag_path;
  std::optional<Record> flag_record;
  // Without a record: active, at epoch 0.
  Marker marker;
  std::optional<Record> marker_record;
  // Describes the coordinator, if one is at work.
  std::optional<Record> claim;
  // Pulsar's brokers use this store.
  bool pulsar = false;
};

// kCorrupt names a record that cannot be read.
Future<Control> ReadControl(std::shared_ptr<Session> session);

// Replaces `seen` with the write's value, and settles a lost reply by reading.
//   kBadVersion:     someone else wrote first.
//   kOutcomeUnknown: it was sent many times, and never answered.
Future<Record> Swap(std::shared_ptr<Session> session, std::optional<Record> seen, Write write);

// Fails `attempt` if it is still pending, and gives the records as they then stand.
Future<Control> FailAttempt(std::shared_ptr<Session> source, std::string attempt,
                            std::string reason);

// Whether `control` has a flag that still forwards, although `committed` has since moved the data
// back into that store.
bool Supersedes(const Marker& committed, const Control& control);

// The marker that a store must have, if its own flag shows that its proposal has committed.
std::optional<Marker> CommitShownIn(const Control& control);

// Puts the target of a committed migration in service, unless someone has already. It first gives
// the target's flag the history, and after a move back, so ends the forwarding.
Future<void> Activate(std::shared_ptr<Session> target, Marker committed);

// The marker that the target of `flag` has once the migration commits.
Marker MarkerFor(const Flag& flag, const Url& source, std::uint32_t source_epoch);

enum class Openness {
  kOpen,
  kRestricted,
  kChanged,  // it has been deleted or written since, so its list is unknown
};

// How open each record is that was read in `source` at `paths`, and then had `revisions`.
Future<std::vector<Openness>> ReadOpenness(std::shared_ptr<Session> source,
                                           std::vector<std::string> paths,
                                           std::vector<std::int64_t> revisions);

// A session that may write to a store.
struct Member {
  Member() = default;

  std::string path;
  SessionId session = 0;
  // Who it is, for an operator.
  std::string label;
  // A coordinator: it is not waited for.
  bool is_operator = false;
  // A client of another store, which has come to re-create its ephemeral records here.
  bool is_guest = false;
  // That client's session in the other store. It says so once it has seen Flag::copy_early.
  std::optional<SessionId> guest_of;
  // The last attempt whose target it has reached or failed to reach, and that it has paused for.
  std::string reached;
  std::string problem;
  std::string acknowledged;
  // It follows Flag::copy_early, which release 0.1.0 does not, and has yet to do so for `reached`.
  bool owes_early_copies = false;
  // The last attempt for which it has checked its logins in the target, and what was amiss.
  std::string compared_logins;
  std::string login_problem;
  // The stores that it needs in order to start: its URL's, and those that forwarded it.
  std::vector<std::string> via;
  // Those that it uses or requires, by name. A client of release 0.1.0 does not say.
  std::optional<std::vector<std::string>> capabilities;
};

Future<std::vector<Member>> ReadMembers(std::shared_ptr<Session> session);

// Those who have yet to answer `flag`: our clients, and Pulsar's if `pulsar`.
Future<std::vector<std::string>> WaitingFor(std::shared_ptr<Session> source, Flag flag,
                                            bool pulsar);

// "NAME (pid 7 on HOST)" for the value of a member record.
std::string LabelOf(std::string_view member);

}  // namespace metastore::internal
