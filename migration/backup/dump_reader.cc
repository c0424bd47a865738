#include "migration/backup/dump_reader.h"

#include <absl/strings/escaping.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <istream>
#include <limits>
#include <utility>

#include "core/continuity.h"
#include "core/text.h"
#include "migration/control.h"

namespace metastore::internal::backup {
namespace {

using namespace std::string_view_literals;

// In format 1: the largest value with every byte escaped, and room for the rest.
constexpr std::size_t kLongestFirstLine = 6 * kMaxValueBytes + 65536;
// Since then: the largest value that any store gives, 256 MiB, in Base64.
constexpr std::size_t kLongestLine = 350 << 20;

constexpr std::string_view kRecordFields[] = {
    "path",          "key", "key_base64",    "value",       "value_base64",
    "next_sequence", "acl", "partition_key", "guessed_key", "indexes"};

absl::Status Bad(std::string_view cause) { return MakeError(Error::kInvalidArgument, cause); }

// Names what a file that starts so is, if it is not UTF-8 text.
absl::Status CheckEncoding(std::string_view start) {
  constexpr std::pair<std::string_view, std::string_view> kCompressors[] = {
      {"\x1F\x8B", "gzip"},
      {"\x28\xB5\x2F\xFD", "zstd"},
      {"\xFD\x37zXZ", "xz"},
      {"BZh", "bzip2"},
      {"\x04\x22\x4D\x18", "lz4"}};
  for (const auto& [magic, tool] : kCompressors) {
    if (!start.starts_with(magic)) continue;
    return Bad(
        fmt::format("the dump is compressed with {0}; pipe it in through `{0} -dc FILE`", tool));
  }
  if (start.starts_with("PK\x03\x04")) return Bad("this is a zip archive; unpack the dump first");
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF") ||
      start.starts_with("{\0"sv) || start.starts_with("\0{"sv)) {
    return Bad("the dump is UTF-16; save it as UTF-8, as `iconv -f UTF-16 -t UTF-8 FILE` does");
  }
  return absl::OkStatus();
}

// The id may hold colons itself.
std::optional<AccessEntry> ParseEntry(std::string_view text) {
  const std::size_t first = text.find(':');
  const std::size_t last = text.rfind(':');
  if (first == 0 || first == last || text.find('\0') != std::string_view::npos) return std::nullopt;
  AccessEntry entry;
  entry.scheme = ToLower(Trim(text.substr(0, first)));
  entry.id = text.substr(first + 1, last - first - 1);
  for (const char letter : ToLower(Trim(text.substr(last + 1)))) {
    const auto* right = std::ranges::find(kRightLetters, letter, &std::pair<char, int>::first);
    if (right == std::end(kRightLetters)) return std::nullopt;
    entry.permissions |= right->second;
  }
  // "auth" would name whoever restores the dump. No store keeps such an entry.
  if (entry.scheme.empty() || entry.scheme == "auth") return std::nullopt;
  return entry;
}

absl::StatusOr<std::shared_ptr<const AccessList>> ParseList(const Json& json) {
  auto list = std::make_shared<AccessList>();
  for (const Json& element : json.elements()) {
    std::optional<AccessEntry> entry = ParseEntry(element.AsString().value_or(""));
    // An entry may hold a password's hash, so it is named by its place.
    if (!entry) {
      return Bad(
          fmt::format("entry {} of the access list is not scheme:id:rights, such as "
                      "world:anyone:r",
                      list->size() + 1));
    }
    list->push_back(*std::move(entry));
  }
  if (list->empty()) return Bad("an access list must be an array of one entry or more");
  return list;
}

absl::Status ParseShards(const Json& json, std::vector<std::uint32_t>& starts) {
  for (const Json& element : json.elements()) {
    const std::int64_t start = element.AsInteger().value_or(-1);
    const bool rises = starts.empty() ? start == 0 : start > starts.back();
    if (!rises || start > std::numeric_limits<std::uint32_t>::max()) break;
    starts.push_back(start);
  }
  if (!starts.empty() && starts.size() == json.elements().size()) return absl::OkStatus();
  return Bad("\"shards\" is not an array of hashes that rise from 0");
}

absl::Status ParseHeader(const Json& json, DumpHeader& header) {
  if (json["format"].AsString() != kDumpFormatName) {
    return Bad("this is not a dump: it lacks the header line that `dump` writes");
  }
  const std::int64_t version = json["version"].AsInteger().value_or(0);
  if (version < 1 || version > kDumpVersion) {
    return Bad(fmt::format("the dump has format version {}, and this release reads 1 to {}",
                           Printable(json["version"].Dump()), kDumpVersion));
  }
  header.version = static_cast<int>(version);
  const std::int64_t epoch = json["epoch"].AsInteger().value_or(-1);
  if (epoch < 0 || epoch >= kMaxEpoch) return Bad("\"epoch\" is missing or out of range");
  header.epoch = epoch;
  header.root = json["root"].AsString().value_or("");
  if (!ValidatePath(header.root).ok()) header.root.clear();
  if (version == 1) return absl::OkStatus();

  header.acls = json["acls"].AsBool().value_or(false);
  if (!json["own_acl"].is_null()) {
    auto list = ParseList(json["own_acl"]);
    if (!list.ok()) return list.status();
    header.own_acl = *std::move(list);
  }
  return json["shards"].is_null() ? absl::OkStatus() : ParseShards(json["shards"], header.shards);
}

bool Has(const Json& object, std::string_view name) {
  return std::ranges::count(object.members(), name, &Json::Member::first) != 0;
}

// The field `name`, or the one that has it in Base64.
absl::Status ParseBytes(const Json& json, std::string_view name, std::string_view encoded_name,
                        std::string& bytes) {
  std::optional<std::string> text = json[name].AsString();
  const std::optional<std::string> encoded = json[encoded_name].AsString();
  if (text.has_value() == encoded.has_value()) {
    return Bad(fmt::format("a record needs one string, \"{}\" or \"{}\"", name, encoded_name));
  }
  if (text) bytes.swap(*text);
  if (text || absl::Base64Unescape(*encoded, &bytes)) return absl::OkStatus();
  return Bad(fmt::format("\"{}\" is not Base64", encoded_name));
}

absl::Status ParseName(const Json& json, const DumpHeader& header, std::string& name) {
  std::optional<std::string> path = json["path"].AsString();
  const bool has_key = header.version > 1 && (Has(json, "key") || Has(json, "key_base64"));
  if (!has_key && !path) return Bad("\"path\" is missing");
  if (has_key && path) return Bad("a record has either a \"path\" or a \"key\"");
  if (path) name.swap(*path);
  absl::Status status = path ? ValidatePath(name) : ParseBytes(json, "key", "key_base64", name);
  if (status.ok() && name.empty()) return Bad("the key is empty");
  if (status.ok() && !IsData(name)) return Bad(Quote(name) + " belongs to the library");
  return status;
}

absl::Status ParseAccess(const Json& json, const DumpHeader& header, DumpedRecord& record) {
  if (!Has(json, "acl")) return absl::OkStatus();
  if (!header.acls) return Bad("the record has an \"acl\", so the header needs \"acls\":true");
  record.acl_hidden = json["acl"].AsString() == "hidden";
  if (record.acl_hidden) return absl::OkStatus();
  const auto list = ParseList(json["acl"]);
  if (list.ok()) record.acl = *list;
  return list.status();
}

absl::Status ParsePlacement(const Json& json, DumpedRecord& record) {
  const Json& key = json["partition_key"];
  const Json& indexes = json["indexes"];
  if (key.is_null() && indexes.is_null()) return absl::OkStatus();
  Placement placement;
  placement.partition_key = key.AsString();
  if (!key.is_null() && !placement.partition_key) return Bad("\"partition_key\" is not a string");
  bool intact = indexes.is_null() || indexes.type() == Json::Type::kArray;
  for (const Json& entry : indexes.elements()) {
    const auto& parsed = placement.indexes.emplace_back(Placement::IndexEntry{
        entry["index"].AsString().value_or(""), entry["key"].AsString().value_or("")});
    intact = intact && !parsed.index.empty() && entry["key"].type() == Json::Type::kString;
  }
  if (!intact) return Bad("\"indexes\" is not an array of objects with an \"index\" and a \"key\"");
  record.guessed_key = placement.partition_key && json["guessed_key"].AsBool().value_or(false);
  if (placement != Placement()) record.placement = std::make_shared<Placement>(placement);
  return absl::OkStatus();
}

// A field that is misspelled, or given twice, could leave a secret open.
absl::Status CheckFields(const Json& json) {
  std::array<bool, std::size(kRecordFields)> seen = {};
  for (const auto& [name, value] : json.members()) {
    const auto* field = std::ranges::find(kRecordFields, name);
    if (field == std::end(kRecordFields)) return Bad("a record has no field " + Quote(name));
    if (std::exchange(seen[field - kRecordFields], true)) return Bad(Quote(name) + " comes twice");
  }
  return absl::OkStatus();
}

absl::Status CheckLimitsOfFormatOne(const DumpedRecord& record) {
  if (record.value.size() > kMaxValueBytes) {
    return Bad(fmt::format("the value exceeds {} bytes", FormatCount(kMaxValueBytes)));
  }
  if (record.path == "/" && !record.value.empty()) return Bad("\"/\" can have no value");
  return absl::OkStatus();
}

absl::Status ParseRecord(const Json& json, const DumpHeader& header, DumpedRecord& record) {
  absl::Status status = header.version > 1 ? CheckFields(json) : absl::OkStatus();
  if (status.ok()) status = ParseName(json, header, record.path);
  record.null_value = header.version > 1 && Has(json, "value") && json["value"].is_null() &&
                      !Has(json, "value_base64");
  if (status.ok() && !record.null_value) {
    status = ParseBytes(json, "value", "value_base64", record.value);
  }
  if (!status.ok()) return status;

  const Json& next = json["next_sequence"];
  record.next_sequence = next.is_null() ? 0 : next.AsInteger().value_or(-1);
  if (record.next_sequence < 0) return Bad("\"next_sequence\" is not a count");
  if (record.next_sequence > 0 && !ValidatePath(record.path).ok()) {
    return Bad("only a valid path can have a \"next_sequence\"");
  }
  if (header.version == 1) return CheckLimitsOfFormatOne(record);
  status = ParseAccess(json, header, record);
  return status.ok() ? ParsePlacement(json, record) : status;
}

}  // namespace

