#include "migration/client/ephemeral_copies.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "core/path.h"
#include "core/text.h"
#include "migration/control.h"

namespace metastore::internal {
namespace {

constexpr Duration kLongestWaitForPath = std::chrono::seconds(3);

// `paths` are those at which our copy replaced another record, on condition of its version. Where
// versions repeat, that write may instead have hit the copy of a client that has since taken the
// original over from us. If the original in the source is still ours, there is no such client.
Future<void> CheckStillOwned(SessionPtr source, std::vector<std::string> paths) {
  if (paths.empty()) co_return absl::OkStatus();
  const auto originals = co_await retrying::ReadAll(source, paths);
  METASTORE_CO_CHECK(originals);
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const std::optional<Record>& original = (*originals)[i];
    if (original && original->stat.in_this_session) continue;
    co_return MakeError(Error::kBadVersion, Quote(paths[i]) + " changed hands as the pause began");
  }
  co_return absl::OkStatus();
}

Write EphemeralCopyOf(Entry& original, const ListsByPath& lists) {
  Write write = Write::Put(original.path, std::move(original.record.value));
  write.ephemeral = write.if_absent = true;
  if (!lists.empty()) write.access_list = lists.at(original.path);
  return write;
}

absl::Status UnknownList(const absl::Status& cause, std::string_view path) {
  return Annotate(cause, "cannot read the access list of " + Quote(path));
}

// A rewritten copy keeps its list, which may be that of an earlier record at its path.
Future<void> CheckListsStillFit(SessionPtr target, std::vector<std::string> paths,
                                const ListsByPath* lists) {
  if (lists->empty() || paths.empty()) co_return absl::OkStatus();
  const auto present = co_await retrying::Call(target, &Backend::GetAccessLists, paths);
  METASTORE_CO_CHECK(present);
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const Result<AccessList>& list = (*present)[i];
    if (ErrorOf(list) == Error::kNotFound) continue;
    if (list.ok() && SameList(*list, *lists->at(paths[i]))) continue;
    co_return MakeError(Error::kMigrationFailed,
                        Quote(paths[i]) + " has another access list than its copy; start again");
  }
  co_return absl::OkStatus();
}

std::size_t BytesOfPaths(const std::vector<Entry>& originals, const Traits& traits) {
  std::size_t bytes = 0;
  for (const Entry& original : originals) bytes += original.path.size() + traits.ephemeral_overhead;
  return bytes;
}

bool HasRoomFor(const Traits& traits, std::size_t bytes) {
  return traits.max_ephemeral_bytes == 0 || bytes <= traits.max_ephemeral_bytes;
}

// Whether the session may own paths of `bytes` beside those `outdated` copies that are still there.
Future<void> CheckRoomForCopies(SessionPtr target, std::size_t bytes,
                                std::vector<std::string> outdated) {
  const Traits& traits = target->traits();
  const std::string_view advice =
      HasRoomFor(traits, bytes) ? "; outdated copies count too, so start again" : "";
  for (const std::string& path : outdated) bytes += path.size() + traits.ephemeral_overhead;
  if (HasRoomFor(traits, bytes)) co_return absl::OkStatus();
  const auto found = co_await retrying::ReadAll(target, outdated);
  METASTORE_CO_CHECK(found);
  for (std::size_t i = 0; i < outdated.size(); ++i) {
    const std::optional<Record>& copy = (*found)[i];
    if (copy && copy->stat.in_this_session) continue;
    bytes -= outdated[i].size() + traits.ephemeral_overhead;
  }
  if (HasRoomFor(traits, bytes)) co_return absl::OkStatus();
  co_return MakeError(Error::kOverloaded,
                      fmt::format("there, one session's ephemeral paths may add up to {} bytes{}",
                                  FormatCount(traits.max_ephemeral_bytes), advice));
}

// Adds to `writes` what brings the early copies of `changed` up to date. They are read first: had a
// create gone unanswered, an equal early copy would pass for proof that it has landed.
Future<void> PlanRewrites(SessionPtr target, std::vector<Entry> changed, const ListsByPath* lists,
                          std::vector<Write>* writes) {
  std::vector<std::string> paths;
  paths.reserve(changed.size());
  for (const Entry& original : changed) paths.push_back(original.path);
  const auto found = co_await retrying::ReadAll(target, std::move(paths));
  METASTORE_CO_CHECK(found);
  std::vector<std::string> kept;
  for (std::size_t i = 0; i < changed.size(); ++i) {
    const std::optional<Record>& copy = (*found)[i];
    const bool ours = copy && copy->stat.in_this_session;
    if (ours) kept.push_back(changed[i].path);
    if (ours && copy->value == changed[i].record.value) continue;
    Write& write = writes->emplace_back(EphemeralCopyOf(changed[i], *lists));
    write.if_absent = !ours;
    if (ours) write.if_version = copy->stat.version;
  }
  co_return co_await CheckListsStillFit(target, std::move(kept), lists);
}

absl::Status UnansweredCopy(std::string_view path) {
  return MakeError(Error::kOutcomeUnknown, "no answer to the write of " + Quote(path));
}

