// Tells the outdated records of a store that has moved from what outsiders have written there
// since. A move back may delete only the former.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "migration/coordinator/ancestry.h"
#include "migration/coordinator/checkpoint.h"
#include "migration/coordinator/copy_log.h"
#include "migration/selection.h"

namespace metastore::internal {

// Some of a set of paths, and its size.
struct Sample {
  Sample() = default;
  void Add(const std::string& path);

  std::vector<std::string> paths;
  std::size_t count = 0;
};

// Belongs to the loop, and must outlive each call.
class OldStore {
 public:
  struct Findings {
    Findings() = default;

    // Written by outsiders, and not equal in the live store.
    Sample written;
    Sample ephemeral;
    Sample unreadable;
    // Outdated records that an exclusion would bring back into service.
    Sample revived;
    // Deleted by outsiders, though the live store has them.
    Sample deleted;
    // How many records with a value a move back would delete.
    std::uint64_t outdated = 0;
    // Every persistent record that has an access list, if those were asked for.
    std::vector<std::string> restricted;
  };

  // `control` is that of `store`. With `live`, a change that the live store has too is no finding.
  OldStore(std::shared_ptr<Session> store, Control control, CopiedRecords copied,
           std::shared_ptr<Session> live);

  // Reads the whole store, apart from `unread`. Records at `excluded` are to stay as they are.
  Future<Findings> Inspect(std::vector<std::string> unread, Exclusions excluded, bool acls,
                           Checkpoint checkpoint);

  // Whether the record may be deleted: it is outdated, or is still as Inspect accepted it.
  bool MayDelete(const Entry& entry) const;
  // After Inspect: whether nothing tells what the move out has copied, so that no record counts as
  // outdated.
  bool lacks_table() const { return !copied_ && contents() == Replacement::Contents::kOutdated; }

  // After Inspect. It has what was accepted too, so save it before any record is changed.
  const std::shared_ptr<CopyLog>& log() const { return log_; }
  Replacement::Contents contents() const;

 private:
  bool IsOutdated(const Entry& entry) const;
  void Examine(const Entry& entry, const Exclusions& excluded, Findings& found);
  Future<void> SettleSuspects(Findings* found);
  Future<void> NameDeleted(const Selection* selection, Checkpoint checkpoint, Findings* found);

  const std::shared_ptr<Session> store_;
  const std::shared_ptr<Session> live_;
  const Control control_;
  CopiedRecords copied_;
  const std::shared_ptr<CopyLog> log_;
  // What the attempt that made a partial copy has left alone.
  Exclusions spared_before_;
  // Clients of the live store, whose ephemeral copies of a failed attempt may linger.
  std::set<SessionId> guests_;
  // Paths that are there only because of what lies below them.
  std::set<std::string, std::less<>> parents_;
  std::vector<std::string> suspects_;
  // The revision of each change that has turned out to lose nothing.
  std::unordered_map<PathKey, std::int64_t> accepted_;
  // The copied records that the census has yet to give.
  std::unordered_set<PathKey> unseen_;
};

}  // namespace metastore::internal
