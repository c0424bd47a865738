// The stream is read on the caller's thread, which may block.
#include <fmt/core.h>
#include <metastore/dump.h>

#include <istream>
#include <map>

#include "core/switchboard.h"
#include "core/text.h"
#include "migration/control.h"
#include "migration/dual_store.h"
#include "migration/dump_format.h"

namespace metastore {
namespace {

using internal::BoardOf;
using internal::DumpedRecord;
using internal::DumpReader;
using internal::Quote;
using internal::Route;
using internal::Switchboard;

constexpr std::size_t kRecordsAtOnce = 2000;
constexpr std::size_t kBytesAtOnce = 8 << 20;

// Clients learn of a new epoch one by one, so under running clients tokens could go back.
Future<void> RaiseEpoch(std::shared_ptr<Switchboard> board, Route route, std::uint32_t epoch) {
  if (route.epoch >= epoch) co_return absl::OkStatus();
  const auto members = co_await internal::ReadMembers(route.session);
  METASTORE_CO_CHECK(members);
  for (const internal::Member& member : *members) {
    if (member.session == route.session->id()) continue;
    board->log().Warn(fmt::format(
        "fencing tokens were not raised past the dumped store's, because {} is connected; if they "
        "must be, restore again with no client running",
        member.label));
    co_return absl::OkStatus();
  }
  internal::Marker marker;
  marker.epoch = epoch;
  co_return co_await internal::Activate(route.session, marker);
}

// These writes pass by the store's gate, so they must not meet a migration.
Future<void> RestoreCounters(std::shared_ptr<Switchboard> board,
                             std::map<std::string, std::int64_t> counters, std::uint32_t epoch) {
  const auto route = co_await internal::CurrentRoute(board);
  METASTORE_CO_CHECK(route);
  const std::shared_ptr<internal::Session> session = route->session;
  while (!counters.empty()) {
    std::vector<Future<void>> advancing;
    while (!counters.empty() && advancing.size() < 200) {
      const auto counter = counters.extract(counters.begin());
      advancing.push_back(session->AdvanceSequence(counter.key(), counter.mapped()));
    }
    const absl::Status advanced = co_await internal::AllOf(std::move(advancing));
    METASTORE_CO_CHECK(advanced);
  }
  const auto control = co_await internal::ReadControl(session);
  METASTORE_CO_CHECK(control);
  if (control->marker.state == internal::Marker::State::kProposed || control->claim ||
      control->flag.pauses() || control->flag.phase == MigrationPhase::kCompleted) {
    co_return MakeError(
        Error::kMigrationFailed,
        "a migration may have missed the sequence counters; restore again after it");
  }
  co_return co_await RaiseEpoch(board, *route, epoch);
}

class Restorer {
 public:
  Restorer(Store store, const RestoreOptions& options)
      : store_(std::move(store)), options_(options) {}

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
        bytes += (*record)->value.size();
        if ((*record)->path != "/") records.push_back(**std::move(record));
      }
      while (!records.empty() && (write || !options_.overwrite)) {
        if (absl::Status status = Apply(records, write); !status.ok()) return status;
      }
      if (write && options_.on_progress) options_.on_progress(reader.records(), records_);
    }
    records_ = reader.records();
    if (!write) return absl::OkStatus();
    const auto board = BoardOf(store_);
    const std::uint32_t epoch =
        std::max<std::int64_t>(reader.epoch(), options_.above_token >> internal::kRevisionBits) + 1;
    return board->Run([&] { return RestoreCounters(board, counters_, epoch); }).Get();
  }

  std::uint64_t records() const { return records_; }

 private:
  // Leaves in `records` those to look at again.
  absl::Status Apply(std::vector<DumpedRecord>& records, bool write) {
    std::vector<Future<std::optional<Record>>> reads;
    reads.reserve(records.size());
    for (const DumpedRecord& record : records)
      reads.push_back(store_.Get(record.path, {.fresh = true}));
    std::vector<std::pair<std::size_t, PutOptions>> needed;
    for (std::size_t i = 0; i < records.size(); ++i) {
      const auto found = reads[i].Get();
      if (!found.ok()) return found.status();
      if (!*found) {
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
      if (ErrorOf(status) == Error::kBadVersion || ErrorOf(status) == Error::kOutcomeUnknown) {
        again.push_back(std::move(records[needed[i].first]));
      } else if (!status.ok()) {
        return status;
      }
    }
    records = std::move(again);
    return absl::OkStatus();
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
  const RestoreOptions& options_;
  std::map<std::string, std::int64_t> counters_;
  std::uint64_t records_ = 0;
};

}  // namespace

absl::StatusOr<std::uint64_t> Restore(std::string_view url, std::istream& in,
                                      const RestoreOptions& restore, const Options& options) {
  if (restore.above_token >> internal::kRevisionBits >= internal::kMaxEpoch) {
    return MakeError(Error::kInvalidArgument, "fencing tokens have no room above the one given");
  }
  absl::StatusOr<Store> store = internal::OpenDualStore(url, options);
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