// The coordinator deletes no outdated copy while it waits for clients. So an ephemeral one may
// still be above `path`, or any one below it.
absl::Status RefusedCopy(const absl::Status& refusal, std::string_view path) {
  const absl::Status status = Annotate(refusal, Quote(path));
  const Error kind = ErrorOf(status);
  if (kind != Error::kInvalidArgument && kind != Error::kNotEmpty) return status;
  return MakeError(
      kind, MessageOf(status) + "; the copy of a deleted record may be in its way, so start again");
}

}  // namespace

Future<ListsByPath> ReadListsOf(SessionPtr source, std::vector<Entry>* originals) {
  std::vector<std::string> paths;
  paths.reserve(originals->size());
  for (const Entry& original : *originals) paths.push_back(original.path);
  const auto found = co_await retrying::Call(source, &Backend::GetAccessLists, paths);
  METASTORE_CO_CHECK(found);
  const auto later = co_await retrying::ReadAll(source, paths);
  METASTORE_CO_CHECK(later);
  ListsByPath lists;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const std::optional<Record>& now = (*later)[i];
    if (!now || now->stat.revision != (*originals)[i].record.stat.revision) continue;
    const Result<AccessList>& list = (*found)[i];
    if (!list.ok()) co_return UnknownList(list.status(), paths[i]);
    lists.emplace(paths[i], std::make_shared<AccessList>(*list));
  }
  std::erase_if(*originals, [&](const Entry& original) { return !lists.contains(original.path); });
  co_return lists;
}

Future<void> CreateParents(SessionPtr source, SessionPtr target, const ListsByPath* lists) {
  std::set<std::string> parents;
  for (const auto& [path, list] : *lists) {
    if (!IsData(path)) continue;
    std::string_view parent = ParentOf(path);
    while (parent != "/" && parents.emplace(parent).second) parent = ParentOf(parent);
  }
  const auto absent = co_await FindAbsent(target, std::move(parents));
  if (!absent.ok() || absent->empty()) co_return absent.status();
  const std::vector<std::string> paths(absent->begin(), absent->end());
  const auto found = co_await retrying::Call(source, &Backend::GetAccessLists, paths);
  METASTORE_CO_CHECK(found);
  std::map<std::ptrdiff_t, std::vector<Write>> levels;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const Result<AccessList>& list = (*found)[i];
    // Its ephemeral child has gone too.
    if (ErrorOf(list) == Error::kNotFound) continue;
    if (!list.ok()) co_return UnknownList(list.status(), paths[i]);
    Write& write = levels[std::ranges::count(paths[i], '/')].emplace_back(Write::Put(paths[i], ""));
    write.if_absent = true;
    write.access_list = std::make_shared<AccessList>(*list);
  }
  for (const auto& level : levels) {
    const auto outcomes = co_await retrying::CommitAll(target, level.second);
    METASTORE_CO_CHECK(outcomes);
    for (std::size_t i = 0; i < level.second.size(); ++i) {
      const absl::Status& status = (*outcomes)[i].status();
      if (status.ok() || ErrorOf(status) == Error::kBadVersion) continue;
      co_return RefusedCopy(status, level.second[i].path);
    }
  }
  co_return absl::OkStatus();
}

Future<std::vector<Entry>> KeepOpen(SessionPtr source, std::vector<Entry> originals) {
  std::vector<std::string> paths;
  std::vector<std::int64_t> revisions;
  for (const Entry& original : originals) {
    paths.push_back(original.path);
    revisions.push_back(original.record.stat.revision);
  }
  const auto openness = co_await ReadOpenness(source, std::move(paths), std::move(revisions));
  METASTORE_CO_CHECK(openness);
  std::vector<Entry> open;
  for (std::size_t i = 0; i < originals.size(); ++i) {
    if ((*openness)[i] == Openness::kOpen) open.push_back(std::move(originals[i]));
  }
  co_return open;
}

Future<EarlyCopies> CopyEphemeralsEarly(SessionPtr target, std::vector<Entry> originals,
                                        const ListsByPath* lists) {
  EarlyCopies copies;
  if (!HasRoomFor(target->traits(), BytesOfPaths(originals, target->traits()))) co_return copies;
  std::vector<Write> writes;
  writes.reserve(originals.size());
  for (Entry& original : originals) writes.push_back(EphemeralCopyOf(original, *lists));
  const auto outcomes = co_await retrying::CommitAll(target, std::move(writes));
  METASTORE_CO_CHECK(outcomes);
  std::vector<std::string> unanswered;
  for (std::size_t i = 0; i < originals.size(); ++i) {
    const Error kind = ErrorOf((*outcomes)[i]);
    if (kind == Error::kOutcomeUnknown) unanswered.push_back(originals[i].path);
    if (kind != Error::kNone && kind != Error::kOutcomeUnknown) continue;
    copies.emplace(std::move(originals[i].path), originals[i].record.stat.revision);
  }
  const auto found = co_await retrying::ReadAll(target, unanswered);
  METASTORE_CO_CHECK(found);
  for (std::size_t i = 0; i < unanswered.size(); ++i) {
    if (!(*found)[i] || !(*found)[i]->stat.in_this_session) co_return UnansweredCopy(unanswered[i]);
  }
  co_return copies;
}

