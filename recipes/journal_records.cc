#include "recipes/journal_records.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/path.h"
#include "core/text.h"
#include "recipes/document.h"

namespace metastore::internal {
namespace {

constexpr int kEntryFormat = 1;
// How many entries a search reads at once.
constexpr std::uint64_t kProbes = 4;
constexpr std::size_t kDeletesAtOnce = 1000;

// Reads the whole numbers of an object, and keeps the first error.
std::uint64_t CountOr0(const Json& object, std::string_view field, absl::Status& status) {
  const absl::StatusOr<std::uint64_t> count = CountIn(object, field);
  status.Update(count.status());
  return count.value_or(0);
}

absl::StatusOr<JournalStart> ParseStart(const Json& json) {
  absl::Status status;
  const JournalStart start{.generation = CountOr0(json, "generation", status),
                           .journal = CountOr0(json, "journal", status),
                           .first = CountOr0(json, "first", status),
                           .entry = CountOr0(json, "entry", status)};
  if (start.journal == 0) status.Update(Malformed("journal", "above 0"));
  if (start.entry == 0) status.Update(Malformed("entry", "above 0"));
  if (!status.ok()) return status;
  return start;
}

constexpr Decoder kStartDecoder = DecodeDocument<JournalStart, ParseStart>;

absl::StatusOr<JournalEntry> ParseEntry(std::string_view bytes) {
  const absl::StatusOr<Json> header = ParseDocument(TakeUntil(bytes, '\n'));
  if (!header.ok()) return header.status();
  absl::Status status;
  JournalEntry entry;
  entry.journal = CountOr0(*header, "journal", status);
  entry.first = CountOr0(*header, "first", status);
  for (const Json& writer : (*header)["writers"].elements()) {
    entry.writers.push_back({CountOr0(writer, "id", status), CountOr0(writer, "entry", status)});
  }
  if (!status.ok()) return status;
  const std::vector<Json>& sizes = (*header)["sizes"].elements();
  for (const Json& element : sizes) {
    const std::int64_t size = element.AsInteger().value_or(-1);
    if (size < 0 || size > std::ssize(bytes)) break;
    entry.values.emplace_back(bytes.substr(0, size));
    bytes.remove_prefix(size);
  }
  if (sizes.empty() || entry.values.size() != sizes.size() || !bytes.empty()) {
    return Malformed("sizes", "a list of the sizes of its values");
  }
  return entry;
}

}  // namespace

std::uint64_t NewJournalId(EventLoop& loop) { return (loop.Random() >> 11) + 1; }

std::string JournalEntry::Encode() const {
  Json sizes = Json::Array();
  for (const std::string& value : values) sizes.Append(value.size());
  Json latest = Json::Array();
  for (const Writer& writer : writers) {
    latest.Append(Json::Object().Set("id", writer.id).Set("entry", writer.entry));
  }
  Json header = Json::Object().Set("format", kEntryFormat).Set("journal", journal);
  header.Set("first", first).Set("sizes", std::move(sizes)).Set("writers", std::move(latest));
  std::string bytes = header.Dump() + '\n';
  for (const std::string& value : values) bytes += value;
  return bytes;
}

std::string JournalRecords::StartPath() const { return JoinPath(path_, "start"); }

std::string JournalRecords::EntriesPath() const { return JoinPath(path_, "entries"); }

std::string JournalRecords::EntryPath(std::uint64_t number) const {
  return fmt::format("{}/{:019}", EntriesPath(), number);
}

ReadOptions JournalRecords::FreshUntil(Time deadline) const {
  return {.fresh = true, .timeout = deadline - core_->loop()->Now()};
}

absl::Status JournalRecords::Missing(std::uint64_t number) const {
  return MakeError(Error::kCorrupt,
                   fmt::format("{} was deleted or replaced from outside, so its journal is damaged",
                               Quote(EntryPath(number))));
}

absl::Status JournalRecords::CheckHistory() const {
  return breaks_ ? CheckSameHistory(*core_, *breaks_, path_) : absl::OkStatus();
}

// The start.

// `known` must have been read before the read of `found` began.
absl::Status JournalRecords::CheckFollows(const JournalStart& known,
                                          const JournalStart& found) const {
  if (absl::Status same = CheckHistory(); !same.ok()) return same;
  const bool follows = found.journal == known.journal && found.generation >= known.generation;
  if (known.journal == 0 || follows) return absl::OkStatus();
  return MakeError(Error::kCorrupt,
                   fmt::format("the journal {} was deleted or set back since it was opened; open "
                               "it again, and forget its positions",
                               Quote(path_)));
}

Future<JournalStart> JournalRecords::ReadStart(Time deadline) {
  const JournalStart known = start_;
  Future<std::optional<Record>> reading = core_->Get(StartPath(), FreshUntil(deadline));
  const auto found = co_await reading;
  METASTORE_CO_CHECK(found);
  if (!breaks_) breaks_ = core_->continuity().breaks();
  absl::StatusOr<Erased> decoded = Erased();
  if (*found) decoded = Decode(kStartDecoder, StartPath(), **found);
  METASTORE_CO_CHECK(decoded);
  const auto start = StateOf<JournalStart>(*decoded);
  const absl::Status follows = CheckFollows(known, start);
  METASTORE_CO_CHECK(follows);
  if (start.generation > start_.generation) start_ = start;
  co_return start;
}

Future<void> JournalRecords::RaiseStart(std::uint64_t first, std::uint64_t entry) {
  auto raise = [this, known = start_, first,
                entry](const Erased& decoded) -> absl::StatusOr<std::optional<Json>> {
    const auto stored = StateOf<JournalStart>(decoded);
    if (absl::Status follows = CheckFollows(known, stored); !follows.ok()) return follows;
    if (decoded && stored.first >= first && stored.entry >= entry) return std::nullopt;
    return NextDocument(stored.generation)
        .Set("journal", decoded ? stored.journal : NewJournalId(*core_->loop()))
        .Set("first", std::max(stored.first, first))
        .Set("entry", std::max(stored.entry, entry));
  };
  Future<std::optional<Record>> writing = std::make_shared<Rewriter>(core_)->Rewrite(
      StartPath(), EditDocument(StartPath(), kStartDecoder, raise), InDoubt::kRepeat);
  const auto written = co_await writing;
  METASTORE_CO_CHECK(written);
  const absl::StatusOr<Erased> decoded = Decode(kStartDecoder, StartPath(), **written);
  METASTORE_CO_CHECK(decoded);
  const auto start = StateOf<JournalStart>(*decoded);
  if (start.generation > start_.generation) start_ = start;
  co_return absl::OkStatus();
}

// Entries.

Future<JournalRecords::Entries> JournalRecords::ReadEntries(std::uint64_t first,
                                                            std::uint64_t count,
                                                            std::uint64_t stride, Time deadline) {
  std::vector<Future<std::optional<Record>>> reads;
  for (std::uint64_t i = 0; i < count; ++i) {
    reads.push_back(core_->Get(EntryPath(first + i * stride), FreshUntil(deadline)));
  }
  Entries entries(count);
  for (std::uint64_t i = 0; i < count; ++i) {
    Future<std::optional<Record>>& read = reads[i];
    const auto found = co_await read;
    METASTORE_CO_CHECK(found);
    if (!*found) continue;
    const std::uint64_t number = first + i * stride;
    absl::StatusOr<JournalEntry> entry = ParseEntry((*found)->value);
    if (entry.ok() && start_.journal != 0 && entry->journal != start_.journal) {
      entry = MakeError(Error::kCorrupt, "it belongs to another journal that was at this path");
    }
    if (!entry.ok()) co_return Annotate(entry.status(), "cannot read " + Quote(EntryPath(number)));
    entry->number = number;
    entries[i] = *std::move(entry);
  }
  co_return entries;
}

// The stride grows while every probe matches, and then shrinks. No probe is taken as an upper bound
// for later rounds, so that the last round sees the end of a growing journal as it is by then.
Future<std::optional<JournalEntry>> JournalRecords::Search(std::uint64_t after,
                                                           std::uint64_t position, Time deadline) {
  std::optional<JournalEntry> last;
  for (std::uint64_t stride = 1; stride > 0;) {
    auto found = co_await ReadEntries(after + stride, kProbes, stride, deadline);
    METASTORE_CO_CHECK(found);
    std::uint64_t matches = 0;
    for (std::optional<JournalEntry>& entry : *found) {
      if (!entry || entry->first > position) break;
      last = std::move(entry);
      ++matches;
    }
    after += matches * stride;
    stride = matches == kProbes ? stride * kProbes : stride / kProbes;
  }
  co_return last;
}

Future<JournalRecords::Located> JournalRecords::Locate(std::uint64_t position, Time deadline) {
  while (true) {
    const JournalStart before = start_;
    auto entry = co_await Search(before.entry - 1, position, deadline);
    METASTORE_CO_CHECK(entry);
    const auto start = co_await ReadStart(deadline);
    METASTORE_CO_CHECK(start);
    Located located;
    located.start = *start;
    if (position < start->first) co_return located;
    if (*entry && (*entry)->number >= start->entry) {
      located.entry = **std::move(entry);
      co_return located;
    }
    if (start->generation != before.generation) continue;
    // Only a journal that has never been trimmed can be without entries.
    if (start->first > 0) co_return Missing(start->entry);
    co_return located;
  }
}

Future<std::optional<JournalEntry>> JournalRecords::ReadKept(std::uint64_t number, Time deadline) {
  while (true) {
    const std::uint64_t kept = std::max(number, start_.entry);
    auto found = co_await ReadEntries(kept, 1, 1, deadline);
    METASTORE_CO_CHECK(found);
    const auto start = co_await ReadStart(deadline);
    METASTORE_CO_CHECK(start);
    if (start->entry > kept) continue;
    if (!found->front() && kept > number) co_return Missing(kept);
    co_return std::move(found->front());
  }
}

Future<void> JournalRecords::DeleteTrimmed() {
  const std::uint64_t kept = start_.entry;
  Future<std::vector<std::string>> listing = core_->Children(EntriesPath(), {.fresh = true});
  auto names = co_await listing;
  METASTORE_CO_CHECK(names);
  std::erase_if(*names, [kept](const std::string& name) {
    return ParseNumber<std::uint64_t>(name).value_or(kept) >= kept;
  });
  for (std::size_t first = 0; first < names->size(); first += kDeletesAtOnce) {
    std::vector<Future<void>> deletes;
    for (std::size_t i = first; i < std::min(first + kDeletesAtOnce, names->size()); ++i) {
      WriteCall call(Write::Delete(JoinPath(EntriesPath(), (*names)[i])));
      deletes.push_back(EnsureDeleted(core_, std::move(call)));
    }
    const absl::Status deleted = co_await AllOf(std::move(deletes));
    METASTORE_CO_CHECK(deleted);
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal
