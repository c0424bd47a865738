// A restore goes through the dump twice: once to check it, and once to write it. The caller's
// thread, which may block, parses some records while the loop works on those before.
#include <fmt/core.h>
#include <metastore/dump.h>

#include <deque>
#include <istream>
#include <set>

#include "core/path.h"
#include "core/store_core.h"
#include "core/text.h"
#include "migration/backup/dump_reader.h"
#include "migration/backup/list_restorer.h"
#include "migration/backup/obstacles.h"
#include "migration/backup/open_target.h"
#include "migration/backup/pruner.h"
#include "migration/backup/record_writer.h"
#include "migration/backup/spool.h"
#include "migration/control.h"
#include "migration/coordinator/counters.h"
#include "migration/selection.h"

namespace metastore {
namespace internal::backup {
namespace {

constexpr std::size_t kRecordsAtOnce = 4000;
constexpr std::size_t kBytesAtOnce = 8 << 20;
// A dump whose records take no more memory than this is parsed only once.
constexpr std::size_t kKeptParsed = 64 << 20;
constexpr std::size_t kSpooledInMemory = 32 << 20;

using Records = std::vector<DumpedRecord>;

// Clients learn of a new epoch one by one, so under running clients tokens could go back.
Future<void> RaiseEpoch(std::shared_ptr<StoreCore> core, Route route, std::uint32_t epoch) {
  if (route.epoch >= epoch) co_return absl::OkStatus();
  const auto members = co_await ReadMembers(route.session);
  METASTORE_CO_CHECK(members);
  for (const Member& member : *members) {
    if (member.session == route.session->id()) continue;
    core->log().Warn(fmt::format(
        "fencing tokens were not raised past the dumped store's, because {} is connected; if they "
        "must be, restore again with no client running",
        member.label));
    co_return absl::OkStatus();
  }
  Marker marker;
  marker.epoch = epoch;
  co_return co_await Activate(route.session, marker);
}

// The store's present route, for the caller's thread. A session must be destroyed on its loop.
absl::StatusOr<std::shared_ptr<Route>> HoldRoute(StoreCore& core) {
  absl::StatusOr<Route> route = core.Run([&] { return core.CurrentRoute(); }).Get();
  if (!route.ok()) return route.status();
  return std::shared_ptr<Route>(new Route(*std::move(route)), [loop = core.loop()](Route* held) {
    loop->Post([owned = std::unique_ptr<Route>(held)] {});
  });
}

// Gives how many numbers the store must count through to reach `counters`.
Future<std::uint64_t> CheckCounters(Route route, Counters counters, bool large) {
  const Traits& traits = route.session->traits();
  std::uint64_t numbers = 0;
  for (const auto& counter : counters) {
    std::int64_t gap = traits.steps_sequences ? counter.second : 0;
    if (gap > kLargeCounter) {
      const auto present =
          co_await retrying::Call(route.session, &Backend::NextSequence, counter.first);
      METASTORE_CO_CHECK(present);
      gap -= std::min(gap, *present);
    }
    numbers += gap;
    const bool reachable = counter.second <= traits.max_sequence;
    if (reachable && (large || gap <= kLargeCounter)) continue;
    co_return MakeError(
        Error::kUnsupported,
        fmt::format("the sequence of {} is at {}, and {}", Quote(counter.first),
                    FormatCount(counter.second),
                    reachable ? "this store must count up to it one by one; pass --large-counters "
                                "to wait for that"
                              : "this store's end at " + FormatCount(traits.max_sequence)));
  }
  co_return numbers;
}

// The counters' writes pass by the store's gate, so they must not have met a migration.
Future<void> ConcludeRestore(std::shared_ptr<StoreCore> core, Route route, std::uint32_t epoch) {
  const auto control = co_await ReadControl(route.session);
  METASTORE_CO_CHECK(control);
  if (control->marker.state == Marker::State::kProposed || control->claim ||
      control->flag.pauses() || control->flag.phase == MigrationPhase::kCompleted) {
    co_return MakeError(
        Error::kMigrationFailed,
        "a migration may have missed the sequence counters; restore again after it");
  }
  co_return co_await RaiseEpoch(core, route, epoch);
}

class Restorer {
 public:
  Restorer(Target target, DumpHeader header, const RestoreOptions& options)
      : target_(std::move(target)),
        core_(*StoreAccess::CoreOf(target_.store)),
        header_(std::move(header)),
        options_(options),
        excluded_(options.exclude),
        obstacles_(core_, header_, options.drop_acls, options.drop_placement),
        lists_(core_),
        writer_(core_, target_.keeps_lists ? &lists_ : nullptr, options.overwrite,
                header_.version > 1),
        pruner_(core_) {}

