// On ZooKeeper, Pulsar finds these records by scanning. On Oxia it looks only on the shard of a
// partition key, or in a secondary index, and it derives both from the record's name and value.
// This file derives them in the same way, and refuses whatever it does not recognise.
#include "migration/pulsar/layout.h"

#include <fmt/core.h>

#include <algorithm>
#include <initializer_list>
#include <limits>

#include "core/path.h"
#include "core/text.h"
#include "migration/pulsar/pulsar.h"

namespace metastore::internal::pulsar {
namespace {

constexpr std::string_view kAbortedMarks = "/txn/segment-state/aborted";
constexpr std::string_view kWatermarks = "/txn/segment-state/watermark";
// Stands in for sequence keys on ZooKeeper. Oxia goes on from the highest key that it holds.
constexpr std::string_view kCounterSuffix = "__seq_counter__";
constexpr std::size_t kSequenceDigits = 20;

// Nullopt: the record has an unknown form. A default Placement: it goes by its path alone.
using Derived = std::optional<Placement>;

// Whether `path` has the pattern's segments, where "*" stands for any one.
bool Fits(std::string_view path, std::string_view pattern) {
  for (; path != "/" && pattern != "/"; path = ParentOf(path), pattern = ParentOf(pattern)) {
    if (NameOf(pattern) != "*" && NameOf(pattern) != NameOf(path)) return false;
  }
  return path == pattern;
}

bool FitsAny(std::string_view path, std::initializer_list<std::string_view> patterns) {
  return std::ranges::any_of(patterns, [path](auto pattern) { return Fits(path, pattern); });
}

// Whether `path` is at or below one that fits the pattern.
bool FitsWithin(std::string_view path, std::string_view pattern) {
  while (path != "/" && !Fits(path, pattern)) path = ParentOf(path);
  return path != "/";
}

bool IsDigits(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
}

// "COORDINATOR_NUMBER".
bool IsTransactionId(std::string_view text) {
  const std::size_t gap = text.find('_');
  return gap != std::string_view::npos && IsDigits(text.substr(0, gap)) &&
         IsDigits(text.substr(gap + 1));
}

// Whether `text` is a segment's name, as FormEncode gives it.
bool IsSegmentKey(std::string_view text) {
  return text.starts_with("segment%3A%2F%2F") && text.find(':') == std::string_view::npos;
}

// The stream's name in a sequence key, "STREAM-00000000000000000007". Empty for any other name.
std::string_view StreamNameOf(std::string_view name) {
  const std::size_t dash = name.rfind('-');
  if (dash == std::string_view::npos) return {};
  const std::string_view number = name.substr(dash + 1);
  return number.size() == kSequenceDigits && IsDigits(number) ? name.substr(0, dash) : "";
}

// As Java's URLEncoder does it.
std::string FormEncode(std::string_view text) {
  constexpr std::string_view kKept =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-*_";
  std::string encoded;
  for (const char c : text) {
    if (kKept.find(c) != std::string_view::npos) {
      encoded += c;
    } else {
      encoded += c == ' ' ? "+" : fmt::format("%{:02X}", static_cast<unsigned char>(c));
    }
  }
  return encoded;
}

// Null unless `value` is a JSON object with no other fields than these. One more field means
// another release of Pulsar, which may index by it.
Json ObjectWith(std::string_view value, std::initializer_list<std::string_view> fields) {
  absl::StatusOr<Json> object = Json::Parse(value);
  if (!object.ok() || object->type() != Json::Type::kObject) return {};
  for (const Json::Member& member : object->members()) {
    if (std::ranges::find(fields, member.first) == fields.end()) return {};
  }
  return *std::move(object);
}

// A field such as "createdAt":1798231505.822840533, in whole milliseconds. It is read from the
// text, since a double has too few digits and could round into the next millisecond.
std::optional<std::int64_t> MillisecondsIn(std::string_view header, std::string_view field) {
  const std::string label = fmt::format("\"{}\":", field);
  const std::size_t start = header.find(label);
  if (start == std::string_view::npos) return std::nullopt;
  std::string_view fraction = header.substr(start + label.size());
  fraction = fraction.substr(0, fraction.find_first_of(",}"));
  const std::string_view seconds = TakeUntil(fraction, '.');
  if (!IsDigits(seconds) || !IsDigits(fraction)) return std::nullopt;
  return ParseNumber<std::int64_t>(fmt::format("{}{:0<3.3}", seconds, fraction));
}

Placement OnShardOf(std::string_view key) {
  Placement placement;
  placement.partition_key = key;
  return placement;
}

// Pulsar puts the record's parent before each key, so that one index can serve many folders.
// Oxia stores "INDEX/KEY" as one string, so whatever follows a slash in a name belongs to the key.
void AddIndex(Placement& placement, std::string_view path, std::string_view index,
              std::string_view key) {
  const std::string entry = fmt::format("{}/{}/{}", index, ParentOf(path), key);
  const std::size_t slash = entry.find('/');
  placement.indexes.push_back({entry.substr(0, slash), entry.substr(slash + 1)});
}

Derived PlaceHeader(std::string_view path, std::string_view value) {
  const Json header = ObjectWith(value, {"state", "timeout", "createdAt", "finalizedAt", "owner"});
  const std::string state = header["state"].AsString().value_or("");
  if (!IsTransactionId(NameOf(path))) return std::nullopt;
  Placement placement = OnShardOf(NameOf(path));
  if (state == "OPEN") {
    const auto created = MillisecondsIn(value, "createdAt");
    const auto timeout = MillisecondsIn(value, "timeout");
    if (!created || !timeout || *timeout > std::numeric_limits<std::int64_t>::max() - *created) {
      return std::nullopt;
    }
    AddIndex(placement, path, "idx:txn-by-deadline", fmt::format("{:020}", *created + *timeout));
    return placement;
  }
  const auto ended = MillisecondsIn(value, "finalizedAt");
  if (!ended || (state != "COMMITTED" && state != "ABORTED")) return std::nullopt;
  AddIndex(placement, path, "idx:txn-by-final-state", fmt::format("{}:{:020}", state, *ended));
  return placement;
}

Derived PlaceOperation(std::string_view path, std::string_view value) {
  const std::string_view transaction = StreamNameOf(NameOf(path));
  const std::optional<std::string> stream = EventStreamOf(value);
  if (!IsTransactionId(transaction) || !stream) return std::nullopt;
  Placement placement = OnShardOf(transaction);
  const bool is_send = ParentOf(*stream) == kSegmentEvents;
  AddIndex(placement, path, "idx:ops-by-txn", transaction);
  AddIndex(placement, path, is_send ? "idx:writes-by-segment" : "idx:acks-by-segment-subscription",
           NameOf(*stream));
  return placement;
}

// The stream is named "SEGMENT", or "SEGMENT:SUBSCRIPTION".
Derived PlaceEvent(std::string_view path, std::string_view value) {
  const std::string_view stream = StreamNameOf(NameOf(path));
  const std::size_t colon = stream.find(':');
  const bool of_segment = ParentOf(path) == kSegmentEvents;
  if (of_segment != (colon == std::string_view::npos) || !IsSegmentKey(stream.substr(0, colon)) ||
      ObjectWith(value, {"txnId", "decision"}).is_null()) {
    return std::nullopt;
  }
  return OnShardOf(stream);
}

// The name is "SEGMENT:TRANSACTION". A broker that does not find it delivers aborted messages.
Derived PlaceAbortedMark(std::string_view path, std::string_view value) {
  std::string_view transaction = NameOf(path);
  const std::string_view segment = TakeUntil(transaction, ':');
  const Json mark = ObjectWith(value, {"maxLedgerId", "maxEntryId"});
  const std::optional<std::int64_t> ledger = mark["maxLedgerId"].AsInteger();
  const std::optional<std::int64_t> entry = mark["maxEntryId"].AsInteger();
  if (!IsSegmentKey(segment) || !IsTransactionId(transaction) || !ledger || !entry) {
    return std::nullopt;
  }
  // A broker scans the segment's whole range, from 0:0, and takes the position from the value.
  // Entry -1, the place before a ledger's first entry, must lie in that range too.
  Placement placement = OnShardOf(segment);
  AddIndex(placement, path, "idx:txn-aborted-by-position",
           fmt::format("{}:{:020}:{:020}", segment, std::max<std::int64_t>(*ledger, 0),
                       std::max<std::int64_t>(*entry, 0)));
  return placement;
}

Derived PlaceWatermark(std::string_view path, std::string_view value) {
  if (!IsSegmentKey(NameOf(path)) || ObjectWith(value, {"ledgerId", "entryId"}).is_null()) {
    return std::nullopt;
  }
  return OnShardOf(NameOf(path));
}

// Each property is an index of its own.
Derived PlaceTopic(std::string_view path, std::string_view value) {
  const Json topic = ObjectWith(
      value, {"epoch", "nextSegmentId", "segments", "properties", "autoScalePolicy", "deleted"});
  const Json& properties = topic["properties"];
  if (topic.is_null() || (!properties.is_null() && properties.type() != Json::Type::kObject)) {
    return std::nullopt;
  }
  Placement placement;
  for (const auto& [name, setting] : properties.members()) {
    const std::optional<std::string> text = setting.AsString();
    // Oxia cannot take its own index keys apart again if they hold these.
    if (!text || name.empty() || name[0] == '/' || (name + *text).find('\1') != std::string::npos) {
      return std::nullopt;
    }
    AddIndex(placement, path, name, *text);
  }
  return placement;
}

Derived PlainIf(bool known) { return known ? Derived(Placement()) : std::nullopt; }

Derived PlaceInTransactions(std::string_view path, std::string_view value) {
  const std::string_view parent = ParentOf(path);
  if (parent == kHeaders) return PlaceHeader(path, value);
  if (parent == kOperations) return PlaceOperation(path, value);
  if (parent == kSegmentEvents || parent == kSubscriptionEvents) return PlaceEvent(path, value);
  if (parent == kAbortedMarks) return PlaceAbortedMark(path, value);
  if (parent == kWatermarks) return PlaceWatermark(path, value);
  if (parent == "/txn/tc-seq") return PlainIf(!ObjectWith(value, {"next"}).is_null());
  if (path == "/txn/tc/parallelism") return PlainIf(IsDigits(value));
  return PlainIf(value.empty() &&
                 FitsAny(path, {"/txn", kHeaders, kOperations, kSegmentEvents, kSubscriptionEvents,
                                "/txn/segment-state", kAbortedMarks, kWatermarks, "/txn/tc-seq",
                                "/txn/tc", "/txn/tc/leader"}));
}

Derived PlaceInTopics(std::string_view path, std::string_view value) {
  // A subscription's or a consumer's name is not encoded, so it may hold slashes.
  if (FitsWithin(path, "/topics/*/*/*/subscriptions")) {
    return PlainIf(value.empty() || !ObjectWith(value, {"type"}).is_null());
  }
  if (value.empty()) {
    return PlainIf(FitsAny(path, {kTopics, "/topics/*", "/topics/*/*", "/topics/*/*/*",
                                  "/topics/*/*/*/segments", "/topics/*/*/*/segments/*"}));
  }
  if (IsTopic(path)) return PlaceTopic(path, value);
  const Json load = ObjectWith(value, {"msgRateIn", "byteRateIn", "msgRateOut", "byteRateOut"});
  return PlainIf(Fits(path, "/topics/*/*/*/segments/*/load") && !load.is_null());
}

}  // namespace

bool IsTopic(std::string_view path) { return Fits(path, "/topics/*/*/*"); }

bool IsOpenTransaction(std::string_view header) {
  return Json::Parse(header).value_or(Json())["state"].AsString() == "OPEN";
}

std::optional<std::string> EventStreamOf(std::string_view operation) {
  const Json fields = ObjectWith(
      operation, {"kind", "segment", "subscription", "ledgerId", "entryId", "cumulative"});
  const std::string segment = FormEncode(fields["segment"].AsString().value_or(""));
  const std::optional<std::string> kind = fields["kind"].AsString();
  const std::optional<std::string> subscription = fields["subscription"].AsString();
  if (!IsSegmentKey(segment)) return std::nullopt;
  if (kind == "WRITE") return JoinPath(kSegmentEvents, segment);
  if (kind != "ACK" || !subscription) return std::nullopt;
  return JoinPath(kSubscriptionEvents, segment + ':' + FormEncode(*subscription));
}

bool IsLeftOut(std::string_view path) {
  if (!path.starts_with('/')) return false;
  const std::string_view parent = ParentOf(path);
  const std::string_view name = NameOf(path);
  if (parent == kOperations || parent == kSegmentEvents || parent == kSubscriptionEvents) {
    return name.ends_with(kCounterSuffix) || name.find(kWakeUpMark) != std::string_view::npos;
  }
  // Pulsar makes these ephemeral records only to draw a number, and never reads them. The count
  // lives in the parent, which is copied.
  if (parent == kProducerNames) return name.starts_with('-') && IsDigits(name.substr(1));
  return name.starts_with("ID-") && IsDigits(name.substr(3)) &&
         FitsAny(parent, {"/ledgers/idgen", "/ledgers/idgen-long/*"});
}

bool IsIncidental(std::string_view path, std::string_view value) {
  if (!path.starts_with('/')) return false;
  if (IsWithin(path, "/loadbalance/bundle-data") ||
      IsWithin(path, "/loadbalance/broker-time-average") ||
      FitsWithin(path, "/topics/*/*/*/segments")) {
    return true;
  }
  return value.empty() && (IsWithin(path, "/loadbalance") || IsWithin(path, "/namespace") ||
                           IsWithin(path, "/topic-creation-locks") || IsWithin(path, "/txn"));
}

absl::StatusOr<std::shared_ptr<const Placement>> PlacementOf(std::string_view path,
                                                             std::string_view value) {
  if (!IsWithin(path, kTopics) && !IsWithin(path, "/txn")) return nullptr;
  Derived derived =
      IsWithin(path, kTopics) ? PlaceInTopics(path, value) : PlaceInTransactions(path, value);
  if (!derived) {
    return MakeError(Error::kUnsupported,
                     fmt::format("it is no record of Pulsar {} that is known, so a broker might "
                                 "not find it in Oxia",
                                 kKnownRelease));
  }
  if (*derived == Placement()) return nullptr;
  return std::make_shared<const Placement>(*std::move(derived));
}

}  // namespace metastore::internal::pulsar
