#include "migration/seal/records.h"

#include <metastore/error.h>

#include <algorithm>

#include "core/json.h"
#include "core/text.h"

namespace metastore::internal::seal {
namespace {

constexpr int kSealFormat = 1;

absl::Status Unreadable(std::string_view cause) { return MakeError(Error::kCorrupt, cause); }

absl::StatusOr<Json> ParseVersioned(std::string_view text) {
  absl::StatusOr<Json> json = Json::Parse(text);
  if (!json.ok()) return json;
  const auto format = (*json)["format"].AsInteger();
  if (!format) return Unreadable("it names no format");
  if (*format != kSealFormat) return Unreadable("its format is that of a later release");
  return json;
}

Json ToJson(const AccessEntry& entry) {
  return Json::Object()
      .Set("scheme", entry.scheme)
      .Set("id", entry.id)
      .Set("rights", entry.permissions);
}

Json ToJson(const AccessList& list) {
  Json entries = Json::Array();
  for (const AccessEntry& entry : list) entries.Append(ToJson(entry));
  return entries;
}

std::optional<AccessEntry> ToEntry(const Json& json) {
  const auto scheme = json["scheme"].AsString();
  const auto id = json["id"].AsString();
  const auto rights = json["rights"].AsInteger();
  if (!scheme || !id || !rights || !std::in_range<std::int32_t>(*rights)) return std::nullopt;
  return AccessEntry{*scheme, *id, static_cast<std::int32_t>(*rights)};
}

std::size_t BytesOf(const std::string& path) { return Json(path).Dump().size() + 1; }

std::size_t BytesOf(const AccessList& list) {
  constexpr std::size_t kFraming = 20;
  return ToJson(list).Dump().size() + kFraming;
}

}  // namespace

absl::StatusOr<Key> Key::Parse(std::string_view text) {
  const absl::StatusOr<Json> json = ParseVersioned(text);
  if (!json.ok()) return json.status();
  const auto holder = ToEntry((*json)["holder"]);
  Key key;
  key.login = (*json)["login"].AsString().value_or("");
  if (!holder || key.login.find(':') == std::string::npos) return Unreadable("it holds no login");
  key.holder = *holder;
  key.holder.permissions = 0;
  return key;
}

std::string Key::Serialize() const {
  return Json::Object()
      .Set("format", kSealFormat)
      .Set("login", login)
      .Set("holder", ToJson(holder))
      .Dump();
}

absl::StatusOr<SavedLists> SavedLists::Parse(std::string_view text) {
  const absl::StatusOr<Json> json = ParseVersioned(text);
  if (!json.ok()) return json.status();
  if ((*json)["lists"].type() != Json::Type::kArray) return Unreadable("it holds no lists");
  SavedLists page;
  for (const Json& given : (*json)["lists"].elements()) {
    Group& group = page.groups_.emplace_back();
    for (const Json& element : given["acl"].elements()) {
      const auto entry = ToEntry(element);
      if (!entry) return Unreadable("an entry of a list is malformed");
      group.list.push_back(*entry);
    }
    for (const Json& path : given["paths"].elements()) {
      group.paths.push_back(path.AsString().value_or(""));
      if (!group.paths.back().starts_with('/')) return Unreadable("a path is malformed");
    }
    if (group.list.empty() || group.paths.empty())
      return Unreadable("a list or its paths are missing");
  }
  return page;
}

std::string SavedLists::Serialize() const {
  Json lists = Json::Array();
  for (const Group& group : groups_) {
    lists.Append(
        Json::Object().Set("acl", ToJson(group.list)).Set("paths", Json::Array(group.paths)));
  }
  return Json::Object().Set("format", kSealFormat).Set("lists", std::move(lists)).Dump();
}

bool SavedLists::CanHold(const std::string& path, const AccessList& list) {
  // An escape takes at most six bytes for one.
  constexpr std::size_t kEscape = 6;
  constexpr std::size_t kEntryFraming = 50;
  std::size_t most = path.size() * kEscape;
  for (const AccessEntry& entry : list) {
    if (!IsUtf8(entry.scheme) || !IsUtf8(entry.id)) return false;
    most += (entry.scheme.size() + entry.id.size()) * kEscape + kEntryFraming;
  }
  return IsUtf8(path) && (most <= kPageBytes || BytesOf(path) + BytesOf(list) <= kPageBytes);
}

void SavedLists::Add(const std::string& path, const AccessList& list) {
  auto group = std::ranges::find(groups_, list, &Group::list);
  if (group == groups_.end()) {
    group = groups_.insert(group, Group{list, {}});
    bytes_ += BytesOf(list);
  }
  group->paths.push_back(path);
  bytes_ += BytesOf(path);
}

}  // namespace metastore::internal::seal
