// No coordinator waits for a session without a member record, so its deletes must themselves keep
// out of a migration. One that lands before the pause is copied like any other change. So each is
// guarded on the flag as it was just read. In a store with fences the coordinator ends such
// sessions instead, once the pause has begun. Wherever there is no guard, a second read of the flag
// keeps a delete that may have come too late from being reported as done.
#include "migration/client/unregistered.h"

#include <algorithm>

#include "migration/control.h"
#include "migration/roots.h"

namespace metastore::internal {
namespace {

bool TakesWrites(const Control& control) {
  return !control.flag.pauses() && control.flag.phase != MigrationPhase::kCompleted &&
         control.marker.state != Marker::State::kProposed;
}

std::optional<Guard> GuardOnFlag(const Control& control, const Traits& traits) {
  if (!traits.guarded_writes) return std::nullopt;
  if (control.flag_record) return Guard{control.flag_path, control.flag_record->stat.version};
  if (!traits.absence_guards) return std::nullopt;
  return Guard{control.flag_path, std::nullopt, /*absent=*/true};
}

Future<Session::Outcomes> DeleteUnlessMoving(std::shared_ptr<Session> session,
                                             std::vector<Write> deletes) {
  const absl::Status moving = MakeError(Error::kUnavailable, "a migration is under way");
  const auto before = co_await ReadControl(session);
  METASTORE_CO_CHECK(before);
  if (!TakesWrites(*before)) co_return moving;

  // No guard reaches the flag of an overlapping root, so those are read before and after too.
  auto moved = co_await MovedSubtrees::Read(session, *before);
  METASTORE_CO_CHECK(moved);
  std::vector<std::string> paths;
  for (const Write& write : deletes) {
    const absl::Status admitted = moved->Admit(paths.emplace_back(write.path));
    METASTORE_CO_CHECK(admitted);
  }

  const std::optional<Guard> guard = GuardOnFlag(*before, session->traits());
  std::vector<bool> on_flag;
  for (Write& write : deletes) {
    on_flag.push_back(guard && !write.guard);
    if (on_flag.back()) write.guard = guard;
  }
  auto outcomes = co_await session->Apply(std::move(deletes));
  METASTORE_CO_CHECK(outcomes);

  bool in_time = true;
  if (std::ranges::count(on_flag, false) != 0) {
    const auto after = co_await ReadControl(session);
    in_time = after.ok() && TakesWrites(*after);
  }
  moved = co_await MovedSubtrees::Read(session, *before);
  for (std::size_t i = 0; i < outcomes->size(); ++i) {
    Result<Written>& outcome = (*outcomes)[i];
    if (outcome.ok() && !(moved.ok() && moved->Admit(paths[i]).ok())) {
      outcome = MakeError(Error::kOutcomeUnknown, "another root may have moved before it landed");
    } else if (on_flag[i]) {
      if (ErrorOf(outcome) == Error::kFenced) outcome = moving;
    } else if (!in_time && outcome.ok()) {
      outcome = MakeError(Error::kOutcomeUnknown, "a migration may have begun before it landed");
    } else if (!in_time && ErrorOf(outcome) != Error::kOutcomeUnknown) {
      outcome = moving;
    }
  }
  co_return outcomes;
}

}  // namespace

Future<Session::Outcomes> ApplyUnregistered(std::shared_ptr<Session> session,
                                            std::vector<Write> writes) {
  Session::Outcomes outcomes(writes.size(), session->full());
  std::vector<Write> deletes;
  std::vector<std::size_t> places;
  for (std::size_t i = 0; i < writes.size(); ++i) {
    if (!writes[i].remove) continue;
    places.push_back(i);
    deletes.push_back(std::move(writes[i]));
  }
  if (deletes.empty()) co_return outcomes;
  auto deleted = co_await DeleteUnlessMoving(session, std::move(deletes));
  for (std::size_t i = 0; i < places.size(); ++i) {
    outcomes[places[i]] = deleted.ok() ? std::move((*deleted)[i]) : deleted.status();
  }
  co_return outcomes;
}

}  // namespace metastore::internal