Future<void> CopyEphemerals(SessionPtr source, SessionPtr target, std::vector<Entry> originals,
                            const ListsByPath* lists, EarlyCopies early, bool keep_versions) {
  METASTORE_CHECK(early.empty() || !keep_versions);
  const Traits& traits = target->traits();
  const std::size_t bytes = BytesOfPaths(originals, traits);
  std::vector<Write> writes;
  std::vector<Entry> changed;
  std::int64_t highest = 0;
  for (Entry& original : originals) {
    if (const auto copy = early.extract(original.path)) {
      if (copy.mapped() != original.record.stat.revision) changed.push_back(std::move(original));
      continue;
    }
    Write& write = writes.emplace_back(EphemeralCopyOf(original, *lists));
    const std::int64_t version = original.record.stat.version.number();
    if (keep_versions && target->traits().imports_versions && version >= 0) {
      write.import_version = version;
      highest = std::max(highest, version);
    }
  }
  std::vector<std::string> outdated;
  for (const auto& [path, revision] : early) outdated.push_back(path);
  absl::Status status = co_await CheckRoomForCopies(target, bytes, std::move(outdated));
  if (status.ok()) status = co_await PlanRewrites(target, std::move(changed), lists, &writes);
  METASTORE_CO_CHECK(status);
  // Raise the target's versions above the imported ones, so that a later write of a copy gets a
  // higher revision. Pulsar's coordinator does not do that for us.
  if (highest > 0) {
    const absl::Status raised = co_await retrying::Call(target, &Backend::RaiseVersions, highest);
    METASTORE_CO_CHECK(raised);
  }
  const Time deadline = target->loop().Now() + kLongestWaitForPath;
  while (!writes.empty()) {
    const auto outcomes = co_await retrying::CommitAll(target, writes);
    METASTORE_CO_CHECK(outcomes);
    std::vector<Write> unsettled;
    std::vector<std::string> paths;
    std::vector<bool> in_doubt;
    std::vector<std::string> replaced;
    for (std::size_t i = 0; i < writes.size(); ++i) {
      const Error kind = ErrorOf((*outcomes)[i]);
      const bool applied = kind == Error::kNone || kind == Error::kOutcomeUnknown;
      if (applied && writes[i].if_version && traits.scope != Scope::kIdentity) {
        replaced.push_back(writes[i].path);
      }
      if (kind == Error::kNone) continue;
      if (kind != Error::kBadVersion && kind != Error::kFenced && kind != Error::kOutcomeUnknown) {
        co_return RefusedCopy((*outcomes)[i].status(), writes[i].path);
      }
      paths.push_back(writes[i].path);
      in_doubt.push_back(kind == Error::kOutcomeUnknown);
      unsettled.push_back(std::move(writes[i]));
    }
    const absl::Status owned = co_await CheckStillOwned(source, std::move(replaced));
    METASTORE_CO_CHECK(owned);
    const auto found = co_await retrying::ReadAll(target, paths);
    METASTORE_CO_CHECK(found);
    // The target is read first. Whoever made a copy there in the pause takes over no original after
    // this, so the source's answer stays true. Whoever made one early still may, and then the
    // coordinator finds that the copy has the wrong owner.
    const auto in_source = co_await retrying::ReadAll(source, std::move(paths));
    METASTORE_CO_CHECK(in_source);

    // If the original is still ours, whatever is in the way is outdated: the coordinator's copy of
    // a persistent record, or another client's copy of a lock that has since passed to us.
    writes.clear();
    for (std::size_t i = 0; i < unsettled.size(); ++i) {
      const std::optional<Record>& record = (*found)[i];
      if (record && record->stat.in_this_session && record->value == unsettled[i].value) continue;
      // An unanswered write that has not landed yet may land after its lock is released, and bring
      // the record back. Only the end of the target session prevents that, and this error ends it.
      if (in_doubt[i]) co_return UnansweredCopy(unsettled[i].path);
      if (!(*in_source)[i] || !(*in_source)[i]->stat.in_this_session) continue;
      Write& write = writes.emplace_back(std::move(unsettled[i]));
      write.if_absent = !record;
      write.if_version = record ? std::optional(record->stat.version) : std::nullopt;
      write.guard.reset();
      // The record in the way is another session's copy. That session may end before this write
      // arrives, and a third may then create the record at the same version. So guard on the other
      // session's member record, which is deleted along with its copy and never comes back.
      if (record && record->stat.ephemeral && target->traits().guarded_writes) {
        write.guard = Guard{MemberPath(record->stat.session), std::nullopt};
      }
    }
    if (writes.empty()) break;
    if (target->loop().Now() >= deadline) {
      co_return MakeError(Error::kBadVersion, "another session has " + Quote(writes[0].path));
    }
    (void)co_await Sleep(target->loop(), milliseconds(20));
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal
