#include "server/indexes.h"

#include <fmt/core.h>

#include <utility>

#include "core/text.h"

namespace metastore::internal::server {

absl::Status ValidateIndexEntry(const wire::oxia::IndexEntry& entry) {
  if (!entry.index().empty() && !entry.index().starts_with('/') && !entry.key().empty() &&
      entry.key().find(oxia::kIndexSeparator) == std::string::npos) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      fmt::format("cannot enter {} in the index {}: an index needs a name that does not start with "
                  "a slash, and its keys must not be empty or hold the byte 1",
                  Quote(entry.key()), Quote(entry.index())));
}

void Indexes::Restore(const std::string& key) {
  if (const auto entry = oxia::ParseIndexKey(key)) entries_[entry->record].push_back(key);
}

void Indexes::DropOrphans(Table& table) {
  std::vector<std::string> gone;
  for (const auto& [record, entries] : entries_) {
    if (!table.Find(record)) gone.push_back(record);
  }
  for (const std::string& record : gone) Erase(table, record);
}

void Indexes::Set(Table& table, const std::string& record, std::vector<std::string> entries) {
  if (const auto old = entries_.extract(record)) {
    for (const std::string& key : old.mapped()) table.Erase(key);
  }
  for (const std::string& key : entries) table.Put(key, Row());
  if (!entries.empty()) entries_.emplace(record, std::move(entries));
}

// The entries for one key lie from that key and the separator up to that key and the next byte.
std::optional<oxia::IndexKey> Indexes::Find(const Table& table, const wire::oxia::Get& get) {
  using Get = wire::oxia::Get;
  const Table::Rows& rows = table.rows();
  const std::string prefix = oxia::IndexBound(get.index(), "");
  const auto entry_at = [&](Table::Rows::const_iterator row) {
    std::optional<oxia::IndexKey> entry;
    if (row == rows.end() || !row->first.text().starts_with(prefix)) return entry;
    const std::string& text = row->first.text();
    entry = oxia::ParseIndexKey(text);
    // The name may hold slashes, so only the caller knows where it ends.
    if (entry)
      entry->key = text.substr(prefix.size(), text.rfind(oxia::kIndexSeparator) - prefix.size());
    return entry;
  };
  const std::string bound = oxia::IndexBound(get.index(), get.key());
  const auto first = rows.lower_bound(Key(bound + oxia::kIndexSeparator));
  const auto ceiling = entry_at(first);
  const bool equal = ceiling && ceiling->key == get.key();
  const auto lower = first == rows.begin() ? std::nullopt : entry_at(std::prev(first));
  switch (get.match()) {
    case Get::MATCH_FLOOR:
      return equal ? ceiling : lower;
    case Get::MATCH_CEILING:
      return ceiling;
    case Get::MATCH_LOWER:
      return lower;
    case Get::MATCH_HIGHER:
      return entry_at(rows.lower_bound(Key(bound + char{oxia::kIndexSeparator + 1})));
    default:
      return equal ? ceiling : std::nullopt;
  }
}

}  // namespace metastore::internal::server
