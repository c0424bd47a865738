// Finishing and undoing attempts: a coordinator's own, or one whose coordinator died.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "migration/acls/rights.h"
#include "migration/coordinator/checkpoint.h"
#include "migration/operator/operator.h"

namespace metastore::internal {

// kMigrationFailed.
absl::Status Failed(std::string_view reason);

// What keeps a coordinator's writes out of `target` once its `marker` has been replaced.
std::optional<Guard> GuardOn(const Session& target, const Record& marker);

// Whether a coordinator can keep the one that wrote `proposal` from writing in its target again.
bool CanDepose(const Traits& target, const Marker& proposal);

// Writes `proposal` over the marker that was `found` in `target`, and so becomes the only
// coordinator that can write there, if CanDepose. In a store with fences, the session's writes are
// contained from here on. A new marker gets `access_list`, if that is given.
Future<Record> TakeOver(std::shared_ptr<Session> target, Control found, Marker proposal,
                        ListPtr access_list = nullptr);

// Backend::ShutOutFormerMembers. Without fences there is nothing to do, or nothing can be done.
Future<void> ShutOutFormerMembers(const std::shared_ptr<Session>& store);

// Empties a target whose `proposal` did not commit, and frees it for the next. After a move back,
// outsiders' records stay.
Future<void> Vacate(std::shared_ptr<Session> target, Record proposal, Checkpoint checkpoint);

// Does what the dead coordinator of a settled attempt left undone in its target, and gives whether
// there was anything. Unless CanDepose, the target is left for --reuse-target.
Future<bool> FinishLeftoverAttempt(std::shared_ptr<Operator> op, Control control);

}  // namespace metastore::internal
