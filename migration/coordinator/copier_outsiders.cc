// What a copier does besides in a target that outsiders know: it logs what it is about to write,
// and touches no record that is not in the log.
#include <fmt/core.h>

#include "core/text.h"
#include "migration/control.h"
#include "migration/coordinator/copier.h"
#include "migration/roots.h"

namespace metastore::internal {

absl::Status WrittenByOutsider(std::string_view path) {
  return MakeError(
      Error::kMigrationFailed,
      fmt::format("an outsider has just written {} in the target; stop it", Quote(path)));
}

Future<void> Copier::SaveLog() { return setup_.log ? setup_.log->Save(setup_.guard) : Succeeded(); }

// The copier writes no copy whose original is unchanged, so someone else has emptied or deleted it.
bool Copier::WasTakenAway(const std::string& path, const Record& source,
                          const std::optional<Record>& target) {
  const CopyLedger::Line* line = ledger_.Find(KeyOf(path));
  return line != nullptr && line->lineage.target_revision != 0 && !source.stat.ephemeral &&
         line->lineage.source_revision == source.stat.revision && !source.value.empty() &&
         (!target || target->value.empty());
}

// An ephemeral record that has no original is deleted. The log has only its path, at which an
// outsider may have taken a lock since, so its owner must be a client too.
bool Copier::IsStrangersEphemeral(const std::optional<Record>& source,
                                  const std::optional<Record>& target) const {
  return target && target->stat.ephemeral && !(source && source->stat.ephemeral) &&
         !guests_.contains(target->stat.session);
}

// It reads the target's members only if an owner is unknown, since writers may be waiting.
Future<void> Copier::LearnGuests(const Records& sources, const Records& targets) {
  bool unknown = false;
  for (std::size_t i = 0; i < targets.size() && !unknown; ++i) {
    unknown = IsStrangersEphemeral(sources[i], targets[i]);
  }
  if (!unknown) co_return absl::OkStatus();
  const auto members = co_await ReadMembers(setup_.target);
  METASTORE_CO_CHECK(members);
  for (const Member& member : *members) {
    if (member.is_guest) guests_.insert(member.session);
  }
  co_return absl::OkStatus();
}

Future<void> Copier::KeepOffOutsiders(const std::vector<std::string>& paths, const Records& sources,
                                      const Records& targets, std::vector<bool>* admitted) {
  const absl::Status learned = co_await LearnGuests(sources, targets);
  METASTORE_CO_CHECK(learned);
  CopyLog& log = *setup_.log;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    if (!sources[i]) continue;
    const bool copies = (*admitted)[i] && !sources[i]->stat.ephemeral;
    log.Note(paths[i], copies ? std::string_view(sources[i]->value) : std::string_view());
  }
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const std::string& path = paths[i];
    const std::optional<Record>& target = targets[i];
    if (InnerRootOf(path)) continue;
    if (sources[i] && WasTakenAway(path, *sources[i], target)) co_return WrittenByOutsider(path);
    if (!target) continue;
    const std::string_view value =
        target->stat.ephemeral ? std::string_view() : std::string_view(target->value);
    if (log.Has(path, value) && !IsStrangersEphemeral(sources[i], target)) continue;
    // Clients make ephemeral copies and their parents, of which the next round will have heard.
    if (!value.empty() || !doubted_.insert(KeyOf(path)).second) co_return WrittenByOutsider(path);
    (*admitted)[i] = false;
    MarkDirty(path);
  }
  co_return co_await SaveLog();
}

}  // namespace metastore::internal
