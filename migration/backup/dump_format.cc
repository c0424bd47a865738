// Writes the lines of a dump. dump_reader.cc reads them.
#include "migration/backup/dump_format.h"

#include <absl/strings/escaping.h>
#include <fmt/core.h>

#include "core/json.h"
#include "core/text.h"

namespace metastore::internal::backup {
namespace {

// Text can grow sixfold by its escapes, and Base64 only by a third.
constexpr std::size_t kLongestText = 16 << 20;

// As text under `name`, or else under "NAME_base64".
void SetBytes(Json& object, std::string_view name, const std::string& bytes) {
  if (bytes.size() <= kLongestText && IsUtf8(bytes) && bytes.find('\0') == std::string::npos) {
    object.Set(name, bytes);
  } else {
    object.Set(fmt::format("{}_base64", name), absl::Base64Escape(bytes));
  }
}

Json ToJson(const AccessList& list) {
  Json entries = Json::Array();
  for (const AccessEntry& entry : list) entries.Append(FormatEntry(entry));
  return entries;
}

void SetPlacement(Json& object, const Placement& placement, bool guessed_key) {
  if (placement.partition_key) object.Set("partition_key", *placement.partition_key);
  if (guessed_key) object.Set("guessed_key", true);
  if (placement.indexes.empty()) return;
  Json entries = Json::Array();
  for (const Placement::IndexEntry& entry : placement.indexes) {
    entries.Append(Json::Object().Set("index", entry.index).Set("key", entry.key));
  }
  object.Set("indexes", std::move(entries));
}

}  // namespace

std::string FormatEntry(const AccessEntry& entry) {
  std::string text = fmt::format("{}:{}:", entry.scheme, entry.id);
  for (const auto& [letter, right] : kRightLetters) {
    if ((entry.permissions & right) != 0) text += letter;
  }
  return text;
}

std::string HeaderLine(const DumpHeader& header) {
  Json json = Json::Object().Set("format", kDumpFormatName).Set("version", kDumpVersion);
  json.Set("epoch", header.epoch);
  if (!header.root.empty()) json.Set("root", header.root);
  if (header.acls) json.Set("acls", true);
  if (header.own_acl) json.Set("own_acl", ToJson(*header.own_acl));
  if (!header.shards.empty()) {
    Json starts = Json::Array();
    for (const std::uint32_t start : header.shards) starts.Append(start);
    json.Set("shards", std::move(starts));
  }
  return json.Dump() + '\n';
}

std::string OmissionLine(const Omission& omission) {
  Json json = Json::Object().Set("omitted", omission.name);
  return json.Set("because", omission.unreadable ? "unreadable" : "excluded").Dump() + '\n';
}

std::string RecordLine(const DumpedRecord& record) {
  Json json = Json::Object();
  SetBytes(json, ValidatePath(record.path).ok() ? "path" : "key", record.path);
  if (record.null_value) {
    json.Set("value", Json());
  } else {
    SetBytes(json, "value", record.value);
  }
  if (record.next_sequence > 0) json.Set("next_sequence", record.next_sequence);
  if (record.acl) json.Set("acl", ToJson(*record.acl));
  if (record.acl_hidden) json.Set("acl", "hidden");
  if (record.placement) SetPlacement(json, *record.placement, record.guessed_key);
  return json.Dump() + '\n';
}

std::string TrailerLine(std::uint64_t records) {
  return Json::Object().Set("end", true).Set("records", records).Dump() + '\n';
}

}  // namespace metastore::internal::backup
