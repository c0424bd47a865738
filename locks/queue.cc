#include "locks/queue.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "core/path.h"
#include "core/store_core.h"

namespace metastore {
namespace internal {
namespace {

// Curator orders a lock's children by what follows this.
constexpr std::string_view kMarker = "lock-";
constexpr std::string_view kKazooMarker = "lock__";
constexpr std::string_view kSharedMarker = "-read-";
constexpr std::string_view kPermitMarker = "-of";
constexpr std::string_view kChooserMarker = "choosing-";
constexpr std::size_t kNumberDigits = 10;

// Removes the digits at the end of `text`, and gives their value if there are at least `fewest`.
template <typename Number>
std::optional<Number> TakeTrailingNumber(std::string_view& text, std::size_t fewest) {
  const std::string_view digits = text.substr(text.find_last_not_of("0123456789") + 1);
  text.remove_suffix(digits.size());
  Number number = 0;
  const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (digits.size() < fewest || parsed.ec != std::errc()) return std::nullopt;
  return number;
}

// `stem` is what precedes kMarker.
Demand ParseDemand(std::string_view stem) {
  if (stem.ends_with(kSharedMarker)) return {ContenderKind::kShared};
  if (!stem.ends_with('-')) return {};
  stem.remove_suffix(1);
  const auto permits = TakeTrailingNumber<int>(stem, 1);
  if (!permits || *permits < 1 || !stem.ends_with(kPermitMarker)) return {};
  return {ContenderKind::kPermit, *permits};
}

Future<std::vector<Contender>> ReadContenders(std::shared_ptr<StoreCore> core, std::string path) {
  const auto children = co_await core->Children(path, {.fresh = true});
  METASTORE_CO_CHECK(children);
  const std::vector<QueueEntry> queue = ParseQueue(*children);
  std::vector<Future<std::optional<Record>>> reads;
  reads.reserve(queue.size());
  for (const QueueEntry& entry : queue) reads.push_back(core->Get(JoinPath(path, entry.name)));

  std::vector<Contender> contenders;
  std::vector<QueueEntry> ahead;
  for (const QueueEntry& entry : queue) {
    Future<std::optional<Record>>& read = reads[&entry - queue.data()];
    auto found = co_await read;
    // Another user's entry has its place in the queue, though its owner cannot be read.
    if (ErrorOf(found) == Error::kPermissionDenied) found = Record();
    METASTORE_CO_CHECK(found);
    if (!*found) continue;
    const bool holds = Blockers(entry.demand, ahead).empty();
    contenders.push_back({entry.name, entry.demand.kind, holds, std::move((*found)->value)});
    ahead.push_back(entry);
  }
  co_return contenders;
}

}  // namespace

std::string EntryPrefix(std::string_view id, Demand demand) {
  switch (demand.kind) {
    case ContenderKind::kShared:
      return fmt::format("{}{}{}", id, kSharedMarker, kMarker);
    case ContenderKind::kPermit:
      return fmt::format("{}{}{}-{}", id, kPermitMarker, demand.permits, kMarker);
    case ContenderKind::kExclusive:
      break;
  }
  return fmt::format("{}-{}", id, kMarker);
}

std::string ChooserName(std::string_view id) { return fmt::format("{}{}", kChooserMarker, id); }

bool IsChooser(std::string_view name) { return name.starts_with(kChooserMarker); }

std::optional<QueueEntry> ParseEntry(std::string_view name) {
  std::string_view stem = name;
  const auto number = TakeTrailingNumber<std::int64_t>(stem, kNumberDigits);
  if (!number) return std::nullopt;
  if (stem.ends_with(kKazooMarker)) return QueueEntry{std::string(name), *number, {}};
  if (!stem.ends_with(kMarker)) return std::nullopt;
  stem.remove_suffix(kMarker.size());
  return QueueEntry{std::string(name), *number, ParseDemand(stem)};
}

bool HasOverflowed(std::string_view name) {
  // The sign takes the place of a digit.
  if (!TakeTrailingNumber<std::int64_t>(name, kNumberDigits - 1) || !name.ends_with('-')) {
    return false;
  }
  name.remove_suffix(1);
  return name.ends_with(kMarker) || name.ends_with(kKazooMarker);
}

std::vector<QueueEntry> ParseQueue(const std::vector<std::string>& children) {
  std::vector<QueueEntry> queue;
  for (const std::string& child : children) {
    if (auto entry = ParseEntry(child)) queue.push_back(*std::move(entry));
  }
  std::ranges::stable_sort(queue, {}, &QueueEntry::number);
  return queue;
}

std::span<const QueueEntry> Blockers(Demand demand, std::span<const QueueEntry> ahead) {
  for (std::size_t i = ahead.size(); i-- > 0;) {
    const bool shares =
        demand.kind != ContenderKind::kExclusive && ahead[i].demand.kind == demand.kind;
    if (!shares) return ahead.subspan(i, 1);
  }
  const auto permits = static_cast<std::size_t>(demand.permits);
  if (demand.kind == ContenderKind::kPermit && ahead.size() >= permits) return ahead.last(permits);
  return {};
}

std::optional<Token> TokenBetweenStores(std::int64_t revision, std::int64_t number) {
  if (number > kTokensBetweenStores) return std::nullopt;
  return LastTokenOf(EpochOf(revision)) - kTokensBetweenStores + number;
}

}  // namespace internal

std::string_view Name(ContenderKind kind) {
  switch (kind) {
    case ContenderKind::kExclusive:
      return "exclusive";
    case ContenderKind::kShared:
      return "shared";
    case ContenderKind::kPermit:
      return "permit";
  }
  return "unknown";
}

Future<std::vector<Contender>> ListContenders(const Store& store, std::string_view path) {
  const auto& core = internal::StoreAccess::CoreOf(store);
  if (absl::Status valid = ValidatePath(path); !valid.ok()) {
    return core->Refuse<std::vector<Contender>>(std::move(valid));
  }
  return core->Run(
      [core, path = std::string(path)] { return internal::ReadContenders(core, path); });
}

}  // namespace metastore
