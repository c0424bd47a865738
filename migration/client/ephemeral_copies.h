// A client copies its ephemeral records itself, since only its own session can own the copies.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/retrying.h"
#include "migration/acls/rights.h"

namespace metastore::internal {

using retrying::SessionPtr;

// The paths at which a session has made an early copy, each with its original's revision.
using EarlyCopies = std::unordered_map<std::string, std::int64_t>;

// The access list that each copy is created with. It is empty unless the move keeps lists.
using ListsByPath = std::unordered_map<std::string, ListPtr>;

// Takes out of `originals` those that have changed since they were read, as their lists are
// unknown.
Future<ListsByPath> ReadListsOf(SessionPtr source, std::vector<Entry>* originals);

// Creates the missing parents of the paths in `lists`, each empty and with its original's list. A
// parent that a copy only implied would get this client's usual list.
Future<void> CreateParents(SessionPtr source, SessionPtr target, const ListsByPath* lists);

// Those of `originals`, records of `source`, that are known to be open to all.
Future<std::vector<Entry>> KeepOpen(SessionPtr source, std::vector<Entry> originals);

// Copies as many of `originals` as nothing is in the way of, while the source still takes writes.
// After an error a write may be on its way, which only the end of the session `target` stops.
Future<EarlyCopies> CopyEphemeralsEarly(SessionPtr target, std::vector<Entry> originals,
                                        const ListsByPath* lists);

// Makes a record in `target` for each of `originals`, the ephemeral records of `source`, unless it
// is unchanged since its `early` copy. Call it in a migration's pause. It deletes no outdated copy:
// where versions repeat, that could hit the one that another client has just made.
// `keep_versions` is for a move by Pulsar's coordinator, which keeps no table of old versions.
Future<void> CopyEphemerals(SessionPtr source, SessionPtr target, std::vector<Entry> originals,
                            const ListsByPath* lists, EarlyCopies early, bool keep_versions);

}  // namespace metastore::internal
