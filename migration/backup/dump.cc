// The loop reads the store. The caller's thread, which may block, sorts and writes the lines.
#include <fmt/core.h>
#include <metastore/dump.h>

#include <algorithm>
#include <ostream>

#include "core/path.h"
#include "core/store_core.h"
#include "core/text.h"
#include "migration/acls/rights.h"
#include "migration/backup/dump_format.h"
#include "migration/backup/line_sorter.h"
#include "migration/client/dual_store.h"
#include "migration/control.h"
#include "migration/roots.h"
#include "migration/selection.h"

namespace metastore {
namespace internal::backup {
namespace {

constexpr std::size_t kSortedInMemory = 64 << 20;
constexpr int kMostListReads = 8;

// Records on their way from the loop to the caller, who answers with the next parcel's promise.
struct Parcel {
  Parcel() = default;

  std::vector<DumpedRecord> records;
  std::vector<Omission> omissions;
  std::vector<absl::Status> faults;
  // Absent in the last, which has the header.
  std::optional<Promise<Promise<Parcel>>> taken;
  DumpHeader header;
};

// kMigrationFailed unless the store is the one in service for `path`.
Future<void> CheckIsCurrent(Route route, std::string path) {
  const auto control = co_await ReadControl(route.session);
  METASTORE_CO_CHECK(control);
  // A store that forwarded here has shown the commit, and with it a later epoch.
  if (control->marker.state == Marker::State::kProposed && control->marker.epoch == route.epoch) {
    co_return MakeError(Error::kMigrationFailed,
                        "the store holds a partial copy; dump " + control->marker.source);
  }
  const auto moved = co_await MovedSubtrees::Read(route.session, *control);
  METASTORE_CO_CHECK(moved);
  const std::string* news = moved->NewsOf(path);
  if (news == nullptr) co_return absl::OkStatus();
  co_return MakeError(Error::kMigrationFailed,
                      fmt::format("{} may be stale here: {}; dump that store", Quote(path), *news));
}

DumpedRecord ToDumped(Entry entry) {
  DumpedRecord record;
  record.null_value = entry.record.stat.null_value && entry.path != "/";
  if (entry.next_sequence > 0 && ValidatePath(entry.path).ok()) {
    record.next_sequence = entry.next_sequence;
  }
  record.path = std::move(entry.path);
  record.value = std::move(entry.record.value);
  record.placement = std::move(entry.placement);
  record.guessed_key = entry.guessed_key;
  return record;
}

bool IsBareRoot(const DumpedRecord& record) {
  return record.path == "/" && record.value.empty() && record.next_sequence == 0 && !record.acl &&
         !record.acl_hidden;
}

// A record whose value has been read, and whose access list is yet to be paired with it.
struct Unpaired {
  DumpedRecord record;
  Stat stat;
  // The list that was read just before the value, if the record existed by then.
  std::optional<Result<AccessList>> list_before;
};

// Belongs to the loop.
class Dumper {
 public:
  // It copies what it needs of `options`, and calls none of their callbacks.
  Dumper(const DumpOptions& options, Promise<Parcel> first)
      : path_(options.path),
        typed_exclusions_(options.exclude),
        keep_going_(options.keep_going),
        drop_acls_(options.drop_acls),
        next_(std::move(first)) {}

  static Background Run(std::shared_ptr<StoreCore> core, std::unique_ptr<Dumper> dumper) {
    const absl::Status status = co_await dumper->Scan(core);
    if (!status.ok()) dumper->next_.Set(status);
  }

