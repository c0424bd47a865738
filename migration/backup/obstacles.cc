#include "migration/backup/obstacles.h"

#include <absl/strings/str_join.h>
#include <fmt/core.h>

#include <algorithm>

#include "core/retrying.h"
#include "core/text.h"
#include "migration/acls/rights.h"
#include "migration/pulsar/pulsar.h"

namespace metastore::internal::backup {
namespace {

constexpr std::size_t kNamedOfEachKind = 5;

constexpr std::string_view kExcludeIt =
    "restore into the kind of store that was dumped, or --exclude";
constexpr std::string_view kDropLists = "protect the store by other means, then pass --drop-acls";
constexpr std::string_view kDropPlaces = "if no client needs that, pass --drop-placement";
constexpr std::string_view kMatchShards =
    "restore into a namespace with as many shards as the dumped one, or pass --drop-placement";

}  // namespace

Future<void> Obstacles::Search(const std::vector<DumpedRecord>& records) {
  const auto route = co_await core_.CurrentRoute();
  METASTORE_CO_CHECK(route);
  const std::shared_ptr<Session> session = route->session;
  const Traits& traits = session->traits();
  absl::Status status;
  if (traits.places_records && !shards_fit_) status = co_await CompareShards(session);
  if (status.ok() && traits.access_lists && !drop_acls_)
    status = co_await TryEntries(session, records);
  METASTORE_CO_CHECK(status);

  std::vector<RecordSize> sizes;
  sizes.reserve(records.size());
  for (const DumpedRecord& record : records) sizes.push_back({record.path, record.value.size()});
  const auto fits = co_await retrying::Call(session, &Backend::CheckRecords, std::move(sizes));
  METASTORE_CO_CHECK(fits);
  for (std::size_t i = 0; i < records.size(); ++i) {
    const DumpedRecord& record = records[i];
    if (!(*fits)[i].ok()) Add(record.path, MessageOf((*fits)[i]), kExcludeIt);
    if (!drop_acls_) CheckAccess(record, traits);
    if (!drop_placement_) CheckPlacement(record, traits);
    if (record.null_value && !traits.null_values && null_values_.count++ == 0) {
      null_values_.first.push_back(Quote(record.path));
    }
  }
  co_return absl::OkStatus();
}

// A dump knows of a record's real partition key only that it hashes to the record's shard. That is
// enough if the whole of that shard's range lies in one shard here.
Future<void> Obstacles::CompareShards(std::shared_ptr<Session> session) {
  const auto starts = co_await retrying::Call(session, &Backend::ShardStarts);
  METASTORE_CO_CHECK(starts);
  shards_fit_ = std::ranges::includes(header_.shards, *starts);
  co_return absl::OkStatus();
}

Future<void> Obstacles::TryEntries(std::shared_ptr<Session> session,
                                   const std::vector<DumpedRecord>& records) {
  std::vector<ListPtr> trials;
  for (const DumpedRecord& record : records) {
    if (!record.acl) continue;
    for (const AccessEntry& entry : *record.acl) {
      if (!entries_.try_emplace(FormatEntry(entry)).second) continue;
      trials.push_back(std::make_shared<AccessList>(1, entry));
    }
  }
  const auto answers = co_await TryLists(session, trials);
  METASTORE_CO_CHECK(answers);
  for (std::size_t i = 0; i < trials.size(); ++i) {
    entries_[FormatEntry(trials[i]->front())] = (*answers)[i];
  }
  co_return absl::OkStatus();
}

void Obstacles::CheckAccess(const DumpedRecord& record, const Traits& traits) {
  if (record.acl_hidden) return Add(record.path, "the dump lacks its access list", kDropLists);
  if (!record.acl) return;
  if (!traits.access_lists) {
    if (RightsOf(*record.acl, {}) == AccessEntry::kAll) return;
    return Add(record.path, "its access list would be lost", kDropLists);
  }
  for (const AccessEntry& entry : *record.acl) {
    const absl::Status& taken = entries_[FormatEntry(entry)];
    if (taken.ok()) continue;
    return Add(record.path, fmt::format("{} ({})", MessageOf(taken), Quote(entry.scheme)),
               "set the servers up like the dumped ones, or pass --drop-acls");
  }
}

void Obstacles::CheckPlacement(const DumpedRecord& record, const Traits& traits) {
  if (!traits.places_records) {
    // Without shards, a client has no partition key to look a record up by.
    if (!record.placement || record.placement->indexes.empty()) return;
    return Add(record.path, "its entries in secondary indexes would be lost", kDropPlaces);
  }
  if (*shards_fit_) return;
  if (record.guessed_key) {
    return Add(record.path, "its partition key is known only by its shard", kMatchShards);
  }
  if (record.placement && record.placement->partition_key) return;
  // A plain copy of Pulsar's transactions makes a broker on Oxia deliver aborted messages.
  const auto needed = pulsar::PlacementOf(record.path, record.value);
  if (!needed.ok() || !*needed || !(*needed)->partition_key) return;
  Add(record.path,
      "it belongs to Pulsar's transactions, which need partition keys that the dump lacks",
      header_.shards.empty() ? "restore into ZooKeeper, and migrate that" : kMatchShards);
}

void Obstacles::Add(const std::string& path, std::string_view fault, std::string_view remedy) {
  Kind& kind = kinds_[remedy];
  if (kind.count++ < kNamedOfEachKind)
    kind.first.push_back(fmt::format("{}: {}", Quote(path), fault));
}

absl::Status Obstacles::Verdict() const {
  if (kinds_.empty()) return absl::OkStatus();
  std::string text = "nothing was written, since the store cannot take all of the dump";
  for (const auto& [remedy, kind] : kinds_) {
    text += ". " + absl::StrJoin(kind.first, "; ");
    if (kind.count > kind.first.size()) {
      text += fmt::format("; and {} more", FormatCount(kind.count - kind.first.size()));
    }
    text += fmt::format("; {}", remedy);
  }
  return MakeError(Error::kUnsupported, text);
}

std::string Obstacles::Caveat() const {
  if (null_values_.count == 0) return "";
  return fmt::format("this store has no null values, so {} of them become empty ones, first {}",
                     FormatCount(null_values_.count), null_values_.first.front());
}

}  // namespace metastore::internal::backup
