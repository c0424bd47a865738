// The stream is read on the caller's thread, which may block.
#include <fmt/core.h>
#include <metastore/dump.h>

#include <istream>

#include "core/store_core.h"
#include "core/text.h"
#include "migration/backup/dump_format.h"
#include "migration/client/dual_store.h"
#include "migration/control.h"
#include "migration/coordinator/access.h"
#include "migration/coordinator/counters.h"
#include "migration/pulsar/pulsar.h"

namespace metastore {
namespace {

using internal::Counters;
using internal::DumpedRecord;
using internal::DumpReader;
using internal::Quote;
using internal::Route;
using internal::StoreAccess;
using internal::StoreCore;

constexpr std::size_t kRecordsAtOnce = 2000;
constexpr std::size_t kBytesAtOnce = 8 << 20;
constexpr int kMostTries = 10;

// Clients learn of a new epoch one by one, so under running clients tokens could go back.
Future<void> RaiseEpoch(std::shared_ptr<StoreCore> core, Route route, std::uint32_t epoch) {
  if (route.epoch >= epoch) co_return absl::OkStatus();
  const auto members = co_await internal::ReadMembers(route.session);
  METASTORE_CO_CHECK(members);
  for (const internal::Member& member : *members) {
    if (member.session == route.session->id()) continue;
    core->log().Warn(fmt::format(
        "fencing tokens were not raised past the dumped store's, because {} is connected; if they "
        "must be, restore again with no client running",
        member.label));
    co_return absl::OkStatus();
  }
  internal::Marker marker;
  marker.epoch = epoch;
  co_return co_await internal::Activate(route.session, marker);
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
    if (gap > internal::kLargeCounter) {
      const auto present =
          co_await internal::retrying::Call(route.session, &Backend::NextSequence, counter.first);
      METASTORE_CO_CHECK(present);
      gap -= std::min(gap, *present);
    }
    numbers += gap;
    const bool reachable = counter.second <= traits.max_sequence;
    if (reachable && (large || gap <= internal::kLargeCounter)) continue;
    co_return MakeError(
        Error::kUnsupported,
        fmt::format("the sequence of {} is at {}, and {}", Quote(counter.first),
                    internal::FormatCount(counter.second),
                    reachable
                        ? "this store must count up to it one by one; pass --large-counters "
                          "to wait for that"
                        : "this store's end at " + internal::FormatCount(traits.max_sequence)));
  }
  co_return numbers;
}

// The counters' writes pass by the store's gate, so they must not have met a migration.
Future<void> ConcludeRestore(std::shared_ptr<StoreCore> core, Route route, std::uint32_t epoch) {
  const auto control = co_await internal::ReadControl(route.session);
  METASTORE_CO_CHECK(control);
  if (control->marker.state == internal::Marker::State::kProposed || control->claim ||
      control->flag.pauses() || control->flag.phase == MigrationPhase::kCompleted) {
    co_return MakeError(
        Error::kMigrationFailed,
        "a migration may have missed the sequence counters; restore again after it");
  }
  co_return co_await RaiseEpoch(core, route, epoch);
}

class Restorer {
 public:
  Restorer(Store store, const RestoreOptions& options)
      : store_(std::move(store)), core_(*StoreAccess::CoreOf(store_)), options_(options) {}

  // Reads the dump to its end, checking it against the store, and writing it if `write`.
  absl::Status Pass(std::istream& in, bool write) {
    DumpReader reader(in);
    for (bool more = true; more;) {
      std::vector<DumpedRecord> records;
      for (std::size_t bytes = 0;
           more && records.size() < kRecordsAtOnce && bytes < kBytesAtOnce;) {
        auto record = reader.Next();
        if (!record.ok()) return record.status();
        more = record->has_value();
        if (!more) break;
        if ((*record)->next_sequence > 0) counters_[(*record)->path] = (*record)->next_sequence;
        if (absl::Status status = CheckPlacement(**record); !status.ok()) return status;
        bytes += (*record)->value.size();
        if ((*record)->path != "/") records.push_back(**std::move(record));
      }
      for (int tries = 1; !records.empty() && (write || !options_.overwrite); ++tries) {
        if (absl::Status status = Apply(records, write, tries < kMostTries); !status.ok())
          return status;
      }
      if (write && options_.on_progress) options_.on_progress(reader.records(), records_);
    }
    records_ = reader.records();
    const std::uint32_t epoch =
        std::max<std::int64_t>(reader.epoch(), options_.above_token >> internal::kRevisionBits) + 1;
    return FinishPass(epoch, write);
  }

  std::uint64_t records() const { return records_; }

 private:
  // A plain copy of Pulsar's transactions makes a broker on Oxia deliver aborted messages.
  absl::Status CheckPlacement(const DumpedRecord& record) const {
    const auto placement = internal::pulsar::PlacementOf(record.path, record.value);
    if (!placement.ok() || !*placement || !(*placement)->partition_key) return absl::OkStatus();
    const auto route = HoldRoute(core_);
    if (!route.ok() || !(*route)->session->traits().places_records) return route.status();
    return MakeError(Error::kUnsupported,
                     fmt::format("{} belongs to Pulsar's transactions, which need partition keys "
                                 "here that a dump lacks; restore into ZooKeeper, and migrate that",
                                 Quote(record.path)));
  }