 private:
  Future<void> Scan(std::shared_ptr<StoreCore> core) {
    const auto route = co_await core->CurrentRoute();
    METASTORE_CO_CHECK(route);
    session_ = route->session;
    absl::Status status = co_await CheckIsCurrent(*route, path_);
    if (status.ok()) status = co_await Exclude();
    METASTORE_CO_CHECK(status);

    ScanOptions options;
    options.census = options.placements = true;
    options.skip = skipped_;
    const PageHandler take = [this](std::vector<Entry> page) { return Take(std::move(page)); };
    status = co_await session_->Scan(path_, options, take);
    if (status.ok() && path_ == "/" && !has_root_) status = co_await TakeRoot();
    if (status.ok()) status = co_await Describe(route->epoch);
    if (status.ok()) status = co_await route->confirm();
    METASTORE_CO_CHECK(status);
    if (!found_) co_return MakeError(Error::kNotFound, Quote(path_) + " does not exist");
    parcel_.header = header_;
    next_.Set(std::move(parcel_));
    co_return absl::OkStatus();
  }

  Future<void> Exclude() {
    const auto exclusions = co_await ResolveExclusions(session_, typed_exclusions_);
    METASTORE_CO_CHECK(exclusions);
    exclusions_ = *exclusions;
    if (path_ != "/" && exclusions_.Find(path_) != nullptr) {
      co_return MakeError(Error::kInvalidArgument, "all of " + Quote(path_) + " is excluded");
    }
    skipped_.emplace_back(kPrivateRoot);
    for (const std::string& name : exclusions_.names()) {
      parcel_.omissions.emplace_back().name = name;
      // A backend knows neither escapes, nor "/" as a name for the root alone.
      if (name != "/" && name.find('\\') == std::string::npos) skipped_.push_back(name);
    }
    co_return absl::OkStatus();
  }

  // A scan may leave the root out, although it has an access list or a value.
  Future<void> TakeRoot() {
    auto root = co_await retrying::Read(session_, path_);
    METASTORE_CO_CHECK(root);
    std::vector<Entry> page(1);
    page[0].path = path_;
    if (*root) page[0].record = **std::move(root);
    co_return co_await Take(std::move(page));
  }

  Future<void> Take(std::vector<Entry> page) {
    for (Entry& entry : page) {
      const absl::Status added = Add(std::move(entry));
      METASTORE_CO_CHECK(added);
    }
    if (ReadsLists()) {
      const absl::Status read = co_await ReadLists();
      METASTORE_CO_CHECK(read);
    }
    std::erase_if(parcel_.records, IsBareRoot);
    auto taking = parcel_.taken.emplace().future();
    next_.Set(std::exchange(parcel_, Parcel()));
    auto next = co_await taking;
    METASTORE_CO_CHECK(next);
    next_ = *std::move(next);
    co_return absl::OkStatus();
  }

  absl::Status Add(Entry entry) {
    if (!IsData(entry.path)) return absl::OkStatus();
    const bool root = entry.path == "/";
    found_ = true;
    has_root_ = has_root_ || root;
    if (exclusions_.Find(entry.path) != nullptr) {
      if (!root) return absl::OkStatus();
      entry.record.value.clear();
    }
    if (entry.unreadable) return OmitUnreadable(entry.path);
    if (entry.record.stat.ephemeral) return absl::OkStatus();
    if (entry.duplicated) {
      const std::string fault = fmt::format(
          "several shards hold a record named {}, and a dump has only one", Quote(entry.path));
      absl::Status tolerated = Tolerate(MakeError(Error::kUnsupported, fault),
                                        "delete the others by their partition keys, --exclude it");
      if (!tolerated.ok()) return tolerated;
    }
    if (ReadsLists()) {
      const Stat stat = entry.record.stat;
      unpaired_.push_back({ToDumped(std::move(entry)), stat, std::nullopt});
    } else {
      parcel_.records.push_back(ToDumped(std::move(entry)));
    }
    return absl::OkStatus();
  }

  absl::Status OmitUnreadable(const std::string& path) {
    return Omit(
        path, MakeError(Error::kPermissionDenied, Quote(path) + " may not be read by this client"),
        "use a login that may, --exclude it");
  }

  absl::Status Omit(const std::string& path, const absl::Status& fault, std::string_view remedy) {
    if (path == "/") return fault;
    parcel_.omissions.push_back({Printable(path), /*unreadable=*/true});
    return Tolerate(fault, remedy);
  }