// False at the end of the input.
absl::StatusOr<bool> DumpReader::ReadLine() {
  const std::size_t longest = started_ && header_.version > 1 ? kLongestLine : kLongestFirstLine;
  line_.clear();
  if (in_.eof() || (in_.peek() == std::istream::traits_type::eof() && in_.eof())) return false;
  ++line_number_;
  std::array<char, 16 << 10> piece;
  for (bool more = true; more;) {
    in_.getline(piece.data(), piece.size());
    const auto count = static_cast<std::size_t>(in_.gcount());
    if (in_.bad() || (count == 0 && !in_.eof())) return Bad("it cannot be read");
    // It fails if the piece is full, and counts a line feed that it does not store.
    more = in_.fail() && !in_.eof();
    line_.append(piece.data(), in_.good() ? count - 1 : count);
    if (more) in_.clear();
    if (line_.size() > longest) return Bad("it is too long to be a record");
  }
  if (copy_ != nullptr) {
    copy_->Append(line_);
    copy_->Append("\n");
  }
  return true;
}

// That of the next line that is not blank.
absl::StatusOr<std::optional<Json>> DumpReader::NextObject() {
  while (true) {
    const absl::StatusOr<bool> read = ReadLine();
    absl::Status status = started_ ? absl::OkStatus() : CheckEncoding(line_);
    status.Update(read.status());
    if (!status.ok()) return status;
    if (!*read) return std::nullopt;
    const std::string_view text = WithoutBom(line_);
    if (Trim(text).empty()) continue;
    if (ended_) return Bad("text follows the dump's last line");
    if (Trim(text) == "{") return Bad("each object must be on one line, as `jq -c` prints it");
    absl::StatusOr<Json> json = Json::Parse(text);
    if (json.ok()) return *std::move(json);
    if (text.find("}\r{") != std::string_view::npos) {
      return Bad("its lines end in CR alone; save the dump with LF or CRLF");
    }
    if (!IsUtf8(text) && !in_.eof()) return Bad("it is not UTF-8; save the dump as that");
    return Bad(MessageOf(json.status()) + (in_.eof() ? "; is the dump truncated?" : ""));
  }
}