  // Checks the counters, and if `write`, restores them and the epoch.
  absl::Status FinishPass(std::uint32_t epoch, bool write) {
    const auto route = HoldRoute(core_);
    if (!route.ok()) return route.status();
    // The store may have moved away as part of a larger one.
    const absl::Status admitted =
        core_.Run([&] { return Future<void>::Ready((*route)->admit(internal::kMarkerPath)); })
            .Get();
    if (!admitted.ok()) return admitted;
    const auto total =
        core_.Run([&] { return CheckCounters(**route, counters_, options_.large_counters); }).Get();
    if (!total.ok() || !write) return total.status();
    for (internal::SequenceAdvancer advancer((*route)->session, counters_); !advancer.finished();) {
      const absl::Status stepped = core_.Run([&] { return advancer.Step(); }).Get();
      if (!stepped.ok()) return stepped;
      if (options_.on_counting && !options_.on_counting(advancer.counted(), *total)) {
        return MakeError(Error::kCancelled, "not all sequence counters have been restored");
      }
    }
    return core_.Run([&] { return ConcludeRestore(core_.shared_from_this(), **route, epoch); })
        .Get();
  }

  // Leaves in `records` those to look at again, if `may_repeat`.
  absl::Status Apply(std::vector<DumpedRecord>& records, bool write, bool may_repeat) {
    std::vector<Future<std::optional<Record>>> reads;
    reads.reserve(records.size());
    for (const DumpedRecord& record : records)
      reads.push_back(store_.Get(record.path, {.fresh = true}));
    std::vector<std::pair<std::size_t, PutOptions>> needed;
    for (std::size_t i = 0; i < records.size(); ++i) {
      const auto found = reads[i].Get();
      if (!found.ok()) return found.status();
      if (!*found) {
        if (absl::Status status = MayCreate(); !status.ok()) return status;
        needed.emplace_back(i, PutOptions{.if_absent = true});
      } else if ((*found)->value != records[i].value) {
        if (absl::Status status = MayReplace(records[i].path, **found); !status.ok()) return status;
        needed.emplace_back(i, PutOptions{.if_version = (*found)->stat.version});
      }
    }
    std::vector<Future<Written>> puts;
    for (const auto& [i, how] : needed) {
      if (write) puts.push_back(store_.Put(records[i].path, records[i].value, how));
    }
    std::vector<DumpedRecord> again;
    for (std::size_t i = 0; i < puts.size(); ++i) {
      const absl::Status status = puts[i].Get().status();
      const Error kind = ErrorOf(status);
      if (may_repeat && (kind == Error::kBadVersion || kind == Error::kOutcomeUnknown)) {
        again.push_back(std::move(records[needed[i].first]));
      } else if (!status.ok()) {
        return status;
      }
    }
    records = std::move(again);
    return absl::OkStatus();
  }

  absl::Status MayCreate() {
    if (std::exchange(lockout_checked_, true)) return absl::OkStatus();
    const auto route = HoldRoute(core_);
    if (!route.ok()) return route.status();
    return core_.Run([&] { return CheckNoLockout((*route)->session, core_.options()); }).Get();
  }

  absl::Status MayReplace(const std::string& path, const Record& found) const {
    if (options_.overwrite) return absl::OkStatus();
    // An implied parent, which a child earlier in the dump may have made.
    if (found.value.empty()) {
      const auto children = store_.Children(path).Get();
      if (!children.ok() || !children->empty()) return children.status();
    }
    return MakeError(Error::kBadVersion,
                     fmt::format("{} exists with another value; restore into an empty store, or "
                                 "pass --overwrite",
                                 Quote(path)));
  }

  const Store store_;
  StoreCore& core_;
  const RestoreOptions& options_;
  Counters counters_;
  bool lockout_checked_ = false;
  std::uint64_t records_ = 0;
};

}  // namespace

absl::StatusOr<std::uint64_t> Restore(std::string_view url, std::istream& in,
                                      const RestoreOptions& restore, const Options& options) {
  if (restore.above_token >> internal::kRevisionBits >= internal::kMaxEpoch) {
    return MakeError(Error::kInvalidArgument, "fencing tokens have no room above the one given");
  }
  Options writing = options;
  writing.inherit_acls = std::max(options.inherit_acls, InheritAcls::kOwnRecords);
  absl::StatusOr<Store> store = internal::OpenDualStore(url, writing);
  if (!store.ok()) return store.status();
  Restorer restorer(*std::move(store), restore);
  absl::Status status;
  if (const std::streampos start = in.tellg(); start != std::streampos(-1)) {
    status = restorer.Pass(in, /*write=*/false);
    in.clear();
    in.seekg(start);
  }
  if (status.ok()) status = restorer.Pass(in, /*write=*/true);
  if (!status.ok()) return status;
  return restorer.records();
}

}  // namespace metastore
