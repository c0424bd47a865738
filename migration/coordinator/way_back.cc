// What an attempt does besides, if its target is a store that the data has come from.
//
// That store goes on forwarding until after the commit, so no client sees it while it is cleared
// and filled. Activate then ends the forwarding. docs/architecture.md has the whole argument.
#include <fmt/core.h>

#include <algorithm>

#include "core/path.h"
#include "core/text.h"
#include "migration/acls/admission.h"
#include "migration/coordinator/attempt.h"
#include "migration/coordinator/recovery.h"
#include "migration/coordinator/wipe.h"
#include "migration/seal/seal.h"

namespace metastore::internal {
namespace {

constexpr std::ptrdiff_t kOldListsAtOnce = 5000;

// Whether `store` has a record at or below the excluded `name`.
Future<bool> HoldsAnything(std::shared_ptr<Session> store, std::string name) {
  // No client can write a key that is no valid path.
  if (!ValidatePath(name).ok()) co_return false;
  const PageHandler stop = [](const std::vector<Entry>& page) {
    return page.empty() ? Succeeded() : Future<void>::Ready(MakeError(Error::kCancelled, "found"));
  };
  Future<void> scanning =
      retrying::Repeat(store, [&] { return store->Scan(name, ScanOptions(), stop); });
  const absl::Status scanned = co_await scanning;
  const Error kind = ErrorOf(scanned);
  if (kind == Error::kCancelled || kind == Error::kPermissionDenied) co_return true;
  METASTORE_CO_CHECK(scanned);
  co_return false;
}

// Those of `names` at which `store` holds anything.
Future<std::vector<std::string>> Occupied(std::shared_ptr<Session> store,
                                          std::vector<std::string> names) {
  std::vector<Future<bool>> scans;
  scans.reserve(names.size());
  for (const std::string& name : names) scans.push_back(HoldsAnything(store, name));
  std::vector<std::string> occupied;
  for (std::size_t i = 0; i < names.size(); ++i) {
    Future<bool> scan = std::move(scans[i]);
    const auto holds = co_await scan;
    METASTORE_CO_CHECK(holds);
    if (*holds) occupied.push_back(names[i]);
  }
  co_return occupied;
}

std::string Named(std::vector<std::string> paths, std::size_t count) {
  std::ranges::sort(paths);
  for (std::string& path : paths) path = Quote(path);
  return Enumerate(paths, count);
}

void AddObstacles(const Sample& sample, std::string_view fault, std::string_view remedy,
                  MigrationPlan& plan) {
  if (sample.count == 0) return;
  plan.blockers.push_back(
      fmt::format("{}: {}; {}", Named(sample.paths, sample.count), fault, remedy));
  for (const std::string& path : sample.paths) {
    plan.obstacles.push_back(fmt::format("{}: {}", Printable(path), fault));
  }
}

}  // namespace

// Nothing is written in the target before it is known to be an ancestor.
Future<void> Attempt::ExamineAncestry() {
  const auto store = co_await op_->Dial(target_url_, /*read_only=*/true, /*tries=*/4);
  if (!store.ok()) co_return Failed(MessageOf(store.status()));
  const SessionScope scope(*store);
  const auto old = co_await ReadControl(*store);
  METASTORE_CO_CHECK(old);
  if (old->claim && old->claim->value == control_.claim->value) {
    co_return Failed(ItselfBlocker(options_));
  }
  const bool moved_by_pulsar = old->flag.phase == MigrationPhase::kCompleted && !old->flag.ours();
  if (old->pulsar || control_.pulsar || moved_by_pulsar) {
    co_return Failed(
        "Pulsar uses this data, and its brokers cannot follow a move back; stop them, and move to "
        "an empty chroot instead");
  }
  auto copied = co_await ProveAncestor(op_, source_, control_, *old);
  METASTORE_CO_CHECK(copied);
  way_back_.emplace();
  way_back_->left_by = old->flag.attempt;
  way_back_->copied = *std::move(copied);
  const auto root = co_await FindCopiedRoot(*store, way_back_->left_by);
  METASTORE_CO_CHECK(root);
  way_back_->outdated_root = *root;
  co_return co_await LiftSeal(*store);
}

Future<void> Attempt::LiftSeal(std::shared_ptr<Session> store) {
  const auto sealed = co_await IsSealed(store);
  METASTORE_CO_CHECK(sealed);
  const auto debts = co_await ReadOwedSeals(source_);
  METASTORE_CO_CHECK(debts);
  const bool inherited = std::ranges::count(*debts, way_back_->left_by, &OwedSeal::left_by) != 0;
  if (only_plans_ && *sealed) {
    way_back_->sealed = true;
    plan_.notes.emplace_back(
        "the target is sealed, so its rights and limits were not tried, nor whether its "
        "credentials "
        "need an `acl`; `migrate start` lifts the seal, and seals it again unless the move "
        "commits");
  }
  if (only_plans_ || (!*sealed && !inherited)) co_return stopped_;
  const auto owed = co_await OweSeal(source_, way_back_->left_by, target_url_);
  METASTORE_CO_CHECK(owed);
  way_back_->owed_seal = *owed;
  if (!*sealed) co_return stopped_;
  stall_.Cancel();
  const auto lifted = co_await UnsealStore(op_, target_url_);
  ExpectProgress();
  if (lifted.ok() && lifted->failures.empty()) co_return stopped_;
  // Without the seal's key nothing was lifted.
  if (ErrorOf(lifted) == Error::kPermissionDenied && !inherited) {
    way_back_->owed_seal.reset();
    (void)co_await ForgetSeal(source_, *owed);
  }
  co_return Failed("cannot lift the target's seal: " +
                   (lifted.ok() ? Enumerate(lifted->failures, lifted->failures.size())
                                : MessageOf(lifted.status())));
}

// What stayed in the target when it moved is still in use there, so this move leaves it alone too.
// A name at which only the source holds anything by now is moved like any other, unless the source
// had it before the data came back.
Future<std::vector<std::string>> Attempt::InheritExclusions(Exclusions chosen) {
  std::vector<std::string> names = target_control_.flag.excluded;
  std::erase(names, "/");
  const auto in_source = co_await Occupied(source_, names);
  METASTORE_CO_CHECK(in_source);
  const auto in_both = co_await Occupied(target_, *in_source);
  METASTORE_CO_CHECK(in_both);
  const std::string page = way_back_->left_by + "-kept";
  const auto kept = co_await LoadPages(source_, page);
  METASTORE_CO_CHECK(kept);
  std::vector<std::string> all = chosen.names();
  for (const std::string& name : names) {
    if (std::ranges::count(*in_source, name) > std::ranges::count(*in_both, name)) {
      if (std::ranges::count(*kept, KeyOf(name)) != 0) all.push_back(name);
      continue;
    }
    all.push_back(name);
    way_back_->left_there.push_back(name);
    if (chosen.Find(name) == nullptr) way_back_->must_be_absent.push_back(name);
  }
  co_return all;
}

Future<void> Attempt::ExamineOldStore() {
  // A session that was paused for the move out may still believe that it has this store.
  const auto members = co_await ReadMembers(target_);
  METASTORE_CO_CHECK(members);
  for (const Member& member : *members) {
    if (member.acknowledged != way_back_->left_by) continue;
    plan_.blockers.push_back(fmt::format(
        "{} still has its session from before the target moved; resume or stop it, and let that "
        "session expire",
        member.label));
  }

  OldStore& old =
      way_back_->old_store.emplace(target_, target_control_, std::move(way_back_->copied), source_);
  const bool acls = target_->traits().access_lists && !way_back_->sealed;
  Future<OldStore::Findings> inspecting =
      old.Inspect(way_back_->left_there, selection_->exclusions(), acls, AsCheckpoint());
  auto found = co_await inspecting;
  METASTORE_CO_CHECK(found);
  way_back_->log = old.log();
  AddObstacles(found->written,
               old.lacks_table() ? "it differs from the source's, and nothing is left to tell "
                                   "whether an outsider has written it"
                                 : "an outsider has written it in the target since that moved",
               "give it the same value in the source, delete it in the target, or --exclude it",
               plan_);
  AddObstacles(found->ephemeral, "it is ephemeral in the target, and its owner does not take part",
               "stop that client, or --exclude it", plan_);
  AddObstacles(found->unreadable, "the coordinator may not read it in the target",
               "use a login that may, or --exclude it", plan_);
  const bool partial = target_control_.marker.state == Marker::State::kProposed;
  AddObstacles(
      found->revived, "it is excluded, so its outdated value in the target would be served",
      partial ? "run `migrate abort` first" : "delete it in the target, or exclude less", plan_);
  if (found->deleted.count != 0) {
    plan_.notes.push_back(
        fmt::format("an outsider has deleted {} in the target, and the move brings that back",
                    Named(found->deleted.paths, found->deleted.count)));
  }
  if (old.contents() == Replacement::Contents::kOutdated) WarnOfClearing(found->outdated);
  if (acls) {
    const std::vector<std::string> flag(1, target_control_.flag_path);
    const auto closed = co_await retrying::Call(target_, &Backend::Restricted, flag);
    METASTORE_CO_CHECK(closed);
    if (closed->empty()) way_back_->own_list = OpenList();
  }
  co_return co_await ExamineOldLists(std::move(found->restricted));
}

// The operator may have kept the old store as a fallback, and expects no harm of a rehearsal.
void Attempt::WarnOfClearing(std::uint64_t outdated) {
  if (outdated == 0) return;
  const std::string deletes = fmt::format("deletes {} outdated record{} in the target",
                                          FormatCount(outdated), outdated == 1 ? "" : "s");
  if (options_.rehearse && !options_.reuse_target) {
    plan_.blockers.push_back(fmt::format(
        "even a rehearsal {}; use `migrate plan`, which deletes nothing, or pass --reuse-target if "
        "you do not keep that store as a fallback",
        deletes));
  } else if (only_plans_) {
    plan_.notes.push_back(
        fmt::format("the move {} before it copies, and a failure does not undo that", deletes));
  }
}

// The target's protected records keep their lists, so the coordinator must be able to write them.
Future<void> Attempt::ExamineOldLists(std::vector<std::string> paths) {
  if (paths.empty()) co_return stopped_;
  const auto identity = co_await FindIdentity(target_);
  METASTORE_CO_CHECK(identity);
  Sample closed;
  Sample opened;
  ListSamples samples;
  while (!paths.empty()) {
    const auto first = paths.end() - std::min(std::ssize(paths), kOldListsAtOnce);
    const std::vector<std::string> some(first, paths.end());
    paths.erase(first, paths.end());
    const auto lists = co_await retrying::Call(target_, &Backend::GetAccessLists, some);
    METASTORE_CO_CHECK(lists);
    Result<std::vector<Result<AccessList>>> originals = std::vector<Result<AccessList>>();
    if (demands_.lists)
      originals = co_await retrying::Call(source_, &Backend::GetAccessLists, some);
    METASTORE_CO_CHECK(originals);
    for (std::size_t i = 0; i < some.size(); ++i) {
      const Result<AccessList>& list = (*lists)[i];
      if (ErrorOf(list) == Error::kNotFound) continue;
      if (!list.ok() || !identity->MayDoAll(*list)) closed.Add(some[i]);
      if (list.ok()) samples.Add(some[i], *list);
      if (demands_.lists && (*originals)[i].ok() && *(*originals)[i] == *OpenList()) {
        opened.Add(some[i]);
      }
    }
    const absl::Status go_on = Progress(Activity::kUnchanged, 0);
    METASTORE_CO_CHECK(go_on);
  }
  AddObstacles(closed, "its access list in the target would not let the coordinator replace it",
               "use a login for the target that has every right in that list, or delete it there",
               plan_);
  AddObstacles(opened,
               "it is protected in the target, and would become as open as it is in the source",
               "make the two lists equal, or pass --drop-acls to keep the target's lists", plan_);
  if (demands_.lists) co_return stopped_;
  way_back_->list_samples = samples.paths();
  plan_.notes.emplace_back(
      "records that the target has keep their access lists, so clients need their logins there");
  co_return stopped_;
}

Future<std::vector<std::string>> Attempt::LateBlockersOfWayBack() {
  std::vector<std::string> blockers;
  const auto clashes = co_await Occupied(source_, way_back_->must_be_absent);
  METASTORE_CO_CHECK(clashes);
  if (!clashes->empty()) {
    blockers.push_back(fmt::format(
        "{}: the source has records there, and the target has its own, which were excluded when it "
        "moved; delete the source's, or --exclude them to leave them behind",
        Named(*clashes, clashes->size())));
  }
  const auto members = co_await ReadMembers(source_);
  METASTORE_CO_CHECK(members);
  for (const Member& member : *members) {
    if (member.is_operator || member.capabilities) continue;
    blockers.push_back(fmt::format(
        "{} is of release 0.1.0, which would lose its session and its locks in a move back; "
        "upgrade it, or stop it for the move",
        member.label));
  }
  co_return blockers;
}

// Until this has ended, the marker says that the store holds what it held before. So an attempt
// that fails here, or dies, leaves to the next one whatever an outsider has written.
Future<void> Attempt::ClearOldStore() {
  const auto sealed = co_await IsSealed(target_);
  METASTORE_CO_CHECK(sealed);
  if (*sealed) co_return Failed("someone has sealed the target meanwhile; start again");
  const absl::Status shut_out = co_await ShutOutFormerMembers(target_);
  METASTORE_CO_CHECK(shut_out);

  const std::optional<Guard> guard = GuardOn(*target_, *proposal_);
  CopyLog& log = *way_back_->log;
  absl::Status status = co_await log.Save(guard);
  METASTORE_CO_CHECK(status);
  const auto own_list = co_await ListOfOwnLogins(target_);
  METASTORE_CO_CHECK(own_list);

  OldStoreRules rules;
  rules.spared = flag_.excluded;
  rules.keeps_open = *own_list != nullptr && !demands_.lists;
  rules.vet = [this](const Entry& entry) {
    return way_back_->old_store->MayDelete(entry) ? stopped_ : WrittenByOutsider(entry.path);
  };
  status = co_await Wipe(target_, guard, AsCheckpoint(), &rules);
  METASTORE_CO_CHECK(status);
  for (const std::string& path : rules.emptied) log.Note(path);
  for (const std::string& name : flag_.excluded) {
    if (name != "/" && ValidatePath(name).ok()) log.Note(ParentOf(name));
  }
  for (const auto& root : inner_roots_) log.Note(root.first);
  status = co_await log.Save(guard);
  METASTORE_CO_CHECK(status);
  const std::function<bool(const std::string&)> of_earlier_stay = [this](const std::string& page) {
    return !page.starts_with(way_back_->left_by);
  };
  (void)co_await DeletePages(target_, of_earlier_stay, guard);
  status = co_await NoteWhatStays(guard);
  METASTORE_CO_CHECK(status);
  if (way_back_->outdated_root && selection_->Takes("/")) {
    Write blank = Write::Put("/", "");
    blank.if_version = way_back_->outdated_root;
    blank.guard = guard;
    const auto blanked = co_await retrying::Commit(target_, blank);
    if (!blanked.ok()) co_return CannotCopy(blanked.status(), blank.path);
  }
  way_back_->old_store.reset();

  Marker marker = *Marker::Parse(proposal_->value);
  marker.replacing->contents = Replacement::Contents::kCopy;
  marker.replacing->spared = flag_.excluded;
  Write write = Write::Put(kMarkerPath, marker.Serialize());
  const auto written = co_await Swap(target_, proposal_, write);
  METASTORE_CO_CHECK(written);
  proposal_ = *written;
  co_return stopped_;
}

// So that a move away again leaves these names alone as well.
Future<void> Attempt::NoteWhatStays(std::optional<Guard> guard) {
  std::vector<std::string> names = flag_.excluded;
  std::erase(names, "/");
  const auto held = co_await Occupied(target_, names);
  METASTORE_CO_CHECK(held);
  Words keys;
  for (const std::string& name : *held) keys.push_back(KeyOf(name));
  Future<void> saving =
      SavePages(target_, flag_.attempt + "-kept", keys, guard, way_back_->own_list);
  co_return co_await saving;
}

// After the commit. Whatever of this stays does no harm.
Future<void> Attempt::TidyAfterWayBack() {
  if (way_back_->owed_seal) (void)co_await ForgetSeal(source_, *way_back_->owed_seal);
  const std::function<bool(const std::string&)> of_this_stay = [this](const std::string& page) {
    return page.starts_with(way_back_->left_by);
  };
  (void)co_await DeletePages(target_, of_this_stay, std::nullopt);
  co_return co_await WithdrawNotices(op_, target_);
}

}  // namespace metastore::internal
