// The stream is written on the caller's thread, which may block.
#include <fmt/core.h>
#include <metastore/dump.h>

#include <ostream>

#include "core/store_core.h"
#include "core/text.h"
#include "migration/backup/dump_format.h"
#include "migration/client/dual_store.h"
#include "migration/control.h"
#include "migration/roots.h"

namespace metastore {
namespace {

using internal::DumpedRecord;
using internal::Quote;
using internal::StoreCore;

// Text on its way from the loop to the caller, who answers with the next parcel's promise.
struct Parcel {
  std::string text;
  std::uint64_t records = 0;
  // Absent in the last.
  std::optional<Promise<Promise<Parcel>>> taken;
};

class Dumper {
 public:
  explicit Dumper(Promise<Parcel> first) : next_(std::move(first)) {}

  static internal::Background Run(std::shared_ptr<StoreCore> core, std::string path,
                                  Promise<Parcel> first) {
    Dumper dumper(std::move(first));
    const absl::Status status = co_await dumper.Scan(core, path);
    if (!status.ok()) dumper.next_.Set(status);
  }

 private:
  Future<void> Scan(std::shared_ptr<StoreCore> core, std::string path) {
    const auto route = co_await core->CurrentRoute();
    METASTORE_CO_CHECK(route);
    const auto control = co_await internal::ReadControl(route->session);
    METASTORE_CO_CHECK(control);
    // A store that forwarded here has shown the commit, and with it a later epoch.
    if (control->marker.state == internal::Marker::State::kProposed &&
        control->marker.epoch == route->epoch) {
      co_return MakeError(Error::kMigrationFailed,
                          "the store holds a partial copy; dump " + control->marker.source);
    }
    const auto moved = co_await internal::MovedSubtrees::Read(route->session, *control);
    METASTORE_CO_CHECK(moved);
    if (const std::string* news = moved->NewsOf(path)) {
      co_return MakeError(
          Error::kMigrationFailed,
          fmt::format("{} may be stale here: {}; dump that store", Quote(path), *news));
    }
    text_ = internal::DumpHeader(path, route->epoch);
    const PageHandler take = [this](std::vector<Entry> page) { return Take(std::move(page)); };
    absl::Status status = co_await route->session->Scan(path, ScanOptions(), take);
    if (status.ok()) status = co_await route->confirm();
    METASTORE_CO_CHECK(status);
    if (!found_ && path != "/") {
      co_return MakeError(Error::kNotFound, Quote(path) + " does not exist");
    }
    Parcel last;
    last.text = text_ + internal::DumpTrailer(records_);
    last.records = records_;
    next_.Set(std::move(last));
    co_return absl::OkStatus();
  }

  Future<void> Take(std::vector<Entry> page) {
    for (Entry& entry : page) {
      if (!internal::IsData(entry.path)) continue;
      found_ = true;
      if (entry.record.stat.ephemeral) continue;
      absl::Status valid = ValidatePath(entry.path);
      if (valid.ok() && entry.record.value.size() > kMaxValueBytes) {
        valid = MakeError(Error::kInvalidArgument, Quote(entry.path) + " has an oversized value");
      }
      if (!valid.ok()) co_return Annotate(valid, "a record could not be restored");
      if (entry.path == "/") {
        entry.record.value.clear();
      } else {
        ++records_;
      }
      text_ += internal::DumpLine(
          DumpedRecord{std::move(entry.path), std::move(entry.record.value), entry.next_sequence});
    }
    if (!found_) co_return absl::OkStatus();
    Parcel parcel;
    parcel.text = std::exchange(text_, "");
    parcel.records = records_;
    auto taking = parcel.taken.emplace().future();
    next_.Set(std::move(parcel));
    auto next = co_await taking;
    METASTORE_CO_CHECK(next);
    next_ = *std::move(next);
    co_return absl::OkStatus();
  }

  Promise<Parcel> next_;
  std::string text_;
  std::uint64_t records_ = 0;
  bool found_ = false;
};

}  // namespace

absl::StatusOr<std::uint64_t> Dump(std::string_view url, std::ostream& out, const DumpOptions& dump,
                                   const Options& options) {
  if (absl::Status status = ValidatePath(dump.path); !status.ok()) return status;
  Options reading = options;
  reading.read_only = true;
  const absl::StatusOr<Store> store = internal::OpenDualStore(url, reading);
  if (!store.ok()) return store.status();

  Promise<Parcel> first;
  Future<Parcel> coming = first.future();
  const auto core = internal::StoreAccess::CoreOf(*store);
  core->loop()->Post([core, path = dump.path, first = std::move(first)]() mutable {
    Dumper::Run(core, path, std::move(first));
  });
  while (true) {
    absl::StatusOr<Parcel> parcel = coming.Get();
    if (!parcel.ok()) return parcel.status();
    if (parcel->taken) {
      Promise<Parcel> next;
      coming = next.future();
      parcel->taken->Set(std::move(next));
    }
    if (!out.write(parcel->text.data(), std::ssize(parcel->text)).flush()) {
      return MakeError(Error::kInternal, "cannot write the dump");
    }
    if (dump.on_progress) dump.on_progress(parcel->records);
    if (!parcel->taken) return parcel->records;
  }
}

}  // namespace metastore