  // Reads the rest of the dump, and changes no record.
  absl::Status Check(DumpReader& reader) {
    absl::Status status = CheckForwarding();
    if (status.ok() && target_.keeps_lists) status = OnLoop([this] { return lists_.Start(); });
    if (status.ok()) status = Pass(&Restorer::CheckSome, [&] { return ReadSome(reader); });
    total_ = done_;
    if (status.ok()) status = CheckExclusions();
    if (status.ok()) status = obstacles_.Verdict();
    if (status.ok()) status = CheckResumption();
    if (status.ok()) status = CountersToPass().status();
    if (status.ok() && options_.prune) status = SurveySurplus(reader.omissions());
    if (status.ok()) Warn(reader.omissions());
    return status;
  }

  absl::StatusOr<std::uint64_t> Restore(DumpReader& reader) {
    absl::Status status =
        Pass(&Restorer::WriteSome, [&] { return kept_ ? TakeKept() : ReadSome(reader); });
    if (status.ok()) status = Prune();
    if (status.ok()) status = RestoreCountersAndEpoch();
    // After a failure the interim lists stay, so that the same login can go on.
    if (status.ok() || target_.temporary_login) {
      status.Update(OnLoop([this] { return lists_.Finish(!target_.temporary_login); }));
    }
    if (status.ok() && target_.keeps_lists && header_.own_acl) {
      status =
          OnLoop([this] { return lists_.ProtectOwnRecords(header_.own_acl, options_.overwrite); });
    }
    if (!status.ok()) return status;
    return total_;
  }

 private:
  using Handler = Future<void> (Restorer::*)(Records&);

  template <typename Work>
  absl::Status OnLoop(Work work) {
    return core_.Run(std::move(work)).Get();
  }

  // Gives each part that `read` yields to `handler`, on the loop and one at a time.
  absl::Status Pass(Handler handler, const std::function<absl::StatusOr<Records>()>& read) {
    done_ = 0;
    absl::StatusOr<Records> next = read();
    while (next.ok() && !next->empty()) {
      if (options_.should_stop && options_.should_stop()) {
        return MakeError(Error::kCancelled, "the restore was stopped");
      }
      Records part = *std::move(next);
      done_ += std::ranges::count_if(part, [](const auto& record) { return record.path != "/"; });
      Future<void> handling = core_.Run([&] { return (this->*handler)(part); });
      try {
        next = read();
      } catch (...) {
        // The stream may throw, and the loop is using this object.
        handling.Get().IgnoreError();
        throw;
      }
      if (absl::Status handled = handling.Get(); !handled.ok()) return handled;
      if (handler == &Restorer::CheckSome) {
        Keep(std::move(part));
      } else if (options_.on_progress) {
        options_.on_progress(done_, total_);
      }
    }
    return next.status();
  }

  void Keep(Records part) {
    for (const DumpedRecord& record : part) {
      const std::size_t entries = (record.acl ? record.acl->size() : 0) +
                                  (record.placement ? record.placement->indexes.size() + 1 : 0);
      kept_bytes_ += (1 + entries) * sizeof record + record.path.size() + record.value.size();
    }
    if (kept_bytes_ > kKeptParsed) kept_.reset();
    if (kept_) kept_->push_back(std::move(part));
  }

  absl::StatusOr<Records> TakeKept() {
    if (kept_->empty()) return Records();
    Records part = std::move(kept_->front());
    kept_->pop_front();
    return part;
  }