  // Notes `fault` and goes on, or gives the error that ends the dump.
  absl::Status Tolerate(const absl::Status& fault, std::string_view remedy) {
    if (!keep_going_) {
      return MakeError(ErrorOf(fault),
                       fmt::format("{}; {}, or pass --keep-going", MessageOf(fault), remedy));
    }
    parcel_.faults.push_back(fault);
    return absl::OkStatus();
  }

  bool ReadsLists() const { return session_->traits().access_lists && !drop_acls_; }

  // A value and a list come in separate requests, so each record is read again after its list.
  Future<void> ReadLists() {
    for (int round = 0; round < kMostListReads && !unpaired_.empty(); ++round) {
      std::vector<std::string> paths;
      paths.reserve(unpaired_.size());
      for (const Unpaired& each : unpaired_) paths.push_back(each.record.path);
      auto lists = co_await retrying::Call(session_, &Backend::GetAccessLists, paths);
      METASTORE_CO_CHECK(lists);
      auto readings = co_await ReadAgain(std::move(paths));
      METASTORE_CO_CHECK(readings);
      std::vector<Unpaired> batch = std::exchange(unpaired_, {});
      for (std::size_t i = 0; i < batch.size(); ++i) {
        const absl::Status paired =
            Pair(std::move(batch[i]), std::move((*lists)[i]), std::move((*readings)[i]));
        METASTORE_CO_CHECK(paired);
      }
    }
    absl::Status status;
    for (const Unpaired& each : std::exchange(unpaired_, {})) {
      const std::string& path = each.record.path;
      const std::string fault = Quote(path) + " keeps being replaced while its access list is read";
      status.Update(Omit(path, MakeError(Error::kBadVersion, fault), "dump again, --exclude it"));
    }
    co_return status;
  }

  Future<Session::Readings> ReadAgain(std::vector<std::string> paths) {
    Session::Readings readings;
    readings.reserve(paths.size());
    auto records = co_await retrying::ReadAll(session_, paths);
    if (ErrorOf(records) != Error::kPermissionDenied) {
      METASTORE_CO_CHECK(records);
      for (std::optional<Record>& record : *records) readings.emplace_back(std::move(record));
      co_return readings;
    }
    // Some have been closed since the scan, and the error does not tell all of them.
    for (const std::string& path : paths) {
      auto reading = co_await retrying::Read(session_, path);
      readings.push_back(std::move(reading));
    }
    co_return readings;
  }

  // Dumps the record, drops it, or puts it back with its newer value. `now` was read after `list`.
  absl::Status Pair(Unpaired each, Result<AccessList> list, Result<std::optional<Record>> now) {
    DumpedRecord& record = each.record;
    if (ErrorOf(now) == Error::kPermissionDenied) return OmitUnreadable(record.path);
    if (!now.ok()) return now.status();
    if (!*now || (*now)->stat.ephemeral) return absl::OkStatus();
    const bool hidden = ErrorOf(list) == Error::kPermissionDenied;
    const bool absent = ErrorOf(list) == Error::kNotFound;
    if (!list.ok() && !hidden && !absent) return list.status();

    const Stat& stat = (*now)->stat;
    const bool same_record = !absent && stat.created == each.stat.created;
    // One that is written all the time will do if it had the same list before and after its value.
    const bool steady = same_record && each.list_before == list;
    if (absent || (stat.revision != each.stat.revision && !steady)) {
      if (exclusions_.Find(record.path) == nullptr) record.value = std::move((*now)->value);
      record.null_value = stat.null_value && record.path != "/";
      each.stat = stat;
      each.list_before.reset();
      if (same_record) each.list_before.emplace(std::move(list));
      unpaired_.push_back(std::move(each));
      return absl::OkStatus();
    }

    record.acl_hidden = hidden;
    if (list.ok() && *list != *OpenList()) record.acl = std::make_shared<AccessList>(*list);
    header_.acls = header_.acls || record.acl || hidden;
    parcel_.records.push_back(std::move(record));
    if (!hidden) return absl::OkStatus();
    return Tolerate(list.status(),
                    "give --credentials with a login that has that right, pass --drop-acls to "
                    "dump all values without their access lists");
  }

