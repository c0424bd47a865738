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
  // Whether it has to go by revisions or times, which miss a write just before the commit.
  bool lacks_table() const { return !copied_ && contents() == Replacement::Contents::kOutdated; }

 private:
  Replacement::Contents contents() const;
  bool IsOutdated(const Entry& entry) const;
  void Examine(const Entry& entry, const Exclusions& excluded, Findings& found);
  Future<void> SettleSuspects(Findings* found);
  Future<void> NameDeleted(const Selection* selection, Checkpoint checkpoint, Findings* found);

  const std::shared_ptr<Session> store_;
  const std::shared_ptr<Session> live_;
  const Control control_;
  const CopiedRecords copied_;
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

// Whether `stat` is that of a later write than `than`, in a store with `traits`. Without one order
// of revisions it goes by the servers' clocks. Nullopt if the store does not tell.
std::optional<bool> IsLater(const Stat& stat, const Stat& than, const Traits& traits);

}  // namespace metastore::internal
