#include "migration/backup/dump_format.h"

#include <absl/strings/escaping.h>
#include <fmt/core.h>

#include <istream>

#include "core/continuity.h"
#include "core/dispatcher.h"
#include "core/json.h"
#include "core/text.h"
#include "migration/control.h"

namespace metastore::internal {
namespace {

constexpr std::string_view kFormatName = "metastore-dump";
constexpr int kFormatVersion = 1;
// The largest value with every byte escaped, and room for the rest.
constexpr std::size_t kMaxLineBytes = 6 * kMaxValueBytes + 65536;
constexpr std::size_t kMaxValuesInALine = 10'000;

absl::Status Bad(std::string_view cause) { return MakeError(Error::kInvalidArgument, cause); }

absl::StatusOr<std::uint32_t> ParseHeader(const Json& json) {
  if (json["format"].AsString() != kFormatName) {
    return Bad("this is not a dump: it lacks the header line that `dump` writes");
  }
  if (json["version"].AsInteger() != kFormatVersion) {
    return Bad(fmt::format("the dump has format version {}, and this release reads version {}",
                           json["version"].Dump(), kFormatVersion));
  }
  const std::int64_t epoch = json["epoch"].AsInteger().value_or(-1);
  if (epoch < 0 || epoch >= kMaxEpoch) return Bad("\"epoch\" is missing or out of range");
  return epoch;
}

absl::StatusOr<DumpedRecord> ParseRecord(const Json& json) {
  DumpedRecord record;
  const std::optional<std::string> path = json["path"].AsString();
  if (!path) return Bad("\"path\" is missing");
  if (absl::Status status = ValidatePath(*path); !status.ok()) return status;
  if (!IsData(*path)) return Bad(Quote(*path) + " belongs to the library");
  record.path = *path;

  const std::optional<std::string> text = json["value"].AsString();
  const std::optional<std::string> encoded = json["value_base64"].AsString();
  if (text.has_value() == encoded.has_value()) {
    return Bad("a record needs one string, \"value\" or \"value_base64\"");
  }
  if (text) record.value = *text;
  if (encoded && !absl::Base64Unescape(*encoded, &record.value)) {
    return Bad("\"value_base64\" is not Base64");
  }
  if (record.value.size() > kMaxValueBytes) {
    return Bad(fmt::format("the value exceeds {} bytes", FormatCount(kMaxValueBytes)));
  }
  if (record.path == "/" && !record.value.empty()) return Bad("\"/\" can have no value");

  const Json& next = json["next_sequence"];
  record.next_sequence = next.is_null() ? 0 : next.AsInteger().value_or(-1);
  if (record.next_sequence < 0) return Bad("\"next_sequence\" is not a count");
  return record;
}

}  // namespace

std::string DumpHeader(std::string_view path, std::uint32_t epoch) {
  Json json = Json::Object().Set("format", kFormatName).Set("version", kFormatVersion);
  return json.Set("epoch", epoch).Set("root", path).Dump() + '\n';
}

std::string DumpLine(const DumpedRecord& record) {
  Json json = Json::Object().Set("path", record.path);
  if (IsUtf8(record.value) && record.value.find('\0') == std::string::npos) {
    json.Set("value", record.value);
  } else {
    json.Set("value_base64", absl::Base64Escape(record.value));
  }
  if (record.next_sequence > 0) json.Set("next_sequence", record.next_sequence);
  return json.Dump() + '\n';
}

std::string DumpTrailer(std::uint64_t records) {
  return Json::Object().Set("end", true).Set("records", records).Dump() + '\n';
}

// The next that is not blank.
absl::StatusOr<std::optional<std::string_view>> DumpReader::NextLine() {
  if (!buffer_) buffer_ = std::make_unique_for_overwrite<char[]>(kMaxLineBytes);
  while (!in_.eof()) {
    in_.getline(buffer_.get(), kMaxLineBytes);
    if (in_.gcount() == 0 && in_.eof()) break;
    ++line_;
    if (in_.bad() || in_.gcount() == 0) return Bad("it cannot be read");
    if (in_.fail()) return Bad("it is too long to be a record");
    std::string_view line(buffer_.get(), in_.gcount() - (in_.eof() ? 0 : 1));
    if (line.starts_with("\xFF\xFE") || line.starts_with("\xFE\xFF")) {
      return Bad("the dump is UTF-16; save it as UTF-8");
    }
    line = WithoutBom(line);
    if (!Trim(line).empty()) return line;
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<DumpedRecord>> DumpReader::Advance() {
  while (true) {
    const auto line = NextLine();
    if (!line.ok()) return line.status();
    if (!*line && ended_) return std::nullopt;
    if (!*line)
      return Bad(started_ ? "the dump is truncated after this line" : "the dump is empty");
    if (ended_) return Bad("text follows the dump's last line");
    const absl::StatusOr<Json> json = Json::Parse(**line, kMaxValuesInALine);
    if (!json.ok()) {
      return Bad(MessageOf(json.status()) + (in_.eof() ? "; is the dump truncated?" : ""));
    }
    if (!std::exchange(started_, true)) {
      const absl::StatusOr<std::uint32_t> epoch = ParseHeader(*json);
      if (!epoch.ok()) return epoch.status();
      epoch_ = *epoch;
    } else if ((*json)["end"].is_null()) {
      absl::StatusOr<DumpedRecord> record = ParseRecord(*json);
      if (!record.ok()) return record.status();
      if (record->path != "/") ++records_;
      return *std::move(record);
    } else if ((*json)["records"].AsInteger() != static_cast<std::int64_t>(records_)) {
      return Bad(fmt::format("the dump has {} records, but its last line counts {}", records_,
                             (*json)["records"].Dump()));
    } else {
      ended_ = true;
    }
  }
}

absl::StatusOr<std::optional<DumpedRecord>> DumpReader::Next() {
  auto record = Advance();
  if (record.ok()) return record;
  return Annotate(record.status(), fmt::format("line {}", std::max<std::uint64_t>(line_, 1)));
}

}  // namespace metastore::internal