  // Fills in the rest of the header.
  Future<void> Describe(std::uint32_t epoch) {
    header_.epoch = epoch;
    header_.root = path_;
    if (session_->traits().places_records) {
      const auto starts = co_await retrying::Call(session_, &Backend::ShardStarts);
      METASTORE_CO_CHECK(starts);
      header_.shards = *starts;
    }
    if (!header_.acls || path_ != "/") co_return absl::OkStatus();
    const auto list = co_await ReadList(session_, std::string(kPrivateRoot));
    if (ErrorOf(list) != Error::kNotFound && ErrorOf(list) != Error::kPermissionDenied) {
      METASTORE_CO_CHECK(list);
    }
    if (list.ok() && *list != *OpenList()) header_.own_acl = std::make_shared<AccessList>(*list);
    co_return absl::OkStatus();
  }

  const std::string path_;
  const std::vector<std::string> typed_exclusions_;
  const bool keep_going_;
  const bool drop_acls_;
  Promise<Parcel> next_;

  std::shared_ptr<Session> session_;
  Exclusions exclusions_;
  std::vector<std::string> skipped_;
  std::vector<Unpaired> unpaired_;
  Parcel parcel_;
  DumpHeader header_;
  bool found_ = false;
  bool has_root_ = false;
};

// Takes parcels until the last, and then writes the dump.
absl::StatusOr<std::uint64_t> Receive(Future<Parcel> coming, std::ostream& out,
                                      const DumpOptions& options, const Log& log) {
  LineSorter lines(kSortedInMemory);
  std::uint64_t records = 0;
  while (true) {
    absl::StatusOr<Parcel> parcel = coming.Get();
    if (!parcel.ok()) return parcel.status();
    if (parcel->taken) {
      Promise<Parcel> next;
      coming = next.future();
      parcel->taken->Set(std::move(next));
    }
    absl::Status status;
    for (const Omission& omission : parcel->omissions) {
      status.Update(lines.Add(omission.name, OmissionLine(omission)));
    }
    for (const DumpedRecord& record : parcel->records) {
      if (record.path != "/") ++records;
      status.Update(lines.Add(record.path, RecordLine(record)));
    }
    if (!status.ok()) return status;
    for (const absl::Status& fault : parcel->faults) {
      options.on_fault ? options.on_fault(fault) : log.Warn(MessageOf(fault));
    }
    if (options.on_progress) options.on_progress(records);
    if (parcel->taken) continue;

    out << HeaderLine(parcel->header);
    if (status = lines.WriteTo(out); !status.ok()) return status;
    if (out << TrailerLine(records) << std::flush) return records;
    return MakeError(Error::kInternal, "cannot write the dump");
  }
}

absl::StatusOr<std::uint64_t> DumpStore(const Store& store, std::ostream& out,
                                        const DumpOptions& options) {
  Promise<Parcel> first;
  Future<Parcel> coming = first.future();
  const auto core = StoreAccess::CoreOf(store);
  core->loop()->Post(
      [core, dumper = std::make_unique<Dumper>(options, std::move(first))]() mutable {
        Dumper::Run(core, std::move(dumper));
      });
  return Receive(std::move(coming), out, options, core->log());
}

}  // namespace
}  // namespace internal::backup

absl::StatusOr<std::uint64_t> Dump(std::string_view url, std::ostream& out, const DumpOptions& dump,
                                   const Options& options) {
  if (absl::Status status = ValidatePath(dump.path); !status.ok()) return status;
  Options reading = options;
  reading.read_only = true;
  const absl::StatusOr<Store> store = internal::OpenDualStore(url, reading);
  if (!store.ok()) return store.status();
  return internal::backup::DumpStore(*store, out, dump);
}

}  // namespace metastore