absl::Status DumpReader::ReadHeader() {
  const auto json = NextObject();
  if (!json.ok()) return AtLine(json.status());
  started_ = true;
  return AtLine(*json ? ParseHeader(**json, header_) : Bad("the dump is empty"));
}

absl::StatusOr<std::optional<DumpedRecord>> DumpReader::Advance() {
  while (true) {
    const auto next = NextObject();
    if (!next.ok()) return next.status();
    if (!*next && ended_) return std::nullopt;
    if (!*next) return Bad("the dump is truncated after this line");
    const Json& json = **next;
    if (!json["end"].is_null()) {
      if (absl::Status status = TakeTrailer(json); !status.ok()) return status;
    } else if (header_.version > 1 && Has(json, "omitted")) {
      const std::string name = json["omitted"].AsString().value_or("");
      if (name.empty()) return Bad("\"omitted\" is not a name");
      omissions_.push_back({Printable(name), json["because"].AsString() == "unreadable"});
    } else {
      DumpedRecord record;
      if (absl::Status status = ParseRecord(json, header_, record); !status.ok()) return status;
      if (header_.version > 1 && record.path == last_path_) {
        return Bad(Quote(record.path) + " comes twice");
      }
      last_path_ = record.path;
      if (record.path != "/") ++records_;
      return record;
    }
  }
}

absl::Status DumpReader::TakeTrailer(const Json& trailer) {
  ended_ = trailer["records"].AsInteger() == static_cast<std::int64_t>(records_);
  if (ended_) return absl::OkStatus();
  return Bad(fmt::format("the dump has {} records, but its last line counts {}", records_,
                         Printable(trailer["records"].Dump())));
}

absl::StatusOr<std::optional<DumpedRecord>> DumpReader::Next() {
  auto record = Advance();
  if (record.ok()) return record;
  return AtLine(record.status());
}

absl::Status DumpReader::AtLine(const absl::Status& error) const {
  if (error.ok()) return error;
  return Annotate(error, fmt::format("line {}", std::max<std::uint64_t>(line_number_, 1)));
}

}  // namespace metastore::internal::backup