  // Empty at the end.
  absl::StatusOr<Records> ReadSome(DumpReader& reader) {
    Records records;
    for (std::size_t bytes = 0; records.size() < kRecordsAtOnce && bytes < kBytesAtOnce;) {
      auto record = reader.Next();
      if (!record.ok()) return record.status();
      if (!*record) break;
      if (const std::string* name = excluded_.Find((*record)->path)) {
        matched_.insert(*name);
        if (*name != "/") continue;
        (*record)->value.clear();
      }
      bytes += (*record)->value.size();
      records.push_back(**std::move(record));
    }
    return records;
  }

  Future<void> CheckSome(Records& records) {
    for (const DumpedRecord& record : records) {
      if (target_.keeps_lists) lists_.Fingerprint(record);
      if (record.next_sequence > 0) counters_[record.path] = record.next_sequence;
      if (!options_.prune || (record.path == "/" && record.value.empty())) continue;
      if (!IsWithin(record.path, header_.root)) {
        co_return MakeError(Error::kInvalidArgument,
                            fmt::format("cannot prune: the dump is of {}, yet it has {}",
                                        Quote(header_.root), Quote(record.path)));
      }
      pruner_.Keep(record.path);
    }
    const absl::Status searched = co_await obstacles_.Search(records);
    if (!searched.ok() || obstacles_.any()) co_return searched;
    co_return co_await writer_.Check(records);
  }

  Future<void> WriteSome(Records& records) {
    if (options_.drop_placement || !core_.traits().places_records) {
      for (DumpedRecord& record : records) record.placement = nullptr;
    }
    co_return co_await writer_.Restore(records);
  }

  absl::Status CheckResumption() {
    lists_.VerifyNote();
    if (!lists_.resuming()) return writer_.first_closed();
    // They were restored before the note was written, and their records may be closed by now.
    counters_.clear();
    if (!writer_.first_closed().ok()) {
      core_.log().Warn(
          "finishing an interrupted restore of this dump; the records that it has already closed "
          "to this login are not compared again");
    }
    return absl::OkStatus();
  }

  // "/a/" is a key of its own. If it was meant for the subtree, that would be written or pruned.
  absl::Status CheckExclusions() const {
    for (const std::string& name : excluded_.names()) {
      if (matched_.contains(name) || (ValidatePath(name).ok() && Trim(name) == name)) continue;
      if (*excluded_.Find(name) != name) continue;
      return MakeError(Error::kInvalidArgument,
                       fmt::format("cannot exclude {}: the dump has no such key, and a subtree is "
                                   "named like \"/a/b\"",
                                   Quote(name)));
    }
    return absl::OkStatus();
  }

  absl::Status SurveySurplus(const std::vector<Omission>& omissions) {
    std::vector<std::string> spared = options_.exclude;
    for (const Omission& omission : omissions) spared.push_back(omission.name);
    return OnLoop(
        [&] { return pruner_.Survey(header_.root, Exclusions(spared), header_.version > 1); });
  }

  void Warn(const std::vector<Omission>& omissions) const {
    if (const std::string caveat = obstacles_.Caveat(); !caveat.empty()) core_.log().Warn(caveat);
    const auto first = std::ranges::find(omissions, true, &Omission::unreadable);
    if (first == omissions.end()) return;
    core_.log().Warn(
        fmt::format("the dump lacks subtrees that it could not read: {} in all, first {}",
                    FormatCount(std::ranges::count(omissions, true, &Omission::unreadable)),
                    Quote(first->name)));
  }

  absl::Status Prune() {
    while (!pruner_.finished()) {
      if (options_.should_stop && options_.should_stop()) {
        return MakeError(Error::kCancelled, "not all records have been pruned");
      }
      const auto paths = core_.Run([this] { return pruner_.Step(); }).Get();
      if (!paths.ok()) return paths.status();
      for (const std::string& path : *paths) {
        if (options_.on_pruned) options_.on_pruned(path);
      }
    }
    return absl::OkStatus();
  }

  // Whoever restores by an old URL may mean to undo the move, and not to take the live store back
  // in time.
  absl::Status CheckForwarding() {
    const auto info = target_.store.Info().Get();
    if (!info.ok() || info->forwarded_from.empty()) return info.status();
    const std::string moved = info->forwarded_from.front() + " has moved to " + info->url;
    if (options_.prune) {
      return MakeError(Error::kInvalidArgument,
                       "cannot prune: " + moved +
                           "; give that URL to put the dump in place of the live records, or use "
                           "`migrate start --replace` to move back");
    }
    core_.log().Warn(moved + ", so the dump is restored there");
    return absl::OkStatus();
  }

  // How many numbers the store must count through, if it can reach the counters at all.
  absl::StatusOr<std::uint64_t> CountersToPass() {
    const auto route = HoldRoute(core_);
    if (!route.ok()) return route.status();
    // The store may have moved away as part of a larger one.
    const absl::Status admitted =
        OnLoop([&] { return Future<void>::Ready((*route)->admit(kMarkerPath)); });
    if (!admitted.ok()) return admitted;
    return core_.Run([&] { return CheckCounters(**route, counters_, options_.large_counters); })
        .Get();
  }

  absl::Status RestoreCountersAndEpoch() {
    const auto total = CountersToPass();
    if (!total.ok()) return total.status();
    const auto route = HoldRoute(core_);
    if (!route.ok()) return route.status();
    for (SequenceAdvancer advancer((*route)->session, counters_); !advancer.finished();) {
      const absl::Status stepped = OnLoop([&] { return advancer.Step(); });
      if (!stepped.ok()) return stepped;
      if (options_.on_counting && !options_.on_counting(advancer.counted(), *total)) {
        return MakeError(Error::kCancelled, "not all sequence counters have been restored");
      }
    }
    const std::uint32_t epoch =
        std::max<std::int64_t>(header_.epoch, options_.above_token >> kRevisionBits) + 1;
    return OnLoop([&] { return ConcludeRestore(core_.shared_from_this(), **route, epoch); });
  }

  const Target target_;
  StoreCore& core_;
  const DumpHeader header_;
  const RestoreOptions& options_;
  const Exclusions excluded_;

  // The caller's thread alone uses these.
  std::set<std::string> matched_;
  // All the parts that have been checked, unless they have grown too large.
  std::optional<std::deque<Records>> kept_{std::in_place};
  std::size_t kept_bytes_ = 0;
  std::uint64_t done_ = 0;
  std::uint64_t total_ = 0;

  // The loop uses these, and the caller's thread only while the loop has no work of ours.
  Counters counters_;
  Obstacles obstacles_;
  ListRestorer lists_;
  RecordWriter writer_;
  Pruner pruner_;
};

absl::StatusOr<std::uint64_t> RestoreStream(std::string_view url, std::istream& in,
                                            const RestoreOptions& restore, const Options& options) {
  const std::streampos start = in.tellg();
  const bool seeks = start != std::streampos(-1);
  Spool copy(kSpooledInMemory);
  DumpReader first(in, seeks ? nullptr : &copy);
  if (absl::Status status = first.ReadHeader(); !status.ok()) return status;
  if (restore.prune && first.header().root.empty()) {
    return MakeError(Error::kInvalidArgument,
                     "cannot prune: the dump's header does not name the \"root\" that was dumped");
  }
  absl::StatusOr<Target> target =
      OpenTarget(url, options, first.header().acls && !restore.drop_acls);
  if (!target.ok()) return target.status();
  Restorer restorer(*std::move(target), first.header(), restore);
  absl::Status status = restorer.Check(first);
  if (status.ok()) status = copy.Rewind();
  if (!status.ok()) return status;

  if (seeks) {
    in.clear();
    in.seekg(start);
  }
  DumpReader second(seeks ? in : copy.in());
  if (status = second.ReadHeader(); !status.ok()) return status;
  return restorer.Restore(second);
}

}  // namespace
}  // namespace internal::backup

absl::StatusOr<std::uint64_t> Restore(std::string_view url, std::istream& in,
                                      const RestoreOptions& restore, const Options& options) {
  if (restore.above_token >> internal::kRevisionBits >= internal::kMaxEpoch) {
    return MakeError(Error::kInvalidArgument, "fencing tokens have no room above the one given");
  }
  return internal::backup::RestoreStream(url, in, restore, options);
}

}  // namespace metastore
